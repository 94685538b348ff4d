"""Resuming a plan that is streamed after the rank split on another number of ranks."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from shardpipe.chunk import Mark
from shardpipe.node import ENDLESS, Node
from shardpipe.runtime.state import Place, layout_of, memos_of, recalled
from shardpipe.stages.batch import Batch
from shardpipe.stages.combine import Cycle
from shardpipe.stages.expand import Expanding
from shardpipe.stages.filler import Filler
from shardpipe.stages.legs import Leg, Legs, Tap, as_mark, has_legs
from shardpipe.stages.mix import Mix
from shardpipe.stages.order import Slice
from shardpipe.stages.sharding import Share
from shardpipe.stages.shuffle import Shuffle
from shardpipe.stages.split import Shard

_ENDED = object()  # in the place of the mark of a rank that has finished the epoch


def _shares_marks(node: Node) -> bool:
    """Whether its marks are its input's."""
    return node.one_to_one or isinstance(node, Batch | Filler)


def with_legs(node: Node, cycled: bool = False) -> Node:
    """The plan with `Legs` over each stretch from a shard through streamed stages."""
    if node.indexed or isinstance(node, Shard):
        return node
    if _shares_marks(node) or (not cycled and isinstance(node, Slice | Mix | Cycle)):
        cycled = cycled or isinstance(node, Cycle)
        return node.on(*(with_legs(source, cycled) for source in node.inputs))
    body = _tapped(node)
    return Legs((body,), site=node.site) if body else node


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


def ready_for(node: Node, mark: Mark) -> Node:
    """The plan with an input for each leg in `mark`."""
    if isinstance(node, Legs):
        return node.ready_for(mark)
    if mark is None or not has_legs(node):
        return node
    if isinstance(node, Mix):
        marks = map(mark[1].get, node.labels)
        return node.on(*map(ready_for, node.inputs, marks))
    return node.on(ready_for(node.input, mark if _shares_marks(node) else mark[1]))


class _Merge:
    """Makes one new rank's mark out of every old rank's."""

    def __init__(self, old_ranks: int) -> None:
        self._old = [Share(old_ranks, rank) for rank in range(old_ranks)]
        self.frontiers: dict[Node, int] = {}

    def mark(self, node: Node, marks: Sequence[Any], epoch: int) -> Mark:
        if isinstance(node, Legs):
            return self._dealt(node, self._legs(node, marks))
        if not has_legs(node):
            if node.ranks > 1 or self._old[0].total > 1:
                raise ValueError(
                    f"the states cannot be moved to other ranks past {node!r} at {node.site}; "
                    "shard before it, and only map, filter, flatmap, shuffle, pack and batch after"
                )
            return marks[0]
        if _shares_marks(node):
            return self.mark(node.input, marks, epoch)
        if isinstance(node, Cycle):
            return self._cycled(node, marks, epoch)
        if _ENDED in marks:
            raise ValueError(f"some ranks' states are past the end of {node!r} and some are not")
        count = max(mark[0] if mark else 0 for mark in marks)
        if isinstance(node, Slice):
            return [count, self.mark(node.input, [mark and mark[1] for mark in marks], epoch)]
        assert isinstance(node, Mix)
        return [
            count,
            {
                name: self.mark(source, [mark and mark[1].get(name) for mark in marks], epoch)
                for name, source in zip(node.labels, node.inputs, strict=True)
            },
        ]

    def _legs(self, node: Legs, marks: Sequence[Any]) -> list[list[Leg]]:
        pairs = zip(marks, self._old, strict=True)
        legs = [[] if mark is _ENDED else node.legs(mark, share) for mark, share in pairs]
        for own, share in zip(legs, self._old, strict=True):
            if own and own[-1].own and (own[-1].ranks, own[-1].rank) != share:
                raise ValueError(
                    f"state {share.id} of the {share.total} given is from rank {own[-1].rank} of "
                    f"{own[-1].ranks}; load the list of every rank's state, in the order of ranks"
                )
        return legs

    def _cycled(self, cycle: Cycle, marks: Sequence[Any], epoch: int) -> Mark:
        """Ranks that lag bring along what they owe of the rounds before the latest."""
        node = cycle.input
        while not isinstance(node, Legs):
            node = node.input
        last = (cycle.count or 0) - 1
        turns, inner = zip(
            *((last, m) if m is _ENDED else m or (0, None) for m in marks), strict=True
        )
        legs = self._legs(node, inner)
        for own, share, first in zip(legs, self._old, turns, strict=True):
            for turn in range(first, max(turns)):
                then = int(cycle.inner_epoch(epoch, turn))
                own[:] = [
                    leg._replace(own=False, epoch=then) if leg.epoch is None else leg for leg in own
                ]
                own.append(Leg(*share))
        return [max(turns), self._dealt(node, legs)]

    def _dealt(self, node: Legs, ranks: list[list[Leg]]) -> Mark:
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
            mine.append(Leg(*share, start=frontier, reach=frontier))
        return as_mark(mine)


def resized(plan: Node, places: Sequence[Place], *, evened: bool) -> Place:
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
    mark = merge.mark(plan, [_ENDED if p.epoch > epoch else p.mark for p in places], epoch)
    place = Place(epoch, mark=mark, layout=layout, memos=begun[0].memos if begun else [])
    return replace(place, memos=memos_of(recalled(plan, place, merge.frontiers)), restored=True)
