"""The threads and processes of one pass."""

from __future__ import annotations

import logging
import multiprocessing
import os
from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import count, pairwise
from queue import SimpleQueue
from weakref import WeakKeyDictionary

import torch
from torch.utils.data import get_worker_info

from shardpipe.core.chunk import Chunk
from shardpipe.core.node import Node
from shardpipe.core.protocols import Applying
from shardpipe.core.seeds import may_draw
from shardpipe.execution.processes import Process
from shardpipe.execution.stalls import TimedPrefetch, awaited
from shardpipe.execution.task import Outcome, Pending, Task
from shardpipe.execution.threads import Threads
from shardpipe.index.hashing import combine
from shardpipe.plan.directives import Prefetch
from shardpipe.plan.topology import NESTED
from shardpipe.state.iterables import Passes, iterables_of

_log = logging.getLogger("shardpipe")
_last_readers = WeakKeyDictionary[Passes, set[Threads]]()


def wait_for_readers(plan: Node) -> None:
    """An earlier pass may have left a thread inside a user's iterable, which two must not share."""
    for iterable in iterables_of(plan):
        for reader in _last_readers.pop(iterable, ()):
            reader.join()


class Pool:
    """Runs what lies upstream of one `prefetch`. Each process is driven by two threads."""

    def __init__(self, node: Prefetch, seed: int, name: str) -> None:
        self.node, self.workers = node, node.workers
        self.threads = Threads(self.workers * (2 if node.processes else 1), name)
        self.timeout = node.timeout if isinstance(node, TimedPrefetch) else None
        self.processes: list[Process] = []
        self._idle: SimpleQueue[Process] = SimpleQueue()
        self._seeds = map(partial(combine, seed), count())

    def start(self, nodes: list[Node]) -> None:
        for _ in range(self.node.processes or 0):
            self.processes.append(Process(self.node, nodes))
        for process in self.processes * 2:
            self._idle.put(process)

    def submit(self, task: Task, pieces: int) -> Pending:
        pieces = min(pieces, task.count)
        cuts = pairwise(task.count * number // pieces for number in range(pieces + 1))
        parts = [task.cut(start, stop) for start, stop in cuts]
        futures = [self.threads.submit(self._run, part, next(self._seeds)) for part in parts]
        return Pending(task, futures, task.count, partial(awaited, self.timeout))

    def _run(self, task: Task, seed: int) -> Outcome:
        NESTED.set(True)
        if not self.processes:
            return may_draw(task.run)
        process = self._idle.get()
        try:
            return process.run(task, seed)
        finally:
            self._idle.put(process)


class Pools:
    """A context. Copies of one `prefetch`, and those made by one line in a loop, share a pool."""

    def __init__(self, plan: Node, epoch: int) -> None:
        self._plan, self._pid = plan, os.getpid()
        self._name = f"shardpipe-{id(self):x}"  # of its threads
        self._seed = combine(torch.initial_seed(), plan.info.shard_id, epoch)
        self._pools: dict[Node, Pool] = {}
        self._readers: set[Threads] = set()

    def __enter__(self) -> Pools:
        served: dict[Pool, list[Node]] = {}
        for node in self._plan.walk():
            if isinstance(node, Prefetch) and node.workers:
                if reason := why_inline(node, self._plan):
                    _log.info("%r at %s runs in the caller: %s", node, node.site, reason)
                    continue
                alike = (
                    p for p in served if (p.node.site, repr(p.node)) == (node.site, repr(node))
                )
                pool = next(alike, None) or Pool(node, combine(self._seed, len(served)), self._name)
                self._pools[node] = pool
                served.setdefault(pool, []).extend(node.walk())
        try:
            for pool, nodes in served.items():
                pool.start(nodes)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        if not self._pools or os.getpid() != self._pid:  # a fork's copy of an unfinished pass
            return
        pools = set(self._pools.values())
        processes = [process for pool in pools for process in pool.processes]
        executors = [*(pool.threads for pool in pools), *self._readers]
        for executor in executors:
            executor.shutdown(wait=False)
        for process in processes:
            process.kill()
        for executor in executors:
            executor.shutdown()
        _last_readers.update(dict.fromkeys(iterables_of(self._plan), self._readers))
        for process in processes:
            process.close()

    def get(self, node: Node) -> Pool | None:
        return self._pools.get(node)

    def read_ahead(self, chunks: Iterator[Chunk], node: Prefetch) -> Iterator[Chunk]:
        """Pull `chunks` on a thread of their own, at least two and about a buffer ahead."""
        self._readers.add(reader := Threads(1, self._name))
        reader.submit(NESTED.set, True)
        rows, timeout = node.buffer_size or 0, self._pools[node].timeout
        pull = partial(may_draw, next, chunks, None)
        ahead = deque(reader.submit(pull) for _ in range(2))
        while chunk := awaited(timeout, ahead.popleft()):
            # One more at a time, because the first chunks are smaller than those to come.
            wanted = max(2, min(rows // len(chunk), len(ahead) + 2))
            ahead.extend([reader.submit(pull) for _ in range(wanted - len(ahead))])
            yield chunk
        reader.shutdown()
        self._readers.discard(reader)


def why_inline(node: Prefetch, plan: Node) -> str | None:
    """Why this `prefetch` must leave its work to the caller, if it must."""
    if node.processes and multiprocessing.current_process().daemon:
        return "a DataLoader's worker cannot have processes of its own"
    if get_worker_info() and not plan.info.indexed:
        return "workers that share a stream must draw the same random numbers"
    if not node.processes and any(
        isinstance(n, Applying) and not n.thread_safe for n in node.walk()
    ):
        return "map(seed=) sets generators that all threads share; use processes or random_map"
    return None
