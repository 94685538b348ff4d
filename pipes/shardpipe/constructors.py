"""The functions that start a Pipe."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

from shardpipe.errors import integer
from shardpipe.pipe import Pipe, nodes_of
from shardpipe.sources.iterable import FromIterable
from shardpipe.sources.memory import Arange, FromArrays, FromSequence, by_name
from shardpipe.stages.mix import mixed

T = TypeVar("T", covariant=True)


class Array(Protocol):
    """A tensor, a NumPy array, or one that is read on demand, such as zarr's or h5py's."""

    @property
    def shape(self) -> tuple[int, ...]: ...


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


def mix(
    pipes: Sequence[Pipe[T]] | Mapping[str, Pipe[T]],
    weights: Sequence[Any] | Mapping[Any, Any],
    *,
    seed: int = 0,
) -> Pipe[T]:
    """An endless blend of pipes, given as a list or by name, with counts that follow `weights`."""
    named = dict(pipes) if isinstance(pipes, Mapping) else dict(enumerate(pipes))
    return Pipe(
        mixed(dict(zip(named, nodes_of("mix", *named.values()), strict=True)), weights, seed)
    )
