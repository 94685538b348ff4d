"""Blocks of rows, laid end to end in a random order."""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import NDArray

from shardpipe.index.permutation import permute

Ints = NDArray[np.int64]
_TABLED = 2**18  # blocks whose whole order is worked out at once
_RUN = 2**8  # places in the order


class PermutedBlocks:
    """Of many blocks, it knows the rows before each run of places, and lays out the runs in use."""

    def __init__(self, offsets: Ints, key: int) -> None:
        self._offsets, self._key, self._count = offsets, key, len(offsets) - 1
        self._run = _RUN if self._count > _TABLED else max(self._count, 1)
        self._before = self._sum_runs() if self._count > _TABLED else np.zeros(1, np.int64)
        self._table = (np.zeros(0, np.int64),) * 3  # runs, their blocks, and the rows before each

    def find(self, positions: Ints) -> tuple[Ints, Ints]:
        """The block that each is in, and its row there."""
        runs, order, starts = self._table
        wanted = self._before[:1]
        if len(self._before) > 1:
            wanted = np.unique(self._before.searchsorted(positions, "right") - 1)
        if not len(runs) or (len(self._before) > 1 and not np.isin(wanted, runs).all()):
            runs, order, starts = self._table = self._lay_out(wanted)
        places = starts.searchsorted(positions, "right") - 1
        return order[places], positions - starts[places]

    def _permute(self, numbers: Ints, inverse: bool = False) -> Ints:
        return permute(torch.from_numpy(numbers), self._count, self._key, inverse=inverse).numpy()

    def _sum_runs(self) -> Ints:
        """Most files have blocks of one size. Only the others need their place to be found."""
        usual = int(np.median(np.diff(self._offsets[: _TABLED + 1])))
        sums = np.full(-(-self._count // _RUN), usual * _RUN)
        for first in range(0, self._count, _TABLED):
            extra = np.diff(self._offsets[first : first + _TABLED + 1]) - usual
            odd = np.flatnonzero(extra)
            np.add.at(sums, self._permute(odd + first, inverse=True) // _RUN, extra[odd])
        return np.append(0, sums[:-1].cumsum())

    def _lay_out(self, runs: Ints) -> tuple[Ints, Ints, Ints]:
        places = runs[:, None] * self._run + np.arange(self._run)
        order = self._permute(np.minimum(places, self._count - 1))
        sizes = self._offsets[order + 1] - self._offsets[order]
        starts = self._before[runs, None] + sizes.cumsum(1) - sizes
        return runs, order[places < self._count], starts[places < self._count]
