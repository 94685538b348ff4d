"""A rank's stream as legs, so that what other ranks left unfinished can be handed to it.

A leg is one shard of a range of the shared order, run through the streamed stages. A fresh pass has
one. At a resize every rank's leg is ended at a frontier beyond all that any had read, which changes
nothing that they delivered, and the new ranks' own legs start there.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import field, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

from shardpipe.core.chunk import Chunk, Cursor
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import Node, Remainder, StreamContext, stage
from shardpipe.plan.sharding import ShardSpec
from shardpipe.plan.split import Shard
from shardpipe.stages.order import Slice

N = TypeVar("N", bound=Node)


class ShardRange(NamedTuple):
    """`start` and `reach` are a position in the shared order and, if that is streamed, its cursor."""

    ranks: int
    rank: int
    start: Sequence[Any] = (0, None)
    stop: int | None = None
    own: bool = True  # still open to the end of the order
    epoch: int | None = None  # if it is left from an earlier round of a cycle
    cursor: Cursor = None
    reach: Sequence[Any] = (0, None)  # how far it has read

    @property
    def span(self) -> tuple[int, int, int, int | None]:
        return self.ranks, self.rank, self.start[0], self.stop


@stage
class ReshardedStream(Node):
    """Input 0 is this rank's whole stream, and the others are those of `spans`.

    Its cursor is the list of the legs that remain.
    """

    spans: tuple[tuple[int, int, int, int | None], ...] = ()

    @cached_property
    def shard(self) -> Shard:
        return _below(self.input, Shard)

    def legs(self, cursor: Cursor, share: ShardSpec) -> list[ShardRange]:
        return [ShardRange(*share)] if cursor is None else [ShardRange(*leg) for leg in cursor]

    def ready_for(self, cursor: Cursor) -> ReshardedStream:
        """With an input for each leg, so that the pass can prepare them and start their pools."""
        legs = self.legs(cursor, self.shard.share)
        others = {leg.span: leg for leg in legs if leg.span != ShardRange(*self.shard.share).span}
        bodies = [_narrowed(self.input, leg) for leg in others.values()]
        return ReshardedStream((self.input, *bodies), tuple(others), site=self.site)

    def stream(self, flow: StreamContext, cursor: Cursor) -> Iterator[Chunk]:
        legs = self.legs(cursor, self.shard.share)
        for number, leg in enumerate(legs):
            body = self.inputs[self.spans.index(leg.span) + 1 if leg.span in self.spans else 0]
            reach = [leg.reach]
            tap = _below(body, Tap)
            tap.listeners[:] = [partial(_note, tap, leg, reach)]
            for chunk in flow.open(body, leg.cursor, leg.epoch):
                cursors = partial(_mark, legs[number:], chunk.cursor, reach)
                yield Chunk(chunk.block, cursors, chunk.where, chunk.keys)


def _note(tap: Tap, leg: ShardRange, reach: list[Any], cursor: Cursor) -> None:
    if tap.input.indexed:
        rows = tap.input.rows_per_output // _below(tap, Shard).rows_per_output  # to an output
        cursor = [leg.start[0] + cursor * rows * leg.ranks, None]
    reach[0] = max(reach[0], cursor, key=lambda place: place[0])


def _mark(
    legs: list[ShardRange], cursor: Callable[[int], Cursor], reach: list[Any], count: int
) -> Cursor:
    return as_mark([legs[0]._replace(cursor=cursor(count), reach=reach[0]), *legs[1:]])


def as_mark(legs: Sequence[ShardRange]) -> Cursor:
    return [list(leg._replace(start=list(leg.start), reach=list(leg.reach))) for leg in legs]


@stage
class Tap(Node):
    """Tells its leg how far it has read."""

    listeners: list[Any] = field(default_factory=list, init=False)

    streams = True

    @cached_property
    def even(self) -> bool:
        return self.input.even

    def stream(self, flow: StreamContext, cursor: Cursor) -> Iterator[Chunk]:
        (listener,) = self.listeners
        for chunk in flow.open(self.input, cursor):
            listener(chunk.cursor(len(chunk)))
            yield chunk


def has_legs(plan: Node) -> bool:
    return any(isinstance(node, ReshardedStream) for node in plan.walk())


def _below(node: Node, kind: type[N]) -> N:
    return node if isinstance(node, kind) else _below(node.input, kind)


def _narrowed(node: Node, leg: ShardRange) -> Node:
    if not isinstance(node, Shard):
        return node.on(_narrowed(node.input, leg))
    shard = replace(node, share=ShardSpec(leg.ranks, leg.rank), uneven="allow")
    if not node.indexed:
        return Remainder((replace(shard, stop=leg.stop),), 0, list(leg.start))
    order = Slice((node.input,), None, leg.stop)
    return shard.on(Remainder((order,), leg.start[0]))
