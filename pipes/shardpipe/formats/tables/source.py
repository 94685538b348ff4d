"""The source that reads `Tables`, with a schedule of decoding for each pass."""

from __future__ import annotations

import os
from collections.abc import Generator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from shardpipe.core.block import Block, Ints, join
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import Transient, stage
from shardpipe.core.protocols import Positions, RowGroups
from shardpipe.core.source import BlockSource
from shardpipe.formats.tables.arrow_columns import is_number_list, may_be_list
from shardpipe.formats.tables.base import Tables
from shardpipe.formats.tables.decoding import Decoder, Schedule
from shardpipe.formats.tables.gathering import Groups, is_scan
from shardpipe.storage.files import File, Patrol, check_local
from shardpipe.storage.mapped import sampled


@stage
class TableSource(BlockSource):
    tables: Tables

    reads_ahead = releases_gil = True

    def fingerprint(self) -> str:
        return f"{self.tables.reader}({self.tables.fingerprint}{self.tables.selection})"

    def version(self) -> str:
        return self.tables.version

    def settings(self) -> Any:
        tables = self.tables
        return tables.reader, tables.schema.serialize().to_pybytes(), tables.settings

    def files(self) -> Sequence[File]:
        return self.tables.files

    def __len__(self) -> int:
        return int(self.tables.file_offsets[-1])

    def file_offsets(self) -> Ints:
        return self.tables.file_offsets

    def row_groups(self) -> RowGroups | None:
        return None if self.tables.mapped else self.tables.blocks

    def slice_bytes(self) -> int:
        # Each slice costs Python for every column and every open block.
        gathered = 0 if self.tables.lends else self.tables.row_bytes * 2**12
        return min(max(len(self.tables.schema) * 2**18, gathered, 2**21), 2**23)

    def lengths(self, column: str) -> Ints | None:
        return self.tables.lengths(column)

    def block_totals(self, column: str) -> Ints | None:
        return self.tables.totals(column)

    def whole_blocks(self, numbers: list[int]) -> Generator[Block, None, None]:
        running = self._passes.get(os.getpid())
        schedule = running or Schedule(self.tables)
        tables = schedule.tables
        try:
            needed = [range(*tables.pieces_of(number)) for number in numbers]
            pieces = schedule.get([piece for own in needed for piece in own], 0)
            for own in needed:
                yield join([tables.packing.unpack(each.batch) for each in islice(pieces, len(own))])
        finally:
            if not running:
                schedule.close()

    def selecting(self, columns: Sequence[Any]) -> TableSource:
        known = {*columns} <= {*self.tables.schema.names}
        return replace(self, tables=self.tables.unpacked(columns)) if known else self

    def lending(self, columns: Sequence[str]) -> TableSource:
        tables, kinds = self.tables, {field.name: field.type for field in self.tables.schema}
        if not all(name in kinds and is_number_list(kinds.pop(name)) for name in columns):
            return self
        if any(map(may_be_list, kinds.values())):
            return self
        tables = tables.unpacked(columns)
        tables.lends = True
        return replace(self, tables=tables)

    def origin(self, row: int) -> tuple[str, int]:
        number = int(self.tables.file_offsets.searchsorted(row, "right")) - 1
        return self.tables.files[number].path, row - int(self.tables.file_offsets[number])

    @cached_property
    def _passes(self) -> dict[int, Schedule]:
        """Each pass runs its own copy of the source."""
        return Transient()

    @cached_property
    def _patrol(self) -> Patrol:
        return Patrol(self.tables.files)

    def prepare(self) -> None:
        check_local(self.tables.files)

    def expect(self, at: Positions) -> None:
        if not self.tables.mapped:
            positions = at.positions.numpy()
            if os.getpid() not in self._passes:
                tables = self.tables.scanned if is_scan(positions) else self.tables
                self._passes[os.getpid()] = Schedule(tables)
            schedule = self._passes[os.getpid()]
            schedule.expect(Groups(schedule.tables.starts, positions).counts(), _epoch(at))

    def finish(self) -> None:
        if schedule := self._passes.pop(os.getpid(), None):
            schedule.close()

    def read_at(self, at: Positions) -> Block:
        positions = at.positions.numpy()
        if self.tables.mapped and self._patrol.due:
            self._check(sampled(positions))
        decoder = self._passes.get(os.getpid()) or Decoder(self.tables)
        tables, epoch = decoder.tables, _epoch(at)
        if tables.lends and (views := tables.lend(positions, decoder, epoch)):
            return views
        try:
            return tables.read(positions, decoder, epoch)
        except Exception:
            if tables.mapped:  # rows may look bad because their file has changed or gone
                self._check(positions)
            raise

    def _check(self, positions: Ints) -> None:
        self._patrol.check((self.tables.file_offsets.searchsorted(positions, "right") - 1).tolist())


def _epoch(at: Positions) -> int:
    return at.epoch if isinstance(at.epoch, int) else int(at.epoch[0])
