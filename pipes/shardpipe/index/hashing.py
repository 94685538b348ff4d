"""One 64-bit hash for ints and for int64 tensors and arrays. Its values are in the state format."""

from typing import Any, overload

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Key = int | Tensor
_Ints = NDArray[np.int64]  # on few values, NumPy takes a fraction of torch's time


def wrap(value: Key) -> Key:
    """Overflow an int the way an int64 tensor does."""
    return (value + 2**63) % 2**64 - 2**63 if isinstance(value, int) else value


def _fold(value: Key, bits: int) -> Key:
    return value ^ ((value >> bits) & ((1 << (64 - bits)) - 1))


@overload
def combine(*parts: int) -> int: ...
@overload
def combine(*parts: Key) -> Key: ...
def combine(*parts: Key) -> Key:
    """Hash a sequence of integers to a signed 64-bit key; tensors broadcast.

    Each part takes one SplitMix64 step, so `combine(a, b) == extend(combine(a), b)`.
    """
    key: Key = 0
    for part in parts:
        key = extend(key, part)
    return key


@overload
def extend(key: int, part: int) -> int: ...
@overload
def extend(key: Key, part: Tensor) -> Tensor: ...
@overload
def extend(key: Tensor, part: Key) -> Tensor: ...
@overload
def extend(key: Key, part: Key) -> Key: ...
@overload
def extend(key: int | _Ints, part: _Ints) -> _Ints: ...
def extend(key: Any, part: Any) -> Any:
    """The key of one more part after those that made `key`."""
    key = wrap(wrap(key) + wrap(wrap(part + 1) * wrap(0x9E3779B97F4A7C15)))
    key = wrap(_fold(key, 30) * wrap(0xBF58476D1CE4E5B9))
    key = wrap(_fold(key, 27) * wrap(0x94D049BB133111EB))
    return _fold(key, 31)
