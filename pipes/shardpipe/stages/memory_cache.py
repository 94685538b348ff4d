"""`in_memory_cache`. Its input always runs as in epoch 0, so kept rows and new ones agree."""

from __future__ import annotations

import copy
import os
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import field
from functools import partial
from types import NoneType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardpipe.core.block import Block, Ints, Objects, join, offsets_of
from shardpipe.core.blocks.typed import interleaved, rebuilt, typed
from shardpipe.core.chunk import Chunk, Cursor
from shardpipe.core.errors import Interrupted, Where, integer
from shardpipe.core.info import ENDLESS, PlanInfo
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import INCIDENTAL, Node, Traits, Transient, stage
from shardpipe.core.protocols import (
    Applying,
    Context,
    Indexed,
    Positions,
    Request,
    RowGroups,
    Stored,
    StreamContext,
    Streaming,
    file_offsets_of,
    positions,
    row_groups_of,
)
from shardpipe.execution.locate import locate

_IMMUTABLE = frozenset({str, bytes, int, float, bool, NoneType})
_MERGED_BYTES = 2**26


def _copied(block: Block, rows: Ints) -> Block:
    """Rows that share nothing with the block, so that whoever changes them changes no epoch."""

    def leaf(items: list[Any]) -> Block:
        shared = _IMMUTABLE.issuperset(map(type, items))
        return Objects(items if shared else list(map(copy.deepcopy, items)))

    return rebuilt(block.take(rows), leaf)


def _whole(block: Block) -> Block:
    return _copied(block, np.arange(len(block)))


@stage
class _MemoryCache(Node):
    limit: int = field(metadata=INCIDENTAL)  # bytes
    stores: Transient = field(default_factory=Transient, metadata=INCIDENTAL)

    def __post_init__(self) -> None:
        if self.input.info.size == ENDLESS:
            raise ValueError("in_memory_cache needs a pipe that ends; put it before cycle()")

    def fingerprint(self) -> str:
        return "in_memory_cache()"

    @cached_property
    def _variant(self) -> Hashable:
        """Binding to another rank or worker makes other rows."""
        return tuple((repr(node), node.fingerprint(), node.info.size) for node in self.input.walk())

    def _store(self, make: Callable[[], Any]) -> Any:
        if (key := (os.getpid(), self._variant)) not in self.stores:
            self.stores.setdefault(key, make())
        return self.stores[key]


class _Rows:
    """Rows in the order of their arrival, in blocks that merge as they grow."""

    def __init__(self, size: int) -> None:
        self.slots = np.zeros(size, np.int64)  # by position: 1 + its place here, or 0
        self._blocks: list[Block] = []
        self._weights: list[int] = []
        self._starts = [0]
        self.weight = self._served = 0  # the rows given out since the last came in
        self._lock = threading.Lock()

    def add(self, positions: Ints, block: Block, limit: int) -> None:
        with self._lock:
            new = np.flatnonzero(self.slots[positions] == 0)
            if not len(new) or self.weight >= limit:
                return
            block = _copied(typed(block), new)
            self.weight += (weight := block.nbytes())
            if self.weight > limit:
                return
            blocks, weights, starts = self._blocks, self._weights, self._starts
            blocks.append(block)
            weights.append(weight)
            starts.append(starts[-1] + len(new))
            self.slots[positions[new]] = np.arange(starts[-2], starts[-1]) + 1
            self._served = 0
            while len(blocks) > 1 and weights[-2] <= 2 * weights[-1] < _MERGED_BYTES:
                self._merge()

    def _merge(self) -> None:
        self._blocks[-2:], self._weights[-2:] = [join(self._blocks[-2:])], [sum(self._weights[-2:])]
        del self._starts[-2]

    def get(self, positions: Ints) -> Block:
        with self._lock:
            self._served += len(positions)
            if 8 * self._served > self._starts[-1]:  # it has stopped growing; one gather is best
                while len(self._blocks) > 1 and sum(self._weights[-2:]) < 2 * _MERGED_BYTES:
                    self._merge()
            blocks, starts = list(self._blocks), np.array(self._starts)
            slots = self.slots[positions] - 1
        if len(blocks) == 1:
            return _copied(blocks[0], slots)
        owners = starts.searchsorted(slots, "right") - 1
        used = np.flatnonzero(np.bincount(owners))
        return interleaved(
            [_copied(blocks[i], slots[owners == i] - starts[i]) for i in used], owners
        )


@stage
class MemoryCache(_MemoryCache, Indexed, Applying, Stored):
    """It pulls only the rows that it lacks."""

    traits = Traits("select")
    reads_positions = True

    @cached_property
    def file_offsets(self) -> Ints | None:
        return file_offsets_of(self.input)

    @cached_property
    def row_groups(self) -> RowGroups | None:
        return row_groups_of(self.input)

    def derive(self, info: PlanInfo) -> PlanInfo:
        return info._replace(lanes=self.input.info.lanes)

    @property
    def _rows(self) -> _Rows:
        return self._store(partial(_Rows, self.info.size or 0))  # type: ignore[no-any-return]

    def locate(self, at: Positions) -> Sequence[Request]:
        positions = at.positions.numpy()
        lacking = self._rows.slots[positions] == 0
        return [Request(Positions(torch.from_numpy(positions[lacking]), 0), offsets_of(lacking))]

    def apply(self, blocks: Sequence[Block], context: Context) -> Block:
        rows, positions, offsets = self._rows, context.at.positions.numpy(), context.offsets[0]
        assert offsets is not None
        if not offsets[-1] and rows.slots[positions].all():
            return rows.get(positions)
        fresh, parts = np.diff(offsets) > 0, [blocks[0]]
        if fresh.any():
            rows.add(positions[fresh], parts[0], self.limit)
        if not fresh.all():
            kept = positions[~fresh]
            # A pool's process lacks what the process that located the rows has.
            parts.append(rows.get(kept) if rows.slots[kept].all() else self._again(kept))
        return interleaved(parts, (~fresh).astype(np.int64))

    def where(self, position: int) -> str:
        return locate(self.input, positions(position, position + 1, 0)).where(0)

    def _again(self, positions: Ints) -> Block:
        block, _, failure, _ = locate(self.input, Positions(torch.from_numpy(positions), 0)).run()
        if failure:
            raise Interrupted(Objects([]), failure.error)
        self._rows.add(positions, block, self.limit)
        return block


class _Run(NamedTuple):
    """A chunk, with nothing that holds on to its input."""

    start: int
    block: Block
    keys: Tensor
    before: Cursor
    after: Cursor

    def chunk(self) -> Chunk:
        start, _, keys, before, _ = self

        def where(row: int) -> str:
            name = "in_memory_cache"
            return Where.of(f"output {start + row} of {name}", name, None, start + row)

        return Chunk(self.block, lambda count: [start + count, start, before], where, lambda: keys)


class _Runs:
    """The start of a stream, or all of it."""

    def __init__(self) -> None:
        self.runs: list[_Run] = []
        self.count = self.weight = 0
        self.ended = False
        self._lock = threading.Lock()  # two passes may be running ahead

    def add(self, run: _Run, limit: int) -> None:
        """Keep a copy of the run, if it is the next one and fits."""
        with self._lock:
            if run.start == self.count and self.weight < limit:
                block = _whole(typed(run.block))
                self.weight += block.nbytes() + run.keys.nbytes
                if self.weight <= limit:
                    self.runs.append(run._replace(block=block))
                    self.count += len(block)


@stage
class StreamedMemoryCache(_MemoryCache, Streaming):
    """A cursor is the outputs used, and an earlier one of the input with the outputs before it."""

    traits = Traits("select", streams=True, replays=True)

    def stream(self, context: StreamContext, cursor: Cursor) -> Iterator[Chunk]:
        used, start, inner = cursor or (0, 0, None)
        for run in self._runs(context, start, inner):
            if (skip := max(used - run.start, 0)) < len(run.block):
                yield run.chunk().salted(context.epoch).cut(skip, len(run.block))

    def _runs(self, context: StreamContext, start: int, cursor: Cursor) -> Iterator[_Run]:
        kept: _Runs = self._store(_Runs)
        ended = kept.ended  # before its runs are read: another pass may be adding the last
        for run in kept.runs:
            if run.start + len(run.block) > start:
                yield run._replace(block=_whole(run.block))
                start, cursor = run.start + len(run.block), run.after
        if ended:
            return
        for chunk in context.open(self.input, cursor, 0):
            run = _Run(start, chunk.block, chunk.keys(), cursor, chunk.cursor(len(chunk)))
            kept.add(run, self.limit)
            start, cursor = start + len(chunk), run.after
            yield run
        kept.ended = start == kept.count


def build_memory_cache(node: Node, size: int | None) -> Node:
    limit = ENDLESS if size is None else integer(size, "in_memory_cache(size)", 0) * 2**20
    return (MemoryCache if node.info.indexed else StreamedMemoryCache)((node,), limit)
