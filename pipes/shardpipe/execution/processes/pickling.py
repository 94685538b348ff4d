"""Carrying plans, tasks and their outcomes to other processes."""

from __future__ import annotations

import io
import pickle
import sys
import traceback
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.context import get_spawning_popen
from multiprocessing.heap import Arena
from multiprocessing.reduction import ForkingPickler
from typing import Any, NoReturn

import cloudpickle
import torch
from torch import Tensor

from shardpipe.core.blocks.typed import bytes_of
from shardpipe.core.node import Node
from shardpipe.core.transfer import is_plain
from shardpipe.execution.task import Failure


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Takes lambdas. A script's own classes go by name, so that they stay the same classes."""

    def reducer_override(self, value: Any) -> Any:
        main = sys.modules["__main__"]
        own = isinstance(value, type) and getattr(main, value.__qualname__, None) is value
        if own and (hasattr(main, "__file__") or not get_spawning_popen()):
            return NotImplemented
        return super().reducer_override(value)


class _PlanPickler(_Pickler):
    def __init__(self, file: io.BytesIO, without_streams: bool) -> None:
        if get_spawning_popen():  # tensors go to shared memory, as a DataLoader sends them
            self.dispatch_table = ChainMap(ForkingPickler(file).dispatch_table, self.dispatch_table)  # type: ignore[has-type]
        super().__init__(file)
        self._without_streams = without_streams
        self.shared: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        if get_spawning_popen() and isinstance(value, torch.UntypedStorage | Arena):
            # Left to the outer pickler: pipes may share one, whose descriptor can go only once.
            self.shared.append(value)
            return _shared, (len(self.shared) - 1,)
        if self._without_streams and isinstance(value, Node) and value.traits.streams:
            return type(None), ()
        return super().reducer_override(value)


def _shared(number: int) -> Any:
    raise NotImplementedError  # `_plan` puts its own in this one's place


def _plan(data: bytes, shared: list[Any]) -> Any:
    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            found = super().find_class(module, name)
            return shared.__getitem__ if found is _shared else found

    return Unpickler(io.BytesIO(data)).load()


class Portable:
    """Pickles `value` with its lambdas, and unpickles as `value` itself.

    A pool's process runs no streamed node, so `without_streams` leaves their iterators behind.
    """

    def __init__(self, value: Any, without_streams: bool = False) -> None:
        self.value, self._without_streams = value, without_streams

    def __reduce__(self) -> tuple[Any, ...]:
        pickler = _PlanPickler(file := io.BytesIO(), self._without_streams)
        pickler.dump(self.value)
        return _plan, (file.getvalue(), pickler.shared)


class _MessagePickler(_Pickler):
    def __init__(
        self, file: io.BytesIO, numbers: Mapping[int, int], on_buffer: Callable[[Any], bool]
    ) -> None:
        super().__init__(file, protocol=5, buffer_callback=on_buffer)
        self._numbers = numbers

    def reducer_override(self, value: Any) -> Any:
        # torch would send all of the storage that a slice views, and slowly.
        if is_plain(value) and value.numel():
            data = pickle.PickleBuffer(bytes_of(value))
            return tensor_from, (data, value.dtype, tuple(value.shape))
        elif isinstance(value, Node):
            return _node, (self._numbers[id(value)],)
        elif isinstance(value, type) and "<locals>" in value.__qualname__:
            mark = id(value), value.__name__
            return _local_class, (value.__base__, mark, cloudpickle.dumps(value))
        elif isinstance(value, Future):  # of a pool further upstream
            return _finished, (value.result(),)
        elif isinstance(value, Failure):
            return Failure, (_sendable(value.error), *value[1:])
        elif isinstance(value, io.BytesIO | io.StringIO):
            return NotImplemented
        elif isinstance(value, Iterator) and hasattr(value, "close"):  # a generator or a file
            items: list[Any] = []
            try:
                items.extend(value)
            except Exception as error:
                return _Failing, (items, _sendable(error))
            return _as_file(value, items) or (iter, (items,))
        return super().reducer_override(value)


NODES: list[Node] = []  # in a pool's process, the nodes that its tasks name by number


def _node(number: int) -> Node:
    return NODES[number]


def _local_class(base: type, mark: tuple[int, str], copy: bytes) -> Any:
    """A class has one address on both sides of a fork. Its copy would not be the same class."""
    known: list[type] = type.__subclasses__(base)
    return next((k for k in known if (id(k), k.__name__) == mark), None) or pickle.loads(copy)


def _finished(result: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future


def tensor_from(data: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    return torch.frombuffer(data, dtype=dtype).view(shape)


def _as_file(file: Any, lines: list[Any]) -> Any:
    """How to make a file in memory that gives what this one gave, by line or whole."""
    if not (hasattr(file, "readline") and set(map(type, lines)) <= {bytes, str}):
        return None
    whole = (lines[0][:0] if lines else file.read(0)).join(lines)
    if isinstance(whole, bytes):
        return (io.BytesIO, (whole,)) if list(io.BytesIO(whole)) == lines else None
    ways = [(io.StringIO, (whole, newline)) for newline in ("\n", "")]
    return next((way for way in ways if list(io.StringIO(*way[1])) == lines), None)


@dataclass
class _Failing:
    """What a generator or a file gave before its error."""

    items: list[Any]
    error: Exception

    def __iter__(self) -> Iterator[Any]:
        yield from self.items
        raise self.error

    def read(self, size: int = -1) -> NoReturn:
        raise self.error


def _sendable(error: Exception) -> Any:
    if error.__traceback__:  # neither that nor the cause is pickled
        report = "".join(traceback.format_exception(error))
        error.add_note(f"  raised in a prefetch process:\n{report.rstrip()}")
    with suppress(Exception):  # its __init__ may take other arguments than it passes on
        if pickle.loads(cloudpickle.dumps(error)).args == error.args:
            return error
    return _Rebuilt(error)


def _or_repr(value: Any) -> Any:
    try:
        pickle.loads(cloudpickle.dumps(value))
    except Exception:
        return repr(value)
    return value


class _Rebuilt:
    def __init__(self, error: Exception) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        fields = {name: _or_repr(value) for name, value in vars(self._error).items()}
        return _error, (type(self._error), tuple(map(_or_repr, self._error.args)), fields)


def _error(kind: type[Exception], args: tuple[Any, ...], fields: dict[str, Any]) -> Exception:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(fields)
    return error


def dumps(message: Any, nodes: Mapping[int, int]) -> list[Any]:
    """A pickle, then the large buffers that it leaves out. `nodes` has their numbers by id."""
    buffers: list[Any] = []

    def on_buffer(buffer: pickle.PickleBuffer) -> bool:
        if not (inline := buffer.raw().nbytes < 2**14):
            buffers.append(buffer.raw())
        return inline

    _MessagePickler(file := io.BytesIO(), nodes, on_buffer).dump(message)
    return [file.getvalue(), *buffers]


def loads(parts: Sequence[Any]) -> Any:
    return pickle.loads(parts[0], buffers=parts[1:])
