"""Mosaic's MDS: an `index.json`, and shards that each start with a table of offsets."""

from __future__ import annotations

import hashlib
import json
import math
import struct
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from functools import cache, partial
from itertools import accumulate, pairwise, zip_longest
from pathlib import PurePosixPath
from typing import Any, TypeAlias

import numpy as np

from shardpipe.core.block import Block, Columns, Ints, Objects
from shardpipe.core.errors import add_context
from shardpipe.core.faults import is_store_fault
from shardpipe.core.node import stage
from shardpipe.execution.cores import for_each
from shardpipe.formats.memory import block_of
from shardpipe.formats.records.spans import Records, Spans, SpanSource, chosen, require_columns
from shardpipe.media.decoders import ImageFile, RawPixels
from shardpipe.storage.files import File, paths_of
from shardpipe.storage.indexes import Scanned
from shardpipe.storage.indexes.finding import Index, data_files
from shardpipe.storage.paths import Options, Paths, find_files, suffixed

_INDEX = "index.json"
# By the code that an array of no stated dtype starts with.
_DTYPES = {8: "uint8", 9: "int8", 16: "uint16", 17: "int16", 18: "float16", 32: "uint32"}
_DTYPES |= {33: "int32", 34: "float32", 64: "uint64", 65: "int64", 66: "float64"}


@dataclass(frozen=True)
class Shard:
    """What `index.json` says of one."""

    file: File
    samples: int
    size: int  # once decompressed
    hashes: Mapping[str, str]  # of those bytes
    encodings: Mapping[str, str]  # by column, in the order stored
    sizes: list[int]  # -1 where each sample states it


def _damaged(size: int, claim: int) -> ValueError:
    return ValueError(f"the sample is damaged: {size} bytes claim to be {claim}")


def _pieces(data: bytes, start: int, sizes: Iterable[int]) -> list[bytes]:
    bounds = list(accumulate(sizes, initial=start))
    if bounds[-1] != len(data):
        raise _damaged(len(data), bounds[-1])
    return [data[low:high] for low, high in pairwise(bounds)]


# A function of each value's bytes, or the one type and shape of all.
_Encoding: TypeAlias = Callable[[bytes], Any] | np.dtype[Any]


def _column(encoding: _Encoding, records: Records, starts: Ints, stops: Ints) -> Block:
    """Each record's value, from these spans."""
    if not isinstance(encoding, np.dtype):
        return Objects(list(map(encoding, records.parts(slice(None), starts, stops))))
    if (unfit := stops - starts != encoding.itemsize).any():
        raise _damaged((stops - starts)[unfit][0], encoding.itemsize)
    return block_of(records.values(slice(None), starts, encoding))


def _fixed(dtype: str, shape: tuple[int, ...] = ()) -> _Encoding:
    return np.dtype((np.dtype(dtype).newbyteorder("<"), shape))


def _array(dtype: str | None, data: bytes) -> Any:
    at = 0 if dtype else 1
    item = np.dtype(dtype or _DTYPES[data[0]]).newbyteorder("<")
    axes, width = data[at] // 4, 2 ** (data[at] % 4)
    shape = np.frombuffer(data, f"<u{width}", axes, at + 1).tolist()
    (values,) = _pieces(data, at + 1 + axes * width, [math.prod(shape) * item.itemsize])
    return block_of(np.ndarray((1, *shape), item, bytearray(values))).rows()[0]


def _images(kind: type[ImageFile], at: int, data: bytes) -> list[bytes]:
    (count,) = struct.unpack_from("<I", data, at)
    sizes = np.frombuffer(data, "<u4", count, at + 4).tolist()
    return list(map(kind, _pieces(data, at + 4 + 4 * count, sizes)))


_IMAGES = {"jpeg": ImageFile, "png": ImageFile, "pil": RawPixels}
_DECODERS: dict[str, Callable[[bytes], Any]] = {
    "bytes": bytes,
    "str": bytes.decode,
    "json": json.loads,
    "str_int": int,
    "str_float": float,
    "str_decimal": lambda data: Decimal(data.decode()),
    **_IMAGES,
    **{f"list[{name}]": partial(_images, kind, 4) for name, kind in _IMAGES.items()},
    **dict.fromkeys(("jpeg_array", "jpegarray"), partial(_images, ImageFile, 0)),
}


@cache
def _encoding(name: str) -> _Encoding | None:
    if name == "int" or name in _DTYPES.values():
        return _fixed("int64" if name == "int" else name)
    kind, dtype, shape, *_ = *name.split(":"), None, None
    if kind == "ndarray" and (not dtype or dtype in _DTYPES.values()):
        if dtype and shape:
            return _fixed(dtype, tuple(map(int, shape.split(","))))
        return partial(_array, dtype)
    return _DECODERS.get(kind)


@stage
class MdsSource(SpanSource):
    """Its shards may differ in the columns that are not read, and in their order."""

    encodings: Mapping[str, str]  # by column
    places: Mapping[str, Ints]  # by column, (shards,): its number there
    sizes: Ints  # (columns, shards): -1 where each sample states it, and 0 past the last column

    reader, kind = "read_mds", "mds 2"

    def parse(self, records: Records) -> Block:
        bounds, rows, columns = self._bounds(records), np.arange(len(records)), {}
        if (unfit := bounds[:, -1] != records.stops).any():
            start = records.starts[row := unfit.argmax()]
            raise _damaged(records.stops[row] - start, bounds[row, -1] - start)
        for name in self.columns or ():
            own = self.places[name][records.numbers]
            encoding = _encoding(self.encodings[name])
            assert encoding is not None
            try:
                columns[name] = _column(encoding, records, bounds[rows, own], bounds[rows, own + 1])
            except Exception as error:
                if is_store_fault(error):
                    raise
                raise ValueError(f"column {name!r} is damaged: {error!r}") from None
        return Columns(columns)

    def _bounds(self, records: Records) -> Ints:
        """(samples, columns + 1): where each field starts, and where the last claims to end."""
        sizes = self.sizes.take(records.numbers, 1)  # (columns, samples)
        at = records.starts.copy()
        for own in sizes:  # those that vary are stated at the sample's start
            stated = own < 0
            whole = np.flatnonzero(stated & (at + 4 <= records.stops))
            own[stated] = 0
            own[whole] = records.values(whole, at[whole], "<u4")
            at += 4 * stated
        return np.vstack([at, sizes]).cumsum(0).T


def _scan(shards: Mapping[str, Shard], file: File) -> Scanned:
    shard, damaged = shards[file.path], f"{file.path} is cut short or damaged"
    with file.stream() if file.compression else file.open() as stream:
        head = stream.read(min(4 * shard.samples + 8, shard.size))
        size = file.size
        if file.compression:  # all of it has to be read anyway
            known = sorted(shard.hashes.keys() & hashlib.algorithms_guaranteed)[:1]
            digests, size = [hashlib.new(name, head) for name in known], len(head)
            while piece := stream.read(2**20):
                size += len(piece)
                for digest in digests:
                    digest.update(piece)
            if any(digest.hexdigest() != shard.hashes[digest.name] for digest in digests):
                raise ValueError(f"{damaged}: its {known[0]} differs from that in {_INDEX}")
    table = np.frombuffer(head, "<u4", len(head) // 4).astype(np.int64)
    if size != shard.size or len(table) != shard.samples + 2 or table[0] != shard.samples:
        raise ValueError(f"{damaged}: it is not the {shard.samples} samples that {_INDEX} lists")
    offsets = table[1:]  # (samples + 1,)
    steps = np.diff(offsets, prepend=len(head), append=size)
    if (steps < 0).any() or steps[-1]:
        raise ValueError(f"{damaged}: the offset of sample {steps.argmin()} is out of place")
    return Scanned({"starts": offsets[:-1], "stops": offsets[1:]}, [shard.encodings, shard.sizes])


def _shard(index: File, facts: Mapping[str, Any]) -> Shard:
    if (facts["format"], facts["version"]) != ("mds", 2):
        raise ValueError(f"only MDS 2 can be read, not {facts['format']} {facts['version']}")
    raw, packed = facts["raw_data"], facts.get("zip_data")
    try:
        file = _stored(index, packed or raw)
    except FileNotFoundError:
        if not packed:
            raise
        file, packed = _stored(index, raw), None  # as Mosaic's loader leaves a download
    if packed and not file.compression:
        raise ValueError(f"{file.path} has {facts['compression']} compression; decompress it")
    encodings = dict(zip(facts["column_names"], facts["column_encodings"], strict=True))
    hashes, sizes = raw.get("hashes") or {}, facts["column_sizes"]
    if len(sizes) != len(encodings) or not all(n is None or 0 <= n < 2**32 for n in sizes):
        raise ValueError(f"the column sizes {sizes} do not fit {list(encodings)}")
    sizes = [-1 if size is None else size for size in sizes]
    return Shard(file, facts["samples"], raw["bytes"], hashes, encodings, sizes)


def _stored(index: File, facts: Mapping[str, Any]) -> File:
    name = PurePosixPath(facts["basename"])
    if name.is_absolute() or ".." in name.parts:
        raise ValueError(f"the shard {name} is outside the dataset's folder")
    file = index.sibling(str(name))
    if file.size != facts["bytes"]:
        raise ValueError(f"{file.path} is cut short: it has {file.size} of {facts['bytes']} bytes")
    return file


def _shards(index: File) -> list[Shard]:
    try:
        try:
            return for_each(partial(_shard, index), json.loads(index.read(0, index.size))["shards"])
        except (KeyError, TypeError, json.JSONDecodeError) as error:
            raise ValueError(f"not an MDS index, or a damaged one: {error!r}") from None
    except (ValueError, FileNotFoundError) as error:
        add_context(error, f"in {index.path}")
        raise


def _indexes(entry: str, options: Options) -> list[File]:
    """A folder's own index, which covers any below it; or else the topmost of those."""
    try:
        files = find_files(suffixed(entry.rstrip("/"), f"/{_INDEX}"), (_INDEX,), options)
        if len(files) == 1 and "*" not in entry:
            return list(files)
    except (FileNotFoundError, NotADirectoryError):
        files = find_files(entry, (f"/{_INDEX}",), options)
    folders = {PurePosixPath(file.path).parent for file in files}
    for file in () if entry.startswith("http") else find_files(entry, (), options):
        path = PurePosixPath(file.path)
        if ".mds" in path.suffixes and folders.isdisjoint(path.parents):
            raise FileNotFoundError(f"{file.path} has no {_INDEX}; did its writer finish?")
    return [f for f in files if folders.isdisjoint(PurePosixPath(f.path).parent.parents)]


def mds_source(
    paths: Paths, columns: Iterable[str] | None, index: Index, options: Options
) -> MdsSource:
    wanted, shards = chosen("read_mds", columns), dict[str, Shard]()

    def find(given: list[str]) -> list[File]:
        indexes = [own for entry in given for own in _indexes(entry, options)]
        if not (found := [shard for own in indexes for shard in _shards(own)]):
            raise ValueError(f"{indexes[0].path} lists no shard")
        shards.update((shard.file.path, shard) for shard in found)
        _check_columns(wanted, {path: shard.encodings for path, shard in shards.items()})
        return [shard.file for shard in found]

    files = data_files("read_mds", paths, index, options, find)
    spans, places = Spans(files, MdsSource.kind, partial(_scan, shards)), list(paths_of(files))
    # An `index.json` that was read has the last word, since it may be edited alone.
    listed = [(shards[path].encodings, shards[path].sizes) for path in places if shards]
    encodings, sizes = zip(*listed or spans.index.info, strict=True)
    names = _check_columns(wanted, dict(zip(places, encodings, strict=True)))
    numbers = {name: np.array([list(own).index(name) for own in encodings]) for name in names}
    table = np.array([*zip_longest(*sizes, fillvalue=0)], np.int64)
    return MdsSource(spans, names, encodings[0], numbers, table)


def _check_columns(
    wanted: tuple[str, ...] | None, shards: Mapping[str, Mapping[str, str]]
) -> tuple[str, ...]:
    """The columns to read, from each shard's path and encodings."""
    names = wanted or tuple({name: None for encodings in shards.values() for name in encodings})
    first = next(iter(shards))
    for path, encodings in shards.items():
        require_columns(names, encodings, path)
        for name in names:
            if (own := encodings[name]) != shards[first][name]:
                cause = f"but {shards[first][name]} in {first}"
            elif _encoding(own) is None:
                cause = "which could run code" if own == "pkl" else "which is unknown"
            else:
                continue
            raise ValueError(
                f"column {name!r} has the encoding {own} in {path}, {cause}; "
                "leave it out with columns="
            )
    return names
