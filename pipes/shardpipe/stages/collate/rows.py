"""Collating rows that are Python objects."""

from __future__ import annotations

import copy
from collections.abc import Mapping, MutableMapping
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from itertools import chain, compress
from numbers import Number
from typing import Any
from uuid import UUID

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from shardpipe.core.blocks.nullable import ListWithNulls
from shardpipe.stages.collate.column import Column
from shardpipe.stages.collate.padding import common_dtype, spread

# No tensor holds these exactly, so a batch has them in a list.
LISTED = str, bytes, date, time, timedelta, Decimal, UUID, np.datetime64, np.timedelta64
_LONG_ROW = 2**11  # items


def check_batch(batch: Any) -> list[Any]:
    if not isinstance(batch, list | tuple):
        raise TypeError(f"collate takes lists of rows, got a {type(batch).__name__}; add batch()")
    if not batch:
        raise ValueError("collate got an empty batch; filter those out first")
    return list(batch)


class RowCollator(Column):
    __slots__ = ()

    def of_rows(self, values: list[Any]) -> Any:
        """As `default_collate`, but refusing what it would drop, round or fail on unnamed."""
        first, types = values[0], set(map(type, values))
        if types == {dict}:
            return self._of_mappings(values, plain=True)
        if types == {bytes} or types == {str}:
            return values
        if types <= {int, float, bool}:
            return self._of_numbers(values, types)
        if types <= {Tensor, np.ndarray} and len({value.dtype for value in values}) > 1:
            self._check_promotion(list(map(_tensor, values)))
        if types == {Tensor} and not self.ragged:
            with suppress(RuntimeError):  # of shapes that differ, which are named below
                return default_collate(values)
        if ListWithNulls in types:
            return self.of_rows(
                [self._filled(v) if type(v) is ListWithNulls else v for v in values]
            )
        if type(None) in types:
            return self._of_rows_with_nulls(values)
        if _is_listed(first):
            return values
        if isinstance(first, Mapping):
            return self._of_mappings(values)
        if _is_number(first) and any(issubclass(kind, (*LISTED, list, dict)) for kind in types):
            odd = next(value for value in values if not _is_number(value))
            raise TypeError(f"{self} has the number {first!r} and also {odd!r:.60}")
        if not isinstance(first, Tensor | np.ndarray | list | tuple):
            return self._unrounded(default_collate(values), values, types)
        arrays = any(issubclass(kind, Tensor | np.ndarray) for kind in types)
        if self.keeps_lists and any(issubclass(kind, list) for kind in types):
            if arrays:
                values = [self._as_tensor(v) if type(v) is list and v else v for v in values]
                first = values[0]
            elif all(issubclass(kind, list | tuple) for kind in types):
                if (lists := self._of_lists(values)) is not None:
                    return lists
            elif not self.ragged and types <= {list, str, bytes, dict}:
                return values
        shapes = {
            (len(value),) if isinstance(value, list | tuple) else tuple(getattr(value, "shape", ()))
            for value in values
        }
        if self.ragged and arrays and len(set(map(len, shapes))) == 1 and () not in shapes:
            return self._of_arrays(values, shapes)
        if len(shapes) > 1:
            raise self.uneven(shapes)
        if not isinstance(first, list | tuple):
            return default_collate(values)
        columns = map(list, zip(*values, strict=True))
        parts = self.of_columns(RowCollator.of_rows, range(len(first)), columns, tuple)
        return type(first)(*parts) if hasattr(first, "_fields") else parts

    def _of_numbers(self, values: list[Any], types: set[type]) -> Any:
        dtype = np.float64 if float in types else np.int64 if int in types else np.bool_
        try:
            return self._unrounded(torch.from_numpy(np.array(values, dtype)), values, types)
        except OverflowError:
            odd = max(values, key=abs)
            raise OverflowError(f"{self} has {odd}, which is too large for int64") from None

    def _unrounded(self, batch: Any, values: list[Any], types: set[type]) -> Any:
        if len(types) > 1 and isinstance(batch, Tensor) and batch.is_floating_point():
            for value, kept in zip(values, batch.tolist(), strict=True):
                if isinstance(value, int | np.integer) and int(value) != kept:
                    raise ValueError(f"{self} has floats, among which {value} would be rounded")
        return batch

    def _check_promotion(self, tensors: list[Tensor]) -> None:
        common = common_dtype(tensors)
        for tensor in tensors:
            whole = not (tensor.is_floating_point() or tensor.is_complex())
            if whole and not torch.equal(tensor.to(common).to(tensor.dtype), tensor):
                raise ValueError(
                    f"{self} has rows of {tensor.dtype}, which would be rounded in the others' "
                    f"{common}; give them one dtype"
                )

    def _filled(self, row: ListWithNulls) -> Tensor:
        self.need_fill()
        cells = row.cells()
        valid = np.not_equal(cells, np.array(None))
        present = torch.from_numpy(cells[valid].astype(row.dtype))
        return spread(present, valid, self.checked("fill_null", present.dtype))

    def _of_mappings(self, values: list[Any], plain: bool = False) -> Any:
        first, parts = values[0], None
        if plain and len(set(map(len, values))) == 1:
            with suppress(KeyError):  # without one, dicts of one size have the same keys
                parts = [[value[key] for value in values] for key in first]
        if parts is None:
            for value in values:
                if not isinstance(value, Mapping) or value.keys() != first.keys():
                    found = list(value) if isinstance(value, Mapping) else type(value).__name__
                    raise ValueError(f"{self} has rows with {list(first)} and rows with {found}")
            parts = [[value[key] for value in values] for key in first]
        columns = self.of_columns(RowCollator.of_rows, first, parts, dict)
        if type(first) is dict or not isinstance(first, MutableMapping):
            return columns
        result = copy.copy(first)
        result.update(columns)
        return result

    def _of_lists(self, values: list[list[Any]]) -> Any:
        """Lists as sequences; None if they are whole rows, whose items are columns."""
        items = list(chain.from_iterable(values))
        if not self.path and not all(item is None or _is_number(item) for item in items):
            return None
        kinds = set(map(type, items))
        if not self.ragged and (not items or any(issubclass(k, (*LISTED, dict)) for k in kinds)):
            return values
        example = next((item for item in items if item is not None), 0)
        if isinstance(example, list | tuple) and all(map(_is_number, example)):
            items = [list(item) if isinstance(item, tuple) else item for item in items]
        elif not (_is_number(example) or isinstance(example, Tensor | np.ndarray | list)):
            return values
        flat = self._as_tensor(items)
        if not isinstance(flat, Tensor):
            return values
        if flat.ndim > 1 and self.has_length_axis:  # later axes may be the length, or ragged
            rows = [self._as_tensor(list(row)) if row else flat[:0] for row in values]
            return self.of_tensors([row.to(flat.dtype) for row in rows])
        return self.of_sequences(flat, np.array(list(map(len, values))))

    def _as_tensor(self, items: list[Any]) -> Any:
        if not items:
            return torch.empty(0, dtype=torch.int64, device="cpu")
        return self.for_items().of_rows(items)

    def _of_arrays(self, values: list[Any], shapes: set[tuple[int, ...]]) -> Any:
        tensors = list(map(_tensor, values))
        lengths = [tensor.shape[0] for tensor in tensors]
        filled = list(compress(tensors, lengths)) or tensors  # an empty list brings no type
        alike = len({shape[1:] for shape in shapes}) == 1
        # Short rows are copied faster together, and long ones straight into their places.
        if self.ragged == "pad" and (not alike or filled[0].numel() > _LONG_ROW):
            dtype = common_dtype(filled)
            return self.of_tensors([tensor.to(dtype) for tensor in tensors])
        if not alike:
            raise self.uneven(shapes)
        if self.ragged != "pad" and len(shapes) == 1 and len(min(shapes)) > 1:
            return torch.stack(tensors)
        return self.of_sequences(torch.cat(filled), np.array(lengths))

    def _of_rows_with_nulls(self, values: list[Any]) -> Any:
        self.need_fill()
        present = [value for value in values if value is not None]
        fill = self.fill_null
        example = present[0] if present else fill
        if isinstance(example, Mapping):
            fill = dict.fromkeys(example)
        elif isinstance(example, LISTED):
            if not isinstance(fill, next(kind for kind in LISTED if isinstance(example, kind))):
                raise self.unfit("fill_null", type(example).__name__)
        elif self.ragged and (isinstance(example, list) or _has_axes(example)):
            fill = example[:0]
        elif isinstance(example, tuple):
            fill = (None,) * len(example)
        elif isinstance(example, list) and not self.in_dict:
            fill = [None] * len(example)
        elif present and isinstance(stacked := self.of_rows(present), list):
            fill = []
        elif present:
            valid = np.array([value is not None for value in values])
            return spread(stacked, valid, self.checked("fill_null", stacked.dtype))
        return self.of_rows([fill if value is None else value for value in values])


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | Number | np.bool_) and not isinstance(value, LISTED)


def _is_listed(value: Any) -> bool:
    return isinstance(value, LISTED) or (isinstance(value, np.ndarray) and value.dtype.kind in "mM")


def _has_axes(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray) and value.ndim > 0


def _tensor(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))
