"""Resuming a plan that is streamed after the rank split on another number of ranks.

A `Resizable` stage merges the old ranks' cursors itself. Any other that holds rows must be
`divisible`, and is run over ranges: see `resharding.py`.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from shardpipe.core.chunk import Cursor
from shardpipe.core.info import ENDLESS
from shardpipe.core.node import Node, skip_maps
from shardpipe.core.protocols import ENDED, Evening, Pairing, Resizable
from shardpipe.plan.sharding import ShardingFilter, ShardSpec
from shardpipe.plan.split import Shard, shares_of
from shardpipe.state.format import ResumePoint, layout_of
from shardpipe.state.history import restore_histories, save_histories
from shardpipe.state.resharding import (
    CountingTap,
    InterleavingTap,
    ReshardedStream,
    ShardRange,
    ShardTap,
    dump_ranges,
    parse_ranges,
    skip_sharers,
)


def is_shared(plan: Node) -> bool:
    """Whether ranks that have taken the same steps have the same state."""
    while not (plan.info.indexed or isinstance(plan, Shard)):
        if isinstance(plan, ShardingFilter):
            if plan.splits_ranks:
                return True
        elif not plan.traits.keeps_order:
            return False
        plan = plan.input
    return True


def with_ranges(plan: Node) -> Node:
    """A bound plan with a `ReshardedStream` over each run of stages that cannot merge cursors."""
    return plan if is_shared(plan) else _wrap(plan, in_rounds=False)


def _wrap(node: Node, in_rounds: bool) -> Node:
    if not shares_of(node):
        return node
    if not node.info.indexed and isinstance(node, Resizable) and not in_rounds:
        return node.on(*(_wrap(source, node.in_rounds) for source in node.inputs))
    if not node.info.indexed and (node.traits.shares_cursor or (not in_rounds and _sifts(node))):
        return node.on(_wrap(node.input, in_rounds))
    body = _tap(node)
    return ReshardedStream((body,), site=node.site) if body else node


def _sifts(node: Node) -> bool:
    """Whether it only leaves out rows of a `Resizable` stream, and so has that one's cursors."""
    while not (node.info.indexed or isinstance(node, Resizable)):
        if node.traits.replays or not _passes_ranges(node):
            return False
        node = node.input
    return not node.info.indexed


def _tap(node: Node) -> Node | None:
    if _strides(skip_sharers(node) if node.info.indexed else node):
        return ShardTap((node,), site=node.site)
    if node.info.indexed or isinstance(node, Shard):
        return InterleavingTap((node,), site=node.site)
    if isinstance(node, Resizable):
        return CountingTap((_wrap(node, in_rounds=False),), site=node.site)
    source = _tap(node.input) if _passes_ranges(node) else None
    return source and node.on(source)


def _strides(node: Node) -> bool:
    """Whether its outputs are one rank's turns at an order that does not depend on the ranks."""
    if isinstance(node, Pairing) and not node.info.indexed:
        return all(_strides(skip_maps(source)) for source in node.inputs)
    if not isinstance(node, Shard) or node.contiguous:
        return False
    return bool(node.uneven) or not isinstance(skip_maps(node.input), Evening)


def _passes_ranges(node: Node) -> bool:
    return len(node.inputs) == 1 and (node.traits.shares_cursor or node.traits.divisible)


def find_obstacle(node: Node) -> Node | None:
    """The stage that ties a bound plan, streamed after the split, to its ranks."""
    if not shares_of(node):
        return skip_maps(node)  # every rank runs all of it
    if node.info.indexed or isinstance(node, Shard) or _strides(node):
        return None
    if isinstance(node, Resizable):
        return next(filter(None, map(find_obstacle, node.data_inputs)), None)
    return find_obstacle(node.input) if _passes_ranges(node) else node


def warn_if_tied(plan: Node) -> None:
    """Say at the first save, and not at the resume, that a stream cannot change its ranks."""
    if plan.info.ranks > 1 and not is_shared(plan) and (obstacle := find_obstacle(plan)):
        message = "this state will resume only on %d ranks, because of %r at %s"
        logging.getLogger("shardpipe").warning(message, plan.info.ranks, obstacle, obstacle.site)


@dataclass(frozen=True)
class _Merger:
    old: Sequence[ShardSpec]
    epoch: int
    frontiers: dict[Node, int] = field(default_factory=dict)

    def note_frontier(self, node: Node, position: int) -> None:
        self.frontiers[node] = position

    def merge(self, node: Node, cursors: Sequence[Cursor]) -> Cursor:
        if node.info.size == ENDLESS and ENDED in cursors:
            raise ValueError(f"some ranks' states are past the end of {node!r} and some are not")
        if not shares_of(node):  # of one rank, which stays one
            return cursors[0]
        if isinstance(node, Resizable):
            return node.merge_cursors(cursors, self)
        if not isinstance(node, ReshardedStream):
            return self.merge(node.input, cursors)
        return self.merge_rounds(node, cursors, [()] * len(cursors), self.epoch)

    def merge_rounds(
        self, node: Node, cursors: Sequence[Cursor], owed: Sequence[Sequence[int]], epoch: int
    ) -> Cursor:
        if not isinstance(node := skip_sharers(node), ReshardedStream):
            return cursors[0]  # as in `merge`
        ranks = list(map(self._parse, cursors, self.old, owed))
        owns = [ranges[-1] for ranges in ranks if ranges and ranges[-1].own]
        fresh = []
        if len(owns) == len(ranks):  # or a rank has ended, and the others' ranges run to the end
            stops, own = node.tap.cut(owns, node.share, replace(self, epoch=epoch))
            for ranges, stop in zip(ranks, stops, strict=True):
                ranges[-1] = ranges[-1]._replace(stop=stop)
            fresh = [own]
        left = [own._replace(own=False) for ranges in ranks for own in ranges if own.stop != 0]
        return dump_ranges([*left[node.share.id :: node.share.total], *fresh])

    def _parse(self, cursor: Cursor, share: ShardSpec, owed: Sequence[int]) -> list[ShardRange]:
        """An old rank's ranges, with a whole one for each round that it has yet to begin."""
        ranges = [] if cursor is ENDED else parse_ranges(cursor, share)
        if ranges and ranges[-1].own and (last := ranges[-1]).share != share:
            raise ValueError(
                f"state {share.id} of the {share.total} given is from rank {last.rank} of "
                f"{last.ranks}; load the list of every rank's state, in the order of ranks"
            )
        for epoch in owed:
            ranges = [r._replace(own=False, epoch=epoch) if r.epoch is None else r for r in ranges]
            ranges.append(ShardRange(*share))
        return ranges


def resize(bound: Node, places: Sequence[ResumePoint], *, evened: bool) -> ResumePoint:
    """This rank's place in a bound plan, from those of all the ranks of another job."""
    epoch = min(place.epoch for place in places)
    begun = [place for place in places if place.begun]
    late = [place for place in places if place.epoch > epoch + 1 - place.begun]
    obstacle, plan = find_obstacle(bound), with_ranges(bound)
    if obstacle and (len(places) > 1 or plan.info.ranks > 1 or shares_of(obstacle)):
        raise ValueError(
            f"these {len(places)} states resume only on {len(places)} ranks, with the same "
            f"weights, because of {obstacle!r} at {obstacle.site}"
        )
    if late or any(place.worker or place.steps for place in places):
        raise ValueError(f"these {len(places)} states resume only on {len(places)} ranks")
    if plan.info.strict and not evened and all(node.info.size != ENDLESS for node in plan.walk()):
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
    merger = _Merger([ShardSpec(len(places), id) for id in range(len(places))], epoch)
    cursor = merger.merge(plan, [ENDED if p.epoch > epoch else p.cursor for p in places])
    place = ResumePoint(epoch, cursor=cursor, layout=layout, memos=begun[0].memos if begun else [])
    restored = restore_histories(plan, place, merger.frontiers)
    return replace(save_histories(restored, place), restored=True)
