"""Running a plan into numbered parts, so that a rerun or another process does only what is left.

`write` and `cache` differ only in their store. Processes share the work by claims on parts,
which a kill gives up.
"""

from __future__ import annotations

import random
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, Protocol, TypeVar, cast

from shardpipe.core.block import Block
from shardpipe.core.chunk import Chunk, ChunkReader, Cursor, joined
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
_BY_POSITION = ContextVar("by_position", default=False)


class PartStore(Protocol):
    def claim(self, number: int, wait: bool) -> AbstractContextManager[bool]:
        """The turn to write a part, or the stream that it begins. False if it must wait."""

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
        for chunk in context.open(Remainder(self.inputs, rows.start, stop=rows.stop), None):
            yield replace(chunk, where=partial(_where, chunk.where, chunk.cursor, rows.start - 1))


def _where(where: Callable[[int], str], used: Callable[[int], int], before: int, row: int) -> Any:
    return before + used(row + 1) if _BY_POSITION.get() else where(row)


def find_position(chunk: Chunk, row: int) -> int:
    """Where in the input of a plan's `Section` one of its outputs comes from.

    Every stage passes `where` on, so that is asked. It is far quicker without making the text.
    """
    token = _BY_POSITION.set(True)
    try:
        return cast(int, chunk.where(row))
    finally:
        _BY_POSITION.reset(token)


@dataclass(frozen=True)
class _PartRunner(StreamRunner):
    """It carries a part's bounds, so that one plan and its pools serve all parts."""

    rows: range = range(0)


def write_sections(
    store: PartStore, plan: Node, epoch: int, sections: Mapping[int, range], together: int = 1
) -> None:
    """Write each of these parts from its own positions of the plan's `Section`.

    So many are claimed `together`, and neighbours among them are one run, so that no pool drains.
    """
    left = [number for number in sections if store.receipt(number) is None]
    with running(plan, epoch) as open_plan:
        # Then wait for others' parts, and write those of any that died.
        for wait, step in (False, together), (True, 1):
            busy = []
            for start in range(0, len(left), step):
                with ExitStack() as claims:
                    runs: list[list[int]] = []
                    for number in left[start : start + step]:
                        if not claims.enter_context(store.claim(number, wait)):
                            busy.append(number)
                        elif store.receipt(number) is not None:
                            continue
                        elif runs and sections[runs[-1][-1]].stop == sections[number].start:
                            runs[-1].append(number)
                        else:
                            runs.append([number])
                    for own in runs:
                        stops = [sections[number].stop for number in own]
                        chunks = open_plan(None, range(sections[own[0]].start, stops[-1]))
                        for number, part in zip(own, _split(chunks, stops), strict=True):
                            store.write(number, part, None)
            left = random.Random().sample(busy, len(busy))  # or all would wait for the same one


def _split(chunks: Iterator[Chunk], stops: list[int]) -> Iterator[Iterator[Chunk]]:
    """The outputs from before each of these positions, in turn."""
    held: list[Chunk] = []

    def before(stop: int) -> Iterator[Chunk]:
        while chunk := held.pop() if held else next(chunks, None):
            place = partial(find_position, chunk)
            if count := bisect_left(range(len(chunk)), stop, key=place):
                yield chunk.cut(0, count)
            if count < len(chunk):
                held.append(chunk.cut(count, len(chunk)))
                return

    yield from map(before, stops[:-1])
    yield chain(held, chunks)


def write_stream(
    store: PartStore,
    plan: Node,
    epoch: int,
    numbers: Iterator[int],
    *,
    rows: int = ENDLESS,
    nbytes: int = ENDLESS,
) -> int:
    """Go on after the first run of finished parts, and return the first number left unused."""
    with running(plan, epoch) as open_plan, store.claim(number := next(numbers), True):
        cursor = None
        while receipt := store.receipt(number):
            cursor, number = receipt["mark"], next(numbers)
            if receipt.get("ended"):
                return number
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
    return (convert_rows(joined(group), convert, doing) for group in gather(chunks, nbytes))


def convert_rows(chunk: Chunk, convert: Callable[[Block], T], doing: str) -> T:
    try:
        return convert(chunk.block)
    except Exception as error:
        place = chunk.where(_find_bad_row(chunk.block, convert))
        add_context(error, f"in {doing}, on {place}" if place else f"in {doing}")
        raise


def gather(chunks: Iterable[Chunk], nbytes: int) -> Iterator[list[Chunk]]:
    waiting, weight = [], 0
    for chunk in chunks:
        waiting.append(chunk)
        if (weight := weight + chunk.block.nbytes()) >= nbytes:
            yield waiting
            waiting, weight = [], 0
    if waiting:
        yield waiting


def _find_bad_row(block: Block, convert: Callable[[Block], object]) -> int:
    good, bad = 0, len(block)
    while bad - good > 1:
        try:
            convert(block.cut(0, middle := (good + bad) // 2))
            good = middle
        except Exception:
            bad = middle
    return good
