"""The options of `collate` as they hold for one column, and the padding that they ask for."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from shardpipe.core.block import Ints, offsets_of, spans
from shardpipe.core.columns import IGNORED
from shardpipe.core.errors import add_context
from shardpipe.stages.collate.padding import common_dtype, holds, jagged, padded, padded_axes

# The options that may be dicts by column, and their values for a column that is left out.
_BY_COLUMN: dict[str, Any] = {"pad": 0, "fill_null": None, "max_length": None, "dim": None}


class Measured(NamedTuple):
    """A padded column under `lengths=True`."""

    values: Tensor
    lengths: Tensor


@dataclass(slots=True)
class Column:
    """One column, or the whole row if `path` is empty."""

    ragged: str | None  # "equal" inside a jagged column: lists are sequences, of one length
    pad: Any
    fill_null: Any
    lengths: bool = False
    max_length: Any = None
    left: bool = False
    dim: Any = None
    path: tuple[Any, ...] = ()
    in_dict: bool = False  # a list there is one row's value; elsewhere its items may be columns
    is_labels: bool = False  # and has no pad of its own
    _inner: dict[tuple[Any, ...], list[Self]] = field(default_factory=dict, init=False)

    def __str__(self) -> str:
        return f"column {'.'.join(map(str, self.path))!r}" if self.path else "the batch"

    def inner(self, names: Iterable[Any], kind: type = dict) -> list[Self]:
        """The columns within this one. A dict of options is by name, as deep as the rows go."""
        if (known := self._inner.get(key := (kind, *names))) is None:
            known = self._inner[key] = self._within(list(key[1:]), self.in_dict or kind is dict)
        return known

    def _within(self, names: list[Any], in_dict: bool) -> list[Self]:
        dicts = {name: own for name in _BY_COLUMN if isinstance(own := getattr(self, name), dict)}
        for option, given in dicts.items():
            if unknown := given.keys() - set(names):
                raise KeyError(f"{option}= names {unknown.pop()!r}, but {self} has only {names}")
        return [
            replace(
                self,
                path=(*self.path, name),
                in_dict=in_dict,
                is_labels=name == "labels" and name not in dicts.get("pad", ()),
                **{option: given.get(name, _BY_COLUMN[option]) for option, given in dicts.items()},
            )
            for name in names
        ]

    def of_columns(
        self, collate: Callable[[Self, Any], Any], names: Any, parts: Iterable[Any], kind: type
    ) -> Any:
        """The columns within this one, each through `collate`, as a dict or else a list."""
        results = []
        for inner, part in zip(self.inner(names, kind), parts, strict=True):
            try:
                results.append(collate(inner, part))
            except Exception as error:
                inner.name_in(error)
                raise
        if kind is not dict:
            return results
        if not self.lengths:
            return dict(zip(names, results, strict=True))
        columns = {}
        for name, result in zip(names, results, strict=True):
            columns[name] = result
            if isinstance(result, Measured):
                if (beside := f"{name}_lengths") in names:
                    raise ValueError(f"lengths=True would replace column {beside!r}; rename that")
                columns[name], columns[beside] = result
        return columns

    def name_in(self, error: Exception) -> None:
        """Name this column in an error, unless it or a column within it is named already."""
        if str(self)[:-1] not in str(error):
            add_context(error, f"in {self}")

    @property
    def keeps_lists(self) -> bool:
        return self.in_dict or bool(self.ragged)

    @property
    def has_length_axis(self) -> bool:
        """Whether an option concerns the one axis that is a row's length."""
        return self.lengths or self.left or self.max_length is not None

    def for_items(self) -> Self:
        """This column for the items of its rows' lists, whose axes are later ones."""
        ragged = "equal" if self.ragged == "jagged" else self.ragged
        if self.has_length_axis or ragged != self.ragged:
            return replace(self, ragged=ragged, lengths=False, max_length=None, left=False)
        return self

    def checked(self, option: str, dtype: torch.dtype) -> Any:
        value = self._option(option)
        if not (isinstance(value, int | float) and holds(dtype, value)):
            raise self.unfit(option, dtype)
        return value if dtype.is_floating_point or dtype.is_complex else int(value)

    def _option(self, option: str) -> Any:
        return IGNORED if option == "pad" and self.is_labels else getattr(self, option)

    def unfit(self, option: str, kind: object) -> ValueError:
        return ValueError(
            f"{self} is {kind}, which cannot hold {option}={self._option(option)!r}; "
            f"give each column its own value, as in {option}={{name: value}}"
        )

    def need_fill(self) -> None:
        if self.fill_null is None:
            raise ValueError(
                f"{self} has a None, which no tensor holds; pass collate(fill_null=...) a value "
                "or a dict by column, or filter those rows out"
            )

    def uneven(self, shapes: set[tuple[int, ...]]) -> ValueError:
        remedy = 'pass collate(ragged="pad") or ragged="jagged", or crop it with map() first'
        if len(set(map(len, shapes))) > 1 or self.ragged == "pad":
            remedy = "only lists, and arrays with equally many axes, can be padded"
        elif self.ragged:
            remedy = 'only the first axis can be jagged, so pass ragged="pad"'
        return ValueError(
            f"{self} is ragged, with shapes {min(shapes)} and {max(shapes)}; {remedy}"
        )

    def of_sequences(self, values: Tensor, lengths: Ints) -> Any:
        """One row from each run of `values`."""
        if self.ragged == "jagged":
            return jagged(values, lengths)
        if self._axis(values.ndim):
            return self.of_tensors(values.split(lengths.tolist()))
        values, width = self._widened(values), self._width(lengths)
        if lengths.max() > width:
            starts, lengths = offsets_of(lengths)[:-1], lengths.clip(max=width)
            values = values[torch.from_numpy(spans(starts, offsets_of(lengths)))]
        if (least := int(lengths.min())) == width:
            batch = values.reshape(len(lengths), width, *values.shape[1:])
        elif self.ragged != "pad":
            raise self.uneven({(length, *values.shape[1:]) for length in (least, width)})
        else:
            batch = padded(values, lengths, width, self.checked("pad", values.dtype), self.left)
        return self._measured(batch, lengths)

    def of_tensors(self, tensors: Sequence[Tensor]) -> Any:
        """Rows with equally many axes, padded in each."""
        tensors = list(map(self._widened, tensors))
        shapes = np.array([tensor.shape for tensor in tensors])
        # An empty row, which may stand for a null, has no shape of its own to bring.
        filled = shapes[shapes[:, 0] > 0]
        if self.has_length_axis and self.dim is None and (filled != filled[:1])[:, 1:].any():
            raise ValueError(
                f"{self} has rows that differ past their first axis; say which is the length, as "
                "in dim=-1 or dim=0"
            )
        axis, shape = self._axis(shapes.shape[1]), shapes.max(0)
        lengths = shapes[:, axis] * (shapes[:, 0] > 0)
        shape[axis] = self._width(shapes[:, axis])
        fill = self.checked("pad", common_dtype(tensors)) if (shapes < shape).any() else 0
        batch = padded_axes(tensors, shape.tolist(), fill, axis if self.left else None)
        return self._measured(batch, lengths.clip(max=shape[axis]))

    def _axis(self, count: int) -> int:
        dim: int = self._number("dim") or 0 if self.has_length_axis else 0
        if not -count <= dim < count:
            raise IndexError(f"{self} has no axis dim={dim}; give dim= a dict by column")
        return dim % count

    def _width(self, lengths: Ints) -> int:
        return self._number("max_length") or int(lengths.max())

    def _number(self, option: str) -> int | None:
        if isinstance(value := getattr(self, option), dict):
            raise TypeError(f"{option}= names {list(value)}, but {self} has no columns")
        return value  # type: ignore[no-any-return]

    def _widened(self, values: Tensor) -> Tensor:
        """Unsigned labels cannot hold their pad. Every batch is widened, so that all are alike."""
        unsigned = not values.dtype.is_signed and values.dtype != torch.bool
        return values.long() if unsigned and self.is_labels and self.ragged == "pad" else values

    def _measured(self, batch: Tensor, lengths: Ints) -> Any:
        return Measured(batch, torch.from_numpy(lengths)) if self.lengths else batch
