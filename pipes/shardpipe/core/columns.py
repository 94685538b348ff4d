"""`input_col` and `output_col`: reading some columns of a row, and writing a result back."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from shardpipe.core.block import Block, Columns, Mixed, Objects
from shardpipe.core.errors import Interrupted, each

IGNORED = -100  # the label that torch's losses pass over


@dataclass(frozen=True)
class Selection:
    """With no `inputs`, a function gets the whole row and its result is the new row."""

    inputs: tuple[Hashable, ...] = ()
    output: Hashable = None

    @staticmethod
    def of(input_col: Any, output_col: Any = None) -> Selection:
        inputs = column_names(input_col, "input_col")
        outputs = () if output_col in ([], ()) else column_names(output_col, "output_col")
        if outputs and not inputs:
            raise ValueError(f"output_col={output_col!r} needs an input_col too")
        if len(outputs) > 1:
            raise ValueError(f"output_col must be one column, got {output_col!r}")
        return Selection(inputs, *outputs)

    def call(self, fn: Callable[..., Any], block: Block, *extra: list[Any]) -> list[Any]:
        """The results of `fn` on the columns of each row, and its entry in each of `extra`."""
        if not self.inputs:
            return each(fn, block.lazily(), *extra)
        if isinstance(block, Columns) and all(col in block.columns for col in self.inputs):
            return each(fn, *(block.columns[col].rows() for col in self.inputs), *extra)
        if len(self.inputs) == 1 and not extra:
            (name,) = self.inputs
            return each(lambda row: fn(column(row, name)), block.rows())
        return each(
            lambda row, *rest: fn(*[column(row, col) for col in self.inputs], *rest),
            block.rows(),
            *extra,
        )

    def mapped(self, fn: Callable[..., Any], block: Block, *extra: list[Any]) -> Block:
        """The rows with the results of `call` written into them."""
        try:
            results = self.call(fn, block, *extra)
        except Interrupted as stop:
            if len(stop.done):
                stop.done = self.write(block.cut(0, len(stop.done)), stop.done)
            raise
        return self.write(block, Objects(results))

    def write(self, block: Block, results: Block) -> Block:
        """New rows; the other columns keep their types, and the old rows are left as they are."""
        if not self.inputs:
            return results
        if isinstance(block, Mixed):
            own = (results.take(np.flatnonzero(block.which == i)) for i in range(len(block.parts)))
            return Mixed(list(map(self.write, block.parts, own)), block.which)
        if not isinstance(block, Columns):
            return Objects(each(self._written, block.rows(), results.rows()))
        if block.kind is dict:
            return Columns(self._written(block.columns, results))
        parts = self._written(list(block.columns.values()), results)
        return Columns(dict(enumerate(parts)), block.kind)

    def _written(self, row: Any, result: Any) -> Any:
        new: Any = list(row) if isinstance(row, tuple) else copy.copy(row)
        if self.output == -1 and isinstance(new, list):
            new.append(result)
        elif self.output is not None:
            new[self.output] = result
        else:
            new[self.inputs[0]] = result
            spent: list[Any] = list(self.inputs[1:])
            if isinstance(new, list):
                spent = sorted((col % len(new) for col in spent), reverse=True)
            for col in spent:
                del new[col]
        return tuple(new) if isinstance(row, tuple) else new


def column_names(given: Any, option: str) -> tuple[Hashable, ...]:
    """An argument that is None, a column or a list of them."""
    names = () if given is None else tuple(given) if isinstance(given, list | tuple) else (given,)
    if (given is not None and not names) or len(set(names)) < len(names):
        raise ValueError(f"{option} must name some columns, each once; got {given!r}")
    return names


def column(row: Any, name: Hashable) -> Any:
    if (type(row) is dict or isinstance(row, Mapping)) and name not in row:
        raise KeyError(f"no column {name!r}; the row has {list(row)}")
    return row[name]
