"""DataPipes stages that number, split, join and group rows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from inspect import unwrap
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data.datapipes.iter import Grouper

from shardpipe.core.block import Block, Dense, Ints
from shardpipe.core.chunk import Cursor
from shardpipe.core.info import ENDLESS, Size, Sizing
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import Node, Traits, rewrite, skip_maps, stage
from shardpipe.core.protocols import (
    ENDED,
    Choice,
    Context,
    Indexed,
    Merger,
    Positions,
    Reading,
    Request,
    Resizable,
)
from shardpipe.formats.memory import Arange
from shardpipe.plan.sharding import ShardingFilter, Unsharded
from shardpipe.stages.batch import Batch
from shardpipe.stages.combine import Cycle, Zip
from shardpipe.stages.expand import Flatten
from shardpipe.stages.order import Slice
from shardpipe.stages.rows import Map


def forked(node: Node) -> Node:
    """The same plan, for one of several pipes that each run it."""
    return rewrite(node, lambda each: replace(each, forked=each.traits.calls_user))


@stage
class Enumerate(Zip, Indexed, Resizable):
    """Input 0 counts. It is pulled only by a stream, so that a pair has its row's place alone."""

    placed = 1
    reads_positions = True

    @cached_property
    def _first(self) -> int:
        return self.input.fn(0) if isinstance(self.input, Map) else getattr(self.input, "start", 0)

    def locate(self, at: Positions) -> Sequence[Request]:
        return [
            Request(at.select(slice(0)), np.zeros(len(at.positions) + 1, np.int64)),
            Request(at),
        ]

    def apply(self, blocks: Sequence[Block], context: Context) -> Block:
        return super().apply([Dense(context.at.positions + self._first), blocks[1]], context)

    @property
    def data_inputs(self) -> Sequence[Node]:
        return self.inputs[1:]

    def input_cursors(self, cursor: Cursor) -> Sequence[Cursor]:
        return (0, ENDED) if cursor is ENDED else cursor or (0, None)

    def merge_cursors(self, cursors: Sequence[Cursor], merger: Merger) -> Cursor:
        counts, inner = zip(*map(self.input_cursors, cursors), strict=True)
        return [max(counts), merger.merge(self.inputs[1], inner)]


def build_enumerate(node: Node, start: int) -> Node:
    numbers: Node = Unsharded((Cycle((Reading((), Arange(2**62)),), None),))
    if start:
        numbers = (
            Slice((numbers,), start, None)
            if start > 0
            else Map((numbers,), "enumerate", start.__add__)
        )
    return Enumerate((numbers, node))


@stage
class Mux(Choice):
    """One row from each indexed input in turn, for as many whole rounds as there are."""

    traits = Traits("select")

    @cached_property
    def labels(self) -> list[str]:
        return [str(number) for number in range(len(self.inputs))]

    def fingerprint(self) -> str:
        return f"mux({len(self.inputs)} pipes)"

    def length(self, *sizes: Size) -> Size:
        return min(size or 0 for size in sizes) * len(sizes)

    def choose(self, at: Positions) -> tuple[Ints, Positions]:
        return (at.positions % len(self.inputs)).numpy(), at.moved(at.positions // len(self.inputs))


def build_mux(nodes: tuple[Node, ...]) -> Node:
    return Mux(nodes) if all(node.info.indexed for node in nodes) else Flatten((Zip(nodes),), "mux")


def belongs(classify: Callable[[Any], Any], count: int, drop: bool, number: int, row: Any) -> bool:
    if (found := classify(row)) == number:
        return True
    if found not in range(count) and not (drop and found is None):
        raise ValueError(f"demux's classifier must give a number in range({count}), got {found!r}")
    return False


def grouped(rows: Any, key: Callable[[Any], Any], **options: Any) -> Iterable[Any]:
    # Given the key, it would warn that a lambda does not pickle. Here it does.
    grouper: Any = Grouper(rows, id, **options)
    grouper.group_key_fn, grouper.wrapper_class = key, list
    return unwrap(Grouper.__iter__)(grouper)  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Matcher:
    key: Callable[[Any], Any]
    merge: Callable[[Any, Any], Any] | None
    keep_key: bool

    def with_map(self, table: Any, row: Any) -> Any:
        key = self.key(row)
        try:
            other = table[key]
        except (KeyError, IndexError):
            raise KeyError(f"zip_with_map finds nothing under the key {key!r}") from None
        result = self.merge(row, other) if self.merge else (row, other)
        return (key, result) if self.keep_key else result

    def with_iter(
        self,
        rows: Iterable[Any],
        others: Iterable[Any],
        key: Callable[[Any], Any],
        most: int | None,
    ) -> Iterator[Any]:
        waiting: dict[Any, Any] = {}
        ahead, key_of, merge, keep_key = iter(others), self.key, self.merge, self.keep_key
        for row in rows:
            if (wanted := key_of(row)) in waiting:
                other = waiting.pop(wanted)
            else:
                for other in ahead:
                    if (found := key(other)) in waiting:
                        raise ValueError(f"zip_with_iter's other pipe has the key {found!r} twice")
                    if most is not None and len(waiting) > most:
                        del waiting[next(iter(waiting))]
                    if found == wanted:
                        break
                    waiting[found] = other
                else:
                    raise BufferError(f"zip_with_iter finds no key {wanted!r}; raise buffer_size")
            result = merge(row, other) if merge else (row, other)
            yield (wanted, result) if keep_key else result


@stage
class SetLength(Node, Sizing):
    """A claim that only `len` believes: a wrong one must not be able to hang the ranks."""

    claimed: int
    believed: bool = False

    def describe(self) -> str:
        return f"set_length({self.claimed})"

    def length(self, *sizes: Size) -> Size:
        return (
            self.claimed
            if self.believed and not (self.input.info.indexed and self.input.info.size != ENDLESS)
            else sizes[0]
        )


def believing(node: Node) -> Node:
    return rewrite(node, lambda n: replace(n, believed=True) if isinstance(n, SetLength) else n)


def synced(node: Node) -> Node:
    """The plan with all ranks ending together, by `uneven="drop"` unless `batch` sees to it."""
    if any(
        isinstance(upstream, Unsharded) and not upstream.input.info.indexed
        for upstream in node.walk()
    ):
        raise ValueError(
            "fullsync cannot even an unsharded() stream; split it with sharding_filter()"
        )
    last = skip_maps(node)
    evens = node.info.indexed and isinstance(last, Batch) and last.rows > 1

    def visit(node: Node) -> Node:
        if not isinstance(node, ShardingFilter) or not node.splits_ranks or node.uneven == "pad":
            return node
        by_itself = evens and node.uneven is None and not node.by_hand.groups
        return node if by_itself else replace(node, uneven="drop")

    return rewrite(node, visit)


def pinned(value: Any, device: Any = None) -> Any:
    """`value` with its tensors in page-locked memory, if there is an accelerator to use that."""
    if isinstance(value, Tensor):
        return value.pin_memory() if torch.accelerator.is_available() and value.is_cpu else value
    if hasattr(value, "pin_memory"):
        return value.pin_memory()
    if isinstance(value, Mapping):
        return {key: pinned(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = map(pinned, value)
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value
