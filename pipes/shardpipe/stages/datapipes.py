"""DataPipes stages that number, split, join and group rows."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.utils.data.datapipes.iter import Grouper

from shardpipe.block import Ints
from shardpipe.node import ENDLESS, At, Choice, Node, RowStage, Size, rebuilt, stage
from shardpipe.sources.memory import Arange
from shardpipe.stages.batch import Batch
from shardpipe.stages.combine import Cycle, Zip
from shardpipe.stages.expand import Flatten
from shardpipe.stages.order import Slice
from shardpipe.stages.rows import Map
from shardpipe.stages.sharding import ShardingFilter, Unsharded


def forked(node: Node) -> Node:
    """The same plan, for one of several pipes that each run it."""
    return rebuilt(node, lambda each: replace(each, forked=each.calls_user))


def enumerated(node: Node, start: int) -> Node:
    numbers: Node = Unsharded((Cycle((Arange((), 2**62),), None),))
    if start:
        numbers = (
            Slice((numbers,), start, None)
            if start > 0
            else Map((numbers,), "enumerate", start.__add__)
        )
    return Zip((numbers, node))


@stage
class Mux(Choice):
    """One row from each indexed input in turn, for as many whole rounds as there are."""

    @cached_property
    def labels(self) -> list[str]:
        return [str(number) for number in range(len(self.inputs))]

    @property
    def identity(self) -> str:
        return f"mux({len(self.inputs)} pipes)"

    def length(self, *sizes: Size) -> Size:
        return min(size or 0 for size in sizes) * len(sizes)

    def choose(self, at: At) -> tuple[Ints, At]:
        return (at.positions % len(self.inputs)).numpy(), at.moved(at.positions // len(self.inputs))


def muxed(nodes: tuple[Node, ...]) -> Node:
    return Mux(nodes) if all(node.indexed for node in nodes) else Flatten((Zip(nodes),), "mux")


def belongs(row: Any, classify: Callable[[Any], Any], number: int, count: int, drop: bool) -> bool:
    found = classify(row)
    if found not in range(count) and not (drop and found is None):
        raise ValueError(f"demux's classifier must give a number in range({count}), got {found!r}")
    return bool(found == number)


@dataclass(frozen=True)
class _Opaque:
    """Keeps torch from warning that a lambda does not pickle. Here it does."""

    fn: Callable[[Any], Any]

    def __call__(self, row: Any) -> Any:
        return self.fn(row)


def grouped(rows: Any, key: Callable[[Any], Any], **options: Any) -> Iterable[Any]:
    return Grouper(rows, _Opaque(key), **options)


@dataclass(frozen=True)
class Matcher:
    key: Callable[[Any], Any]
    merge: Callable[[Any, Any], Any] | None
    keep_key: bool

    def _joined(self, key: Any, row: Any, other: Any) -> Any:
        result = self.merge(row, other) if self.merge else (row, other)
        return (key, result) if self.keep_key else result

    def with_map(self, row: Any, table: Any) -> Any:
        key = self.key(row)
        try:
            other = table[key]
        except (KeyError, IndexError):
            raise KeyError(f"zip_with_map finds nothing under the key {key!r}") from None
        return self._joined(key, row, other)

    def with_iter(
        self,
        rows: Iterable[Any],
        others: Iterable[Any],
        key: Callable[[Any], Any],
        most: int | None,
    ) -> Iterator[Any]:
        waiting: dict[Any, Any] = {}
        ahead = iter(others)
        for row in rows:
            if (wanted := self.key(row)) not in waiting:
                for other in ahead:
                    if (found := key(other)) in waiting:
                        raise ValueError(f"zip_with_iter's other pipe has the key {found!r} twice")
                    if most is not None and len(waiting) > most:
                        del waiting[next(iter(waiting))]
                    waiting[found] = other
                    if found == wanted:
                        break
                else:
                    raise BufferError(f"zip_with_iter finds no key {wanted!r}; raise buffer_size")
            yield self._joined(wanted, row, waiting.pop(wanted))


@stage
class SetLength(RowStage):
    """A claim that only `len` believes: a wrong one must not be able to hang the ranks."""

    claimed: int
    believed: bool = False

    def __repr__(self) -> str:
        return f"set_length({self.claimed})"

    def length(self, *sizes: Size) -> Size:
        return (
            self.claimed
            if self.believed and not (self.indexed and self.input.size != ENDLESS)
            else sizes[0]
        )


def believing(node: Node) -> Node:
    node = node.on(*map(believing, node.inputs))
    return replace(node, believed=True) if isinstance(node, SetLength) else node


def synced(node: Node) -> Node:
    """The plan with all ranks ending together, by `uneven="drop"` unless `batch` sees to it."""
    if any(
        isinstance(upstream, Unsharded) and not upstream.input.indexed for upstream in node.walk()
    ):
        raise ValueError(
            "fullsync cannot even an unsharded() stream; split it with sharding_filter()"
        )
    last = node
    while last.one_to_one:
        last = last.input
    evens = node.indexed and isinstance(last, Batch) and last.rows > 1

    def visit(node: Node) -> Node:
        node = node.on(*map(visit, node.inputs))
        if not isinstance(node, ShardingFilter) or not node.splits_ranks or node.uneven == "pad":
            return node
        by_itself = evens and node.uneven is None and not node.by_hand.groups
        return node if by_itself else replace(node, uneven="drop")

    return visit(node)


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
