"""Parquet files and Hive folders. A block is a row group."""

from __future__ import annotations

import hashlib
import json
import pickle
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import cache, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from shardpipe.core.block import Ints
from shardpipe.execution.cores import for_each
from shardpipe.formats.hive import folder_values
from shardpipe.formats.tables.arrow_columns import common_schema, conformed, is_number_list
from shardpipe.formats.tables.base import (
    PIECE_BYTES,
    Partition,
    Sizes,
    Tables,
    partitioned,
    schema_text,
    stored_schemas,
    with_partition,
)
from shardpipe.formats.tables.parquet_files import (
    chunks_of,
    footer,
    group_footer,
    opened,
    split_footer,
)
from shardpipe.formats.tables.parquet_values import may_repeat, peaks, scan_strings, scan_times
from shardpipe.storage.files import File, FileList, paths_of
from shardpipe.storage.indexes import Indexes, Scanned, indexed
from shardpipe.storage.indexes.portable import WrittenFiles

_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4}  # the other types, and offsets, take 8 bytes
_EARLY = "rows", "peaks", "largest", "values", "repeats", "int96"
_FILTERED_ROWS = 2**13  # at a time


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
        self._footers = indexed(files, "parquet 3 ns", partial(_scan, "ns"), _EARLY)
        self._unit = self._time_unit(columns if filters is None else None)
        if self._unit != "ns":
            scan = partial(_scan, self._unit)
            self._footers = indexed(files, f"parquet 3 {self._unit}", scan, _EARLY)
        self._partitions, schemas = partitioned(files, given, self._schemas(given))
        schema = common_schema(schemas, columns)
        self._filter, self._tested, key = None, pa.schema([]), None
        if filters is not None:
            self._filter, self._tested = parse_filters(filters, schemas)
        # A portable index is built once, for any columns.
        wanted = (
            None
            if isinstance(files, FileList | WrittenFiles)
            else schema.names + self._tested.names
        )
        self._repeats = self._scanned("repeats", scan_strings, wanted)
        if filters is not None:
            # An expression's text leaves out the middle of a long list.
            key = hashlib.sha256(pickle.dumps(self._filter) + repr(self._partitions).encode())
            by_path = dict(zip(paths_of(files), self._partitions, strict=True))
            step = self._rows_at_once(self._tested.names, 8 * _FILTERED_ROWS)
            count = partial(_count, self._filter, self._tested, by_path, step, self._unit)
            # Unlike the key, this stays the same when files are added.
            folders = repr(self._partitions).encode() if any(self._partitions) else b""
            test = hashlib.sha256(pickle.dumps(self._filter) + folders).hexdigest()
            kind = f"parquet filter 2 {test} {self._unit}"
            self._counts = indexed(files, kind, count, ["rows"])
            self._step = self._rows_at_once(schema.names + self._tested.names, _FILTERED_ROWS)
            text = re.sub(r"\s+", " ", str(self._filter))
            self.selection = f"; {self._counts.joined('rows').sum()} rows where {text}"
        self.settings = self._unit, pickle.dumps(self._filter)
        super().__init__(self._footers, schema, (key and key.hexdigest(), self._partitions))

    def _schemas(self, given: Sequence[str]) -> list[tuple[int, pa.Schema]]:
        """A range of pandas' counts only if every file has that column, and no folder."""
        index, found = self._footers, []
        stored, (folders, _) = stored_schemas(index), folder_values(index.files, given)
        shared = cache(lambda name: all(name in schema.names for _, schema in stored))
        for number, schema in stored:
            ranged = len(schema) and (last := schema[-1].name) not in index.info[number]["leaves"]
            dropped = ranged and (last in folders[number] or not shared(last))
            found.append((number, schema.remove(len(schema) - 1) if dropped else schema))
        return found

    def _scanned(
        self, doubt: str, scan: Callable[..., Scanned], columns: Sequence[str] | None
    ) -> Indexes | None:
        """A scan of those columns, of these or of all, that have a chunk with this flag."""
        index, names = self._footers, set[str]()
        for number in np.flatnonzero(index.counts(doubt)).tolist():
            names |= {index.info[number]["leaves"][leaf] for leaf in index.array(number, doubt)}
        if not (wanted := sorted(names.intersection(columns or names))):
            return None
        return indexed(index.files, f"parquet {doubt} 2 {wanted}", partial(scan, wanted), ["peaks"])

    def _time_unit(self, columns: Sequence[str] | None) -> str:
        """The one in which INT96 times are exact. Nanoseconds wrap outside 1677 to 2262."""
        if not (times := self._scanned("int96", scan_times, columns)):
            return "ns"
        pairs = zip(paths_of(times.files), times.info, strict=True)
        found = {
            k: f"column {name!r} of {path}" for path, info in pairs for k, name in info.items()
        }
        if len(found) > 1:
            raise ValueError(
                f"{found['wide']} has INT96 times outside the years 1677 to 2262, and "
                f"{found['fine']} has nanoseconds. No unit holds both; choose with columns="
            )
        return "us" if "wide" in found else "ns"

    def _by_column(self, index: Indexes, name: str, listed: str, columns: Sequence[str]) -> Ints:
        """An early array has rows, with an item for each of the file's leaves that are `listed`.

        This gives each row's sum over the leaves of these columns.
        """
        infos, which = self._footers.summary.infos, self._footers.summary.which
        widths = np.array([max(len(info[listed]), 1) for info in infos])
        counts = index.counts(name) // widths[which]
        sums = np.zeros(counts.sum(), np.int64)
        for number, info in enumerate(infos):
            own = which == number
            table = index.summary.early[name][own.repeat(index.counts(name))]
            chosen = [i for i, leaf in enumerate(info[listed]) if leaf in columns]
            sums[own.repeat(counts)] = table.reshape(-1, widths[number])[:, chosen].sum(1)
        return sums

    def _peaks(self, index: Indexes | None, columns: Sequence[str]) -> Ints:
        """For each file, bounds on the bytes in these columns of a row group, and of a row."""
        if not index:
            return np.zeros((2, 1), np.int64)
        return self._by_column(index, "peaks", "leaves", columns).reshape(-1, 2).T

    def _decoded(self, columns: Sequence[str]) -> Ints:
        return self._peaks(self._footers, columns) + self._peaks(self._repeats, columns)

    def _rows_at_once(self, columns: Sequence[str], most: int) -> int:
        return int(np.clip(PIECE_BYTES // self._decoded(columns)[1].max(initial=1), 1, most))

    def sizes(self) -> Sizes:
        index, names = self._footers, self.schema.names
        rows = index.summary.early["rows"]
        (largest, row_bytes), bounds = self._decoded(names), self._peaks(index, names)[0]
        bounds = np.minimum(bounds, index.joined("largest"))
        if self._filter is not None:
            kept = self._counts.summary.early["rows"]
            share = index.reduced(np.maximum, "rows", kept * 2.0**20 / np.maximum(rows, 1) + 1)
            rows, bounds, largest = kept, (bounds * share >> 20) + 1, largest * share >> 20
        stated = index.derived(("largest", self.version), partial(self._largest, rows, bounds))
        return Sizes(rows, int(stated[0]), largest, int(row_bytes.max(initial=1)))

    def _largest(self, rows: Ints, bounds: Ints) -> Ints:
        """The most bytes stated for a row group. Files are asked while their bounds are higher."""
        index, names = self._footers, self.schema.names

        def measure(number: int) -> int:
            leaves, stored = index.info[number]["leaves"], index.array(number, "rows")
            chosen = [i for i, leaf in enumerate(leaves) if leaf in names]
            if self._filter is None and (len(stored) < 2 or len(chosen) in (0, 1, len(leaves))):
                return int(bounds[number])
            sizes = index.array(number, "bytes").reshape(-1, max(len(leaves), 1))[:, chosen].sum(1)
            kept = rows[slice(*index.summary.firsts["rows"][number : number + 2])]
            return int((sizes * kept // np.maximum(stored, 1)).max(initial=0))

        best, left, step = 0, bounds.argsort()[::-1], 1
        while len(left := left[bounds[left] > best]):
            best = max(best, *for_each(measure, left[:step].tolist(), index.files[0].remote))
            left, step = left[step:], 2 * step
        return np.array([best])

    def totals(self, column: str) -> Ints | None:
        kind = self.schema.field(column).type if column in self.schema.names else pa.null()
        if self._filter is not None or not is_number_list(kind):
            return None
        lists, *others = {tuple(info["lists"]) for info in self._footers.summary.infos}
        if not all(column in own for own in (lists, *others)):
            return None  # a file has it untyped, or lacks it and has no rows
        if others:
            totals = self._by_column(self._footers, "values", "lists", [column])
        else:  # a narrow view, since a corpus may have tens of millions of row groups
            totals = self._footers.summary.early["values"][lists.index(column) :: len(lists)]
        totals = totals if self.rows.all() else totals[self.rows > 0]
        return totals if totals.min(initial=0) >= 0 else None

    def decode(self, number: int, block: int, rows: int) -> Iterator[pa.RecordBatch]:
        if self._filter is not None:
            rows = self._step
        file, partition = self.files[number], self._partitions[number]
        needed = pa.schema({field.name: field.type for field in [*self.schema, *self._tested]})
        metadata, group = group_footer(self._footers, number, block)
        place = metadata, int(self._footers.summary.part(number, "rows")[:block].sum())
        batches = read_batches(file, group, rows, needed, partition, self._unit, place)
        return filtered(batches, self._filter)


def _range_index(metadata: pq.FileMetaData) -> tuple[str | None, range]:
    """A named index of evenly spaced integers, which pandas stores as its ends alone."""
    with suppress(LookupError, TypeError, ValueError):
        (index,) = json.loads(metadata.metadata[b"pandas"])["index_columns"]
        name, labels = index["name"], range(index["start"], index["stop"], index["step"])
        # Another program may have kept the note, and changed the rows.
        if isinstance(name, str) and len(labels) == metadata.num_rows:
            return name, labels
    return None, range(0)


def schema_of(parquet: pq.ParquetFile) -> pa.Schema:
    schema, (index, _) = parquet.schema_arrow, _range_index(parquet.metadata)
    return schema if index in (None, *schema.names) else schema.append(pa.field(index, pa.int64()))


def read_batches(
    file: File,
    group: int,
    rows: int,
    schema: pa.Schema,
    partition: Partition,
    unit: str,
    place: tuple[pq.FileMetaData, int] | None = None,
    groups: int = 1,
    whole: bool = True,
) -> Iterator[pa.RecordBatch]:
    """So many `groups`. `place` has a footer with them in it, and their first row in the file.

    Remote ones are fetched `whole` by this call, or else as they are decoded.
    """
    metadata, first = place or (footer(file), None)
    stored = [name for name in schema.names if name not in partition]
    numbers = range(group, group + groups)
    chunks = chunks_of(metadata, numbers, stored) if file.remote and whole else ()
    parquet = (stack := ExitStack()).enter_context(opened(file, metadata, unit, chunks=chunks))

    def decode() -> Iterator[pa.RecordBatch]:
        index, labels = _range_index(metadata)
        with stack:
            if ranged := index in stored and index not in parquet.schema_arrow.names:
                stored.remove(index)
                before = first or sum(metadata.row_group(i).num_rows for i in range(group))
                labels = labels[before:]
            for batch in parquet.iter_batches(rows, numbers, stored, use_threads=False):
                if ranged:
                    own, labels = labels[: len(batch)], labels[len(batch) :]
                    values = pa.array(np.arange(own.start, own.stop, own.step))
                    batch = batch.append_column(index, values)
                yield conformed(with_partition(batch, partition, schema), schema)

    return decode()


def _scan(unit: str, file: File) -> Scanned:
    """The arrays "repeats" and "int96" number the leaves whose values need a scan of their own.

    For each row group, "bytes" has an item for each leaf, and "values" for each list of numbers.
    """
    with opened(file, None, unit) as parquet:
        metadata, schema = parquet.metadata, schema_of(parquet)
        leaves = [path[0] for path in parquet.reader.column_paths]
    lists = [field.name for field in schema if is_number_list(field.type)]
    rows, sizes, values, repeats, int96 = [], [], [], set(), set()
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        rows.append(group.num_rows)
        for leaf, chunk in enumerate(map(group.column, range(group.num_columns))):
            if may_repeat(chunk):
                repeats.add(leaf)
            if chunk.physical_type == "INT96":
                int96.add(leaf)
            size = chunk.num_values * _WIDTHS.get(chunk.physical_type, 8)
            text = chunk.physical_type.endswith("BYTE_ARRAY")
            sizes.append(size + text * chunk.total_uncompressed_size)
            if leaves[leaf] in lists:
                # An empty list and a null count as values too, and no footer tells them apart.
                whole = chunk.is_stats_set and chunk.statistics.null_count == 0
                values.append(chunk.num_values if whole else -1)
    table = np.reshape(np.array(sizes, np.int64), (len(rows), len(leaves)))
    arrays: dict[str, Any] = {"rows": rows, "bytes": table, "values": values}
    arrays |= {"peaks": peaks(table, rows), "largest": peaks(table.sum(1)[:, None], rows)[0]}
    arrays |= {"repeats": sorted(repeats), "int96": sorted(int96)}
    arrays |= split_footer(file, metadata.serialized_size)
    lists = [leaf for leaf in leaves if leaf in lists]
    return Scanned(arrays, {"leaves": leaves, "lists": lists, "schema": schema_text(schema)})


def filtered(
    batches: Iterable[pa.RecordBatch], test: pc.Expression | None
) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        yield from [batch] if test is None else pa.table(batch).filter(test).to_batches()


def parse_filters(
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


def judge_partition(test: pc.Expression, tested: pa.Schema, partition: Partition) -> bool | None:
    """Whether a file's rows pass, if its folders alone decide that."""
    if not partition.keys() >= {*tested.names}:
        return None
    row = pa.record_batch({name: pa.repeat(partition[name], 1) for name in tested.names})
    return any(map(len, filtered([conformed(row, tested)], test)))


def _count(
    test: pc.Expression,
    tested: pa.Schema,
    partitions: dict[str, Partition],
    step: int,
    unit: str,
    file: File,
) -> Scanned:
    metadata, partition = footer(file), partitions[file.path]
    rows = [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]
    if (passes := judge_partition(test, tested, partition)) is not None:
        return Scanned({"rows": [count * passes for count in rows]})
    for group in np.flatnonzero(rows).tolist():
        batches = read_batches(file, group, step, tested, partition, unit)
        try:
            rows[group] = sum(map(len, filtered(batches, test)))
        except pa.ArrowInvalid as error:
            raise ValueError(f"cannot test {file.path} for {test}: {error}") from None
    return Scanned({"rows": rows})
