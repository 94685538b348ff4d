"""Laying pieces of documents out as packs, with their positions, segments and labels."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray

from shardpipe import kernels
from shardpipe.core import buffers
from shardpipe.core.block import Block, Columns, Dense, Ints, Ragged, join, offsets_of, spans
from shardpipe.core.blocks.views import Views
from shardpipe.core.columns import IGNORED
from shardpipe.stages.exclude import EXCLUDED
from shardpipe.stages.packing.documents import token_counts, views_of

Flat = dict[str, NDArray[Any]]  # by column, the values of some packs end to end


@dataclass(frozen=True)
class PackBuilder:
    """What a pack looks like."""

    length: int
    pads: Mapping[str, float]  # by column, the tokens first
    shift: bool

    def fill(self, pieces: Block, offsets: Ints) -> Block:
        """One pack from each run of pieces, with lists of their other columns."""
        if len(offsets) > 2 and any(len(own.dtypes()) > 1 for own in views_of(pieces).values()):
            # A pack's dtype must not depend on which others are made with it.
            runs = pairwise(offsets.tolist())
            return join([self.fill(pieces.cut(a, b), np.array([0, b - a])) for a, b in runs])
        others = dict(cast(Columns, pieces).columns)
        flat = self._lay_out(Columns({name: others.pop(name) for name in self.pads}), offsets)
        flags = others.pop(EXCLUDED, None)
        if flags is not None and (excluded := np.array(flags.rows(), bool)).any():
            self._blank(flat, token_counts(pieces), offsets, excluded)
            others = {name: own.take(np.flatnonzero(~excluded)) for name, own in others.items()}
            offsets = offsets_of(~excluded)[offsets]
        packs = {
            k: Dense(torch.from_numpy(own.reshape(-1, self.length))) for k, own in flat.items()
        }
        return Columns({**packs, **{name: Ragged(own, offsets) for name, own in others.items()}})

    def _lay_out(self, pieces: Block, offsets: Ints) -> Flat:
        counts = token_counts(pieces)
        numbers = np.arange(1, len(counts) + 1) - offsets[:-1].repeat(offsets[1:] - offsets[:-1])
        borders, padding = offsets_of(counts), counts[:0]
        if borders[-1] < (len(offsets) - 1) * self.length:  # a gap is a segment too
            gaps = self.length - np.diff(borders[offsets])
            short = np.flatnonzero(gaps)
            places, gaps = offsets[1:][short], gaps[short]
            padding = spans((short + 1) * self.length - gaps, offsets_of(gaps))
            numbers, counts = np.insert(numbers, places, 0), np.insert(counts, places, gaps)
            borders = offsets_of(counts)

        flat = {}
        for name, own in views_of(pieces).items():
            pad, dtypes = self.pads[name], own.dtypes()
            dtype = _dtype(name, dtypes, pad)
            if len(dtypes) > 1:
                own = Views.of([row.astype(dtype) for row in own.rows()])
            flat[name] = (own.with_gaps(places, gaps) if len(padding) else own).laid(dtype)
            flat[name][padding] = np.array(pad).astype(dtype)
        places, segments = (buffers.empty((int(borders[-1]),), np.int64) for _ in range(2))
        kernels.packs.number_tokens(counts.copy(), numbers, places, segments)
        flat |= {"position_ids": places, "segment_ids": segments}
        if self.shift:
            tokens = flat["labels" if "labels" in flat else next(iter(flat))]
            labels = flat["labels"] = buffers.empty(tokens.shape, tokens.dtype)
            labels[:-1] = tokens[1:]
            labels[borders[1:] - 1] = labels[padding] = IGNORED
        return flat

    def _find_starts(self, counts: Ints, offsets: Ints) -> Ints:
        """Where each piece starts among the tokens of all the packs."""
        borders, sizes = offsets_of(counts), np.diff(offsets)
        shifts = np.arange(len(sizes)) * self.length - borders[offsets[:-1]]
        return borders[:-1] + shifts.repeat(sizes)

    def _blank(self, flat: Flat, counts: Ints, offsets: Ints, excluded: NDArray[np.bool_]) -> None:
        """Turn the `excluded` pieces into padding, and number the other segments without them."""
        starts, kept = self._find_starts(counts, offsets), offsets_of(~excluded)
        numbers = (kept[1:] - kept[offsets[:-1]].repeat(np.diff(offsets))) * ~excluded
        flat["segment_ids"][spans(starts, offsets_of(counts))] = numbers.repeat(counts)
        blanks = spans(starts[excluded], offsets_of(counts[excluded]))
        made = {"position_ids": 0, "labels": IGNORED} if self.shift else {"position_ids": 0}
        for name, pad in {**self.pads, **made}.items():
            flat[name][blanks] = pad


class LabelledPackBuilder(PackBuilder):
    """For a model that shifts `labels`, and would learn a segment's first from the one before."""

    def _lay_out(self, pieces: Block, offsets: Ints) -> Flat:
        flat, counts = super()._lay_out(pieces, offsets), token_counts(pieces)
        if flat["labels"].dtype == np.int64:  # floats and bools are no token ids
            flat["labels"][self._find_starts(counts, offsets)[counts > 0]] = IGNORED
        return flat


def _dtype(name: str, dtypes: set[np.dtype[Any]], pad: float) -> np.dtype[Any]:
    """Integers become int64, which embeddings and losses take and which holds any pad."""
    wide = (np.dtype(np.int64) if dtype.kind in "iu" else dtype for dtype in dtypes)
    dtype = np.result_type(*wide)
    if pad and dtype.kind != "f" and np.array(pad).astype(dtype) != pad:
        raise ValueError(f"column {name!r} is {dtype}, which cannot hold its pad value {pad}")
    return dtype
