"""Decoded rows, in the form in which they are quickest to gather."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray
from pyarrow import types

from shardpipe.core import buffers
from shardpipe.core.block import Block, Columns, Dense, join, offsets_of
from shardpipe.core.errors import Interrupted, each
from shardpipe.core.lazy import cached_property
from shardpipe.core.nullable import nullable
from shardpipe.core.views import Store
from shardpipe.formats.tables.arrow_columns import (
    is_number,
    is_number_list,
    list_lengths,
    numbers_of,
    to_block,
    valid_of,
)

_FEWEST_PACKED = 4
_STAGGER = 16  # items between long rows, which would else compete for the same lines of a cache


def _relabelled(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """Lists of numbers as strings of bytes, or back, sharing the values."""
    to_bytes, (valid, ends, *_, data) = kind == pa.large_binary(), array.buffers()
    item = (array.type if to_bytes else kind).value_type
    offsets = np.frombuffer(ends, np.int64, array.offset + len(array) + 1)
    if to_bytes:
        offsets = (offsets + array.values.offset) * item.byte_width
        parts, children = [valid, pa.py_buffer(offsets), data or pa.py_buffer(b"")], None
    else:
        offsets = offsets // item.byte_width
        parts = [valid, pa.py_buffer(offsets)]
        children = [pa.Array.from_buffers(item, int(offsets[-1]), [None, data])]
    return pa.Array.from_buffers(kind, len(array), parts, -1, array.offset, children)


@dataclass(eq=False)
class Piece:
    """Decoded or mapped rows."""

    batch: pa.RecordBatch

    @cached_property
    def lists(self) -> list[tuple[Store, NDArray[Any]]] | None:
        """Each column's values and offsets, if all are lists of numbers with no null inside."""
        found = []
        for array in self.batch.columns:
            if not is_number_list(array.type):
                return None
            if isinstance(array, pa.ListArray | pa.LargeListArray) and not array.null_count:
                values, offsets = array.values, numbers_of(array.offsets)
            else:
                values, offsets = array.flatten(), offsets_of(list_lengths(array))
            if values.null_count:
                return None
            found.append((Store.of(numbers_of(values)), offsets))
        return found


class Packing:
    """A form in which rows are quick to gather.

    A row's numbers lie side by side in one column, so that one cache miss fetches them all. Lists
    of numbers pass for bytes, which Arrow copies whole instead of one by one.
    """

    def __init__(self, schema: pa.Schema, gathered: bool = True) -> None:
        """Rows that will not be `gathered` stay as they are."""
        self._names = schema.names
        numbers = [field for field in schema if is_number(field.type)]
        if len(numbers) < _FEWEST_PACKED or not gathered:
            numbers = []
        numbers.sort(key=lambda field: field.type.bit_width)
        self._packed = [field.name for field in numbers]
        self._others = [name for name in self._names if name not in self._packed]
        self._lists = {
            field.name: field.type
            for field in schema
            if gathered
            and types.is_large_list(field.type)
            and (types.is_integer(item := field.type.value_type) or types.is_floating(item))
        }
        # Fields are named by number, and "nulls" has a bit for each.
        fields = [(str(i), field.type.to_pandas_dtype()) for i, field in enumerate(numbers)]
        self._record = np.dtype([("nulls", "u4", (-(-len(numbers) // 32),)), *fields])

    def pack(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """The other columns, then a spare one for each list, then the numbers."""
        if not (self._lists or self._packed):
            return batch
        columns, spares = batch.select(self._others).columns, []
        for i, name in enumerate(self._others):
            if name in self._lists:
                holed = columns[i].values.null_count  # bytes have no place for those nulls
                spares.append(columns[i] if holed else pa.nulls(len(batch), columns[i].type))
                columns[i] = _relabelled(columns[i], pa.large_binary())
        columns += spares + ([self._records(batch)] if self._packed else [])
        return pa.record_batch(columns, [str(i) for i in range(len(columns))])

    def _records(self, batch: pa.RecordBatch) -> pa.Array:
        width, arrays = self._record.itemsize, batch.select(self._packed).columns
        records = np.empty(len(batch), self._record)  # NumPy asks for huge pages, and Arrow not
        records["nulls"] = 0
        cells, at = records.view(np.uint8).reshape(-1, width), self._record["nulls"].itemsize
        # One transposition for each width is quicker than strided writes, and seldom wants the GIL.
        for size, group in groupby(map(numbers_of, arrays), attrgetter("itemsize")):
            columns = [values.view(f"u{size}") for values in group]
            stacked = buffers.empty((len(columns), len(batch) + _STAGGER), f"u{size}")
            np.stack(columns, out=(stacked := stacked[:, : len(batch)]))
            cells[:, at : (at := at + size * len(columns))].view(f"u{size}")[...] = stacked.T
        for i, array in enumerate(arrays):
            if array.null_count:
                records["nulls"][~valid_of(array), i // 32] |= np.uint32(1 << i % 32)
        return pa.Array.from_buffers(pa.binary(width), len(batch), [None, pa.py_buffer(cells)])

    def unpack(self, batch: pa.RecordBatch) -> Block:
        """`block`, raising `Interrupted` at a value that Python cannot hold, such as bad UTF-8."""
        with suppress(ValueError, OverflowError):
            return self.block(batch)
        rows = [batch.slice(row, 1) for row in range(len(batch))]
        try:
            return join(each(self.block, rows))
        except Interrupted as stop:
            raise Interrupted(join(stop.done.rows()), stop.cause) from None

    def block(self, batch: pa.RecordBatch) -> Block:
        arrays = dict(zip(self._others, rest := iter(batch.columns), strict=False))
        for (name, kind), spare in zip(self._lists.items(), rest, strict=False):
            arrays[name] = _relabelled(arrays[name], kind)
            if spare.null_count < len(spare):
                arrays[name] = pc.coalesce(spare, arrays[name])
        columns = {name: to_block(array) for name, array in arrays.items()}
        if self._packed:
            packed = next(rest)
            start = packed.offset * self._record.itemsize
            records = np.frombuffer(packed.buffers()[1], self._record, len(batch), start)
            words = records["nulls"].T.copy()  # (words, rows)
            present = np.bitwise_or.reduce(words, 1).tolist()
            for i, name in enumerate(self._packed):
                word, bit = i // 32, 1 << i % 32
                columns[name] = Dense(torch.from_numpy(records[str(i)].copy()))
                if present[word] & bit:
                    columns[name] = nullable(columns[name], (words[word] & bit) == 0)
        return Columns({name: columns[name] for name in self._names})
