"""Stages that reorder, regroup or pick from the axes inside each sample."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any, TypeVar

from torch import Tensor

from shardpipe.core.block import Block
from shardpipe.core.columns import Selection
from shardpipe.core.errors import add_context, integer
from shardpipe.core.node import Node, format_call, stage
from shardpipe.index import Layout
from shardpipe.index.int_tuple import modes_of
from shardpipe.plan.sharding import ShardSpec
from shardpipe.stages.shapes.chains import contiguous
from shardpipe.stages.shapes.samples import ShapeStage, arrays_of, label, written

T = TypeVar("T")


@stage
class AxisStage(ShapeStage):
    """Does one thing to each of `columns`; with none named, to each that has axes."""

    columns: tuple[Hashable, ...]

    @property
    def rank(self) -> int | None:
        return None

    def shaped(self, block: Block) -> Block:
        for name in self.columns or arrays_of(block, self.info.batch_axes):
            call = partial(_name_column, self, name)
            block = written(block, name, self.computed(call, block, [name], self.rank))
        return block


def _name_column(fn: Callable[[Tensor], T], name: Hashable, samples: Tensor) -> T:
    try:
        return fn(samples)
    except Exception as error:
        add_context(error, f"a sample of {label(name)} has shape {tuple(samples.shape[1:])}")
        raise


@stage
class Rearrange(AxisStage):
    pattern: str
    sizes: Mapping[str, int]
    named: int | None  # the axes on the pattern's left, unless it has an ellipsis

    def describe(self) -> str:
        return format_call("rearrange", *map(repr, (self.pattern, *self.columns)), **self.sizes)

    @property
    def rank(self) -> int | None:
        return self.named

    def __call__(self, samples: Tensor, seeds: Any = None) -> Tensor:
        import einops

        left, right = self.pattern.split("->")
        pattern = f"samples_in_block {left} -> samples_in_block {right}"
        return contiguous(einops.rearrange(samples, pattern, **self.sizes))


def build_rearrange(node: Node, pattern: str, input_col: Any, sizes: Mapping[str, int]) -> Node:
    from einops.parsing import ParsedExpression

    if not isinstance(pattern, str) or pattern.count("->") != 1:
        raise ValueError(f'rearrange takes a pattern like "h w c -> c h w", got {pattern!r}')
    left, right = map(ParsedExpression, pattern.split("->"))
    if odd := left.identifiers ^ right.identifiers:
        raise ValueError(f"rearrange({pattern!r}) has {sorted(map(str, odd))} on one side only")
    if odd := sizes.keys() - left.identifiers:
        raise ValueError(f"rearrange({pattern!r}) has no axes {sorted(odd)}")
    sizes = {name: integer(size, f"rearrange({name})", 1) for name, size in sizes.items()}
    named = None if left.has_ellipsis else len(left.composition)
    return Rearrange((node,), Selection.of(input_col).inputs, pattern, sizes, named)


def _axis(samples: Tensor, dim: int) -> int:
    """Where a sample's axis `dim` is in `samples`."""
    if not -(rank := samples.ndim - 1) <= dim < rank:
        raise IndexError(f"the sample has no axis {dim}; dim does not count the batch axis")
    return dim % rank + 1


def _gather_axis(layout: Layout, samples: Tensor, axis: int) -> Tensor:
    """`samples` with entry t of one axis taken from `layout(t)`: a view, if strides can say it."""
    modes = [mode for mode in modes_of(layout.shape, layout.stride) if mode[0] != 1] or [(1, 0)]
    shape, strides = list(samples.shape), list(samples.stride())
    shape[axis : axis + 1] = [size for size, _ in modes]
    strides[axis : axis + 1] = [abs(stride) * strides[axis] for _, stride in modes]
    return samples.as_strided(shape, strides).flatten(axis, axis + len(modes) - 1)


@stage
class ReindexAxis(AxisStage):
    layout: Layout
    dim: int

    def describe(self) -> str:
        return format_call("reindex_axis", *map(repr, (self.layout, *self.columns)), dim=self.dim)

    def __call__(self, samples: Tensor, seeds: Any = None) -> Tensor:
        axis = _axis(samples, self.dim)
        if (last := self.layout.cosize() - 1) >= samples.shape[axis]:
            raise IndexError(f"{self.layout!r} reaches entry {last} of axis {self.dim}")
        return _gather_axis(self.layout, samples, axis)


def build_reindex_axis(node: Node, layout: Layout, input_col: Any, dim: int) -> Node:
    if not isinstance(layout, Layout):
        raise TypeError(f"reindex_axis takes an sp.Layout, got {layout!r}")
    if (lowest := layout.bounds()[0]) < 0:
        raise IndexError(f"{layout!r} reaches entry {lowest}; reindex_axis needs strides from 0 up")
    dim = integer(dim, "reindex_axis(dim)")
    return ReindexAxis((node,), Selection.of(input_col).inputs, layout, dim)


@stage
class ContextParallel(AxisStage):
    """Of 2n pieces, rank r of n takes r and 2n - 1 - r, which evens causal attention's work."""

    share: ShardSpec
    dim: int

    def describe(self) -> str:
        part = f"{self.share.id} of {self.share.total}"
        return format_call("context_parallel", part, *map(repr, self.columns), dim=self.dim)

    def notes(self, ranks: int) -> list[str]:
        pieces, own = 2 * self.share.total, self.share.id
        return [f"layout: {self!r} keeps pieces {own} and {pieces - 1 - own} of {pieces}"]

    def shaped(self, block: Block) -> Block:
        names = () if self.columns else arrays_of(block, self.info.batch_axes)
        if len(names) > 1:  # a column that is no sequence would be cut without a word
            self.computed(partial(self._same_length, names), block, names)
        return super().shaped(block)

    def _same_length(self, names: tuple[Hashable, ...], *columns: Tensor) -> Tensor:
        lengths = {
            name: each.shape[_name_column(partial(_axis, dim=self.dim), name, each)]
            for name, each in zip(names, columns, strict=True)
        }
        if len(set(lengths.values())) > 1:
            raise ValueError(f"axis {self.dim} has the lengths {lengths}; choose with columns=")
        return columns[0]

    def __call__(self, samples: Tensor, seeds: Any = None) -> Tensor:
        axis, (ranks, rank) = _axis(samples, self.dim), self.share
        piece, odd = divmod(samples.shape[axis], 2 * ranks)
        if ranks == 1:
            return samples
        if odd:
            raise ValueError(
                f"axis {self.dim} has {samples.shape[axis]} entries; "
                f"for {ranks} ranks, pad or pack it to a multiple of {2 * ranks}"
            )
        zigzag = Layout((2, piece), ((2 * (ranks - rank) - 1) * piece, 1))
        return _gather_axis(zigzag, samples.narrow(axis, rank * piece, piece), axis).contiguous()


def build_context_parallel(node: Node, share: ShardSpec | None, columns: Any, dim: int) -> Node:
    if share is None:
        raise TypeError('context_parallel needs a mesh such as mesh["cp"], or rank and world_size')
    dim = integer(dim, "context_parallel(dim)")
    return ContextParallel((node,), Selection.of(columns).inputs, share, dim)
