"""Outputs on their way from a DataLoader's worker, through memory that is used again.

torch gives each tensor new shared memory and passes its descriptor over a socket, which takes a
millisecond and a page fault for every 4 kB. All else goes through a pipe, 64 kB at a time.
"""

from __future__ import annotations

import ctypes
import os
import pickle
import threading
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
from shardpipe.core.transfer import is_plain
from shardpipe.execution.processes.pickling import tensor_from

_CLOSE_ON_EXEC = 1
_LEAST, _MOST = 2**14, 2**25  # bytes in a parcel; copying more would hold up the receiver
_PIPED = 2**18  # where there are no parcels, a tensor up to this size is quicker by value
_FREE = bytes(16)


class _Parcel(NamedTuple):
    """Its place in the worker's file starts with `token` until the receiver has taken it."""

    path: str
    offset: int
    size: int
    token: bytes

    def take(self) -> NDArray[np.uint8]:
        token, data = bytearray(_FREE), buffers.empty((self.size,), np.uint8)
        file = os.open(self.path, os.O_RDWR)
        try:
            count = os.preadv(file, [token, data.data], self.offset)
            if bytes(token) != self.token or count != len(token) + self.size:
                raise OSError(f"a worker's output is no longer in {self.path}")
            os.pwrite(file, _FREE, self.offset)
        finally:
            os.close(file)
        return data


class _Depot:
    """One worker's file in memory. It has no name and nobody else keeps it open, so none leaks."""

    def __init__(self) -> None:
        # From libc, since conda's builds of Python leave it out of `os`.
        self._file = ctypes.CDLL(None).memfd_create(b"shardpipe", _CLOSE_ON_EXEC)
        self._end, self._lock = 0, threading.Lock()
        self._path = f"/proc/{os.getpid()}/fd/{self._file}"
        self._places = defaultdict[int, deque[int]](deque)  # by their size, the oldest first
        # The parent must be able to look into this process, as this one can into the parent.
        os.readlink(f"/proc/{os.getppid()}/exe")
        if not os.path.samestat(os.stat(self._path), os.fstat(self._file)):
            raise OSError("/proc is another namespace's")

    def put(self, data: bytes | memoryview) -> _Parcel:
        token, size = os.urandom(len(_FREE)), len(_FREE) + len(data)
        with self._lock:
            offset = self._place(1 << size.bit_length())  # unwritten pages take no memory
            if os.pwritev(self._file, [token, data], offset) < size:
                raise OSError("the file cannot grow")
        return _Parcel(self._path, offset, len(data), token)

    def _place(self, room: int) -> int:
        places = self._places[room]
        for _ in range(len(places)):
            places.rotate(-1)
            if os.pread(self._file, len(_FREE), places[-1]) == _FREE:
                return places[-1]
        places.append(self._end)
        self._end += room
        return places[-1]


@cache
def _depot(pid: int) -> _Depot | None:
    try:
        return _Depot()
    except (AttributeError, OSError):  # it takes Linux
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
