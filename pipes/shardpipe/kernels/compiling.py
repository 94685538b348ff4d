"""Compiling a kernel for each combination of argument types, and caching the result on disk."""

from __future__ import annotations

import logging
from collections.abc import Callable, Hashable
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from filelock import FileLock

from shardpipe.kernels import LOADING

F = TypeVar("F", bound=Callable[..., None])
_LOCK_SECONDS = 30


def kernel(fn: F) -> F:
    """`fn` takes arrays and numbers, and writes its results into some of the arrays."""
    compiled: dict[Hashable, Callable[..., None]] = {}

    @wraps(fn)
    def call(*args: Any) -> None:
        if (key := tuple(map(_type_of, args))) not in compiled:
            with LOADING:
                if key not in compiled:
                    compiled[key] = _compile(fn, tuple(map(numba.typeof, args)))
        compiled[key](*args)

    return cast(F, call)


def _type_of(value: Any) -> Any:
    return (value.dtype, value.ndim, value.flags.num) if type(value) is np.ndarray else type(value)


def _compile(fn: Callable[..., None], types: tuple[Any, ...]) -> Any:
    try:
        dispatcher: Any = numba.njit(nogil=True, cache=True)(fn)
        # Two processes that add to numba's cache at once could list each other's code as theirs.
        with FileLock(Path(dispatcher.stats.cache_path, "kernels.lock"), _LOCK_SECONDS):
            dispatcher.compile(types)
    except Exception as error:  # no folder can be written, or a file there is damaged
        logging.getLogger("shardpipe").info("compiling %s with no cache: %s", fn.__name__, error)
        dispatcher = numba.njit(nogil=True)(fn)
        dispatcher.compile(types)
    return dispatcher
