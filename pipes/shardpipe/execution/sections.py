"""Running a plan into numbered parts, so that a rerun or another process does only what is left.

`write` and `cache` differ only in their store. Processes share the work by locks, which a kill
gives up.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeVar, cast

from filelock import FileLock, Timeout

from shardpipe.core.block import Block
from shardpipe.core.chunk import Chunk, Cursor, joined
from shardpipe.core.chunk_reader import ChunkReader
from shardpipe.core.errors import add_context
from shardpipe.core.info import ENDLESS
from shardpipe.core.node import Node, Traits, stage
from shardpipe.core.protocols import StreamContext, Streaming
from shardpipe.core.transfer import deliver
from shardpipe.execution.progress import progress_bar
from shardpipe.execution.run import run
from shardpipe.execution.stream import StreamRunner
from shardpipe.plan.resume import Remainder
from shardpipe.plan.topology import nested

T = TypeVar("T")


class PartStore(Protocol):
    def lock(self, name: object) -> FileLock: ...

    def receipt(self, number: int) -> dict[str, Any] | None:
        """None until the part is finished. A stream's has the cursor after it, as "mark"."""

    def write(self, number: int, chunks: Iterator[Chunk], stream: ChunkReader | None) -> None:
        """Store a part whole or not at all. `stream` is where the chunks are being taken from."""


@stage
class Section(Streaming):
    """Those outputs of an indexed node that belong to the part being written."""

    traits = Traits("select", streams=True)

    def stream(self, context: StreamContext, cursor: Cursor) -> Iterator[Chunk]:
        rows = cast(_PartRunner, context).rows
        return context.open(Remainder(self.inputs, rows.start, stop=rows.stop), None)


@dataclass(frozen=True)
class _PartRunner(StreamRunner):
    """It carries a part's bounds, so that one plan and its pools serve all parts."""

    rows: range = range(0)


def write_sections(
    store: PartStore, plan: Node, epoch: int, numbers: Iterable[int], rows: int
) -> None:
    """Write each of these parts from its own `rows` positions of the plan's `Section`."""
    with running(plan, epoch) as open_plan:
        for timeout in 0, -1:  # then wait for others' parts, and write those of any that died
            busy = []
            for number in (number for number in numbers if store.receipt(number) is None):
                try:
                    turn = store.lock(number).acquire(timeout)
                except Timeout:
                    busy.append(number)
                    continue
                with turn:
                    if store.receipt(number) is None:
                        section = range(number * rows, (number + 1) * rows)
                        store.write(number, open_plan(None, section), None)
            numbers = busy


def write_stream(
    store: PartStore,
    plan: Node,
    epoch: int,
    numbers: Iterator[int],
    lock: object,
    *,
    rows: int = ENDLESS,
    nbytes: int = ENDLESS,
) -> int:
    """Go on after the first run of finished parts, and return the first number left unused."""
    with running(plan, epoch) as open_plan, store.lock(lock):
        cursor = None
        while receipt := store.receipt(number := next(numbers)):
            if receipt.get("ended"):
                return next(numbers)
            cursor = receipt["mark"]
        stream = ChunkReader(open_plan(cursor))
        while not stream.ended:
            store.write(number, stream.upto(rows, nbytes), stream)
            number = next(numbers)
    return number


@contextmanager
def running(plan: Node, epoch: int) -> Iterator[Callable[..., Iterator[Chunk]]]:
    """A function that opens a bound plan at a cursor or a section, as often as wanted."""
    call = nested()
    with run(plan, epoch) as runner, ExitStack() as stack:
        if (bar := progress_bar(plan)) is not None:
            stack.callback(bar.close)

        def open_plan(cursor: Cursor = None, section: range = range(0)) -> Iterator[Chunk]:
            chunks = _PartRunner(**vars(runner), rows=section).open(plan, cursor)
            pulled = iter(partial(call, next, chunks, None), None)
            for chunk in deliver((chunk for chunk in pulled), plan):
                yield chunk
                if bar is not None:
                    bar.update(len(chunk))

        yield open_plan


def converted(
    chunks: Iterable[Chunk], convert: Callable[[Block], T], nbytes: int, doing: str
) -> Iterator[T]:
    """`convert` on about `nbytes` of rows at a time. An error names the first bad row."""
    for chunk in _gather(chunks, nbytes):
        try:
            result = convert(chunk.block)
        except Exception as error:
            place = chunk.where(_find_bad_row(chunk.block, convert))
            add_context(error, f"in {doing}, on {place}" if place else f"in {doing}")
            raise
        yield result


def _gather(chunks: Iterable[Chunk], nbytes: int) -> Iterator[Chunk]:
    waiting, weight = [], 0
    for chunk in chunks:
        waiting.append(chunk)
        if (weight := weight + chunk.block.nbytes() + len(chunk)) >= nbytes:
            yield joined(waiting)
            waiting, weight = [], 0
    if waiting:
        yield joined(waiting)


def _find_bad_row(block: Block, convert: Callable[[Block], object]) -> int:
    good, bad = 0, len(block)
    while bad - good > 1:
        try:
            convert(block.cut(0, middle := (good + bad) // 2))
            good = middle
        except Exception:
            bad = middle
    return good
