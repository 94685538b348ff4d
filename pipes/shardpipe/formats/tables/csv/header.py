"""The first record of a CSV file, and whether it can be trusted to be a header."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc

from shardpipe.formats.tables.csv.dialect import DELIMITERS
from shardpipe.formats.tables.csv.escapes import escapes
from shardpipe.formats.tables.csv.records import MISSING, Text

_UNNAMED = "\N{REPLACEMENT CHARACTER} unnamed "  # and the field's number
_SAMPLED_ROWS = 100
_BLANKS = {*MISSING, "nan", "NaN", "inf", "-inf", "?", "-", "\\N"}
# A number, an amount, a date, a time or a truth value.
_VALUE = re.compile(r" *([-+$.]*\d([-+\d.,:/% ]|[eT](?=[-+\d]))*Z?|true|false) *", re.IGNORECASE)


@dataclass(frozen=True)
class Header:
    """Spreadsheets leave empty columns with no name. Such a field is no column of the rows."""

    fields: list[str]
    place: str
    quoting: bool = False  # whether the names are as `write` would put them

    @property
    def names(self) -> list[str]:
        return [field for field in self.fields if not field.startswith(_UNNAMED)]

    def fit(self, rows: Text) -> Header:
        """Delimiters may trail the header alone, or the rows alone. The first row shows that."""
        if not (first := rows.split()[0]).data:
            return self
        cells, count = first.cells(), len(self.fields)
        if any(cells[count:]) or not {*self.fields[len(cells) :]}.isdisjoint(self.names):
            return self
        more = [f"{_UNNAMED}{i + 1}" for i in range(count, len(cells))]
        return replace(self, fields=self.fields[: len(cells)] + more)

    def check_rows(self, rows: Text, table: pa.Table) -> None:
        if not self.quoting:
            rows.check_quotes(len(self.fields), len(table))
        for field in sorted({*self.fields} - {*self.names}):
            if len(values := table[field].filter(pc.not_equal(table[field], ""))):
                raise ValueError(
                    f"{self.place} is no header: {self.names[:8]} has no name for field "
                    f"{field.removeprefix(_UNNAMED)}, which holds {values[0].as_py()[:80]!r}. Pass "
                    "names= to name the columns, and skip= to pass over lines"
                )


def read_header(text: Text) -> tuple[Header, Text]:
    """The header, and the records after it."""
    dialect, (first, rest) = text.dialect, text.split()
    place, stored, names = first.place(0), first.cells(), first.without(escapes(first)).cells()
    keys = [str(i) for i in range(len(names))]
    # What is in quotes is meant as it stands.
    bare = [bool(column.null_count) for column in first.strings(keys, stored).columns]
    fields = [
        f"{_UNNAMED}{i + 1}" if i and bare[i] and not name else name for i, name in enumerate(names)
    ]
    if len({*fields}) < len(fields):
        raise ValueError(
            f"{place} is no header, having equal names: {names[:8]}. Pass names= to name the "
            "columns, and skip= to pass over lines"
        )
    header = Header(fields, place, names == keys or not any(bare))
    sample = rest.split(_SAMPLED_ROWS)[0]
    if len(names) == 1 and not dialect.delimiter_stated:
        _check_only_name(place, names[0], bare[0], sample)
    if dialect.header is not True:
        width = len(header.fit(sample).fields)
        cells, bare = (stored + [""] * width)[:width], (bare + [False] * width)[:width]
        if (value := _data_in(cells, bare, sample)) is not None:
            raise ValueError(
                f"{place} is no header, it seems: {value[:80]!r} in {names[:8]} looks like data. "
                "Pass names= to name the columns, or header=True if these are their names"
            )
    return header, rest


def _check_only_name(place: str, name: str, bare: bool, sample: Text) -> None:
    """Raise if whole lines would be read as one column."""
    if not (inside := re.search(f"[{DELIMITERS}]", name)):
        return
    if bare:
        raise ValueError(
            f"{place} is the one name {name[:80]!r}, and the lines below it differ in their number "
            f"of fields; pass delimiter={inside[0]!r} to find which, or skip=1 if it is a title"
        )
    lines = sample.strings(["line"], [])["line"].to_pylist()
    if not sample.dialect.quote_stated and 2 * sum(inside[0] in x for x in lines) > len(lines):
        raise ValueError(
            f"{place} is the one name {name[:80]!r}, and each whole line is in quotes, as if a "
            "spreadsheet had held it in one cell. Split the text into columns and save it again, "
            "or pass quote='\"' if there is one column"
        )


def _data_in(cells: list[str], bare: list[bool], sample: Text) -> str | None:
    """A cell of the first record that is like those below it, unless another is clearly a name."""
    values = [cell for cell in cells if _VALUE.fullmatch(cell)]
    counted = values == [str(i) for i in range(len(values))]
    if values and counted and (len(values) > 3 or cells in (values, ["", *values])):
        return None  # as pandas numbers columns
    if not values and not any(bare):
        return None
    keys, found = [cell or f"{_UNNAMED}{i + 1}" for i, cell in enumerate(cells)], None
    table = sample.strings(keys, [])
    for key, cell, is_bare in zip(keys, cells, bare, strict=True):
        below = [value for value in table[key].to_pylist() if value not in _BLANKS]
        count = sum(bool(_VALUE.fullmatch(value)) for value in below)
        if _VALUE.fullmatch(cell):
            if 2 * count >= len(below) and (
                is_bare or not sample.strings(keys, below)[key].null_count
            ):
                found = found or cell
        elif 0 < count == len(below) and cell not in _BLANKS:
            return None
        elif is_bare and cell in below:
            found = found or cell
    return found
