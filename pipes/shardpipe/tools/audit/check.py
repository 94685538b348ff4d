"""Whether all the ranks and workers of a job together get each row once, in equal steps."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from itertools import zip_longest
from typing import Any

from shardpipe.core.fingerprint import order_of
from shardpipe.core.info import ENDLESS
from shardpipe.core.node import Node
from shardpipe.core.protocols import Applying
from shardpipe.execution.ranks.simulate import alone, first_chunks, on_rank, simulate_rank
from shardpipe.execution.run import Pass
from shardpipe.plan.bind import Binding
from shardpipe.plan.sharding import ShardSpec
from shardpipe.stages.device import Move
from shardpipe.state.format import ResumePoint
from shardpipe.tools.audit.counts import Counts, Reason, Tally, indexed_parts
from shardpipe.tools.audit.streams import Splits
from shardpipe.tools.audit.trace import pieces, sources

ENDLESS_STEPS = {True: 10_000, False: 100}  # by whether the plan is indexed
_CUT = Reason("the steps checked", math.inf)


class Check:
    """Call `add` with each rank's plan in turn, and then `report`."""

    def __init__(self, ranks: int, workers: int, epoch: int, steps: int | None) -> None:
        self._ranks, self._workers, self._epoch, self._limit = ranks, workers, epoch, steps
        self._steps: list[int] = []
        self._faults: list[str] = []
        self._notes: list[str] = []
        self._splits = Splits()

    def add(self, plan: Node, advance: Callable[[int], object]) -> bool:
        """False if the pipe cannot run on these ranks and workers."""
        share = ShardSpec(self._ranks, len(self._steps))
        ranks, start = simulate_rank(share), ResumePoint(self._epoch)
        try:
            plan, evened = alone(on_rank(plan, share), ranks)
            run = Pass(plan, start, ranks, None)
            workers = [ShardSpec(self._workers, id) for id in range(self._workers)]
            parts = [Pass(plan, start, ranks, worker).plan for worker in workers] or [run.plan]
        except (RuntimeError, ValueError) as error:
            self._faults.append(str(error))
            return False
        if not share.id:
            self._begin(Binding(plan, ranks, None).plan, evened)
        elif order_of(run.plan) != order_of(self._first) and not self._faults:
            pairs = zip_longest(order_of(self._first), order_of(run.plan), fillvalue="nothing")
            first, own = next((a, b) for a, b in pairs if a != b)
            self._faults.append(f"rank 0 has {first} where rank {share.id} has {own}")
        if any(note.startswith("cannot run") for note in self._faults):
            return False

        steps = [self._count(part, share.id, id, advance) for id, part in enumerate(parts)]
        if not run.plan.info.indexed:
            run.plan, steps = self._splits.tapped(run.plan), [0]
            for chunk in first_chunks(run, self._limit):
                steps[0] += len(chunk)
                advance(len(chunk))
        self._steps.append(min(sum(steps), self._limit or ENDLESS))
        return True

    def _begin(self, plan: Node, evened: str | None) -> None:
        self._first, self._evened = plan, evened
        self._counts = Counts({route: name for route, name, _ in sources(plan)}, self._epoch)
        if plan.info.size == ENDLESS:
            self._limit = self._limit or ENDLESS_STEPS[plan.info.indexed]
            self._notes.append(f"endless: the first {self._limit:,} steps were checked")
        if not plan.info.indexed:
            self._notes.append(
                "streamed: rows are counted where they enter a stream or are split, "
                "and steps by running each rank with no workers"
            )
        if evened and self._workers:
            self._faults.append(
                f'uneven="{evened}" on a stream needs the process group, which a DataLoader\'s '
                "worker lacks; use prefetch(processes=...) in place of workers"
            )
        for node in plan.walk():
            if isinstance(node, Move) and self._workers:
                self._faults.append(f"{node!r} at {node.site} cannot run in a DataLoader's worker")
            for note in node.notes(plan.info.ranks):
                if note.startswith("cannot run"):
                    self._faults.append(note)
                elif note.startswith(("pack", "batch_by_length", "cost")):
                    self._notes.append(note)
        if self._ranks > 1 and plan.info.ranks == 1:
            self._notes.append("unsharded: every rank gets all rows, which are counted once")

    def _count(self, plan: Node, rank: int, worker: int, advance: Callable[[int], object]) -> int:
        """Count one worker's rows, and return its steps if the plan is indexed."""
        steps, limit = 0, self._limit
        if limit and plan.info.indexed:
            limit = len(range(worker, limit, max(self._workers, 1)))
        for route, part in indexed_parts(plan):
            steps = part.info.size or 0
            if plan.info.indexed and limit is not None:
                steps = min(steps, limit)
            elif steps == ENDLESS:
                steps = (limit or ENDLESS_STEPS[True]) * max(
                    plan.info.rows_per_output // part.info.rows_per_output, 1
                )
            cut = _CUT if steps < (part.info.size or 0) else None
            if self._counts.enter(part, route, rank, worker, cut):
                for at in pieces(part, 0, steps, self._epoch):
                    self._counts.add(part, at, route)
                    advance(len(at.positions) * plan.info.indexed)
        return steps

    def report(self) -> dict[str, Any]:
        faults, notes, steps = list(self._faults), list(self._notes), self._steps
        rows: list[dict[str, Any]] = []
        mixtures, padding = [], 0
        if len(steps) == self._ranks:
            tallies = list(self._counts.tallies.values())
            rows = [*map(Tally.report, tallies), *self._splits.rows()]
            for row, tally in zip_longest(rows, tallies):
                faults += _row_faults(row, tally)
            faults += self._splits.faults()
            mixtures, padding = list(self._mixtures()), self._counts.padding
            if min(steps) < max(steps):
                spread = f"the ranks have from {min(steps):,} to {max(steps):,} steps"
                if self._evened:
                    steps = [(min if self._evened == "drop" else max)(steps)] * self._ranks
                    notes.append(f'uneven="{self._evened}": {spread} of their own')
                elif self._first.info.strict:
                    faults.append(f"{spread}, which hangs a job")
                else:
                    notes.append(f'uneven="allow": {spread}')
        return {
            "ok": not faults,
            "world_size": self._ranks,
            "workers": self._workers,
            "epoch": self._epoch,
            "steps": steps,
            "sources": rows,
            "mixture": mixtures,
            "padded_rows": padding,
            "notes": notes,
            "faults": faults,
        }

    def _mixtures(self) -> Iterator[dict[str, Any]]:
        for shares in self._counts.mixes.values():
            ranks = {rank for counts in shares.values() for rank in counts}
            totals = {rank: sum(counts[rank] for counts in shares.values()) for rank in ranks}
            for name, counts in sorted(shares.items()):
                by_rank = [counts[rank] / total for rank, total in totals.items()]
                yield {
                    "source": name,
                    "rows": counts.total(),
                    "share": counts.total() / sum(totals.values()),
                    "least_on_a_rank": min(by_rank),
                    "most_on_a_rank": max(by_rank),
                }


def _row_faults(row: dict[str, Any], tally: Tally | None) -> Iterator[str]:
    for kind, meant in ("missing", "left_out"), ("repeated", "reused"):
        if row[kind]:
            fault = f"{row[kind]:,} rows of {row['source']} are {kind}"
            if tally and not row[meant]:  # or the example could be one that was meant
                example = tally.first_missing() if kind == "missing" else tally.twice
                if example is not None and isinstance(tally.node, Applying):
                    fault += f", such as {tally.node.where(example)}"
            yield fault
