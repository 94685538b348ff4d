"""Reading a long document once for all the packs that it is split among."""

from __future__ import annotations

from dataclasses import dataclass, field
from threading import Lock
from typing import Any

import numpy as np
import torch

from shardpipe.core.block import Block, Columns, Ints, join
from shardpipe.core.blocks.views import Views
from shardpipe.core.errors import blaming
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import stage
from shardpipe.core.protocols import Positions
from shardpipe.core.source import Wrapper
from shardpipe.stages.packing.documents import Documents, token_counts, views_of

_HELD_TOKENS = 2**24  # besides the latest document, whatever its length


@dataclass(eq=False)
class HeldDocuments:
    """What one pass remembers, in one process."""

    held: dict[Any, Block] = field(default_factory=dict)  # long documents by row, the latest last
    announced: Ints = field(default_factory=lambda: np.zeros(0, np.int64))
    weight: int = 0  # of the rows that were last read
    lock: Lock = field(default_factory=Lock)

    def __reduce__(self) -> tuple[Any, ...]:
        return HeldDocuments, ()

    def hold(self, row: Any, document: Block) -> None:
        with self.lock:
            self.held.pop(row, None)
            while sum(block.nbytes() for block in self.held.values()) > _HELD_TOKENS:
                del self.held[next(iter(self.held))]
            self.held[row] = document


@stage
class Parsed(Wrapper):
    """A source that can only read whole rows, as one that lends `columns` to packs of `most`."""

    columns: tuple[str, ...]
    most: int
    keep: tuple[str, ...] = ()

    reads_ahead = True

    @cached_property
    def _memory(self) -> HeldDocuments:
        return HeldDocuments()

    def weight(self, block: Block) -> int:
        return self._memory.weight

    def expect(self, at: Positions) -> None:
        # The source keeps a block open until each row that was announced has been read.
        rows, before = at.positions.numpy(), self._memory.announced
        self._memory.announced = rows
        firsts = _firsts(rows)
        if len(new := firsts[~np.isin(rows[firsts], before)]):
            self.source.expect(at.select(torch.from_numpy(new)))

    def finish(self) -> None:
        self._memory.held = {}
        self.source.finish()

    def read_at(self, at: Positions) -> Block:
        rows, memory = at.positions.numpy(), self._memory
        with memory.lock:
            known = np.intersect1d(rows, np.fromiter(memory.held, np.int64))
            parts = [memory.held[row] for row in known.tolist()]
        firsts = _firsts(rows)
        firsts = firsts[~np.isin(rows[firsts], known)]
        fresh = self._read(at.select(torch.from_numpy(firsts))) if len(firsts) else join([])
        if len(fresh):
            for i in np.flatnonzero(token_counts(fresh) > 2 * self.most)[-64:].tolist():
                memory.hold(int(rows[firsts[i]]), _copied(fresh.cut(i, i + 1)))
        found = np.append(known, rows[firsts])
        order = found.argsort()
        return join([*parts, fresh]).take(order[found.searchsorted(rows, sorter=order)])

    def _read(self, at: Positions) -> Block:
        with blaming():  # a failure counts these rows, and not the ones that were asked for
            block = self.source.read_at(at)
            self._memory.weight = self.source.weight(block)
            return Documents((), self.columns, None, keep=self.keep).read(block)


def _copied(document: Block) -> Block:
    """A copy frees its neighbours."""
    assert isinstance(document, Columns)
    copies = {name: Views.of(own.rows()) for name, own in views_of(document).items()}
    return Columns(document.columns | copies)


def _firsts(rows: Ints) -> Ints:
    """Where each distinct row first comes."""
    return np.sort(np.unique(rows, return_index=True)[1])
