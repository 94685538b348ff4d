"""How many of the machine's cores a process may use, and the two pools that it shares."""

from __future__ import annotations

import multiprocessing
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch.utils.data import get_worker_info

from shardpipe.execution.threads import Pool, Threads

T = TypeVar("T")
U = TypeVar("U")
REQUESTS = 16  # at a time
_MOST_THREADS = 8  # by default; beyond it they mostly wait for the interpreter
_PID, _FORKED_FLAG = os.getpid(), 0x40  # PF_FORKNOEXEC
_started = False


def start_openmp() -> bool:
    """Whether torch's threads may be used here, which the caller is then taken to do.

    They hang after a fork, and each of a pool's threads would start a team of its own.
    """
    global _started
    allowed = not _forked(os.getpid()) and threading.current_thread() is threading.main_thread()
    _started |= allowed
    return allowed


def join_openmp() -> bool:
    """The same for work that gains little. A user's fork would be safe until they have run."""
    return _started and torch.get_num_threads() > 1 and start_openmp()


@cache
def _forked(pid: int) -> bool:
    with suppress(OSError):  # Linux knows even of a fork that came before this module's import
        flags = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6]
        if int(flags) & _FORKED_FLAG:
            return True
    return pid != _PID or multiprocessing.parent_process() is not None


def default_threads() -> int:
    """This process's share of the cores, among the machine's ranks and a DataLoader's workers."""
    info = get_worker_info()
    if info is None and multiprocessing.current_process().daemon:
        return 1  # one of a pool's processes, whose number the user chose
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
    return max(min((cores or 1) // ranks // (info.num_workers if info else 1), _MOST_THREADS), 1)


# One more than the cores, since a gather may be waiting for a block that another thread decodes.
COMPUTE = Pool("shardpipe-compute", lambda: default_threads() + 1)
IO = Pool("shardpipe-io", lambda: REQUESTS)
for _pool in COMPUTE, IO:
    os.register_at_fork(before=_pool.end_idle_threads, after_in_child=_pool.reset)


def for_each(request: Callable[[T], U], items: Sequence[T], remote: bool = True) -> list[U]:
    """Side by side if `remote`, since each call then waits for a server."""
    if not (remote and items):
        return list(map(request, items))
    with Threads(IO) as threads:
        return list(threads.map(request, items))


class ThreadPool:
    """Threads that help the caller: those of `COMPUTE`, unless the user chose a number."""

    def __init__(self, threads: int | None) -> None:
        self._threads = threads
        self._helpers: dict[int, Threads] = {}  # by pid

    def __reduce__(self) -> tuple[Any, ...]:
        return ThreadPool, (self._threads,)

    @property
    def threads(self) -> int:
        return default_threads() if self._threads is None else self._threads

    def map(self, fn: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
        results, error = self.attempt(fn, items)
        if error:
            raise error
        return results

    def attempt(
        self, fn: Callable[[Any], Any], items: Sequence[Any]
    ) -> tuple[list[Any], Exception | None]:
        """The results before the first call that fails, and its error."""
        results: list[Any] = [None] * len(items)
        errors: dict[int, Exception] = {}
        jobs = iter(range(len(items)))

        def work() -> None:
            for i in jobs:
                try:
                    results[i] = fn(items[i])
                except Exception as error:
                    errors[i] = error
                    list(jobs)  # the earlier ones are all taken

        if not (pool := self._helpers.get(os.getpid())):
            pool = Threads(COMPUTE if self._threads is None else self._threads - 1)
            pool = self._helpers.setdefault(os.getpid(), pool)
        helpers = []
        try:
            with suppress(CancelledError):  # another pass over the same stage has ended
                for _ in range(min(self.threads, len(results)) - 1):
                    helpers.append(pool.submit(work))
            work()
        finally:
            list(jobs)  # after Ctrl-C, the helpers need not go on
        for helper in helpers:
            if not helper.cancel():
                helper.result()
        first = min(errors, default=len(results))
        return results[:first], errors.get(first)

    def close(self) -> None:
        if pool := self._helpers.pop(os.getpid(), None):
            pool.shutdown()
