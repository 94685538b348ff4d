"""The base of formats that decode a block of rows at a time, into Arrow's columns."""

from __future__ import annotations

import copy
import hashlib
from abc import ABC, abstractmethod
from base64 import b64decode, b64encode
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from shardpipe.core.block import Block, Columns, Ints, Objects, offsets_of, spans
from shardpipe.core.blocks.views import Views
from shardpipe.core.errors import Interrupted, add_context
from shardpipe.core.lazy import cached_property
from shardpipe.core.protocols import RowGroups
from shardpipe.formats.hive import Folders, folder_values, has_partitions
from shardpipe.formats.tables.arrow_columns import conformed
from shardpipe.formats.tables.decoding import Decoder
from shardpipe.formats.tables.gathering import Groups
from shardpipe.formats.tables.packed import Packing
from shardpipe.storage.files import File, fingerprint
from shardpipe.storage.indexes import Indexes

PIECE_BYTES = 2**24  # a block of over twice this is decoded in pieces, and only as far as needed

Partition = dict[str, pa.Scalar]  # the columns that a file has from its folders


class Sizes(NamedTuple):
    rows: NDArray[Any]  # in each block of each file
    stated: int  # the bytes that the files state for the largest, which decide a shuffle's lanes
    largest: Ints  # (files,): at least the bytes of its largest block, once decoded
    row_bytes: int  # about the most that a row takes


@contextmanager
def reading(file: File, what: str) -> Iterator[None]:
    """Name the file in Arrow's errors."""
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        if file.path not in str(error):
            add_context(error, f"in {file.path}, which is cut short, damaged or no {what} file")
        raise


class Tables(ABC):
    """The blocks of some files. Copies of a node share one.

    The index has the early arrays "rows" and "bytes", with an entry for each of a file's blocks.
    """

    reader: str  # "read_parquet"
    selection = ""  # the arguments that decide which rows there are
    settings: Any = ()  # what shapes a file's rows, besides the schema and the file's path
    mapped = False  # whether single rows are cheap
    lends = False  # whether it has only lists of numbers, which it gives as `Views`

    def __init__(self, index: Indexes, schema: pa.Schema, options: Any = None) -> None:
        """`options` has whatever else shapes the values."""
        self.index, self.files, self.schema = index, index.files, schema
        self.fingerprint = fingerprint(self.files)
        facts = repr((self.reader, index.version, options)).encode()
        self.version = hashlib.sha256(facts + schema.serialize().to_pybytes()).hexdigest()[:32]
        self.form = self.version  # it names decoded pieces
        self.decodes: dict[int, tuple[int, int]] = {}  # by piece: the last epoch, and how often

        # A corpus may have tens of millions of blocks, so the others go by file or by bisection.
        self.rows, stated, largest, self.row_bytes = self.sizes()
        self._firsts = offsets_of(index.counts("rows"))  # each file's first block, empty ones too
        offsets = np.zeros(len(self.rows) + 1, np.int64)
        offsets[1:] = self.rows
        np.cumsum(offsets, out=offsets)
        self.file_offsets = offsets[self._firsts]
        self.packing = Packing(schema, rows=int(offsets[-1]))
        if not self.rows.all():
            offsets = offsets[np.append(self.rows != 0, True)]
        self.blocks, self.starts = RowGroups(offsets, stated), offsets[:-1]  # the pieces' starts
        self._cuts = np.maximum(largest // PIECE_BYTES, 1)  # pieces in each of a file's blocks
        self._weights = largest // self._cuts
        if (self._cuts > 1).any():
            self.form += f" {hashlib.sha256(self._cuts.tobytes()).hexdigest()[:16]}"
            rows = np.diff(offsets)
            steps = -(-rows // self._cuts[self._file_at(self.starts)])
            firsts = offsets_of(counts := -(-rows // steps))
            self.starts = self.starts.repeat(counts) + spans(0 * rows, firsts) * steps.repeat(
                counts
            )

    def unpacked(self, names: Sequence[str]) -> Self:
        """The same blocks, of which only these columns are decoded, and left as Arrow has them."""
        own = copy.copy(self)
        vars(own).pop("scanned", None)
        own.schema = pa.schema(map(self.schema.field, names))
        own.packing, own.decodes = Packing(own.schema, gathered=False), {}
        own.form = f"{self.form} {list(names)}"
        return own

    @cached_property
    def scanned(self) -> Tables:
        """For a pass in storage order. A remote block has one form, so that it is fetched once."""
        if self.lends or any(file.remote for file in self.files):
            return self
        return self.unpacked(self.schema.names)

    def sizes(self) -> Sizes:
        rows = self.index.joined("rows")
        sizes = self.index.joined("bytes") * (rows > 0)
        largest = self.index.reduced(np.maximum, "rows", sizes)
        row_bytes = (sizes // np.maximum(rows, 1)).max(initial=1)
        return Sizes(rows, int(largest.max()), largest, int(row_bytes))

    @abstractmethod
    def decode(self, number: int, block: int, rows: int) -> Iterator[pa.RecordBatch]:
        """One of a file's blocks, best in batches of about `rows`."""

    def totals(self, column: str) -> Ints | None:
        return None

    def lengths(self, column: str) -> Ints | None:
        return None

    def _file_at(self, rows: Any) -> Any:
        return self.file_offsets.searchsorted(rows, "right") - 1

    def file_of(self, block: int) -> File:
        return self.files[int(self._file_at(self.blocks.offsets[block]))]

    def owner(self, piece: int) -> int:
        """The block that a piece is in."""
        return int(self.blocks.offsets.searchsorted(self.starts[piece], "right")) - 1

    def weigh(self, piece: int) -> int:
        return int(self._weights[self._file_at(self.starts[piece])])

    def pieces_of(self, block: int) -> tuple[int, int]:
        first, stop = self.starts.searchsorted(self.blocks.offsets[block : block + 2]).tolist()
        return first, stop

    def pieces(self, block: int) -> Iterator[pa.RecordBatch]:
        """A block's pieces, packed."""
        start, stop = self.blocks.offsets[block : block + 2].tolist()
        number, left = int(self._file_at(start)), stop - start
        ends = self.rows[slice(*self._firsts[number : number + 2])].cumsum()
        within = int(ends.searchsorted(start - self.file_offsets[number], "right"))
        step = -(-left // int(self._cuts[number]))
        waiting, count = [], 0
        for batch in self.decode(number, within, step):
            waiting.append(conformed(batch, self.schema))
            count += len(batch)
            while count >= (size := min(step, left)) > 0:
                whole = pa.concat_batches(waiting) if len(waiting) > 1 else waiting[0]
                count, left = count - size, left - size
                waiting = [whole.slice(size)] if count else []
                yield self.packing.pack(whole.slice(0, size) if len(whole) > size else whole)
        if left:
            raise OSError(f"{self.file_of(block).path} lacks {left} rows; is it being written?")

    def lend(self, positions: Ints, decoder: Decoder, epoch: int) -> Block | None:
        """None if the rows must be `read`, which also finds the place of an error."""
        groups = Groups(self.starts, positions)
        counts = groups.counts()
        try:
            found = [piece.lists for piece in decoder.get(list(counts), epoch)]
        except Exception:
            return None
        if not all(found):
            return None
        decoder.used(counts)
        columns: dict[str, Block] = {}
        for name, own in zip(self.schema.names, zip(*found, strict=True), strict=True):
            stores, offsets = zip(*own, strict=True)
            bounds = Views(offsets, groups.which, groups.within, np.full(len(positions), 2))
            starts, stops = bounds.laid(np.dtype(np.int64)).reshape(-1, 2).T
            columns[name] = Views(stores, groups.which, starts, stops - starts)
        return Columns(columns)

    def read(self, positions: Ints, decoder: Decoder, epoch: int) -> Block:
        if not len(positions):
            return Objects([])
        groups = Groups(self.starts, positions)
        counts, parts = groups.counts(), list[pa.RecordBatch]()
        try:
            parts.extend(piece.batch for piece in decoder.get(list(counts), epoch))
        except Exception as error:
            before = self.read(positions[: groups.first(len(parts))], decoder, epoch)
            raise Interrupted(before, error) from None
        decoder.used(counts)
        return self.packing.gather(parts, groups)


def schema_text(schema: pa.Schema) -> str:
    """For the "schema" of a scan's info."""
    return b64encode(schema.remove_metadata().serialize()).decode()


def stored_schemas(index: Indexes) -> list[tuple[int, pa.Schema]]:
    """By file. One with no rows has whatever types its writer fell back on, and is left out.

    Where no folder adds a column, the first file with each schema stands for the others.
    """
    numbers = np.flatnonzero(index.reduced(np.maximum, "rows", index.summary.early["rows"]))
    if not has_partitions(index.files):
        numbers = np.sort(numbers[np.unique(index.summary.which[numbers], return_index=True)[1]])
    parse = cache(lambda text: pa.ipc.read_schema(pa.py_buffer(b64decode(text))))
    return [(n, parse(index.info[n]["schema"])) for n in numbers.tolist() or [0]]


def partitioned(
    files: Sequence[File], given: Sequence[str], stored: Sequence[tuple[int, pa.Schema]]
) -> tuple[list[Partition], list[tuple[str, pa.Schema]]]:
    """Each file's partition, and the `stored` schemas by path with those columns added.

    `given` has the paths as the user spelled them. A file's own column wins over a folder's.
    """
    values, texts = folder_values(files, given)
    partitions: list[Partition] = [own and partition_of(own, texts) for own in values]
    schemas = []
    for number, schema in stored:
        own = {k: v for k, v in partitions[number].items() if k not in schema.names}
        partitions[number], extra = own, [(name, value.type) for name, value in own.items()]
        schemas.append((files[number].path, pa.schema([*schema, *extra]) if own else schema))
    return partitions, schemas


def partition_of(own: Folders, texts: set[str]) -> Partition:
    return {k: pa.scalar(own[k], pa.large_string() if k in texts else pa.int64()) for k in own}


def with_partition(batch: pa.RecordBatch, own: Partition, schema: pa.Schema) -> pa.RecordBatch:
    """Add those of its columns that `schema` has."""
    for name in own and own.keys() & schema.names:
        batch = batch.append_column(name, pa.repeat(own[name], len(batch)))
    return batch
