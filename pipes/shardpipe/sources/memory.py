"""Sources whose rows are already in the process."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardpipe.block import Block, Columns, Dense, Objects
from shardpipe.errors import each
from shardpipe.node import Node, Size, Work, stage


@stage
class Arange(Node):
    n: int

    def __post_init__(self) -> None:
        if self.n > 2**62:
            raise ValueError(f"arange takes up to 2**62 rows, got {self.n}")

    @property
    def identity(self) -> str:
        return f"arange({self.n})"

    def length(self, *sizes: Size) -> Size:
        return self.n

    def apply(self, blocks: Sequence[Block], work: Work) -> Block:
        # A copy, because users may write to a batch while other stages still need the positions.
        return Dense(work.at.positions.clone())


@stage
class FromSequence(Node):
    items: Any

    def __post_init__(self) -> None:
        if not hasattr(self.items, "__len__") or not hasattr(self.items, "__getitem__"):
            raise TypeError(
                f"from_sequence needs len() and [], which a {type(self.items).__name__} lacks; "
                "use from_iterable"
            )

    @property
    def identity(self) -> str:
        return f"from_sequence({self.size} items)"

    @property
    def calls_user(self) -> bool:
        return type(self.items) not in (list, tuple, range)

    def length(self, *sizes: Size) -> Size:
        return len(self.items)

    def apply(self, blocks: Sequence[Block], work: Work) -> Block:
        if (
            type(span := self.items) is range
            and max(map(abs, (span.start, span.stop, span.step))) < 2**62
        ):
            return Dense(work.at.positions * span.step + span.start)
        rows = work.at.positions.tolist()
        if fetch := getattr(self.items, "__getitems__", None):
            # torch's way to fetch many at once. If it fails, one at a time finds the row.
            with suppress(Exception):
                if isinstance(items := fetch(rows), list) and len(items) == len(rows):
                    return Objects(items)
        return Objects(each(self.items.__getitem__, rows))


@stage
class FromArrays(Node):
    """`arrays` has the one key None if rows are bare."""

    arrays: Mapping[str | None, Tensor | NDArray[Any]]

    def __post_init__(self) -> None:
        for name, array in self.arrays.items():
            what = "the array" if name is None else f"column {name!r}"
            if not isinstance(array, Tensor | np.ndarray):
                raise TypeError(
                    f"{what} must be a tensor or a NumPy array, got a {type(array).__name__}; "
                    "convert it, or use from_sequence"
                )
            if isinstance(array, Tensor) and array.layout != torch.strided:
                raise TypeError(f"{what} is {array.layout}; use to_dense(), or from_sequence")
            if not array.ndim:
                raise ValueError(f"{what} has no axis of rows")
        common_length("from_arrays", {name: len(array) for name, array in self.arrays.items()})

    @property
    def identity(self) -> str:
        return f"from_arrays({self.size} rows)"

    def length(self, *sizes: Size) -> Size:
        return len(next(iter(self.arrays.values())))

    def apply(self, blocks: Sequence[Block], work: Work) -> Block:
        rows = work.at.positions
        return named({name: _gather(array, rows) for name, array in self.arrays.items()})


def _gather(array: Tensor | NDArray[Any], rows: Tensor) -> Block:
    if isinstance(array, Tensor):
        rows = rows.to(array.device)
        return Dense(array.index_select(0, rows) if array.ndim > 1 else array[rows])
    # `take` is the faster, but would first copy all of an array that is not contiguous.
    packed = array.flags.c_contiguous and array.flags.aligned
    return block_of(array.take(rows.numpy(), 0) if packed else array[rows.numpy()])


def block_of(array: NDArray[Any]) -> Block:
    """The rows of an array that nobody else holds: tensors where torch has the dtype."""
    if array.dtype.names:
        return Columns({name: block_of(array[name].copy()) for name in array.dtype.names})
    if isinstance(array, np.ma.MaskedArray):
        return Objects(array.tolist())
    if array.dtype.kind in "biufc" and array.dtype.char not in "gG":
        # Named by its size, because torch knows only one of the two C types that are uint64.
        native = np.dtype(f"{array.dtype.kind}{array.dtype.itemsize}")
        return Dense(torch.from_numpy(np.ascontiguousarray(array, native).view(native)))
    return Objects(array.tolist() if array.dtype.kind in "OSTU" else list(array))


def named(blocks: dict[str | None, Block]) -> Block:
    return blocks[None] if None in blocks else Columns(blocks)


def by_name(caller: str, bare: Any, columns: dict[str, Any]) -> dict[str | None, Any]:
    """The arguments of a source that takes one value, or several by keyword."""
    if (bare is None) == (not columns):
        raise TypeError(f"{caller} takes either one value or named columns, as in x=..., y=...")
    return {None: bare} if bare is not None else dict(columns.items())


def common_length(caller: str, lengths: Mapping[str | None, int]) -> None:
    if len(set(lengths.values())) > 1:
        raise ValueError(f"{caller} needs columns of one length, got {dict(lengths)}")
