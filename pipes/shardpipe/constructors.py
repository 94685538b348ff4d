"""The functions that start a Pipe."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Protocol, TypeVar

from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from shardpipe.errors import integer
from shardpipe.pipe import Pipe
from shardpipe.sources.fixed import ReadNpy, ReadTokens, npy_records, token_windows
from shardpipe.sources.iterable import FromIterable
from shardpipe.sources.memory import Arange, FromArrays, FromSequence, by_name
from shardpipe.stages.widen import Widen
from shardpipe.storage.paths import Paths

T = TypeVar("T", covariant=True)
Array = Tensor | NDArray[Any]


class Indexable(Protocol[T]):
    def __getitem__(self, index: int, /) -> T: ...


def arange(n: int) -> Pipe[int]:
    """The numbers from 0 to `n - 1`."""
    return Pipe(Arange((), integer(n, "arange(n)", 0)))


def from_sequence(sequence: Indexable[T]) -> Pipe[T]:
    """The items of anything with `len` and `[]`, such as a list or a torch Dataset."""
    if isinstance(sequence, Pipe):
        return Pipe(sequence._node)
    return Pipe(FromSequence((), sequence))


def from_iterable(iterable: Iterable[T]) -> Pipe[T]:
    """The items of any iterable, streamed. It must give the same items on every rank."""
    if isinstance(iterable, Pipe):
        return Pipe(iterable._node)
    return Pipe(FromIterable((), iterable))


def from_arrays(array: Array | None = None, /, **columns: Array) -> Pipe[Any]:
    """Slices of the first axis of one tensor or NumPy array, or dicts of them.

    >>> import torch
    >>> from_arrays(x=torch.eye(2), y=torch.tensor([5, 7]))[1]
    {'x': tensor([0., 1.]), 'y': 7}
    """
    return Pipe(FromArrays((), by_name("from_arrays", array, columns)))


def read_npy(path: Paths | None = None, **columns: Paths) -> Pipe[Any]:
    """Slices of the first axis of .npy files, read in place; or dicts of them, by column."""
    paths = by_name("read_npy", path, columns)
    return Pipe(ReadNpy((), {name: npy_records(each) for name, each in paths.items()}))


def read_tokens(
    path: Paths, length: int, dtype: DTypeLike = "uint16", stride: int | None = None
) -> Pipe[dict[str, Tensor]]:
    """Windows `{"input_ids": int64[length]}`, `stride` tokens apart, each within one file.

    `dtype` is that of bare files. One with an llm.c or .npy header states its own.
    """
    length = integer(length, "read_tokens(length)", 1)
    stride = length if stride is None else integer(stride, "read_tokens(stride)", 1)
    return Pipe(Widen((ReadTokens((), token_windows(path, length, dtype, stride)),), "input_ids"))
