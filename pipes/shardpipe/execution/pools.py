"""The threads and processes of one pass."""

from __future__ import annotations

import logging
import multiprocessing
import os
from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import count, pairwise
from weakref import WeakKeyDictionary

import torch
from torch.utils.data import get_worker_info

from shardpipe.core.chunk import Chunk
from shardpipe.core.node import Node
from shardpipe.core.protocols import Applying
from shardpipe.core.seeds import may_draw
from shardpipe.execution.cores import COMPUTE, default_threads
from shardpipe.execution.executors import Executor, ProcessExecutor, ThreadExecutor
from shardpipe.execution.sharing import may_share
from shardpipe.execution.stalls import TimedPrefetch, awaited
from shardpipe.execution.task import Pending, Task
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
    """Runs what lies upstream of one `prefetch`, which is `nodes`."""

    def __init__(self, node: Prefetch, nodes: list[Node], seed: int) -> None:
        self.workers, self.processes = node.workers, node.processes
        self.timeout = node.timeout if isinstance(node, TimedPrefetch) else None
        self.executor: Executor = (
            ProcessExecutor(node, nodes, map(partial(combine, seed), count()))
            if node.processes
            else ThreadExecutor(node.workers)
        )

    def submit(self, task: Task, pieces: int) -> Pending:
        pieces = min(pieces, task.count)
        cuts = pairwise(task.count * number // pieces for number in range(pieces + 1))
        futures = [self.executor.submit(task.cut(start, stop)) for start, stop in cuts]
        return Pending(task, futures, task.count, partial(awaited, self.timeout))


class Pools:
    """A context. Copies of one `prefetch`, and those made by one line in a loop, share a pool."""

    def __init__(self, plan: Node, epoch: int, share: bool) -> None:
        self._plan, self._pid = plan, os.getpid()
        self._seed = combine(torch.initial_seed(), plan.info.shard_id, epoch)
        self._pools: dict[Node, Pool] = {}
        self._readers: set[Threads] = set()
        self.nodes = list(plan.walk())
        # A DataLoader's worker with one core has no training step to work beside.
        busy = multiprocessing.current_process().daemon and default_threads() == 1
        self.shared = Threads(COMPUTE) if share and not busy and may_share(self.nodes) else None

    def __enter__(self) -> Pools:
        alike: dict[tuple[str, str], list[Prefetch]] = {}
        for node in self.nodes:
            if isinstance(node, Prefetch) and node.workers:
                if reason := why_inline(node, self._plan):
                    _log.info("%r at %s runs in the caller: %s", node, node.site, reason)
                else:
                    alike.setdefault((node.site, repr(node)), []).append(node)
        try:
            for number, copies in enumerate(alike.values()):
                served = [node for copy in copies for node in copy.walk()]
                pool = Pool(copies[0], served, combine(self._seed, number))
                self._pools.update(dict.fromkeys(copies, pool))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        if os.getpid() != self._pid:  # a fork's copy of an unfinished pass
            return
        if self.shared:
            return self.shared.shutdown()
        closers = [pool.executor.close for pool in set(self._pools.values())]
        closers += [reader.shutdown for reader in self._readers]
        for wait in False, True:  # one's thread may be waiting for another's
            for close in closers:
                close(wait)
        _last_readers.update(dict.fromkeys(iterables_of(self._plan), self._readers))

    def get(self, node: Node) -> Pool | None:
        return self._pools.get(node)

    def read_ahead(self, chunks: Iterator[Chunk], node: Prefetch) -> Iterator[Chunk]:
        """Pull `chunks` on a thread of their own, at least two and about a buffer ahead."""
        self._readers.add(reader := Threads(1, pinned=True))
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
