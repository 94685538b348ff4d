"""Which decoded pieces a process holds, and the threads that decode them ahead of their turn.

A piece is a block, or a part of a large one. It is held while announced rows of it are due.
"""

from __future__ import annotations

import multiprocessing
import os
import threading
from collections import Counter, OrderedDict
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cache as once
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any, BinaryIO

import pyarrow as pa
from torch.utils.data import get_worker_info

from shardpipe.core.faults import blaming_the_store, is_store_fault
from shardpipe.execution.cores import default_threads
from shardpipe.execution.threads import Threads
from shardpipe.formats.tables.packed import Piece
from shardpipe.plan.row_groups import BUDGET
from shardpipe.storage import cache
from shardpipe.storage.files import File
from shardpipe.storage.remote import REQUESTS

if TYPE_CHECKING:
    from shardpipe.formats.tables.base import Tables

_AHEAD_BYTES = 2**27
_AHEAD_PIECES = 64
_RECENT_BYTES = 2**26
_MAPPED_DISCOUNT = BUDGET // _RECENT_BYTES  # a mapped piece takes no private memory


class _Recent:
    """The pieces used last, of all sources."""

    def __init__(self) -> None:
        self._lock, self._bytes = threading.Lock(), 0
        self._pieces: OrderedDict[Any, tuple[Piece, int]] = OrderedDict()

    def get(self, key: Any) -> Piece | None:
        with self._lock:
            if key not in self._pieces:
                return None
            self._pieces.move_to_end(key)
            return self._pieces[key][0]

    def put(self, key: Any, piece: Piece, mapped: bool) -> None:
        size = piece.batch.get_total_buffer_size()
        weight = 2**14 + size // (_MAPPED_DISCOUNT if mapped else 1)
        with self._lock:
            self._bytes += weight - self._pieces.pop(key, (None, 0))[1]
            self._pieces[key] = piece, weight
            while self._bytes > _RECENT_BYTES and len(self._pieces) > 1:
                self._bytes -= self._pieces.popitem(last=False)[1][1]


@once
def _recent(pid: int) -> _Recent:
    return _Recent()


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

    def __init__(self, tables: Tables) -> None:
        self.tables, self._decodes = tables, tables.decodes

    def get(self, needed: list[int], epoch: int) -> Iterator[Piece]:
        # The processes of a pool each get rows of all the open blocks. And with no cursor
        # kept, each later piece of a block would be decoded from its start.
        pooled = multiprocessing.parent_process() is not None
        for piece in needed:
            later = piece > 0 and self.tables.owners[piece - 1] == self.tables.owners[piece]
            yield self._load(piece, epoch, pooled or later, {})

    def used(self, counts: dict[int, int]) -> None:
        """So many rows of each piece have been read."""

    def _load(
        self, piece: int, epoch: int, share: bool, cursors: dict[int, tuple[int, Iterator[Any]]]
    ) -> Piece:
        tables, recent = self.tables, _recent(os.getpid())
        if found := recent.get(key := (tables.form, piece)):
            return found
        block = int(tables.owners[piece])
        first, stop = tables.pieces_of(block)
        last, count = self._decodes.get(piece, (epoch, 0))
        self._decodes[piece] = epoch, (count := 1 + count * (last == epoch))
        # An order that keeps coming back to a block is served from the disk too.
        if mapped := share or count > 2 or tables.file_of(block).remote:
            with blaming_the_store():
                data = cache.shared(f"table 4 {tables.form} {block}", partial(self._write, block))
            batch = pa.ipc.open_file(pa.py_buffer(data)).get_batch(piece - first)
        else:
            at, cursor = cursors.pop(block, (stop, iter(())))
            if at > piece:
                at, cursor = first, tables.pieces(block)
            with _unchanged(tables.file_of(block)):
                batch = next(islice(cursor, piece - at, None))
            if piece + 1 < stop:
                cursors[block] = piece + 1, cursor
        recent.put(key, found := Piece(batch), mapped)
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


def _end_turn(turn: threading.Event, future: Future[Piece]) -> None:
    turn.set()


class Schedule(Decoder):
    """One pass, in which rows are announced before they are read."""

    def __init__(self, tables: Tables) -> None:
        super().__init__(tables)
        self._decodes = {}  # another pass over the same epoch is no coming back
        remote = any(file.remote for file in tables.files)
        threads = REQUESTS if remote else default_threads()
        self.name = f"shardpipe-{id(self):x}"  # of its threads
        self._pool = Threads(threads, self.name)
        # Workers take batches in turn, so each would decode all the rank's blocks.
        self._share = (worker := get_worker_info()) is not None and worker.num_workers > 1
        self._lock, self._epoch, self._closed = threading.Lock(), 0, False
        self._due: Counter[int] = Counter()  # rows, by piece
        self._queue: OrderedDict[int, None] = OrderedDict()  # not begun, in order of need
        self._ahead: dict[int, int] = {}  # the bytes of those begun and not yet used
        self._private: dict[int, int] = {}  # and of those held in this process's own memory
        self._held: dict[int, Future[Piece]] = {}
        self._cursors: dict[int, tuple[int, Iterator[Any]]] = {}  # in blocks of several pieces
        self._turns: dict[int, threading.Event] = {}  # set when the last to ask is done with one

    def expect(self, counts: dict[int, int], epoch: int) -> None:
        with self._lock:
            self._epoch = epoch
            self._due.update(counts)
            self._queue.update((piece, None) for piece in counts if piece not in self._held)
            self._top_up()

    def get(self, needed: list[int], epoch: int) -> Iterator[Piece]:
        with self._lock:
            if self._closed:
                return super().get(needed, epoch)
            futures = [self._held.get(piece) or self._begin(piece) for piece in needed]
            for piece in needed:
                self._ahead.pop(piece, None)
            self._top_up()
        return map(Future.result, futures)

    def used(self, counts: dict[int, int]) -> None:
        with self._lock:
            for piece, count in counts.items():
                self._due[piece] -= count
                if self._due[piece] <= 0:
                    del self._due[piece]
                    self._held.pop(piece, None)
                    self._private.pop(piece, None)

    def prune(self) -> None:
        """Let go of the pieces that were asked for, but of which no row is due."""
        with self._lock:
            idle = self._held.keys() - self._due.keys()
        self.used(dict.fromkeys(idle, 0))

    def close(self) -> None:
        self._closed = True
        self._pool.shutdown()
        self._held.clear()
        self._cursors.clear()

    def _top_up(self) -> None:
        while self._queue and len(self._ahead) < _AHEAD_PIECES:
            piece = next(iter(self._queue))
            if self._ahead and sum(self._ahead.values()) + self._weight(piece) > _AHEAD_BYTES:
                return
            self._begin(piece)

    def _weight(self, piece: int) -> int:
        return int(self.tables.weights[piece])

    def _begin(self, piece: int) -> Future[Piece]:
        """A block is decoded from its start, so its pieces that are due begin in their order."""
        block = int(self.tables.owners[piece])
        first, stop = self.tables.pieces_of(block)
        for each in [*(p for p in range(first, piece) if p in self._queue), piece]:
            self._queue.pop(each, None)
            self._ahead[each] = weight = self._weight(each)
            share = self._share or sum(self._private.values()) + weight > BUDGET
            self._private[each] = 0 if share else weight
            before, done = self._turns.get(block), threading.Event()
            if stop - first > 1:
                self._turns[block] = done
            self._held[each] = self._pool.submit(self._run, each, self._epoch, share, before)
            self._held[each].add_done_callback(partial(_end_turn, done))  # even if it is cancelled
        return self._held[piece]

    def _run(self, piece: int, epoch: int, share: bool, before: threading.Event | None) -> Piece:
        if before:
            before.wait()
        found = self._load(piece, epoch, share, self._cursors)
        with self._lock:
            if self._private.get(piece):  # a footer only hints at the size
                self._private[piece] = found.batch.get_total_buffer_size()
        return found
