"""A keyed bijection on `range(n)` in constant memory. Its values are part of the state format.

The numbers are laid out in rows of 2^k, the last row short. A Feistel network then rotates each
column and each full row in turn by a hashed amount. A rotation stays inside its own column or row,
so nothing leaves `range(n)`: there is no retry loop, no branch and no host synchronisation.
"""

import operator
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeVar

import torch
from torch import Tensor

from shardpipe.index.hashing import Key, combine, extend

_Index = TypeVar("_Index", int, Tensor)

MAX_SIZE = 2**62
_SORTED = 128  # up to here a grid is too small to mix, and a table is cheap
_NARROW = 2**40  # up to here a row or column number leaves an int32 hash bits to spare
_PIECE = 2**15  # fits a CPU's cache, and keeps torch out of OpenMP, which hangs after a fork
_MULTIPLIERS = {
    torch.int32: (0x7FEB352D, 0x2C1B3C6D),
    torch.int64: (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D),
}


def permute(index: Tensor, n: int, key: Key, *, inverse: bool = False) -> Tensor:
    """Where the permutation with this key sends each int64 `index`, taken to be in `range(n)`.

    A tensor `key` has the shape of `index`, and gives each position a permutation of its own.
    """
    fill = _by_sorting if n <= _SORTED else _by_rotating
    result = index.new_empty(index.shape, dtype=torch.int64)
    count = index.numel()
    step = _PIECE if index.is_cpu else max(count, 1)
    with torch.inference_mode():  # skips bookkeeping that costs as much as a small operation
        flat, out = index.reshape(-1), result.view(-1)
        if isinstance(key, Tensor):
            key = key.expand(index.shape).reshape(-1)
        for start in range(0, count, step):
            piece = slice(start, start + step)
            piece_key = key[piece] if isinstance(key, Tensor) else key
            fill(out[piece], flat[piece], n, piece_key, inverse)
    return result


def _by_sorting(out: Tensor, index: Tensor, n: int, key: Key, inverse: bool) -> None:
    keys: list[Key] = [key]
    if isinstance(key, Tensor):
        distinct, run = key.unique_consecutive(return_inverse=True)
        keys = list(distinct[:, None].split(_PIECE // n if index.is_cpu else len(run)))
        index = index.add(run, alpha=n)
    numbers = torch.arange(n, device=index.device)
    tables = [extend(some, numbers).argsort() for some in keys]  # (keys, n) each
    if inverse:
        tables = [table.argsort() for table in tables]
    torch.index_select(torch.cat(tables).view(-1), 0, index, out=out)


def _rounds(n: int) -> int:
    # Two positions move together while they share rows and columns: likelier on a small grid.
    return 6 if n > 2**20 else 8 if n > 2**14 else 12


@lru_cache(maxsize=256)
def _constants(n: int, dtype: torch.dtype) -> tuple[Tensor, ...]:
    """Host scalars of the working dtype: any device takes them, with no copy or conversion."""
    k, bits = n.bit_length() // 2, dtype.itemsize * 8
    values = (k, 2**k - 1, n >> k, n % 2**k, bits // 2, bits - k, 2, *_MULTIPLIERS[dtype])
    return torch.tensor(values, dtype=dtype, device="cpu").unbind()


def _round_keys(key: Key, rounds: int, dtype: torch.dtype) -> list[Tensor]:
    device = key.device if isinstance(key, Tensor) else "cpu"
    keys = (extend(key, turn) >> (64 - dtype.itemsize * 8) for turn in range(rounds))
    return [torch.as_tensor(each, dtype=dtype, device=device) for each in keys]


_cached_round_keys = lru_cache(maxsize=256)(_round_keys)


def _by_rotating(out: Tensor, index: Tensor, n: int, key: Key, inverse: bool) -> None:
    dtype = torch.int32 if n <= _NARROW else torch.int64
    rounds = _rounds(n)
    keys = (_round_keys if isinstance(key, Tensor) else _cached_round_keys)(key, rounds, dtype)
    shift, mask, full_rows, rest, half, top, spare, first, second = _constants(n, dtype)
    direction = -1 if inverse else 1

    row = torch.bitwise_right_shift(index, shift, out=out).to(dtype, copy=True)
    column = index.to(dtype, copy=True).bitwise_and_(mask)
    amount, scratch = torch.empty_like(row), torch.empty_like(row)
    for turn in range(rounds)[::direction]:
        torch.bitwise_xor(row if turn % 2 else column, keys[turn], out=amount).mul_(first)
        amount.bitwise_xor_(torch.bitwise_right_shift(amount, half, out=scratch)).mul_(second)
        if turn % 2:
            is_full = torch.lt(row, full_rows, out=scratch)  # the short row stays put
            column.addcmul_(amount.bitwise_right_shift_(top), is_full, value=direction)
            column.bitwise_and_(mask)
        else:
            height = torch.lt(column, rest, out=scratch).add_(full_rows)
            row.add_(amount.bitwise_right_shift_(spare), alpha=direction).remainder_(height)
    out.copy_(row).bitwise_left_shift_(shift).add_(column)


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

    def __call__(self, index: _Index) -> _Index:
        """The values at these positions, as int64 on the same device."""
        return self._apply(index, inverse=False)

    def inverse(self, index: _Index) -> _Index:
        """The positions of these values."""
        return self._apply(index, inverse=True)

    def _apply(self, index: _Index, inverse: bool) -> _Index:
        if not isinstance(index, Tensor):
            return int(self._apply(torch.tensor([operator.index(index)], device="cpu"), inverse))
        if index.is_floating_point() or index.is_complex() or index.dtype == torch.bool:
            raise TypeError(f"Permutation takes integer positions, got {index.dtype}")
        index = index.long()
        if index.is_cpu and index.numel():  # on another device, looking would synchronise
            pieces = index.reshape(-1).split(_PIECE)
            for bound in (int(end) for piece in pieces for end in piece.aminmax()):
                if not 0 <= bound < self.n:
                    raise ValueError(f"position {bound} is outside range({self.n})")
        return permute(index, self.n, combine(self.seed), inverse=inverse)
