"""Ranges of remote or compressed files, fetched into the cache a little before they are needed."""

from __future__ import annotations

import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, BinaryIO

import numpy as np

from shardpipe.core.block import Block, Ints, Objects
from shardpipe.core.errors import Interrupted
from shardpipe.core.faults import store_fault
from shardpipe.execution.threads import Threads, pause
from shardpipe.storage import cache
from shardpipe.storage.cache import Buffer
from shardpipe.storage.files import File, version_of
from shardpipe.storage.remote import REQUESTS

BLOCK_BYTES = 2**22  # of a remote file; part of what decides the order of a shuffle
_AHEAD_BYTES = 2**28
_COPIED_BYTES = 2**20


class _Unfetched(Exception):
    """The first row whose block failed, and the cause."""


def fetching(make: Callable[[Ints], Block], positions: Ints) -> Block:
    """`make(positions)`, which reads shelves; the rows before one that fails are delivered."""
    try:
        return make(positions)
    except _Unfetched as stop:
        row, cause = stop.args
    raise Interrupted(fetching(make, positions[:row]) if row else Objects([]), cause)


class _Pass:
    """What one process knows of the rows to come."""

    def __init__(self) -> None:
        self.lock, self.over = threading.RLock(), False
        self.pool = Threads(REQUESTS, "shardpipe-fetch")
        self.due: Counter[int] = Counter()  # rows, by block
        self.queue: dict[int, None] = {}  # blocks to fetch, in order
        self.ahead: dict[int, int] = {}  # the sizes of those begun and not yet used
        self.held: dict[int, Buffer] = {}


class RangeCache:
    """Block i is the contents of `files[numbers[i]]` from `starts[i]` to `stops[i]`."""

    def __init__(self, files: Sequence[File], numbers: Ints, starts: Ints, stops: Ints) -> None:
        self.files, self.numbers, self.starts, self.stops = files, numbers, starts, stops
        self.largest = int((stops - starts).max(initial=0))
        self._passes: dict[int, _Pass] = {}  # by pid

    def __reduce__(self) -> tuple[Any, ...]:
        return RangeCache, (self.files, self.numbers, self.starts, self.stops)

    def expect(self, blocks: Ints) -> None:
        """Rows of these blocks, one each, will be asked for in this order."""
        state = self._state()
        unique, first, counts = np.unique(blocks, return_index=True, return_counts=True)
        with state.lock:
            state.due.update(dict(zip(unique.tolist(), counts.tolist(), strict=True)))
            for block in unique[first.argsort()].tolist():
                if block not in state.held and block not in state.ahead:
                    state.queue[block] = None
            self._top_up(state)

    def get(self, blocks: Ints) -> tuple[list[Buffer], Ints]:
        """The bytes for a row in each of these blocks: some buffers, and which is each row's."""
        state = self._state()
        unique, first, which, counts = np.unique(blocks, True, True, True)
        used = dict(zip(unique.tolist(), counts.tolist(), strict=True))
        with state.lock:
            found = {block: state.held[block] for block in used if block in state.held}
            missing = [block for block in unique[first.argsort()].tolist() if block not in found]
            unbegun = [block for block in missing if block not in state.ahead]
            for block in missing:
                state.queue.pop(block, None)
                state.ahead.pop(block, None)
            self._top_up(state)
        with Threads(REQUESTS) as pool:
            results = (pool.map if len(unbegun) > 1 else map)(self._load, missing)
            for block in missing:
                try:
                    found[block] = next(results)
                except Exception as error:
                    raise _Unfetched(int((blocks == block).argmax()), store_fault(error)) from None
        with state.lock:
            state.due -= Counter(used)
            state.held = {b: data for b, data in state.held.items() if b in state.due} | found
        return [found[block] for block in used], which

    def finish(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        # At exit the threads have ended, and this module's names may be gone.
        if not exiting() and (state := self._passes.pop(os.getpid(), None)):
            with state.lock:
                state.over = True
            state.pool.shutdown()

    def _state(self) -> _Pass:
        return self._passes.get(os.getpid()) or self._passes.setdefault(os.getpid(), _Pass())

    def _top_up(self, state: _Pass) -> None:
        if not state.queue or state.over:
            return
        room = min(_AHEAD_BYTES, cache.limit() // 4) - sum(state.ahead.values())
        while state.queue and room > 0 and len(state.ahead) < 16 * REQUESTS:
            del state.queue[block := next(iter(state.queue))]
            state.ahead[block] = size = int(self.stops[block] - self.starts[block])
            state.pool.submit(self._warm, block)
            room -= size

    def _warm(self, block: int) -> None:
        # An error here is dropped, and comes again when the block is due.
        self._load(block)

    def _load(self, block: int) -> Buffer:
        number, start, stop = (int(each[block]) for each in (self.numbers, self.starts, self.stops))
        key = f"range 1 {version_of([self.files[number]])} {start} {stop}"
        return cache.shared(key, partial(self._copy, number, start, stop))

    def _copy(self, number: int, start: int, stop: int, target: BinaryIO) -> None:
        file = self.files[number]
        step = _COPIED_BYTES if file.compression else 4 * BLOCK_BYTES
        with file.stream() if file.compression else file.open() as source:
            source.seek(start)
            for at in range(start, stop, step):
                pause()
                target.write(source.read(min(step, stop - at)))
        file.check()  # after every block, or a file that is replaced would give some of each
        if target.tell() != stop - start:
            raise OSError(f"{file.path} ends before byte {stop}, which it had when it was indexed")
