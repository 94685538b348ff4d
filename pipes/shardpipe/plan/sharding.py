"""What users say about sharding. At the start of a pass it becomes the nodes of `split.py`."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

import numpy as np
from torch.utils.data import get_worker_info

from shardpipe.core.errors import integer
from shardpipe.core.info import PlanInfo
from shardpipe.core.node import INCIDENTAL, TRANSPARENT, Node, Traits, format_call, stage
from shardpipe.core.protocols import Resizable

Uneven: TypeAlias = Literal["drop", "pad", "allow"]


class SHARDING_PRIORITIES(IntEnum):
    """The groups of `apply_sharding`. In the combined shard id the highest varies fastest."""

    DEFAULT = 1
    DISTRIBUTED = 2
    MULTIPROCESSING = 3


DEFAULT, DISTRIBUTED, MULTIPROCESSING = SHARDING_PRIORITIES


class ShardSpec(NamedTuple):
    """Part `id` of `total`."""

    total: int
    id: int

    def within(self, outer: ShardSpec) -> ShardSpec:
        return ShardSpec(outer.total * self.total, outer.id * self.total + self.id)


WHOLE = ShardSpec(1, 0)


@dataclass
class ByHand:
    """What `apply_sharding` has set. It is the one mutable part of a plan, shared by its copies."""

    groups: dict[SHARDING_PRIORITIES, ShardSpec] = field(default_factory=dict)
    in_worker: bool = False  # whether the split of workers may have been set inside each


@stage
class ShardingFilter(Node):
    group: SHARDING_PRIORITIES | None
    given: ShardSpec | None = field(metadata=INCIDENTAL)
    uneven: Uneven | None
    contiguous: bool
    peers: tuple[int, ...] | None = field(default=None, metadata=INCIDENTAL)  # its mesh's ranks
    by_hand: ByHand = field(default_factory=ByHand, metadata=INCIDENTAL)

    traits = Traits("select")

    def __post_init__(self) -> None:
        if self.uneven not in (None, *get_args(Uneven)):
            raise ValueError(f'uneven must be "drop", "pad" or "allow", got {self.uneven!r}')
        if not self.splits_ranks and (self.given or self.contiguous or self.uneven):
            raise ValueError(
                "a MULTIPROCESSING filter takes its place from the DataLoader's workers; give "
                "mesh, rank, world_size, uneven and contiguous to the filter for ranks"
            )
        for node in self.input.walk():
            if isinstance(node, ShardingFilter) and node.splits_ranks == self.splits_ranks:
                raise ValueError(
                    f"the pipe is already split by the sharding_filter at {node.site}; "
                    "a second one for the same group would lose rows, so remove one"
                )
        if self.contiguous and not self.input.info.indexed:
            raise ValueError("contiguous=True needs an indexed pipe; shard before streamed stages")

    @property
    def splits_ranks(self) -> bool:
        return self.group != MULTIPROCESSING

    def describe(self) -> str:
        group = [self.group.name] if self.group else []
        return format_call(
            "sharding_filter", *group, uneven=self.uneven, contiguous=self.contiguous
        )

    def derive(self, info: PlanInfo) -> PlanInfo:
        return info._replace(settled=False)


@stage
class Unsharded(Node):
    """Says that every rank is meant to get all rows."""

    traits = TRANSPARENT


class FileStream(Resizable):
    """The rows of the files that its input lists. It is split by splitting that list."""


def rank_filters(plan: Node) -> list[ShardingFilter]:
    return [node for node in plan.walk() if isinstance(node, ShardingFilter) and node.splits_ranks]


def leads_to_files(node: Node) -> bool:
    """Whether a split or a shuffle of its outputs can be passed on towards a `FileStream`."""
    passes = node.traits.one_to_one or node.traits.divisible
    return passes and (isinstance(node, FileStream) or any(map(leads_to_files, node.inputs)))


def split_early(split: ShardingFilter) -> Node:
    """The plan with this filter moved up to any list of files, so that a rank reads its own."""
    if not leads_to_files(node := split.input):
        return split
    return node.on(*(split_early(split.on(source)) for source in node.inputs))


def group_of(value: Any) -> SHARDING_PRIORITIES:
    """Ours for ours, torch's or a plain number."""
    if value not in tuple(SHARDING_PRIORITIES):
        raise ValueError(f"a sharding group is a member of sp.SHARDING_PRIORITIES, got {value!r}")
    return SHARDING_PRIORITIES(value)


def share_of(total: Any, id: Any, total_name: str, id_name: str) -> ShardSpec:
    share = ShardSpec(integer(total, total_name, 1), integer(id, id_name))
    if not 0 <= share.id < share.total:
        raise ValueError(f"{id_name} must be in range({total}) with {total_name}={total}, got {id}")
    return share


def given_share(mesh: Any, rank: int | None, world_size: int | None) -> ShardSpec | None:
    """The rank that a stage's arguments name, if they do."""
    if mesh is not None:
        if rank is not None or world_size is not None:
            raise ValueError("pass either mesh, or rank and world_size, but not both")
        if not hasattr(mesh, "get_local_rank"):
            raise TypeError(f"mesh must be a DeviceMesh, got {mesh!r}")
        if (coordinate := mesh.get_coordinate()) is None:
            raise ValueError(f"this process is not in {mesh!r}")
        rank, world_size = int(np.ravel_multi_index(coordinate, mesh.shape)), mesh.size()
    if rank is None and world_size is None:
        return None
    if rank is None or world_size is None:
        raise ValueError(f"pass rank and world_size together, got {rank=} and {world_size=}")
    return share_of(world_size, rank, "world_size", "rank")


def apply_sharding(plan: Node, total: int, id: int, group: Any) -> None:
    share, group = share_of(total, id, "num_of_instances", "instance_id"), group_of(group)
    cells = [node.by_hand for node in plan.walk() if isinstance(node, ShardingFilter)]
    if not cells:
        raise ValueError("apply_sharding needs a pipe with a sharding_filter(); add one")
    for cell in cells:
        if any((other == DEFAULT) != (group == DEFAULT) for other in cell.groups):
            raise RuntimeError(
                f"cannot set {group.name} beside {', '.join(other.name for other in cell.groups)}: "
                "DEFAULT does not mix with other groups; use DISTRIBUTED and MULTIPROCESSING"
            )
    for cell in cells:
        cell.groups[group] = share
        if group != DISTRIBUTED:
            cell.in_worker = get_worker_info() is not None
