"""States that differ by rank, made safe for checkpoints that keep one value under each key."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

from shardpipe.node import Node
from shardpipe.runtime.agreement import rank_filters
from shardpipe.runtime.state import Record
from shardpipe.stages.sharding import ShardingFilter, Share


def shared(plan: Node) -> bool:
    """Whether ranks that have taken the same steps have the same state."""
    while not plan.indexed:
        if isinstance(plan, ShardingFilter):
            if plan.splits_ranks:
                return True
        elif not plan.keeps_order:
            return False
        plan = plan.input
    return True


def may_differ(plan: Node) -> bool:
    """Whether ranks could have different states: all but those that keep step in one order."""
    filters = rank_filters(plan)
    return not (filters and shared(plan)) or any(node.uneven == "allow" for node in filters)


def gathered(record: Record, share: Share | None, group: Any) -> Record:
    """One record for all the ranks, which must call this together."""
    if not (dist.is_available() and dist.is_initialized()):
        return record
    # The default group, where it will do: the other may be busy with a save in the background.
    if dist.get_world_size(group) == dist.get_world_size():
        group = None
    pairs: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(pairs, (share, record), group)
    shards, records = dict(pairs), [record for _, record in pairs]
    if all(each == record for each in records):
        return record
    one_order = all(each["order"] == record["order"] for each in records)
    if share and share.total > 1 and one_order:
        wanted = [Share(share.total, number) for number in range(share.total)]
        if shards.keys() == set(wanted):
            return {"shards": [shards[each] for each in wanted]}
    return {"ranks": records}


def own_part(record: Record, rank: Share) -> Record:
    """This rank's record, out of those of ranks that did not split one order."""
    if len(records := record["ranks"]) != rank.total:
        raise ValueError(
            f"this state holds the places of {len(records)} ranks that each read their own data, "
            f"so it resumes only on {len(records)} ranks, not {rank.total}"
        )
    return records[rank.id]  # type: ignore[no-any-return]
