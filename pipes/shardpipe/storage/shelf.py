"""Ranges of remote or compressed files, fetched into the cache a little before they are needed."""

from __future__ import annotations

import os
import threading
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from functools import partial
from typing import Any, BinaryIO

import numpy as np

from shardpipe.block import Ints
from shardpipe.storage import cache
from shardpipe.storage.cache import Buffer
from shardpipe.storage.paths import File, version_of
from shardpipe.storage.remote import REQUESTS

BLOCK_BYTES = 2**22  # of a remote file; part of what decides the order of a shuffle
_AHEAD_BYTES = 2**28
_COPIED_BYTES = 2**20


class _Pass:
    """What one process knows of the rows to come."""

    def __init__(self) -> None:
        self.lock, self.over = threading.Lock(), threading.Event()
        self.pool = ThreadPoolExecutor(REQUESTS, "shardpipe-fetch")
        self.due: Counter[int] = Counter()  # rows, by block
        self.queue: dict[int, None] = {}  # blocks to fetch, in order
        self.ahead: dict[int, int] = {}  # the sizes of those begun and not yet used
        self.held: dict[int, Buffer] = {}
        self.checked: set[int] = set()  # files


class Shelf:
    """Block i is the contents of `files[numbers[i]]` from `starts[i]` to `stops[i]`."""

    def __init__(self, files: Sequence[File], numbers: Ints, starts: Ints, stops: Ints) -> None:
        self.files, self.numbers, self.starts, self.stops = files, numbers, starts, stops
        self.largest = int((stops - starts).max(initial=0))
        self._passes: dict[int, _Pass] = {}  # by pid

    def __reduce__(self) -> tuple[Any, ...]:
        return Shelf, (self.files, self.numbers, self.starts, self.stops)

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

    def get(self, blocks: Ints) -> dict[int, Buffer]:
        """The bytes of these blocks, of which each entry stands for one row read."""
        state = self._state()
        unique, counts = np.unique(blocks, return_counts=True)
        used = dict(zip(unique.tolist(), counts.tolist(), strict=True))
        with state.lock:
            found = {block: state.held[block] for block in used if block in state.held}
            missing = [block for block in used if block not in found]
            for block in missing:
                if block not in state.ahead and len(missing) > 1:
                    state.pool.submit(self._warm, state, block)
                state.queue.pop(block, None)
                state.ahead.pop(block, None)
            self._top_up(state)
        found |= {block: self._load(state, block) for block in missing}
        with state.lock:
            state.due -= Counter(used)
            state.held = {b: data for b, data in state.held.items() if b in state.due} | found
        return found

    def finish(self) -> None:
        if state := self._passes.pop(os.getpid(), None):
            with state.lock:
                state.over.set()
                state.pool.shutdown(wait=False, cancel_futures=True)
            state.pool.shutdown()

    def _state(self) -> _Pass:
        return self._passes.get(os.getpid()) or self._passes.setdefault(os.getpid(), _Pass())

    def _top_up(self, state: _Pass) -> None:
        room = min(_AHEAD_BYTES, cache.limit() // 4) - sum(state.ahead.values())
        while state.queue and room > 0 and len(state.ahead) < 16 * REQUESTS:
            del state.queue[block := next(iter(state.queue))]
            state.ahead[block] = size = int(self.stops[block] - self.starts[block])
            state.pool.submit(self._warm, state, block)
            room -= size

    def _warm(self, state: _Pass, block: int) -> None:
        # An error here is dropped, and comes again when the block is due.
        self._load(state, block, state.over)

    def _load(self, state: _Pass, block: int, over: threading.Event | None = None) -> Buffer:
        number, start, stop = (int(each[block]) for each in (self.numbers, self.starts, self.stops))
        key = f"range 1 {version_of([self.files[number]])} {start} {stop}"
        return cache.shared(key, partial(self._copy, state, number, start, stop, over))

    def _copy(
        self,
        state: _Pass,
        number: int,
        start: int,
        stop: int,
        over: threading.Event | None,
        target: BinaryIO,
    ) -> None:
        file = self.files[number]
        step = _COPIED_BYTES if file.compression else 4 * BLOCK_BYTES
        with file.stream() if file.compression else file.open() as source:
            source.seek(start)
            for at in range(start, stop, step):
                if over and over.is_set():
                    raise CancelledError
                target.write(source.read(min(step, stop - at)))
        if number not in state.checked or target.tell() != stop - start:
            file.check()
            state.checked.add(number)
