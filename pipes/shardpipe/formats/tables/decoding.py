"""Decoding pieces of tables, into a process's own memory or into the cache folder.

A piece is a block, or a part of a large one. It is held while announced rows of it are due.
"""

from __future__ import annotations

import multiprocessing
import os
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache as once
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import pyarrow as pa
from cachetools import LRUCache
from torch.utils.data import get_worker_info

from shardpipe.core.faults import blaming_the_store, is_store_fault
from shardpipe.execution.cores import COMPUTE, IO
from shardpipe.execution.read_ahead import ReadAhead
from shardpipe.formats.tables.packed import Piece
from shardpipe.plan.row_groups import BUDGET
from shardpipe.storage import cache
from shardpipe.storage.files import File, sizes_of

if TYPE_CHECKING:
    from shardpipe.formats.tables.base import Tables

_AHEAD_PIECES = 64
_RECENT_BYTES = 2**26
_MAPPED_DISCOUNT = BUDGET // _RECENT_BYTES  # a mapped piece takes no private memory

_private: dict[object, int] = {}  # the bytes of each piece that passes hold in private memory


@once
def _recent(pid: int, size: int) -> tuple[LRUCache[Any, tuple[Piece, int]], threading.Lock]:
    """The pieces used last, of all sources, with their weights. A huge one is kept alone."""
    return LRUCache(size or 1, lambda entry: min(entry[1], size or 1)), threading.Lock()


@contextmanager
def _unchanged(file: File) -> Iterator[None]:
    """Whatever was decoded, rows or an error, counts only if the file is still the same."""
    try:
        with blaming_the_store():
            yield
    except Exception as error:
        if not is_store_fault(error):
            file.check()
        raise
    file.check()


class Decoder:
    """Decodes a piece when asked, in the caller's thread."""

    _passing: deque[Path] | None = None

    def __init__(self, tables: Tables) -> None:
        self.tables, self._decodes = tables, tables.decodes

    def get(self, needed: list[int], epoch: int) -> Iterator[Piece]:
        # The processes of a pool each get rows of all the open blocks. And with no cursor
        # kept, each later piece of a block would be decoded from its start.
        pooled = multiprocessing.parent_process() is not None
        for piece in needed:
            later = piece > self.tables.pieces_of(self.tables.owner(piece))[0]
            yield self._load(piece, epoch, pooled or later, {})

    def used(self, counts: dict[int, int]) -> None:
        """So many rows of each piece have been read."""

    def _load(
        self, piece: int, epoch: int, share: bool, cursors: dict[int, tuple[int, Iterator[Any]]]
    ) -> Piece:
        tables, (recent, lock) = self.tables, _recent(os.getpid(), _RECENT_BYTES)
        with lock:
            if entry := recent.get(key := (tables.form, piece)):
                return entry[0]
        block = tables.owner(piece)
        first, stop = tables.pieces_of(block)
        last, count = self._decodes.get(piece, (epoch, 0))
        self._decodes[piece] = epoch, (count := 1 + count * (last == epoch))
        kept = self._passing is None
        # An order that keeps coming back to a block is served from the disk too.
        if mapped := share or count > 2 or (kept and tables.file_of(block).remote):
            with blaming_the_store():
                name, write = f"table 5 {tables.form} {block}", partial(self._write, block)
                data = cache.shared(name, write, passing=self._passing)
            batch = pa.ipc.open_file(pa.py_buffer(data)).get_batch(piece - first)
        else:
            at, cursor = cursors.pop(block, (stop, iter(())))
            if at > piece:
                at, cursor = first, tables.pieces(block)
            with _unchanged(tables.file_of(block)):
                batch = next(islice(cursor, piece - at, None))
            if piece + 1 < stop:
                cursors[block] = piece + 1, cursor
        found, size = Piece(batch), batch.get_total_buffer_size()
        with lock:
            recent[key] = found, 2**14 + size // (_MAPPED_DISCOUNT if mapped and kept else 1)
        if tables.lends:
            _ = found.lists  # here, on a thread, and not when the rows are due
        return found

    def _write(self, block: int, target: BinaryIO) -> None:
        with _unchanged(self.tables.file_of(block)):
            pieces = self.tables.pieces(block)
            with pa.ipc.new_file(target, (batch := next(pieces)).schema) as writer:
                writer.write_batch(batch)
                for batch in pieces:
                    writer.write_batch(batch)


class Schedule(Decoder):
    """One pass, in which rows are announced before they are read."""

    def __init__(self, tables: Tables) -> None:
        super().__init__(tables)
        self._decodes = {}  # a new pass over the same epoch does not count as a repeated decode
        self.pool = IO if any(file.remote for file in tables.files) else COMPUTE
        self._passing = cache.passing_for(int(sizes_of(tables.files).sum()))
        self._pieces = ReadAhead(self._decode, tables.weigh, self.pool, _AHEAD_PIECES)
        # Workers take batches in turn, so each would decode all the rank's blocks.
        self._share = (worker := get_worker_info()) is not None and worker.num_workers > 1
        self._epoch = 0
        self._cursors: dict[int, tuple[int, Iterator[Any]]] = {}  # in blocks of several pieces

    def expect(self, counts: dict[int, int], epoch: int) -> None:
        self._epoch = epoch
        self._pieces.expect(counts)

    def get(self, needed: list[int], epoch: int) -> Iterator[Piece]:
        return self._pieces.get(needed)

    def used(self, counts: dict[int, int]) -> None:
        self._pieces.used(counts)

    def close(self) -> None:
        self._pieces.close()
        self._cursors.clear()

    def _decode(self, piece: int) -> Piece:
        """Into the cache folder, once all sources' private pieces fill the budget."""
        first, _ = self.tables.pieces_of(self.tables.owner(piece))
        self._pieces.wait_for(range(first, piece))  # a block is decoded from its start
        _private[claim := object()] = self.tables.weigh(piece)
        if self._share or sum(_private.copy().values()) > BUDGET:
            del _private[claim]
            return self._load(piece, self._epoch, True, self._cursors)
        try:
            found = self._load(piece, self._epoch, False, self._cursors)
        finally:
            del _private[claim]
        if (key := id(found)) not in _private:
            _private[key] = found.batch.get_total_buffer_size()  # a footer only hints at it
            weakref.finalize(found, _private.pop, key, None)
        return found
