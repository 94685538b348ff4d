"""Blocks: runs of rows, held as columns until someone asks for the rows."""

from __future__ import annotations

import gc
import io
from abc import abstractmethod
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress, pairwise, repeat
from operator import countOf
from typing import Any, Self, TypeAlias, final

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Ints: TypeAlias = NDArray[np.int64]


class Block:  # no ABC, whose isinstance is several times slower
    """A sequence of rows. How rows are cut into blocks never shows in any output."""

    __slots__ = ()

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def rows(self) -> list[Any]:
        """The rows as users see them. The caller must not change the list."""

    def lazily(self) -> Sequence[Any]:
        """The same to loop over once. A row may be made only when it is due."""
        return self.rows()

    def cut(self, start: int, stop: int) -> Block:
        """The rows from `start` to `stop`, which are within bounds."""
        return self.take(np.arange(start, stop))

    @abstractmethod
    def take(self, index: Ints) -> Block:
        """The rows with these numbers."""

    @abstractmethod
    def nbytes(self) -> int:
        """A quick estimate of the memory held."""

    def is_text(self) -> bool:
        """Whether all rows are str, or all are bytes."""
        return False

    def weight(self) -> int:
        """What it counts for in sizing slices, as bytes."""
        return self.nbytes()

    def containers(self) -> int:
        """About how many tensors, lists and dicts `rows` would make."""
        return 0

    def form(self) -> Hashable:
        """Equal for blocks that `joined` can put end to end."""
        return type(self)  # type: ignore[return-value]

    @classmethod
    @abstractmethod
    def joined(cls, blocks: Sequence[Self]) -> Block: ...


@final
class Objects(Block):
    """Any Python objects. A shuffle, a shard and a filter in a row pick from the list only once."""

    __slots__ = ("_index", "_items", "_made_of", "_text")

    def __init__(
        self, items: list[Any], index: Ints | None = None, *, made_of: int = 0, text: bool = False
    ) -> None:
        """A source may know how many bytes they were `made_of`, and that they are all `text`."""
        self._items, self._index, self._made_of, self._text = items, index, made_of, text

    def __reduce__(self) -> tuple[Any, ...]:
        return Objects, (self.rows(),)

    def __len__(self) -> int:
        return len(self._items if self._index is None else self._index)

    def rows(self) -> list[Any]:
        items, index = self._items, self._index
        if index is None:
            return items
        if len(index) > 256 and (index[1:] > index[:-1]).all() and index[-1] < 4 * len(index):
            mask = np.zeros(len(items), bool)  # a filter's rows: no int object is made for any
            mask[index] = True
            return list(compress(items, mask.tobytes()))
        return [items[i] for i in index.tolist()]

    def cut(self, start: int, stop: int) -> Block:
        if self._index is None:
            return Objects(self._items[start:stop])
        return Objects(self._items, self._index[start:stop])

    def take(self, index: Ints) -> Block:
        return Objects(self._items, index if self._index is None else self._index[index])

    def nbytes(self) -> int:
        if self._text:
            return self._made_of + 48 * len(self._items)
        estimate = _weigh(self._items, depth=5) * len(self) // max(len(self._items), 1)
        return max(estimate, self._made_of)

    def is_text(self) -> bool:
        if self._text:
            return True
        kind = type(self._items[0]) if self._items else None
        return kind in (str, bytes) and countOf(map(type, self.rows()), kind) == len(self)

    def weight(self) -> int:
        if self._text:
            return self.nbytes()
        # Thousands of live containers would set off full collections, of a tenth of a second each.
        return max(self.nbytes(), 1024 * len(self) * any(map(gc.is_tracked, self._items[:1])))

    @classmethod
    def joined(cls, blocks: Sequence[Self]) -> Block:
        items: list[Any] = []
        for block in blocks:
            items += block.rows()
        return Objects(items)


@final
@dataclass(slots=True, eq=False)
class Dense(Block):
    """The slices of a tensor's first axis; Python scalars if it has no other."""

    tensor: Tensor

    def __len__(self) -> int:
        return self.tensor.shape[0]

    def rows(self) -> list[Any]:
        return self.tensor.tolist() if self.tensor.ndim == 1 else list(self.tensor.unbind())

    def lazily(self) -> Sequence[Any]:
        plain = self.tensor.ndim == 1 and self.tensor.dtype == torch.int64
        array = numpy_view(self.tensor) if plain else None
        return array.data if array is not None and array.flags.aligned else self.rows()

    def cut(self, start: int, stop: int) -> Block:
        return Dense(self.tensor[start:stop])

    def take(self, index: Ints) -> Block:
        if (array := numpy_view(self.tensor)) is None or not array.flags.c_contiguous:
            return Dense(self.tensor[beside(torch.from_numpy(index), self.tensor.device)])
        return Dense(torch.from_numpy(array.take(index, 0)))

    def nbytes(self) -> int:
        return self.tensor.nbytes

    def containers(self) -> int:
        return len(self) if self.tensor.ndim > 1 else 0

    def form(self) -> Hashable:
        return self.tensor.dtype, self.tensor.shape[1:], self.tensor.device

    @classmethod
    def joined(cls, blocks: Sequence[Self]) -> Block:
        arrays = [array for block in blocks if (array := numpy_view(block.tensor)) is not None]
        if len(arrays) < len(blocks) or not all(array.flags.c_contiguous for array in arrays):
            return Dense(torch.cat([block.tensor for block in blocks]))
        return Dense(torch.from_numpy(np.concatenate(arrays)))


@final
@dataclass(slots=True, eq=False)
class Columns(Block):
    """Rows that are dicts, or tuples or lists keyed by position. There is at least one column."""

    columns: dict[Any, Block]
    kind: type = dict

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def rows(self) -> list[Any]:
        if self.kind is dict and len(self.columns) == 1:
            ((name, column),) = self.columns.items()
            return [{name: value} for value in column.rows()]
        rows: Iterator[Any] = zip(*(column.rows() for column in self.columns.values()), strict=True)
        if self.kind is dict:
            rows = map(zip, repeat(tuple(self.columns)), rows)
        return list(map(self.kind, rows))

    def cut(self, start: int, stop: int) -> Block:
        return Columns(
            {k: column.cut(start, stop) for k, column in self.columns.items()}, self.kind
        )

    def take(self, index: Ints) -> Block:
        return Columns({k: column.take(index) for k, column in self.columns.items()}, self.kind)

    def nbytes(self) -> int:
        return sum(column.nbytes() for column in self.columns.values())

    def weight(self) -> int:
        return sum(column.weight() for column in self.columns.values())

    def containers(self) -> int:
        return len(self) + sum(column.containers() for column in self.columns.values())

    def form(self) -> Hashable:
        return self.kind, tuple(self.columns)

    @classmethod
    def joined(cls, blocks: Sequence[Self]) -> Block:
        columns = {k: join([block.columns[k] for block in blocks]) for k in blocks[0].columns}
        return Columns(columns, blocks[0].kind)


@final
@dataclass(slots=True, eq=False)
class Ragged(Block):
    """Runs of `values`: lists of rows or, if `stacked`, slices of a `Dense` block's tensor."""

    values: Block
    offsets: Ints  # (rows + 1,), from 0 to len(values)
    stacked: bool = False

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def rows(self) -> list[Any]:
        bounds = pairwise(self.offsets.tolist())
        if self.stacked:
            assert isinstance(self.values, Dense)
            # Plain views share a version counter, so that writing to one batch would make
            # autograd refuse another.
            sizes = [stop - start for start, stop in bounds]
            return list(torch.unsafe_split_with_sizes(self.values.tensor, sizes))
        items = self.values.rows()
        return [items[start:stop] for start, stop in bounds]

    def cut(self, start: int, stop: int) -> Block:
        offsets = self.offsets[start : stop + 1]
        values = self.values.cut(int(offsets[0]), int(offsets[-1]))
        return Ragged(values, offsets - offsets[0], self.stacked)

    def take(self, index: Ints) -> Block:
        starts = self.offsets[index]
        offsets = offsets_of(self.offsets[index + 1] - starts)
        return Ragged(self.values.take(spans(starts, offsets)), offsets, self.stacked)

    def nbytes(self) -> int:
        return self.values.nbytes()

    def containers(self) -> int:
        return len(self) + (0 if self.stacked else self.values.containers())

    def form(self) -> Hashable:
        return Ragged, self.stacked and self.values.form()

    @classmethod
    def joined(cls, blocks: Sequence[Self]) -> Block:
        offsets = offsets_of(np.concatenate([np.diff(block.offsets) for block in blocks]))
        return Ragged(join([block.values for block in blocks]), offsets, blocks[0].stacked)


@final
@dataclass(slots=True, eq=False)
class Mixed(Block):
    """Rows of unlike blocks, interleaved. Each keeps its type whatever its neighbours are."""

    parts: Sequence[Block]
    which: Ints  # (rows,): the part whose next row comes here

    def __len__(self) -> int:
        return len(self.which)

    def rows(self) -> list[Any]:
        parts = [iter(part.rows()) for part in self.parts]
        return [next(parts[i]) for i in self.which.tolist()]

    def take(self, index: Ints) -> Block:
        which = self.which[index]
        used = np.unique(which)
        parts = [
            self.parts[i].take(np.cumsum(self.which == i)[index[which == i]] - 1) for i in used
        ]
        return Mixed(parts, used.searchsorted(which)) if len(parts) > 1 else join(parts)

    def nbytes(self) -> int:
        return sum(part.nbytes() for part in self.parts)

    @classmethod
    def joined(cls, blocks: Sequence[Self]) -> Block:
        return _join_unlike(blocks)


def join(blocks: Sequence[Block]) -> Block:
    """The rows of all these blocks, end to end."""
    blocks = [block for block in blocks if len(block)]
    if len(blocks) < 2:
        return blocks[0] if blocks else Objects([])
    if len({block.form() for block in blocks}) == 1:
        return blocks[0].joined(blocks)
    return _join_unlike(blocks)


def _join_unlike(blocks: Sequence[Block]) -> Block:
    groups: dict[Hashable, list[tuple[Block, Ints]]] = {}  # parts, and where their rows go
    count = 0
    for block in blocks:
        mixed = block if isinstance(block, Mixed) else Mixed([block], np.zeros(len(block), int))
        for number, part in enumerate(mixed.parts):
            places = count + np.flatnonzero(mixed.which == number)
            groups.setdefault(part.form(), []).append((part, places))
        count += len(block)
    parts, which = [], np.empty(count, np.int64)
    for number, group in enumerate(groups.values()):
        part, places = join([part for part, _ in group]), np.concatenate([p for _, p in group])
        parts.append(part if (np.diff(places) > 0).all() else part.take(places.argsort()))
        which[places] = number
    return Mixed(parts, which) if len(parts) > 1 else parts[0]


def numpy_view(tensor: Tensor) -> NDArray[Any] | None:
    """The same memory for NumPy, whose copies start no threads; torch's spin on busy cores."""
    try:
        return tensor.numpy() if type(tensor) is Tensor and tensor.is_cpu else None
    except (TypeError, RuntimeError):  # NumPy lacks the dtype, or autograd is watching
        return None


def beside(index: Tensor, device: torch.device) -> Tensor:
    """`index` on `device`. A copy from pageable memory could wait for the kernels in the queue."""
    if index.is_cpu and device.type == "cuda":
        with torch.cuda.device(device):  # or a pool's thread would make a context on the first GPU
            return index.pin_memory().to(device, non_blocking=True)
    return index.to(device)


def part_order(which: Ints) -> Ints:
    """Where each row is among the rows of all parts, end to end."""
    return which.argsort(kind="stable").argsort()


def offsets_of(lengths: NDArray[Any]) -> Ints:
    """Where runs of these lengths start, and where the last one ends."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def spans(starts: Ints, offsets: Ints) -> Ints:
    """Runs of consecutive numbers from each start, with the lengths that `offsets` gives."""
    return np.repeat(starts - offsets[:-1], np.diff(offsets)) + np.arange(offsets[-1])


def _weigh(value: Any, depth: int) -> int:
    if isinstance(value, (int, float)) or not depth:
        return 32
    if isinstance(value, (str, bytes, bytearray)):
        return 48 + len(value)
    if isinstance(value, dict):
        value = tuple(value.values())
    if isinstance(value, (list, tuple)):
        sample = value[:: len(value) // (2 if isinstance(value, list) else 16) + 1]
        return 64 + len(value) * sum(_weigh(x, depth - 1) for x in sample) // max(len(sample), 1)
    if isinstance(value, Tensor):
        return 128 + value.numel() * value.element_size()
    if isinstance(value, np.ndarray | np.generic):
        return 128 + value.nbytes
    if isinstance(value, io.BytesIO) and not value.closed:
        return 128 + value.getbuffer().nbytes
    # An unknown object may hold anything, such as an image or an open file.
    return 8 if value is None else 2**15
