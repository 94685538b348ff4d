"""Reading a long document once for all the packs that it is split among."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from threading import Lock
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
import torch

from shardpipe.core.block import Block, Columns, Ints, join
from shardpipe.core.errors import Interrupted
from shardpipe.core.fingerprint import content_of
from shardpipe.core.info import Size
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import Node, stage
from shardpipe.core.protocols import Context, Positions, Reading, RowGroups, row_groups_of
from shardpipe.core.views import Views
from shardpipe.stages.packing.documents import Documents, token_counts, views_of
from shardpipe.storage.files import File

_HELD_TOKENS = 2**24  # besides the latest document, whatever its length


@dataclass(eq=False)
class _Memory:
    """What one pass remembers, in one process."""

    held: dict[int, Block] = field(default_factory=dict)  # long documents by row, the latest last
    announced: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    weight: int = 0  # of the rows that were last read
    lock: Lock = field(default_factory=Lock)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Memory, ()

    def hold(self, row: int, document: Block) -> None:
        with self.lock:
            self.held.pop(row, None)
            while sum(block.nbytes() for block in self.held.values()) > _HELD_TOKENS:
                del self.held[next(iter(self.held))]
            self.held[row] = document


@stage
class Parsed(Reading):
    """A source that can only read whole rows, as one that lends `columns` to packs of `most`."""

    source: Reading
    columns: tuple[str, ...]
    most: int

    reads_ahead = True

    def describe(self) -> str:
        return repr(self.source)

    def fingerprint(self) -> str | None:
        return self.source.fingerprint()

    @property
    def version(self) -> str | None:
        return self.source.version

    @property
    def files(self) -> Sequence[File]:
        return self.source.files

    def length(self, *sizes: Size) -> Size:
        return self.source.length()

    @cached_property
    def file_offsets(self) -> Ints | None:
        return self.source.file_offsets

    @cached_property
    def row_groups(self) -> RowGroups | None:
        return row_groups_of(self.source)

    def notes(self, ranks: int) -> list[str]:
        return self.source.notes(ranks)

    def where(self, position: int) -> str:
        return self.source.where(position)

    def origin(self, position: int) -> tuple[str | None, int]:
        return self.source.origin(position)

    def on(self, *inputs: Node) -> Parsed:
        return replace(self, source=self.source.on())

    @cached_property
    def _memory(self) -> _Memory:
        return _Memory()

    def weight(self, block: Block) -> int:
        return self._memory.weight

    def prepare(self) -> None:
        self.source.prepare()

    def expect(self, at: Positions) -> None:
        # The source keeps a block open until each row that was announced has been read.
        rows, before = at.positions.numpy(), self._memory.announced
        self._memory.announced = rows
        firsts = _firsts(rows)
        self.source.expect(at.select(torch.from_numpy(firsts[~np.isin(rows[firsts], before)])))

    def finish(self) -> None:
        self._memory.held = {}
        self.source.finish()

    def apply(self, blocks: Sequence[Block], context: Context) -> Block:
        rows, memory = context.at.positions.numpy(), self._memory
        with memory.lock:
            known = np.intersect1d(rows, np.fromiter(memory.held, np.int64))
            parts = [memory.held[row] for row in known.tolist()]
        firsts = _firsts(rows)
        firsts = firsts[~np.isin(rows[firsts], known)]
        fresh, failure = self._read(context.at.select(torch.from_numpy(firsts)))
        if failure:
            rows, firsts = rows[: firsts[len(fresh)]], firsts[: len(fresh)]
        if len(fresh):
            for i in np.flatnonzero(token_counts(fresh) > 2 * self.most)[-64:].tolist():
                columns = views_of(fresh.cut(i, i + 1)).items()  # a copy frees its neighbours
                copy = Columns({name: Views.of(own.rows()) for name, own in columns})
                memory.hold(int(rows[firsts[i]]), copy)
        found = np.append(known, rows[firsts])
        order = found.argsort()
        block = join([*parts, fresh]).take(order[found.searchsorted(rows, sorter=order)])
        if failure:
            raise Interrupted(block, failure)
        return block

    def _read(self, at: Positions) -> tuple[Block, Exception | None]:
        """The documents up to the first bad one, and its error."""
        block, failure = join([]), None
        try:
            if len(at.positions):
                block = self.source.apply((), cast(Context, SimpleNamespace(at=at, offsets=())))
        except Interrupted as stop:
            block, failure = stop.done, stop.cause
        self._memory.weight = self.source.weight(block)
        try:
            return Documents((), self.columns, None).read(block) if len(block) else block, failure
        except Interrupted as stop:
            return stop.done, stop.cause

    def content(self) -> Any:
        return content_of(self.source)


def _firsts(rows: Ints) -> Ints:
    """Where each distinct row first comes."""
    return np.sort(np.unique(rows, return_index=True)[1])
