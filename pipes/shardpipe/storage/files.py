"""A data file, local or remote: reading it, and noticing that it has changed."""

from __future__ import annotations

import hashlib
import io
import os
import re
import stat
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, BinaryIO, cast

import numpy as np

from shardpipe.core.block import Ints
from shardpipe.core.faults import Waited, blaming_the_store, changed
from shardpipe.execution.cores import for_each
from shardpipe.storage.remote import Store, same_version
from shardpipe.storage.streams import (
    Decompressed,
    Download,
    Ranges,
    Recoded,
    Watched,
    compression_of,
    encoding_named,
    plain_name,
)

_MOST_NAMED = 4
_SAMPLED_FILES, _SAMPLE_BYTES = 8, 2**15  # part of the state format
_CHECK_SECONDS = 0.002  # of one round of checks
_CHECK_SHARE = 0.005  # of the time that goes to them
# The parameters of signed URLs in S3, CloudFront, GCS and Azure.
_SIGNING = re.compile(
    r"(x-amz-[^=]*|x-goog-[^=]*|signature|expires|awsaccesskeyid|googleaccessid|policy|key-pair-id"
    r"|token|sig|s[eiprstv]|sip|spr|srt|sk(oid|tid|[estv]))=",
    re.I,
)
_COMMIT = re.compile("@[0-9a-f]{40}/")


@dataclass(frozen=True, slots=True)
class File(Waited):
    """A file as it was when it was found. It pickles, and holds nothing open."""

    path: str  # absolute, or a URL without its secrets
    size: int  # as stored
    version: str = ""  # its times, or its ETag
    compression: str | None = None  # by suffix: "gzip", "zstd", "bz2", "lzma" or "zip"
    store: Store | None = field(default=None, repr=False, compare=False)
    address: str = field(default="", repr=False)  # what the store calls it, secrets included
    # Set for a scan. It is told how far `stream` has got, and raises if the scan should stop.
    watch: Callable[[int], None] | None = field(default=None, repr=False, compare=False)
    link: str = field(default="", repr=False, compare=False)  # a URL without its archive's
    inode: int = field(default=0, repr=False, compare=False)
    encoding: str | None = field(default=None, repr=False)  # of text, if not UTF-8
    # Set for a file that an index lists. It finds the file, and raises if that is another one.
    resolve: Callable[[], File] | None = field(default=None, repr=False, compare=False)
    # Set instead if its reads check it. After one has failed, this may raise a better error.
    explain: Callable[[], object] | None = field(default=None, repr=False, compare=False)
    generation: str = field(default="", repr=False, compare=False)  # see `Store.generation`

    def pinned(self) -> File:
        """The file with the version that is being read."""
        return self.resolve() if self.resolve else self

    @property
    def remote(self) -> bool:
        return self.store is not None

    @property
    def sequential(self) -> bool:
        """Whether its contents differ from the stored bytes, and have no way in but the start."""
        return bool(self.compression or self.encoding)

    @property
    def mappable(self) -> bool:
        return not self.remote and not self.sequential

    @property
    def plain_path(self) -> str:
        return plain_name(self.path)

    def open(self) -> BinaryIO:
        """The bytes as stored, seekable. Each read of a remote file is one request."""
        if self.resolve:
            return self.resolve().open()
        if self.store:
            return cast(BinaryIO, Ranges(self.read, self.size))
        with blaming_the_store():
            handle = open(self.path, "rb")  # noqa: SIM115
        if not self.matches(os.fstat(handle.fileno())):
            handle.close()
            raise changed(self.path)
        return handle

    def read(self, start: int, stop: int) -> bytes:
        """The stored bytes from `start` to `stop`, or to the end if that comes first."""
        stop = min(stop, self.size)
        if stop <= start:
            return b""
        if not self.store:
            with self.open() as handle:
                handle.seek(start)
                return handle.read(stop - start)
        own, data = self.pinned(), None
        with suppress(FileNotFoundError) if self.explain else nullcontext():
            data = self.store.read(own.address, start, stop, own.size, own.version, own.generation)
        if data is not None:
            return data
        if self.explain:
            self.explain()
        raise changed(self.path)

    def download(self) -> Download:
        """A remote file's bytes as stored, for reading forward."""

        def fetch(start: int, stop: int) -> bytes:
            data = self.read(start, stop)
            self.check()
            return data

        return Download(fetch, self.size)

    def stream(self, has_lines: bool = False) -> BinaryIO:
        """The contents, decompressed, in UTF-8 and buffered, for reading and seeking forward."""
        stream: Any = self.download() if self.store else self.open()
        if self.watch:
            stream = Watched(stream, self.watch)
        if self.store or self.watch:
            stream = io.BufferedReader(stream, 2**16 if self.store else io.DEFAULT_BUFFER_SIZE)
        if self.compression:
            stream = Decompressed(stream, self.compression, self.path, has_lines)
            stream = io.BufferedReader(stream, 2**16)
        if self.encoding:
            stream = io.BufferedReader(Recoded(stream, self.encoding, self.path), 2**16)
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
        """Raise if it has been written since it was found, unless each read does that."""
        if self.resolve:
            return self.resolve().check()
        if self.generation or (self.store and self.store.checks_reads):
            return
        if self.store:
            now = self.current()
            same = now.size == self.size and same_version(now.version, self.version)
        else:
            with blaming_the_store():
                same = self.matches(os.stat(self.path))
        if not same:
            raise changed(self.path)

    def matches(self, status: os.stat_result) -> bool:
        """Whether a local file is as it was found. One without a version has only its size."""
        written, _, touched = self.version.partition("|")
        if status.st_size != self.size or (written and int(written) != status.st_mtime_ns):
            return False
        # A chmod changes the ctime alone, and some mounts renumber the files that they forget.
        return not written or status.st_ino == self.inode or int(touched) == status.st_ctime_ns


class FileList(Sequence[File]):
    """Files that are kept as arrays. A `File` is made for the one that is asked for."""

    sizes: Ints
    mappable: bool  # whether all are

    def __len__(self) -> int:
        return len(self.sizes)

    def paths(self) -> Iterator[str]:
        raise NotImplementedError


def paths_of(files: Sequence[File]) -> Iterator[str]:
    return files.paths() if isinstance(files, FileList) else (file.path for file in files)


def sizes_of(files: Sequence[File]) -> Ints:
    return files.sizes if isinstance(files, FileList) else np.array([file.size for file in files])


def all_mappable(files: Sequence[File]) -> bool:
    return files.mappable if isinstance(files, FileList) else all(file.mappable for file in files)


class Patrol:
    """Checks local files that stay mapped: every second or more often, and a few at a time."""

    def __init__(self, files: Sequence[File]) -> None:
        self.files, self._next, self._due = files, 0, 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        return Patrol, (self.files,)

    @property
    def due(self) -> bool:
        return time.monotonic() >= self._due

    def check(self, used: Iterable[int] = ()) -> None:
        """The files with these numbers first, and then the others in turn, while there is time."""
        start, first = time.monotonic(), dict.fromkeys(used)
        turns = ((self._next + step) % len(self.files) for step in range(len(self.files)))
        number = self._next
        for number in chain(first, (number for number in turns if number not in first)):
            self.files[number].check()
            if time.monotonic() - start > _CHECK_SECONDS and number not in first:
                break
        now = time.monotonic()
        self._next, self._due = number + 1, now + min((now - start) / _CHECK_SHARE, 1)


def _file(path: str, size: int, version: str, **more: Any) -> File:
    return File(path, size, version, compression_of(path), **more)


def local_file(path: str) -> File:
    if stat.S_ISFIFO((status := os.stat(path)).st_mode):
        raise ValueError(f"{path} is a pipe, which has no offsets; save it, or use from_iterable")
    return _file(
        path, status.st_size, f"{status.st_mtime_ns}|{status.st_ctime_ns}", inode=status.st_ino
    )


def remote_file(store: Store, address: str, info: Mapping[str, Any]) -> File:
    if info.get("size") is None:
        raise OSError(f"the server gives no size for {store.shown(address)}; download it first")
    remote = {"store": store, "address": address, "link": store.link(address)}
    remote["generation"] = store.generation(info)
    return _file(store.shown(address), info["size"], store.version(info), **remote)


def in_encoding(files: Sequence[File], encoding: str) -> Sequence[File]:
    name = encoding_named(encoding)
    return files if name == "utf-8" else [replace(file, encoding=name) for file in files]


def check_local(files: Sequence[File]) -> None:
    """Raise if one has changed. Remote files, and an index's, are checked as they are read."""
    for file in () if isinstance(files, FileList) else files:
        if not file.remote:
            file.check()


def fingerprint(files: Sequence[File]) -> str:
    """Relative names and sizes, so that data is the same wherever it is moved."""
    paths, sizes = list(paths_of(files)), sizes_of(files).tolist()
    links = paths if isinstance(files, FileList) else [file.link or file.path for file in files]
    if links is not paths and len(set(links)) >= len(set(paths)):  # or only their archives differ
        paths = links
    root = os.path.commonprefix(paths).rfind("/") + 1  # noqa: RUF071
    names = [f"{path[root:]}: {size} bytes" for path, size in zip(paths, sizes, strict=True)]
    if len(names) <= _MOST_NAMED:
        return ", ".join(names)
    digest = hashlib.sha256(os.fsencode("\n".join(names))).hexdigest()[:12]
    return f"{len(files)} files, {sum(sizes)} bytes, digest {digest}"


def _unsigned(address: str) -> str:
    """Without what changes each time that a URL is signed, or that a repository gets a commit."""
    if address.startswith("http") and "?" in address:
        url, _, query = address.partition("?")
        return "?".join(
            [url, "&".join(p for p in query.split("&") if not _SIGNING.match(p))]
        ).rstrip("?")
    return _COMMIT.sub("/", address, 1) if "@" in address else address


def lasting_version(file: File) -> str:
    """Its version without a local file's ctimes, which a chmod changes."""
    return file.version if file.remote or file.resolve else "|".join(file.version.split("|")[::2])


def key_of(file: File) -> str:
    return version_of([replace(file, version=lasting_version(file))])


def version_of(files: Sequence[File]) -> str:
    """A key for what is cached about these files. It changes when any is written or moved."""
    facts = [(f.path, _unsigned(f.address), f.size, f.version, f.compression) for f in files]
    encodings = "".join(file.encoding or "" for file in files)
    return hashlib.sha256(f"{facts}{encodings}".encode()).hexdigest()[:32]


def _read_middle(file: File) -> bytes:
    # A gzip header holds the time of compression.
    start = max((file.size - _SAMPLE_BYTES) // 2, 10 if file.compression else 0)
    return file.read(start, start + _SAMPLE_BYTES)


def sample_of(file: File) -> int:
    return zlib.crc32(_read_middle(file))


def sample_content(files: Sequence[File]) -> str:
    """A digest of the middle of a few files, which tells apart shards of one name and size."""

    last, parts = len(files) - 1, _SAMPLED_FILES - 1
    chosen = [files[number] for number in sorted({last * n // parts for n in range(parts + 1)})]
    samples = for_each(_read_middle, chosen, any(file.remote for file in chosen))
    return hashlib.sha256(b"".join(samples)).hexdigest()[:12]
