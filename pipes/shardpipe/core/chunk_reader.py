"""Using a stream a few rows at a time."""

from __future__ import annotations

from collections.abc import Iterator

from shardpipe.core.chunk import Chunk, Cursor
from shardpipe.core.info import ENDLESS


class ChunkReader:
    """It pulls a chunk only when the one before is used up, so an error waits for its turn."""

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
