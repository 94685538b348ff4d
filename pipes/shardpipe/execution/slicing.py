"""Cutting tasks into slices, and handing pools their parts of the next ones before they are due."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import TypeVar

from shardpipe.core.cuda import on_default_stream
from shardpipe.core.node import Node
from shardpipe.core.protocols import Applying
from shardpipe.core.slice_size import BURST_ROWS, SliceSizer
from shardpipe.execution.cores import default_threads
from shardpipe.execution.locate import SkipErrorsTask
from shardpipe.execution.overlap import Timing
from shardpipe.execution.pools import Pools
from shardpipe.execution.read_ahead import AHEAD_BYTES
from shardpipe.execution.sharing import is_heavy, is_movable, share
from shardpipe.execution.task import Handoff, Task
from shardpipe.plan.directives import Prefetch, SkipErrors

T = TypeVar("T")
_HOST_ROWS, _DEVICE_ROWS = 2**15, 2**18
_SHARED_BYTES = 2**18  # a lighter slice is not worth waking a thread for
_Slices = Iterator[tuple[Task, T, int]]  # each with its job's label, and its start there


def located_rows(nodes: Iterable[Node]) -> int:
    """Enough to hide the fixed cost of each tensor operation, which is more on a device."""
    return _DEVICE_ROWS if any(node.info.device for node in nodes) else _HOST_ROWS


def slice_multiple(nodes: Sequence[Node]) -> int:
    """The fewest outputs of the last node for which the stages get the rows that they ask for."""
    asking = [node for node in nodes if isinstance(node, Applying) and node.slice_rows > 1]
    wanted = [node.slice_rows * node.info.rows_per_output for node in asking]
    rows = nodes[-1].info.rows_per_output
    # Sizes with no small common multiple would make huge slices. One short call in five is better.
    return -(-min(math.lcm(rows, *wanted), 4 * max(wanted, default=1)) // rows)


class Slicer:
    """For the tasks of some nodes, of which the last makes the outputs.

    `prefetch` and `skipping` are stages further down a stream, which act on these too.
    The caller tells `sizer` of each slice that it has run.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        pools: Pools,
        limit: int,
        prefetch: Prefetch | None,
        skipping: SkipErrors | None,
        timing: Timing,
    ) -> None:
        self._calls_user = calls_user = any(node.traits.calls_user for node in nodes)
        self._outer = outer = prefetch if calls_user else None
        self._pools = {node: pool for node in (*nodes, outer) if node and (pool := pools.get(node))}
        self._rows_per_output, self._skipping = nodes[-1].info.rows_per_output, skipping
        workers = max((pool.workers for pool in self._pools.values()), default=0)
        processes = [bool(pool.processes) for pool in self._pools.values()]
        # A slice that a stage has sized goes to one worker, and the next slice to another.
        sized = any(isinstance(node, Applying) and node.slice_rows > 1 for node in nodes)
        self._pieces = max(workers, 1) if calls_user and not sized else 1
        # A process has its next job waiting, and a user's function varies in its time.
        self._jobs_ahead = 2 * workers if calls_user or any(processes) else workers + 1
        self._buffered = 0  # outputs
        self._nodes, self._shared, self._timing = nodes, pools.shared, timing
        self._holds_gil = not any(map(is_heavy, nodes))
        self._attended, self._threads = not all(map(is_movable, pools.nodes)), default_threads()

        most = (limit if calls_user else located_rows(nodes)) // self._rows_per_output
        burst = BURST_ROWS * self._pieces // self._rows_per_output
        if calls_user and not all(processes):
            most = min(most, burst)  # leaving a pass has to wait for what threads have begun
        for node, pool in self._pools.items():
            if pool.timeout and calls_user:  # which is for one output, so a piece has no more
                most = min(most, pool.workers * node.info.rows_per_output // self._rows_per_output)
            if isinstance(node, Prefetch) and node.buffer_size and node is not outer:
                self._buffered = max(
                    self._buffered,
                    node.buffer_size * node.info.rows_per_output // self._rows_per_output,
                )
                most = min(
                    most,
                    max(node.buffer_size // 2, workers)
                    * node.info.rows_per_output
                    // self._rows_per_output,
                )
        self.sizer = SliceSizer(
            most,
            burst if calls_user else None,
            max((n.slice_bytes for n in nodes if isinstance(n, Applying)), default=0),
            slice_multiple(nodes),
        )

    def slices(self, jobs: Iterable[tuple[Task, T]]) -> _Slices[T]:
        slices = self._cut(jobs)
        if self._pools:
            return _begin_early(slices, self._launch, self._enough)
        if self._shared:
            own = set(self._nodes)
            waits = {
                not all(map(is_movable, own.intersection(node.walk())))
                for node in filter(is_heavy, own)
            }
            # First what precedes users' functions. Those run a little later, and then the rest.
            for eager in sorted(waits):
                slices = _begin_early(slices, partial(self._share, eager), self._enough_shared)
        return slices

    def _cut(self, jobs: Iterable[tuple[Task, T]]) -> _Slices[T]:
        for whole, label in jobs:
            start = 0
            while start < whole.count:
                # Equal slices, since a small last one would cost as much to set up.
                slices = -(-(left := whole.count - start) // self._next_size())
                count = -(-left // (slices * self.sizer.multiple)) * self.sizer.multiple
                task = whole.cut(start, start + min(count, left))
                if self._outer:
                    task = Handoff(self._outer, task.count, task)
                if self._skipping:
                    task = SkipErrorsTask(self._skipping.budget, task.count, task)
                yield task, label, start
                start += task.count

    def _next_size(self) -> int:
        """A loop whose step ends must wait for the GIL, so beside one that is held only briefly."""
        beside_loop = self._holds_gil and self._timing.step
        return -(-self.sizer.size // 8) if beside_loop else self.sizer.size

    def _launch(self, task: Task) -> Task:
        """Hand what lies upstream of each `prefetch` to its pool."""
        task = task.rebuilt(self._launch)
        if not isinstance(task, Handoff):
            return task
        pool = self._pools.get(task.node)
        return pool.submit(task.task, min(self._pieces, pool.workers)) if pool else task.task

    def _share(self, eager: bool, task: Task) -> Task:
        worthwhile = self.sizer.nbytes >= _SHARED_BYTES and on_default_stream()
        return share(task, self._shared, eager) if self._shared and worthwhile else task

    def _enough_shared(self, counts: list[int]) -> bool:
        if self.sizer.nbytes < _SHARED_BYTES:
            return True
        # When a user's function is called must not depend on the machine: it may draw numbers.
        most = 2 if self._attended else self._threads + 1  # no thread waits for the caller's cut
        return len(counts) >= min(most, max(AHEAD_BYTES // self.sizer.nbytes, 1))

    def _enough(self, counts: list[int]) -> bool:
        if not (self._calls_user or self.sizer.measured):
            return True  # or all the pool's first slices would be tiny
        split = sum(min(self._pieces, outputs * self._rows_per_output) for outputs in counts)
        return sum(counts) >= self._buffered and len(counts) > 1 and split >= self._jobs_ahead


def _begin_early(
    slices: _Slices[T], begin: Callable[[Task], Task], enough: Callable[[list[int]], bool]
) -> _Slices[T]:
    """Yield a slice once `enough` have begun after it. An error upstream waits for its turn."""
    waiting: deque[tuple[Task, T, int]] = deque()
    try:
        for task, label, start in slices:
            waiting.append((begin(task), label, start))
            while waiting and enough([task.count for task, _, _ in waiting][1:]):
                yield waiting.popleft()
    except Exception:
        yield from waiting
        raise
    while waiting:
        yield waiting.popleft()
