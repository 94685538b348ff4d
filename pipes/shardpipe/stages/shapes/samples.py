"""What the shape stages share: finding a block's samples, and stacking those of one shape."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardpipe.core.block import Block, Columns, Dense, Ints, Mixed, Objects, Ragged
from shardpipe.core.blocks.typed import split
from shardpipe.core.columns import Selection, column
from shardpipe.core.errors import blaming
from shardpipe.core.node import stage
from shardpipe.core.protocols import Context, RowStage
from shardpipe.core.transform import Transform
from shardpipe.formats.memory import block_of
from shardpipe.stages.batch import Batch

ROW = ...  # in the place of a column's name: the row itself


@stage
class ShapeStage(RowStage, Transform):
    """A stacked `Transform` that gets samples, whether or not `collate` has batched them."""

    cost, stacked = "device", True

    def __post_init__(self) -> None:
        if isinstance(self.input, Batch):
            raise TypeError(f"{self!r} cannot take lists; put it before batch() or after collate()")

    def shaped(self, block: Block) -> Block:
        raise NotImplementedError

    def apply(self, blocks: Sequence[Block], context: Context) -> Block:
        return self.shaped(blocks[0])

    def computed(
        self,
        fn: Callable[..., Tensor],
        block: Block,
        names: Sequence[Hashable],
        rank: int | None = None,
    ) -> Block:
        """`fn` of these columns, each as (samples, ...), called once for each shape.

        A `rank` above a sample's says that the user has named batch axes too.
        """
        return map_stacks(lambda tensors, _: self._once(fn, tensors, rank), block, names)

    def _once(
        self, fn: Callable[..., Tensor], tensors: Sequence[Tensor], rank: int | None
    ) -> Block:
        if not self.info.batch_axes:
            return Dense(fn(*tensors))
        axes = min(self.info.batch_axes, max(tensors[0].ndim - 1 - (rank or 0), 0))
        outer = tensors[0].shape[: axes + 1]  # (rows, *batch axes)
        if any(each.shape[: axes + 1] != outer for each in tensors):
            shapes = " and ".join(str(tuple(each.shape[1:])) for each in tensors)
            raise ValueError(f"after collate() columns need one batch size; got shapes {shapes}")
        result = fn(*(each.flatten(0, axes) for each in tensors)).unflatten(0, outer)
        if result.ndim == 1:
            return Dense(result)
        offsets = np.arange(len(result) + 1) * result.shape[1]
        return Ragged(Dense(result.flatten(0, 1)), offsets, stacked=True)


def map_stacks(
    fn: Callable[[Sequence[Tensor], Ints], Block], block: Block, names: Sequence[Hashable]
) -> Block:
    """`fn(columns, row numbers)` for each group of rows whose samples stack into tensors."""
    columns = [picked(block, name) for name in names]
    dense = [each.tensor for each in map(regular, columns) if isinstance(each, Dense)]
    if len(dense) == len(columns):
        return fn(dense, np.arange(len(block)))
    samples = list(zip(*map(_tensors, columns, names), strict=True))

    def form(row: int) -> Hashable:
        if any(each.is_nested for each in samples[row]):
            raise TypeError("this stage cannot take jagged tensors; put it before batch()")
        return tuple((each.shape, each.dtype, each.device) for each in samples[row])

    def call(rows: list[int]) -> Block:
        stacks = map(torch.stack, zip(*map(samples.__getitem__, rows), strict=True))
        return fn(list(stacks), np.array(rows))

    return split(list(range(len(block))), form, call)


def regular(block: Block) -> Block:
    """The same rows, with each column of equally long tensors viewed as one tensor."""
    if isinstance(block, Columns):
        return Columns({name: regular(each) for name, each in block.columns.items()}, block.kind)
    if isinstance(block, Ragged) and block.stacked and isinstance(block.values, Dense):
        lengths = np.diff(block.offsets)
        if len(lengths) and (lengths == lengths[0]).all():
            return Dense(block.values.tensor.unflatten(0, (len(lengths), int(lengths[0]))))
    return block


def picked(block: Block, name: Hashable) -> Block:
    """One column of a block."""
    if name is ROW:
        return block
    if isinstance(block, Mixed):
        return Mixed([picked(part, name) for part in block.parts], block.which)
    if isinstance(block, Columns) and name in block.columns:
        return block.columns[name]
    rows = block.rows()
    if isinstance(name, str) and not all(isinstance(row, Mapping) for row in rows):
        raise TypeError(f"no column {name!r} in a row of type {type(rows[0]).__name__}")
    return Objects([column(row, name) for row in rows])


def written(block: Block, name: Hashable, values: Block, append: bool = False) -> Block:
    """The rows with this column set. With `append`, the column -1 is a new last item."""
    if name is ROW:
        return values
    with blaming():  # the rows before a bad one may lack a later column
        return Selection((name,), name if append else None).write(block, values)


def arrays_of(block: Block, batch_axes: int = 0) -> tuple[Hashable, ...]:
    """The columns whose samples have axes, less flags like `__tile__`; or `ROW` for a bare row."""
    if isinstance(block, Columns):
        ranks = {name: _rank(each) for name, each in block.columns.items()}
        found = {tuple(name for name, rank in ranks.items() if rank > batch_axes)}
    elif isinstance(block, Dense):
        found = {(ROW,)}
    else:
        found = {_arrays_in(row, batch_axes) for row in block.rows()}
    names = tuple(name for name in found.pop() if not str(name).startswith("__"))
    if found or not names:  # the runner then tries unlike rows apart
        raise ValueError("the row has no column of tensors with axes; name the columns to use")
    return names


def _rank(block: Block) -> int:
    if isinstance(block, Dense):
        return block.tensor.ndim - 1
    if isinstance(block, Ragged) and block.stacked:
        return _rank(block.values) + 1
    ranks = {getattr(row, "ndim", 0) for row in block.rows()}
    if len(ranks) > 1:
        raise ValueError("a column's rows differ in their number of axes")
    return int(ranks.pop())


def _arrays_in(row: Any, batch_axes: int) -> tuple[Hashable, ...]:
    if isinstance(row, list | tuple) and any(hasattr(value, "shape") for value in row):
        row = dict(enumerate(row))
    if not isinstance(row, Mapping):
        return (ROW,)
    return tuple(name for name, value in row.items() if getattr(value, "ndim", 0) > batch_axes)


def label(name: Hashable) -> str:
    return "the row" if name is ROW else f"column {name!r}"


def _tensors(block: Block, name: Hashable) -> Sequence[Tensor]:
    """A tensor for each row; a typed column's scalars keep their dtype."""
    if isinstance(block, Dense):
        return block.tensor.unbind()
    if isinstance(block, Mixed):
        parts = [iter(_tensors(part, name)) for part in block.parts]
        return [next(parts[i]) for i in block.which.tolist()]
    return [tensor_of(row, label(name)) for row in block.rows()]


def tensor_of(value: Any, what: str) -> Tensor:
    if isinstance(value, Tensor):
        return value
    block = None if isinstance(value, Mapping) else block_of(np.array(value)[None])
    if not isinstance(block, Dense):
        keys = f" with the columns {list(value)}" if isinstance(value, Mapping) else ""
        raise TypeError(f"{what} must hold numbers, got a {type(value).__name__}{keys}")
    return block.tensor[0]
