"""Sources whose rows have a fixed size: .npy arrays and windows of tokens."""

from __future__ import annotations

import math
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray

from shardpipe.block import Block, Columns, Ints, offsets_of
from shardpipe.errors import add_context
from shardpipe.node import Node, Size, Work, stage
from shardpipe.sources.memory import block_of, common_length, named
from shardpipe.storage.mapped import MappedFiles
from shardpipe.storage.paths import File, Paths, find_files, fingerprint

_NPY_MAGIC = b"\x93NUMPY"
_LLMC_HEADER = 1024
_LLMC_MAGICS = {struct.pack("<i", 20240520): 2, struct.pack("<i", 20240801): 4}  # token widths


@dataclass(frozen=True)
class Region:
    """An array inside a file."""

    offset: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    fortran: bool = False


class Records:
    """Rows of one dtype and shape in several files, end to end or `stride` values apart."""

    def __init__(self, files: Sequence[File], regions: Sequence[Region], stride: int = 0) -> None:
        self.mapped, self.regions = MappedFiles(files), regions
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
        offsets = np.array([region.offset for region in regions])
        self._bases = self.mapped.starts[:-1] + offsets - self.firsts[:-1] * self.step
        self._fortran = any(region.fortran for region in regions)

    def __len__(self) -> int:
        return int(self.firsts[-1])

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.mapped.files)

    def read(self, rows: Ints) -> NDArray[Any]:
        which = self.firsts.searchsorted(rows, "right") - 1
        if self._fortran:
            return self._read_by_file(rows, which)
        width = math.prod(self.shape) * self.dtype.itemsize
        data = self.mapped.gather(self._bases[which] + rows * self.step, width)
        return np.ndarray((len(rows), *self.shape), self.dtype, data)

    def _read_by_file(self, rows: Ints, which: NDArray[np.intp]) -> NDArray[Any]:
        result = np.empty((len(rows), *self.shape), self.dtype)
        for number in np.unique(which).tolist():
            mask = which == number
            result[mask] = self.array(number)[rows[mask] - self.firsts[number]]
        return result

    def array(self, number: int) -> NDArray[Any]:
        """A read-only view of the array in one local .npy file."""
        region = self.regions[number]
        start = self.mapped.starts[number] + region.offset
        order: Any = "F" if region.fortran else "C"
        return np.ndarray(region.shape, self.dtype, self.mapped.memory(), start, order=order)

    def origin(self, row: int) -> tuple[str, int]:
        number = int(self.firsts.searchsorted(row, "right")) - 1
        return self.mapped.files[number].path, row - int(self.firsts[number])


@stage
class ReadNpy(Node):
    """`columns` has the one key None if rows are bare."""

    columns: Mapping[str | None, Records]

    def __post_init__(self) -> None:
        common_length("read_npy", {name: len(records) for name, records in self.columns.items()})

    @property
    def identity(self) -> str:
        parts = sorted((name or "", records.fingerprint) for name, records in self.columns.items())
        return f"read_npy({'; '.join(f'{name}={files}'.lstrip('=') for name, files in parts)})"

    def length(self, *sizes: Size) -> Size:
        return len(next(iter(self.columns.values())))

    def prepare(self) -> None:
        for records in self.columns.values():
            records.mapped.refresh()

    def apply(self, blocks: Sequence[Block], work: Work) -> Block:
        rows = work.at.positions.numpy()
        return named({name: block_of(records.read(rows)) for name, records in self.columns.items()})

    @cached_property
    def borders(self) -> Ints:
        return np.unique(np.concatenate([records.firsts for records in self.columns.values()]))

    def origin(self, position: int) -> tuple[str, int]:
        return next(iter(self.columns.values())).origin(position)

    def where(self, position: int) -> str:
        places = (records.origin(position) for records in self.columns.values())
        return " and ".join(f"{file}, row {row}" for file, row in places)


@stage
class ReadTokens(Node):
    windows: Records

    @property
    def identity(self) -> str:
        windows = self.windows
        shape = f"length={windows.shape[0]}, stride={windows.step // windows.dtype.itemsize}"
        return f"read_tokens({windows.fingerprint}; {windows.dtype.name}, {shape})"

    def length(self, *sizes: Size) -> Size:
        return len(self.windows)

    def prepare(self) -> None:
        self.windows.mapped.refresh()

    def apply(self, blocks: Sequence[Block], work: Work) -> Block:
        return Columns({"input_ids": block_of(self.windows.read(work.at.positions.numpy()))})

    @cached_property
    def borders(self) -> Ints:
        return self.windows.firsts

    def origin(self, position: int) -> tuple[str, int]:
        return self.windows.origin(position)


def npy_records(paths: Paths) -> Records:
    files = find_files(paths, (".npy",))
    return Records(files, [_npy_region(file) for file in files])


def _npy_region(file: File) -> Region:
    try:
        array = np.lib.format.open_memmap(file.path, "r")  # refuses pickled objects
    except (ValueError, EOFError) as error:
        add_context(error, f"in {file.path}, which is not a whole .npy file of plain values")
        raise
    if not array.ndim:
        raise ValueError(f"{file.path} holds a single value, with no axis of rows")
    if array.offset + array.nbytes != file.size:
        raise ValueError(
            f"{file.path} has {file.size - array.offset - array.nbytes} bytes after its array, "
            "as when np.save is called twice on one file; save each array to its own"
        )
    return Region(array.offset, array.dtype, array.shape, not array.flags.c_contiguous)


def token_windows(paths: Paths, length: int, dtype: DTypeLike, stride: int) -> Records:
    try:
        bare = np.dtype(
            str(dtype).removeprefix("torch.") if isinstance(dtype, torch.dtype) else dtype
        )
    except TypeError:
        bare = np.dtype(object)
    if bare.kind not in "iu":
        raise ValueError(f'read_tokens needs an integer dtype such as "uint32", got {dtype!r}')
    files = find_files(paths, (".bin", ".npy"))
    regions = []
    for file in files:
        tokens = _token_region(file, bare)
        count = max((tokens.shape[0] - length) // stride + 1, 0)
        regions.append(Region(tokens.offset, tokens.dtype, (count, length)))
    return Records(files, regions, stride)


def _token_region(file: File, bare: np.dtype[Any]) -> Region:
    """A file that states its dtype is believed over the argument."""
    with open(file.path, "rb") as handle:
        head = handle.read(12)
    if head.startswith(_NPY_MAGIC):
        region = _npy_region(file)
        if region.dtype.kind not in "iu" or region.fortran:
            order = " in Fortran order" * region.fortran
            raise ValueError(f"{file.path} holds {region.dtype}{order}, not tokens; use read_npy")
        return Region(region.offset, region.dtype, (math.prod(region.shape),))
    if head[:4] in _LLMC_MAGICS and len(head) == 12:
        (count,) = struct.unpack_from("<i", head, 8)
        # Some writers put 32-bit tokens under the 16-bit magic.
        for width in _LLMC_MAGICS[head[:4]], 4:
            if file.size == _LLMC_HEADER + count * width:
                return Region(_LLMC_HEADER, np.dtype(f"<u{width}"), (count,))
        raise ValueError(
            f"{file.path} has an llm.c header for {count} tokens, but "
            f"{file.size - _LLMC_HEADER} bytes follow it; the file is cut short or damaged"
        )
    if file.size % bare.itemsize:
        raise ValueError(
            f"{file.path} has {file.size} bytes, which is no whole number of {bare} tokens; "
            "check dtype=, or whether the file is cut short"
        )
    return Region(0, bare, (file.size // bare.itemsize,))
