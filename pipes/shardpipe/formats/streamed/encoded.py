"""Texts that stay where they were read, so that a shuffle neither copies nor touches them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self, final

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardpipe.core.block import Block, Ints, offsets_of

_LENGTH, _BUFFER = 0, 2  # in a view
_INLINE_BYTES = 12  # a text up to this long is in its view, which then names no buffer


@final
@dataclass(slots=True, eq=False)
class Encoded(Block):
    """The parts of an Arrow array of binary views, which Arrow cannot `take` from."""

    views: NDArray[np.int32]  # (rows, 4)
    buffers: list[pa.Buffer]

    @staticmethod
    def of(array: pa.Array) -> Encoded:
        """From strings or bytes with no null."""
        array = array.cast(pa.binary_view())
        _, views, *buffers = array.buffers()
        views = np.frombuffer(views, np.int32).reshape(-1, 4)
        return Encoded(views[array.offset :][: len(array)], buffers)

    @staticmethod
    def over(data: NDArray[np.uint8], borders: Ints) -> Encoded:
        parts = [None, pa.py_buffer(borders), pa.py_buffer(data)]
        return Encoded.of(pa.Array.from_buffers(pa.large_binary(), len(borders) - 1, parts))

    def __reduce__(self) -> tuple[Any, ...]:
        return Encoded.of, (self.gathered(),)

    def __len__(self) -> int:
        return len(self.views)

    def gathered(self) -> pa.LargeBinaryArray:
        """A copy, end to end. Other threads have the GIL while the bytes come from memory."""
        parts = [None, pa.py_buffer(self.views), *self.buffers]
        return pa.Array.from_buffers(pa.binary_view(), len(self), parts).cast(pa.large_binary())

    def rows(self) -> list[Any]:
        return self.gathered().to_pylist()  # type: ignore[no-any-return]

    def cut(self, start: int, stop: int) -> Block:
        return Encoded(self.views[start:stop], self.buffers)

    def take(self, index: Ints) -> Block:
        """A few rows are copied, or they would keep all the others in memory."""
        taken = Encoded(self.views.take(index, 0), self.buffers)
        return taken if len(taken) == len(self) else Encoded.of(taken.gathered())

    def nbytes(self) -> int:
        return int(self.views[:, _LENGTH].sum()) + 48 * len(self)

    @classmethod
    def joined(cls, blocks: Sequence[Self]) -> Block:
        views = np.concatenate([block.views for block in blocks])
        firsts = offsets_of(np.array([len(block.buffers) for block in blocks]))[:-1]
        apart = views[:, _LENGTH] > _INLINE_BYTES
        views[:, _BUFFER] += firsts.repeat(list(map(len, blocks))) * apart
        return Encoded(views, [buffer for block in blocks for buffer in block.buffers])
