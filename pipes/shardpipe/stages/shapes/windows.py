"""Runs of consecutive rows, stacked."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import field, replace
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from shardpipe.core.block import Block, Columns, Dense, Ints, Ragged, beside, offsets_of
from shardpipe.core.chunk import Chunk, Cursor, joined
from shardpipe.core.columns import Selection
from shardpipe.core.errors import Interrupted, add_context, blaming, integer
from shardpipe.core.info import PlanInfo, Size
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import INCIDENTAL, Node, Traits, format_call, stage
from shardpipe.core.protocols import (
    Applying,
    Context,
    Indexed,
    Positions,
    Reading,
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
from shardpipe.stages.scanning import Arrays, ColumnTable, check_fixed, number_values, scan_values
from shardpipe.stages.shapes.samples import picked, regular, written

IS_PAD = "is_pad"
_WIDE = 1024  # values in a row of a column, from which it pays to read that column apart


@stage
class Window(Indexed, Applying, Streaming, Stored):
    """`cuts` are the input's positions at which a new series starts, after the first."""

    rows: int
    stride: int
    cuts: Ints
    by: Hashable = field(default=None, kw_only=True, metadata=INCIDENTAL)  # what gave the cuts
    # The columns in which the source gives row numbers, for the window to read the rows itself.
    late: tuple[Hashable, ...] = field(default=(), kw_only=True, metadata=INCIDENTAL)

    traits = Traits("group", replays=True)

    def fingerprint(self) -> str:
        return format_call("window", self.rows, stride=self.stride, by=self.by)

    def notes(self, ranks: int) -> list[str]:
        if not self.info.finite:
            return []
        if len(self.cuts):
            parts = "files" if self.by is None else "series"
            return [f"layout: {self!r} starts anew in each of {len(self.cuts) + 1} {parts}"]
        layout = Layout((self.info.size or 0, self.rows), (self.stride, 1))
        return [f"layout: {self!r} reads the rows {layout!r}"]

    @property
    def _span(self) -> int:
        """The rows that a series needs for its first window."""
        return self.rows

    @cached_property
    def _series(self) -> tuple[Ints, Ints]:
        """The first row and the first window of each series."""
        starts = np.concatenate([[0], self.cuts])
        counts = np.maximum((np.diff(starts) - self._span) // self.stride + 1, 0)
        return starts, offsets_of(counts)

    def length(self, *sizes: Size) -> Size:
        if sizes[0] is None:
            return None
        start, first = (int(each[-1]) for each in self._series)
        return first + max((sizes[0] - start - self._span) // self.stride + 1, 0)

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

    def _place(self, windows: Tensor) -> tuple[Tensor, Tensor]:
        """Each one's series, and the row at which it starts."""
        if not len(self.cuts):
            return torch.zeros_like(windows), windows * self.stride
        starts, firsts = (
            torch.from_numpy(each).to(windows.device, non_blocking=True) for each in self._series
        )
        series = torch.searchsorted(firsts, windows.contiguous(), right=True) - 1
        return series, (windows - firsts[series]) * self.stride + starts[series]

    def _rows_of(self, windows: Tensor) -> Tensor:
        """(windows, rows)"""
        return self._place(windows)[1][:, None] + torch.arange(self.rows, device=windows.device)

    def locate(self, at: Positions) -> Sequence[Request]:
        rows = self._rows_of(at.positions)
        epoch = at.epoch if isinstance(at.epoch, int) else at.epoch.repeat_interleave(self.rows)
        return [Request(Positions(rows.view(-1), epoch), np.arange(len(rows) + 1) * self.rows)]

    def apply(self, blocks: Sequence[Block], context: Context) -> Block:
        return self.stack(blocks[0], context.at)

    def stack(self, block: Block, at: Positions) -> Block:
        """The windows `at`, from their rows."""
        return self._collate(block, self.rows)

    def _collate(self, block: Block, rows: int) -> Block:
        runs = Ragged(regular(block), np.arange(0, len(block) + 1, rows))
        return regular(Collate(self.inputs, site=self.site).apply([runs], None))  # type: ignore[arg-type]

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
                    block = self._collate(chunk.block.take(rows), self.rows)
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


@stage
class OffsetWindow(Window):
    """A window is counted from one row, and each column may have steps of its own from there.

    It asks for the `rows` different steps that any column has.
    """

    size: int
    offsets: Mapping[Hashable, tuple[int, ...]]
    padded: bool  # a step past the end of its series repeats the row there

    reads_positions = True

    def fingerprint(self) -> str:
        offsets = {name: list(steps) for name, steps in self.offsets.items()} or None
        options = {"by": self.by, "offsets": offsets, "pad": self.padded and "edge"}
        return format_call("window", self.size, stride=self.stride, **options)

    def notes(self, ranks: int) -> list[str]:
        return super().notes(ranks) if len(self.cuts) else []

    @cached_property
    def _steps(self) -> Ints:
        return _all_steps(self.size, self.offsets)

    @property
    def _span(self) -> int:
        return 1 if self.padded else int(self._steps[-1] - self._steps[0]) + 1

    @cached_property
    def _borders(self) -> Tensor:
        return torch.from_numpy(np.append(self._series[0], min(self.input.info.size or 0, 2**62)))

    def _reach(self, windows: Tensor) -> tuple[Tensor, Tensor]:
        """(windows, rows) each: the rows that the steps lead to, and those kept to the series."""
        (series, start), device = self._place(windows), windows.device
        steps = torch.from_numpy(self._steps - (0 if self.padded else self._steps[0]))
        rows, borders = start[:, None] + beside(steps, device), beside(self._borders, device)
        return rows, rows.clamp(borders[series, None], borders[series + 1, None] - 1)

    def _rows_of(self, windows: Tensor) -> Tensor:
        return self._reach(windows)[1]

    def stack(self, block: Block, at: Positions) -> Block:
        with blaming():  # the windows before a bad one lack columns, so the runner is to find it
            windows = self._gather(block, range(self.size))
            for name, steps in self.offsets.items():
                own = self._gather(Columns({name: picked(block, name)}), steps)
                windows = written(windows, name, picked(own, name))
        for name in self.late:
            windows = written(windows, name, self._read_late(name, picked(windows, name)))
        return self._with_masks(windows, at) if self.padded else windows

    def _read_late(self, name: Hashable, numbers: Any) -> Block:
        rows, source = numbers.tensor.flatten(), cast(Reading, self.input).source
        found: Any = source.read_regions([name], rows, rows.new_empty(len(rows), 0), ())[0]
        return Dense(found.tensor.unflatten(0, numbers.tensor.shape))

    def _gather(self, block: Block, steps: Sequence[int]) -> Block:
        if list(steps) != self._steps.tolist():
            firsts = np.arange(0, len(block), self.rows)
            block = block.take((firsts[:, None] + self._steps.searchsorted(steps)).ravel())
        return self._collate(block, len(steps))

    def _with_masks(self, windows: Block, at: Positions) -> Block:
        if len(windows) and not isinstance(windows.cut(0, 1).rows()[0], Mapping):
            windows = Columns({"value": windows})
        outside = torch.ne(*self._reach(at.positions))
        masks = {f"{name}_{IS_PAD}": steps for name, steps in self.offsets.items()}
        for name, steps in {IS_PAD: range(self.size), **masks}.items():
            own = beside(torch.from_numpy(self._steps.searchsorted(steps)), outside.device)
            windows = Selection((name,), name).write(windows, Dense(outside[:, own]))
        return windows


def _all_steps(size: int, offsets: Mapping[Hashable, Sequence[int]]) -> Ints:
    return np.unique(np.concatenate([np.arange(size), *offsets.values()]))


def _defer_wide_columns(window: OffsetWindow) -> OffsetWindow:
    """Spare a column of images the steps that only the actions beside it have."""
    node = window.input
    if not isinstance(node, Reading) or node.row_groups or len(node.source) < 2:
        return window
    if not isinstance(example := node.source.example(), Columns):
        return window
    late = tuple(
        name
        for name, own in example.columns.items()
        if isinstance(own, Dense)
        and own.tensor.shape[1:].numel() >= _WIDE
        and len(window.offsets.get(name, range(window.size))) < window.rows
    )
    source = node.source.deferring(dict.fromkeys(late, (1,))) if late else None
    if source is None or source.example() is None:  # which `tile` needs to stay indexed
        return window
    return replace(window, inputs=(replace(node, source=source),), late=late)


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


def _find_changes(plan: Node, name: Hashable) -> Arrays:
    """The rows whose value differs from the one before."""
    done, last = 0, 0
    for numbers in number_values(scan_values(plan, name)):
        yield np.flatnonzero(np.diff(numbers, prepend=last)) + done
        done, last = done + len(numbers), int(numbers[-1])
    yield np.array([done])  # so that there is one; the caller drops it


def _checked_offsets(offsets: Any) -> dict[Hashable, tuple[int, ...]]:
    steps: Any = offsets.values() if isinstance(offsets, Mapping) else [None]
    if not all(np.ndim(own) == 1 and len(own) for own in steps):
        raise TypeError(
            'window(offsets) gives columns lists of steps, as in {"image": [-1, 0], "action": '
            f"range(16)}}; got {offsets!r}"
        )
    what = "a step of window(offsets)"
    return {name: tuple(integer(step, what) for step in own) for name, own in offsets.items()}


def build_window(
    node: Node, size: int, stride: int, by: Hashable, offsets: Any, pad: str | None
) -> Node:
    size, stride = integer(size, "window(size)", 1), integer(stride, "window(stride)", 1)
    if pad not in (None, "edge"):
        raise ValueError(f'window(pad) must be "edge" or None, got {pad!r}')
    steps, cuts = _checked_offsets({} if offsets is None else offsets), _cuts(node)
    if (steps or pad) and not node.info.indexed:
        raise TypeError(
            "window's offsets= and pad= need an indexed pipe; put it before filter and flatmap, "
            "and use from_sequence in place of from_iterable"
        )
    if by is not None:
        check_fixed(node, "window(by)")
        cuts = np.append(cuts, ColumnTable(node, by, _find_changes, "<i8", "changes 1").array[:-1])
    if not (steps or pad):
        return Window((node,), size, stride, np.unique(cuts), by=by)
    rows = len(_all_steps(size, steps))
    window = OffsetWindow((node,), rows, stride, np.unique(cuts), size, steps, bool(pad), by=by)
    return _defer_wide_columns(window)
