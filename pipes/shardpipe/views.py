"""Lists of numbers that stay where they are stored, until a pack copies the parts it needs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, NamedTuple, Protocol, Self, final, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from shardpipe import buffers
from shardpipe.block import Block, Ints, offsets_of
from shardpipe.node import Node

# Runs at a time. They stay in the cache, and too few views are alive to start the collector.
_JOINED = 256


class Store(NamedTuple):
    """A flat array. A memoryview is several times quicker to cut and copy."""

    data: memoryview  # of bytes
    dtype: np.dtype[Any]

    @staticmethod
    def of(array: NDArray[Any]) -> Store:
        return Store(np.ascontiguousarray(array).view(np.uint8).data, array.dtype)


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
        counts = np.diff(offsets)
        return Views([Store.of(values)], np.zeros_like(counts), offsets[:-1], counts)

    @staticmethod
    def of(arrays: Sequence[NDArray[Any]]) -> Views:
        """A copy of these, with a store for each dtype."""
        kinds: dict[np.dtype[Any], int] = {}
        which = np.array([kinds.setdefault(array.dtype, len(kinds)) for array in arrays], np.int64)
        counts = np.fromiter(map(len, arrays), np.int64, len(arrays))
        stores, starts = [], np.empty_like(counts)
        for number in kinds.values():
            rows = np.flatnonzero(which == number)
            stores.append(Store.of(np.concatenate([arrays[row] for row in rows.tolist()])))
            starts[rows] = offsets_of(counts[rows])[:-1]
        return Views(stores, which, starts, counts)

    def __reduce__(self) -> tuple[Any, ...]:
        return Views.of, (self.rows(),)

    def __len__(self) -> int:
        return len(self.which)

    def rows(self) -> list[Any]:
        arrays = [np.frombuffer(*store) for store in self.stores]
        runs = zip(self.which.tolist(), self.starts.tolist(), self.counts.tolist(), strict=True)
        return [arrays[i][start : start + count] for i, start, count in runs]

    def cut(self, start: int, stop: int) -> Views:
        return self.take(np.arange(start, stop))

    def take(self, index: Ints) -> Views:
        return Views(self.stores, self.which[index], self.starts[index], self.counts[index])

    def nbytes(self) -> int:
        return 3 * self.which.nbytes

    @classmethod
    def joined(cls, blocks: Sequence[Self]) -> Block:
        stores: list[Store] = []
        which = []
        for block in blocks:  # a stream joins what is left again and again, so unused ones must go
            used, own = np.unique(block.which, return_inverse=True)
            which.append(own + len(stores))
            stores += map(block.stores.__getitem__, used.tolist())
        starts, counts = [block.starts for block in blocks], [block.counts for block in blocks]
        return Views(stores, *map(np.concatenate, (which, starts, counts)))

    def pieces(self, starts: Ints, counts: Ints) -> Views:
        """As `row[start : start + count]` of each."""
        starts = np.minimum(starts, self.counts)
        counts = np.minimum(counts, self.counts - starts)
        return replace(self, starts=self.starts + starts, counts=counts)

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
        (dtype,), offsets = self.dtypes(), offsets_of(self.counts)
        result = buffers.empty((int(offsets[-1]),), wide)
        lows, highs = self.starts * dtype.itemsize, (self.starts + self.counts) * dtype.itemsize
        runs = zip(self.which.tolist(), lows.tolist(), highs.tolist(), strict=True)
        data = [store.data for store in self.stores]
        for start in offsets[:-1:_JOINED].tolist():
            joined = b"".join([data[i][low:high] for i, low, high in islice(runs, _JOINED)])
            values = np.frombuffer(joined, dtype)
            result[start : start + len(values)] = values
        return result


@runtime_checkable
class Lender(Protocol):
    """A source that can spare its reader a copy."""

    def lending(self, columns: Sequence[str]) -> Node:
        """The same rows, in which these columns may be `Views` and others only lists."""
