"""File objects over range requests and over decompressors."""

from __future__ import annotations

import io
import sys
from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any, BinaryIO

_ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
COMPRESSIONS = {
    ".gz": "gzip",
    ".tgz": "gzip",
    ".zst": "zstd",
    ".zstd": "zstd",
    ".bz2": "bz2",
    ".xz": "lzma",
}

# A file is refused once it has grown past both of these.
FREE_BYTES = 2**28
MOST_GROWTH = 500


def codec(compression: str) -> ModuleType:
    return import_module(_ZSTD if compression == "zstd" else compression)


class _Readable(io.RawIOBase):
    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True


class _Over(_Readable):
    """Reads another file object, and closes it."""

    _raw: Any

    def close(self) -> None:
        self._raw.close()
        super().close()


class Watched(_Over):
    """Tells `watch` where each read has got to."""

    def __init__(self, raw: Any, watch: Callable[[int], None]) -> None:
        self._raw, self._watch = raw, watch

    def seek(self, offset: int, whence: int = 0) -> int:
        return int(self._raw.seek(offset, whence))

    def readinto(self, buffer: Any) -> int:
        count: int = self._raw.readinto(buffer)
        self._watch(self._raw.tell())
        return count


class Ranges(_Readable):
    """Each read is one call of `fetch(start, stop)`."""

    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        self._fetch, self._size, self._at = fetch, size, 0

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def read(self, size: int = -1) -> bytes:
        stop = self._size if size < 0 else min(self._at + size, self._size)
        data = self._fetch(self._at, stop) if stop > self._at else b""
        self._at += len(data)
        return data

    readall = read

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


class Decompressed(_Over):
    """The contents of a compressed file. It seeks forward only."""

    def __init__(self, raw: BinaryIO, compression: str, path: str) -> None:
        self._raw, self._path, self._compression, self._at = raw, path, compression, 0
        module, options = codec(compression), {}
        if compression == "zstd":  # files made with --long need the largest window
            options["options"] = {module.DecompressionParameter.window_log_max: 31}
        self._stream = module.open(raw, "rb", **options)

    def seek(self, offset: int, whence: int = 0) -> int:
        target = offset + self._at * whence
        if whence > 1 or target < self._at:
            raise io.UnsupportedOperation(f"{self._path} is compressed, and only reads forward")
        while self._at < target and self.read(min(target - self._at, 2**20)):
            pass
        return self._at

    def readinto(self, buffer: Any) -> int:
        try:
            count: int = self._stream.readinto(memoryview(buffer)[: 2**22])
            if not count and not self._raw.tell():
                raise EOFError("it is empty")  # which gzip would let pass
        except Exception as error:
            if isinstance(error, OSError) and (error.errno or self._path in str(error)):
                raise  # the store failed, not the data
            raise ValueError(
                f"{self._path} is cut short, damaged or no {self._compression} file, "
                f"near byte {self._raw.tell()}: {error}"
            ) from None
        self._at += count
        if self._at > FREE_BYTES and self._at > MOST_GROWTH * self._raw.tell():
            raise ValueError(
                f"{self._path} grows more than {MOST_GROWTH} times when decompressed; "
                "if that is right, decompress it first"
            )
        return count
