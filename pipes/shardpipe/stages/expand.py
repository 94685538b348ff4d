"""Stages that turn a row into none, one or many. They make a plan streamed.

Each leaves its user's function to a one-to-one stage just upstream, which a pool can run.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardpipe.core.block import Block, Ints, Objects, Ragged, offsets_of
from shardpipe.core.chunk import Chunk, Cursor
from shardpipe.core.columns import Selection
from shardpipe.core.errors import add_context
from shardpipe.core.info import ENDLESS, PlanInfo, Size
from shardpipe.core.node import Node, Traits, stage
from shardpipe.core.protocols import Context, StreamContext, Streaming
from shardpipe.core.slice_size import SliceSizer
from shardpipe.index.hashing import extend
from shardpipe.plan.changes import Holding
from shardpipe.stages.batch import Batch
from shardpipe.stages.rows import Map


@stage
class Expanding(Streaming):
    traits = Traits("expand", streams=True, divisible=True, replays=True)

    def derive(self, info: PlanInfo) -> PlanInfo:
        return info._replace(batch_axes=0)

    def length(self, *sizes: Size) -> Size:
        return sizes[0] if sizes[0] in (0, ENDLESS) else None


@stage
class Flatten(Expanding, Holding):
    """The items of each row, which may be a long or endless iterator."""

    name: str

    def fingerprint(self) -> str:
        return f"{self.name}()"

    def split_cursor(self, cursor: Cursor) -> tuple[Cursor, int]:
        return cursor[1], min(cursor[0], 1)

    def stream(self, context: StreamContext, cursor: Cursor) -> Iterator[Chunk]:
        used, inner = cursor or (0, None)  # items used of the first row
        sizer = SliceSizer(context.limit)
        for chunk in context.open(self.input, inner):
            block = _as_runs(chunk.block, self.name, context.limit)
            if isinstance(block, Ragged) and not block.stacked:
                if len(block.values) > used:
                    items = _items(chunk, block.values, 0, 0, block.offsets)
                    yield items.cut(used, len(items))
            else:
                yield from self._lazily(chunk, used, sizer)
            used = 0

    def _lazily(self, chunk: Chunk, used: int, sizer: SliceSizer) -> Iterator[Chunk]:
        items: list[Any] = []
        first, ends = 0, [0]  # `items` starts in row `first`, after `used` of its items

        def ready() -> Chunk:
            return _items(chunk, Objects(items), first, used, np.array([*ends, len(items)]))

        for number, row in enumerate(chunk.block.rows()):
            try:
                if self.name == "unbatch":
                    _check_batch(row)
                rest = islice(row, 0 if number else used, None)
                while True:
                    items.extend(islice(rest, sizer.size - len(items)))
                    if len(items) < sizer.size:
                        break
                    yield (full := ready())
                    sizer.record(len(items), full.block.weight())
                    used = (0 if number > first else used) + len(items) - ends[-1]
                    items, first, ends = [], number, [0]
            except Exception as error:
                if items:
                    yield ready()
                add_context(error, f"in {self!r} at {self.site}, on {chunk.where(number)}")
                raise
            ends.append(len(items))
        if items:
            yield ready()


def _as_runs(block: Block, name: str, limit: int) -> Block:
    """Short lists as one, so that no Python runs for each."""
    kinds = {list} if name == "unbatch" else {list, tuple}
    if not isinstance(block, Objects) or not kinds.issuperset(map(type, rows := block.rows())):
        return block
    offsets = offsets_of(np.fromiter(map(len, rows), np.int64, len(rows)))
    if offsets[-1] > 16 * limit:
        return block
    return Ragged(Objects(list(chain.from_iterable(rows))), offsets)


def _items(chunk: Chunk, block: Block, first: int, used: int, offsets: Ints) -> Chunk:
    def address(items: Any) -> tuple[Any, Any]:
        """Their rows in `chunk`, and their numbers in those rows."""
        runs = offsets.searchsorted(items, "right") - 1
        return runs + first, items - offsets[runs] + used * (runs == 0)

    def cursor(count: int) -> Cursor:
        parent, ordinal = map(int, address(max(count - 1, 0)))
        return [ordinal + (count > 0), chunk.cursor(parent)]

    def keys() -> Tensor:
        parents, ordinals = address(np.arange(len(block)))
        return extend(chunk.keys()[parents], torch.from_numpy(ordinals))

    return Chunk(block, cursor, lambda i: chunk.where(int(address(i)[0])), keys)


def _check_batch(row: Any) -> None:
    if not isinstance(row, list):
        raise IndexError(
            f"unbatch takes lists, got a {type(row).__name__}; "
            "lower unbatch_level, or unbatch before collate"
        )


def leaves_of(row: Any) -> list[Any]:
    return [leaf for item in row for leaf in leaves_of(item)] if isinstance(row, list) else [row]


def build_unbatch(node: Node, levels: int) -> Node:
    """Take `levels` of lists apart; -1 for all."""
    if levels == -1:
        node, levels = Map((node,), "unbatch", leaves_of), 1
    for _ in range(levels):
        node = Flatten((node,), "unbatch")
    return node


@stage
class Call(Map):
    """The function's results alone, whatever columns it reads."""

    def apply(self, blocks: Sequence[Block], context: Context) -> Block:
        return Objects(self.selection.call(self.fn, blocks[0]))


def build_flatmap(node: Node, fn: Callable[..., Any] | None, selection: Selection) -> Node:
    if fn is not None or selection.inputs:
        node = Call((node,), "flatmap", fn or _picked, selection)
    return Flatten((node,), "flatmap")


def build_map_batches(node: Node, fn: Callable[..., Any], size: int, selection: Selection) -> Node:
    if selection.inputs:
        node = Call((node,), "map_batches", _picked, selection)
    return Flatten((Map((Batch((node,), size, False),), "map_batches", fn),), "map_batches")


def _picked(*columns: Any) -> Any:
    return columns[0] if len(columns) == 1 else columns
