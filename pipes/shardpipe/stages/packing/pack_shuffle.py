"""A shuffle of packs whose cost does not grow with the data."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from shardpipe.core.info import PlanInfo
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import Node, format_call, skip_maps, stage
from shardpipe.core.protocols import Positions, Request
from shardpipe.index.hashing import Key, extend
from shardpipe.index.permutation import permute
from shardpipe.plan.changes import Cutting
from shardpipe.stages.lanes import Lanes
from shardpipe.stages.shuffle import Shuffle
from shardpipe.state.revisions import FIRST, Revised

# These are part of the state format.
_TOKENS, _FEWEST, _MOST = 2**25, 2**10, 2**14  # in a window; and its packs
_RUN = 2**8
_RUNS = -1  # in the place of a window's number, in a key


@stage
class PackShuffle(Shuffle, Revised):
    """Permutes each window of consecutive packs, whose documents are then looked up together.

    A pack stays in its lane. Packs of unshuffled documents are first dealt out in runs, so that a
    window comes from all over the data. Up to one window, it is the plain shuffle.
    """

    @cached_property
    def _pack(self) -> Cutting:
        pack = _find_pack(self.input)
        assert pack
        return pack

    @cached_property
    def period(self) -> int:
        """The packs in a window: whole turns of the lanes, and whole runs."""
        size, unit = self.input.info.size or 0, self.input.info.lanes * (self.run or 1)
        most = min(max(_TOKENS // self._pack.pack_length, _FEWEST), _MOST)
        windows = -(-size // most)
        return -(-size // (windows * unit)) * unit if windows > 1 else max(size, 1)

    @cached_property
    def run(self) -> int:
        shuffled = any(isinstance(node, Shuffle | Lanes) for node in self.input.walk())
        return 0 if shuffled else _RUN

    @property
    def _whole(self) -> bool:
        return self.period >= (self.input.info.size or 0)

    def describe(self) -> str:
        window = not self._whole and self.period
        return format_call("shuffle", seed=self.seed, window=window)

    def derive(self, info: PlanInfo) -> PlanInfo:
        return info if self._whole else info._replace(lanes=self.input.info.lanes)

    def at_revision(self, revision: int) -> Node:
        if revision != FIRST:
            return self
        return Shuffle(self.inputs, self.seed, self.buffer_size, self.pinned, site=self.site)

    def locate(self, at: Positions) -> Sequence[Request]:
        if self._whole:
            return super().locate(at)
        lanes, size, rows = self.input.info.lanes, self.info.size or 0, at.positions.numpy().copy()
        windows = rows // self.period
        for window in np.unique(windows).tolist() if np.ptp(windows) else windows[:1].tolist():
            start = window * self.period
            turns = min(self.period, size - start) // lanes  # the last few packs stay put
            own = np.flatnonzero((start <= rows) & (rows < start + turns * lanes))
            if len(own):
                epoch = at.epoch if isinstance(at.epoch, int) else at.epoch[own]
                turn, key = (rows[own] - start) // lanes, extend(self._key(epoch), window)
                rows[own] += (permute(torch.from_numpy(turn), turns, key).numpy() - turn) * lanes
        moved = torch.from_numpy(rows)
        return [Request(at.moved(self.scatter(moved, at.epoch) if self.run else moved))]

    def scatter(self, rows: Tensor, epoch: Key) -> Tensor:
        """Where these rows are once the whole runs are permuted."""
        runs, run = (self.info.size or 0) // self.run, rows // self.run
        moved = permute(run.clamp(max=runs - 1), runs, extend(self._key(epoch), _RUNS))
        return torch.where(run < runs, rows + (moved - run) * self.run, rows)


def _find_pack(node: Node) -> Cutting | None:
    node = skip_maps(node)
    node = skip_maps(node.input) if isinstance(node, Lanes) else node
    return node if isinstance(node, Cutting) and node.info.indexed else None


def for_packs(node: Node) -> Node:
    """The shuffle that suits its input, if that is made of packs."""
    if type(node) is not Shuffle or not _find_pack(node.input):
        return node
    return PackShuffle(node.inputs, node.seed, node.buffer_size, site=node.site)
