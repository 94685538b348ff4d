"""Orders for rows that are stored in blocks. Their values are part of the state format."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import torch

from shardpipe.core.block import Ints, offsets_of
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import ENDLESS, Node, Positions, Request, RowGroups, stage
from shardpipe.index.hashing import extend
from shardpipe.plan.sharding import ShardingFilter

BUDGET = 2**31  # bytes in the blocks that all ranks together hold open
MOST_LANES = 64


@stage
class Lanes(Node):
    """The input cut into `count` segments, which give one row each in turn.

    A rank's segments adjoin, and every other one is read backwards. A block that lies across a
    cut is therefore needed by one rank, and at one time.
    """

    count: int

    @property
    def identity(self) -> str:
        return f"lanes({self.count})"

    @cached_property
    def lanes(self) -> int:
        return self.count

    @cached_property
    def _courses(self) -> tuple[Ints, Ints]:
        """Each lane's first row, and its step."""
        whole, rest = divmod(self.input.size or 0, self.count)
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


def split_notes(node: Node, ranks: int, contiguous: bool) -> list[str]:
    """What it costs to deal this node's outputs to ranks. A "cost:" is worth a warning."""
    sources = [source.blocks for source in node.walk() if not source.inputs and source.blocks]
    if ranks == 1 or not sources or not node.indexed:
        return []
    count = max(min(len(stored.offsets) - 1 for stored in sources), 1)
    parts = ranks if contiguous and node.lanes == 1 else math.gcd(ranks, node.lanes)
    opened = node.lanes if contiguous else 1  # runs of blocks, each with a part of one more
    factor = ranks * min(1 / parts + opened / count, 1)
    line = f"about {factor:.2f} rows decoded for each used, on {ranks} ranks"
    if parts == ranks and opened == 1:
        return [f"read: {line}"]
    if node.lanes == 1:
        remedy = "shuffle right before sharding_filter, or give it contiguous=True"
    elif contiguous:
        remedy = "leave out contiguous=True after a shuffle"
    else:
        fitting = ranks << max((node.lanes // ranks).bit_length() - 1, 0)
        remedy = f"{node.lanes} lanes do not divide among them, so use shuffle(lanes={fitting})"
    return [f"cost: {line}; {remedy}"]


def _by_segment(count: int) -> Ints:
    """The lanes with their digits reversed, so that those equal modulo 2, 4, ... are neighbours."""
    twos = (count & -count).bit_length() - 1
    return np.arange(count).reshape(*[2] * twos, count >> twos).T.flatten()


def lanes_for(stored: RowGroups) -> int:
    """The most lanes whose open blocks fit the budget."""
    fitting = BUDGET // max(stored.nbytes, 1)
    if fitting >= len(stored.offsets) - 1:
        return MOST_LANES
    return min(1 << max(fitting.bit_length() - 1, 0), MOST_LANES)


def blocks_of(node: Node) -> RowGroups | None:
    """`node.blocks`, also through stages such as batches and shards that keep the order."""
    if not node.indexed or node.size in (None, ENDLESS):
        return None
    passes = node.one_to_one or isinstance(node, ShardingFilter)  # which has no rank yet
    if node.blocks or not (passes or node.keeps_order) or len(node.inputs) != 1:
        return node.blocks
    if not (stored := blocks_of(node.input)) or passes:
        return stored
    # Bisect for the first output that starts in each block or later.
    low, high = np.zeros_like(stored.offsets), np.full_like(stored.offsets, node.size or 0)
    while len(open_ := np.flatnonzero(low < high)):
        middle = (low[open_] + high[open_]) // 2
        ((at, offsets),) = node.locate(Positions(torch.from_numpy(middle), 0))
        rows = at.positions.numpy()
        if offsets is not None:
            rows = np.append(rows, node.input.size or 0)[offsets[:-1]]
        before = rows < stored.offsets[open_]
        low[open_[before]], high[open_[~before]] = middle[before] + 1, middle[~before]
    low[-1] = node.size or 0
    return RowGroups(low, stored.nbytes)


def within_blocks(rows: Ints, which: Ints, offsets: Ints, key: int) -> Ints:
    """Where row `rows[i]` of block `which[i]` goes when each block is permuted in place.

    This rotates rows and columns as `permute` does, but takes blocks of all sizes in one call.
    """
    first, last = int(which.min()), int(which.max())
    if last - first < len(which):
        blocks, which = np.arange(first, last + 1), which - first
    else:
        blocks, which = np.unique(which, return_inverse=True)
    sizes = offsets[blocks + 1] - offsets[blocks]
    bits = np.frexp(sizes)[1] // 2
    keys = extend(key, torch.from_numpy(blocks)).numpy()
    shift, full, rest, seed = (
        each.astype(np.uint32)[which] for each in (bits, sizes >> bits, sizes % (1 << bits), keys)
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
    located: Ints = offsets[blocks][which] + (row.astype(np.int64) << shift) + column
    return located
