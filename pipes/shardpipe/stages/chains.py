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

from shardpipe import buffers


@dataclass(frozen=True, slots=True, eq=False)
class _Recorder:
    """Stands in for a sample. All but arithmetic with constants is a TypeError."""

    steps: tuple[tuple[Any, ...], ...] = ()  # the name of a Tensor method, and its arguments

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
    steps: tuple[tuple[Any, ...], ...]
    promotes: bool  # whether the first step gives `dtype` with no cast before it

    def __call__(self, samples: Tensor) -> Tensor:
        steps = list(self.steps)
        if samples.is_cuda and steps and self.promotes and not samples.requires_grad:
            method, other = steps.pop(0)  # there one kernel can also widen and reorder
            result = samples.new_empty(samples.shape, dtype=self.dtype)
            getattr(torch, method)(samples, other, out=result)
        elif samples.is_cpu and samples.numel() and not samples.requires_grad:
            memory = buffers.empty((samples.numel() * self.dtype.itemsize,), np.uint8)
            result = torch.from_numpy(memory).view(self.dtype).view(samples.shape).copy_(samples)
        else:
            result = samples.to(self.dtype, copy=True, memory_format=torch.contiguous_format)
        for method, other in steps:
            getattr(result, f"{method}_")(other)
        return result


def is_closed(fn: Callable[..., Any]) -> bool:
    """Whether it names nothing outside itself. Then it has no effect and no state."""
    if not isinstance(fn, FunctionType) or fn.__closure__ or fn.__defaults__ or fn.__kwdefaults__:
        return False
    code = fn.__code__
    return set(code.co_names) <= {"float"} and type(code) not in map(type, code.co_consts)


def chain_of(fn: Callable[..., Any], values: Sequence[Any], number: int) -> Chain | None:
    """What `fn` does to `values[number]`, which is one sample, if a `Chain` can do it."""
    if not is_closed(fn):  # or a trace might not be exact
        return None
    sample = values[number]
    try:
        recorded = fn(*values[:number], _Recorder(), *values[number + 1 :])
        forms, result = set(), sample
        for method, *others in recorded.steps:
            result = getattr(result, method)(*others)
            forms.add((result.dtype, result.shape))
    except Exception:  # the ordinary way will show what is a real error
        return None
    if result.dtype not in (torch.float32, torch.float64) or forms != {
        (result.dtype, sample.shape)
    }:
        return None
    steps = tuple(step for step in recorded.steps if len(step) > 1)
    return Chain(result.dtype, steps, len(recorded.steps[0]) > 1)
