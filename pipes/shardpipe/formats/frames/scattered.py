"""Gathering from a column that lies in many of Arrow's arrays, by the addresses of its values.

Arrow takes from one array at a time, and a shuffle wants a row or two from each of thousands.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from pyarrow import types
from torch import Tensor

from shardpipe import kernels
from shardpipe.core.block import Ints, offsets_of, spans
from shardpipe.formats.tables.arrow_columns import is_number, plain

_OFFSET_BYTES = {pa.string(): 4, pa.binary(): 4, pa.large_string(): 8, pa.large_binary(): 8}
_SET = np.full(1, 255, np.uint8)  # stands for the bitmap of an array that has no nulls


def is_addressable(kind: pa.DataType) -> bool:
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
        return is_addressable(kind.value_type)
    if types.is_struct(kind):
        return bool(kind.num_fields) and all(is_addressable(field.type) for field in kind)
    if types.is_primitive(kind):
        return not types.is_null(kind) and kind.bit_width <= 64
    return not isinstance(kind, pa.BaseExtensionType) and kind in _OFFSET_BYTES


def _take(arrays: Ints, which: Ints, places: Ints, item_bytes: int) -> NDArray[Any]:
    kernels.records.take(arrays, which, places, result := np.empty(len(which), f"i{item_bytes}"))
    return result


def _take_bits(arrays: Ints, which: Ints, places: Ints) -> pa.Buffer:
    bits = _take(arrays, which, places >> 3, 1) >> (places & 7) & 1
    return pa.py_buffer(np.packbits(bits, bitorder="little"))


def _copy_runs(addresses: Ints, counts: Ints, item_bytes: int) -> pa.Buffer:
    result = np.empty(counts.sum(), f"i{item_bytes}")
    kernels.packs.copy_runs(addresses, counts, result, result)
    return pa.py_buffer(result)


class Scattered:
    """Arrays of one type, which `is_addressable`. It keeps them alive."""

    def __init__(self, arrays: Sequence[pa.Array]) -> None:
        self._arrays, self._kind = arrays, (kind := arrays[0].type)
        self._plain, count = plain(kind), kind.num_buffers
        own = [[each.address if each else 0 for each in a.buffers()[:count]] for a in arrays]
        self._buffers = np.array(own, np.int64).T.copy()  # (buffers, arrays)
        self._firsts = np.array([array.offset for array in arrays])
        self._holed = np.array([array.null_count > 0 for array in arrays])
        self._buffers[0, ~self._holed] = _SET.ctypes.data
        if types.is_struct(kind):
            children = [[array.field(n) for array in arrays] for n in range(kind.num_fields)]
        else:
            children = [[array.values for array in arrays]] if kind.num_fields else []
        self._children = list(map(Scattered, children))
        self._is_flat = types.is_primitive(kind) and kind.bit_width > 1 and not self._holed.any()
        self.is_numeric = self._is_flat and is_number(kind)
        if self._is_flat:
            self._items = self._buffers[1] + self._firsts * kind.byte_width

    def take(self, which: Ints, rows: Ints) -> pa.Array:
        """Row `rows[i]` of array `which[i]`, for each i, in the `plain` type."""
        kind, places, valid = self._kind, rows + self._firsts[which], None
        if self._holed.any():
            valid = _take_bits(self._buffers[0], which, places * self._holed[which])
        buffers, children = [], []
        if types.is_boolean(kind):
            buffers = [_take_bits(self._buffers[1], which, places)]
        elif types.is_primitive(kind):
            buffers = [pa.py_buffer(_take(self._buffers[1], which, places, kind.byte_width))]
        elif types.is_struct(kind):  # whose fields come with its own offset applied
            children = [child.take(which, rows) for child in self._children]
        elif types.is_fixed_size_list(kind):
            sizes = np.full(len(rows), kind.list_size)
            children = [self._children[0].take_runs(which, places * kind.list_size, sizes)]
        else:
            width = _OFFSET_BYTES[kind] if not self._children else 8 - 4 * types.is_list(kind)
            starts, stops = (_take(self._buffers[1], which, places + n, width) for n in (0, 1))
            starts, sizes = starts.astype(np.int64), (stops - starts).astype(np.int64)
            buffers = [pa.py_buffer(offsets_of(sizes))]
            if self._children:
                children = [self._children[0].take_runs(which, starts, sizes)]
            else:
                buffers.append(_copy_runs(self._buffers[2][which] + starts, sizes, 1))
        return pa.Array.from_buffers(self._plain, len(rows), [valid, *buffers], children=children)

    def take_runs(self, which: Ints, starts: Ints, sizes: Ints) -> pa.Array:
        if not self._is_flat:
            return self.take(which.repeat(sizes), spans(starts, offsets_of(sizes)))
        width = self._kind.byte_width
        items = _copy_runs(self._items[which] + starts * width, sizes, width)
        return pa.Array.from_buffers(self._kind, int(sizes.sum()), [None, items])

    def take_numbers(self, which: Ints, rows: Ints, memory: Ints) -> Tensor:
        """`take` where it `is_numeric`, straight into the `memory` that a batch will have."""
        result = memory.view(f"i{self._kind.byte_width}")[: len(rows)]
        kernels.records.take(self._items, which, rows, result)
        return torch.from_numpy(result.view(self._kind.to_pandas_dtype()))
