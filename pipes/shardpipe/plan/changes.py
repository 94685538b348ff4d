"""What a stage must tell so that a resume can change a batch size, a pack length or a weight."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple, TypeAlias

from shardpipe.core.chunk import Cursor
from shardpipe.core.errors import integer
from shardpipe.core.node import Node, skip_maps
from shardpipe.core.protocols import Batching

# These are lists of pairs, as JSON holds them.
Ramp: TypeAlias = list[list[int]]  # a first position, and the global batch size from there on
Ramps: TypeAlias = list[list[Any]]  # the position of a resume, and the ramp that it brought
Lengths: TypeAlias = list[list[int]]  # a position, and the pack length that held up to there


def parse_schedule(values: Mapping[Any, Any], name: str) -> list[list[Any]]:
    """Pairs of a first position and a value, in order. JSON and TOML make a position text."""
    starts = (int(key) if isinstance(key, str) and key.isdecimal() else key for key in values)
    checked = [integer(start, f"a position in {name}'s schedule", 0) for start in starts]
    if min(checked, default=None) != 0 or len(set(checked)) < len(checked):
        raise ValueError(
            f"{name}'s schedule must begin at position 0, and name each once; got {list(values)}"
        )
    return [list(pair) for pair in sorted(zip(checked, values.values(), strict=True))]


class Holding(Node):
    """Its cursor tells how far its one input has come."""

    def split_cursor(self, cursor: Cursor) -> tuple[Cursor, int]:
        """The input's cursor, and how many rows from there on a resume must find unchanged."""
        return cursor[1], 0


class Phase(NamedTuple):
    """A run of steps with one global batch size."""

    step: int
    position: int
    size: int


class Ramping(Batching):
    """Its size may differ from one part of a run to another."""

    @property
    def ramps(self) -> Ramps:
        raise NotImplementedError

    def with_ramps(self, ramps: Ramps) -> Node:
        raise NotImplementedError


def phases_of(ramps: Ramps) -> list[Phase]:
    """A ramp's size holds from the first step that starts at its position or later."""
    phases: list[Phase] = []
    for (position, ramp), later in zip_longest(ramps, ramps[1:]):
        while not later or position < later[0]:
            step, start, size = phases[-1] if phases else (0, 0, 1)
            step -= (start - position) // size
            size = next(size for start, size in reversed(ramp) if start <= position)
            phases.append(Phase(step, position, size))
            if (border := next((start for start, _ in ramp if start > position), None)) is None:
                break
            position -= (position - border) // size * size
    return phases


class Cutting(Node):
    """It makes packs of one length."""

    @property
    def pack_length(self) -> int:
        raise NotImplementedError

    @property
    def splits(self) -> bool:
        """Whether it takes the tokens in one order, whatever that length is."""
        raise NotImplementedError

    def parse_length(self, fingerprint: str) -> int | None:
        """The length in a fingerprint that differs from its own in nothing else."""
        raise NotImplementedError

    def recut(self, order: Node, lengths: Lengths, epoch: int) -> Node:
        """The indexed `order`, which is made of its packs, as it is in a run that had `lengths`."""
        raise NotImplementedError


def chain_of(node: Node) -> list[Node]:
    """This node and those upstream of it, as far as a source or a meeting of pipes."""
    return [node, *chain_of(node.input)] if len(node.inputs) == 1 else [node]


def skip_prefixes(node: Node) -> Node:
    """`skip_maps`, which also passes stages that only end their input early."""
    return skip_prefixes(node.input) if node.traits.one_to_one or node.traits.prefix else node


def find_cutting(plan: Node) -> Cutting | None:
    return next((node for node in chain_of(plan) if isinstance(node, Cutting)), None)


def find_old_length(plan: Node, saved: Sequence[str], now: Sequence[str]) -> int | None:
    """The saved length of the plan's last pack, if the two orders differ in that alone."""
    differing = [pair for pair in zip_longest(saved, now, fillvalue="") if pair[0] != pair[1]]
    pack = find_cutting(plan)
    if pack and len(differing) == 1 and differing[0][1] == pack.fingerprint():
        return pack.parse_length(differing[0][0])
    return None


def check_recut(plan: Node, length: int, obstacle: str | None) -> None:
    """Raise unless the plan's last pack can go on at the next token from packs of `length`."""
    pack, chain = find_cutting(plan), chain_of(plan)
    assert pack
    if not pack.splits:
        obstacle = 'only method="concat" can'
    elif pack.info.indexed and not plan.info.indexed:
        obstacle = "a streamed stage follows it"
    elif not pack.info.indexed:
        holding = (node for node in chain[: chain.index(pack)] if node.traits.replays)
        obstacle = next((f"{node!r} holds some of the old packs" for node in holding), obstacle)
    if obstacle:
        raise ValueError(
            f"the state has packs of {length} tokens, and {pack!r} at {pack.site} cannot go on at "
            f"the next token: {obstacle}. Resume with the length {length}"
        )


def end_lengths(lengths: Lengths, position: int, length: int | None) -> Lengths:
    """The history of a run that changes at `position`, where packs of any `length` given end.

    After a seek it may hold later changes, of which the first then takes place here.
    """
    length = next((own for until, own in lengths if until >= position), length)
    earlier = [entry for entry in lengths if entry[0] < position]
    return [*earlier, [position, length]] if length and position else earlier


def shared_order(plan: Node) -> Node:
    """The node in whose outputs an indexed plan's position is counted."""
    while (plan := skip_maps(plan)).info.regrouped and plan.info.extent == plan.input.info.extent:
        plan = plan.input
    return plan
