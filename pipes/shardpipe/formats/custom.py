"""A user's `Source`, with its handles opened in each process and all its answers checked."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from threading import Lock
from typing import Any, Self

import numpy as np
from torch import Tensor

from shardpipe.core.block import Block, Columns, Dense, Ints, Objects
from shardpipe.core.faults import is_store_fault, store_fault
from shardpipe.core.fingerprint import digest
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import stage
from shardpipe.core.protocols import RowGroups
from shardpipe.core.source import BlockSource
from shardpipe.formats.memory import block_of

_GROUP_BYTES = 2**26  # assumed of a row group; it decides the lanes, and so a shuffle's order


class _Process:
    """The source as one process uses it."""

    def __init__(self, given: Any) -> None:
        self._given = given
        # Two reads at once through one file handle would give each other's bytes.
        safe = getattr(given, "thread_safe", False)
        self.turn: AbstractContextManager[Any] = nullcontext() if safe else Lock()

    @cached_property
    def opened(self) -> Any:
        """A copy gets the handles, so that the given object still pickles, and forks with none."""
        if not hasattr(self._given, "open"):
            return self._given
        try:
            (own := copy.copy(self._given)).open()
        except Exception as error:
            store_fault(error)
            raise
        return own


class _Processes(dict[int, _Process]):
    """By pid. A forked child leaves its parent's handles alone, and a pickle holds none."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _Processes, ()


@stage
class CustomSource(BlockSource):
    given: Any
    size: int
    key: str | None  # its own fingerprint
    processes: _Processes

    calls_user = True

    @classmethod
    def of(cls, given: Any) -> Self:
        if isinstance(given, type):
            raise TypeError(f"from_source takes an instance, as in {given.__name__}(...)")
        if not hasattr(given, "__len__") or not callable(getattr(given, "read", None)):
            raise TypeError(
                f"from_source needs __len__() and read(rows), which a {type(given).__name__} "
                "lacks; from_sequence takes anything with len() and []"
            )
        source = cls(given, len(given), None, _Processes())
        key = given.fingerprint() if hasattr(given, "fingerprint") else None
        if key is not None and not (isinstance(key, str) and key):
            raise source._refuse("fingerprint", "some text", repr(key))
        source.row_groups()
        return replace(source, key=key)

    @property
    def _name(self) -> str:
        return type(self.given).__name__

    def _refuse(self, method: str, wanted: str, got: str) -> Exception:
        """The fault is the code's and no row's, so `skip_errors` must not pass over it."""
        return store_fault(TypeError(f"{self._name}.{method} must return {wanted}, got {got:.200}"))

    def _call(self, method: str, *args: Any) -> Any:
        pid = os.getpid()
        process = self.processes.get(pid) or self.processes.setdefault(pid, _Process(self.given))
        with process.turn:
            return getattr(process.opened, method)(*args)

    def __len__(self) -> int:
        return self.size

    def read(self, rows: Ints) -> Block:
        return self._columns("read", rows) if len(rows) else Objects([])

    def _columns(self, method: str, rows: Ints, *args: Any) -> Columns:
        columns = self._call(method, rows.copy(), *args)
        if not isinstance(columns, Mapping) or not columns:
            raise self._refuse(method, 'a dict of columns, such as {"x": array}', repr(columns))
        blocks = {}
        for name, values in columns.items():
            if (block := _block_of(values)) is None:
                wanted = f"an array, a tensor or a list in column {name!r}"
                raise self._refuse(method, wanted, f"{type(values).__name__} {values!r}")
            if len(block) != len(rows):
                wanted = f"an entry in column {name!r} for each of the {len(rows)} rows asked for"
                raise self._refuse(method, wanted, str(len(block)))
            blocks[name] = block
        return Columns(blocks)

    def describe(self) -> str:
        return f"from_source({self._name}, {self.size} rows)"

    def fingerprint(self) -> str:
        return f"from_source({self.key or self._name}; {self.size} rows)"

    def content(self) -> Any:
        state = self.key or (self.given, self.sample())
        return self._name, self.fingerprint(), state, list(map(Path, self.paths()))

    def paths(self) -> Iterator[str]:
        for value in getattr(self.given, "__dict__", {}).values():
            for each in value if isinstance(value, list | tuple) else [value]:
                path = each.filename if isinstance(each, np.memmap) else each
                if not isinstance(path, str | os.PathLike) or not os.path.isfile(path):
                    break
                yield os.fspath(path)

    def sample(self) -> str | None:
        if self.key or not self.size:
            return None
        rows = np.unique([0, self.size // 2, self.size - 1])
        return digest(*map(self._digest_row, rows[:, None]))[:12]

    def _digest_row(self, row: Ints) -> str | None:
        try:
            return digest(self.read(row).rows())
        except Exception as error:
            if isinstance(error, OSError) and is_store_fault(error):
                raise
            return None  # a bad row fails in its own turn

    def _integers(self, method: str, values: Any, wanted: str) -> Ints:
        array = np.asarray(values)
        if array.ndim != 1 or (len(array) and (array.dtype.kind not in "iu" or array.min() < 0)):
            raise self._refuse(method, wanted, repr(values))
        return array.astype(np.int64)

    def row_groups(self) -> RowGroups | None:
        if not hasattr(self.given, "row_groups") or (given := self.given.row_groups()) is None:
            return None
        wanted = f"rising offsets from 0 to its length, {self.size}"
        offsets = self._integers("row_groups", given, wanted)
        if [*offsets[:1], *offsets[-1:]] != [0, self.size] or (np.diff(offsets) < 0).any():
            raise self._refuse("row_groups", wanted, repr(given))
        nbytes = int(getattr(self.given, "row_group_bytes", _GROUP_BYTES))
        return RowGroups(np.unique(offsets), nbytes) if self.size else None

    def origin(self, row: int) -> tuple[str | None, int]:
        match self._call("origin", row) if hasattr(self.given, "origin") else (None, row):
            case (str() | os.PathLike() | None as file, int() | np.integer() as number):
                return file and os.fspath(file), int(number)
            case other:
                raise self._refuse("origin", "(file, row number in it)", repr(other))

    def lengths(self, column: str) -> Ints | None:
        if not hasattr(self.given, "lengths") or (given := self._call("lengths", column)) is None:
            return None
        wanted = f"None, or a length for each of its {self.size} rows"
        if len(lengths := self._integers("lengths", given, wanted)) != self.size:
            raise self._refuse("lengths", wanted, str(len(lengths)))
        return lengths


def _block_of(values: Any) -> Block | None:
    """A view is copied, since users may write to a batch."""
    if isinstance(values, np.ndarray) and values.ndim:
        return block_of(values if values.flags.owndata else values.copy())
    if isinstance(values, Tensor) and values.ndim:
        return Dense(values if values._base is None else values.clone())
    return Objects(list(values)) if isinstance(values, list | tuple) else None
