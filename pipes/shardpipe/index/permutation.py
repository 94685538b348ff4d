"""A keyed bijection on `range(n)` in constant memory. Its values are part of the state format.

The numbers are laid out in rows of 2^k, the last row short. A Feistel network then rotates each
column and each full row in turn by a hashed amount. A rotation stays inside its own column or row,
so nothing leaves `range(n)`: there is no retry loop, no branch and no host synchronisation.
"""

import operator
from dataclasses import dataclass
from typing import overload

import torch
from torch import Tensor

from shardpipe.index.hashing import Key, combine, extend

MAX_SIZE = 2**62
_SORTED = 128  # up to here a grid is too small to mix, and a table is cheap
_NARROW = 2**40  # up to here a row or column number leaves an int32 hash bits to spare
_PIECE = 2**15  # positions whose temporaries stay in a CPU's cache
_MULTIPLIERS = {
    torch.int32: (0x7FEB352D, 0x2C1B3C6D),
    torch.int64: (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D),
}


def permute(index: Tensor, n: int, key: Key, *, inverse: bool = False) -> Tensor:
    """Where the permutation with this key sends each int64 `index`, taken to be in `range(n)`.

    A tensor `key` has the shape of `index`, and gives each position a permutation of its own.
    """
    if n <= _SORTED:
        return _by_sorting(index, n, key, inverse)
    if index.is_cpu and index.numel() > _PIECE and not isinstance(key, Tensor):
        result = torch.empty(index.shape, dtype=torch.int64)
        pieces = zip(index.reshape(-1).split(_PIECE), result.view(-1).split(_PIECE), strict=True)
        for piece, out in pieces:
            out.copy_(_by_rotating(piece, n, key, inverse))
        return result
    return _by_rotating(index, n, key, inverse)


def _by_sorting(index: Tensor, n: int, key: Key, inverse: bool) -> Tensor:
    which: Key = 0
    if isinstance(key, Tensor):
        key, which = key.unique_consecutive(return_inverse=True)
        key = torch.as_tensor(key)[:, None]
    ranks = torch.as_tensor(extend(key, torch.arange(n, device=index.device)[None]))  # (keys, n)
    table = ranks.argsort()
    return (table.argsort() if inverse else table)[which, index]


def _by_rotating(index: Tensor, n: int, key: Key, inverse: bool) -> Tensor:
    dtype, bits = (torch.int32, 32) if n <= _NARROW else (torch.int64, 64)
    # Two positions move together while they share rows and columns, which is likelier on a small
    # grid. More rounds make up for it.
    rounds = 6 if n > 2**20 else 8 if n > 2**14 else 12
    k = n.bit_length() // 2
    # Operands of the lanes' own dtype save a conversion in every operation.
    constants = (k, 2**k - 1, n >> k, n % 2**k, bits // 2, bits - k, 2, bits - 1)
    shift, mask, full_rows, rest, half, top, spare, sign, first, second = torch.tensor(
        constants + _MULTIPLIERS[dtype], dtype=dtype
    )
    keys = [extend(key, turn) >> (64 - bits) for turn in range(rounds)]
    round_keys = torch.as_tensor(keys if isinstance(key, int) else torch.stack(keys)).to(dtype)  # type: ignore[arg-type]

    row, column = (index >> k).to(dtype), (index & (2**k - 1)).to(dtype)
    turns = list(enumerate(round_keys))
    for turn, round_key in reversed(turns) if inverse else turns:
        amount = (row if turn % 2 else column) ^ round_key
        amount *= first
        amount ^= amount >> half
        amount *= second
        if turn % 2:
            amount >>= top
            amount &= (row - full_rows).bitwise_right_shift_(sign)  # the short row stays put
            column.add_(amount, alpha=-1 if inverse else 1).bitwise_and_(mask)
        else:
            amount >>= spare
            height = full_rows - (column - rest).bitwise_right_shift_(sign)
            row.add_(amount, alpha=-1 if inverse else 1).remainder_(height)
    return row.long().bitwise_left_shift_(shift).add_(column)


@dataclass(frozen=True)
class Permutation:
    """A random order of `range(n)`, for `n` up to 2^62, that is computed and never stored.

    >>> p = Permutation(10, seed=0)
    >>> sorted(p(torch.arange(10)).tolist()) == list(range(10))
    True
    >>> p.inverse(p(7))
    7
    """

    n: int
    seed: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "n", operator.index(self.n))
        object.__setattr__(self, "seed", operator.index(self.seed))
        if not 0 <= self.n <= MAX_SIZE:
            raise ValueError(f"Permutation needs n from 0 to 2**62, got {self.n}")

    def __len__(self) -> int:
        return self.n

    @overload
    def __call__(self, index: int) -> int: ...
    @overload
    def __call__(self, index: Tensor) -> Tensor: ...
    def __call__(self, index: int | Tensor) -> int | Tensor:
        """The values at these positions, as int64 on the same device."""
        return self._apply(index, inverse=False)

    @overload
    def inverse(self, index: int) -> int: ...
    @overload
    def inverse(self, index: Tensor) -> Tensor: ...
    def inverse(self, index: int | Tensor) -> int | Tensor:
        """The positions of these values."""
        return self._apply(index, inverse=True)

    def _apply(self, index: int | Tensor, inverse: bool) -> int | Tensor:
        if not isinstance(index, Tensor):
            return int(self._apply(torch.tensor([operator.index(index)]), inverse))
        if index.is_floating_point() or index.is_complex() or index.dtype == torch.bool:
            raise TypeError(f"Permutation takes integer positions, got {index.dtype}")
        index = index.long()
        if index.is_cpu and index.numel():  # on another device, looking would synchronise
            for bound in map(int, index.aminmax()):
                if not 0 <= bound < self.n:
                    raise ValueError(f"position {bound} is outside range({self.n})")
        return permute(index, self.n, combine(self.seed), inverse=inverse)
