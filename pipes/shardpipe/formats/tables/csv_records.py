"""Cutting CSV text into runs of whole records, and parsing those."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
from pyarrow import csv

from shardpipe.core.block import Ints
from shardpipe.core.errors import integer
from shardpipe.formats.line_ends import open_lines
from shardpipe.formats.records.spans import chosen
from shardpipe.storage.files import File
from shardpipe.storage.streams import check_unpacked

_BLOCK_BYTES = 2**22  # part of what decides the order of a shuffle
_MOST_RECORD_BYTES = 2**26
_SKIPPED = b"(?:\xef\xbb\xbf)?(?:[^\r\n]*+(?:\r\n?|\n|$)){%d}"
UNBOUNDED = "nan|NaN|-?(inf|Inf|Infinity)"
NUMBER = rf"-?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?|{UNBOUNDED}"
_REST_OF_LINE = re.compile(rb"[^\r\n]*\r?\n?")
MISSING = ["", "NA", "N/A", "NULL", "null", "None"]  # in a column that `types=` makes no text


@dataclass(frozen=True)
class Dialect:
    names: tuple[str, ...] | None
    delimiter: str | None
    quote: str | None
    skip: int
    encoding: str
    # The repr is part of the version of cached rows, which these change only in some files.
    header: bool | str = field(repr=False)
    quote_stated: bool = field(repr=False)
    unescape: bool = field(repr=False)

    @staticmethod
    def checked(
        names: Sequence[str] | None,
        delimiter: str | None,
        quote: str | None,
        skip: int,
        encoding: str,
        header: bool | str,
        unescape: bool,
    ) -> Dialect:
        if header != "auto" and header is not (names is None):
            raise ValueError(
                f"read_csv(header) is True for a first line of names, or False with names=, got "
                f"{header!r}. To replace a header, pass names= and skip=1"
            )
        stated, quote = quote != "auto", '"' if quote == "auto" else quote
        for name, value in ("delimiter", delimiter), ("quote", quote):
            plain = isinstance(value, str) and re.fullmatch(r"[\x01-\t\x0b\x0c\x0e-\x7f]", value)
            if value is not None and not plain:
                raise ValueError(f"read_csv({name}) must be one ASCII character, got {value!r}")
        encoding = codecs.lookup(encoding).name.removesuffix("-sig")
        try:
            given = chosen("read_csv", names)
        except ValueError as error:
            raise ValueError(str(error).replace("(columns)", "(names)")) from None
        skip = integer(skip, "read_csv(skip)", 0)
        return Dialect(given, delimiter, quote, skip, encoding, header, stated, unescape)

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

    def split(self, count: int = 1) -> tuple[Text, Text]:
        """The first `count` records after any empty lines, and the rest."""
        start = len(self.data) - len(self.data.lstrip(b"\r\n"))
        end = _matched(self.dialect.records(self.file, f"{{,{count}}}"), self.data, start)
        return self._cut(start, end), self._cut(end, len(self.data))

    def _cut(self, start: int, stop: int) -> Text:
        line = self.line + _lines(self.data[:start])
        return Text(self.file, self.dialect, self.data[start:stop], self.start + start, line)

    def without(self, offsets: Sequence[int] | Ints) -> Text:
        """Less the bytes at these offsets in the file."""
        if not len(offsets):
            return self
        kept = np.delete(np.frombuffer(self.data, np.uint8), np.subtract(offsets, self.start))
        return replace(self, data=kept.tobytes())

    def unquoted(self, names: list[str], values: list[str]) -> set[str]:
        """The columns that have one of these values without quotes."""
        nulls = {"strings_can_be_null": True, "quoted_strings_can_be_null": False}
        table = self.parsed(names, dict.fromkeys(names, pa.string()), values, **nulls)
        return {name for name in names if table[name].null_count}

    def check_quotes(self, columns: int, rows: int) -> None:
        """Raise at a quoted field whose lines are whole rows. Many TSV files quote nothing."""
        dialect = self.dialect
        if dialect.quote_stated or dialect.delimiter_of(self.file) != "\t" or columns < 2:
            return
        if b'"' not in self.data or _lines(self.data) <= rows:
            return
        for record in dialect.records(self.file, "").finditer(self.data):
            lines = [*filter(None, record[0].splitlines())]
            if len(lines) > 1 and all(line.count(b"\t") == columns - 1 for line in lines):
                raise ValueError(
                    f"{self.place(record.start())} opens a quote that joins {len(lines)} lines, "
                    "each of which looks like a row. Pass quote=None if they are rows, or "
                    "quote='\"' if they are one"
                )

    def parsed(
        self,
        names: list[str],
        types: Mapping[str, pa.DataType],
        missing: list[str] = MISSING,
        **options: bool,
    ) -> pa.Table:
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
                    column_types=types, include_columns=list(types), null_values=missing, **options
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
            "delimiter=, or pass skip= for title lines above the header, or quote=None if quotes "
            "are ordinary characters"
        )


def _lines(data: bytes) -> int:
    return data.count(b"\n") or data.count(b"\r")


def texts(file: File, dialect: Dialect, blanks: list[int]) -> Iterator[Text]:
    """All from the byte-order mark and the skipped lines to the last value.

    `blanks` gains the number of lines of delimiters alone after that.
    """
    blank = dialect.delimiter_of(file).encode() + b"\r\n"
    records, quote = dialect.records(file), (dialect.quote or "").encode()
    with open_lines(file) as raw:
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
