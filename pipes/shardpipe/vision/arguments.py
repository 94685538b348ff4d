"""Checking and showing the arguments of transforms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import fields
from numbers import Real
from typing import Any

from shardpipe.core.errors import integer
from shardpipe.core.node import format_call, stage
from shardpipe.core.transform import Transform


@stage
class Checked(Transform):
    """A subclass checks its fields in `__post_init__`, and stores them in one plain form."""

    def __repr__(self) -> str:
        values = ((own, getattr(self, own.name)) for own in fields(self))
        given = (f"{own.name}={value!r}" for own, value in values if value != own.default)
        return format_call(type(self).__name__, *given)

    def _settle(self, **values: Any) -> None:
        vars(self).update(values)

    def _integers(self, name: str, least: int, *counts: int) -> tuple[int, ...]:
        return tuple(integer(v, self._label(name), least) for v in self._items(name, counts))

    def _numbers(
        self, name: str, *counts: int, low: float = -math.inf, high: float = math.inf
    ) -> tuple[float, ...]:
        values = self._items(name, counts)
        if not all(isinstance(v, Real) and low <= float(v) <= high for v in values):
            raise self._refuse(name, f"made of numbers from {low} to {high}")
        return tuple(map(float, values))

    def _range(self, name: str, low: float = 0, high: float = math.inf) -> tuple[float, ...]:
        bounds = self._numbers(name, 2, low=low, high=high)
        if bounds[0] > bounds[1]:
            raise self._refuse(name, "(least, most)")
        return bounds

    def _size(self) -> tuple[int, ...]:
        """(height, width), of which one number is both."""
        return (self._integers("size", 1, 1, 2) * 2)[:2]

    def _items(self, name: str, counts: Sequence[int]) -> Sequence[Any]:
        value = getattr(self, name)
        value = value.tolist() if hasattr(value, "tolist") else value
        items = value if isinstance(value, list | tuple) else [value]
        if not items or (counts and len(items) not in counts):
            raise self._refuse(name, f"{' or '.join(map(str, counts)) or 'some'} numbers")
        return items

    def _refuse(self, name: str, wanted: str) -> ValueError:
        return ValueError(f"{self._label(name)} must be {wanted}, got {getattr(self, name)!r}")

    def _label(self, name: str) -> str:
        return f"{type(self).__name__}({name})"
