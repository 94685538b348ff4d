"""From blocks to Arrow's columns. A column's type is the narrowest that holds all its values."""

from __future__ import annotations

import datetime
from collections.abc import Mapping
from decimal import Decimal
from functools import reduce
from types import NoneType
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types
from torch import Tensor

from shardpipe.core.block import Block, Columns, Dense, Ints, Mixed, Objects, Ragged, part_order
from shardpipe.core.blocks.nullable import ListWithNulls, Nullable
from shardpipe.core.blocks.typed import numbers, split, typed
from shardpipe.formats.memory import block_of
from shardpipe.formats.tables.arrow_columns import Texts, cast, in_column
from shardpipe.formats.writing.sink import simplify

TEXTS: dict[type, pa.DataType] = {str: pa.large_string(), bytes: pa.large_binary()}
_TIMES = datetime.date, datetime.time, datetime.timedelta


def to_arrow(block: Block) -> pa.Array:
    """Rows are built only where the block holds objects."""
    match block:
        case Dense():
            return _tensor(numbers(block.tensor))
        case Texts() if block.array.null_count < len(block):
            return block.array
        case Columns():
            columns = {}
            for name, column in block.columns.items():
                with in_column(name):
                    columns[name if block.kind is dict else str(name)] = to_arrow(column)
            return _struct(columns, len(block))
        case Ragged() if block.stacked and isinstance(block.values, Dense):
            return lists(block.offsets, _cells(numbers(block.values.tensor)))
        case Ragged():
            return lists(block.offsets, to_arrow(block.values))
        case Nullable():
            return to_arrow(block.values).take(pa.array(np.arange(len(block)), mask=~block.valid))
        case Mixed():
            parts = list(map(to_arrow, block.parts))
            kind = reduce(merged, (part.type for part in parts))
            whole = pa.concat_arrays([cast(part, kind) for part in parts])
            return whole.take(part_order(block.which))
    values = block.rows()
    kinds = set(map(type, values)) - {NoneType}
    if not kinds:
        return pa.nulls(len(values))
    if len(kinds) == 1 and kinds <= TEXTS.keys():
        return pa.array(values, TEXTS[kinds.pop()])
    columns_ = typed(Objects(values))
    return _objects(values) if isinstance(columns_, Objects) else to_arrow(columns_)


def lists(offsets: Ints, values: pa.Array) -> pa.Array:
    return pa.LargeListArray.from_arrays(offsets, values)


def _struct(columns: Mapping[Any, pa.Array], count: int) -> pa.Array:
    if odd := [name for name in columns if not isinstance(name, str)]:
        raise TypeError(f"a column's name must be text, got {odd[0]!r}; convert it with map()")
    if not columns:
        return pa.array([{}] * count, pa.struct([]))
    return pa.StructArray.from_arrays(list(columns.values()), list(columns))


def _tensor(array: NDArray[Any]) -> pa.Array:
    """A row's first axis is a list of any length, since a later row's may differ."""
    if array.ndim == 1:
        return _cells(array)
    rows, length, *rest = array.shape
    return lists(np.arange(rows + 1) * length, _cells(array.reshape(rows * length, *rest)))


def _cells(array: NDArray[Any]) -> pa.Array:
    if array.dtype.kind == "c" or 0 in array.shape[1:]:
        what = f"{array.dtype} numbers" if array.dtype.kind == "c" else "an empty inner axis"
        raise TypeError(f"Arrow cannot hold a tensor with {what}; convert it with map()")
    # A copy: the file is written later, and the user's code may fill this memory again.
    return reduce(pa.FixedSizeListArray.from_arrays, array.shape[:0:-1], pa.array(array.flatten()))


def _objects(values: list[Any]) -> pa.Array:
    """Values of one class that no typed block holds."""
    first = values[0]
    if type(first) is int or isinstance(first, Decimal):
        array = pa.array(list(map(Decimal, values)))
        return array.cast(_decimal(array.type.precision, array.type.scale))
    if isinstance(first, _TIMES):
        if len({getattr(value, "tzinfo", None) for value in values}) > 1:
            return to_arrow(split(values, lambda value: value.tzinfo, Objects))
        if isinstance(first, datetime.time) and first.tzinfo:
            raise TypeError("Arrow cannot hold a time of day with a zone; convert it with map()")
        array = pa.array(values)
        if hasattr(first, "to_datetime64"):  # pandas' classes have nanoseconds
            return pa.array(values, pa.timestamp("ns", array.type.tz))
        return pa.array(values, pa.duration("ns")) if hasattr(first, "to_timedelta64") else array
    if isinstance(first, np.datetime64 | np.timedelta64):
        return pa.array(np.array(values))
    if isinstance(first, ListWithNulls) and first.item_shape:  # to go with the tensors beside it
        if len({(value.dtype, *value.item_shape) for value in values}) > 1:
            return to_arrow(split(values, lambda value: (value.dtype, *value.item_shape), Objects))
        item = reduce(pa.list_, first.item_shape[::-1], pa.from_numpy_dtype(first.dtype))
        return pa.array(values, pa.large_list(item))
    if type(first) in (dict, tuple):
        for value in values:
            _struct(dict.fromkeys(value), 0)
        return _struct({}, len(values))
    return to_arrow(Objects(list(map(_simpler, values))))


def _simpler(value: Any) -> Any:
    if isinstance(value, Tensor) and not value.is_nested:
        value = numbers(value.dequantize() if value.is_quantized else value.to_dense())
    if isinstance(value, np.ndarray) and value.ndim:
        block = block_of(np.array(value, subok=True))
        return block.tensor if isinstance(block, Dense) else block.rows()
    if isinstance(value, np.ndarray | np.generic) and value.dtype.char not in "gG":
        return np.asarray(value)[()] if value.dtype.kind in "mM" else value.item()
    return simplify(value, "Arrow")


def _decimal(digits: int, scale: int) -> pa.DataType:
    return pa.decimal128(38, scale) if digits <= 38 else pa.decimal256(76, scale)


def merged(one: pa.DataType, other: pa.DataType) -> pa.DataType:
    """The type for the values of both. `cast` refuses a value that it would round."""
    both = one, other
    if one == other or types.is_null(one) or types.is_null(other):
        return other if types.is_null(one) else one
    if all(map(types.is_struct, both)):
        fields = {field.name: field.type for field in one}
        for field in other:
            with in_column(field.name):
                fields[field.name] = merged(fields.get(field.name, pa.null()), field.type)
        return pa.struct(fields)
    if all(map(types.is_large_list, both)):
        return pa.large_list(merged(one.value_type, other.value_type))
    if all(map(types.is_fixed_size_list, both)) and one.list_size == other.list_size:
        return pa.list_(merged(one.value_type, other.value_type), one.list_size)
    if any(map(types.is_fixed_size_list, both)):
        raise ValueError(
            f"tensors in one column may differ only in their first axis, got {one} and {other} "
            "within it; pad or resize them, or write a .tar"
        )
    if all(types.is_integer(kind) or types.is_floating(kind) for kind in both):
        kind = pa.from_numpy_dtype(np.promote_types(*(kind.to_pandas_dtype() for kind in both)))
        whole = all(map(types.is_integer, both)) and not types.is_integer(kind)
        return _decimal(38, 0) if whole else kind
    if all(types.is_integer(kind) or types.is_decimal(kind) for kind in both):
        decimals = list(filter(types.is_decimal, both))
        return _decimal(max(d.precision for d in decimals), max(d.scale for d in decimals))
    raise TypeError(f"one column cannot hold both {one} and {other}; convert one with map()")
