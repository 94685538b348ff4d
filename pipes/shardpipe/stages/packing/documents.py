"""Rows of tokens: checking them, and cutting pieces from them."""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from typing import Any, TypeAlias, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardpipe.core.block import Block, Columns, Dense, Ints, Ragged
from shardpipe.core.columns import column
from shardpipe.core.errors import Interrupted, each
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import Node, Traits, stage
from shardpipe.core.protocols import (
    Applying,
    Context,
    Indexed,
    Positions,
    Reading,
    Request,
    RowStage,
)
from shardpipe.core.source import BlockSource
from shardpipe.core.views import Views
from shardpipe.formats.arrays.fixed import TokenSource
from shardpipe.stages.combine import Concat
from shardpipe.stages.rows import Map
from shardpipe.stages.widen import Widen

Tokens: TypeAlias = NDArray[Any]  # (tokens,)
_LISTS = list, tuple, range, np.ndarray, Tensor


@stage
class Documents(RowStage):
    """Each row as `Views`, one for each of `columns`, all of one length."""

    columns: tuple[str, ...]
    longest: int | None  # a longer one is an error

    def describe(self) -> str:
        return f"documents({', '.join(map(repr, self.columns))})"

    def apply(self, blocks: Sequence[Block], context: Context) -> Block:
        return self.read(blocks[0])

    def read(self, block: Block) -> Block:
        if typed := self._typed(block):
            return Columns(dict(zip(self.columns, typed, strict=True)))
        try:
            return self._block(each(self._arrays, block.rows()))
        except Interrupted as stop:
            stop.done = self._block(stop.done.rows())
            raise

    def _typed(self, block: Block) -> list[Views] | None:
        """The columns, if their types show that all rows are sound. Else each row is checked."""
        if not isinstance(block, Columns):
            return None
        others = (own for name, own in block.columns.items() if name not in self.columns)
        typed = [own for name in self.columns if (own := _views(block.columns.get(name)))]
        sound = (
            len(typed) == len(self.columns)
            and all(np.array_equal(own.counts, typed[0].counts) for own in typed[1:])
            and all(isinstance(own, Dense) and own.tensor.ndim == 1 for own in others)
            and (self.longest is None or typed[0].counts.max() <= self.longest)
        )
        return typed if sound else None

    def _block(self, rows: list[list[Tokens]]) -> Block:
        return Columns({k: Views.of([row[i] for row in rows]) for i, k in enumerate(self.columns)})

    def _arrays(self, row: Any) -> list[Tokens]:
        if type(row) is not dict and not isinstance(row, Mapping):
            if len(self.columns) > 1:
                raise TypeError(f"pack needs dicts with {self.columns}, got {row!r:.80}")
            row = {self.columns[0]: row}
        arrays = [_tokens(name, column(row, name)) for name in self.columns]
        for name, value in row.items():
            if (
                name not in self.columns
                and isinstance(value, _LISTS)
                and getattr(value, "ndim", True)
            ):
                raise ValueError(
                    f"pack would discard the list column {name!r}; pack it too, with "
                    f"columns={(*self.columns, name)}, or leave it out of the rows"
                )
        if len(arrays) > 1 and len(set(map(len, arrays))) > 1:
            found = dict(zip(self.columns, map(len, arrays), strict=True))
            raise ValueError(f"pack needs a row's columns to have one length, got {found}")
        if self.longest and len(arrays[0]) > self.longest:
            raise ValueError(too_long(len(arrays[0]), self.longest))
        return arrays


def _views(block: Block | None) -> Views | None:
    if isinstance(block, Dense) and block.tensor.ndim == 2:
        rows, length = block.tensor.shape
        block = Ragged(Dense(block.tensor.flatten()), np.arange(rows + 1) * length, stacked=True)
    if isinstance(block, Ragged) and isinstance(block.values, Dense):
        values = block.values.tensor.numpy(force=True)
        if values.ndim == 1 and values.dtype.kind in "biuf":
            return Views.over(values, block.offsets)
    return block if isinstance(block, Views) else None


@stage
class _WidenedLater(Node):
    """In the place of a `Widen`, whose work the pack does as it copies."""

    column: str

    def describe(self) -> str:
        return f"widen({self.column!r})"


@stage
class _Tokenise(Map):
    """Stores each list of ids at once: a slice of int objects would evict the tokenizer's cache."""

    def apply(self, blocks: Sequence[Block], context: Context) -> Block:
        return self.selection.mapped(lambda *values: _compact(self.fn(*values)), blocks[0])


def compacting(node: Node) -> Node:
    """The same rows, for a streamed pack alone to see."""
    if type(node) is not Map:
        return node
    return _Tokenise(**{field.name: getattr(node, field.name) for field in fields(node)})


def lent(
    node: Node, columns: Sequence[str], other: Callable[[BlockSource], BlockSource] | None = None
) -> Node:
    """The plan with sources that lend these columns, where only the pack will see their rows.

    A source that cannot lend is replaced by `other` of it.
    """
    if isinstance(node, Reading):
        source = node.source.lending(columns)
        if source is None and other and not isinstance(node.source, TokenSource):  # short rows
            source = other(node.source)
        return node if source is None else replace(node, source=source)
    if isinstance(node, Widen):
        node = _WidenedLater(node.inputs, node.column, site=node.site)
    picks = node.info.indexed and (isinstance(node, Concat) or not isinstance(node, Applying))
    inputs = tuple(lent(source, columns, other) for source in node.inputs) if picks else node.inputs
    return node if inputs == node.inputs else node.on(*inputs)


def too_long(tokens: int, length: int) -> str:
    return (
        f"a document of {tokens} tokens does not fit a pack of {length}; "
        'pass overflow="split", "truncate" or "drop"'
    )


def _compact(value: Any) -> Any:
    if type(value) is list and value and type(value[0]) is int:
        with suppress(TypeError, struct.error):  # a tokenizer's ids, several times as fast
            return np.frombuffer(struct.Struct(f"{len(value)}q").pack(*value), np.int64)
    return value


def _tokens(name: str, value: Any) -> Tokens:
    if type(value := _compact(value)) is np.ndarray and value.ndim == 1 and value.dtype.kind == "i":
        return value
    if isinstance(value, Tensor):
        value = value.numpy(force=True)
    array = np.asarray(() if value is None else value)
    if array.ndim != 1 or array.dtype.kind not in "biuf":
        raise TypeError(f"pack needs a flat list of numbers in {name!r}, got {value!r:.80}")
    return array


@stage
class Excerpts(Documents, Indexed):
    """Pieces of documents, at most `most` tokens long. A position spells a row and a piece of it.

    A piece either starts its row, or goes on as far as it can, so that one number describes it.
    """

    most: int

    traits = Traits("expand")
    reads_positions = True

    @cached_property
    def _bits(self) -> int:
        return 63 - (self.input.info.size or 0).bit_length()

    def address(self, rows: Ints, starts: Ints, counts: Ints) -> Ints:
        positions: Ints = (rows << self._bits) + np.where(starts, starts + self.most, counts)
        return positions

    def locate(self, at: Positions) -> Sequence[Request]:
        return [Request(at.moved(torch.from_numpy(at.positions.numpy() >> self._bits)))]

    def apply(self, blocks: Sequence[Block], context: Context) -> Block:
        codes = context.at.positions.numpy() & ((1 << self._bits) - 1)
        counts = np.minimum(codes, self.most)
        try:
            return excerpts(self.read(blocks[0]), codes - counts, counts)
        except Interrupted as stop:
            done = len(stop.done)
            stop.done = excerpts(stop.done, (codes - counts)[:done], counts[:done])
            raise


def views_of(block: Block) -> dict[str, Views]:
    return cast(dict[str, Views], cast(Columns, block).columns)


def excerpts(block: Block, starts: Ints, counts: Ints) -> Block:
    """A piece of each of these documents."""
    return Columns({name: own.pieces(starts, counts) for name, own in views_of(block).items()})


def token_counts(block: Block) -> Ints:
    """The lengths of documents, or of pieces."""
    return next(iter(views_of(block).values())).counts
