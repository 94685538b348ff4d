"""A plan is a tree of frozen nodes, and the runner owns all recursion.

A bare `Node` passes its input on. It does more by taking on the protocols in `protocols.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, dataclass_transform

from shardpipe.core.errors import call_site
from shardpipe.core.info import PlanInfo, derive_info
from shardpipe.core.lazy import cached_property

C = TypeVar("C", bound=type)
# The metadata of a field that shapes no output, and so is left out of fingerprints.
INCIDENTAL = {"fingerprint": False}


@dataclass(frozen=True)
class Traits:
    """What the runner may assume of a node.

    A "map" makes output i from input i alone. A "select" gives some of its inputs as they are.
    A "batch" gives lists of them, and a "group" one row made of several. An "expand" gives
    several outputs for an input.
    """

    kind: Literal["source", "map", "select", "batch", "group", "expand"]
    cost: Literal["python", "nogil", "device"] = "nogil"  # "python" runs a user's code
    keeps_order: bool = False  # outputs come in the order of the inputs that make them
    streams: bool = False  # outputs cannot be found by position
    arithmetic: bool = False  # `locate` works on any device, and reads no value
    random: bool = False  # outputs differ between epochs
    repeats: bool = False  # it goes through its input more than once
    prefix: bool = False  # it only ends its input early
    divisible: bool = False  # run apart on the parts of its input, it still uses each row once
    shares_cursor: bool = False  # in a stream, its cursors are its input's
    replays: bool = False  # in a stream, a resume reads some used rows of its input again
    leaves_holes: bool = False  # it leaves rows out, which only an indexed plan can keep places for
    transparent: bool = False  # it changes how a plan runs, and never what it gives
    regroups: bool | None = None  # see `PlanInfo.regrouped`; None leaves it to the input

    @cached_property
    def one_to_one(self) -> bool:
        return self.kind == "map"

    @cached_property
    def calls_user(self) -> bool:
        return self.cost == "python"

    def but(self, **changes: Any) -> Traits:
        return replace(self, **changes)


MAP = Traits("map", keeps_order=True, shares_cursor=True)
TRANSPARENT = MAP.but(transparent=True)


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(field,))
def stage(cls: C) -> C:
    """Declare a node class."""
    return dataclass(frozen=True, eq=False, repr=False)(cls)  # type: ignore[return-value]


@stage
class Node:
    """One step of a plan. Check arguments in `__post_init__`, which runs again on every copy."""

    inputs: tuple[Node, ...] = field(metadata=INCIDENTAL)
    site: str = field(default_factory=call_site, kw_only=True, metadata=INCIDENTAL)
    # Whether several pipes run it, and must agree.
    forked: bool = field(default=False, kw_only=True, metadata=INCIDENTAL)

    if TYPE_CHECKING:  # a subclass sets a constant, or a property where its fields decide

        @property
        def traits(self) -> Traits: ...
    else:
        traits = MAP

    @cached_property
    def info(self) -> PlanInfo:
        """What follows from the plan up to here."""
        return self.derive(derive_info(self))

    def derive(self, info: PlanInfo) -> PlanInfo:
        """Correct what its traits and its inputs alone would say of it."""
        return info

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

    def describe(self) -> str:
        """The call that made it, for `explain` and errors. The names of caches depend on it."""
        return self.fingerprint() or f"{type(self).__name__.lower()}()"

    def fingerprint(self) -> str | None:
        """What it adds to the data or the order. A state fits the plans that agree on these."""
        return None

    def notes(self, ranks: int) -> list[str]:
        """Lines for `explain`, such as "read: 1.1 rows decoded for each used"."""
        return []

    def __repr__(self) -> str:
        return self.describe()


class Transient(dict[Any, Any]):
    """What one process keeps. A pickle holds none of it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Transient, ()


def rewrite(node: Node, change: Callable[[Node], Node]) -> Node:
    """A copy of the plan with `change` applied to each node, sources first."""
    return change(node.on(*(rewrite(source, change) for source in node.inputs)))


def copy_plan(node: Node) -> Node:
    """The plan for a pass of its own. A source keeps track of what one pass is about to read."""
    return rewrite(node, lambda own: own)


def convert_node(node: Node, kind: type[Node], **changes: Any) -> Node:
    """The node as one of a subclass."""
    return kind(**{own.name: getattr(node, own.name) for own in fields(node)} | changes)


def skip_maps(node: Node) -> Node:
    """The nearest node, from this one up, that is not one-to-one."""
    while node.traits.one_to_one:
        node = node.input
    return node


def format_call(name: str, *args: Any, **options: Any) -> str:
    """A call as text, without the options that are None or False."""
    named = (f"{k}={v!r}" for k, v in options.items() if v is not None and v is not False)
    return f"{name}({', '.join([*map(str, args), *named])})"
