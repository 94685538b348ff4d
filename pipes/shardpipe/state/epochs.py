"""Where a pipe's next pass starts, agreed between a process and its DataLoader workers.

Workers are copies, and persistent ones never see their parent's objects change. So the pipes that
a process has given to children keep their places in one nameless file, which workers lock and edit.
One claim gives a place to all the workers started together. The parent makes it as it starts them,
so that it cannot race. Where a pipe is hidden in another dataset, the first worker to begin does.
"""

from __future__ import annotations

import fcntl
import os
import pickle
import tempfile
import threading
import uuid
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from multiprocessing.context import get_spawning_popen
from multiprocessing.reduction import DupFd
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

from shardpipe.plan.topology import find_worker
from shardpipe.state.agreement import Job
from shardpipe.state.format import ResumePoint

if TYPE_CHECKING:
    from shardpipe.execution.run import Pass

_CLAIMS_KEPT = 64
LaunchId = tuple[int, int]  # the thread that started some workers, and the first one's birth
# Called before this process starts a child, which may be a DataLoader's worker.
BEFORE_BIRTH: list[Callable[[LaunchId], None]] = []


class Launch(NamedTuple):
    """What a parent tells the workers that it starts."""

    rows: int = 1  # the DataLoader's batch size
    as_is: bool = False  # whether the pipe's outputs leave the workers, unseen by a user's code
    objection: str | None = None
    job: Job | None = None


@dataclass
class _Entry:
    coming: ResumePoint
    by_workers: bool = False  # whether workers began the latest pass
    begun: ResumePoint | None = None  # where the latest pass started, unless a place was set since
    claims: dict[tuple[int, ...], ResumePoint] = field(default_factory=dict)
    launches: dict[tuple[int, ...], Launch] = field(default_factory=dict)
    posts: dict[Hashable, Any] = field(default_factory=dict)  # what workers are to agree on

    def advance(self, claim: tuple[int, ...] | None) -> ResumePoint:
        place = self.begun = self.coming
        self.coming = ResumePoint(place.epoch + 1, revision=place.revision)
        if claim:
            _keep(self.claims, claim, place)
        return place


def _keep(latest: dict[Any, Any], key: Hashable, value: Any) -> None:
    latest[key] = value
    if len(latest) > _CLAIMS_KEPT:
        del latest[next(iter(latest))]


class _Parent(NamedTuple):
    """A DataLoader starts its workers in a row, so `birth` less a worker's id names the launch."""

    file: int
    thread: int
    birth: int


class _Process:
    def __init__(self, parent: _Parent | None = None) -> None:
        self.parent, self.lock, self.births = parent, threading.RLock(), dict[int, int]()
        self.file: int | None = None
        self.spawning = WeakKeyDictionary[Any, tuple[Any, int, int]]()

    def count_birth(self) -> LaunchId:
        thread = threading.get_ident()
        self.births[thread] = self.births.get(thread, 0) + 1
        for listener in BEFORE_BIRTH:
            listener((thread, self.births[thread]))
        return thread, self.births[thread]

    def shared_file(self) -> int:
        with self.lock:
            if self.file is None:
                with tempfile.TemporaryFile() as file:
                    self.file = os.dup(file.fileno())
            return self.file


_process = _Process()
_trackers: WeakValueDictionary[int, EpochTracker] = WeakValueDictionary()


@contextmanager
def _entries(file: int) -> Iterator[dict[int, _Entry]]:
    with _process.lock:
        fcntl.lockf(file, fcntl.LOCK_EX)
        try:
            data = os.pread(file, os.fstat(file).st_size, 0)
            entries = pickle.loads(data) if data else {}
            yield entries
            os.pwrite(file, pickle.dumps(entries), 0)
        finally:
            fcntl.lockf(file, fcntl.LOCK_UN)


def _before_fork() -> None:
    if _trackers:
        _process.count_birth()
        _refresh()
        for tracker in list(_trackers.values()):
            tracker.copied = True


def _refresh() -> None:
    """Forget dead pipes, and update the copies that a child which is no worker goes on from."""
    with _entries(_process.shared_file()) as entries:
        for key in list(entries):
            if tracker := _trackers.get(key):
                tracker.entry = entries[key]
            else:
                del entries[key]


def _after_fork() -> None:
    global _process
    file, thread = _process.file, threading.get_ident()
    birth = _process.births.get(thread, 0)
    _process = _Process(None if file is None else _Parent(file, thread, birth))
    for tracker in list(_trackers.values()):
        tracker.forked()


os.register_at_fork(before=_before_fork, after_in_child=_after_fork)


class EpochTracker:
    find_worker = staticmethod(find_worker)

    def __init__(self, coming: ResumePoint, key: int | None = None) -> None:
        self.entry = _Entry(coming)
        self.copied = key is not None  # whether another process has this tracker too
        self._key = uuid.uuid4().int if key is None else key
        # In a worker: the passes opened and begun, and what it was told for itself alone.
        self._opened = self._begun = 0
        self._own: dict[int, ResumePoint] = {}
        self.latest: Pass | None = None  # the pass that delivered last here, if nothing came since
        self.steered = False  # whether it has been given a place
        self.delivered: int | None = None  # by the latest pass, but for its chunk in hand
        _trackers[self._key] = self

    def __reduce__(self) -> tuple[Any, ...]:
        if not (child := get_spawning_popen()):
            return type(self), (self.peek(),)
        self.copied = True
        if child not in _process.spawning:  # it may take several pipes, but a descriptor only once
            _refresh()
            _process.spawning[child] = DupFd(_process.shared_file()), *_process.count_birth()
        return _spawned, (type(self), self.peek(), self._key, *_process.spawning[child])

    def forked(self) -> None:
        """A child counts its own passes, as one that was spawned does."""
        self._opened = self._begun = 0

    @contextmanager
    def _edit(self) -> Iterator[_Entry]:
        parent = _process.parent if self.find_worker() else None
        file = parent.file if parent else _process.file
        if file is None or not self.copied:
            with _process.lock:
                yield self.entry
        else:
            with _entries(file) as entries:
                self.entry = entries.setdefault(self._key, self.entry)
                yield self.entry

    def _claim(self, number: int) -> tuple[int, ...] | None:
        worker, parent = self.find_worker(), _process.parent
        return (parent.thread, parent.birth - worker.id, number) if worker and parent else None

    def open(self) -> int:
        """The number of a new pass, which may never begin."""
        self._opened += 1
        return self._opened

    def peek(self) -> ResumePoint:
        number = max(self._opened, self._begun + 1)
        with self._edit() as entry:
            return self._own.get(number) or entry.claims.get(
                self._claim(number) or (), entry.coming
            )

    def take(self, number: int) -> ResumePoint:
        """Begin a pass."""
        self._begun, claim = number, self._claim(number)
        with self._edit() as entry:
            entry.by_workers = claim is not None
            if known := self._own.pop(number, None) or entry.claims.get(claim or ()):
                return known
            return entry.advance(claim)

    def hand_over(self, claim: tuple[int, int, int], launch: Launch) -> None:
        """Begin a pass for workers that are about to."""
        self.copied, self.latest = True, None
        _process.shared_file()
        with self._edit() as entry:
            entry.by_workers = True
            entry.advance(claim)
            _keep(entry.launches, claim[:2], launch)

    @property
    def launch(self) -> Launch:
        with self._edit() as entry:
            return entry.launches.get((self._claim(0) or ())[:2], Launch())

    def among_workers(self) -> Callable[[Hashable, Any], Any]:
        """A function that gives what the first worker of the latest pass posted under a name."""
        claim, parent = self.copied and self._claim(self._begun), _process.parent
        key, entry = self._key, self.entry  # and not `self`, which holds the pass that holds this

        def first_post(name: Hashable, facts: Any) -> Any:
            if claim and parent:
                with _entries(parent.file) as entries:
                    posts = entries.setdefault(key, entry).posts
                    _keep(posts, (claim, name), facts := posts.get((claim, name), facts))
            return facts

        return first_post

    def begin_at(self, epoch: int) -> None:
        """Set the first epoch, for all workers, unless a pass has begun or a place has been set."""
        with self._edit() as entry:
            if not self.steered and entry.coming == ResumePoint():
                entry.coming = ResumePoint(epoch)

    def put(self, place: ResumePoint) -> None:
        """Set where the next pass starts; in a worker, only that worker's."""
        self.latest, self.steered = None, True
        with self._edit() as entry:
            if place.revision is None:
                place = replace(place, revision=entry.coming.revision)
            if self._claim(0):
                self._own = {self._opened + 1: place}
                place = ResumePoint(place.epoch + 1, revision=place.revision)
            else:
                entry.by_workers = False
            entry.coming, entry.begun = place, None

    @property
    def running(self) -> ResumePoint | None:
        """Where the latest pass started, if nothing has ended it or set another place."""
        with self._edit() as entry:
            return None if self.latest and self.latest.ended else entry.begun

    @property
    def progress(self) -> int | None:
        """The outputs of the latest pass; None if none has begun since it was built or loaded."""
        done, run = self.delivered, self.latest
        return done if done is None else done + run.used if run else 0

    def bookmark(self) -> Callable[[], None]:
        """A function that takes back the passes begun from here on."""
        place, steered = self.peek(), self.steered

        def rewind() -> None:
            self.put(place)
            self.steered = steered

        return rewind

    @property
    def untouched(self) -> bool:
        return not self.steered and self.peek() == ResumePoint()

    @property
    def left_to_workers(self) -> bool:
        with self._edit() as entry:
            return entry.by_workers and not find_worker()


def _spawned(
    kind: type[EpochTracker], coming: ResumePoint, key: int, file: Any, thread: int, birth: int
) -> EpochTracker:
    _process.parent = _Parent(file.detach(), thread, birth)
    return kind(coming, key)
