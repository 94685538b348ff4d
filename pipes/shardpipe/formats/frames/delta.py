"""One version of a Delta table. deltalake replays its log, and pyarrow reads its files.

deltalake cannot run in a forked process, and its own scans have no fixed order.
"""

from __future__ import annotations

import posixpath
from collections.abc import Sequence
from functools import partial
from typing import Any
from urllib.parse import quote, unquote

import numpy as np
import pyarrow as pa
from deltalake import DeltaTable

from shardpipe.core.block import Ints, offsets_of
from shardpipe.execution.cores import for_each
from shardpipe.formats.custom.arrow import plain_batch
from shardpipe.formats.custom.builtin import BuiltIn
from shardpipe.formats.records.spans import require_columns
from shardpipe.formats.tables.arrow_columns import plain
from shardpipe.formats.tables.gathering import Groups, pick
from shardpipe.formats.tables.parquet_files import footer, opened
from shardpipe.storage.directories import Directory
from shardpipe.storage.files import File, local_file, remote_file
from shardpipe.storage.indexes import Scanned, indexed


class Delta(BuiltIn):
    """Its row numbers count the rows that are not deleted."""

    kind = "Delta table"

    def __init__(
        self, place: Directory, columns: Sequence[str] | None, version: int | None
    ) -> None:
        with self.blaming(place):
            table = DeltaTable(place.url, version, place.library_options())
            _check_log(place, table.version())
            schema = pa.schema(table.schema().to_arrow())
            adds = pa.table(table.get_add_actions()).to_pylist()
            adds.sort(key=lambda add: (add["modification_time"], add["path"]))
            self._files = for_each(partial(_find_added, place), adds, place.remote)
            deleted = _list_deleted(table, place, self._files)
        self._key = f"version={table.version()}, table {table.metadata().id}"
        require_columns(columns, schema.names, place.path)
        self._schema, self.names = schema, list(columns or schema.names)
        self._partitions = [add.get("partition") or {} for add in adds]
        self._index_groups(deleted)

    @property
    def _fields(self) -> list[pa.Field]:
        return list(map(self._schema.field, self.names))

    def _index_groups(self, deleted: dict[str, Ints]) -> None:
        names = sorted(_stored(field).name for field in self._fields)
        index: Any = self._files and indexed(self._files, f"delta 1 {names}", partial(_scan, names))
        self._groups: list[tuple[int, int, Ints]] = []  # its file, its number, its deleted rows
        counts, self._file_rows, self.row_group_bytes = [], [], 0
        for number, file in enumerate(self._files):
            starts = offsets_of(index.array(number, "rows"))
            gone = deleted.get(file.path, np.arange(0))
            for group, own in enumerate(np.split(gone, gone.searchsorted(starts[1:]))[:-1]):
                self._groups.append((number, group, own - starts[group]))
                counts.append(starts[group + 1] - starts[group] - len(own))
            self._file_rows.append(starts[-1] - len(gone))
            self.row_group_bytes = index.array(number, "bytes").max(initial=self.row_group_bytes)
        self._offsets = offsets_of(np.array(counts, np.int64))

    def __len__(self) -> int:
        return int(self._offsets[-1])

    def fingerprint(self) -> str:
        return self._key

    def files(self) -> list[File]:
        return self._files

    def file_offsets(self) -> Ints:
        return offsets_of(np.array(self._file_rows, np.int64))

    def row_groups(self) -> Ints:
        return self._offsets

    def read(self, rows: Ints) -> pa.RecordBatch:
        groups = Groups(self._offsets[:-1], rows)
        parts = list(map(self._read_group, groups.counts(), groups.rows()))
        return groups.restored(parts)

    def _read_group(self, group: int, rows: Ints) -> pa.RecordBatch:
        number, within, gone = self._groups[group]
        file, partition = self._files[number], self._partitions[number]
        stored = {f.name: _stored(f) for f in self._fields if f.name not in partition}
        with opened(file, footer(file), "us") as parquet:
            present = set(parquet.schema_arrow.names)
            names = [own.name for own in stored.values() if own.name in present]
            table = parquet.read_row_group(within, names, use_threads=False)
        rows = rows + (gone - np.arange(len(gone))).searchsorted(rows, "right")
        batch, columns = names and pick(plain_batch(table), rows), {}
        for field in self._fields:
            if (own := stored.get(field.name)) and own.name in names:
                columns[field.name] = batch[own.name].cast(plain(own.type)).view(plain(field.type))
            else:  # of a partition, or newer than the file
                value = pa.scalar(partition.get(field.name), field.type)
                columns[field.name] = pa.repeat(value, len(rows)).cast(plain(field.type))
        return pa.record_batch(columns)


def _stored(field: pa.Field) -> pa.Field:
    """With the names that the files use, which stay when a column is renamed."""
    name, kind = (field.metadata or {}).get(b"delta.columnMapping.physicalName"), field.type
    if pa.types.is_struct(kind):
        kind = pa.struct(map(_stored, kind))
    elif pa.types.is_map(kind):
        kind = pa.map_(_stored(kind.key_field).type, _stored(kind.item_field).type)
    elif pa.types.is_list(kind):
        kind = pa.list_(_stored(kind.value_field))
    return pa.field(name.decode() if name else field.name, kind)


def _check_log(place: Directory, version: int) -> None:
    """deltalake takes a commit that has lost its bytes for one that changes nothing."""
    entries = place.store.ask("ls", f"{place.url}/_delta_log", detail=True)
    for entry in sorted(entries, key=lambda entry: entry["name"])[::-1]:
        number, _, suffix = posixpath.basename(entry["name"]).partition(".")
        if number.isdigit() and int(number) <= version:
            if suffix == "json" and not entry["size"]:
                raise ValueError(f"the commit _delta_log/{number}.json is empty")
            if suffix.startswith("checkpoint"):  # the commits before it are not read
                return


def _find_added(place: Directory, add: dict[str, Any]) -> File:
    if (file := _find(place, add["path"])).size != (size := add["size_bytes"]):
        raise ValueError(f"{file.path} has {file.size} bytes, and the log states {size}")
    return file


def _find(place: Directory, uri: str) -> File:
    """The log names a file by a URI, which is most often relative."""
    path = unquote(uri) if ":/" in uri else f"{place.url}/{unquote(uri)}"
    try:
        if path.startswith(("/", "file:")):
            return local_file(_plain_path(path))
        return remote_file(place.store, path, place.store.info(path))
    except FileNotFoundError as error:
        error.add_note(f"  this version of the Delta table {place.path} needs it; was it vacuumed?")
        raise


def _plain_path(path: str) -> str:
    return "/" + path.removeprefix("file:").lstrip("/")


def _list_deleted(table: Any, place: Directory, files: list[File]) -> dict[str, Ints]:
    """By the path of a file, the rows that its deletion vector leaves out."""
    deleted, known = {}, {file.path for file in files}
    for batch in map(pa.record_batch, table.deletion_vectors()):
        for uri, kept in zip(batch["filepath"].to_pylist(), batch["selection_vector"], strict=True):
            relative = unquote(uri).removeprefix(unquote(table.table_uri).rstrip("/") + "/")
            if (path := _find(place, quote(relative, ":/")).path) not in known:
                raise ValueError(f"{place.path} has a deletion vector for an unknown file, {path}")
            deleted[path] = np.flatnonzero(~kept.values.to_numpy(zero_copy_only=False))
    return deleted


def _scan(names: list[str], file: File) -> Scanned:
    metadata, rows, sizes = footer(file), [], []
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        chunks = map(group.column, range(group.num_columns))
        used = (chunk for chunk in chunks if chunk.path_in_schema.partition(".")[0] in names)
        rows.append(group.num_rows)
        sizes.append(sum(max(c.total_uncompressed_size, 8 * c.num_values) for c in used))
    return Scanned({"rows": rows, "bytes": sizes})
