"""Refusing a split by `header` and `skip` whose sides a shuffle would mix in later epochs."""

from __future__ import annotations

import gc
from collections.abc import Callable, Hashable
from weakref import ref

from shardpipe.core.node import Node
from shardpipe.core.protocols import readers_of
from shardpipe.plan.row_groups import Laned
from shardpipe.stages.memory_cache import MemoryCache, StreamedMemoryCache
from shardpipe.stages.order import Slice

# By data, border and side: the latest such end, whether it is reshuffled, and whether it counts.
_taken: dict[Hashable, tuple[str, bool, Callable[[], object]]] = {}


class Ends:
    """The head and the tail that have been taken from one Pipe object."""

    def __init__(self) -> None:
        self._sides: dict[bool, str] = {}

    def take(self, part: Slice) -> Slice:
        if part.step != 1 or bool(part.start) == bool(part.stop):
            return part
        name, head, moves = f"{part!r} at {part.site}", bool(part.stop), _reshuffles(part.input)
        if other := (moves and self._sides.get(not head)) or _find_other_end(part, name, moves):
            raise ValueError(
                f"{part!r} and {other} split rows that are shuffled anew in each epoch, so rows "
                "would move from one side to the other. Use random_split, or take both before "
                "the shuffle"
            )
        self._sides[head] = name
        return part


def _find_other_end(part: Slice, name: str, moves: bool) -> str | None:
    """What another pipe has taken of the same data, from the other side of the same border."""
    paths = tuple(next(source.source.paths(), None) for source in readers_of(part))
    fixed = (n for n in part.input.walk() if not (n.traits.random or isinstance(n, Laned)))
    cut = paths, *filter(None, (node.fingerprint() for node in fixed)), part.start or part.stop
    other, moved, counts = _taken.get((cut, not part.stop), ("", False, bool))
    if (moves or moved) and counts():
        gc.collect()  # or the answer would depend on when that last ran
        if counts():
            return other
    # Data in memory is known by its length alone, so its ends count only while they are in use.
    _taken[cut, bool(part.stop)] = name, moves, object if any(paths) else ref(part)
    return None


def _reshuffles(node: Node) -> bool:
    if isinstance(node, MemoryCache | StreamedMemoryCache):  # whose input always runs as in epoch 0
        return False
    return (node.traits.random and not node.traits.one_to_one) or any(map(_reshuffles, node.inputs))
