"""Blocks of rows, laid end to end in a random order."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from shardpipe.index.groups import find_groups
from shardpipe.index.permutation import permute

Ints = NDArray[np.int64]
TABLED = 2**18  # blocks whose whole order is worked out at once
_RUN = 2**8  # places in the order


class PermutedBlocks:
    """Of many blocks, it knows the rows before each run of places, and lays out the runs in use.

    It also stands for the array of the rows before each place, whose last item is the total.
    """

    def __init__(self, sizes: Callable[[Any], NDArray[Any]], count: int, key: int) -> None:
        """`sizes` takes a slice or an array of the blocks' numbers."""
        self._sizes, self._key, self._count = sizes, key, count
        self._run = _RUN if count > TABLED else count + 1
        self._before = self._sum_runs() if count > TABLED else np.zeros(1, np.int64)
        self._table = (np.zeros(0, np.int64),) * 3  # runs, their blocks, and the rows before each

    def find(self, positions: Ints) -> tuple[Ints, Ints, Ints]:
        """The blocks that they are in, which is each one's, and its row there."""
        _, order, starts = self._laid_out(lambda: self._before.searchsorted(positions, "right") - 1)
        places, which, rows = find_groups(starts, positions)
        return order[places], which, rows

    def __len__(self) -> int:
        return self._count + 1

    def __getitem__(self, places: Any) -> Any:
        own, within = np.divmod(np.mod(places, len(self)), self._run)
        runs, _, starts = self._laid_out(lambda: own)
        return starts[runs.searchsorted(own) * self._run + within]

    def searchsorted(self, rows: Ints, side: Literal["left", "right"] = "left") -> Ints:
        runs, _, starts = self._laid_out(lambda: self._before[1:].searchsorted(rows, side))
        own, within = np.divmod((found := starts.searchsorted(rows, side)) - 1, self._run)
        return np.minimum(runs[own] * self._run + within + 1, len(self)) * (found > 0)

    def _permute(self, numbers: Ints, inverse: bool = False) -> Ints:
        return permute(torch.from_numpy(numbers), self._count, self._key, inverse=inverse).numpy()

    def _sum_runs(self) -> Ints:
        """Most files have blocks of one size. Only the others need their place to be found."""
        usual = int(np.median(self._sizes(slice(TABLED))))
        sums = np.full(self._count // _RUN + 1, usual * _RUN)
        for first in range(0, self._count, TABLED):
            extra = np.subtract(self._sizes(slice(first, first + TABLED)), usual, dtype=np.int64)
            odd = np.flatnonzero(extra)
            np.add.at(sums, self._permute(odd + first, inverse=True) // _RUN, extra[odd])
        return np.append(0, sums[:-1].cumsum())

    def _laid_out(self, wanted: Callable[[], Ints]) -> tuple[Ints, ...]:
        """A table that has the `wanted()` runs. Places past the last block are empty."""
        table, many = self._table, len(self._before) > 1
        runs = np.unique(wanted()) if many else self._before
        if not len(table[0]) or (many and not np.isin(runs, table[0]).all()):
            places = runs[:, None] * self._run + np.arange(self._run)
            order = self._permute(np.minimum(places, self._count - 1))
            sizes = self._sizes(order).astype(np.int64) * (places < self._count)
            starts = self._before[runs, None] + sizes.cumsum(1) - sizes
            table = self._table = runs, order.ravel(), starts.ravel()
        return table
