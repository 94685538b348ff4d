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
from collections.abc import Callable, Hashable, Iterator
from datetime import timedelta
from itertools import zip_longest
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist
from torch.utils.data import get_worker_info

from shardpipe.core.node import Node
from shardpipe.core.protocols import Witness
from shardpipe.plan.sharding import ShardingFilter, rank_filters
from shardpipe.state.format import ResumePoint
from shardpipe.state.iterables import SAME_ORDER, iterables_of

T = TypeVar("T")
STARTED = time.time()
_uses = Counter[Hashable]()


def numbered(*name: Hashable) -> Hashable:
    """The name, and how often this process has used it. Ranks that keep step agree on both."""
    _uses[name] += 1
    return name, _uses[name]


class Job(NamedTuple):
    """How a DataLoader's worker reaches the other ranks. It cannot share its rank's connection."""

    host: str
    port: int
    rank: int
    since: float
    name: Hashable  # of the pass

    def connect(self) -> Any:
        return dist.TCPStore(self.host, self.port, timeout=timedelta(seconds=10))  # type: ignore[attr-defined]


class Agreement:
    """One pipe's part in the check. `trail` gives the lines of the program that led to a call."""

    def __init__(self, plan: Node, trail: Callable[[], object]) -> None:
        self._plan, self._filters, self._trail = plan, rank_filters(plan), trail
        self._passes: dict[Any, dict[tuple[int, int], int]] = {}
        if self._filters:
            self._name = numbered(trail())

    def _compared(self, job: Job | None = None) -> Iterator[tuple[int, ShardingFilter]]:
        """The filters whose peers are known and can be reached."""
        if job or (dist.is_available() and dist.is_initialized() and not get_worker_info()):
            for index, node in enumerate(self._filters):
                if not node.by_hand.groups and (node.peers or not node.given):
                    yield index, node

    def find_job(self, epoch: int) -> Job | None:
        """For workers that are about to begin a pass."""
        if not any(self._compared()):
            return None
        store: Any = dist.group.WORLD.get_group_store()  # type: ignore[union-attr]
        while hasattr(store, "underlying_store"):
            store = store.underlying_store
        if not hasattr(store, "port"):  # it is a file
            return None
        return Job(store.host, store.port, dist.get_rank(), STARTED, numbered(self._name, epoch))

    def objection(self, start: ResumePoint) -> str | None:
        """How a pass from `start` would differ from another rank's, if one has begun it."""
        if not any(self._compared()):
            return None
        # A rank that repeats a pass must not fall out of count with the others.
        known = self._passes.setdefault(lines := self._trail(), {})
        number = known.setdefault((start.epoch, start.position), len(known))
        for index, node in self._compared():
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

    def witness(self, first_workers: Callable[[Hashable, int], int], job: Job | None) -> Witness:
        """For one pass. It compares only an iterable's first round, as a cycle may have many."""
        done: set[Hashable] = set()

        def compare(source: Any, epoch: int, rows: str, digest: int) -> None:
            if (name := (iterables_of(self._plan).index(source.passes), rows)) in done:
                return
            done.add(name)
            others = {"another worker": first_workers((name, epoch), digest)}
            for _, node in self._compared(job):
                if source.passes in iterables_of(node):
                    own = (
                        (job.name if job else numbered(self._name, name, epoch)),
                        name,
                        epoch,
                        node.peers,
                    )
                    rank, others[f"rank {rank}"] = first_post(
                        own, digest, job, job.since if job else STARTED
                    )
            for other in (other for other in others if others[other] != digest):
                raise RuntimeError(
                    f"the iterable's {rows} differ from those of {other}. Each runs it and keeps "
                    f"a share, so rows would be lost and repeated. {SAME_ORDER}. If each rank has "
                    "rows of its own, use unsharded() in place of sharding_filter()"
                )

        return compare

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
    job = group if isinstance(group, Job) else None
    mine = json.dumps([time.time(), job.rank if job else dist.get_rank(), facts])
    try:
        store = job.connect() if job else (group or dist.group.WORLD).get_group_store()  # type: ignore[union-attr]
        first = store.compare_set(key, "", mine).decode()
        if json.loads(first)[0] < since:  # torchrun keeps its store when it restarts a job
            first = store.compare_set(key, first, mine).decode()
    except RuntimeError as error:  # the rank that serves it may have finished
        logging.getLogger("shardpipe").info("cannot compare with the other ranks: %s", error)
        first = mine
    _, rank, theirs = json.loads(first)
    return rank, theirs
