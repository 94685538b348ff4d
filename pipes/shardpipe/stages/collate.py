"""Turning lists of rows into tensors. Every choice is made for one batch, from its rows alone."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain, compress, pairwise
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from shardpipe.core.block import Block, Columns, Dense, Ints, Objects, Ragged
from shardpipe.core.errors import Interrupted, each
from shardpipe.core.info import PlanInfo
from shardpipe.core.node import Node, format_call, stage
from shardpipe.core.nullable import ListWithNulls, Nullable, unmixed, with_nulls
from shardpipe.core.protocols import Context, RowStage
from shardpipe.stages.padding import common_dtype, holds, jagged, padded, padded_axes, spread


@stage
class Collate(RowStage):
    ragged: str | None = None
    pad: Any = 0
    fill_null: Any = None

    weighed = False

    def describe(self) -> str:
        return format_call(
            "collate", ragged=self.ragged, pad=self.pad or None, fill_null=self.fill_null
        )

    def derive(self, info: PlanInfo) -> PlanInfo:
        return info._replace(batch_axes=info.batch_axes + 1)

    def apply(self, blocks: Sequence[Block], context: Context) -> Block:
        block, root = blocks[0], _Column(self.ragged, self.pad, self.fill_null)
        if isinstance(block, Ragged) and not block.stacked:
            return root.of_runs(block.values, block.offsets)
        return Objects(each(root.of_batch, block.rows()))


@dataclass(slots=True)
class _Column:
    """Collates one column, or the whole row if `path` is empty."""

    ragged: str | None  # "equal" inside a jagged column: lists are sequences, of one length
    pad: Any
    fill_null: Any
    path: tuple[Any, ...] = ()
    in_dict: bool = False  # a list there is one row's value; elsewhere its items may be columns
    _inner: dict[tuple[Any, ...], list[_Column]] = field(default_factory=dict, init=False)

    def __str__(self) -> str:
        return f"column {'.'.join(map(str, self.path))!r}" if self.path else "the batch"

    def inner(self, names: Iterable[Any], kind: type = dict) -> list[_Column]:
        """The columns within this one. A dict of options is by name, as deep as the rows go."""
        if (known := self._inner.get(key := (kind, *names))) is None:
            known = self._inner[key] = self._within(list(key[1:]), self.in_dict or kind is dict)
        return known

    def _within(self, names: list[Any], in_dict: bool) -> list[_Column]:
        for option in "pad", "fill_null":
            given = getattr(self, option)
            if isinstance(given, dict) and (unknown := given.keys() - set(names)):
                raise KeyError(f"{option}= names {unknown.pop()!r}, but {self} has only {names}")
        return [
            _Column(
                self.ragged,
                self.pad.get(name, 0) if isinstance(self.pad, dict) else self.pad,
                self.fill_null.get(name) if isinstance(self.fill_null, dict) else self.fill_null,
                (*self.path, name),
                in_dict,
            )
            for name in names
        ]

    @property
    def keeps_lists(self) -> bool:
        return self.in_dict or bool(self.ragged)

    def checked(self, option: str, dtype: torch.dtype) -> Any:
        value = getattr(self, option)
        if not (isinstance(value, int | float) and holds(dtype, value)):
            raise self.unfit(option, dtype)
        return value if dtype.is_floating_point or dtype.is_complex else int(value)

    def unfit(self, option: str, kind: object) -> ValueError:
        return ValueError(
            f"{self} is {kind}, which cannot hold {option}={getattr(self, option)!r}; "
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

    # Typed columns, whose rows are never built

    def of_runs(self, block: Block, offsets: Ints) -> Block:
        """One batch from each run of rows."""
        block = unmixed(block)
        if isinstance(block, Dense):
            return Ragged(block, offsets, stacked=True)
        if block.is_text():
            return Objects(Ragged(block, offsets).rows())
        if isinstance(block, Objects):
            return Objects(each(self.of_rows, Ragged(block, offsets).rows()))
        if not isinstance(block, Columns):
            runs = [block.cut(start, stop) for start, stop in pairwise(offsets.tolist())]
            return Objects(each(self.of_run, runs))
        columns = {}
        for inner, (name, part) in zip(
            self.inner(block.columns, block.kind), block.columns.items(), strict=True
        ):
            try:
                columns[name] = inner.of_runs(part, offsets)
            except Interrupted as stop:
                if good := len(stop.done):
                    stop.done = self.of_runs(block.cut(0, int(offsets[good])), offsets[: good + 1])
                raise
        return Columns(columns, dict if block.kind is dict else list)

    def of_run(self, run: Block) -> Any:
        run = unmixed(run, one_batch=True)
        if isinstance(run, Nullable):
            return self._of_nullable(run)
        if isinstance(run, Dense):
            return _detached(run.tensor)
        if isinstance(run, Columns):
            inner = self.inner(run.columns, run.kind)
            parts = list(map(_Column.of_run, inner, run.columns.values()))
            return dict(zip(run.columns, parts, strict=True)) if run.kind is dict else parts
        if isinstance(run, Ragged) and self._is_sequence(run):
            return self._sequences(self.of_run(run.values), np.diff(run.offsets))
        return self.of_rows(run.rows())

    def _is_sequence(self, run: Ragged) -> bool:
        values = run.values.values if isinstance(run.values, Nullable) else run.values
        return run.stacked or (self.keeps_lists and isinstance(values, Dense))

    def _of_nullable(self, run: Nullable) -> Any:
        values, valid = run.values, run.valid
        if valid.all():
            return self.of_run(values)
        self.need_fill()
        if isinstance(values, Columns):
            parts = {name: with_nulls(part, valid) for name, part in values.columns.items()}
            return self.of_run(Columns(parts, values.kind))
        present = values.take(np.flatnonzero(valid))
        if isinstance(present, Ragged) and self._is_sequence(present):
            if self.ragged or not valid.any():
                lengths = np.zeros(len(valid), np.int64)
                lengths[valid] = np.diff(present.offsets)
                return self._sequences(self.of_run(present.values), lengths)
        elif not isinstance(present, Dense):
            return self.of_rows(run.rows())
        stacked = self.of_run(present)
        return spread(stacked, valid, self.checked("fill_null", stacked.dtype))

    def _sequences(self, values: Tensor, lengths: Ints) -> Tensor:
        if self.ragged == "jagged":
            return jagged(values, lengths)
        least, most = int(lengths.min()), int(lengths.max())
        if least == most:
            return values.reshape(len(lengths), most, *values.shape[1:])
        if self.ragged != "pad":
            raise self.uneven({(length, *values.shape[1:]) for length in (least, most)})
        return padded(values, lengths, self.checked("pad", values.dtype))

    # Python rows

    def of_batch(self, batch: Any) -> Any:
        if not isinstance(batch, list | tuple):
            kind = type(batch).__name__
            raise TypeError(f"collate takes lists of rows, got a {kind}; add batch()")
        if not batch:
            raise ValueError("collate got an empty batch; filter those out first")
        return self.of_rows(list(batch))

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
        if isinstance(first, str | bytes):
            return values
        if isinstance(first, Mapping):
            return self._of_mappings(values)
        if _is_number(first) and not types.isdisjoint((str, bytes, list, dict)):
            odd = next(value for value in values if not _is_number(value))
            raise TypeError(f"{self} has the number {first!r} and also {odd!r:.60}")
        if not isinstance(first, Tensor | np.ndarray | list | tuple):
            return self._unrounded(default_collate(values), values, types)
        arrays = any(issubclass(kind, Tensor | np.ndarray) for kind in types)
        if self.keeps_lists and any(issubclass(kind, list) for kind in types):
            if arrays:
                values = [self.of_rows(v) if type(v) is list and v else v for v in values]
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
        parts = list(map(_Column.of_rows, self.inner(range(len(first)), tuple), columns))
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
        columns = dict(zip(first, map(_Column.of_rows, self.inner(first), parts), strict=True))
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
        if not self.ragged and (not items or {str, bytes, dict} & set(map(type, items))):
            return values
        example = next((item for item in items if item is not None), 0)
        if isinstance(example, list | tuple) and all(map(_is_number, example)):
            items = [list(item) if isinstance(item, tuple) else item for item in items]
        elif not (_is_number(example) or isinstance(example, Tensor | np.ndarray | list)):
            return values
        inner = replace(self, ragged="equal") if self.ragged == "jagged" else self
        flat = inner.of_rows(items) if items else torch.empty(0, dtype=torch.int64, device="cpu")
        if not isinstance(flat, Tensor):
            return values
        return self._sequences(flat, np.array(list(map(len, values))))

    def _of_arrays(self, values: list[Any], shapes: set[tuple[int, ...]]) -> Any:
        if len(shapes) == 1 and (self.ragged != "jagged" or len(min(shapes)) > 1):
            return torch.stack(list(map(_tensor, values)))
        tensors = list(map(_tensor, values))
        if len({shape[1:] for shape in shapes}) == 1:
            # An empty list has no type of its own to bring.
            lengths = [tensor.shape[0] for tensor in tensors]
            flat = torch.cat(list(compress(tensors, lengths)) or tensors)
            return self._sequences(flat, np.array(lengths))
        if self.ragged != "pad":
            raise self.uneven(shapes)
        return padded_axes(tensors, self.checked("pad", common_dtype(tensors)))

    def _of_rows_with_nulls(self, values: list[Any]) -> Any:
        self.need_fill()
        present = [value for value in values if value is not None]
        fill = self.fill_null
        example = present[0] if present else fill
        if isinstance(example, Mapping):
            fill = dict.fromkeys(example)
        elif isinstance(example, str | bytes):
            if isinstance(fill, str) != isinstance(example, str) or not isinstance(
                fill, str | bytes
            ):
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
    return isinstance(value, int | float | Number | np.bool_)


def _has_axes(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray) and value.ndim > 0


def _tensor(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else torch.from_numpy(np.array(value))


def _detached(tensor: Tensor) -> Tensor:
    """A view with a version counter of its own, as a stacked block's rows have."""
    return Ragged(Dense(tensor), np.array([0, len(tensor)]), stacked=True).rows()[0]  # type: ignore[no-any-return]


def _plain(value: Any, option: str, kinds: Any, wanted: str) -> Any:
    if isinstance(value, Mapping):
        return {name: _plain(own, option, kinds, wanted) for name, own in value.items()}
    value = value.item() if isinstance(value, np.generic) else value
    if not isinstance(value, kinds) or (isinstance(value, list) and value):
        raise TypeError(f"collate({option}) must be {wanted} or a dict by column, got {value!r}")
    return value


def build_collate(node: Node, ragged: str | None, pad: Any, fill_null: Any) -> Node:
    if ragged not in (None, "pad", "jagged"):
        raise ValueError(f'collate(ragged) must be "pad" or "jagged", got {ragged!r}')
    pad = _plain(pad, "pad", int | float, "a number")
    if pad != 0 and ragged != "pad":
        raise ValueError(f'collate(pad={pad!r}) pads nothing without ragged="pad"')
    kinds = int, float, str, bytes, list, type(None)
    return Collate(
        (node,), ragged, pad, _plain(fill_null, "fill_null", kinds, "a number, text, []")
    )
