"""Resuming a plan that is streamed after the rank split on another number of ranks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from shardpipe.core.chunk import Cursor
from shardpipe.core.node import ENDLESS, Node
from shardpipe.plan.filler import Filler
from shardpipe.plan.sharding import ShardSpec
from shardpipe.plan.split import Shard
from shardpipe.stages.batch import Batch
from shardpipe.stages.combine import Cycle
from shardpipe.stages.expand import Expanding
from shardpipe.stages.mix import Mix
from shardpipe.stages.order import Slice
from shardpipe.stages.shuffle import Shuffle
from shardpipe.state.format import ResumePoint, layout_of, restore_histories, save_histories
from shardpipe.state.resharding import ReshardedStream, ShardRange, Tap, as_mark, has_legs

_ENDED = object()  # in the place of the cursor of a rank that has finished the epoch


def _shares_marks(node: Node) -> bool:
    """Whether its cursors are its input's."""
    return node.one_to_one or isinstance(node, Batch | Filler)


def with_legs(node: Node, cycled: bool = False) -> Node:
    """The plan with `ReshardedStream` over each stretch from a shard through streamed stages."""
    if node.indexed or isinstance(node, Shard):
        return node
    if _shares_marks(node) or (not cycled and isinstance(node, Slice | Mix | Cycle)):
        cycled = cycled or isinstance(node, Cycle)
        return node.on(*(with_legs(source, cycled) for source in node.inputs))
    body = _tapped(node)
    return ReshardedStream((body,), site=node.site) if body else node


def _tapped(node: Node) -> Node | None:
    if node.indexed or isinstance(node, Shard):
        shard = node
        while _shares_marks(shard):
            shard = shard.input
        return Tap((node,)) if isinstance(shard, Shard) and not shard.contiguous else None
    # These treat a stream that is cut short as they treat its end.
    if _shares_marks(node) or isinstance(node, Expanding | Shuffle):
        source = _tapped(node.input)
        return source and node.on(source)
    return None


def ready_for(node: Node, cursor: Cursor) -> Node:
    """The plan with an input for each leg in `cursor`."""
    if isinstance(node, ReshardedStream):
        return node.ready_for(cursor)
    if cursor is None or not has_legs(node):
        return node
    if isinstance(node, Mix):
        cursors = map(cursor[1].get, node.labels)
        return node.on(*map(ready_for, node.inputs, cursors))
    return node.on(ready_for(node.input, cursor if _shares_marks(node) else cursor[1]))


class _Merge:
    """Makes one new rank's cursor out of every old rank's."""

    def __init__(self, old_ranks: int) -> None:
        self._old = [ShardSpec(old_ranks, rank) for rank in range(old_ranks)]
        self.frontiers: dict[Node, int] = {}

    def cursor(self, node: Node, cursors: Sequence[Any], epoch: int) -> Cursor:
        if isinstance(node, ReshardedStream):
            return self._dealt(node, self._legs(node, cursors))
        if not has_legs(node):
            if node.ranks > 1 or self._old[0].total > 1:
                raise ValueError(
                    f"the states cannot be moved to other ranks past {node!r} at {node.site}; "
                    "shard before it, and only map, filter, flatmap, shuffle, pack and batch after"
                )
            return cursors[0]
        if _shares_marks(node):
            return self.cursor(node.input, cursors, epoch)
        if isinstance(node, Cycle):
            return self._cycled(node, cursors, epoch)
        if _ENDED in cursors:
            raise ValueError(f"some ranks' states are past the end of {node!r} and some are not")
        count = max(cursor[0] if cursor else 0 for cursor in cursors)
        if isinstance(node, Slice):
            return [
                count,
                self.cursor(node.input, [cursor and cursor[1] for cursor in cursors], epoch),
            ]
        assert isinstance(node, Mix)
        return [
            count,
            {
                name: self.cursor(
                    source, [cursor and cursor[1].get(name) for cursor in cursors], epoch
                )
                for name, source in zip(node.labels, node.inputs, strict=True)
            },
        ]

    def _legs(self, node: ReshardedStream, cursors: Sequence[Any]) -> list[list[ShardRange]]:
        pairs = zip(cursors, self._old, strict=True)
        legs = [[] if cursor is _ENDED else node.legs(cursor, share) for cursor, share in pairs]
        for own, share in zip(legs, self._old, strict=True):
            if own and own[-1].own and (own[-1].ranks, own[-1].rank) != share:
                raise ValueError(
                    f"state {share.id} of the {share.total} given is from rank {own[-1].rank} of "
                    f"{own[-1].ranks}; load the list of every rank's state, in the order of ranks"
                )
        return legs

    def _cycled(self, cycle: Cycle, cursors: Sequence[Any], epoch: int) -> Cursor:
        """Ranks that lag bring along what they owe of the rounds before the latest."""
        node = cycle.input
        while not isinstance(node, ReshardedStream):
            node = node.input
        last = (cycle.count or 0) - 1
        turns, inner = zip(
            *((last, m) if m is _ENDED else m or (0, None) for m in cursors), strict=True
        )
        legs = self._legs(node, inner)
        for own, share, first in zip(legs, self._old, turns, strict=True):
            for turn in range(first, max(turns)):
                then = int(cycle.inner_epoch(epoch, turn))
                own[:] = [
                    leg._replace(own=False, epoch=then) if leg.epoch is None else leg for leg in own
                ]
                own.append(ShardRange(*share))
        return [max(turns), self._dealt(node, legs)]

    def _dealt(self, node: ReshardedStream, ranks: list[list[ShardRange]]) -> Cursor:
        share, order = node.shard.share, node.shard.input
        reaches = [own[-1].reach for own in ranks if own and own[-1].own]
        frontier = max(reaches, key=lambda reach: reach[0]) if len(reaches) == len(ranks) else None
        stop = frontier[0] if frontier else None
        legs = [
            leg._replace(own=False, stop=stop) if leg.own else leg for own in ranks for leg in own
        ]
        mine = legs[share.id :: share.total]
        if frontier:
            self.frontiers[order] = frontier[0]
            mine.append(ShardRange(*share, start=frontier, reach=frontier))
        return as_mark(mine)


def resized(plan: Node, places: Sequence[ResumePoint], *, evened: bool) -> ResumePoint:
    """This rank's place in a bound plan, from those of all the ranks of another job."""
    epoch = min(place.epoch for place in places)
    begun = [place for place in places if place.begun]
    late = [place for place in places if place.epoch > epoch + 1 - place.begun]
    if plan.indexed or late or any(place.worker or place.steps for place in places):
        raise ValueError(f"these {len(places)} states resume only on {len(places)} ranks")
    if plan.strict and not evened and all(node.size != ENDLESS for node in plan.walk()):
        raise ValueError(
            "after a resize the ranks' streams differ in length; "
            'give sharding_filter uneven="drop", "pad" or "allow"'
        )
    layout = layout_of(plan, elastic=True)
    for place in begun:
        saved, now = (
            [s for s in own if "sharding" not in s] for own in (place.layout or [], layout)
        )
        if saved != now:
            raise ValueError(f"the states hold only for {saved}, and the pipe now runs {now}")
    merge = _Merge(len(places))
    cursor = merge.cursor(plan, [_ENDED if p.epoch > epoch else p.cursor for p in places], epoch)
    place = ResumePoint(epoch, cursor=cursor, layout=layout, memos=begun[0].memos if begun else [])
    return replace(
        place, memos=save_histories(restore_histories(plan, place, merge.frontiers)), restored=True
    )
