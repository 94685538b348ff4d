"""Catching ranks that split different orders, through the process group's store. Nobody waits.

Ranks run one program. So a pipe is known by the lines that built it, and a pass by the lines that
began it: what only some ranks do has a name of its own, and is compared with nothing.
"""

from __future__ import annotations

import hashlib
import json
import logging
import time
from collections import Counter
from collections.abc import Callable
from itertools import zip_longest
from typing import Any, TypeVar

import torch.distributed as dist

from shardpipe.core.node import Node
from shardpipe.plan.sharding import ShardingFilter
from shardpipe.state.format import ResumePoint

T = TypeVar("T")
STARTED = time.time()
_built = Counter[Any]()


def rank_filters(plan: Node) -> list[ShardingFilter]:
    return [node for node in plan.walk() if isinstance(node, ShardingFilter) and node.splits_ranks]


class Agreement:
    """One pipe's part in the check. `trail` gives the lines of the program that led to a call."""

    def __init__(self, plan: Node, trail: Callable[[], object]) -> None:
        self._plan, self._filters, self._trail = plan, rank_filters(plan), trail
        self._passes: dict[Any, dict[tuple[int, int], int]] = {}
        if self._filters:
            _built[lines := trail()] += 1
            self._name = lines, _built[lines]

    def objection(self, start: ResumePoint) -> str | None:
        """How a pass from `start` would differ from another rank's, if one has begun it."""
        if not (self._filters and dist.is_available() and dist.is_initialized()):
            return None
        # A rank that repeats a pass must not fall out of count with the others.
        known = self._passes.setdefault(lines := self._trail(), {})
        number = known.setdefault((start.epoch, start.position), len(known))
        for index, node in enumerate(self._filters):
            if node.by_hand.groups or (node.given and not node.peers):
                continue  # nothing says who its peers are
            name = self._name, lines, number, index, node.peers
            mine = self._facts(node, start, fresh=not number and start.layout is None)
            rank, theirs = first_post(name, mine, None, STARTED)
            for kind in sorted(mine.keys() & theirs.keys(), key=list(mine).index):
                for own, other in zip_longest(mine[kind], theirs[kind], fillvalue="nothing"):
                    if own != other:
                        return (
                            f"the ranks disagree on what sharding_filter() at {node.site} splits, "
                            f"so rows would be lost and repeated: rank {dist.get_rank()} has {own} "
                            f"where rank {rank} has {other}. {_REMEDIES[kind]}"
                        )
        return None

    def _facts(self, node: ShardingFilter, start: ResumePoint, fresh: bool) -> dict[str, list[str]]:
        upstream, in_step = list(node.input.walk()), node.uneven != "allow"
        facts = {"order": [own for each in upstream if (own := each.fingerprint())]}
        # Ranks that need not keep step may have been saved in different epochs.
        if (in_step or fresh) and any(n.traits.random for n in upstream):
            facts["epoch"] = [f"epoch {start.epoch}"]
        if in_step and self._plan.info.indexed:
            facts["position"] = [f"position {start.position}"]
        return facts


_REMEDIES = {
    "order": "Give all ranks the same files and seeds",
    "epoch": "Each pass begins an epoch: call set_epoch alike on all ranks, or look with pipe[0]",
    "position": "Load the state on all ranks",
}


def first_post(name: object, facts: T, group: Any, since: float) -> tuple[int, T]:
    """The first rank of `group` to post under `name` after the time `since`, and its facts."""
    key = f"shardpipe/{hashlib.sha256(repr(name).encode()).hexdigest()[:32]}"
    mine = json.dumps([time.time(), dist.get_rank(), facts])
    try:
        store = (group or dist.group.WORLD).get_group_store()  # type: ignore[union-attr]
        first = store.compare_set(key, "", mine).decode()
        if json.loads(first)[0] < since:  # torchrun keeps its store when it restarts a job
            first = store.compare_set(key, first, mine).decode()
    except RuntimeError as error:  # the rank that serves it may have finished
        logging.getLogger("shardpipe").info("cannot compare with the other ranks: %s", error)
        first = mine
    _, rank, theirs = json.loads(first)
    return rank, theirs
