"""Outputs as JSON: tensors are nested lists, and bytes are `{"base64": ...}`."""

from __future__ import annotations

import base64
import datetime
import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache
from itertools import pairwise
from types import NoneType
from typing import Any

import msgspec
import numpy as np
from torch import Tensor

from shardpipe.core.block import Block, Columns, Dense, Objects, Ragged
from shardpipe.core.blocks.nullable import Nullable
from shardpipe.core.blocks.typed import numbers
from shardpipe.formats.writing.sink import Sink, simplify

_AS_THEY_ARE: frozenset[type] = frozenset({str, int, bool, NoneType})
_SURROGATE = re.compile("[\ud800-\udfff]")
_SIMPLE_NAME = re.compile(r"[ !#-\[\]-~]+")  # msgspec refuses a field name that needs escapes
_ENCODER = msgspec.json.Encoder(decimal_format="number")
_LISTED_BYTES = 2**15  # of a column at a time; more nested lists would set off the collector


def plain(value: Any, ready: frozenset[type] = _AS_THEY_ARE) -> Any:
    """What the encoder writes exactly. Left to itself, it would write NaN as null."""
    if type(value) in ready:
        return value
    if isinstance(value, Mapping):
        return _object(value, ready)
    if isinstance(value, list | tuple):
        return value if ready.issuperset(map(type, value)) else [plain(x, ready) for x in value]
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else _raw(value)
    if isinstance(value, str):
        return _raw(value) if _SURROGATE.search(value) else str.__str__(value)
    if isinstance(value, np.ndarray | np.generic):
        return plain((value.astype(str) if value.dtype.char in "mMg" else value).tolist(), ready)
    if isinstance(value, Tensor) and not value.is_nested:
        return value.tolist() if _is_finite(value) else plain(value.tolist(), ready)
    if isinstance(value, bytes | bytearray | memoryview):
        return {"base64": base64.b64encode(value).decode()}
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, Decimal | datetime.timedelta):
        return value
    return plain(simplify(value, "JSON"), ready)


def _is_finite(tensor: Tensor) -> bool:
    return not tensor.is_complex() and bool(np.isfinite(numbers(tensor)).all())


def _raw(value: float | str) -> msgspec.Raw:
    """NaN, Infinity and lone surrogates, as Python writes and reads them."""
    return msgspec.Raw(json.dumps(value).encode())


def _object(value: Mapping[Any, Any], ready: frozenset[type]) -> dict[str, Any]:
    made = {
        key if type(key) is str else _key(key): x if type(x) in ready else plain(x, ready)
        for key, x in value.items()
    }
    if len(made) < len(value):
        raise ValueError(f"two of the keys {list(value)!r:.80} are the same as text; rename one")
    return made


def _key(key: Any) -> str:
    return text if isinstance(text := plain(key), str) else to_json(key).decode()


def to_json(value: Any) -> bytes:
    """One value, with no line end."""
    with suppress(UnicodeEncodeError):
        return _ENCODER.encode(plain(value))
    return _ENCODER.encode(plain(value, _AS_THEY_ARE - {str}))


def to_lines(block: Block) -> bytes:
    """`to_json` of each row and a line end, made a column at a time."""
    columns = len(block.columns) if isinstance(block, Columns) else 1
    size = max(len(block) * columns * _LISTED_BYTES // max(block.nbytes(), 1), 1)
    starts = range(0, len(block), size)
    return b"".join(_lines(block.cut(start, min(start + size, len(block)))) for start in starts)


def _lines(block: Block) -> bytes:
    with suppress(UnicodeEncodeError):
        return _ENCODER.encode_lines(_values(block))
    return b"".join(to_json(row) + b"\n" for row in block.rows())


def _values(block: Block) -> list[Any]:
    match block:
        case Dense() if _is_finite(block.tensor):
            return numbers(block.tensor).tolist()  # type: ignore[no-any-return]
        case Columns() if block.kind is dict and (record := _record(tuple(block.columns))):
            return list(map(record, *map(_values, block.columns.values())))
        case Ragged() if not block.stacked or isinstance(block.values, Dense):
            items = _values(block.values)
            return [items[start:stop] for start, stop in pairwise(block.offsets.tolist())]
        case Nullable():
            return Nullable(Objects(_values(block.values)), block.valid).rows()
    return plain(block.rows())  # type: ignore[no-any-return]


@lru_cache(maxsize=256, typed=True)
def _record(names: tuple[Any, ...]) -> Any:
    """A class that is written as an object with these keys, and is far quicker made than a dict."""
    if not all(type(name) is str and _SIMPLE_NAME.fullmatch(name) for name in names):
        return None
    fields = {f"f{i}": name for i, name in enumerate(names)}
    return msgspec.defstruct("Record", list(fields), rename=fields, gc=False)


class JsonLines(Sink):
    compressible = True

    def encode(self, block: Block) -> bytes:
        return to_lines(block)
