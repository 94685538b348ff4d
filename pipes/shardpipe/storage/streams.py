"""File objects over range requests and over decompressors."""

from __future__ import annotations

import codecs
import io
import os
import re
import sys
import zipfile
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import IO, Any, BinaryIO, ClassVar
from weakref import WeakSet

import numpy as np

from shardpipe.core.faults import is_store_fault
from shardpipe.execution.cores import IO as POOL
from shardpipe.execution.threads import Call, Threads

_ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
COMPRESSIONS = {
    ".gz": "gzip",
    ".tgz": "gzip",
    ".zst": "zstd",
    ".zstd": "zstd",
    ".bz2": "bz2",
    ".xz": "lzma",
}
_TARS = {".tgz": "gzip", ".tbz": "bz2", ".tbz2": "bz2", ".txz": "lzma", ".tzst": "zstd"}
# After other suffixes, .zip is an archive of any files, and .gzip the codec inside Parquet.
_STREAMED = ".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".txt", ".tar", ".tfrecord"

# A file is refused once it has grown past both of these.
FREE_BYTES = 2**28
MOST_GROWTH = 500
# So is one of lines, since a line costs far more than its bytes.
_FREE_LINES, _MOST_LINES_PER_BYTE = 2**23, 64
_USUAL_GROWTH = 8  # up to which the bytes are too few to be worth counting

_FIRST_BYTES, _MOST_BYTES = 2**19, 2**22  # in one request of a download
_AHEAD_BYTES = 2**27
_PIECE = 2**16  # bytes
_MAGICS = {b"\x1f\x8b\x08": ".gz", b"(\xb5/\xfd": ".zst", b"\xfd7zXZ": ".xz"}
_MAGICS |= {b"BZh%d1AY&SY" % level: ".bz2" for level in range(1, 10)}


def compression_of(path: str) -> str | None:
    stem, suffix = os.path.splitext(path.lower())
    if suffix in (".zip", ".gzip") and stem.endswith(_STREAMED):
        return suffix[1:]
    return COMPRESSIONS.get(suffix) or _TARS.get(suffix)


def plain_name(path: str) -> str:
    """`path` without the suffix of its compression."""
    stem, suffix = os.path.splitext(path)
    return stem + ".tar" * (suffix.lower() in _TARS) if compression_of(path) else path


def check_unpacked(path: str, head: bytes) -> None:
    """Raise if contents that start so are compressed, which their name does not say."""
    for magic, suffix in _MAGICS.items():
        if head.startswith(magic):
            raise ValueError(f"{path} holds compressed data; give its name the suffix {suffix}")


def encoding_named(name: str) -> str:
    """Python's name for it. Readers drop a byte-order mark anyway."""
    return codecs.lookup(name).name.removesuffix("-sig")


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


class Download(Ranges):
    """For reading forward, with the next ranges on their way.

    It is never further ahead than it has come, so a glance at a file fetches little.
    """

    _flowing: ClassVar[WeakSet[Download]] = WeakSet()  # those that share `_AHEAD_BYTES`

    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        super().__init__(fetch, size)
        self._threads, self._coming = Threads(POOL), deque[Call[bytes]]()
        self._restart()

    def _restart(self) -> None:
        while self._coming:
            self._coming.pop().cancel()
        self._data = b""
        # Where it began to read forward, where `_data` starts, and where the next range will.
        self._began = self._start = self._asked = self._at

    def _advance(self) -> None:
        """Have `_data` hold the current byte."""
        if not self._start <= self._at <= self._asked:
            self._restart()
        if come := self._at - self._began:
            self._flowing.add(self)
        ahead = min(come, _AHEAD_BYTES // max(len(self._flowing), 1))
        step = min(max(ahead // 2, _FIRST_BYTES), _MOST_BYTES)
        while self._asked <= min(self._at + ahead, self._size - 1):
            start, self._asked = self._asked, min(self._asked + step, self._size)
            self._coming.append(self._threads.submit(self._fetch, start, self._asked))
        while self._at >= self._start + len(self._data):
            self._start, self._data = self._start + len(self._data), self._coming[0].result()
            self._coming.popleft()

    def read(self, size: int = -1) -> Any:
        """A view, which ends where its range does."""
        if self._at < self._size and not 0 <= self._at - self._start < len(self._data):
            self._advance()
        part = memoryview(self._data)[self._at - self._start :][: size if size >= 0 else None]
        self._at += len(part)
        return part

    def cut(self, span: slice) -> bytes:
        """A seek and a read, with one copy."""
        if span.start >= self._start and span.stop <= self._start + len(self._data):
            return self._data[span.start - self._start : span.stop - self._start]
        self._at = span.start
        return b"".join(iter(lambda: self.read(span.stop - self._at), b""))

    def close(self) -> None:
        self._flowing.discard(self)
        self._threads.closed.set()  # `shutdown` would also end the pool's idle threads
        super().close()


class _Unpacking(_Over):
    """Seeks by reading."""

    _at = 0

    def _rewind(self) -> None:
        raise io.UnsupportedOperation("a compressed file only reads forward")

    def seek(self, offset: int, whence: int = 0) -> int:
        while whence == io.SEEK_END and self.read(_PIECE):
            pass
        if (target := offset + self._at * bool(whence)) < self._at:
            self._rewind()
        while self._at < target and self.read(min(target - self._at, _PIECE)):
            pass
        return self._at


class Joined(_Unpacking):
    """bz2, xz or zstd streams, end to end.

    Python's own readers stop silently at a damaged later one, or take the GIL back too often.
    """

    def __init__(self, raw: Any, compression: str) -> None:
        module, self._raw, self._padding = codec(compression), raw, b"\0"
        if compression == "zstd":  # files made with --long need the largest window
            options = {module.DecompressionParameter.window_log_max: 31}
            self._start, self._padding = partial(module.ZstdDecompressor, options=options), b""
        else:
            self._start = getattr(module, f"{compression.upper()}Decompressor")
        self._stream = self._start()

    def _rewind(self) -> None:
        self._raw.seek(0)
        self._stream, self._at = self._start(), 0

    def readinto(self, buffer: Any) -> int:
        data = b""
        while len(buffer) and not data:
            if self._stream.eof:
                packed = self._stream.unused_data
                while not (packed := packed.lstrip(self._padding)):
                    if not (packed := self._raw.read(_PIECE)):
                        return 0
                self._stream = self._start()
            elif not self._stream.needs_input:
                packed = b""
            elif not (packed := self._raw.read(max(len(buffer) // 2, _PIECE))):
                raise EOFError("it ends inside a compressed stream")
            data = self._stream.decompress(packed, len(buffer))
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)


class Recoded(_Unpacking):
    """Text in another encoding, as UTF-8."""

    def __init__(self, raw: BinaryIO, encoding: str, path: str) -> None:
        self._raw, self._path = io.TextIOWrapper(raw, encoding, newline=""), path
        self._rest = io.BytesIO()

    def readinto(self, buffer: Any) -> int:
        if not (count := self._rest.readinto(buffer)):
            try:
                self._rest = io.BytesIO(self._raw.read(_PIECE).encode())
            except UnicodeError as error:
                raise ValueError(f"{self._path}: {error}; check encoding=") from None
            count = self._rest.readinto(buffer)
        self._at += count
        return count


def _open_only_member(raw: BinaryIO, path: str) -> IO[bytes]:
    try:
        archive = zipfile.ZipFile(raw)
        names = [n for n in archive.namelist() if not re.search(r"/$|(^|/)(\.|__MACOSX)", n)]
        if len(names) == 1:
            return archive.open(names[0])
    except (zipfile.BadZipFile, RuntimeError) as error:  # the latter for a password
        raise ValueError(f"{path} is cut short, damaged or no zip file: {error}") from None
    raise ValueError(
        f"{path} holds {len(names)} files, {names[:8]}; choose with a pattern such as "
        f"zip://**/*{os.path.splitext(plain_name(path))[1]}::{path}"
    )


class Decompressed(_Unpacking):
    """The contents of a compressed file. It seeks forward only."""

    def __init__(self, raw: BinaryIO, compression: str, path: str, has_lines: bool = False) -> None:
        self._raw, self._path, self._compression = raw, path, compression
        self._has_lines, self._lines = has_lines, 0
        self._stream: Any
        if compression == "zip":
            with ExitStack() as refused:
                refused.enter_context(raw)
                self._stream = _open_only_member(raw, path)
                refused.pop_all()
        elif compression == "gzip":
            self._stream = codec(compression).open(raw)
        else:
            self._stream = Joined(raw, compression)

    def readinto(self, buffer: Any) -> int:
        try:
            count: int = self._stream.readinto(memoryview(buffer)[: 2**22])
            if not count and not self._raw.tell():
                raise EOFError("it is empty")  # which gzip would let pass
        except Exception as error:
            if is_store_fault(error) or (isinstance(error, OSError) and error.errno):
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
        if self._has_lines and self._at > _USUAL_GROWTH * self._raw.tell():
            self._count_lines(np.frombuffer(buffer, np.uint8, count))
        return count

    def _count_lines(self, data: Any) -> None:
        self._lines += max(int(np.count_nonzero(data == end)) for end in b"\r\n")
        if self._lines > max(_FREE_LINES, _MOST_LINES_PER_BYTE * self._raw.tell()):
            raise ValueError(
                f"{self._path} has over {_FREE_LINES} lines, and over {_MOST_LINES_PER_BYTE} for "
                "each compressed byte; if that is right, decompress it first"
            )
