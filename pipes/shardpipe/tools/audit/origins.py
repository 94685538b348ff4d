"""Adding to each output the files and rows that it was made of."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from shardpipe.core.block import Block, Ragged
from shardpipe.core.node import Node, stage
from shardpipe.core.protocols import Context, Positions, Reading, RowStage, positions
from shardpipe.plan.changes import shared_order
from shardpipe.plan.directives import SkipErrors
from shardpipe.plan.resume import restore_position, save_position
from shardpipe.plan.sharding import ShardingFilter
from shardpipe.stages.combine import Zip
from shardpipe.stages.expand import leaves_of
from shardpipe.stages.order import Slice
from shardpipe.stages.origin import WithOrigin, attach_origins
from shardpipe.state.history import find_phase
from shardpipe.tools.audit.trace import branches, label_of


@stage
class Traced(RowStage):
    """Origins from positions, so that no stage sees them and a pack names all its documents."""

    reads_positions = True

    def apply(self, blocks: Sequence[Block], context: Context) -> Block:
        return _attached(blocks[0], _origins(self.input, context.at, ""))


def _origins(node: Node, at: Positions, label: str) -> list[Any]:
    """For each output a dict, or lists of them nested as its batches and packs are."""
    if isinstance(node, Reading):
        return node.origins(at.positions, label)
    found: list[Any] = [[] for _ in at.positions]
    for number, own, owners, grouped in branches(node, at):
        inner = _origins(node.inputs[number], own, label_of(node, number, label))
        for owner, origin in zip(owners(np.arange(len(inner))).tolist(), inner, strict=True):
            if grouped or isinstance(node, Zip):
                found[owner].append(origin)
            else:
                found[owner] = origin
    return found


def step_origins(plan: Node, step: int, epoch: int) -> list[dict[str, Any]]:
    """The distinct rows in one step of all ranks. `plan` is bound, and has its history."""
    order = shared_order(plan)
    if not plan.info.indexed or order.info.ranks > 1:
        raise TypeError(
            "origins(step) needs an indexed pipe, with only maps and batch after "
            "sharding_filter(); in another, use with_origin() and pack(keep=)"
        )
    if step >= (plan.info.spread[1] or 0):
        raise IndexError(f"step {step} is past the end of the epoch")
    at = positions(_find_start(plan, step), _find_start(plan, step + 1), epoch)
    found = leaves_of(_origins(order, at, ""))
    return list({tuple(origin.values()): origin for origin in found}.values())


def _find_start(plan: Node, step: int) -> int:
    if phase := find_phase(plan, step):
        if phase.size % plan.info.ranks:  # it is from a job with other ranks
            return phase.position + (step - phase.step) * phase.size
        plan, step = restore_position(plan, phase.position), step - phase.step
    if (position := save_position(plan, step)) is None:
        raise TypeError("this pipe's steps are not runs of one order that the ranks share")
    return position


def _attached(block: Block, origins: list[Any]) -> Block:
    """As `with_origin` before the batch stages would have it."""
    if isinstance(block, Ragged) and not block.stacked:
        lists = zip(origins, np.diff(block.offsets), strict=True)
        if all(isinstance(own, list) and len(own) == count for own, count in lists):
            flat = [origin for own in origins for origin in own]
            return Ragged(_attached(block.values, flat), block.offsets)
    names = "source", "file", "row"
    return attach_origins(block, [{name: _part(own, name) for name in names} for own in origins])


def _part(origin: Any, name: str) -> Any:
    return origin[name] if isinstance(origin, dict) else [_part(own, name) for own in origin]


def with_origins(plan: Node) -> Node:
    holed = any(isinstance(node, SkipErrors) or node.traits.leaves_holes for node in plan.walk())
    if plan.info.indexed and not holed:
        return Traced((plan,))
    return _below_batches(plan)


def _below_batches(node: Node) -> Node:
    below = node
    while below.traits.one_to_one or isinstance(below, Slice | ShardingFilter):
        below = below.input
    if below.traits.kind == "batch":
        return node.on(_below_batches(node.input))
    return WithOrigin((node,))
