"""Packing stored documents into rows of one length."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import field, replace
from functools import partial
from typing import cast

import numpy as np
import torch
from torch import Tensor

from shardpipe.core.block import Block, Ints, offsets_of, spans
from shardpipe.core.info import PlanInfo, Size
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import INCIDENTAL, Node, convert_node, copy_plan, stage
from shardpipe.core.protocols import (
    Context,
    Positions,
    Reading,
    Request,
    RowGroups,
    positions,
    preparing,
    readers_of,
    row_groups_of,
)
from shardpipe.execution.locate import locate
from shardpipe.stages.packing.builder import PackBuilder
from shardpipe.stages.packing.documents import too_long
from shardpipe.stages.packing.excerpts import Excerpts, FreeExcerpts, Parsed
from shardpipe.stages.packing.fitting import Packing, Plan, Rule
from shardpipe.stages.packing.groups import GroupCache, Grouped, GroupShuffle, Order
from shardpipe.stages.packing.lengths import Counted
from shardpipe.stages.packing.recut import Recutting
from shardpipe.stages.packing.spans import Spans, split_runs

_SAMPLE = 2**16  # documents among which `explain` reads the truncated ones


@stage
class Pack(Grouped, Packing, Recutting):
    """Its input is `Excerpts`. The units of `concat` are tokens, since its packs cross groups."""

    rule: Rule
    form: PackBuilder

    TALLIES = 4
    allows_gaps = True

    @cached_property
    def releases_gil(self) -> bool:
        return not any(isinstance(own.source, Parsed) for own in readers_of(self))

    def fingerprint(self) -> str:
        return str(self.rule)

    @property
    def tally_name(self) -> str:
        """The totals of `concat` hold for any length."""
        return str(replace(self.rule, length=0) if self.splits else self.rule)

    @property
    def measured(self) -> Node:
        return self.input.input

    @property
    def unit(self) -> int:
        return self.rule.length if self.rule.method == "concat" else 1

    def tally(self, lengths: Ints) -> Sequence[int]:
        tokens = int((lengths := self.rule.ended(lengths)).sum())
        if self.rule.method == "concat":
            return tokens, tokens, tokens, 0
        plan = self.rule.plan(lengths)
        refused = 0 if self.rule.overflow else int((lengths > self.rule.length).sum())
        return plan.size, int(plan.counts.sum()), tokens, refused

    @cached_property
    def stated(self) -> Ints | None:
        source, *others = self.measured.walk()
        moving = [type(node) for node in others if not node.traits.one_to_one]
        if (
            self.rule.method != "concat"
            or moving not in ([], [GroupShuffle])
            or not row_groups_of(source)
        ):
            return None
        own = source.source if isinstance(source, Reading) else None
        tokens = own.block_totals(self.rule.column) if isinstance(own, Counted) else None
        if tokens is None or len(tokens) != len(self.groups.offsets) - 1:
            return None
        if self.rule.eos is not None:  # no document is empty, so this at most doubles them
            offsets = self.groups.offsets
            ended = np.empty(len(tokens), np.int64 if tokens.itemsize == 8 else np.uint32)
            np.subtract(offsets[1:], offsets[:-1], ended, casting="unsafe")
            tokens = np.add(ended, tokens, ended, casting="unsafe")
        return np.broadcast_to(tokens[:, None], (len(tokens), 3))

    def plan(self, lengths: Ints, before: int) -> Plan:
        return self.rule.plan(self.rule.ended(lengths), before)

    def placed(self, plan: Plan, first: int) -> Plan:
        assert isinstance(self.input, Excerpts)
        return plan._replace(rows=self.input.address(plan.rows + first, plan.starts, plan.counts))

    def length(self, *sizes: Size) -> Size:
        return -(-(self._tokens.size if self.splits else self.sums[0]) // self.unit)

    @property
    def _tokens(self) -> Spans:
        """Those of an epoch's tokens that it packs."""
        return Spans(np.zeros(1, np.int64), np.array(self.sums[1:2]))

    def count_tokens(self, starts: Ints, stops: Ints, epoch: int) -> Ints:
        """The tokens, without padding, in each of these runs of its outputs."""
        ends = np.append(starts, stops)
        if self.splits:
            before = np.minimum(ends * self.unit, self._tokens.size)
        else:
            order = self._order(epoch)
            slots = order.units.searchsorted(ends, "right").clip(max=len(self.totals)) - 1
            before = offsets_of(self.totals[self._arrangement(epoch)[0], 1])[slots]
            for slot, own, plan in self.planned(order, slots):
                before[own] += offsets_of(plan.counts)[plan.offsets[ends[own] - order.units[slot]]]
        return before[len(starts) :] - before[: len(starts)]

    def at_length(self, length: int) -> Pack:
        return replace(
            self,
            inputs=(replace(cast(Excerpts, self.input), most=length),),
            tables=GroupCache(self.tables.lengths, self.tables.totals),
            rule=replace(self.rule, length=length),
            form=replace(self.form, length=length),
        )

    def cut_rest(self, used: Spans, epoch: int, length: int) -> Node:
        tokens, new = self._tokens, self.at_length(length)
        gaps = Spans(*(np.minimum(own * self.unit, tokens.size) for own in used)).gaps(tokens.size)
        # What is left of a rest stays in that one's epoch.
        own = new.input.epoch if isinstance(new.input, FreeExcerpts) else epoch
        excerpts = convert_node(new.input, FreeExcerpts, epoch=own)
        return convert_node(
            new, RestPack, inputs=(excerpts,), left=Spans.of(*tokens.pick(*gaps)[1:])
        )

    def derive(self, info: PlanInfo) -> PlanInfo:
        # A pack is much work however few its documents, so few are located at a time.
        documents = (self.measured.info.size or 0) // (info.size or 1)
        return info._replace(rows_per_output=max(documents, self.rule.length // 256, 1))

    @property
    def slice_bytes(self) -> int:
        # It has several wide columns, and pays in each slice for every block that is open.
        return 2**25 if self.groups.nbytes else 2**24

    def prepare(self) -> None:
        length, ended = self.rule.length, self.rule.eos is not None
        self.refuse_longer(length - ended, 3, partial(too_long, length=length, ended=ended))

    def notes(self, ranks: int) -> list[str]:
        if self.sums[3]:
            return [f"cannot run: {self.sums[3]:,} documents do not fit a pack; pass overflow="]
        return [self.rule.summary(self.info.size or 0, *self.sums[1:3]), *self._label_notes()]

    def _label_notes(self) -> Iterator[str]:
        documents, size = cast(Excerpts, self.input), self.measured.info.size or 0
        if not documents.cut_at or not size or any(n.traits.calls_user for n in self.walk()):
            return
        at = positions(0, min(size, _SAMPLE), 0)
        long = torch.from_numpy(self.tables.lengths.of(self.measured, at) > documents.cut_at)
        with preparing(plan := copy_plan(self.measured)):
            block = locate(plan, at.select(long)).run().block
            if len(block) and (count := documents.count_unlabelled(documents.parse(block))):
                among = f" of the first {_SAMPLE:,}" * (size > _SAMPLE)
                yield f"pack: {count:,}{among} documents are truncated to no label"

    def pieces(self, outputs: Ints, order: Order) -> Iterator[tuple[Ints, Ints]]:
        units, unit = order.units, self.unit
        firsts = units.searchsorted(outputs * unit, "right") - 1
        crossed = units.searchsorted((outputs + 1) * unit).clip(max=len(units) - 1) - firsts
        slots = spans(firsts, offsets_of(crossed))
        filled = units[slots + 1] > units[slots]
        owners = np.repeat(np.arange(len(outputs)), crossed)[filled]
        slots = slots[filled]
        packs = outputs[owners] - units[slots] // unit
        # Under lanes a group has a run or two of these packs, and each run takes one slice.
        by_pack = np.lexsort((packs, slots))
        owners, slots, packs = owners[by_pack], slots[by_pack], packs[by_pack]
        breaks = (np.diff(packs, prepend=-2) != 1) | (np.diff(slots, prepend=-1) != 0)
        sizes = np.diff(heads := np.flatnonzero(breaks), append=len(packs))
        plans = {slot: plan for slot, _, plan in self.planned(order, slots[heads])}
        bounds, pieces = [], []
        runs = zip(slots[heads].tolist(), packs[heads].tolist(), sizes.tolist(), strict=True)
        for slot, first, size in runs:
            bounds.append(own := plans[slot].offsets[first : first + size + 1])
            pieces.append(plans[slot].rows[own[0] : own[-1]])
        counts = np.diff(np.concatenate(bounds))[np.arange(len(packs)) + breaks.cumsum() - 1]
        yield owners.repeat(counts), np.concatenate(pieces)

    def apply(self, blocks: Sequence[Block], context: Context) -> Block:
        assert context.offsets[0] is not None
        return self.form.fill(blocks[0], context.offsets[0])


@stage
class RestPack(Pack):
    """The packs of those tokens in one epoch that packs of another length have left."""

    left: Spans = field(kw_only=True, metadata=INCIDENTAL)

    @property
    def _tokens(self) -> Spans:
        return self.left

    def plan(self, lengths: Ints, before: int) -> Plan:
        """Its `offsets` are those of the documents' tokens."""
        lengths = self.rule.ended(lengths)
        return Plan(np.arange(len(lengths)), lengths[:0], lengths, offsets_of(lengths))

    def placed(self, plan: Plan, first: int) -> Plan:
        return plan._replace(rows=plan.rows + first)

    def locate(self, at: Positions) -> Sequence[Request]:
        excerpts, firsts = self.input, at.positions.numpy() * self.unit
        assert isinstance(excerpts, FreeExcerpts)
        packs, *tokens = self.left.pick(firsts, np.minimum(firsts + self.unit, self.left.size))
        order, parts = self._order(excerpts.epoch), []
        runs, slots, lows, highs = split_runs(order.units, *tokens)
        for _, own, plan in self.planned(order, slots):
            owners, rows, starts, stops = split_runs(plan.offsets, lows[own], highs[own])
            address = excerpts.address(plan.rows[rows], starts, stops - starts)
            parts.append(np.stack([packs[runs[own[owners]]], address, stops - starts]))
        pieces = np.concatenate(parts, 1)
        owners, addresses, counts = pieces[:, pieces[0].argsort(kind="stable")].copy()
        located = Positions(torch.from_numpy(addresses), torch.from_numpy(counts))
        return [Request(located, offsets_of(np.bincount(owners)))]

    @cached_property
    def row_groups(self) -> RowGroups | None:
        if not self.left.size or not super().row_groups:
            return None
        # Such a pack has one order in all epochs.
        borders, left = self._order(0).units, self.left
        runs = np.maximum(left.starts.searchsorted(borders, "right") - 1, 0)
        within = (borders - left.starts[runs]).clip(0, np.diff(left.offsets)[runs])
        return RowGroups(-(-(left.offsets[runs] + within) // self.unit), self.groups.nbytes)


def cu_seqlens(segment_ids: Tensor | Mapping[str, Tensor]) -> Tensor:
    """Where each sequence starts in a flattened pack or batch, and where the last ends, as int32.

    This is what variable-length attention takes. A pack's padding is a sequence of its own.

    >>> cu_seqlens(torch.tensor([[1, 1, 1, 2, 2, 0], [1, 1, 1, 1, 1, 1]]))
    tensor([ 0,  3,  5,  6, 12], dtype=torch.int32)
    """
    ids = segment_ids["segment_ids"] if isinstance(segment_ids, Mapping) else segment_ids
    if not isinstance(ids, Tensor) or not ids.ndim:
        raise TypeError(f"cu_seqlens takes the segment_ids of a pack or a batch, got {ids!r:.80}")
    starts = ids.new_ones(ids.numel() + 1, dtype=torch.bool)
    starts[:-1].view(ids.shape)[..., 1:] = ids[..., 1:] != ids[..., :-1]
    return starts.nonzero().flatten().int()
