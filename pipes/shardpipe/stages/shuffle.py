"""Random orders and random splits."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from functools import partial
from itertools import accumulate, pairwise
from numbers import Real

import numpy as np
import torch

from shardpipe.core.block import Ints, Objects, offsets_of
from shardpipe.core.chunk import Chunk, ChunkReader, Cursor, in_windows, joined, window_cursors
from shardpipe.core.errors import integer
from shardpipe.core.fingerprint import digest, order_of
from shardpipe.core.info import ENDLESS, Size
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import Node, Traits, format_call, rewrite, stage
from shardpipe.core.protocols import (
    Indexed,
    Positions,
    Remembering,
    Request,
    RowGroups,
    RowStage,
    Stored,
    StreamContext,
    Streaming,
    row_groups_of,
)
from shardpipe.formats.streamed.interleave import Interleave
from shardpipe.index.blocks import PermutedBlocks
from shardpipe.index.groups import find_groups
from shardpipe.index.hashing import Key, combine, extend
from shardpipe.index.permutation import MAX_SIZE, permute
from shardpipe.plan.changes import Holding
from shardpipe.plan.row_groups import FEWEST_LANES, trace_row_groups
from shardpipe.plan.sharding import leads_to_files
from shardpipe.stages.lanes import Lanes, within_blocks

_SPLIT = -1  # in the place of an epoch, so that no shuffle has a split's key
_ROWS = -2  # nor a block's rows the key of a round of `permute`
_BUFFER_ROWS = 10_000
_FIRST_ROWS, _WINDOW_BYTES = 128, 2**28  # these decide the order of a stream of files
_STEP_BYTES = 2**23


@stage
class Shuffle(Indexed, Streaming, Holding):
    """A permutation of all rows or, where that cannot be, of each `buffer_size` in turn."""

    seed: int
    buffer_size: int
    pinned: bool = False  # the same in every epoch

    def __post_init__(self) -> None:
        if not self.windowed and (self.input.info.size or 0) > MAX_SIZE:
            raise ValueError(f"shuffle takes up to 2**62 rows, got {self.info.size}")

    @property
    def windowed(self) -> bool:
        return not self.input.info.indexed or self.input.info.size == ENDLESS

    def fingerprint(self) -> str:
        return format_call(
            "shuffle", seed=self.seed, buffer_size=self.windowed and self.buffer_size
        )

    @cached_property
    def depth(self) -> int:
        """The shuffles upstream. Two in a row must differ even if their seeds do not."""
        return _count_shuffles(self.input)

    def split_cursor(self, cursor: Cursor) -> tuple[Cursor, int]:
        if self.info.indexed:
            return cursor - (used := cursor % self.buffer_size), used and self.buffer_size
        _, used, inner, *size = cursor
        return inner, used and (size[0] if size else self.buffer_size)

    def _key(self, epoch: Key) -> Key:
        return combine(self.seed, self.depth, 0 if self.pinned else epoch)

    def locate(self, at: Positions) -> Sequence[Request]:
        key = self._key(at.epoch)
        if not self.windowed:
            return [Request(at.moved(permute(at.positions, self.info.size or 0, key)))]
        window, within = at.positions // self.buffer_size, at.positions % self.buffer_size
        within = permute(within, self.buffer_size, extend(key, window))
        return [Request(at.moved(window * self.buffer_size + within))]

    def notes(self, ranks: int) -> list[str]:
        stored = any(row_groups_of(node) for node in self.walk() if not node.inputs)
        if type(self) is not Shuffle or self.windowed or not stored:
            return []
        return [
            "cost: shuffle jumps between blocks of rows; shuffle right after the reader instead"
        ]

    def stream(self, context: StreamContext, cursor: Cursor) -> Iterator[Chunk]:
        number, used, inner = cursor or (0, 0, None)
        for window in in_windows(context.open(self.input, inner), self.buffer_size):
            yield self._mix(window, context.epoch, number, used)
            number, used = number + 1, 0

    def _mix(self, window: Chunk, epoch: int, number: int, used: int) -> Chunk:
        key = extend(self._key(epoch), number)
        order = permute(torch.arange(used, len(window), device="cpu"), len(window), key)
        cursors = window_cursors(window, number, number + 1, used, len(window))
        return window.take(order.numpy(), cursors)

    @cached_property
    def traits(self) -> Traits:
        return Traits(
            "select", arithmetic=True, random=not self.pinned, divisible=True, replays=True
        )


def _count_shuffles(node: Node) -> int:
    if isinstance(node, Remembering):
        return node.shuffles
    return isinstance(node, Shuffle) + sum(map(_count_shuffles, node.inputs))


@stage
class BlockShuffle(Shuffle):
    """A permutation of the blocks, and of the rows in each."""

    buffer_size: int = 1

    def fingerprint(self) -> str:
        return format_call("shuffle", "blocks", seed=self.seed)

    @cached_property
    def stored(self) -> RowGroups:
        """The input's blocks."""
        return trace_row_groups(self.input) or RowGroups(np.array([0, self.info.size or 0]), 0)

    def block_order(self, epoch: int) -> Ints:
        """The numbers of the input's blocks, in this epoch's order."""
        return _block_order(self.stored, int(self._key(epoch)))

    def locate(self, at: Positions) -> Sequence[Request]:
        return [Request(moved_by_epoch(at, self._rows))]

    @cached_property
    def _layouts(self) -> dict[int, PermutedBlocks]:
        return {}

    def layout(self, epoch: int) -> PermutedBlocks:
        if (layout := self._layouts.get(epoch)) is None:
            starts, stops = self.stored.offsets[:-1], self.stored.offsets[1:]
            key = int(self._key(epoch))
            layout = PermutedBlocks(partial(_sizes, starts, stops), len(starts), key)
            self._layouts.clear()
            self._layouts[epoch] = layout
        return layout

    def _rows(self, positions: Ints, epoch: int) -> Ints:
        key = extend(int(self._key(epoch)), _ROWS)
        return within_blocks(*self.layout(epoch).find(positions), self.stored.offsets, key)

    @cached_property
    def traits(self) -> Traits:
        return Traits("select", random=not self.pinned)


@stage
class FileShuffle(Shuffle):
    """The buffer behind a stream of files. It starts small, so that the first row comes soon.

    Its cursor also holds the size of its window.
    """

    capped: bool = False  # large rows get a smaller buffer

    def fingerprint(self) -> str:
        # Only streams of the same files stay in step under `zip`.
        files, size = digest(order_of(self.input))[:8], not self.capped and self.buffer_size
        return format_call("shuffle", f"files {files}", seed=self.seed, buffer_size=size)

    def stream(self, context: StreamContext, cursor: Cursor) -> Iterator[Chunk]:
        number, used, inner, size = cursor or (0, 0, None, min(_FIRST_ROWS, self.buffer_size))
        reader = ChunkReader(context.open(self.input, inner))
        coming, failure = list(reader.upto(size)), None
        while coming and not failure:
            window, coming = joined(coming), []
            sizes = size, (size := self._next_size(window))
            mixed = self._mix(window, context.epoch, number, used)
            mixed.cursor = partial(_with_size, mixed.cursor, len(mixed), *sizes)
            # The next window fills while this one is used, or the consumer would wait for it all.
            steps = min(max(window.block.nbytes() // _STEP_BYTES, 1), len(mixed))
            for step in range(steps):
                yield mixed.cut(len(mixed) * step // steps, len(mixed) * (step + 1) // steps)
                try:
                    due = size * (step + 1) // steps - size * step // steps
                    coming += () if failure else reader.upto(due)
                except Exception as error:
                    failure = error
            number, used = number + 1, 0
        if failure:
            raise failure

    def _next_size(self, window: Chunk) -> int:
        """It goes by some rows' values, which a resume finds alike however they were cut."""
        sample = Objects(window.block.cut(0, min(len(window), 64)).rows())
        sizes = (Objects([row]).nbytes() for row in sample.rows())
        fitting = _WINDOW_BYTES * len(sample) // sum(sizes) if self.capped else ENDLESS
        return max(min(2 * len(window), self.buffer_size, fitting), 1)


def _with_size(
    cursor: Callable[[int], Cursor], rows: int, own: int, later: int, count: int
) -> Cursor:
    return [*cursor(count), own if count < rows else later]


def moved_by_epoch(at: Positions, move: Callable[[Ints, int], Ints]) -> Positions:
    """`move(positions, epoch)`, called once for each epoch among them."""
    positions = at.positions.numpy()
    if isinstance(at.epoch, int):
        return at.moved(torch.from_numpy(move(positions, at.epoch)))
    rows, epochs = np.empty_like(positions), at.epoch.numpy()
    for epoch in np.unique(epochs).tolist():
        rows[epochs == epoch] = move(positions[epochs == epoch], epoch)
    return at.moved(torch.from_numpy(rows))


def _sizes(starts: Ints, stops: Ints, numbers: Ints | slice) -> Ints:
    return stops[numbers] - starts[numbers]


def _block_order(stored: RowGroups, key: int) -> Ints:
    count = len(stored.offsets) - 1
    return permute(torch.arange(count, device="cpu"), count, key).numpy() if count else np.arange(0)


def build_shuffle(node: Node, seed: int, buffer_size: int | None, lanes: int | None) -> Node:
    seed = integer(seed, "shuffle(seed)")
    rows = _BUFFER_ROWS if buffer_size is None else integer(buffer_size, "shuffle(buffer_size)", 1)
    if lanes is not None:
        lanes = integer(lanes, "shuffle(lanes)", 1)
    if (
        isinstance(node, RowStage)
        and isinstance(node.input, Interleave)
        and not node.traits.calls_user
    ):
        # The buffer holds rows as they are stored, which is less than once they are parsed.
        return node.on(build_shuffle(node.input, seed, buffer_size, lanes))
    if leads_to_files(node):
        files = _with_files_shuffled(node, seed, lanes or FEWEST_LANES)
        return FileShuffle((files,), seed, rows, capped=buffer_size is None)
    if stored := trace_row_groups(plain := in_storage_order(node)):
        blocks = BlockShuffle((plain,), seed)
        return Lanes((blocks,), lanes) if lanes else Lanes.fitting(blocks, stored)
    return Shuffle((node,), seed, rows)


def _with_files_shuffled(node: Node, seed: int, lanes: int) -> Node:
    if isinstance(node, Interleave):
        return replace(node, seed=seed, lanes=lanes) if node.seed is None else node
    if not leads_to_files(node):
        return node
    return node.on(*(_with_files_shuffled(source, seed, lanes) for source in node.inputs))


def in_storage_order(node: Node) -> Node:
    """The same rows without their last block shuffle, for a stage that will reorder them all."""
    if isinstance(node, Lanes) and isinstance(node.input, BlockShuffle | BlockSplit):
        return node.input.input if isinstance(node.input, BlockShuffle) else node.input
    if node.traits.one_to_one and (plain := in_storage_order(node.input)) is not node.input:
        return node.on(plain)
    return node


@stage
class Split(Indexed, Streaming):
    """The rows that a fixed permutation of `range(total)` has from `start` to `stop`."""

    seed: int
    total: int
    start: int
    stop: int

    traits = Traits("select", arithmetic=True)

    def fingerprint(self) -> str:
        return format_call(
            "random_split", f"{self.start}:{self.stop} of {self.total}", seed=self.seed
        )

    def length(self, *sizes: Size) -> Size:
        return self.stop - self.start

    def locate(self, at: Positions) -> Sequence[Request]:
        rows = permute(at.positions + self.start, self.total, combine(self.seed, _SPLIT))
        return [Request(at.moved(rows))]

    def stream(self, context: StreamContext, cursor: Cursor) -> Iterator[Chunk]:
        seen, inner = cursor or (0, None)
        for chunk in context.open(self.input, inner):
            rows = torch.arange(seen, min(seen + len(chunk), self.total), device="cpu")
            drawn = permute(rows, self.total, combine(self.seed, _SPLIT), inverse=True).numpy()
            kept = np.flatnonzero((self.start <= drawn) & (drawn < self.stop))
            if len(kept):
                yield chunk.counted(seen).keep(kept)
            seen += len(chunk)
            if seen > self.total:
                break
        if seen != self.total:
            raise ValueError(
                f"{self!r} at {self.site} was given total_length={self.total}, "
                f"but the pipe has {'more' if seen > self.total else seen} rows"
            )


@stage
class BlockSplit(Split, Stored):
    """A side that takes its share of every block, at random, and keeps each share together."""

    cuts: tuple[int, ...]  # of all the sides

    traits = Traits("select")

    def fingerprint(self) -> str:
        return format_call("random_split", "blocks", f"{self.start} in {self.cuts}", seed=self.seed)

    @cached_property
    def stored(self) -> RowGroups:
        stored = trace_row_groups(self.input)
        assert stored
        return stored

    @cached_property
    def _shares(self) -> tuple[Ints, Ints, Ints]:
        """The blocks in a fixed order; each one's rows in earlier sides, and in this."""
        order = _block_order(self.stored, combine(self.seed, _SPLIT))
        left = sizes = np.diff(self.stored.offsets)[order]
        for start, stop in pairwise(self.cuts):
            # Python's integers, since the product may pass 2**63.
            ends = offsets_of(left).astype(object) * (stop - start) // max(self.total - start, 1)
            share = np.diff(ends.astype(np.int64))
            if (start, stop) == (self.start, self.stop):
                break
            left = left - share
        return order, sizes - left, share

    @cached_property
    def row_groups(self) -> RowGroups:
        return RowGroups(offsets_of(self._shares[2]), self.stored.nbytes)

    def locate(self, at: Positions) -> Sequence[Request]:
        (order, taken, _), starts = self._shares, self.row_groups.offsets
        positions, key = at.positions.numpy(), combine(self.seed, _SPLIT, _ROWS)
        slots, which, rows = find_groups(starts, positions)
        rows += taken[slots].take(which)
        rows = within_blocks(order[slots], which, rows, self.stored.offsets, key)
        return [Request(at.moved(torch.from_numpy(rows)))]


def split(
    node: Node, weights: Mapping[Hashable, float], seed: int, total: int | None
) -> dict[Hashable, Node]:
    """One plan for each weight. Together they hold each row once."""
    if not isinstance(weights, Mapping):
        raise TypeError(
            f'random_split takes weights like {{"train": 9, "valid": 1}}, got {weights}'
        )
    values = weights.values()
    if not all(isinstance(w, Real) and 0 <= w < math.inf for w in values) or not any(values):
        raise ValueError(f"random_split needs weights of 0 or more, not all 0; got {weights}")
    if not node.info.settled:
        raise ValueError("random_split must come before sharding_filter, or it varies with ranks")
    for drawn in (n for n in node.walk() if n.traits.random and n.traits.kind == "select"):
        if not isinstance(drawn, Shuffle):
            raise ValueError(f"random_split must come before {drawn!r}, or its sides share rows")
    if node.info.size == ENDLESS or (total is None and node.info.size is None):
        raise TypeError("random_split needs a finite pipe; if it is streamed, pass total_length=")
    total = integer(node.info.size if total is None else total, "random_split(total_length)", 0)
    if node.info.size not in (None, total):
        raise ValueError(
            f"random_split got total_length={total} for a pipe of {node.info.size} rows"
        )

    sums = list(accumulate((Fraction(float(w)) for w in values), initial=Fraction()))
    cuts = [round(total * part / sums[-1]) for part in sums]
    # Shuffles upstream stand still, or rows would change sides. Each side gets a new one.
    shuffles = [n for n in node.walk() if isinstance(n, Shuffle) and not n.pinned]
    seed, pinned = integer(seed, "random_split(seed)"), rewrite(node, _pin)
    stored = trace_row_groups(plain := in_storage_order(pinned))
    sides: dict[Hashable, Node] = {}
    for name, start, stop in zip(weights, cuts, cuts[1:], strict=False):
        if stored:
            side: Node = BlockSplit((plain,), seed, total, start, stop, tuple(cuts))
            side = BlockShuffle((side,), shuffles[-1].seed) if shuffles else side
            laid = [
                n for n in node.walk() if isinstance(n, Lanes) and n.count == node.info.lanes > 1
            ]
            sides[name] = laid[-1].on(side) if laid else Lanes.fitting(side, stored)
        else:
            side = Split((pinned,), seed, total, start, stop)
            if shuffles:
                last = shuffles[-1]
                side = Shuffle((side,), last.seed, last.buffer_size, site=last.site)
            sides[name] = side
    return sides


def _pin(node: Node) -> Node:
    return replace(node, pinned=True) if isinstance(node, Shuffle | Interleave) else node
