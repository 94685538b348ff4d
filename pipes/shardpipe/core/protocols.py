"""What a node can do. The runner knows these protocols and a node's traits, and no stage's class.

An indexed node says which inputs make which outputs (`Indexed`) and how (`Applying`). So a shuffle
is only the first, and a map only the second. A node that changes the order is also `Streaming`,
for inputs that have no positions.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, Self, TypeAlias

import numpy as np
import torch
from torch import Tensor

from shardpipe.core.block import Block, Ints, beside
from shardpipe.core.chunk import Chunk, Cursor
from shardpipe.core.info import PlanInfo, Size, Sizing
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import Node, Traits, skip_maps, stage
from shardpipe.index.hashing import Key

if TYPE_CHECKING:
    from shardpipe.core.source import BlockSource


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


def positions(start: int, stop: int, epoch: int) -> Positions:
    return Positions(torch.arange(start, stop, device="cpu"), epoch)


class Request(NamedTuple):
    """What a node needs from one input: output i is made of `at[offsets[i]:offsets[i + 1]]`."""

    at: Positions
    offsets: Ints | None = None  # None for one input row per output


class Indexed(Node, Sizing):
    """Its outputs can be found by position, if its inputs' can."""

    def locate(self, at: Positions) -> Sequence[Request]:
        return [Request(at)] * len(self.inputs)


def requests_of(node: Node, at: Positions) -> Sequence[Request]:
    return node.locate(at) if isinstance(node, Indexed) else [Request(at)] * len(node.inputs)


class Choice(Node, Sizing):
    """Each output is one row of one input, and can be found by position."""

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


class Prepared(Node):
    """It has something to do before or after a pass."""

    def prepare(self) -> None:
        """Get ready for a pass, or raise."""

    def finish(self) -> None:
        """Let go of what a pass needed. `apply` must still work afterwards."""


@contextmanager
def preparing(plan: Node) -> Iterator[None]:
    with ExitStack() as stack:
        for node in dict.fromkeys(plan.walk()):
            if isinstance(node, Prepared):
                node.prepare()
                stack.callback(node.finish)
        yield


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
    def fused(self) -> int:
        """How many stages before it have left their work to it; 0 unless it `fuses_input`."""

    def origins(self) -> list[dict[str, Any]]:
        """Each one's source, file and row; only for a node that `reads_origins`."""


class Applying(Prepared):
    """It touches data."""

    reads_positions: ClassVar[bool] = False  # `apply` reads `context.at`
    reads_origins: ClassVar[bool] = False  # `apply` reads `context.origins`
    allows_gaps: ClassVar[bool] = False  # `apply` can do without some rows of an output
    thread_safe: ClassVar[bool] = True
    weighed: ClassVar[bool] = True  # its outputs may be much larger than its inputs

    def apply(self, blocks: Sequence[Block], context: Context) -> Block:
        """The outputs. Raise `Interrupted` to have the ones before a bad row delivered."""
        raise NotImplementedError

    @property
    def movable(self) -> bool:
        """Whether `apply` may run ahead of its time, on any thread. A user's function may not."""
        return self.traits.cost != "python"

    @property
    def releases_gil(self) -> bool:
        """Whether most of its time is outside Python, so that threads can share its work."""
        return False

    @cached_property
    def key(self) -> int | None:
        """Its own part of `context.keys`, if `apply` reads them."""
        return None

    @cached_property
    def fuses_input(self) -> bool:
        """Whether `apply` can do the work of its one-to-one input as well."""
        return False

    @property
    def slice_bytes(self) -> int:
        """The slice size that it wants, or 0 for the usual. The largest wish in a plan wins."""
        return 0

    @property
    def slice_rows(self) -> int:
        """It wants to make a multiple of this many outputs at a time."""
        return 1

    def weight(self, block: Block) -> int:
        """What these outputs count for towards that size, if it is `weighed`."""
        return block.weight()

    def where(self, position: int) -> str:
        """Its name for an output that it made of no input, in an error."""
        return f"row {position}"

    def where_at(self, at: Positions) -> str:
        """The same, if it takes the epoch to tell."""
        return self.where(int(at.positions))


class RowGroups(NamedTuple):
    """The runs of rows that can only be read together."""

    offsets: Ints  # (groups + 1,): where each starts, and where the last ends
    nbytes: int  # about the memory that the largest takes once read


class Stored(Node):
    """It knows how its outputs lie in files."""

    @cached_property
    def file_offsets(self) -> Ints | None:
        """Where each file starts, and where the last ends."""
        return None

    @cached_property
    def row_groups(self) -> RowGroups | None:
        """None if single rows are cheap."""
        return None


def file_offsets_of(node: Node) -> Ints | None:
    return own.file_offsets if isinstance(own := skip_maps(node), Stored) else None


def row_groups_of(node: Node) -> RowGroups | None:
    return own.row_groups if isinstance(own := skip_maps(node), Stored) else None


class OnDevice(Node):
    """It puts its outputs on a device."""

    @property
    def output_device(self) -> torch.device | None:
        raise NotImplementedError


def forward(name: str) -> Any:
    """A member that is that of `self.source`."""
    return property(lambda self: getattr(self.source, name))


@stage
class Reading(Applying, Stored, Sizing, OnDevice):
    """The node that reads a source. Its `apply` gives the rows at `context.at`."""

    source: BlockSource

    releases_gil, reads_ahead = map(forward, ["releases_gil", "reads_ahead"])
    fingerprint, describe, content = map(forward, ["fingerprint", "describe", "content"])
    prepare, expect, finish = map(forward, ["prepare", "expect", "finish"])
    origin, where, weight = map(forward, ["origin", "where", "weight"])
    read_version = forward("read_version")

    @cached_property
    def traits(self) -> Traits:
        return Traits("source", "python" if self.source.calls_user else "nogil")

    @property
    def movable(self) -> bool:
        return self.source.releases_gil or not self.source.calls_user

    def derive(self, info: PlanInfo) -> PlanInfo:
        return self.source.derive(info)

    def on(self, *inputs: Node) -> Self:
        return replace(self, source=self.source.for_pass())

    def length(self, *sizes: Size) -> Size:
        return len(self.source)

    def apply(self, blocks: Sequence[Block], context: Context) -> Block:
        return self.source.read_at(context.at)

    @property
    def name(self) -> str:
        """The function that made it, such as "read_tar"."""
        return self.source.describe().partition("(")[0]

    @property
    def version(self) -> str | None:
        return self.source.version()

    @property
    def files(self) -> Sequence[Any]:
        return self.source.files()

    @cached_property
    def file_offsets(self) -> Ints | None:
        return self.source.file_offsets()

    @cached_property
    def row_groups(self) -> RowGroups | None:
        return self.source.row_groups()

    @cached_property
    def slice_bytes(self) -> int:
        return self.source.slice_bytes()

    @property
    def output_device(self) -> torch.device | None:
        return self.info.device

    def origins(self, positions: Tensor, label: str = "") -> list[dict[str, Any]]:
        """What `with_origin` gives. `origin` is asked once for each file that has any of them."""
        name, rows = label or self.name, positions.numpy(force=True)
        if (offsets := self.file_offsets) is None:
            places: Any = map(self.origin, rows.tolist())
        else:
            starts, which = np.unique(offsets[offsets.searchsorted(rows, "right") - 1], False, True)
            files, firsts = zip(*map(self.origin, starts.tolist()), strict=True)
            rows = rows + (np.array(firsts) - starts)[which]
            places = zip(map(files.__getitem__, which.tolist()), rows.tolist(), strict=True)
        return [{"source": name, "file": file or "", "row": row} for file, row in places]


def readers_of(plan: Node) -> list[Reading]:
    return [node for node in plan.walk() if isinstance(node, Reading)]


# It takes a node, an epoch, a name for some of its rows there, and a digest of those.
Witness: TypeAlias = Callable[[Node, int, str, int], None]


class StreamContext(Protocol):
    """What `stream` may ask of the runner."""

    @property
    def epoch(self) -> int: ...

    @property
    def limit(self) -> int:
        """The most rows to ask of a user's code at a time."""

    def open(self, node: Node, cursor: Cursor, epoch: int | None = None) -> Iterator[Chunk]:
        """The outputs of any node, indexed or not, from `cursor` on."""

    @property
    def listener(self) -> Callable[[Cursor], None]:
        """The function that the nearest `listening` downstream was given."""

    def listening(self, listener: Callable[[Cursor], None]) -> StreamContext: ...

    @property
    def witness(self) -> Witness:
        """It raises if another rank or worker that repeats the node has seen other rows."""


class Streaming(Node, Sizing):
    """It can run on inputs that have no positions. The runner does that for one-to-one nodes."""

    def stream(self, context: StreamContext, cursor: Cursor) -> Iterator[Chunk]:
        """The outputs from `cursor` on."""
        raise NotImplementedError


class Merger(Protocol):
    """Makes one new rank's cursor out of those of all the ranks of another job."""

    @property
    def epoch(self) -> int: ...

    def merge(self, node: Node, cursors: Sequence[Cursor]) -> Cursor: ...

    def merge_rounds(
        self, node: Node, cursors: Sequence[Cursor], owed: Sequence[Sequence[int]], epoch: int
    ) -> Cursor:
        """`merge` in another `epoch`, before which each rank has yet to finish those `owed`."""

    def note_frontier(self, node: Node, position: int) -> None:
        """No old rank has gone past this output of the node."""


ENDED = object()  # in the place of the cursor of a rank that has finished the epoch


class Resizable(Streaming):
    """Its cursor holds its inputs' cursors, and all ranks' can be merged for another world size."""

    in_rounds: ClassVar[bool] = False  # it merges by `merge_rounds`

    @property
    def data_inputs(self) -> Sequence[Node]:
        """Those that the ranks must split."""
        return self.inputs

    def input_cursors(self, cursor: Cursor) -> Sequence[Cursor]:
        return [cursor[1]]

    def merge_cursors(self, cursors: Sequence[Cursor], merger: Merger) -> Cursor:
        raise NotImplementedError


class Pairing(Streaming):
    """Output i is made of output i of each input. Its cursor lists theirs."""


class RowStage(Applying):
    """Output i is made from input i alone."""


@stage
class Batching(Node):
    """It gives lists of `rows` rows. With `divided`, that is still for all ranks together."""

    rows: int
    drop_last: bool
    divided: bool = False


class Evening(Node):
    """It can regroup its rows so that the ranks get equally many outputs."""

    def shared_by(self, ranks: int) -> Node:
        """The node with a multiple of `ranks` outputs."""
        raise NotImplementedError


class Reach(NamedTuple):
    """How far a saved pass had come in a node's outputs."""

    epoch: int
    position: int | None  # that no rank has passed, if that is known; ENDLESS puts changes off
    replayed: bool  # a later stage will ask again for outputs that it had before the save
    obstacle: str | None  # why the outputs that were used may not be all those before the position


class Remembering(Node):
    """Its state is more than a position. It answers for all that lies upstream of it."""

    def fixed_order(self) -> str:
        """The part of its fingerprint that cannot change at a resume."""
        raise NotImplementedError

    @property
    def shuffles(self) -> int:
        """The shuffles that it counts as having upstream, whatever changes there."""
        raise NotImplementedError

    def content(self) -> Any:
        """What stands for its history in the names of caches."""
        raise NotImplementedError

    def save_history(self) -> Any:
        """As JSON."""
        raise NotImplementedError

    def restore_history(self, saved: Any, reach: Reach) -> Node:
        """The node that goes on."""
        raise NotImplementedError
