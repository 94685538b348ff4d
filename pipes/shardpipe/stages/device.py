"""Moving outputs to a device, with the stages that widen them run after the move."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch.utils.data import get_worker_info

from shardpipe.core.block import Block
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import TRANSPARENT, Node, stage
from shardpipe.core.protocols import Applying, Context, OnDevice, RowStage
from shardpipe.core.transfer import DeviceTarget, send_all, staged, with_tensors
from shardpipe.formats.memory import DEVICE_SLICE_BYTES
from shardpipe.plan.directives import Prefetch
from shardpipe.stages.apply import Apply
from shardpipe.stages.batch import Batch
from shardpipe.stages.collate import Collate
from shardpipe.stages.shapes.broadcast import BroadcastMap
from shardpipe.stages.shapes.samples import ShapeStage
from shardpipe.stages.widen import Widen


@stage
class Move(RowStage, OnDevice):
    """Moves the tensors that are not there yet. Python scalars stay what they are."""

    target: DeviceTarget

    traits = TRANSPARENT

    def describe(self) -> str:
        return f"to({str(self.target.given)!r})"

    @cached_property
    def slice_bytes(self) -> int:
        return 0 if self.target.given.type == "cpu" else DEVICE_SLICE_BYTES

    @property
    def releases_gil(self) -> bool:
        return self.target.given.type != "cpu"

    def notes(self, ranks: int) -> list[str]:
        early = [node for node in self.walk() if getattr(node, "target", None) is self.target]
        early = [node for node in early if not isinstance(node, Staging)]
        return [f"move: {self!r} happens before {early[0]!r}"] if len(early) > 1 else []

    def prepare(self) -> None:
        if get_worker_info():
            raise RuntimeError(
                f"{self!r} at {self.site} cannot run in a DataLoader's worker. Iterate the pipe "
                "itself, with prefetch(processes=...) before to() in place of workers"
            )
        self.target.settle()

    def apply(self, blocks: Sequence[Block], context: Context) -> Block:
        return send_all(blocks[0], self.target)  # type: ignore[no-any-return]

    @property
    def output_device(self) -> torch.device:
        return self.target.given


@stage
class Staging(RowStage):
    """Copies large tensors to pinned memory, on the thread that has just gathered them."""

    target: DeviceTarget

    traits = TRANSPARENT
    weighed, releases_gil = False, True

    def apply(self, blocks: Sequence[Block], context: Context) -> Block:
        return with_tensors(partial(staged, device=self.target.device), blocks[0])  # type: ignore[no-any-return]


def moved(node: Node, device: torch.device | str | int) -> Node:
    if isinstance(device, bool) or not isinstance(device, torch.device | str | int):
        raise TypeError(f'to() takes a device such as "cuda", got {device!r}')
    target = DeviceTarget(
        torch.device("cuda", device) if type(device) is int else torch.device(device)
    )
    if target.given.type == "cuda" and (target.given.index or 0) >= torch.cuda.device_count():
        count = torch.cuda.device_count()
        raise RuntimeError(f'to({device!r}): torch finds {count} CUDA devices; use to("cpu")')
    if target.given.type != "cpu":
        node = _sunk(node, target) or node
    return Move((node,), target)


def _sunk(node: Node, target: DeviceTarget) -> Node | None:
    """The plan with its last widening stages set to run on `target`; None if it has none."""
    if isinstance(node, Widen | BroadcastMap | Apply) and (
        not isinstance(node, Apply) or node.traits.cost == "device"
    ):
        source = _sunk(node.input, target)
        source = source or (node.input if node.movable else _staged(node.input, target))
        return replace(node, inputs=(source,), target=target)
    inner = _sunk(node.input, target) if _follows_device(node) else None
    return inner and node.on(inner)


def _follows_device(node: Node) -> bool:
    """Whether it runs wherever its input is, and uses every row that it is given."""
    if isinstance(node, Collate):  # padding by a mask would wait for the device
        return node.ragged is None and node.fill_null is None
    if isinstance(node, Prefetch):
        return not node.processes
    if not isinstance(node, Applying):  # a streamed shard or slice drops rows once they are made
        return len(node.inputs) == 1 and (node.info.indexed or node.traits.one_to_one)
    return isinstance(node, ShapeStage | Batch)


def _staged(node: Node, target: DeviceTarget) -> Node:
    """Have arrays copied to pinned memory on the pool, though the move may wait for the caller."""
    plain = all(
        not (each.traits.calls_user or each.info.device or isinstance(each, Prefetch | Move))
        for each in node.walk()
    )
    return Staging((node,), target) if plain and node.info.indexed else node


def check_on_host(prefetch: Prefetch) -> None:
    """Processes send their outputs as bytes, and a forked one cannot use CUDA at all."""
    for node in prefetch.walk() if prefetch.processes else ():
        if isinstance(node, Move) and node.target.given.type != "cpu":
            raise ValueError(
                f"{node!r} at {node.site} cannot run in other processes; put "
                f"prefetch(processes={prefetch.processes}) before it, and give a loader no workers"
            )


def moved_again(node: Node) -> Node:
    """For `collate` after `to`: the tensors that it makes of Python scalars belong there too."""
    source = node
    while len(source.inputs) == 1 and not isinstance(source, Move) and not source.traits.calls_user:
        source = source.input
    return Move((node,), source.target) if isinstance(source, Move) else node
