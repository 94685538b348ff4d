"""Sources whose rows are already in the process."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardpipe.core.block import Block, Columns, Dense, Ints, Objects, beside, join, part_order
from shardpipe.core.errors import each
from shardpipe.core.info import PlanInfo
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import stage
from shardpipe.core.protocols import Positions, positions
from shardpipe.core.source import BlockSource

DEVICE_SLICE_BYTES = 2**26  # a slice's Python takes as long as the device does for many MB
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


@stage
class _InMemory(BlockSource):
    def _content(self, **values: Any) -> Any:
        """The names of stored caches depend on this form."""
        return [], self.describe(), self.fingerprint(), None, values


def mapped_paths(arrays: Iterable[Any]) -> Iterator[str]:
    return (each.filename for each in arrays if isinstance(each, np.memmap) and each.filename)


@stage
class Arange(_InMemory):
    n: int

    def __post_init__(self) -> None:
        if self.n > 2**62:
            raise ValueError(f"arange takes up to 2**62 rows, got {self.n}")

    def fingerprint(self) -> str:
        return f"arange({self.n})"

    def __len__(self) -> int:
        return self.n

    def content(self) -> Any:
        return self._content(n=self.n)

    def read_at(self, at: Positions) -> Block:
        # A copy, because users may write to a batch while other stages still need the positions.
        return Dense(at.positions.clone())


@stage
class FromSequence(_InMemory):
    items: Any

    def __post_init__(self) -> None:
        if not hasattr(self.items, "__len__") or not hasattr(self.items, "__getitem__"):
            raise TypeError(
                f"from_sequence needs len() and [], which a {type(self.items).__name__} lacks; "
                "use from_iterable"
            )

    def fingerprint(self) -> str:
        return f"from_sequence({len(self)} items)"

    def content(self) -> Any:
        return self._content(items=self.items)

    def paths(self) -> Iterator[str]:
        return mapped_paths([self.items])

    @property
    def calls_user(self) -> bool:
        return type(self.items) not in (list, tuple, range)

    def example(self) -> Block | None:
        if self.calls_user or len({repr(_shapes(item)) for item in self.items}) != 1:
            return None
        return Objects([self.items[0]])

    def __len__(self) -> int:
        return len(self.items)

    def read_at(self, at: Positions) -> Block:
        if (
            type(span := self.items) is range
            and max(map(abs, (span.start, span.stop, span.step))) < 2**62
        ):
            return Dense(at.positions * span.step + span.start)
        rows = at.positions.tolist()
        if fetch := getattr(self.items, "__getitems__", None):
            # torch's way to fetch many at once. If it fails, one at a time finds the row.
            with suppress(Exception):
                if isinstance(items := fetch(rows), list) and len(items) == len(rows):
                    return Objects(items)
        return Objects(each(self.items.__getitem__, rows))


def _shapes(item: Any) -> Any:
    if isinstance(item, dict | tuple):
        columns = item.items() if isinstance(item, dict) else enumerate(item)
        return [(name, _shapes(value)) for name, value in columns]
    # A list stands for itself: it may be ragged, so it is never taken to be like another.
    return id(item) if isinstance(item, list) else tuple(getattr(item, "shape", ()))


@stage
class FromArrays(_InMemory):
    """`arrays` has the one key `...` if rows are bare."""

    arrays: Mapping[Hashable, Any]
    windowed: bool = False  # whether it is `deferred` for the tiles of windows

    def __post_init__(self) -> None:
        for name, array in self.arrays.items():
            what = "the array" if name is ... else f"column {name!r}"
            # A DataFrame would give columns, and SciPy would give sparse matrices.
            unfit = hasattr(array, "iloc") or hasattr(array, "toarray")
            if unfit or not all(hasattr(array, each) for each in ("shape", "dtype", "__getitem__")):
                raise TypeError(
                    f"{what} must be a tensor or an array like NumPy's, zarr's or h5py's, got a "
                    f"{type(array).__name__}; convert it, or use from_sequence"
                )
            if isinstance(array, Tensor) and array.layout != torch.strided:
                raise TypeError(f"{what} is {array.layout}; use to_dense(), or from_sequence")
            if not array.shape:
                raise ValueError(f"{what} has no axis of rows")
        common_length("from_arrays", {name: array.shape[0] for name, array in self.arrays.items()})

    def fingerprint(self) -> str:
        return f"from_arrays({len(self)} rows)"

    def __len__(self) -> int:
        return int(next(iter(self.arrays.values())).shape[0])

    def content(self) -> Any:
        if self.deferred and not self.windowed:
            return self._content(source=replace(self, deferred=()), names=self.deferred)
        arrays = {None if name is ... else name: each for name, each in self.arrays.items()}
        return self._content(arrays=arrays)

    def paths(self) -> Iterator[str]:
        return mapped_paths(self.arrays.values())

    @property
    def releases_gil(self) -> bool:
        return not self.deferred

    @cached_property
    def _device(self) -> torch.device | None:
        # A column on the host would have to wait for its positions to come back.
        held = {a.device if isinstance(a, Tensor) else None for a in self.arrays.values()}
        return held.pop() if len(held) == 1 and torch.device("cpu") not in held else None

    def slice_bytes(self) -> int:
        if not self._device or self.deferred:
            return 0
        if self._device.type != "cuda":
            return DEVICE_SLICE_BYTES
        # The Python of a slice is all that the host does, so a large card gets large slices.
        memory = torch.cuda.get_device_properties(self._device).total_memory
        return max(DEVICE_SLICE_BYTES, int(memory) // 512)

    def read_at(self, at: Positions) -> Block:
        rows, left = at.positions, self.deferred
        columns = self.arrays.items()
        return named({k: Dense(rows) if k in left else _gather(each, rows) for k, each in columns})

    def example(self) -> Block:
        return self.read_at(positions(0, 0, 0))

    def selecting(self, columns: Sequence[Hashable]) -> BlockSource:
        if not self.arrays.keys() >= {*columns}:
            return self
        return replace(self, arrays={name: self.arrays[name] for name in columns})

    def deferring(self, sizes: dict[Hashable, tuple[int, ...]]) -> BlockSource | None:
        if not self.arrays.keys() >= sizes.keys():
            return None  # the fields of a structured array are columns too, but not stored apart
        windowed = any(size[0] > 1 for size in sizes.values())
        return replace(self, deferred=tuple(sizes), windowed=windowed)

    def read_regions(
        self, columns: Sequence[Hashable], rows: Tensor, starts: Tensor, size: tuple[int, ...]
    ) -> list[Block]:
        return [crop_rows(self.arrays[name], rows, starts, size) for name in columns]

    def derive(self, info: PlanInfo) -> PlanInfo:
        return info._replace(device=self._device)


def indexed(tensor: Tensor, *index: Tensor) -> Tensor:
    """`tensor[index]`, for any dtype and device and without waiting for the device."""
    index = tuple(beside(each, tensor.device) for each in index)
    if tensor.dtype in _SIGNED:  # few kernels take the wide unsigned types
        return indexed(tensor.view(_SIGNED[tensor.dtype]), *index).view(tensor.dtype)
    return tensor.index_select(0, *index) if len(index) == 1 < tensor.ndim else tensor[index]


def _gather(array: Any, rows: Tensor) -> Block:
    if isinstance(array, Tensor):
        return Dense(indexed(array, rows))
    return block_of(read_rows(array, rows.numpy()))


def read_rows(array: Any, rows: Ints, region: tuple[Any, ...] = ()) -> NDArray[Any]:
    """A copy of this region of each row, from anything with NumPy's indexing."""
    if isinstance(array, np.ndarray):
        # `take` is the faster, but would first copy all of an array that is not contiguous.
        packed = not region and array.flags.c_contiguous and array.flags.aligned
        return array.take(rows, 0) if packed else array[(rows, *region)]
    # One that is read on demand takes rising rows, and slices best.
    wanted, order = np.unique(rows, return_inverse=True)
    starts = np.flatnonzero(np.diff(wanted, prepend=-2) != 1)
    found: NDArray[Any]
    if len(starts) < 2:
        first = int(wanted[0]) if len(wanted) else 0
        found = np.asanyarray(array[(slice(first, first + len(wanted)), *region)])
    elif hasattr(array, "read_direct") and (array.chunks or [1])[0] == 1:
        # For a list of rows, HDF5 takes time in proportion to the whole data set.
        runs = zip(
            wanted[starts].tolist(), np.diff(starts, append=len(wanted)).tolist(), strict=True
        )
        found = np.concatenate([array[(slice(at, at + n), *region)] for at, n in runs])
    else:  # each chunk is decoded once for each request
        found = np.asanyarray(array[(wanted, *region)])
    return found if found.flags.owndata and np.array_equal(wanted, rows) else found[order]


def in_groups(which: Ints, make: Callable[[Ints], Block]) -> Block:
    """Rows that are made by one call for each value in `which`, given the places that have it."""
    order = which.argsort(kind="stable")
    parts = list(map(make, np.split(order, np.flatnonzero(np.diff(which[order])) + 1)))
    return join(parts) if (which[1:] >= which[:-1]).all() else join(parts).take(part_order(which))


def by_region(
    starts: Ints, size: tuple[int, ...], read: Callable[[Ints, tuple[slice, ...]], Block]
) -> Block:
    """Tiles, with one call for all those that have the same start."""
    which = np.unique(starts, axis=0, return_inverse=True)[1].ravel()
    return in_groups(which, lambda own: read(own, region_of(starts[own[0]].tolist(), size)))


def region_of(start: Sequence[int], size: tuple[int, ...]) -> tuple[slice, ...]:
    return tuple(slice(at, at + n) for at, n in zip(start, size, strict=True))


def crop(array: Any, start: list[int], size: tuple[int, ...]) -> Block:
    part = array[region_of(start, size)]
    if isinstance(part, Tensor):
        return Dense(part[None].clone())
    return block_of(np.asanyarray(part)[None].copy())


def crop_rows(array: Any, rows: Tensor, starts: Tensor, size: tuple[int, ...]) -> Block:
    """One tile from each of these rows of the array, touching no other byte."""
    if not isinstance(array, Tensor) and type(array) not in (np.ndarray, np.memmap):
        return by_region(
            starts.numpy(), size, lambda own, at: block_of(read_rows(array, rows.numpy()[own], at))
        )
    strides, axes = array.stride() if isinstance(array, Tensor) else array.strides, len(size)
    places = [n - own + 1 for n, own in zip(array.shape[1:], size, strict=False)]
    shape = len(array), *places, *size, *array.shape[axes + 1 :]  # (row, *start, *a tile's axes)
    stride = *strides[: axes + 1], *strides[1:]
    if isinstance(array, Tensor):
        view = array.as_strided(shape, stride)
        return Dense(indexed(view, rows, *starts.unbind(1)).contiguous())
    tiles = np.lib.stride_tricks.as_strided(array, shape, stride, writeable=False)
    return block_of(tiles[rows.numpy(), *starts.numpy().T])


def block_of(array: NDArray[Any]) -> Block:
    """The rows of an array that nobody else holds: tensors where torch has the dtype."""
    if array.dtype.names:
        return Columns({name: block_of(array[name].copy()) for name in array.dtype.names})
    if isinstance(array, np.ma.MaskedArray):
        return Objects(array.tolist())
    if array.dtype.kind in "biufc" and array.dtype.char not in "gG":
        # Named by its size, because torch knows only one of the two C types that are uint64.
        native = np.dtype(f"{array.dtype.kind}{array.dtype.itemsize}")
        return Dense(torch.from_numpy(np.ascontiguousarray(array, native).view(native)))
    return Objects(array.tolist() if array.dtype.kind in "OSTU" else list(array))


def named(blocks: dict[Hashable, Block]) -> Block:
    return blocks[...] if ... in blocks else Columns(blocks)


def by_name(caller: str, bare: Any, columns: dict[str, Any]) -> dict[Hashable, Any]:
    """The arguments of a source that takes one value, or several by keyword."""
    if (bare is None) == (not columns):
        raise TypeError(f"{caller} takes either one value or named columns, as in x=..., y=...")
    return {...: bare} if bare is not None else dict(columns.items())


def by_position(array: Any) -> Any:
    """A pandas Series as an array, since its own `[]` goes by label."""
    if not hasattr(array, "iloc") or array.ndim != 1:
        return array
    if isinstance(array.dtype, np.dtype) or not array.hasnans:
        return array.to_numpy()
    return array.astype(object).to_numpy(na_value=None)  # NaN would round the integers beside it


def common_length(caller: str, lengths: Mapping[Hashable, int]) -> None:
    if len(set(lengths.values())) > 1:
        raise ValueError(f"{caller} needs columns of one length, got {dict(lengths)}")
