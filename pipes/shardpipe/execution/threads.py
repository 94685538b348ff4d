"""Pools of threads that may be stuck in a request, and so hold up neither Ctrl-C nor the exit.

A `ThreadPoolExecutor` joins its threads at exit, and deadlocks when its calls wait for each other.
"""

from __future__ import annotations

import atexit
import ctypes
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Executor, Future, TimeoutError
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
_GRACE_SECONDS = 3  # from a call's start, so that the waits for many pools do not add up
_IDLE_SECONDS = 2  # after which a thread ends, unless it is pinned
_WAKE_SECONDS = 0.25  # a signal that comes just before a wait, or to another thread, ends none


class Call(Future[T]):
    """It runs once, on whichever thread comes to it first."""

    def __init__(self, owner: Threads, fn: Callable[[], T]) -> None:
        super().__init__()
        self.owner, self._unclaimed = owner, [fn]
        self.succeeded: list[T] = []  # its result, which a `Future` tells only under a lock

    def run(self) -> None:
        try:
            fn = self._unclaimed.pop()
        except IndexError:
            return
        if self.owner.closed.is_set():
            self.cancel()
        if self.set_running_or_notify_cancel():
            try:
                self.succeeded.append(fn())
                self.set_result(*self.succeeded)
            except BaseException as error:
                self.set_exception(error)
                del self, fn  # the traceback holds this frame
                if not isinstance(error, Exception) and not _current_worker():
                    raise  # Ctrl-C

    def get(self) -> T:
        """Its result. Until that is there, the caller runs its owner's calls that wait."""
        while not self.done() and (call := self.owner.pool.steal(self.owner)):
            call.run()
            del call
        self.run()
        try:
            return self.result()
        finally:
            del self  # the traceback holds this frame

    def done(self) -> bool:
        return bool(self.succeeded) or super().done()

    def result(self, timeout: float | None = None) -> T:
        if self.succeeded:
            return self.succeeded[0]
        if not self.owner.pool.pinned and _current_worker():
            self.run()  # all of the pool's threads may be waiting, as this one is about to
        try:
            while timeout is None and not self.done():
                with suppress(TimeoutError):
                    self.exception(_WAKE_SECONDS)
            return super().result(timeout)
        finally:
            del self  # the traceback holds this frame


def help_with(calls: Sequence[Call[T]]) -> Iterator[Call[T]]:
    """Each call once it has begun. While one is running, the caller runs later ones itself."""
    others = iter(calls)
    for call in calls:
        while not call.done() and (other := next(others, None)):
            other.run()
        yield call


class Pool:
    """A queue of calls, and up to `size()` threads that start as they are needed.

    If `pinned`, its calls run on its own threads alone, and those stay until it is shut down:
    a user's code may keep state in them, such as a database's connection. Each thread spends its
    life inside `around()`.
    """

    def __init__(
        self,
        name: str,
        size: Callable[[], int],
        pinned: bool = False,
        around: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        self.name, self._size, self.pinned, self.around = name, size, pinned, around
        self.reset()

    def reset(self) -> None:
        """Forget all calls and threads, as the child of a fork must."""
        self._lock = threading.RLock()  # the collector may end a pass while it is held
        self._calls: deque[Call[Any]] = deque()
        self._workers: set[_Worker] = set()
        self._idle: dict[_Worker, None] = {}
        self._holds: list[None] = []
        self._guests: set[int] = set()
        self._loops: set[int] = set()

    def end_idle_threads(self) -> None:
        Threads(self).shutdown()

    def hold(self) -> None:
        """Begin no call until `release`, and let those that have begun end.

        A fork in the middle of one would leave the child with its locks taken for ever.
        """
        self._holds.append(None)
        with self._lock:
            workers = list(self._workers)
            for worker in workers:
                self._retire(worker)
        _join(workers, _GRACE_SECONDS)

    def release(self) -> None:
        self._holds.pop()
        for _ in range(min(len(self._calls), self._size())):
            self._wake()

    def put(self, call: Call[Any]) -> None:
        with self._lock:
            if call.owner.closed.is_set():
                raise CancelledError
            self._calls.append(call)
        self._wake()

    def steal(self, owner: Threads) -> Call[Any] | None:
        with self._lock:
            if call := next((call for call in list(self._calls) if call.owner is owner), None):
                self._calls.remove(call)
            return call

    @contextmanager
    def joined(self) -> Iterator[None]:
        """Count the caller as one of its threads. One too many for the cores costs a tenth."""
        if not _current_worker():
            self._guests.add(threading.get_ident())
        try:
            yield
        finally:
            self._guests.discard(threading.get_ident())

    def spare_core(self, loop: int, spare: bool) -> None:
        """Leave a core to the loop with this id, or take it back. It needs no lock to leave one."""
        if spare:
            self._loops.add(loop)
        elif loop in self._loops:
            self._loops.discard(loop)
            if self._calls:
                self._wake()

    def _is_full(self, working: int) -> bool:
        return working > 0 and working + max(len(self._guests), bool(self._loops)) >= self._size()

    def _wake(self) -> None:
        with self._lock:
            if self._holds or self._is_full(len(self._workers) - len(self._idle)):
                return
            with suppress(KeyError):
                return self._idle.popitem()[0].alarm.put(None)
            self._workers.add(worker := _Worker(self))
        worker.start()  # without the lock, which the collector may want on the new thread

    def serve(self, worker: _Worker) -> None:
        while worker in self._workers:
            if call := self._take(worker):
                call.run()
                # An idle thread must keep no result alive. Freeing it is work that the exit awaits.
                call = worker.began = None
            elif worker in self._workers:
                try:
                    worker.alarm.get(timeout=None if self.pinned else _IDLE_SECONDS)
                except Empty:
                    with self._lock:
                        if worker in self._idle:
                            self._retire(worker)

    def _take(self, worker: _Worker) -> Call[Any] | None:
        with self._lock:
            if worker not in self._workers:
                return None
            self._idle.pop(worker, None)
            if not (self._loops and self._is_full(len(self._workers) - len(self._idle) - 1)):
                with suppress(IndexError):
                    call = self._calls.popleft()
                    worker.owner, worker.began = call.owner, time.monotonic()
                    return call
            worker.owner = self._idle[worker] = None
            return None

    def _retire(self, worker: _Worker) -> None:
        self._workers.discard(worker)
        self._idle.pop(worker, None)
        worker.alarm.put(None)

    def dismiss(self, owner: Threads) -> list[_Worker]:
        """Cancel a closed owner's calls. Its threads and the idle ones end, and are returned."""
        with self._lock:
            calls = list(self._calls)
            self._calls = deque(call for call in calls if call.owner is not owner)
            leaving = [worker for worker in list(self._workers) if worker.owner in (None, owner)]
            for worker in leaving:
                self._retire(worker)
        for call in calls:
            if call.owner is owner:
                call.run()  # which cancels it, and tells those who wait
        for _ in range(min(len(leaving), len(self._calls))):
            self._wake()
        return leaving


class _Worker(threading.Thread):
    owner: Threads | None = None  # of its current call
    began: float | None = None  # when that call did

    def __init__(self, pool: Pool) -> None:
        super().__init__(name=pool.name, daemon=True)
        self._pool, self.alarm = pool, SimpleQueue[None]()

    def run(self) -> None:
        with self._pool.around():
            self._pool.serve(self)


class Threads(Executor):
    """One user's calls on a shared pool, or on so many threads of its own.

    `shutdown` always cancels the calls that wait, and leaves behind any that runs long.
    """

    def __init__(self, pool: Pool | int, pinned: bool = False) -> None:
        self.pool = pool if isinstance(pool, Pool) else Pool("shardpipe", lambda: pool, pinned)
        self.closed = threading.Event()
        self._leaving: list[_Worker] = []

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> Call[T]:
        self.pool.put(call := Call(self, partial(fn, *args, **kwargs)))
        return call

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = True) -> None:
        self.closed.set()
        self._leaving += self.pool.dismiss(self)
        # The collector may end a pass on one of that pass's own threads.
        if wait and not ((owner := _current_owner()) and owner.closed.is_set()):
            self.join(_GRACE_SECONDS)

    def join(self, grace: float | None = None) -> None:
        """Wait for the calls that `shutdown` left behind."""
        _join(self._leaving, grace)


def _join(workers: Sequence[_Worker], grace: float | None) -> None:
    start = time.monotonic()
    for worker in workers:
        if worker.is_alive() and worker is not threading.current_thread():
            worker.join(grace and (worker.began or start) + grace - time.monotonic())


def _current_worker() -> _Worker | None:
    return thread if isinstance(thread := threading.current_thread(), _Worker) else None


def _current_owner() -> Threads | None:
    return worker.owner if (worker := _current_worker()) else None


def pause(seconds: float = 0) -> None:
    """Sleep, but raise as soon as nobody wants the result of this thread's call."""
    if not (owner := _current_owner()):
        time.sleep(seconds)
    elif owner.closed.wait(seconds):
        raise CancelledError


def busy() -> list[_Worker]:
    """The threads that are in a call, the longest first."""
    began = {t: at for t in threading.enumerate() if isinstance(t, _Worker) and (at := t.began)}
    return sorted(began, key=began.__getitem__)


@atexit.register
def _stop_stragglers() -> None:
    """A thread that came back from torch or Arrow during the exit would abort the process."""
    stop = ctypes.pythonapi.PyThreadState_SetAsyncExc
    deadline, stopped = time.monotonic() + 2, set[_Worker]()
    while (workers := busy()) and time.monotonic() < deadline:
        for worker in set(workers) - stopped:
            if owner := worker.owner:
                owner.shutdown(wait=False)
            stop(ctypes.c_ulong(worker.ident or 0), ctypes.py_object(SystemExit))
        stopped.update(workers)
        time.sleep(0.01)
