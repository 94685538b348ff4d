"""Cutting CSV text into runs of whole records, and parsing those."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, BinaryIO

import pyarrow as pa
from pyarrow import csv

from shardpipe.errors import integer
from shardpipe.sources.spans import chosen
from shardpipe.storage.files import File
from shardpipe.storage.streams import check_unpacked

_BLOCK_BYTES = 2**22  # part of what decides the order of a shuffle
_MOST_RECORD_BYTES = 2**26
_SKIPPED = b"(?:\xef\xbb\xbf)?(?:[^\r\n]*+(?:\r\n?|\n|$)){%d}"
UNBOUNDED = "nan|NaN|-?(inf|Inf|Infinity)"
NUMBER = rf"-?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?|{UNBOUNDED}"
_REST_OF_LINE = re.compile(rb"[^\r\n]*\r?\n?")
_MISSING = ["", "NA", "N/A", "NULL", "null", "None"]  # in a column that `types=` makes no text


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
class Text:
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


def texts(file: File, dialect: Dialect, blanks: list[int]) -> Iterator[Text]:
    """All from the byte-order mark and the skipped lines to the last value.

    `blanks` gains the number of lines of delimiters alone after that.
    """
    blank = dialect.delimiter_of(file).encode() + b"\r\n"
    records, quote = dialect.records(file), (dialect.quote or "").encode()
    with file.stream() as raw:
        read = partial(_read, dialect.as_utf8(raw), file)
        check_unpacked(file.path, data := read())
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
            text = Text(file, dialect, data[:cut], start, line)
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


def header(text: Text) -> tuple[list[str], Text]:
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
    numbers = all(re.fullmatch(NUMBER, name) for name in names) and not numbered
    if numbers or len({*names}) < len(names) or "" in names[1:]:
        raise ValueError(
            f"{place} is no header, having {'only numbers' if numbers else 'empty or equal names'}"
            f": {names[:8]}. Pass names= to name the columns, and skip= to pass over lines"
        )
    rest = text.data[end:], text.start + end, text.line + _lines(text.data[:end])
    return names, Text(file, dialect, *rest)
