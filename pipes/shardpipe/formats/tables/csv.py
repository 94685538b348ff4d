"""CSV and TSV. One scan cuts a file into blocks and finds each column's type."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import astuple
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from shardpipe.formats.records.spans import require_columns
from shardpipe.formats.tables.arrow_columns import common_schema, is_number
from shardpipe.formats.tables.base import Tables, partitioned, with_partition
from shardpipe.formats.tables.csv_escapes import escapes
from shardpipe.formats.tables.csv_header import header
from shardpipe.formats.tables.csv_records import NUMBER, UNBOUNDED, Dialect, Text, texts
from shardpipe.storage.files import File
from shardpipe.storage.indexes import Scanned, indexed

_INTEGER = "-?(0|[1-9][0-9]*)"

_log = logging.getLogger("shardpipe")

# What a column was seen to hold, as bits. A long integer is one that a float would round.
# Words are nan and inf in quotes, which are text unless the column has other numbers.
_INTEGERS, _LONG, _FLOATS, _TEXT, _WORDS = 1, 2, 4, 8, 16


def _matching(values: pa.ChunkedArray, pattern: str) -> pa.ChunkedArray:
    return pc.match_substring_regex(values, f"^(?:{pattern})$")


def _seen(values: pa.ChunkedArray) -> int:
    """What kinds of value there are among some that are not empty."""
    if not len(values):
        return 0
    if not re.fullmatch(NUMBER, values[0].as_py()):
        return _TEXT
    whole = _matching(values, _INTEGER)
    integers, others = values.filter(whole), values.filter(pc.invert(whole))
    try:
        ends = pc.min_max(integers.cast(pa.int64())).as_py().values()
        unbounded = others.filter(pc.invert(pc.is_finite(others.cast(pa.float64()))))
    except pa.ArrowInvalid:
        return _TEXT
    for some, pattern in (others, NUMBER), (unbounded, UNBOUNDED):  # 1e999 is no infinity
        if not pc.all(_matching(some, pattern), min_count=0).as_py():
            return _TEXT
    long = any(abs(end or 0) > 2**53 for end in ends)
    return _INTEGERS * bool(len(integers)) | _LONG * long | _FLOATS * bool(len(others))


def _only_words(values: pa.ChunkedArray) -> bool:
    first = re.fullmatch(UNBOUNDED, values[0].as_py())
    return bool(first and pc.all(_matching(values, UNBOUNDED)).as_py())


def _scan(dialect: Dialect, file: File) -> Scanned:
    names, seen = list(dialect.names or ()), dict.fromkeys(dialect.names or (), 0)
    odd: dict[str, str] = {}  # the value that made a column text
    starts, stops, lines, rows = [], [], [], []
    blanks: list[int] = []
    apostrophes, quoting = [np.zeros(0, np.int64)], False
    for text in texts(file, dialect, blanks):
        _check_text(text)
        if not text.data.strip(b"\r\n"):
            continue
        apostrophes.append(np.array(escapes(text), np.int64))
        if not names:
            names, quoting, text = header(text)
            seen = dict.fromkeys(names, 0)
        # Types are found before the apostrophes go, since those mark text.
        table = text.parsed(names, dict.fromkeys(names, pa.string()))
        if not quoting:
            text.check_quotes(len(names), len(table))
        for name in names:
            if seen[name] & _TEXT:
                continue
            values = pc.utf8_trim(table[name].filter(pc.not_equal(table[name], "")), " ")
            kinds = _seen(values)
            if kinds == _FLOATS and _only_words(values):
                spelled = [word for word in table[name].unique().to_pylist() if word]
                kinds = _FLOATS if name in text.unquoted(names, spelled) else _WORDS
            seen[name] |= kinds
            if seen[name] & _TEXT:
                others = values.filter(pc.invert(_matching(values, NUMBER)))
                seen[name] |= _INTEGERS * (2 * len(others) < len(values))
                odd[name] = (others if len(others) else values)[0].as_py()[:80]
        starts.append(text.start)
        stops.append(text.start + len(text.data))
        lines.append(text.line)
        rows.append(len(table))
    sizes = [
        b - a + 8 * len(names) * count for a, b, count in zip(starts, stops, rows, strict=True)
    ]
    if rows and not dialect.seekable(file):
        rows, sizes = [sum(rows)], [sum(sizes)]
    arrays = {"rows": rows, "bytes": sizes, "starts": starts, "stops": stops, "lines": lines}
    columns = {name: [seen[name], odd.get(name)] for name in names}
    marks: dict[str, Any] = {
        "blanks": list(filter(None, blanks)),
        "escapes": np.concatenate(apostrophes),
    }
    return Scanned({**arrays, **marks}, columns)


def _check_text(text: Text) -> None:
    try:
        text.data.decode()
    except UnicodeDecodeError as error:
        raise ValueError(f"{text.place(error.start)} is not UTF-8; pass encoding=") from None


def _inferred(name: str, headed: Sequence[tuple[str, dict[str, Any]]]) -> pa.DataType:
    seen = np.bitwise_or.reduce([found[name][0] for _, found in headed])
    if seen & _WORDS:
        seen = seen | _FLOATS if seen & (_INTEGERS | _FLOATS) else _TEXT
    if seen & _TEXT and seen & (_INTEGERS | _FLOATS):
        path, odd = next((path, f[name][1]) for path, f in headed if f[name][0] & _TEXT)
        message = "read_csv: column %r has numbers but is read as text, since %s has %r; see types="
        _log.warning(message, name, path, odd)
    if not seen or seen & _TEXT or (seen & _LONG and seen & _FLOATS):
        return pa.large_string()
    return pa.float64() if seen & _FLOATS else pa.int64()


def _stated(name: str, kind: Any) -> pa.DataType:
    try:
        if kind in (str, "str", "string"):
            return pa.large_string()
        if isinstance(kind, pa.DataType):
            return kind
        plain = str(kind).removeprefix("torch.") if isinstance(kind, torch.dtype) else kind
        stated = pa.null() if plain is None else pa.from_numpy_dtype(np.dtype(plain))
        if is_number(stated) and stated != pa.float16():  # which Arrow cannot parse
            return stated
    except (TypeError, pa.ArrowException):
        pass
    raise ValueError(
        f'read_csv(types) takes str, int, float, bool, a dtype such as "float32" or a pyarrow '
        f"type, got {kind!r} for {name!r}"
    )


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
        stated = {name: _stated(name, kind) for name, kind in (types or {}).items()}
        self._dialect = dialect
        index = indexed(files, f"csv 4 {astuple(dialect)}", partial(_scan, dialect))
        headed = [(f.path, seen) for f, seen in zip(files, index.info, strict=True) if seen]
        if not headed:
            raise ValueError(f"{files[0].path} is empty, with no header")
        if cut := np.flatnonzero(index.counts("blanks")).tolist():
            _log.warning(
                "read_csv: %d lines of delimiters alone, at the end of %s, are not read as rows. "
                'If they are rows, write "" in the first field of the last one',
                sum(int(index.array(number, "blanks")[0]) for number in cut),
                files[cut[0]].path + f" and {len(cut) - 1} more files" * (len(cut) > 1),
            )
        own = [(n, pa.schema(dict.fromkeys(seen, pa.null()))) for n, seen in enumerate(index.info)]
        self.partitions, schemas = partitioned(files, given, [each for each in own if each[1]])
        require_columns(stated, schemas[0][1].names, schemas[0][0])
        kinds = {}
        for column in common_schema(schemas, columns):
            name, having = column.name, [each for each in headed if column.name in each[1]]
            kinds[name] = stated.get(name) or (_inferred(name, having) if having else column.type)
            if name not in stated and column.type not in (pa.null(), kinds[name]):
                raise ValueError(
                    f"column {name!r} is {kinds[name]} in {having[0][0]} but {column.type} in "
                    "the names of folders; choose with types="
                )
        escaped = bool(index.counts("escapes").any())
        options = (
            (dialect, escaped, self.partitions) if escaped or any(self.partitions) else dialect
        )
        super().__init__(index, pa.schema(kinds), options)
        self.selection = f"; {self.file_offsets[-1]} rows"

    def decode(self, number: int, block: int, rows: int) -> Iterator[pa.RecordBatch]:
        file, dialect = self.files[number], self._dialect
        names, marks = list(self.index.info[number]), self.index.array(number, "escapes")
        # Arrow takes no columns to mean all, and one is enough to count the rows.
        types = {f.name: f.type for f in self.schema if f.name in names} or {names[0]: pa.string()}
        arrays = (self.index.array(number, name).tolist() for name in ("starts", "stops", "lines"))
        spans = list(zip(*arrays, strict=True))
        with file.stream() if not dialect.seekable(file) else file.open() as raw:
            source, at = dialect.as_utf8(raw), 0
            if dialect.seekable(file):
                spans, at = [spans[block]], raw.seek(spans[block][0])
            for start, stop, line in spans:
                data, at = source.read(stop - at)[start - at :], stop
                low, high = marks.searchsorted([start, stop])
                text = Text(file, dialect, data, start, line).without(marks[low:high])
                for batch in text.parsed(names, types).to_batches():
                    yield with_partition(batch, self.partitions[number], self.schema)
