"""A plan in words: its stages, their lengths and outputs, and what it guarantees."""

from __future__ import annotations

import os
from collections.abc import Iterator

from shardpipe.core.info import ENDLESS
from shardpipe.core.node import Node
from shardpipe.execution.pools import why_inline
from shardpipe.integrations.datapipes import Enumerate
from shardpipe.plan.bind import check_tail
from shardpipe.plan.directives import Prefetch
from shardpipe.plan.resume import save_position
from shardpipe.plan.split import Shard, shares_of
from shardpipe.pretty import Doc, text, vcat
from shardpipe.session import Session
from shardpipe.stages.device import Staging
from shardpipe.stages.rows import Map
from shardpipe.state.format import layout_of
from shardpipe.state.resize import find_obstacle, is_shared
from shardpipe.tools.preview import Preview
from shardpipe.tools.tables import shortened, table

_WIDEST = 80


def explain(session: Session) -> str:
    try:
        return _describe(session.bound())
    except (RuntimeError, ValueError, IndexError) as error:
        return _describe(session.plan, str(error))


def _describe(plan: Node, problem: str | None = None) -> str:
    """`problem` says why the plan could not be fitted to this job's ranks."""
    preview = Preview()
    header = "stage", "outputs", "kind", "built at", "on", "an output"
    stages = table(header, _rows(plan, 0, preview), "<>")
    notes = [text("cannot run: ") >> problem] if problem else _notes(plan)
    return str(stages + "" + vcat([*(f"sample: {line}" for line in preview.problems), *notes]))


def _rows(node: Node, depth: int, preview: Preview) -> Iterator[tuple[str, ...]]:
    node = node.input if isinstance(node, Staging) else node  # a part of `to`
    name, inputs = repr(node), node.inputs
    if (
        node.traits.streams
        and inputs
        and isinstance(inputs[0], Map)
        and name == f"{inputs[0].name}()"
    ):
        name, inputs = repr(inputs[0]), inputs[0].inputs  # one call made both
    elif isinstance(node, Enumerate):
        name, inputs = "enumerate()", inputs[1:]
    for source in inputs:
        yield from _rows(source, depth + (len(inputs) > 1), preview)
    size = {None: "unknown", ENDLESS: "endless"}.get(node.info.size) or f"{node.info.size:,}"
    kind = "indexed" if node.info.indexed else "streamed"
    form, devices = preview.describe(node)
    name = "  " * depth + shortened(name, _WIDEST)
    yield name, size, kind, os.path.basename(node.site), devices, form


def _notes(plan: Node) -> Iterator[Doc]:
    try:
        check_tail(plan)
    except ValueError as error:
        yield text("cannot run: ") >> str(error)
    else:
        if plan.info.ranks > 1:
            yield text("steps: ") >> (
                "equal on all ranks" if plan.info.even else "may differ by rank"
            )
    elastic = not plan.info.indexed or save_position(plan, 1) is not None
    how = (
        "by seek"
        if plan.info.indexed
        else "exact, if the functions and iterables are deterministic"
    )
    if not is_shared(plan) and shares_of(plan):
        ranks = "on another world size, from all ranks' states"
        if obstacle := find_obstacle(plan):
            ranks = f"only on the same ranks, because of {obstacle!r} at {obstacle.site}"
        yield text("resume: ") >> vcat([how, ranks])
    elif tied := layout_of(plan, elastic=elastic):
        reason = "because a later stage reorders, repeats, joins or drops rows"
        yield text("resume: ") >> vcat([how, f"only with the same {', '.join(tied)},", reason])
    else:
        yield text("resume: ") >> f"{how}; with any world size and batch size"
    for node in plan.walk():
        yield from map(text, node.notes(plan.info.ranks))
        if isinstance(node, Shard) and node.info.ranks > 1 and not node.input.info.indexed:
            yield text("cost: ") >> "every rank runs the streamed stages before sharding_filter"
        if isinstance(node, Prefetch) and (why := why_inline(node, plan)):
            yield text("cost: ") >> f"{node!r} runs in the caller: {why}"
