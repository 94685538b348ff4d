"""Endless weighted blends of pipes."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardpipe.core.block import Ints, join, offsets_of, part_order
from shardpipe.core.chunk import Chunk, Cursor
from shardpipe.core.chunk_reader import ChunkReader
from shardpipe.core.errors import Where, integer
from shardpipe.core.info import ENDLESS, PlanInfo, Size
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import INCIDENTAL, Node, Traits, stage
from shardpipe.core.protocols import (
    Choice,
    Merger,
    Positions,
    Remembering,
    Resizable,
    StreamContext,
)
from shardpipe.index.hashing import combine, extend
from shardpipe.stages.combine import Cycle
from shardpipe.stages.schedule import Schedule, parse_weights

_PLANNED = 2**12  # positions that a stream decides at a time


@stage
class Mix(Choice, Resizable, Remembering):
    """Its inputs are endless, and in the order of `schedule.names`."""

    schedule: Schedule = field(metadata=INCIDENTAL)  # its history stands for it

    traits = Traits("select", repeats=True, divisible=True)

    def __post_init__(self) -> None:
        for name, node in zip(self.labels, self.inputs, strict=True):
            if 0 in node.info.spread and any(weights[name] for _, weights in self.schedule.weights):
                raise ValueError(f"mix's source {name!r} has no rows; give it the weight 0")

    @cached_property
    def labels(self) -> list[str]:
        return self.schedule.names

    def describe(self) -> str:
        return f"mix({len(self.inputs)} sources, seed={self.schedule.seed})"

    def fingerprint(self) -> str:
        return self._fingerprint

    @cached_property
    def _fingerprint(self) -> str:
        digest = hashlib.sha256(json.dumps(self.schedule.weights).encode()).hexdigest()[:12]
        return f"mix(seed={self.schedule.seed}, weights {digest})"

    def length(self, *sizes: Size) -> Size:
        return ENDLESS

    def derive(self, info: PlanInfo) -> PlanInfo:
        return info._replace(lanes=self.schedule.lanes)

    def input_cursors(self, cursor: Cursor) -> Sequence[Cursor]:
        return list(map(cursor[1].get, self.labels))

    def merge_cursors(self, cursors: Sequence[Cursor], merger: Merger) -> Cursor:
        merger.note_frontier(self, count := max(own[0] if own else 0 for own in cursors))
        sources = zip(self.labels, self.inputs, strict=True)
        return [
            count,
            {k: merger.merge(n, [c and c[1].get(k) for c in cursors]) for k, n in sources},
        ]

    def choose(self, at: Positions) -> tuple[Ints, Positions]:
        sources, rows = self.schedule.draw(at.positions)
        return sources.numpy(), at.moved(rows)

    def stream(self, context: StreamContext, cursor: Cursor) -> Iterator[Chunk]:
        position: int = cursor[0] if cursor else 0
        cursors: dict[str, Cursor] = cursor[1] if cursor else {}
        readers: dict[int, ChunkReader] = {}
        latest: dict[int, Chunk] = {}  # the rows last taken from each source
        left = np.zeros(len(self.inputs), np.int64)
        while True:
            positions = torch.arange(position, position + _PLANNED, device="cpu")
            planned = self.schedule.draw(positions)[0].numpy()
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
        weights = self.schedule.weights[-1][1]
        total, lines = sum(weights.values()), []
        when = f" from row {start:,} on" if (start := self.schedule.weights[-1][0]) else ""
        for name, node in zip(self.labels, self.inputs, strict=True):
            share, size = weights[name] / total, isinstance(node, Cycle) and node.input.info.size
            repeat = (
                f", repeating every {size / share:,.0f} rows of the mix" if size and share else ""
            )
            lines.append(f"mix: {name} has {share:.2%}{when}{repeat}")
        return lines

    # Weights and sources may change at a resume, so they are in the history and not in the order.

    def fixed_order(self) -> str:
        return f"mix(seed={self.schedule.seed})"

    @cached_property
    def _sources(self) -> dict[str, list[str]]:
        identities = (
            [own for n in node.walk() if (own := n.fingerprint())] for node in self.inputs
        )
        return dict(zip(self.labels, identities, strict=True))

    def save_history(self) -> Any:
        return {
            "sources": self._sources,
            "lanes": self.info.lanes,
            "history": self.schedule.history(),
        }

    def restore_history(self, saved: Any, position: int | None, replayed: bool) -> Node:
        for name, was in saved["sources"].items():
            if (now := self._sources.get(name, ["missing"])) != was:
                raise ValueError(
                    f"the state is from other data or another order: mix's source {name!r} was "
                    f"{' -> '.join(was)} and is now {' -> '.join(now)}. Give new data a new "
                    "name, and a source that is no longer wanted the weight 0"
                )
        if not (self.info.indexed or replayed):  # each source's cursor says where it is
            return self
        history, schedule = saved["history"], None
        if history[-1][1] != self.schedule.weights:
            if position is None:
                raise ValueError(
                    f"the weights of the mix at {self.site} have changed, but the state does not "
                    "say how far all ranks had come in it. Load the list of every rank's state, "
                    "and keep to maps between the mix and sharding_filter"
                )
            history = [*history, [position, self.schedule.weights]]
        for since, weights in history:
            schedule = Schedule(weights, self.schedule.seed, saved["lanes"], since, schedule)
        return replace(self, schedule=schedule or self.schedule)


def _ordinals(which: Ints) -> Ints:
    """How many earlier entries equal each."""
    return part_order(which) - offsets_of(np.bincount(which))[which]


def build_mix(nodes: Mapping[Hashable, Node], weights: Any, seed: int) -> Mix:
    named = {str(name): node for name, node in nodes.items()}
    if not named or len(named) < len(nodes):
        raise ValueError(f"mix needs some pipes, with distinct names; got {list(nodes)}")
    indexed = all(node.info.indexed for node in named.values())
    lanes = max(node.info.lanes for node in named.values()) if indexed else 1
    schedule = Schedule(parse_weights(weights, list(named)), integer(seed, "mix(seed)"), lanes)
    inputs = (named[name] for name in schedule.names)
    return Mix(tuple(n if n.info.size == ENDLESS else Cycle((n,), None) for n in inputs), schedule)
