"""Any function from an iterable to an iterable, as a stage."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from inspect import unwrap
from itertools import chain
from typing import Any

from torch.utils.data import IterDataPipe

from shardpipe.core.chunk import Chunk, Cursor, in_pieces
from shardpipe.core.errors import name_of
from shardpipe.core.node import ENDLESS, Node, Size, StreamContext, stage
from shardpipe.formats.iterable import chunked


@stage
class IterableTransform(Node):
    """The function's state is its own secret, so a resume replays it from the start."""

    fn: Callable[..., Iterable[Any]]

    streams = True

    def __repr__(self) -> str:
        return f"transform({name_of(self.fn)})"

    @property
    def identity(self) -> str:
        return "transform()"

    @property
    def batch_axes(self) -> int:
        return 0  # its outputs may be anything

    @property
    def calls_user(self) -> bool:
        return True

    def length(self, *sizes: Size) -> Size:
        return None

    def stream(self, flow: StreamContext, cursor: Cursor) -> Iterator[Chunk]:
        return chunked(
            self, lambda: iter(self.fn(*(Rows(flow, n) for n in self.inputs))), flow, cursor
        )


class Rows(IterDataPipe[Any]):
    """A node's outputs. It is a DataPipe because torch's DataPipes accept nothing else."""

    def __init__(self, flow: StreamContext, node: Node) -> None:
        self.flow, self.node = flow, node

    def __iter__(self) -> Iterator[Any]:
        pieces = chain.from_iterable(map(in_pieces, self.flow.open(self.node, None)))
        return chain.from_iterable(piece.block.rows() for piece in pieces)

    def __len__(self) -> int:
        if self.node.size is None or self.node.size == ENDLESS:
            raise TypeError("the length of this pipe is unknown")
        return self.node.size


# torch's metaclass has wrapped it in microseconds of checks for each row.
Rows.__iter__ = unwrap(Rows.__iter__)  # type: ignore[method-assign]
