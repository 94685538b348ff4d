"""Parquet files and Hive folders. A block is a row group."""

from __future__ import annotations

import hashlib
import json
import os
import pickle
import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, lru_cache, partial
from itertools import takewhile
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from shardpipe.block import Ints
from shardpipe.sources.arrow_columns import common_schema, conformed, is_number_list
from shardpipe.sources.blocks import Tables, reading, stored_schemas
from shardpipe.storage.files import File
from shardpipe.storage.indexes import Scanned, indexed

_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4}  # the other types, and offsets, take 8 bytes
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_FILTERED_ROWS = 2**13  # at a time

Partition = dict[str, pa.Scalar]


class Parquet(Tables):
    reader = "read_parquet"

    def __init__(
        self,
        files: Sequence[File],
        given: Sequence[str],
        columns: Sequence[str] | None,
        filters: Any,
    ) -> None:
        """`given` has the paths as the user spelled them."""
        self._footers = index = indexed(files, "parquet 1", _scan)
        self._partitions = _partitions(files, given)
        schemas, stored = [], stored_schemas(index)
        shared = cache(lambda name: all(name in schema.names for _, schema in stored))
        for number, schema in stored:
            own = self._partitions[number]
            # A range of pandas' counts only if every file has that column, and no folder.
            ranged = len(schema) and (last := schema[-1].name) not in index.info[number]
            if ranged and (last in own or not shared(last)):
                schema = schema.remove(len(schema) - 1)
            # A file's own column wins over a folder's.
            own = self._partitions[number] = {k: own[k] for k in own if k not in schema.names}
            extra = [(name, value.type) for name, value in own.items()]
            schemas.append((files[number].path, pa.schema([*schema, *extra]) if own else schema))
        schema = common_schema(schemas, columns)
        self._filter, self._tested, key = None, pa.schema([]), None
        if filters is not None:
            self._filter, self._tested = _expression(filters, schemas)
            # An expression's text leaves out the middle of a long list.
            key = hashlib.sha256(pickle.dumps(self._filter) + repr(self._partitions).encode())
            by_path = {file.path: own for file, own in zip(files, self._partitions, strict=True)}
            count = partial(_count, self._filter, self._tested, by_path)
            self._counts = indexed(files, f"parquet filter 1 {key.hexdigest()}", count)
            text = re.sub(r"\s+", " ", str(self._filter))
            self.selection = f"; {self._counts.joined('rows').sum()} rows where {text}"
        super().__init__(index, schema, (key and key.hexdigest(), self._partitions))

    def _by_column(self, number: int, name: str, columns: Sequence[str]) -> Ints:
        """(row groups, leaves): what a footer says of the parts of these columns."""
        leaves = self._footers.info[number]
        table = self._footers.array(number, name).reshape(-1, max(len(leaves), 1))
        return table[:, [i for i, leaf in enumerate(leaves) if leaf in columns]]

    def sizes(self) -> tuple[Ints, Ints]:
        numbers, names = range(len(self.files)), self.schema.names
        sizes = np.concatenate([self._by_column(n, "bytes", names).sum(1) for n in numbers])
        rows = self._footers.joined("rows")
        if self._filter is None:
            return rows, sizes
        kept = self._counts.joined("rows")
        return kept, sizes * kept // np.maximum(rows, 1)

    def totals(self, column: str) -> Ints | None:
        kind = self.schema.field(column).type if column in self.schema.names else pa.null()
        if self._filter is not None or not is_number_list(kind):
            return None
        parts = [self._by_column(n, "values", [column]).sum(1) for n in range(len(self.files))]
        totals: Ints = np.concatenate(parts)[self.kept]
        return totals if (totals >= 0).all() else None

    def decode(self, number: int, block: int, rows: int) -> Iterator[pa.RecordBatch]:
        if self._filter is not None:
            rows = max(rows, _FILTERED_ROWS)
        file, partition = self.files[number], self._partitions[number]
        needed = pa.schema({field.name: field.type for field in [*self.schema, *self._tested]})
        for batch in _batches(file, block, rows, needed, partition):
            if self._filter is None:
                yield batch
            else:
                yield from _filtered(batch, self._filter).to_batches()


@contextmanager
def _opened(file: File, metadata: pq.FileMetaData | None) -> Iterator[pq.ParquetFile]:
    with reading(file, "Parquet"), ExitStack() as stack:
        source = stack.enter_context(file.open() if file.remote else pa.OSFile(file.path))
        # A buffer keeps a large column from being read whole. A store wants few requests instead.
        yield pq.ParquetFile(
            source,
            metadata=metadata,
            pre_buffer=file.remote,
            buffer_size=0 if file.remote else 2**20,
            page_checksum_verification=True,
        )


@lru_cache(maxsize=128)
def _footer(file: File, pid: int) -> tuple[threading.Lock, list[pq.FileMetaData]]:
    return threading.Lock(), []


def _metadata(file: File) -> pq.FileMetaData:
    """Read once, however many threads want it."""
    lock, found = _footer(file, os.getpid())
    with lock:
        if not found:
            with _opened(file, None) as parquet:
                found.append(parquet.metadata)
    return found[0]


def _range_index(metadata: pq.FileMetaData) -> tuple[str | None, range]:
    """A named index of evenly spaced integers, which pandas stores as its ends alone."""
    with suppress(LookupError, TypeError, ValueError):
        (index,) = json.loads(metadata.metadata[b"pandas"])["index_columns"]
        name, labels = index["name"], range(index["start"], index["stop"], index["step"])
        # Another program may have kept the note, and changed the rows.
        if isinstance(name, str) and len(labels) == metadata.num_rows:
            return name, labels
    return None, range(0)


def _batches(
    file: File, group: int, rows: int, schema: pa.Schema, partition: Partition
) -> Iterator[pa.RecordBatch]:
    metadata = _metadata(file)
    stored = [name for name in schema.names if name not in partition]
    index, labels = _range_index(metadata)
    with _opened(file, metadata) as parquet:
        if ranged := index in stored and index not in parquet.schema_arrow.names:
            stored = [name for name in stored if name != index]
            labels = labels[sum(metadata.row_group(i).num_rows for i in range(group)) :]
        for batch in parquet.iter_batches(rows, [group], stored, use_threads=False):
            if ranged:
                own, labels = labels[: len(batch)], labels[len(batch) :]
                values = pa.array(np.arange(own.start, own.stop, own.step))
                batch = batch.append_column(index, values)
            for name in partition.keys() & schema.names:
                batch = batch.append_column(name, pa.repeat(partition[name], len(batch)))
            yield conformed(batch, schema)


def _scan(file: File) -> Scanned:
    with _opened(file, None) as parquet:
        metadata, schema = parquet.metadata, parquet.schema_arrow
        leaves = [path[0] for path in parquet.reader.column_paths]
    if (index := _range_index(metadata)[0]) is not None and index not in schema.names:
        schema = schema.append(pa.field(index, pa.int64()))
    rows, sizes, values = [], [], []
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        rows.append(group.num_rows)
        for chunk in map(group.column, range(group.num_columns)):
            size = chunk.num_values * _WIDTHS.get(chunk.physical_type, 8)
            text = chunk.physical_type.endswith("BYTE_ARRAY")
            sizes.append(size + text * chunk.total_uncompressed_size)
            # An empty list and a null count as values too, and no footer tells them apart.
            whole = chunk.is_stats_set and chunk.statistics.null_count == 0
            values.append(chunk.num_values if whole else -1)
    arrays = {"rows": rows, "bytes": sizes, "values": values}
    return Scanned({**arrays, "schema": schema.remove_metadata().serialize().to_pybytes()}, leaves)


def _filtered(batch: pa.RecordBatch, test: pc.Expression) -> pa.Table:
    return pa.Table.from_batches([batch]).filter(test)


def _expression(
    filters: Any, schemas: Sequence[tuple[str, pa.Schema]]
) -> tuple[pc.Expression, pa.Schema]:
    """The filters as one test, and the columns that it reads."""

    def ordered(part: Any) -> Any:  # a set's order differs between processes
        if isinstance(part, set | frozenset):
            return sorted(part, key=repr)
        return type(part)(map(ordered, part)) if type(part) in (list, tuple) else part

    def fits(names: Sequence[str]) -> bool:
        try:
            empty.select(names).filter(test)
        except pa.ArrowInvalid:
            return False
        return True

    path, schema = schemas[0]
    empty = common_schema(schemas[:1], None).empty_table()
    try:
        _check_terms(filters)
        test = pq.filters_to_expression(ordered(filters))
        empty.filter(test)
    except (pa.ArrowException, TypeError, ValueError, LookupError) as error:
        raise ValueError(
            f"read_parquet cannot use filters={filters!r}: {str(error).splitlines()[0]}. Pass a "
            f'list such as [("year", ">=", 2020)] or a pyarrow expression; {path} has '
            f"{ {field.name: str(field.type) for field in schema} }"
        ) from None
    names = schema.names
    tested = [name for name in names if not fits([other for other in names if other != name])]
    return test, common_schema(schemas, tested or names[:1])


def _check_terms(part: Any) -> None:
    """Refuse those that pyarrow takes, and that never mean what they say."""
    match part:
        case [str(), "in" | "not in", str() | bytes() as text]:
            raise ValueError(f"that tests for the letters of {text!r}, which needs to be in a list")
        case [str(name), "=" | "==" | "!=" as operator, None]:
            test = f"field({name!r}).{'is_valid' if operator == '!=' else 'is_null'}()"
            raise ValueError(f"no row passes a test against None, so use {test}")
        case [*terms] if terms and not isinstance(terms[0], str):
            for term in terms:
                _check_terms(term)


def _count(
    test: pc.Expression, tested: pa.Schema, partitions: dict[str, Partition], file: File
) -> Scanned:
    metadata, partition = _metadata(file), partitions[file.path]
    rows = [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]
    if partition.keys() >= {*tested.names}:
        row = pa.record_batch({name: pa.repeat(partition[name], 1) for name in tested.names})
        passes = len(_filtered(conformed(row, tested), test))
        return Scanned({"rows": [count * passes for count in rows]})
    for group in np.flatnonzero(rows).tolist():
        batches = _batches(file, group, 8 * _FILTERED_ROWS, tested, partition)
        try:
            rows[group] = sum(len(_filtered(batch, test)) for batch in batches)
        except pa.ArrowInvalid as error:
            raise ValueError(f"cannot test {file.path} for {test}: {error}") from None
    return Scanned({"rows": rows})


def _partitions(files: Sequence[File], given: Sequence[str]) -> list[Partition]:
    """The `key=value` folders right above each file, less those that all the given paths spell."""
    paths = (path if "://" in path else os.path.abspath(path) for path in given)
    spelled = set.intersection(*({*path.split("/")} for path in paths))
    found: list[dict[str, str]] = []
    for file in files:
        above = file.path.split("/")[-2::-1]
        folders = [*takewhile(lambda name: "=" in name[1:] and name not in spelled, above)]
        pairs = (name.partition("=") for name in reversed(folders))
        found.append({unquote(key): unquote(value) for key, _, value in pairs})
    plain = re.compile(f"0|-?[1-9][0-9]{{0,17}}|{_HIVE_NULL}")
    texts = {key for own in found for key, value in own.items() if not plain.fullmatch(value)}

    def scalar(key: str, value: str) -> pa.Scalar:
        text = pa.scalar(None if value == _HIVE_NULL else value, pa.large_string())
        return text if key in texts else text.cast(pa.int64())

    return [{key: scalar(key, value) for key, value in own.items()} for own in found]
