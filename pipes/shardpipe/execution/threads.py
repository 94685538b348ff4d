"""Threads that may be stuck in a request, and so must hold up neither Ctrl-C nor the exit.

A `ThreadPoolExecutor` joins its threads at exit, however long they take.
"""

from __future__ import annotations

import atexit
import ctypes
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import CancelledError, Executor, Future
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeAlias

_GRACE_SECONDS = 3  # from a call's start, so that the waits for many pools do not add up
_Calls: TypeAlias = "SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None]"


class _Worker(threading.Thread):
    began: float | None = None  # when its current call did

    def __init__(
        self, name: str, calls: _Calls, idle: threading.Semaphore, closed: threading.Event
    ) -> None:
        super().__init__(name=name, daemon=True)
        self._calls, self._idle, self.closed = calls, idle, closed

    def run(self) -> None:
        while call := self._calls.get():
            self._call(*call)
            del call  # an idle thread must keep no result alive
            self._idle.release()
        self._calls.put(None)

    def _call(self, future: Future[Any], fn: Callable[[], Any]) -> None:
        self.began = time.monotonic()
        if self.closed.is_set():
            future.cancel()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(fn())
            except BaseException as error:
                future.set_exception(error)
                del future, fn  # the traceback holds this frame
        self.began = None


class Threads(Executor):
    """`shutdown` always cancels the calls that wait, and leaves behind any that runs long."""

    def __init__(self, most: int, name: str = "shardpipe") -> None:
        self._most, self._name = most, name
        self._calls: _Calls = SimpleQueue()
        self._idle, self._closed = threading.Semaphore(0), threading.Event()
        self._lock = threading.RLock()  # the collector may shut down in the middle of `submit`
        self._workers: list[_Worker] = []
        weakref.finalize(self, self._calls.put, None)

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        with self._lock:
            if self._closed.is_set():
                raise CancelledError
            future: Future[Any] = Future()
            self._calls.put((future, partial(fn, *args, **kwargs)))
            if not self._idle.acquire(blocking=False) and len(self._workers) < self._most:
                (worker := _Worker(self._name, self._calls, self._idle, self._closed)).start()
                self._workers.append(worker)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = True) -> None:
        with self._lock:
            self._closed.set()
            self._calls.put(None)
        # The collector may end a pass on one of these very threads.
        if wait and threading.current_thread().name != self._name:
            for worker in self._workers:
                now = time.monotonic()
                worker.join((worker.began or now) + _GRACE_SECONDS - now)

    def join(self) -> None:
        """Wait for the calls that `shutdown` left behind."""
        for worker in self._workers:
            worker.join()


def pause(seconds: float = 0) -> None:
    """Sleep, but raise as soon as nobody wants the result of this thread's call."""
    if not isinstance(thread := threading.current_thread(), _Worker):
        time.sleep(seconds)
    elif thread.closed.wait(seconds):
        raise CancelledError


def busy() -> list[_Worker]:
    """The threads that are in a call, the longest first."""
    began = {t: at for t in threading.enumerate() if isinstance(t, _Worker) and (at := t.began)}
    return sorted(began, key=began.__getitem__)


@atexit.register
def _stop_stragglers() -> None:
    """A thread that came back from torch or Arrow during the exit would abort the process."""
    stop = ctypes.pythonapi.PyThreadState_SetAsyncExc
    for worker in (workers := [t for t in threading.enumerate() if isinstance(t, _Worker)]):
        worker.closed.set()
        if worker.began:
            stop(ctypes.c_ulong(worker.ident or 0), ctypes.py_object(SystemExit))
    deadline = time.monotonic() + 2
    while any(worker.began and worker.is_alive() for worker in workers):
        if time.monotonic() > deadline:
            return
        time.sleep(0.01)
