"""The base of formats whose records are spans of bytes. A format supplies a scan and a parse."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import islice, pairwise
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from shardpipe.core.block import Block, Ints, join, offsets_of
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import stage
from shardpipe.core.protocols import Positions, RowGroups
from shardpipe.core.source import BlockSource
from shardpipe.storage.cache import Buffer
from shardpipe.storage.files import File, all_mappable, check_local, fingerprint
from shardpipe.storage.indexes import Indexes, Scan, Scanned, indexed
from shardpipe.storage.mapped import MOST_MAPPED, MappedFiles
from shardpipe.storage.ranges import BLOCK_BYTES, RangeCache, fetching

MOST_RECORD_BYTES = 2**30
_UNMAPPED_ROWS = 2**10  # at a time, since each may need the index of another file
_BLOCKS = "block_rows", "block_starts", "block_bytes"


@dataclass(eq=False)
class Records:
    """Some records, ready to be copied out. Offsets count a file's bytes once decompressed."""

    index: Indexes
    numbers: Ints  # (records,): the file that each is in
    rows: Ints  # (records,): its number there
    buffers: Sequence[Buffer]
    which: Ints  # (records,): its buffer
    shifts: Ints  # (records,): from an offset in its file to one in its buffer
    mapped: MappedFiles | None  # if that is the one buffer

    def __len__(self) -> int:
        return len(self.rows)

    @cached_property
    def starts(self) -> Ints:
        return self.index.gather("starts", self.numbers, self.rows)

    @cached_property
    def stops(self) -> Ints:
        return self.index.gather("stops", self.numbers, self.rows)

    @property
    def nbytes(self) -> int:
        return int((self.stops - self.starts).sum())

    def cut(self, start: int, stop: int) -> Records:
        arrays = "numbers", "rows", "which", "shifts"
        return replace(self, **{name: getattr(self, name)[start:stop] for name in arrays})

    def data(self) -> list[bytes]:
        """The bytes of each."""
        return self.parts(slice(None), self.starts, self.stops)

    def parts(self, owners: Ints | slice, starts: Ints, stops: Ints) -> list[bytes]:
        """The bytes of spans, flattened. Those at `[..., i]` lie inside record `owners[i]`."""
        shifts = self.shifts[owners]
        lows, highs = (starts + shifts).ravel(), (stops + shifts).ravel()
        pairs = zip(lows.tolist(), highs.tolist(), strict=True)
        if self.mapped:
            self.mapped.approach(lows, highs)
            (buffer,) = self.buffers
            return [buffer[low:high] for low, high in pairs]
        which = np.broadcast_to(self.which[owners], starts.shape).ravel().tolist()
        return [self.buffers[i][low:high] for i, (low, high) in zip(which, pairs, strict=True)]

    def values(self, owners: Ints | slice, starts: Ints, dtype: DTypeLike) -> NDArray[Any]:
        """The same for spans that each hold one value of this type, with no Python for each."""
        item = np.dtype(dtype)
        data: Any
        if self.mapped and len(starts):
            data = self.mapped.gather(starts + self.shifts[owners], item.itemsize)
        else:
            data = bytearray().join(self.parts(owners, starts, starts + item.itemsize))
        return np.ndarray((len(starts), *item.shape), item.base, data)


def _with_blocks(scan: Scan, file: File) -> Scanned:
    """A file that has no way in but its start is one block."""
    arrays, info = scan(file)
    starts, stops = (np.asarray(arrays[name], np.int64) for name in ("starts", "stops"))
    rows = np.unique(starts.searchsorted(np.arange(0, file.size, BLOCK_BYTES)))
    rows = rows[rows < len(starts)][: 1 if file.sequential else None]
    sizes = np.maximum.reduceat(stops, rows) - starts[rows]
    blocks = np.diff(rows, append=len(starts)), starts[rows], sizes
    return Scanned({**arrays, **dict(zip(_BLOCKS, blocks, strict=True))}, info)


class _Blocks(RangeCache):
    """It fetches the offsets of a block's records ahead too."""

    def __init__(self, index: Indexes) -> None:
        rows, starts, sizes = map(index.joined, _BLOCKS)
        numbers = np.arange(len(index.files)).repeat(index.counts(_BLOCKS[0]))
        super().__init__(index.files, numbers, starts, starts + sizes)
        self._index, self.offsets = index, offsets_of(rows)
        self._firsts = offsets_of(index.counts("starts"))

    def __reduce__(self) -> tuple[Any, ...]:
        return _Blocks, (self._index,)

    def _load(self, block: int) -> Buffer:
        number = self.numbers[block]
        ends = self.offsets[block : block + 2] - self._firsts[number] - (0, 1)
        for name in "starts", "stops":
            self._index.gather(name, number, ends)
        return super()._load(block)


class Spans:
    """The records of some files. Copies of a node share one."""

    def __init__(self, files: Sequence[File], kind: str, scan: Scan) -> None:
        index = indexed(files, f"{kind} {BLOCK_BYTES}", partial(_with_blocks, scan), _BLOCKS)
        self.index, self.files = index, index.files
        self.firsts = offsets_of(index.counts("starts"))  # (files + 1,)
        self.fingerprint = fingerprint(self.files)
        self.ranges = ranges = None if all_mappable(self.files) else _Blocks(index)
        self.blocks = RowGroups(ranges.offsets, ranges.largest) if ranges else None
        self.mapped = None if self.ranges or len(files) > MOST_MAPPED else MappedFiles(self.files)

    def place(self, positions: Ints) -> tuple[Ints, Ints]:
        """The file that each is in, and its number there."""
        numbers = self.firsts.searchsorted(positions, "right") - 1
        return numbers, positions - self.firsts[numbers]

    def blocks_of(self, positions: Ints) -> Ints:
        assert self.blocks
        return self.blocks.offsets.searchsorted(positions, "right") - 1

    def read(self, positions: Ints) -> Records:
        numbers, rows = self.place(positions)
        if self.mapped:
            which, shifts = np.zeros(len(rows), np.int64), self.mapped.starts[numbers]
            buffers: list[Buffer] = [self.mapped.memory(shifts)]
        elif self.ranges:
            blocks = self.blocks_of(positions)
            buffers, which = self.ranges.get(blocks)
            shifts = -self.ranges.starts[blocks]
        else:
            starts, stops = (self.index.gather(name, numbers, rows) for name in ("starts", "stops"))
            spans = zip(numbers.tolist(), starts.tolist(), stops.tolist(), strict=True)
            buffers = [self.files[number].read(start, stop) for number, start, stop in spans]
            which, shifts = np.arange(len(rows)), -starts
        return Records(self.index, numbers, rows, buffers, which, shifts, self.mapped)


@stage
class SpanSource(BlockSource):
    """Subclass it with `reader`, `kind`, `scan` and `parse`, and make one with `over(files)`.

    Plain local files are mapped, and any row is cheap. Others are read in `blocks`.
    """

    spans: Spans
    columns: tuple[str, ...] | None  # for `parse` to keep; see `chosen`

    reader: ClassVar[str]  # "read_tar"
    kind: ClassVar[str]  # names the scan and its version in the cache: "tar 1"

    reads_ahead = True
    parsed_bytes = 2**23  # of records at a time, if only some columns are kept

    @staticmethod
    def scan(file: File) -> Scanned:
        """Arrays "starts" (rising) and "stops", with an offset in `file.stream()` for each record.

        Other arrays and the info are kept for `parse`, in `self.spans.index`. Raise, naming
        `file.path` and the place, if the file is damaged or a record ends past its end.
        """
        raise NotImplementedError

    def parse(self, records: Records) -> Block:
        """A row for each record. It may simply raise, and the runner finds the bad one."""
        raise NotImplementedError

    @classmethod
    def over(cls, files: Sequence[File], columns: Iterable[str] | None = None, **more: Any) -> Self:
        """`more` has the subclass's own fields."""
        names = chosen(cls.reader, columns)
        return cls(Spans(files, cls.kind, cls.scan), names, **more)

    def fingerprint(self) -> str:
        return f"{self.reader}({self.spans.fingerprint})"

    def version(self) -> str:
        return f"{self.reader} {self.columns} {self.spans.index.version}"

    def settings(self) -> dict[str, Any]:
        own = {field.name: getattr(self, field.name) for field in fields(self)}
        return {**own, "spans": self.reader}

    def files(self) -> Sequence[File]:
        return self.spans.files

    def __len__(self) -> int:
        return int(self.spans.firsts[-1])

    def file_offsets(self) -> Ints:
        return self.spans.firsts

    def selecting(self, columns: Sequence[Any]) -> BlockSource:
        if not {*columns} <= {*(self.columns or ())}:
            return self
        return replace(self, columns=tuple(columns))

    def row_groups(self) -> RowGroups | None:
        return self.spans.blocks

    def prepare(self) -> None:
        check_local(self.spans.files)

    def expect(self, at: Positions) -> None:
        if self.spans.ranges:
            self.spans.ranges.expect(self.spans.blocks_of(at.positions.numpy()))

    def finish(self) -> None:
        if self.spans.ranges:
            self.spans.ranges.finish()

    def read(self, rows: Ints) -> Block:
        try:
            return fetching(self._read, rows)
        except Exception:
            if len(rows) == 1:  # a row may look bad because its file was overwritten
                check_local([self.spans.files[self.spans.place(rows)[0][0]]])
            raise

    def _read(self, positions: Ints) -> Block:
        if len(positions) > _UNMAPPED_ROWS and not (self.spans.mapped or self.spans.ranges):
            parts = np.array_split(positions, -(-len(positions) // _UNMAPPED_ROWS))
            return join(list(map(self._read, parts)))
        records = self.spans.read(positions)
        # A slice is sized by its output, which may be a tiny part of the records.
        if not self.columns or (sizes := records.stops - records.starts).sum() <= self.parsed_bytes:
            return self.parse(records)
        pieces = offsets_of(sizes)[:-1] // self.parsed_bytes
        cuts = np.flatnonzero(np.diff(pieces, prepend=-1, append=-1))
        return join([self.parse(records.cut(*span)) for span in pairwise(cuts.tolist())])

    def origin(self, row: int) -> tuple[str, int]:
        (number,), (within,) = self.spans.place(np.array([row]))
        return self.spans.files[number].path, int(within)


def chosen(
    reader: str, columns: Iterable[str] | None, option: str = "columns"
) -> tuple[str, ...] | None:
    """A reader's `columns=`, checked."""
    if columns is None:
        return None
    names = tuple(columns) if isinstance(columns, list | tuple) else ()
    if not names or not all(isinstance(name, str) for name in names) or len({*names}) < len(names):
        raise ValueError(
            f'{reader}({option}) must be a list of different names, such as ["text"], '
            f"got {columns!r}"
        )
    return names


def require_columns(wanted: Iterable[str] | None, present: Iterable[str], where: str) -> None:
    """Raise if a wanted column is not present."""
    have = list(present)
    if unknown := [name for name in wanted or () if name not in have]:
        raise ValueError(f"{where} has no column {unknown[0]!r}; it has {have}")


def search_columns(
    wanted: Iterable[str], records: Iterable[Any], parse: Callable[[Any], Any], most: int
) -> None:
    """A row may lack a column, but a name that no early row has is taken for a slip."""
    names, seen, empty = list(wanted), dict[str, None](), True
    for record in islice(records, most if names else 0):
        empty = False
        with suppress(ValueError, TypeError):  # raised when the row is due
            seen |= dict.fromkeys({**parse(record)})
        if seen.keys() >= {*names}:
            return
    require_columns(() if empty else names, seen, f"the data, up to row {most},")
