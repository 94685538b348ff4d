"""The splits of a pass among ranks and among workers."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardpipe.core.block import Block, Columns, Dense, Mixed, Objects
from shardpipe.core.chunk import Chunk, Cursor, regroup
from shardpipe.core.columns import IGNORED, Selection
from shardpipe.core.info import PlanInfo, Size, cap
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import Node, Traits, format_call, skip_maps, stage
from shardpipe.core.protocols import (
    Context,
    Evening,
    Indexed,
    Positions,
    Request,
    RowStage,
    StreamContext,
    Streaming,
)
from shardpipe.plan.changes import Holding
from shardpipe.plan.resume import Resumable, save_position
from shardpipe.plan.row_groups import split_notes
from shardpipe.plan.sharding import ShardSpec, Uneven

PAD = "__pad__"


@stage
class Shard(Indexed, Streaming, Resumable, Holding):
    """One rank's rows: those whose position in the whole epoch is `id` modulo `total`."""

    share: ShardSpec
    uneven: Uneven | None
    contiguous: bool = False
    batch: int = 1  # padding fills batches of this many rows
    stop: int | None = None  # where a streamed input is taken to end

    def describe(self) -> str:
        part = f"{self.share.id} of {self.share.total}"
        return format_call("sharding_filter", part, uneven=self.uneven, contiguous=self.contiguous)

    @property
    def _turn(self) -> int:
        """This rank's first position. A resume does not change whose a row is."""
        return (self.share.id - self.input.info.behind) % self.share.total

    def _count(self, size: Size, turn: int) -> Size:
        if size is None:
            return None
        total = self.share.total
        if self.uneven == "pad":
            count = -(-size // (total * self.batch)) * self.batch
        else:
            count = size // total + (self.uneven != "drop" and turn < size % total)
        return cap(count)

    def length(self, *sizes: Size) -> Size:
        return self._count(sizes[0], self._turn)

    @property
    def real(self) -> int:
        """The outputs that are not padding."""
        whole, rest = divmod(self.input.info.size or 0, self.share.total)
        return whole + (self._turn < rest)

    @cached_property
    def traits(self) -> Traits:
        return Traits("select", keeps_order=True, arithmetic=True, regroups=not self.contiguous)

    def derive(self, info: PlanInfo) -> PlanInfo:
        source, (total, id) = self.input.info, self.share
        least, most = self._count(source.spread[0], total - 1), self._count(source.spread[1], 0)
        return info._replace(
            spread=(least, most),
            even=least == most if most is not None else total == 1 or self.uneven == "drop",
            ranks=total,
            strict=total > 1 and self.uneven != "allow",
            shard_id=source.shard_id * total + id,
            behind=-(-source.behind // total),
        )

    def notes(self, ranks: int) -> list[str]:
        return split_notes(self.input, self.share.total, self.contiguous)

    def locate(self, at: Positions) -> Sequence[Request]:
        size = self.input.info.size or 0
        if self.contiguous:
            whole, rest = divmod(size, self.share.total)
            rows = at.positions + (self._turn * whole + min(self._turn, rest))
        else:
            rows = at.positions * self.share.total + self._turn
        if self.uneven == "pad" and size < 2**63:
            rows = rows.clamp(max=size - 1)
        return [Request(at.moved(rows))]

    def stream(self, context: StreamContext, cursor: Cursor) -> Iterator[Chunk]:
        return _deal(context, self.input, cursor, self.share, 1, self.uneven == "drop", self.stop)

    def save(self, count: int) -> int | None:
        if self.contiguous:
            return None
        return save_position(self.input, min(count, self.info.spread[1] or 0) * self.share.total)


@stage
class WorkerShard(Indexed, Streaming):
    """One worker's rows: the workers take `run` of them each in turn."""

    share: ShardSpec
    run: int = 1

    traits = Traits("select", keeps_order=True, arithmetic=True, regroups=False)

    def describe(self) -> str:
        return f"worker({self.share.id} of {self.share.total})"

    def length(self, *sizes: Size) -> Size:
        if sizes[0] is None:
            return None
        rounds, rest = divmod(sizes[0], self.share.total * self.run)
        return rounds * self.run + min(max(rest - self.share.id * self.run, 0), self.run)

    def derive(self, info: PlanInfo) -> PlanInfo:
        return info._replace(shard_id=self.input.info.shard_id * self.share.total + self.share.id)

    def locate(self, at: Positions) -> Sequence[Request]:
        turn = at.positions // self.run * self.share.total + self.share.id
        return [Request(at.moved(turn * self.run + at.positions % self.run))]

    def stream(self, context: StreamContext, cursor: Cursor) -> Iterator[Chunk]:
        return _deal(context, self.input, cursor, self.share, self.run)


def _deal(
    context: StreamContext,
    node: Node,
    cursor: Cursor,
    share: ShardSpec,
    run: int,
    drop: bool = False,
    stop: int | None = None,
) -> Iterator[Chunk]:
    """Marks fall at the ends of whole rounds, so that they are the same for all who take part."""
    seen, inner = cursor or (0, None)
    cycle = share.total * run
    for chunk in regroup(context.open(node, inner), cycle, flush=not drop):
        if drop and len(chunk) % cycle:
            return
        if stop is not None:
            if seen >= stop:
                return
            chunk = chunk.cut(0, min(stop - seen, len(chunk)))
        rows = np.flatnonzero(np.arange(seen, seen + len(chunk)) // run % share.total == share.id)
        counted = chunk.counted(seen)
        if share.total == 1:
            yield counted
        elif len(rows):
            yield chunk.take(rows, partial(_round_mark, counted, run, cycle))
        seen += len(chunk)


def _round_mark(chunk: Chunk, run: int, cycle: int, count: int) -> Cursor:
    return chunk.cursor(min(-(-count // run) * cycle, len(chunk)))


@stage
class FlagPadding(RowStage):
    """Adds the column that tells padding from data. It follows the maps that follow its shard."""

    reads_positions = True

    def describe(self) -> str:
        return f'flag_padding("{PAD}")'

    def apply(self, blocks: Sequence[Block], context: Context) -> Block:
        shard = self.input
        while not isinstance(shard, Shard):
            shard = shard.input
        return flagged(
            blocks[0], context.at.positions >= min(shard.real, 2**63 - 1), self.info.batch_axes
        )


def flagged(block: Block, flags: Tensor, batch_axes: int) -> Block:
    if not all(isinstance(row, dict) for row in block.cut(0, 1).rows()):
        raise TypeError(
            f'uneven="pad" adds the column "{PAD}", so rows must be dicts; '
            'map them to dicts before batch(), or use uneven="drop"'
        )
    return Selection((PAD,)).write(_unlabelled(block, flags, batch_axes + 1), Dense(flags))


def _unlabelled(block: Block, flags: Tensor, axes: int) -> Block:
    """The rows, with no token's label left in the flagged ones for a loss to count again."""
    if isinstance(block, Mixed):
        own = (flags[torch.from_numpy(block.which == i)] for i in range(len(block.parts)))
        return Mixed(list(map(partial(_unlabelled, axes=axes), block.parts, own)), block.which)
    if not flags.any() and not any(_is_unsigned(r.get("labels")) for r in block.cut(0, 1).rows()):
        return block
    if not isinstance(block, Columns):
        rows = zip(block.rows(), flags.tolist(), strict=True)
        return Objects(
            [
                r | {"labels": _ignored(r["labels"], f, axes)} if "labels" in r else r
                for r, f in rows
            ]
        )
    if (labels := block.columns.get("labels")) is None:
        return block
    cells = list(map(partial(_ignored, axes=axes), labels.rows(), flags.tolist()))
    if not isinstance(labels, Dense):
        labels = Objects(cells)
    elif labels.tensor.ndim > 1:
        labels = Dense(torch.stack(cells))
    return Columns(block.columns | {"labels": labels})


def _is_unsigned(value: Any) -> bool:
    return "uint" in str(getattr(value, "dtype", ""))


def _ignored(labels: Any, flag: bool, axes: int) -> Any:
    """Token labels are integers along `axes` axes. A class or a target has no value for "none"."""
    if isinstance(labels, list):
        if axes > 1:
            return [_ignored(row, flag, axes - 1) for row in labels]
        whole = all(type(label) is int or isinstance(label, np.integer) for label in labels)
        return [IGNORED] * len(labels) if flag and whole else labels
    if getattr(labels, "ndim", 0) != axes or "int" not in str(labels.dtype):
        return labels
    if _is_unsigned(labels):  # in every row, so that a batch has one dtype
        labels = labels.long() if isinstance(labels, Tensor) else labels.astype(np.int64)
    return labels * 0 + IGNORED if flag else labels


def share_evenly(node: Node, ranks: int) -> Node:
    """The plan with a multiple of `ranks` outputs, if it can regroup its rows to that end."""
    if node.traits.one_to_one:
        return node.on(share_evenly(node.input, ranks))
    return node.shared_by(ranks) if isinstance(node, Evening) else node


def reads_shared_order(node: Node) -> bool:
    """Whether its input is the order that the ranks share, or this rank's stride of it."""
    node = skip_maps(node.input)
    if isinstance(node, Shard) and not node.contiguous and node.uneven != "pad":
        node = node.input
    return node.info.ranks == 1 and not node.info.regrouped


def shares_of(plan: Node) -> list[ShardSpec]:
    return [node.share for node in plan.walk() if isinstance(node, Shard)]
