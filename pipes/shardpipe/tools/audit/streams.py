"""Checking streamed plans, which have to be run."""

from __future__ import annotations

import zlib
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np

from shardpipe.core.block import Ints
from shardpipe.core.chunk import Chunk, Cursor
from shardpipe.core.node import Node, Traits, rewrite, stage
from shardpipe.core.protocols import StreamContext, Streaming, readers_of
from shardpipe.execution.run import run
from shardpipe.formats.records.jsonl_writer import to_json
from shardpipe.plan.sharding import FileStream
from shardpipe.plan.split import Shard
from shardpipe.tools.audit.counts import Reason, report_rows

_COMPARED_ITEMS = 10_000


@dataclass
class Record:
    """What passed one point of one rank's plan."""

    keys: list[Ints] = field(default_factory=lambda: [np.arange(0)])
    digests: list[int] = field(default_factory=list)
    ended: bool = False
    epoch: int = 0


@stage
class _Tap(Streaming):
    record: Record
    by_value: bool = False

    traits = Traits("select", keeps_order=True, streams=True)

    def stream(self, context: StreamContext, cursor: Cursor) -> Iterator[Chunk]:
        if self.record.ended:  # a later round of a cycle
            yield from context.open(self.input, cursor)
            return
        self.record.epoch = context.epoch
        for chunk in context.open(self.input, cursor):
            if not self.by_value:
                self.record.keys.append(chunk.keys().numpy())
            elif room := _COMPARED_ITEMS - len(self.record.digests):
                self.record.digests += map(_digest, chunk.block.rows()[:room])
            yield chunk
        self.record.ended = True


def _digest(item: Any) -> int:
    try:
        return zlib.crc32(to_json(item))
    except (TypeError, ValueError):  # all that can be compared of it is its type
        return zlib.crc32(type(item).__name__.encode())


def _join_keys(records: list[Record]) -> Ints:
    return np.concatenate([keys for record in records for keys in record.keys])


def _compare(
    name: str, whole: Record, shares: list[Record], shard: Shard | None = None
) -> dict[str, Any]:
    """With no `shard`, the ranks split a list of files."""
    offered, taken = _join_keys([whole]), _join_keys(shares)
    absent = int(np.isin(offered, taken, invert=True).sum())
    alike = len(offered) - len(np.unique(offered))
    again = max(len(taken) - len(np.unique(taken)) - alike, 0)
    ranks, reason = shard.info.ranks if shard else 1, Reason("")
    if not all(share.ended for share in shares):
        reason = Reason("the steps run", absent)
    elif shard and shard.uneven == "drop":
        reason = Reason("sharding_filter(uneven='drop')", len(offered) % ranks)
    return report_rows(name, len(offered), len(offered) - absent, again, [reason], float(ranks))


class Splits:
    """The rows on both sides of each split of a stream. A row's key stands for its place."""

    def __init__(self) -> None:
        self._shards: dict[int, tuple[Shard, Record]] = {}  # with the first rank's input
        self._files: dict[int, FileStream] = {}
        self._shares: defaultdict[int, list[Record]] = defaultdict(list)
        self._iterables: defaultdict[tuple[int, str], list[Record]] = defaultdict(list)

    def tapped(self, plan: Node) -> Node:
        """Call it for each rank in turn, and run what it returns."""
        numbers = count()

        def iterable(node: Node) -> Node:
            if node.inputs or node.info.indexed:
                return node
            self._iterables[next(numbers), f"{node!r} at {node.site}"].append(record := Record())
            return _Tap((node,), record, by_value=True)

        def shard(node: Node) -> Node:
            if isinstance(node, FileStream):
                self._files.setdefault(number := next(numbers), node)
                self._shares[number].append(record := Record())
                return _Tap((node,), record)
            if not isinstance(node, Shard) or node.info.indexed or node.info.ranks == 1:
                return node
            source, number = rewrite(node.input, iterable), next(numbers)
            if number not in self._shards:
                self._shards[number] = node, Record()
                source = _Tap((source,), self._shards[number][1])
            self._shares[number].append(record := Record())
            return _Tap((node.on(source),), record)

        return rewrite(plan, shard)

    def rows(self) -> Iterator[dict[str, Any]]:
        for number, stream in self._files.items():
            shares = self._shares[number][: stream.info.ranks]  # unsplit rows count once
            (reader,), whole = readers_of(stream), Record()
            if stream.info.ranks > 1 and all(share.ended for share in shares):
                with run(plan := _Tap((stream.on(reader.on()),), whole), shares[0].epoch) as runner:
                    deque(runner.open(plan, None), 0)
            else:  # the rest of the files may be far too much to read
                whole.keys = [np.unique(_join_keys(shares))]
            yield _compare(reader.name, whole, shares)
        for number, (shard, whole) in self._shards.items():
            name = f"the stream from {shard.input!r}"
            yield _compare(name, whole, self._shares[number], shard)

    def faults(self) -> Iterator[str]:
        for (_, name), (first, *others) in self._iterables.items():
            for rank, other in enumerate(others, 1):
                pairs = enumerate(zip(first.digests, other.digests, strict=False))
                if (item := next((i for i, (a, b) in pairs if a != b), None)) is not None:
                    yield (
                        f"item {item} of {name} differs between ranks 0 and {rank}, so the split "
                        "loses and repeats rows; it must give the same items everywhere"
                    )
                    break
