"""Plain iterables."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import field
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from shardpipe.core.block import Objects
from shardpipe.core.chunk import Chunk, Cursor
from shardpipe.core.errors import Where, add_context
from shardpipe.core.info import Size
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import INCIDENTAL, Node, Traits, stage
from shardpipe.core.protocols import Prepared, StreamContext
from shardpipe.core.seeds import drawing_nothing
from shardpipe.core.slice_size import SliceSizer
from shardpipe.index.hashing import combine, extend
from shardpipe.state.iterables import SAME_ORDER, Iterating, Passes, Trace, snapshot

_COMPARED = 8  # the first rows, which ranks and workers compare before they come to the end


@stage
class FromIterable(Iterating, Prepared):
    items: Iterable[Any]
    passes: Passes = field(default_factory=Passes, metadata=INCIDENTAL)
    # Set if it shuffles through a buffer that its own state leaves out, and so must be replayed.
    shuffle_seeds: str | None = field(default=None, metadata=INCIDENTAL)

    def __post_init__(self) -> None:
        if isinstance(self.items, set | frozenset):
            raise TypeError("a set's order differs between processes; pass sorted(items)")
        if not any(hasattr(type(self.items), name) for name in ("__iter__", "__getitem__")):
            remedy = "; pass what it returns" if callable(self.items) else ""
            raise TypeError(f"from_iterable needs an iterable, got {self.items!r}{remedy}")
        self.passes.items = self.items

    def fingerprint(self) -> str:
        return (
            "from_iterable()"
            if self.info.size is None
            else f"from_iterable({self.info.size} items)"
        )

    @cached_property
    def traits(self) -> Traits:
        return Traits(
            "source",
            "nogil" if type(self.items) in (list, tuple, range) else "python",
            streams=True,
        )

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

    def stream(self, context: StreamContext, cursor: Cursor) -> Iterator[Chunk]:
        passes = self.passes
        if isinstance(self.items, Iterator) and passes.midway and not passes.stateful:
            raise RuntimeError(
                f"from_iterable at {self.site} has an iterator, which an earlier pass has "
                "used; pass a list, or an object whose __iter__ starts anew"
            )
        if self.shuffle_seeds:
            cursor, stateful = self._rewind(cursor), None
            saved: Callable[[], Any] = partial(dict, seeds=self.shuffle_seeds)
        else:
            cursor, saved = passes.open(cursor)
            stateful = self.items if passes.stateful else None
        start, witness = partial(passes.iterator, cursor), partial(context.witness, self)
        yield from chunked(self, start, context, cursor, stateful, saved, witness)
        passes.end()

    def _rewind(self, cursor: Cursor) -> Cursor:
        """A cursor that passes over the items used, from the start of the epoch."""
        seen, _, saved, *digest = cursor or (0, 0, None)
        if seen and (saved or {}).get("seeds", self.shuffle_seeds) != self.shuffle_seeds:
            raise ValueError(
                f"from_iterable at {self.site} has a dataset that is shuffled with another seed "
                "than when the state was saved, so rows would be lost and repeated; give its "
                "shuffle() the same seed= in every run"
            )
        start, _ = self.passes.open(None)
        return [seen, 0, start and start[2], *digest]


def chunked(
    node: Node,
    start: Callable[[], Iterator[Any]],
    context: StreamContext,
    cursor: Cursor,
    stateful: Any = None,
    saved: Callable[[], Any] = lambda: None,
    witness: Callable[[int, str, int], None] = lambda *seen: None,
) -> Iterator[Chunk]:
    """An iterator's items. A cursor is the items used, and a saved state with the items it covers.

    A chunk's cursors hold the state from before it. One from after the last item is never used,
    because some iterables go on from there into their next epoch. Where no state covers any item,
    a cursor ends with a digest of those used.
    """
    used, covered, _, *expected = cursor or (0, 0, None)
    sizer = SliceSizer(context.limit if node.traits.calls_user else 2**13)
    watched = drawing_nothing if node.forked else nullcontext
    # A function upstream may change the same rows at random.
    steady = not any(each.traits.calls_user and each.inputs for each in [*node.walk()][:-1])
    seen, trace = covered, Trace() if steady and not covered else None
    try:
        iterator = start()
        while True:
            items: list[Any] = []
            first, failure = seen, None
            wanted = min(sizer.size, used - seen) if seen < used else sizer.size
            try:
                with watched():
                    items.extend(islice(iterator, wanted))
            except Exception as error:
                failure = error
            seen, ended = seen + len(items), len(items) < wanted and not failure
            if trace:
                trace.add(first, items)
                if (
                    first < used
                    and expected
                    and (ended or (seen == used and trace.digest(used) != expected[0]))
                ):
                    raise ValueError(
                        f"a resume replays the {used} rows that were used, and they are not those "
                        f"of the saved run, so rows would be lost and repeated. {SAME_ORDER}; or "
                        "begin a later epoch with set_epoch()"
                    )
                if first < _COMPARED <= seen:
                    witness(context.epoch, "first rows", trace.digest(_COMPARED))
                if ended:
                    witness(context.epoch, "rows", trace.digest(seen) + seen)
            if items and first >= used:
                cursors = partial(_mark, first, covered, saved, None if covered else trace)
                keys = partial(_keys, context.epoch, first, len(items), node.info.shard_id)
                yield Chunk(Objects(items), cursors, partial(_where, first), keys)
            if failure:
                raise failure
            if ended:
                break
            if stateful is not None and first >= used:
                covered, saved = seen, snapshot(stateful)
            if wanted == sizer.size:
                sizer.record(len(items), Objects(items).weight())
        if node.info.size not in (None, seen):
            raise ValueError(f"the iterable's len() is {node.info.size}, but it gave {seen} items")
    except Exception as error:
        add_context(error, f"in {node!r} at {node.site}, on {_where(seen, 0)}")
        raise


def _mark(
    seen: int, covered: int, saved: Callable[[], Any], trace: Trace | None, count: int
) -> Cursor:
    return [seen + count, covered, saved(), *([trace.digest(seen + count)] if trace else [])]


def _where(seen: int, row: int) -> str:
    return Where.of(f"item {seen + row}", "from_iterable", None, seen + row)


def _keys(epoch: int, seen: int, count: int, shard_id: int) -> Tensor:
    return extend(combine(epoch, shard_id), torch.arange(seen, seen + count, device="cpu"))
