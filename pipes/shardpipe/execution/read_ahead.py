"""Reading groups of rows before they are due, within one budget for the whole process."""

from __future__ import annotations

import os
import threading
import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import partial
from typing import Generic, TypeVar

from shardpipe.core.faults import is_store_fault
from shardpipe.execution.threads import Call, Pool, Threads, help_with, pause

T = TypeVar("T")
AHEAD_BYTES = 2**28  # of the groups that are read and not yet asked for
_LEAST_BYTES = 2**16  # what a group counts for, which limits their number

# The bytes of each reader that has groups to come, by id. It has no lock, which a fork or the
# collector could find held: each reader writes only its own entry.
_readers: dict[int, int] = {}
os.register_at_fork(after_in_child=_readers.clear)


def bytes_ahead() -> int:
    return sum(_readers.copy().values())


def has_room(reader: object, nbytes: int) -> bool:
    """Note that a reader holds so many bytes, and tell whether it may read on.

    Readers get equal shares of the budget, and at most half.
    """
    _readers[id(reader)] = nbytes
    return nbytes < AHEAD_BYTES // max(len(_readers), 2) and bytes_ahead() < AHEAD_BYTES


def leave_budget(key: int) -> None:
    """The reader with this `id` holds nothing now."""
    _readers.pop(key, None)


class ReadAhead(Generic[T]):
    """One reader's groups in one pass. Each is loaded once, and held while rows of it are due.

    It may always be one group ahead, and a group that is asked for waits for neither room nor a
    thread, so no reader can starve.
    """

    def __init__(
        self, load: Callable[[int], T], nbytes: Callable[[int], int], pool: Pool, most: int
    ) -> None:
        """It is at `most` so many groups ahead."""
        self._load, self._nbytes, self._most = load, nbytes, most
        self._threads, self._lock = Threads(pool), threading.Lock()
        self._due: Counter[int] = Counter()  # rows, by group
        self._queue: OrderedDict[int, None] = OrderedDict()  # not begun, in order of need
        self._ahead: dict[int, int] = {}  # the bytes of those begun and not yet asked for
        self._held: dict[int, Call[T]] = {}
        self._asked: dict[int, set[int]] = {}  # by thread, the unannounced of its latest `get`
        weakref.finalize(self, leave_budget, id(self))

    def expect(self, counts: Mapping[int, int]) -> None:
        """So many more rows of each group will be used, the groups first in this order."""
        with self._lock:
            self._due.update(counts)
            self._queue.update((group, None) for group in counts if group not in self._held)
            self._asked.clear()
            self._drop_unwanted()
            self._top_up()

    def get(self, groups: Sequence[int]) -> Iterator[T]:
        """Their contents. One that was not announced is held until this thread's next call.

        It may be about to announce it, while other threads read earlier rows.
        """
        with self._lock:
            self._asked[threading.get_ident()] = set(groups) - self._due.keys()
            self._drop_unwanted()
            calls, first = [], True
            for group in groups:
                if not (call := self._held.get(group)) or self._deserves_retry(group, call):
                    call, first = self._begin(group, in_caller=first), False
                calls.append(call)
                self._ahead.pop(group, None)
            self._top_up()
        return map(self._result, groups, help_with(calls))

    def used(self, counts: Mapping[int, int]) -> None:
        """So many rows of each group have been read."""
        with self._lock:
            for group in counts.keys() & self._due.keys():
                self._due[group] -= counts[group]
                if self._due[group] <= 0:
                    del self._due[group]
                    self._drop([group])

    def wait_for(self, groups: Iterable[int]) -> None:
        """Have those of these groups that are due loaded, one after another."""
        for group in groups:
            with self._lock:
                call = self._begin(group, True) if group in self._queue else self._held.get(group)
            if call:
                call.run()
                with suppress(CancelledError):
                    call.exception()

    def close(self, wait: bool = True) -> None:
        """It takes no lock, since the collector may call it. `get` still works afterwards."""
        self._threads.shutdown(wait)
        self._held = {}
        leave_budget(id(self))

    def _deserves_retry(self, group: int, call: Call[T]) -> bool:
        """A store that failed before the group was due may be back."""
        if call.succeeded or not call.done() or call.cancelled() or not (error := call.exception()):
            return False
        return group not in self._due or (group in self._ahead and is_store_fault(error))

    def _result(self, group: int, call: Call[T]) -> T:
        try:
            return call.result()
        except CancelledError:  # by another pass over the same source, which has ended
            pause()
        return self._load(group)

    def _drop_unwanted(self) -> None:
        self._drop((self._held.keys() - self._due.keys()).difference(*self._asked.values()))

    def _drop(self, groups: Iterable[int]) -> None:
        for group in groups:
            for table in self._held, self._ahead, self._queue:
                table.pop(group, None)

    def _top_up(self) -> None:
        own = sum(self._ahead.values())
        while (has_room(self, own) or not own) and self._queue and len(self._ahead) < self._most:
            self._begin(group := next(iter(self._queue)))
            own += self._ahead[group]
        if not self._ahead or self._threads.closed.is_set():
            leave_budget(id(self))

    def _begin(self, group: int, in_caller: bool = False) -> Call[T]:
        self._queue.pop(group, None)
        self._ahead[group] = max(self._nbytes(group), _LEAST_BYTES)
        self._held[group] = call = Call(self._threads, partial(self._load, group))
        if not in_caller:
            with suppress(CancelledError):
                self._threads.pool.put(call)
        return call
