"""Running a plan a section at a time, for work that is stored, shared out and taken up again."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import field
from functools import partial
from typing import TypeVar

from shardpipe.core.block import Block
from shardpipe.core.chunk import Chunk, Cursor, joined
from shardpipe.core.errors import add_context
from shardpipe.core.node import Node, Traits, stage
from shardpipe.core.protocols import StreamContext, Streaming
from shardpipe.core.transfer import deliver
from shardpipe.execution.progress import progress_bar
from shardpipe.execution.run import run
from shardpipe.plan.resume import Remainder
from shardpipe.plan.topology import nested

T = TypeVar("T")


@stage
class Section(Streaming):
    """The outputs of an indexed node within `bounds`, which change while its pools live on."""

    bounds: list[int] = field(default_factory=list)

    traits = Traits("select", streams=True)

    def stream(self, context: StreamContext, cursor: Cursor) -> Iterator[Chunk]:
        start, stop = self.bounds
        return context.open(Remainder(self.inputs, start, stop=stop), None)


@contextmanager
def running(plan: Node, epoch: int) -> Iterator[Callable[[Cursor], Iterator[Chunk]]]:
    """A function that opens a bound plan at a cursor, as often as wanted."""
    call = nested()
    with ExitStack() as stack:
        runner = stack.enter_context(run(plan, epoch))
        if (bar := progress_bar(plan)) is not None:
            stack.callback(bar.close)

        def chunks(cursor: Cursor) -> Iterator[Chunk]:
            pulled = iter(partial(call, next, runner.open(plan, cursor), None), None)
            for chunk in deliver((chunk for chunk in pulled), plan):
                yield chunk
                if bar is not None:
                    bar.update(len(chunk))

        yield chunks


def converted(
    chunks: Iterable[Chunk], convert: Callable[[Block], T], nbytes: int, doing: str
) -> Iterator[T]:
    """`convert` on about `nbytes` of rows at a time. An error names the first bad row."""
    for chunk in _gathered(chunks, nbytes):
        try:
            result = convert(chunk.block)
        except Exception as error:
            place = chunk.where(_culprit(chunk.block, convert))
            add_context(error, f"in {doing}, on {place}" if place else f"in {doing}")
            raise
        yield result


def _gathered(chunks: Iterable[Chunk], nbytes: int) -> Iterator[Chunk]:
    waiting, weight = [], 0
    for chunk in chunks:
        waiting.append(chunk)
        if (weight := weight + chunk.block.nbytes() + len(chunk)) >= nbytes:
            yield joined(waiting)
            waiting, weight = [], 0
    if waiting:
        yield joined(waiting)


def _culprit(block: Block, convert: Callable[[Block], object]) -> int:
    good, bad = 0, len(block)
    while bad - good > 1:
        try:
            convert(block.cut(0, middle := (good + bad) // 2))
            good = middle
        except Exception:
            bad = middle
    return good
