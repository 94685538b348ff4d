"""Stages that put rows together by their lengths, a group or a window of rows at a time.

Where lengths are stored, the groups hold the same rows in every epoch, and what each adds up to
is cached. An output is then found by bisection, and only its own group is planned.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple, cast

import numpy as np
import torch

from shardpipe.core.block import Ints, offsets_of, spans
from shardpipe.core.chunk import Chunk, Cursor, in_windows, window_cursors
from shardpipe.core.fingerprint import order_of
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import INCIDENTAL, Node, Traits, format_call, skip_maps, stage
from shardpipe.core.protocols import (
    Applying,
    Indexed,
    Positions,
    Request,
    RowGroups,
    Stored,
    StreamContext,
    positions,
    readers_of,
)
from shardpipe.execution.locate import locate
from shardpipe.index.blocks import TABLED, PermutedBlocks
from shardpipe.plan.row_groups import trace_row_groups
from shardpipe.stages.lanes import Lanes
from shardpipe.stages.packing.fitting import Plan
from shardpipe.stages.packing.lengths import Lengths, stored
from shardpipe.stages.scanning import keeps, kept
from shardpipe.stages.shuffle import BlockShuffle, Shuffle
from shardpipe.storage.indexes.portable import IndexedFiles

_AT_ONCE = 2**18  # rows whose lengths are looked up together
_HELD = 2**21  # pieces in the plans that are kept for reuse
_MERGED = 2**26  # bytes in the blocks of one group, which are open together


def _groups(node: Node, rows: int, least: int) -> RowGroups:
    """Runs of whole blocks with about `least` rows or more; without blocks, of at most `rows`."""
    if blocks := trace_row_groups(node):
        count = len(blocks.offsets) - 1
        step = min(
            -(-least * count // max(node.info.size or 0, 1)), _MERGED // max(blocks.nbytes, 1)
        )
        if step <= 1:
            return blocks
        return RowGroups(
            np.append(blocks.offsets[:-1:step], node.info.size or 0), blocks.nbytes * step
        )
    count = max(-(-(node.info.size or 0) // rows), 1)
    whole, rest = divmod(node.info.size or 0, count)
    return RowGroups(offsets_of(whole + (np.arange(count) < rest)), 0)


@stage
class GroupShuffle(BlockShuffle):
    """Shuffles groups, and the rows in each. Without blocks, group j of N is j, j + N, ..."""

    rows: int = 1
    least: int = 1

    def fingerprint(self) -> str:
        return format_call("shuffle", "groups", seed=self.seed)

    @cached_property
    def stored(self) -> RowGroups:
        return _groups(self.input, self.rows, self.least)

    @cached_property
    def strided(self) -> bool:
        return not trace_row_groups(self.input)

    def _rows(self, positions: Ints, epoch: int) -> Ints:
        rows, offsets = super()._rows(positions, epoch), self.stored.offsets
        if not self.strided:
            return rows
        group = offsets.searchsorted(rows, "right") - 1
        return group + (rows - offsets[group]) * (len(offsets) - 1)


def arranged(
    node: Node, name: Hashable, rows: int, least: int, whole: int
) -> tuple[Node, Lanes | None] | None:
    """The plan in an order that `Grouped` can index, and the lanes taken off it; or None."""
    if not (node.info.finite and node.info.settled):
        return None
    if keeps(node, name):
        found = arranged(node.input, name, rows, least, whole)
        return found and (node.on(found[0]), found[1])
    lanes = node if isinstance(node, Lanes) else None
    node = lanes.input if lanes else node
    if not stored(node.input if isinstance(node, Shuffle) else node, name):
        return None
    return shuffle_in_groups(node, rows, least, whole), lanes


def shuffle_in_groups(node: Node, rows: int, least: int, whole: int) -> Node:
    """A shuffle of blocks, or of over `whole` rows, as one of groups. Other nodes stay."""
    large = (node.info.size or 0) > whole
    if isinstance(node, Shuffle) and (large or isinstance(node, BlockShuffle)):
        return GroupShuffle(node.inputs, node.seed, 1, node.pinned, rows, least, site=node.site)
    return node


class Order(NamedTuple):
    """The groups in one epoch's order. A place in that order is a slot.

    For very many shuffled groups, `PermutedBlocks` stand for the arrays.
    """

    epoch: int
    key: int | None  # equal for epochs with one order
    rows: Ints  # (groups + 1,): the input's rows before each slot
    units: Ints  # (groups + 1,): the outputs before it, or the tokens


@dataclass(eq=False)
class GroupCache:
    """What a node's copies share."""

    lengths: Lengths
    totals: dict[int | None, Ints] = field(default_factory=dict)  # by the number of rows
    orders: dict[int | None, Order] = field(default_factory=dict)
    plans: OrderedDict[tuple[int | None, int], Plan] = field(default_factory=OrderedDict)

    def __reduce__(self) -> tuple[Any, ...]:
        return GroupCache, (self.lengths,)


@stage
class Grouped(Indexed, Applying, Stored):
    """Its input is `arranged`. A subclass writes `tally`, `plan` and `pieces`."""

    tables: GroupCache = field(metadata=INCIDENTAL)
    rows: int  # in a group, as `arranged` was told
    least: int

    TALLIES: ClassVar[int]

    traits = Traits("group")

    def tally(self, lengths: Ints) -> Sequence[int]:
        """A group's units, then anything else to count. The order of its rows must not matter."""
        raise NotImplementedError

    def plan(self, lengths: Ints, before: int) -> Plan:
        """What becomes of a group that follows `before` units."""
        raise NotImplementedError

    def placed(self, plan: Plan, first: int) -> Plan:
        """With the input's positions for `rows`, in a group that starts at row `first`."""
        return plan._replace(rows=plan.rows + first)

    def pieces(self, outputs: Ints, order: Order) -> Iterator[tuple[Ints, Ints]]:
        """Pairs of an index into `outputs` and an input position, each output's in their order."""
        raise NotImplementedError

    @property
    def measured(self) -> Node:
        """The plan whose rows are grouped."""
        return self.input

    @property
    def unit(self) -> int:
        """The units in one output."""
        return 1

    @property
    def tally_name(self) -> str | None:
        """What tells its totals from those of other stages, in the cache folder."""
        return self.fingerprint()

    @cached_property
    def _below(self) -> Node:
        return skip_maps(self.measured)

    @cached_property
    def groups(self) -> RowGroups:
        if isinstance(self._below, BlockShuffle):
            return self._below.stored
        if isinstance(self._below, Shuffle):
            return RowGroups(np.array([0, self._below.info.size]), 0)
        return _groups(self.measured, self.rows, self.least)

    def _arrangement(self, epoch: int) -> tuple[Ints, Ints]:
        """The group in each slot, and the rows before each."""
        sizes = np.diff(self.groups.offsets)
        if not isinstance(self._below, BlockShuffle):
            return np.arange(len(sizes)), self.groups.offsets
        groups = self._below.block_order(epoch)
        return groups, offsets_of(sizes[groups])

    def _measure(self, epoch: int, rows: Ints, slots: Ints) -> Iterator[Ints]:
        """The lengths in each of these slots."""
        of = self.tables.lengths.of if self.stated is None else self.tables.lengths.of_blocks
        sizes = rows[slots + 1] - rows[slots]
        cuts = np.flatnonzero(np.diff(offsets_of(sizes)[:-1] // _AT_ONCE)) + 1
        for starts, own in zip(np.split(rows[slots], cuts), np.split(sizes, cuts), strict=True):
            offsets = offsets_of(own)
            at = Positions(torch.from_numpy(spans(starts, offsets)), epoch)
            lengths = of(self.measured, at) if offsets[-1] else offsets[:0]
            yield from (lengths[a:b] for a, b in pairwise(offsets.tolist()))

    def _measure_strided(self, node: Node) -> Iterator[Ints]:
        """The lengths in each group in turn. Neighbouring groups have neighbouring rows."""
        sizes, last = np.diff(self.groups.offsets), (node.info.size or 0) - 1
        step = max(_AT_ONCE // int(sizes[0]), 1)
        for first in range(0, len(sizes), step):
            own = sizes[first : first + step]
            rows = np.arange(own[0])[:, None] * len(sizes) + np.arange(first, first + len(own))
            at = Positions(torch.from_numpy(np.minimum(rows, last).ravel()), 0)
            lengths = self.tables.lengths.of(node, at).reshape(rows.shape).T.copy()
            yield from (row[:size] for row, size in zip(lengths, own.tolist(), strict=True))

    @cached_property
    def stated(self) -> Ints | None:
        """The totals, if the groups are a source's blocks and its metadata is enough.

        They may be of a narrow type, and lack last columns that would be zeros.
        """
        return None

    @cached_property
    def totals(self) -> Ints:
        """(groups, TALLIES)"""
        if self.stated is not None:
            return self.stated
        if (size := self.measured.info.size) not in self.tables.totals:
            self.tables.totals[size] = self._load_totals().reshape(-1, self.TALLIES)
        return self.tables.totals[size]

    def _load_totals(self) -> Ints:
        """From a portable index or the cache folder, where the sources have versions."""
        readers, below = readers_of(self), self._below
        if None in (versions := [source.version for source in readers]):
            return self._count_totals()
        order = order_of(below.input if isinstance(below, Shuffle) else below)
        groups = len(self.groups.offsets), self.groups.nbytes  # an index may have blocks or not
        key = versions, order, type(below).__name__, self.rows, self.least, self.tally_name, *groups
        load = partial(kept, key, "<i8", lambda: [self._count_totals()])
        files = readers[0].files
        return files.derived(key, load) if isinstance(files, IndexedFiles) else load()

    def _count_totals(self) -> Ints:
        groups, rows = self._arrangement(0)
        measured = self._measure(0, rows, np.arange(len(groups)))
        if isinstance(self._below, GroupShuffle) and self._below.strided:
            groups, measured = np.arange(len(groups)), self._measure_strided(self._below.input)
        totals = np.empty((len(groups), self.TALLIES), np.int64)
        for group, lengths in zip(groups.tolist(), measured, strict=True):
            totals[group] = self.tally(lengths)
        return totals

    @cached_property
    def sums(self) -> list[int]:
        sums = [int(column.sum(dtype=np.int64)) for column in self.totals.T]
        return sums + [0] * (self.TALLIES - len(sums))

    def refuse_longer(self, limit: float, tally: int, error: Callable[[float], str]) -> None:
        """Raise now, not hours into a job, if column `tally` of the totals counts any row."""
        if count := self.sums[tally]:
            groups, rows = self._arrangement(0)
            slot = np.flatnonzero(self.totals[groups, tally])[:1]
            (lengths,) = self._measure(0, rows, slot)
            row = int((lengths > limit).argmax())
            first = int(rows[slot[0]]) + row
            place = locate(self.measured, positions(first, first + 1, 0)).where(0)
            others = f" and {count - 1:,} more" * (count > 1)
            raise ValueError(
                f"{error(lengths.item(row))}\n  in {self!r} at {self.site}, on {place}{others}"
            )

    def _order(self, epoch: int) -> Order:
        key = int(self._below._key(epoch)) if isinstance(self._below, Shuffle) else None
        if not (order := self.tables.orders.get(key)):
            units = self.totals[:, 0]
            if isinstance(self._below, BlockShuffle) and len(units) > TABLED:
                lazy: Any = PermutedBlocks(units.__getitem__, len(units), key or 0)
                order = Order(epoch, key, cast(Ints, self._below.layout(epoch)), lazy)
            else:
                groups, rows = self._arrangement(epoch)
                order = Order(epoch, key, rows, offsets_of(units[groups]))
            self.tables.orders = {key: order}
        return order._replace(epoch=epoch)

    def planned(self, order: Order, slots: Ints) -> Iterator[tuple[int, Ints, Plan]]:
        """Each distinct slot in turn, the entries of `slots` that name it, and its plan."""
        by_slot = slots.argsort(kind="stable")
        distinct, firsts = np.unique(slots[by_slot], return_index=True)
        held = self.tables.plans
        plans = {slot: held.pop((order.key, slot), None) for slot in distinct.tolist()}
        missing = np.array([slot for slot, plan in plans.items() if plan is None], np.int64)
        measured = self._measure(order.epoch, order.rows, missing)
        for slot, lengths in zip(missing.tolist(), measured, strict=True):
            plan = self.plan(lengths, int(order.units[slot]))
            plans[slot] = self.placed(plan, int(order.rows[slot]))
        size = self.measured.info.size or 0
        while len(held) * size > _HELD * len(self.totals) or len(held) > 2**12:
            with suppress(KeyError):  # another thread took the last
                held.popitem(last=False)
        for (slot, made), entries in zip(
            plans.items(), np.split(by_slot, firsts[1:]), strict=False
        ):
            assert made
            held[order.key, slot] = made
            yield slot, entries, made

    def locate(self, at: Positions) -> Sequence[Request]:
        outputs, parts = at.positions.numpy(), []
        epochs = np.broadcast_to(np.asarray(at.epoch), outputs.shape)
        for epoch in np.unique(epochs).tolist():
            own = np.flatnonzero(epochs == epoch)
            found = self.pieces(outputs[own], self._order(epoch))
            parts += [(own[owners], pulled) for owners, pulled in found]
        owners, pulled = map(np.concatenate, zip(*parts, strict=True))
        by_owner = owners.argsort(kind="stable")
        epoch = (
            at.epoch if isinstance(at.epoch, int) else torch.from_numpy(epochs[owners[by_owner]])
        )
        offsets = offsets_of(np.bincount(owners, minlength=len(outputs)))
        return [Request(Positions(torch.from_numpy(pulled[by_owner]), epoch), offsets)]

    @cached_property
    def row_groups(self) -> RowGroups | None:
        """Outputs are cheap a group at a time, which a later shuffle should know."""
        slow = self.unit == 1 and (self.measured.info.size or 0) > _HELD  # each group takes a sort
        if isinstance(self._below, Shuffle) or not (self.groups.nbytes or slow):
            return None
        return RowGroups(-(-self._order(0).units // self.unit), self.groups.nbytes)


def windows(
    context: StreamContext,
    node: Node,
    cursor: Cursor,
    rows: int,
    plan: Callable[[Chunk, int], Plan],
) -> Iterator[tuple[Chunk, Plan, Callable[[int], Cursor]]]:
    """A stream `rows` at a time: each window, the outputs still due of it, and their cursors.

    A window's label in a cursor is the number of outputs that earlier ones gave.
    """
    before, used, inner = cursor or (0, 0, None)
    for window in in_windows(context.open(node, inner), rows):
        made = plan(window, before)
        cursors = window_cursors(window, before, before + made.size, used, made.size)
        yield window, made.cut(used, made.size), cursors
        before, used = before + made.size, 0
