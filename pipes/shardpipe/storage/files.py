"""A data file, local or remote: reading it, and noticing that it has changed."""

from __future__ import annotations

import hashlib
import io
import os
import stat
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, BinaryIO, cast

from shardpipe.storage.remote import Store, stamp
from shardpipe.storage.streams import COMPRESSIONS, Decompressed, Ranges, Watched, plain_name

_MOST_NAMED = 4
_STREAMED_BYTES = 2**23  # in one request


@dataclass(frozen=True, slots=True)
class File:
    """A file as it was when it was found. It pickles, and holds nothing open."""

    path: str  # absolute, or a URL without its secrets
    size: int  # as stored
    version: str = ""  # its times, or its ETag
    compression: str | None = None  # by suffix: "gzip", "zstd", "bz2" or "lzma"
    store: Store | None = field(default=None, repr=False, compare=False)
    address: str = field(default="", repr=False)  # what the store calls it, secrets included
    # Set for a scan. It is told how far `stream` has got, and raises if the scan should stop.
    watch: Callable[[int], None] | None = field(default=None, repr=False, compare=False)

    @property
    def remote(self) -> bool:
        return self.store is not None

    @property
    def mappable(self) -> bool:
        return not self.remote and not self.compression

    @property
    def plain_path(self) -> str:
        return plain_name(self.path)

    def open(self) -> BinaryIO:
        """The bytes as stored, seekable. Each read of a remote file is one request."""
        return cast(BinaryIO, Ranges(self.read, self.size)) if self.store else open(self.path, "rb")

    def read(self, start: int, stop: int) -> bytes:
        """The stored bytes from `start` to `stop`, or to the end if that comes first."""
        stop = min(stop, self.size)
        if stop <= start:
            return b""
        if self.store:
            return self.store.read(self.address, start, stop, self.size)
        with self.open() as handle:
            handle.seek(start)
            return handle.read(stop - start)

    def stream(self) -> BinaryIO:
        """The contents, decompressed and buffered, for reading and seeking forward."""
        stream: Any = self.open()
        if self.watch:
            stream = Watched(stream, self.watch)
        if self.store or self.watch:
            size = _STREAMED_BYTES if self.store else io.DEFAULT_BUFFER_SIZE
            stream = io.BufferedReader(stream, min(size, self.size + 1))
        if self.compression:
            stream = io.BufferedReader(Decompressed(stream, self.compression, self.path), 2**16)
        return cast(BinaryIO, stream)

    def sibling(self, name: str) -> File:
        """The file at this path from the same folder, or a FileNotFoundError."""
        if not self.store:
            return local_file(os.path.join(os.path.dirname(self.path), name))
        address, *query = self.address.split("?", self.store.web)
        address = "?".join([f"{address.rpartition('/')[0]}/{name}", *query])
        return remote_file(self.store, address, self.store.info(address))

    def current(self) -> File:
        """The file as it is now."""
        if self.store:
            return remote_file(self.store, self.address, self.store.info(self.address))
        return local_file(self.path)

    def check(self) -> None:
        """Raise if it has been written since it was found."""
        now = self.current()
        # What follows a | may change while the bytes stay, as a ctime does at a chmod.
        if (now.size, now.version.split("|")[0]) != (self.size, self.version.split("|")[0]):
            raise OSError(f"{self.path} has changed since the pipe was built; build the pipe again")


def _file(path: str, size: int, version: str, store: Store | None = None, at: str = "") -> File:
    return File(path, size, version, COMPRESSIONS.get(os.path.splitext(path)[1].lower()), store, at)


def local_file(path: str) -> File:
    if stat.S_ISFIFO((status := os.stat(path)).st_mode):
        raise ValueError(f"{path} is a pipe, which has no offsets; save it, or use from_iterable")
    return _file(path, status.st_size, f"{status.st_mtime_ns}|{status.st_ctime_ns}")


def remote_file(store: Store, address: str, info: Mapping[str, Any]) -> File:
    if info.get("size") is None:
        raise OSError(f"the server gives no size for {store.shown(address)}; download it first")
    return _file(store.shown(address), info["size"], stamp(info), store, address)


def check_local(files: Sequence[File]) -> None:
    """Raise if one has changed. Remote files are checked as they are fetched."""
    for file in files:
        if not file.remote:
            file.check()


def fingerprint(files: Sequence[File]) -> str:
    """Relative names and sizes, so that data is the same wherever it is moved."""
    root = os.path.commonprefix([file.path for file in files]).rfind("/") + 1  # noqa: RUF071
    names = [f"{file.path[root:]}: {file.size} bytes" for file in files]
    if len(names) <= _MOST_NAMED:
        return ", ".join(names)
    digest = hashlib.sha256(os.fsencode("\n".join(names))).hexdigest()[:12]
    return f"{len(files)} files, {sum(file.size for file in files)} bytes, digest {digest}"


def version_of(files: Sequence[File]) -> str:
    """A key for what is cached about these files. It changes when any is written or moved."""
    facts = [(f.path, f.address, f.size, f.version, f.compression) for f in files]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
