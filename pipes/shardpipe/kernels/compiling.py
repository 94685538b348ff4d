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
from llvmlite import ir
from numba.extending import intrinsic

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


def _pointer_at(context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(numba.types.voidptr))

    return numba.types.voidptr(address), generate


# For `numba.carray`, so that one call can read from any number of separate arrays.
pointer_at: Any = intrinsic(_pointer_at)


def _prefetch(context: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, number = context.get_value_type(numba.types.voidptr), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, number, number, number])
        hint = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        to_read, to_keep, of_data = map(number, (0, 3, 1))
        builder.call(hint, [builder.inttoptr(arguments[0], pointer), to_read, to_keep, of_data])

    return numba.types.void(address), generate


# Asks for the cache line at an address, and does not wait for it. No address is wrong.
prefetch: Any = intrinsic(_prefetch)
LINE_BYTES = 64
