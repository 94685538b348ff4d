"""What a state keeps of a mix, and the mix that goes on from it with other weights or sources."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from shardpipe.core.info import ENDLESS
from shardpipe.core.node import Node
from shardpipe.core.protocols import Reach
from shardpipe.plan.changes import Lengths, check_recut, end_lengths, find_old_length
from shardpipe.stages.mixing.schedule import Schedule, Version, rows_between
from shardpipe.stages.packing.recut import find_rounds, make_versions
from shardpipe.stages.packing.spans import Spans


class Memo(NamedTuple):
    """By name, for every source that the run has had. Format 1 has the first three fields."""

    sources: dict[str, list[str]]  # the fingerprints of its stages
    lanes: int
    history: list[list[Any]]  # a position, and the weights and any caps that hold from there
    shuffles: int  # in the first sources: the key of a later shuffle depends on their number
    max_epochs: Mapping[str, float] = {}
    lengths: Mapping[str, Lengths] = {}
    rounds: Mapping[str, list[int]] = {}  # what `find_rounds` gives

    @staticmethod
    def of(sources: Mapping[str, Node], schedule: Schedule, epochs: Mapping[str, float]) -> Memo:
        stages = {
            name: [own for each in node.walk() if (own := each.fingerprint())]
            for name, node in sources.items()
        }
        rounds = {name: list(find_rounds(node)) for name, node in sources.items()}
        saved = {"sources": stages, "lanes": schedule.lanes, "history": schedule.history()}
        return Memo.parse(saved | {"max_epochs": epochs, "rounds": rounds})

    @staticmethod
    def parse(saved: dict[str, Any]) -> Memo:
        stages = (own for source in saved["sources"].values() for own in source)
        first: dict[str, Any] = {"shuffles": sum(own.startswith("shuffle(") for own in stages)}
        return Memo(**first | saved)


def count_caps(max_epochs: Mapping[str, float], sources: Mapping[str, Node]) -> dict[str, int]:
    rounds = {name: find_rounds(sources[name]) for name in max_epochs}
    return {k: max(round(max_epochs[k] * size) + shift, 0) for k, (size, shift) in rounds.items()}


def resume(
    past: Memo, now: Memo, sources: Mapping[str, Node], fresh: Schedule, reach: Reach, site: str
) -> tuple[Schedule, dict[Version, Node], Memo]:
    """The schedule, inputs and memo of a mix that was built with `sources` and `fresh`."""
    indexed = all(node.info.indexed for node in sources.values())
    found = {k: _find_change(k, node, past, now, reach, indexed) for k, node in sources.items()}
    old_lengths = {name: length for name, length in found.items() if length}
    memo = past._replace(
        sources=past.sources | now.sources,
        max_epochs=now.max_epochs,
        rounds={**past.rounds, **now.rounds},
    )
    if not (indexed or reach.replayed):  # each source's cursor says where it is
        inputs = {(name, 0): node for name, node in sources.items()}
        return fresh, inputs, memo._replace(history=now.history)

    history, lengths, position = past.history, past.lengths, reach.position
    changed = old_lengths or (history[-1][1], past.max_epochs) != (fresh.weights, now.max_epochs)
    changed = changed and position != ENDLESS
    if changed and position is None:
        raise ValueError(
            f"the weights or sources of the mix at {site} have changed, but the state does not say "
            "how far all ranks had come in it. If a stream follows sharding_filter(), load the "
            "list of every rank's state. Otherwise resume with the mix as it was"
        )
    if changed and position is not None:
        history = [era for era in history if era[0] < position]
        names = sorted({*lengths, *old_lengths})
        lengths = {k: end_lengths(lengths.get(k, []), position, old_lengths.get(k)) for k in names}

    def follow(earlier: Schedule | None, since: int, weights: Any, caps: Any = None) -> Schedule:
        changes = {k: sum(until <= since for until, _ in own) for k, own in lengths.items()}
        return Schedule(weights, fresh.seed, past.lanes, caps or {}, since, earlier, changes)

    schedule = None
    for era in history:
        schedule = follow(schedule, *era)
    if changed and reach.replayed and schedule and schedule.size <= (position or 0):
        raise ValueError(
            f"the mix at {site} has ended, and a later stage holds its last rows, so it cannot "
            "change. Resume with the mix as it was"
        )
    inputs = {}
    for name, node in sources.items():
        versions = [node]
        if schedule and (own := lengths.get(name)):
            used = [_find_drawn(schedule, until, (name, n)) for n, (until, _) in enumerate(own)]
            versions = make_versions(node, [length for _, length in own], used, reach.epoch)
        inputs |= {(name, number): version for number, version in enumerate(versions)}
    latest = {name: node for (name, _), node in inputs.items()}
    if changed or not schedule:
        schedule = follow(
            schedule, position or 0, fresh.weights, count_caps(now.max_epochs, latest)
        )
    rounds = {**memo.rounds, **{name: list(find_rounds(node)) for name, node in latest.items()}}
    return (
        schedule,
        inputs,
        memo._replace(history=schedule.history(), lengths=lengths, rounds=rounds),
    )


def _find_change(
    name: str, node: Node, past: Memo, now: Memo, reach: Reach, indexed: bool
) -> int | None:
    """The source's old pack length, if its order must be cut anew. Any other change is an error."""
    if (was := past.sources.get(name)) in (None, own := now.sources[name]):
        return None
    assert was
    if not (length := find_old_length(node, was, own)):
        raise ValueError(
            f"the state is from other data or another order: mix's source {name!r} was "
            f"{' -> '.join(was)} and is now {' -> '.join(own)}. Build it as it was, and it goes "
            "on where it is. New files can be another source, which must hold none of the old"
        )
    streamed = "another of the mix's sources is streamed" if node.info.indexed > indexed else None
    check_recut(node, length, reach.obstacle or streamed)
    return length if node.info.indexed else None


def _find_drawn(schedule: Schedule, position: int, version: Version) -> Spans:
    counts = schedule.drawn(position).get(version, np.zeros(1, np.int64))
    whole = np.full_like(counts, counts.min())  # the turns that all lanes have had
    return Spans.between(0, int(whole.sum()), rows_between(whole, counts))
