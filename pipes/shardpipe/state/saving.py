"""What a session saves, and where it goes on from what one rank or all have saved."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, Any

from torch.utils.data import get_worker_info

from shardpipe.core.protocols import Choice
from shardpipe.execution.run import Pass
from shardpipe.integrations.callers import saver
from shardpipe.integrations.gather import gathered, may_differ, own_part
from shardpipe.integrations.guard import guarded
from shardpipe.plan.bind import Binding
from shardpipe.plan.split import shares_of
from shardpipe.plan.topology import NESTED
from shardpipe.state import format as state
from shardpipe.state.format import Record, ResumePoint
from shardpipe.state.iterables import iterables_of
from shardpipe.state.resize import is_shared, resize

if TYPE_CHECKING:
    from shardpipe.session import Session


def save(session: Session, *, linger: bool) -> dict[str, Any]:
    """With `linger`, a pass that has ended gives its end, and not the next epoch's start."""
    if session._epochs.left_to_workers:
        raise RuntimeError(
            "a DataLoader's workers are running this pipe, so this copy has no position. Use "
            "pipe.loader(num_workers=...), or torchdata's StatefulDataLoader and save its state"
        )
    run = session._epochs.latest
    return state_at(session, run if run and (linger or not run.ended) else None)


def state_at(session: Session, run: Pass | None) -> dict[str, Any]:
    """The state in this pass, or else at the start of the coming one."""
    # An inner pipe's state is part of the outer one's; a worker's, of its loader's.
    inner = NESTED.get() or get_worker_info() is not None
    plan, caller = session.plan, None if inner else saver()
    record = _record(session, None if caller and caller.epoch_over else run)
    if caller and caller.counts_steps and not plan.info.indexed:
        with suppress(TypeError):
            record["length"] = session.length()
    if caller and caller.together and may_differ(plan):
        shares = shares_of(session.bound())
        record = gathered(record, shares[0] if shares else None, _progress(session), caller.group)
    elif not (caller or inner or is_shared(plan)) and (own := session._ranks().share).total > 1:
        return state.dump(record, own)
    with suppress(ValueError):  # where no rank can be told, no ranks save together
        if not NESTED.get() and session._ranks().share.total > 1:
            return guarded(state.dump(record), is_shared(plan))
    return state.dump(record)


def _progress(session: Session) -> int | None:
    """The outputs of the latest pass; None if no pass has begun since it was built or loaded."""
    done, run = session._epochs.delivered, session._epochs.latest
    return done if done is None else done + run.used if run else 0


def _record(session: Session, run: Pass | None) -> Record:
    plan, iterables = session.plan, iterables_of(session.plan)
    place = run.place() if run else session._epochs.peek()
    if not run and place.steps and place.layout is None:
        place = Pass(plan, place, session._ranks, None).place()
    record = state.record_of(place, session.order)
    if content := session.content.save():
        record["content"] = content
    if any(node.stateful for node in iterables):
        starts = run.iterables if run else [node.before(place.epoch) for node in iterables]
        record["iterables"] = [packed() for packed in starts]
        if any(
            isinstance(node, Choice) and not node.traits.repeats for node in plan.walk()
        ):  # a resume may pass some over
            record["iterables_after"] = [node.after(place.epoch) for node in iterables]
    return record


def load(session: Session, saved: Any) -> ResumePoint:
    listed = isinstance(saved, list | tuple) and len(saved) > 0
    records = list(map(state.load, saved if listed else [saved]))
    if "shards" in records[0]:
        listed, records = True, records[0]["shards"]
    elif "ranks" in records[0]:
        listed, records = False, [own_part(records[0], session._ranks().share)]
    place = _place(session, [state.parse(record, session.order) for record in records], listed)
    session.saved_length = records[0].get("length")
    own = records[session._ranks().share.id % len(records) if listed else 0]
    session.content.check(own.get("content", {}))
    iterables = iterables_of(session.plan)
    for node in iterables:
        node.restored.clear()
    for epoch, name in enumerate(("iterables", "iterables_after"), place.epoch):
        for node, kept in zip(iterables, own.get(name, ()), strict=False):
            node.restored[epoch] = kept
    return place


def _place(session: Session, places: list[ResumePoint], listed: bool) -> ResumePoint:
    alike = all(place == places[0] for place in places)
    if alike and not places[0].memos and (not listed or session.plan.info.indexed):
        return places[0]
    binding = Binding(session.plan, session._ranks, None)
    shares = shares_of(binding.plan)
    try:
        if not alike and [share.total for share in shares[:1]] != [len(places)]:
            raise ValueError(f"these {len(places)} states resume only on {len(places)} ranks")
        place = places[0 if alike else shares[0].id]
        state.restore_histories(binding.plan, place)
        if listed and place.begun:
            state.check_layout(place.layout or [], binding.plan, elastic=not place.steps)
    except ValueError:
        if is_shared(binding.plan) or not shares:
            raise
        return resize(binding.plan, places, evened=binding.lockstep is not None)
    return place
