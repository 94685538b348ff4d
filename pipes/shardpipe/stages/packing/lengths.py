"""The lengths of a stored column, found without running any user's code."""

from __future__ import annotations

import os
from collections.abc import Callable, Generator, Hashable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any, BinaryIO, Protocol, cast, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from shardpipe.core.block import Block, Ints
from shardpipe.core.errors import blaming
from shardpipe.core.fingerprint import digest
from shardpipe.core.node import Node, Transient
from shardpipe.core.protocols import (
    Choice,
    Positions,
    Reading,
    RowGroups,
    positions,
    requests_of,
    row_groups_of,
)
from shardpipe.execution.failures import fail
from shardpipe.execution.locate import locate
from shardpipe.formats.records.spans import SpanSource
from shardpipe.stages.combine import Concat, Cycle
from shardpipe.stages.lanes import Lanes
from shardpipe.stages.memory_cache import MemoryCache
from shardpipe.stages.order import Reindex, Slice
from shardpipe.stages.packing.excerpts import Parsed
from shardpipe.stages.packing.measure import Longest, measure
from shardpipe.stages.scanning import keeps, kept, scan, select_columns
from shardpipe.stages.shuffle import Shuffle, Split
from shardpipe.storage.cache import shared
from shardpipe.storage.files import File
from shardpipe.storage.indexes import Scanned, indexed
from shardpipe.storage.indexes.portable import IndexedFiles

_FORMAT = 1


def _plain_names(name: Hashable) -> list[str]:
    """The columns whose first axes are measured; none if anything else is."""
    names, dim = Longest.of(name)
    plain = [own for own in names if isinstance(own, str)]
    return plain if len(plain) == len(names) and not dim else []


def _known(source: Reading, name: Hashable) -> NDArray[Any] | None:
    """The lengths, if the source has them without reading the rows."""
    names = _plain_names(name)
    known = [own for own in map(source.source.lengths, names) if own is not None]
    return np.maximum.reduce(known) if names and len(known) == len(names) else None


def _read_whole(handle: BinaryIO, size: int) -> bytes:
    """For a few pages that is much cheaper than a mapping."""
    return os.pread(handle.fileno(), size, 0)


def stored(node: Node, name: Hashable) -> bool:
    """Whether it only picks stored rows, the same ones in the same order in every epoch."""
    if not node.inputs:
        if isinstance(node, Reading) and node.traits.calls_user:
            return _known(node, name) is not None
        return not node.traits.calls_user
    if isinstance(node, Shuffle) and not node.pinned:
        return False
    picks = isinstance(node, Concat | Cycle | Lanes | Reindex | Shuffle | Slice | Split)
    return (picks or keeps(node, name)) and all(stored(source, name) for source in node.inputs)


@runtime_checkable
class Counted(Protocol):
    """A source whose files may state how many values each block has."""

    def block_totals(self, column: str) -> Ints | None:
        """The values in each block's lists in this column, if that is known and none is empty."""


@runtime_checkable
class Measured(Protocol):
    """A source whose index has the lengths of single rows."""

    def lengths_at(self, column: str, rows: Ints) -> Ints | None:
        """None if it does not know them for this column."""


class _Blocks(Protocol):
    """What a `Counted` source has, unless it is `Measured`."""

    def whole_blocks(self, numbers: list[int]) -> Generator[Block, None, None]:
        """Their rows. A pass that announces some of them next does not read those again."""


@dataclass(eq=False)
class Presence:
    """Tells a file that lacks the packed column from one that has some empty documents.

    A reader with `columns=` gives None for a missing key, which `pack` takes for empty.
    """

    name: str
    _passed: set[str] = field(default_factory=set)  # paths

    def doubts(self, node: Reading) -> bool:
        return isinstance(node.source, SpanSource) and self.name in (node.source.columns or ())

    def check(self, node: Reading, empty: Ints) -> None:
        """Raise if one of these rows is in a file in which no row has the column."""
        if isinstance(node.source, SpanSource) and self.doubts(node):
            spans = node.source.spans
            for number in np.unique(spans.place(empty)[0]).tolist():
                if (path := spans.files[number].path) not in self._passed:
                    whole = replace(node, source=replace(node.source, columns=None))
                    self._search(whole, path, *spans.firsts[number : number + 2].tolist())
                    self._passed.add(path)

    def _search(self, whole: Reading, path: str, start: int, stop: int) -> None:
        step = 1
        seen: set[str] = set()
        while start < stop and self.name not in seen:
            block, _, failure, _ = locate(whole, positions(start, min(start + step, stop), 0)).run()
            rows = block.rows() + [None] * bool(failure)  # a bad row fails in its own turn
            seen.update(*(row for row in rows if isinstance(row, dict)))
            start, step = start + len(rows), min(2 * step, 256)
        if seen and self.name not in seen:
            raise ValueError(
                f"{path} has no column {self.name!r} to pack; it has {sorted(seen)[:20]}. "
                "Leave that file out, or read it apart and rename its column with map()"
            )


@dataclass(eq=False)
class Lengths:
    """Looks up one column's lengths through a `stored` plan, or a shuffle of one."""

    name: Hashable
    presence: Presence | None = None  # if an empty row would vanish
    dtype: str = "<u4"  # as they are stored
    _sources: dict[Hashable, Callable[[Ints], Any]] = field(default_factory=Transient)

    @property
    def _wide(self) -> np.dtype[Any]:
        return np.promote_types(self.dtype, np.int64)

    def of(self, node: Node, at: Positions, path: tuple[int, ...] = ()) -> Ints:
        if isinstance(node, Reading):
            if isinstance(node.source, Parsed):
                node = replace(node, source=node.source.source)
            if (key := (path, node.info.size)) not in self._sources:
                self._sources[key] = self._find(node)
            lengths: Ints = self._sources[key](at.positions.numpy()).astype(self._wide, copy=False)
            if self.presence:
                self.presence.check(node, at.positions.numpy()[lengths == 0])
            return lengths
        if isinstance(node, MemoryCache):  # which locates only the rows that it lacks
            return self.of(node.input, Positions(at.positions, 0), path)
        if not isinstance(node, Choice):
            return self.of(node.input, requests_of(node, at)[0].at, path)
        lengths = np.empty(len(at.positions), self._wide)
        for number, (rows, own) in node.routes(at)[1].items():
            lengths[rows] = self.of(node.inputs[number], own, (*path, number))
        return lengths

    def _find(self, source: Reading) -> Callable[[Ints], Any]:
        """A function from rows to their lengths."""
        own, files, names = source.source, source.files, _plain_names(self.name)
        if isinstance(own, Measured) and len(names) == 1:
            look_up = partial(own.lengths_at, names[0])
            if look_up(np.zeros(0, np.int64)) is not None:
                return look_up
        far = files and (files[0].remote or isinstance(files, IndexedFiles))
        if not far or (settings := own.settings()) is None or source.file_offsets is None:
            return self._all(source).__getitem__
        # As a scan of each file, it is divided among ranks, and goes into a portable index.
        firsts, numbers = source.file_offsets, dict[tuple[str, str], int]()

        def scan_file(file: File) -> Scanned:
            if not numbers:
                numbers.update({(each.path, each.address): n for n, each in enumerate(files)})
            start, stop = firsts[numbers[file.path, file.address] :][:2].tolist()
            parts = []
            for part in self._scan(source, start, stop):
                parts.append(part.astype(self.dtype).tobytes())
                if file.watch:
                    file.watch(0)
            return Scanned({"lengths": b"".join(parts)})

        kind = f"lengths {_FORMAT} {self.name!r} {self.dtype} {digest(settings)[:12]}"
        index, width = indexed(files, kind, scan_file), np.dtype(self.dtype).itemsize

        def read(rows: Ints) -> NDArray[Any]:
            which = firsts.searchsorted(rows, "right") - 1
            return index.runs("lengths", which, rows - firsts[which], width).view(self.dtype)[:, 0]

        return read

    def _all(self, source: Reading) -> NDArray[Any]:
        def build() -> Iterator[Ints]:
            source.prepare()
            known = _known(source, self.name)
            return self._scan(source, 0, source.info.size or 0) if known is None else iter([known])

        if source.version is None:
            return np.concatenate(list(build()))
        return kept((source.version, self.name), self.dtype, build)

    def of_blocks(self, node: Node, at: Positions) -> Ints:
        """`of`, for rows of a `Counted` source, a block's together. No other block is measured."""
        while not isinstance(node, Reading):
            node, at = node.input, requests_of(node, at)[0].at
        if isinstance(node.source, Measured):
            return self.of(node, at)
        rows, offsets = at.positions.numpy(), cast(RowGroups, row_groups_of(node)).offsets
        owners = offsets.searchsorted(rows, "right") - 1
        cuts = np.flatnonzero(np.diff(owners, prepend=-1, append=-1))
        numbers, lengths = owners[cuts[:-1]].tolist(), np.empty_like(rows)
        reading: list[Iterator[tuple[int, Block]]] = []

        def write(turn: int, handle: BinaryIO) -> None:
            if not reading:  # the later ones are likely to be missing too
                blocks = closing(cast(_Blocks, node.source).whole_blocks(numbers[turn:]))
                reading.append(enumerate(stack.enter_context(blocks), turn))
            start = int(offsets[numbers[turn]])
            with blaming(f"measuring {node!r} at {node.site}", lambda _: node.where(start)):
                block = next(block for at, block in reading[0] if at == turn)
            handle.write(measure(block, self.name).astype("<u4").data)

        with ExitStack() as stack:
            for turn, (low, high) in enumerate(pairwise(cuts.tolist())):
                start = int(offsets[numbers[turn]])
                key = f"lengths {_FORMAT} {(node.version, self.name, start)!r}"
                known = np.frombuffer(shared(key, partial(write, turn), _read_whole), "<u4")
                lengths[low:high] = known[rows[low:high] - start]
        return lengths

    def _scan(self, source: Reading, start: int, stop: int) -> Iterator[Ints]:
        own = select_columns(source.source, Longest.of(self.name).names)
        lending = own.lending(names) if (names := _plain_names(self.name)) else None
        source = replace(source, source=own if lending is None else lending).on()
        stage = f"measuring {source!r} at {source.site}"
        try:
            for block, failure, where in scan(source, start, stop):
                with blaming(stage, where):
                    lengths = measure(block, self.name)
                if failure and (source.row_groups or not isinstance(failure.error, ValueError)):
                    fail(failure._replace(stage=stage), failure.place)
                # A row that does not parse keeps a place, to fail or be skipped in its turn.
                yield np.append(lengths, 1) if failure else lengths
        finally:
            source.finish()
