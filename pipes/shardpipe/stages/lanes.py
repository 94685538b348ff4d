"""Orders for rows that are stored in blocks. Their values are part of the state format."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import field, replace

import numpy as np
import torch

from shardpipe.core.block import Ints, offsets_of
from shardpipe.core.info import PlanInfo
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import INCIDENTAL, Node, Traits, stage
from shardpipe.core.protocols import Indexed, Positions, Request, RowGroups, readers_of
from shardpipe.index.hashing import extend
from shardpipe.plan.row_groups import FEWEST_LANES, Laned, lanes_for
from shardpipe.state.revisions import FIRST, Revised


@stage
class Lanes(Indexed, Laned, Revised):
    """The input cut into `count` segments, which give one row each in turn.

    A rank's segments adjoin, and every other one is read backwards. A block that lies across a
    cut is therefore needed by one rank, and at one time.
    """

    count: int
    former: int | None = field(default=None, metadata=INCIDENTAL)  # in the first revision

    traits = Traits("select")

    @staticmethod
    def fitting(node: Node, stored: RowGroups) -> Lanes:
        """Fewer than `FEWEST_LANES` would make a rank's batches of only a file or two."""
        count = lanes_for(stored)
        if count >= FEWEST_LANES or not all(each.source.spills for each in readers_of(node)):
            return Lanes((node,), count)
        return Lanes((node,), FEWEST_LANES, count)

    def at_revision(self, revision: int) -> Node:
        return replace(self, count=self.former) if self.former and revision == FIRST else self

    def fingerprint(self) -> str:
        return f"lanes({self.count})"

    def derive(self, info: PlanInfo) -> PlanInfo:
        return info._replace(lanes=self.count)

    @cached_property
    def _courses(self) -> tuple[Ints, Ints]:
        """Each lane's first row, and its step."""
        whole, rest = divmod(self.input.info.size or 0, self.count)
        lanes = _by_segment(self.count)
        cuts = offsets_of(whole + (lanes < rest))
        odd = np.arange(self.count) % 2
        segments = lanes.argsort()
        return np.where(odd, cuts[1:] - 1, cuts[:-1])[segments], (1 - 2 * odd)[segments]

    def locate(self, at: Positions) -> Sequence[Request]:
        firsts, steps = self._courses
        positions = at.positions.numpy()
        turn = positions // self.count
        lane = positions - turn * self.count
        return [Request(at.moved(torch.from_numpy(firsts[lane] + turn * steps[lane])))]


def _by_segment(count: int) -> Ints:
    """The lanes with their digits reversed, so that those equal modulo 2, 4, ... are neighbours."""
    twos = (count & -count).bit_length() - 1
    return np.arange(count).reshape(*[2] * twos, count >> twos).T.flatten()


def within_blocks(blocks: Ints, which: Ints, rows: Ints, offsets: Ints, key: int) -> Ints:
    """Where row `rows[i]` of block `blocks[which[i]]` goes when each block is permuted in place.

    This rotates rows and columns as `permute` does, but takes blocks of all sizes in one call.
    """
    sizes = offsets[blocks + 1] - offsets[blocks]
    bits = np.frexp(sizes)[1] // 2
    keys = extend(key, torch.from_numpy(blocks)).numpy()
    shift, full, rest, seed = (
        each.astype(np.uint32).take(which)
        for each in (bits, sizes >> bits, sizes % (1 << bits), keys)
    )
    mask = (np.uint32(1) << shift) - np.uint32(1)
    row, column = (rows >> shift).astype(np.uint32), rows.astype(np.uint32) & mask
    for turn in range(8):
        seed = seed * np.uint32(0x9E3779B1) + np.uint32(1)
        amount = (seed ^ (column if turn % 2 else row)) * np.uint32(0x7FEB352D)
        amount ^= amount >> np.uint32(15)
        amount *= np.uint32(0x846CA68B)
        amount >>= np.uint32(8)
        if turn % 2:
            row = (row + amount) % (full + (column < rest))
        else:
            column = (column + amount * (row < full)) & mask  # the short row stays put
    located: Ints = offsets[blocks].take(which) + (row.astype(np.int64) << shift) + column
    return located
