"""Turning columns of numbers into records and back. A tile of rows stays in the cache meanwhile."""

from typing import Any

import numpy as np
from numba import carray  # type: ignore[attr-defined]
from numba.extending import register_jitable
from numpy.typing import NDArray

from shardpipe.kernels.compiling import kernel
from shardpipe.kernels.memory import LINE_BYTES, pointer_at, prefetch

Ints = NDArray[np.int64]
_TILE = 64


@register_jitable(inline="always")
def _move(column: int, records: Ints, field: int, dtype: type, into_records: bool) -> None:
    values: Any = carray(pointer_at(column), len(records), dtype)
    if into_records:
        for row in range(len(records)):
            carray(pointer_at(records[row] + field), 1, dtype)[0] = values[row]
    else:
        for row in range(len(records)):
            values[row] = carray(pointer_at(records[row] + field), 1, dtype)[0]


@kernel
def transpose(columns: Ints, sizes: Ints, records: Ints, into_records: bool) -> None:
    """Copy between the columns and records at these addresses. An item has its column's size."""
    width, share = sizes.sum(), _TILE // len(sizes) + 1
    for low in range(0, len(records), _TILE):
        tile, coming, field = records[low : low + _TILE], records[low + _TILE :][:_TILE], 0
        for number, size in enumerate(sizes):
            for record in coming[number * share : (number + 1) * share]:
                for offset in range(0, width + LINE_BYTES - 1, LINE_BYTES):
                    prefetch(record + min(offset, width - 1))
            column = columns[number] + low * size
            for offset in range(0, _TILE * size * into_records, LINE_BYTES):
                prefetch(column + _TILE * size + offset)  # a CPU follows fewer streams by itself
            if size == 4:
                _move(column, tile, field, np.uint32, into_records)
            elif size == 8:
                _move(column, tile, field, np.uint64, into_records)
            elif size == 2:
                _move(column, tile, field, np.uint16, into_records)
            else:
                _move(column, tile, field, np.uint8, into_records)
            field += size


@kernel
def take(arrays: Ints, which: Ints, rows: Ints, result: NDArray[Any]) -> None:
    """Item `rows[i]` of the array at the address `arrays[which[i]]`, for each i."""
    if len(arrays) == 1:  # with so few instructions, twice as many cache misses overlap
        values = carray(pointer_at(arrays[0]), 1, result.dtype)
        for i in range(len(result)):
            result[i] = values[np.uint64(rows[i])]
        return
    for i in range(len(result)):
        values = carray(pointer_at(arrays[np.uint64(which[i])]), 1, result.dtype)
        result[i] = values[np.uint64(rows[i])]
