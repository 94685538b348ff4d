"""Saved state: where a pass starts, and whether a plan is the one that it was saved from."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any, TypeAlias

from shardpipe.core.chunk import Cursor
from shardpipe.core.node import Node, format_call
from shardpipe.core.protocols import Batching
from shardpipe.plan.sharding import ShardSpec
from shardpipe.plan.split import Shard, WorkerShard
from shardpipe.state.revisions import FIRST, LATEST

FORMAT = 2  # adds `history`, and more to a mix's memo
# A place and its order; or a list of those under "shards" or "ranks".
Record: TypeAlias = dict[str, Any]
_KINDS: dict[str, Any] = {
    "epoch": int,
    "position": int,
    "mark": object,
    "steps": int,
    "layout": list,
    "worker": dict | None,
    "memos": list,
    "history": dict,
}
_FIELDS = {"mark": "cursor"}  # where a key's spelling is not its field's


@dataclass(frozen=True)
class ResumePoint:
    """From `position` in an epoch's global order or from `cursor`, `steps` further."""

    epoch: int = 0
    position: int = 0
    cursor: Cursor = None
    steps: int = 0
    layout: list[str] | None = None  # the splits and batches that it holds for; None if unsaved
    worker: dict[str, Any] | None = None  # one worker's `layout`, and its `cursor` from there on
    memos: list[Any] = field(default_factory=list)
    history: dict[str, Any] = field(default_factory=dict)  # see history.py
    revision: int | None = None  # of the orders; None leaves it as it has been in this run
    restored: bool = field(default=False, compare=False)  # whether its epoch is a loaded state's

    @property
    def begun(self) -> bool:
        return bool(self.position or self.steps or self.cursor is not None)


def layout_of(plan: Node, *, elastic: bool) -> list[str]:
    """The splits and batches that give a place its meaning.

    Those at the end of a plan only regroup one order, so that an `elastic` place can ignore them.
    """
    indexed = plan.info.indexed
    while elastic and (
        plan.info.regrouped if indexed else plan.traits.keeps_order and not plan.info.indexed
    ):
        plan = plan.input
    return [
        # Indexed ranks keep step, so one rank's place serves all.
        format_call(
            "sharding_filter", world_size=n.info.ranks, uneven=n.uneven, contiguous=n.contiguous
        )
        if indexed and isinstance(n, Shard)
        else repr(n)
        for n in plan.walk()
        if isinstance(n, Shard | WorkerShard | Batching)
    ]


def check_layout(saved: list[str], plan: Node, *, elastic: bool) -> None:
    listed = ", or load the list of every rank's state"
    if saved != (now := layout_of(plan, elastic=elastic)):
        raise ValueError(
            f"this state holds only for {' -> '.join(saved) or 'an unsplit pipe'}, and the pipe "
            f"now runs {' -> '.join(now) or 'unsplit'}. Resume with those ranks, workers and batch "
            f"sizes{'' if plan.info.indexed else listed}; explain() tells what holds"
        )


def record_of(place: ResumePoint, order: list[str]) -> Record:
    fields = {key: getattr(place, _FIELDS.get(key, key)) for key in _KINDS}
    return {**fields, "layout": place.layout or [], "order": order}


def dump(record: Record, owner: ShardSpec | None = None) -> dict[str, Any]:
    """The record goes in as one string, because checkpoints take dicts and lists apart.

    An `owner` has a key to itself, so that they cannot keep one rank's in the place of another's.
    """
    key = f"place of rank {owner.id} of {owner.total}" if owner else "place"
    return {"format": FORMAT, **_summary(record), key: json.dumps(record, separators=(",", ":"))}


def _summary(record: Record) -> dict[str, int]:
    parts = record.get("shards") or record.get("ranks") or [record]
    epoch, position = min((part["epoch"], part["position"]) for part in parts)
    return {"epoch": epoch, "position": position}


def load(state: Any) -> Record:
    """The record in a state."""
    if not isinstance(state, Mapping) or "format" not in state:
        raise ValueError(f"expected what Pipe.state_dict() returns, got {state!r:.200}")
    if state["format"] not in (1, FORMAT):
        raise ValueError(
            f"the state has format {state['format']!r}, and this shardpipe reads up to {FORMAT}; "
            "upgrade shardpipe"
        )
    try:
        (key,) = (key for key in state if key.startswith("place"))
        summary = _summary(record := json.loads(state[key]))
    except (ValueError, TypeError, KeyError, AttributeError):
        raise ValueError(f"the state is damaged: it needs one place, in {state!r:.200}") from None
    for name, value in summary.items():
        if key == "place" and state.get(name) != value:
            raise ValueError(
                f"the state is damaged, or a mixture of several ranks': its {name!r} is "
                f"{state.get(name)!r}, and {value} in its place"
            )
    return record  # type: ignore[no-any-return]


def parse(record: Record, order: list[str]) -> ResumePoint:
    record = {"history": {}} | record
    for name, kind in {**_KINDS, "order": list}.items():
        value: Any = record.get(name)
        if name not in record or not isinstance(value, kind) or (kind is int and value < 0):
            raise ValueError(f"the state is damaged: its {name!r} is {value!r:.200}")
    for saved, now in zip_longest(record["order"], order, fillvalue="nothing"):
        if saved != now:
            raise ValueError(
                f"the state is from other data or another order: it has {saved} where this pipe "
                f"has {now}. Build the pipe as it was, or start afresh with set_epoch()"
            )
    if (revision := record.get("revision", FIRST)) not in range(LATEST + 1):
        raise ValueError(f"the state's order is of revision {revision!r:.20}; upgrade shardpipe")
    fields = {_FIELDS.get(key, key): record[key] for key in _KINDS}
    return ResumePoint(**fields, revision=revision, restored=True)
