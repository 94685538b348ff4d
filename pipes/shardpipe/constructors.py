"""The functions that start a Pipe."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

from shardpipe.core.errors import integer
from shardpipe.core.protocols import Reading
from shardpipe.core.source import Source
from shardpipe.formats.custom.adapt import adapt
from shardpipe.formats.iterable import FromIterable
from shardpipe.formats.memory import Arange, FromArrays, FromSequence, by_name, by_position
from shardpipe.integrations.huggingface import find_shuffle_seeds
from shardpipe.pipe import Pipe, nodes_of
from shardpipe.stages.mixing.mix import build_mix

T = TypeVar("T", covariant=True)
F = TypeVar("F", bound=Callable[..., Iterable[Any]])


class Array(Protocol):
    """A tensor, a NumPy array, or one that is read on demand, such as zarr's or h5py's."""

    @property
    def shape(self) -> tuple[int, ...]: ...


class Indexable(Protocol[T]):
    def __getitem__(self, index: int, /) -> T: ...


def _refuse_table(caller: str, value: Any) -> None:
    """`[]` and `iter` give the columns of a DataFrame or of an Arrow table."""
    if hasattr(value, "itertuples") or hasattr(value, "itercolumns"):
        raise TypeError(
            f"{caller} would take the columns of a {type(value).__name__} for rows; use from_table"
        )


def arange(n: int) -> Pipe[int]:
    """The numbers from 0 to `n - 1`."""
    return Pipe(Reading((), Arange(integer(n, "arange(n)", 0))))


def from_sequence(sequence: Indexable[T]) -> Pipe[T]:
    """The items of anything with `len` and `[]`, such as a list or a torch Dataset."""
    if isinstance(sequence, Pipe):
        return Pipe(sequence._node)
    if isinstance(sequence, Mapping) and sequence.keys() != set(range(len(sequence))):
        raise TypeError(
            "from_sequence would look up 0, 1, ... in this mapping, which has other keys; "
            "pass list(mapping.values()), or from_arrays(**mapping) if they are columns"
        )
    _refuse_table("from_sequence", sequence)
    series: Any = sequence
    items = series.reset_index(drop=True) if hasattr(series, "iloc") else sequence
    return Pipe(Reading((), FromSequence(items)))


def from_iterable(iterable: Iterable[T]) -> Pipe[T]:
    """The items of any iterable, streamed. It must give the same items on every rank."""
    if isinstance(iterable, Pipe):
        return Pipe(iterable._node)
    _refuse_table("from_iterable", iterable)
    return Pipe(FromIterable((), iterable, shuffle_seeds=find_shuffle_seeds(iterable)))


def from_arrays(array: Array | None = None, /, **columns: Array) -> Pipe[Any]:
    """Slices of the first axis of one tensor or NumPy array, or dicts of them.

    >>> import torch
    >>> from_arrays(x=torch.eye(2), y=torch.tensor([5, 7]))[1]
    {'x': tensor([0., 1.]), 'y': 7}
    """
    _refuse_table("from_arrays", array)
    arrays = by_name("from_arrays", array, columns)
    return Pipe(Reading((), FromArrays({name: by_position(own) for name, own in arrays.items()})))


def from_source(source: Source) -> Pipe[dict[str, Any]]:
    """The rows of an object with `__len__()` and `read(rows)`, which returns columns.

    >>> class Squares:
    ...     def __len__(self):
    ...         return 10
    ...
    ...     def read(self, rows):
    ...         return {"n": rows, "square": rows**2}
    >>> from_source(Squares())[3]
    {'n': 3, 'square': 9}
    """
    return Pipe(Reading((), adapt(source)))


def mix(
    pipes: Sequence[Pipe[T]] | Mapping[str, Pipe[T]],
    weights: Sequence[Any] | Mapping[Any, Any] | None = None,
    *,
    by: str | None = None,
    max_epochs: float | Mapping[Any, float] | None = None,
    seed: int = 0,
) -> Pipe[T]:
    """A blend of pipes, given as a list or by name, with counts that follow `weights`.

    Those are shares of the rows, or of the items in the column `by`; by default the sizes.
    It is endless, unless all sources have `max_epochs`.

    >>> sorted(mix([from_sequence("ab"), from_sequence("C")], max_epochs=2))
    ['C', 'C', 'a', 'a', 'b', 'b']
    """
    named = dict(pipes) if isinstance(pipes, Mapping) else dict(enumerate(pipes))
    nodes = dict(zip(named, nodes_of("mix", *named.values()), strict=True))
    return Pipe(build_mix(nodes, weights, seed, by, max_epochs))


def IterableWrapper(iterable: Iterable[T], deepcopy: bool = True) -> Pipe[T]:
    """DataPipes' name for a source. With `deepcopy`, stages may change a list's items in place."""
    if not isinstance(iterable, list | tuple | range):
        return from_iterable(iterable)
    pipe: Pipe[T] = from_sequence(iterable)
    return pipe.map(copy.deepcopy) if deepcopy and not isinstance(iterable, range) else pipe


def functional(name: str) -> Callable[[F], F]:
    """Make a function from an iterable to an iterable, or a DataPipe's class, a method of Pipe."""
    if not isinstance(name, str) or not name.isidentifier():
        raise TypeError(f'functional takes a name, as in @sp.functional("twice"); got {name!r}')
    if hasattr(Pipe, name) and not hasattr(getattr(Pipe, name), "added"):
        raise ValueError(f"Pipe already has a method {name!r}; choose another name")

    def add(fn: F) -> F:
        def method(self: Pipe[Any], /, *args: Any, **kwargs: Any) -> Pipe[Any]:
            def stage(rows: Iterable[Any]) -> Any:
                return fn(rows, *args, **kwargs)

            stage.__name__ = name
            return self.transform(stage)

        method.__name__, method.__doc__ = name, fn.__doc__
        vars(method)["added"] = True
        setattr(Pipe, name, method)
        return fn

    return add
