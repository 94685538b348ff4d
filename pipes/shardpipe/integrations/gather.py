"""States that differ by rank, made safe for checkpoints that keep one value under each key."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, NamedTuple

import torch.distributed as dist

from shardpipe.core.node import Node
from shardpipe.plan.sharding import ShardSpec
from shardpipe.state.agreement import rank_filters
from shardpipe.state.format import Record
from shardpipe.state.resize import is_shared


def may_differ(plan: Node) -> bool:
    """Whether ranks could have different states: all but those that keep step in one order."""
    filters = rank_filters(plan)
    return not (filters and is_shared(plan)) or any(node.uneven == "allow" for node in filters)


def gathered(record: Record, share: ShardSpec | None, progress: int | None, group: Any) -> Record:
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
        shards = [_agreed(replicas[ShardSpec(share.total, id)]) for id in range(share.total)]
        if all(shards) and len(replicas) == share.total:
            return {"shards": shards}
    return {"ranks": records}


class _Rank(NamedTuple):
    record: Record
    share: ShardSpec | None
    progress: int | None


def _agreed(replicas: list[_Rank]) -> Record | None:
    """The place of one shard. In a pipeline-parallel job, only some of its replicas read."""
    readers = [rank for rank in replicas if rank.progress is not None] or replicas
    # Records may differ at one step, in how far each replica has read ahead.
    steps = {(rank.record["epoch"], rank.progress) for rank in readers}
    return readers[0].record if len(steps) == 1 else None


def own_part(record: Record, rank: ShardSpec) -> Record:
    """This rank's record, out of those of ranks that did not split one order."""
    if len(records := record["ranks"]) != rank.total:
        raise ValueError(
            f"this state holds the places of {len(records)} ranks that each read their own data, "
            f"so it resumes only on {len(records)} ranks, not {rank.total}"
        )
    return records[rank.id]  # type: ignore[no-any-return]
