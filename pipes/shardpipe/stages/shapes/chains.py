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

from shardpipe.core import buffers
from shardpipe.execution.cores import start_openmp
from shardpipe.stages.shapes import planes

Steps = tuple[tuple[Any, ...], ...]  # the name of a Tensor method, and its arguments
_DTYPES = {torch.float32: np.float32, torch.float64: np.float64}
_PIECE_BYTES = 3 * 2**20  # for each thread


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
    rescaled: Steps | None  # the steps after `planes.widened`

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
        """In pieces that stay in the cores' caches from the first step to the last."""
        start_openmp()  # these steps do, so the next gathers may join in
        memory = buffers.empty(samples.shape, _DTYPES[self.dtype])
        result = torch.from_numpy(memory)
        count = -(-memory.nbytes // (_PIECE_BYTES * torch.get_num_threads()))
        for piece, out in zip(samples.chunk(count), result.chunk(count), strict=True):
            if self.rescaled is not None and planes.by_pixel(piece):
                _in_place(planes.widened(piece, out), self.rescaled)
            else:
                _in_place(out.copy_(piece), self.steps)
        return result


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
    images = result.dtype == torch.float32 and sample.is_cpu and sample.shape[:1] == (3,)
    rescaled = _rescaled(steps, planes.SCALES.view(3, *[1] * (sample.ndim - 1))) if images else None
    return Chain(result.dtype, steps, len(trace[0]) > 1, rescaled)


def _rescaled(steps: Steps, scales: Tensor) -> Steps:
    """Steps for samples that are too large by these powers of two, which change no rounding."""
    done = []
    for number, (method, other) in enumerate(steps):
        constant = torch.as_tensor(other, dtype=torch.float32, device="cpu")
        size = constant.abs()
        if not ((size == 0) | ((size > 2**-60) & (size < 2**53))).all():  # or it might not be exact
            break
        done.append((method, constant / scales if method == "mul" else constant * scales))
        if method in ("mul", "div"):
            return *done, *steps[number + 1 :]
    return *done, ("div", scales), *steps[len(done) :]
