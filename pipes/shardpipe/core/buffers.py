"""Memory for outputs, used again once nothing holds it: the system must zero each new page."""

import math
import weakref
from collections import deque
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

_LEAST, _MOST, _KEPT = 2**18, 2**28, 2**28  # bytes
_spare: deque[NDArray[np.uint8]] = deque(maxlen=64)


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """As `np.empty`."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if not _LEAST <= size <= _MOST:
        return np.empty(shape, dtype)
    memory = None
    with suppress(IndexError):
        for _ in range(len(_spare)):
            if size <= len(spare := _spare.pop()) < 2 * size:
                memory = spare
                break
            _spare.appendleft(spare)
    if memory is None:
        memory = np.empty(size + size // 8, np.uint8)  # the next may be somewhat larger
        memory = memory[-memory.ctypes.data % 64 :]  # wide stores must not straddle cache lines
    # Through a memoryview, every view that NumPy makes of the array keeps `whole` alive.
    whole = np.frombuffer(memory.data[:size], dtype)
    weakref.finalize(whole, _keep, memory).atexit = False
    return whole.reshape(shape)


def _keep(memory: NDArray[np.uint8]) -> None:
    _spare.append(memory)
    with suppress(IndexError):
        while sum(map(len, _spare.copy())) > _KEPT:
            _spare.popleft()
