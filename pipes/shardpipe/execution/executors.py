"""Where the tasks of a `prefetch` run. One with no executor leaves them to the caller."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Protocol

from shardpipe.core.node import Node
from shardpipe.core.seeds import may_draw
from shardpipe.execution.processes.process import Process
from shardpipe.execution.task import Outcome, Task
from shardpipe.execution.threads import Threads
from shardpipe.plan.directives import Prefetch
from shardpipe.plan.topology import NESTED


class Executor(Protocol):
    def submit(self, task: Task) -> Future[Outcome]: ...

    def close(self, wait: bool = True) -> None:
        """Cancel the tasks that have not begun. Call it again with `wait` if it had none."""


class ThreadExecutor:
    """Its threads are its own, so that the user gets as many at once as were asked for."""

    def __init__(self, threads: int) -> None:
        self._threads = Threads(threads, pinned=True)

    def submit(self, task: Task) -> Future[Outcome]:
        return self._threads.submit(_run_nested, task)

    def close(self, wait: bool = True) -> None:
        self._threads.shutdown(wait)


def _run_nested(task: Task) -> Outcome:
    NESTED.set(True)
    return may_draw(task.run)


class ProcessExecutor:
    """Two threads drive each process, so that its next task is there when one ends."""

    def __init__(self, owner: Prefetch, nodes: Sequence[Node], seeds: Iterator[int]) -> None:
        self._threads, self._seeds = Threads(2 * owner.workers, pinned=True), seeds
        self._processes: list[Process] = []
        self._idle: SimpleQueue[Process] = SimpleQueue()
        try:
            self._processes.extend(Process(owner, nodes) for _ in range(owner.workers))
        except BaseException:
            self.close()
            raise
        for process in self._processes * 2:
            self._idle.put(process)

    def submit(self, task: Task) -> Future[Outcome]:
        return self._threads.submit(self._run, task, next(self._seeds))

    def close(self, wait: bool = True) -> None:
        self._threads.shutdown(wait=False)
        for process in self._processes:
            process.kill()
        if wait:
            self._threads.shutdown()
            while self._processes:
                self._processes.pop().close()

    def _run(self, task: Task, seed: int) -> Outcome:
        NESTED.set(True)  # pickling a row may run a user's generator
        process = self._idle.get()
        try:
            return process.run(task, seed)
        finally:
            self._idle.put(process)
