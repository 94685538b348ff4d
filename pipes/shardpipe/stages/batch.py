"""Grouping rows into lists, with equally many on every rank."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import field, replace
from typing import Any

import numpy as np
import torch

from shardpipe.core.block import Block, Ints, Ragged, offsets_of, spans
from shardpipe.core.chunk import Chunk, Cursor, joined
from shardpipe.core.errors import integer
from shardpipe.core.info import ENDLESS, PlanInfo, Size
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import Node, Traits, format_call, skip_maps, stage
from shardpipe.core.protocols import (
    Applying,
    Context,
    Indexed,
    Positions,
    Request,
    StreamContext,
    Streaming,
)
from shardpipe.plan.changes import Phase, Ramping, Ramps, parse_schedule, phases_of
from shardpipe.plan.filler import Filler
from shardpipe.plan.resume import Resumable, restore_position, save_position
from shardpipe.plan.sharding import ShardingFilter
from shardpipe.plan.split import FlagPadding, reads_shared_order
from shardpipe.stages.order import Slice


@stage
class Batch(Ramping, Indexed, Applying, Streaming, Resumable):
    traits = Traits("batch", keeps_order=True, shares_cursor=True, regroups=True)
    allows_gaps = True
    weighed = False

    def describe(self) -> str:
        size = f"global_size={self.rows}" if self.divided else self.rows
        return format_call("batch", size, drop_last=self.drop_last)

    @property
    def ramps(self) -> Ramps:
        return [[0, [[0, self.rows * self.info.ranks]]]]

    def with_ramps(self, ramps: Ramps) -> Node:
        if ramps == self.ramps:
            return self
        return RampedBatch(self.inputs, self.rows, self.drop_last, eras=ramps, site=self.site)

    def rows_before(self, steps: Any) -> Any:
        """This rank's rows in so many full batches, for an int or an array."""
        return steps * self.rows

    def _whole(self, size: int) -> tuple[int, int]:
        """The full batches that so many rows give, and the rows left over."""
        return divmod(size, self.rows)

    def _plain(self, size: int) -> int:
        steps, left = self._whole(size)
        return steps + (left > 0 and not self.drop_last)

    @cached_property
    def _steps(self) -> int | None:
        """The steps that all ranks take, where their rows differ and this stage can even them."""
        least, most = self.input.info.spread
        if not self.input.info.strict or least is None or most in (None, least, ENDLESS):
            return None
        if not self.input.info.indexed:
            return None
        steps = self._plain(least if self.drop_last else most or 0)
        return steps if steps <= least else None

    def length(self, *sizes: Size) -> Size:
        if sizes[0] is None:
            return None
        return self._plain(sizes[0]) if self._steps is None else self._steps

    def derive(self, info: PlanInfo) -> PlanInfo:
        return info._replace(
            settled=info.settled and not self.divided,
            rows_per_output=info.rows_per_output * self.rows,
            behind=-(-info.behind // self.rows),
        )

    def _cuts(self, steps: Ints) -> Ints:
        """Where these steps start. A short rank leaves one row for each step still to come."""
        cuts: Ints = self.rows_before(steps)
        size = self.input.info.size or 0
        if size >= 2**63:
            return cuts
        if self._steps is None or self.drop_last:
            return np.minimum(cuts, size)
        return np.minimum(cuts, size - (self._steps - steps))

    def locate(self, at: Positions) -> Sequence[Request]:
        steps = at.positions.numpy()
        starts = self._cuts(steps)
        lengths = self._cuts(steps + 1) - starts
        offsets = offsets_of(lengths)
        epoch = at.epoch
        if not isinstance(epoch, int):
            epoch = epoch.repeat_interleave(torch.from_numpy(lengths))
        return [Request(Positions(torch.from_numpy(spans(starts, offsets)), epoch), offsets)]

    def apply(self, blocks: Sequence[Block], context: Context) -> Block:
        assert context.offsets[0] is not None
        return Ragged(blocks[0], context.offsets[0])

    def stream(self, context: StreamContext, cursor: Cursor) -> Iterator[Chunk]:
        waiting: list[Chunk] = []
        step = seen = 0
        for chunk in context.open(self.input, cursor):
            steps, left = self._whole(seen := seen + len(chunk))
            if steps > step:
                offsets = self.rows_before(np.arange(step, steps + 1))
                ready = joined([*waiting, chunk.cut(0, len(chunk) - left)])
                yield _listed(ready, offsets - offsets[0])
                step, waiting, chunk = steps, [], chunk.cut(len(chunk) - left, len(chunk))
            waiting += [chunk] if left else []
        if waiting and not self.drop_last:
            yield _listed(last := joined(waiting), np.array([0, len(last)]))

    def save(self, count: int) -> int | None:
        if count < 0:
            return None
        count = min(count, self.info.spread[1] or 0)
        if self._steps is not None and not self.drop_last and count < self._steps:
            least, left = self.input.info.spread[0], self._steps - count
            if (least or 0) - left < self.rows_before(count):
                return save_position(self.input, -left)
        return save_position(self.input, int(self.rows_before(count)))


@stage
class RampedBatch(Batch):
    """A batch whose size changes, by plan or at resumes. `rows` is the last size."""

    eras: Ramps = field(kw_only=True)
    start: int = 0  # the rows that all ranks together had used before its input's first

    def describe(self) -> str:
        return format_call("batch", global_size=dict(self.eras[-1][1]), drop_last=self.drop_last)

    @property
    def ramps(self) -> Ramps:
        return self.eras

    @cached_property
    def _phases(self) -> list[Phase]:
        """Those from `start` on, where a step begins whatever came before."""
        past = [era for era in self.eras if era[0] <= self.start]
        phases = phases_of([*past, [self.start, past[-1][1]], *self.eras[len(past) :]])
        return [phase for phase in phases if phase.position >= self.start]

    @cached_property
    def _table(self) -> Ints:
        """(3, phases): their first steps, first rows and sizes, on this rank and from `start`."""
        steps, positions, sizes = np.array(self._phases).T
        ranks = self.input.info.ranks
        return np.stack([steps - steps[0], (positions - self.start) // ranks, -(-sizes // ranks)])

    def prepare(self) -> None:
        ranks = self.input.info.ranks
        if self.rows * ranks != self._phases[-1].size:
            raise ValueError(f"{self!r} at {self.site} must come after sharding_filter()")
        if any(isinstance(node, FlagPadding | Filler) for node in self.walk()):
            raise ValueError(f'{self!r} at {self.site} has no one size for uneven="pad" to fill')
        for step, position, size in self._phases:
            if size % ranks or (position - self.start) % ranks:
                past = position < self.eras[-1][0]
                raise ValueError(
                    f"{self!r} at {self.site} has {size} rows in a step from step {step} on, which "
                    f"do not divide among {ranks} ranks; "
                    + ("load a state from then, or use 1 rank" if past else "use a multiple")
                )

    def rows_before(self, steps: Any) -> Any:
        step, row, size = self._table[:, self._table[0].searchsorted(steps, "right") - 1]
        return row + (steps - step) * size

    def _whole(self, size: int) -> tuple[int, int]:
        phase = self._table[1].searchsorted(min(size, 2**62), "right") - 1
        step, row, rows = self._table[:, phase].tolist()
        return step + (size - row) // rows, (size - row) % rows

    def derive(self, info: PlanInfo) -> PlanInfo:
        return super().derive(info)._replace(behind=self._phases[0].step)

    def restore(self, position: int) -> Node:
        rest = restore_position(self.input, position)
        start = position if reads_shared_order(self) else rest.info.behind * rest.info.ranks
        return replace(self, inputs=(rest,), start=start)

    def stream(self, context: StreamContext, cursor: Cursor) -> Iterator[Chunk]:
        rest = replace(self, start=cursor[0] if cursor else 0)  # its input counts the rows
        rest.prepare()
        return Batch.stream(rest, context, cursor)


def _listed(chunk: Chunk, offsets: Ints) -> Chunk:
    cursor = chunk.cursor
    return chunk.listed(offsets, lambda count: cursor(int(offsets[count])))


def _build_ramp(node: Node, sizes: Mapping[Any, int], drop_last: bool) -> Batch:
    pairs = parse_schedule(sizes, "batch")
    ramp = [[start, integer(size, "a size in batch(global_size)", 1)] for start, size in pairs]
    if len(ramp) == 1:
        return Batch((node,), ramp[0][1], drop_last, True)
    splits = [n for n in node.walk() if isinstance(n, ShardingFilter)]
    if not node.info.indexed and not splits:
        node = Slice((node,), 0, None)  # whose cursor counts the rows, as that of a split does
    elif not node.info.indexed and splits != [skip_maps(node)]:
        raise ValueError(
            "a ramp needs the rows that all ranks have used, so in a streamed pipe only maps may "
            "lie between sharding_filter() and batch(). Or change global_size at a resume"
        )
    return RampedBatch((node,), ramp[-1][1], drop_last, True, eras=[[0, ramp]])


def build_batch(node: Node, size: int | None, global_size: Any, drop_last: bool) -> Batch:
    if (size is None) == (global_size is None):
        raise TypeError("batch takes either a batch_size for each rank or a global_size for all")
    if isinstance(global_size, Mapping):
        return _build_ramp(node, global_size, bool(drop_last))
    if size is None:
        return Batch((node,), integer(global_size, "batch(global_size)", 1), bool(drop_last), True)
    return Batch((node,), integer(size, "batch(batch_size)", 1), bool(drop_last))
