"""From a row of the data to the ranks and steps that get it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import islice, pairwise
from typing import Any, NamedTuple

import numpy as np

from shardpipe.core.block import Ints
from shardpipe.core.info import ENDLESS
from shardpipe.core.node import Node
from shardpipe.core.protocols import Positions, Reading
from shardpipe.execution.ranks.simulate import first_chunks, simulate_rank
from shardpipe.execution.run import Pass
from shardpipe.formats.streamed.listing import FileNames
from shardpipe.plan.sharding import WHOLE
from shardpipe.plan.split import Shard
from shardpipe.stages.combine import Cycle
from shardpipe.stages.order import Reindex
from shardpipe.stages.origin import ORIGIN, WithOrigin
from shardpipe.stages.packing.excerpts import Excerpts
from shardpipe.stages.sampling.sample import Sample
from shardpipe.stages.shapes.tiles import Tile
from shardpipe.stages.shapes.windows import Window
from shardpipe.stages.transform import IterableTransform
from shardpipe.state.format import ResumePoint
from shardpipe.tools.audit.origins import with_origins
from shardpipe.tools.audit.trace import PIECE_ROWS, Route, branches, onward, pieces, sources

ENDLESS_ROWS = 10**9  # how far an endless plan is searched unless told
_REPEATING = Cycle, Excerpts, Reindex, Sample, Tile, Window


class Hit(NamedTuple):
    step: int
    rank: int


class Span(NamedTuple):
    epoch: int
    steps: int
    once: bool  # whether the first hit is enough


class Wanted(NamedTuple):
    routes: set[Route]  # one source may be reached in several ways, as by the sides of a split
    position: int
    place: str
    source: str
    origin: tuple[str | None, int]


def wanted(plan: Node, row: int, source: str | None, file: str | None) -> Wanted:
    """`row` counts within `file` if that is given, or else over all the source's files."""
    every = list(sources(plan))
    names = ", ".join(f"{number} ({name})" for number, (_, name, _) in enumerate(every))
    chosen = [own for n, own in enumerate(every) if source in (None, own[1], str(n))]
    if not chosen:
        raise ValueError(f"no source is called {source!r}; there are {names}")
    spans = [(r, name, node, span) for r, name, node in chosen for span in _spans(node, file)]
    if not spans:
        raise ValueError(f"the pipe reads no file whose path ends with {file!r}")
    if len({(repr(node), node.site, span) for _, _, node, span in spans}) > 1:
        remedy = "give more of its path, or " * bool(file)
        raise ValueError(f"that row is in several places; {remedy}pick a --source from {names}")
    _, name, node, span = spans[0]
    routes = {own[0] for own in spans}
    if listed := _listed_files(node):
        if len(span) > 1:
            raise ValueError("with index=False, a row has a number only in its file; pass --file")
        return Wanted(routes, row, f"{listed[span[0]]}, row {row}", name, (listed[span[0]], row))
    if row >= len(span):
        raise IndexError(f"row {row:,} is outside {file or node!r}, which has {len(span):,} rows")
    position = span[row]
    if not isinstance(node, Reading):
        return Wanted(routes, position, f"row {position}", name, (None, position))
    return Wanted(routes, position, node.where(position), name, node.origin(position))


def _listed_files(node: Node) -> list[str]:
    """The paths of a source whose rows are the files of a stream."""
    listing = isinstance(node, Reading) and node.source
    return list(listing.paths()) if isinstance(listing, FileNames) else []


def _ends_with(path: str, file: str) -> bool:
    return f"/{path}".endswith(f"/{file.removeprefix('./')}")


def _spans(node: Node, file: str | None) -> Iterator[range]:
    if file is None:
        yield range(min(ENDLESS if node.info.size is None else node.info.size, 2**63 - 1))
    elif listed := _listed_files(node):
        yield from (range(n, n + 1) for n, path in enumerate(listed) if _ends_with(path, file))
    elif isinstance(node, Reading) and node.file_offsets is not None:
        for start, stop in pairwise(node.file_offsets.tolist()):
            path = stop > start and node.origin(start)[0]
            if path and _ends_with(path, file):
                yield range(start, stop)


def search(
    plans: Sequence[Node], row: Wanted, span: Span, advance: Callable[[int], object]
) -> list[Hit]:
    """Look through the bound, indexed plans of all ranks, a band of steps at a time."""
    epoch, steps, once = span
    first, hits = plans[0], []
    several = len(row.routes) > 1 or any(isinstance(node, _REPEATING) for node in first.walk())
    band = max(PIECE_ROWS // first.info.rows_per_output, 1)
    for start in range(0, steps, band):
        for rank, plan in enumerate(plans):
            for at in pieces(plan, start, min(start + band, steps, plan.info.size or 0), epoch):
                found = np.unique(_hits(plan, at, (), row)) + int(at.positions[0])
                hits += [Hit(step, rank) for step in found.tolist()]
                advance(len(at.positions))
        if hits and (once or not several):
            break
    return sorted(hits)[: 1 if once else None]


def _hits(node: Node, at: Positions, route: Route, row: Wanted) -> Ints:
    """The indexes of the outputs that hold the row."""
    if not node.inputs:
        return np.flatnonzero(at.positions.numpy() == row.position)
    found = [np.arange(0)]
    for number, own, owners, _ in branches(node, at):
        inner = onward(node, route, number)
        if any(each[: len(inner)] == inner for each in row.routes):
            found.append(owners(_hits(node.inputs[number], own, inner, row)))
    hits = np.concatenate(found)
    if isinstance(node, Shard):  # padding repeats a row without delivering it
        hits = hits[at.positions.numpy()[hits] < min(node.real, 2**63 - 1)]
    return hits


def search_streams(
    plans: Sequence[Node], row: Wanted, span: Span, advance: Callable[[int], object]
) -> list[Hit]:
    """The same for streamed plans, which are run with each row's origin in it."""
    (file, number), (epoch, steps, once) = row.origin, span
    hits = []
    for rank, plan in enumerate(map(with_origins, plans)):
        marked = next(node for node in reversed(list(plan.walk())) if isinstance(node, WithOrigin))
        if joining := next((n for n in marked.walk() if _joins(n)), None):
            raise ValueError(
                f"a stream's rows cannot be followed through {joining!r} at {joining.site}; "
                "cache() the streamed stages to make the pipe indexed"
            )
        run = Pass(plan, ResumePoint(epoch), simulate_rank(WHOLE), None)
        outputs = (out for chunk in first_chunks(run, steps) for out in chunk.block.rows())
        for step, output in enumerate(islice(outputs, steps)):
            if not (places := set(_places(output))):
                raise ValueError(f"a function after the batch stage drops the column {ORIGIN}")
            if (row.source, file or "", number) in places:
                hits.append(Hit(step, rank))
                if once:
                    steps = step + 1
                    break
            advance(1)
    return sorted(hits)[: 1 if once else None]


def _joins(node: Node) -> bool:
    """Whether an output of several rows keeps the place of only one."""
    return node.traits.kind in ("batch", "group") or isinstance(node, IterableTransform)


def _places(output: Any) -> Iterator[tuple[str, str, int]]:
    if isinstance(output, list | tuple):
        yield from (place for row in output for place in _places(row))
    elif isinstance(output, dict) and ORIGIN in output:
        parts = (np.ravel(output[ORIGIN][name]).tolist() for name in ("source", "file", "row"))
        yield from zip(*parts, strict=True)
