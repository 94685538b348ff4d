"""Packing a stream of documents."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from shardpipe.core.block import Ints, offsets_of
from shardpipe.core.chunk import Chunk, Cursor, joined
from shardpipe.core.errors import blaming
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import Traits, stage
from shardpipe.core.protocols import Reading, StreamContext, file_offsets_of, readers_of
from shardpipe.plan.changes import Holding
from shardpipe.stages.expand import Expanding
from shardpipe.stages.filter import Predicate
from shardpipe.stages.packing.builder import PackBuilder
from shardpipe.stages.packing.documents import token_counts
from shardpipe.stages.packing.excerpts import cut_pieces
from shardpipe.stages.packing.fitting import Packing, Plan, Rule
from shardpipe.stages.packing.groups import windows
from shardpipe.stages.packing.lengths import Presence
from shardpipe.stages.scanning import keeps

_SLICE = 2**17  # tokens that are laid out at a time


@stage
class StreamedPack(Expanding, Packing, Holding):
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

    @property
    def _window(self) -> int:
        """The documents that best fit sees at a time."""
        return max(self.rule.length // 2, 1024)

    def split_cursor(self, cursor: Cursor) -> tuple[Cursor, int]:
        *_, used, inner = cursor
        return inner, used and (1 if self.splits else self._window)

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
        pieces = cut_pieces(chunk.block.take(plan.rows), plan.starts, plan.counts, self.rule.eos)
        with blaming(f"{self!r} at {self.site}", lambda _: chunk.where(int(plan.rows[0]))):
            block = self.form.fill(pieces, plan.offsets)
        packs = chunk.derive(block, plan.rows[firsts], lambda i: cursors(start + i))
        return packs.salted(torch.from_numpy(plan.starts[firsts]))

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
        return self.rule.ended(counts)

    def _fitted(
        self, context: StreamContext, cursor: Cursor
    ) -> Iterator[tuple[Chunk, Plan, Any, int]]:
        lost = [0]

        def plan(window: Chunk, before: int) -> Plan:
            made = self.rule.plan(lengths := self._counts(window))
            lost[0] = int(lengths.sum() - made.counts.sum())
            return made

        for window, made, cursors in windows(context, self.input, cursor, self._window, plan):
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
            lengths = self.rule.ended(token_counts(chunk.block)).copy()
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
