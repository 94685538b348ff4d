"""Runs of consecutive rows, stacked."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch

from shardpipe.core.block import Block, Ints, Ragged, offsets_of
from shardpipe.core.chunk import Chunk, Cursor, joined
from shardpipe.core.errors import Interrupted, add_context, integer
from shardpipe.core.info import ENDLESS, PlanInfo, Size
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import Node, Traits, format_call, stage
from shardpipe.core.protocols import (
    Applying,
    Context,
    Indexed,
    Positions,
    Request,
    RowGroups,
    Stored,
    StreamContext,
    Streaming,
    file_offsets_of,
    row_groups_of,
)
from shardpipe.core.slice_size import SliceSizer
from shardpipe.index import Layout
from shardpipe.stages.collate import Collate
from shardpipe.stages.combine import Concat, Zip
from shardpipe.stages.order import Slice
from shardpipe.stages.shapes.samples import regular


@stage
class Window(Indexed, Applying, Streaming, Stored):
    """`cuts` are the input's positions at which a new series starts, after the first."""

    rows: int
    stride: int
    cuts: Ints

    traits = Traits("group", replays=True)

    def fingerprint(self) -> str:
        return format_call("window", self.rows, stride=self.stride)

    def notes(self, ranks: int) -> list[str]:
        if not self.info.indexed or self.info.size == ENDLESS:
            return []
        if len(self.cuts):
            return [f"layout: {self!r} starts anew in each of {len(self.cuts) + 1} files"]
        return [f"layout: {self!r} reads the rows {self._layout(self.info.size or 0)!r}"]

    def _layout(self, count: int) -> Layout:
        return Layout((count, self.rows), (self.stride, 1))

    @cached_property
    def _series(self) -> tuple[Ints, Ints]:
        """The first row and the first window of each series."""
        starts = np.concatenate([[0], self.cuts])
        counts = np.maximum((np.diff(starts) - self.rows) // self.stride + 1, 0)
        return starts, offsets_of(counts)

    def length(self, *sizes: Size) -> Size:
        if sizes[0] is None:
            return None
        start, first = (int(each[-1]) for each in self._series)
        return first + max((sizes[0] - start - self.rows) // self.stride + 1, 0)

    def derive(self, info: PlanInfo) -> PlanInfo:
        return info._replace(
            rows_per_output=info.rows_per_output * self.rows, device=self.input.info.device
        )

    @cached_property
    def file_offsets(self) -> Ints | None:
        return np.append(self._series[1], self.info.size or 0) if len(self.cuts) else None

    @cached_property
    def row_groups(self) -> RowGroups | None:
        """A window belongs to the block that it starts in."""
        if not (stored := row_groups_of(self.input)):
            return None
        starts, firsts = self._series
        series = starts.searchsorted(stored.offsets, "right") - 1
        before = firsts[series] - (starts[series] - stored.offsets) // self.stride
        ends = np.append(firsts[1:], self.info.size or 0)
        return RowGroups(np.unique(np.minimum(before, ends[series])), 2 * stored.nbytes)

    def locate(self, at: Positions) -> Sequence[Request]:
        windows, device = at.positions, at.positions.device
        start = windows * self.stride
        if len(self.cuts):
            starts, firsts = (
                torch.from_numpy(each).to(device, non_blocking=True) for each in self._series
            )
            series = torch.searchsorted(firsts, windows.contiguous(), right=True) - 1
            start += (starts - firsts * self.stride)[series]
        rows = start[:, None] + torch.arange(self.rows, device=device)  # (windows, rows)
        epoch = at.epoch if isinstance(at.epoch, int) else at.epoch.repeat_interleave(self.rows)
        return [Request(Positions(rows.view(-1), epoch), np.arange(len(windows) + 1) * self.rows)]

    def apply(self, blocks: Sequence[Block], context: Context | None) -> Block:
        runs = Ragged(blocks[0], np.arange(0, len(blocks[0]) + 1, self.rows))
        return regular(Collate(self.inputs, site=self.site).apply([runs], context))  # type: ignore[arg-type]

    def stream(self, context: StreamContext, cursor: Cursor) -> Iterator[Chunk]:
        skip, inner = cursor or (0, None)
        held: list[Chunk] = []
        sizer = SliceSizer(context.limit, None)
        for chunk in context.open(self.input, inner):
            chunk = joined([*held, chunk])
            while skip + self.rows <= len(chunk):
                starts = np.arange(skip, len(chunk) - self.rows + 1, self.stride)[: sizer.size]
                rows = (starts[:, None] + np.arange(self.rows)).ravel()
                failure = None
                try:
                    block = self.apply([chunk.block.take(rows)], None)
                except Interrupted as stop:
                    block, failure = stop.done, stop.cause
                if len(block):
                    yield chunk.derive(
                        block, starts[: len(block)], partial(self._mark, chunk, skip)
                    )
                if failure:
                    place = chunk.where(int(starts[len(block)]))
                    add_context(failure, f"in {self!r} at {self.site}, on the window from {place}")
                    raise failure
                sizer.record(len(block), block.nbytes())
                skip += len(starts) * self.stride
            # Joined to the next chunk again and again, cursors would nest without end.
            held = [_settled(chunk, skip)] if skip < len(chunk) else []
            skip = max(skip - len(chunk), 0)

    def _mark(self, chunk: Chunk, first: int, count: int) -> Cursor:
        """The rows to pass over after the first row of the latest window, and the cursor there."""
        if not count:
            return [first, chunk.cursor(0)]
        return [self.stride - 1, chunk.cursor(first + (count - 1) * self.stride + 1)]


def _settled(chunk: Chunk, start: int) -> Chunk:
    """The chunk from `start` on, with no reference to the rows before."""
    rest = chunk.cut(start, len(chunk))
    cursors = list(map(rest.cursor, range(len(rest) + 1)))
    places, keys = list(map(rest.where, range(len(rest)))), rest.keys()
    return Chunk(rest.block, cursors.__getitem__, places.__getitem__, lambda: keys)


def _cuts(node: Node) -> Ints:
    """The positions at which a new file, or a new pipe of a `concat`, starts."""
    if (offsets := file_offsets_of(node)) is not None:
        return offsets[(offsets > 0) & (offsets < (node.info.size or 0))]
    inner = list(map(_cuts, node.inputs))
    if not isinstance(node, Concat) and not any(map(len, inner)):
        return np.arange(0)
    if node.info.indexed and node.info.settled:
        if node.traits.one_to_one or isinstance(node, Zip):
            cuts = np.concatenate(inner)
            return cuts[cuts < (node.info.size or 0)]
        if isinstance(node, Concat):
            starts = offsets_of(np.array([each.info.size for each in node.inputs[:-1]]))
            return np.concatenate([starts[1:], *map(np.add, starts, inner)])
        if isinstance(node, Slice) and node.step > 0:
            kept = range(min(node.input.info.size or 0, 2**62))[node.start : node.stop : node.step]
            cuts = np.array([bisect_left(kept, cut) for cut in inner[0].tolist()])
            return cuts[(cuts > 0) & (cuts < len(kept))]
    raise ValueError(
        f"windows must not cross from one file or pipe to the next, and after {node!r} at "
        f"{node.site} the borders are unknown; put window() earlier"
    )


def windowed(node: Node, size: int, stride: int) -> Node:
    size, stride = integer(size, "window(size)", 1), integer(stride, "window(stride)", 1)
    return Window((node,), size, stride, np.unique(_cuts(node)))
