"""Layouts: maps from positions to offsets, given by a nested shape and its strides."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias, final, overload

from torch import Tensor

from shardpipe.index import algebra
from shardpipe.index.int_tuple import (
    Coord,
    IntTuple,
    as_tuple,
    crd2idx,
    flatten,
    has_none,
    is_int,
    match_structure,
    modes_of,
    product,
    slice_,
    suffix_product,
)
from shardpipe.index.offsets import Modes
from shardpipe.pretty import Doc, text, vcat

# A layout, n for Layout(n), None for "leave as it is", or one of these for each leading mode.
Tiler: TypeAlias = "Layout | int | tuple[Tiler, ...] | None"

_GRID_LIMIT = 16  # rows or columns printed in full
_GRID_EDGE = 4  # otherwise, those kept at each end


@final
@dataclass(frozen=True, slots=True, init=False, repr=False)
class Layout:
    """A map from row-major positions in `shape` to offsets. The default strides are row-major.

    >>> layout = Layout((2, 3), (1, 2))
    >>> print(layout)
    (2, 3):(1, 2)
      0 2 4
      1 3 5
    >>> layout(4), layout(1, 1), layout(1, None)
    (3, 3, Layout((3,), (2,)))
    >>> import torch
    >>> layout(torch.arange(6))
    tensor([0, 2, 4, 1, 3, 5])
    """

    shape: IntTuple
    stride: IntTuple

    def __init__(self, shape: IntTuple, stride: IntTuple | None = None) -> None:
        shape = _plain(shape, "shape")
        if any(size < 0 for size in flatten(shape)):
            raise ValueError(f"a layout's sizes cannot be negative, got shape {shape}")
        stride = suffix_product(shape) if stride is None else _plain(stride, "stride")
        if not match_structure(shape, stride):
            raise ValueError(f"shape {shape} and stride {stride} are not nested in the same way")
        object.__setattr__(self, "shape", shape)
        object.__setattr__(self, "stride", stride)

    @overload
    def __call__(self, position: Tensor, /) -> Tensor: ...
    @overload
    def __call__(self, *coordinate: IntTuple) -> int: ...
    @overload
    def __call__(self, *coordinate: Coord) -> Any: ...
    def __call__(self, *coordinate: Coord) -> Layout | Tensor | int:
        """The offset of a position or coordinate; with None in it, the layout of those modes.

        Positions are not checked: one out of range continues along the outermost mode.
        """
        crd = coordinate[0] if len(coordinate) == 1 else coordinate
        if has_none(crd):
            return Layout(slice_(crd, self.shape), slice_(crd, self.stride))
        return crd2idx(crd, self.shape, self.stride)

    def __len__(self) -> int:
        """The number of top-level modes. `size()` is the number of positions."""
        return len(as_tuple(self.shape))

    def __getitem__(self, mode: int | slice) -> Layout:
        """A top-level mode, or a slice of them."""
        if not isinstance(mode, slice) and not -len(self) <= mode < len(self):
            raise IndexError(f"{self!r} has no mode {mode}")
        return Layout(as_tuple(self.shape)[mode], as_tuple(self.stride)[mode])

    def __iter__(self) -> Iterator[Layout]:
        return map(Layout, as_tuple(self.shape), as_tuple(self.stride))

    def __repr__(self) -> str:
        return f"Layout({self.shape}, {self.stride})"

    def __str__(self) -> str:
        return str(text(f"{self.shape}:{self.stride}") + _grid(self).indent(2))

    def size(self) -> int:
        """The number of positions."""
        return product(self.shape)

    def cosize(self) -> int:
        """One more than the highest offset."""
        return self.bounds()[1] + 1

    def bounds(self) -> tuple[int, int]:
        """The lowest and the highest offset, or (0, -1) for an empty layout.

        >>> Layout((2, 3), (10, -1)).bounds()
        (-2, 10)
        """
        if self.size() == 0:
            return 0, -1
        reaches = [(size - 1) * stride for size, stride in _modes(self)]
        return sum(min(r, 0) for r in reaches), sum(max(r, 0) for r in reaches)

    def coalesce(self, profile: Tiler = None) -> Layout:
        """The same map in the fewest modes. See `coalesce`."""
        return coalesce(self, profile)

    def composition(self, inner: Tiler) -> Layout:
        """The layout of `self(inner(i))`. See `composition`."""
        return composition(self, inner)

    def complement(self, max_idx: int = 1) -> Layout:
        """Where copies of this layout start that fill `range(max_idx)`. See `complement`."""
        return complement(self, max_idx)

    def right_inverse(self) -> Layout:
        """A layout `r` with `self(r(i)) == i`. See `right_inverse`."""
        return right_inverse(self)

    def logical_divide(self, tile: Tiler) -> Layout:
        """Split into the modes (place in a tile, which tile). See `logical_divide`."""
        return logical_divide(self, tile)

    def logical_product(self, pattern: Tiler) -> Layout:
        """Repeat as the modes (place in a copy, which copy). See `logical_product`."""
        return logical_product(self, pattern)


def make_layout(*modes: Layout | Iterable[Layout]) -> Layout:
    """The layout whose top-level modes are these layouts, given one by one or as an iterable.

    >>> make_layout(Layout(2, 1), Layout((3, 4)))
    Layout((2, (3, 4)), (1, (4, 1)))
    """
    parts = [part for mode in modes for part in ([mode] if isinstance(mode, Layout) else mode)]
    return Layout(tuple(part.shape for part in parts), tuple(part.stride for part in parts))


def coalesce(layout: Layout, profile: Tiler = None) -> Layout:
    """The same map in the fewest modes. A tuple `profile` keeps the modes that it lists apart.

    >>> coalesce(Layout((2, (3, 4)))), coalesce(Layout((2, (3, 4))), (1, 1))
    (Layout(24, 1), Layout((2, 12), (12, 1)))
    """
    if isinstance(profile, tuple):
        return _by_mode(coalesce, layout, profile)
    return _from_modes(algebra.merge(_modes(layout)))


def composition(outer: Layout, inner: Tiler) -> Layout:
    """The layout of `outer(inner(i))`, with the modes of `inner`, split where they must be.

    >>> composition(Layout((4, 6), (1, 4)), Layout(8, 3))
    Layout((4, 2), (1, 12))
    """
    if inner is None:
        return outer
    if isinstance(inner, tuple):
        return _by_mode(composition, outer, inner)
    inner = _as_layout(inner)
    with _explained(f"cannot compose {outer!r} with {inner!r}"):
        leaves = algebra.compose(_modes(outer), _modes(inner))
    return _nest(map(_from_modes, leaves), inner.shape)


def complement(layout: Layout | int, max_idx: int = 1) -> Layout:
    """The rising offsets at which disjoint copies of `layout` start, to fill `range(max_idx)`.

    The last copies may reach past `max_idx`. Modes of stride 0 are ignored.

    >>> complement(Layout(3, 2), 12)
    Layout((2, 2), (6, 1))
    """
    layout, max_idx = _as_layout(layout), operator.index(max_idx)
    with _explained(f"{layout!r} has no complement in range({max_idx})"):
        return _from_modes(algebra.merge(algebra.gaps(_modes(layout), max_idx, cover=True)))


def right_inverse(layout: Layout | int) -> Layout:
    """A layout `r` with `layout(r(i)) == i`: the whole inverse if `layout` is a permutation.

    >>> right_inverse(Layout((2, 3), (1, 2)))
    Layout((3, 2), (1, 3))
    """
    return _from_modes(algebra.invert(_modes(_as_layout(layout))))


def logical_divide(layout: Layout, tile: Tiler) -> Layout:
    """Split `layout` into two modes: the place in a tile, and which tile.

    A tile that does not divide the layout rounds its size up.

    >>> logical_divide(Layout(12), 4)
    Layout((4, 3), (1, 4))
    """
    if tile is None:
        return layout
    if isinstance(tile, tuple):
        return _by_mode(logical_divide, layout, tile)
    tile = _as_layout(tile)
    with _explained(f"cannot divide {layout!r} by {tile!r}"):
        return composition(layout, make_layout(tile, complement(tile, layout.size())))


def logical_product(layout: Layout, pattern: Tiler) -> Layout:
    """Repeat `layout` as `pattern` says, in two modes: the place in a copy, and which copy.

    >>> logical_product(Layout(2, 2), 4)
    Layout((2, (2, 2)), (2, (4, 1)))
    """
    if pattern is None:
        return layout
    if isinstance(pattern, tuple):
        return _by_mode(logical_product, layout, pattern)
    pattern = _as_layout(pattern)
    with _explained(f"cannot repeat {layout!r} by {pattern!r}"):
        reach = layout.size() * max(pattern.cosize(), 1)
        # Not merged: an outermost mode of size 1 still says where further copies may start.
        starts = algebra.gaps(_modes(layout), reach, cover=False)
        leaves = algebra.compose(starts, _modes(pattern))
    return make_layout(layout, _nest(map(_from_modes, leaves), pattern.shape))


def _plain(value: Any, name: str) -> IntTuple:
    """`value` as built-in tuples and ints, so that equal layouts hash and print alike."""
    if isinstance(value, tuple | list):
        return tuple(_plain(part, name) for part in value)
    if isinstance(value, Tensor) or not is_int(value):
        raise TypeError(f"a layout's {name} is made of ints and tuples, got {value!r}")
    return operator.index(value)


def _as_layout(value: Layout | int) -> Layout:
    return value if isinstance(value, Layout) else Layout(value)


def _modes(layout: Layout) -> Modes:
    return modes_of(layout.shape, layout.stride)


def _from_modes(modes: Modes) -> Layout:
    return Layout(*modes[0]) if len(modes) == 1 else Layout(*zip(*modes, strict=True))


def _nest(leaves: Iterator[Layout], like: IntTuple) -> Layout:
    if isinstance(like, tuple):
        return make_layout(_nest(leaves, part) for part in like)
    return next(leaves)


def _by_mode(
    operation: Callable[[Layout, Tiler], Layout], layout: Layout, operands: tuple[Tiler, ...]
) -> Layout:
    if len(operands) > len(layout):
        raise ValueError(f"{operation.__name__}: {operands} has more modes than {layout!r}")
    return make_layout(*map(operation, layout, operands), *layout[len(operands) :])


@contextmanager
def _explained(context: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{context}: {error}") from None


def _grid(layout: Layout) -> Doc:
    """The offsets in order, with the last top-level mode along each row."""
    if layout.size() == 0:
        return Doc()
    width = product(as_tuple(layout.shape)[-1:])
    cells = [
        ["..." if r is None or c is None else str(layout(r * width + c)) for c in _shown(width)]
        for r in _shown(layout.size() // width)
    ]
    pad = max(len(cell) for row in cells for cell in row)
    return vcat(" ".join(cell.rjust(pad) for cell in row) for row in cells)


def _shown(count: int) -> list[int | None]:
    if count <= _GRID_LIMIT:
        return list(range(count))
    return [*range(_GRID_EDGE), None, *range(count - _GRID_EDGE, count)]
