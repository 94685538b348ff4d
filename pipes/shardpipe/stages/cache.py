"""`cache`: running a plan once into a folder, by whichever processes come.

A folder is named by a digest of the key, the stages and the data. Where each file's outputs follow
from that file alone, the name leaves the files out. Each part is then named by its file, and each
set of files has a manifest of its own. A manifest appears last.
"""

from __future__ import annotations

import os
import re
import time
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count, pairwise, starmap
from typing import Any

import msgspec
import numpy as np
import torch

from shardpipe.core.block import Block, Ints
from shardpipe.core.blocks.typed import compact_tokens
from shardpipe.core.chunk import Chunk
from shardpipe.core.fingerprint import content_of, digest, order_of
from shardpipe.core.info import ENDLESS
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import Node, stage
from shardpipe.core.protocols import Applying, Context, Positions, Reading, RowStage, readers_of
from shardpipe.core.transform import Transform
from shardpipe.execution.cores import for_each
from shardpipe.execution.locate import locate
from shardpipe.execution.ranks.simulate import simulate_rank
from shardpipe.execution.sections import Section, find_position, write_sections, write_stream
from shardpipe.formats.cache import parts
from shardpipe.formats.cache.manifest import (
    FORMAT,
    MANIFEST,
    Manifest,
    numbered_part,
    read_manifest,
)
from shardpipe.formats.cache.parts import CacheParts, Overtaken, Turns
from shardpipe.formats.cache.pieces import Origins
from shardpipe.formats.cache.source import open_cache
from shardpipe.plan.bind import Binding
from shardpipe.plan.sharding import WHOLE
from shardpipe.plan.topology import find_ranks
from shardpipe.stages.apply import Apply
from shardpipe.stages.expand import Flatten
from shardpipe.stages.filter import Filter
from shardpipe.stages.media.versions import version_loaded
from shardpipe.state.revisions import FIRST, at_revision
from shardpipe.storage.destinations import Destination, find_destination
from shardpipe.storage.files import File, sample_content, version_of
from shardpipe.storage.paths import Options

_NAMING = 1  # a part of the names of folders, which are those of format 1
_MOST_PARTS, _PARTS_PER_RANK = 256, 4  # but for one at each file's end
_FEWEST_ROWS, _USUAL_ROWS = 64, 4096  # of the source in a part
_CLAIMED_PARTS = 16  # at a time, by a process that is alone
_MOST_FILES = 2**15  # that get parts of their own, since each part takes a mapping
_PART_BYTES = 2**28  # of a stream that cannot be shared out
_SECTION = re.compile(r"(\w+)-(\d+)-(\d+)\.part")


def cached(node: Node, path: str | os.PathLike[str], key: str, options: Options) -> Node:
    if not isinstance(key, str) or not key:
        raise TypeError(f'cache(key) must be text that names the functions, as "v1", got {key!r}')
    if not node.info.settled:
        late = next(each for each in node.walk() if not each.info.settled)
        raise ValueError(
            f"a cache holds the rows of all ranks, so {late!r} at {late.site} must come after "
            "cache(); the ranks share the work of building it by themselves"
        )
    # It holds one epoch, in the order that its name has always stood for.
    builder = _Builder(Binding(node := at_revision(node, FIRST), simulate_rank(WHOLE), None).plan)
    if builder.plan.info.size == ENDLESS:
        raise ValueError("cache needs a pipe that ends; put it before cycle() and mix()")
    root = find_destination(path, options).absolute()
    named = [*_list_arguments(own.fn for own in node.walk() if isinstance(own, Apply))]
    # The content comes first, since finding the loaded files runs any iterable.
    whole = digest(_NAMING, key, content_of(node), *named)
    folder, name = root / (digest(whole, builder.loaded) if builder.loaded else whole), MANIFEST
    if not (manifest := read_manifest(folder, name)) and builder.reader:
        folder, name = (
            root / digest(FORMAT, key, _describe_recipe(node), *named),
            f"cache-{folder.name}.json",
        )
        manifest = read_manifest(folder, name)
    files = [file for source in readers_of(node) for file in source.files]
    upstream, axes = digest(order_of(node))[:12], node.info.batch_axes
    if not manifest:
        paths, sample = [file.path for file in files], sample_content(files) if files else ""
        manifest = builder.build(
            folder, name, Manifest(FORMAT, key, [], upstream, axes, paths, sample)
        )
    source = open_cache(folder, name, manifest)
    return Reading((), replace(source, upstream=upstream, batch_axes=axes, made_from=files))


def _list_arguments(transforms: Iterable[Transform]) -> Iterator[Any]:
    """The attributes of users' transforms. A built-in one shows its own in its stage's name."""
    for transform in transforms:
        if type(transform).__module__.startswith("shardpipe."):
            yield from _list_arguments(getattr(transform, "transforms", {}).values())
        elif isinstance(state := transform.__getstate__(), dict):
            # Ranks that differ only in their devices must find one folder.
            yield {name: own for name, own in state.items() if not _is_device(own)}
        else:
            yield state


def _is_device(value: Any) -> bool:
    return isinstance(value, torch.device) or (isinstance(value, str) and value.startswith("cuda:"))


def _describe_recipe(node: Node) -> list[Any]:
    """What makes a file's outputs, besides the file."""
    source, *stages = node.walk()
    assert isinstance(source, Reading)
    own = (content_of(stage)[1:] for stage in stages if not stage.traits.transparent)
    return [source.source.settings(), *own]


@dataclass
class _Builder:
    plan: Node

    @cached_property
    def _stages(self) -> list[Node]:
        """The plan's last stages, in which each row makes its outputs alone; then their input."""
        stages = [self.plan]
        while (last := stages[-1]).traits.one_to_one or isinstance(last, Filter | Flatten):
            stages.append(last.input)
        return stages

    @cached_property
    def _indexed(self) -> Node | None:
        """The node whose positions are shared out. With none, the plan is one stream."""
        return next((node for node in self._stages if node.info.indexed), None)

    @cached_property
    def reader(self) -> Reading | None:
        """The source, if each of its files can be done alone."""
        if isinstance(source := self._stages[-1], Reading) and source.source.settings() is not None:
            return source if len(source.files) <= _MOST_FILES else None
        return None

    @cached_property
    def _spans(self) -> list[range] | None:
        """Each of the reader's files' positions."""
        offsets = self.reader.file_offsets if self.reader else None
        return None if offsets is None else list(starmap(range, pairwise(offsets.tolist())))

    @cached_property
    def loaded(self) -> list[list[str]]:
        return version_loaded(self.plan, self._spans)

    def build(self, folder: Destination, name: str, manifest: Manifest) -> Manifest:
        folder.remove_drafts()
        share = find_ranks().share
        if indexed := self._indexed:
            sections = self._cut(folder, indexed, share.total)
            names, first = [own for own, _ in sections], len(sections) * share.id // share.total
            own = {*names[first : len(names) * (share.id + 1) // share.total]}
            turns = Turns(folder, own if share.id else {*own, name}, parts.PATIENCE_SECONDS)
            store = CacheParts(folder, names.__getitem__, turns, self._trace, streamed=False)
            order = *range(first, len(names)), *range(first)  # so that each rank reads a run
            plan = _add_compact(_add_section(self.plan, indexed))
            rows = {number: sections[number][1] for number in order}
            # Other ranks fill a rank's pauses, and should be free to take its parts.
            write_sections(store, plan, 0, rows, _CLAIMED_PARTS if share.total == 1 else 1)
            total = len(names)
        else:
            own = set() if share.id else {name}
            turns = Turns(folder, own, parts.STREAM_PATIENCE_SECONDS)
            store, total = CacheParts(folder, numbered_part, turns, self._trace, streamed=True), 0
        with turns.claim(name, wait=True):
            if not turns.is_written(name):
                while not (indexed or total):
                    with suppress(Overtaken):
                        plan = _add_compact(self.plan)
                        total = write_stream(store, plan, 0, count(), nbytes=_PART_BYTES)
                manifest.parts, manifest.finished = store.describe(total), time.time()
                folder.save(name, msgspec.json.encode(manifest), keep=True)
        return read_manifest(folder, name) or manifest

    def _find_units(self, indexed: Node) -> list[tuple[str, range]]:
        """The runs of positions that no part crosses, each with a name for its outputs."""
        if not (self.reader and self._spans):
            return [("rows", range(indexed.info.size or 0))]
        # A row's random draws depend on its position, which other files move.
        placed = any(
            isinstance(node, Applying) and (node.key is not None or node.reads_positions)
            for node in self._stages[:-1]
        )
        files = for_each(File.pinned, self.reader.files, self.reader.files[0].remote)
        return [
            (digest(version_of([file]), len(rows), placed and rows.start, *loaded), rows)
            for file, rows, *loaded in zip(files, self._spans, *self.loaded, strict=True)
        ]

    def _cut(self, folder: Destination, indexed: Node, ranks: int) -> list[tuple[str, range]]:
        """Each part's name and positions. Those that are there stay, however they were cut."""
        size, unit = indexed.info.size or 0, indexed.info.rows_per_output
        wanted = max(min(size * unit // _USUAL_ROWS, _MOST_PARTS), _PARTS_PER_RANK * ranks)
        step = 1 << (max(size // wanted, _FEWEST_ROWS // unit, 1) - 1).bit_length()
        found = defaultdict[str, dict[int, int]](dict)
        for match in filter(None, map(_SECTION.fullmatch, sorted(folder.list()))):
            found[match[1]][int(match[2])] = int(match[3])
        sections = []
        for name, rows in self._find_units(indexed):
            start, starts = 0, [*sorted(found[name]), len(rows)]
            while start < len(rows):
                free = min(start - start % step + step, starts[bisect_right(starts, start)])
                stop = found[name].get(start, free)
                sections.append((f"{name}-{start}-{stop}.part", rows[start:stop]))
                start = stop
        return sections

    def _trace(self, chunks: list[Chunk]) -> Origins | None:
        """The files and rows that these outputs come from, unless the plan reads no file."""
        if not self._indexed:
            first = getattr(chunks[0].where(0), "origin", {})
            wheres = (chunk.where(row) for chunk in chunks for row in range(len(chunk)))
            return (
                _tabulate([getattr(w, "origin", {}) for w in wheres]) if first.get("file") else None
            )
        if not self._has_files:
            return None
        positions = np.concatenate(list(map(self._find_positions, chunks)))
        if not self.reader:
            return _tabulate(
                locate(self._indexed, Positions(torch.from_numpy(positions), 0)).origins()
            )
        path, row = self.reader.origin(int(positions[0]))
        return Origins([path or ""], np.zeros_like(positions), positions + (row - positions[0]))

    @cached_property
    def _has_files(self) -> bool:
        sources = readers_of(self.plan)
        return any(source.info.size and source.origin(0)[0] for source in sources)

    def _find_positions(self, chunk: Chunk) -> Ints:
        first, last = find_position(chunk, 0), find_position(chunk, len(chunk) - 1)
        if last - first == len(chunk) - 1 and not any(isinstance(n, Flatten) for n in self._stages):
            return np.arange(first, last + 1)
        return np.array([find_position(chunk, row) for row in range(len(chunk))])


def _tabulate(origins: list[dict[str, Any]]) -> Origins:
    numbers: dict[str, int] = {}
    which = [numbers.setdefault(origin.get("file", ""), len(numbers)) for origin in origins]
    return Origins(list(numbers), np.array(which), np.array([o.get("row", 0) for o in origins]))


def _add_section(node: Node, indexed: Node) -> Node:
    return Section((node,)) if node is indexed else node.on(_add_section(node.input, indexed))


@stage
class _Compact(RowStage):
    """Lists of Python's ints become arrays at once, before the collector has to look at them."""

    def apply(self, blocks: Sequence[Block], context: Context) -> Block:
        return compact_tokens(blocks[0])


def _add_compact(node: Node) -> Node:
    """Before a last `prefetch`, whose threads or processes then do that too."""
    passes = node.traits.transparent or isinstance(node, Section)
    return node.on(_add_compact(node.input)) if passes else _Compact((node,), site=node.site)
