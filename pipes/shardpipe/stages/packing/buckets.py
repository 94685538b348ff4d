"""`batch(by=)`: batches whose rows agree in one column, such as an aspect ratio."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from shardpipe.core.block import Block, Ints, Ragged, offsets_of, spans
from shardpipe.core.errors import blaming, each, integer
from shardpipe.core.fingerprint import digest, has_functions
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import Node, format_call, skip_maps, stage
from shardpipe.core.protocols import Positions, requests_of
from shardpipe.execution.failures import fail
from shardpipe.stages.lanes import Lanes
from shardpipe.stages.packing.fitting import Plan
from shardpipe.stages.packing.groups import GroupCache, Order, shuffle_in_groups
from shardpipe.stages.packing.length_batch import (
    LengthBatch,
    StreamedLengthBatch,
    change_below_maps,
    resplit,
    unsplit,
)
from shardpipe.stages.packing.lengths import Lengths
from shardpipe.stages.packing.measure import cell_of, column_of
from shardpipe.stages.scanning import Arrays, ColumnTable, scan
from shardpipe.stages.shuffle import Shuffle

_GROUP, _LEAST = 2**16, 2**13  # stored rows that are sorted into buckets together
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


def _scan_buckets(plan: Node, name: Hashable) -> Arrays:
    """A bad row gets the bucket 0. It will fail, or be skipped, in its turn."""
    known: dict[Hashable, int] = {}
    failures = 0
    for block, failure, where in scan(plan, 0, plan.info.size or 0):
        with blaming("batch(by=)", where):
            numbers = _number_buckets(block, name, known)
        failures += bool(failure)
        if failure and (failure.spent or (not known and failures > _MOST_FAILED)):
            fail(failure, failure.place)
        yield (np.append(numbers, 0) if failure else numbers).astype(np.uint32)


@dataclass(eq=False)
class _Buckets(Lengths):
    """Gives buckets in the place of lengths. `table` has them in the unshuffled order."""

    table: ColumnTable = field(kw_only=True)

    def of(self, node: Node, at: Positions, path: tuple[int, ...] = ()) -> Ints:
        node = skip_maps(node)
        at = requests_of(node, at)[0].at if isinstance(node, Shuffle) else at
        return np.asarray(self.table.array[at.positions.numpy()], np.int64)

    @cached_property
    def digest(self) -> str:
        return digest(self.table.array)[:12]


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
        if has_functions(plan := self._buckets.table.plan):
            lines.append(f"cost: every rank runs {plan!r} on all rows at its start")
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

    def check(self, batches: Ragged) -> None:
        with blaming():
            numbers = _number_buckets(batches.values, self._buckets.name, {})
        if not np.isin(np.flatnonzero(np.diff(numbers)) + 1, batches.offsets).all():
            raise ValueError(
                f"a row's {self._buckets.name!r} has changed since it was first read; it must "
                "follow from the row alone, or come from random_map"
            )


@stage
class StreamedBucketBatch(StreamedLengthBatch):
    drop_last: bool = field(default=False, kw_only=True)

    def describe(self) -> str:
        return format_call("batch", self.budget, drop_last=self.drop_last, by=self.name)

    @property
    def window_rows(self) -> int:
        return max(super().window_rows, 8 * int(self.budget))

    def plan(self, rows: Block, before: int) -> Plan:
        return _fill_buckets(_number_buckets(rows, self.name, {}), int(self.budget), self.drop_last)

    def check(self, batches: Ragged) -> None:
        """The buckets were read from these very rows."""


def build_bucket_batch(node: Node, size: Any, by: Hashable, drop_last: bool) -> Node:
    if size is None:
        raise TypeError(
            "batch(by=) takes a batch_size, and no global_size: ranks take batches in turn"
        )
    if not isinstance(by, str | int):
        raise TypeError(f"batch(by) must be one column, got {by!r}")
    size, (whole, split) = integer(size, "batch(batch_size)", 1), unsplit(node)
    whole = change_below_maps(whole, lambda own: own.input if isinstance(own, Lanes) else own)
    plain = change_below_maps(whole, lambda own: own.input if isinstance(own, Shuffle) else own)
    table = ColumnTable(plain, by, _scan_buckets, "<u4", "buckets 1")
    random = any(own.traits.random for own in table.plan.walk())
    if random or not (whole.info.finite and whole.info.settled):
        return StreamedBucketBatch((node,), size, by, drop_last=drop_last)
    whole = change_below_maps(whole, lambda own: shuffle_in_groups(own, _GROUP, _LEAST, _GROUP))
    tables = GroupCache(_Buckets(by, table=table))
    batches = BucketBatch((whole,), tables, _GROUP, _LEAST, size, drop_last=drop_last)
    return resplit(batches, split, "batch(by=)")
