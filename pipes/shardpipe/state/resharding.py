"""A rank's stream as a list of ranges, so that it can take over what other ranks left unfinished.

A range is one old rank's part of the data, run through the streamed stages that hold rows. A fresh
pass has one, with no end. A resize ends each range beyond all that its rank had read, which changes
nothing that was delivered, and starts the new ranks' own ranges there. A tap, just upstream of
those stages, knows how far that is.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import repeat
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch

from shardpipe.core.block import Ints, offsets_of
from shardpipe.core.chunk import Chunk, Cursor
from shardpipe.core.info import ENDLESS, PlanInfo, Size
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import Node, Traits, stage
from shardpipe.core.protocols import (
    Choice,
    Merger,
    Pairing,
    Positions,
    Resizable,
    StreamContext,
    Streaming,
)
from shardpipe.plan.resume import Remainder
from shardpipe.plan.sharding import ShardSpec
from shardpipe.plan.split import Shard, share_evenly, shares_of


class ShardRange(NamedTuple):
    """`start` and `reach` are a position in the tap's order and, if that is streamed, a cursor."""

    ranks: int
    rank: int
    start: Sequence[Any] = (0, None)
    stop: int | None = None
    own: bool = True  # still open to the end of the order
    epoch: int | None = None  # if it is left from an earlier round of a cycle
    cursor: Cursor = None
    reach: Sequence[Any] | None = (0, None)  # how far it has read; None if the state does not say
    basis: Sequence[int] | None = None  # see `InterleavingTap`

    @property
    def share(self) -> ShardSpec:
        return ShardSpec(self.ranks, self.rank)

    @property
    def span(self) -> str:
        """Equal for ranges that run the same plan."""
        return json.dumps([self.share, self.start, self.stop, self.basis])


def parse_ranges(cursor: Cursor, share: ShardSpec) -> list[ShardRange]:
    if cursor is None:
        return [ShardRange(*share)]
    if isinstance(cursor, list) and all(isinstance(c, list) and len(c) >= 8 for c in cursor):
        return [ShardRange(*fields) for fields in cursor]
    # Format 1 also allows the stream's bare cursor, which resumes on its own rank.
    return [ShardRange(*share, cursor=cursor, reach=None)]


def dump_ranges(ranges: Sequence[ShardRange]) -> Cursor:
    listed = (r._replace(start=list(r.start), reach=r.reach and list(r.reach)) for r in ranges)
    return [list(own[: 9 if own.basis else 8]) for own in listed]


@stage
class ReshardedStream(Streaming):
    """Input 0 is this rank's whole stream, and the others are those of `spans`.

    Its cursor is the list of the ranges that remain.
    """

    spans: tuple[str, ...] = ()

    traits = Traits("select", streams=True)

    def derive(self, info: PlanInfo) -> PlanInfo:
        return self.input.info

    @cached_property
    def share(self) -> ShardSpec:
        return shares_of(self.input)[0]

    @cached_property
    def tap(self) -> Tap:
        node = self.input
        while not isinstance(node, Tap):
            node = node.input
        return node

    def stream(self, context: StreamContext, cursor: Cursor) -> Iterator[Chunk]:
        ranges = parse_ranges(cursor, self.share)
        for number, own in enumerate(ranges):
            body = self.inputs[self.spans.index(own.span) + 1 if own.span in self.spans else 0]
            reach = [own.reach]
            listening = context.listening(partial(self._note, own, reach))
            for chunk in listening.open(body, own.cursor, own.epoch):
                cursors = partial(_cursor, ranges[number:], chunk.cursor, reach)
                yield Chunk(chunk.block, cursors, chunk.where, chunk.keys)

    def _note(self, own: ShardRange, reach: list[Any], cursor: Cursor) -> None:
        new = self.tap.reach(own, cursor)
        reach[0] = new if reach[0] is None or new[0] > reach[0][0] else reach[0]


def _cursor(
    ranges: list[ShardRange], cursor: Callable[[int], Cursor], reach: list[Any], count: int
) -> Cursor:
    return dump_ranges([ranges[0]._replace(cursor=cursor(count), reach=reach[0]), *ranges[1:]])


def ready_for(node: Node, cursor: Cursor) -> Node:
    """The plan with an input for each range in `cursor`, so that a pass can prepare them all."""
    if cursor is None or not any(isinstance(each, ReshardedStream) for each in node.walk()):
        return node
    if isinstance(node, ReshardedStream):
        others = {own.span: own for own in parse_ranges(cursor, node.share)}
        others.pop(ShardRange(*node.share).span, None)
        bodies = (_narrow(node.input, own) for own in others.values())
        return ReshardedStream((node.input, *bodies), tuple(others), site=node.site)
    cursors = node.input_cursors(cursor) if isinstance(node, Resizable) else [cursor]
    return node.on(*map(ready_for, node.inputs, cursors))


def skip_sharers(node: Node) -> Node:
    """The nearest node, from this one up, that has cursors of its own."""
    return skip_sharers(node.input) if node.traits.shares_cursor else node


def _narrow(node: Node, own: ShardRange) -> Node:
    return node.narrow(own) if isinstance(node, Tap) else node.on(_narrow(node.input, own))


def _reshard(node: Node, share: ShardSpec) -> Node:
    """A bound plan as another rank of another job ran it."""
    if isinstance(node, Shard):
        source = node.input if node.uneven else share_evenly(node.input, share.total)
        return replace(node, inputs=(source,), share=share)
    return node.on(*(_reshard(source, share) for source in node.inputs)) if node.inputs else node


@stage
class Tap(Streaming):
    """Tells its range how far it has read."""

    traits = Traits("select", streams=True)

    def derive(self, info: PlanInfo) -> PlanInfo:
        return info._replace(even=self.input.info.even)

    def stream(self, context: StreamContext, cursor: Cursor) -> Iterator[Chunk]:
        for chunk in self._chunks(context, cursor):
            context.listener(chunk.cursor(len(chunk)))
            yield chunk

    def _chunks(self, context: StreamContext, cursor: Cursor) -> Iterator[Chunk]:
        return context.open(self.input, cursor)

    def reach(self, own: ShardRange, cursor: Cursor) -> Sequence[Any]:
        """How far a range has read at this cursor."""
        raise NotImplementedError

    def narrow(self, own: ShardRange) -> Tap:
        """The tap that gives this range's rows."""
        raise NotImplementedError

    def cut(
        self, ranges: Sequence[ShardRange], share: ShardSpec, merger: Merger
    ) -> tuple[Sequence[int], ShardRange]:
        """From each old rank's own range: where those are to stop, and a new rank's own."""
        raise NotImplementedError


def _reaches(ranges: Sequence[ShardRange]) -> list[Sequence[Any]]:
    if not all(own.reach for own in ranges):
        raise ValueError(
            "these states do not say how far their ranks had read ahead. Resume once on "
            f"{len(ranges)} ranks, with the same weights, and save again"
        )
    return [own.reach for own in ranges if own.reach]


@stage
class ShardTap(Tap):
    """Over a stride of a shared order, or a zip of such. All ranges stop at one place in it."""

    def reach(self, own: ShardRange, cursor: Cursor) -> Sequence[Any]:
        def visit(node: Node, cursor: Cursor) -> Sequence[Any]:
            below = skip_sharers(node)
            if node.info.indexed:
                rows = node.info.rows_per_output // below.info.rows_per_output
                return [own.start[0] + cursor * rows * own.ranks, None]
            if isinstance(below, Shard):
                return cursor  # type: ignore[no-any-return]
            positions, inner = zip(*map(visit, below.inputs, cursor), strict=True)
            return [max(positions), list(inner)]

        return visit(self.input, cursor)

    def narrow(self, own: ShardRange) -> Tap:
        def visit(node: Node, inner: Cursor) -> Node:
            if not isinstance(node, Shard):
                cursors = inner if inner and isinstance(node, Pairing) else repeat(inner)
                return node.on(*map(visit, node.inputs, cursors))
            shard = replace(node, share=own.share, uneven="allow")
            if not node.info.indexed:
                return Remainder((replace(shard, stop=own.stop),), 0, [own.start[0], inner])
            return shard.on(Remainder(node.inputs, own.start[0], stop=own.stop))

        return self.on(visit(self.input, own.start[1]))

    def cut(
        self, ranges: Sequence[ShardRange], share: ShardSpec, merger: Merger
    ) -> tuple[Sequence[int], ShardRange]:
        frontier = max(_reaches(ranges), key=lambda reach: reach[0])
        for shard in (node for node in self.walk() if isinstance(node, Shard)):
            merger.note_frontier(shard.input, frontier[0])
        return [frontier[0]] * len(ranges), ShardRange(*share, start=frontier, reach=frontier)


@stage
class InterleavingTap(Tap):
    """Over any other indexed plan of one rank, such as a shuffle or a cycle of its shard.

    The first resize makes a shared order of what all ranks have left, by interleaving it. Later
    ranges stride over that order, whose `basis` is those ranks' number and first output.
    """

    def reach(self, own: ShardRange, cursor: Cursor) -> Sequence[Any]:
        return [own.start[0] + cursor * own.ranks if own.basis else cursor, None]

    def narrow(self, own: ShardRange) -> Tap:
        if not own.basis:
            return self.on(Remainder((_reshard(self.input, own.share),), 0, stop=own.stop))
        total, first = own.basis
        ranks = (_reshard(self.input, ShardSpec(total, id)) for id in range(total))
        order = _Interleaved(tuple(Remainder((rank,), first) for rank in ranks))
        rest = Remainder((order,), own.start[0], stop=own.stop)
        return self.on(Shard((rest,), own.share, "allow", site=self.site))

    def cut(
        self, ranges: Sequence[ShardRange], share: ShardSpec, merger: Merger
    ) -> tuple[Sequence[int], ShardRange]:
        frontier, basis = max(reach[0] for reach in _reaches(ranges)), ranges[0].basis
        start = [frontier if basis else 0, None]
        own = ShardRange(*share, start=start, reach=start, basis=basis or [len(ranges), frontier])
        return [frontier] * len(ranges), own


@stage
class _Interleaved(Choice):
    """One row of each input in turn while all have one, and then the rest of each."""

    traits = Traits("select")

    def length(self, *sizes: Size) -> Size:
        return sum(size or 0 for size in sizes)

    def choose(self, at: Positions) -> tuple[Ints, Positions]:
        places, count = at.positions.numpy(), len(self.inputs)
        rows, which = np.divmod(places, count)
        if self.info.size != ENDLESS:
            sizes = np.array([node.info.size for node in self.inputs], np.int64)
            starts = offsets_of(sizes - (rounds := sizes.min())) + rounds * count
            late = places >= starts[0]
            which[late] = starts.searchsorted(places[late], "right") - 1
            rows[late] = rounds + places[late] - starts[which[late]]
        return which, at.moved(torch.from_numpy(rows))


@stage
class CountingTap(Tap):
    """Over a stream that can be resized by itself. An old range ends with the rows it had read.

    Its cursor counts them. It is a dict, which the bare cursors that format 1 allows never are.
    """

    start: Cursor = None
    stop: int | None = None

    def _chunks(self, context: StreamContext, cursor: Cursor) -> Iterator[Chunk]:
        seen, inner = _split(cursor) if isinstance(cursor, dict) else (0, cursor or self.start)
        chunks, stop = context.open(self.input, inner), ENDLESS if self.stop is None else self.stop
        while seen < stop and (chunk := next(chunks, None)):
            chunk = chunk.cut(0, min(len(chunk), stop - seen))
            yield replace(chunk, cursor=partial(_count, seen, chunk.cursor))
            seen += len(chunk)

    def reach(self, own: ShardRange, cursor: Cursor) -> Sequence[Any]:
        return list(_split(cursor))

    def narrow(self, own: ShardRange) -> Tap:
        source = ready_for(_reshard(self.input, own.share), own.start[1])
        return replace(self, inputs=(source,), start=own.start[1], stop=own.stop)

    def cut(
        self, ranges: Sequence[ShardRange], share: ShardSpec, merger: Merger
    ) -> tuple[Sequence[int], ShardRange]:
        counts, cursors = zip(*_reaches(ranges), strict=True)
        start = [0, merger.merge(self.input, cursors)]
        return counts, ShardRange(*share, start=start, reach=start)


_split = itemgetter("rows", "mark")


def _count(seen: int, cursor: Callable[[int], Cursor], count: int) -> Cursor:
    return {"rows": seen + count, "mark": cursor(count)}
