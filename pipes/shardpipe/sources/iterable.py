"""Plain iterables."""

from __future__ import annotations

import copy
import io
from collections.abc import Callable, Iterable, Iterator
from dataclasses import field
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from shardpipe.block import Objects
from shardpipe.chunk import Chunk, Mark
from shardpipe.errors import Where, add_context
from shardpipe.index.hashing import combine
from shardpipe.node import Flow, Node, Size, stage
from shardpipe.pace import Pace


@stage
class FromIterable(Node):
    items: Iterable[Any]
    # Shared by all copies of the node: the passes that left the iterable away from its start, and
    # its own state before the first.
    passes: list[int] = field(default_factory=list)
    first_state: list[Any] = field(default_factory=list)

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

    def stream(self, flow: Flow, mark: Mark) -> Iterator[Chunk]:
        items: Any = self.items
        stateful = hasattr(items, "state_dict") and hasattr(items, "load_state_dict")
        if stateful and not self.first_state:
            self.first_state.append(copy.deepcopy(items.state_dict()))
        elif stateful and self.passes:  # or it would go on after rows that were only read ahead
            items.load_state_dict(copy.deepcopy(self.first_state[0]))
        elif isinstance(items, Iterator) and self.passes:
            raise RuntimeError(
                f"from_iterable at {self.site} has an iterator, which an earlier pass has "
                "used; pass a list, or an object whose __iter__ starts anew"
            )
        self.passes[:] = [flow.epoch]
        yield from chunked(self, partial(iter, items), flow, mark, items if stateful else None)
        if not isinstance(items, Iterator):
            self.passes.clear()


def chunked(
    node: Node, start: Callable[[], Iterator[Any]], flow: Flow, mark: Mark, stateful: Any = None
) -> Iterator[Chunk]:
    """An iterator's items. A mark is the items used, and a saved state with the items it covers."""
    seen, covered, state = mark or (0, 0, None)
    pace = Pace(flow.limit if node.calls_user else 2**13)
    try:
        if covered:
            stateful.load_state_dict(copy.deepcopy(state))
        iterator = islice(start(), seen - covered, None)
        while True:
            items: list[Any] = []
            failure, before = None, [covered, state]
            try:
                items.extend(islice(iterator, pace.size))
            except Exception as error:
                failure = error
            full = len(items) == pace.size
            # Once it has ended, an iterable's state may already speak of its next pass.
            if full and stateful is not None:
                covered, state = seen + len(items), copy.deepcopy(stateful.state_dict())
            if items:
                marks = partial(_mark, seen, before, [covered, state])
                keys = partial(_keys, flow.epoch, seen, len(items), node.salt)
                yield Chunk(Objects(items), marks, partial(_where, seen), keys)
            seen += len(items)
            if failure:
                raise failure
            if not full:
                break
            pace.record(len(items), Objects(items).nbytes())
        if node.size not in (None, seen):
            raise ValueError(f"the iterable's len() is {node.size}, but it gave {seen} items")
    except Exception as error:
        add_context(error, f"in {node!r} at {node.site}, on {_where(seen, 0)}")
        raise


def _mark(seen: int, before: list[Any], after: list[Any], count: int) -> Mark:
    return [seen + count, *(after if after[0] <= seen + count else before)]


def _where(seen: int, row: int) -> str:
    return Where.of(f"item {seen + row}", "from_iterable", None, seen + row)


def _keys(epoch: int, seen: int, count: int, salt: int) -> Tensor:
    return torch.as_tensor(combine(epoch, salt, torch.arange(seen, seen + count)))
