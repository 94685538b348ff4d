"""Following positions down an indexed plan, which calls no stage's `apply`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from shardpipe.core.block import Ints
from shardpipe.core.node import Node
from shardpipe.core.protocols import Choice, Positions, positions, requests_of
from shardpipe.stages.memory_cache import MemoryCache
from shardpipe.stages.packing.excerpts import Excerpts

# The input taken at each node that has several. It names one source on all ranks and workers.
Route: TypeAlias = tuple[int, ...]
PIECE_ROWS = 2**15  # more would start torch's threads, which on a busy machine only spin


class Branch(NamedTuple):
    """What some outputs need of one input."""

    number: int
    at: Positions
    owners: Callable[[Ints], Ints]  # from indexes into `at` to those of the outputs
    grouped: bool  # whether an output may have several


def branches(node: Node, at: Positions) -> Iterator[Branch]:
    if not len(at.positions):
        return
    if isinstance(node, MemoryCache):  # it repeats epoch 0, and locates only the rows that it lacks
        yield Branch(0, Positions(at.positions, 0), np.asarray, False)
        return
    if isinstance(node, Excerpts):  # it does not locate the documents that it holds
        yield Branch(0, node.documents(at), np.asarray, False)
        return
    if isinstance(node, Choice):
        for number, (rows, own) in node.routes(at)[1].items():
            yield Branch(number, own, rows.take, False)
        return
    for number, (own, offsets) in enumerate(requests_of(node, at)):
        if offsets is None:
            yield Branch(number, own, np.asarray, False)
        elif len(own.positions):
            yield Branch(number, own, partial(_owners, offsets), len(node.inputs) == 1)


def _owners(offsets: Ints, rows: Ints) -> Ints:
    return offsets.searchsorted(rows, "right") - 1


def onward(node: Node, route: Route, number: int) -> Route:
    return (*route, number) if len(node.inputs) > 1 else route


def sources(node: Node, route: Route = (), label: str = "") -> Iterator[tuple[Route, str, Node]]:
    if not node.inputs:
        yield route, label or repr(node).partition("(")[0], node
    for number, source in enumerate(node.inputs):
        yield from sources(source, onward(node, route, number), label_of(node, number, label))


def label_of(node: Node, number: int, outer: str = "") -> str:
    """The name that the outermost mix gave this input, if any did."""
    return outer or (node.labels[number] if isinstance(node, Choice) else "")


def pieces(node: Node, start: int, stop: int, epoch: int) -> Iterator[Positions]:
    """These outputs, as many at a time as make tensor operations cheap."""
    most = max(PIECE_ROWS // node.info.rows_per_output, 1)
    for first in range(start, stop, most):
        yield positions(first, min(first + most, stop), epoch)
