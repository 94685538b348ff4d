"""Row groups in a plan: the lanes that they allow, and what a split of them costs."""

from __future__ import annotations

import math

import numpy as np
import torch

from shardpipe.core.info import ENDLESS
from shardpipe.core.node import Node
from shardpipe.core.protocols import Positions, RowGroups, readers_of, requests_of, row_groups_of
from shardpipe.plan.sharding import ShardingFilter

BUDGET = 2**31  # bytes in the blocks that all ranks together hold open
MOST_LANES = 64


def lanes_for(stored: RowGroups) -> int:
    """The most lanes whose open blocks fit the budget."""
    fitting = BUDGET // max(stored.nbytes, 1)
    if fitting >= len(stored.offsets) - 1:
        return MOST_LANES
    return min(1 << max(fitting.bit_length() - 1, 0), MOST_LANES)


def trace_row_groups(node: Node) -> RowGroups | None:
    """`row_groups_of`, also through stages such as batches and shards that keep the order."""
    if not node.info.indexed or node.info.size in (None, ENDLESS):
        return None
    passes = node.traits.one_to_one or isinstance(node, ShardingFilter)  # which has no rank yet
    if row_groups_of(node) or not (passes or node.traits.keeps_order) or len(node.inputs) != 1:
        return row_groups_of(node)
    if not (stored := trace_row_groups(node.input)) or passes:
        return stored
    # Bisect for the first output that starts in each block or later.
    low, high = np.zeros_like(stored.offsets), np.full_like(stored.offsets, node.info.size or 0)
    while len(open_ := np.flatnonzero(low < high)):
        middle = (low[open_] + high[open_]) // 2
        ((at, offsets),) = requests_of(node, Positions(torch.from_numpy(middle), 0))
        rows = at.positions.numpy()
        if offsets is not None:
            rows = np.append(rows, node.input.info.size or 0)[offsets[:-1]]
        before = rows < stored.offsets[open_]
        low[open_[before]], high[open_[~before]] = middle[before] + 1, middle[~before]
    low[-1] = node.info.size or 0
    return RowGroups(low, stored.nbytes)


def split_notes(node: Node, ranks: int, contiguous: bool) -> list[str]:
    """What it costs to deal this node's outputs to ranks. A "cost:" is worth a warning."""
    sources = [source.row_groups for source in readers_of(node) if source.row_groups]
    if ranks == 1 or not sources or not node.info.indexed:
        return []
    count = max(min(len(stored.offsets) - 1 for stored in sources), 1)
    parts = ranks if contiguous and node.info.lanes == 1 else math.gcd(ranks, node.info.lanes)
    opened = node.info.lanes if contiguous else 1  # runs of blocks, each with a part of one more
    factor = ranks * min(1 / parts + opened / count, 1)
    line = f"about {factor:.2f} rows decoded for each used, on {ranks} ranks"
    if parts == ranks and opened == 1:
        return [f"read: {line}"]
    if node.info.lanes == 1:
        remedy = "shuffle right before sharding_filter, or give it contiguous=True"
    elif contiguous:
        remedy = "leave out contiguous=True after a shuffle"
    else:
        fitting = ranks << max((node.info.lanes // ranks).bit_length() - 1, 0)
        remedy = (
            f"{node.info.lanes} lanes do not divide among them, so use shuffle(lanes={fitting})"
        )
    return [f"cost: {line}; {remedy}"]
