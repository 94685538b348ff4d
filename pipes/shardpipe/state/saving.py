"""The record of a place in a plan, and where to go on from one rank's record or all ranks'."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from shardpipe.core.info import ENDLESS
from shardpipe.core.node import Node
from shardpipe.core.protocols import Choice, Remembering, positions
from shardpipe.plan.bind import Binding
from shardpipe.plan.split import shares_of
from shardpipe.plan.topology import Ranks
from shardpipe.state import format as state
from shardpipe.state.format import Record, ResumePoint
from shardpipe.state.history import Follow, find_position, restore_histories, save_histories
from shardpipe.state.iterables import iterables_of
from shardpipe.state.resize import is_shared, resize


def save_iterables(plan: Node, epoch: int, starts: Sequence[Callable[[], Any]] | None) -> Record:
    """The own states of users' iterables. `starts` are those from before a running pass."""
    iterables = iterables_of(plan)
    if not any(each.stateful for each in iterables):
        return {}
    starts = starts or [each.before(epoch) for each in iterables]
    record = {"iterables": [start() for start in starts]}
    # A resume may pass over the inputs that a choice has finished.
    if any(isinstance(node, Choice) and not node.traits.repeats for node in plan.walk()):
        record["iterables_after"] = [each.after(epoch) for each in iterables]
    return record


def restore_iterables(plan: Node, epoch: int, record: Record) -> None:
    iterables = iterables_of(plan)
    for each in iterables:
        each.restored.clear()
    for begins, name in enumerate(("iterables", "iterables_after"), epoch):
        for each, saved in zip(iterables, record.get(name, ()), strict=False):
            each.restored[begins] = saved


def read_records(saved: Any, ranks: Callable[[], Ranks]) -> tuple[list[Record], bool]:
    """The records in a state or a list of states, and whether there is one for each shard."""
    listed = isinstance(saved, list | tuple) and len(saved) > 0
    records = list(map(state.load, saved if listed else [saved]))
    if "shards" in records[0]:
        return records[0]["shards"], True
    if "ranks" not in records[0]:
        return records, listed
    records, rank = records[0]["ranks"], ranks().share
    if len(records) != rank.total:
        raise ValueError(
            f"this state holds the places of {len(records)} ranks that each read their own data, "
            f"so it resumes only on {len(records)} ranks, not {rank.total}"
        )
    return [records[rank.id]], False


def choose_place(
    plan: Node, ranks: Callable[[], Ranks], places: list[ResumePoint], listed: bool, follow: Follow
) -> ResumePoint:
    """This rank's saved place, or else one made of them all for another number of ranks."""
    alike = all(place == places[0] for place in places)
    bare = not places[0].memos and "lengths" not in places[0].history
    if alike and bare and (not listed or plan.info.indexed):
        return places[0]
    binding = Binding(plan, ranks, None)
    shares = shares_of(binding.plan)
    try:
        if not alike and [share.total for share in shares[:1]] != [len(places)]:
            raise ValueError(f"these {len(places)} states resume only on {len(places)} ranks")
        place = places[0 if alike else shares[0].id]
        place = _settle(binding.plan, place, follow)
        if listed and place.begun:
            state.check_layout(place.layout or [], binding.plan, elastic=not place.steps)
    except ValueError:
        if is_shared(binding.plan) or not shares:
            raise
        return resize(binding.plan, places, evened=binding.lockstep is not None)
    return place


def _settle(plan: Node, place: ResumePoint, follow: Follow) -> ResumePoint:
    """The place, checked. A mix changes only after the rows that a pack or a buffer holds."""
    try:
        restore_histories(plan, place)
    except ValueError as refusal:
        mixes = [node for node in plan.walk() if isinstance(node, Remembering)]
        unchanged = restore_histories(plan, place, dict.fromkeys(mixes, ENDLESS))
        try:
            mix, frontier = find_position(unchanged, place, follow)
        except TypeError:
            raise refusal from None
        if not isinstance(mix, Remembering):
            raise
        changed = restore_histories(plan, place, dict.fromkeys(mixes, frontier))
        mix, first = find_position(changed, place)
        if isinstance(mix, Choice) and first < frontier:  # it raises for a source that has left
            mix.choose(positions(first, frontier, place.epoch))
        return replace(place, memos=save_histories(changed, place).memos)
    return place
