"""From the plan that a user built to the one that this rank and this worker run."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from shardpipe.core.info import ENDLESS
from shardpipe.core.node import Node
from shardpipe.core.protocols import Batching
from shardpipe.plan.changes import Ramping, phases_of, skip_prefixes
from shardpipe.plan.filler import Filler
from shardpipe.plan.sharding import (
    DEFAULT,
    DISTRIBUTED,
    MULTIPROCESSING,
    WHOLE,
    FileStream,
    ShardingFilter,
    ShardSpec,
    Unsharded,
    rank_filters,
)
from shardpipe.plan.split import FlagPadding, Shard, WorkerShard, share_evenly
from shardpipe.plan.topology import NESTED, Ranks


@dataclass(frozen=True)
class _Path:
    """What is known of the path from the root down to a node."""

    ranks: int | None = None  # of the rank filter or `unsharded` on it
    worker_filter: bool = False
    streamed: bool = False  # whether a stage on it makes a stream's length unsure
    batches: tuple[Batching, ...] = ()  # those that only one-to-one stages separate from here


class Lockstep(NamedTuple):
    """A filter whose `ranks` must ask each other where their streams end."""

    filter: ShardingFilter
    ranks: int


class Binding:
    """`plan` is a fresh copy with every size final. `dealt` says if it is already one worker's."""

    def __init__(
        self,
        plan: Node,
        find_ranks: Callable[[], Ranks],
        worker: ShardSpec | None,
        *,
        looking: bool = False,
    ) -> None:
        self._find_ranks, self._worker, self._looking = find_ranks, worker or WHOLE, looking
        self.found: Ranks | None = None  # if a filter had to look for its rank
        self.lockstep: Lockstep | None = None  # if the ranks must agree on a stream's end
        self.plan = _flagged(self._bind(plan, _Path()))
        if self.plan.info.size == ENDLESS:
            self.lockstep = None
        elif self.lockstep and self.lockstep.filter.uneven == "pad":
            self.plan = _filled(self.plan, self.lockstep.filter.site)
        self.dealt = self._dealt(plan)

    def _bind(self, node: Node, path: _Path) -> Node:
        if isinstance(node, ShardingFilter):
            return self._split(node, path)
        if not node.info.indexed and not node.traits.one_to_one:
            _check_holes(node)
        if isinstance(node, Unsharded):
            path = replace(path, ranks=path.ranks or 1)
        if not node.inputs and path.ranks is None and not self._looking:
            self._check_alone(node)
        if isinstance(node, Batching):
            if node.divided:
                filters = rank_filters(node)
                node = _divided(node, self._rank(filters[0]).total if filters else path.ranks or 1)
            path = replace(path, batches=(*path.batches, node))
        elif not node.traits.one_to_one:
            cuts = node.traits.keeps_order and not node.traits.repeats
            path = replace(
                path,
                batches=(),
                streamed=path.streamed or not (node.info.indexed or cuts),
            )
        inputs = [self._bind(source, path) for source in node.inputs]
        return node.on(*(inputs if node.traits.one_to_one else map(_flagged, inputs)))

    def _split(self, node: ShardingFilter, path: _Path) -> Node:
        by_hand = node.by_hand.groups
        if not node.splits_ranks:
            source = _flagged(self._bind(node.input, replace(path, worker_filter=True, batches=())))
            share = by_hand.get(MULTIPROCESSING, self._worker)
            return WorkerShard((source,), share, site=node.site) if share.total > 1 else source

        share = self._rank(node)
        source = _flagged(self._bind(node.input, replace(path, ranks=share.total, batches=())))
        groups = {group for group in by_hand if node.group in (None, group)}
        filters = (own for own in node.walk() if isinstance(own, ShardingFilter))
        if path.worker_filter or not all(own.splits_ranks for own in filters):
            groups.discard(MULTIPROCESSING)
        if MULTIPROCESSING in groups:
            share = by_hand[MULTIPROCESSING].within(share)
        uneven = node.uneven or ("allow" if groups else None)
        if uneven in ("drop", "pad") and (
            path.streamed or (uneven == "pad" and not node.info.indexed)
        ):
            uneven, self.lockstep = "allow", Lockstep(node, share.total)
        batch = math.prod(batch.rows for batch in path.batches)
        if uneven is None:
            source = share_evenly(source, share.total)
        return Shard((source,), share, uneven, node.contiguous, batch, site=node.site)

    def _rank(self, node: ShardingFilter) -> ShardSpec:
        for group in DEFAULT, DISTRIBUTED:
            if group in node.by_hand.groups and node.group in (None, group):
                return node.by_hand.groups[group]
        if node.given:
            return node.given
        ranks = self.found = self._sure_ranks()
        if ranks.accelerate and ranks.share.total > 1:
            raise RuntimeError(
                f"Accelerate would split the rows of sharding_filter() at {node.site} again, and "
                "lose most of them. Either use unsharded() and let Accelerate split, or pass "
                "rank= and world_size= and keep the loader out of prepare() and Trainer"
            )
        return ranks.share

    def _sure_ranks(self) -> Ranks:
        if (ranks := self._find_ranks()).doubt:
            raise RuntimeError(
                f"this process is one of several tasks ({ranks.doubt}) and has no process group, "
                "so each task would get every row. If they are the ranks of one job, start the "
                "group first, or pass sharding_filter(rank=..., world_size=...). If they are "
                "separate runs, set WORLD_SIZE=1"
            )
        return ranks

    def _check_alone(self, source: Node) -> None:
        if not NESTED.get() and (total := self._sure_ranks().share.total) > 1:
            raise RuntimeError(
                f"each of this job's {total} ranks would get all rows of {source!r} at "
                f"{source.site}; add sharding_filter() to split them, or unsharded() if that "
                "is what you want"
            )

    def _dealt(self, node: Node) -> bool:
        """Whether filters split the workers, which they must do on every path or on none."""
        if self._worker.total == 1:
            return False
        if isinstance(node, ShardingFilter) and self._splits_workers(node):
            return True
        paths = {self._dealt(source) for source in node.inputs}
        if len(paths) > 1:
            raise ValueError(
                f"only some inputs of {node!r} at {node.site} are split among workers by a "
                "sharding_filter; give each one, or none"
            )
        return any(paths)

    def _splits_workers(self, node: ShardingFilter) -> bool:
        cell, (count, id) = node.by_hand, self._worker
        if MULTIPROCESSING in cell.groups and node.group in (None, MULTIPROCESSING):
            alike = not cell.in_worker
        elif DEFAULT in cell.groups and node.group in (None, DEFAULT) and cell.in_worker:
            alike = cell.groups[DEFAULT].total % count > 0 or cell.groups[DEFAULT].id % count != id
        else:
            return not node.splits_ranks
        if alike:
            raise RuntimeError(
                f"apply_sharding does not tell the {count} workers apart at {node.site}, so they "
                "would repeat rows. Set MULTIPROCESSING in worker_init_fn, or leave it unset: "
                "workers are found by themselves"
            )
        return True


def _check_holes(node: Node) -> None:
    if hole := next((own for own in node.walk() if own.traits.leaves_holes), None):
        raise ValueError(
            f"{hole!r} at {hole.site} would move the other rows in the streamed {node!r} at "
            f"{node.site}. Put it after that stage, or end the stream with pack() or batch()"
        )


def _divided(batch: Batching, ranks: int) -> Batching:
    if batch.rows % ranks:
        raise ValueError(
            f"{batch!r} at {batch.site} does not divide among {ranks} ranks; "
            f"use a multiple of {ranks}, such as {-(-batch.rows // ranks) * ranks}"
        )
    return replace(batch, rows=batch.rows // ranks, divided=False)


def _flagged(node: Node) -> Node:
    """Flag a shard's padding after the maps that follow it, so that none of them drops the flag."""
    shard = node
    while shard.traits.one_to_one and not isinstance(shard, FlagPadding):
        shard = shard.input
    padded = isinstance(shard, Shard) and shard.uneven == "pad"
    return FlagPadding((node,), site=shard.site) if padded else node


def _filled(node: Node, site: str, batch: int = 1) -> Node:
    """Pad a stream before its last batches, so that they are full, but after their maps."""
    if isinstance(node, Batching):
        return node.on(_filled(node.input, site, batch * node.rows))
    if node is not (below := skip_prefixes(node)) and below.traits.kind == "batch":
        return node.on(_filled(node.input, site, batch))
    return Filler((node,), batch, site=site)


def check_tail(plan: Node) -> None:
    """Refuse a pass in which a rank could wait for ever for another."""
    if plan.info.even or not plan.info.strict:
        return
    shard = next(node for node in plan.walk() if isinstance(node, Shard) and node.info.strict)
    least, most = plan.info.spread
    if plan.info.indexed:
        cause = f"would take from {least} to {most} steps"
    else:
        cause = "could take unequal numbers of steps through this streamed pipe"
    raise ValueError(
        f"the {shard.info.ranks} ranks {cause}, which hangs a job. Give the sharding_filter at "
        f'{shard.site} uneven="drop" to leave out the odd rows, "pad" to repeat rows under a '
        '__pad__ flag, or "allow" if the ranks need not keep step'
    )


def deal(node: Node, worker: ShardSpec, run: int = 1, exact: bool = False) -> Node:
    """Split a plan among workers, as far upstream as leaves the same rows coming out.

    `run` outputs must stay together. With `exact`, the turns must be those of these very outputs.
    """
    if not node.info.indexed:
        if node.traits.one_to_one:
            return node.on(deal(node.input, worker, run, exact))
        if isinstance(node, Ramping) and len(phases_of(node.ramps)) == 1:
            return node.on(deal(node.input, worker, run * node.rows, exact or node.drop_last))
        # Ranks that promise equal steps need equal last batches in their workers.
        free = not exact and (not node.info.strict or node.info.size == ENDLESS)
        if node.traits.repeats:
            # Each worker repeats its own rows, so an odd row must be a small part of them.
            free = free and (node.info.size != ENDLESS or _fewest_rows(node) >= 100 * worker.total)
        if free and node.traits.divisible:
            return node.on(*(deal(source, worker) for source in node.inputs))
    return WorkerShard((node,), worker, run, site=node.site)


def _fewest_rows(node: Node) -> int:
    if isinstance(node, FileStream):  # or every worker would read every file
        return ENDLESS
    if node.info.indexed or not node.inputs:
        return node.info.size or 0
    return min(map(_fewest_rows, node.inputs))
