"""Decoded rows, in the form in which they are quickest to gather."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray
from pyarrow import types

from shardpipe import kernels
from shardpipe.core import buffers
from shardpipe.core.block import Block, Columns, Dense, Ints, join, offsets_of
from shardpipe.core.blocks.nullable import nullable
from shardpipe.core.blocks.views import Store
from shardpipe.core.errors import Interrupted, each
from shardpipe.core.info import ENDLESS
from shardpipe.core.lazy import cached_property
from shardpipe.formats.tables.arrow_columns import (
    is_number,
    is_number_list,
    list_lengths,
    numbers_of,
    to_block,
    valid_of,
)
from shardpipe.formats.tables.gathering import Groups, pick

_FEWEST_PACKED = 4
_FEWEST_CELLS = 2**22  # fewer are not worth loading a kernel for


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
    def lists(self) -> list[tuple[Store, Store]] | None:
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
            found.append((Store.of(numbers_of(values)), Store.of(np.asarray(offsets, np.int64))))
        return found


class Packing:
    """A form in which rows are quick to gather.

    A row's numbers lie side by side in one column, so that one cache miss fetches them all. Lists
    of numbers pass for bytes, which Arrow copies whole instead of one by one.
    """

    def __init__(self, schema: pa.Schema, gathered: bool = True, rows: int = ENDLESS) -> None:
        """It is for so many `rows` in all. Those that will not be `gathered` stay as they are."""
        self._names = schema.names
        numbers = [field for field in schema if is_number(field.type)]
        if len(numbers) < _FEWEST_PACKED or rows * len(numbers) < _FEWEST_CELLS or not gathered:
            numbers = []
        self._packed = [field.name for field in numbers]
        self._others = [name for name in self._names if name not in self._packed]
        self._lists = {
            field.name: field.type
            for field in schema
            if gathered
            and types.is_large_list(field.type)
            and (types.is_integer(item := field.type.value_type) or types.is_floating(item))
        }
        # A record has the numbers, and then words with a bit for each that is null.
        self._words = -(-len(numbers) // 32)
        kinds = [field.type.to_pandas_dtype() for field in numbers] + [np.uint32] * self._words
        self._dtypes = list(map(np.dtype, kinds))
        self._sizes = np.array([dtype.itemsize for dtype in self._dtypes], np.int64)
        self._width = int(self._sizes.sum())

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
        arrays, words = (
            batch.select(self._packed).columns,
            np.zeros((self._words, len(batch)), "u4"),
        )
        for i, array in enumerate(arrays):
            if array.null_count:
                words[i // 32, ~valid_of(array)] |= np.uint32(1 << i % 32)
        cells = buffers.empty((len(batch) * self._width,), np.uint8)
        records = cells.ctypes.data + np.arange(len(batch)) * self._width
        self._transpose([*map(numbers_of, arrays), *words], records, True)
        return pa.Array.from_buffers(
            pa.binary(self._width), len(batch), [None, pa.py_buffer(cells)]
        )

    def _transpose(self, columns: list[NDArray[Any]], records: Ints, into_records: bool) -> None:
        addresses = np.array([column.ctypes.data for column in columns], np.int64)
        kernels.records.transpose(addresses, self._sizes, records, into_records)

    def gather(self, batches: Sequence[pa.RecordBatch], groups: Groups) -> Block:
        """The rows of packed batches, one for each group, in the order of the positions."""
        if not self._packed:
            return self.unpack(groups.restored(list(map(pick, batches, groups.rows()))))
        others = None
        if self._others:
            rests = (batch.remove_column(batch.num_columns - 1) for batch in batches)
            others = groups.restored(list(map(pick, rests, groups.rows())))
        firsts = np.take(list(map(self._address, batches)), groups.which)
        return self._unpack(others, firsts + groups.within * self._width)

    def _address(self, batch: pa.RecordBatch) -> int:
        records = batch.column(batch.num_columns - 1)
        return int(records.buffers()[1].address + records.offset * self._width)

    def unpack(self, batch: pa.RecordBatch) -> Block:
        """It raises `Interrupted` at a value that Python cannot hold, such as bad UTF-8."""
        first = self._address(batch) if self._packed else 0
        return self._unpack(batch, first + np.arange(len(batch)) * self._width)

    def _unpack(self, batch: Any, records: Ints) -> Block:
        with suppress(ValueError, OverflowError):
            return self._build(batch, records)
        rows = [batch.slice(row, 1) for row in range(len(records))]
        try:
            return join(each(self._build, rows, records[:, None]))
        except Interrupted as stop:
            raise Interrupted(join(stop.done.rows()), stop.cause) from None

    def _build(self, batch: pa.RecordBatch | None, records: Ints) -> Block:
        """From the other columns, and the address of each row's numbers."""
        rest = iter(() if batch is None else batch.columns)
        arrays = dict(zip(self._others, rest, strict=False))
        for (name, kind), spare in zip(self._lists.items(), rest, strict=False):
            arrays[name] = _relabelled(arrays[name], kind)
            if spare.null_count < len(spare):
                arrays[name] = pc.coalesce(spare, arrays[name])
        columns = {name: to_block(array) for name, array in arrays.items()}
        if self._packed:
            columns |= self._gather_numbers(records)
        return Columns({name: columns[name] for name in self._names})

    def _gather_numbers(self, records: Ints) -> dict[str, Block]:
        # Each has its own memory, or a column that the user keeps would hold all the others.
        found = [buffers.empty(records.shape, dtype) for dtype in self._dtypes]
        self._transpose(found, records, False)
        words, columns = found[-self._words :], dict[str, Block]()
        present = [int(np.bitwise_or.reduce(own)) for own in words]
        for i, name in enumerate(self._packed):
            word, bit = i // 32, 1 << i % 32
            columns[name] = Dense(torch.from_numpy(found[i]))
            if present[word] & bit:
                columns[name] = nullable(columns[name], (words[word] & bit) == 0)
        return columns
