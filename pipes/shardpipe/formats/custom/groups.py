"""A source's row groups: each is read whole and once, and its rows are gathered from memory."""

from __future__ import annotations

import json
import threading
from base64 import b64decode
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from cachetools import LRUCache
from torch import Tensor
from torch.utils.data import get_worker_info

from shardpipe.core import buffers
from shardpipe.core.block import Block, Columns, Dense, Ints, join
from shardpipe.core.errors import Interrupted
from shardpipe.core.faults import blaming_the_store, is_store_fault
from shardpipe.core.lazy import cached_property
from shardpipe.core.protocols import RowGroups
from shardpipe.execution.read_ahead import ReadAhead
from shardpipe.execution.threads import Pool
from shardpipe.formats.cache.pieces import Piece, decoded, encoded, read_pieces, write_piece
from shardpipe.formats.custom.calls import as_block
from shardpipe.formats.tables.base import schema_text
from shardpipe.formats.tables.gathering import Groups, pick
from shardpipe.formats.tables.packed import Packing
from shardpipe.storage import cache

Read = Callable[[Ints], Any]  # gives a block, or one of Arrow's record batches
Key = Callable[[int, int], str | None]  # names the rows from a start to a stop
_LONG_ROW = 2**9  # bytes


class _Packed(NamedTuple):
    """Arrow's rows in the form that is quickest to gather."""

    schema: pa.Schema
    packing: Packing
    batch: pa.RecordBatch

    def take(self, rows: Ints) -> Block:
        return self.packing.unpack(pick(self.batch, rows))


def _gather(parts: Sequence[Any], rows: Sequence[Ints], order: Ints) -> Block:
    """The `rows` of each part end to end, and then those of them that `order` names."""
    first = parts[0]
    if all(isinstance(part, Block) and part.form() == first.form() for part in parts):
        if isinstance(first, Columns):
            columns = {name: [part.columns[name] for part in parts] for name in first.columns}
            return Columns({k: _gather(own, rows, order) for k, own in columns.items()})
        if isinstance(first, Dense) and first.tensor.is_cpu and first.tensor[0].nbytes >= _LONG_ROW:
            return Dense(_scatter([part.tensor for part in parts], rows, order.argsort()))
    return join([part.take(own) for part, own in zip(parts, rows, strict=True)]).take(order)


def _scatter(tensors: Sequence[Tensor], rows: Sequence[Ints], places: Ints) -> Tensor:
    """It spares long rows the copy that joining them would take."""
    first, start = tensors[0], 0
    target = buffers.empty((len(places), first[0].nbytes), np.uint8)
    for tensor, own in zip(tensors, rows, strict=True):
        source = tensor.detach().flatten(1).view(torch.uint8).numpy()
        target[places[start : (start := start + len(own))]] = source.take(own, 0)
    return torch.from_numpy(target).view(first.dtype).view(-1, *first.shape[1:])


class _Unshared(Exception):
    """The group cannot be read whole, or has values that no piece holds."""


class Group:
    """With a name from `key`, it is read through the cache folder, where Arrow's rows then stay."""

    def __init__(
        self, read: Read, offsets: Ints, key: Key | None, passing: Any, number: int
    ) -> None:
        self._read, self._key, self._passing, self._total = read, key, passing, int(offsets[-1])
        self.start, self.stop = offsets[number : number + 2].tolist()

    @cached_property
    def rows(self) -> Any:
        """None if it cannot be read whole, though some of its rows may be good."""
        with suppress(_Unshared), blaming_the_store():
            if name := self._key and self._key(self.start, self.stop):
                data = cache.shared(f"group 2 {name}", self._write, passing=self._passing)
                array, form, _ = next(read_pieces(pa.py_buffer(data)))
                if (parsed := json.loads(form))[0] != "packed":
                    return decoded(array, parsed)
                schema = pa.ipc.read_schema(pa.py_buffer(b64decode(parsed[1])))
                batch = pa.RecordBatch.from_struct_array(array)
                return _Packed(schema, Packing(schema, rows=self._total), batch)
        return self._decode()

    def _decode(self) -> Block | _Packed | None:
        try:
            if isinstance(rows := self._read(np.arange(self.start, self.stop)), Block):
                return rows
            packing = Packing(rows.schema, rows=self._total)
            return _Packed(rows.schema, packing, packing.pack(rows))
        except Exception as error:
            if is_store_fault(error):
                raise
            return None

    def _write(self, target: BinaryIO) -> None:
        if isinstance(rows := self._decode(), _Packed):
            form = json.dumps(["packed", schema_text(rows.schema)])
            return write_piece(target, Piece(rows.batch.to_struct_array(), form))
        with suppress(TypeError):
            if rows is not None:
                return write_piece(target, encoded(rows))
        raise _Unshared

    def pick(self, rows: Ints) -> tuple[Any, Ints]:
        """What holds these of its rows, and their numbers there."""
        if self.rows is None:
            return as_block(self._read(self.start + rows)), np.arange(len(rows))
        return self.rows, rows


class RecentGroups:
    """Keeps the `most` groups that were used last, for rows that nobody announces."""

    def __init__(self, read: Read, stored: RowGroups, key: Key | None, most: int) -> None:
        passing = cache.passing_for(stored.nbytes * len(stored.offsets)) if key else None
        self.offsets = stored.offsets
        self._make = partial(Group, read, stored.offsets, key, passing)
        self._recent: LRUCache[int, Group] = LRUCache(max(most, 1))
        self._lock = threading.Lock()

    def get(self, numbers: Collection[int]) -> list[Group]:
        with self._lock:
            return [self._recent.setdefault(number, self._make(number)) for number in numbers]

    def used(self, counts: dict[int, int]) -> None:
        """So many rows of each group have been read."""

    def read(self, rows: Ints) -> Block:
        groups = Groups(self.offsets[:-1], rows)
        try:
            pairs = map(Group.pick, self.get(counts := groups.counts()), groups.rows())
            parts, picks = zip(*pairs, strict=True)
            if all(isinstance(own, _Packed) and own.schema == parts[0].schema for own in parts):
                block: Block = parts[0].packing.gather([own.batch for own in parts], groups)
            elif len(parts) == 1:
                block = parts[0].take(picks[0])
            else:
                block = _gather(parts, picks, groups.spread(np.arange(len(rows))))
        except Interrupted as stop:  # it may count the rows of one group, and not those asked for
            raise stop.cause from None
        self.used(counts)
        return block


class ScheduledGroups(RecentGroups):
    """One pass, in which a group is read ahead on a thread, and held while rows of it are due."""

    def __init__(
        self, read: Read, stored: RowGroups, key: Key | None, most: int, pool: Pool
    ) -> None:
        super().__init__(read, stored, key, 0)
        load = partial(_load, self._make)
        self.ahead = ReadAhead(load, lambda number: stored.nbytes, pool, most)
        # Workers that share groups begin with different ones, or all would wait for the same.
        own = get_worker_info() if key else None
        self._turn = lambda number: (number - own.id) % own.num_workers if own else 0

    def expect(self, rows: Ints) -> None:
        counts = Groups(self.offsets[:-1], rows).counts()
        self.ahead.expect({number: counts[number] for number in sorted(counts, key=self._turn)})

    def get(self, numbers: Collection[int]) -> list[Group]:
        order = sorted(numbers, key=self._turn)
        found = dict(zip(order, self.ahead.get(order), strict=True))
        return [found[number] for number in numbers]

    def used(self, counts: dict[int, int]) -> None:
        self.ahead.used(counts)


def _load(make: Callable[[int], Group], number: int) -> Group:
    _ = (group := make(number)).rows
    return group
