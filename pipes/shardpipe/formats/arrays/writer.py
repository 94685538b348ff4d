"""NumPy's .npy files, bare files of tokens, and Megatron's pairs."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from shardpipe.core.block import Block, Columns, Dense, Ints, Mixed, Ragged, offsets_of, part_order
from shardpipe.core.blocks.typed import numbers, typed
from shardpipe.formats.records.megatron import DTYPES, HEADER, MAGIC
from shardpipe.formats.writing.sink import Sink, chosen

_WIDENED_TOKENS = 2**22  # at a time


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


def _holds(dtype: DTypeLike, token: int) -> bool:
    limits = np.iinfo(np.dtype(dtype).name)
    return limits.min <= token <= limits.max


class Tokens(Sink):
    _wider: tuple[str, ...] = ("uint32",)

    def __init__(
        self, handle: BinaryIO, *, column: Hashable = None, dtype: DTypeLike = "uint16"
    ) -> None:
        super().__init__(handle)
        self._column = column
        self._dtype: np.dtype[Any] = np.dtype(dtype)
        if self._dtype.kind not in "iu":
            raise ValueError(f'tokens need an integer dtype such as "uint32", got {dtype!r}')

    def encode(self, block: Block) -> Any:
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
        tokens = _array(block).ravel()
        if len(tokens) and tokens.dtype.kind not in "iu":
            raise TypeError(f"tokens are integers, got {tokens.dtype}")
        for end in (int(tokens.min()), int(tokens.max())) if len(tokens) else ():
            if not _holds(self._dtype, end):
                wider = next((own for own in self._wider if _holds(own, end)), "int64")
                raise ValueError(f'token {end} does not fit {self._dtype}; pass dtype="{wider}"')
        return tokens.astype(self._dtype)


class Megatron(Tokens):
    """Each row is a document of one sequence. With no `dtype`, it is uint16 unless int32 is due."""

    companions, _wider = (".bin",), ("int32",)

    def __init__(
        self, index: BinaryIO, tokens: BinaryIO, *, column: Hashable = None, dtype: Any = None
    ) -> None:
        super().__init__(tokens, column=column, dtype="int32" if dtype is None else dtype)
        self._codes = {np.dtype(own): code for code, own in DTYPES.items()}
        if self._dtype not in self._codes:
            known = ", ".join(own.name for own in self._codes)
            raise ValueError(f"Megatron's tokens are one of {known}, got {dtype!r}")
        self._index, self._lengths = index, [np.zeros(0, "<i4")]
        self._stored = np.dtype("uint16") if dtype is None else self._dtype

    def encode(self, block: Block) -> tuple[NDArray[Any], Ints]:
        block = typed(chosen(block, self._column))
        return self._tokens(block), self._measure(block)

    def _measure(self, block: Block) -> Ints:
        match block:
            case Columns():  # which has one column, or `_tokens` would have raised
                return self._measure(*block.columns.values())
            case Mixed():
                return np.concatenate(list(map(self._measure, block.parts)))[
                    part_order(block.which)
                ]
            case Ragged():
                return np.diff(offsets_of(self._measure(block.values))[block.offsets])
            case Dense():
                return np.full(len(block), block.tensor.shape[1:].numel())
        return np.array([np.size(row) for row in block.rows()], np.int64)

    def put(self, encoded: tuple[NDArray[Any], Ints]) -> None:
        tokens, lengths = encoded
        if not np.array_equal(stored := tokens.astype(self._stored), tokens):
            self._widen()
            stored = tokens
        self.handle.write(stored.data)
        self._lengths.append(lengths.astype("<i4"))

    def _widen(self) -> None:
        """Rewrite the tokens so far in place, from the last to the first."""
        count = self.handle.tell() // 2
        for start in reversed(range(0, count, _WIDENED_TOKENS)):
            self.handle.seek(2 * start)
            data = self.handle.read(2 * min(_WIDENED_TOKENS, count - start))
            self.handle.seek(4 * start)
            self.handle.write(np.frombuffer(data, self._stored).astype(self._dtype).data)
        self.handle.seek(4 * count)
        self._stored = self._dtype

    def finish(self) -> None:
        lengths = np.concatenate(self._lengths)
        count, starts = len(lengths), offsets_of(lengths)[:-1] * self._stored.itemsize
        self._index.write(HEADER.pack(MAGIC, 1, self._codes[self._stored], count, count + 1))
        self._index.writelines(own.data for own in (lengths, starts, np.arange(count + 1)))
