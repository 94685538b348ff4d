"""Functions like `(x - mean) / std`, run in one buffer with no temporaries and no `vmap`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partialmethod
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardpipe import kernels
from shardpipe.core import buffers

Steps = tuple[tuple[Any, ...], ...]  # the name of a Tensor method, and its arguments
_DTYPES = {torch.float32: np.float32, torch.float64: np.float64}
_PIECE_BYTES = 2**19  # it stays in a core's cache from the first step to the last
_KERNEL_BYTES, _MOST_CHANNELS = 2**18, 16  # less is not worth loading a kernel for
_BYTES = torch.arange(256, dtype=torch.uint8, device="cpu")


@dataclass(frozen=True, slots=True, eq=False)
class _Recorder:
    """Stands in for a sample. All but arithmetic with constants is a TypeError."""

    steps: Steps = ()

    def _then(self, method: str, *others: Any) -> _Recorder:
        if not all(isinstance(other, Tensor | int | float) for other in others):
            raise TypeError
        return _Recorder((*self.steps, (method, *others)))

    __add__ = __radd__ = partialmethod(_then, "add")
    __mul__ = __rmul__ = partialmethod(_then, "mul")
    __sub__, __truediv__ = partialmethod(_then, "sub"), partialmethod(_then, "div")
    __iadd__ = __imul__ = __isub__ = __itruediv__ = __bool__ = None
    __eq__ = __ne__ = None  # type: ignore[assignment]
    float = partialmethod(_then, "float")


@dataclass(frozen=True, slots=True)
class Chain:
    """Arithmetic on a sample, all of it in `dtype`. It gives the function's result bit for bit."""

    dtype: torch.dtype
    steps: Steps
    promotes: bool  # whether the first step gives `dtype` with no cast before it
    tables: Tensor | None  # (channels, 256): the results for bytes, if the channel decides them

    def __call__(self, samples: Tensor) -> Tensor:
        if samples.is_cpu and samples.numel() and not samples.requires_grad:
            return self._on_host(samples)
        steps = self.steps
        if samples.is_cuda and steps and self.promotes and not samples.requires_grad:
            (method, other), steps = steps[0], steps[1:]  # one kernel can also widen and reorder
            result = samples.new_empty(samples.shape, dtype=self.dtype)
            getattr(torch, method)(samples, other, out=result)
        else:
            result = samples.to(self.dtype, copy=True, memory_format=torch.contiguous_format)
        return _in_place(result, steps)

    def _on_host(self, samples: Tensor) -> Tensor:
        if self.tables is not None and _is_by_pixel(samples):
            return _look_up(samples, self.tables)
        result = torch.from_numpy(buffers.empty(samples.shape, _DTYPES[self.dtype]))
        count = -(-result.nbytes // _PIECE_BYTES)
        for piece, out in zip(samples.chunk(count), result.chunk(count), strict=True):
            _in_place(out.copy_(piece), self.steps)
        return result


def _is_by_pixel(images: Tensor) -> bool:
    """Whether these are many bytes, of shape (images, channels, ...) but stored channels last."""
    large = images.dtype == torch.uint8 and images.is_cpu and images.nbytes >= _KERNEL_BYTES
    few = large and images.ndim > 2 and images.shape[1] <= _MOST_CHANNELS
    return few and images.movedim(1, -1).is_contiguous()


def _look_up(images: Tensor, tables: Tensor) -> Tensor:
    planes = buffers.empty(images.shape, tables.numpy().dtype)
    pixels = images.movedim(1, -1).flatten(1, -2).numpy()
    kernels.pixels.look_up(pixels, tables.numpy(), planes.reshape(*images.shape[:2], -1))
    return torch.from_numpy(planes)


def contiguous(samples: Tensor) -> Tensor:
    """As `samples.contiguous()`, which for images would move one byte at a time."""
    if samples.is_contiguous() or not _is_by_pixel(samples):
        return samples.contiguous()
    return _look_up(samples, _BYTES.repeat(samples.shape[1], 1))


def _in_place(tensor: Tensor, steps: Steps) -> Tensor:
    for method, other in steps:
        getattr(tensor, f"{method}_")(other)
    return tensor


def recorded(fn: Callable[..., Any], values: Sequence[Any], number: int) -> Steps:
    """The arithmetic that `fn` does to `values[number]`; none if it may do anything else."""
    if not isinstance(fn, FunctionType) or fn.__closure__ or fn.__defaults__ or fn.__kwdefaults__:
        return ()
    code = fn.__code__
    if set(code.co_names) - {"float"} or type(code) in map(type, code.co_consts):
        return ()  # what names anything outside itself may have effects or state
    try:
        result = fn(*values[:number], _Recorder(), *values[number + 1 :])
    except Exception:  # the ordinary way will show what is a real error
        return ()
    return result.steps if isinstance(result, _Recorder) else ()


def chain_of(fn: Callable[..., Any], values: Sequence[Any], number: int) -> Chain | None:
    """What `fn` does to `values[number]`, which is one sample, if a `Chain` can do it."""
    sample, trace = values[number], recorded(fn, values, number)
    forms, result = set(), sample
    try:
        for method, *others in trace:
            result = getattr(result, method)(*others)
            forms.add((result.dtype, result.shape))
    except Exception:
        return None
    if result.dtype not in _DTYPES or forms != {(result.dtype, sample.shape)}:
        return None
    steps = tuple(step for step in trace if len(step) > 1)
    tables = _tabulate(steps, sample, result.dtype)
    return Chain(result.dtype, steps, len(trace[0]) > 1, tables)


def _tabulate(steps: Steps, sample: Tensor, dtype: torch.dtype) -> Tensor | None:
    """The steps' results for each byte, if no constant varies along any axis but the first."""
    if sample.dtype != torch.uint8 or not sample.is_cpu or sample.ndim < 2:
        return None
    shape = (len(sample), *[1] * (sample.ndim - 1))
    steps = tuple((method, _unexpand(other)) for method, other in steps)
    constants = [other.shape for _, other in steps if isinstance(other, Tensor)]
    if shape[0] > _MOST_CHANNELS or torch.broadcast_shapes(shape, *constants) != shape:
        return None
    return _in_place(_BYTES.to(dtype).repeat(*shape), steps).view(-1, 256)


def _unexpand(value: Any) -> Any:
    """With a size of 1 along the axes that only repeat it."""
    if not isinstance(value, Tensor):
        return value
    return value[tuple(slice(None if stride else 1) for stride in value.stride())]
