"""`cache`: running a plan once into a folder, by whichever processes come.

The manifest appears last.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock

from shardpipe.core.chunk import Chunk
from shardpipe.core.chunk_reader import ChunkReader
from shardpipe.core.fingerprint import content_of, digest, order_of
from shardpipe.core.info import ENDLESS, PlanInfo
from shardpipe.core.node import Node
from shardpipe.core.protocols import Reading, readers_of
from shardpipe.execution.sections import Section, converted, write_sections, write_stream
from shardpipe.execution.simulate import simulate_rank
from shardpipe.formats.cache.pieces import encoded, write_piece
from shardpipe.formats.cache.source import FORMAT, MANIFEST, CacheSource, Folder, part_path
from shardpipe.plan.bind import Binding
from shardpipe.plan.sharding import WHOLE
from shardpipe.plan.topology import find_ranks
from shardpipe.stages.expand import Flatten
from shardpipe.stages.filter import Filter
from shardpipe.storage.atomic import atomic_write, remove_stale_temps, save, synced

_MOST_PARTS = 256
_FEWEST_ROWS = 64  # of the source, in a part
_PIECE_BYTES = 2**25
_PART_BYTES = 2**28  # of a stream that cannot be shared out


def cached(node: Node, path: str | os.PathLike[str], key: str) -> Node:
    if not isinstance(key, str) or not key:
        raise TypeError(f'cache(key) must be text that names the functions, as "v1", got {key!r}')
    if "://" in os.fspath(path):
        raise ValueError("cache(path) must be a local folder, or one that all ranks have mounted")
    if not node.info.settled:
        late = next(each for each in node.walk() if not each.info.settled)
        raise ValueError(
            f"a cache holds the rows of all ranks, so {late!r} at {late.site} must come after "
            "cache(); the ranks share the work of building it by themselves"
        )
    plan = Binding(node, simulate_rank(WHOLE), None).plan
    if plan.info.size == ENDLESS:
        raise ValueError("cache needs a pipe that ends; put it before cycle() and mix()")
    folder = Path(path).expanduser().absolute() / digest(FORMAT, key, content_of(node))
    if not (folder / MANIFEST).exists():
        _build(plan, folder, key)
    files = [file for source in readers_of(node) for file in source.files]
    upstream = digest(order_of(node))[:12]
    return Reading((), CacheSource(Folder(folder), key, upstream, node.info.batch_axes, files))


class _Store:
    """A part is its own receipt, but for a stream's, whose cursor is in a note beside it."""

    def __init__(self, folder: Path, streamed: bool) -> None:
        self._folder, self._streamed = folder, streamed

    def lock(self, name: object) -> FileLock:
        return FileLock(self._folder / "locks" / str(name))

    def receipt(self, number: int) -> dict[str, Any] | None:
        if (path := part_path(self._folder, number)).exists():
            with suppress(FileNotFoundError):
                return json.loads(path.with_suffix(".json").read_bytes()) if self._streamed else {}
        return None

    def write(self, number: int, chunks: Iterator[Chunk], stream: ChunkReader | None) -> None:
        with atomic_write(path := part_path(self._folder, number)) as handle:
            for piece in converted(chunks, encoded, _PIECE_BYTES, "cache()"):
                write_piece(handle, piece)
            synced(handle)
            if stream:
                note = {"mark": stream.cursor(), "ended": stream.ended}
                save(path.with_suffix(".json"), json.dumps(note).encode())


def _build(plan: Node, folder: Path, key: str) -> None:
    (folder / "locks").mkdir(parents=True, exist_ok=True)
    remove_stale_temps(folder)
    sectioned = _add_section(plan)
    store = _Store(folder, streamed=not sectioned)
    if sectioned:
        plan, source = sectioned
        size, share = source.size or 0, find_ranks().share
        rows = max(-(-size // _MOST_PARTS), -(-_FEWEST_ROWS // source.rows_per_output))
        parts = -(-size // rows)
        first = parts * share.id // share.total  # ranks start far apart, to each read a run
        write_sections(store, plan, 0, (*range(first, parts), *range(first)), rows)
    else:
        parts = write_stream(store, plan, 0, count(), "stream", nbytes=_PART_BYTES)
    with store.lock("all"):
        if not (folder / MANIFEST).exists():
            sizes = [part_path(folder, number).stat().st_size for number in range(parts)]
            manifest = {"format": FORMAT, "key": key, "sizes": sizes}
            save(folder / MANIFEST, json.dumps(manifest).encode())


def _add_section(node: Node) -> tuple[Node, PlanInfo] | None:
    """The plan over a section of its indexed part, if each row there makes its outputs alone."""
    if node.info.indexed:
        return Section((node,)), node.info
    alone = node.traits.one_to_one or isinstance(node, Filter | Flatten)
    inner = _add_section(node.input) if alone else None
    return inner and (node.on(inner[0]), inner[1])
