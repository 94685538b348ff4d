"""Outputs on their way from a DataLoader's worker, through memory that is used again.

torch gives each tensor new shared memory and passes its descriptor over a socket, which takes a
millisecond and a page fault for every 4 kB. All else goes through a pipe, 64 kB at a time.
"""

from __future__ import annotations

import fcntl
import mmap
import os
import pickle
import threading
import weakref
from collections import defaultdict, deque
from contextlib import suppress
from functools import cache
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from shardpipe.core import buffers
from shardpipe.core.blocks.typed import bytes_of
from shardpipe.core.memory_file import open_memory
from shardpipe.core.transfer import is_plain
from shardpipe.execution.processes.pickling import tensor_from

_LEAST, _MOST = 2**14, 2**30  # bytes in a parcel
_LARGE = 2**22  # from here on it has a file of its own, which the receiver maps
_PIPED = 2**18  # where there are no parcels, a tensor up to this size is quicker by value
_FREE = bytes(64)  # as long as a cache line, so that the data after it is aligned
_MOST_MAPPED = 16  # each costs both sides a descriptor, so any more are copied
_mapped = weakref.WeakSet[mmap.mmap]()


class _Parcel(NamedTuple):
    """Its place in the worker's file starts with `token` until the receiver has taken it."""

    path: str
    offset: int
    size: int
    token: bytes

    def take(self) -> NDArray[np.uint8]:
        file = os.open(self.path, os.O_RDWR)
        try:
            if os.pread(file, len(_FREE), self.offset) != self.token:
                raise OSError(f"a worker's output is no longer in {self.path}")
            if self.size >= _LARGE and len(_mapped) < _MOST_MAPPED:
                # The lock lasts until nobody has the mapping, not even the child of a fork.
                fcntl.flock(file, fcntl.LOCK_SH)
                _mapped.add(memory := mmap.mmap(file, len(_FREE) + self.size))
                data = np.frombuffer(memory, np.uint8, offset=len(_FREE))
            else:
                data = buffers.empty((self.size,), np.uint8)
                os.preadv(file, [data.data], self.offset + len(_FREE))
            os.pwrite(file, _FREE, self.offset)
        finally:
            os.close(file)
        return data


class _Depot:
    """One worker's files in memory. They have no names, so none leaks."""

    def __init__(self) -> None:
        # The parent must be able to look into this process, as this one can into the parent.
        os.readlink(f"/proc/{os.getppid()}/exe")
        self._common, self._end, self._lock = open_memory(), 0, threading.Lock()
        self._folder = f"/proc/{os.getpid()}/fd"
        self._places = defaultdict[int, deque[tuple[int, int]]](deque)  # by their size
        self._views: dict[int, NDArray[np.uint8]] = {}
        if not os.path.samestat(os.stat(f"{self._folder}/{self._common}"), os.fstat(self._common)):
            raise OSError("/proc is another namespace's")

    def put(self, data: bytes | memoryview) -> _Parcel:
        token = os.urandom(len(_FREE))
        with self._lock:
            file, offset = self._place(1 << len(data).bit_length())
            if len(data) >= _LARGE and os.fstat(file).st_size >= (size := len(token) + len(data)):
                # Through a mapping that stays, a copy takes a third of the time.
                if len(self._views.get(file, b"")) < size:
                    self._views[file] = np.frombuffer(mmap.mmap(file, size), np.uint8)
                self._views[file][len(token) : size] = np.frombuffer(data, np.uint8)
            elif os.pwrite(file, data, offset + len(token)) < len(data):
                raise OSError("the file cannot grow")
            os.pwrite(file, token, offset)
        return _Parcel(f"{self._folder}/{file}", offset, len(data), token)

    def _place(self, room: int) -> tuple[int, int]:
        """A file and an offset. Room that is never written takes no memory."""
        places = self._places[room]
        for _ in range(len(places)):
            places.rotate(-1)  # the oldest first
            file, offset = places[-1]
            if not any(os.pread(file, len(_FREE), offset)):
                with suppress(BlockingIOError):
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    fcntl.flock(file, fcntl.LOCK_UN)
                    return file, offset
        if room > _LARGE:
            places.append((open_memory(), 0))
        else:
            places.append((self._common, self._end))
            self._end += len(_FREE) + room
        return places[-1]


@cache
def _depot(pid: int) -> _Depot | None:
    try:
        return _Depot()
    except OSError:  # it takes Linux
        return None


def _parcel(data: bytes | memoryview) -> _Parcel | None:
    depot = _depot(os.getpid()) if _LEAST <= len(data) <= _MOST else None
    with suppress(OSError):  # raised while a queue pickles, it would hang the loader
        return depot.put(data) if depot else None
    return None


def _reduced_tensor(tensor: Tensor) -> Any:
    if is_plain(tensor) and tensor.numel() and tensor.is_contiguous() and not tensor.is_shared():
        data, form = bytes_of(tensor), (tensor.dtype, tuple(tensor.shape))
        if parcel := _parcel(data):
            return _taken_tensor, (parcel, *form)
        if len(data) <= _PIPED:
            return tensor_from, (bytearray(data), *form)
    return reduce_tensor(tensor)


def _taken_tensor(parcel: _Parcel, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    return tensor_from(parcel.take(), dtype, shape)


class _Texts(list[Any]):
    """A list of str or bytes. It arrives as a plain list."""


def _reduced_texts(texts: _Texts) -> Any:
    data = ForkingPickler.dumps(list(texts), 5)
    return (
        (_taken_texts, (parcel,)) if (parcel := _parcel(data)) else (pickle.loads, (bytes(data),))
    )


def _taken_texts(parcel: _Parcel) -> Any:
    return pickle.loads(parcel.take().data)


def send_by_parcel() -> None:
    """For a DataLoader's worker."""
    ForkingPickler.register(Tensor, _reduced_tensor)
    ForkingPickler.register(_Texts, _reduced_texts)


def marked(output: Any) -> Any:
    """The output, with its long lists of text set apart to go by parcel."""
    if type(output) is dict:
        return {name: marked(value) for name, value in output.items()}
    if type(output) is list and output and type(output[0]) in (str, bytes):
        alike = set(map(type, output)) <= {str, bytes}
        return _Texts(output) if alike and sum(map(len, output)) >= _LEAST else output
    return output
