"""From Python objects to typed columns that give back the same rows, for whatever stores them."""

from __future__ import annotations

import marshal
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain
from types import NoneType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardpipe.core.block import (
    Block,
    Columns,
    Dense,
    Ints,
    Mixed,
    Objects,
    Ragged,
    join,
    offsets_of,
    part_order,
)
from shardpipe.core.blocks.nullable import Nullable

_SCALARS = {bool: np.bool_, int: np.int64, float: np.float64}
_RECORD = np.dtype([("tag", "u1"), ("value", "<i4")])


def typed(block: Block) -> Block:
    """The same rows with the same types, in columns wherever they are alike.

    What stays in `Objects` is text, bytes, None, and whatever no block can make again. The parts
    of a `Mixed` may be of one form, which `join` does not expect: `rebuilt` merges them.
    """
    return rebuilt(block, _typed, Mixed)


def compact_tokens(block: Block) -> Block:
    """The same rows, with only lists of ints typed. Unlike `typed` ones, such blocks join well."""
    return rebuilt(block, _compact)


def _compact(values: list[Any]) -> Block:
    kinds = set(map(type, values))
    if kinds == {dict} and len(set(map(tuple, values))) == 1:
        return _dicts(values, _compact)
    if kinds == {list}:
        offsets = _offsets(values)
        if (items := _tokens(values, offsets) if offsets[-1] else Objects([])) is not None:
            return Ragged(items, offsets)
    return Objects(values)


def interleaved(parts: Sequence[Block], which: Ints) -> Block:
    """Row i is the next row of part `which[i]`."""
    return join(parts) if (which[1:] >= which[:-1]).all() else join(parts).take(part_order(which))


def rebuilt(
    block: Block,
    leaf: Callable[[list[Any]], Block],
    mixed: Callable[[Sequence[Block], Ints], Block] = interleaved,
) -> Block:
    """The block with `leaf(rows)` for each part of it that holds objects."""
    inner = partial(rebuilt, leaf=leaf, mixed=mixed)
    match block:
        case Dense():
            return block
        case Columns():
            return Columns({k: inner(c) for k, c in block.columns.items()}, block.kind)
        case Ragged() | Nullable():
            return replace(block, values=inner(block.values))
        case Mixed():
            return mixed(list(map(inner, block.parts)), block.which)
    return leaf(block.rows())


def _typed(values: list[Any]) -> Block:
    kinds = set(map(type, values))
    if len(kinds) == 2 and NoneType in kinds:
        valid = np.array([value is not None for value in values])
        present = _typed([value for value in values if value is not None])
        if isinstance(present, Dense):
            return Nullable(present.take(np.maximum(valid.cumsum() - 1, 0)), valid)
        return Mixed([Objects([None] * int((~valid).sum())), present], valid.astype(np.int64))
    if len(kinds) != 1:
        return split(values, type, _typed)
    kind = kinds.pop()
    if kind in _SCALARS:
        with suppress(OverflowError):
            return Dense(torch.from_numpy(np.array(values, _SCALARS[kind])))
    elif kind is list:
        offsets = _offsets(values)
        items = _tokens(values, offsets) or _typed(list(chain.from_iterable(values)))
        return Ragged(items, offsets)
    elif kind is dict:
        return split(values, tuple, _dicts)
    elif kind is tuple:
        return split(values, len, _tuples)
    elif kind is Tensor:
        return split(values, _tensor_form, _tensors)
    return Objects(values)


def _tokens(lists: list[list[Any]], offsets: Ints) -> Block | None:
    """Their items, if all are ints of 32 bits. It is several times faster than NumPy.

    marshal writes five bytes for each list and each such int: a tag, then its length or its value.
    """
    if type(next(chain.from_iterable(lists), None)) is not int:
        return None
    with suppress(ValueError):  # some item is of another class
        records = np.frombuffer(b"".join([marshal.dumps(own, 2)[5:] for own in lists]), _RECORD)
        if len(records) == offsets[-1] and (records["tag"] == b"i"[0]).all():
            return Dense(torch.from_numpy(records["value"].astype(np.int64)))
    return None


def split(
    values: list[Any], form: Callable[[Any], Hashable], build: Callable[[list[Any]], Block]
) -> Block:
    """`build` on each group of values with one `form`."""
    forms = list(map(form, values))
    numbers = {each: number for number, each in enumerate(dict.fromkeys(forms))}
    if len(numbers) < 2:
        return build(values) if values else Objects([])
    which = list(map(numbers.__getitem__, forms))
    groups: list[list[Any]] = [[] for _ in numbers]
    for number, value in zip(which, values, strict=True):
        groups[number].append(value)
    return Mixed(list(map(build, groups)), np.array(which))


def _offsets(values: Sequence[Any]) -> Ints:
    return offsets_of(np.fromiter(map(len, values), np.int64, len(values)))


def _dicts(rows: list[dict[Any, Any]], build: Callable[[list[Any]], Block] = _typed) -> Block:
    if {*map(type, rows[0])} != {str}:  # as keys, 1 and True and 1.0 would pass for each other
        return Objects(rows)
    return Columns({name: build([row[name] for row in rows]) for name in rows[0]})


def _tuples(rows: list[tuple[Any, ...]]) -> Block:
    columns = {i: _typed([row[i] for row in rows]) for i in range(len(rows[0]))}
    return Columns(columns, tuple) if columns else Objects(rows)


def _tensor_form(tensor: Tensor) -> Hashable:
    plain = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return (tensor.dtype, tensor.device, tensor.shape[1:]) if plain and tensor.ndim else None


def _tensors(tensors: list[Tensor]) -> Block:
    if _tensor_form(tensors[0]) is None:
        return Objects(tensors)
    return Ragged(Dense(torch.cat(tensors).detach()), _offsets(tensors), stacked=True)


def on_host(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()


def bytes_of(tensor: Tensor) -> memoryview:
    """Its values in row-major order; a view where they already lie so on the host."""
    flat = on_host(tensor).reshape(-1) if tensor.numel() else torch.empty(0, device="cpu")
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data


def numbers(tensor: Tensor) -> np.ndarray[Any, Any]:
    """The values in NumPy, which holds bfloat16 and float8 exactly as float32."""
    if tensor.is_floating_point() and tensor.dtype not in (torch.half, torch.float, torch.double):
        tensor = tensor.float()
    return on_host(tensor).numpy()
