"""Making a pass's next chunks on the shared pool, while the training loop takes its step."""

from __future__ import annotations

import os
import threading
import weakref
from collections import deque
from collections.abc import Generator
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass, replace
from time import perf_counter

from shardpipe.core.block import Objects
from shardpipe.core.chunk import Chunk
from shardpipe.core.cuda import on_default_stream
from shardpipe.execution.cores import COMPUTE, single_threaded
from shardpipe.execution.read_ahead import has_room, leave_budget
from shardpipe.execution.threads import Call, Threads
from shardpipe.plan.topology import nested

_LEAST_AWAY, _LEAST_STEP = 1e-3, 1e-4  # seconds
_MARGIN = 2
_MOST_BUILT = 2**11  # tensors, lists and dicts; more would set off full collections


@dataclass
class Timing:
    """What is known of the loop and the pipe, in seconds. It decides no output."""

    step: float = 0  # that the loop spends on an output; 0 if it leaves no time to work in
    total: float = 0  # of all such steps
    worst: float = 0  # that a chunk has taken to make


class Overlap:
    """The same chunks. The queue is as long as the slowest chunk so far needs, within the budget.

    A loop that does next to nothing makes the chunks itself: a thread would only take its GIL.
    """

    def __init__(self, chunks: Generator[Chunk, None, None], timing: Timing) -> None:
        self._chunks, self.timing, self._pid = chunks, timing, os.getpid()
        self._threads, self._lock, self._call_nested = Threads(COMPUTE), threading.Lock(), nested()
        self._ready: deque[tuple[Chunk, int, int]] = deque()  # with their outputs and bytes
        self._making: Call[None] | None = None
        self._latest = 0.0  # seconds that the last chunk took
        self.made = self.outputs = self.nbytes = 0  # the last two are in the queue
        self.ended = False
        self.error: BaseException | None = None
        weakref.finalize(self, _leave, id(self))

    def __iter__(self) -> Generator[Chunk, None, None]:
        try:
            while chunk := self._take():
                left, count = perf_counter(), len(chunk)
                yield chunk
                del chunk  # as in `StreamRunner`
                away = perf_counter() - left
                works = away > max(_LEAST_AWAY, min(self._latest, count * _LEAST_STEP))
                self.timing.step = away / count if works and on_default_stream() else 0
                self.timing.total += self.timing.step * count
        finally:
            self.close()

    def top_up(self) -> None:
        timing = self.timing
        with self._lock:
            # A loop that launches kernels is slowed far more by a busy core than by the GIL.
            COMPUTE.spare_core(id(self), bool(timing.step and self._ready))
            if self._making or self.ended or not timing.step:
                return
            short = len(self._ready) < 2 or self.outputs * timing.step < _MARGIN * timing.worst
            if (has_room(self, self.nbytes) and short) or not self._ready:
                with suppress(CancelledError):
                    self._making = self._threads.submit(self._make)

    def close(self) -> None:
        """It takes no lock, since the collector may call it."""
        self._threads.shutdown(wait=os.getpid() == self._pid)
        with suppress(ValueError):  # a thread is stuck inside it, and will drop it
            self._chunks.close()
        self._ready.clear()
        self.outputs = self.nbytes = 0
        _leave(id(self))

    def _take(self) -> Chunk | None:
        while True:
            with self._lock:
                if self._ready:
                    chunk, count, nbytes = self._ready.popleft()
                    self.outputs, self.nbytes = self.outputs - count, self.nbytes - nbytes
                    break
                if self.ended:
                    self._raise_error()
                    return None
                making = self._making
            # With none in the making, only this thread could begin one.
            if making:
                making.get()
            else:
                self._make()
        self.top_up()
        return chunk

    def _raise_error(self) -> None:
        try:
            if self.error:
                raise self.error
        finally:
            self.error = None  # its traceback holds this object

    def _make(self) -> None:
        start, chunk, nbytes = perf_counter(), None, 0
        try:
            with single_threaded(), COMPUTE.joined():
                chunk = self._call_nested(next, self._chunks, None)
            if self.timing.step and chunk:
                nbytes = chunk.block.weight()
                if 0 < chunk.block.containers() <= _MOST_BUILT:
                    chunk = replace(chunk, block=Objects(chunk.block.rows()))
        except BaseException as error:
            chunk, self.error = None, error
        self._latest = perf_counter() - start
        self.timing.worst = max(self.timing.worst, self._latest)
        with self._lock:
            if chunk is not None:
                self._ready.append((chunk, count := len(chunk), nbytes))
                self.made, self.outputs = self.made + count, self.outputs + count
                self.nbytes += nbytes
            self._making, self.ended = None, chunk is None
        self.top_up()


def _leave(key: int) -> None:
    leave_budget(key)
    COMPUTE.spare_core(key, False)
