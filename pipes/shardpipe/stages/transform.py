"""Any function from an iterable to an iterable, as a stage."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

from torch.utils.data import IterDataPipe

from shardpipe.core.chunk import Chunk, Cursor, in_pieces
from shardpipe.core.errors import name_of
from shardpipe.core.info import ENDLESS, PlanInfo, Size
from shardpipe.core.node import Node, Traits, stage
from shardpipe.core.protocols import StreamContext, Streaming
from shardpipe.formats.iterable import chunked


@stage
class IterableTransform(Streaming):
    """The function's state is its own secret, so a resume replays it from the start."""

    fn: Callable[..., Iterable[Any]]

    traits = Traits("expand", "python", streams=True, replays=True)

    def describe(self) -> str:
        return f"transform({name_of(self.fn)})"

    def fingerprint(self) -> str:
        return "transform()"

    def derive(self, info: PlanInfo) -> PlanInfo:
        return info._replace(batch_axes=0)  # its outputs may be anything

    def length(self, *sizes: Size) -> Size:
        return None

    def stream(self, context: StreamContext, cursor: Cursor) -> Iterator[Chunk]:
        return chunked(
            self, lambda: iter(self.fn(*(Rows(context, n) for n in self.inputs))), context, cursor
        )


class _Outputs:
    def __init__(self, context: StreamContext, node: Node) -> None:
        self.context, self.node = context, node

    def __iter__(self) -> Iterator[Any]:
        pieces = chain.from_iterable(map(in_pieces, self.context.open(self.node, None)))
        return chain.from_iterable(piece.block.rows() for piece in pieces)

    def __len__(self) -> int:
        if self.node.info.size is None or self.node.info.size == ENDLESS:
            raise TypeError("the length of this pipe is unknown")
        return self.node.info.size


class Rows(_Outputs, IterDataPipe[Any]):
    """A node's outputs. It is a DataPipe because torch's DataPipes accept nothing else.

    It inherits `__iter__`, as torch wraps a DataPipe's own in microseconds of checks for each row.
    """
