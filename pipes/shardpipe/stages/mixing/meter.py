"""Counting the tokens that a run has used of a source, from stored lengths."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import torch

from shardpipe.core.block import Columns, Dense, Ints
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import Node
from shardpipe.core.protocols import Positions, Reading, positions, preparing
from shardpipe.execution.locate import locate
from shardpipe.plan.changes import Cutting, chain_of, find_cutting
from shardpipe.plan.sharding import ShardingFilter
from shardpipe.stages.combine import Cycle
from shardpipe.stages.packing.lengths import Lengths, stored
from shardpipe.stages.packing.pack import Pack
from shardpipe.stages.packing.recut import find_rounds
from shardpipe.stages.packing.spans import Spans, trace_spans
from shardpipe.stages.sampling.sample import Sample
from shardpipe.stages.scanning import keeps

_AHEAD = 2**14  # the most rows that are measured before they are asked for
_AT_ONCE = 2**20


class _Tokens(Lengths):
    """A pack's length is that of its documents, without its padding."""

    def of(self, node: Node, at: Positions, path: tuple[int, ...] = ()) -> Ints:
        if not isinstance(node, Pack):
            return super().of(node, at, path)
        packs = at.positions.numpy()
        epochs, lengths = np.broadcast_to(np.asarray(at.epoch), packs.shape), packs.copy()
        for epoch in np.unique(at.epoch).tolist():
            own = packs[epochs == epoch]
            lengths[epochs == epoch] = node.count_tokens(own, own + 1, epoch)
        return lengths


class Meter:
    """Counts the tokens in a source's outputs: the items in `column`, or else in "input_ids"."""

    def __init__(self, node: Node, column: str | None, epoch: int = 0) -> None:
        self._node, self._epoch = node, epoch
        self._column, self._named = column or "input_ids", column is not None
        self._lengths: dict[Node, _Tokens] = {}
        self._turn, self._before = 0, 0  # the lanes' turn that `_table` starts at, and its tokens
        self._table = np.zeros((0, 0), np.int64)  # (turns + 1, lanes): the tokens since then

    @cached_property
    def known(self) -> bool:
        """Whether the lengths are stored."""
        return self._node.info.indexed and self._knows(self._node)

    def _knows(self, node: Node) -> bool:
        if isinstance(node, Reading):
            if not stored(node, self._column) or self._named or not node.info.size:
                return stored(node, self._column)
            with preparing(reader := node.on()):
                first = locate(reader, positions(0, 1, 0)).run().block.rows()
            return any(isinstance(row, Mapping) and self._column in row for row in first)
        follows_pack = node.traits.one_to_one and find_cutting(node) is not None
        passes = node.traits.kind == "select" or keeps(node, self._column) or follows_pack
        return isinstance(node, Pack) or (passes and all(map(self._knows, node.inputs)))

    @cached_property
    def _width(self) -> int | None:
        """The length of every row, if its one source's files have rows of one shape."""
        source = chain_of(self._node)[-1]
        if not isinstance(source, Reading) or not source.files or find_cutting(self._node):
            return None
        example = source.source.example()
        own = example.columns.get(self._column) if isinstance(example, Columns) else None
        return own.tensor.shape[1] if isinstance(own, Dense) and own.tensor.ndim > 1 else None

    @cached_property
    def mean(self) -> float | None:
        """The tokens in an average row."""
        if self.known and (size := find_rounds(self._node)[0]):
            return self.count(Spans.between(0, size)) / size
        pack = next(n for n in chain_of(self._node) if not _passes_rows(n))
        return pack.pack_length if isinstance(pack, Cutting) and pack.splits else None

    def _measure(self, node: Node, rows: Ints, epoch: int) -> Ints:
        # The stages over one source or one meeting of pipes share a table.
        lengths = self._lengths.setdefault(chain_of(node)[-1], _Tokens(self._column))
        return lengths.of(node, Positions(torch.from_numpy(rows), epoch))

    def count(self, outputs: Spans, epoch: int | None = None) -> int:
        if self._width is not None:
            return outputs.size * self._width
        return self._count(self._node, outputs, self._epoch if epoch is None else epoch)

    def _count(self, node: Node, outputs: Spans, epoch: int) -> int:
        if not outputs.size:
            return 0
        if isinstance(node, Pack):
            return int(node.count_tokens(*outputs, epoch).sum())
        if isinstance(node, ShardingFilter) or node.traits.one_to_one:  # the one has no rank yet
            return self._count(node.input, outputs, epoch)
        if isinstance(node, Cycle) and (size := find_rounds(node)[0]) and not varies(node.input):
            first, last = int(outputs.starts[0]) // size, -(-int(outputs.stops[-1]) // size)
            whole = max(int(outputs.stops[0]) // size - first - 1, 0)  # rounds, which are all alike
            times = {first: 1, first + 1: whole} | dict.fromkeys(range(first + 1 + whole, last), 1)
            total = 0
            for turn, count in times.items():
                own = outputs.within(turn * size, (turn + 1) * size)
                total += count * self._count(node.input, own, int(node.inner_epoch(epoch, turn)))
            return total
        if outputs.size > 2 * _AHEAD and (traced := list(trace_spans(node, outputs, epoch))):
            return sum(self._count(source, own, epoch) for source, own in traced)
        starts = np.arange(0, outputs.size, _AT_ONCE)[:, None]
        pieces = (outputs.pick(at, np.minimum(at + _AT_ONCE, outputs.size)) for at in starts)
        return sum(int(self._measure(node, Spans(*p[1:]).points(), epoch).sum()) for p in pieces)

    def count_drawn(self, counts: Ints) -> int:
        """The tokens in so many draws from each lane. Asked in a rising order, it looks them up."""
        lanes, low, high = len(counts), int(counts.min()), int(counts.max())
        if self._width is not None or not high:
            return int(counts.sum()) * (self._width or 0)
        if low < self._turn or high >= self._turn + len(self._table):
            turn, before = (self._turn, self._before) if low >= self._turn else (0, 0)
            self._before = before + self.count(Spans.between(turn * lanes, low * lanes))
            ahead = min(4 * self._table.size + 2**8, _AHEAD, find_rounds(self._node)[0] or _AHEAD)
            turns = high - low + ahead // lanes + 1
            rows = np.arange(low * lanes, min((low + turns) * lanes, self._node.info.size or 0))
            table = np.zeros((turns + 1) * lanes, np.int64)
            if len(rows):
                table[lanes : lanes + len(rows)] = self._measure(self._node, rows, self._epoch)
            self._turn, self._table = low, table.reshape(-1, lanes).cumsum(0)
        return self._before + int(self._table[counts - self._turn, np.arange(lanes)].sum())


def varies(node: Node) -> bool:
    """Whether its epochs may have other rows, and not only another order."""

    def picks(own: Node) -> bool:
        whole = own.info.size == sum(source.info.size or 0 for source in own.inputs)
        some = own.traits.kind == "select" and not (whole or isinstance(own, Cycle))
        return isinstance(own, Sample) or (some and any(n.traits.random for n in own.walk()))

    return any(map(picks, node.walk()))


def _passes_rows(node: Node) -> bool:
    return len(node.inputs) == 1 and node.traits.kind in ("map", "select")
