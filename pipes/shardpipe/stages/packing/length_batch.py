"""Batches of rows of similar length, under a budget on their padded size."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from shardpipe.core.block import Block, Dense, Ints, Ragged, offsets_of, spans
from shardpipe.core.chunk import Chunk, Cursor
from shardpipe.core.errors import Interrupted, add_context, each, integer
from shardpipe.core.info import PlanInfo, Size
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import Node, Traits, format_call, stage
from shardpipe.core.protocols import Context, Evening, StreamContext
from shardpipe.plan.resume import Resumable
from shardpipe.plan.sharding import ShardingFilter
from shardpipe.stages.expand import Expanding
from shardpipe.stages.packing.fitting import Plan, by_length
from shardpipe.stages.packing.groups import GroupCache, Grouped, Order, arranged, windows
from shardpipe.stages.packing.lengths import (
    Axis,
    Lengths,
    cell_of,
    column_of,
    keeps,
    measure,
    shape_of,
)

_GROUP = 2**16  # stored rows that are sorted together
_LEAST = 2**13
_WINDOW = 2**11  # streamed rows, which are held in memory


def _shown(budget: int, name: Hashable) -> str:
    name, dim = name if isinstance(name, Axis) else (name, 0)
    return format_call(
        "batch_by_length", budget, *[repr(name)] * (name is not None), dim=dim or None
    )


def _checked(batches: Ragged, name: Hashable) -> Block:
    """With no `dim`, the budget holds only if a batch's rows differ in their first axis alone."""
    own = column_of(batches.values, name)
    typed = isinstance(own.values if isinstance(own, Ragged) else own, Dense)
    if typed or isinstance(name, Axis):
        return batches

    def shapes_in(start: int, stop: int) -> list[tuple[int, ...]]:
        rows = own.cut(start, stop).rows()
        return [shape_of(cell_of(row, name) if own is batches.values else row) for row in rows]

    def check(start: int, stop: int) -> None:
        if len(shapes_in(start, start + 1)[0]) < 2:  # the longest row speaks for flat ones
            return
        found = shapes_in(start, stop)
        shapes = {shape[1:]: shape for shape in found if len(shape) > 1 and shape[0]}
        if len(shapes) > 1:
            raise ValueError(
                f"rows of shapes {min(shapes.values())} and {max(shapes.values())} differ past "
                "their first axis; say which is the length, as in dim=-1 or dim=0"
            )

    try:
        each(check, batches.offsets[:-1].tolist(), batches.offsets[1:].tolist())
    except Interrupted as stop:
        raise Interrupted(batches.cut(0, len(stop.done)), stop.cause) from None
    return batches


def _too_long(length: int, budget: int) -> str:
    return f"a row of length {length} is over the budget of {budget}; raise that, or crop the row"


@stage
class LengthBatch(Grouped, Resumable, Evening):
    """One order of batches for any number of ranks, which take them in turn.

    To make their number a multiple of the ranks, the last rows of the epoch become `extra` more
    batches of one. A position spells the batches delivered and that number.
    """

    budget: int
    sharers: int = 1
    start: int = 0  # the position that it resumed from

    traits = Traits("batch", keeps_order=True, regroups=True)  # so a first row keys its batch
    TALLIES = 5
    allows_gaps = True

    def fingerprint(self) -> str:
        return _shown(self.budget, self.tables.lengths.name)

    def tally(self, lengths: Ints) -> Sequence[int]:
        plan = self.plan(lengths, 0)
        sizes, longest = np.diff(plan.offsets), plan.counts[plan.offsets[:-1]]
        counts = sizes == 1, lengths > self.budget, lengths, sizes * longest
        return plan.size, *(int(own.sum()) for own in counts)

    def plan(self, lengths: Ints, before: int) -> Plan:
        return by_length(lengths, self.budget, before)

    def prepare(self) -> None:
        self.refuse_longer(self.budget, 2, partial(_too_long, budget=self.budget))

    def notes(self, ranks: int) -> list[str]:
        batches, _, refused, tokens, padded = self.sums
        if refused:
            return [f"cannot run: {refused:,} rows are longer than the budget"]
        padding = 1 - tokens / padded if padded else 0
        lines = [f"batch_by_length: {batches:,} batches with {padding:.2%} padding"]
        if ranks > 1 and self.groups.nbytes:
            lines.append("cost: every rank decodes every block, to keep their lengths alike")
        return lines

    @property
    def _rows(self) -> int:
        return self.input.info.size or 0

    @cached_property
    def _behind(self) -> int:
        return self.start % (self._rows + 1)

    def _evened(self, steps: int) -> int:
        more = steps + (self._behind - steps) % self.sharers
        return more if more <= self._rows else steps

    @cached_property
    def _steps(self) -> int:
        """The epoch's batches, those before a resume included."""
        return self._evened(self.sums[0] + self.start // (self._rows + 1))

    def length(self, *sizes: Size) -> Size:
        return self._steps - self._behind

    def derive(self, info: PlanInfo) -> PlanInfo:
        return info._replace(
            rows_per_output=info.rows_per_output * max(self._rows // max(self.sums[0], 1), 1),
            extent=(self._rows + 1) ** 2,
            behind=self._behind,
        )

    def shared_by(self, ranks: int) -> Node:
        return replace(self, sharers=ranks)

    def save(self, count: int) -> int | None:
        if not count:
            return self.start
        done = min(self._behind + count, self._steps) if count > 0 else self._steps + count
        batches, singles = self.sums[:2]
        extra = self._steps - batches
        # Each batch to come that is no single can spare a row. With enough, none was cut yet.
        return done if batches - done - singles >= extra else done + extra * (self._rows + 1)

    def restore(self, position: int) -> Node:
        # A cycle names the end of its last round by the extent.
        end = self.save(self.info.size or 0) or 0
        return replace(self, start=end if position == self.info.extent else position)

    def _cuts(self, steps: Ints, order: Order, total: int) -> Ints:
        """The rows before these batches, if one is left for each of `total` still to come."""
        cuts = np.full(len(steps), self._rows)
        inside = np.flatnonzero(steps < order.units[-1])
        slots = order.units.searchsorted(steps[inside], "right") - 1
        for slot, entries, plan in self.planned(order, slots):
            own = inside[entries]
            cuts[own] = order.rows[slot] + plan.offsets[steps[own] - order.units[slot]]
        return cuts.clip(max=self._rows - (total - steps))

    def pieces(self, outputs: Ints, order: Order) -> Iterator[tuple[Ints, Ints]]:
        steps = outputs + self._behind
        starts, stops = np.split(self._cuts(np.append(steps, steps + 1), order, self._steps), 2)
        if self.start:
            saved = self.sums[0] + self.start // (self._rows + 1)
            (first,) = self._cuts(np.array([self._behind]), order, saved)
            if self._rows - first < (self.info.size or 0):
                raise ValueError(
                    f"{self!r} at {self.site} has {self._rows - first} rows left in this epoch, "
                    f"too few for equal steps on {self.sharers} ranks. Start the next one with "
                    'set_epoch(), or give sharding_filter uneven="drop" or "allow"'
                )
        rows = spans(starts, offsets_of(stops - starts))
        owners = np.repeat(np.arange(len(outputs)), stops - starts)
        slots = order.rows.searchsorted(rows, "right") - 1
        for slot, entries, plan in self.planned(order, slots):
            yield owners[entries], plan.rows[rows[entries] - order.rows[slot]]

    def apply(self, blocks: Sequence[Block], context: Context) -> Block:
        assert context.offsets[0] is not None
        return _checked(Ragged(blocks[0], context.offsets[0]), self.tables.lengths.name)


@stage
class StreamedLengthBatch(Expanding):
    budget: int
    name: Hashable

    traits = Traits("batch", streams=True, divisible=True, replays=True)

    def describe(self) -> str:
        return _shown(self.budget, self.name)

    def fingerprint(self) -> str:
        return f"{self!r}, streamed"

    def _plan(self, window: Chunk, before: int) -> Plan:
        try:
            lengths = measure(window.block, self.name)
            if (longest := int(lengths.max())) > self.budget:
                done = window.block.cut(0, int(lengths.argmax()))
                raise Interrupted(done, ValueError(_too_long(longest, self.budget)))
        except Interrupted as stop:
            add_context(
                stop.cause, f"in {self!r} at {self.site}, on {window.where(len(stop.done))}"
            )
            raise stop.cause from None
        return by_length(lengths, self.budget, before)

    def stream(self, context: StreamContext, cursor: Cursor) -> Iterator[Chunk]:
        for window, plan, cursors in windows(context, self.input, cursor, _WINDOW, self._plan):
            block = Ragged(window.block.take(plan.rows), plan.offsets)
            batches = window.derive(block, plan.rows[plan.offsets[:-1]], cursors)
            try:
                _checked(block, self.name)
            except Interrupted as stop:
                place = batches.where(len(stop.done))
                add_context(stop.cause, f"in {self!r} at {self.site}, on the batch from {place}")
                raise stop.cause from None
            yield batches


def _unsplit(node: Node, name: Hashable) -> tuple[Node, ShardingFilter | None]:
    """The plan without its rank filter, if that can follow the batches instead."""
    if isinstance(node, ShardingFilter) and node.splits_ranks and not node.contiguous:
        return node.input, node
    if not keeps(node, name):
        return node, None
    source, split = _unsplit(node.input, name)
    return node.on(source), split


def build_length_batch(
    node: Node, budget: int, input_col: Hashable, dim: int | None = None
) -> Node:
    budget = integer(budget, "batch_by_length(budget)", 1)
    if not isinstance(input_col, str | int | None):
        raise TypeError(f"batch_by_length(input_col) must be one column, got {input_col!r}")
    name = input_col if dim is None else Axis(input_col, integer(dim, "batch_by_length(dim)"))
    whole, split = _unsplit(node, input_col)
    if not (found := arranged(whole, input_col, _GROUP, _LEAST, _GROUP)):
        return StreamedLengthBatch((node,), budget, name)
    if split and split.uneven == "pad":
        raise ValueError(
            f'batch_by_length evens the steps itself; remove uneven="pad" at {split.site}'
        )
    batches = LengthBatch((found[0],), GroupCache(Lengths(name)), _GROUP, _LEAST, budget)
    return split.on(batches) if split else batches
