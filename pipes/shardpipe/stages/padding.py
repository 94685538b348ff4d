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

from shardpipe.core.block import Ints, offsets_of


@lru_cache(maxsize=256, typed=True)
def holds(dtype: torch.dtype, value: float) -> bool:
    """Whether `value` survives in `dtype`. A float may be rounded, but not to infinity."""
    if dtype.is_floating_point or dtype.is_complex:
        return not math.isfinite(value) or abs(value) <= torch.finfo(dtype).max
    if dtype is torch.bool:
        return value in (0, 1)
    return value % 1 == 0 and torch.iinfo(dtype).min <= value <= torch.iinfo(dtype).max


def spread(values: Tensor, mask: NDArray[np.bool_], fill: float) -> Tensor:
    """`values` in the places where `mask` is set, and `fill` in the others."""
    result = values.new_empty((*mask.shape, *values.shape[1:]))
    try:  # NumPy copies whole runs, takes uint16, and starts no OpenMP
        source: Any = values.numpy()
        target: Any = result.numpy()
    except (TypeError, RuntimeError):  # bfloat16, another device, or a gradient
        source, target = values, result
    target[...] = fill
    target[mask] = source
    return result


def padded(values: Tensor, lengths: Ints, fill: float) -> Tensor:
    """Runs of `values` as (runs, longest, ...)."""
    return spread(values, np.arange(lengths.max()) < lengths[:, None], fill)


def padded_axes(tensors: Sequence[Tensor], fill: float) -> Tensor:
    """A stack of tensors, each padded at the end of every axis."""
    shape = map(max, zip(*(tensor.shape for tensor in tensors), strict=True))
    result = tensors[0].new_full((len(tensors), *shape), fill, dtype=common_dtype(tensors))
    for i, tensor in enumerate(tensors):
        result[i][tuple(slice(size) for size in tensor.shape)] = tensor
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
