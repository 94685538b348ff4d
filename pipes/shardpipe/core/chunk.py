"""Chunks: the blocks of a streamed plan, each able to say where it stands."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, TypeAlias

import torch
from torch import Tensor

from shardpipe.core.block import Block, Ints, Ragged, join
from shardpipe.core.info import ENDLESS
from shardpipe.index.hashing import Key, extend

# A JSON-safe place in a stream, which only the stage that made it can read. None is the start.
Cursor: TypeAlias = Any
_YOUNG, _LEAST_ROWS = 512, 16


@dataclass(slots=True, eq=False)
class Chunk:
    """A block that is never empty. The rest is lazy, because it is seldom asked for.

    Those functions outlive the rows and should not hold them: memory used again soon is faster.
    """

    block: Block
    cursor: Callable[[int], Cursor]  # resumes after this many of the rows
    where: Callable[[int], str]  # this row's place in the data
    keys: Callable[[], Tensor]  # (rows,): what each row's randomness is made from

    def __len__(self) -> int:
        return len(self.block)

    def cut(self, start: int, stop: int) -> Chunk:
        if stop - start == len(self):
            return self
        return self.part(self.block.cut(start, stop), start)

    def part(self, block: Block, start: int) -> Chunk:
        """A chunk whose row i comes from row `start + i` of this one."""
        cursor, where, keys, stop = self.cursor, self.where, self.keys, start + len(block)
        return Chunk(
            block,
            lambda i: cursor(start + i),
            lambda i: where(start + i),
            lambda: keys()[start:stop],
        )

    def derive(self, block: Block, parents: Ints, cursor: Callable[[int], Cursor]) -> Chunk:
        """A chunk whose row i comes from row `parents[i]` of this one."""
        where, keys = self.where, self.keys
        return Chunk(
            block,
            cursor,
            lambda i: where(int(parents[i])),
            lambda: keys()[torch.from_numpy(parents)],
        )

    def take(self, rows: Ints, cursor: Callable[[int], Cursor]) -> Chunk:
        return self.derive(self.block.take(rows), rows, cursor)

    def keep(self, rows: Ints) -> Chunk:
        """Some of the rows, in their order; a resume goes on right after the last one used."""
        cursor = self.cursor
        return self.take(rows, lambda i: cursor(int(rows[i - 1]) + 1 if i else 0))

    def listed(self, offsets: Ints, cursor: Callable[[int], Cursor]) -> Chunk:
        """A list for each run of the rows, which has the place of its first."""
        return self.derive(Ragged(self.block, offsets), offsets[:-1], cursor)

    def salted(self, salt: Key) -> Chunk:
        """The same rows, with keys that depend on `salt` too: one for all, or one each."""
        keys = self.keys
        return Chunk(self.block, self.cursor, self.where, lambda: extend(keys(), salt))

    def under(self, label: Any, *later: Cursor) -> Chunk:
        """The same rows, with cursors of the form `[label, cursor, *later]`."""
        cursor = self.cursor
        return Chunk(self.block, lambda i: [label, cursor(i), *later], self.where, self.keys)

    def counted(self, before: int) -> Chunk:
        """The same rows, with cursors of the form `[rows so far, cursor]`."""
        cursor = self.cursor
        return Chunk(self.block, lambda i: [before + i, cursor(i)], self.where, self.keys)


def joined(chunks: list[Chunk]) -> Chunk:
    """One chunk with the rows of several."""
    if len(chunks) == 1:
        return chunks[0]
    starts = list(accumulate(map(len, chunks), initial=0))
    cursors, wheres, keys = zip(*((c.cursor, c.where, c.keys) for c in chunks), strict=True)

    def cursor(i: int) -> Cursor:
        k = max(bisect_left(starts, i) - 1, 0)
        return cursors[k](i - starts[k])

    def where(i: int) -> str:
        k = bisect_right(starts, i) - 1
        return wheres[k](i - starts[k])  # type: ignore[no-any-return]

    block = join([chunk.block for chunk in chunks])
    return Chunk(block, cursor, where, lambda: torch.cat([own() for own in keys]))


def in_pieces(chunk: Chunk) -> Iterator[Chunk]:
    """Pieces whose rows die young. Thousands of new objects at once set off full collections."""
    count = len(chunk)
    size = count if count <= _LEAST_ROWS else count * _YOUNG // max(chunk.block.containers(), 1)
    size = max(size, _LEAST_ROWS)
    return (chunk.cut(start, min(start + size, count)) for start in range(0, count, size))


def regroup(chunks: Iterable[Chunk], size: int, *, flush: bool = False) -> Iterator[Chunk]:
    """The same rows in chunks of a multiple of `size`, but for the last.

    With `flush`, rows that are waiting when the input fails still come out before the error.
    """
    waiting: list[Chunk] = []
    count = 0
    try:
        for chunk in chunks:
            count += len(chunk)
            if count < size:
                waiting.append(chunk)
                continue
            count %= size
            used = len(chunk) - count
            ready = joined([*waiting, chunk.cut(0, used)])
            waiting = [chunk.cut(used, len(chunk))] if count else []
            yield ready
    except Exception:
        if flush and waiting:
            yield joined(waiting)
        raise
    if waiting:
        yield joined(waiting)


def in_windows(chunks: Iterable[Chunk], size: int) -> Iterator[Chunk]:
    """The same rows in chunks of `size`, but for the last."""
    for chunk in regroup(chunks, size):
        for start in range(0, len(chunk), size):
            yield chunk.cut(start, min(start + size, len(chunk)))


def window_cursors(
    window: Chunk, label: int, next_label: int, used: int, outputs: int
) -> Callable[[int], Cursor]:
    """For a window that gives so many `outputs`, of which an earlier pass has `used` some.

    A cursor is a window's label, the outputs used of it, and the input's cursor at its start.
    """
    cursor, rows = window.cursor, len(window)

    def mark(count: int) -> Cursor:
        if used + count == outputs:
            return [next_label, 0, cursor(rows)]
        return [label, used + count, cursor(0)]

    return mark


class ChunkReader:
    """Uses a stream a few rows at a time. It pulls no chunk early, so an error waits its turn."""

    def __init__(self, chunks: Iterator[Chunk]) -> None:
        self._chunks = chunks
        self._chunk: Chunk | None = None
        self._used = self._size = 0
        self.ended = False

    def ready(self) -> int:
        """The rows in hand, which are none only at the end."""
        if self._used == self._size:
            if (chunk := next(self._chunks, None)) is None:
                self.ended = True
            else:
                self._chunk, self._used, self._size = chunk, 0, len(chunk)
        return self._size - self._used

    def take(self, count: int) -> Chunk:
        """Some of the rows in hand."""
        assert self._chunk is not None
        self._used += count
        return self._chunk.cut(self._used - count, self._used)

    def upto(self, rows: int = ENDLESS, nbytes: int = ENDLESS) -> Iterator[Chunk]:
        while rows and nbytes > 0 and (ready := self.ready()):
            part = self.take(min(rows, ready))
            rows, nbytes = rows - len(part), nbytes - part.block.nbytes()
            yield part

    def cursor(self) -> Cursor:
        """Resumes after the rows taken."""
        return self._chunk and self._chunk.cursor(self._used)
