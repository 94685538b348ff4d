"""`apply` and `map_columns`: users' code on whole columns, which never sees a `Block`."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardpipe.core.block import Block, Columns, Dense, Ints, Mixed, Objects, Ragged, join
from shardpipe.core.blocks.nullable import unmixed
from shardpipe.core.blocks.typed import numbers, split
from shardpipe.core.columns import Selection, column_names
from shardpipe.core.errors import function, integer, name_of
from shardpipe.core.faults import store_fault
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import INCIDENTAL, Node, Traits, format_call, stage
from shardpipe.core.protocols import Context
from shardpipe.core.transfer import DeviceTarget, send_all
from shardpipe.core.transform import Transform
from shardpipe.formats.memory import block_of
from shardpipe.index.hashing import extend
from shardpipe.stages.rows import KeyedMap, Map
from shardpipe.stages.shapes.samples import ROW, map_stacks, picked, regular, tensor_of, written

_COSTS, _FORMATS = ("python", "nogil", "device"), (None, "numpy", "list", "arrow")


class _UserTraits(Traits):
    calls_user = True  # whatever the cost


@stage
class Apply(KeyedMap):
    """`fn` is a `Transform`, whose results become the columns `outputs`. `to` sets `target`."""

    fn: Transform
    outputs: tuple[Hashable, ...] = ()
    target: DeviceTarget | None = field(default=None, metadata=INCIDENTAL)

    @cached_property
    def traits(self) -> Traits:  # type: ignore[override]
        kind = Traits if self._built_in else _UserTraits
        return kind("map", self.fn.cost, True, shares_cursor=True, random=self.fn.random)

    @property
    def releases_gil(self) -> bool:
        return self.movable

    @property
    def slice_bytes(self) -> int:
        """The built-in transforms make many small calls for each slice."""
        return 2**22 * self._built_in

    @property
    def _built_in(self) -> bool:
        return type(self.fn).__module__.startswith("shardpipe.")

    def describe(self) -> str:
        # The names of caches depend on it, so a built-in transform shows its arguments.
        shown = repr(self.fn) if self._built_in else name_of(self.fn)
        return format_call(self.name, shown, *map(repr, self.selection.inputs))

    @cached_property
    def key(self) -> int:
        return 0  # the same for all, so that one can find the seeds of those that it fuses

    def seeds(self, keys: Tensor) -> Ints:
        if not self.fn.random:
            return np.zeros(len(keys), np.int64)
        return extend(self._salt, keys.numpy(force=True)) & (2**63 - 1)

    def apply(self, blocks: Sequence[Block], context: Context) -> Block:
        return self.transform(blocks[0], self.seeds(context.keys))

    def transform(self, block: Block, seeds: Ints) -> Block:
        inputs = self.selection.inputs

        def call(columns: Sequence[Any], rows: Ints) -> Block:
            return self._call(columns, seeds[rows])

        if self.fn.stacked:
            results = map_stacks(call, block, inputs or [ROW])
        else:
            results = _map_columns(call, block, inputs, None)
        return self.write(block, results)

    def write(self, block: Block, results: Block) -> Block:
        """`results` are tuples with an item for each of `outputs`, or else the new rows."""
        for number, name in enumerate(self.outputs):
            # As in `map`, the output -1 appends to a tuple, while the input -1 is its last item.
            new = name not in self.selection.inputs
            block = written(block, name, picked(results, number), append=new)
        return block if self.outputs else results

    def _call(self, columns: Sequence[Any], seeds: Ints) -> Block:
        result = self.fn(*send_all(columns, self.target) if self.target else columns, seeds=seeds)
        results = result if isinstance(result, tuple) else (result,)
        if not self.outputs:
            return to_block(results[0] if len(results) == 1 else result, len(seeds))
        if len(results) != len(self.outputs):
            raise _bad_result(
                f"{len(results)} columns for {list(self.outputs)}; return a tuple with one for "
                "each, or name them with output_col"
            )
        return to_block(results, len(seeds))


@stage
class MapColumns(Map):
    batch_size: int | None = None
    format: str | None = None

    def describe(self) -> str:
        arguments = name_of(self.fn), *map(repr, self.selection.inputs)
        return format_call(self.name, *arguments, batch_size=self.batch_size, format=self.format)

    @property
    def slice_rows(self) -> int:
        return self.batch_size or 1

    def apply(self, blocks: Sequence[Block], context: Context) -> Block:
        block, count = blocks[0], len(blocks[0])
        size = self.batch_size or count
        batches = (block.cut(start, min(start + size, count)) for start in range(0, count, size))
        results = [
            _map_columns(self._call, batch, self.selection.inputs, self.format)
            for batch in (batches if size < count else blocks)
        ]
        return self.selection.write(block, join(results))

    def _call(self, columns: Sequence[Any], rows: Ints) -> Block:
        return to_block(self.fn(*columns), len(rows))


def _map_columns(
    fn: Callable[[Sequence[Any], Ints], Block],
    block: Block,
    names: Sequence[Hashable],
    format: str | None,
    rows: Ints | None = None,
) -> Block:
    """`fn(columns, row numbers)`. Whole rows with different keys come in separate calls."""
    rows = np.arange(len(block)) if rows is None else rows
    if names:
        return fn([_to_column(picked(block, name), format) for name in names], rows)
    if not isinstance(block := unmixed(block), Columns | Dense | Ragged | Mixed):
        block = block if block.is_text() else split(block.rows(), _keys_of, _transpose)
    if isinstance(block, Mixed) and not all(isinstance(p, Dense | Ragged) for p in block.parts):
        parts = [
            _map_columns(fn, part, (), format, rows[block.which == number])
            for number, part in enumerate(block.parts)
        ]
        return Mixed(parts, block.which)
    if not isinstance(block, Columns) or block.kind is list:
        return fn([_to_column(block, format)], rows)
    columns = {name: _to_column(column, format) for name, column in block.columns.items()}
    if block.kind is tuple:
        return fn([tuple(columns.values())], rows)
    if format == "arrow":
        import pyarrow as pa

        columns = pa.table(columns)
    return fn([columns], rows)


def _keys_of(row: Any) -> Hashable:
    """Equal for rows that make one table; false for those that have no columns."""
    return frozenset(row) if isinstance(row, Mapping) else type(row) is tuple and len(row)


def _transpose(rows: list[Any]) -> Block:
    if not _keys_of(first := rows[0]):
        return Objects(rows)
    kind, names = (tuple, range(len(first))) if type(first) is tuple else (dict, first)
    return Columns({name: Objects([row[name] for row in rows]) for name in names}, kind)


def _to_column(block: Block, format: str | None) -> Any:
    """What a user's code sees. It follows from the rows' values, and not from their storage."""
    if format == "arrow":
        from shardpipe.formats.tables.to_arrow import to_arrow

        return to_arrow(block)
    if format == "list" or block.is_text():
        return list(block.rows())
    block = regular(unmixed(block))
    column = block.tensor if isinstance(block, Dense) else _stack(_normalise(block.rows()))
    if format != "numpy":
        return column
    if isinstance(column, Tensor):
        return numbers(column)
    return [numbers(value) if isinstance(value, Tensor) else value for value in column]


def _stack(values: list[Any]) -> Tensor | list[Any]:
    """One tensor of numbers or of like tensors, if that changes no value."""
    kinds = set(map(type, values))
    if kinds <= {int, float} or kinds == {bool}:
        array = np.array(values)
        if int not in kinds or (array.dtype.kind in "if" and array.tolist() == values):
            return torch.from_numpy(array)
    elif kinds == {Tensor}:
        forms = {
            not value.is_nested and (value.shape, value.dtype, value.device) for value in values
        }
        if len(forms) == 1 and all(forms):
            return torch.stack(values)
    return list(values)


def _normalise(values: list[Any]) -> list[Any]:
    """Arrays as the rows of one tensor would be: tensors, or Python numbers if without axes."""

    def convert(value: Any) -> Any:
        array = type(value) is np.ndarray or isinstance(value, np.generic)
        if array and value.dtype.kind in "biufc":
            value = tensor_of(value, "a row")
        return value.item() if isinstance(value, Tensor) and not value.ndim else value

    arrays = any(
        issubclass(kind, Tensor | np.ndarray | np.generic) for kind in {*map(type, values)}
    )
    return list(map(convert, values) if arrays else values)


def to_block(result: Any, count: int) -> Block:
    """The `count` rows of a column that a user's code has returned, or of several."""
    block: Block
    if isinstance(result, Mapping) and result:
        return Columns({name: to_block(column, count) for name, column in result.items()})
    if isinstance(result, tuple) and result:
        return Columns({i: to_block(column, count) for i, column in enumerate(result)}, tuple)
    if isinstance(result, Tensor) and result.ndim:
        plain = result.layout == torch.strided and not result.is_nested
        block = Dense(result) if plain else Objects(list(result.unbind()))
    elif isinstance(result, np.ndarray) and result.ndim:
        block = block_of(result if result.flags.writeable else result.copy())
    elif isinstance(result, list):
        block = Objects(_normalise(result))
    elif hasattr(result, "__arrow_c_stream__") or hasattr(result, "__arrow_c_array__"):
        block = _from_arrow(result)
    else:
        raise _bad_result(
            f"{result!r:.60} where a column of {count} rows was due; return a tensor, an array, "
            "a list, an Arrow column or table, or a dict of columns"
        )
    if len(block) != count:
        raise _bad_result(
            f"{len(block)} rows for {count}; return one result for each row, or use filter, "
            "flatmap or map_batches to change their number"
        )
    return block


def _from_arrow(data: Any) -> Block:
    import pyarrow as pa

    from shardpipe.formats.custom.arrow import column_block

    whole = hasattr(data, "__arrow_c_array__")
    return column_block(pa.array(data) if whole else pa.chunked_array(data))


def _bad_result(found: str) -> ValueError:
    # No row is at fault. Unmarked, the rows would be retried singly, and might then pass.
    return store_fault(ValueError(f"the function returned {found}"))


def build_apply(
    node: Node,
    transforms: Sequence[Transform],
    input_col: Any,
    output_col: Any,
    seed: int = 0,
    name: str = "apply",
    choose: Callable[[Transform], type[Apply]] = lambda _: Apply,
) -> Node:
    """`name` is the method that a user called. `choose` gives each transform's stage."""
    inputs, outputs = column_names(input_col, "input_col"), column_names(output_col, "output_col")
    if outputs and not inputs:
        raise ValueError(f"output_col={output_col!r} needs an input_col too")
    if not transforms:
        raise TypeError("apply needs at least one sp.Transform")
    seed, outputs = integer(seed, "apply(seed)"), outputs or inputs
    for transform in transforms:
        _check_call(transform, inputs)
        node = choose(transform)((node,), name, transform, Selection(inputs), seed, outputs)
        inputs = outputs
    return node


def _check_call(transform: Any, inputs: Sequence[Hashable]) -> None:
    if not isinstance(transform, Transform) or not callable(transform):
        raise TypeError(
            f"apply takes instances of an sp.Transform that defines __call__, got {transform!r}; "
            "use map for a function of one row, or map_columns for one of whole columns"
        )
    name = name_of(transform)
    if transform.cost not in _COSTS:
        raise ValueError(f"{name}.cost must be one of {_COSTS}, got {transform.cost!r}")
    try:
        inspect.signature(transform).bind(*inputs or [ROW], seeds=None)
    except TypeError as error:
        given = f"the columns {list(inputs)}" if inputs else "one column of whole rows"
        raise TypeError(f"{name}.__call__ must take {given}, then seeds: {error}") from None


def build_map_columns(
    node: Node, fn: Any, selection: Selection, size: int | None, format: str | None
) -> Node:
    if format not in _FORMATS:
        raise ValueError(f"map_columns(format) must be one of {_FORMATS}, got {format!r}")
    size = None if size is None else integer(size, "map_columns(batch_size)", 1)
    fn = function(fn, "map_columns(fn)")
    return MapColumns((node,), "map_columns", fn, selection, size, format)
