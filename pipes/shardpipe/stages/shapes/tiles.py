"""Cutting each sample into tiles, which are read straight from the source where that can be."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import field, replace
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardpipe.core.block import Block, Columns, Dense, Ints, Objects, join
from shardpipe.core.chunk import Chunk, Cursor, in_windows
from shardpipe.core.columns import Selection
from shardpipe.core.errors import blaming, integer
from shardpipe.core.info import ENDLESS, PlanInfo, Size
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import INCIDENTAL, Node, Traits, format_call, stage
from shardpipe.core.protocols import (
    Applying,
    Context,
    Indexed,
    Positions,
    Reading,
    Request,
    RowGroups,
    Stored,
    StreamContext,
    Streaming,
    file_offsets_of,
    positions,
    row_groups_of,
)
from shardpipe.core.slice_size import SliceSizer
from shardpipe.core.source import BlockSource
from shardpipe.formats.memory import FromSequence, crop, crop_rows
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


class Cut(NamedTuple):
    """One column's tiles. Beside an image, a mask may lack an axis that is kept whole."""

    axes: tuple[int, ...]  # those of the grid that it has
    size: tuple[int, ...]


@stage
class Tile(Indexed, Applying, Streaming, Stored):
    """`grid` is known if every sample is sure to have one shape. Otherwise the stage streams."""

    sizes: tuple[int | None, ...]
    strides: tuple[int | None, ...]
    columns: tuple[Hashable, ...]
    grid: Grid | None = None
    cuts: Mapping[Hashable, Cut] = field(default_factory=dict, metadata=INCIDENTAL)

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
        if not (self._deferred or isinstance(source_of(self.input), FromSequence)):
            lines.append("cost: each tile makes its whole sample; put tile() first")
        return lines

    @cached_property
    def _count(self) -> int:
        return math.prod(self.grid.counts) if self.grid else 0

    @cached_property
    def _deferred(self) -> BlockSource | None:
        """The source, if it gives row numbers in the place of the arrays to cut."""
        source = source_of(self.input, Window)
        return source if source is not None and source.deferred else None

    @cached_property
    def file_offsets(self) -> Ints | None:
        offsets = file_offsets_of(self.input) if self.grid else None
        return None if offsets is None else offsets * self._count

    @cached_property
    def row_groups(self) -> RowGroups | None:
        """If a tile costs the decoding of whole samples, a shuffle keeps their tiles together."""
        nbytes = 0 if self._deferred is None else self._deferred.region_bytes
        if not nbytes or not self.input.info.finite:
            return None
        samples = np.arange((self.input.info.size or 0) + 1)
        stored = row_groups_of(self.input) or RowGroups(
            samples, nbytes * self.input.info.rows_per_output
        )
        return RowGroups(stored.offsets * self._count, stored.nbytes)

    def length(self, *sizes: Size) -> Size:
        if self.grid is None or sizes[0] is None:
            return sizes[0] if sizes[0] in (0, ENDLESS) else None
        return sizes[0] * self._count

    def locate(self, at: Positions) -> Sequence[Request]:
        return [Request(at.moved(at.positions // self._count))]

    def apply(self, blocks: Sequence[Block], context: Context) -> Block:
        assert self.grid
        block, tiles = blocks[0], context.at.positions
        starts = self.grid.starts(tiles % self._count)
        columns = {name: picked(block, name) for name in self.columns}
        if self._deferred is not None:
            parts = _read_tiles(self._deferred, columns, self.cuts, starts)
        else:
            parts = {name: _cut(own, self.cuts[name], starts) for name, own in columns.items()}
        for name in self.columns:
            block = written(block, name, parts[name])
        return _with_places(block, self.columns, starts, tiles // self._count)

    def grid_for(self, sample: Block) -> tuple[dict[Hashable, Cut], Grid]:
        """The columns to cut in this block of one row, and how."""
        names, count = self.columns or arrays_of(sample), len(self.sizes)
        shapes = {n: tuple(np.shape(picked(sample, n).rows()[0])) for n in names}
        lengths = max((shape[:count] for shape in shapes.values()), key=len)
        size = tuple(size or n for size, n in zip(self.sizes, lengths, strict=False))
        whole = [axis for axis, own in enumerate(self.sizes) if own is None]
        fits, cuts = len(size) == count and all(map(int.__le__, size, lengths)), {}
        for name, shape in shapes.items():
            lacking = whole[: max(count - len(shape), 0)]
            axes = tuple(axis for axis in range(count) if axis not in lacking)
            own = dict(zip(axes, shape, strict=False))
            fits = fits and all(axis in whole or own.get(axis) == lengths[axis] for axis in axes)
            cuts[name] = Cut(axes, tuple(self.sizes[axis] or n for axis, n in own.items()))
        if not fits:
            shown = {label(name): shape for name, shape in shapes.items()}
            raise ValueError(
                f"{self!r} does not fit the leading axes of the shapes {shown}; "
                "pick columns with input_col=, and give None for an axis to keep whole"
            )
        stride = tuple(step or n or 1 for step, n in zip(self.strides, size, strict=True))
        return cuts, Grid(lengths, size, stride)

    def stream(self, context: StreamContext, cursor: Cursor) -> Iterator[Chunk]:
        number, used, inner = cursor or (0, 0, None)
        sizer = SliceSizer(context.limit, None)
        for one in in_windows(context.open(self.input, inner), 1):
            with blaming(f"{self!r} at {self.site}", one.where):
                cuts, grid = self.grid_for(one.block)
                whole = {n: tensor_of(picked(one.block, n).rows()[0], label(n)) for n in cuts}
            rest, count = one.block, math.prod(grid.counts)
            for name in cuts:  # so that repeating the row does not copy the whole sample
                rest = written(rest, name, Objects([None]))
            while used < count:
                tiles = torch.arange(used, min(used + sizer.size, count), device="cpu")
                starts, first = grid.starts(tiles), torch.zeros_like(tiles)
                block = rest.take(first.numpy())
                for name, (axes, size) in cuts.items():
                    parts = crop_rows(whole[name][None], first, starts[:, axes], size)
                    block = written(block, name, parts)
                block = _with_places(block, list(cuts), starts, first + number)
                cursors = partial(_cursor, one, number, used)
                yield one.derive(block, first.numpy(), cursors).salted(tiles)
                sizer.record(len(block), block.nbytes())
                used += len(block)
            number, used = number + 1, 0


def _cut(values: Block, cut: Cut, starts: Tensor) -> Block:
    starts = starts[:, cut.axes]
    if isinstance(values, Dense):
        return crop_rows(values.tensor, torch.arange(len(values), device="cpu"), starts, cut.size)
    pairs = zip(values.rows(), starts.tolist(), strict=True)
    return join([crop(value, at, cut.size) for value, at in pairs])


def _read_tiles(
    source: BlockSource,
    numbers: Mapping[Hashable, Any],
    cuts: Mapping[Hashable, Cut],
    starts: Tensor,
) -> dict[Hashable, Block]:
    """Each column has row numbers: (tiles,), or (tiles, steps) after `window`."""
    parts, left = {}, list(numbers)
    while left:
        rows, (axes, size) = numbers[left[0]].tensor, cuts[left[0]]
        others = left[1:] if rows.is_cpu else []  # comparing would wait for a device
        alike = (n for n in others if cuts[n] == (axes, size) and rows.equal(numbers[n].tensor))
        names = [left[0], *alike]
        left, lead, corners = [n for n in left if n not in names], rows.ndim - 1, starts[:, axes]
        if lead:
            steps: Any = _cut(Dense(rows), Cut(axes[:lead], size[:lead]), starts)
            rows = steps.tensor
            corners = corners[:, lead:].repeat_interleave(rows[0].numel(), 0)
        found = source.read_regions(names, rows.flatten(), corners, size[lead:])
        for name, part in zip(names, found, strict=True):
            parts[name] = _stacked(part, rows.shape) if lead else part
    return parts


def _stacked(parts: Block, shape: Sequence[int]) -> Block:
    values = parts.tensor if isinstance(parts, Dense) else torch.stack(parts.rows())
    return Dense(values.unflatten(0, shape))


def _cursor(sample: Chunk, number: int, used: int, count: int) -> Cursor:
    return [number, used + count, sample.cursor(0)]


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


def source_of(node: Node, *through: type) -> BlockSource | None:
    """The source whose rows these are, if no stage but those of `through` has touched them."""
    if isinstance(node, Window) and node.late:
        return None
    if _only_picks(node) or isinstance(node, through):
        return source_of(node.input, *through)
    return node.source if isinstance(node, Reading) else None


def _defer(node: Node, sizes: dict[Hashable, tuple[int, ...]]) -> Node:
    """Have the source leave these columns to `read_regions`, if it can."""
    if isinstance(node, Window) and node.late:
        return node
    if isinstance(node, Window) and node.rows > 1 and all(len(n) > 2 for n in sizes.values()):
        sizes = {name: (size[0] * node.rows, *size[2:]) for name, size in sizes.items()}
        return node.on(_defer(node.input, sizes))
    if _only_picks(node):
        return node.on(_defer(node.input, sizes))
    source = node.source.deferring(sizes) if isinstance(node, Reading) else None
    return node if source is None else Reading((), source, site=node.site)


def _example(node: Node) -> Block | None:
    """One made-up row with the shapes of all, if a plan is sure to have such."""
    if isinstance(node, Reading):
        row = node.source.example()
        return row if row is None or len(row) else _ones(row)
    known = _only_picks(node) or isinstance(node, ShapeStage | Widen | Window)
    if not known or not node.info.indexed or (row := _example(node.input)) is None:
        return None
    if isinstance(node, Window):
        return node.stack(row.take(np.zeros(node.rows, np.int64)), positions(0, 1, 0))
    context: Any = SimpleNamespace(at=positions(0, 0, 0))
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
    cuts, grid = tile.grid_for(example)
    node = _defer(node, {name: (1, *cut.size) for name, cut in cuts.items()})
    return replace(tile, inputs=(node,), columns=tuple(cuts), grid=grid, cuts=cuts)
