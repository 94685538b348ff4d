"""A source's row groups: each is read whole and once, and its rows are gathered from memory."""

from __future__ import annotations

import json
import threading
from base64 import b64decode
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from cachetools import LRUCache
from torch import Tensor

from shardpipe.core import buffers
from shardpipe.core.block import Block, Columns, Dense, Ints, join
from shardpipe.core.errors import Interrupted
from shardpipe.core.faults import blaming_the_store, is_store_fault
from shardpipe.core.lazy import cached_property
from shardpipe.core.protocols import RowGroups
from shardpipe.execution.read_ahead import ReadAhead, count_rows
from shardpipe.execution.threads import Pool
from shardpipe.formats.cache.pieces import Piece, decoded, encoded, read_pieces, write_piece
from shardpipe.formats.custom.calls import as_block
from shardpipe.formats.tables.base import schema_text
from shardpipe.formats.tables.gathering import Groups, pick
from shardpipe.formats.tables.packed import Packing
from shardpipe.plan.sharding import WHOLE, ShardSpec
from shardpipe.storage import cache

Read = Callable[[Ints], Any]  # gives a block, or one of Arrow's record batches
Key = Callable[[int, int], str | None]  # names the rows from a start to a stop
_LONG_ROW_BYTES = 2**9


class _Packed(NamedTuple):
    """Arrow's rows in the form that is quickest to gather."""

    schema: pa.Schema
    packing: Packing
    batch: pa.RecordBatch

    def take(self, rows: Ints) -> Block:
        return self.packing.unpack(pick(self.batch, rows))


def _hold(rows: Any, offsets: Ints) -> Block | _Packed:
    if isinstance(rows, Block):
        return rows
    packing = Packing(rows.schema, rows=int(offsets[-1]))
    return _Packed(rows.schema, packing, packing.pack(rows))


def gather(parts: Sequence[Any], rows: Sequence[Ints], groups: Groups) -> Block:
    """The `rows` of each part, in the order of the positions that `groups` was made of."""
    first = parts[0]
    if all(isinstance(part, _Packed) and part.schema == first.schema for part in parts):
        return first.packing.gather([part.batch for part in parts], groups)  # type: ignore[no-any-return]
    if len(parts) == 1:
        return first.take(rows[0])  # type: ignore[no-any-return]
    return _gather_blocks(parts, rows, groups.spread(np.arange(sum(map(len, rows)))))


def _gather_blocks(parts: Sequence[Any], rows: Sequence[Ints], order: Ints) -> Block:
    first = parts[0]
    if all(isinstance(part, Block) and part.form() == first.form() for part in parts):
        if isinstance(first, Columns):
            columns = {name: [part.columns[name] for part in parts] for name in first.columns}
            return Columns({k: _gather_blocks(own, rows, order) for k, own in columns.items()})
        tensor = first.tensor if isinstance(first, Dense) else None
        if tensor is not None and tensor.is_cpu and tensor[0].nbytes >= _LONG_ROW_BYTES:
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


class Group:
    def __init__(self, read: Read, offsets: Ints, number: int) -> None:
        self._read, self._offsets = read, offsets
        self.start, self.stop = offsets[number : number + 2].tolist()

    @cached_property
    def rows(self) -> Any:
        """None if it cannot be read whole, though some of its rows may be good."""
        try:
            return _hold(self._read(np.arange(self.start, self.stop)), self._offsets)
        except Exception as error:
            if is_store_fault(error):
                raise
            return None


def _load(read: Read, offsets: Ints, key: Key | None, number: int) -> Group:
    """With a name from `key`, through the cache folder, where Arrow's rows then stay."""
    group = Group(read, offsets, number)

    def write(target: BinaryIO) -> None:
        if isinstance(rows := group.rows, _Packed):
            form = json.dumps(["packed", schema_text(rows.schema)])
            return write_piece(target, Piece(rows.batch.to_struct_array(), form))
        with suppress(TypeError):
            if rows is not None:
                return write_piece(target, encoded(rows))
        raise _Unshared

    with suppress(_Unshared), blaming_the_store():
        if name := key and key(group.start, group.stop):
            array, form, _ = next(read_pieces(pa.py_buffer(cache.shared(f"group 2 {name}", write))))
            match json.loads(form):
                case ["packed", text]:
                    schema = pa.ipc.read_schema(pa.py_buffer(b64decode(text)))
                    packing = Packing(schema, rows=int(offsets[-1]))
                    group.rows = _Packed(schema, packing, pa.RecordBatch.from_struct_array(array))
                case parsed:
                    group.rows = decoded(array, parsed)
    _ = group.rows
    return group


class _Unshared(Exception):
    """The group cannot be read whole, or has values that no piece holds."""


class HeldGroups:
    def __init__(self, read: Read, stored: RowGroups) -> None:
        self._read, self.offsets = read, stored.offsets

    def get(self, numbers: list[int]) -> Iterator[Group]:
        raise NotImplementedError

    def used(self, counts: dict[int, int]) -> None:
        """So many rows of each group have been read."""

    def _pick(self, group: Group, rows: Ints) -> tuple[Any, Ints]:
        """What holds these rows of a group, and their numbers there."""
        if group.rows is None:
            return as_block(self._read(group.start + rows)), np.arange(len(rows))
        return group.rows, rows

    def read(self, rows: Ints) -> Block:
        groups = Groups(self.offsets[:-1], rows)
        counts = groups.counts()
        try:
            pairs = map(self._pick, self.get(list(counts)), groups.rows())
            parts, picks = zip(*pairs, strict=True)
            block = gather(parts, picks, groups)
        except Interrupted as stop:  # it may count the rows of one group, and not those asked for
            raise stop.cause from None
        self.used(counts)
        return block


class RecentGroups(HeldGroups):
    """Keeps the `most` groups that were used last, for rows that nobody announces."""

    def __init__(self, read: Read, stored: RowGroups, most: int) -> None:
        super().__init__(read, stored)
        self._recent: LRUCache[int, Group] = LRUCache(max(most, 1))
        self._lock = threading.Lock()

    def get(self, numbers: list[int]) -> Iterator[Group]:
        for number in numbers:
            with self._lock:
                group = self._recent.setdefault(number, Group(self._read, self.offsets, number))
            yield group


class ScheduledGroups(HeldGroups):
    """One pass, in which a group is read ahead on a thread, and held while rows of it are due."""

    def __init__(
        self,
        read: Read,
        stored: RowGroups,
        pool: Pool,
        most: int,
        key: Key | None,
        worker: ShardSpec,
    ) -> None:
        super().__init__(read, stored)
        load = partial(_load, read, stored.offsets, key)
        self._ahead = ReadAhead(load, lambda number: stored.nbytes, pool, most)
        self._worker = worker if key else WHOLE

    def expect(self, rows: Ints) -> None:
        counts = count_rows(self.offsets.searchsorted(rows, "right") - 1)
        self._ahead.expect({number: counts[number] for number in self._staggered(list(counts))})

    def _staggered(self, numbers: list[int]) -> list[int]:
        """Each worker begins with other groups, or all would wait for the same one."""
        total, id = self._worker
        return sorted(numbers, key=lambda number: (number - id) % total)

    def get(self, numbers: list[int]) -> Iterator[Group]:
        order = self._staggered(numbers)
        return map(dict(zip(order, self._ahead.get(order), strict=True)).__getitem__, numbers)

    def used(self, counts: dict[int, int]) -> None:
        self._ahead.used(counts)

    def close(self) -> None:
        self._ahead.close()
