"""States that differ by rank, made safe for checkpoints that keep one value under each key."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, NamedTuple

import torch.distributed as dist

from shardpipe.core.node import Node
from shardpipe.integrations.callers import DCP, LIGHTNING, locals_of
from shardpipe.plan.sharding import ShardSpec, rank_filters
from shardpipe.state.format import Record
from shardpipe.state.resize import is_shared


class Saver(NamedTuple):
    """A library that asks every rank for a state, and keeps only one of them."""

    together: bool  # whether all ranks of `group` are here, and what they give will be saved
    group: Any = None
    epoch_over: bool = False  # whether it is done with the pass, though that has not said so
    counts_steps: bool = False  # whether it resumes by its own count, against the pipe's length


def find_saver() -> Saver | None:
    if locals_of(f"{DCP}.state_dict_loader", "load") is not None:
        return Saver(False)
    if call := locals_of(f"{DCP}.state_dict_saver", "save", "async_save"):
        return Saver(not call.get("no_dist"), call.get("process_group"))
    if locals_of(f"{LIGHTNING}.trainer.connectors.checkpoint_connector", "dump_checkpoint"):
        fit = locals_of(f"{LIGHTNING}.loops.fit_loop", "on_save_checkpoint")
        over = bool(fit and fit["self"].epoch_loop.batch_progress.is_last_batch)
        return Saver(True, None, over, counts_steps=fit is not None)
    return Saver(True) if locals_of("lightning.fabric.fabric", "save") else None


def may_differ(plan: Node) -> bool:
    """Whether ranks could have different states: all but those that keep step in one order."""
    filters = rank_filters(plan)
    return not (filters and is_shared(plan)) or any(node.uneven == "allow" for node in filters)


def gather(record: Record, share: ShardSpec | None, progress: int | None, group: Any) -> Record:
    """One record for all the ranks, which must call this together.

    `progress` counts this rank's outputs, and is None if it has not read.
    """
    if not (dist.is_available() and dist.is_initialized()):
        return record
    # The default group, where it will do: the other may be busy with a save in the background.
    if dist.get_world_size(group) == dist.get_world_size():
        group = None
    ranks: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(ranks, _Rank(record, share, progress), group)
    records = [rank.record for rank in ranks]
    if all(each == record for each in records):
        return record
    if share and share.total > 1 and all(each["order"] == record["order"] for each in records):
        replicas = defaultdict[ShardSpec, list[_Rank]](list)
        for rank in ranks:
            replicas[rank.share].append(rank)
        shards = [_find_agreed(replicas[ShardSpec(share.total, id)]) for id in range(share.total)]
        if all(shards) and len(replicas) == share.total:
            return {"shards": shards}
    return {"ranks": records}


class _Rank(NamedTuple):
    record: Record
    share: ShardSpec | None
    progress: int | None


def _find_agreed(replicas: list[_Rank]) -> Record | None:
    """The place of one shard. In a pipeline-parallel job, only some of its replicas read."""
    readers = [rank for rank in replicas if rank.progress is not None] or replicas
    # Records may differ at one step, in how far each replica has read ahead.
    steps = {(rank.record["epoch"], rank.progress) for rank in readers}
    return readers[0].record if len(steps) == 1 else None
