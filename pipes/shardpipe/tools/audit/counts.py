"""Counting the rows that the indexed parts of a job's plans deliver."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from shardpipe.core.block import Ints
from shardpipe.core.node import Node
from shardpipe.core.protocols import Positions, row_groups_of
from shardpipe.integrations.datapipes import Mux
from shardpipe.plan.sharding import FileStream
from shardpipe.plan.split import Shard, WorkerShard
from shardpipe.stages.batch import Batch
from shardpipe.stages.combine import Cycle, Zip
from shardpipe.stages.mixing.mix import Mix
from shardpipe.stages.order import Reindex, Slice
from shardpipe.stages.packing.buckets import BucketBatch
from shardpipe.stages.packing.excerpts import Excerpts
from shardpipe.stages.packing.groups import Grouped
from shardpipe.stages.packing.pack import Pack
from shardpipe.stages.packing.recut import find_rounds
from shardpipe.stages.sampling.sample import Sample
from shardpipe.stages.shapes.tiles import Tile
from shardpipe.stages.shapes.windows import Window
from shardpipe.stages.shuffle import Split
from shardpipe.tools.audit.trace import Route, branches, label_of, onward, pieces

_MOST = 2**63 - 1
_COUNTER = 2**61  # a source this long only numbers rows, as for `enumerate`
_SPARSE_FROM = 2**28  # rows of a source whose map is not made until many of them have come


class Tally:
    """One source's rows over all ranks and workers: a byte for each, set when it is delivered."""

    def __init__(self, node: Node, name: str) -> None:
        self.node, self.name, self.rows = node, name, node.info.size or 0
        self.delivered = 0
        self.twice: int | None = None  # a row that came again
        self.decoded: dict[int, Any] = {}  # by rank, the blocks that it needs
        self.reasons: dict[Any, Reason] = {}
        self._seen: Any = None
        self._waiting: list[Ints] = []

    def add(self, rows: Ints, rank: int) -> None:
        self.delivered += len(rows)
        if stored := row_groups_of(self.node):
            if rank not in self.decoded:
                self.decoded[rank] = np.zeros(len(stored.offsets) - 1, bool)
            self.decoded[rank][stored.offsets.searchsorted(rows, "right") - 1] = True
        self._waiting.append(rows)
        if self._seen is None and self.rows < max(_SPARSE_FROM, 16 * self.delivered):
            self._seen = np.zeros(self.rows, bool)
        while self._seen is not None and self._waiting:
            rows = self._waiting.pop()
            if self.twice is None and (before := self._seen[rows]).any():
                self.twice = int(rows[before.argmax()])
            self._seen[rows] = True

    def distinct(self) -> int:
        if self._seen is not None:
            return int(np.count_nonzero(self._seen))
        return len(np.unique(np.concatenate(self._waiting))) if self._waiting else 0

    def first_missing(self) -> int | None:
        return None if self._seen is None else int(self._seen.argmin())

    def read_factor(self) -> float:
        """The rows in the blocks that each rank needs, for each row that is used."""
        if not (stored := row_groups_of(self.node)) or not self.delivered:
            return 1.0
        sizes = np.diff(stored.offsets)
        return sum(int(sizes[own].sum()) for own in self.decoded.values()) / self.delivered

    def report(self) -> dict[str, Any]:
        distinct, reasons = self.distinct(), list(self.reasons.values())
        again = self.delivered - distinct
        return report_rows(self.name, self.rows, distinct, again, reasons, self.read_factor())


class Reason(NamedTuple):
    """A stage that is meant to leave out or repeat up to so many of a source's rows."""

    stage: str
    drops: float = 0
    repeats: float = 0


def report_rows(
    source: str, rows: int, distinct: int, again: int, reasons: list[Reason], read_factor: float
) -> dict[str, Any]:
    """A source's line in the report. `again` counts the deliveries of a row after its first."""
    left_out = int(min(rows - distinct, sum(reason.drops for reason in reasons)))
    reused = int(min(again, sum(reason.repeats for reason in reasons)))
    used = (r.stage for r in reasons if (left_out and r.drops) or (reused and r.repeats))
    return {
        "source": source,
        "rows": rows,
        "delivered": distinct,
        "missing": rows - distinct - left_out,
        "repeated": again - reused,
        "left_out": left_out,
        "reused": reused,
        "because": list(dict.fromkeys(used)),
        "read_factor": read_factor,
    }


class Counts:
    """Call `enter` for each indexed part of a worker's plan, and then `add` for its outputs."""

    def __init__(self, names: dict[Route, str], epoch: int) -> None:
        self.tallies: dict[tuple[Route, str, int | None], Tally] = {}
        self.mixes: dict[tuple[Route, str], defaultdict[str, Counter[int]]] = {}  # by source, rank
        self.padding = 0
        self._names, self._epoch = names, epoch
        self._rank = 0
        self._open: dict[Route, Tally] = {}
        self._known: dict[Any, Reason | None] = {}

    def enter(self, node: Node, route: Route, rank: int, worker: int, cut: Reason | None) -> bool:
        """Whether there is anything to count: rows that all ranks get count on the first alone."""
        self._rank, self._open = rank, {}
        self._enter(node, route, rank > 0, worker > 0, {None: cut} if cut else {})
        return bool(self._open)

    def _enter(
        self, node: Node, route: Route, by_rank: bool, by_worker: bool, reasons: dict[Any, Reason]
    ) -> None:
        if _is_counted(node):
            if not (by_rank or by_worker or (node.info.size or 0) >= _COUNTER):
                name = repr(node) if node.inputs else self._names.get(route, repr(node))
                which = route, repr(node), node.info.size
                self._open[route] = self.tallies.setdefault(which, Tally(node, name))
                self._open[route].reasons |= reasons
            return
        by_rank = by_rank and not isinstance(node, Shard)
        by_worker = by_worker and not isinstance(node, WorkerShard)
        for number, source in enumerate(node.inputs):
            inner = onward(node, route, number)
            # A stage before the split is the same on all ranks, and must count once.
            key = inner, _name(node), source.info.shard_id, source.info.size
            if key not in self._known:
                self._known[key] = self._reason(node, number)
            own = {key: reason} if (reason := self._known[key]) else {}
            self._enter(source, inner, by_rank, by_worker, reasons | own)

    def _reason(self, node: Node, number: int) -> Reason | None:
        source = node.inputs[number]
        has, makes = source.info.size or 0, node.info.size or 0
        drops: float = 0
        repeats: float = 0
        if isinstance(node, Slice | Split | Zip | Cycle | Mux):
            makes //= len(node.inputs) if isinstance(node, Mux) else 1
            drops = math.inf if has > _MOST else max(has - makes, 0)
        elif isinstance(node, Batch) and node.drop_last:
            drops = has - int(node.rows_before(makes)) if has <= _MOST else 0
        elif isinstance(node, BucketBatch) and node.drop_last:
            drops = has - makes * int(node.budget)
        elif isinstance(node, Mix) and makes <= _MOST:  # it ends at its sources' caps
            drawn = np.sum(node.schedule.drawn(makes).get(node.versions[number], 0))
            drops = max(find_rounds(source)[0] - int(drawn), 0)
        elif isinstance(node, Shard) and node.uneven == "drop":
            drops = has % node.share.total if has <= _MOST else 0
        elif isinstance(node, Reindex | Sample):
            used = Tally(source, "")
            for at in pieces(node, 0, makes, self._epoch):
                used.add(node.locate(at)[0].at.positions.numpy(), 0)
            drops, repeats = has - (distinct := used.distinct()), makes - distinct
        elif isinstance(node, Window | Tile):
            drops = repeats = math.inf
        elif isinstance(node, Pack):
            drops = self._unpacked(node)
        if not (drops or repeats):
            return None
        grouped = any(isinstance(own, Grouped) for own in source.walk())
        rows = math.inf if grouped else source.info.rows_per_output  # in one of its outputs
        return Reason(_name(node), drops and drops * rows, repeats and repeats * rows)

    def _unpacked(self, pack: Pack) -> int:
        """The documents that are empty, or too long for `overflow="drop"`."""
        longest = pack.rule.length if pack.rule.overflow == "drop" else _MOST
        everything = pieces(pack.measured, 0, pack.measured.info.size or 0, self._epoch)
        lengths = (pack.tables.lengths.of(pack.measured, at) for at in everything)
        return sum(int(((own == 0) | (pack.rule.ended(own) > longest)).sum()) for own in lengths)

    def add(self, node: Node, at: Positions, route: Route) -> None:
        if _is_counted(node):
            if route in self._open:
                self._open[route].add(at.positions.numpy(), self._rank)
            return
        for number, own, _, _ in branches(node, self._firsts(node, at)):
            if label := label_of(node, number):
                shares = self.mixes.setdefault((route, repr(node)), defaultdict(Counter))
                shares[label][self._rank] += len(own.positions)
            self.add(node.inputs[number], own, onward(node, route, number))

    def _firsts(self, node: Node, at: Positions) -> Positions:
        """Without the outputs that use a row again by design."""
        places = at.positions.numpy()
        if isinstance(node, Shard) and node.uneven == "pad":
            first = places < min(node.real, _MOST)
            self.padding += int((~first).sum())
        elif isinstance(node, Cycle):
            first = places < min(node.input.info.size or 0, _MOST)
        elif isinstance(node, Excerpts):  # a document counts where its first piece goes
            first = node.extents(at)[0] == 0
        else:
            return at
        return at if first.all() else at.select(torch.from_numpy(first))


def _is_counted(node: Node) -> bool:
    """Windows and tiles share rows, so before any split they are counted in the rows' place."""
    if isinstance(node, Window | Tile) and (node.info.size or 0) <= _MOST:
        return not any(
            isinstance(n, Shard | WorkerShard) and n.share.total > 1 for n in node.walk()
        )
    return not node.inputs


def _name(node: Node) -> str:
    return f"sharding_filter(uneven={node.uneven!r})" if isinstance(node, Shard) else repr(node)


def indexed_parts(node: Node, route: Route = ()) -> Iterator[tuple[Route, Node]]:
    """The plan if it is indexed, or else the indexed plans that feed its streamed stages."""
    if node.info.indexed:
        yield route, node
    if node.info.indexed or isinstance(node, FileStream):  # whose input has files for rows
        return
    for number, source in enumerate(node.inputs):
        yield from indexed_parts(source, onward(node, route, number))
