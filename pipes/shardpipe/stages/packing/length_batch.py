"""Batches of rows of similar length, under a budget on their padded size."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import field, replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from shardpipe.core.block import Block, Dense, Ints, Ragged, offsets_of, spans
from shardpipe.core.chunk import Chunk, Cursor
from shardpipe.core.columns import column_names
from shardpipe.core.errors import Interrupted, blaming, each, integer
from shardpipe.core.info import PlanInfo, Size
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import INCIDENTAL, Node, Traits, format_call, skip_maps, stage
from shardpipe.core.protocols import Context, Evening, StreamContext
from shardpipe.plan.resume import Resumable
from shardpipe.plan.sharding import ShardingFilter
from shardpipe.stages.expand import Expanding
from shardpipe.stages.packing.fitting import Plan, by_length
from shardpipe.stages.packing.groups import GroupCache, Grouped, Order, arranged, windows
from shardpipe.stages.packing.lengths import Lengths
from shardpipe.stages.packing.measure import Longest, cell_of, column_of, measure, shape_of
from shardpipe.stages.shuffle import Shuffle
from shardpipe.state.revisions import FIRST, Revised

_GROUP = 2**16  # stored rows that are sorted together
_LEAST = 2**13
_WINDOW = 2**11  # streamed rows, which are held in memory


def _shown(budget: float, name: Hashable) -> str:
    names, dim = Longest.of(name)
    shown = [] if names == (None,) else [repr(list(names) if names[1:] else names[0])]
    return format_call("batch_by_length", budget, *shown, dim=dim or None)


def _check_shapes(batches: Ragged, measured: Hashable) -> None:
    """With no `dim`, the budget holds only if a batch's rows differ in their first axis alone."""
    names, dim = Longest.of(measured)
    for name in names if dim is None else ():
        _check_column(batches, name)


def _check_column(batches: Ragged, name: Hashable) -> None:
    own = column_of(batches.values, name)
    if isinstance(own.values if isinstance(own, Ragged) else own, Dense):
        return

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


def _too_long(length: float, budget: float) -> str:
    length = int(length) if length % 1 == 0 else length
    return f"a row of length {length} is over the budget of {budget}; raise that, or crop the row"


@stage
class LengthBatch(Grouped, Resumable, Evening, Revised):
    """One order of batches for any number of ranks, which take them in turn.

    To make their number a multiple of the ranks, the last rows of the epoch become `extra` more
    batches of one. A position spells the batches delivered and that number.
    """

    budget: float
    sharers: int = 1
    start: int = 0  # the position that it resumed from
    loose: bool = field(default=False, kw_only=True, metadata=INCIDENTAL)  # see `by_length`

    traits = Traits("batch", keeps_order=True, regroups=True)  # so a first row keys its batch
    TALLIES = 5
    allows_gaps = True

    def fingerprint(self) -> str:
        return _shown(self.budget, self.tables.lengths.name)

    @property
    def tally_name(self) -> str:
        return f"{self.fingerprint()}, {'loose' if self.loose else 'tight'}"

    def at_revision(self, revision: int) -> Node:
        if revision == FIRST and self.loose:
            return replace(self, loose=False, tables=GroupCache(self.tables.lengths))
        return self

    def tally(self, lengths: Ints) -> Sequence[int]:
        plan = self.plan(lengths, 0)
        sizes, longest = np.diff(plan.offsets), plan.counts[plan.offsets[:-1]]
        # The last two are only for `notes`, in thousandths since lengths may be fractions.
        counts = sizes == 1, lengths > self.budget, 1e3 * lengths, 1e3 * sizes * longest
        return plan.size, *(int(own.sum()) for own in counts)

    def plan(self, lengths: Ints, before: int) -> Plan:
        return by_length(lengths, self.budget, before, self.loose)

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
        self.check(batches := Ragged(blocks[0], context.offsets[0]))
        return batches

    def check(self, batches: Ragged) -> None:
        _check_shapes(batches, self.tables.lengths.name)


@stage
class StreamedLengthBatch(Expanding, Revised):
    budget: float
    name: Hashable
    loose: bool = field(default=False, metadata=INCIDENTAL)

    traits = Traits("batch", streams=True, divisible=True, replays=True)

    def describe(self) -> str:
        return _shown(self.budget, self.name)

    def fingerprint(self) -> str:
        return f"{self!r}, streamed"

    def at_revision(self, revision: int) -> Node:
        return replace(self, loose=False) if revision == FIRST and self.loose else self

    @property
    def window_rows(self) -> int:
        return _WINDOW

    def plan(self, rows: Block, before: int) -> Plan:
        """What becomes of a window that follows `before` batches."""
        lengths = measure(rows, self.name)
        if (longest := lengths.max().item()) > self.budget:
            done = rows.cut(0, int(lengths.argmax()))
            raise Interrupted(done, ValueError(_too_long(longest, self.budget)))
        return by_length(lengths, self.budget, before, self.loose)

    def check(self, batches: Ragged) -> None:
        _check_shapes(batches, self.name)

    def stream(self, context: StreamContext, cursor: Cursor) -> Iterator[Chunk]:
        stage = f"{self!r} at {self.site}"

        def plan(window: Chunk, before: int) -> Plan:
            with blaming(stage, window.where):
                return self.plan(window.block, before)

        for window, made, cursors in windows(context, self.input, cursor, self.window_rows, plan):
            if made.size:
                block = Ragged(window.block.take(made.rows), made.offsets)
                batches = window.derive(block, made.rows[made.offsets[:-1]], cursors)
                with blaming(stage, partial(_name_batch, batches)):
                    self.check(block)
                yield batches


def _name_batch(batches: Chunk, number: int) -> str:
    return f"the batch from {batches.where(number)}"


def change_below_maps(node: Node, change: Callable[[Node], Node]) -> Node:
    """The plan with `change` applied to its last node that is not one-to-one."""
    if node.traits.one_to_one:
        return node.on(change_below_maps(node.input, change))
    return change(node)


def unsplit(node: Node) -> tuple[Node, ShardingFilter | None]:
    """The plan without its rank filter, if that can follow the batches instead."""
    split = skip_maps(node)
    if isinstance(split, ShardingFilter) and split.splits_ranks and not split.contiguous:
        return change_below_maps(node, lambda own: own.input), split
    return node, None


def resplit(batches: LengthBatch, split: ShardingFilter | None, caller: str) -> Node:
    """The ranks take one order of batches in turn."""
    if split and split.uneven == "pad":
        raise ValueError(f'{caller} evens the steps itself; remove uneven="pad" at {split.site}')
    return split.on(batches) if split else batches


def build_length_batch(node: Node, budget: Any, input_col: Any, dim: int | None = None) -> Node:
    if isinstance(budget, bool) or not isinstance(budget, Real):
        raise TypeError(f"batch_by_length(budget) must be a number, got {budget!r}")
    if not 0 < float(budget) < math.inf:
        raise ValueError(f"batch_by_length(budget) must be above 0 and finite, got {budget}")
    budget = float(budget) if budget % 1 else round(budget)  # 60 and 60.0 give one fingerprint
    names = column_names(input_col, "input_col") or (None,)
    if not all(isinstance(name, str | int | None) for name in names):
        raise TypeError(f"batch_by_length(input_col) must name columns, got {input_col!r}")
    measured = Longest(names, None if dim is None else integer(dim, "batch_by_length(dim)"))
    loose = any(isinstance(own, Shuffle) and own.traits.random for own in node.walk())
    whole, split = unsplit(node)
    if not (found := arranged(whole, measured, _GROUP, _LEAST, _GROUP)):
        # The names of caches depend on this spelling of one column.
        name = names[0] if measured == Longest(names[:1]) else measured
        return StreamedLengthBatch((node,), budget, name, loose)
    tables = GroupCache(Lengths(measured, dtype="<f8"))
    batches = LengthBatch((found[0],), tables, _GROUP, _LEAST, budget, loose=loose)
    return resplit(batches, split, "batch_by_length")
