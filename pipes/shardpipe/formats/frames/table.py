"""A table that is already in the process, in Arrow's memory."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from shardpipe.core import buffers
from shardpipe.core.block import Ints, offsets_of
from shardpipe.core.lazy import cached_property
from shardpipe.formats.custom.arrow import plain_batch
from shardpipe.formats.custom.builtin import BuiltIn
from shardpipe.formats.frames.scattered import Scattered, is_addressable
from shardpipe.formats.records.spans import require_columns
from shardpipe.formats.tables.arrow_columns import is_list, is_number, list_lengths
from shardpipe.formats.tables.gathering import Groups, is_scan, pick

_FEW_BATCHES, _FEW_CELLS = 16, 2**22


class TableRows(BuiltIn):
    """Row i is row `indices[i]` of the table, if it has those."""

    def __init__(self, table: Any, indices: Ints | None, columns: Sequence[str] | None) -> None:
        """`table` is pyarrow's, or anything else with its `schema`, `len` and `to_batches`."""
        self.table, self.indices, present = table, indices, table.schema.names
        self.names = list(columns or present)
        if not self.names:
            raise ValueError("from_table got a table with no columns")
        require_columns(self.names, present, "the table")
        if twice := [name for name in self.names if present.count(name) > 1]:
            raise ValueError(f"the table has two columns named {twice[0]!r}; rename one")

    def __len__(self) -> int:
        return len(self.table if self.indices is None else self.indices)

    def _batches(self) -> list[pa.RecordBatch]:
        return [batch.select(self.names) for batch in self.table.to_batches() if len(batch)]

    def open(self) -> None:
        self._parts = self._batches()
        self._starts = offsets_of(np.array(list(map(len, self._parts)), np.int64))[:-1]

    @cached_property
    def _scattered(self) -> dict[str, Scattered]:
        """The columns that are worth loading a kernel for."""
        many, schema = len(self._parts) > _FEW_BATCHES, self._parts[0].schema
        if not many and len(self) * len(schema) < _FEW_CELLS:
            return {}
        names = (f.name for f in schema if is_addressable(f.type) and (many or is_number(f.type)))
        return {name: Scattered([part[name] for part in self._parts]) for name in names}

    def read(self, rows: Ints) -> Any:
        rows = rows if self.indices is None else self.indices[rows]
        if len(rows) <= _FEW_BATCHES or is_scan(rows) or not (scattered := self._scattered):
            return self._read_by_batch(rows, self._parts.__getitem__)
        rest = [name for name in self.names if name not in scattered]
        found = self._read_by_batch(rows, lambda n: self._parts[n].select(rest)) if rest else {}
        columns: dict[str, Any] = {name: found[name] for name in rest}
        which = self._starts.searchsorted(rows, "right") - 1
        rows, memory = rows - self._starts[which], buffers.empty((len(scattered), len(rows)), "i8")
        for (name, own), room in zip(scattered.items(), memory, strict=True):
            take = partial(own.take_numbers, memory=room) if own.is_numeric else own.take
            columns[name] = take(which, rows)
        return {name: columns[name] for name in self.names}

    def _read_by_batch(self, rows: Ints, batch: Callable[[int], pa.RecordBatch]) -> pa.RecordBatch:
        """Arrow's own `take` would first join all the batches."""
        if len(self._parts) == 1:
            return pick(batch(0), rows)
        groups = Groups(self._starts, rows)
        parts = list(map(pick, map(batch, groups.counts()), groups.rows()))
        # Joining parts with dictionaries would take as long as their whole dictionaries.
        coded = any("dictionary" in str(kind) for kind in parts[0].schema.types)
        return groups.restored(list(map(plain_batch, parts)) if coded else parts)

    def lengths(self, column: str) -> Ints | None:
        if column not in self.names or not is_list(self.table.schema.field(column).type):
            return None
        arrays = [part.column(column) for part in self._parts]
        if any(array.null_count for array in arrays):
            return None
        lengths = np.concatenate([np.zeros(0, np.int64), *map(list_lengths, arrays)])
        return lengths if self.indices is None else lengths[self.indices]

    def version(self) -> str:
        hasher = hashlib.sha256(b"" if self.indices is None else self.indices.tobytes())
        for batch in map(plain_batch, self._batches()):
            hasher.update(batch.schema.serialize())
            hasher.update(batch.serialize())
        return hasher.hexdigest()
