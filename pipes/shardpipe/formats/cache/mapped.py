"""The parts of a local cache as one range of memory, in which any row is cheap."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from shardpipe.core.block import Block, Columns, Ints, offsets_of
from shardpipe.core.blocks.typed import interleaved
from shardpipe.core.blocks.views import Store, Views
from shardpipe.core.lazy import cached_property
from shardpipe.formats.cache.pieces import (
    KINDS,
    Piece,
    decode_dense,
    decoded,
    find_lendable,
    read_pieces,
)
from shardpipe.formats.tables.gathering import Groups, pick
from shardpipe.storage.files import File
from shardpipe.storage.mapped import MappedFiles

_SLICED_BYTES = 512  # runs of rows this long are copied whole, faster than Arrow gathers them
_SLICED_RUNS = 12  # and so are this many from an array, since each gather costs as much


class _Column:
    """Arrays of one form, whose first rows have the positions `starts`."""

    def __init__(
        self, mapped: MappedFiles, arrays: list[pa.Array], form: Any, starts: Ints
    ) -> None:
        self._mapped, self._arrays, self.form, self._starts = mapped, arrays, form, starts
        self._row_bytes = arrays[0].nbytes / max(len(arrays[0]), 1)
        if form[0] == "columns":
            self.fields = {
                name: _Column(mapped, [array.field(number) for array in arrays], own, starts)
                for number, (name, own) in enumerate(zip(form[2], form[3], strict=True))
            }
        elif form[0] == "dense":  # position p is at `_bases[its array] + p * _width` in `mapped`
            self._width = arrays[0].type.byte_width
            self._bases = self._find(arrays, self._width) - starts * self._width

    def _find(self, arrays: list[pa.Array], width: int) -> Ints:
        """Where in `mapped` each array has its first value, or its first offset."""
        base = pa.py_buffer(self._mapped.memory()).address
        return np.array([a.buffers()[1].address - base + a.offset * width for a in arrays])

    def read(self, positions: Ints) -> Block:
        if self.form[0] == "columns":
            columns = {name: field.read(positions) for name, field in self.fields.items()}
            return Columns(columns, KINDS[self.form[1]])
        numbers = self._starts.searchsorted(positions, "right") - 1
        if self.form[0] == "dense":
            data = self._mapped.gather(self._bases[numbers] + positions * self._width, self._width)
            return decode_dense(data, self.form)
        return decoded(self._gather(positions, numbers), self.form)

    @cached_property
    def _lists(self) -> tuple[Ints, Ints]:
        """For each array, where position 0 would have its offset, and where its values start."""
        values = [array.values for array in self._arrays]
        width = values[0].type.byte_width
        return self._find(self._arrays, 8) - 8 * self._starts, self._find(values, width) // width

    def lend(self, positions: Ints, dtype: np.dtype[Any]) -> Views:
        offsets, firsts = self._lists
        numbers = self._starts.searchsorted(positions, "right") - 1
        at = offsets[numbers] + 8 * positions
        bounds = self._mapped.gather(np.append(at, at + 8), 8).view(np.int64).reshape(2, -1)
        starts, stops = bounds + firsts[numbers]
        self._mapped.approach(starts * dtype.itemsize, stops * dtype.itemsize)
        store = Store.of(np.frombuffer(self._mapped.memory(), dtype))
        return Views([store], np.zeros_like(starts), starts, stops - starts)

    def _gather(self, positions: Ints, numbers: Ints) -> pa.Array:
        breaks = (np.diff(positions, prepend=-2) != 1) | (np.diff(numbers, prepend=-1) != 0)
        firsts, arrays = np.flatnonzero(breaks), self._arrays
        sparse = len(firsts) < _SLICED_RUNS * len(arrays)
        if sparse or len(positions) * self._row_bytes >= len(firsts) * _SLICED_BYTES:
            own, counts = numbers[firsts], np.diff(firsts, append=len(positions))
            runs = np.stack([own, positions[firsts] - self._starts[own], counts], 1).tolist()
            return pa.concat_arrays([arrays[n].slice(at, count) for n, at, count in runs])
        groups = Groups(self._starts, positions)
        batches = (pa.record_batch([arrays[n]], ["rows"]) for n in groups.counts())
        return groups.restored(list(map(pick, batches, groups.rows()))).column(0)


class MappedPieces:
    """The pieces in the first `sizes` bytes of these files."""

    def __init__(self, files: Sequence[File], sizes: list[int]) -> None:
        self._mapped, self._sizes = MappedFiles(files), sizes
        self.starts = offsets_of(np.array([len(piece.array) for piece in self.pieces]))
        self._forms = np.unique([piece.form for piece in self.pieces], return_inverse=True)[1]

    def __getstate__(self) -> dict[str, Any]:
        return {name: own for name, own in vars(self).items() if name not in ("pieces", "_columns")}

    @cached_property
    def pieces(self) -> list[Piece]:
        if not self._sizes:
            return []
        memory = pa.py_buffer(self._mapped.memory())
        parts = map(memory.slice, self._mapped.starts[:-1].tolist(), self._sizes)
        return [piece for part in parts for piece in read_pieces(part) if len(piece.array)]

    @cached_property
    def _columns(self) -> list[_Column]:
        """One for each form."""
        groups = (np.flatnonzero(self._forms == form) for form in np.unique(self._forms))
        return [
            _Column(
                self._mapped,
                [self.pieces[number].array for number in numbers],
                json.loads(self.pieces[numbers[0]].form),
                self.starts[numbers],
            )
            for numbers in groups
        ]

    def can_lend(self, names: Sequence[str]) -> bool:
        return all(find_lendable(column.form, names) for column in self._columns)

    def read(self, positions: Ints, lent: Sequence[str] = ()) -> Block:
        """With `lent`, only those columns, as `Views`."""

        def read(column: _Column, at: Ints) -> Block:
            if not (dtypes := find_lendable(column.form, lent)):
                return column.read(at)
            return Columns({k: column.fields[k].lend(at, dtype) for k, dtype in dtypes.items()})

        self._mapped.memory()  # which checks the parts
        if len(self._columns) == 1:
            return read(self._columns[0], positions)
        forms = self._forms[self.starts.searchsorted(positions, "right") - 1]
        parts = [read(self._columns[form], positions[forms == form]) for form in np.unique(forms)]
        return interleaved(parts, forms)
