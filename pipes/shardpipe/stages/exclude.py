"""Leaving rows out without moving any other."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from shardpipe.core.block import Block, Dense, Objects, Ragged, offsets_of
from shardpipe.core.blocks.holes import Holed
from shardpipe.core.columns import Selection
from shardpipe.core.errors import blaming
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import MAP, Node, Traits, stage
from shardpipe.core.protocols import Context, RowStage
from shardpipe.stages.origin import ORIGIN

EXCLUDED = "__excluded__"


@stage
class Exclude(RowStage):
    """It leaves holes. With `marks` it flags the rows, for a later stage that needs them all."""

    values: frozenset[Hashable]
    column: Hashable
    marks: bool = False

    @cached_property
    def traits(self) -> Traits:
        return MAP.but(leaves_holes=not self.marks)

    def describe(self) -> str:
        return f"exclude({len(self.values):,} values, {self.column!r})"

    @cached_property
    def _textual(self) -> set[bool]:
        return {isinstance(value, str) for value in self.values}

    def apply(self, blocks: Sequence[Block], context: Context) -> Block:
        block = blocks[0]
        with blaming():
            cells = Selection((self.column,)).call(_key, block)
        if self.values and cells[0] is not None and isinstance(cells[0], str) not in self._textual:
            raise TypeError(
                f"exclude would match nothing: {self.column!r} has values like {cells[0]!r:.80}, "
                f"and it was given ones like {next(iter(self.values))!r:.80}"
            )
        found = np.fromiter(map(self.values.__contains__, cells), bool, len(cells))
        if not self.marks:
            rest = np.flatnonzero(~found)
            return Holed(block.take(rest), ~found, [()] * len(block)) if found.any() else block
        if self._follows_marks:
            found |= np.array([row.get(EXCLUDED, False) for row in block.rows()])
        return Selection((EXCLUDED,)).write(block, Dense(torch.from_numpy(found)))

    @cached_property
    def _follows_marks(self) -> bool:
        return any(isinstance(node, Exclude) for node in self.input.walk())


@stage
class DropMarked(RowStage):
    """Takes the flagged rows out of a stream's batches."""

    def describe(self) -> str:
        return "drop_excluded()"

    def apply(self, blocks: Sequence[Block], context: Context) -> Block:
        batches = blocks[0]
        assert isinstance(batches, Ragged)
        rows = [dict(row) for row in batches.values.rows()]
        kept = np.array([not row.pop(EXCLUDED, False) for row in rows])
        offsets = offsets_of(kept)[batches.offsets]
        if not np.diff(offsets).all():
            raise ValueError("exclude leaves no row of this batch; pass over it with advance()")
        return Ragged(Objects(rows).take(np.flatnonzero(kept)), offsets)


def _key(value: Any) -> Hashable:
    if type(value) in (int, str):
        return value  # type: ignore[no-any-return]
    if isinstance(value, Mapping) and value.keys() >= {"file", "row"}:
        return value["file"], value["row"]  # the name of its source depends on where it is asked
    if getattr(value, "ndim", 0) or not isinstance(value, Hashable):
        raise TypeError(
            f"exclude compares single values or {ORIGIN}, and got {value!r:.80}; "
            "put it before pack() and batch()"
        )
    return value.item() if hasattr(value, "item") else value


def build_exclude(node: Node, values: Iterable[Any], column: Hashable) -> Exclude:
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise TypeError(f"exclude takes a list of values, got {values!r:.80}")
    listed = values.tolist() if hasattr(values, "tolist") else values
    return Exclude((node,), frozenset(map(_key, listed)), column)
