"""The lengths of a stored column, found without running any user's code."""

from __future__ import annotations

import re
from collections.abc import Callable, Generator, Hashable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO, Protocol, cast, runtime_checkable

import numpy as np
import torch
from numpy.typing import NDArray

from shardpipe.core.block import Block, Ints
from shardpipe.core.errors import Interrupted, add_context
from shardpipe.core.fingerprint import digest
from shardpipe.core.node import Node
from shardpipe.core.protocols import (
    Applying,
    Choice,
    Positions,
    Reading,
    RowGroups,
    positions,
    requests_of,
    row_groups_of,
)
from shardpipe.core.slice_size import SliceSizer
from shardpipe.core.source import BlockSource
from shardpipe.execution.locate import locate
from shardpipe.stages.apply import Apply, MapColumns
from shardpipe.stages.combine import Concat, Cycle
from shardpipe.stages.decode import Decode
from shardpipe.stages.exclude import Exclude
from shardpipe.stages.lanes import Lanes
from shardpipe.stages.memory_cache import MemoryCache
from shardpipe.stages.order import Reindex, Slice
from shardpipe.stages.origin import WithOrigin
from shardpipe.stages.packing.measure import Longest, measure, splits
from shardpipe.stages.packing.missing_column import Presence
from shardpipe.stages.packing.parsed import Parsed
from shardpipe.stages.rows import Map, RandomMap, SeededMap
from shardpipe.stages.shuffle import Shuffle, Split
from shardpipe.stages.widen import Widen
from shardpipe.storage.cache import cached, shared
from shardpipe.storage.files import File
from shardpipe.storage.indexes import Scanned, indexed
from shardpipe.storage.indexes.portable import IndexedFiles
from shardpipe.storage.mapped import map_file

_FORMAT = 1
_FIELD = re.compile(r"(^|\.)json\.(?!gz$)|\.duration$")
_ROWS = 2**15  # that a scan announces, and reads at most, at a time


def keeps(node: Node, name: Hashable) -> bool:
    """Whether it is a one-to-one stage that is sure to leave the column's lengths alone."""
    if isinstance(name, Longest):
        return all(keeps(node, own) for own in name.names)
    if type(node) in (Map, SeededMap, RandomMap, MapColumns) or isinstance(node, Apply):
        selection = cast(Map, node).selection
        written = selection.inputs if selection.output is None else (selection.output,)
        written = node.outputs if isinstance(node, Apply) else written
        read = name, *(outer for outer, _ in splits(name))
        return bool(selection.inputs) and isinstance(name, str) and {*read}.isdisjoint(written)
    if isinstance(node, Decode):  # these are measured alike before and after it
        return isinstance(name, str) and bool(_FIELD.search(name))
    if isinstance(node, WithOrigin | Exclude):
        return name is not None
    return node.traits.one_to_one and (isinstance(node, Widen) or not isinstance(node, Applying))


def _plain_names(name: Hashable) -> list[str]:
    """The columns whose first axes are measured; none if anything else is."""
    names, dim = Longest.of(name)
    plain = [own for own in names if isinstance(own, str)]
    return plain if len(plain) == len(names) and not dim else []


def _narrow(source: BlockSource, name: Hashable) -> BlockSource:
    """Without other columns where it can, since they may hold sound or images."""
    names = Longest.of(name).names
    outer = [next(splits(own), (own,))[0] for own in names]
    narrow = source.selecting(names)
    return source.selecting(outer) if narrow is source else narrow


def _known(source: Reading, name: Hashable) -> NDArray[Any] | None:
    """The lengths, if the source has them without reading the rows."""
    names = _plain_names(name)
    known = [own for own in map(source.source.lengths, names) if own is not None]
    return np.maximum.reduce(known) if names and len(known) == len(names) else None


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


def _write(parts: Iterator[NDArray[Any]], dtype: str, handle: BinaryIO) -> None:
    handle.writelines(part.astype(dtype).data for part in parts)


def kept(key: Any, dtype: str, build: Callable[[], Iterator[NDArray[Any]]]) -> NDArray[Any]:
    """Flat arrays end to end, mapped from the cache folder, where they are built once."""

    def write(path: Path) -> None:
        with open(path, "wb") as handle:
            _write(build(), dtype, handle)

    with open(cached(f"lengths {_FORMAT} {key!r}", write), "rb") as handle:
        return np.frombuffer(map_file(handle, handle.seek(0, 2)), dtype)


@dataclass(eq=False)
class Lengths:
    """Looks up one column's lengths through a `stored` plan, or a shuffle of one."""

    name: Hashable
    presence: Presence | None = None  # if an empty row would vanish
    dtype: str = "<u4"  # as they are stored
    _sources: dict[Hashable, Callable[[Ints], Any]] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return Lengths, (self.name, self.presence, self.dtype)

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

        def scan(file: File) -> Scanned:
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
        index, width = indexed(files, kind, scan), np.dtype(self.dtype).itemsize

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
            try:
                block = next(block for at, block in reading[0] if at == turn)
            except Exception as error:
                raise _placed(error, node, int(offsets[numbers[turn]])) from None
            _write(iter([measure(block, self.name)]), "<u4", handle)

        with ExitStack() as stack:
            for turn, (low, high) in enumerate(pairwise(cuts.tolist())):
                start = int(offsets[numbers[turn]])
                key = f"lengths {_FORMAT} {(node.version, self.name, start)!r}"
                known = np.frombuffer(shared(key, partial(write, turn)), "<u4")
                lengths[low:high] = known[rows[low:high] - start]
        return lengths

    def _scan(self, source: Reading, start: int, stop: int) -> Iterator[Ints]:
        source = replace(source, source=_narrow(source.source, self.name))
        lending = source.source.lending(names) if (names := _plain_names(self.name)) else None
        source = source if lending is None else replace(source, source=lending)
        source, sizer = source.on(), SliceSizer(_ROWS)  # a copy is a pass of its own
        announced = start
        try:
            while start < stop:
                if announced < min(start + _ROWS, stop):
                    source.expect(
                        positions(announced, announced := min(announced + _ROWS, stop), 0)
                    )
                at = positions(start, min(start + sizer.size, stop), 0)
                block, _, failed, _ = locate(source, at).run()
                failure = failed.error if failed else None
                lengths = measure(block, self.name)
                if isinstance(failure, ValueError) and not row_groups_of(source):
                    # A row that does not parse keeps a place, to fail or be skipped in its turn.
                    lengths = np.append(lengths, 1)
                elif failure:
                    raise Interrupted(block, failure)
                yield lengths
                sizer.record(len(lengths), block.nbytes())
                start += len(lengths)
        except Interrupted as bad:
            raise _placed(bad.cause, source, start + len(bad.done)) from None
        finally:
            source.finish()


def _placed(error: Exception, source: Reading, row: int) -> Exception:
    add_context(error, f"in measuring {source!r} at {source.site}, on {source.where(row)}")
    return error


def place_of(node: Node, position: int) -> str:
    """Where in the data a `stored` plan, or a shuffle of one in epoch 0, has this output."""
    at = Positions(torch.tensor([position], device="cpu"), 0)
    while not isinstance(node, Reading):
        if isinstance(node, Choice):
            which, at = node.choose(at)
            node = node.inputs[which[0]]
        else:
            node, at = node.input, requests_of(node, at)[0].at
    return node.source.where(int(at.positions))
