"""`Pipe.write`: which outputs go into which file, and which rank writes it."""

from __future__ import annotations

import logging
import os
from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import count
from typing import Any

from shardpipe.core.errors import integer
from shardpipe.core.fingerprint import content_of, digest, has_functions
from shardpipe.core.info import ENDLESS
from shardpipe.core.node import Node
from shardpipe.core.protocols import readers_of
from shardpipe.execution.sections import Section, running, write_sections, write_stream
from shardpipe.formats.writing.indexing import index_parts
from shardpipe.formats.writing.output import OutputFile
from shardpipe.formats.writing.parts import Parts
from shardpipe.plan.sharding import WHOLE, ShardingFilter
from shardpipe.plan.split import Shard
from shardpipe.session import Session
from shardpipe.state.history import restore_histories

_log = logging.getLogger("shardpipe")


def write(
    session: Session,
    path: str | os.PathLike[str],
    rows_per_file: int | None,
    overwrite: bool,
    options: Mapping[str, Any],
) -> list[str]:
    """Write the whole of the coming epoch, and begin none."""
    rows = None if rows_per_file is None else integer(rows_per_file, "write(rows_per_file)", 1)
    options = dict(options)
    key, target = options.pop("key", None), OutputFile(path, options)
    start = session.epoch_start()
    plan = restore_histories(Session(_allow_uneven(session.plan)).bound(), start)
    epoch = start.epoch
    if plan.info.size == ENDLESS:
        raise ValueError("this pipe is endless; write a header(n) of it")
    share = max((node.share for node in plan.walk() if isinstance(node, Shard)), default=WHOLE)
    if rows is None and share.total == 1:
        check_not_input(plan, map(target.locate, target.name_files(target.stem)))
        with running(plan, epoch) as open_plan:
            return [target.write(open_plan(), overwrite)]

    whole = _remove_split(plan) if rows and plan.info.indexed else None
    # By position in the whole, the parts are the same for any number of ranks.
    facts = content_of(whole) if whole else (content_of(session.plan), share.total)
    code = digest(key) if key is not None else None if has_functions(plan) else digest([])
    facts = digest(facts, epoch, rows, repr(sorted(target.options.items())))
    parts = Parts(target, share, facts, code)
    check_not_input(plan, parts.list_paths())
    kept, withdrawn = parts.begin(overwrite)
    if withdrawn:
        message = "write: writing %d parts of %s again; a rerun keeps parts only under key="
        _log.warning(message, withdrawn, target.path)
    if kept:
        message = "write: keeping %d finished parts of %s; overwrite=True writes them again"
        _log.warning(message, kept, target.path)
    if whole and rows:
        stop = -(-(whole.info.size or 0) // rows)
        sections = {n: range(n * rows, (n + 1) * rows) for n in range(share.id, stop, share.total)}
        write_sections(parts, Section((whole,)), epoch, sections)
    else:
        own = count(share.id, share.total)
        stop = write_stream(parts, plan, epoch, own, rows=rows or ENDLESS)
    paths = parts.end(range(share.id, stop, share.total))
    done = parts.all_ended()
    index_parts(parts.list_paths() if done else paths, options.get("storage_options"), done)
    return paths


def _allow_uneven(node: Node) -> Node:
    """Writers need not keep step, so no row is dropped or repeated to that end."""
    if isinstance(node, ShardingFilter) and node.splits_ranks:
        return replace(node, uneven="allow")
    return node.on(*map(_allow_uneven, node.inputs)) if node.inputs else node


def _remove_split(node: Node) -> Node | None:
    """The plan for all ranks together, unless its outputs depend on the split."""
    if isinstance(node, Shard):
        return node.input
    if node.traits.one_to_one:
        source = _remove_split(node.input)
        return source and node.on(source)
    return node if node.info.ranks == 1 else None


def check_not_input(plan: Node, paths: Iterable[str | os.PathLike[str]]) -> None:
    """Refuse to replace a file that the plan reads, under any of its names."""
    if not (targets := {found: path for path in paths if (found := _identify(os.fspath(path)))}):
        return
    for source in readers_of(plan):
        for name in source.source.paths():
            if path := targets.get(_identify(name)):
                raise FileExistsError(f"{path} is an input of this pipe; choose another name")


def _identify(path: str) -> Hashable:
    if "://" in path:
        return path
    with suppress(OSError):
        return (status := os.stat(path)).st_dev, status.st_ino
    return None
