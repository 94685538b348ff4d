"""The base of sources over files of named arrays, such as HDF5's. A row is a slice of each."""

from __future__ import annotations

import math
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from cachetools import LRUCache
from torch import Tensor

from shardpipe.core.block import Ints, offsets_of
from shardpipe.core.faults import blaming_the_store
from shardpipe.core.fingerprint import digest
from shardpipe.execution.cores import for_each
from shardpipe.formats.custom.builtin import BuiltIn
from shardpipe.formats.memory import read_rows
from shardpipe.formats.records.spans import require_columns
from shardpipe.formats.tables.gathering import Groups
from shardpipe.storage.files import File, check_local, version_of

# These decide the row groups, and so the order of a shuffle.
MOST_OPEN = 128  # files
_LEAST_BYTES, _MANY_FILES_BYTES, _REMOTE_BYTES, _MOST_BYTES = 2**17, 2**20, 2**22, 2**28
_OBJECT_BYTES = 2**12  # assumed of a text or a list

_HELD_BYTES = 2**29  # of the arrays that open files keep in memory


class Layout(NamedTuple):
    """How an array is stored."""

    shape: tuple[int, ...]
    dtype: str
    item_bytes: int
    chunk: tuple[int, ...] | None = None  # None if any part can be read alone
    axis: str | None = None  # the name of its first dimension

    @classmethod
    def of(cls, shape: Any, dtype: np.dtype[Any], chunk: Any = None, axis: Any = None) -> Self:
        name = {"U": "text", "T": "text", "S": "bytes"}.get(dtype.kind) or dtype.name
        size = _OBJECT_BYTES if dtype.kind in "OT" else dtype.itemsize
        return cls(tuple(shape), name, size, chunk and tuple(chunk), axis)

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.item_bytes

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunk or ()) * self.item_bytes


class NamedArrays(BuiltIn):
    """A subclass says how to `scan` and to `open_file` one of its `places`.

    A place is a `File`, or anything else that has a `path` and knows whether it is `remote`.
    """

    def __init__(self, places: Sequence[Any], columns: Sequence[str] | None) -> None:
        self.places, self.columns = places, columns
        self.relied_on: dict[str, list[File]] = {}  # by a place's path, other local files
        found = for_each(self._scan, places, any(place.remote for place in places))
        # A file with no rows has whatever types its writer fell back on.
        first = next((n for n, own in enumerate(found) if _count_rows(own, columns)), 0)
        self.names = list(columns or _choose_columns(found[first]))
        self.layouts, counts, groups = found[first], [], []
        if not self.names:
            raise ValueError(f"{places[first].path} holds no array with an axis of rows")
        for place, own in zip(places, found, strict=True):
            self._check(place.path, own, places[first].path)
            counts.append(own[self.names[0]].shape[0])
            groups.append(self._size_groups([own[name] for name in self.names], place.remote))
        self.offsets, self._group_rows = offsets_of(np.array(counts)), groups
        # An array that is one chunk may stay in memory while its file is open.
        self._held = [sum(own[name].chunk_bytes for name in self.names) for own in found]
        largest = max(map(min, groups, counts))
        self.row_group_bytes = largest * sum(self.layouts[name].row_bytes for name in self.names)

    def scan(self, place: Any) -> dict[str, Layout]:
        """Its arrays that have an axis."""
        raise NotImplementedError

    def open_file(self, place: Any) -> Mapping[str, Any]:
        """At least the arrays of `names`: tensors, or anything with NumPy's indexing."""
        raise NotImplementedError

    def _scan(self, place: Any) -> dict[str, Layout]:
        with self.blaming(place):
            return self.scan(place)

    def _check(self, path: str, own: dict[str, Layout], first: str) -> None:
        odd = {*_choose_columns(own)} - {*self.names}
        if odd and not self.columns and _count_rows(own, None):
            raise ValueError(
                f"{first} has no array {min(odd)!r}, which {path} has; choose with "
                f"columns={[name for name in self.names if name in own]}"
            )
        require_columns(self.names, own, path)
        lengths = {name: own[name].shape[0] for name in self.names}
        if len(set(lengths.values())) > 1:
            rows = _count_rows(own, self.names)
            raise ValueError(
                f"the arrays of {path} differ in length, {lengths}; choose with "
                f"columns={[name for name, length in lengths.items() if length == rows]}"
            )
        for name in self.names:
            one, other = ((a.dtype, a.shape[1:]) for a in (own[name], self.layouts[name]))
            if lengths[name] and one != other:
                raise ValueError(
                    f"{path} has rows of {one[0]} {one[1]} in {name!r}, but {first} has "
                    f"{other[0]} {other[1]}; read them apart and concat(), or choose with columns="
                )

    def _size_groups(self, layouts: list[Layout], remote: bool) -> int:
        """The rows in a group: whole chunks of the largest array, and few of any other's twice."""
        total = max(sum(each.row_bytes for each in layouts), 1)
        chunks = [(each.chunk[0] if each.chunk else 1, each.row_bytes) for each in layouts]
        step = max(chunks, key=lambda each: each[1])[0] or 1
        rows = max(min(n, -(-4 * n * size // total)) for n, size in chunks)
        least = _LEAST_BYTES * (rows > 1)
        if remote or len(self.places) > MOST_OPEN:  # lanes keep few files open at a time
            least = _REMOTE_BYTES if remote else _MANY_FILES_BYTES
        rows = -(-max(rows, least // total, 1) // step) * step
        most = max(_MOST_BYTES, sum(each.chunk_bytes for each in layouts))
        return min(rows, max(most // total, 1))

    def __len__(self) -> int:
        return int(self.offsets[-1])

    def files(self) -> Sequence[Any]:
        return self.places

    def file_offsets(self) -> Ints:
        return self.offsets

    def row_groups(self) -> Ints | None:
        if max(self._group_rows) == 1:
            return None
        starts = map(np.arange, self.offsets[:-1], self.offsets[1:], self._group_rows)
        return np.concatenate([*starts, self.offsets[-1:]])

    def chunk_shape(self, column: str) -> tuple[int, ...] | None:
        return self.layouts[column].chunk

    def stamp(self, start: int, stop: int) -> str | None:
        place = self.places[int(self.offsets.searchsorted(start, "right")) - 1]
        dear = place.remote or any(map(self.chunk_shape, self.names))
        return digest(self.names, version_of([place.pinned()])) if dear else None

    def open(self) -> None:
        self._opened: LRUCache[int, _Opened] = LRUCache(_HELD_BYTES, lambda each: each.weight)
        self._lock = threading.Lock()

    def _arrays(self, number: int) -> Mapping[str, Any]:
        with self._lock:
            if not (opened := self._opened.get(number)):
                weight = min(max(self._held[number], _HELD_BYTES // MOST_OPEN), _HELD_BYTES)
                opened = self._opened[number] = _Opened(weight)
        with opened.lock:
            if not opened.arrays:
                with self.blaming(place := self.places[number]):
                    opened.arrays = self.open_file(place)
            return opened.arrays

    def read(self, rows: Ints) -> dict[str, Any]:
        return self.read_region(rows, ())

    def read_region(self, rows: Ints, region: tuple[slice, ...]) -> dict[str, Any]:
        if not len(rows):
            return self.read_file(int(self.offsets[1:].astype(bool).argmax()), rows, region)
        groups = Groups(self.offsets[:-1], rows)
        pairs = zip(groups.counts(), groups.rows(), strict=True)
        first, *others = (self.read_file(number, own, region) for number, own in pairs)
        if not others:
            return first
        order = groups.spread(np.arange(len(rows)))
        return {name: _join([own[name] for own in (first, *others)])[order] for name in first}

    def read_file(self, number: int, rows: Ints, region: tuple[slice, ...]) -> dict[str, Any]:
        try:
            with blaming_the_store():
                arrays, layouts = self._arrays(number), self.layouts
                cuts = {name: region[: len(layouts[name].shape) - 1] for name in self.names}
                return {name: _take(arrays[name], rows, cut) for name, cut in cuts.items()}
        finally:
            check_local(self.relied_on.get(self.places[number].path, ()))


class _Opened:
    """One file's arrays, which one thread opens while others use other files."""

    def __init__(self, weight: int) -> None:
        self.weight, self.lock = weight, threading.Lock()
        self.arrays: Mapping[str, Any] = {}


def _take(array: Any, rows: Ints, region: tuple[Any, ...]) -> Any:
    if isinstance(array, Tensor):  # of a type that NumPy lacks
        return array[(torch.from_numpy(rows), *region)]
    found = read_rows(array, rows, region)
    if found.dtype.hasobject and found.ndim == 1:  # arrays of any length become tensors too
        for row, value in enumerate(found):
            found[row] = torch.tensor(value) if isinstance(value, np.ndarray) else value
    return found


def _join(parts: list[Any]) -> Any:
    return torch.cat(parts) if isinstance(parts[0], Tensor) else np.concatenate(parts)


def _largest(layouts: Mapping[str, Layout]) -> Layout | None:
    return max(layouts.values(), key=lambda each: each.shape[0] * each.row_bytes, default=None)


def _count_rows(layouts: Mapping[str, Layout], columns: Sequence[str] | None) -> int:
    largest = _largest({k: own for k, own in layouts.items() if not columns or k in columns})
    return largest.shape[0] if largest else 0


def _choose_columns(layouts: Mapping[str, Layout]) -> list[str]:
    """Where dimensions have names, as in xarray's data, those of other ones are left out."""
    axis = largest.axis if (largest := _largest(layouts)) else None
    return [name for name, own in layouts.items() if not (axis and own.axis) or own.axis == axis]
