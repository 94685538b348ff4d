"""`Transform`: the base class of one-to-one work on a block of rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardpipe.index.hashing import extend


class Transform:
    """Work on many rows at once, for `Pipe.apply`. A subclass defines `__call__`.

    It is called with one column for each `input_col`, and with `seeds=`, an int64 NumPy array with
    one seed for each row. It returns one column of as many rows, or a tuple of columns. A row's
    result must depend on that row and its seed alone, and the columns must be left unchanged.
    `shardpipe.testing.check_transform` tests all that.

    >>> import shardpipe as sp
    >>> class Double(sp.Transform):
    ...     def __call__(self, values, seeds):
    ...         return values * 2
    >>> list(sp.arange(4).apply(Double()))
    [0, 2, 4, 6]
    """

    # "python" holds the GIL, "nogil" releases it, and "device" can run where `to` moves the data.
    cost: Literal["python", "nogil", "device"] = "python"
    # Whether every column must be one tensor. Rows of different shapes then come in separate calls.
    stacked: bool = False
    # Whether it uses its seeds. One that does not gets zeros, and changes no later stage's draws.
    random: bool = True

    __call__: Callable[..., Any]

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"  # with no address, which would reach the names of caches

    @staticmethod
    def uniform(seeds: NDArray[np.int64], count: int) -> Tensor:
        """(rows, count) float64 draws from [0, 1), on the CPU. Each row's come from its seed."""
        bits = extend(np.asarray(seeds, np.int64)[:, None], np.arange(count))
        return torch.from_numpy((bits & (2**53 - 1)) / 2**53)
