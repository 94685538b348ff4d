"""What one scan of each file found, kept in the cache folder and mapped into memory.

An entry is a line of JSON and then its arrays, each padded to a multiple of 8 bytes, and a seal.
"""

from __future__ import annotations

import json
import os
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardpipe.core.block import Ints
from shardpipe.core.lazy import cached_property
from shardpipe.execution.cores import COMPUTE, IO
from shardpipe.execution.threads import Threads, pause
from shardpipe.storage import cache
from shardpipe.storage.atomic import atomic_write, synced
from shardpipe.storage.files import File, version_of
from shardpipe.storage.mapped import MappedFiles, gather

_FORMAT = 3
_SEALED_BYTES = 2**16
_QUIET_SECONDS = 2
_SHOWN_BYTES = 2**23


class Scanned(NamedTuple):
    arrays: Mapping[str, NDArray[Any] | Sequence[int] | bytes]  # the same names for every file
    info: Any = None  # a little JSON


Scan = Callable[[File], Scanned]


def indexed(files: Sequence[File], kind: str, scan: Scan) -> Indexes:
    """Scan the files that have no index yet, on threads and in turn with other processes.

    `kind` names the scan, its version and its options, as in "tar 1". `scan` must pickle.
    """
    return Indexes(files, kind, scan)


class Indexes:
    """Each array is int64, or uint8 if the scan gave bytes. A pickle holds none of them."""

    def __init__(self, files: Sequence[File], kind: str, scan: Scan) -> None:
        self.files, self._kind, self._scan = files, kind, scan
        self._views: dict[int, NDArray[Any]] = {}  # of all the entries, by width
        headers = self._open()
        self.info: list[Any] = [header["info"] for header in headers]  # for each file
        self._widths = {name: width for name, _, width in headers[0]["arrays"]}
        self._counts: dict[str, Ints] = {}
        self._places: dict[str, Ints] = {}  # in a view, in units of the array's width
        at = self._starts + [header["start"] for header in headers]
        for column, (name, width) in enumerate(self._widths.items()):
            self._counts[name] = np.array([header["arrays"][column][1] for header in headers])
            self._places[name] = at // width
            at = at + _padded(self._counts[name] * width)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_views": {}}

    @cached_property
    def version(self) -> str:
        return version_of(self.files)

    def counts(self, name: str) -> Ints:
        """The length of this array in each file."""
        return self._counts[name]

    def array(self, number: int, name: str) -> NDArray[Any]:
        """A read-only view of one file's array."""
        start = self._places[name][number]
        return self._view(name)[start : start + self._counts[name][number]]

    def joined(self, name: str) -> Ints:
        """This array of all the files, end to end."""
        return np.concatenate([self.array(number, name) for number in range(len(self.files))])

    def gather(self, name: str, numbers: Ints, items: Ints) -> NDArray[Any]:
        """Item `items[i]` of this array in file `numbers[i]`, for each i."""
        places: Ints = self._places[name][numbers] + items
        return self._view(name)[places]

    def runs(self, name: str, numbers: Ints, rows: Ints, size: int) -> NDArray[Any]:
        """The same for an array whose rows have `size` items, as (rows, size)."""
        kind = self._view(name).dtype
        offsets = (self._places[name][numbers] + rows * size) * kind.itemsize
        return gather(self._views[1].data, offsets, size * kind.itemsize).view(kind)

    def _view(self, name: str) -> NDArray[Any]:
        if not self._views:
            self._open()
        return self._views[self._widths[name]]

    def _open(self) -> list[dict[str, Any]]:
        paths = [cache.entry("indexes", f"{self._kind} {version_of([f])}") for f in self.files]
        headers = {path: _header(path) for path in paths}
        missing = {p: file for p, file in zip(paths, self.files, strict=True) if not headers[p]}
        if missing:
            self._build_all(missing)
            headers |= {path: _header(path) for path in missing}
        mapped = MappedFiles([File(str(path), headers[path]["size"]) for path in paths])
        self._starts = mapped.starts[:-1]
        memory = mapped.memory()
        self._views = {8: np.frombuffer(memory, "<i8"), 1: np.frombuffer(memory, "u1")}
        return [headers[path] for path in paths]

    def _build_all(self, missing: dict[Path, File]) -> None:
        from tqdm import tqdm

        class Bar(tqdm):  # type: ignore[type-arg]
            monitor_interval = 0  # or a thread would outlive the bar

        def build(wait: bool, path: Path) -> bool:
            file, reached = missing[path], 0

            def watch(offset: int) -> None:
                nonlocal reached
                pause()  # so that an error or Ctrl-C waits for no long scan
                if offset - reached >= min(_SHOWN_BYTES, file.size - reached):
                    with counting:
                        bar.update(offset - reached)
                    reached = offset

            with cache.locked(path, wait=wait) as mine:
                if mine and not _header(path):
                    arrays, info = self._scan(replace(file, watch=watch))
                    file.check()
                    with atomic_write(path, cache.PRIVATE) as draft:
                        _write(draft, arrays, {"kind": self._kind, "path": file.path, "info": info})
            if mine:
                watch(file.size)
            return mine

        remote = any(file.remote for file in missing.values())
        total = sum(file.size for file in missing.values())
        todo, counting = list(missing), threading.Lock()
        with (
            Bar(None, "Indexing", total, unit="B", unit_scale=True, delay=_QUIET_SECONDS) as bar,
            Threads(IO if remote else COMPUTE) as pool,
        ):
            # Passing over the files that others are at shares the work between ranks.
            for wait in False, True:
                built = pool.map(partial(build, wait), todo)
                todo = [path for path, done in zip(todo, built, strict=True) if not done]


def _padded(size: Any) -> Any:
    return -(-size // 8) * 8


def _write(handle: BinaryIO, given: Mapping[str, Any], header: dict[str, Any]) -> None:
    arrays = {
        name: np.frombuffer(a, "u1") if isinstance(a, bytes) else np.ascontiguousarray(a, "<i8")
        for name, a in sorted(given.items())
    }
    shapes = [[name, array.size, array.itemsize] for name, array in arrays.items()]
    line = json.dumps({"format": _FORMAT, "arrays": shapes, **header}).encode() + b"\n"
    for part in np.frombuffer(line, "u1"), *arrays.values():
        handle.write(part.data)
        handle.write(bytes(-handle.tell() % 8))
    handle.write(_seal(handle, line, size := handle.tell()))
    if size > _SEALED_BYTES:  # the seal would not show what a power cut undid before those
        synced(handle)


def _seal(handle: BinaryIO, line: bytes, size: int) -> bytes:
    """A checksum of the first line, the size and the end. Reading all would slow every start."""
    start = handle.seek(max(size - _SEALED_BYTES, 0))
    return zlib.crc32(line + size.to_bytes(8) + handle.read(size - start)).to_bytes(8)


def _header(path: Path) -> dict[str, Any]:
    """Empty unless the entry is there and whole."""
    with suppress(FileNotFoundError, NotADirectoryError), open(path, "rb") as handle:
        line, size = handle.readline(), handle.seek(0, os.SEEK_END)
        whole = size > 8 and _seal(handle, line, size - 8) == handle.read()
        if whole and (header := json.loads(line))["format"] == _FORMAT:
            return {**header, "start": _padded(len(line)), "size": size}
    return {}


def listed() -> Iterator[tuple[str, str, int]]:
    """The data file, the kind and the bytes of each index in the cache."""
    for path in sorted((cache.folder() / "indexes").glob("*")):
        if not path.suffix and (header := _header(path)):
            yield header["path"], header["kind"], header["size"]
