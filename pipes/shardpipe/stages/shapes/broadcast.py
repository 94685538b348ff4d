"""A function written for one sample, run once for a block with its operands' axes aligned."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardpipe.core.block import Block
from shardpipe.core.errors import add_context, function, name_of
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import INCIDENTAL, Node, format_call, stage
from shardpipe.core.transfer import DeviceTarget, sent, with_tensors
from shardpipe.index import Dim, broadcast_args, match_levels
from shardpipe.stages.shapes.chains import Chain, chain_of, contiguous, recorded
from shardpipe.stages.shapes.samples import ROW, ShapeStage, label, tensor_of, written

Axes = tuple[str, ...]
Shape = tuple[int, ...]
_SHAPES_KEPT = 64


class Dims(NamedTuple):
    operands: tuple[Axes, ...]
    result: Axes


@dataclass
class _Plan:
    have: list[list[Dim]]  # each operand's axes
    want: list[Dim]  # what the function sees: the result's axes, then those that it must reduce
    result: list[int | None]  # the result's shape, with None for an axis that no operand has

    @cached_property
    def moves(self) -> list[tuple[Shape, Shape]]:
        """Each operand's full shape, and the order that its samples' axes are wanted in."""
        orders = ([own.index(dim) + 1 for dim in self.want if dim in own] for own in self.have)
        shapes = (tuple(dim.size for dim in own) for own in self.have)
        return [(shape, (0, *order)) for shape, order in zip(shapes, orders, strict=True)]


class _Prepared(NamedTuple):
    plan: _Plan | None
    constants: list[Any]  # aligned, with None in the columns' places
    chain: Chain | None


@dataclass
class _Memo:
    """What the copies of a node share. It is left out of pickles."""

    constants: dict[torch.device, tuple[Any, ...]] = field(default_factory=dict)
    ready: dict[Hashable, _Prepared] = field(default_factory=dict)
    needs_host: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        return _Memo, ()


@stage
class BroadcastMap(ShapeStage):
    """An operand is a column's name, `ROW`, a tensor or a number. `to` sets `target`."""

    fn: Callable[..., Tensor]
    operands: tuple[Any, ...]
    dims: str | None
    output: Hashable
    target: DeviceTarget | None = field(default=None, metadata=INCIDENTAL)
    memo: _Memo = field(default_factory=_Memo, metadata=INCIDENTAL)

    def describe(self) -> str:
        names = ("..." if name is ROW else repr(name) for name in self._columns)
        return format_call("broadcast_map", name_of(self.fn), *names, dims=self.dims)

    @cached_property
    def movable(self) -> bool:
        """Plain arithmetic on one column has no effects, so it does not matter where it runs."""
        return len(self._places) == 1 and bool(recorded(self.fn, self.operands, self._places[0]))

    @property
    def releases_gil(self) -> bool:
        return self.movable

    @property
    def slice_bytes(self) -> int:
        """A chain has no temporaries, and keeps to the cache by itself."""
        return 2**24 if self.movable else 0

    @cached_property
    def _columns(self) -> list[Hashable]:
        return list(filter(_is_column, self.operands))

    @cached_property
    def _places(self) -> list[int]:
        return [number for number, each in enumerate(self.operands) if _is_column(each)]

    @cached_property
    def _dims(self) -> Dims | None:
        return None if self.dims is None else _parse_dims(self.dims, len(self.operands))

    @cached_property
    def _labels(self) -> tuple[str, ...]:
        numbered = enumerate(self.operands, 1)
        return tuple(label(each) if _is_column(each) else f"operand {i}" for i, each in numbered)

    def shaped(self, block: Block) -> Block:
        axes = self._dims.operands[self._places[0]] if self._dims else None
        rank = None if axes is None or "..." in axes else len(axes)
        return written(block, self.output, self.computed(self, block, self._columns, rank))

    def __call__(self, *columns: Tensor, seeds: Any = None) -> Tensor:
        """Run on `target` if that gives what the host would; `to` moves the result otherwise."""
        device = next((each.device for each in columns if not each.is_cpu), columns[0].device)
        if self.target is None or self.memo.needs_host:
            return self._run(columns, device)
        try:
            result = self._run(columns, self.target.device)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError) as error:  # as when the function holds a CPU tensor
            result = self._run(columns, device)
            message = "%r at %s runs before the move, because on the device it raised: %s"
            logging.getLogger("shardpipe").warning(message, self, self.site, error)
        else:
            if result.ndim > 1:
                return result
            result = self._run(columns, device)  # reading scalars back would wait for the device
        self.memo.needs_host = True
        return result

    def _run(self, columns: Sequence[Tensor], device: torch.device) -> Tensor:
        columns = sent(columns, device)
        key = device, *((each.shape[1:], each.dtype) for each in columns)
        plan, constants, chain = self.memo.ready.get(key) or self._prepare_shapes(key, columns)
        if chain:
            return chain(_align(columns[0], plan, self._places[0], copy=False))
        values = list(constants)
        for number, samples in zip(self._places, columns, strict=True):
            values[number] = _align(samples, plan, number)
        stacked = tuple(0 if number in self._places else None for number in range(len(values)))
        try:
            result = torch.vmap(self._call, stacked)(*values)
        except RuntimeError as error:
            if "vmap" in str(error):
                add_context(error, "use map() for code that reads values or draws random numbers")
            raise
        if plan and not _fits(result.shape[1:], plan.result):
            seen = ", ".join(f"{dim.name}={dim.size}" for dim in plan.want)
            raise ValueError(
                f"the function got the axes ({seen}) and returned shape {tuple(result.shape[1:])}, "
                f"which is not the result of dims={self.dims!r}"
            )
        return result.contiguous()

    def _prepare_shapes(self, key: Hashable, columns: Sequence[Tensor]) -> _Prepared:
        """The work that is the same for all samples of these shapes and dtypes."""
        constants, device = self.memo.constants, columns[0].device
        if device not in constants:
            constants[device] = with_tensors(lambda each: each.to(device), self.operands)
        values = list(constants[device])
        for number, samples in zip(self._places, columns, strict=True):
            values[number] = samples.new_ones(()).expand(samples.shape[1:])
        shapes = tuple(tuple(getattr(each, "shape", ())) for each in values)
        plan = _plan_axes(self._dims, shapes, self._labels)
        values = [
            _align(each[None], plan, number)[0] if isinstance(each, Tensor) else each
            for number, each in enumerate(values)
        ]
        lone = len(columns) == 1 and (not plan or plan.result == [dim.size for dim in plan.want])
        chain = chain_of(self.fn, values, self._places[0]) if lone else None
        for number in self._places:
            values[number] = None
        if len(self.memo.ready) >= _SHAPES_KEPT:
            self.memo.ready.clear()
        ready = self.memo.ready[key] = _Prepared(plan, values, chain)
        return ready

    def _call(self, *values: Any) -> Tensor:
        if not isinstance(result := self.fn(*values), Tensor):
            raise TypeError(f"the function must return a tensor, got a {type(result).__name__}")
        return result


def _is_column(operand: Any) -> bool:
    return operand is ROW or isinstance(operand, str)


def _fits(shape: Sequence[int], wanted: list[int | None]) -> bool:
    pairs = zip(shape, wanted, strict=False)
    return len(shape) == len(wanted) and all(want in (None, size) for size, want in pairs)


def _align(samples: Tensor, plan: _Plan | None, number: int, copy: bool = True) -> Tensor:
    """One operand, as (samples, ...), with the axes that the function sees."""
    if not plan or not (have := plan.have[number]):  # with axes, a scalar would promote dtypes
        return samples
    sizes, order = plan.moves[number]
    samples = (samples if samples.shape[1:] == sizes else samples.expand(-1, *sizes)).permute(order)
    if copy:  # laid out in the result's order while still narrow, so that later loops are linear
        samples = contiguous(samples)
    if len(have) == len(plan.want):
        return samples
    own, outer = [dim for dim in plan.want if dim in have], Dim("", len(samples))
    return match_levels(samples, [outer, *own], [outer, *plan.want])


def _parse_dims(dims: str, count: int) -> Dims:
    left, arrow, right = dims.partition("->")
    *operands, result = (tuple(part.split()) for part in (*left.split(","), right))
    for axes in *operands, result:
        if len(set(axes)) < len(axes) or not all(a.isidentifier() or a == "..." for a in axes):
            raise ValueError(f'dims needs distinct names, as in "h w c, c -> c h w"; got {dims!r}')
    if len(operands) != count:
        raise ValueError(
            f"dims={dims!r} describes {len(operands)} operands, but there are {count}; "
            "leave a scalar's place between its commas empty"
        )
    every = tuple(dict.fromkeys(name for axes in operands for name in axes))
    return Dims(tuple(operands), result if arrow else every)


def _plan_axes(
    dims: Dims | None, shapes: tuple[Shape, ...], labels: tuple[str, ...]
) -> _Plan | None:
    """How to align samples of these shapes; None if torch does it, from the right."""
    names = [f"[{' '.join(axes)}] " for axes in dims.operands] if dims else [""] * len(shapes)
    operands = "; ".join(map("{} has {}{}".format, labels, names, shapes))
    if dims is None:
        try:
            reduce(broadcast_args, shapes, torch.tensor((), device="cpu"))
        except ValueError as error:
            raise ValueError(f"{operands}: {error}. Name the axes with dims=") from None
        return None
    spare = [len(shape) - len(axes) + 1 for axes, shape in zip(dims.operands, shapes, strict=True)]
    named = list(map(_expand_ellipsis, dims.operands, spare))
    sizes: dict[str, int] = {}
    for what, axes, shape in zip(labels, named, shapes, strict=True):
        if len(axes) != len(shape):
            raise ValueError(f"{operands}: dims must name each axis of {what}")
        for name, size in zip(axes, shape, strict=True):
            if sizes.setdefault(name, size) == 1:
                sizes[name] = size
            elif size not in (1, sizes[name]):
                raise ValueError(f"{operands}: axis {name} has sizes {sizes[name]} and {size}")
    result = _expand_ellipsis(dims.result, sum(name.startswith("...") for name in sizes))
    order = dict.fromkeys(name for name in (*result, *sizes) if name in sizes)
    return _Plan(
        [[Dim(name, sizes[name]) for name in axes] for axes in named],
        [Dim(name, sizes[name]) for name in order],
        [sizes.get(name) for name in result],
    )


def _expand_ellipsis(axes: Axes, count: int) -> Axes:
    """With an ellipsis as `count` axes, which are numbered from the right."""
    unnamed = [f"...{i}" for i in range(-count, 0)]
    return tuple(name for axis in axes for name in (unnamed if axis == "..." else [axis]))


def _constant(value: Any, number: int) -> Any:
    if _is_column(value) or type(value) in (bool, int, float, complex):
        return value
    if isinstance(value, list | tuple):  # NumPy would make float64 of it, and so of the result
        return torch.tensor(value, device="cpu")
    return tensor_of(value, f"broadcast_map's operand {number}").detach().clone()


def build_broadcast_map(
    node: Node, fn: Callable[..., Tensor], operands: Sequence[Any], dims: str | None, output: Any
) -> Node:
    fn = function(fn, "broadcast_map(fn)")
    operands = tuple(_constant(each, i) for i, each in enumerate(operands or [ROW], 1))
    columns = list(filter(_is_column, operands))
    if not columns:
        raise TypeError("broadcast_map needs a column's name, or ... for the row, as an operand")
    if ROW in columns and (output is not None or set(columns) != {ROW}):
        raise ValueError("with ... the row is one tensor, so it has no columns to name")
    if dims is not None:
        _parse_dims(dims, len(operands))
    return BroadcastMap((node,), fn, operands, dims, columns[0] if output is None else output)
