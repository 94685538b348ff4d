"""Calling a `Source`: with handles of this process, one call at a time, and its answers checked."""

from __future__ import annotations

import copy
import os
import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from threading import Lock
from typing import Any

import numpy as np
from torch import Tensor

from shardpipe.core.block import Block, Columns, Dense, Ints, Objects
from shardpipe.core.faults import store_fault
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import Transient
from shardpipe.formats.memory import block_of


class _Process:
    """The source as one process uses it."""

    def __init__(self, given: Any, thread_safe: bool) -> None:
        self._given = given
        # Two reads at once through one file handle would give each other's bytes.
        self.turn: AbstractContextManager[Any] = nullcontext() if thread_safe else Lock()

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


class Caller:
    def __init__(self, given: Any) -> None:
        if isinstance(given, type):
            raise TypeError(f"from_source takes an instance, as in {given.__name__}(...)")
        if not hasattr(given, "__len__") or not callable(getattr(given, "read", None)):
            raise TypeError(
                f"from_source needs __len__() and read(rows), which a {type(given).__name__} "
                "lacks; from_sequence takes anything with len() and []"
            )
        self.given, self.name = given, type(given).__name__
        if (cost := getattr(given, "cost", "python")) not in ("python", "nogil"):
            raise ValueError(f'{self.name}.cost must be "python" or "nogil", got {cost!r}')
        self.thread_safe = cost == "nogil"
        # By pid. A forked child leaves its parent's handles alone: closing them could hang.
        self._processes: dict[int, _Process] = Transient()

    def has(self, method: str) -> bool:
        """An attribute such as a list named `files` is no hook."""
        return callable(getattr(self.given, method, None))

    def ask(self, method: str, *args: Any) -> Any:
        """The answer of a hook that needs no handles; None if the source lacks it."""
        return getattr(self.given, method)(*args) if self.has(method) else None

    def call(self, method: str, *args: Any) -> Any:
        if not (process := self._processes.get(pid := os.getpid())):
            process = self._processes.setdefault(pid, _Process(self.given, self.thread_safe))
        with process.turn:
            return getattr(process.opened, method)(*args)

    def forget(self) -> None:
        """Drop this process's handles. A call that is running keeps them until it ends."""
        self._processes.pop(os.getpid(), None)

    def refuse(self, method: str, wanted: str, got: str) -> Exception:
        """The fault is the code's and no row's, so `skip_errors` must not pass over it."""
        return store_fault(TypeError(f"{self.name}.{method} must return {wanted}, got {got:.200}"))

    def text(self, method: str) -> str | None:
        if (text := self.ask(method)) is None or (isinstance(text, str) and text):
            return text
        raise self.refuse(method, "some text", repr(text))

    def integers(self, method: str, values: Any, wanted: str) -> Ints:
        array = np.asarray(values)
        if array.ndim != 1 or (len(array) and (array.dtype.kind not in "iu" or array.min() < 0)):
            raise self.refuse(method, wanted, repr(values))
        return array.astype(np.int64)

    def offsets(self, method: str, size: int) -> Ints | None:
        if (given := self.ask(method)) is None:
            return None
        offsets = self.integers(method, given, wanted := f"rising offsets from 0 to {size}")
        if [*offsets[:1], *offsets[-1:]] != [0, size] or (np.diff(offsets) < 0).any():
            raise self.refuse(method, wanted, repr(given))
        return offsets

    def read(self, method: str, rows: Ints, *args: Any) -> Any:
        """What `read` or `read_region` gives: `Columns`, or one of Arrow's record batches."""
        columns = self.call(method, rows.copy(), *args)
        if _is_arrow(columns, "Table", "RecordBatch"):
            from shardpipe.formats.custom.arrow import plain_batch

            if len(columns) != len(rows):
                raise self.refuse(method, f"the {len(rows)} rows asked for", str(len(columns)))
            return plain_batch(columns)
        if not isinstance(columns, Mapping) or not columns:
            raise self.refuse(method, 'a dict of columns, such as {"x": array}', repr(columns))
        blocks = {}
        for name, values in columns.items():
            if (block := _block_of(values)) is None:
                wanted = f"an array, a tensor or a list in column {name!r}"
                raise self.refuse(method, wanted, f"{type(values).__name__} {values!r}")
            if len(block) != len(rows):
                wanted = f"an entry in column {name!r} for each of the {len(rows)} rows asked for"
                raise self.refuse(method, wanted, str(len(block)))
            blocks[name] = block
        return Columns(blocks)


def as_block(rows: Any) -> Block:
    """Of what `Caller.read` gives."""
    if isinstance(rows, Block):
        return rows
    from shardpipe.formats.tables.packed import Packing

    return Packing(rows.schema, gathered=False).unpack(rows)


def _is_arrow(value: Any, *classes: str) -> bool:
    arrow = sys.modules.get("pyarrow")  # which a source of arrays should not have to import
    return isinstance(value, tuple(getattr(arrow, name, ()) for name in classes))


def _block_of(values: Any) -> Block | None:
    """A view is copied, since users may write to a batch."""
    if isinstance(values, np.ndarray) and values.ndim:
        return block_of(values if values.flags.owndata else values.copy())
    if isinstance(values, Tensor) and values.ndim:
        return Dense(values if values._base is None else values.clone())
    if _is_arrow(values, "Array", "ChunkedArray"):
        from shardpipe.formats.custom.arrow import column_block

        return column_block(values)
    return Objects(list(values)) if isinstance(values, list | tuple) else None
