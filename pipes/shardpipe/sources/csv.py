"""CSV and TSV. One scan cuts a file into blocks of whole records and finds each column's type."""

from __future__ import annotations

import codecs
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from pyarrow import csv

from shardpipe.errors import integer
from shardpipe.sources.arrow_columns import common_schema, is_number
from shardpipe.sources.blocks import Tables
from shardpipe.sources.spans import chosen, require_columns
from shardpipe.storage.indexes import Scanned, indexed
from shardpipe.storage.paths import File

SUFFIXES = ".csv", ".tsv"

_BLOCK_BYTES = 2**22  # part of what decides the order of a shuffle
_MOST_RECORD_BYTES = 2**26
_SKIPPED = b"(?:\xef\xbb\xbf)?(?:[^\r\n]*+(?:\r\n?|\n|$)){%d}"
_INTEGER = "-?(0|[1-9][0-9]*)"
_UNBOUNDED = "nan|NaN|-?(inf|Inf|Infinity)"
_NUMBER = rf"-?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?|{_UNBOUNDED}"
_REST_OF_LINE = re.compile(rb"[^\r\n]*\r?\n?")
_MISSING = ["", "NA", "N/A", "NULL", "null", "None"]  # in a column that `types=` makes no text

_log = logging.getLogger("shardpipe")

# What a column was seen to hold, as bits. A long integer is one that a float would round.
_INTEGERS, _LONG, _FLOATS, _TEXT = 1, 2, 4, 8


@dataclass(frozen=True)
class Dialect:
    names: tuple[str, ...] | None
    delimiter: str | None
    quote: str | None
    skip: int
    encoding: str

    @staticmethod
    def checked(
        names: Sequence[str] | None,
        delimiter: str | None,
        quote: str | None,
        skip: int,
        encoding: str,
    ) -> Dialect:
        for name, value in ("delimiter", delimiter), ("quote", quote):
            plain = isinstance(value, str) and re.fullmatch(r"[\x01-\t\x0b\x0c\x0e-\x7f]", value)
            if value is not None and not plain:
                raise ValueError(f"read_csv({name}) must be one ASCII character, got {value!r}")
        encoding = codecs.lookup(encoding).name.removesuffix("-sig")
        try:
            given = chosen("read_csv", names)
        except ValueError as error:
            raise ValueError(str(error).replace("(columns)", "(names)")) from None
        return Dialect(given, delimiter, quote, integer(skip, "read_csv(skip)", 0), encoding)

    def delimiter_of(self, file: File) -> str:
        return self.delimiter or ("\t" if file.plain_path.lower().endswith(".tsv") else ",")

    def seekable(self, file: File) -> bool:
        return not file.compression and self.encoding == "utf-8"

    def as_utf8(self, raw: BinaryIO) -> Any:
        return pa.transcoding_input_stream(pa.PythonFile(raw, "r"), self.encoding, "utf-8")

    def records(self, file: File, count: str = "*+") -> re.Pattern[bytes]:
        """Matches whole records. A quote opens a field only at its start, and must end it."""
        sep, quote = re.escape(self.delimiter_of(file)), re.escape(self.quote or "\n")
        edge = f"{sep}\r\n"
        quoted = f"(?<![^{edge}]){quote}[^{quote}]*+(?:{quote * 2}[^{quote}]*+)*+{quote}"
        inside = f"|{quoted}(?=[{edge}])|(?<=[^{edge}]){quote}" if self.quote else ""
        return re.compile(f"(?:(?:[^{quote}\r\n]++{inside})*+[\r\n]){count}".encode())


@dataclass(frozen=True)
class _Text:
    """Whole records of a file."""

    file: File
    dialect: Dialect
    data: bytes
    start: int  # in bytes
    line: int  # the number of the first

    def place(self, at: int) -> str:
        return f"{self.file.path}, line {self.line + _lines(self.data[:at])}"

    def parsed(self, names: list[str], types: Mapping[str, pa.DataType]) -> pa.Table:
        """The columns that `types` has. With no `names`, the first record gives them."""
        dialect = self.dialect
        data = b"\n" + self.data  # or Arrow would drop a U+FEFF at the start of any block
        try:
            return csv.read_csv(
                pa.BufferReader(data),
                csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
                csv.ParseOptions(
                    delimiter=dialect.delimiter_of(self.file),
                    quote_char=dialect.quote or False,
                    newlines_in_values=True,
                ),
                csv.ConvertOptions(
                    column_types=types, include_columns=list(types), null_values=_MISSING
                ),
            )
        except pa.ArrowInvalid as error:
            found = re.match(r"(?:.*?column #(\d+): )?.*?Row #(\d+): (.*)", str(error), re.DOTALL)
            if not found:
                raise ValueError(f"{self.place(0)} or later: {error}") from None
        column, number, cause = found.groups()
        records = dialect.records(self.file, "").finditer(self.data + b"\n")
        starts = (record.start() for record in records if len(record[0]) > 1)
        place = self.place(next(islice(starts, int(number) - 1, None), 0))
        if column:
            raise ValueError(f"{place}, column {names[int(column)]!r}: {cause}; check types=")
        raise ValueError(
            f"{place}: {cause!r}, where the columns are {names[:8]}. If the file is whole, check "
            "delimiter=, or pass skip= for title lines above the header"
        )


def _lines(data: bytes) -> int:
    return data.count(b"\n") or data.count(b"\r")


def _texts(file: File, dialect: Dialect, blanks: list[int]) -> Iterator[_Text]:
    """All from the byte-order mark and the skipped lines to the last value.

    `blanks` gains the number of lines of delimiters alone after that.
    """
    blank = dialect.delimiter_of(file).encode() + b"\r\n"
    records, quote = dialect.records(file), (dialect.quote or "").encode()
    with file.stream() as raw:
        read = partial(_read, dialect.as_utf8(raw), file)
        data = read()
        start = _matched(re.compile(_SKIPPED % dialect.skip), data)
        if start == _BLOCK_BYTES:
            raise ValueError(f"skip={dialect.skip} is for title lines; pass over rows with .skip()")
        data, line, over = data[start:], 1 + dialect.skip, False
        while data:
            if over:
                data += b"\n"
            if quote and quote in data:
                cut = _matched(records, data)
            else:
                cut = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
            # Spreadsheets end with lines of delimiters alone. Those before a value are rows.
            if cut := len(data[:cut].rstrip(blank)):
                cut = _matched(_REST_OF_LINE, data, cut)
            text = _Text(file, dialect, data[:cut], start, line)
            if cut:
                yield text
            data, start, line = data[cut:], start + cut, line + _lines(text.data)
            if over and not data.strip(blank):
                blanks.append(sum(map(bool, data.splitlines())))
                return
            if over or len(data) > _MOST_RECORD_BYTES:
                raise ValueError(
                    f"{file.path}, line {line} has a quoted field that does not end where its "
                    f"quote closes, or is over {_MOST_RECORD_BYTES >> 20} MB long: {data[:80]!r}. "
                    "If the file is whole, check delimiter=, or pass quote=None"
                )
            more = read()
            data, over = data + more, not more


def _matched(pattern: re.Pattern[bytes], data: bytes, start: int = 0) -> int:
    match = pattern.match(data, start)
    return match.end() if match else start


def _read(source: Any, file: File) -> bytes:
    try:
        return bytes(source.read(_BLOCK_BYTES))
    except UnicodeError as error:
        raise ValueError(f"{file.path}: {error}; check encoding=") from None


def _header(text: _Text) -> tuple[list[str], _Text]:
    """The names in the first record, and the records after it."""
    file, dialect = text.file, text.dialect
    start = len(text.data) - len(text.data.lstrip(b"\r\n"))
    end, place = _matched(dialect.records(file, ""), text.data, start), text.place(start)
    names: list[str] = replace(text, data=text.data[:end]).parsed([], {}).column_names
    if not dialect.delimiter and len(names) == 1 and (other := re.search("[,;\t|]", names[0])):
        raise ValueError(
            f"{place} is the one name {names[0][:80]!r}; pass delimiter={other[0]!r}, or skip=1 "
            "if it is a title"
        )
    if len(names) > 1 and all(name.startswith(" ") for name in names[1:]):
        raise ValueError(
            f"{place} has a space after each delimiter, which would be part of each text. Remove "
            "them, or keep them with names= and skip=1"
        )
    numbered = names == [str(i) for i in range(len(names))]  # as pandas names them
    numbers = all(re.fullmatch(_NUMBER, name) for name in names) and not numbered
    if numbers or len({*names}) < len(names) or "" in names[1:]:
        raise ValueError(
            f"{place} is no header, having {'only numbers' if numbers else 'empty or equal names'}"
            f": {names[:8]}. Pass names= to name the columns, and skip= to pass over lines"
        )
    rest = text.data[end:], text.start + end, text.line + _lines(text.data[:end])
    return names, _Text(file, dialect, *rest)


def _matching(values: pa.ChunkedArray, pattern: str) -> pa.ChunkedArray:
    return pc.match_substring_regex(values, f"^(?:{pattern})$")


def _seen(values: pa.ChunkedArray) -> int:
    """What kinds of value there are among some that are not empty."""
    if not len(values):
        return 0
    if not re.fullmatch(_NUMBER, values[0].as_py()):
        return _TEXT
    whole = _matching(values, _INTEGER)
    integers, others = values.filter(whole), values.filter(pc.invert(whole))
    try:
        ends = pc.min_max(integers.cast(pa.int64())).as_py().values()
        unbounded = others.filter(pc.invert(pc.is_finite(others.cast(pa.float64()))))
    except pa.ArrowInvalid:
        return _TEXT
    for some, pattern in (others, _NUMBER), (unbounded, _UNBOUNDED):  # 1e999 is no infinity
        if not pc.all(_matching(some, pattern), min_count=0).as_py():
            return _TEXT
    long = any(abs(end or 0) > 2**53 for end in ends)
    return _INTEGERS * bool(len(integers)) | _LONG * long | _FLOATS * bool(len(others))


def _scan(dialect: Dialect, file: File) -> Scanned:
    names, seen = list(dialect.names or ()), dict.fromkeys(dialect.names or (), 0)
    odd: dict[str, str] = {}  # the value that made a column text
    starts, stops, lines, rows = [], [], [], []
    blanks: list[int] = []
    for text in _texts(file, dialect, blanks):
        _check_text(text)
        if not text.data.strip(b"\r\n"):
            continue
        if not names:
            names, text = _header(text)
            seen = dict.fromkeys(names, 0)
        table = text.parsed(names, dict.fromkeys(names, pa.string()))
        for name in names:
            if seen[name] & _TEXT:
                continue
            values = pc.utf8_trim(table[name].filter(pc.not_equal(table[name], "")), " ")
            seen[name] |= _seen(values)
            if seen[name] & _TEXT:
                others = values.filter(pc.invert(_matching(values, _NUMBER)))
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
    return Scanned({**arrays, "blanks": list(filter(None, blanks))}, columns)


def _check_text(text: _Text) -> None:
    try:
        text.data.decode()
    except UnicodeDecodeError as error:
        raise ValueError(f"{text.place(error.start)} is not UTF-8; pass encoding=") from None


def _inferred(name: str, headed: Sequence[tuple[str, dict[str, Any]]]) -> pa.DataType:
    seen = np.bitwise_or.reduce([found[name][0] for _, found in headed])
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
        if plain is not None and is_number(stated := pa.from_numpy_dtype(np.dtype(plain))):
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
        columns: Sequence[str] | None,
        types: Mapping[str, Any] | None,
        dialect: Dialect,
    ) -> None:
        if not isinstance(types, Mapping | None):
            raise TypeError(f'read_csv(types) must be a dict such as {{"a": str}}, got {types!r}')
        stated = {name: _stated(name, kind) for name, kind in (types or {}).items()}
        self._dialect = dialect
        index = indexed(files, f"csv 3 {dialect!r}", partial(_scan, dialect))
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
        untyped = [(path, pa.schema(dict.fromkeys(seen, pa.null()))) for path, seen in headed]
        require_columns(stated, headed[0][1], headed[0][0])
        kinds = {
            name: stated.get(name) or _inferred(name, headed)
            for name in common_schema(untyped, columns).names
        }
        super().__init__(index, pa.schema(kinds), dialect)
        self.selection = f"; {self.borders[-1]} rows"

    def decode(self, number: int, block: int, rows: int) -> Iterator[pa.RecordBatch]:
        file, dialect = self.files[number], self._dialect
        names, types = list(self.index.info[number]), {f.name: f.type for f in self.schema}
        arrays = (self.index.array(number, name).tolist() for name in ("starts", "stops", "lines"))
        spans = list(zip(*arrays, strict=True))
        with file.stream() if not dialect.seekable(file) else file.open() as raw:
            source, at = dialect.as_utf8(raw), 0
            if dialect.seekable(file):
                spans, at = [spans[block]], raw.seek(spans[block][0])
            for start, stop, line in spans:
                data, at = source.read(stop - at)[start - at :], stop
                yield from _Text(file, dialect, data, start, line).parsed(names, types).to_batches()
