"""A public `Source` as the runner sees it."""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import field
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from torch.utils.data import get_worker_info

from shardpipe.core.block import Block, Columns, Ints, Objects, Ragged
from shardpipe.core.faults import is_store_fault
from shardpipe.core.fingerprint import digest
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import Transient, stage
from shardpipe.core.protocols import Positions, RowGroups
from shardpipe.core.source import BlockSource
from shardpipe.execution.cores import COMPUTE, IO
from shardpipe.formats.custom.builtin import BuiltIn
from shardpipe.formats.custom.calls import Caller, as_block
from shardpipe.formats.memory import mapped_paths
from shardpipe.plan.row_groups import BUDGET, FEWEST_LANES, MOST_LANES, lanes_for
from shardpipe.storage.files import File, Patrol, check_local, fingerprint, local_file, version_of

if TYPE_CHECKING:
    from shardpipe.formats.custom.groups import Key, RecentGroups, ScheduledGroups

_GROUP_BYTES = 2**26  # assumed of a row group; it decides the lanes, and so a shuffle's order
_RECENT_BYTES = 2**26


class Description:
    """What a source's hooks say of it when the pipe is built. `reader` names a built-in one."""

    def __init__(self, caller: Caller, reader: str | None) -> None:
        self.size, self.reader = len(caller.given), reader
        self.key = caller.text("fingerprint")
        named = list(caller.ask("files") or ())
        if odd := [each for each in named if not isinstance(each, str | os.PathLike | File)]:
            raise caller.refuse("files", "a list of paths", repr(odd[0]))
        found = [local_file(os.path.abspath(each)) if _is_file(each) else each for each in named]
        self.names = [each.path if isinstance(each, File) else os.fspath(each) for each in found]
        # Of a folder or a URL only the name is known.
        self.files = found if all(isinstance(each, File) for each in found) else []
        self.file_offsets = offsets = caller.offsets("file_offsets", self.size)
        if named and offsets is not None and len(offsets) != len(named) + 1:
            wanted = f"one offset more than it has files, {len(named) + 1}"
            raise caller.refuse("file_offsets", wanted, str(len(offsets)))
        if len(named) == 1:
            self.file_offsets = np.array([0, self.size])
        self.row_groups = None
        if (offsets := caller.offsets("row_groups", self.size)) is not None and self.size:
            nbytes = int(getattr(caller.given, "row_group_bytes", _GROUP_BYTES))
            self.row_groups = RowGroups(np.unique(offsets), nbytes)

    @cached_property
    def fingerprint(self) -> str:
        """Row groups decide a shuffle's order, and the files' borders that of windows."""
        parts = [self.key, self.files and fingerprint(self.files), f"{self.size} rows"]
        if self.row_groups:
            offsets = self.row_groups.offsets
            parts.append(f"{len(offsets) - 1} row groups {digest(offsets)[:8]}")
        return "; ".join(filter(None, parts))  # type: ignore[arg-type]


@stage
class CustomSource(BlockSource):
    caller: Caller
    about: Description
    stated: dict[str, Ints] = field(default_factory=dict)  # the lengths that it has given

    reads_ahead = True

    @property
    def calls_user(self) -> bool:
        return not self.about.reader

    @property
    def releases_gil(self) -> bool:
        return self.caller.thread_safe

    def slice_bytes(self) -> int:
        """Each column costs Python in each slice."""
        columns = len(given.names) if isinstance(given := self.caller.given, BuiltIn) else 0
        return min(max(columns * 2**18, 2**21), 2**24)

    def __len__(self) -> int:
        return self.about.size

    def read(self, rows: Ints) -> Block:
        if not len(rows):
            return Objects([])
        held = self._held()
        block = held.read(rows) if held else as_block(self.fetch(rows))
        if isinstance(block, Columns):
            for name in self.stated.keys() & block.columns.keys():
                self._check_lengths(name, rows, block.columns[name])
        return block

    def fetch(self, rows: Ints, *region: tuple[slice, ...]) -> Any:
        """One call of the source. Rows or an error count only if its files are still the same."""
        try:
            return self.caller.read("read_region" if region else "read", rows, *region)
        finally:
            files, offsets = self.about.files, self.about.file_offsets
            if files and offsets is not None:
                numbers = np.flatnonzero(np.bincount(offsets.searchsorted(rows, "right") - 1))
                check_local([files[number] for number in numbers.tolist()])
            elif self._patrol.files and self._patrol.due:
                self._patrol.check()

    @cached_property
    def _patrol(self) -> Patrol:
        return Patrol([file for file in self.about.files if not file.remote])

    def _check_lengths(self, name: str, rows: Ints, column: Block) -> None:
        """Or a pack would cut wrong pieces."""
        if isinstance(column, Ragged):
            found = np.diff(column.offsets)
        else:
            found = np.array([0 if each is None else len(each) for each in column.rows()])
        if (wrong := np.flatnonzero(self.stated[name][rows] != found)).size:
            row, length = rows[wrong[0]], found[wrong[0]]
            wanted = f"{length} for row {row} of {name!r}, as read gives"
            raise self.caller.refuse("lengths", wanted, str(self.stated[name][row]))

    @cached_property
    def _passes(self) -> dict[int, ScheduledGroups]:
        """By pid. Each pass runs its own copy of the source."""
        return Transient()

    @cached_property
    def _recents(self) -> dict[int, RecentGroups]:
        return Transient()

    def _held(self) -> RecentGroups | None:
        if not (stored := self.about.row_groups):
            return None
        # The processes of a pool each get rows of all the open groups.
        pooled = multiprocessing.parent_process() is not None
        return self._passes.get(os.getpid()) or self.recent(stored, pooled)

    def recent(self, stored: RowGroups, all_lanes: bool) -> RecentGroups:
        from shardpipe.formats.custom.groups import RecentGroups

        if not (found := self._recents.get(pid := os.getpid())):
            fitting = (BUDGET * 5 // 4 if all_lanes else _RECENT_BYTES) // max(stored.nbytes, 1)
            found = RecentGroups(self.fetch, stored, self._key(), min(fitting, 3 * MOST_LANES))
        return self._recents.setdefault(pid, found)

    def prepare(self) -> None:
        check_local(self.about.files)

    def expect(self, at: Positions) -> None:
        if not (stored := self.about.row_groups):
            return
        from shardpipe.formats.custom.groups import ScheduledGroups

        if (pid := os.getpid()) not in self._passes:
            waits = self.calls_user or any("://" in name for name in self.about.names)
            pool = IO if waits else COMPUTE
            most = MOST_LANES if self.caller.thread_safe else 2  # more would only hold threads
            key = self._key(self.spills and lanes_for(stored) < FEWEST_LANES)
            self._passes[pid] = ScheduledGroups(self.fetch, stored, key, most, pool)
        self._passes[pid].expect(at.positions.numpy())

    @property
    def spills(self) -> bool:
        """Only the built-in tables are read in place from the cache folder."""
        return bool(self.about.reader and self.about.key)

    def _key(self, spilled: bool = False) -> Key | None:
        """Workers and a pool's processes take batches in turn, so each would decode all groups."""

        def name(start: int, stop: int) -> str | None:
            stamp = self.caller.call("stamp", start, stop)
            return stamp and digest(self.fingerprint(), self.about.names, stamp, start, stop)

        worker = get_worker_info()
        shared = worker.num_workers > 1 if worker else multiprocessing.current_process().daemon
        return name if self.about.reader and (shared or spilled) else None

    def finish(self) -> None:
        self._recents.pop(os.getpid(), None)
        if scheduled := self._passes.pop(os.getpid(), None):
            scheduled.ahead.close()
        if self.about.reader and self.about.names:  # HDF5 lets nobody write to a file that is open
            self.caller.forget()

    def selecting(self, columns: Sequence[Hashable]) -> CustomSource:
        if not (self.caller.has("select") and len(self)):
            return self
        if (first := self.example()) is None:
            first = as_block(self.fetch(np.zeros(1, np.int64)))
        known = isinstance(first, Columns) and first.columns.keys() >= {*columns}
        return self.select(columns) if known else self

    def select(self, columns: Sequence[Hashable]) -> CustomSource:
        return CustomSource(Caller(self.caller.ask("select", list(columns))), self.about)

    def describe(self) -> str:
        if self.about.reader:
            return self.fingerprint()
        return f"from_source({self.caller.name}, {len(self)} rows)"

    def fingerprint(self) -> str:
        about = self.about
        name = "" if about.key or about.reader else f"{self.caller.name}; "
        return f"{about.reader or 'from_source'}({name}{about.fingerprint})"

    def content(self) -> Any:
        # A user's fingerprint may leave out an option that changes the rows, as columns= does.
        state: Any = self.caller.text("version") or (self.about.reader and self.about.key)
        state = state or (self.about.key or self.caller.given, self.sample())
        files = version_of([file if file.remote else file.current() for file in self.about.files])
        return self.caller.name, self.fingerprint(), state, files, list(map(Path, self.paths()))

    def files(self) -> Sequence[File]:
        return self.about.files

    def paths(self) -> Iterator[str]:
        """Also the files that its attributes name, alone or in lists."""
        yield from self.about.names
        for value in getattr(self.caller.given, "__dict__", {}).values():
            values = value if isinstance(value, list | tuple) else [value]
            yield from mapped_paths(takewhile(lambda each: isinstance(each, np.memmap), values))
            yield from map(os.fspath, takewhile(_is_file, values))

    @property
    def sampled(self) -> bool:
        """A user's source may read other rows from the same files, such as another table's."""
        return self.about.key is None and not (self.about.reader and self.about.files)

    def sample(self) -> str:
        rows = np.unique([0, len(self) // 2, len(self) - 1])[: len(self)]
        return digest(*map(self._digest_row, rows[:, None]))[:12]

    def _digest_row(self, row: Ints) -> str | None:
        try:
            return digest(as_block(self.fetch(row)).rows())
        except Exception as error:
            if isinstance(error, OSError) and is_store_fault(error):
                raise
            return None  # a bad row fails in its own turn

    def file_offsets(self) -> Ints | None:
        return self.about.file_offsets

    def row_groups(self) -> RowGroups | None:
        return self.about.row_groups

    def origin(self, row: int) -> tuple[str | None, int]:
        if not self.caller.has("origin"):
            if not self.about.names or (offsets := self.about.file_offsets) is None:
                return None, row
            number = int(offsets.searchsorted(row, "right")) - 1
            return self.about.names[number], row - int(offsets[number])
        match self.caller.call("origin", row):
            case (str() | os.PathLike() | None as file, int() | np.integer() as within):
                return None if file is None else os.fspath(file), int(within)
            case other:
                raise self.caller.refuse("origin", "(file, row number in it)", repr(other))

    def lengths(self, column: str) -> Ints | None:
        if column in self.stated:
            return self.stated[column]
        if not self.caller.has("lengths") or (given := self.caller.call("lengths", column)) is None:
            return None
        wanted = f"None, or a length for each of its {len(self)} rows"
        if len(lengths := self.caller.integers("lengths", given, wanted)) != len(self):
            raise self.caller.refuse("lengths", wanted, str(len(lengths)))
        return self.stated.setdefault(column, lengths)


def _is_file(value: Any) -> bool:
    return isinstance(value, str | os.PathLike) and os.path.isfile(value)
