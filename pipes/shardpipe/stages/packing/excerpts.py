"""Cutting pieces from documents. A long one is made once for all the packs that it is in."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from threading import Lock
from typing import Any, cast

import numpy as np
import torch

from shardpipe.core.block import Block, Columns, Ints, join, offsets_of, part_order
from shardpipe.core.blocks.holes import Holed, join_holed
from shardpipe.core.blocks.views import Views
from shardpipe.core.columns import IGNORED
from shardpipe.core.errors import Interrupted, add_context, blaming
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import INCIDENTAL, Traits, stage
from shardpipe.core.protocols import Applying, Context, Indexed, Positions, Request, positions
from shardpipe.core.source import Wrapper
from shardpipe.execution.locate import locate
from shardpipe.stages.packing.documents import Documents, token_counts, views_of

_FEW = 4  # the packs of a document that each have it made anew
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


@stage
class Excerpts(Documents, Indexed):
    """Pieces of documents, at most `most` tokens long. A position spells a row and a piece of it.

    A piece either starts its row, or goes on as far as it can, so that one number describes it.
    """

    most: int

    reads_positions = True

    @cached_property
    def _holds(self) -> bool:
        """Whether stages work on whole documents, which must not happen for each piece."""
        return any(isinstance(node, Applying) and node.inputs for node in self.input.walk())

    @cached_property
    def traits(self) -> Traits:
        calls_user = self._holds and any(node.traits.calls_user for node in self.input.walk())
        return Traits("expand", "python" if calls_user else "nogil")

    @cached_property
    def _bits(self) -> int:
        return 63 - (self.input.info.size or 0).bit_length()

    @cached_property
    def _memory(self) -> HeldDocuments:
        return HeldDocuments()

    def address(self, rows: Ints, starts: Ints, counts: Ints) -> Ints:
        positions: Ints = (rows << self._bits) + np.where(starts, starts + self.most, counts)
        return positions

    def extents(self, at: Positions) -> tuple[Ints, Ints]:
        """Each piece's first token, and the most that it takes."""
        codes = at.positions.numpy() & ((1 << self._bits) - 1)
        return codes - (counts := np.minimum(codes, self.most)), counts

    def documents(self, at: Positions) -> Positions:
        return at.moved(torch.from_numpy(at.positions.numpy() >> self._bits))

    def _late(self, at: Positions) -> Any:
        """Which pieces are far into a document that `apply` makes once, and holds; None if none."""
        late = self.extents(at)[0] >= _FEW * self.most if self._holds else None
        return late if late is not None and late.any() else None

    def locate(self, at: Positions) -> Sequence[Request]:
        if (late := self._late(at)) is None:
            return [Request(self.documents(at))]
        return [Request(self.documents(at).select(torch.from_numpy(~late)), offsets_of(~late))]

    def where_at(self, at: Positions) -> str:
        return locate(self.input, self.documents(at)).where(0)

    def apply(self, blocks: Sequence[Block], context: Context) -> Block:
        starts, counts = self.extents(at := context.at)
        try:
            block = self.read(blocks[0]) if len(blocks[0]) else blocks[0]
        except Interrupted as stop:
            if self._late(at) is not None:  # it counts the other pieces alone
                raise stop.cause from None
            done = len(stop.done)
            stop.done = cut_pieces(stop.done, starts[:done], counts[:done], self.eos)
            raise
        if (late := self._late(at)) is not None:
            rows = self.documents(at).select(torch.from_numpy(late))
            keys = np.stack(np.broadcast_arrays(rows.positions.numpy(), np.asarray(rows.epoch)), 1)
            distinct, which = np.unique(keys, axis=0, return_inverse=True)
            order = np.cumsum(~late) - 1
            order[late] = len(block) + which.ravel()
            fetched = (self._fetch(*key) for key in distinct.tolist())
            block = join_holed([block, *fetched]).take(order)
        if not isinstance(block, Holed):
            return cut_pieces(block, starts, counts, self.eos)
        made, there = block.values, block.present
        made = cut_pieces(made, starts[there], counts[there], self.eos) if len(made) else made
        return Holed(made, there, block.skipped)

    def _fetch(self, row: int, epoch: int) -> Block:
        if (document := self._memory.held.get((row, epoch))) is None:
            made = locate(self.input, positions(row, row + 1, epoch)).run()
            if made.failure:
                add_context(made.failure.error, f"in {made.failure.stage}")
                raise made.failure.error
            if not made.block.rows():  # `skip_errors` has left a hole
                return made.block
            self._memory.hold((row, epoch), document := self.read(made.block))
        return document

    def finish(self) -> None:
        self._memory.held = {}
        super().finish()


@stage
class FreeExcerpts(Excerpts):
    """Any pieces of the documents in one `epoch`. A position spells a row and a piece's start.

    That leaves no room for its length, which travels in the place of its epoch.
    """

    epoch: int = field(kw_only=True, metadata=INCIDENTAL)

    def address(self, rows: Ints, starts: Ints, counts: Ints) -> Ints:
        return (rows << self._bits) + starts

    def extents(self, at: Positions) -> tuple[Ints, Ints]:
        return at.positions.numpy() & ((1 << self._bits) - 1), np.asarray(at.epoch)

    def documents(self, at: Positions) -> Positions:
        return Positions(super().documents(at).positions, self.epoch)


def cut_pieces(block: Block, starts: Ints, counts: Ints, eos: int | None) -> Block:
    """A piece of each of these documents, which are taken to end with any `eos`."""
    columns, lengths = dict(cast(Columns, block).columns), token_counts(block)
    for number, (name, own) in enumerate(columns.items()):
        if isinstance(own, Views) and eos is None:
            columns[name] = own.pieces(starts, counts)
        elif isinstance(own, Views):
            ends = (starts <= lengths) & (lengths < starts + counts) & (lengths > 0)
            last = own.pieces(np.maximum(lengths - 1, 0), ends.astype(np.int64))
            value = eos if not number or name == "labels" else None
            columns[name] = _append(own.pieces(starts, counts), last, value)
    return Columns(columns)


def _append(pieces: Views, last: Views, eos: int | None) -> Views:
    """Each piece and then any `last` value, which `eos` replaces unless it is an ignored label."""
    if not len(pieces):
        return pieces
    if len(pieces.dtypes()) > 1:
        kinds = np.array([store.dtype.num for store in pieces.stores])[pieces.which]
        groups = (np.flatnonzero(kinds == kind) for kind in np.unique(kinds))
        parts = [_append(pieces.take(rows), last.take(rows), eos) for rows in groups]
        return Views.joined(parts).take(part_order(kinds))
    (dtype,), offsets = pieces.dtypes(), offsets_of(pieces.counts + last.counts)
    if eos is not None and dtype.kind in "iu" and not 0 <= eos <= np.iinfo(dtype).max:
        dtype = np.dtype(np.int64)
    pairs = np.arange(2 * len(pieces)).reshape(2, -1).T.ravel()
    values = Views.joined([pieces, last]).take(pairs).laid(dtype)
    if eos is not None:
        ends = offsets[1:][last.counts > 0] - 1
        values[ends[values[ends] != IGNORED]] = eos
    return Views.over(values, offsets)
