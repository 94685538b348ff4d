"""`cache`: running a plan once into a folder, by whichever processes come.

They share the work by locks on its parts, which a kill gives up. The manifest appears last.
"""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from itertools import count
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from shardpipe.core.chunk import Chunk
from shardpipe.core.chunk_reader import ChunkReader
from shardpipe.core.fingerprint import content_of, digest, order_of
from shardpipe.core.info import ENDLESS
from shardpipe.core.node import Node
from shardpipe.core.protocols import Reading, readers_of
from shardpipe.execution.sections import Section, converted, running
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
        (folder / "locks").mkdir(parents=True, exist_ok=True)
        remove_stale_temps(folder)
        sectioned = _sectioned(plan)
        parts = _shared(*sectioned, folder) if sectioned else _in_turn(plan, folder)
        with _lock(folder, "all"):
            if not (folder / MANIFEST).exists():
                sizes = [part_path(folder, number).stat().st_size for number in range(parts)]
                manifest = {"format": FORMAT, "key": key, "sizes": sizes}
                save(folder / MANIFEST, json.dumps(manifest).encode())
    files = [file for source in readers_of(node) for file in source.files]
    upstream = digest(order_of(node))[:12]
    return Reading((), CacheSource(Folder(folder), key, upstream, node.info.batch_axes, files))


def _lock(folder: Path, name: object) -> FileLock:
    return FileLock(folder / "locks" / str(name))


def _sectioned(node: Node) -> tuple[Node, Section] | None:
    """The plan over a section of its indexed part, if each row there makes its outputs alone."""
    if node.info.indexed:
        return (section := Section((node,))), section
    alone = node.traits.one_to_one or isinstance(node, Filter | Flatten)
    inner = _sectioned(node.input) if alone else None
    return inner and (node.on(inner[0]), inner[1])


def _shared(plan: Node, section: Section, folder: Path) -> int:
    size = section.input.info.size or 0
    rows = max(-(-size // _MOST_PARTS), -(-_FEWEST_ROWS // section.input.info.rows_per_output))
    parts, share = -(-size // rows), find_ranks().share
    # Ranks start far apart, so that each reads a run of the source.
    first = parts * share.id // share.total
    with running(plan, 0) as chunks:
        for timeout in 0, -1:  # then wait for others' parts, and do those of any that died
            for number in (*range(first, parts), *range(first)):
                if (path := part_path(folder, number)).exists():
                    continue
                try:
                    turn = _lock(folder, number).acquire(timeout)
                except Timeout:
                    continue
                with turn:
                    if not path.exists():
                        section.bounds[:] = number * rows, (number + 1) * rows
                        with atomic_write(path) as handle:
                            _fill(handle, chunks(None))
    return parts


def _in_turn(plan: Node, folder: Path) -> int:
    """One process at a time goes on from the cursor after the last part."""
    with running(plan, 0) as chunks, _lock(folder, "stream"):
        reader, after = None, {"mark": None, "ended": False}
        for number in count():
            if after["ended"]:
                break
            path = part_path(folder, number)
            note = path.with_suffix(".json")
            if not reader and path.exists() and note.exists():
                after = json.loads(note.read_bytes())
                continue
            reader = reader or ChunkReader(chunks(after["mark"]))
            with atomic_write(path) as handle:
                _fill(handle, reader.upto(nbytes=_PART_BYTES))
                after = {"mark": reader.cursor(), "ended": reader.ended}
                save(note, json.dumps(after).encode())
    return number


def _fill(handle: BinaryIO, chunks: Iterable[Chunk]) -> None:
    for piece in converted(chunks, encoded, _PIECE_BYTES, "cache()"):
        write_piece(handle, piece)
    synced(handle)
