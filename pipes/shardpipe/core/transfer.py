"""Finding the tensors in rows, and moving many of them in one transfer."""

from __future__ import annotations

import copy
from collections.abc import Callable, Generator, Mapping, MutableMapping, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor

from shardpipe.core import cuda
from shardpipe.core.block import Block, Columns, Dense, Mixed, Objects, Ragged
from shardpipe.core.node import Node
from shardpipe.core.protocols import OnDevice

_ALIGNMENT = 256  # bytes; some kernels are slow on less, and compiled ones copy their input
_STAGED_BYTES = 2**18  # less is not worth a transfer of its own


class DeviceTarget:
    """Where a `to` moves data. The stages that it sank below share it."""

    def __init__(self, given: torch.device) -> None:
        self.given = self.device = given

    def settle(self) -> None:
        """Fix what "cuda" means: the consumer's current GPU, which other threads do not inherit."""
        if self.given.type == "cuda" and self.given.index is None:
            self.device = torch.device("cuda", torch.cuda.current_device())


def sent(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """The tensors on `device`. Plain ones on the host go in one transfer for each dtype."""
    results = list(tensors)
    groups: dict[torch.dtype, list[int]] = {}
    for number, tensor in enumerate(tensors):
        if tensor.device == device:
            continue
        if device.type == "cpu" or not is_plain(tensor):
            results[number] = tensor.to(device)
        elif hasattr(tensor.untyped_storage(), "staged"):
            results[number] = _uploaded(tensor, device)
        else:
            groups.setdefault(tensor.dtype, []).append(number)
    for numbers in groups.values():
        together = sent_together([tensors[number] for number in numbers], device)
        for number, tensor in zip(numbers, together, strict=True):
            results[number] = tensor
    return results


def send_all(value: Any, target: DeviceTarget) -> Any:
    """A row or a block with all its tensors on the target."""
    tensors = iter(sent(tensors_in(value), target.device))
    return with_tensors(lambda _: next(tensors), value)


def sent_together(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Tensors of one dtype, as disjoint views of one new buffer on `device`."""
    dtype = tensors[0].dtype
    unit = _ALIGNMENT // dtype.itemsize
    sizes = [size for each in tensors for size in (each.numel(), -each.numel() % unit)]

    def parts(buffer: Tensor) -> list[Tensor]:
        flat = torch.unsafe_split_with_sizes(buffer, sizes)[::2]  # each with its own version
        return [part.view(each.shape) for part, each in zip(flat, tensors, strict=True)]

    buffer = _buffer(sum(sizes), dtype, device)
    for part, tensor in zip(parts(buffer), tensors, strict=True):
        part.copy_(tensor)
    return parts(_uploaded(buffer, device))


def staged(tensor: Tensor, device: torch.device) -> Tensor:
    """A large tensor in memory that `sent` need not copy first. Any thread may call this."""
    if not is_plain(tensor) or tensor.nbytes < _STAGED_BYTES or not tensor.is_contiguous():
        return tensor
    buffer = _buffer(tensor.nbytes, torch.uint8, device)
    # torch's copy would start a team of threads for each of ours.
    buffer.numpy()[:] = tensor.view(-1).view(torch.uint8).numpy()
    # A user's own pinned tensor might be written again while a transfer still reads it.
    buffer.untyped_storage().staged = True  # type: ignore[attr-defined]
    return buffer.view(tensor.dtype).view(tensor.shape)


def is_plain(value: Any) -> bool:
    """Whether it is a tensor on the host that its bytes, dtype and shape describe."""
    dense = type(value) is Tensor and value.layout == torch.strided and not value.is_nested
    return dense and value.is_cpu and not (value.requires_grad or value.is_quantized)


def _buffer(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type == "cuda":
        return cuda.pinned(count, dtype, device)
    return torch.empty(count, dtype=dtype, device="cpu")


def _uploaded(buffer: Tensor, device: torch.device) -> Tensor:
    return cuda.uploaded(buffer, device) if device.type == "cuda" else buffer.to(device)


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors that a user would see in a row, or in the rows of a block."""
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    with_tensors(note, value)
    return found


def with_tensors(fn: Callable[[Tensor], Tensor], value: Any) -> Any:
    """A row or a block with `fn` applied to each tensor. The original is left as it is."""
    if isinstance(value, Tensor):
        return fn(value)
    if isinstance(value, Block):
        return _block_with(fn, value)
    if isinstance(value, list | tuple):
        items = [with_tensors(fn, item) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping):
        result = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for key, item in value.items():
            result[key] = with_tensors(fn, item)
        return result
    if is_dataclass(value) and not isinstance(value, type):
        new = copy.copy(value)
        for name in (each.name for each in fields(value)):
            object.__setattr__(new, name, with_tensors(fn, getattr(value, name)))
        return new
    return value


def _block_with(fn: Callable[[Tensor], Tensor], block: Block) -> Block:
    if isinstance(block, Dense):  # with one axis, its rows are Python scalars
        return Dense(fn(block.tensor)) if block.tensor.ndim > 1 else block
    if isinstance(block, Ragged):
        if block.stacked and isinstance(block.values, Dense):
            return replace(block, values=Dense(fn(block.values.tensor)))
        return replace(block, values=_block_with(fn, block.values))
    if isinstance(block, Columns):
        return Columns({k: _block_with(fn, each) for k, each in block.columns.items()}, block.kind)
    if isinstance(block, Mixed):
        return Mixed([_block_with(fn, part) for part in block.parts], block.which)
    rows = block.rows()
    changed = with_tensors(fn, rows)
    return block if changed is rows else Objects(changed)


def deliver(outputs: Generator[Any, None, None], plan: Node) -> Generator[Any, None, None]:
    """The outputs, each safe to use and to keep on the CUDA stream that asks for it."""
    devices = (node.output_device for node in plan.walk() if isinstance(node, OnDevice))
    gpus = [device for device in devices if device and device.type == "cuda"]
    return cuda.handed_over(outputs, gpus[-1], tensors_in) if gpus else outputs
