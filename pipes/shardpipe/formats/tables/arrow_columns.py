"""From Arrow's columns to blocks. A row's form follows from its type and its own nulls alone."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self, final

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from numpy.typing import NDArray
from pyarrow import types

from shardpipe.core.block import Block, Columns, Dense, Ints, Mixed, Objects, Ragged, offsets_of
from shardpipe.core.blocks.nullable import ListWithNulls, nullable
from shardpipe.core.errors import add_context
from shardpipe.formats.memory import block_of
from shardpipe.formats.records.spans import require_columns

_PANDAS_INDEX = re.compile(r"__index_level_\d+__")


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


def distinct(schemas: Sequence[tuple[str, pa.Schema]]) -> list[tuple[str, pa.Schema]]:
    """The first file with each schema. A user's extension type need not be hashable."""
    return list({each[1].serialize().to_pybytes(): each for each in schemas[::-1]}.values())


def common_schema(
    schemas: Sequence[tuple[str, pa.Schema]], columns: Sequence[str] | None
) -> pa.Schema:
    """The columns that these files share, matched by name, in types that hold all their values."""
    first, kinds = schemas[0][0], distinct(schemas)
    # pandas stores an index with no name only in the files where it is not 0, 1, 2...
    shared = set.intersection(*({*schema.names} for _, schema in kinds))
    unshared = {n for _, own in kinds for n in own.names if _PANDAS_INDEX.fullmatch(n)} - shared
    names = columns or [name for name in schemas[0][1].names if name not in unshared]
    if not names:
        raise ValueError(f"{first} has no columns")
    found: dict[str, tuple[str, pa.DataType]] = {}
    for path, schema in kinds:
        if not columns and (odd := {*names} ^ {*schema.names} - unshared):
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
            if (both := _promote(known, kind)) is None:
                raise ValueError(
                    f"column {name!r} is {kind} in {path} but {known} in {other}; read them "
                    "apart and concat(), or leave it out with columns="
                )
            if both != known:
                found[name] = path, both
    return pa.schema({name: found[name][1] for name in names})


def _promote(one: pa.DataType, other: pa.DataType) -> pa.DataType | None:
    """The type that holds both. An integer that it cannot hold exactly is an error when cast."""
    try:
        schemas = [pa.schema({"": kind}) for kind in (one, other)]
        both = pa.unify_schemas(schemas, promote_options="permissive")[0].type
    except (pa.ArrowInvalid, pa.ArrowTypeError):
        return None
    # Arrow would also round decimals to floats, and turn text into bytes.
    for test in types.is_decimal, types.is_large_string:
        if not {*_find(one, test), *_find(other, test)} <= {*_find(both, test)}:
            return None
    return plain(both)


def _find(kind: pa.DataType, test: Callable[[Any], bool]) -> Iterator[tuple[str, ...]]:
    """The paths to the types in it that pass the test."""
    if test(kind):
        yield ()
    for field in map(kind.field, range(kind.num_fields)):
        step = field.name if types.is_struct(kind) else ""
        yield from ((step, *path) for path in _find(field.type, test))


def conformed(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    # Most calls into Arrow let go of the GIL, and then have to wait for it.
    if batch.schema.names != schema.names:
        batch = batch.select(schema.names)
    if batch.schema.equals(schema):
        return batch
    return pa.RecordBatch.from_arrays(_cast_columns(batch.columns, schema), schema=schema)


def cast(array: pa.Array, kind: pa.DataType) -> pa.Array:
    """The array in a wider type, with nulls for the fields that it lacks.

    Arrow's own cast damages a nested part that keeps its type, if the null type is inside it.
    """
    if array.type == kind:
        return array
    if array.null_count == len(array):
        return pa.nulls(len(array), kind)
    nulls = array.is_null() if array.null_count else None
    if types.is_struct(kind) and types.is_struct(array.type):
        own = dict(zip(array.type.names, array.flatten(), strict=True))
        columns = _cast_columns([own.get(name, pa.nulls(len(array))) for name in kind.names], kind)
        return pa.StructArray.from_arrays(columns, kind.names, mask=nulls)
    if is_list(array.type) and is_list(kind) and kind.value_type.num_fields:
        if size := getattr(array.type, "list_size", 0):  # a null has its items too
            items = array.values.slice(array.offset * size, len(array) * size)
            array = pa.FixedSizeListArray.from_arrays(
                cast(items, kind.value_type), size, mask=nulls
            )
        else:
            items, offsets = cast(array.flatten(), kind.value_type), offsets_of(list_lengths(array))
            array = pa.LargeListArray.from_arrays(offsets, items, mask=nulls)
    return array if array.type == kind else array.cast(kind)


def _cast_columns(arrays: list[pa.Array], fields: Iterable[pa.Field]) -> list[pa.Array]:
    found = []
    for array, field in zip(arrays, fields, strict=True):
        with in_column(field.name):
            found.append(cast(array, field.type))
    return found


@contextmanager
def in_column(name: Any) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, pa.ArrowException) as error:
        add_context(error, f"in column {name!r}")
        raise


def is_number(kind: pa.DataType) -> bool:
    return bool(types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind))


def is_list(kind: pa.DataType) -> bool:
    lists = pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType
    return isinstance(kind, (*lists, pa.LargeListViewType)) and not types.is_map(kind)


def is_number_list(kind: pa.DataType) -> bool:
    return is_list(kind) and is_number(kind.value_type)


def may_be_list(kind: pa.DataType) -> bool:
    """Whether a row may have a list or a tensor in a column of this `plain` type."""
    nested = types.is_nested(kind) or types.is_run_end_encoded(kind)
    return isinstance(kind, pa.BaseExtensionType) or (nested and not types.is_struct(kind))


def leaf_of(kind: pa.DataType) -> tuple[pa.DataType, list[int]]:
    """What nested lists of fixed sizes hold, and those sizes."""
    sizes = []
    while types.is_fixed_size_list(kind):
        sizes.append(kind.list_size)
        kind = kind.value_type
    return kind, sizes


def numbers_of(array: pa.Array) -> NDArray[Any]:
    """A view where it can be, with zeros for nulls."""
    if array.null_count:
        array = array.fill_null(pa.array(np.zeros(1, array.type.to_pandas_dtype()))[0])
    return array.to_numpy(zero_copy_only=False)  # type: ignore[no-any-return]


def valid_of(array: pa.Array) -> NDArray[np.bool_]:
    return numbers_of(array.is_valid())


def list_lengths(array: pa.Array) -> NDArray[Any]:
    return numbers_of(pc.list_value_length(array))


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
        block = block_of(numbers_of(array).copy())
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
    return nullable(block, valid_of(array)) if array.null_count else block


def _list_block(array: pa.Array, shape: Sequence[int] | None) -> Block:
    values, (leaf, sizes) = to_block(array.flatten()), leaf_of(array.type.value_type)
    stacked = is_number(leaf)
    if stacked and not isinstance(values, Dense):
        # No tensor holds a null, so a row with one inside is a list.
        rows = array.to_pylist()
        holed = np.array([row is not None and _has_null(row) for row in rows])
        rows = [rows[i] for i in np.flatnonzero(holed)]
        if shape and len(shape) > 1:
            rows, sizes = np.array(rows, object).reshape(-1, *shape).tolist(), list(shape[1:])
        lists = Objects([ListWithNulls(row, leaf.to_pandas_dtype(), sizes) for row in rows])
        if holed.all():
            return lists
        return Mixed([_list_block(array.filter(~holed), shape), lists], holed.astype(np.int64))
    valid = valid_of(array)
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
