"""Stages that put pipes end to end or side by side."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from shardpipe.core.block import Block, Columns, Ints, offsets_of
from shardpipe.core.chunk import Chunk, Cursor
from shardpipe.core.chunk_reader import ChunkReader
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import (
    ENDLESS,
    Choice,
    Context,
    Node,
    Positions,
    Request,
    RowGroups,
    Size,
    StreamContext,
    format_call,
    stage,
)
from shardpipe.index.hashing import Key, extend, wrap
from shardpipe.stages.lanes import Lanes, blocks_of
from shardpipe.stages.shuffle import BlockShuffle, BlockSplit, Shuffle, Split


@stage
class Concat(Choice):
    def __post_init__(self) -> None:
        if any(node.size == ENDLESS for node in self.inputs[:-1]):
            raise ValueError("concat never gets past an endless pipe; limit it with header()")

    @property
    def identity(self) -> str:
        return f"concat({len(self.inputs)} pipes)"

    def length(self, *sizes: Size) -> Size:
        if None in sizes:
            return ENDLESS if ENDLESS in sizes else None
        return sum(size or 0 for size in sizes)

    @cached_property
    def file_offsets(self) -> Ints | None:
        parts = [node.file_offsets for node in self.inputs if node.file_offsets is not None]
        return _end_to_end(parts) if len(parts) == len(self.inputs) else None

    @cached_property
    def blocks(self) -> RowGroups | None:
        parts = [blocks_of(node) for node in self.inputs]
        stored = [part for part in parts if part]
        if not stored or not self.indexed or self.size in (None, ENDLESS):
            return None
        # Rows that are cheap one by one are cut into blocks as long as the others.
        rows = max(int(np.diff(part.offsets).max(initial=1024)) for part in stored)
        offsets = [
            part.offsets if part else np.append(np.arange(0, node.size or 0, rows), node.size or 0)
            for node, part in zip(self.inputs, parts, strict=True)
        ]
        return RowGroups(_end_to_end(offsets), max(part.nbytes for part in stored))

    def choose(self, at: Positions) -> tuple[Ints, Positions]:
        starts = offsets_of(np.array([node.size for node in self.inputs[:-1]], np.int64))
        which = starts.searchsorted(positions := at.positions.numpy(), "right") - 1
        return which, at.moved(torch.from_numpy(positions - starts[which]))

    def stream(self, flow: StreamContext, cursor: Cursor) -> Iterator[Chunk]:
        first, inner = cursor or (0, None)
        for number in range(first, len(self.inputs)):
            for chunk in flow.open(self.inputs[number], inner if number == first else None):
                yield replace(chunk.under(number), keys=partial(_keys_of_part, chunk, number))


def _end_to_end(parts: Sequence[Ints]) -> Ints:
    return offsets_of(np.concatenate([np.diff(part) for part in parts]))


def _keys_of_part(chunk: Chunk, number: int) -> Tensor:
    return extend(chunk.keys(), number)


def build_concat(nodes: Sequence[Node]) -> Concat:
    """Flat, so that calling `concat` in a loop builds no deep tree."""
    parts = (node.inputs if isinstance(node, Concat) else (node,) for node in nodes)
    return Concat(tuple(node for part in parts for node in part))


@stage
class Zip(Node):
    """Tuples of one row from each input, for as long as all have one."""

    placed: ClassVar[int] = 0  # the input whose place a streamed tuple has

    def __post_init__(self) -> None:
        for kind in Shuffle, Split:
            lasts = filter(None, (_last(node, kind) for node in self.inputs))
            for (a, a_order), (b, b_order) in combinations(lasts, 2):
                comparable = a.size == b.size or None in (a.size, b.size)
                if a.seed == b.seed and comparable and a_order != b_order:
                    verb = "shuffle" if kind is Shuffle else "split"
                    raise ValueError(
                        f"zip cannot keep {a!r} at {a.site} in step with {b!r} at {b.site}: they "
                        f"share a seed but not an order. Zip first and {verb} after it, or give "
                        "them different seeds if the rows need not match"
                    )

    @cached_property
    def blocks(self) -> RowGroups | None:
        stored = list(filter(None, map(blocks_of, self.inputs)))
        if not stored or not self.indexed:
            return None
        offsets = np.concatenate([part.offsets for part in stored]).clip(max=self.size or 0)
        return RowGroups(np.unique(offsets), sum(part.nbytes for part in stored))

    @cached_property
    def lanes(self) -> int:
        return max(node.lanes for node in self.inputs)

    @property
    def identity(self) -> str:
        return f"zip({len(self.inputs)} pipes)"

    def length(self, *sizes: Size) -> Size:
        return None if None in sizes else min(size or 0 for size in sizes)

    def apply(self, blocks: Sequence[Block], work: Context) -> Block:
        return Columns(dict(enumerate(blocks)), tuple)

    def stream(self, flow: StreamContext, cursor: Cursor) -> Iterator[Chunk]:
        cursors = cursor or [None] * len(self.inputs)
        readers = [ChunkReader(flow.open(*each)) for each in zip(self.inputs, cursors, strict=True)]
        while all(reader.ready() for reader in readers):
            count = min(reader.ready() for reader in readers)
            parts = [reader.take(count) for reader in readers]
            block = Columns({number: part.block for number, part in enumerate(parts)}, tuple)
            # If only a later input is sharded, the first has the same keys on every rank.
            shard = 0 if self.input.shard_id else self.shard_id
            keys = partial(_keys_of_part, parts[0], shard) if shard else parts[0].keys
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
    own = (node.identity, node.depth) if isinstance(node, Shuffle) else None
    if isinstance(node, BlockShuffle | BlockSplit):
        return node, (own, lanes, node.stored.offsets.tobytes())
    return node, own


@stage
class Cycle(Node):
    """The input `count` times over, each time as an epoch of its own."""

    count: int | None

    keeps_order = arithmetic = True

    @cached_property
    def lanes(self) -> int:
        return self.input.lanes

    @cached_property
    def blocks(self) -> RowGroups | None:
        if not self.count or not (stored := blocks_of(self.input)):
            return None
        return RowGroups(_end_to_end([stored.offsets] * self.count), stored.nbytes)

    @property
    def identity(self) -> str:
        return format_call("cycle", count=self.count)

    def length(self, *sizes: Size) -> Size:
        if sizes[0] is None:
            return ENDLESS if self.count is None else None
        return sizes[0] * (ENDLESS if self.count is None else self.count)

    def inner_epoch(self, epoch: Key, turn: Key) -> Key:
        return wrap(epoch * (self.count or 2**32) + turn)

    def locate(self, at: Positions) -> Sequence[Request]:
        size = self.input.size or 1
        if size == ENDLESS:
            return [Request(Positions(at.positions, self.inner_epoch(at.epoch, 0)))]
        turn: Key = at.positions // size
        if isinstance(turn, Tensor) and turn.is_cpu and turn.numel():
            low, high = map(int, turn.aminmax())
            turn = low if low == high else turn  # one key is cheaper than a key for each
        return [Request(Positions(at.positions % size, self.inner_epoch(at.epoch, turn)))]

    def stream(self, flow: StreamContext, cursor: Cursor) -> Iterator[Chunk]:
        turn, inner = cursor or (0, None)
        while self.count is None or turn < self.count:
            empty = inner is None
            for chunk in flow.open(self.input, inner, int(self.inner_epoch(flow.epoch, turn))):
                empty = False
                yield chunk.under(turn)
            if empty and self.count is None:
                raise ValueError(f"cycle() at {self.site} has no rows to repeat")
            turn, inner = turn + 1, None

    @cached_property
    def extent(self) -> int:
        if not self.regrouped:
            return self.size or 0
        return self.input.extent * (ENDLESS if self.count is None else self.count)

    def position(self, count: int) -> int | None:
        if not self.regrouped:
            return super().position(count)
        if not self.input.even or not self.input.size or not self.size:
            return None
        if count >= self.size:
            return self.extent
        turn, count = divmod(count, self.input.size)
        within = self.input.position(count)
        return None if within is None else turn * self.input.extent + within

    def resumed(self, position: int) -> Node:
        if not self.regrouped:
            return super().resumed(position)
        turn, within = divmod(position, self.input.extent)
        if turn == self.count:
            turn, within = turn - 1, self.input.extent
        return _ResumedCycle((self.input.resumed(within), self), turn)


@stage
class _ResumedCycle(Concat):
    """The rest of round `turn`, then the cycle's later rounds."""

    turn: int

    keeps_order = True

    def __post_init__(self) -> None:
        pass

    @property
    def _cycle(self) -> Cycle:
        assert isinstance(self.inputs[1], Cycle)
        return self.inputs[1]

    @property
    def _later(self) -> int:
        """The cycle's first output after this round."""
        return (self.turn + 1) * (self._cycle.input.size or 0)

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

    @cached_property
    def behind(self) -> int:
        return self.turn * (self._cycle.input.spread[1] or 0) + self.input.behind

    def position(self, count: int) -> int | None:
        size = self.input.size or 0
        if not self.input.even or not self._cycle.input.even:
            return None
        if count >= size:
            return self._cycle.position(self._later + count - size)
        within = self.input.position(count)
        return None if within is None else self.turn * self._cycle.input.extent + within
