"""What one scan of each file found: a summary that a start needs, and arrays mapped when due.

The arrays come from entries in the cache folder, or from a portable index.
"""

from __future__ import annotations

import mmap
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardpipe.core.block import Ints, offsets_of
from shardpipe.core.faults import blaming_the_store
from shardpipe.core.lazy import cached_property
from shardpipe.execution.cores import for_each
from shardpipe.storage.files import File
from shardpipe.storage.indexes.cached import CachedEntries
from shardpipe.storage.indexes.entries import PAGE, Entries, Scan, Scanned, padded
from shardpipe.storage.indexes.portable import IndexedFiles, WrittenFiles
from shardpipe.storage.mapped import MOST_MAPPED, aligned_starts, gather, reserve

__all__ = ["Indexes", "Scan", "Scanned", "indexed"]

_MOST_PLACED = 2**12  # of an index that has too many parts to map them all


def indexed(files: Sequence[File], kind: str, scan: Scan, early: Sequence[str] = ()) -> Indexes:
    """Scan the files that have no index yet, on threads and in turn with other processes.

    `kind` names the scan, its version and its options, as in "tar 1". `scan` must pickle.
    `early` names the arrays that a start needs of every file.
    """
    if isinstance(files, IndexedFiles | WrittenFiles) and (own := files.entries(kind, scan, early)):
        return Indexes(own)
    return Indexes(CachedEntries(files, kind, scan, early))


@dataclass
class _Range:
    """Memory with a place for every entry."""

    memory: mmap.mmap
    missing: NDArray[np.bool_]  # for each page
    placed: int = 0
    whole: bool = False


class Indexes:
    """Each array is int64, or uint8 if the scan gave bytes. A pickle holds only the early ones."""

    def __init__(self, entries: Entries) -> None:
        self._entries, self.summary, self.files = entries, entries.summary, entries.files
        self.info = self.summary.file_infos()  # equal ones are one object
        self._sizes = self.summary.entry_sizes()
        self._starts = aligned_starts(self._sizes)
        self._places: dict[str, Ints] = {}  # bytes
        at = self._starts[:-1]
        for name, width in self.summary.widths.items():
            self._places[name], at = at, at + padded(self.counts(name) * width)
        self._range: _Range | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_range": None}

    @cached_property
    def version(self) -> str:
        return self._entries.version()

    def derived(self, key: object, compute: Callable[[], NDArray[Any]]) -> NDArray[Any]:
        """An array about all the files. A portable index keeps those that its builder asked for."""
        return (
            self.files.derived(key, compute) if isinstance(self.files, IndexedFiles) else compute()
        )

    def counts(self, name: str) -> Ints:
        """The length of this array in each file."""
        return self.summary.counts[name]

    def array(self, number: int, name: str) -> NDArray[Any]:
        """A read-only view of one file's array."""
        if name in self.summary.early:
            return self.summary.part(number, name).astype(self._dtype(name))
        start, count = int(self._places[name][number]), int(self.counts(name)[number])
        stop = start + count * self.summary.widths[name]
        memory = self._memory(np.append(np.arange(start, stop, PAGE), stop - 1))
        return np.frombuffer(memory, self._dtype(name), count, start)

    def joined(self, name: str) -> Ints:
        """This array of all the files, end to end."""
        if name in self.summary.early:
            return self.summary.early[name].astype(np.int64)
        return np.concatenate([self.array(n, name).copy() for n in range(len(self.files))])

    def reduced(self, reduce: np.ufunc, name: str, values: NDArray[Any]) -> Ints:
        """The sum or the maximum, for each file, of `values` that go with this joined array."""
        result, filled = np.zeros(len(self.files), np.int64), self.counts(name) > 0
        result[filled] = reduce.reduceat(values, offsets_of(self.counts(name))[:-1][filled])
        return result

    def gather(self, name: str, numbers: Ints, items: Ints) -> NDArray[Any]:
        """Item `items[i]` of this array in file `numbers[i]`, for each i."""
        dtype = self._dtype(name)
        offsets = self._places[name][numbers] + np.multiply(items, dtype.itemsize)
        view = np.frombuffer(self._memory(offsets), dtype)
        return view[offsets >> (dtype.itemsize.bit_length() - 1)]  # type: ignore[no-any-return]

    def runs(self, name: str, numbers: Ints, rows: Ints, size: int) -> NDArray[Any]:
        """The same for an array whose rows have `size` items, as (rows, size)."""
        width = size * self.summary.widths[name]
        offsets = self._places[name][numbers] + rows * width
        return gather(self._memory(offsets, width), offsets, width).view(self._dtype(name))

    def _dtype(self, name: str) -> np.dtype[Any]:
        return np.dtype("u1" if self.summary.widths[name] == 1 else "<i8")

    def _memory(self, offsets: Ints, width: int = 1) -> mmap.mmap:
        """Memory in which `width` bytes from these offsets, at most a page, can be read."""
        found, parts = self._range, self._entries.parts
        if found and found.whole:
            return found.memory
        pages = (np.append(offsets, offsets + width - 1) if width > 1 else offsets) // PAGE
        if found and not found.missing[pages].any():
            return found.memory
        # Linux limits a process's mappings. The old range lasts as long as it has readers.
        if not found or (parts > MOST_MAPPED and found.placed > _MOST_PLACED):
            borders = np.arange(self._starts[-1] // PAGE) * PAGE
            owners = self._starts.searchsorted(borders, "right") - 1
            missing = borders - self._starts[owners] < self._sizes[owners]
            found = self._range = _Range(reserve(int(self._starts[-1])), missing)
        due = np.unique(pages[found.missing[pages]]).tolist()
        with blaming_the_store():
            for_each(
                lambda page: self._place(found, page), due, self._entries.remote and len(due) > 1
            )
        found.whole = found.placed >= parts and not found.missing.any()
        return found.memory

    def _place(self, into: _Range, page: int) -> None:
        if into.missing[page]:
            number = int(self._starts.searchsorted(page * PAGE, "right")) - 1
            start, stop = self._starts[number : number + 2].tolist()
            span = self._entries.place(number, page * PAGE - start, into.memory, start, stop)
            into.missing[span[0] // PAGE : -(-span[1] // PAGE)] = False
            into.placed += 1
