"""The limit on a .npy header, which NumPy applies only after it has read all of one."""

MAGIC = b"\x93NUMPY"
HEADER_BYTES = 10_000
PREFIX_BYTES = 12  # the magic, the version and the header's size


def check_header(head: bytes) -> None:
    """`head` is the start of a file: its first `PREFIX_BYTES`, or more."""
    size = int.from_bytes(head[8 : 10 if head[6:7] == b"\1" else PREFIX_BYTES], "little")
    if head.startswith(MAGIC) and size > HEADER_BYTES:
        raise ValueError(f"its header has {size} bytes, and the limit is {HEADER_BYTES}")
