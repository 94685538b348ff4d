"""Collating typed columns, whose rows are never built."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import numpy as np
from torch import Tensor

from shardpipe.core.block import Block, Columns, Dense, Ints, Objects, Ragged
from shardpipe.core.blocks.nullable import Nullable, unmixed, with_nulls
from shardpipe.core.errors import Interrupted, each
from shardpipe.stages.collate.padding import spread
from shardpipe.stages.collate.rows import RowCollator


class BlockCollator(RowCollator):
    __slots__ = ()

    def of_runs(self, block: Block, offsets: Ints) -> Block:
        """One batch from each run of rows."""
        block = unmixed(block)
        if isinstance(block, Dense) and not self.has_length_axis:
            return Ragged(block, offsets, stacked=True)
        if block.is_text():
            return Objects(Ragged(block, offsets).rows())
        if isinstance(block, Objects):
            return Objects(each(self.of_rows, Ragged(block, offsets).rows()))
        if not isinstance(block, Columns) or self.lengths:
            runs = [block.cut(start, stop) for start, stop in pairwise(offsets.tolist())]
            return Objects(each(self.of_run, runs))
        columns = {}
        for inner, (name, part) in zip(
            self.inner(block.columns, block.kind), block.columns.items(), strict=True
        ):
            try:
                columns[name] = inner.of_runs(part, offsets)
            except Interrupted as stop:
                inner.name_in(stop.cause)
                if good := len(stop.done):
                    stop.done = self.of_runs(block.cut(0, int(offsets[good])), offsets[: good + 1])
                raise
        return Columns(columns, dict if block.kind is dict else list)

    def of_run(self, run: Block) -> Any:
        run = unmixed(run, one_batch=True)
        if isinstance(run, Nullable):
            return self._of_nullable(run)
        if isinstance(run, Dense):
            tensor = _detach(run.tensor)
            if tensor.ndim == 1 or not self.has_length_axis:
                return tensor
            return self.of_sequences(tensor.flatten(0, 1), np.full(len(run), tensor.shape[1]))
        if isinstance(run, Columns):
            parts = run.columns.values()
            return self.of_columns(BlockCollator.of_run, run.columns, parts, run.kind)
        if isinstance(run, Ragged) and self._is_sequence(run):
            return self.of_sequences(self.for_items().of_run(run.values), np.diff(run.offsets))
        return self.of_rows(run.rows())

    def _is_sequence(self, run: Ragged) -> bool:
        values = run.values.values if isinstance(run.values, Nullable) else run.values
        return run.stacked or (self.keeps_lists and isinstance(values, Dense))

    def _of_nullable(self, run: Nullable) -> Any:
        values, valid = run.values, run.valid
        if valid.all():
            return self.of_run(values)
        self.need_fill()
        if isinstance(values, Columns):
            parts = {name: with_nulls(part, valid) for name, part in values.columns.items()}
            return self.of_run(Columns(parts, values.kind))
        present = values.take(np.flatnonzero(valid))
        if isinstance(present, Ragged) and self._is_sequence(present):
            if self.ragged or not valid.any():
                lengths = np.zeros(len(valid), np.int64)
                lengths[valid] = np.diff(present.offsets)
                return self.of_sequences(self.for_items().of_run(present.values), lengths)
        elif not isinstance(present, Dense) or self.has_length_axis:
            return self.of_rows(run.rows())
        stacked = self.of_run(present)
        return spread(stacked, valid, self.checked("fill_null", stacked.dtype))


def _detach(tensor: Tensor) -> Tensor:
    """A view with a version counter of its own, as a stacked block's rows have."""
    return Ragged(Dense(tensor), np.array([0, len(tensor)]), stacked=True).rows()[0]  # type: ignore[no-any-return]
