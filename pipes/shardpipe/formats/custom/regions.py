"""Reading tiles from a public `Source`, through its `read_region`."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from shardpipe.core.block import Block, Columns, Dense, Ints
from shardpipe.core.node import stage
from shardpipe.core.protocols import RowGroups
from shardpipe.core.source import BlockSource, Wrapper
from shardpipe.formats.custom.calls import as_block
from shardpipe.formats.custom.source import CustomSource
from shardpipe.formats.memory import by_region, crop_rows, in_groups

_MOST_WASTE = 8  # values decoded for each one used; part of what decides the order of a shuffle
_MOST_HELD_BYTES = 2**28  # in one row group; so is this


@stage
class RegionSource(CustomSource):
    """It has `read_region`, and so promises that all its rows have the same shapes."""

    def example(self) -> Block | None:
        """No row if typed arrays tell their shapes without one, since one may be a whole scene."""
        none = np.arange(0)
        with suppress(Exception):
            values = self.caller.call("read", none).values()
            if all(getattr(each, "dtype", object) != np.dtype(object) for each in values):
                return as_block(self.caller.read("read", none))
        return as_block(self.fetch(np.zeros(1, np.int64))) if len(self) else None

    def deferring(self, sizes: dict[Hashable, tuple[int, ...]]) -> BlockSource | None:
        return Regions.of(self, sizes)


def _shapes(example: Columns) -> dict[Hashable, tuple[int, ...]]:
    """Of the columns that are arrays."""
    shapes = {}
    for name, column in example.columns.items():
        if isinstance(column, Dense):
            shapes[name] = tuple(column.tensor.shape[1:])
        elif len(column):
            shapes[name] = tuple(getattr(column.rows()[0], "shape", ()))
    return {name: shape for name, shape in shapes.items() if shape}


def _waste(shape: Sequence[int], chunk: Sequence[int], size: Sequence[int]) -> float:
    """About the values that are decoded for each one used, to read a part of this size."""
    axes = zip(shape, chunk, size, strict=False)
    return math.prod(min(n, part if part % c == 0 else part + c) / part for n, c, part in axes)


@stage
class Regions(Wrapper):
    """A source's rows, with their numbers in the `deferred` columns."""

    names: tuple[Hashable, ...]  # of all its columns
    rest: CustomSource | None  # which has the other columns
    parts: tuple[CustomSource, ...]  # one for each deferred column, or one that has them all
    held: RowGroups | None  # if its chunks are so large that tiles are best cut from whole ones

    @classmethod
    def of(cls, source: CustomSource, sizes: Mapping[Any, tuple[int, ...]]) -> Self | None:
        example, caller = source.example(), source.caller
        assert isinstance(example, Columns)
        names, shapes, deferred = tuple(example.columns), _shapes(example), tuple(sizes)
        others = [name for name in names if name not in sizes]
        if not shapes.keys() >= sizes.keys():
            return None
        if not caller.has("select"):
            # `read_region` cuts every array, so one that is to stay whole would need `read`.
            alone = shapes.keys() == sizes.keys()
            rest = source if others else None
            return cls(source, names, rest, (source,), None, deferred=deferred) if alone else None

        held, chunks = None, {name: caller.ask("chunk_shape", name) for name in sizes}
        wastes = [_waste((len(source), *shapes[k]), c, sizes[k]) for k, c in chunks.items() if c]
        if max(wastes, default=1) > _MOST_WASTE:
            row_bytes = sum(math.prod(shapes[k]) * _item_bytes(example.columns[k]) for k in sizes)
            held = source.row_groups() or RowGroups(np.arange(len(source) + 1), row_bytes)
            held = held if held.nbytes <= _MOST_HELD_BYTES else None
        rest = source.select(others) if others else None
        parts = tuple(source.select([name]) for name in sizes)
        return cls(source, names, rest, parts, held, deferred=deferred)

    def expect(self, at: Any) -> None:
        """Whole row groups are not read ahead for the sake of their regions."""

    def finish(self) -> None:
        for source in filter(None, (self.source, self.rest, *self.parts)):
            source.finish()

    @property
    def region_bytes(self) -> int:
        return self.held.nbytes if self.held else 0

    def read(self, rows: Ints) -> Block:
        columns = dict.fromkeys(self.deferred, Dense(torch.from_numpy(rows)))
        found: Any = {}
        if self.rest is self.parts[0]:  # the other columns come with the smallest region
            found = as_block(self.parts[0].fetch(rows, (slice(0, 1),)))
        elif self.rest and self.held and self.rest.row_groups():
            found = self.rest.recent(self.held, all_lanes=True).read(rows)
        elif self.rest:
            found = as_block(self.rest.fetch(rows))
        columns = (found.columns if self.rest else {}) | columns
        return Columns({name: columns[name] for name in self.names})

    def example(self) -> Block | None:
        return None

    def deferring(self, sizes: dict[Any, tuple[int, ...]]) -> BlockSource | None:
        return None

    def read_regions(
        self, columns: Sequence[Hashable], rows: Tensor, starts: Tensor, size: tuple[int, ...]
    ) -> list[Block]:
        if len(self.parts) < len(self.deferred):
            return self._read(self.parts[0], columns, rows.numpy(), starts.numpy(), size)
        read = self._cut if self.held else self._read
        parts = (self.parts[self.deferred.index(name)] for name in columns)
        pairs = zip(parts, columns, strict=True)
        return [read(part, [name], rows.numpy(), starts.numpy(), size)[0] for part, name in pairs]

    def _read(
        self, source: CustomSource, names: Any, rows: Ints, starts: Ints, size: tuple[int, ...]
    ) -> list[Block]:
        """One call for each place that tiles start at."""

        def read(own: Ints, region: tuple[slice, ...]) -> Block:
            found: Any = as_block(source.fetch(rows[own], region))
            for name in names:
                column = found.columns[name]
                tiles = column.tensor[:1] if isinstance(column, Dense) else column.rows()
                if odd := {tuple(np.shape(each)[: len(size)]) for each in tiles} - {size}:
                    wanted = f"arrays of the size {size} in column {name!r} for {region}"
                    raise source.caller.refuse("read_region", wanted, str(odd.pop()))
            return Columns({name: found.columns[name] for name in names})

        block: Any = by_region(starts, size, read)
        return [block.columns[name] for name in names]

    def _cut(
        self, source: CustomSource, names: Any, rows: Ints, starts: Ints, size: tuple[int, ...]
    ) -> list[Block]:
        assert self.held
        recent = source.recent(self.held, all_lanes=True)
        numbers = recent.offsets.searchsorted(rows, "right") - 1

        def cut(own: Ints) -> Block:
            (group,) = recent.get([int(numbers[own[0]])])
            whole = group.rows.columns[names[0]] if isinstance(group.rows, Columns) else None
            if not isinstance(whole, Dense):
                return self._read(source, names, rows[own], starts[own], size)[0]
            within, corners = map(torch.from_numpy, (rows[own] - group.start, starts[own]))
            return crop_rows(whole.tensor, within, corners, size)

        return [in_groups(numbers, cut)]


def _item_bytes(column: Block) -> int:
    return column.tensor.element_size() if isinstance(column, Dense) else 8
