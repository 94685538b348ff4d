"""Keeping torch.distributed.checkpoint from saving one rank's place for ranks that differ.

It takes the values under one key for replicas. But it asks a value that has the method below how
it is to be written, on each rank that has it and however it was passed, and shares what is raised.

That is its only hook for a dict from `state_dict()`, so the place is a subclass of `str`. The rest
of this module has pickle and PyYAML store that subclass as plain text.
"""

from __future__ import annotations

import codecs
import hashlib
import json
import sys
from typing import Any

import torch.distributed as dist
from torch.utils.data import get_worker_info

from shardpipe.integrations.callers import DCP, called_from, locals_of
from shardpipe.state import agreement


class Guarded(str):
    """The text of a place that is meant to be the same on every rank."""

    since: float  # when this job began; a save may run in a younger process
    where: str
    one_order: bool  # whether the ranks split one order

    def __create_write_items__(self, key: str, _: object) -> list[Any]:
        from torch.distributed.checkpoint.metadata import MetadataIndex
        from torch.distributed.checkpoint.planner import WriteItem, WriteItemType

        call = locals_of(f"{DCP}.state_dict_saver", "_save_state_dict")
        if call and not call["no_dist"] and call.get("use_collectives", True):
            self._compare(key, call["process_group"], call["storage_writer"])
        return [WriteItem(MetadataIndex(key), WriteItemType.BYTE_IO)]

    def _compare(self, key: str, group: Any, writer: Any) -> None:
        checkpoint = str(getattr(writer, "checkpoint_id", None))
        name = agreement.numbered(key, checkpoint, group and group.group_name)
        place = json.loads(self, object_hook=_without_sources if self.one_order else None)
        place.pop("content", None)  # which a rank whose store fails leaves out
        mine = [self.where, hashlib.sha256(repr(place).encode()).hexdigest()]
        rank, theirs = agreement.first_post(name, mine, group, self.since)
        if theirs != mine:
            raise ValueError(
                f"the checkpoint would keep one value of {key!r}, and the ranks' differ: rank "
                f"{dist.get_rank()} is at {mine[0]} and rank {rank} at {theirs[0]}. Save when all "
                "have taken the same steps. If they need not, pass the pipe or its loader() "
                'itself, with uneven="allow" or unsharded()'
            )

    def __deepcopy__(self, memo: dict[int, Any]) -> Guarded:
        return self

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """It stays guarded on its way to a save, and is stored as plain text."""
        travels = get_worker_info() or called_from(DCP, "torchdata")
        if travels and not called_from("torch.serialization"):
            return Guarded, (str(self),), vars(self)
        # Not `str`: this is the one maker of text that torch.load(weights_only=True) calls.
        return codecs.encode, (codecs.encode(self, "rot13"), "rot13")


def _without_sources(part: dict[str, Any]) -> dict[str, Any] | None:
    """An iterable that gives all ranks one order may still save seeds that differ."""
    return None if list(part) in (["json"], ["torch"]) else part


def guard(state: dict[str, Any], one_order: bool) -> dict[str, Any]:
    if yaml := sys.modules.get("yaml.representer"):  # or it writes what `safe_load` cannot read
        for kind in (yaml.SafeRepresenter, yaml.Representer):
            kind.add_representer(Guarded, lambda dumper, text: dumper.represent_str(str(text)))
    place = Guarded(state["place"])
    place.since, place.one_order = agreement.STARTED, one_order
    place.where = f"epoch {state['epoch']}, position {state['position']}"
    return {**state, "place": place}
