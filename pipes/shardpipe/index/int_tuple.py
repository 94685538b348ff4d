"""Nested tuples of ints in row-major order: shapes, strides and coordinates.

An index or a coordinate may be an int or an integer tensor on any device. Tensors broadcast
against each other, and the results are int64 tensors on the same device.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from functools import reduce
from numbers import Integral
from typing import Any, TypeAlias, TypeGuard, TypeVar, overload

import torch
from torch import Tensor

from shardpipe.index.offsets import Modes, offsets

Index: TypeAlias = int | Tensor
IntTuple: TypeAlias = int | tuple["IntTuple", ...]
IndexTuple: TypeAlias = int | Tensor | tuple["IndexTuple", ...]
Coord: TypeAlias = int | Tensor | tuple["Coord", ...] | None
# What holds only ints gives only ints.
_Leaf = TypeVar("_Leaf", int, Tensor, Index)
_Nested = TypeVar("_Nested", IntTuple, IndexTuple)

_INTEGER_DTYPES = (
    torch.int64,
    torch.int32,
    torch.int16,
    torch.int8,
    torch.uint32,
    torch.uint16,
    torch.uint8,
)


def is_int(x: object) -> TypeGuard[Index]:
    """Whether `x` is a leaf: an integer (not a bool) or a tensor of integers that fit in int64."""
    if isinstance(x, Tensor):
        return x.dtype in _INTEGER_DTYPES
    return isinstance(x, int | Integral) and not isinstance(x, bool)


def is_tuple(x: object) -> TypeGuard[tuple[Any, ...]]:
    """Whether `x` is a tuple."""
    return isinstance(x, tuple)


def as_tuple(x: _Nested) -> tuple[_Nested, ...]:
    """A tuple as it is, and a leaf as a tuple of one."""
    return x if isinstance(x, tuple) else (x,)


def match_structure(a: IndexTuple, b: IndexTuple) -> bool:
    """Whether `a` and `b` are nested in the same way."""
    if isinstance(a, tuple) and isinstance(b, tuple):
        return len(a) == len(b) and all(map(match_structure, a, b))
    return is_int(a) and is_int(b)


@overload
def flatten(t: IntTuple) -> tuple[int, ...]: ...
@overload
def flatten(t: IndexTuple) -> tuple[Index, ...]: ...
def flatten(t: IndexTuple) -> tuple[Index, ...]:
    """The leaves from left to right.

    >>> flatten((2, (3, 4), ()))
    (2, 3, 4)
    """
    if not isinstance(t, tuple):
        return (t,)
    leaves: tuple[Index, ...] = ()
    for part in t:
        leaves += flatten(part) if isinstance(part, tuple) else (part,)
    return leaves


def has_none(a: Coord) -> bool:
    """Whether any leaf is None."""
    return any(map(has_none, a)) if isinstance(a, tuple) else a is None


def signum(a: _Leaf) -> _Leaf:
    """-1, 0 or 1, by the sign of `a`."""
    a = _index(a)
    return (a > 0) * 1 - (a < 0) * 1


@overload
def product(a: IntTuple) -> int: ...
@overload
def product(a: IndexTuple) -> Index: ...
def product(a: IndexTuple) -> Index:
    """The product of the leaves: the number of positions in a shape."""
    return math.prod(map(_index, flatten(a)))


@overload
def inner_product(a: IntTuple, b: IntTuple) -> int: ...
@overload
def inner_product(a: IndexTuple, b: IndexTuple) -> Index: ...
def inner_product(a: IndexTuple, b: IndexTuple) -> Index:
    """The sum of the products of matching leaves.

    >>> inner_product((1, (2, 3)), (100, (10, 1)))
    123
    """
    _require_same_structure("inner_product", a, b)
    return sum(_index(x) * _index(y) for x, y in zip(flatten(a), flatten(b), strict=True))


@overload
def tuple_max(a: IntTuple) -> int: ...
@overload
def tuple_max(a: IndexTuple) -> Index: ...
def tuple_max(a: IndexTuple) -> Index:
    """The largest leaf, element by element where leaves are tensors."""
    if not (leaves := flatten(a)):
        raise ValueError(f"tuple_max: {a} has no leaves")
    return reduce(_larger, map(_index, leaves))


def elem_scale(a: _Nested, b: _Nested) -> _Nested:
    """Multiply each leaf of `a` by the product of the matching part of `b`.

    >>> elem_scale((2, 3), (10, (4, 5)))
    (20, 60)
    """
    if isinstance(a, tuple):
        return tuple(elem_scale(x, y) for x, y in _side_by_side("elem_scale", a, b))
    return _index(a) * product(b)


def shape_div(a: IntTuple, b: IntTuple) -> IntTuple:
    """Divide shape `a` by `b`, rounding up. A lone `b` is spent on the modes from the left.

    >>> shape_div((4, 6), 8)
    (1, 3)
    """
    if not isinstance(a, tuple):
        divisor = product(b)
        if divisor < 1:
            raise ValueError(f"shape_div: cannot divide {a} by {b}, which is not positive")
        if a % divisor and divisor % a:
            raise ValueError(f"shape_div: neither of {a} and {b} divides the other")
        return -(-a // divisor)
    if isinstance(b, tuple):
        return tuple(shape_div(x, y) for x, y in _side_by_side("shape_div", a, b))
    quotients = []
    for part in a:
        quotients.append(shape_div(part, b))
        b = shape_div(b, part)
    return tuple(quotients)


def suffix_product(a: IntTuple, init: IntTuple = 1) -> IntTuple:
    """The row-major strides of shape `a`, with `init` as the innermost.

    >>> suffix_product((2, (3, 4)))
    (12, (4, 1))
    """
    if isinstance(init, tuple):
        return tuple(suffix_product(x, y) for x, y in _side_by_side("suffix_product", a, init))
    if isinstance(a, tuple):
        return tuple(suffix_product(x, init * product(a[k + 1 :])) for k, x in enumerate(a))
    return init


def idx2crd(idx: _Nested, shape: IntTuple, stride: IntTuple | None = None) -> _Nested:
    """The coordinate of an index, nested like `shape`: `idx // stride % size` in each mode.

    >>> idx2crd(17, (2, (3, 4)))
    (1, (1, 1))
    >>> idx2crd(torch.tensor([1, 5]), (2, 3))
    (tensor([0, 1]), tensor([1, 2]))
    """
    stride = _stride_for("idx2crd", shape, stride)
    if isinstance(idx, tuple):
        return tuple(idx2crd(*part) for part in _side_by_side("idx2crd", idx, shape, stride))
    if isinstance(shape, tuple) or isinstance(stride, tuple):
        return tuple(idx2crd(idx, *mode) for mode in _side_by_side("idx2crd", shape, stride))
    if shape == 0 or stride == 0:
        raise ValueError(f"idx2crd: an index does not determine a coordinate in {shape}:{stride}")
    return _index(idx) // stride % shape


@overload
def crd2idx(crd: IntTuple | None, shape: IntTuple, stride: IntTuple | None = None) -> int: ...
@overload
def crd2idx(crd: Tensor, shape: IntTuple, stride: IntTuple | None = None) -> Tensor: ...
@overload
def crd2idx(crd: Coord, shape: IntTuple, stride: IntTuple | None = None) -> Index: ...
def crd2idx(crd: Coord, shape: IntTuple, stride: IntTuple | None = None) -> Index:
    """The index of a coordinate. None counts as 0.

    A leaf that stands for several modes is a row-major position in them, and one that is out of
    range continues along the outermost.

    >>> crd2idx((1, (1, 1)), (2, (3, 4))), crd2idx((1, 5), (2, (3, 4)))
    (17, 17)
    """
    stride = _stride_for("crd2idx", shape, stride)
    if isinstance(crd, tuple):
        return sum(crd2idx(*part) for part in _side_by_side("crd2idx", crd, shape, stride))
    if crd is None:
        return 0
    return offsets(_index(crd), modes_of(shape, stride))


def crd2crd(crd: _Nested, dst_shape: IntTuple, src_shape: IntTuple | None = None) -> _Nested:
    """Nest a coordinate like `dst_shape`. Joining modes takes `src_shape`, the shape it is in.

    >>> crd2crd((1, 5), (2, (3, 4))), crd2crd((1, (1, 1)), (2, 12), (2, (3, 4)))
    ((1, (1, 1)), (1, 5))
    """
    if isinstance(crd, tuple) and isinstance(dst_shape, tuple):
        sources: tuple[IntTuple | None, ...] = (None,) * len(crd)
        if isinstance(src_shape, tuple) and len(src_shape) == len(crd):
            sources = src_shape
        pairs = _side_by_side("crd2crd", crd, dst_shape)
        return tuple(crd2crd(c, dst, src) for (c, dst), src in zip(pairs, sources, strict=True))
    if isinstance(dst_shape, tuple):
        return idx2crd(crd, dst_shape)
    if isinstance(crd, tuple):
        if src_shape is None:
            raise ValueError(f"crd2crd: joining {crd} into one mode of {dst_shape} needs src_shape")
        return crd2idx(crd, src_shape)
    crd = _index(crd)
    beyond = crd >= dst_shape
    if beyond if isinstance(beyond, bool) else not beyond.is_meta and beyond.any():
        raise ValueError(f"crd2crd: coordinate {crd} is outside a mode of size {dst_shape}")
    return crd


def slice_(crd: Coord, trg: IntTuple) -> tuple[IntTuple, ...]:
    """The parts of `trg` at which `crd` has None.

    >>> slice_((None, (0, None)), ((2, 3), (4, 5)))
    ((2, 3), 5)
    """
    if isinstance(crd, tuple):
        return tuple(kept for part in _side_by_side("slice_", crd, trg) for kept in slice_(*part))
    return (trg,) if crd is None else ()


def modes_of(shape: IntTuple, stride: IntTuple) -> Modes:
    """The (size, stride) of each leaf, as plain ints."""
    leaves = zip(flatten(shape), flatten(stride), strict=True)
    return tuple((operator.index(size), operator.index(step)) for size, step in leaves)


def _index(x: _Leaf) -> _Leaf:
    """`x` as an int or an int64 tensor, so that no narrower type overflows."""
    if not is_int(x):
        found = f"a {x.dtype} tensor" if isinstance(x, Tensor) else repr(x)
        raise TypeError(f"expected an int or an integer tensor, got {found}")
    return x.long() if isinstance(x, Tensor) else operator.index(x)


def _larger(a: Index, b: Index) -> Index:
    if isinstance(a, Tensor):
        return torch.maximum(a, b) if isinstance(b, Tensor) else a.clamp(min=b)
    return b.clamp(min=a) if isinstance(b, Tensor) else max(a, b)


def _side_by_side(caller: str, *values: Any) -> Iterator[tuple[Any, ...]]:
    if not all(isinstance(v, tuple) and len(v) == len(values[0]) for v in values):
        shown = " and ".join(map(repr, values))
        raise ValueError(f"{caller}: expected tuples of one length, got {shown}")
    return zip(*values, strict=True)


def _require_same_structure(caller: str, a: IndexTuple, b: IndexTuple) -> None:
    if not match_structure(a, b):
        raise ValueError(f"{caller}: {a} and {b} are not ints nested in the same way")


def _stride_for(caller: str, shape: IntTuple, stride: IntTuple | None) -> IntTuple:
    if stride is None:
        return suffix_product(shape)
    _require_same_structure(caller, shape, stride)
    return stride
