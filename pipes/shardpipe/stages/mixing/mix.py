"""The stage that blends pipes."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import field, replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardpipe.core.block import Ints, join, offsets_of, part_order
from shardpipe.core.chunk import Chunk, ChunkReader, Cursor
from shardpipe.core.errors import Where, integer
from shardpipe.core.info import ENDLESS, PlanInfo, Size
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import INCIDENTAL, Node, Traits, stage
from shardpipe.core.protocols import (
    Choice,
    Merger,
    Positions,
    Reach,
    Remembering,
    Resizable,
    StreamContext,
)
from shardpipe.index.hashing import combine, extend
from shardpipe.stages.combine import Cycle
from shardpipe.stages.mixing.memo import Memo, count_caps, resume
from shardpipe.stages.mixing.meter import Meter
from shardpipe.stages.mixing.schedule import Schedule, Version, parse_weights
from shardpipe.stages.packing.recut import find_rounds

_PLANNED = 2**12  # positions that a stream decides at a time


@stage
class Mix(Choice, Resizable, Remembering):
    """Its inputs are endless, and are the `versions` of its sources."""

    # Its history stands for these.
    schedule: Schedule = field(metadata=INCIDENTAL)
    versions: tuple[Version, ...] = field(metadata=INCIDENTAL)
    column: str | None = field(metadata=INCIDENTAL)  # whose items are a source's tokens
    max_epochs: Mapping[str, float] = field(metadata=INCIDENTAL)
    restored: Memo | None = field(default=None, metadata=INCIDENTAL)

    traits = Traits("select", repeats=True, divisible=True)

    def __post_init__(self) -> None:
        for name, node in zip(self.labels, self.inputs, strict=True):
            if 0 in node.info.spread and any(weights[name] for _, weights in self.schedule.weights):
                raise ValueError(f"mix's source {name!r} has no rows; give it the weight 0")

    @cached_property
    def labels(self) -> list[str]:
        return [name for name, _ in self.versions]

    def describe(self) -> str:
        return f"mix({len(self.schedule.names)} sources, seed={self.schedule.seed})"

    def fingerprint(self) -> str:
        return self._fingerprint

    @cached_property
    def _fingerprint(self) -> str:
        weights, caps = self.schedule.weights, self.schedule.caps
        digest = hashlib.sha256(json.dumps([weights, caps] if caps else weights).encode())
        return f"mix(seed={self.schedule.seed}, weights {digest.hexdigest()[:12]})"

    def length(self, *sizes: Size) -> Size:
        return self.schedule.size

    def derive(self, info: PlanInfo) -> PlanInfo:
        return info._replace(lanes=self.schedule.lanes)

    def input_cursors(self, cursor: Cursor) -> Sequence[Cursor]:
        return list(map(cursor[1].get, self.labels))

    def merge_cursors(self, cursors: Sequence[Cursor], merger: Merger) -> Cursor:
        for name in {name for own in cursors if own for name in own[1]} - {*self.labels}:
            raise self._missing(name, "the ranks' places in it must be merged")
        merger.note_frontier(self, count := max(own[0] if own else 0 for own in cursors))
        sources = zip(self.labels, self.inputs, strict=True)
        return [
            count,
            {k: merger.merge(n, [c and c[1].get(k) for c in cursors]) for k, n in sources},
        ]

    @cached_property
    def _slots(self) -> Ints:
        """The input for each of the schedule's versions, or -1."""
        slots = {version: slot for slot, version in enumerate(self.versions)}
        return np.array([slots.get(version, -1) for version in self.schedule.versions])

    def _missing(self, name: str, reason: str) -> ValueError:
        return ValueError(
            f"the mix at {self.site} lacks the source {name!r}, and {reason}. "
            "Give it that source with the weight 0"
        )

    def choose(self, at: Positions) -> tuple[Ints, Positions]:
        sources, rows = self.schedule.draw(at.positions)
        if (which := self._slots[sources.numpy()]).min() < 0:
            name, _ = self.schedule.versions[sources[which.argmin()]]
            raise self._missing(name, "rows that it gave before it left are needed again")
        return which, at.moved(rows)

    def stream(self, context: StreamContext, cursor: Cursor) -> Iterator[Chunk]:
        position: int = cursor[0] if cursor else 0
        cursors: dict[str, Cursor] = cursor[1] if cursor else {}
        readers: dict[int, ChunkReader] = {}
        latest: dict[int, Chunk] = {}  # the rows last taken from each source
        left = np.zeros(len(self.inputs), np.int64)
        while True:
            positions = torch.arange(position, position + _PLANNED, device="cpu")
            planned = self.choose(Positions(positions, 0))[0]
            while len(planned):
                if (first := int(planned[0])) not in readers:
                    chunks = context.open(self.inputs[first], cursors.get(self.labels[first]))
                    readers[first] = ChunkReader(chunks)
                left[first] = readers[first].ready()
                if not left[first]:
                    raise RuntimeError(f"mix's endless source {self.labels[first]!r} has ended")
                # Go as far as the chunks in hand allow, so that an error waits for its turn.
                which = planned[: int(left.sum())]
                short = np.flatnonzero(_ordinals(which) >= left[which])
                which = which[: short[0]] if len(short) else which
                left -= (counts := np.bincount(which, minlength=len(left)))
                parts = {s: readers[s].take(int(counts[s])) for s in np.unique(which).tolist()}
                yield self._chunk(position, which, parts, latest := latest | parts, cursors)
                position, planned = position + len(which), planned[len(which) :]

    def _chunk(
        self,
        position: int,
        which: Ints,
        parts: dict[int, Chunk],
        latest: dict[int, Chunk],
        cursors: dict[str, Cursor],
    ) -> Chunk:
        order = part_order(which)

        def cursor(count: int) -> Cursor:
            unused = np.bincount(which[count:], minlength=len(self.inputs)).tolist()
            own = {self.labels[s]: part.cursor(len(part) - unused[s]) for s, part in latest.items()}
            return [position + count, {**cursors, **own}]

        def where(row: int) -> str:
            source = int(which[row])
            place = parts[source].where(int((which[:row] == source).sum()))
            return Where.within(place, self.labels[source])

        block = join([part.block for part in parts.values()]).take(order)
        return Chunk(block, cursor, where, partial(self._keys, parts, order))

    def _keys(self, parts: dict[int, Chunk], order: Ints) -> Tensor:
        keys = [extend(part.keys(), combine(*self.labels[s].encode())) for s, part in parts.items()]
        return torch.cat(keys)[torch.from_numpy(order)]

    def notes(self, ranks: int) -> list[str]:
        start, weights = self.schedule.weights[-1]
        means = [
            Meter(node, self.column).mean if weights[name] else 0 for name, node in self._named
        ]
        tokens = [weights[name] * (mean or 0) for name, mean in zip(weights, means, strict=True)]
        lines = []
        for (name, node), own in zip(self._named, tokens, strict=True):
            share, size = weights[name] / sum(weights.values()), find_rounds(node)[0]
            line = f"mix: {name} has {share:.2%}"
            if None not in means and any(tokens):
                line += f" of the rows and {own / sum(tokens):.2%} of the tokens"
            line += f" from row {start:,} on" if start else ""
            if name in self.max_epochs:
                line += f", for at most {self.max_epochs[name]:g} epochs"
            elif size and share:
                line += f", repeating every {size / share:,.0f} rows of the mix"
            lines.append(line)
        return lines

    @property
    def _named(self) -> list[tuple[str, Node]]:
        """Each source's latest version."""
        return list(dict(zip(self.labels, self.inputs, strict=True)).items())

    # Weights and sources may change at a resume, so they are in the history and not in the order.

    def fixed_order(self) -> str:
        return f"mix(seed={self.schedule.seed})"

    @cached_property
    def memo(self) -> Memo:
        return self.restored or Memo.of(dict(self._named), self.schedule, self.max_epochs)

    @property
    def shuffles(self) -> int:
        return self.memo.shuffles

    def content(self) -> Any:
        return {key: getattr(self.memo, key) for key in ("sources", "lanes", "history")}

    def save_history(self) -> Any:
        return self.memo._asdict()

    def restore_history(self, saved: Any, reach: Reach) -> Node:
        sources, past = dict(self._named), Memo.parse(saved)
        schedule, inputs, memo = resume(past, self.memo, sources, self.schedule, reach, self.site)
        nodes, versions = tuple(inputs.values()), tuple(inputs)
        return replace(self, inputs=nodes, schedule=schedule, versions=versions, restored=memo)


def _ordinals(which: Ints) -> Ints:
    """How many earlier entries equal each."""
    return part_order(which) - offsets_of(np.bincount(which))[which]


def build_mix(
    nodes: Mapping[Hashable, Node], weights: Any, seed: int, by: str | None, max_epochs: Any
) -> Mix:
    named = {str(name): node for name, node in nodes.items()}
    if not named or len(named) < len(nodes):
        raise ValueError(f"mix needs some pipes, with distinct names; got {list(nodes)}")
    if not isinstance(by, str | None):
        raise TypeError(f'mix(by) must be a column, such as "input_ids"; got {by!r}')
    indexed = all(node.info.indexed for node in named.values())
    lanes = max(node.info.lanes for node in named.values()) if indexed else 1
    if weights is None:
        sizes = {name: _find_size(name, node, "give it weights") for name, node in named.items()}
        phases = parse_weights(sizes, list(named))
    elif (phases := parse_weights(weights, list(named))) and by:
        used = {name for _, own in phases for name in own if own[name]}
        means = {name: _find_mean(name, named[name], by) if name in used else 1 for name in named}
        phases = [[start, {k: own[k] / means[k] for k in own}] for start, own in phases]
    epochs = _parse_epochs(max_epochs, named)
    schedule = Schedule(phases, integer(seed, "mix(seed)"), lanes, count_caps(epochs, named))
    inputs = (named[name] for name in schedule.names)
    endless = tuple(n if n.info.size == ENDLESS else Cycle((n,), None) for n in inputs)
    return Mix(endless, schedule, tuple(schedule.versions), by, epochs)


def _find_size(name: str, node: Node, remedy: str) -> int:
    if not (size := find_rounds(node)[0]) and node.info.size != 0:
        raise TypeError(f"mix cannot tell the size of its source {name!r}; cache() it, or {remedy}")
    return size


def _find_mean(name: str, node: Node, column: str) -> float:
    if not (mean := Meter(node, column).mean):
        cause = "has no items there" if mean == 0 else "must be run to tell their number"
        raise ValueError(
            f"mix(by={column!r}) counts that column's items, and its source {name!r} {cause}; "
            "cache() or pack() it first, or give it the weight 0"
        )
    return mean


def _parse_epochs(given: Any, named: Mapping[str, Node]) -> dict[str, float]:
    given = given if isinstance(given, Mapping) else dict.fromkeys(named, given)
    epochs = {str(name): own for name, own in given.items() if own not in (None, math.inf)}
    for name, own in epochs.items():
        if name not in named:
            raise ValueError(f"mix(max_epochs) names {name!r}, which is not among {list(named)}")
        if isinstance(own, bool) or not isinstance(own, Real) or not float(own) >= 0:
            raise ValueError(f"mix(max_epochs) for {name!r} must be 0 or more, got {own!r}")
        _find_size(name, named[name], "leave it out of max_epochs")
    for name, node in named.items() if epochs else ():
        if not (node.info.indexed and node.info.settled):
            raise TypeError(
                f"mix(max_epochs) counts rows by position, and its source {name!r} is streamed "
                "or sharded; cache() it, and put sharding_filter() after the mix"
            )
    return {name: float(epochs[name]) for name in sorted(epochs)}
