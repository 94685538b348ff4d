"""Cutting each sample into tiles, which are read straight from the source where that can be."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardpipe.core.block import Block, Columns, Dense, Objects, join
from shardpipe.core.chunk import Chunk, Cursor
from shardpipe.core.columns import Selection
from shardpipe.core.errors import add_context, integer
from shardpipe.core.info import ENDLESS, PlanInfo, Size
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import Node, Traits, format_call, stage
from shardpipe.core.protocols import (
    Applying,
    Context,
    Indexed,
    Positions,
    Reading,
    Request,
    StreamContext,
    Streaming,
    positions,
)
from shardpipe.core.slice_size import SliceSizer
from shardpipe.core.source import BlockSource
from shardpipe.formats.memory import FromSequence, crop, crop_rows
from shardpipe.index.hashing import extend
from shardpipe.index.int_tuple import idx2crd
from shardpipe.plan.split import FlagPadding
from shardpipe.stages.batch import Batch
from shardpipe.stages.shapes.samples import (
    ROW,
    ShapeStage,
    arrays_of,
    label,
    picked,
    tensor_of,
    written,
)
from shardpipe.stages.shapes.windows import Window
from shardpipe.stages.widen import Widen

START, SAMPLE = "__tile__", "__sample__"


class Grid(NamedTuple):
    """Tiles of `size`, one every `stride`, over leading axes of these lengths."""

    lengths: tuple[int, ...]
    size: tuple[int, ...]
    stride: tuple[int, ...]

    @property
    def counts(self) -> tuple[int, ...]:
        # Unless gaps were asked for, one more tile covers what is left at the edge.
        axes = zip(*self, strict=True)
        return tuple((n - size + (step - 1) * (step <= size)) // step + 1 for n, size, step in axes)

    def starts(self, tiles: Tensor) -> Tensor:
        """(tiles, axes): where the tiles with these numbers start."""
        places: Any = idx2crd(tiles, self.counts)
        axes = zip(places, *self, strict=True)
        return torch.stack([(i * step).clamp(max=n - size) for i, n, size, step in axes], 1)


@stage
class Tile(Indexed, Applying, Streaming):
    """`grid` is known if every sample is sure to have one shape. Otherwise the stage streams."""

    sizes: tuple[int | None, ...]
    strides: tuple[int | None, ...]
    columns: tuple[Hashable, ...]
    grid: Grid | None = None

    reads_positions = True

    @cached_property
    def traits(self) -> Traits:
        return Traits("expand", streams=self.grid is None, replays=True)

    def derive(self, info: PlanInfo) -> PlanInfo:
        return info._replace(device=self.input.info.device)

    def fingerprint(self) -> str:
        return format_call("tile", self.sizes, stride=any(self.strides) and self.strides)

    def notes(self, ranks: int) -> list[str]:
        if self.grid is None:
            return [f"cost: {self!r} streams, because its samples' shapes are not known ahead"]
        counts = " x ".join(map(str, self.grid.counts))
        lines = [f"layout: {self!r} cuts {self.grid.lengths} into {counts} tiles"]
        source = source_of(self.input)
        if source is None or not (source.deferred or isinstance(source, FromSequence)):
            lines.append("cost: each tile makes its whole sample; put tile() first")
        return lines

    @cached_property
    def _count(self) -> int:
        return math.prod(self.grid.counts) if self.grid else 0

    def length(self, *sizes: Size) -> Size:
        if self.grid is None or sizes[0] is None:
            return sizes[0] if sizes[0] in (0, ENDLESS) else None
        return sizes[0] * self._count

    def locate(self, at: Positions) -> Sequence[Request]:
        return [Request(at.moved(at.positions // self._count))]

    def apply(self, blocks: Sequence[Block], context: Context) -> Block:
        assert self.grid
        block, tiles, source = blocks[0], context.at.positions, source_of(self.input)
        starts = self.grid.starts(tiles % self._count)
        for name in self.columns:
            values = picked(block, name)
            if source is not None and source.deferred:
                assert isinstance(values, Dense)
                parts = source.read_region(name, values.tensor, starts, self.grid.size)
            elif isinstance(values, Dense):
                parts = crop_rows(
                    values.tensor, torch.arange(len(block), device="cpu"), starts, self.grid.size
                )
            else:
                pairs = zip(values.rows(), starts.tolist(), strict=True)
                parts = join([crop(value, (), at, self.grid.size) for value, at in pairs])
            block = written(block, name, parts)
        return _with_places(block, self.columns, starts, tiles // self._count)

    def grid_for(self, sample: Block) -> tuple[tuple[Hashable, ...], Grid]:
        """The columns to cut in this block of one row, and how."""
        names = self.columns or arrays_of(sample)
        shapes = {label(n): tuple(np.shape(picked(sample, n).rows()[0])) for n in names}
        (lengths, *others) = {shape[: len(self.sizes)] for shape in shapes.values()}
        size = tuple(size or n for size, n in zip(self.sizes, lengths, strict=False))
        if others or len(size) < len(self.sizes) or not all(map(int.__le__, size, lengths)):
            raise ValueError(
                f"{self!r} does not fit the leading axes of the shapes {shapes}; "
                "pick columns with input_col=, and give None for an axis to keep whole"
            )
        stride = tuple(step or n or 1 for step, n in zip(self.strides, size, strict=True))
        return names, Grid(lengths, size, stride)

    def stream(self, context: StreamContext, cursor: Cursor) -> Iterator[Chunk]:
        number, used, inner = cursor or (0, 0, None)
        sizer = SliceSizer(context.limit, None)
        for chunk in context.open(self.input, inner):
            for row in range(len(chunk)):
                one = chunk.cut(row, row + 1)
                try:
                    names, grid = self.grid_for(one.block)
                    whole = [tensor_of(picked(one.block, n).rows()[0], label(n)) for n in names]
                except Exception as error:
                    add_context(error, f"in {self!r} at {self.site}, on {one.where(0)}")
                    raise
                rest, count = one.block, math.prod(grid.counts)
                for name in names:  # so that repeating the row does not copy the whole sample
                    rest = written(rest, name, Objects([None]))
                while used < count:
                    tiles = torch.arange(used, min(used + sizer.size, count), device="cpu")
                    starts, first = grid.starts(tiles), torch.zeros_like(tiles)
                    block = rest.take(first.numpy())
                    for name, value in zip(names, whole, strict=True):
                        block = written(
                            block, name, crop_rows(value[None], first, starts, grid.size)
                        )
                    block = _with_places(block, names, starts, first + number)
                    made = one.derive(block, first.numpy(), partial(_cursor, one, number, used))
                    yield replace(made, keys=partial(_keys, one, tiles))
                    sizer.record(len(block), block.nbytes())
                    used += len(block)
                number, used = number + 1, 0


def _cursor(sample: Chunk, number: int, used: int, count: int) -> Cursor:
    return [number, used + count, sample.cursor(0)]


def _keys(sample: Chunk, tiles: Tensor) -> Tensor:
    return extend(sample.keys(), tiles)


def _with_places(block: Block, names: Sequence[Hashable], starts: Tensor, samples: Tensor) -> Block:
    if ROW in names:
        block = Columns({"value": block})
    for name, values in (START, starts), (SAMPLE, samples):
        place = name if isinstance(names[0], str) or ROW in names else -1  # a tuple grows
        block = Selection((name,), place).write(block, Dense(values))
    return block


def _only_picks(node: Node) -> bool:
    # The flag of uneven="pad" is put in after a plan is built, and touches no other column.
    untouched = not isinstance(node, Applying) or isinstance(node, FlagPadding)
    return len(node.inputs) == 1 and untouched and not node.traits.streams


def source_of(node: Node) -> BlockSource | None:
    """The source whose rows these are, if no stage has touched them."""
    if _only_picks(node):
        return source_of(node.input)
    return node.source if isinstance(node, Reading) else None


def _defer(node: Node, names: tuple[Hashable, ...]) -> Node:
    """Have the source leave these columns to `read_region`, if it can."""
    if _only_picks(node):
        return node.on(_defer(node.input, names))
    source = node.source.deferring(names) if isinstance(node, Reading) else None
    return node if source is None else Reading((), source, site=node.site)


def _example(node: Node) -> Block | None:
    """One made-up row with the shapes of all, if a plan is sure to have such."""
    context: Any = SimpleNamespace(at=positions(0, 0, 0))
    if isinstance(node, Reading):
        row = node.source.example()
        return row if row is None or len(row) else _ones(row)
    known = _only_picks(node) or isinstance(node, ShapeStage | Widen | Window)
    if not known or not node.info.indexed or (row := _example(node.input)) is None:
        return None
    if isinstance(node, ShapeStage):
        return node.shaped(row)
    if isinstance(node, Window):
        row = row.take(np.zeros(node.rows, np.int64))
    return node.apply([row], context) if isinstance(node, Applying) else row


def _ones(empty: Block) -> Block:
    if isinstance(empty, Columns):
        return Columns({name: _ones(each) for name, each in empty.columns.items()}, empty.kind)
    if isinstance(empty, Dense):
        return Dense(empty.tensor.new_ones(()).expand(1, *empty.tensor.shape[1:]))
    return Objects([None])


def _per_axis(value: Any, name: str) -> tuple[int | None, ...]:
    values = value if isinstance(value, Sequence) else [value]
    return tuple(None if each is None else integer(each, f"tile({name})", 1) for each in values)


def build_tile(node: Node, size: Any, stride: Any, input_col: Any) -> Node:
    sizes, strides = _per_axis(size, "size"), _per_axis(stride, "stride")
    if not isinstance(stride, Sequence):
        strides *= len(sizes)
    if not any(sizes) or len(strides) != len(sizes):
        raise ValueError(f"tile needs a size, and a stride for each; got {size=} and {stride=}")
    if isinstance(node, Batch) or node.info.batch_axes:
        raise TypeError("tile makes a row of each tile, so put it before batch()")
    tile = Tile((node,), sizes, strides, Selection.of(input_col).inputs)
    if (example := _example(node)) is None:
        return tile
    names, grid = tile.grid_for(example)
    return replace(tile, inputs=(_defer(node, names),), columns=names, grid=grid)
