"""CSV and TSV. One scan cuts a file into blocks and finds each column's type."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from shardpipe.formats.records.spans import require_columns
from shardpipe.formats.tables.arrow_columns import common_schema
from shardpipe.formats.tables.base import Tables, partitioned, with_partition
from shardpipe.formats.tables.csv.column_types import Seen, infer_type, observe, parse_type
from shardpipe.formats.tables.csv.dialect import Dialect
from shardpipe.formats.tables.csv.escapes import escapes
from shardpipe.formats.tables.csv.header import Header, read_header
from shardpipe.formats.tables.csv.records import Text, texts
from shardpipe.storage.files import File, in_encoding
from shardpipe.storage.indexes import Scanned, indexed

_log = logging.getLogger("shardpipe")


def _scan(dialect: Dialect, file: File) -> Scanned:
    (file,) = in_encoding([file], dialect.encoding)
    header = Header(list(dialect.names), f"{file.path}, names=") if dialect.names else None
    seen: dict[str, Seen] = dict.fromkeys(dialect.names or (), (0, None))
    starts, stops, lines, rows = [], [], [], list[int]()
    blanks: list[int] = []
    apostrophes = [np.zeros(0, np.int64)]
    for text in texts(file, dialect, blanks):
        _check_text(text)
        if not text.data.strip(b"\r\n" if header else b" \r\n"):
            continue
        dialect = text.dialect
        apostrophes.append(np.array(escapes(text), np.int64))
        if not header:
            header, text = read_header(text)
            seen = dict.fromkeys(header.names, (0, None))
        if not any(rows):
            header = header.fit(text)
        # Types are found before the apostrophes go, since those mark text.
        table = text.strings(header.fields)
        header.check_rows(text, table)
        seen = {name: observe(text, table, name, before) for name, before in seen.items()}
        starts.append(text.start)
        stops.append(text.start + len(text.data))
        lines.append(text.line)
        rows.append(len(table))
    sizes = [b - a + 8 * len(seen) * count for a, b, count in zip(starts, stops, rows, strict=True)]
    if rows and file.sequential:
        rows, sizes = [sum(rows)], [sum(sizes)]
    arrays: dict[str, Any] = {"rows": rows, "bytes": sizes, "starts": starts, "stops": stops}
    arrays |= {"lines": lines, "blanks": list(filter(None, blanks))}
    arrays["escapes"] = np.concatenate(apostrophes)
    sniffed = {"delimiter": dialect.delimiter, "skip_spaces": dialect.skip_spaces}
    info = {"seen": seen, "fields": header and header.fields, "sniffed": sniffed}
    return Scanned(arrays, info)


def _check_text(text: Text) -> None:
    try:
        text.data.decode()
    except UnicodeDecodeError as error:
        raise ValueError(f"{text.place(error.start)} is not UTF-8; pass encoding=") from None


class Csv(Tables):
    reader = "read_csv"

    def __init__(
        self,
        files: Sequence[File],
        given: Sequence[str],
        columns: Sequence[str] | None,
        types: Mapping[str, Any] | None,
        dialect: Dialect,
    ) -> None:
        if not isinstance(types, Mapping | None):
            raise TypeError(f'read_csv(types) must be a dict such as {{"a": str}}, got {types!r}')
        stated = {name: parse_type(name, kind) for name, kind in (types or {}).items()}
        self._dialect = dialect
        early = "rows", "bytes", "blanks"
        index = indexed(files, f"csv 6 {astuple(dialect)}", partial(_scan, dialect), early)
        found = [info["seen"] for info in index.info]
        headed = [(file.path, seen) for file, seen in zip(files, found, strict=True) if seen]
        if not headed:
            raise ValueError(f"{files[0].path} is empty, with no header")
        if cut := np.flatnonzero(index.counts("blanks")).tolist():
            _log.warning(
                "read_csv: %d lines of delimiters alone, at the end of %s, are not read as rows. "
                'If they are rows, write "" in the first field of the last one',
                sum(int(index.array(number, "blanks")[0]) for number in cut),
                files[cut[0]].path + f" and {len(cut) - 1} more files" * (len(cut) > 1),
            )
        own = [(n, pa.schema(dict.fromkeys(seen, pa.null()))) for n, seen in enumerate(found)]
        self.partitions, schemas = partitioned(files, given, [each for each in own if each[1]])
        require_columns(stated, schemas[0][1].names, schemas[0][0])
        kinds = {}
        for column in common_schema(schemas, columns):
            name = column.name
            having = [(path, seen[name]) for path, seen in headed if name in seen]
            kinds[name] = stated.get(name) or (infer_type(name, having) if having else column.type)
            if name not in stated and column.type not in (pa.null(), kinds[name]):
                raise ValueError(
                    f"column {name!r} is {kinds[name]} in {having[0][0]} but {column.type} in "
                    "the names of folders; choose with types="
                )
        escaped = bool(index.counts("escapes").any())
        options: Any = dialect
        if escaped or any(self.partitions):
            options = dialect, escaped, self.partitions
        if dialect.escape or dialect.decimal or dialect.skip_spaces is not None:
            options = options, astuple(dialect)
        self.settings = astuple(dialect)
        super().__init__(index, pa.schema(kinds), options)
        self.selection = f"; {self.file_offsets[-1]} rows"

    def decode(self, number: int, block: int, rows: int) -> Iterator[pa.RecordBatch]:
        info = self.index.info[number]
        dialect = replace(self._dialect, **info["sniffed"])
        (file,) = in_encoding([self.files[number]], dialect.encoding)
        names, marks = list(info["seen"]), self.index.array(number, "escapes")
        # Arrow takes no columns to mean all, and one is enough to count the rows.
        types = {f.name: f.type for f in self.schema if f.name in names} or {names[0]: pa.string()}
        arrays = (self.index.array(number, name).tolist() for name in ("starts", "stops", "lines"))
        spans = list(zip(*arrays, strict=True))
        with file.stream() if file.sequential else file.open() as source:
            for start, stop, line in spans if file.sequential else [spans[block]]:
                source.seek(start)
                text = Text(file, dialect, source.read(stop - start), start, line)
                text = text.without(marks[slice(*marks.searchsorted([start, stop]))])
                for batch in text.parsed(info["fields"], types).to_batches():
                    yield with_partition(batch, self.partitions[number], self.schema)
