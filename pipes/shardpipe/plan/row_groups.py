"""Row groups in a plan: the lanes that they allow, and what a split of them costs."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
import torch

from shardpipe.core.info import ENDLESS
from shardpipe.core.node import Node
from shardpipe.core.protocols import Positions, Reading, RowGroups, requests_of, row_groups_of
from shardpipe.plan.sharding import ShardingFilter, leads_to_files

BUDGET = 2**31  # bytes in the blocks that all ranks together hold open
FEWEST_LANES, MOST_LANES = 16, 64


def lanes_for(stored: RowGroups) -> int:
    """The most lanes whose open blocks fit the budget. Beyond it, blocks wait on the disk."""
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


class Laned(Node):
    """It lays its outputs out in `info.lanes` lanes."""


def split_notes(node: Node, ranks: int, contiguous: bool) -> list[str]:
    """What it costs to deal this node's outputs to ranks. A "cost:" is worth a warning."""
    if ranks == 1:
        return []
    costs = (_cost(path, ranks, contiguous) for path in _paths(node))
    factor, remedy = max(costs, key=lambda cost: (bool(cost[1]), cost[0]), default=(0, ""))
    line = f"about {factor:.2f} rows decoded for each used, on {ranks} ranks"
    return [f"cost: {line}; {remedy}" if remedy else f"read: {line}"] if factor else []


def _paths(node: Node) -> Iterator[list[Node]]:
    """From each reader to this node."""
    if isinstance(node, Reading):
        yield [node]
    for source in node.inputs:
        yield from ([*path, node] for path in _paths(source))


def _cost(path: list[Node], ranks: int, contiguous: bool) -> tuple[float, str]:
    """The rows of the path's reader that are decoded for each used, and what would make it less."""
    reader, stored = path[0], row_groups_of(path[0])
    assert isinstance(reader, Reading)
    if not path[-1].info.indexed and (stored or len(reader.files)):
        first = next(n for n in path if not (n.info.indexed or leads_to_files(n)))
        return ranks, f"every rank runs all of {first!r}, so put sharding_filter before it"
    if not stored:
        return 0, ""
    blocks = max(len(stored.offsets) - 1, 1)
    laid = max((i for i, node in enumerate(path) if isinstance(node, Laned)), default=0)
    count, lanes = path[laid].info.lanes, math.gcd(*(node.info.lanes for node in path[laid:]))
    # A rank reads its part of the blocks, and a part of one more for each run of them.
    parts = ranks if contiguous and (laid or trace_row_groups(path[-1])) else math.gcd(ranks, lanes)
    factor = ranks * min(1 / parts + (count if contiguous else 1) / blocks, 1)
    have = "1 block is" if blocks == 1 else f"{blocks} blocks are"
    few = f"{have} too few for them, so store smaller row groups or more files"
    if contiguous and count > 1:
        remedy = "leave out contiguous=True after a shuffle"
    elif parts == ranks:
        return factor, few if factor > 2 else ""
    elif not laid:
        remedy = _remedy_unshuffled(path)
    elif count > 1 and (mixer := next((n for n in path[laid:] if n.info.lanes == 1), None)):
        remedy = f"{mixer!r} mixes the shuffle's lanes, so put sharding_filter before it"
    else:
        most = max(node.info.lanes for node in path)
        fitting = ranks << max((most // ranks).bit_length() - 1, 0)
        each = " on every source" * any(len(node.inputs) > 1 for node in path[laid:])
        remedy = f"{lanes} lanes do not divide among them, so use shuffle(lanes={fitting}){each}"
    return factor, f"{remedy}; and {few}" if blocks < ranks else remedy


def _remedy_unshuffled(path: list[Node]) -> str:
    if not (mixer := next((node for node in path if not trace_row_groups(node)), None)):
        return "shuffle right before sharding_filter, or give it contiguous=True"
    if mixer.traits.repeats:
        return f"shuffle {path[0]!r} before {mixer!r}"
    return f"{mixer!r} jumps between blocks, so cache() the rows before it"
