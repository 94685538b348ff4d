"""Sources whose rows are already in the process."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from shardpipe.core.block import Block, Columns, Dense, Objects, beside
from shardpipe.core.errors import each
from shardpipe.core.info import PlanInfo, Size
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import Traits, stage
from shardpipe.core.protocols import Context, OnDevice, Reading

DEVICE_SLICE_BYTES = 2**26  # a slice's Python takes as long as the device does for many MB
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


@stage
class Arange(Reading):
    n: int

    def __post_init__(self) -> None:
        if self.n > 2**62:
            raise ValueError(f"arange takes up to 2**62 rows, got {self.n}")

    def fingerprint(self) -> str:
        return f"arange({self.n})"

    def length(self, *sizes: Size) -> Size:
        return self.n

    def apply(self, blocks: Sequence[Block], context: Context) -> Block:
        # A copy, because users may write to a batch while other stages still need the positions.
        return Dense(context.at.positions.clone())


@stage
class FromSequence(Reading):
    items: Any

    def __post_init__(self) -> None:
        if not hasattr(self.items, "__len__") or not hasattr(self.items, "__getitem__"):
            raise TypeError(
                f"from_sequence needs len() and [], which a {type(self.items).__name__} lacks; "
                "use from_iterable"
            )

    def fingerprint(self) -> str:
        return f"from_sequence({self.info.size} items)"

    @cached_property
    def traits(self) -> Traits:
        return Traits("source", "nogil" if type(self.items) in (list, tuple, range) else "python")

    def length(self, *sizes: Size) -> Size:
        return len(self.items)

    def apply(self, blocks: Sequence[Block], context: Context) -> Block:
        if (
            type(span := self.items) is range
            and max(map(abs, (span.start, span.stop, span.step))) < 2**62
        ):
            return Dense(context.at.positions * span.step + span.start)
        rows = context.at.positions.tolist()
        if fetch := getattr(self.items, "__getitems__", None):
            # torch's way to fetch many at once. If it fails, one at a time finds the row.
            with suppress(Exception):
                if isinstance(items := fetch(rows), list) and len(items) == len(rows):
                    return Objects(items)
        return Objects(each(self.items.__getitem__, rows))


@stage
class FromArrays(Reading, OnDevice):
    """`arrays` has the one key None if rows are bare."""

    arrays: Mapping[str | None, Any]

    only_copies = True

    def __post_init__(self) -> None:
        for name, array in self.arrays.items():
            what = "the array" if name is None else f"column {name!r}"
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
        return f"from_arrays({self.info.size} rows)"

    def length(self, *sizes: Size) -> Size:
        return int(next(iter(self.arrays.values())).shape[0])

    @cached_property
    def output_device(self) -> torch.device | None:
        # A column on the host would have to wait for its positions to come back.
        held = {a.device if isinstance(a, Tensor) else None for a in self.arrays.values()}
        return held.pop() if len(held) == 1 and torch.device("cpu") not in held else None

    @cached_property
    def slice_bytes(self) -> int:
        if not self.output_device or self.output_device.type != "cuda":
            return DEVICE_SLICE_BYTES if self.output_device else 0
        # The Python of a slice is all that the host does, so a large card gets large slices.
        memory = torch.cuda.get_device_properties(self.output_device).total_memory
        return max(DEVICE_SLICE_BYTES, int(memory) // 512)

    def apply(self, blocks: Sequence[Block], context: Context) -> Block:
        rows = context.at.positions
        return named({name: _gather(array, rows) for name, array in self.arrays.items()})

    def derive(self, info: PlanInfo) -> PlanInfo:
        return info._replace(device=self.output_device)


def indexed(tensor: Tensor, *index: Tensor) -> Tensor:
    """`tensor[index]`, for any dtype and device and without waiting for the device."""
    index = tuple(beside(each, tensor.device) for each in index)
    if tensor.dtype in _SIGNED:  # few kernels take the wide unsigned types
        return indexed(tensor.view(_SIGNED[tensor.dtype]), *index).view(tensor.dtype)
    return tensor.index_select(0, *index) if len(index) == 1 < tensor.ndim else tensor[index]


def _gather(array: Any, rows: Tensor) -> Block:
    if isinstance(array, Tensor):
        return Dense(indexed(array, rows))
    if not isinstance(array, np.ndarray):
        # h5py takes only rising rows, and zarr decodes each chunk once for each request.
        wanted, order = np.unique(rows.numpy(), return_inverse=True)
        start, stop = (int(wanted[0]), int(wanted[-1]) + 1) if len(wanted) else (0, 0)
        found = array[start:stop] if stop - start == len(wanted) else array[wanted]
        return block_of(np.asanyarray(found)[order])
    # `take` is the faster, but would first copy all of an array that is not contiguous.
    packed = array.flags.c_contiguous and array.flags.aligned
    return block_of(array.take(rows.numpy(), 0) if packed else array[rows.numpy()])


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


def named(blocks: dict[str | None, Block]) -> Block:
    return blocks[None] if None in blocks else Columns(blocks)


def by_name(caller: str, bare: Any, columns: dict[str, Any]) -> dict[str | None, Any]:
    """The arguments of a source that takes one value, or several by keyword."""
    if (bare is None) == (not columns):
        raise TypeError(f"{caller} takes either one value or named columns, as in x=..., y=...")
    return {None: bare} if bare is not None else dict(columns.items())


def by_position(array: Any) -> Any:
    """A pandas Series as an array, since its own `[]` goes by label."""
    if not hasattr(array, "iloc") or array.ndim != 1:
        return array
    if isinstance(array.dtype, np.dtype) or not array.hasnans:
        return array.to_numpy()
    return array.astype(object).to_numpy(na_value=None)  # NaN would round the integers beside it


def common_length(caller: str, lengths: Mapping[str | None, int]) -> None:
    if len(set(lengths.values())) > 1:
        raise ValueError(f"{caller} needs columns of one length, got {dict(lengths)}")
