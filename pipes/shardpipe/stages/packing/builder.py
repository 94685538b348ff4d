"""Laying pieces of documents out as packs, with their positions, segments and labels."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from shardpipe import kernels
from shardpipe.core import buffers
from shardpipe.core.block import Block, Columns, Dense, Ints, join, offsets_of, spans
from shardpipe.core.blocks.views import Views
from shardpipe.core.columns import IGNORED
from shardpipe.stages.packing.documents import token_counts, views_of


@dataclass(frozen=True)
class PackBuilder:
    """What a pack looks like."""

    length: int
    pads: Mapping[str, float]  # by column, the tokens first
    shift: bool

    def fill(self, pieces: Block, offsets: Ints) -> Block:
        """One pack from each run of pieces."""
        columns = views_of(pieces)
        dtypes = {name: own.dtypes() for name, own in columns.items()}
        if len(offsets) > 2 and any(len(own) > 1 for own in dtypes.values()):
            # A pack's dtype must not depend on which others are made with it.
            runs = pairwise(offsets.tolist())
            return join([self.fill(pieces.cut(a, b), np.array([0, b - a])) for a, b in runs])

        counts, shape = token_counts(pieces), (len(offsets) - 1, self.length)
        numbers = np.arange(1, len(counts) + 1) - offsets[:-1].repeat(offsets[1:] - offsets[:-1])
        borders, padding = offsets_of(counts), counts[:0]
        if borders[-1] < shape[0] * self.length:  # a gap is a segment too
            gaps = self.length - np.diff(borders[offsets])
            short = np.flatnonzero(gaps)
            places, gaps = offsets[1:][short], gaps[short]
            padding = spans((short + 1) * self.length - gaps, offsets_of(gaps))
            numbers, counts = np.insert(numbers, places, 0), np.insert(counts, places, gaps)
            borders = offsets_of(counts)

        flat = {}
        for name, pad in self.pads.items():
            own, dtype = columns[name], _dtype(name, dtypes[name], pad)
            if len(dtypes[name]) > 1:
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
        return Columns({k: Dense(torch.from_numpy(own.reshape(shape))) for k, own in flat.items()})


class LabelledPackBuilder(PackBuilder):
    """For a model that shifts `labels`, and would learn a segment's first from the one before."""

    def fill(self, pieces: Block, offsets: Ints) -> Block:
        packs = super().fill(pieces, offsets)
        if isinstance(packs, Columns) and isinstance(labels := packs.columns["labels"], Dense):
            counts = token_counts(pieces)
            starts, sizes = offsets_of(counts), np.diff(offsets)
            shifts = np.arange(len(sizes)) * self.length - starts[offsets[:-1]]
            if labels.tensor.dtype == torch.int64:  # floats and bools are no token ids
                firsts = (starts[:-1] + shifts.repeat(sizes))[counts > 0]
                labels.tensor.numpy().put(firsts, IGNORED)
        return packs


def _dtype(name: str, dtypes: set[np.dtype[Any]], pad: float) -> np.dtype[Any]:
    """Integers become int64, which embeddings and losses take and which holds any pad."""
    wide = (np.dtype(np.int64) if dtype.kind in "iu" else dtype for dtype in dtypes)
    dtype = np.result_type(*wide)
    if pad and dtype.kind != "f" and np.array(pad).astype(dtype) != pad:
        raise ValueError(f"column {name!r} is {dtype}, which cannot hold its pad value {pad}")
    return dtype
