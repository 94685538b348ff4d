"""Ranges of remote or compressed files, fetched into the cache a little before they are needed."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, BinaryIO

import numpy as np

from shardpipe.core.block import Block, Ints, Objects
from shardpipe.core.errors import Interrupted
from shardpipe.core.faults import store_fault
from shardpipe.execution.cores import IO, REQUESTS
from shardpipe.execution.read_ahead import AHEAD_BYTES, ReadAhead
from shardpipe.execution.threads import pause
from shardpipe.index.groups import count_rows, number_groups
from shardpipe.storage import cache
from shardpipe.storage.cache import Buffer
from shardpipe.storage.files import File, version_of

BLOCK_BYTES = 2**22  # of a remote file; part of what decides the order of a shuffle
_AHEAD_BLOCKS = 16 * REQUESTS
_COPIED_BYTES = 2**20


class _Unfetched(Exception):
    """The first row whose block failed, and the cause."""


def fetching(make: Callable[[Ints], Block], positions: Ints) -> Block:
    """`make(positions)`, which reads a `RangeCache`. The rows before a failure are delivered."""
    try:
        return make(positions)
    except _Unfetched as stop:
        row, cause = stop.args
    raise Interrupted(fetching(make, positions[:row]) if row else Objects([]), cause)


class RangeCache:
    """Block i is the contents of `files[numbers[i]]` from `starts[i]` to `stops[i]`."""

    def __init__(self, files: Sequence[File], numbers: Ints, starts: Ints, stops: Ints) -> None:
        self.files, self.numbers, self.starts, self.stops = files, numbers, starts, stops
        self.largest = int((stops - starts).max(initial=0))
        self._passing = cache.passing_for(int((stops - starts).sum()))
        self._passes: dict[int, ReadAhead[Buffer]] = {}  # by pid

    def __reduce__(self) -> tuple[Any, ...]:
        return RangeCache, (self.files, self.numbers, self.starts, self.stops)

    def expect(self, blocks: Ints) -> None:
        """Rows of these blocks, one each, will be asked for in this order."""
        self._reader().expect(count_rows(blocks))

    def get(self, blocks: Ints) -> tuple[list[Buffer], Ints]:
        """The bytes for a row in each of these blocks: some buffers, and which is each row's."""
        reader, (distinct, which) = self._reader(), number_groups(blocks)
        needed, found = distinct.tolist(), list[Buffer]()
        try:
            found.extend(reader.get(needed))
        except Exception as error:
            raise _Unfetched(int((which == len(found)).argmax()), error) from None
        finally:
            reader.used(dict(zip(needed, np.bincount(which).tolist(), strict=True)))
        return found, which

    def fetch(self, block: int) -> Buffer:
        """One block, which does not count against the rows that a pass has announced."""
        return self._load(block)

    def finish(self, exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        # At exit the threads have ended, and this module's names may be gone.
        if not exiting() and (reader := self._passes.pop(os.getpid(), None)):
            reader.close()

    def _reader(self) -> ReadAhead[Buffer]:
        if not (reader := self._passes.get(os.getpid())):
            reader = ReadAhead(self._load, self._weigh, IO, _AHEAD_BLOCKS)
        return self._passes.setdefault(os.getpid(), reader)

    def _weigh(self, block: int) -> int:
        """Half its size, as it waits on the disk; or more, so that a small cache keeps it."""
        scale = max(1 / 2, 4 * AHEAD_BYTES / max(cache.limit(), 1))
        return int((self.stops[block] - self.starts[block]) * scale)

    def _load(self, block: int) -> Buffer:
        number, start, stop = (int(each[block]) for each in (self.numbers, self.starts, self.stops))
        key = f"range 1 {version_of([self.files[number]])} {start} {stop}"
        try:
            return cache.shared(
                key, partial(self._copy, number, start, stop), passing=self._passing
            )
        except Exception as error:
            store_fault(error)
            raise

    def _copy(self, number: int, start: int, stop: int, target: BinaryIO) -> None:
        file = self.files[number]
        step = _COPIED_BYTES if file.sequential else 4 * BLOCK_BYTES
        with file.stream() if file.sequential else file.open() as source:
            source.seek(start)
            for at in range(start, stop, step):
                pause()
                target.write(source.read(min(step, stop - at)))
        file.check()  # after every block, or a file that is replaced would give some of each
        if target.tell() != stop - start:
            raise OSError(f"{file.path} ends before byte {stop}, which it had when it was indexed")
