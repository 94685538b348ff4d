"""The tensor work of `collate`: padding, jagged tensors, and filling the places of nulls."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache, reduce
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardpipe.core import buffers
from shardpipe.core.block import Ints, numpy_view, offsets_of


@lru_cache(maxsize=256, typed=True)
def holds(dtype: torch.dtype, value: float) -> bool:
    """Whether `value` survives in `dtype`. A float may be rounded, but not to infinity."""
    if dtype.is_floating_point or dtype.is_complex:
        return not math.isfinite(value) or abs(value) <= torch.finfo(dtype).max
    if dtype is torch.bool:
        return value in (0, 1)
    return value % 1 == 0 and torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max


def _for_copying(tensors: Sequence[Tensor]) -> Sequence[Any]:
    """The same memory in NumPy, which copies whole runs, takes uint16, and starts no OpenMP."""
    arrays = list(map(numpy_view, tensors))
    return tensors if any(array is None for array in arrays) else arrays


def _allocate(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    if (own := numpy_view(like)) is not None:
        return torch.from_numpy(buffers.empty(shape, own.dtype))
    return like.new_empty(shape)


def spread(values: Tensor, mask: NDArray[np.bool_], fill: float) -> Tensor:
    """`values` in the places where `mask` is set, and `fill` in the others."""
    result = _allocate(values, (*mask.shape, *values.shape[1:]))
    target, source = _for_copying([result, values])
    target[...] = fill
    target[mask] = source
    return result


def padded(values: Tensor, lengths: Ints, width: int, fill: float, left: bool) -> Tensor:
    """Runs of `values` as (runs, width, ...)."""
    places = np.arange(width)
    return spread(values, (places[::-1] if left else places) < lengths[:, None], fill)


def padded_axes(
    tensors: Sequence[Tensor], shape: Sequence[int], fill: float, left: int | None
) -> Tensor:
    """A stack of tensors, each cut or padded to `shape`: at the start of the axis `left`, and at
    the end of the others."""
    result = _allocate(tensors[0].to(common_dtype(tensors)), (len(tensors), *shape))
    target, *sources = _for_copying([result, *tensors])
    for i, source in enumerate(sources):
        source, place = source[tuple(map(slice, shape))], [i]
        for axis, (size, width) in enumerate(zip(source.shape, shape, strict=True)):
            start = width - size if axis == left else 0
            if size < width:
                target[(*place, slice(start) if start else slice(size, None))] = fill
            place.append(slice(start, start + size))  # type: ignore[arg-type]
        target[tuple(place)] = source
    return result


def common_dtype(tensors: Sequence[Tensor]) -> torch.dtype:
    return reduce(torch.promote_types, {tensor.dtype for tensor in tensors})


def jagged(values: Tensor, lengths: Ints) -> Tensor:
    """Runs of `values` as a nested tensor. Given its extremes, attention need not synchronise."""
    offsets = torch.from_numpy(offsets_of(lengths)).to(values.device)
    least, most = int(lengths.min()), int(lengths.max())
    return torch.nested.nested_tensor_from_jagged(
        values, offsets, min_seqlen=least, max_seqlen=most
    )
