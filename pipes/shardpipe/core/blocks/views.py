"""Lists of numbers that stay where they are stored, until a pack copies the parts it needs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple, Self, final

import numpy as np
from numpy.typing import NDArray

from shardpipe import kernels
from shardpipe.core import buffers
from shardpipe.core.block import Block, Ints, offsets_of, part_order


class Store(NamedTuple):
    """A flat array, and its address."""

    array: NDArray[Any]
    address: int

    @staticmethod
    def of(array: NDArray[Any]) -> Store:
        array = np.ascontiguousarray(array, array.dtype.newbyteorder("="))
        return Store(array, array.ctypes.data)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.array.dtype


@final
@dataclass(slots=True, eq=False)
class Views(Block):
    """Runs in the memory of others, which no user may see."""

    stores: Sequence[Store]
    which: Ints  # (rows,): its store
    starts: Ints  # (rows,)
    counts: Ints  # (rows,)

    @staticmethod
    def over(values: NDArray[Any], offsets: Ints) -> Views:
        counts = offsets[1:] - offsets[:-1]
        return Views([Store.of(values)], np.zeros(len(counts), np.int64), offsets[:-1], counts)

    @staticmethod
    def of(arrays: Sequence[NDArray[Any]]) -> Views:
        """A copy of these, with a store for each dtype."""
        counts = np.fromiter(map(len, arrays), np.int64, len(arrays))
        if len(kinds := list({array.dtype for array in arrays})) == 1:
            return Views.over(np.concatenate(arrays), offsets_of(counts))
        which = np.array([kinds.index(array.dtype) for array in arrays], np.int64)
        groups = (np.flatnonzero(which == kind).tolist() for kind in range(len(kinds)))
        parts = [Views.of([arrays[row] for row in rows]) for rows in groups]
        return Views.joined(parts).take(part_order(which)) if parts else Views([], *[counts] * 3)

    def __reduce__(self) -> tuple[Any, ...]:
        return Views.of, (self.rows(),)

    def __len__(self) -> int:
        return len(self.which)

    def rows(self) -> list[Any]:
        arrays = [store.array for store in self.stores]
        runs = zip(self.which.tolist(), self.starts.tolist(), self.counts.tolist(), strict=True)
        return [arrays[i][start : start + count] for i, start, count in runs]

    def cut(self, start: int, stop: int) -> Views:
        return self.take(slice(start, stop))

    def take(self, index: Ints | slice) -> Views:
        return Views(self.stores, self.which[index], self.starts[index], self.counts[index])

    def nbytes(self) -> int:
        return int(self.counts.sum()) * self.stores[0].dtype.itemsize if self.stores else 0

    def weight(self) -> int:
        # The runs are not copied, but they keep their stores alive: each item counts for a byte.
        return 3 * self.which.nbytes + int(self.counts.sum())

    @classmethod
    def joined(cls, blocks: Sequence[Self]) -> Views:
        stores: list[Store] = []
        which = []
        for block in blocks:  # a stream joins what is left again and again, so unused ones must go
            used = np.bincount(block.which) > 0
            which.append(used.cumsum()[block.which] + (len(stores) - 1))
            stores += compress(block.stores, used.tolist())
        starts, counts = [block.starts for block in blocks], [block.counts for block in blocks]
        return Views(stores, *map(np.concatenate, (which, starts, counts)))

    def pieces(self, starts: Ints, counts: Ints) -> Views:
        """As `row[start : start + count]` of each."""
        starts = np.minimum(starts, self.counts)
        counts = np.minimum(counts, self.counts - starts)
        return Views(self.stores, self.which, self.starts + starts, counts)

    def dtypes(self) -> set[np.dtype[Any]]:
        if len(found := {store.dtype for store in self.stores}) == 1:
            return found
        return {self.stores[i].dtype for i in np.unique(self.which).tolist()}

    def with_gaps(self, places: Ints, gaps: Ints) -> Views:
        """With a row of so many zeros before each of `places`. The rows have one dtype."""
        (dtype,) = self.dtypes()
        return Views(
            [*self.stores, Store.of(np.zeros(gaps.max(), dtype))],
            np.insert(self.which, places, len(self.stores)),
            np.insert(self.starts, places, 0),
            np.insert(self.counts, places, gaps),
        )

    def laid(self, wide: np.dtype[Any]) -> NDArray[Any]:
        """The rows, which have one dtype, end to end as `wide`."""
        (dtype,), which = self.dtypes(), self.which
        bases, sizes = np.array([(own.address, own.array.size) for own in self.stores]).T
        inside = (
            (self.starts >= 0) & (self.counts >= 0) & (self.starts + self.counts <= sizes[which])
        )
        if not inside.all():
            raise ValueError("a document lies outside its file, which is cut short or damaged")
        result = buffers.empty((int(self.counts.sum()),), wide)
        # The kernel knows no float16, so what needs no conversion is copied as plain words.
        source, target = [np.dtype(f"i{wide.itemsize}")] * 2 if dtype == wide else (dtype, wide)
        addresses, counts = bases[which] + self.starts * dtype.itemsize, self.counts.copy()
        kernels.packs.copy_runs(addresses, counts, np.empty(0, source), result.view(target))
        return result
