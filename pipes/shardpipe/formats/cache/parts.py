"""Writing a cache's parts, and sharing that work among processes that do not talk to each other."""

from __future__ import annotations

import time
from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import msgspec

from shardpipe.core.chunk import Chunk, ChunkReader, joined
from shardpipe.core.faults import store_fault
from shardpipe.execution.cores import for_each
from shardpipe.execution.sections import convert_rows, gather
from shardpipe.formats.cache.manifest import Part, PieceInfo, read_footer, write_footer
from shardpipe.formats.cache.pieces import Origins, encoded, write_piece
from shardpipe.storage.destinations import Destination

PIECE_BYTES = 24 * 2**20  # malloc uses memory again up to 32 MB, and asks the system above that
PATIENCE_SECONDS = 20  # in a store, after which a part that has not come is taken over
STREAM_PATIENCE_SECONDS = 600


class Turns:
    """Who writes which of a folder's files.

    On a disk it is whoever gets the file's lock. A store has none, so there each rank has files of
    its `own`. It takes over the others' once none has come for long. The first upload stays.
    """

    def __init__(self, folder: Destination, own: Container[str], patience: float) -> None:
        self._folder, self._own, self._patience = folder, own, patience
        self._found, self._moved = set(folder.list()), time.monotonic()

    def is_written(self, name: str) -> bool:
        """In a store, as of the last look."""
        return name in self._found if self._folder.remote else bool(self._folder.find(name))

    @contextmanager
    def claim(self, name: str, wait: bool) -> Iterator[bool]:
        if not self._folder.remote:
            with (self._folder / "locks").lock(name, wait) as claimed:
                yield claimed
        elif name in self._own:
            began = time.monotonic()
            self._found |= {name} if self._folder.find(name) else set()
            yield True
            self._found.add(name)
            self._moved = time.monotonic()
            self._patience = max(self._patience, 2 * (self._moved - began))
        else:
            if wait:
                self._await(name)
            yield wait
            self._found |= {name} if wait else set()  # which is no sign of the others' progress

    def _await(self, name: str) -> None:
        pause = 0.05
        while name not in self._found:
            if (found := set(self._folder.list())) - self._found:
                self._moved = time.monotonic()
            self._found = found
            if name in found or time.monotonic() > self._moved + self._patience:
                break
            time.sleep(pause := min(2 * pause, self._patience / 10))


class CacheParts:
    """A `PartStore`. A part's footer is its receipt. `trace` gives the origins of some rows."""

    def __init__(
        self,
        folder: Destination,
        name_of: Callable[[int], str],
        turns: Turns,
        trace: Callable[[list[Chunk]], Origins | None],
        streamed: bool,
    ) -> None:
        self._folder, self._name_of, self._turns = folder, name_of, turns
        self._trace, self._streamed = trace, streamed

    def claim(self, number: int, wait: bool) -> AbstractContextManager[bool]:
        """Whoever has the manifest's turn writes a stream."""
        return (
            nullcontext(True) if self._streamed else self._turns.claim(self._name_of(number), wait)
        )

    def receipt(self, number: int) -> dict[str, Any] | None:
        if not self._streamed:
            return {} if self._turns.is_written(self._name_of(number)) else None
        file = self._folder.find(self._name_of(number))
        return read_footer(file) if file else None

    def write(self, number: int, chunks: Iterator[Chunk], stream: ChunkReader | None) -> None:
        pieces = []
        with self._folder.writing(self._name_of(number), keep=True) as handle:
            for group in gather(chunks, PIECE_BYTES):
                piece, start = convert_rows(joined(group), encoded, "cache()"), handle.tell()
                write_piece(handle, piece._replace(origins=self._trace(group)))
                lengths = {name: own for name, own in piece.lengths().items() if type(name) is str}
                totals = {name: int(own.sum()) for name, own in lengths.items()}
                pieces.append([handle.tell() - start, len(piece.array), totals])
            after = {"mark": stream.cursor(), "ended": stream.ended} if stream else {}
            write_footer(handle, {"pieces": pieces, **after})
        if stream and self._folder.remote and (self.receipt(number) or {}).get("pieces") != pieces:
            raise Overtaken

    def describe(self, count: int) -> list[Part]:
        """The first `count` parts, for the manifest."""
        return for_each(self._describe, list(map(self._name_of, range(count))), self._folder.remote)

    def _describe(self, name: str) -> Part:
        if not (file := self._folder.find(name)) or not (footer := read_footer(file)):
            problem = f"{self._folder / name} is missing or damaged; delete it to build it anew"
            raise store_fault(OSError(problem))
        return Part(name, file.size, msgspec.convert(footer["pieces"], list[PieceInfo]))


class Overtaken(Exception):
    """Another process has stored this part of a stream first, and ended it at another row."""
