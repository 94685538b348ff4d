"""The first record of a CSV file, and whether it can be trusted to be a header."""

from __future__ import annotations

import re

import pyarrow as pa

from shardpipe.formats.tables.csv_escapes import escapes
from shardpipe.formats.tables.csv_records import MISSING, Text

_SAMPLED_ROWS = 100
_BLANKS = {*MISSING, "nan", "NaN", "inf", "-inf", "?", "-", "\\N"}
# A number, an amount, a date, a time or a truth value.
_VALUE = re.compile(r" *([-+$.]*\d([-+\d.,:/% ]|[eT](?=[-+\d]))*Z?|true|false) *", re.IGNORECASE)


def header(text: Text) -> tuple[list[str], bool, Text]:
    """The names, whether they are as `write` would put them, and the records after them."""
    dialect, (first, rest) = text.dialect, text.split()
    place, stored = first.place(0), first.parsed([], {}).column_names
    names = first.without(escapes(first)).parsed([], {}).column_names
    keys = [str(i) for i in range(len(names))]
    # What is in quotes is meant as it stands.
    unquoted = first.unquoted(keys, stored)
    bare = [key in unquoted for key in keys]
    other = len(names) == 1 and bare[0] and re.search("[,;\t|]", names[0])
    if other and not dialect.delimiter:
        raise ValueError(
            f"{place} is the one name {names[0][:80]!r}; pass delimiter={other[0]!r}, or skip=1 "
            "if it is a title"
        )
    if len(names) > 1 and all(bare[1:]) and all(name.startswith(" ") for name in names[1:]):
        raise ValueError(
            f"{place} has a space after each delimiter, which would be part of each text. Remove "
            "them, or keep them with names= and skip=1"
        )
    if len({*names}) < len(names) or ("", True) in zip(names[1:], bare[1:], strict=True):
        raise ValueError(
            f"{place} is no header, having empty or equal names: {names[:8]}. Pass names= to name "
            "the columns, and skip= to pass over lines"
        )
    if dialect.header is not True and (value := _data_in(stored, bare, rest)) is not None:
        raise ValueError(
            f"{place} is no header, it seems: {value[:80]!r} in {names[:8]} looks like data. Pass "
            "names= to name the columns, or header=True if these are their names"
        )
    return names, names == keys or not any(bare), rest


def _data_in(cells: list[str], bare: list[bool], rest: Text) -> str | None:
    """A cell of the first record that is like those below it, unless another is clearly a name."""
    values = [cell for cell in cells if _VALUE.fullmatch(cell)]
    counted = values == [str(i) for i in range(len(values))]
    if values and counted and (len(values) > 3 or cells in (values, ["", *values])):
        return None  # as pandas numbers columns
    if not values and not any(bare):
        return None
    rest, found = rest.split(_SAMPLED_ROWS)[0], None
    table = rest.parsed(cells, dict.fromkeys(cells, pa.string()))
    for cell, is_bare, column in zip(cells, bare, table.columns, strict=True):
        below = [value for value in column.to_pylist() if value not in _BLANKS]
        count = sum(bool(_VALUE.fullmatch(value)) for value in below)
        if _VALUE.fullmatch(cell):
            if 2 * count >= len(below) and (is_bare or cell not in rest.unquoted(cells, below)):
                found = found or cell
        elif 0 < count == len(below) and cell not in _BLANKS:
            return None
        elif is_bare and cell in below:
            found = found or cell
    return found
