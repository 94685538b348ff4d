"""WebDataset shards: a member for each cell, named by the row's key and the column."""

from __future__ import annotations

import io
import re
import tarfile
from typing import Any, BinaryIO

import numpy as np
from torch import Tensor

from shardpipe.core.block import Block
from shardpipe.core.blocks.typed import numbers
from shardpipe.core.errors import integer
from shardpipe.formats.records.jsonl_writer import to_json
from shardpipe.formats.writing.sink import Sink, named
from shardpipe.media.images import encode_image

_KEY = "__key__"
# Readers end a key at the first dot of a file's name, and pass over what is hidden or in __this__/.
_GOOD_KEY = re.compile(r"(?!__[^/]*__/)(?:(?!__MACOSX/)[^./\0][^/\0]*/)*[^./\0]+")
_GOOD_NAME = re.compile(rf"(?!{_KEY}\Z)[^/\0]+")


class Tar(Sink):
    compressible = True

    def __init__(self, handle: BinaryIO, *, quality: int = 95) -> None:
        super().__init__(handle)
        if (quality := integer(quality, "write(quality)", 1)) > 100:
            raise ValueError(f"write(quality) must be at most 100, got {quality}")
        self._quality = quality
        self._keys: set[str] = set()  # readers would make one row of two with the same key

    def encode(self, block: Block) -> dict[str, bytes]:
        samples: dict[str, bytes] = {}
        for number, row in enumerate(map(named, block.rows()), len(self._keys)):
            key = str(row.get(_KEY, f"{number:09d}"))
            if not _GOOD_KEY.fullmatch(key) or key in self._keys or key in samples:
                raise ValueError(
                    f"{_KEY} must be a relative path with no dot in its last name, in no "
                    f"__folder__, and only once in a file, got {key!r}; leave it out to have the "
                    "rows numbered"
                )
            present = ((str(k), v) for k, v in row.items() if k != _KEY and v is not None)
            cells = [_member(name, value, self._quality) for name, value in present]
            names = [name.lower() for name, _ in cells]  # as readers do
            if not names or len({*names}) < len(names) or not all(map(_GOOD_NAME.fullmatch, names)):
                raise ValueError(
                    "a sample needs members with no slash, whose names differ in more than case, "
                    f"got {[name for name, _ in cells]}"
                )
            samples[key] = b"".join(_entry(f"{key}.{name}", data) for name, data in cells)
        return samples

    def put(self, encoded: dict[str, bytes]) -> None:
        self._keys.update(encoded)
        self.handle.writelines(encoded.values())

    def finish(self) -> None:
        self.handle.write(bytes(2 * tarfile.BLOCKSIZE))


def _member(name: str, value: Any, quality: int) -> tuple[str, bytes]:
    """The name gains the extension by which `decode` gives the value back, unless it has it."""
    if isinstance(value, bytes | bytearray | memoryview):
        return name, bytes(value)
    own = name.rpartition(".")[2]
    if own.lower() in ("jpg", "jpeg", "png") and isinstance(value, Tensor | np.ndarray):
        pixels = numbers(value) if isinstance(value, Tensor) else value
        if pixels.dtype in (np.uint8, np.uint16):
            return name, encode_image(pixels, own.lower(), quality)
    if isinstance(value, str) and own != "json":
        extension, data = "txt", value.encode()
    elif isinstance(value, Tensor | np.ndarray) and own != "json":
        array = numbers(value) if isinstance(value, Tensor) else value
        np.save(buffer := io.BytesIO(), array, allow_pickle=False)
        extension, data = "npy", buffer.getvalue()
    else:
        extension, data = "cls" if own == "cls" and type(value) is int else "json", to_json(value)
    return name if own == extension else f"{name}.{extension}", data


def _entry(name: str, data: bytes) -> bytes:
    info = tarfile.TarInfo(name)
    info.size = len(data)
    return info.tobuf(tarfile.PAX_FORMAT, "utf-8") + data + bytes(-len(data) % tarfile.BLOCKSIZE)
