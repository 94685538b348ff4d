"""Outputs as a table for people: a line for each row of a batch, with tensors summarised."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardpipe.pretty import Doc
from shardpipe.stages.origin import ORIGIN
from shardpipe.tools.cli.console import nearby, printable
from shardpipe.tools.tables import table

STEP = "#"
_FEW = 8  # values that are shown as they are
_NARROWEST, _LONGEST = 12, 1000


def lines_of(output: Any, batched: bool) -> Iterator[dict[str, str]]:
    for row in (batched and _rows(output)) or [output]:
        columns = row if isinstance(row, Mapping) else {"value": row}
        yield {
            printable(str(name)): printable(_origin(value) if name == ORIGIN else _cell(value))
            for name, value in columns.items()
        }


def _rows(batch: Any) -> list[Any] | None:
    """None unless all of its parts have one length."""
    if isinstance(batch, Mapping):
        columns = list(map(_rows, batch.values()))
        if None in columns or len({len(own or ()) for own in columns}) != 1:
            return None
        return [dict(zip(batch, row, strict=True)) for row in zip(*columns, strict=True)]
    if isinstance(batch, Tensor | np.ndarray):
        return list(batch) if batch.ndim else None
    return batch if isinstance(batch, list) else None


def _origin(origin: Mapping[str, Any]) -> str:
    runs: dict[str, list[str]] = {}
    parts = (_flat(origin.get(name, [])) for name in ("source", "file", "row"))
    for source, file, row in zip(*parts, strict=True):
        runs.setdefault(nearby(file) or source, []).append(str(row))
    return " ".join(f"{file}:{','.join(rows)}" for file, rows in runs.items())


def _flat(value: Any) -> list[Any]:
    value = value.tolist() if isinstance(value, Tensor) else value
    return [leaf for own in value for leaf in _flat(own)] if isinstance(value, list) else [value]


def _cell(value: Any) -> str:
    if isinstance(value, Tensor | np.ndarray):
        return _summary(value)
    if isinstance(value, bytes | bytearray):
        return f"{len(value):,} bytes {bytes(value[:_FEW])!r}"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{name}: {_cell(own)}" for name, own in value.items()) + "}"
    if isinstance(value, list | tuple):
        more = [f"... {len(value):,} in all"] * (len(value) > _FEW)
        return "[" + ", ".join([*map(_cell, value[:_FEW]), *more]) + "]"
    return f"{value:.6g}" if isinstance(value, float) else str(value)[:_LONGEST]


def _summary(array: Any) -> str:
    form = f"{str(array.dtype).removeprefix('torch.')}[{', '.join(map(str, array.shape))}]"
    if isinstance(array, Tensor):
        if array.is_meta or array.layout != torch.strided:
            return form
        array = (array.double() if array.is_floating_point() else array).numpy(force=True)
    if not array.ndim or (array.ndim == 1 and len(array) <= _FEW):
        return _cell(array.tolist())
    if array.dtype.kind not in "biuf" or not array.size:
        return form
    finite = array[np.isfinite(array)]
    span = f" {_cell(finite.min().item())}..{_cell(finite.max().item())}" if finite.size else ""
    odd: int = array.size - finite.size
    return form + f" {odd:,} not finite" * (odd > 0) + span


def page(lines: Sequence[Mapping[str, str]], width: int) -> Doc:
    """The widest cells are cut until the table fits; origins never are."""
    names = sorted(dict.fromkeys(name for line in lines for name in line), key=ORIGIN.__eq__)
    needs = {name: max(len(name), *(len(line.get(name, "")) for line in lines)) for name in names}
    room = width - 2 * (len(names) - 1) - needs.pop(ORIGIN, 0)
    most = max(needs.values(), default=0)
    while most > _NARROWEST and sum(min(need, most) for need in needs.values()) > room:
        most -= 1

    def cut(name: str, cell: str) -> str:
        return cell if len(cell) <= most or name == ORIGIN else f"{cell[: most - 1]}…"

    return table(names, ([cut(name, line.get(name, "")) for name in names] for line in lines))
