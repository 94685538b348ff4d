"""Running a plan as a stream of chunks."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import accumulate, chain, count, pairwise, repeat
from typing import NamedTuple

from torch import Tensor

from shardpipe.block import Block
from shardpipe.chunk import Chunk, Mark
from shardpipe.index.hashing import combine
from shardpipe.node import Node, positions
from shardpipe.pace import BURST_ROWS, Pace
from shardpipe.runtime.failures import Skips, fail
from shardpipe.runtime.locate import Forgiving, locate, over, row_keys
from shardpipe.runtime.pools import Pools
from shardpipe.runtime.task import Given, Step, Task
from shardpipe.runtime.topology import as_every_worker
from shardpipe.stages.running import Prefetch
from shardpipe.stages.skip import Holed, SkipErrors
from shardpipe.stages.split import Turns


class _Job(NamedTuple):
    """A task, and the means to describe its outputs as a chunk does."""

    task: Task
    mark: Callable[[int], Mark]
    where: Callable[[int], str]
    keys: Callable[[], Tensor]


@dataclass(frozen=True)
class Flow:
    """Opens nodes. An indexed node's mark is the number of its outputs used."""

    epoch: int
    pools: Pools
    in_worker: bool = False
    limit: int = 2**12  # more small objects would not stay in the cache
    prefetch: Prefetch | None = None  # a streamed one downstream, whose pool serves this part
    forgiving: SkipErrors | None = None  # likewise
    skips: Skips = field(default_factory=Skips)

    def open(self, node: Node, mark: Mark, epoch: int | None = None) -> Iterator[Chunk]:
        if epoch is not None:
            return replace(self, epoch=epoch).open(node, mark)
        if node.indexed:
            return self._run(self._located(node, mark or 0), list(node.walk()), node.fan)
        if isinstance(node, Prefetch) and self.pools.get(node):
            limit = min(self.limit, max((node.buffer_size or 2**20) // 2, 1) * node.fan)
            chunks = replace(self, prefetch=node, limit=limit).open(node.input, mark)
            return self.pools.read_ahead(chunks, node.buffer_size or 0)
        if node.one_to_one:
            stages = [node]
            while (source := stages[0].input).one_to_one and not source.indexed:
                if self.pools.get(source):
                    break
                stages.insert(0, source)
            skip = next(
                (stage for stage in stages if isinstance(stage, SkipErrors)), self.forgiving
            )
            chunks = replace(self, forgiving=skip).open(source, mark)
            return self._run(_mapped(stages, chunks), stages, node.fan)
        if isinstance(node, Turns) and self.in_worker:
            return self._repeated(node.stream(self, mark))
        return node.stream(self, mark)

    def _located(self, node: Node, first: int) -> Iterator[_Job]:
        size = node.size or 0
        # Sources that fetch ahead hear of the next job while this one runs.
        early = any(type(source).expect is not Node.expect for source in node.walk())
        waiting: deque[_Job] = deque()
        for start, stop in pairwise(accumulate(_job_sizes(node), initial=first)):
            if start >= size:
                break
            at = positions(start, min(stop, size), self.epoch)
            task = locate(node, at, self.forgiving)
            task.announce()
            waiting.append(
                _Job(task, start.__add__, task.where, cache(partial(row_keys, node, at)))
            )
            if len(waiting) > early:
                yield waiting.popleft()
        yield from waiting

    def _run(self, jobs: Iterator[_Job], nodes: Sequence[Node], fan: int) -> Iterator[Chunk]:
        """Run jobs in slices. Pools get their parts of the next slices before these are due."""
        calls_user = any(node.calls_user for node in nodes)
        outer = self.prefetch if calls_user else None
        pooled = {node: pool for node in (*nodes, outer) if node and (pool := self.pools.get(node))}
        workers = max((pool.workers for pool in pooled.values()), default=0)
        pieces = max(workers, 1) if calls_user else 1
        most = (self.limit if calls_user else _located_rows(nodes)) // fan
        burst = BURST_ROWS * pieces // fan
        if calls_user and not all(pool.processes for pool in pooled.values()):
            most = min(most, burst)  # leaving a pass has to wait for what threads have begun
        buffered = 0  # outputs
        for node in pooled:
            if isinstance(node, Prefetch) and node.buffer_size and node is not outer:
                buffered = max(buffered, node.buffer_size * node.fan // fan)
                most = min(most, max(node.buffer_size // 2, workers) * node.fan // fan)
        pace = Pace(most, burst if calls_user else None, max(node.slice_bytes for node in nodes))

        # A process has its next job waiting, and a user's function varies in its time.
        uneven = calls_user or any(pool.processes for pool in pooled.values())
        wanted = 2 * workers if uneven else workers + 1  # jobs ahead

        def submit(node: Node, task: Task) -> Task:
            pool = pooled.get(node)
            return pool.submit(task, min(pieces, pool.workers)) if pool else task

        def slices() -> Iterator[tuple[_Job, int, Task]]:
            for job in jobs:
                start = 0
                while start < job.task.count:
                    task = job.task.cut(start, min(start + pace.size, job.task.count))
                    if outer:
                        task = Step(outer, task.count, [task], [None])
                    if self.forgiving:
                        task = Forgiving(self.forgiving.allowance, task.count, task)
                    yield job, start, task.launched(submit) if pooled else task
                    start += task.count

        def enough(counts: list[int]) -> bool:
            if not (calls_user or pace.measured):  # or all the pool's first slices would be tiny
                return True
            split = sum(min(pieces, outputs * fan) for outputs in counts)
            return sum(counts) >= buffered and len(counts) > 1 and split >= wanted

        for job, start, task in _ahead(slices(), enough) if pooled else slices():
            block, weight, failure = task.run()
            if isinstance(block, Holed):
                yield from self.skips.passed(_chunk(job, start, block), block)
            elif len(block):
                yield _chunk(job, start, block)
            if failure:
                fail(failure, failure.place or job.where(start + len(block)))
            pace.record(task.count, weight)

    def _repeated(self, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        for number in count():
            with as_every_worker(combine(self.epoch, number)):
                chunk = next(chunks, None)
            if chunk is None:
                return
            yield chunk


def _located_rows(nodes: Iterable[Node]) -> int:
    """Enough to hide the fixed cost of each tensor operation, which is more on a device."""
    return 2**18 if any(node.device for node in nodes) else 2**15


def _job_sizes(node: Node) -> Iterator[int]:
    """The first jobs are small where locating is dear, so that the first output comes soon."""
    most = max(_located_rows(node.walk()) // node.fan, 1)
    dear = [
        n.size or 1
        for n in node.walk()
        if type(n).locate is not Node.locate and not (n.arithmetic or n.keeps_order)
    ]
    # Each round of a cycled node may cost as much as a job, so a tiny one starts lower still.
    lowest = max((most // (8 * min(dear, default=most))).bit_length(), 5)
    shifts = (*range(lowest, 3, -1), 2) if dear else ()
    return chain((max(most >> shift, 1) for shift in shifts), repeat(most))


def _mapped(stages: Sequence[Node], chunks: Iterator[Chunk]) -> Iterator[_Job]:
    placed = any(node.reads_places for node in stages)
    for chunk in chunks:
        places = list(map(chunk.where, range(len(chunk)))) if placed else None
        task: Task = Given(chunk.block, len(chunk), places)
        keys = cache(chunk.keys)
        for node in stages:
            task = over(node, task, keys)
        yield _Job(task, chunk.mark, chunk.where, keys)


def _chunk(job: _Job, start: int, block: Block) -> Chunk:
    _, mark, where, keys = job
    stop = start + len(block)
    return Chunk(
        block, lambda i: mark(start + i), lambda i: where(start + i), lambda: keys()[start:stop]
    )


def _ahead(
    slices: Iterator[tuple[_Job, int, Task]], enough: Callable[[list[int]], bool]
) -> Iterator[tuple[_Job, int, Task]]:
    """Stay ahead of the consumer. An error upstream waits for its turn."""
    waiting: deque[tuple[_Job, int, Task]] = deque()
    try:
        for item in slices:
            waiting.append(item)
            while waiting and enough([task.count for _, _, task in waiting][1:]):
                yield waiting.popleft()
    except Exception:
        yield from waiting
        raise
    yield from waiting
