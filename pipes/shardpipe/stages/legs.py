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

from shardpipe.chunk import Chunk, Mark
from shardpipe.lazy import cached_property
from shardpipe.node import Flow, Node, Remainder, stage
from shardpipe.stages.order import Slice
from shardpipe.stages.sharding import Share
from shardpipe.stages.split import Shard

N = TypeVar("N", bound=Node)


class Leg(NamedTuple):
    """`start` and `reach` are a position in the shared order and, if that is streamed, its mark."""

    ranks: int
    rank: int
    start: Sequence[Any] = (0, None)
    stop: int | None = None
    own: bool = True  # still open to the end of the order
    epoch: int | None = None  # if it is left from an earlier round of a cycle
    mark: Mark = None
    reach: Sequence[Any] = (0, None)  # how far it has read

    @property
    def span(self) -> tuple[int, int, int, int | None]:
        return self.ranks, self.rank, self.start[0], self.stop


@stage
class Legs(Node):
    """Input 0 is this rank's whole stream, and the others are those of `spans`.

    Its mark is the list of the legs that remain.
    """

    spans: tuple[tuple[int, int, int, int | None], ...] = ()

    @cached_property
    def shard(self) -> Shard:
        return _below(self.input, Shard)

    def legs(self, mark: Mark, share: Share) -> list[Leg]:
        return [Leg(*share)] if mark is None else [Leg(*leg) for leg in mark]

    def ready_for(self, mark: Mark) -> Legs:
        """With an input for each leg, so that the pass can prepare them and start their pools."""
        legs = self.legs(mark, self.shard.share)
        others = {leg.span: leg for leg in legs if leg.span != Leg(*self.shard.share).span}
        bodies = [_narrowed(self.input, leg) for leg in others.values()]
        return Legs((self.input, *bodies), tuple(others), site=self.site)

    def stream(self, flow: Flow, mark: Mark) -> Iterator[Chunk]:
        legs = self.legs(mark, self.shard.share)
        for number, leg in enumerate(legs):
            body = self.inputs[self.spans.index(leg.span) + 1 if leg.span in self.spans else 0]
            reach = [leg.reach]
            tap = _below(body, Tap)
            tap.listeners[:] = [partial(_note, tap, leg, reach)]
            for chunk in flow.open(body, leg.mark, leg.epoch):
                marks = partial(_mark, legs[number:], chunk.mark, reach)
                yield Chunk(chunk.block, marks, chunk.where, chunk.keys)


def _note(tap: Tap, leg: Leg, reach: list[Any], mark: Mark) -> None:
    if tap.input.indexed:
        rows = tap.input.fan // _below(tap, Shard).fan  # to an output
        mark = [leg.start[0] + mark * rows * leg.ranks, None]
    reach[0] = max(reach[0], mark, key=lambda place: place[0])


def _mark(legs: list[Leg], mark: Callable[[int], Mark], reach: list[Any], count: int) -> Mark:
    return as_mark([legs[0]._replace(mark=mark(count), reach=reach[0]), *legs[1:]])


def as_mark(legs: Sequence[Leg]) -> Mark:
    return [list(leg._replace(start=list(leg.start), reach=list(leg.reach))) for leg in legs]


@stage
class Tap(Node):
    """Tells its leg how far it has read."""

    listeners: list[Any] = field(default_factory=list, init=False)

    streams = True

    @cached_property
    def even(self) -> bool:
        return self.input.even

    def stream(self, flow: Flow, mark: Mark) -> Iterator[Chunk]:
        (listener,) = self.listeners
        for chunk in flow.open(self.input, mark):
            listener(chunk.mark(len(chunk)))
            yield chunk


def has_legs(plan: Node) -> bool:
    return any(isinstance(node, Legs) for node in plan.walk())


def _below(node: Node, kind: type[N]) -> N:
    return node if isinstance(node, kind) else _below(node.input, kind)


def _narrowed(node: Node, leg: Leg) -> Node:
    if not isinstance(node, Shard):
        return node.on(_narrowed(node.input, leg))
    shard = replace(node, share=Share(leg.ranks, leg.rank), uneven="allow")
    if not node.indexed:
        return Remainder((replace(shard, stop=leg.stop),), 0, list(leg.start))
    order = Slice((node.input,), None, leg.stop)
    return shard.on(Remainder((order,), leg.start[0]))
