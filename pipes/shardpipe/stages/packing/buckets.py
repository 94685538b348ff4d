"""`batch(by=)`: batches whose rows agree in one column, such as an aspect ratio."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from shardpipe.core.block import Block, Ints, Ragged, offsets_of, spans
from shardpipe.core.chunk import Chunk, Cursor
from shardpipe.core.errors import Interrupted, add_context, each, integer
from shardpipe.core.fingerprint import content_of, digest, has_functions
from shardpipe.core.info import ENDLESS
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import Node, Traits, format_call, rewrite, skip_maps, stage
from shardpipe.core.protocols import (
    Context,
    Positions,
    Reading,
    StreamContext,
    positions,
    preparing,
    readers_of,
    requests_of,
)
from shardpipe.core.slice_size import SliceSizer
from shardpipe.execution.failures import fail
from shardpipe.execution.locate import locate
from shardpipe.plan.sharding import ShardingFilter
from shardpipe.stages.decode import Decode
from shardpipe.stages.expand import Expanding
from shardpipe.stages.lanes import Lanes
from shardpipe.stages.packing.fitting import Plan
from shardpipe.stages.packing.groups import GroupCache, GroupShuffle, Order, windows
from shardpipe.stages.packing.length_batch import LengthBatch
from shardpipe.stages.packing.lengths import Lengths, keeps, kept
from shardpipe.stages.packing.measure import cell_of, column_of, splits
from shardpipe.stages.rows import Map
from shardpipe.stages.shuffle import BlockShuffle, Shuffle

_GROUP, _LEAST = 2**16, 2**13  # stored rows that are sorted into buckets together
_WINDOW = 2**11  # streamed rows, which are held in memory
_SCANNED = 2**13  # rows that a scan announces at a time
_MOST_FAILED = 64  # of the first rows in a row, after which the fault is not theirs


def _number_buckets(block: Block, name: Hashable, known: dict[Hashable, int]) -> Ints:
    """Each row's bucket, from 1 in the order of first appearance."""
    own = column_of(block, name)

    def number(row: Any) -> int:
        value = cell_of(row, name) if own is block else row
        value = value.tolist() if hasattr(value, "tolist") else value
        value = tuple(value) if isinstance(value, list) else value
        return known.setdefault(value if value == value else None, len(known) + 1)  # NaN is None

    return np.array(each(number, own.rows()), np.int64)


def _fill_buckets(numbers: Ints, size: int, drop_last: bool) -> Plan:
    """A batch stands where its last row stood, so a partial one is late."""
    order = numbers.argsort(kind="stable")
    firsts = np.flatnonzero(np.diff(numbers[order], prepend=-1))
    ranks = np.arange(len(order)) - firsts.repeat(np.diff(firsts, append=len(order)))
    starts = np.flatnonzero(ranks % size == 0)
    counts = np.diff(starts, append=len(order))
    turns = order[starts + counts - 1].argsort()
    turns = turns[counts[turns] == size] if drop_last else turns
    rows = order[spans(starts[turns], offsets := offsets_of(counts[turns]))]
    return Plan(rows, np.zeros_like(rows), numbers[rows], offsets)


@dataclass(eq=False)
class _Buckets(Lengths):
    """Gives buckets in the place of lengths. `plan` makes the column, in the unshuffled order."""

    plan: Node = field(kw_only=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(_Buckets, plan=self.plan), (self.name,), {"numbers": self.numbers}

    def of(self, node: Node, at: Positions, path: tuple[int, ...] = ()) -> Ints:
        node = skip_maps(node)
        at = requests_of(node, at)[0].at if isinstance(node, Shuffle) else at
        return np.asarray(self.numbers[at.positions.numpy()], np.int64)

    @cached_property
    def numbers(self) -> Ints:
        if has_functions(self.plan) or None in [own.version for own in readers_of(self.plan)]:
            return np.concatenate([np.empty(0, np.uint32), *self._read()])
        return kept(("buckets", digest(content_of(self.plan)), self.name), "<u4", self._read)

    @cached_property
    def digest(self) -> str:
        return digest(self.numbers)[:12]

    def _read(self) -> Iterator[Any]:
        known: dict[Hashable, int] = {}
        sizer, size = SliceSizer(_SCANNED), self.plan.info.size or 0
        with preparing(self.plan):
            for first in range(0, size, _SCANNED):
                task = locate(self.plan, positions(first, min(first + _SCANNED, size), 0))
                task.announce()
                done = 0
                while done < task.count:
                    outcome = task.cut(done, min(done + sizer.size, task.count)).run()
                    try:
                        numbers = _number_buckets(outcome.block, self.name, known)
                    except Interrupted as stop:
                        add_context(
                            stop.cause, f"in batch(by=), on {task.where(done + len(stop.done))}"
                        )
                        raise stop.cause from None
                    if failure := outcome.failure:
                        if failure.spent or (not known and done >= _MOST_FAILED):
                            fail(failure, failure.place)
                        numbers = np.append(numbers, 0)  # it will fail, or be skipped, in its turn
                    yield numbers.astype(np.uint32)
                    sizer.record(len(numbers), outcome.weight)
                    done += len(numbers)


@stage
class BucketBatch(LengthBatch):
    """`budget` is the rows in a batch. The ranks' steps are evened as those of length batches."""

    drop_last: bool = field(default=False, kw_only=True)

    @property
    def _buckets(self) -> _Buckets:
        assert isinstance(self.tables.lengths, _Buckets)
        return self.tables.lengths

    def describe(self) -> str:
        return format_call("batch", self.budget, drop_last=self.drop_last, by=self._buckets.name)

    def fingerprint(self) -> str:
        # A user's function may give other buckets in another run, and with them another order.
        return f"{self!r}, buckets {self._buckets.digest}"

    def tally(self, lengths: Ints) -> Sequence[int]:
        sizes = np.diff(self.plan(lengths, 0).offsets)
        singles = 0 if self.drop_last else (sizes == 1).sum()  # which cannot be cut
        return len(sizes), singles, 0, sizes.sum(), (sizes < self.budget).sum()

    def plan(self, lengths: Ints, before: int) -> Plan:
        return _fill_buckets(lengths, int(self.budget), self.drop_last)

    def notes(self, ranks: int) -> list[str]:
        batches, _, _, rows, short = self.sums
        rest = f"{self._rows - rows:,} rows dropped" if self.drop_last else f"{short:,} short"
        lines = [f"buckets: {batches:,} batches, {rest}"]
        if has_functions(self._buckets.plan):
            lines.append(f"cost: every rank runs {self._buckets.plan!r} on all rows at its start")
        if ranks > 1 and self.groups.nbytes:
            lines.append("cost: every rank decodes every block, to fill its batches")
        return lines

    def _evened(self, steps: int) -> int:
        if not self.drop_last:
            return super()._evened(steps)
        return steps - (steps - self._behind) % self.sharers

    def pieces(self, outputs: Ints, order: Order) -> Iterator[tuple[Ints, Ints]]:
        if not self.drop_last:
            yield from super().pieces(outputs, order)
            return
        steps, size = outputs + self._behind, int(self.budget)
        for slot, entries, plan in self.planned(
            order, order.units.searchsorted(steps, "right") - 1
        ):
            batches = plan.rows.reshape(-1, size)[steps[entries] - order.units[slot]]
            yield entries.repeat(size), batches.ravel()

    def apply(self, blocks: Sequence[Block], context: Context) -> Block:
        offsets = context.offsets[0]
        assert offsets is not None
        try:
            numbers = _number_buckets(blocks[0], self._buckets.name, {})
        except Interrupted as stop:
            raise stop.cause from None
        if not np.isin(np.flatnonzero(np.diff(numbers)) + 1, offsets).all():
            raise ValueError(
                f"a row's {self._buckets.name!r} has changed since it was first read; it must "
                "follow from the row alone, or come from random_map"
            )
        return Ragged(blocks[0], offsets)


@stage
class StreamedBucketBatch(Expanding):
    size: int
    name: Hashable
    drop_last: bool

    traits = Traits("batch", streams=True, divisible=True, replays=True)

    def describe(self) -> str:
        return format_call("batch", self.size, drop_last=self.drop_last, by=self.name)

    def fingerprint(self) -> str:
        return f"{self!r}, streamed"

    def _plan(self, window: Chunk, before: int) -> Plan:
        try:
            numbers = _number_buckets(window.block, self.name, {})
        except Interrupted as stop:
            add_context(
                stop.cause, f"in {self!r} at {self.site}, on {window.where(len(stop.done))}"
            )
            raise stop.cause from None
        return _fill_buckets(numbers, self.size, self.drop_last)

    def stream(self, context: StreamContext, cursor: Cursor) -> Iterator[Chunk]:
        rows = max(_WINDOW, 8 * self.size)
        for window, plan, cursors in windows(context, self.input, cursor, rows, self._plan):
            if plan.size:
                block = Ragged(window.block.take(plan.rows), plan.offsets)
                yield window.derive(block, plan.rows[plan.offsets[:-1]], cursors)


def _change_below_maps(node: Node, change: Callable[[Node], Node]) -> Node:
    """The plan with `change` applied to its last node that is not one-to-one."""
    return (
        node.on(_change_below_maps(node.input, change)) if node.traits.one_to_one else change(node)
    )


def _strip(node: Node, needed: set[Hashable] | None) -> Node:
    """Without the last maps that the `needed` columns do not depend on. None stands for all."""
    if isinstance(node, Reading) and needed:
        node = replace(node, source=node.source.selecting(sorted(needed, key=str)))
    if not node.traits.one_to_one:
        return rewrite(node, lambda own: own)  # a copy is a pass of its own
    if all(keeps(node, name) for name in needed or [None]):
        return _strip(node.input, needed)
    if needed is not None and isinstance(node, Decode):
        names = needed | {"path"}  # which tells the type of `data`
        own = node.columns and {name: mode for name, mode in node.columns.items() if name in needed}
        source = _strip(node.input, names)
        if own is not None:
            return replace(node, inputs=(source,), columns=own)
        return node.on(Map((source,), "keep", partial(_keep_columns, names)))
    reads = node.selection.inputs if isinstance(node, Map) else ()
    return node.on(_strip(node.input, needed | {*reads} if needed and reads else None))


def _keep_columns(names: set[Hashable], row: Any) -> Any:
    return {name: row[name] for name in row if name in names} if isinstance(row, Mapping) else row


def build_bucket_batch(node: Node, size: Any, by: Hashable, drop_last: bool) -> Node:
    if size is None:
        raise TypeError(
            "batch(by=) takes a batch_size, and no global_size: ranks take batches in turn"
        )
    if not isinstance(by, str | int):
        raise TypeError(f"batch(by) must be one column, got {by!r}")
    size, split, whole = integer(size, "batch(batch_size)", 1), skip_maps(node), node
    # The rank filter will follow the batches, so that all ranks have one order of them.
    if hoisted := isinstance(split, ShardingFilter) and split.splits_ranks and not split.contiguous:
        whole = _change_below_maps(whole, lambda own: own.input)
    whole = _change_below_maps(whole, lambda own: own.input if isinstance(own, Lanes) else own)
    unshuffled = _change_below_maps(
        whole, lambda own: own.input if isinstance(own, Shuffle) else own
    )
    plan = _strip(unshuffled, {by, *(outer for outer, _ in splits(by))})
    known = whole.info.indexed and whole.info.settled and whole.info.size not in (None, ENDLESS)
    if not known or any(own.traits.random for own in plan.walk()):
        return StreamedBucketBatch((node,), size, by, drop_last)
    if hoisted and getattr(split, "uneven", None) == "pad":
        raise ValueError(f'batch(by=) evens the steps itself; remove uneven="pad" at {split.site}')
    tables = GroupCache(_Buckets(by, plan=plan))
    whole = _change_below_maps(whole, _shuffle_in_groups)
    batches = BucketBatch((whole,), tables, _GROUP, _LEAST, size, drop_last=drop_last)
    return split.on(batches) if hoisted else batches


def _shuffle_in_groups(node: Node) -> Node:
    large = (node.info.size or 0) > _GROUP
    if isinstance(node, Shuffle) and (large or isinstance(node, BlockShuffle)):
        return GroupShuffle(node.inputs, node.seed, 1, node.pinned, _GROUP, _LEAST, site=node.site)
    return node
