"""A CSV column's type, from the kinds of value that a scan has seen in it."""

from __future__ import annotations

import logging
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from shardpipe.formats.tables.arrow_columns import is_number
from shardpipe.formats.tables.csv.records import Text

_INTEGER = "-?(0|[1-9][0-9]*)"
_UNBOUNDED = "nan|NaN|-?(inf|Inf|Infinity)"
_NUMBER = rf"-?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?|{_UNBOUNDED}"
_WITH_COMMA = "-?[0-9][0-9. \xa0\u202f]*,[0-9]+([eE][-+]?[0-9]+)?"
_TRUTH = "true|True|TRUE|false|False|FALSE"

_log = logging.getLogger("shardpipe")

# What a column was seen to hold, as bits. A long integer is one that a float would round.
# Words are nan and inf in quotes, which are text unless the column has other numbers.
# Commas are numbers such as 1,5 in a file of semicolons, which may as well be lists.
_INTEGERS, _LONG, _FLOATS, _TEXT, _WORDS, _TRUTHS, _COMMAS = 1, 2, 4, 8, 16, 32, 64

Seen = tuple[int, str | None]  # those bits, and the value that made the column text


def _matching(values: pa.ChunkedArray, pattern: str) -> pa.ChunkedArray:
    return pc.match_substring_regex(values, f"^(?:{pattern})$")


def _all_match(values: pa.ChunkedArray, pattern: str) -> bool:
    first = not len(values) or re.fullmatch(pattern, values[0].as_py())
    return bool(first and pc.all(_matching(values, pattern), min_count=0).as_py())


def _number_kinds(values: pa.ChunkedArray) -> int:
    if not re.fullmatch(_NUMBER, values[0].as_py()):
        return _TEXT
    whole = _matching(values, _INTEGER)
    integers, others = values.filter(whole), values.filter(pc.invert(whole))
    try:
        ends = pc.min_max(integers.cast(pa.int64())).as_py().values()
        unbounded = others.filter(pc.invert(pc.is_finite(others.cast(pa.float64()))))
    except pa.ArrowInvalid:
        return _TEXT
    if not _all_match(others, _NUMBER) or not _all_match(unbounded, _UNBOUNDED):
        return _TEXT  # 1e999 is no infinity
    long = any(abs(end or 0) > 2**53 for end in ends)
    return _INTEGERS * bool(len(integers)) | _LONG * long | _FLOATS * bool(len(others))


def observe(text: Text, table: pa.Table, name: str, before: Seen) -> Seen:
    """Add what a column of `text.strings()` holds to what was seen before."""
    if before[0] & _TEXT or not len(spelled := table[name].filter(pc.not_equal(table[name], ""))):
        return before
    if _all_match(spelled, _TRUTH):
        return before[0] | _TRUTHS, spelled[0].as_py()
    dialect, values = text.dialect, pc.utf8_trim(spelled, " ")
    if dialect.decimal == ",":
        values = pc.replace_substring(pc.replace_substring(values, ".", "_"), ",", ".")
    kinds = _number_kinds(values)
    if kinds == _FLOATS and _all_match(values, _UNBOUNDED):
        bare = text.strings(table.column_names, spelled.unique().to_pylist())[name].null_count
        kinds = _FLOATS if bare else _WORDS
    if kinds != _TEXT:
        return before[0] | kinds, before[1]
    others = spelled.filter(pc.invert(_matching(values, _NUMBER)))
    kinds |= _INTEGERS * (2 * len(others) < len(values))
    if dialect.delimiter == ";" and not (dialect.delimiter_stated or dialect.decimal):
        kinds |= _COMMAS * (len(others) > 0 and _all_match(others, _WITH_COMMA))
    return before[0] | kinds, (others if len(others) else spelled)[0].as_py()[:80]


def infer_type(name: str, files: Sequence[tuple[str, Seen]]) -> pa.DataType:
    """`files` has what was seen in the column, by path."""

    def find(kinds: int) -> str:
        return next(f"{path} has {odd!r}" for path, (own, odd) in files if own & kinds)

    seen = int(np.bitwise_or.reduce([kinds for _, (kinds, _) in files]))
    numbers = seen & (_INTEGERS | _FLOATS)
    if seen & _COMMAS:
        raise ValueError(
            f'{find(_COMMAS)} in column {name!r}; pass decimal="," if that is a number, or '
            'decimal="." if it is text'
        )
    if seen == _TRUTHS:
        return pa.bool_()
    if numbers and seen & (_TEXT | _TRUTHS):
        message = "read_csv: column %r has numbers but is read as text, since %s; see types="
        _log.warning(message, name, find(_TEXT | _TRUTHS))
    floats = seen & (_FLOATS | _WORDS)
    if not numbers or seen & (_TEXT | _TRUTHS) or (seen & _LONG and floats):
        return pa.large_string()
    return pa.float64() if floats else pa.int64()


def parse_type(name: str, kind: Any) -> pa.DataType:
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
