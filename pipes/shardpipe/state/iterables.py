"""The state of a user's iterable, across passes and resumes."""

from __future__ import annotations

import base64
import copy
import io
import json
import re
import zlib
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, is_dataclass
from functools import cache, partial
from itertools import chain, islice
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from shardpipe.core.chunk import Cursor
from shardpipe.core.node import Node
from shardpipe.core.protocols import Streaming

SAME_ORDER = (
    "Have it give the same rows in the same order every time: sort a listing or a set, and leave "
    "shuffling and random changes to the pipe's shuffle() and random_map()"
)
# The places of the rows that tell one order from another: four in each doubling.
_SAMPLED = sorted({first << shift for first in range(8) for shift in range(60)})
_SAMPLED_VALUES, _MOST_VALUES = 8, 64  # of a list or an array; of a row
_PLACE = re.compile(r"/|\w{2,8}://")


class Trace:
    """Digests of a sample of the rows that an iterable has given, by which a replay is checked."""

    def __init__(self) -> None:
        self._digests = [0]

    def add(self, first: int, rows: list[Any]) -> None:
        while (place := _SAMPLED[len(self._digests) - 1]) < first + len(rows):
            values = list(islice(_plain_values(rows[place - first]), _MOST_VALUES))
            # Floats and images may have random noise in a row that is still the same one.
            values = [value for value in values if not isinstance(value, float)] or values
            self._digests.append(zlib.crc32(ascii(values).encode(), self._digests[-1]))

    def digest(self, count: int) -> int:
        """Of the first `count` rows."""
        return self._digests[bisect_left(_SAMPLED, count)]


def _plain_values(value: Any, depth: int = 4) -> Iterator[Any]:
    """Some of a row's numbers and texts. Other objects may differ between processes."""
    if isinstance(value, int | float) and not isinstance(value, np.generic):
        yield value
    elif isinstance(value, Mapping) or (is_dataclass(value) and hasattr(value, "__dict__")):
        table = value if isinstance(value, Mapping) else vars(value)
        for key in sorted(islice(table, _MOST_VALUES * depth), key=str):
            yield from _plain_values(table[key], depth - 1)
    elif isinstance(value, np.ndarray | np.generic | torch.Tensor):
        with suppress(RuntimeError, TypeError, ValueError):  # it is sparse, or holds no numbers
            some = (flat := value.reshape(-1))[:: len(flat) // _SAMPLED_VALUES + 1].tolist()
            yield from map(float, some) if value.ndim > 1 else _plain_values(some, depth)
    elif isinstance(value, list | tuple) and depth:
        for item in value[:: len(value) // _SAMPLED_VALUES or 1]:
            yield from _plain_values(item, depth - 1)
    elif isinstance(value, PurePath) or (isinstance(value, str) and _PLACE.match(value)):
        yield PurePath(str(value).partition("?")[0]).name  # data may move, and be signed anew
    elif isinstance(value, str | bytes):
        yield value[:: len(value) // 1024 + 1]


@dataclass(eq=False)
class Passes:
    """Where the passes so far have left an iterable. Copies of its node share one."""

    items: Any = None
    midway: bool = False  # whether a pass has left it away from its start
    first: list[Any] = field(default_factory=list)  # its own state before the first pass, if any
    last: list[Any] = field(default_factory=list)  # and after the last whole one
    resumed_at: dict[str, Any] | None = None  # and one item after the state last loaded
    # Its saved states by the epoch that each begins, until a pass takes one.
    restored: dict[int, dict[str, Any] | None] = field(default_factory=dict)

    @property
    def stateful(self) -> bool:
        return hasattr(self.items, "state_dict") and hasattr(self.items, "load_state_dict")

    def before(self, epoch: int) -> Callable[[], dict[str, Any] | None]:
        """Its state now, as a pass is to begin: it may count epochs of its own."""
        if self.restored:
            return partial(self.restored.copy().get, self._due(epoch))
        return snapshot(self.items) if self.first and not self.midway else lambda: None

    def after(self, epoch: int) -> dict[str, Any] | None:
        """Its state for the next pass, if this one has finished it."""
        if self.restored:
            return self.restored[self._due(epoch + 1)]
        return _packed(self.last[0]) if self.last and not self.midway else None

    def begin(self, epoch: int) -> None:
        if self.restored and self._due(epoch) > min(self.restored):
            del self.restored[min(self.restored)]

    def _due(self, epoch: int) -> int:
        return max((own for own in self.restored if own <= epoch), default=min(self.restored))

    def open(self, cursor: Cursor) -> tuple[Cursor, Callable[[], Any]]:
        """The cursor that a pass starts from, and the state that its first cursors hold."""
        if self.restored and (restored := self.restored[min(self.restored)]):
            cursor = cursor or [0, 0, restored]
        self.restored.clear()
        saved: Callable[[], Any] = partial(copy.copy, cursor and cursor[2])
        if self.stateful:
            if not self.first:
                self.first = [copy.deepcopy(self.items.state_dict())]
            elif self.midway or cursor:  # or it would go on after rows read ahead
                self._load(copy.deepcopy(self.first[0]))
            else:  # it may have epochs of its own, which a resume must repeat
                saved = snapshot(self.items)
        self.midway = True
        return cursor, saved

    def iterator(self, cursor: Cursor) -> Iterator[Any]:
        items: Iterable[Any] = self.items
        _, covered, state, *_ = cursor or (0, 0, None)
        if state is not None:
            self._load(_unpacked(state))
            head, rest, self.resumed_at = self._step()
            if head or covered:  # or it is the end of its last pass, which resumed as an empty one
                return chain(head, rest)
        if self.resumed_at is not None:
            head, rest, reached = self._step()
            if reached != self.resumed_at:
                return chain(head, rest)
            # It starts every pass from the state last loaded, as Hugging Face's datasets do.
            self._load(copy.deepcopy(self.first[0]))
        return iter(items)

    def _step(self) -> tuple[list[Any], Iterator[Any], dict[str, Any]]:
        """Begin a pass: its first item, the rest, and the state between them."""
        rest = iter(self.items)
        if hasattr(rest, "has_next"):  # or a nodes Loader resumed at its end repeats that state
            rest.has_next()
        head = list(islice(rest, 1))
        return head, rest, _packed(self.items.state_dict())

    def end(self) -> None:
        if not isinstance(self.items, Iterator):
            self.last = [copy.deepcopy(self.items.state_dict())] if self.stateful else []
            self.midway = False

    def _load(self, state: Any) -> None:
        # After `state_dict`, a torchdata.nodes Loader's next `iter` would ignore the load.
        iter(self.items)
        self.items.load_state_dict(state)
        self.resumed_at = None


class Iterating(Streaming):
    """A source that runs a user's iterable."""

    passes: Passes


def iterables_of(plan: Node) -> list[Passes]:
    return [node.passes for node in plan.walk() if isinstance(node, Iterating)]


def snapshot(items: Any) -> Callable[[], Any]:
    return cache(partial(_packed, copy.deepcopy(items.state_dict())))


def _packed(state: Any) -> dict[str, Any]:
    """An iterable's own state as JSON. What JSON would alter goes through `torch.save`."""
    with suppress(TypeError, ValueError):
        if (plain := json.loads(json.dumps(state))) == state:
            return {"json": plain}
    torch.save(state, file := io.BytesIO())
    packed = {"torch": base64.b64encode(file.getvalue()).decode()}
    _unpacked(packed)  # a class that cannot be loaded safely fails now, and not at the resume
    return packed


def _unpacked(packed: dict[str, Any]) -> Any:
    if "json" in packed:
        return copy.deepcopy(packed["json"])
    makers = (sample.__reduce__()[0] for sample in (np.empty(0), np.float64()))
    numpy = {*makers, np.ndarray, np.dtype, *(type(np.dtype(code)) for code in "?bBhHiIlLefd")}
    missing: list[Any] = list(numpy - set(torch.serialization.get_safe_globals()))
    with torch.serialization.safe_globals(missing):
        return torch.load(io.BytesIO(base64.b64decode(packed["torch"])), weights_only=True)
