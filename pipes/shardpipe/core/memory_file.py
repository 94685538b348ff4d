"""A file with no name, for code that needs a descriptor."""

import ctypes
import os
import tempfile

_CLOSE_ON_EXEC = 1
# From libc, since conda's builds of Python leave it out of `os`.
_create = getattr(ctypes.CDLL(None), "memfd_create", None)


def open_memory() -> int:
    """The caller closes the descriptor. Outside Linux it is a temporary file's."""
    if _create and (descriptor := int(_create(b"shardpipe", _CLOSE_ON_EXEC))) >= 0:
        return descriptor
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
