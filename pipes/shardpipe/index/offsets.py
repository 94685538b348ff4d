"""Turn positions into offsets, for an int or a whole tensor, by the same arithmetic.

With P_k the product of the sizes after mode k, the offset of position i is the sum over k of
`(i // P_k) * (stride_k - size_{k+1} * stride_{k+1})`. That takes no remainder, and a mode that
continues the next one has weight zero and costs nothing.
"""

from __future__ import annotations

from functools import lru_cache
from typing import TypeAlias, TypeVar, overload

import numpy as np
import torch
from torch import Tensor

Mode: TypeAlias = tuple[int, int]  # (size, stride)
Modes: TypeAlias = tuple[Mode, ...]  # outermost first
Terms: TypeAlias = tuple[tuple[int, int], ...]  # (divisor, weight), each divisor dividing the next

_Index = TypeVar("_Index", int, Tensor)

_PIECE = 1 << 15  # positions whose temporaries fit in a core's cache
_WORTH_A_SCAN = 1 << 11  # fewer positions are divided sooner than their range is found


@overload
def offsets(position: int, modes: Modes) -> int: ...
@overload
def offsets(position: Tensor, modes: Modes) -> Tensor: ...
def offsets(position: int | Tensor, modes: Modes) -> int | Tensor:
    """The offset of each position. Only a CPU tensor has its values read.

    >>> offsets(torch.arange(6), ((2, 1), (3, 2)))
    tensor([0, 2, 4, 1, 3, 5])
    """
    if isinstance(position, int):
        return _weighted_sum(position, terms_of(modes))
    if position.numel() == 0:
        return position.clone()
    terms = terms_of(modes)
    if len(terms) == 1 or not position.is_cpu or position.numel() < _WORTH_A_SCAN:
        return _weighted_sum(position, terms)
    if position.numel() <= _PIECE:
        return _weighted_sum(position, terms, _largest(position, terms))
    flat = position.reshape(-1)
    # NumPy asks for huge pages, which spares a large result most of its page faults.
    result = torch.from_numpy(np.empty(len(flat), np.int64))
    for piece, target in zip(flat.split(_PIECE), result.split(_PIECE), strict=True):
        target.copy_(_weighted_sum(piece, terms, _largest(piece, terms)))
    return result.view(position.shape)


@lru_cache(maxsize=1024)
def terms_of(modes: Modes) -> Terms:
    """The terms of the sum: divisor 1 first, then those whose weight is not zero."""
    weights = {1: 0}
    divisor, span = 1, 0
    for size, stride in reversed(modes):
        if divisor == 0:
            sizes = tuple(size for size, _ in modes)
            raise ValueError(f"cannot split a position over the empty shape {sizes}")
        weights[divisor] = weights.get(divisor, 0) + stride - span
        divisor, span = divisor * size, size * stride
    return tuple((divisor, weight) for divisor, weight in weights.items() if weight or divisor == 1)


def _weighted_sum(position: _Index, terms: Terms, largest: int | None = None) -> _Index:
    (done, weight), *rest = terms
    total = position * (weight if isinstance(position, int) else _wrap(weight))
    for divisor, weight in rest:
        position = _floor_divide(
            position, divisor // done, None if largest is None else largest // done
        )
        done = divisor
        if isinstance(total, int):
            total += position * weight
        else:
            total.add_(position, alpha=_wrap(weight))
    return total


def _floor_divide(value: _Index, divisor: int, largest: int | None) -> _Index:
    """`value // divisor`, where `largest`, if given, promises `0 <= value <= largest`."""
    if isinstance(value, Tensor):
        divisor = min(divisor, 1 << 63)  # every larger one gives an int64 the same quotient
    if divisor.bit_count() == 1:
        return value >> (divisor.bit_length() - 1)
    if largest is not None:
        # Rounding the reciprocal up adds less than largest / 2**shift < 1 / divisor: no carry.
        shift = (largest * divisor).bit_length()
        reciprocal = -(-(1 << shift) // divisor)
        if shift < 64 and largest * reciprocal < 1 << 63:
            quotient = value * reciprocal
            quotient >>= shift
            return quotient
    return value // divisor


def _largest(position: Tensor, terms: Terms) -> int | None:
    """The largest position, where knowing it lets a multiplication replace a division."""
    if terms[-1][0].bit_count() == 1:
        return None
    lowest, highest = position.aminmax()
    return int(highest) if int(lowest) >= 0 else None


def _wrap(weight: int) -> int:
    # Sums are taken modulo 2**64, so a result that fits is exact even where a term does not fit.
    return (weight + (1 << 63)) % (1 << 64) - (1 << 63)
