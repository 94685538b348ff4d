"""Broadcasting of shapes that are held in tensors."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from shardpipe.index.int_tuple import is_int


def broadcast_args(s0: Tensor | Sequence[int], s1: Tensor | Sequence[int]) -> Tensor:
    """The shape that shapes `s0` and `s1` broadcast to, in their dtype and on their device.

    >>> broadcast_args(torch.tensor([5, 1, 3]), torch.tensor([4, 1]))
    tensor([5, 4, 3])
    """
    first, second = _shape_tensor("s0", s0), _shape_tensor("s1", s1)
    device = second.device if first.is_cpu else first.device
    rank = max(len(first), len(second))
    a, b = (pad(shape.to(device), (rank - len(shape), 0), value=1) for shape in (first, second))
    clash = (a < 0) | (b < 0) | ((a != b) & (a != 1) & (b != 1))
    if not clash.is_meta and clash.any():
        axis = int(clash.nonzero()[-1]) - rank
        raise ValueError(
            f"shapes {first.tolist()} and {second.tolist()} do not broadcast: "
            f"axis {axis} has sizes {int(a[axis])} and {int(b[axis])}"
        )
    return torch.where(a == 1, b, a)


def _shape_tensor(name: str, shape: Tensor | Sequence[int]) -> Tensor:
    tensor = shape if isinstance(shape, Tensor) else torch.tensor(shape, device="cpu")
    if tensor.ndim != 1:
        raise ValueError(f"{name} must have rank 1, got a tensor of shape {tuple(tensor.shape)}")
    if is_int(tensor):
        return tensor if tensor.dtype.is_signed else tensor.long()
    if len(tensor) == 0:
        return tensor.long()  # torch makes floats of an empty list, the shape of a scalar
    raise TypeError(f"{name} must hold integers, got {tensor.dtype}")
