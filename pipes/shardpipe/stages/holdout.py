"""Refusing a split by `header` and `skip` whose sides a shuffle would mix in later epochs."""

from __future__ import annotations

from shardpipe.core.node import Node
from shardpipe.stages.memory_cache import MemoryCache, StreamedMemoryCache
from shardpipe.stages.order import Slice


class Ends:
    """The head and the tail that have been taken from one Pipe object."""

    head: Slice | None = None
    tail: Slice | None = None

    def take(self, part: Slice) -> Slice:
        if part.step != 1 or bool(part.start) == bool(part.stop) or not _reshuffles(part.input):
            return part
        if other := self.tail if part.stop else self.head:
            raise ValueError(
                f"{part!r} and {other!r} at {other.site} split a pipe that is shuffled anew in "
                "each epoch, so rows would move from one side to the other. Use random_split, or "
                "take both before the shuffle"
            )
        self.head, self.tail = (part, None) if part.stop else (None, part)
        return part


def _reshuffles(node: Node) -> bool:
    if isinstance(node, MemoryCache | StreamedMemoryCache):  # whose input always runs as in epoch 0
        return False
    return (node.traits.random and not node.traits.one_to_one) or any(map(_reshuffles, node.inputs))
