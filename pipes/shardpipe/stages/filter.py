"""`filter`. Its user's function runs in a one-to-one stage just upstream, which a pool can run."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self, final

import numpy as np
import torch
from numpy.typing import NDArray

from shardpipe.core.block import Block, Ints, Objects, join
from shardpipe.core.chunk import Chunk, Cursor
from shardpipe.core.errors import Interrupted
from shardpipe.core.info import PlanInfo
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import Traits, stage
from shardpipe.core.protocols import Context, StreamContext
from shardpipe.plan.changes import Holding
from shardpipe.stages.expand import Expanding
from shardpipe.stages.rows import Map

_Function = Callable[[Any], Any]
_NO_VERDICT = "filter's function must return True or False, got None; use bool()"


@final
@dataclass(slots=True, eq=False)
class Sifted(Block):
    """Rows that a filter has judged, of which only the `kept` are held."""

    kept: Block
    gaps: list[int]  # for each row that was dropped, the number kept before it
    heft: int = 0  # the weight of all, where no block upstream had them

    @staticmethod
    def of(kept: Block, mask: NDArray[np.bool_]) -> Sifted:
        return Sifted(kept, mask.cumsum()[~mask].tolist())

    @property
    def mask(self) -> NDArray[np.bool_]:
        return _mask(self.gaps, len(self))

    def __len__(self) -> int:
        return len(self.kept) + len(self.gaps)

    def rows(self) -> list[Any]:
        return self.kept.rows()

    def take(self, index: Ints) -> Block:
        own = (mask := self.mask)[index]
        return Sifted.of(self.kept.take(mask.cumsum()[index[own]] - 1), own)

    def nbytes(self) -> int:
        return self.kept.nbytes()

    def weight(self) -> int:
        return self.heft

    @classmethod
    def joined(cls, blocks: Sequence[Self]) -> Block:
        mask = np.concatenate([block.mask for block in blocks])
        return Sifted.of(join([block.kept for block in blocks]), mask)


def _mask(gaps: list[int], count: int) -> NDArray[np.bool_]:
    mask = np.ones(count, bool)
    mask[np.array(gaps, np.int64) + np.arange(len(gaps))] = False
    return mask


@stage
class Predicate(Map):
    @cached_property
    def fuses_input(self) -> bool:
        """A map just upstream runs in the same loop, and no list is made of what is dropped."""
        first = self.input
        plain = type(first) is Map and not (first.selection.inputs or self.selection.inputs)
        return plain and not (first.forked or self.forked)  # whose draws are blamed by stage

    def apply(self, blocks: Sequence[Block], context: Context) -> Block:
        block, failure = blocks[0], None
        if context.fused:
            assert isinstance(self.input, Map)
            return _sifted(self.fn, block.lazily(), self.input.fn)
        if isinstance(block, Objects) and not self.selection.inputs:
            return _sifted(self.fn, block.rows())
        try:  # typed columns stay typed, so their rows are taken by number
            verdicts = self.selection.call(self.fn, block)
        except Interrupted as stop:
            verdicts, failure = stop.done.rows(), stop.cause
        try:
            mask = np.frombuffer(bytearray(verdicts), np.uint8) != 0
        except (TypeError, ValueError):  # they are not all bools
            try:
                mask = _sifted(lambda verdict: verdict, verdicts).mask
            except Interrupted as stop:
                assert isinstance(stop.done, Sifted)
                mask, failure = stop.done.mask, stop.cause
        sifted = Sifted.of(block.take(np.flatnonzero(mask)), mask)
        if failure:
            raise Interrupted(sifted, failure)
        return sifted


def _sifted(fn: _Function, rows: Sequence[Any], first: _Function | None = None) -> Sifted:
    kept: list[Any] = []
    gaps: list[int] = []
    row, fused = None, False
    try:
        for row in rows:
            if first is not None:
                try:
                    row = first(row)
                except Exception:
                    fused = True
                    raise
            if verdict := fn(row):
                kept.append(row)
            elif verdict is not None:
                gaps.append(len(kept))
            else:  # a forgotten `return` would silently drop every row
                raise ValueError(_NO_VERDICT)
    except Exception as error:
        raise Interrupted(Sifted(Objects(kept), gaps), error, fused) from None
    sample = kept or [row]  # the next slice may keep every row
    return Sifted(Objects(kept), gaps, Objects(sample).weight() * len(rows) // len(sample))


@stage
class Filter(Expanding, Holding):
    """Its input is a `Predicate`."""

    traits = Traits("select", streams=True, divisible=True)

    def fingerprint(self) -> str:
        return "filter()"

    def derive(self, info: PlanInfo) -> PlanInfo:
        return info  # its rows keep their axes

    def split_cursor(self, cursor: Cursor) -> tuple[Cursor, int]:
        return cursor, 0

    def stream(self, context: StreamContext, cursor: Cursor) -> Iterator[Chunk]:
        for chunk in context.open(self.input, cursor):
            if len(kept := _kept(chunk)):
                yield kept


def _kept(chunk: Chunk) -> Chunk:
    """As `Chunk.keep`, but their places are worked out only when asked for."""
    block = chunk.block
    assert isinstance(block, Sifted)
    cursor, where, keys, gaps, count = chunk.cursor, chunk.where, chunk.keys, block.gaps, len(block)

    def place(i: int) -> int:
        return i + bisect_right(gaps, i)

    return Chunk(
        block.kept,
        lambda i: cursor(place(i - 1) + 1 if i else 0),
        lambda i: where(place(i)),
        lambda: keys()[torch.from_numpy(_mask(gaps, count))],
    )
