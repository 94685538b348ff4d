"""Stages that pick rows by position."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardpipe.core.block import Ints
from shardpipe.core.chunk import Chunk, Cursor
from shardpipe.core.errors import integer
from shardpipe.core.info import ENDLESS, PlanInfo, Size
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import Node, Traits, stage
from shardpipe.core.protocols import (
    ENDED,
    Indexed,
    Merger,
    Positions,
    Request,
    Resizable,
    RowGroups,
    Stored,
    StreamContext,
    file_offsets_of,
)
from shardpipe.index import Layout
from shardpipe.plan.changes import Holding
from shardpipe.plan.resume import Resumable, save_position
from shardpipe.plan.row_groups import trace_row_groups


@stage
class Slice(Indexed, Resizable, Stored, Resumable, Holding):
    """`pipe[start:stop:step]`, with Python's meaning."""

    start: int | None
    stop: int | None
    step: int = 1

    def __post_init__(self) -> None:
        if self.step == 0:
            raise ValueError("the step of a slice cannot be 0")
        if self._from_end and (not self.input.info.indexed or self.input.info.size == ENDLESS):
            raise ValueError(
                f"{self!r} counts from the end, which needs a finite, indexed pipe; "
                "slice before the streamed stage, or use bounds from the start"
            )

    def fingerprint(self) -> str:
        if self.step == 1 and not self._from_end and (self.start is None) != (self.stop is None):
            return f"header({self.stop})" if self.start is None else f"skip({self.start})"
        start, stop = ("" if bound is None else bound for bound in (self.start, self.stop))
        return f"[{start}:{stop}:{self.step}]"

    @property
    def _from_end(self) -> bool:
        return min(self.start or 0, self.stop or 0, self.step) < 0

    def kept(self, size: int) -> range:
        regrouped = self.traits.regroups is None and self.input.info.regrouped
        if regrouped and (done := self.input.info.behind):
            stop = None if self.stop is None else max(self.stop - max(done, self.start or 0), 0)
            return range(size)[:stop]
        return range(size)[self.start : self.stop : self.step]

    def length(self, *sizes: Size) -> Size:
        if sizes[0] is None:
            return None
        kept = self.kept(sizes[0])
        return max(-((kept.start - kept.stop) // kept.step), 0)  # len() stops at 2^63

    def locate(self, at: Positions) -> Sequence[Request]:
        kept = self.kept(self.input.info.size or 0)
        return [Request(at.moved(at.positions * kept.step + kept.start))]

    def _moved(self, file_offsets: Ints) -> Ints:
        """Where runs of the input's rows start among the outputs."""
        kept = self.kept(self.input.info.size or 0)
        passed = file_offsets - kept.start if kept.step > 0 else kept.start + 1 - file_offsets[::-1]
        return np.clip(-(-passed // abs(kept.step)), 0, self.info.size)

    @cached_property
    def file_offsets(self) -> Ints | None:
        return None if (offsets := file_offsets_of(self.input)) is None else self._moved(offsets)

    @cached_property
    def row_groups(self) -> RowGroups | None:
        stored = trace_row_groups(self.input)
        return stored and RowGroups(self._moved(stored.offsets), stored.nbytes)

    @cached_property
    def traits(self) -> Traits:
        plain = self.step == 1 and not self._from_end
        regroups, prefix = None if plain else False, not self.start and self.step == 1
        return Traits("select", keeps_order=True, arithmetic=True, regroups=regroups, prefix=prefix)

    def derive(self, info: PlanInfo) -> PlanInfo:
        lanes = self.input.info.lanes if self.step == 1 else 1
        return info._replace(
            lanes=lanes, behind=max(info.behind - (self.start or 0), 0) * info.regrouped
        )

    def merge_cursors(self, cursors: Sequence[Cursor], merger: Merger) -> Cursor:
        begun = [own for own in cursors if own and own is not ENDED]
        inner = [own if own is ENDED else own and own[1] for own in cursors]
        return [max((own[0] for own in begun), default=0), merger.merge(self.input, inner)]

    def stream(self, context: StreamContext, cursor: Cursor) -> Iterator[Chunk]:
        seen, inner = cursor or (0, None)
        start, stop = self.start or 0, ENDLESS if self.stop is None else self.stop
        chunks = context.open(self.input, inner)
        while max(seen, start) < stop and (chunk := next(chunks, None)):
            first = start - seen if seen < start else (start - seen) % self.step
            rows = np.arange(first, min(stop - seen, len(chunk)), self.step)
            if len(rows):
                yield chunk.counted(seen).keep(rows)
            seen += len(chunk)

    def save(self, count: int) -> int | None:
        if not self.info.regrouped or count < 0:
            return super().save(count)
        kept = self.kept(ENDLESS)
        return save_position(self.input, min(kept.start + count, kept.stop))


@stage
class Reindex(Indexed, Stored):
    """Output t is input `rows(t)` or `rows[t]`."""

    rows: Layout | Tensor
    mask_length: int | None = None

    traits = Traits("select")

    @staticmethod
    def by(node: Node, order: Any) -> Reindex:
        if isinstance(order, Layout):
            return Reindex((node,), order)
        array = np.array(order.cpu().numpy() if isinstance(order, Tensor) else order)
        if array.ndim != 1 or (array.size and array.dtype.kind not in "biu"):
            raise TypeError(
                "reindex takes a Layout, or a 1-D sequence of integers or bools; "
                f"got {array.dtype} values of shape {array.shape}"
            )
        if array.dtype == bool:
            return Reindex((node,), torch.from_numpy(np.flatnonzero(array)), len(array))
        return Reindex((node,), torch.from_numpy(array.astype(np.int64, copy=False)))

    def __post_init__(self) -> None:
        size = self.input.info.size
        if size is None or not self.input.info.indexed:
            raise TypeError(
                "reindex needs an indexed pipe; put it before filter, flatmap and other "
                "streamed stages, and use from_sequence in place of from_iterable"
            )
        if self.input.info.settled and self.mask_length not in (None, size):
            raise ValueError(f"reindex got a mask of {self.mask_length} values for {size} rows")
        if isinstance(self.rows, Layout):
            low, high = self.rows.bounds()
        else:
            low, high = map(int, self.rows.aminmax()) if len(self.rows) else (0, -1)
        if low < 0 or high >= size:
            raise IndexError(
                f"reindex asks for row {low if low < 0 else high}, "
                f"but the pipe's rows are range({size})"
            )

    def fingerprint(self) -> str:
        return self._fingerprint

    @cached_property
    def _fingerprint(self) -> str:
        if isinstance(self.rows, Layout):
            return f"reindex({self.rows!r})"
        digest = hashlib.sha256(self.rows.numpy().data).hexdigest()[:12]
        return f"reindex({len(self.rows)} rows, digest {digest})"

    def length(self, *sizes: Size) -> Size:
        return self.rows.size() if isinstance(self.rows, Layout) else len(self.rows)

    def locate(self, at: Positions) -> Sequence[Request]:
        order = self.rows
        rows = order(at.positions) if isinstance(order, Layout) else order[at.positions]
        return [Request(at.moved(rows))]

    @cached_property
    def row_groups(self) -> RowGroups | None:
        """The runs of outputs that stay in one block, unless they jump about too much."""
        stored = trace_row_groups(self.input)
        if not stored or isinstance(self.rows, Layout) or not len(self.rows):
            return None
        which = stored.offsets.searchsorted(self.rows.numpy(), "right")
        starts = np.flatnonzero(np.diff(which, prepend=-1, append=-1))
        return RowGroups(starts, stored.nbytes) if len(starts) <= 4 * len(stored.offsets) else None


def build_slice(node: Node, bounds: slice) -> Slice:
    start, stop, step = (
        None if bound is None else integer(bound, "a slice's bound")
        for bound in (bounds.start, bounds.stop, bounds.step)
    )
    return Slice((node,), start, stop, 1 if step is None else step)
