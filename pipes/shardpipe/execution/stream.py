"""Running a plan as a stream of chunks."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import accumulate, chain, count, pairwise, repeat

from shardpipe.core.blocks.holes import Holed
from shardpipe.core.chunk import Chunk, Cursor, regroup
from shardpipe.core.node import Node
from shardpipe.core.protocols import Applying, Indexed, Reading, Streaming, Witness, positions
from shardpipe.execution.cores import single_threaded
from shardpipe.execution.failures import Skips, fail
from shardpipe.execution.locate import locate, over, row_keys
from shardpipe.execution.overlap import Timing
from shardpipe.execution.pools import Pools
from shardpipe.execution.slicing import Slicer, located_rows, slice_multiple
from shardpipe.execution.task import NOTHING, Given, Task
from shardpipe.index.hashing import combine
from shardpipe.plan.directives import Prefetch, SkipErrors
from shardpipe.plan.split import WorkerShard
from shardpipe.plan.topology import as_every_worker
from shardpipe.state.stats import Stats

# A task, and a chunk with no rows that can say where its outputs stand.
_Job = tuple[Task, Chunk]


@dataclass(frozen=True)
class StreamRunner:
    """Opens nodes. An indexed node's cursor is the number of its outputs used."""

    epoch: int
    pools: Pools
    in_worker: bool = False
    limit: int = 2**12  # more small objects would not stay in the cache
    prefetch: Prefetch | None = None  # a streamed one downstream, whose pool serves this part
    skipping: SkipErrors | None = None  # likewise
    skips: Skips = field(default_factory=Skips)
    listener: Callable[[Cursor], None] = lambda cursor: None
    witness: Witness = lambda *seen: None
    timing: Timing = field(default_factory=Timing)
    stats: Stats = field(default_factory=Stats)

    def listening(self, listener: Callable[[Cursor], None]) -> StreamRunner:
        return replace(self, listener=listener)

    def open(self, node: Node, cursor: Cursor, epoch: int | None = None) -> Iterator[Chunk]:
        if epoch is not None:
            return replace(self, epoch=epoch).open(node, cursor)
        if node.info.indexed:
            return self._run(self._located(node, cursor or 0), list(node.walk()))
        if isinstance(node, Prefetch) and (pool := self.pools.get(node)):
            limit = min(
                self.limit, max((node.buffer_size or 2**20) // 2, 1) * node.info.rows_per_output
            )
            limit = min(limit, pool.workers * node.info.rows_per_output) if pool.timeout else limit
            chunks = replace(self, prefetch=node, limit=limit).open(node.input, cursor)
            return self.pools.read_ahead(chunks, node)
        if node.traits.one_to_one:
            stages = [node]
            while (source := stages[0].input).traits.one_to_one and not source.info.indexed:
                if self.pools.get(source):
                    break
                stages.insert(0, source)
            skip = next((stage for stage in stages if isinstance(stage, SkipErrors)), self.skipping)
            chunks = replace(self, skipping=skip).open(source, cursor)
            if (multiple := slice_multiple(stages)) > 1:  # or a filter would thin their batches
                chunks = regroup(chunks, multiple, flush=True)
            return self._run(_mapped(stages, chunks), stages)
        assert isinstance(node, Streaming)
        if isinstance(node, WorkerShard) and self.in_worker:
            return self._repeated(node.stream(self, cursor))
        return node.stream(self, cursor)

    def _located(self, node: Node, first: int) -> Iterator[_Job]:
        size = node.info.size or 0
        # Sources that fetch ahead hear of the next job while this one runs.
        early = any(isinstance(source, Reading) and source.reads_ahead for source in node.walk())
        waiting: deque[_Job] = deque()
        for start, stop in pairwise(accumulate(_job_sizes(node), initial=first)):
            if start >= size:
                break
            at = positions(start, min(stop, size), self.epoch)
            with single_threaded():
                task = locate(node, at, self.skipping)
            task.announce()
            keys = cache(partial(row_keys, node, at))
            waiting.append((task, Chunk(NOTHING.block, start.__add__, task.where, keys)))
            if len(waiting) > early:
                yield waiting.popleft()
        yield from waiting

    def _run(self, jobs: Iterator[_Job], nodes: Sequence[Node]) -> Iterator[Chunk]:
        slicer = Slicer(nodes, self.pools, self.limit, self.prefetch, self.skipping, self.timing)
        for task, places, start in slicer.slices(jobs):
            block, weight, failure, read = task.run()
            self.stats.add_read(read)
            if isinstance(block, Holed):
                yield from self.skips.passed(places.part(block, start), block)
            elif len(block):
                yield places.part(block, start)
            if failure:
                fail(failure, failure.place or places.where(start + len(block)))
            slicer.sizer.record(task.count, weight)
            del block, task  # the next slice can have its memory, which is still in the cache

    def _repeated(self, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        for number in count():
            with as_every_worker(combine(self.epoch, number)):
                chunk = next(chunks, None)
            if chunk is None:
                return
            yield chunk


def _job_sizes(node: Node) -> Iterator[int]:
    """The first jobs are small where locating is dear, so that the first output comes soon."""
    most = max(located_rows(node.walk()) // node.info.rows_per_output, 1)
    dear = [
        n.info.size or 1
        for n in node.walk()
        if isinstance(n, Indexed) and not (n.traits.arithmetic or n.traits.keeps_order)
    ]
    # Each round of a cycled node may cost as much as a job, so a tiny one starts lower still.
    lowest = max((most // (8 * min(dear, default=most))).bit_length(), 5)
    shifts = (*range(lowest, 3, -1), 2) if dear else ()
    return chain((max(most >> shift, 1) for shift in shifts), repeat(most))


def _mapped(stages: Sequence[Node], chunks: Iterator[Chunk]) -> Iterator[_Job]:
    placed = any(isinstance(node, Applying) and node.reads_origins for node in stages)
    for chunk in chunks:
        places = list(map(chunk.where, range(len(chunk)))) if placed else None
        task: Task = Given(chunk.block, len(chunk), places)
        keys = cache(chunk.keys)
        for node in stages:
            task = over(node, task, keys)
        yield task, Chunk(NOTHING.block, chunk.cursor, chunk.where, keys)
