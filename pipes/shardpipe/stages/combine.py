"""Stages that put pipes end to end or side by side."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import combinations
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from shardpipe.core.block import Block, Columns, Ints, offsets_of
from shardpipe.core.chunk import Chunk, ChunkReader, Cursor
from shardpipe.core.info import ENDLESS, PlanInfo, Size
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import Node, Traits, format_call, stage
from shardpipe.core.protocols import (
    ENDED,
    Applying,
    Choice,
    Context,
    Indexed,
    Merger,
    Pairing,
    Positions,
    Request,
    Resizable,
    RowGroups,
    Stored,
    StreamContext,
    file_offsets_of,
)
from shardpipe.index.hashing import Key, wrap
from shardpipe.plan.resume import Resumable, restore_position, save_position
from shardpipe.plan.row_groups import trace_row_groups
from shardpipe.stages.lanes import Lanes
from shardpipe.stages.shuffle import BlockShuffle, BlockSplit, Shuffle, Split


@stage
class Concat(Choice, Resizable, Stored):
    """A cursor is an input's number and its cursor; after a resize, also the later inputs'."""

    traits = Traits("select", divisible=True)

    def __post_init__(self) -> None:
        if any(node.info.size == ENDLESS for node in self.inputs[:-1]):
            raise ValueError("concat never gets past an endless pipe; limit it with header()")

    def fingerprint(self) -> str:
        return f"concat({len(self.inputs)} pipes)"

    def length(self, *sizes: Size) -> Size:
        if None in sizes:
            return ENDLESS if ENDLESS in sizes else None
        return sum(size or 0 for size in sizes)

    @cached_property
    def file_offsets(self) -> Ints | None:
        parts = [own for own in map(file_offsets_of, self.inputs) if own is not None]
        return _end_to_end(parts) if len(parts) == len(self.inputs) else None

    @cached_property
    def row_groups(self) -> RowGroups | None:
        parts = [trace_row_groups(node) for node in self.inputs]
        stored = [part for part in parts if part]
        if not stored or not self.info.finite:
            return None
        # Rows that are cheap one by one are cut into blocks as long as the others.
        rows = max(int(np.diff(part.offsets).max(initial=1024)) for part in stored)
        offsets = [
            part.offsets
            if part
            else np.append(np.arange(0, node.info.size or 0, rows), node.info.size or 0)
            for node, part in zip(self.inputs, parts, strict=True)
        ]
        return RowGroups(_end_to_end(offsets), max(part.nbytes for part in stored))

    def choose(self, at: Positions) -> tuple[Ints, Positions]:
        starts = offsets_of(np.array([node.info.size for node in self.inputs[:-1]], np.int64))
        which = starts.searchsorted(positions := at.positions.numpy(), "right") - 1
        return which, at.moved(torch.from_numpy(positions - starts[which]))

    def input_cursors(self, cursor: Cursor, finished: Cursor = None) -> Sequence[Cursor]:
        first, *inner = [len(self.inputs)] if cursor is ENDED else cursor or [0]
        return [finished] * first + inner + [None] * (len(self.inputs) - first - len(inner))

    def merge_cursors(self, cursors: Sequence[Cursor], merger: Merger) -> Cursor:
        parts = list(zip(*(self.input_cursors(own, ENDED) for own in cursors), strict=True))
        first = min(own[0] if own else 0 for own in cursors if own is not ENDED)
        return [first, *map(merger.merge, self.inputs[first:], parts[first:])]

    def stream(self, context: StreamContext, cursor: Cursor) -> Iterator[Chunk]:
        first, *inner = cursor or [0]
        for number in range(first, len(self.inputs)):
            own, *inner = inner or [None]
            for chunk in context.open(self.inputs[number], own):
                yield chunk.under(number, *inner).salted(number)


def _end_to_end(parts: Sequence[Ints]) -> Ints:
    return offsets_of(np.concatenate([np.diff(part) for part in parts]))


def build_concat(nodes: Sequence[Node]) -> Concat:
    """Flat, so that calling `concat` in a loop builds no deep tree."""
    parts = (node.inputs if isinstance(node, Concat) else (node,) for node in nodes)
    return Concat(tuple(node for part in parts for node in part))


@stage
class Zip(Applying, Pairing, Stored):
    """Tuples of one row from each input, for as long as all have one."""

    placed: ClassVar[int] = 0  # the input whose place a streamed tuple has

    traits = Traits("group")

    def __post_init__(self) -> None:
        for kind in Shuffle, Split:
            lasts = filter(None, (_last(node, kind) for node in self.inputs))
            for (a, a_order), (b, b_order) in combinations(lasts, 2):
                comparable = a.info.size == b.info.size or None in (a.info.size, b.info.size)
                if a.seed == b.seed and comparable and a_order != b_order:
                    verb = "shuffle" if kind is Shuffle else "split"
                    raise ValueError(
                        f"zip cannot keep {a!r} at {a.site} in step with {b!r} at {b.site}: they "
                        f"share a seed but not an order. Zip first and {verb} after it, or give "
                        "them different seeds if the rows need not match"
                    )

    @cached_property
    def row_groups(self) -> RowGroups | None:
        stored = list(filter(None, map(trace_row_groups, self.inputs)))
        if not stored or not self.info.indexed:
            return None
        offsets = np.concatenate([part.offsets for part in stored]).clip(max=self.info.size or 0)
        return RowGroups(np.unique(offsets), sum(part.nbytes for part in stored))

    def derive(self, info: PlanInfo) -> PlanInfo:
        return info._replace(lanes=max(node.info.lanes for node in self.inputs))

    def fingerprint(self) -> str:
        return f"zip({len(self.inputs)} pipes)"

    def length(self, *sizes: Size) -> Size:
        return None if None in sizes else min(size or 0 for size in sizes)

    def apply(self, blocks: Sequence[Block], context: Context) -> Block:
        return Columns(dict(enumerate(blocks)), tuple)

    def stream(self, context: StreamContext, cursor: Cursor) -> Iterator[Chunk]:
        cursors = cursor or [None] * len(self.inputs)
        readers = [
            ChunkReader(context.open(*each)) for each in zip(self.inputs, cursors, strict=True)
        ]
        while all(reader.ready() for reader in readers):
            count = min(reader.ready() for reader in readers)
            parts = [reader.take(count) for reader in readers]
            block = Columns({number: part.block for number, part in enumerate(parts)}, tuple)
            # If only a later input is sharded, the first has the same keys on every rank.
            shard = 0 if self.input.info.shard_id else self.info.shard_id
            keys = (parts[0].salted(shard) if shard else parts[0]).keys
            yield Chunk(block, partial(_marks, parts), parts[self.placed].where, keys)


def _marks(chunks: list[Chunk], count: int) -> Cursor:
    return [chunk.cursor(count) for chunk in chunks]


def _last(node: Node, kind: type[Shuffle | Split]) -> tuple[Shuffle | Split, object] | None:
    """The last such stage since a source or a meeting of pipes, and all that shapes its order."""
    lanes = 1
    while not isinstance(node, kind):
        if len(node.inputs) != 1:
            return None
        lanes = node.count if isinstance(node, Lanes) else lanes
        node = node.input
    own = (repr(node), node.depth) if isinstance(node, Shuffle) else None
    if isinstance(node, BlockShuffle | BlockSplit):
        return node, (own, lanes, node.stored.offsets.tobytes())
    return node, own


@stage
class Cycle(Indexed, Resizable, Stored, Resumable):
    """The input `count` times over, each time as an epoch of its own."""

    count: int | None

    traits = Traits("select", keeps_order=True, arithmetic=True, repeats=True, divisible=True)
    in_rounds = True

    def derive(self, info: PlanInfo) -> PlanInfo:
        rounds = 1 if not info.regrouped else ENDLESS if self.count is None else self.count
        return info._replace(lanes=self.input.info.lanes, extent=info.extent * rounds)

    def merge_cursors(self, cursors: Sequence[Cursor], merger: Merger) -> Cursor:
        last = (self.count or 0) - 1
        turns, inner = zip(
            *((last, c) if c is ENDED else c or (0, None) for c in cursors), strict=True
        )
        owed = [
            [int(self.inner_epoch(merger.epoch, t)) for t in range(own, max(turns))]
            for own in turns
        ]
        latest = int(self.inner_epoch(merger.epoch, max(turns)))
        return [max(turns), merger.merge_rounds(self.input, inner, owed, latest)]

    @cached_property
    def row_groups(self) -> RowGroups | None:
        if not self.count or not (stored := trace_row_groups(self.input)):
            return None
        return RowGroups(_end_to_end([stored.offsets] * self.count), stored.nbytes)

    def fingerprint(self) -> str:
        return format_call("cycle", count=self.count)

    def length(self, *sizes: Size) -> Size:
        if sizes[0] is None:
            return ENDLESS if self.count is None else None
        return sizes[0] * (ENDLESS if self.count is None else self.count)

    def inner_epoch(self, epoch: Key, turn: Key) -> Key:
        return wrap(epoch * (self.count or 2**32) + turn)

    def locate(self, at: Positions) -> Sequence[Request]:
        size = self.input.info.size or 1
        if size == ENDLESS:
            return [Request(Positions(at.positions, self.inner_epoch(at.epoch, 0)))]
        turn: Key = at.positions // size
        if isinstance(turn, Tensor) and turn.is_cpu and turn.numel():
            low, high = map(int, turn.aminmax())
            turn = low if low == high else turn  # one key is cheaper than a key for each
        return [Request(Positions(at.positions % size, self.inner_epoch(at.epoch, turn)))]

    def stream(self, context: StreamContext, cursor: Cursor) -> Iterator[Chunk]:
        turn, inner = cursor or (0, None)
        while self.count is None or turn < self.count:
            empty = inner is None
            for chunk in context.open(
                self.input, inner, int(self.inner_epoch(context.epoch, turn))
            ):
                empty = False
                yield chunk.under(turn)
            if empty and self.count is None:
                raise ValueError(f"cycle() at {self.site} has no rows to repeat")
            turn, inner = turn + 1, None

    def save(self, count: int) -> int | None:
        if not self.info.regrouped:
            return super().save(count)
        if not self.input.info.even or not self.input.info.size or not self.info.size:
            return None
        if count >= self.info.size:
            return self.info.extent
        turn, count = divmod(count, self.input.info.size)
        within = save_position(self.input, count)
        return None if within is None else turn * self.input.info.extent + within

    def restore(self, position: int) -> Node:
        if not self.info.regrouped:
            return super().restore(position)
        turn, within = divmod(position, self.input.info.extent)
        if turn == self.count:
            turn, within = turn - 1, self.input.info.extent
        return _ResumedCycle((restore_position(self.input, within), self), turn)


@stage
class _ResumedCycle(Concat, Resumable):
    """The rest of round `turn`, then the cycle's later rounds."""

    turn: int

    traits = Traits("select", keeps_order=True)

    def __post_init__(self) -> None:
        pass

    @property
    def _cycle(self) -> Cycle:
        assert isinstance(self.inputs[1], Cycle)
        return self.inputs[1]

    @property
    def _later(self) -> int:
        """The cycle's first output after this round."""
        return (self.turn + 1) * (self._cycle.input.info.size or 0)

    def length(self, *sizes: Size) -> Size:
        first, whole = (size or 0 for size in sizes)
        rounds = self._cycle.count
        return first + (whole and whole - (self.turn + 1) * whole // (rounds or ENDLESS))

    def routes(self, at: Positions) -> tuple[Ints, dict[int, tuple[Ints, Positions]]]:
        which, routes = super().routes(at)
        for later, (rows, own) in routes.items():
            rest = Positions(own.positions, self._cycle.inner_epoch(own.epoch, self.turn))
            routes[later] = rows, own.moved(own.positions + self._later) if later else rest
        return which, routes

    def derive(self, info: PlanInfo) -> PlanInfo:
        return info._replace(
            behind=self.turn * (self._cycle.input.info.spread[1] or 0) + self.input.info.behind
        )

    def save(self, count: int) -> int | None:
        size = self.input.info.size or 0
        if not self.input.info.even or not self._cycle.input.info.even:
            return None
        if count >= size:
            return self._cycle.save(self._later + count - size)
        within = save_position(self.input, count)
        return None if within is None else self.turn * self._cycle.input.info.extent + within
