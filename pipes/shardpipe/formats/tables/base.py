"""The base of formats that decode a block of rows at a time, into Arrow's columns."""

from __future__ import annotations

import copy
import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from operator import getitem
from typing import Any, Self

import numpy as np
import pyarrow as pa

from shardpipe.core.block import Block, Columns, Ints, Objects, offsets_of
from shardpipe.core.errors import Interrupted, add_context
from shardpipe.core.lazy import cached_property
from shardpipe.core.protocols import RowGroups
from shardpipe.core.views import Views
from shardpipe.formats.hive import folder_values
from shardpipe.formats.tables.arrow_columns import conformed
from shardpipe.formats.tables.decoding import Decoder
from shardpipe.formats.tables.gathering import Groups, picked
from shardpipe.formats.tables.packed import Packing
from shardpipe.storage.files import File, fingerprint
from shardpipe.storage.indexes import Indexes

PIECE_BYTES = 2**24  # a block of over twice this is decoded in pieces, and only as far as needed

Partition = dict[str, pa.Scalar]  # the columns that a file has from its folders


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

    The index has the arrays "rows" and "bytes", with an entry for each of a file's blocks.
    """

    reader: str  # "read_parquet"
    selection = ""  # the arguments that decide which rows there are
    mapped = False  # whether single rows are cheap
    lends = False  # whether it has only lists of numbers, which it gives as `Views`

    def __init__(self, index: Indexes, schema: pa.Schema, options: Any = None) -> None:
        """`options` has whatever else shapes the values."""
        self.index, self.files, self.schema = index, index.files, schema
        self.fingerprint = fingerprint(self.files)
        facts = repr((self.reader, index.version, options)).encode()
        self.version = hashlib.sha256(facts + schema.serialize().to_pybytes()).hexdigest()[:32]
        self.packing, self.form = Packing(schema), self.version  # `form` names decoded pieces
        self.decodes: dict[int, tuple[int, int]] = {}  # by piece: the last epoch, and how often

        rows, stated, sizes = self.sizes()
        if (stated != sizes).any():
            self.form += f" {hashlib.sha256(sizes.tobytes()).hexdigest()[:16]}"
        firsts = offsets_of(index.counts("rows"))  # each file's first block, empty ones counted
        self.file_offsets = offsets_of(rows)[firsts]
        self.kept = np.flatnonzero(rows)
        self._numbers = firsts.searchsorted(self.kept, "right") - 1
        self._within = self.kept - firsts[self._numbers]
        rows, sizes = rows[self.kept], sizes[self.kept]
        self.blocks = RowGroups(offsets_of(rows), int(stated[self.kept].max(initial=0)))

        self._steps = -(-rows // np.maximum(sizes // PIECE_BYTES, 1))  # rows in a piece
        counts = -(-rows // self._steps)
        self._firsts = offsets_of(counts)
        self.owners = owners = np.repeat(np.arange(len(rows)), counts)  # (pieces,): their blocks
        ordinals = np.arange(len(owners)) - self._firsts[owners]
        self.starts = self.blocks.offsets[owners] + ordinals * self._steps[owners]
        self.weights = (sizes // counts)[owners]
        self.row_bytes = int((sizes // rows).max(initial=1))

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

    def sizes(self) -> tuple[Ints, Ints, Ints]:
        """The rows in each block of each file, its stated bytes, and about those once decoded.

        The stated bytes decide the number of lanes, and so the order of a shuffle.
        """
        sizes = self.index.joined("bytes")
        return self.index.joined("rows"), sizes, sizes

    @abstractmethod
    def decode(self, number: int, block: int, rows: int) -> Iterator[pa.RecordBatch]:
        """One of a file's blocks, best in batches of about `rows`."""

    def totals(self, column: str) -> Ints | None:
        return None

    def lengths(self, column: str) -> Ints | None:
        return None

    def file_of(self, block: int) -> File:
        return self.files[int(self._numbers[block])]

    def pieces_of(self, block: int) -> tuple[int, int]:
        return int(self._firsts[block]), int(self._firsts[block + 1])

    def pieces(self, block: int) -> Iterator[pa.RecordBatch]:
        """A block's pieces, packed."""
        step, left = int(self._steps[block]), int(np.diff(self.blocks.offsets[block:][:2])[0])
        waiting, count = [], 0
        for batch in self.decode(int(self._numbers[block]), int(self._within[block]), step):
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
        which = groups.spread(np.repeat(np.arange(len(found)), groups.sizes))
        columns: dict[str, Block] = {}
        for name, own in zip(self.schema.names, zip(*found, strict=True), strict=True):
            stores, offsets = zip(*own, strict=True)
            bounds = list(map(getitem, offsets, groups.rows(pairs=True)))
            starts, stops = groups.spread(np.concatenate(bounds, dtype=np.int64)).T
            columns[name] = Views(stores, which, starts, stops - starts)
        return Columns(columns)

    def read(self, positions: Ints, decoder: Decoder, epoch: int) -> Block:
        """One gather from each piece, and then one for all columns to restore the order."""
        if not len(positions):
            return Objects([])
        groups = Groups(self.starts, positions)
        parts: list[pa.RecordBatch] = []
        try:
            parts.extend(picked(groups, decoder, epoch))
        except Exception as error:
            before = self.read(positions[: groups.first(len(parts))], decoder, epoch)
            raise Interrupted(before, error) from None
        decoder.used(groups.counts())
        return self.packing.unpack(groups.restored(parts))


def stored_schemas(index: Indexes) -> list[tuple[int, pa.Schema]]:
    """By file. One with no rows has whatever types its writer fell back on, and is left out."""
    numbers = [n for n in range(len(index.files)) if index.array(n, "rows").any()] or [0]
    parse = cache(lambda data: pa.ipc.read_schema(pa.py_buffer(data)))
    return [(n, parse(index.array(n, "schema").tobytes())) for n in numbers]


def partitioned(
    files: Sequence[File], given: Sequence[str], stored: Sequence[tuple[int, pa.Schema]]
) -> tuple[list[Partition], list[tuple[str, pa.Schema]]]:
    """Each file's partition, and the `stored` schemas by path with those columns added.

    `given` has the paths as the user spelled them. A file's own column wins over a folder's.
    """
    values, texts = folder_values(files, given)
    partitions = [
        {k: pa.scalar(v, pa.large_string() if k in texts else pa.int64()) for k, v in own.items()}
        for own in values
    ]
    schemas = []
    for number, schema in stored:
        own = {k: v for k, v in partitions[number].items() if k not in schema.names}
        partitions[number], extra = own, [(name, value.type) for name, value in own.items()]
        schemas.append((files[number].path, pa.schema([*schema, *extra]) if own else schema))
    return partitions, schemas


def with_partition(batch: pa.RecordBatch, own: Partition, schema: pa.Schema) -> pa.RecordBatch:
    """Add those of its columns that `schema` has."""
    for name in own and own.keys() & schema.names:
        batch = batch.append_column(name, pa.repeat(own[name], len(batch)))
    return batch
