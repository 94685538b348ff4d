"""Plain iterables."""

from __future__ import annotations

import base64
import copy
import io
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import field
from functools import cache, partial
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from shardpipe.block import Objects
from shardpipe.chunk import Chunk, Mark
from shardpipe.errors import Where, add_context
from shardpipe.index.hashing import combine
from shardpipe.node import Flow, Node, Size, stage
from shardpipe.pace import Pace
from shardpipe.seeding import drawing_nothing


@stage
class FromIterable(Node):
    items: Iterable[Any]
    # Shared by all copies of the node: the passes that left the iterable away from its start, and
    # its own state before the first.
    passes: list[int] = field(default_factory=list)
    first_state: list[Any] = field(default_factory=list)
    # Its state from a checkpoint between two epochs, until a pass takes it.
    restored: list[Any] = field(default_factory=list)

    streams = True

    def __post_init__(self) -> None:
        if isinstance(self.items, set | frozenset):
            raise TypeError("a set's order differs between processes; pass sorted(items)")
        if not any(hasattr(type(self.items), name) for name in ("__iter__", "__getitem__")):
            remedy = "; pass what it returns" if callable(self.items) else ""
            raise TypeError(f"from_iterable needs an iterable, got {self.items!r}{remedy}")

    @property
    def identity(self) -> str:
        return "from_iterable()" if self.size is None else f"from_iterable({self.size} items)"

    @property
    def calls_user(self) -> bool:
        return type(self.items) not in (list, tuple, range)

    def length(self, *sizes: Size) -> Size:
        try:
            return len(self.items)  # type: ignore[arg-type]
        except (TypeError, NotImplementedError):
            return None

    def prepare(self) -> None:
        if isinstance(self.items, io.IOBase) and get_worker_info():
            raise ValueError(
                f"from_iterable at {self.site} has an open file, whose position all workers would "
                "share; pass an object that opens the file in its __iter__"
            )

    def between_passes(self) -> dict[str, Any] | None:
        """A stateful iterable's state after a whole pass: it may count epochs of its own."""
        if self.restored or not self.first_state or self.passes:
            return next(iter(self.restored), None)
        return _packed(self.items.state_dict())  # type: ignore[attr-defined]

    def stream(self, flow: Flow, mark: Mark) -> Iterator[Chunk]:
        items: Any = self.items
        stateful = hasattr(items, "state_dict") and hasattr(items, "load_state_dict")
        if self.restored:
            restored = self.restored.pop()
            mark = mark or [0, 0, restored]
        _, covered, state = mark or (0, 0, None)
        saved: Callable[[], Any] = partial(copy.copy, state)
        if stateful and not self.first_state:
            self.first_state.append(copy.deepcopy(items.state_dict()))
        elif stateful and (self.passes or mark):  # or it would go on after rows read ahead
            _restore(items, copy.deepcopy(self.first_state[0]))
        elif stateful:  # it may have epochs of its own, which a resume must repeat
            saved = _snapshot(items)
        elif isinstance(items, Iterator) and self.passes:
            raise RuntimeError(
                f"from_iterable at {self.site} has an iterator, which an earlier pass has "
                "used; pass a list, or an object whose __iter__ starts anew"
            )

        def start() -> Iterator[Any]:
            if state is not None:
                _restore(items, _unpacked(state))
                if not covered:  # the end of its last pass, which may resume as an empty one
                    head = list(islice(rest := iter(items), 1))
                    return chain(head, rest if head else items)
            return iter(self.items)

        self.passes[:] = [flow.epoch]
        yield from chunked(self, start, flow, mark, items if stateful else None, saved)
        if not isinstance(items, Iterator):
            self.passes.clear()


def _restore(items: Any, state: Any) -> None:
    iter(items)  # after `state_dict`, a torchdata.nodes Loader's next `iter` would ignore the load
    items.load_state_dict(state)


def chunked(
    node: Node,
    start: Callable[[], Iterator[Any]],
    flow: Flow,
    mark: Mark,
    stateful: Any = None,
    saved: Callable[[], Any] = lambda: None,
) -> Iterator[Chunk]:
    """An iterator's items. A mark is the items used, and a saved state with the items it covers.

    A chunk's marks hold the state from before it. One from after the last item is never used,
    because some iterables go on from there into their next epoch.
    """
    seen, covered, _ = mark or (0, 0, None)
    pace = Pace(flow.limit if node.calls_user else 2**13)
    watched = drawing_nothing if node.forked else nullcontext
    try:
        iterator = islice(start(), seen - covered, None)
        while True:
            items: list[Any] = []
            failure = None
            try:
                with watched():
                    items.extend(islice(iterator, pace.size))
            except Exception as error:
                failure = error
            if items:
                marks = partial(_mark, seen, covered, saved)
                keys = partial(_keys, flow.epoch, seen, len(items), node.salt)
                yield Chunk(Objects(items), marks, partial(_where, seen), keys)
            seen += len(items)
            if failure:
                raise failure
            if len(items) < pace.size:
                break
            if stateful is not None:
                covered, saved = seen, _snapshot(stateful)
            pace.record(len(items), Objects(items).weight())
        if node.size not in (None, seen):
            raise ValueError(f"the iterable's len() is {node.size}, but it gave {seen} items")
    except Exception as error:
        add_context(error, f"in {node!r} at {node.site}, on {_where(seen, 0)}")
        raise


def _mark(seen: int, covered: int, saved: Callable[[], Any], count: int) -> Mark:
    return [seen + count, covered, saved()]


def _snapshot(items: Any) -> Callable[[], Any]:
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


def _where(seen: int, row: int) -> str:
    return Where.of(f"item {seen + row}", "from_iterable", None, seen + row)


def _keys(epoch: int, seen: int, count: int, salt: int) -> Tensor:
    return torch.as_tensor(combine(epoch, salt, torch.arange(seen, seen + count)))
