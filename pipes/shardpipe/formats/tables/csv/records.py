"""Cutting CSV text into runs of whole records, and parsing those."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import numpy as np
import pyarrow as pa
from pyarrow import csv

from shardpipe.core.block import Ints
from shardpipe.formats.tables.csv.dialect import Dialect
from shardpipe.storage.files import File
from shardpipe.storage.streams import check_unpacked

_BLOCK_BYTES = 2**22  # part of what decides the order of a shuffle
_MOST_RECORD_BYTES = 2**26
_SNIFFED_BYTES = 2**18
_SKIPPED = b"(?:\xef\xbb\xbf)?(?:[^\r\n]*+(?:\r\n?|\n|$)){%d}"
_REST_OF_LINE = re.compile(rb"[^\r\n]*\r?\n?")
_BLANK_LINES = re.compile(rb"(?: *+[\r\n])*+")
_STATED = re.compile(rb"sep=([ -~\t])\r?\n")  # a first line for Excel
MISSING = ["", "NA", "N/A", "n/a", "#N/A", "NULL", "null", "None"]  # in a column that is no text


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
        """The first `count` records after any blank lines, and the rest."""
        start = _matched(_BLANK_LINES, self.data)
        end = _matched(self.dialect.records(f"{{,{count}}}"), self.data, start)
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

    def cells(self) -> list[str]:
        """The fields of the first record."""
        return self.parsed([], {}).column_names  # type: ignore[no-any-return]

    def strings(self, names: list[str], missing: list[str] = MISSING) -> pa.Table:
        """All columns as text, with a null for each of these values that is not in quotes."""
        nulls = {"strings_can_be_null": True, "quoted_strings_can_be_null": False}
        return self.parsed(names, dict.fromkeys(names, pa.string()), missing, **nulls)

    def check_quotes(self, columns: int, rows: int) -> None:
        """Raise at a quoted field whose lines are whole rows. Many TSV files quote nothing."""
        dialect = self.dialect
        if dialect.quote_stated or dialect.delimiter != "\t":
            return
        if b'"' not in self.data or _lines(self.data) <= rows:
            return
        for record in dialect.records("").finditer(self.data):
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
        # Without the line end, Arrow would drop a U+FEFF at the start of any block.
        data = b"\n" + dialect.for_arrow(self.data)
        try:
            return csv.read_csv(
                pa.BufferReader(data),
                csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
                csv.ParseOptions(
                    delimiter=dialect.delimiter,
                    quote_char=dialect.quote or False,
                    escape_char=dialect.escape or False,
                    newlines_in_values=True,
                    invalid_row_handler=lambda row: "error" if row.text.strip() else "skip",
                ),
                csv.ConvertOptions(
                    column_types=types,
                    include_columns=list(types),
                    null_values=missing,
                    decimal_point=dialect.decimal or ".",
                    **options,
                ),
            )
        except pa.ArrowInvalid as error:
            found = re.match(r"(?:.*?column #(\d+): )?.*?Row #(\d+): (.*)", str(error), re.DOTALL)
            if not found:
                raise ValueError(f"{self.place(0)} or later: {error}") from None
        column, number, cause = found.groups()
        records = dialect.records("").finditer(self.data + b"\n")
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
    with file.stream(has_lines=True) as stream:
        reads = iter(partial(stream.read, _BLOCK_BYTES), b"")
        first = list(islice(reads, -(-_SNIFFED_BYTES // _BLOCK_BYTES)))
        check_unpacked(file.path, head := b"".join(first))
        start, line = _matched(re.compile(_SKIPPED % dialect.skip), head), 1 + dialect.skip
        if start == len(head) >= _SNIFFED_BYTES:
            raise ValueError(f"skip={dialect.skip} is for title lines; pass over rows with .skip()")
        if not dialect.delimiter and (stated := _STATED.match(head, start)):
            dialect = replace(dialect, delimiter=stated[1].decode())
            start, line = stated.end(), line + 1
        dialect = dialect.sniff(file, head[start : start + _SNIFFED_BYTES])
        blank = f"{dialect.delimiter}\r\n{' ' if dialect.skip_spaces else ''}".encode()
        records, quote = dialect.records(), (dialect.quote or "").encode()
        data, over = head[start:], False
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
                    "If the file is whole, check delimiter=, or pass quote=None, or "
                    r'escape="\\" if it has \" for a quote, as Spark writes'
                )
            more = next(reads, b"")
            data, over = data + more, not more


def _matched(pattern: re.Pattern[bytes], data: bytes, start: int = 0) -> int:
    match = pattern.match(data, start)
    return match.end() if match else start
