"""Running one rank's plan with no other rank there."""

from __future__ import annotations

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import replace

from shardpipe.core.chunk import Chunk
from shardpipe.core.node import Node, rewrite
from shardpipe.execution.run import Pass
from shardpipe.plan.bind import Binding
from shardpipe.plan.sharding import ByHand, ShardingFilter, ShardSpec
from shardpipe.plan.topology import Ranks, nested


def simulate_rank(share: ShardSpec) -> Callable[[], Ranks]:
    return lambda: Ranks(share, "the command line", accelerate=False)


def on_rank(plan: Node, share: ShardSpec) -> Node:
    """The plan with this rank in the place of any that it was given or would find."""

    def change(node: Node) -> Node:
        if not isinstance(node, ShardingFilter):
            return node
        # A split by hand may leave the ranks uneven, and must go on doing so.
        by_hand = node.splits_ranks and node.by_hand.groups
        uneven = node.uneven or ("allow" if by_hand else None)
        given = share if node.splits_ranks else None
        return replace(node, given=given, uneven=uneven, peers=None, by_hand=ByHand())

    return rewrite(plan, change)


def alone(plan: Node, ranks: Callable[[], Ranks]) -> tuple[Node, str | None]:
    """A plan that never asks the other ranks where a stream ends, and the `uneven` that did."""
    lockstep = Binding(plan, ranks, None).lockstep
    if not lockstep or lockstep.ranks == 1:
        return plan, None
    asking = lockstep.filter

    def change(node: Node) -> Node:
        same = isinstance(node, ShardingFilter) and node.site == asking.site and node.uneven
        return replace(node, uneven="allow") if same else node  # type: ignore[call-arg]

    return rewrite(plan, change), asking.uneven


def first_chunks(run: Pass, steps: int | None, share: bool = True) -> Generator[Chunk, None, None]:
    """The chunks that hold a pass's first `steps` outputs; the last may hold more."""
    call, count = nested(), 0
    with closing(run.chunks(share)) as chunks:
        while (steps is None or count < steps) and (chunk := call(next, chunks, None)):
            count += len(chunk)
            yield chunk
