"""Sources whose rows have a fixed size: .npy arrays and windows of tokens."""

from __future__ import annotations

import io
import math
import struct
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from shardpipe.core.block import Block, Columns, Dense, Ints, offsets_of
from shardpipe.core.blocks.views import Store, Views
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import stage
from shardpipe.core.protocols import Positions, RowGroups
from shardpipe.core.source import BlockSource
from shardpipe.execution.cores import for_each
from shardpipe.formats.memory import block_of, common_length, crop_rows, in_groups, named
from shardpipe.formats.records.megatron import stated_dtype
from shardpipe.media import npy
from shardpipe.storage.files import File, FileList, fingerprint, version_of
from shardpipe.storage.indexes import Scanned, indexed
from shardpipe.storage.indexes.finding import Index, data_files
from shardpipe.storage.mapped import MappedFiles, gather
from shardpipe.storage.paths import Options, Paths, find_files
from shardpipe.storage.ranges import BLOCK_BYTES, RangeCache, fetching

_SAMPLED_BYTES = 2**12
_FEWEST_LENT, _FEWEST_IN_ALL = 2**18, 2**26  # tokens
_LLMC_HEADER = 1024
_LLMC_MAGICS = {struct.pack("<i", 20240520): 2, struct.pack("<i", 20240801): 4}  # token widths


@dataclass(frozen=True)
class Region:
    """An array inside a file."""

    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    fortran: bool = False

    def view(self, memory: Any, start: int) -> NDArray[Any]:
        """The array, if its file lies in `memory` from `start` on."""
        order: Any = "F" if self.fortran else "C"
        return np.ndarray(self.shape, self.dtype, memory, start + self.offset, order=order)


class Records:
    """Rows of one dtype and shape in several files, end to end or `stride` values apart."""

    def __init__(self, files: Sequence[File], regions: Sequence[Region], stride: int = 0) -> None:
        self.files, self.regions = files, regions
        # A file with no rows has whatever type its writer fell back on.
        first = next((i for i, region in enumerate(regions) if region.shape[0]), 0)
        self.dtype, self.shape = regions[first].dtype, regions[first].shape[1:]
        self.step = (stride or math.prod(self.shape)) * self.dtype.itemsize  # bytes
        for file, region in zip(files, regions, strict=True):
            if region.shape[0] and (region.dtype, region.shape[1:]) != (self.dtype, self.shape):
                raise ValueError(
                    f"{file.path} has rows of {region.dtype} {region.shape[1:]}, "
                    f"but {files[first].path} has {self.dtype} {self.shape}"
                )
        self.firsts = offsets_of(np.array([region.shape[0] for region in regions]))
        self._fortran = any(region.fortran for region in regions)
        self._width = math.prod(self.shape) * self.dtype.itemsize
        # Row r of all is at `_bases[its file] + r * step`.
        self._bases = np.array([region.offset for region in regions]) - self.firsts[:-1] * self.step
        pairs = zip(files, regions, strict=True)
        heads = [b"" if file.remote else file.read(0, region.offset) for file, region in pairs]
        self.mapped = MappedFiles(files, heads)
        self.blocks: RowGroups | None = None
        self.ranges: RangeCache | None = None
        if self._width and any(file.remote for file in files):
            self._cut_ranges()

    def _cut_ranges(self) -> None:
        if self._fortran:
            path = next(f.path for f, r in zip(self.files, self.regions, strict=True) if r.fortran)
            raise ValueError(f"{path} is in Fortran order, with no row in one piece; download it")
        rows = max(BLOCK_BYTES // self.step, 1)
        cuts = [np.arange(start, stop, rows) for start, stop in pairwise(self.firsts)]
        offsets = np.concatenate([*cuts, self.firsts[-1:]])
        numbers = self.firsts.searchsorted(offsets[:-1], "right") - 1
        starts = self._bases[numbers] + offsets[:-1] * self.step
        stops = starts + (np.diff(offsets) - 1) * self.step + self._width
        self.ranges = RangeCache(self.files, numbers, starts, stops)
        self.blocks = RowGroups(offsets, self.ranges.largest)

    def __len__(self) -> int:
        return int(self.firsts[-1])

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.files)

    def blocks_of(self, rows: Ints) -> Ints:
        assert self.blocks
        return self.blocks.offsets.searchsorted(rows, "right") - 1

    def read(self, rows: Ints) -> NDArray[Any]:
        which = self.firsts.searchsorted(rows, "right") - 1
        offsets = self._bases[which] + rows * self.step
        if self.ranges:
            buffers, owners = self.ranges.get(blocks := self.blocks_of(rows))
            offsets -= self.ranges.starts[blocks]
            data = np.empty((len(rows), self._width), np.uint8)
            for number, buffer in enumerate(buffers):
                mask = owners == number
                data[mask] = gather(buffer, offsets[mask], self._width)
        elif self._fortran:
            return self._read_by_file(rows, which)
        else:
            data = self.mapped.gather(self.mapped.starts[which] + offsets, self._width)
        return np.ndarray((len(rows), *self.shape), self.dtype, data)

    @cached_property
    def lends(self) -> bool:
        """Whether its flat rows are mapped numbers, and enough to be worth loading a kernel."""
        size = self.dtype.itemsize
        plain = self.dtype.isnative and not self.ranges and not (self._bases % size).any()
        return plain and len(self) * self.shape[0] >= _FEWEST_IN_ALL

    def lend(self, rows: Ints) -> Views:
        which = self.firsts.searchsorted(rows, "right") - 1
        offsets = (self.mapped.starts[:-1] + self._bases)[which] + rows * self.step
        self.mapped.request(offsets, offsets + self._width)
        store = Store.of(np.frombuffer(self.mapped.memory(offsets), self.dtype))
        counts = np.full(len(rows), self.shape[0])
        return Views([store], 0 * rows, offsets // self.dtype.itemsize, counts)

    def _read_by_file(self, rows: Ints, which: NDArray[np.intp]) -> NDArray[Any]:
        result = np.empty((len(rows), *self.shape), self.dtype)
        for number in np.unique(which).tolist():
            mask = which == number
            result[mask] = self.array(number)[rows[mask] - self.firsts[number]]
        return result

    def array(self, number: int) -> NDArray[Any]:
        """A read-only view of the array in one local .npy file."""
        return self.regions[number].view(self.mapped.memory(), int(self.mapped.starts[number]))

    def crop(self, rows: Tensor, starts: Tensor, size: tuple[int, ...]) -> Block:
        files = self.firsts.searchsorted(rows.numpy(), "right") - 1

        def crop_file(own: Ints) -> Block:
            file = files[own[0]]
            return crop_rows(self.array(file), rows[own] - self.firsts[file], starts[own], size)

        return in_groups(files, crop_file)

    def origin(self, row: int) -> tuple[str, int]:
        number = int(self.firsts.searchsorted(row, "right")) - 1
        return self.files[number].path, row - int(self.firsts[number])


@stage
class NpySource(BlockSource):
    """Row i is made of row i of each column. There is the one key `...` if rows are bare."""

    columns: Mapping[Hashable, Records]

    reads_ahead = True

    def __post_init__(self) -> None:
        common_length("read_npy", {name: len(records) for name, records in self.columns.items()})

    def fingerprint(self) -> str:
        parts = sorted(("" if k is ... else k, own.fingerprint) for k, own in self.columns.items())
        return f"read_npy({'; '.join(f'{name}={files}'.lstrip('=') for name, files in parts)})"

    @property
    def releases_gil(self) -> bool:
        return not self.deferred

    @property
    def parts(self) -> list[Records]:
        return list(self.columns.values())

    def version(self) -> str:
        current = ([f if f.remote else f.current() for f in part.files] for part in self.parts)
        return " ".join([self.describe(), *map(version_of, current)])

    def files(self) -> Sequence[File]:
        return [file for records in self.parts for file in records.files]

    def __len__(self) -> int:
        return len(self.parts[0])

    def file_offsets(self) -> Ints:
        return np.unique(np.concatenate([records.firsts for records in self.parts]))

    def row_groups(self) -> RowGroups | None:
        """Those of the part that has the most, since it costs the most to read."""
        own = [records.blocks for records in self.parts if records.blocks]
        if not own:
            return None
        offsets = max((b.offsets for b in own), key=lambda each: (len(each), each.tolist()))
        return RowGroups(offsets, sum(blocks.nbytes for blocks in own))

    def prepare(self) -> None:
        for records in self.parts:
            if not any(file.remote for file in records.files):
                records.mapped.refresh()

    def expect(self, at: Positions) -> None:
        for records in self.parts:
            if records.ranges:
                records.ranges.expect(records.blocks_of(at.positions.numpy()))

    def finish(self) -> None:
        for records in self.parts:
            if records.ranges:
                records.ranges.finish()

    def read(self, rows: Ints) -> Block:
        return fetching(self._read, rows)

    def _read(self, rows: Ints) -> Block:
        numbers, left = Dense(torch.from_numpy(rows)), self.deferred
        columns = self.columns.items()
        return named({k: numbers if k in left else block_of(own.read(rows)) for k, own in columns})

    def example(self) -> Block:
        self.prepare()
        return self.read(np.zeros(0, np.int64))

    def origin(self, row: int) -> tuple[str, int]:
        return self.parts[0].origin(row)

    def where(self, row: int) -> str:
        places = (records.origin(row) for records in self.parts)
        return " and ".join(f"{file}, row {row}" for file, row in places)

    def selecting(self, columns: Sequence[Hashable]) -> BlockSource:
        if not self.columns.keys() >= {*columns}:
            return self
        return replace(self, columns={name: self.columns[name] for name in columns})

    def deferring(self, sizes: dict[Hashable, tuple[int, ...]]) -> BlockSource | None:
        local = self.row_groups() is None and self.columns.keys() >= sizes.keys()
        return replace(self, deferred=tuple(sizes)) if local else None

    def read_regions(
        self, columns: Sequence[Hashable], rows: Tensor, starts: Tensor, size: tuple[int, ...]
    ) -> list[Block]:
        return [self.columns[name].crop(rows, starts, size) for name in columns]


@stage
class TokenSource(NpySource):
    """Its one column is "input_ids", whose rows may overlap."""

    def fingerprint(self) -> str:
        (windows,) = self.parts
        shape = f"length={windows.shape[0]}, stride={windows.step // windows.dtype.itemsize}"
        return f"read_tokens({windows.fingerprint}; {windows.dtype.name}, {shape})"

    def deferring(self, sizes: dict[Hashable, tuple[int, ...]]) -> None:
        return None

    def _read(self, rows: Ints) -> Block:
        (windows,) = self.parts
        many = len(rows) * windows.shape[0] >= _FEWEST_LENT and windows.lends
        return Columns({"input_ids": windows.lend(rows) if many else block_of(windows.read(rows))})


def npy_records(paths: Paths, options: Options = None, index: Index = None) -> Records:
    files = data_files("read_npy", paths, index, options)
    return Records(files, _regions(files, _npy_region, "npy 1"))


def _regions(files: Sequence[File], region: Callable[[File], Region], kind: str) -> list[Region]:
    if packed := [file.path for file in files if file.compression]:
        raise ValueError(f"{packed[0]} is compressed, and arrays are read in place; decompress it")
    if not isinstance(files, FileList):
        return for_each(region, files, files[0].remote)
    found = indexed(files, kind, partial(_scan_region, region)).info
    parse = np.lib.format.descr_to_dtype
    return [Region(at, parse(dtype), tuple(shape), *rest) for at, dtype, shape, *rest in found]


def _scan_region(region: Callable[[File], Region], file: File) -> Scanned:
    dtype = np.lib.format.dtype_to_descr((found := region(file)).dtype)
    return Scanned({}, [found.offset, dtype, found.shape, found.fortran])


def _npy_region(file: File) -> Region:
    try:
        npy.check_header(head := file.read(0, npy.PREFIX_BYTES + npy.HEADER_BYTES))
        region = read_header(io.BytesIO(head)) if file.remote else _local_header(file)
    except OSError:
        raise
    except Exception as error:  # NumPy reads the header as Python, which can fail in many ways
        raise ValueError(f"{file.path} is no whole .npy file of plain values: {error}") from None
    if not region.shape:
        raise ValueError(f"{file.path} holds a single value, with no axis of rows")
    extra = file.size - region.offset - math.prod(region.shape) * region.dtype.itemsize
    if extra < 0:
        raise ValueError(f"{file.path} is cut short by {-extra} bytes")
    if extra:
        raise ValueError(
            f"{file.path} has {extra} bytes after its array, "
            "as when np.save is called twice on one file; save each array to its own"
        )
    return region


def _local_header(file: File) -> Region:
    array = np.lib.format.open_memmap(file.path, "r")  # refuses pickled objects
    return Region(array.offset, array.dtype, array.shape, not array.flags.c_contiguous)


def read_header(head: io.BytesIO) -> Region:
    form = np.lib.format
    readers = {(1, 0): form.read_array_header_1_0, (2, 0): form.read_array_header_2_0}
    if (version := form.read_magic(head)) not in readers:
        raise ValueError(f"version {version} is read from local files only")
    shape, fortran, dtype = readers[version](head)
    if dtype.hasobject:
        raise ValueError("it holds pickled objects")
    return Region(head.tell(), dtype, shape, fortran)


def token_windows(
    paths: Paths,
    length: int,
    dtype: DTypeLike | None,
    stride: int,
    options: Options = None,
    index: Index = None,
) -> Records:
    assumed = dtype is None
    dtype = "uint16" if dtype is None else dtype
    try:
        bare = np.dtype(
            str(dtype).removeprefix("torch.") if isinstance(dtype, torch.dtype) else dtype
        )
    except TypeError:
        bare = np.dtype(object)
    if bare.kind not in "iu":
        raise ValueError(f'read_tokens needs an integer dtype such as "uint32", got {dtype!r}')
    find = partial(find_files, suffixes=(".bin", ".npy"), storage_options=options)
    files = data_files("read_tokens", paths, index, options, find)
    regions = []
    for tokens in _regions(
        files, partial(_token_region, bare=bare, assumed=assumed), f"tokens 1 {bare}"
    ):
        count = max((tokens.shape[0] - length) // stride + 1, 0)
        regions.append(Region(tokens.offset, tokens.dtype, (count, length)))
    return Records(files, regions, stride)


def _token_region(file: File, bare: np.dtype[Any], assumed: bool) -> Region:
    """A file that states its dtype is believed over the argument."""
    head = file.read(0, _SAMPLED_BYTES)
    if head.startswith(npy.MAGIC):
        region = _npy_region(file)
        if region.dtype.kind not in "iu" or region.fortran:
            order = " in Fortran order" * region.fortran
            raise ValueError(f"{file.path} holds {region.dtype}{order}, not tokens; use read_npy")
        return Region(region.offset, region.dtype, (math.prod(region.shape),))
    if head[:4] in _LLMC_MAGICS and len(head) >= 12:
        (count,) = struct.unpack_from("<i", head, 8)
        # Some writers put 32-bit tokens under the 16-bit magic.
        for width in _LLMC_MAGICS[head[:4]], 4:
            if file.size == _LLMC_HEADER + count * width:
                return Region(_LLMC_HEADER, np.dtype(f"<u{width}"), (count,))
        raise ValueError(
            f"{file.path} has an llm.c header for {count} tokens, but "
            f"{file.size - _LLMC_HEADER} bytes follow it; the file is cut short or damaged"
        )
    if head.lower().startswith((b"<!doctype ", b"<html")):
        raise ValueError(f"{file.path} is a web page, not tokens; does its server want a login?")
    stated = None if file.remote else stated_dtype(file)
    if stated is not None and stated.itemsize != bare.itemsize:
        raise ValueError(
            f'{file.path} holds {stated} by its .idx, not {bare}; pass dtype="{stated}"'
        )
    if file.size % bare.itemsize:
        raise ValueError(
            f"{file.path} has {file.size} bytes, which is no whole number of {bare} tokens; "
            "check dtype=, or whether the file is cut short"
        )
    if assumed and stated is None and file.size % 4 == 0 and _looks_wide(head):
        raise ValueError(
            f"{file.path} seems to hold tokens of 32 bits or more, since every second uint16 is "
            'near 0; pass dtype="uint32" or "int64", or dtype="uint16" if that is right'
        )
    if assumed and stated is None and _looks_narrow(head):
        raise ValueError(
            f"{file.path} seems to hold tokens of 8 bits, since its odd and even bytes are alike; "
            'pass dtype="uint8", or dtype="uint16" if that is right'
        )
    return Region(0, bare, (file.size // bare.itemsize,))


def _looks_wide(sample: bytes) -> bool:
    """The upper halves of 32-bit tokens are below 16 in a vocabulary of up to a million."""
    low, high = np.frombuffer(sample, "<u2").reshape(-1, 2).T
    top = high.max(initial=0)
    # A small alphabet in uint16 has small upper halves too, but its lower ones are no larger.
    return bool(top < 16 and np.count_nonzero(low > (255 if top else 0)) >= 4)


def _looks_narrow(sample: bytes) -> bool:
    """The two bytes of a uint16 token are distributed differently, unless both are uniform."""
    pairs = np.frombuffer(sample, np.uint8).reshape(-1, 2)
    pairs = pairs[pairs[:, 0] != pairs[:, 1]]  # padding says nothing
    if len(pairs) < 256:
        return False
    low, high = (np.bincount(half, minlength=256) / len(pairs) for half in pairs.T)
    return bool(np.minimum(low, high).sum() > 0.75 and low @ high > 0.01)
