"""The node protocol. A plan is a tree of frozen nodes, and the runtime owns all recursion.

An indexed node says how long it is (`length`), which inputs make which outputs (`locate`) and how
(`apply`). Each has a pass-through default, so a shuffle writes only `locate` and a map only
`apply`. A node that changes the order also writes `stream`, for inputs that have no positions.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import (
    Any,
    ClassVar,
    NamedTuple,
    Protocol,
    Self,
    TypeAlias,
    TypeVar,
    dataclass_transform,
)

import numpy as np
import torch
from torch import Tensor

from shardpipe.core.block import Block, Ints, beside
from shardpipe.core.chunk import Chunk, Cursor
from shardpipe.core.errors import call_site
from shardpipe.core.lazy import cached_property
from shardpipe.index.hashing import Key

# So large that no stage's arithmetic makes it look finite. A size of None is unknown.
ENDLESS = 2**1000
Size: TypeAlias = int | None
C = TypeVar("C", bound=type)


class Positions(NamedTuple):
    """Positions in a node's order, with their epoch: one for all, or one each."""

    positions: Tensor  # (rows,) int64
    epoch: Key

    def moved(self, positions: Tensor) -> Positions:
        return Positions(positions, self.epoch)

    def to(self, device: torch.device) -> Positions:
        epoch = self.epoch if isinstance(self.epoch, int) else beside(self.epoch, device)
        return Positions(beside(self.positions, device), epoch)

    def select(self, rows: slice | Tensor) -> Positions:
        epoch = self.epoch if isinstance(self.epoch, int) else self.epoch[rows]
        return Positions(self.positions[rows], epoch)


class Request(NamedTuple):
    """What a node needs from one input: output i is made of `at[offsets[i]:offsets[i + 1]]`."""

    at: Positions
    offsets: Ints | None = None  # None for one input row per output


class RowGroups(NamedTuple):
    offsets: Ints  # (blocks + 1,): where each starts, and where the last ends
    nbytes: int  # about the memory that the largest takes once read


class Transient(dict[Any, Any]):
    """What one process keeps. A pickle holds none of it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Transient, ()


class Context(Protocol):
    """What `apply` may know about the outputs that it is making."""

    @property
    def at(self) -> Positions:
        """Their positions; only for a source, or an indexed node that `reads_positions`."""

    @property
    def offsets(self) -> Sequence[Ints | None]:
        """One entry for each input, as in `Request`."""

    @property
    def keys(self) -> Tensor:
        """A hash of the node's `key` and each one's epoch and place in the global order."""

    @property
    def fused(self) -> bool:
        """Whether the blocks are those of its input's inputs; only for a node that `fuses_input`."""

    def origins(self) -> list[dict[str, Any]]:
        """Each one's source, file and row; only for a node that `reads_origins`."""


class StreamContext(Protocol):
    """What `stream` may ask of the runtime."""

    @property
    def epoch(self) -> int: ...

    @property
    def limit(self) -> int:
        """The most rows to ask of a user's code at a time."""

    def open(self, node: Node, cursor: Cursor, epoch: int | None = None) -> Iterator[Chunk]:
        """The outputs of any node, indexed or not, from `cursor` on."""


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(field,))
def stage(cls: C) -> C:
    """Declare a node class."""
    return dataclass(frozen=True, eq=False, repr=False)(cls)  # type: ignore[return-value]


@stage
class Node:
    """One step of a plan. Check arguments in `__post_init__`, which runs again on every copy."""

    inputs: tuple[Node, ...]
    site: str = field(default_factory=call_site, kw_only=True)
    forked: bool = field(default=False, kw_only=True)  # several pipes run it, and must agree

    one_to_one: ClassVar[bool] = False  # output i is made from input i alone
    keeps_order: ClassVar[bool] = False  # outputs come in the order of the inputs that make them
    streams: ClassVar[bool] = False  # outputs cannot be found by position
    arithmetic: ClassVar[bool] = False  # its `locate` works on any device, and reads no value
    weighed: ClassVar[bool] = True  # its outputs may be much larger than its inputs
    reads_origins: ClassVar[bool] = False  # its `apply` reads `work.origins`
    allows_gaps: ClassVar[bool] = False  # its `apply` can do without some rows of an output
    reads_positions: ClassVar[bool] = False  # its `apply` reads `work.at`, as a source's does
    only_copies: ClassVar[bool] = False  # a source that copies arrays, which threads can do at once

    @property
    def input(self) -> Node:
        return self.inputs[0]

    def on(self, *inputs: Node) -> Self:
        """This node over other inputs."""
        return replace(self, inputs=inputs)

    def walk(self) -> Iterator[Node]:
        """This node and all upstream of it, sources first."""
        for node in self.inputs:
            yield from node.walk()
        yield self

    # What it is

    def __repr__(self) -> str:
        """The call that made it, for `explain` and errors."""
        return self.identity or f"{type(self).__name__.lower()}()"

    @property
    def called(self) -> str:
        """The name in that call, such as "read_tar"."""
        return repr(self).partition("(")[0]

    @property
    def identity(self) -> str | None:
        """What it adds to the data or the order. A state fits the plans that agree on these."""
        return None

    @property
    def calls_user(self) -> bool:
        return False

    @cached_property
    def fuses_input(self) -> bool:
        """Whether its `apply` can do the work of its one-to-one input as well."""
        return False

    @cached_property
    def key(self) -> int | None:
        """Its own part of `work.keys`, if `apply` reads them."""
        return None

    @cached_property
    def indexed(self) -> bool:
        return not self.streams and all(node.indexed for node in self.inputs)

    # How long it is

    def length(self, *sizes: Size) -> Size:
        """How many outputs inputs of these sizes give. It must not fall when they grow."""
        return sizes[0]

    @cached_property
    def size(self) -> Size:
        """The number of outputs on this rank."""
        return self.capped(self.length(*(node.size for node in self.inputs)))

    @cached_property
    def spread(self) -> tuple[Size, Size]:
        """The fewest and the most outputs on any rank."""
        least, most = ([node.spread[end] for node in self.inputs] for end in (0, 1))
        return self.capped(self.length(*least)), self.capped(self.length(*most))

    @staticmethod
    def capped(size: Size) -> Size:
        return ENDLESS if size and size > 2**500 else size

    @cached_property
    def ranks(self) -> int:
        """The number of shards that it is one of."""
        return max((node.ranks for node in self.inputs), default=1)

    @cached_property
    def strict(self) -> bool:
        """Whether it is one of several shards that must take equally many steps."""
        return any(node.strict for node in self.inputs)

    @cached_property
    def even(self) -> bool:
        """Whether all ranks are sure to get equally many outputs."""
        least, most = self.spread
        if least is not None and most is not None:
            return least == most
        return self.ranks == 1 or (not self.streams and all(node.even for node in self.inputs))

    @cached_property
    def shard_id(self) -> int:
        """A number that tells the shards apart, and is 0 if there is only one."""
        return sum(node.shard_id for node in self.inputs)

    @cached_property
    def settled(self) -> bool:
        """Whether `size` is final, or still waits for the ranks to be found."""
        return all(node.settled for node in self.inputs)

    @cached_property
    def rows_per_output(self) -> int:
        """About how many source rows make one output."""
        return max((node.rows_per_output for node in self.inputs), default=1)

    @cached_property
    def batch_axes(self) -> int:
        """How many axes `collate` has put in front of a sample's."""
        return max((node.batch_axes for node in self.inputs), default=0)

    # How its rows are stored

    @cached_property
    def file_offsets(self) -> Ints | None:
        """Where each of a source's files starts, and where the last ends."""
        return self.input.file_offsets if self.one_to_one else None

    @cached_property
    def blocks(self) -> RowGroups | None:
        """The runs of rows that can only be read together; None if single rows are cheap."""
        return self.input.blocks if self.one_to_one else None

    @cached_property
    def lanes(self) -> int:
        """Outputs this far apart are cheap to read one after another."""
        return self.input.lanes if self.one_to_one else 1

    @cached_property
    def device(self) -> torch.device | None:
        """The accelerator that holds its source, if `locate` should compute there."""
        return self.input.device if self.one_to_one or self.arithmetic else None

    @property
    def version(self) -> str | None:
        """A source's key for what is cached about it. It changes whenever its rows may have."""
        return None

    @property
    def files(self) -> Sequence[Any]:
        """The `File`s that a source reads."""
        return ()

    def lengths(self, column: str) -> Ints | None:
        """The length of each row's list in this column, if a source knows without reading them."""
        return None

    def notes(self, ranks: int) -> list[str]:
        """Lines for `explain`, such as "read: 1.1 rows decoded for each used"."""
        return []

    # How it runs

    @property
    def slice_bytes(self) -> int:
        """The slice size that it wants, or 0 for the usual. The largest wish in a plan wins."""
        return 0

    def weight(self, block: Block) -> int:
        """What these outputs count for towards that size, if it is `weighed`."""
        return block.weight()

    def prepare(self) -> None:
        """Get ready for a pass, or raise."""

    def expect(self, at: Positions) -> None:
        """A source may begin to fetch these rows, which the pass will ask for next, in order."""

    def finish(self) -> None:
        """Let go of what a pass needed. `apply` must still work afterwards."""

    def locate(self, at: Positions) -> Sequence[Request]:
        return [Request(at)] * len(self.inputs)

    def apply(self, blocks: Sequence[Block], work: Context) -> Block:
        """The outputs. Raise `Interrupted` to have the ones before a bad row delivered."""
        return blocks[0]

    def stream(self, flow: StreamContext, cursor: Cursor) -> Iterator[Chunk]:
        """The outputs from `cursor` on. The runtime does this for indexed and one-to-one nodes."""
        raise NotImplementedError

    def where(self, position: int) -> str:
        """A source's name for one of its rows, in an error."""
        file, row = self.origin(position)
        return f"row {row}" if file is None else f"{file}, row {row}"

    def origin(self, position: int) -> tuple[str | None, int]:
        """The file that one of a source's rows is in, and its number there."""
        return None, position

    # What a state holds of it

    def order(self) -> list[str]:
        """The identities that a state must agree with."""
        upstream = [identity for node in self.inputs for identity in node.order()]
        return [*upstream, self.identity] if self.identity else upstream

    def memo(self) -> Any:
        """What an indexed node needs saved besides a position, as JSON; None for most."""
        return None

    def recall(self, memo: Any, position: int | None) -> Node:
        """The node that goes on from a saved `memo`, with all ranks at this output if known."""
        return self

    # How it resumes on other ranks or with another batch size. Batches and shards regroup one
    # global order. While only order-keeping nodes follow them, progress is a position in it.

    @cached_property
    def regrouped(self) -> bool:
        return self.keeps_order and self.input.regrouped

    @cached_property
    def extent(self) -> int:
        """The length of the global order."""
        return self.input.extent if self.regrouped else self.size or 0

    @cached_property
    def behind(self) -> int:
        """How many outputs the position that it resumed from stands for."""
        return self.input.behind if self.regrouped else 0

    def position(self, count: int) -> int | None:
        """How far all ranks have come once each has `count` outputs, or all but `-count`.

        None if the rows that they have used are not a prefix of one global order.
        """
        if self.regrouped:
            return self.input.position(count)
        if self.ranks > 1 or self.size is None:
            return None
        return min(count, self.size) if count >= 0 else self.size + count

    def resumed(self, position: int) -> Node:
        """What remains after `position`."""
        if self.regrouped:
            return self.on(self.input.resumed(position))
        return Remainder((self,), position)

    def shared_by(self, ranks: int) -> Node:
        """The node with a multiple of `ranks` outputs, if it can regroup its rows to that end."""
        return self.on(self.input.shared_by(ranks)) if self.one_to_one else self


@stage
class Remainder(Node):
    """What follows `count` outputs; in a stream, `count` outputs after `cursor`."""

    count: int
    cursor: Cursor = None

    keeps_order = arithmetic = True

    def length(self, *sizes: Size) -> Size:
        if sizes[0] is None or (self.cursor is not None and sizes[0] != ENDLESS):
            return None
        return max(sizes[0] - self.count, 0)

    @cached_property
    def behind(self) -> int:
        return self.count

    @cached_property
    def regrouped(self) -> bool:
        return False

    def position(self, count: int) -> int | None:
        return self.input.position(self.count + count if count >= 0 else count)

    def locate(self, at: Positions) -> Sequence[Request]:
        return [Request(at.moved(at.positions + self.count))]

    def stream(self, flow: StreamContext, cursor: Cursor) -> Iterator[Chunk]:
        skip = self.count if cursor is None else 0
        for chunk in flow.open(self.input, self.cursor if cursor is None else cursor):
            if skip < len(chunk):
                yield chunk.cut(skip, len(chunk))
            skip = max(skip - len(chunk), 0)


@stage
class RowStage(Node):
    """A node whose output i is made from input i alone. It writes only `apply`."""

    one_to_one = keeps_order = True


@stage
class Choice(Node):
    """A node whose every output is one row of one input. It writes `choose` for `locate`."""

    @cached_property
    def labels(self) -> list[str]:
        """The inputs' names, by which errors and origins know them; or empty ones."""
        return [""] * len(self.inputs)

    def choose(self, at: Positions) -> tuple[Ints, Positions]:
        """Each output's input, and its position there."""
        raise NotImplementedError

    def routes(self, at: Positions) -> tuple[Ints, dict[int, tuple[Ints, Positions]]]:
        """Each output's input; and for the inputs in use, their outputs and their own positions."""
        which, chosen = self.choose(at)
        counts = np.bincount(which)
        used = np.flatnonzero(counts)
        order = which.astype(np.min_scalar_type(len(counts))).argsort(kind="stable")
        groups = zip(used.tolist(), np.split(order, counts[used].cumsum()), strict=False)
        return which, {n: (rows, chosen.select(torch.from_numpy(rows))) for n, rows in groups}


def rewrite(node: Node, change: Callable[[Node], Node]) -> Node:
    """A copy of the plan with `change` applied to each node, sources first."""
    return change(node.on(*(rewrite(source, change) for source in node.inputs)))


def positions(start: int, stop: int, epoch: int) -> Positions:
    return Positions(torch.arange(start, stop, device="cpu"), epoch)


def format_call(name: str, *args: Any, **options: Any) -> str:
    """A call as text, without the options that are None or False."""
    named = (f"{k}={v!r}" for k, v in options.items() if v is not None and v is not False)
    return f"{name}({', '.join([*map(str, args), *named])})"
