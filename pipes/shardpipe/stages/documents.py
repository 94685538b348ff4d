"""Rows of tokens: checking them, cutting pieces from them, and laying those out as packs."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, TypeAlias, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardpipe import buffers
from shardpipe.block import Block, Columns, Dense, Ints, Objects, Ragged, join, offsets_of
from shardpipe.errors import Interrupted, each
from shardpipe.node import At, Node, Pull, Work, stage
from shardpipe.stages.columns import column

IGNORED = -100  # the label that torch's losses pass over
Tokens: TypeAlias = NDArray[Any]  # (tokens,)
_LISTS = list, tuple, range, np.ndarray, Tensor


@stage
class Documents(Node):
    """Each row as a 1-D array for each of `columns`, all of one length."""

    columns: tuple[str, ...]
    longest: int | None  # a longer one is an error

    one_to_one = keeps_order = True

    def __repr__(self) -> str:
        return f"documents({', '.join(map(repr, self.columns))})"

    def apply(self, blocks: Sequence[Block], work: Work) -> Block:
        return self._read(blocks[0], None)

    def _read(self, block: Block, piece: tuple[Ints, Ints] | None) -> Block:
        """`piece` has the first token to take of each row, and how many at most."""
        if typed := self._typed(block):
            offsets = typed[0].offsets
            starts = offsets[:-1] + piece[0] if piece else offsets[:-1]
            stops = np.minimum(starts + piece[1], offsets[1:]) if piece else offsets[1:]
            cuts = list(map(slice, starts.tolist(), stops.tolist()))
            flat = (cast(Dense, own.values).tensor.numpy(force=True) for own in typed)
            arrays = (Objects(list(map(values.__getitem__, cuts))) for values in flat)
            return Columns(dict(zip(self.columns, arrays, strict=True)))
        try:
            return self._block(each(self._arrays, block.rows()), piece)
        except Interrupted as stop:
            stop.done = self._block(stop.done.rows(), piece)
            raise

    def _typed(self, block: Block) -> list[Ragged] | None:
        """The columns, if their types show that all rows are sound. Else each row is checked."""
        if not isinstance(block, Columns):
            return None
        others = (own for name, own in block.columns.items() if name not in self.columns)
        typed = [own for own in map(block.columns.get, self.columns) if isinstance(own, Ragged)]
        sound = (
            len(typed) == len(self.columns)
            and all(isinstance(own.values, Dense) and own.values.tensor.ndim == 1 for own in typed)
            and all(np.array_equal(own.offsets, typed[0].offsets) for own in typed[1:])
            and all(isinstance(own, Dense) and own.tensor.ndim == 1 for own in others)
            and (self.longest is None or np.diff(typed[0].offsets).max() <= self.longest)
        )
        return typed if sound else None

    def _block(self, rows: list[list[Tokens]], piece: tuple[Ints, Ints] | None) -> Block:
        block = Columns({k: Objects([row[i] for row in rows]) for i, k in enumerate(self.columns)})
        return excerpts(block, *piece) if piece else block

    def _arrays(self, row: Any) -> list[Tokens]:
        if not isinstance(row, Mapping):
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


def too_long(tokens: int, length: int) -> str:
    return (
        f"a document of {tokens} tokens does not fit a pack of {length}; "
        'pass overflow="split", "truncate" or "drop"'
    )


def _tokens(name: str, value: Any) -> Tokens:
    if isinstance(value, Tensor):
        value = value.numpy(force=True)
    if type(value) is list and value and type(value[0]) is int:
        with suppress(TypeError, struct.error):  # a tokenizer's ids, several times as fast
            return np.frombuffer(struct.pack(f"{len(value)}q", *value), np.int64)
    array = np.asarray(() if value is None else value)
    if array.ndim != 1 or array.dtype.kind not in "biuf":
        raise TypeError(f"pack needs a flat list of numbers in {name!r}, got {value!r:.80}")
    return array


@stage
class Excerpts(Documents):
    """Pieces of documents, at most `most` tokens long. A position spells a row and a piece of it.

    A piece either starts its row, or goes on as far as it can, so that one number describes it.
    """

    most: int

    one_to_one = keeps_order = False
    reads_positions = True

    @cached_property
    def _bits(self) -> int:
        return 63 - (self.input.size or 0).bit_length()

    def address(self, rows: Ints, starts: Ints, counts: Ints) -> Ints:
        positions: Ints = (rows << self._bits) + np.where(starts, starts + self.most, counts)
        return positions

    def locate(self, at: At) -> Sequence[Pull]:
        return [Pull(at.moved(torch.from_numpy(at.positions.numpy() >> self._bits)))]

    def apply(self, blocks: Sequence[Block], work: Work) -> Block:
        codes = work.at.positions.numpy() & ((1 << self._bits) - 1)
        counts = np.minimum(codes, self.most)
        return self._read(blocks[0], (codes - counts, counts))


def excerpts(block: Block, starts: Ints, counts: Ints) -> Block:
    """A piece of each of these documents."""
    assert isinstance(block, Columns)
    pieces = list(map(slice, starts.tolist(), (starts + counts).tolist()))
    return Columns(
        {
            name: Objects([array[piece] for array, piece in zip(own.rows(), pieces, strict=False)])
            for name, own in block.columns.items()
        }
    )


def token_counts(block: Block) -> Ints:
    """The lengths of documents, or of pieces."""
    assert isinstance(block, Columns)
    return np.fromiter(map(len, next(iter(block.columns.values())).rows()), np.int64, len(block))


@dataclass(frozen=True)
class Form:
    """What a pack looks like."""

    length: int
    pads: Mapping[str, float]  # by column, the tokens first
    shift: bool

    def fill(self, pieces: Block, offsets: Ints) -> Block:
        """One pack from each run of pieces."""
        assert isinstance(pieces, Columns)
        arrays = {name: own.rows() for name, own in pieces.columns.items()}
        dtypes = {name: {array.dtype for array in own} for name, own in arrays.items()}
        if len(offsets) > 2 and any(len(own) > 1 for own in dtypes.values()):
            # A pack's dtype must not depend on which others are made with it.
            runs = pairwise(offsets.tolist())
            return join([self.fill(pieces.cut(a, b), np.array([0, b - a])) for a, b in runs])

        counts = token_counts(pieces)
        gaps = self.length - np.diff(offsets_of(counts)[offsets])
        short = np.flatnonzero(gaps)
        places, gaps = offsets[1:][short], gaps[short]
        padding = list(zip(places.tolist(), gaps.tolist(), strict=True))

        def laid(parts: list[Tokens], pad: float, dtype: Any) -> Tokens:
            blank, padded, done = np.full(self.length if padding else 0, pad, dtype), [], 0
            for place, gap in padding:
                padded += [*parts[done:place], blank[:gap]]
                done = place
            out = buffers.empty(((len(offsets) - 1) * self.length,), dtype)
            return np.concatenate(padded + parts[done:], out=out, casting="unsafe")

        flat = {
            name: laid(arrays[name], pad, _dtype(name, dtypes[name], pad))
            for name, pad in self.pads.items()
        }
        ramp = np.arange(self.length)
        flat["position_ids"] = laid([ramp[:count] for count in counts.tolist()], 0, np.int64)
        numbers = np.arange(1, len(counts) + 1) - np.repeat(offsets[:-1], np.diff(offsets))
        if padding:
            numbers, counts = np.insert(numbers, places, 0), np.insert(counts, places, gaps)
        flat["segment_ids"] = np.repeat(numbers, counts)
        if self.shift:
            labels = np.roll(flat["labels" if "labels" in flat else next(iter(flat))], -1)
            labels[counts.cumsum() - 1] = IGNORED
            if padding:
                labels[flat["segment_ids"] == 0] = IGNORED
            flat["labels"] = labels
        return Columns(
            {k: Dense(torch.from_numpy(own.reshape(-1, self.length))) for k, own in flat.items()}
        )


def _dtype(name: str, dtypes: set[np.dtype[Any]], pad: float) -> np.dtype[Any]:
    """Integers become int64, which embeddings and losses take and which holds any pad."""
    wide = (np.dtype(np.int64) if dtype.kind in "iu" else dtype for dtype in dtypes)
    dtype = np.result_type(*wide)
    if pad and dtype.kind != "f" and np.array(pad).astype(dtype) != pad:
        raise ValueError(f"column {name!r} is {dtype}, which cannot hold its pad value {pad}")
    return dtype
