"""What a row's length is: that of a sequence, or a number that stands for it."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Mapping, Sized
from decimal import Decimal
from itertools import zip_longest
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardpipe.core.block import Block, Columns, Dense, Ragged
from shardpipe.core.blocks.views import Views
from shardpipe.core.columns import column
from shardpipe.core.errors import each
from shardpipe.media.audio import read_duration
from shardpipe.media.decoders import DECODERS, split_extension


class Longest(NamedTuple):
    """The longest of some columns along an axis. A name alone stands for its first axis."""

    names: tuple[Hashable, ...]
    dim: int | None = None

    @staticmethod
    def of(name: Hashable) -> Longest:
        return name if isinstance(name, Longest) else Longest((name,))


def shape_of(value: Any) -> tuple[int, ...]:
    """The shape of an array, or of nested lists once padded."""
    if not isinstance(value, list | tuple):
        return tuple(getattr(value, "shape", ()))
    if not value or not shape_of(value[0]):
        return (len(value),)
    return len(value), *map(max, zip_longest(*map(shape_of, value), fillvalue=0))


def splits(name: Hashable) -> Iterator[tuple[str, str]]:
    """Each way to read a name as a column and a path within it, the longest column first."""
    parts = name.split(".") if isinstance(name, str) else []
    for count in range(len(parts) - 1, 0, -1):
        yield ".".join(parts[:count]), ".".join(parts[count:])


def column_of(block: Block, name: Hashable) -> Block:
    """The column, or else the block itself, in whose rows `cell_of` finds it."""
    return block.columns.get(name, block) if isinstance(block, Columns) else block


def cell_of(row: Any, name: Hashable) -> Any:
    if not isinstance(row, Mapping):
        return row if isinstance(name, str | None) else row[name]
    if name is None:
        raise TypeError(f"say which of the columns {list(row)} to measure, with input_col=")
    for outer, inner in () if name in row else splits(name):
        if outer in row:
            return _field(row[outer], outer, inner)
    return column(row, name)


def _field(value: Any, outer: str, inner: str) -> Any:
    """A field of a dict or of stored JSON, or the duration in a sound file's header."""
    if inner == "duration" and isinstance(value, Mapping) and value.keys() == {"bytes", "path"}:
        value = value["bytes"] or value["path"]
    try:
        if isinstance(value, bytes) and split_extension(outer) == ("json", False):
            value = DECODERS["json"](value)
        elif isinstance(value, bytes) and inner == "duration":
            return read_duration(value)
    except ValueError:  # it keeps a place, to fail or be skipped where it is decoded
        return None
    if not isinstance(value, Mapping | None):
        hint = "; a sound's is read from its bytes, so give load_audio an output_col"
        raise TypeError(
            f"column {outer!r} holds {value!r:.60}, which has no field {inner!r}"
            + hint * (inner == "duration")
        )
    return None if value is None else cell_of(value, inner)


def measure(block: Block, name: Hashable) -> NDArray[Any]:
    """Each row's length: int64, or float64 if any is a float. None is empty."""
    names, dim = Longest.of(name)
    return np.maximum.reduce([_measure_column(block, own, dim or 0) for own in names])  # type: ignore[no-any-return]


def _measure_column(block: Block, name: Hashable, dim: int) -> NDArray[Any]:
    own = column_of(block, name)
    if isinstance(own, Views) and not dim:
        return own.counts
    if isinstance(own, Ragged) and not dim:
        return np.diff(own.offsets)
    if isinstance(own, Dense) and own.tensor.ndim > 1 and not dim:
        return np.full(len(own), own.tensor.shape[1])

    def length(row: Any) -> float:
        row = cell_of(row, name) if own is block else row
        if dim and row is not None and (shape := shape_of(row)) not in ((), (0,)):
            if not -len(shape) <= dim < len(shape):
                raise IndexError(f"a row of shape {shape} has no axis dim={dim}")
            return shape[dim]
        if getattr(row, "ndim", None) == 0:
            row = row.item()
        if isinstance(row, str) and str(name).endswith("duration"):
            raise TypeError(f"column {name!r} holds the text {row!r:.60}; save it as a number")
        if row is None or isinstance(row, Sized):
            return 0 if row is None else len(row)
        if not isinstance(row, float | int | Real | Decimal) or not 0 <= float(row) < math.inf:
            raise TypeError(f"expected a sequence or its length, got {row!r:.80}")
        return row if isinstance(row, int) else float(row)

    lengths = each(length, own.rows())
    return np.array(lengths, np.float64 if float in map(type, lengths) else np.int64)
