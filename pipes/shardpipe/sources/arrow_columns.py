"""From Arrow's columns to blocks. A row's form follows from its type and its own nulls alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self, final

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray
from pyarrow import types

from shardpipe.block import Block, Columns, Dense, Ints, Mixed, Objects, Ragged, offsets_of
from shardpipe.nullable import ListWithNulls, nullable
from shardpipe.sources.memory import block_of
from shardpipe.sources.spans import require_columns
from shardpipe.views import Store

_FEWEST_PACKED = 4
_PACKED_BYTES = 2**19  # at a time, so that writing one column after another stays in the cache


def plain(kind: pa.DataType) -> pa.DataType:
    """The one type for all the ways in which writers store the same values."""
    if types.is_dictionary(kind):
        return plain(kind.value_type)
    if isinstance(kind, pa.BaseExtensionType):
        shaped = isinstance(kind, pa.FixedShapeTensorType)
        shaped = shaped and (order := kind.permutation or []) == sorted(order)
        return kind if shaped else plain(kind.storage_type)
    if types.is_string(kind) or types.is_string_view(kind):
        return pa.large_string()
    if types.is_binary(kind) or types.is_binary_view(kind):
        return pa.large_binary()
    if types.is_list(kind) or types.is_large_list(kind):
        return pa.large_list(plain(kind.value_type))
    if types.is_fixed_size_list(kind):
        return pa.list_(plain(kind.value_type), kind.list_size)
    if types.is_struct(kind):
        return pa.struct([(field.name, plain(field.type)) for field in kind])
    return kind


def common_schema(
    schemas: Sequence[tuple[str, pa.Schema]], columns: Sequence[str] | None
) -> pa.Schema:
    """The columns that these files share, matched by name. Any other difference is an error."""
    first, names = schemas[0][0], columns or schemas[0][1].names
    if not names:
        raise ValueError(f"{first} has no columns")
    found: dict[str, tuple[str, pa.DataType]] = {}
    for path, schema in {schema: (path, schema) for path, schema in schemas[::-1]}.values():
        if not columns and (odd := {*names} ^ {*schema.names}):
            has, lacks = (first, path) if min(odd) in names else (path, first)
            raise ValueError(
                f"{lacks} has no column {min(odd)!r}, which {has} has; choose with "
                f"columns={[name for name in names if name not in odd]}"
            )
        require_columns(names, schema.names, path)
        for name in names:
            if len(schema.get_all_field_indices(name)) > 1:
                raise ValueError(f"{path} has two columns named {name!r}; choose with columns=")
            kind = plain(schema.field(name).type)
            other, known = found.setdefault(name, (path, kind))
            try:
                both = pa.unify_schemas([pa.schema({name: known}), pa.schema({name: kind})])
            except (pa.ArrowInvalid, pa.ArrowTypeError):
                raise ValueError(
                    f"column {name!r} is {kind} in {path} but {known} in {other}; read them "
                    "apart and concat(), or leave it out with columns="
                ) from None
            if both[0].type != known:  # which was untyped, being all null
                found[name] = path, both[0].type
    return pa.schema({name: found[name][1] for name in names})


def conformed(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    # Most calls into Arrow let go of the GIL, and then have to wait for it.
    if batch.schema.names != schema.names:
        batch = batch.select(schema.names)
    return batch if batch.schema.equals(schema) else batch.cast(schema)


def is_number(kind: pa.DataType) -> bool:
    return bool(types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind))


def is_list(kind: pa.DataType) -> bool:
    lists = pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType
    return isinstance(kind, (*lists, pa.LargeListViewType)) and not types.is_map(kind)


def may_be_list(kind: pa.DataType) -> bool:
    """Whether a row may have a list or a tensor in a column of this `plain` type."""
    nested = types.is_nested(kind) or types.is_run_end_encoded(kind)
    return isinstance(kind, pa.BaseExtensionType) or (nested and not types.is_struct(kind))


def _leaf(kind: pa.DataType) -> tuple[pa.DataType, list[int]]:
    """What nested lists of fixed sizes hold, and those sizes."""
    sizes = []
    while types.is_fixed_size_list(kind):
        sizes.append(kind.list_size)
        kind = kind.value_type
    return kind, sizes


def _numbers(array: pa.Array) -> NDArray[Any]:
    """A view where it can be, with zeros for nulls."""
    if array.null_count:
        array = array.fill_null(pa.array(np.zeros(1, array.type.to_pandas_dtype()))[0])
    return array.to_numpy(zero_copy_only=False)  # type: ignore[no-any-return]


def _valid(array: pa.Array) -> NDArray[np.bool_]:
    return _numbers(array.is_valid())


def list_lengths(array: pa.Array) -> NDArray[Any]:
    return _numbers(pc.list_value_length(array))


@final
@dataclass(slots=True, eq=False)
class Texts(Block):
    """Strings that stay in Arrow until someone asks for the rows, which a writer need not."""

    array: pa.Array

    def __reduce__(self) -> tuple[Any, ...]:
        return Objects, (self.rows(),)

    def __len__(self) -> int:
        return len(self.array)

    def rows(self) -> list[Any]:
        return self.array.to_numpy(zero_copy_only=False).tolist()  # type: ignore[no-any-return]

    def is_text(self) -> bool:
        return not self.array.null_count

    def cut(self, start: int, stop: int) -> Block:
        return Texts(self.array.slice(start, stop - start))

    def take(self, index: Ints) -> Block:
        return Texts(self.array.take(index))

    def nbytes(self) -> int:
        return int(self.array.nbytes) + 48 * len(self)

    @classmethod
    def joined(cls, blocks: Sequence[Self]) -> Block:
        return Texts(pa.concat_arrays([block.array for block in blocks]))


def to_block(array: pa.Array) -> Block:
    """A column of a `plain` type. Its tensors share nothing with the array."""
    kind = array.type
    if isinstance(kind, pa.FixedShapeTensorType):
        return _list_block(array.storage, kind.shape)
    if is_list(kind):
        return _list_block(array, [kind.list_size] if types.is_fixed_size_list(kind) else None)
    if is_number(kind):
        block = block_of(_numbers(array).copy())
    elif types.is_struct(kind) and kind.num_fields:
        block = Columns({f.name: to_block(a) for f, a in zip(kind, array.flatten(), strict=True)})
    elif types.is_large_string(kind):
        array.validate(full=True)  # now, while an error can still name its row
        return Texts(array)
    elif types.is_large_binary(kind):
        return Objects(Texts(array).rows())
    else:
        if kind == pa.time64("ns"):  # this raises where `to_pylist` would round
            array = array.cast(pa.time64("us"))
        return Objects(array.to_pylist())
    return nullable(block, _valid(array)) if array.null_count else block


def _list_block(array: pa.Array, shape: Sequence[int] | None) -> Block:
    values, (leaf, sizes) = to_block(array.flatten()), _leaf(array.type.value_type)
    stacked = is_number(leaf)
    if stacked and not isinstance(values, Dense):
        # No tensor holds a null, so a row with one inside is a list.
        rows = array.to_pylist()
        holed = np.array([row is not None and _has_null(row) for row in rows])
        rows = [rows[i] for i in np.flatnonzero(holed)]
        if shape and len(shape) > 1:
            rows = np.array(rows, object).reshape(-1, *shape).tolist()
        lists = Objects([ListWithNulls(row, leaf.to_pandas_dtype(), sizes) for row in rows])
        if holed.all():
            return lists
        return Mixed([_list_block(array.filter(~holed), shape), lists], holed.astype(np.int64))
    valid = _valid(array)
    if stacked and shape:
        assert isinstance(values, Dense)
        cells = values.tensor.numpy()
        cells = cells.reshape(int(valid.sum()), *shape, *cells.shape[1:])
        if array.null_count:
            cells, present = np.zeros((len(array), *cells.shape[1:]), cells.dtype), cells
            cells[valid] = present
        return nullable(Dense(torch.from_numpy(cells)), valid)
    return nullable(Ragged(values, offsets_of(list_lengths(array)), stacked), valid)


def _has_null(value: Any) -> bool:
    return any(map(_has_null, value)) if isinstance(value, list) else value is None


def _relabelled(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """Lists of numbers as strings of bytes, or back, sharing the values."""
    to_bytes, (valid, ends, *_, data) = kind == pa.large_binary(), array.buffers()
    item = (array.type if to_bytes else kind).value_type
    offsets = np.frombuffer(ends, np.int64, array.offset + len(array) + 1)
    if to_bytes:
        offsets = (offsets + array.values.offset) * item.byte_width
        buffers, children = [valid, pa.py_buffer(offsets), data or pa.py_buffer(b"")], None
    else:
        offsets = offsets // item.byte_width
        buffers = [valid, pa.py_buffer(offsets)]
        children = [pa.Array.from_buffers(item, int(offsets[-1]), [None, data])]
    return pa.Array.from_buffers(kind, len(array), buffers, -1, array.offset, children)


@dataclass(eq=False)
class Piece:
    """Decoded or mapped rows."""

    batch: pa.RecordBatch

    @cached_property
    def lists(self) -> list[tuple[Store, NDArray[Any]]] | None:
        """Each column's values and offsets, if all are lists of numbers with no null inside."""
        found = []
        for array in self.batch.columns:
            if not is_list(array.type) or not is_number(array.type.value_type):
                return None
            if isinstance(array, pa.ListArray | pa.LargeListArray) and not array.null_count:
                values, offsets = array.values, _numbers(array.offsets)
            else:
                values, offsets = array.flatten(), offsets_of(list_lengths(array))
            if values.null_count:
                return None
            found.append((Store.of(_numbers(values)), offsets))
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
        fields = [(records[str(i)], _numbers(array)) for i, array in enumerate(arrays)]
        step = max(_PACKED_BYTES // width, 1024)
        for start in range(0, len(batch), step):
            records["nulls"][start : start + step] = 0
            for target, values in fields:
                target[start : start + step] = values[start : start + step]
        for i, array in enumerate(arrays):
            if array.null_count:
                records["nulls"][~_valid(array), i // 32] |= np.uint32(1 << i % 32)
        memory = pa.py_buffer(records.view(np.uint8))
        return pa.Array.from_buffers(pa.binary(width), len(batch), [None, memory])

    def unpack(self, batch: pa.RecordBatch) -> Block:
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
