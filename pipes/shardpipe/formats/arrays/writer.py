"""NumPy's .npy files, and bare files of tokens."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from shardpipe.core.block import Block, Columns, Dense, Mixed, Ragged, part_order
from shardpipe.core.typed import numbers, typed
from shardpipe.formats.writing.sink import Sink, chosen


def _array(block: Block) -> NDArray[Any]:
    """(rows, ...) of a typed block. Dicts and tuples are records."""
    match block:
        case Dense():
            return numbers(block.tensor)
        case Columns():
            columns = {str(name): _array(column) for name, column in block.columns.items()}
            fields = [(name, array.dtype, array.shape[1:]) for name, array in columns.items()]
            records = np.empty(len(block), fields)
            for name, array in columns.items():
                records[name] = array
            return records
        case Ragged():
            if len(lengths := np.unique(np.diff(block.offsets))) > 1:
                raise ValueError(f"an array's rows have one length, got {lengths[:2]}; pad them")
            values = _array(block.values)
            return values.reshape(len(block), *lengths, *values.shape[1:])
        case Mixed():
            parts = list(map(_array, block.parts))
            for part in parts:
                _check_alike(parts[0], part)
            return np.concatenate(parts)[part_order(block.which)]
    arrays = list(map(_numeric, block.rows()))
    for array in arrays:
        _check_alike(arrays[0][None], array[None])
    return np.stack(arrays) if arrays else np.zeros(0, np.int64)


def _numeric(value: Any) -> NDArray[Any]:
    array = numbers(value) if isinstance(value, Tensor) else np.asanyarray(value)
    if array.dtype.kind not in "biufcmM" or np.ma.is_masked(array) or type(value) is int:
        raise TypeError(
            f"an array holds numbers of up to 64 bits, got {value!r:.60}; choose a column with "
            "column=, or convert it with map()"
        )
    return array


def _check_alike(first: NDArray[Any], other: NDArray[Any]) -> None:
    if (first.dtype, first.shape[1:]) != (other.dtype, other.shape[1:]):
        raise ValueError(
            f"an array's rows have one dtype and shape, got {first.dtype} {first.shape[1:]} and "
            f"{other.dtype} {other.shape[1:]}; make them alike with map(), or write .parquet"
        )


class Npy(Sink):
    def __init__(self, handle: BinaryIO, *, column: Hashable = None) -> None:
        super().__init__(handle)
        self._column, self._count = column, 0
        self._like: NDArray[Any] | None = None  # with no rows

    def encode(self, block: Block) -> NDArray[Any]:
        array = _array(typed(chosen(block, self._column)))
        if self._like is not None:
            _check_alike(self._like, array)
        return array

    def put(self, encoded: NDArray[Any]) -> None:
        if self._like is None:
            self._like = encoded[:0].copy()
            self.finish()
        self._count += len(encoded)
        self.handle.write(encoded.tobytes())

    def finish(self) -> None:
        """NumPy leaves room in the header for the count to grow."""
        like = np.zeros(0) if self._like is None else self._like
        header = np.lib.format.header_data_from_array_1_0(like)
        header.update(shape=(self._count, *like.shape[1:]), fortran_order=False)
        self.handle.seek(0)
        np.lib.format.write_array_header_1_0(self.handle, header)

    def agree(self, known: bytes) -> bytes:
        assert self._like is not None
        own = f"{self._like.dtype} {self._like.shape[1:]}"
        if known not in (b"", own.encode()):
            raise ValueError(f"this part's rows are {own}, and the others' {known.decode()}")
        return own.encode()


class Tokens(Sink):
    def __init__(
        self, handle: BinaryIO, *, column: Hashable = None, dtype: DTypeLike = "uint16"
    ) -> None:
        super().__init__(handle)
        self._column = column
        self._dtype: np.dtype[Any] = np.dtype(dtype)
        if self._dtype.kind not in "iu":
            raise ValueError(f'tokens need an integer dtype such as "uint32", got {dtype!r}')

    def encode(self, block: Block) -> bytes:
        return self._tokens(typed(chosen(block, self._column))).tobytes()

    def _tokens(self, block: Block) -> NDArray[Any]:
        if isinstance(block, Ragged):
            return self._tokens(block.values)
        if isinstance(block, Columns):
            if len(block.columns) > 1:
                names = list(block.columns)
                raise ValueError(f"a token file holds one of {names}; choose with column=")
            return self._tokens(*block.columns.values())
        if not isinstance(block, Dense) and len(block) > 1:
            rows = (typed(block.cut(i, i + 1)) for i in range(len(block)))
            return np.concatenate(list(map(self._tokens, rows)))
        tokens, limits = _array(block).ravel(), np.iinfo(self._dtype)
        if len(tokens) and tokens.dtype.kind not in "iu":
            raise TypeError(f"tokens are integers, got {tokens.dtype}")
        for end in (int(tokens.min()), int(tokens.max())) if len(tokens) else ():
            if not limits.min <= end <= limits.max:
                wider = "int64" if end < 0 or end >= 2**32 else "uint32"
                raise ValueError(f'token {end} does not fit {self._dtype}; pass dtype="{wider}"')
        return tokens.astype(self._dtype)
