"""A user's `Source`, with its handles opened in each process and all its answers checked."""

from __future__ import annotations

import copy
import os
from collections.abc import Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import field, replace
from itertools import takewhile
from pathlib import Path
from threading import Lock
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from shardpipe.core.block import Block, Columns, Dense, Ints, Objects, join, part_order
from shardpipe.core.faults import is_store_fault, store_fault
from shardpipe.core.fingerprint import digest
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import stage
from shardpipe.core.protocols import RowGroups
from shardpipe.core.source import BlockSource
from shardpipe.formats.memory import block_of, mapped_paths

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
    processes: _Processes = field(default_factory=_Processes)
    stated: dict[str, Ints] = field(default_factory=dict)  # the lengths that it has given

    @property
    def calls_user(self) -> bool:
        return True

    @classmethod
    def of(cls, given: Any) -> Self:
        if isinstance(given, type):
            raise TypeError(f"from_source takes an instance, as in {given.__name__}(...)")
        if not hasattr(given, "__len__") or not callable(getattr(given, "read", None)):
            raise TypeError(
                f"from_source needs __len__() and read(rows), which a {type(given).__name__} "
                "lacks; from_sequence takes anything with len() and []"
            )
        source = cls(given, len(given), None)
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
        if not len(rows):
            return Objects([])
        if self.deferred:  # the other columns come with the smallest region
            block = self._columns("read_region", rows, (slice(0, 1),))
            numbers = Dense(torch.from_numpy(rows))
            return Columns(block.columns | dict.fromkeys(self.deferred, numbers))
        block = self._columns("read", rows)
        for name in self.stated.keys() & block.columns.keys():  # or a pack would cut wrong pieces
            found = [0 if each is None else len(each) for each in block.columns[name].rows()]
            if (wrong := np.flatnonzero(self.stated[name][rows] != found)).size:
                row, length = rows[wrong[0]], found[wrong[0]]
                wanted = f"{length} for row {row} of {name!r}, as read gives"
                raise self._refuse("lengths", wanted, str(self.stated[name][row]))
        return block

    def example(self) -> Block | None:
        regions = self.size and hasattr(self.given, "read_region")
        return self.read(np.zeros(1, np.int64)) if regions else None

    def deferring(self, columns: tuple[Hashable, ...]) -> BlockSource | None:
        if not isinstance(example := self.example(), Columns):
            return None
        # `read_region` cuts every array, so one that is to stay whole would need `read`.
        arrays = {k for k, own in example.columns.items() if getattr(own.rows()[0], "shape", ())}
        return replace(self, deferred=columns) if arrays == {*columns} else None

    def read_region(
        self, column: Hashable, rows: Tensor, starts: Tensor, size: tuple[int, ...]
    ) -> Block:
        corners, which = np.unique(starts.numpy(), axis=0, return_inverse=True)
        which, parts = which.ravel(), []
        for number, corner in enumerate(corners.tolist()):
            region = tuple(slice(at, at + n) for at, n in zip(corner, size, strict=True))
            part = self._columns("read_region", rows.numpy()[which == number], region)
            parts.append(part.columns[column])
            if odd := {np.shape(each)[: len(size)] for each in parts[-1].rows()} - {size}:
                wanted = f"arrays of the size {size} in column {column!r} for {region}"
                raise self._refuse("read_region", wanted, str(tuple(odd.pop())))
        return join(parts).take(part_order(which))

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
        """The files that its attributes name, alone or in lists."""
        for value in getattr(self.given, "__dict__", {}).values():
            values = value if isinstance(value, list | tuple) else [value]
            yield from mapped_paths(takewhile(lambda each: isinstance(each, np.memmap), values))
            yield from map(os.fspath, takewhile(_is_file, values))

    @property
    def sampled(self) -> bool:
        return self.key is None

    def sample(self) -> str:
        rows = np.unique([0, self.size // 2, self.size - 1])[: self.size]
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
                return None if file is None else os.fspath(file), int(number)
            case other:
                raise self._refuse("origin", "(file, row number in it)", repr(other))

    def lengths(self, column: str) -> Ints | None:
        if column in self.stated:
            return self.stated[column]
        if not hasattr(self.given, "lengths") or (given := self._call("lengths", column)) is None:
            return None
        wanted = f"None, or a length for each of its {self.size} rows"
        if len(lengths := self._integers("lengths", given, wanted)) != self.size:
            raise self._refuse("lengths", wanted, str(len(lengths)))
        return self.stated.setdefault(column, lengths)


def _is_file(value: Any) -> bool:
    return isinstance(value, str | os.PathLike) and os.path.isfile(value)


def _block_of(values: Any) -> Block | None:
    """A view is copied, since users may write to a batch."""
    if isinstance(values, np.ndarray) and values.ndim:
        return block_of(values if values.flags.owndata else values.copy())
    if isinstance(values, Tensor) and values.ndim:
        return Dense(values if values._base is None else values.clone())
    return Objects(list(values)) if isinstance(values, list | tuple) else None
