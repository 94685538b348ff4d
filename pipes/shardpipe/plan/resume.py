"""Saving an indexed plan's progress as a position in the order that the ranks share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from shardpipe.core.chunk import Chunk, Cursor
from shardpipe.core.info import ENDLESS, PlanInfo, Size
from shardpipe.core.node import Node, Traits, stage
from shardpipe.core.protocols import Indexed, Positions, Request, StreamContext, Streaming


class Resumable(Node):
    """It changes which position a count of outputs stands for."""

    def save(self, count: int) -> int | None:
        """How far all ranks have come once each has `count` outputs, or all but `-count`.

        None if the rows that they have used are not a prefix of one global order.
        """
        info = self.info
        if info.regrouped:
            return save_position(self.input, count)
        if info.ranks > 1 or info.size is None:
            return None
        return min(count, info.size) if count >= 0 else info.size + count

    def restore(self, position: int) -> Node:
        """What remains after `position`."""
        if self.info.regrouped:
            return self.on(restore_position(self.input, position))
        return Remainder((self,), position)


def save_position(node: Node, count: int) -> int | None:
    """`save`, for any node."""
    return node.save(count) if isinstance(node, Resumable) else Resumable.save(node, count)  # type: ignore[arg-type]


def restore_position(node: Node, position: int) -> Node:
    """`restore`, for any node."""
    if isinstance(node, Resumable):
        return node.restore(position)
    return Resumable.restore(node, position)  # type: ignore[arg-type]


@stage
class Remainder(Indexed, Streaming, Resumable):
    """What follows `count` outputs; in a stream, `count` outputs after `cursor`."""

    count: int
    cursor: Cursor = None
    stop: int | None = None  # where an indexed input is taken to end

    traits = Traits("select", keeps_order=True, arithmetic=True, regroups=False)

    def length(self, *sizes: Size) -> Size:
        if sizes[0] is None or (self.cursor is not None and sizes[0] != ENDLESS):
            return None
        return max((sizes[0] if self.stop is None else min(sizes[0], self.stop)) - self.count, 0)

    def derive(self, info: PlanInfo) -> PlanInfo:
        return info._replace(behind=self.count)

    def save(self, count: int) -> int | None:
        return save_position(self.input, self.count + count if count >= 0 else count)

    def locate(self, at: Positions) -> Sequence[Request]:
        return [Request(at.moved(at.positions + self.count))]

    def stream(self, context: StreamContext, cursor: Cursor) -> Iterator[Chunk]:
        skip = self.count if cursor is None else 0
        for chunk in context.open(self.input, self.cursor if cursor is None else cursor):
            if skip < len(chunk):
                yield chunk.cut(skip, len(chunk))
            skip = max(skip - len(chunk), 0)
