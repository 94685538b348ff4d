"""The facts that follow from a plan. Each node's are worked out once, from its inputs'."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import torch

if TYPE_CHECKING:
    from shardpipe.core.node import Node

# So large that no stage's arithmetic makes it look finite. A size of None is unknown.
ENDLESS = 2**1000
Size: TypeAlias = int | None


class PlanInfo(NamedTuple):
    indexed: bool = True  # every output can be computed from its position
    size: Size = 0  # the outputs on this rank
    settled: bool = True  # `size` is final, and does not wait for the ranks to be found
    rows_per_output: int = 1  # about how many source rows make one output
    batch_axes: int = 0  # that `collate` has put in front of a sample's
    lanes: int = 1  # outputs this far apart are cheap to read one after another
    device: torch.device | None = None  # the accelerator on which `locate` should compute

    ranks: int = 1  # the number of shards that it is one of
    shard_id: int = 0  # tells the shards and workers apart
    spread: tuple[Size, Size] = (0, 0)  # the fewest and the most outputs on any rank
    strict: bool = False  # the ranks must take equally many steps
    even: bool = True  # they are sure to

    # Batches and shards regroup one global order. While only order-keeping nodes follow them,
    # progress is a position in that order, which holds for any ranks and batch size.
    regrouped: bool = False
    extent: int = 0  # the length of the global order
    behind: int = 0  # the outputs that the position which it resumed from stands for

    @property
    def finite(self) -> bool:
        """Whether it is indexed and ends."""
        return self.indexed and self.size not in (None, ENDLESS)


_NO_INPUT = PlanInfo()


class Sizing:
    """A node whose length may differ from its input's."""

    def length(self, *sizes: Size) -> Size:
        """How many outputs inputs of these sizes give. It must not fall when they grow."""
        return sizes[0]


def cap(size: Size) -> Size:
    return ENDLESS if size and size > 2**500 else size


def derive_info(node: Node) -> PlanInfo:
    traits, inputs = node.traits, [source.info for source in node.inputs]
    first = inputs[0] if inputs else _NO_INPUT
    if not isinstance(node, Sizing):
        if traits.one_to_one:
            return first
        size, (least, most) = first.size, first.spread
    else:
        size = least = most = cap(node.length(*(info.size for info in inputs)))
        if any(info.spread != (info.size, info.size) for info in inputs):
            least, most = (cap(node.length(*(i.spread[end] for i in inputs))) for end in (0, 1))
    ranks = max((info.ranks for info in inputs), default=1)
    if least is None or most is None:
        even = ranks == 1 or (not traits.streams and all(info.even for info in inputs))
    else:
        even = least == most
    regrouped = (
        traits.keeps_order and first.regrouped if traits.regroups is None else traits.regroups
    )
    return PlanInfo(
        indexed=not traits.streams and all(info.indexed for info in inputs),
        size=size,
        settled=all(info.settled for info in inputs),
        rows_per_output=max((info.rows_per_output for info in inputs), default=1),
        batch_axes=max((info.batch_axes for info in inputs), default=0),
        lanes=first.lanes if traits.one_to_one else 1,
        device=first.device if traits.one_to_one or traits.arithmetic else None,
        ranks=ranks,
        shard_id=sum(info.shard_id for info in inputs),
        spread=(least, most),
        strict=any(info.strict for info in inputs),
        even=even,
        regrouped=regrouped,
        extent=first.extent if regrouped else size or 0,
        behind=first.behind if regrouped else 0,
    )
