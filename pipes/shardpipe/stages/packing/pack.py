"""Packing documents into rows of one length."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardpipe.core.block import Block, Ints, offsets_of, spans
from shardpipe.core.chunk import Chunk, Cursor, joined
from shardpipe.core.columns import IGNORED
from shardpipe.core.errors import add_context, integer
from shardpipe.core.info import PlanInfo, Size
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import Node, Traits, format_call, stage
from shardpipe.core.protocols import (
    Context,
    Reading,
    StreamContext,
    file_offsets_of,
    readers_of,
    row_groups_of,
)
from shardpipe.index.hashing import extend
from shardpipe.stages.expand import Expanding
from shardpipe.stages.filter import Predicate
from shardpipe.stages.packing.builder import LabelledPackBuilder, PackBuilder
from shardpipe.stages.packing.documents import (
    Documents,
    Excerpts,
    compacting,
    excerpts,
    lent,
    token_counts,
    too_long,
)
from shardpipe.stages.packing.fitting import Plan, best_fit, end_to_end
from shardpipe.stages.packing.groups import (
    GroupCache,
    Grouped,
    GroupShuffle,
    Order,
    arranged,
    windows,
)
from shardpipe.stages.packing.lengths import Counted, Lengths, keeps
from shardpipe.stages.packing.missing_column import Presence
from shardpipe.stages.packing.parsed import Parsed

_FULL_SHUFFLE = 2**18  # documents whose order is worked out anew in each epoch
_SLICE = 2**17  # tokens that a stream lays out at a time


@dataclass(frozen=True)
class Rule:
    """How documents are dealt to packs."""

    length: int
    column: str
    method: str
    overflow: str | None

    def __str__(self) -> str:
        method = self.method != "concat" and self.method
        return format_call(
            "pack", self.length, repr(self.column), method=method, overflow=self.overflow
        )

    def plan(self, lengths: Ints, before: int = 0) -> Plan:
        if self.method == "concat":
            return end_to_end(lengths, self.length, before)
        return best_fit(lengths, self.length, self.overflow)

    def summary(self, packs: int, packed: int, tokens: int) -> str:
        slots = packs * self.length
        return (
            f"pack: {packs:,} packs hold {packed:,} tokens and {slots - packed:,} of padding "
            f"({1 - packed / slots if slots else 0:.2%}); {tokens - packed:,} tokens dropped"
        )


@stage
class Pack(Grouped):
    """Its input is `Excerpts`. The units of `concat` are tokens, since its packs cross groups."""

    rule: Rule
    form: PackBuilder

    TALLIES = 4
    allows_gaps = True

    def fingerprint(self) -> str:
        return str(self.rule)

    @property
    def measured(self) -> Node:
        return self.input.input

    @property
    def unit(self) -> int:
        return self.rule.length if self.rule.method == "concat" else 1

    def tally(self, lengths: Ints) -> Sequence[int]:
        tokens = int(lengths.sum())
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
        return np.outer(tokens, (1, 1, 1, 0))

    def plan(self, lengths: Ints, before: int) -> Plan:
        return self.rule.plan(lengths, before)

    def placed(self, plan: Plan, first: int) -> Plan:
        assert isinstance(self.input, Excerpts)
        return plan._replace(rows=self.input.address(plan.rows + first, plan.starts, plan.counts))

    def length(self, *sizes: Size) -> Size:
        return -(-self.sums[0] // self.unit)

    def derive(self, info: PlanInfo) -> PlanInfo:
        # A pack is much work however few its documents, so few are located at a time.
        documents = (self.measured.info.size or 0) // (info.size or 1)
        return info._replace(rows_per_output=max(documents, self.rule.length // 256, 1))

    @property
    def slice_bytes(self) -> int:
        # It has several wide columns, and pays in each slice for every block that is open.
        return 2**25 if self.groups.nbytes else 2**24

    def prepare(self) -> None:
        self.refuse_longer(self.rule.length, 3, partial(too_long, length=self.rule.length))

    def notes(self, ranks: int) -> list[str]:
        if self.sums[3]:
            return [f"cannot run: {self.sums[3]:,} documents do not fit a pack; pass overflow="]
        return [self.rule.summary(self.info.size or 0, *self.sums[1:3])]

    def pieces(self, outputs: Ints, order: Order) -> Iterator[tuple[Ints, Ints]]:
        units, unit = order.units, self.unit
        firsts = units.searchsorted(outputs * unit, "right") - 1
        crossed = units[:-1].searchsorted((outputs + 1) * unit) - firsts
        slots = spans(firsts, offsets_of(crossed))
        filled = units[slots + 1] > units[slots]
        owners = np.repeat(np.arange(len(outputs)), crossed)[filled]
        slots = slots[filled]
        plans = {slot: plan for slot, _, plan in self.planned(order, slots)}
        packs = outputs[owners] - units[slots] // unit
        # Under lanes each group has only a few of these packs, too few for array operations.
        pieces = [
            plan.rows[plan.offsets[pack] : plan.offsets[pack + 1]]
            for plan, pack in zip(
                map(plans.__getitem__, slots.tolist()), packs.tolist(), strict=True
            )
        ]
        yield np.repeat(owners, list(map(len, pieces))), np.concatenate(pieces)

    def apply(self, blocks: Sequence[Block], context: Context) -> Block:
        assert context.offsets[0] is not None
        return self.form.fill(blocks[0], context.offsets[0])


@stage
class StreamedPack(Expanding):
    """Its input is `Documents`."""

    rule: Rule
    form: PackBuilder

    traits = Traits("group", streams=True, divisible=True, replays=True)

    def describe(self) -> str:
        return str(self.rule)

    def fingerprint(self) -> str:
        return f"{self!r}, streamed"

    def notes(self, ranks: int) -> list[str]:
        return ["pack: padding and dropped tokens are counted as it runs, and logged"]

    def stream(self, context: StreamContext, cursor: Cursor) -> Iterator[Chunk]:
        log, counts = logging.getLogger("shardpipe"), np.zeros(3, np.int64)
        source = self._concatenated if self.rule.method == "concat" else self._fitted
        try:
            for chunk, plan, cursors, dropped in source(context, cursor):
                if dropped and counts[1] == counts[2]:  # an endless pass has no end to tell it at
                    log.warning("%r at %s has dropped %d tokens so far", self, self.site, dropped)
                counts[2] += dropped
                step = max(_SLICE // self.rule.length, 1)
                for start in range(0, plan.size, step):
                    part = plan.cut(start, start + step)
                    counts += part.size, (tokens := part.counts.sum()), tokens
                    yield self._packs(chunk, part, cursors, start)
        finally:
            level = logging.WARNING if counts[2] > counts[1] else logging.INFO
            log.log(level, "%s, in a pass at %s", self.rule.summary(*counts.tolist()), self.site)

    def _packs(self, chunk: Chunk, plan: Plan, cursors: Any, start: int) -> Chunk:
        firsts = plan.offsets[:-1]
        pieces = excerpts(chunk.block.take(plan.rows), plan.starts, plan.counts)
        try:
            block = self.form.fill(pieces, plan.offsets)
        except ValueError as error:
            add_context(error, f"in {self!r} at {self.site}, on {chunk.where(int(plan.rows[0]))}")
            raise
        packs = chunk.derive(block, plan.rows[firsts], lambda i: cursors(start + i))
        keys = packs.keys
        packs.keys = lambda: extend(keys(), torch.from_numpy(plan.starts[firsts]))
        return packs

    @cached_property
    def _doubted(self) -> tuple[Presence, dict[str | None, tuple[Reading, Ints]]]:
        """The files that may lack the column, each with its source and a row in it."""
        presence, files = Presence(name := self.rule.column), {}
        changing = (
            n for n in self.walk() if n.traits.calls_user and n.inputs and not keeps(n, name)
        )
        if all(isinstance(node, Predicate) for node in changing):  # a map may fill the column in
            for source in filter(presence.doubts, readers_of(self)):
                for row in np.unique(file_offsets_of(source))[:-1, None]:  # type: ignore[arg-type]
                    files[source.origin(int(row[0]))[0]] = source, row
        return presence, files

    def _counts(self, chunk: Chunk) -> Ints:
        counts, (presence, files) = token_counts(chunk.block), self._doubted
        for row in np.flatnonzero(counts == 0).tolist() if files else ():
            if found := files.get(getattr(chunk.where(row), "origin", {}).get("file")):
                presence.check(*found)
        return counts

    def _fitted(
        self, context: StreamContext, cursor: Cursor
    ) -> Iterator[tuple[Chunk, Plan, Any, int]]:
        lost = [0]

        def plan(window: Chunk, before: int) -> Plan:
            made = self.rule.plan(lengths := self._counts(window))
            lost[0] = int(lengths.sum() - made.counts.sum())
            return made

        rows = max(self.rule.length // 2, 1024)
        for window, made, cursors in windows(context, self.input, cursor, rows, plan):
            yield window, made, cursors, lost[0]

    def _concatenated(
        self, context: StreamContext, cursor: Cursor
    ) -> Iterator[tuple[Chunk, Plan, Any, int]]:
        """A cursor is the number of tokens used of a document, and the cursor before that one."""
        used, inner = cursor or (0, None)
        waiting: list[Chunk] = []
        tokens, length = -used, self.rule.length

        def ready(packs: int) -> tuple[Chunk, Plan, Any, int]:
            chunk = joined(waiting)
            lengths = token_counts(chunk.block).copy()
            offsets = offsets_of(lengths) - used
            lengths[0] -= used
            plan = self.rule.plan(lengths).cut(0, packs)
            plan = plan._replace(starts=plan.starts + used * (plan.rows == 0))
            return chunk, plan, partial(_token_mark, chunk, offsets, length), 0

        for chunk in context.open(self.input, inner):
            offsets = tokens + offsets_of(self._counts(chunk))
            waiting.append(chunk)
            packs, tokens = divmod(int(offsets[-1]), length)
            if packs:
                yield ready(packs)
                row, used = _spot(offsets, packs * length)
                waiting = [chunk.cut(row, len(chunk))] if row < len(chunk) else []
        if tokens:
            yield ready(1)


def _spot(offsets: Ints, token: int) -> tuple[int, int]:
    """The row that a token is in, and how far."""
    row = int(offsets.searchsorted(token))
    row -= int(offsets[row] > token)
    return row, token - int(offsets[row])


def _token_mark(chunk: Chunk, offsets: Ints, length: int, packs: int) -> Cursor:
    row, used = _spot(offsets, min(packs * length, int(offsets[-1])))
    return [used, chunk.cursor(row)]


def _pads(columns: tuple[str, ...], pad: Any) -> dict[str, float]:
    """One number pads the tokens alone: in labels or a mask, it would be trained on."""
    given = pad if isinstance(pad, Mapping) else {} if pad is None else {columns[0]: pad}
    if unknown := [name for name in given if name not in columns]:
        raise ValueError(f"pack(pad) names {unknown}, which are not among the columns {columns}")
    if not all(isinstance(value, Real) for value in given.values()):
        raise TypeError(f"pack(pad) must be a number, or one for each column; got {pad!r}")
    return {name: given.get(name, IGNORED if name == "labels" else 0) for name in columns}


def build_pack(
    node: Node, length: int, columns: Any, method: str, pad: Any, overflow: str | None, shift: bool
) -> Node:
    length = integer(length, "pack(length)", 1)
    names = tuple(columns) if isinstance(columns, list | tuple) else (columns,)
    if not names or not all(isinstance(name, str) for name in names):
        raise TypeError(f"pack(columns) must be one name or several, got {columns!r}")
    if len({*names, "position_ids", "segment_ids"}) < len(names) + 2:
        raise ValueError(
            f"pack(columns) must name each once, and not position_ids or segment_ids, "
            f"which it makes; got {names}"
        )
    if method not in ("concat", "best_fit"):
        raise ValueError(f'pack(method) must be "concat" or "best_fit", got {method!r}')
    if overflow not in (None, "split", "truncate", "drop"):
        raise ValueError(f'pack(overflow) must be "split", "truncate" or "drop", got {overflow!r}')
    if method == "concat" and overflow in ("truncate", "drop"):
        raise ValueError(f'overflow={overflow!r} needs method="best_fit"; "concat" always splits')

    concat = method == "concat"
    rule = Rule(length, names[0], method, None if concat else overflow)
    kind = LabelledPackBuilder if "labels" in names and not shift else PackBuilder
    form = kind(length, _pads(names, pad), bool(shift))
    # Best fit leaves about half a pack empty in each group, so longer packs need more documents.
    rows, least = (2048, 1) if concat else (max(2 * length, 4096), max(length // 4, 512))
    found = arranged(node, names[0], rows, least, _FULL_SHUFFLE if concat else rows)
    if not found:
        longest = None if concat or overflow else length
        documents = Documents((compacting(lent(node, names)),), names, longest)
        return StreamedPack((documents,), rule, form)
    node = lent(found[0], names, lambda own: Parsed(own, names, length))
    lengths = Lengths(names[0], Presence(names[0]))
    pack = Pack(
        (Excerpts((node,), names, None, length),), GroupCache(lengths), rows, least, rule, form
    )
    return found[1].on(pack) if found[1] else pack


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
