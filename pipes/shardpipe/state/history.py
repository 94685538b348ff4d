"""What has changed in the course of a run. A state keeps it, so that every step can be found again.

A mix keeps its own part, as a memo. The batch sizes and pack lengths are in a place's `history`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import TypeAlias

from shardpipe.core.chunk import Cursor
from shardpipe.core.info import ENDLESS
from shardpipe.core.node import Node, skip_maps
from shardpipe.core.protocols import Reach, Remembering
from shardpipe.plan.changes import (
    Holding,
    Phase,
    Ramping,
    check_recut,
    end_lengths,
    find_cutting,
    find_old_length,
    phases_of,
    shared_order,
    skip_prefixes,
)
from shardpipe.plan.split import reads_shared_order, shares_of
from shardpipe.state.format import Record, ResumePoint, parse
from shardpipe.state.iterables import iterables_of

# A streamed node's cursor, so many outputs after the one given.
Follow: TypeAlias = Callable[[Node, Cursor, int], Cursor]


def parse_place(record: Record, plan: Node, order: list[str]) -> ResumePoint:
    """`parse`, which also takes a state that was saved with another pack length."""
    saved = record.get("order")
    if not isinstance(saved, list) or not (length := find_old_length(plan, saved, order)):
        return parse(record, order)
    place = parse(record, saved)
    if not (place.begun or place.worker):
        return replace(place, history={})
    check_recut(plan, length, _reach(place, 0, False).obstacle)
    lengths = end_lengths(place.history.get("lengths", []), place.position or 1, length)
    return replace(place, history=place.history | {"lengths": lengths})


def _reach(place: ResumePoint, position: int | None, replayed: bool) -> Reach:
    obstacle = None
    if place.worker:
        obstacle = "the state is a DataLoader worker's own, unlike that of pipe.loader()"
    elif place.steps or replayed:
        obstacle = "a later stage reorders or repeats the packs"
    return Reach(place.epoch, position, replayed, obstacle)


def save_histories(plan: Node, place: ResumePoint) -> ResumePoint:
    """The place with the past of a plan that `restore_histories` gave."""

    def memos(node: Node) -> Iterator[object]:
        if isinstance(node, Remembering):
            yield node.save_history()
        else:
            yield from (memo for source in node.inputs for memo in memos(source))

    batches = {"batches": batch.ramps} if (batch := last_batch(plan)) else {}
    return replace(place, memos=list(memos(plan)), history=place.history | batches)


def restore_histories(
    plan: Node, place: ResumePoint, frontiers: Mapping[Node, int] | None = None
) -> Node:
    """The bound plan as it was in each part of the run, and as it is built from the place on.

    `frontiers` has positions that no rank has passed, where the place's own is not the answer.
    """
    memos, order, known = iter(place.memos), shared_order(plan), dict(frontiers or {})
    if plan.info.indexed and not place.steps and not place.worker:
        known.setdefault(order, place.position)
    batch = last_batch(plan)

    def visit(node: Node, replayed: bool) -> Node:
        if isinstance(node, Remembering) and place.memos:
            return node.restore_history(next(memos), _reach(place, known.get(node), replayed))
        if node is order and plan.info.indexed and (lengths := place.history.get("lengths")):
            pack = find_cutting(node)
            assert pack
            return pack.recut(node, lengths, place.epoch)
        replayed = replayed or node.traits.replays or node.traits.repeats
        new = node.on(*(visit(source, replayed) for source in node.inputs))
        return new.with_ramps(ramps) if node is batch and isinstance(new, Ramping) else new

    ramps = batch.ramps if batch else []
    if batch and (saved := place.history.get("batches")):
        earlier = [era for era in saved if era[0] < place.position]
        ramps = saved if saved[-1][1] == ramps[0][1] else [*earlier, [place.position, ramps[0][1]]]
    changed = place.memos or "lengths" in place.history or (batch and ramps != batch.ramps)
    return visit(plan, place.steps > 0) if changed else plan


def last_batch(plan: Node) -> Ramping | None:
    """The batch whose outputs are an indexed plan's steps, if each is a run of the shared order."""
    indexed, plan = plan.info.indexed, skip_prefixes(plan)
    return plan if indexed and isinstance(plan, Ramping) and reads_shared_order(plan) else None


def find_phase(plan: Node, step: int) -> Phase | None:
    """The run of steps of one size that this one is in, if the plan has a `last_batch`."""
    if not (batch := last_batch(plan)):
        return None
    return next(own for own in reversed(phases_of(batch.ramps)) if own.step <= step)


def start_at_phase(plan: Node, place: ResumePoint) -> ResumePoint:
    """Count a seek's steps from the last change of size: earlier sizes may not suit these ranks."""
    if place.steps and not place.position and (phase := find_phase(plan, place.steps)):
        return replace(place, position=phase.position, steps=place.steps - phase.step)
    return place


def find_position(plan: Node, place: ResumePoint, follow: Follow | None = None) -> tuple[Node, int]:
    """The mix or the indexed order that all ranks draw on, and how far they have come in it.

    Rows that a pack or a buffer still holds count only with `follow`. It is a TypeError if the
    place does not tell.
    """
    if place.steps or place.worker:
        raise TypeError("its place is a count of steps, and no position in a shared order")
    node = shared_order(plan) if plan.info.indexed else plan
    cursor: Cursor = place.position if plan.info.indexed else place.cursor
    while not (node := skip_maps(node)).info.indexed:
        shared = node.traits.keeps_order or not shares_of(node)
        if shared and isinstance(node, Remembering):
            return node, cursor[0] if cursor else 0
        if shared and isinstance(node, Holding):
            cursor, held = node.split_cursor(cursor) if cursor else (None, 0)
            if held and follow:
                cursor = _pass_rows(skip_maps(node.input), cursor, held, follow)
        elif not node.traits.shares_cursor:
            raise TypeError(f"{node!r} at {node.site} does not tell how far all ranks have read")
        node = node.input
    if follow and isinstance(node, Holding) and node.traits.replays and node.info.size == ENDLESS:
        return skip_maps(node.input), sum(node.split_cursor(cursor or 0))
    return node, cursor or 0


def _pass_rows(node: Node, cursor: Cursor, count: int, follow: Follow) -> Cursor:
    if node.info.indexed:
        return (cursor or 0) + count
    if isinstance(node, Remembering):  # only its position is wanted
        return [(cursor[0] if cursor else 0) + count]
    if iterables_of(node):
        raise TypeError("an iterable may not bear being run twice")
    return follow(node, cursor, count)
