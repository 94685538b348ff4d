"""Blocks in Arrow's IPC format, which come back with the very types that they had.

A piece is one stream, with the rows in its first column. Its `form`, in the schema's metadata, says
which kinds of block that stands for. Values that fit no column are tagged MessagePack; nothing is
pickled. Two more columns may hold each row's file, as a number, and its row there.
"""

from __future__ import annotations

import datetime
import io
import json
import pathlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from decimal import Decimal
from types import NoneType
from typing import Any, BinaryIO, NamedTuple
from zoneinfo import ZoneInfo

import msgspec
import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardpipe.core.block import Block, Columns, Dense, Ints, Mixed, Objects, Ragged, offsets_of
from shardpipe.core.blocks.nullable import ListWithNulls, Nullable, nullable
from shardpipe.core.blocks.typed import bytes_of, interleaved, on_host, typed
from shardpipe.formats.tables.arrow_columns import list_lengths, to_block
from shardpipe.formats.tables.to_arrow import TEXTS, lists, to_arrow
from shardpipe.media import decoders as media

_MOST_PARTS = 16
_PANDAS = "Timestamp", "Timedelta"
KINDS = {"dict": dict, "tuple": tuple, "list": list}


_NARROW = "uint8", "int8", "uint16", "int16", "uint32", "int32"
_NUMBERS = {np.dtype(code).name for code in "?bBhHiIlefd"}


class Origins(NamedTuple):
    paths: list[str]
    which: NDArray[Any]  # (rows,): its path
    rows: NDArray[Any]  # (rows,): its number in that file


class Piece(NamedTuple):
    array: pa.Array
    form: str
    origins: Origins | None = None

    def lengths(self) -> dict[str, Ints]:
        """Each row's length, for the columns of lists and arrays."""
        found = {}
        match json.loads(self.form):
            case ["columns", "dict", names, forms]:
                for number, name in enumerate(names):
                    match forms[number]:
                        case ["ragged", *_]:
                            found[name] = list_lengths(self.array.field(number))
                        case ["dense", _, [length, *_], *_]:
                            found[name] = np.full(len(self.array), length)
        return found


def find_lendable(form: Any, names: Sequence[str]) -> dict[str, np.dtype[Any]]:
    """The stored dtypes of these columns, if they are lists of numbers and no other is a list."""
    if not names or form[:2] != ["columns", "dict"]:
        return {}
    found = {}
    for name, own in zip(form[2], form[3], strict=True):
        match own:
            case ["ragged", _, ["dense", dtype, [], *stored]] if (
                name in names and dtype in _NUMBERS
            ):
                found[name] = np.dtype(stored[0] if stored else dtype)
            case ["plain", _] | ["dense", _, []] | ["nullable", ["dense", _, []]]:
                continue
            case _:
                return {}
    return found if len(found) == len(names) else {}


def encoded(block: Block) -> Piece:
    array, form = _encoded(typed(block))
    return Piece(array, json.dumps(form))


def write_piece(handle: BinaryIO, piece: Piece) -> None:
    columns, metadata = {"rows": piece.array}, {"form": piece.form}
    if origins := piece.origins:
        columns |= {"file": _narrow(origins.which), "row": _narrow(origins.rows)}
        metadata["files"] = json.dumps(origins.paths)
    batch = pa.record_batch(columns, metadata=metadata)
    with pa.ipc.new_stream(handle, batch.schema) as writer:
        writer.write_batch(batch)


def read_pieces(data: pa.Buffer) -> Iterator[Piece]:
    """Views of `data`."""
    with pa.BufferReader(data) as source:
        while source.tell() < source.size():
            reader = pa.ipc.open_stream(source)
            (batch,) = reader
            batch.validate()
            (array, *places), metadata, origins = batch.columns, reader.schema.metadata, None
            if places:
                origins = Origins(json.loads(metadata[b"files"]), *(p.to_numpy() for p in places))
            yield Piece(array, metadata[b"form"].decode(), origins)


def _narrow(values: NDArray[Any]) -> NDArray[Any]:
    """Integers in the narrowest type that holds them."""
    low, high = int(values.min(initial=0)), int(values.max(initial=0))
    for limits in (np.iinfo(np.dtype(name)) for name in _NARROW):
        if limits.bits < 8 * values.itemsize and limits.min <= low and high <= limits.max:
            return values.astype(limits.dtype)
    return values


def _encoded(block: Block, listed: bool = False) -> tuple[pa.Array, Any]:
    """A dense form names the rows' dtype, and last the one that is stored, if that is narrower."""
    match block:
        case Dense() if block.tensor.numel() or block.tensor.ndim == 1:
            tensor = on_host(block.tensor)
            form = ["dense", _dtype(tensor), tensor.shape[1:]]
            if (listed or tensor.ndim > 1) and form[1] in ("int64", *_NARROW):
                tensor = torch.from_numpy(_narrow(tensor.numpy()))
                form += [_dtype(tensor)] if _dtype(tensor) != form[1] else []
            width = tensor.shape[1:].numel() * tensor.element_size()
            data = pa.py_buffer(bytes_of(tensor))
            return pa.Array.from_buffers(pa.binary(width), len(block), [None, data]), form
        case Columns() if {*map(type, block.columns)} <= {str, int}:
            arrays, forms = zip(*map(_encoded, block.columns.values()), strict=True)
            return _struct(arrays), ["columns", block.kind.__name__, list(block.columns), forms]
        case Ragged():
            array, form = _encoded(block.values, listed=True)
            if form[0] == "dense" or not block.stacked:
                return lists(block.offsets, array), ["ragged", block.stacked, form]
        case Nullable():
            array, form = _encoded(block.values)
            return _struct([array, pa.array(block.valid)]), ["nullable", form]
        case Mixed() if len(block.parts) <= _MOST_PARTS:
            arrays, forms = zip(*map(_encoded, block.parts), strict=True)
            # A part is a list of one row or none, since Arrow aborts on some nested unions.
            parts = [lists(offsets_of(block.which == i), x) for i, x in enumerate(arrays)]
            return _struct([*parts, pa.array(block.which, pa.int8())]), ["mixed", forms]
    rows = block.rows()
    kinds = set(map(type, rows)) - {NoneType}
    # Arrow's readers give times with nanoseconds in pandas' classes.
    if len(kinds) == 1 and (kinds <= TEXTS.keys() or kinds.pop().__name__ in _PANDAS):
        with suppress(UnicodeEncodeError):  # a lone surrogate
            return (array := to_arrow(Objects(rows))), ["plain", str(array.type)]
    packed = [msgspec.msgpack.encode(_tagged(row)) for row in rows]
    return pa.array(packed, pa.large_binary()), ["tagged"]


def _struct(arrays: Sequence[pa.Array]) -> pa.Array:
    return pa.StructArray.from_arrays(arrays, list(map(str, range(len(arrays)))))


def decoded(array: pa.Array, form: Any) -> Block:
    """It shares no memory with the array. `form` is a piece's, parsed."""
    match form:
        case ["dense", *_]:
            width = array.type.byte_width
            data = memoryview(array.buffers()[1] or b"")[array.offset * width :]
            return decode_dense(np.frombuffer(data, np.uint8, len(array) * width).copy(), form)
        case ["columns", kind, names, forms]:
            columns = map(decoded, array.flatten(), forms)
            return Columns(dict(zip(names, columns, strict=True)), KINDS[kind])
        case ["ragged", stacked, inner]:
            values = decoded(array.flatten(), inner)
            return Ragged(values, offsets_of(list_lengths(array)), stacked)
        case ["nullable", inner]:
            values, valid = array.flatten()
            return nullable(decoded(values, inner), valid.to_numpy(zero_copy_only=False))
        case ["mixed", forms]:
            *own, which = array.flatten()
            parts = list(map(decoded, (part.flatten() for part in own), forms))
            return interleaved(parts, which.to_numpy())
        case ["plain", _]:
            return to_block(array)
    return Objects([_value(msgspec.msgpack.decode(row)) for row in array.to_pylist()])


def decode_dense(data: NDArray[np.uint8], form: Any) -> Block:
    """The rows of a dense form in these bytes, which it may keep."""
    _, dtype, shape, *stored = form
    if not data.size:
        return Dense(_tensor(dtype, [0, *shape], b""))
    data = data.view(stored[0]).astype(dtype) if stored else data
    return Dense(torch.from_numpy(data).view(vars(torch)[dtype]).view(-1, *shape))


def _dtype(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _tensor(dtype: str, shape: list[int], data: Any) -> Tensor:
    kind = vars(torch)[dtype]
    if not len(data):
        return torch.empty(shape, dtype=kind, device="cpu")
    return torch.from_numpy(np.frombuffer(data, np.uint8).copy()).view(kind).reshape(shape)


def _npy(value: Any) -> bytes:
    np.save(buffer := io.BytesIO(), value, allow_pickle=False)
    return buffer.getvalue()


def _from_npy(data: bytes) -> Any:
    return np.load(io.BytesIO(data), allow_pickle=False)


def _moment(value: datetime.datetime | datetime.time) -> list[Any]:
    zone = value.tzinfo
    if type(zone) not in (NoneType, datetime.timezone, ZoneInfo):
        raise TypeError(f"cache cannot hold the time zone {zone!r}; use zoneinfo's")
    return [value.isoformat(), getattr(zone, "key", None), value.fold]


def _from_moment(kind: Any, text: str, zone: str | None, fold: int) -> Any:
    value = kind.fromisoformat(text).replace(fold=fold)
    return value.replace(tzinfo=ZoneInfo(zone)) if zone else value


# By class: what stands for a value, and the value again. The classes' names are in the files.
_CLASSES: dict[type, tuple[Callable[[Any], Any], Callable[[Any], Any]]] = {
    **{kind: (list, kind) for kind in (tuple, set, frozenset)},
    **{kind: (bytes, kind) for kind in (bytearray, media.ImageFile, media.RawPixels)},
    **{kind: (str, kind) for kind in (Decimal, complex, pathlib.PosixPath)},
    int: (hex, lambda text: int(text, 16)),
    str: (lambda x: x.encode(errors="surrogatepass"), lambda x: x.decode(errors="surrogatepass")),
    dict: (lambda x: [[*pair] for pair in x.items()], dict),
    ListWithNulls: (
        lambda x: [list(x), np.dtype(x.dtype).str, x.item_shape],
        lambda x: ListWithNulls(*x),
    ),
    Tensor: (lambda x: [_dtype(x), [*x.shape], bytes(bytes_of(x))], lambda x: _tensor(*x)),
    np.ndarray: (_npy, _from_npy),
    np.generic: (_npy, lambda data: _from_npy(data)[()]),
    datetime.date: (str, datetime.date.fromisoformat),
    datetime.time: (_moment, lambda x: _from_moment(datetime.time, *x)),
    datetime.datetime: (_moment, lambda x: _from_moment(datetime.datetime, *x)),
    datetime.timedelta: (
        lambda x: [x.days, x.seconds, x.microseconds],
        lambda x: datetime.timedelta(*x),
    ),
}
_BY_NAME = {kind.__name__: again for kind, (_, again) in _CLASSES.items()}


def _tagged(value: Any) -> Any:
    kind: Any = np.generic if isinstance(value, np.generic) else type(value)
    if kind in (NoneType, bool, float, bytes) or (kind is int and abs(value) < 2**63):
        return value
    if kind is list:
        return list(map(_tagged, value))
    if kind is str and value.isascii():
        return value
    odd = (kind is Tensor and (value.layout != torch.strided or value.is_nested)) or (
        (kind is Tensor and value.is_quantized) or (kind is np.ndarray and value.dtype.hasobject)
    )
    if odd or kind not in _CLASSES:
        raise TypeError(
            f"cache cannot hold this {kind.__name__}, since it never pickles; convert it with "
            "map() to dense tensors, arrays, numbers, text or bytes, or dicts and lists of them"
        )
    return {kind.__name__: _tagged(_CLASSES[kind][0](value))}


def _value(tagged: Any) -> Any:
    if type(tagged) is dict:
        ((name, inner),) = tagged.items()
        return _BY_NAME[name](_value(inner))
    return list(map(_value, tagged)) if type(tagged) is list else tagged
