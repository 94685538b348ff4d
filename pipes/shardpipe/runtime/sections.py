"""Running a plan a section at a time, for work that is stored, shared out and taken up again."""

from __future__ import annotations

import os
import socket
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import copy_context
from dataclasses import field
from functools import partial
from pathlib import Path
from typing import BinaryIO, TypeVar

from shardpipe.block import Block
from shardpipe.chunk import Chunk, Mark, joined
from shardpipe.errors import add_context
from shardpipe.node import ENDLESS, At, Flow, Node, Pull, Size, stage
from shardpipe.runtime import flow
from shardpipe.runtime.pools import Pools
from shardpipe.runtime.progress import progress_bar
from shardpipe.runtime.topology import NESTED
from shardpipe.stages.device import delivered

T = TypeVar("T")


@stage
class _Range(Node):
    start: int
    stop: int

    keeps_order = True

    def length(self, *sizes: Size) -> Size:
        return self.stop - self.start

    def locate(self, at: At) -> Sequence[Pull]:
        return [Pull(at.moved(at.positions + self.start))]


@stage
class Section(Node):
    """The outputs of an indexed node within `bounds`, which change while its pools live on."""

    bounds: list[int] = field(default_factory=list)

    streams = True

    def stream(self, flow: Flow, mark: Mark) -> Iterator[Chunk]:
        start, stop = self.bounds
        return flow.open(_Range(self.inputs, start, min(stop, self.input.size or 0)), None)


@contextmanager
def running(plan: Node, epoch: int) -> Iterator[Callable[[Mark], Iterator[Chunk]]]:
    """A function that opens a bound plan at a mark, as often as wanted."""
    context = copy_context()
    context.run(NESTED.set, True)
    with ExitStack() as stack:
        for node in plan.walk():
            node.prepare()
            stack.callback(node.finish)
        run = flow.Flow(epoch, stack.enter_context(Pools(plan, epoch)))
        if (bar := progress_bar(plan)) is not None:
            stack.callback(bar.close)

        def chunks(mark: Mark) -> Iterator[Chunk]:
            pulled = iter(partial(context.run, next, run.open(plan, mark), None), None)
            for chunk in delivered((chunk for chunk in pulled), plan):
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


@contextmanager
def drafted(path: Path, tag: str = "") -> Iterator[tuple[Path, BinaryIO]]:
    """A hidden file beside `path`, which is gone afterwards unless the caller has renamed it.

    With no tag the caller must hold a lock, and the draft replaces what a killed run left.
    """
    draft = path.with_name(f".{path.name}.{tag or socket.gethostname()}.draft")
    try:
        with open(draft, "w+b") as handle:
            yield draft, handle
    finally:
        draft.unlink(missing_ok=True)


def synced(handle: BinaryIO) -> None:
    handle.flush()
    os.fsync(handle.fileno())


def save(path: Path, data: bytes) -> None:
    """Write a small file whole, under the caller's lock."""
    with drafted(path) as (draft, handle):
        handle.write(data)
        synced(handle)
        draft.replace(path)


class Cutter:
    """Hands out a stream in parts. `mark` resumes after the rows handed out."""

    def __init__(self, chunks: Iterator[Chunk]) -> None:
        self._chunks = chunks
        self._chunk: Chunk | None = None
        self._used = 0
        self.ended = False

    def take(self, rows: int = ENDLESS, nbytes: int = ENDLESS) -> Iterator[Chunk]:
        while rows and nbytes > 0:
            if self._chunk is None or self._used == len(self._chunk):
                if (chunk := next(self._chunks, None)) is None:
                    self.ended = True
                    return
                self._chunk, self._used = chunk, 0
            part = self._chunk.cut(self._used, min(self._used + rows, len(self._chunk)))
            self._used += len(part)
            rows, nbytes = rows - len(part), nbytes - part.block.nbytes()
            yield part

    def mark(self) -> Mark:
        return self._chunk and self._chunk.mark(self._used)
