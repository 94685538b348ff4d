"""How many of the machine's cores a process may use, and the two pools that it shares."""

from __future__ import annotations

import math
import multiprocessing
import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import torch
from threadpoolctl import ThreadpoolController
from torch.utils.data import get_worker_info

from shardpipe.execution.threads import Pool, Threads

T = TypeVar("T")
U = TypeVar("U")
REQUESTS = 16  # at a time
_CGROUPS, _OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")


def default_threads() -> int:
    """This process's share of the cores, among the machine's ranks and a DataLoader's workers."""
    info = get_worker_info()
    if info is None and multiprocessing.current_process().daemon:
        return 1  # one of a pool's processes, whose number the user chose
    own = _count_cores(0)
    # A launcher that binds each rank to its own cores has divided them already.
    shared = min(max(own, _count_cores(os.getppid())), _read_quota(_CGROUPS, _OWN_CGROUPS))
    ranks = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE") or 1
    return max(int(min(own, shared / int(ranks))) // (info.num_workers if info else 1), 1)


def _count_cores(pid: int) -> int:
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    with suppress(OSError):  # the parent may have gone
        return len(os.sched_getaffinity(pid))
    return 1


@cache
def _read_quota(root: Path, memberships: Path) -> float:
    """The cores' worth of time that a container allows: the least of any cgroup above it."""
    least = math.inf
    for line in memberships.read_text().splitlines() if memberships.exists() else ():
        _, controllers, path = line.split(":", 2)
        names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        for group in (own := Path(path.lstrip("/"))), *own.parents:
            with suppress(OSError, ValueError):  # it has no such limit, or the limit is "max"
                texts = [(root / controllers / group / name).read_text() for name in names]
                quota, period = map(int, " ".join(texts).split())
                least = min(least, math.ceil(quota / period)) if quota > 0 else least
    return least


@cache
def _find_openmp() -> list[Any]:
    return ThreadpoolController().select(user_api="openmp").lib_controllers  # type: ignore[no-any-return]


@contextmanager
def single_threaded() -> Iterator[None]:
    """Keep this thread's torch calls on this thread. Other threads keep the user's setting.

    OpenMP's threads spin while they wait, which is ruinous on a busy core, and hang after a fork.
    """
    threads = torch.get_num_threads()
    runtimes = _find_openmp() if threads > 1 else []
    for runtime in runtimes:
        runtime.set_num_threads(1)
    try:
        yield
    finally:
        for runtime in runtimes:
            runtime.set_num_threads(threads)


COMPUTE = Pool("shardpipe-compute", default_threads, around=single_threaded)
IO = Pool("shardpipe-io", lambda: REQUESTS, around=single_threaded)
os.register_at_fork(before=IO.end_idle_threads, after_in_child=IO.reset)
os.register_at_fork(
    before=COMPUTE.hold, after_in_parent=COMPUTE.release, after_in_child=COMPUTE.reset
)


def _wait_for_gloo() -> None:
    """After a collective has returned, its thread enters Python to free the tensors.

    That takes a lock which the child of a fork needs, and which Python resets since 3.11.10.
    """
    before, deadline = None, time.monotonic() + 1
    while torch.distributed.is_available() and torch.distributed.is_initialized():
        now: list[bytes] = []
        for path in Path("/proc/self/task").glob("*/status"):
            with suppress(OSError):  # the thread has ended
                if b"pt_gloo_runloop" in (status := path.read_bytes()):
                    now += re.findall(rb"(?:State|switches):\s*(\w+)", status)
        # One that sleeps may be waiting for the GIL, which a pause gives it.
        if not now or (now == before and not {b"R", b"D"} & {*now}) or time.monotonic() > deadline:
            break
        before = now
        time.sleep(0.001)


if sys.version_info < (3, 11, 10):
    os.register_at_fork(before=_wait_for_gloo)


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
