"""The versions of the files that a plan's loaders read, by which a cache notices a change."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Hashable, Iterator
from functools import partial
from typing import Any

from shardpipe.core.columns import column
from shardpipe.core.node import Node
from shardpipe.core.protocols import readers_of
from shardpipe.execution.sections import Section, running
from shardpipe.media.decoders import DECODERS, split_extension
from shardpipe.plan.directives import SkipErrors
from shardpipe.stages.apply import Apply
from shardpipe.stages.decode import Decode
from shardpipe.stages.media.handles import Loader, bytes_or_path
from shardpipe.stages.rows import Map


def version_loaded(plan: Node, spans: list[range] | None) -> list[list[str]]:
    """For each loader, a digest of the files that each span of the plan's one reader names.

    With no `spans` it has one for all. The stages that make the paths are run to find them.
    """
    found = []
    for node in plan.walk():
        if isinstance(node, Apply) and isinstance(node.fn, Loader):
            source, names = node.input, node.selection.inputs[:1]
            while names and _keeps(source, names[0]):
                source = source.input
            source = _in_sections(source) if spans else source
            source = Map((source,), node.name, partial(_pick, names), site=node.site)
            for skip in [each for each in plan.walk() if isinstance(each, SkipErrors)][-1:]:
                source = skip.on(source)
            with running(source, 0) as open_plan:
                find, alone = node.fn.fetcher.watch(), len(readers_of(source)) == 1
                found.append(
                    [_digest(open_plan(None, own), find, alone) for own in spans or [range(0)]]
                )
    return found


def _digest(chunks: Any, find_versions: Any, alone: bool) -> str:
    text = ""
    for number, chunk in enumerate(chunks):
        values = list(_flatten(chunk.block.rows()))
        if alone and not number and values and all(isinstance(own, bytes) for own in values):
            break  # the source holds the files themselves, and is dear to read
        for version in find_versions(
            [own for own in values if own and isinstance(own, str | os.PathLike)]
        ):
            text = hashlib.sha256(f"{text}{version}".encode()).hexdigest()
    return text


def _keeps(node: Node, name: Hashable) -> bool:
    """Whether it is known to pass a column of paths on unchanged."""
    if isinstance(node, Apply):
        return bool(node.outputs) and isinstance(name, str) and name not in node.outputs
    return isinstance(node, Decode) and split_extension(name)[0] not in DECODERS


def _in_sections(node: Node) -> Node:
    return node.on(_in_sections(node.input)) if node.inputs else Section((node,))


def _pick(names: tuple[Hashable, ...], row: Any) -> Any:
    return column(row, *names) if names else row


def _flatten(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple):
        for item in value:
            yield from _flatten(item)
    elif value is not None:
        yield bytes_or_path(value)
