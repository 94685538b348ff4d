"""Fields of one size inside records, read with no Python for each."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from shardpipe.core.block import Ints
from shardpipe.formats.records.spans import Records


def fields(records: Records, owners: Ints | slice, starts: Ints, dtype: DTypeLike) -> NDArray[Any]:
    """A copy of the value at each start, which lies whole inside record `owners[i]`."""
    item = np.dtype(dtype)
    data: Any
    if records.mapped and len(starts):
        data = records.mapped.gather(starts + records.shifts[owners], item.itemsize)
    else:
        data = bytearray().join(records.parts(owners, starts, starts + item.itemsize))
    return np.ndarray((len(starts), *item.shape), item.base, data)
