"""Levels say what each axis of a tensor is, so that tensors can be aligned by meaning."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias, final

from torch import Tensor


@final
@dataclass(frozen=True, slots=True, repr=False)
class Dim:
    """A named axis. Two with the same name and size are the same axis."""

    name: str
    size: int

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or type(self.size) is not int:
            raise TypeError(f"a Dim takes a str and an int, got {self!r}")
        if self.size < 0:
            raise ValueError(f"a size cannot be negative, got {self!r}")

    def __repr__(self) -> str:
        return f"Dim({self.name!r}, {self.size!r})"


# Positional (a negative int, counted from the right), named, or none.
Level: TypeAlias = int | Dim | None


def is_positional(level: Level) -> bool:
    """Whether `level` is a position. What is no level at all is a ValueError."""
    if level is None or isinstance(level, Dim):
        return False
    if type(level) is not int or level >= 0:
        raise ValueError(f"a level is a negative int, a Dim or None, got {level!r}")
    return True


def ndim_of_levels(levels: Iterable[Level]) -> int:
    """The number of positional levels.

    >>> ndim_of_levels([Dim("batch", 8), -2, -1, None])
    2
    """
    return sum(map(is_positional, levels))


def match_levels(
    tensor: Tensor, have: Sequence[Level], want: Sequence[Level], drop_levels: bool = False
) -> Tensor:
    """View `tensor`, whose axes are `have`, with the axes `want`.

    A new axis has stride 0, and its Dim's size or else size 1. With `drop_levels`, an axis that is
    not wanted is read at index 0.

    >>> import torch
    >>> h, c = Dim("h", 4), Dim("c", 3)
    >>> view = match_levels(torch.zeros(3), [c], [c, h, -1])
    >>> view.shape, view.stride()
    (torch.Size([3, 4, 1]), (1, 0, 0))
    """
    have, want = list(have), list(want)
    _require_distinct(have)
    _require_distinct(want)
    shape = tuple(tensor.shape)
    if len(have) != len(shape):
        raise ValueError(f"levels {have} do not fit a tensor of shape {shape}: give one per axis")
    named = {level.name: level for level in want if isinstance(level, Dim)}
    for level, size in zip(have, shape, strict=True):
        if isinstance(level, Dim) and level.size != size:
            raise ValueError(f"{level} stands for an axis of size {size}, in shape {shape}")
        if isinstance(level, Dim) and named.get(level.name, level) != level:
            raise ValueError(f"one name has two sizes: {level} and {named[level.name]}")
        if level not in want and not drop_levels:
            raise ValueError(
                f"level {level} is missing from {want}: pass drop_levels=True to drop it"
            )
        if level not in want and size == 0:
            raise ValueError(f"cannot drop level {level}, which is empty in shape {shape}")
    if have == want:
        return tensor
    axes = dict(zip(have, zip(shape, tensor.stride(), strict=True), strict=True))
    view = [axes.get(level, (level.size if isinstance(level, Dim) else 1, 0)) for level in want]
    return tensor.as_strided([size for size, _ in view], [stride for _, stride in view])


def _require_distinct(levels: list[Level]) -> None:
    ndim_of_levels(levels)  # rejects what is not a level
    keys = [level.name if isinstance(level, Dim) else level for level in levels]
    for key in keys:
        if keys.count(key) > 1:
            raise ValueError(f"level {key!r} appears twice in {levels}")
