"""From a command's TARGET to the Pipe of any rank."""

from __future__ import annotations

import inspect
import json
import os
import pkgutil
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from importlib.util import module_from_spec, spec_from_file_location
from operator import attrgetter
from types import ModuleType
from typing import Any

import click

from shardpipe.core.lazy import cached_property
from shardpipe.core.node import Node, rewrite
from shardpipe.execution.ranks.simulate import on_rank, simulate_rank
from shardpipe.pipe import Pipe
from shardpipe.plan.bind import Binding
from shardpipe.plan.sharding import ShardSpec, share_of
from shardpipe.plan.topology import find_ranks
from shardpipe.readers.recipe import from_config, is_recipe
from shardpipe.tools.cli.columns import Kept

_CODE = re.compile(r"(.+\.py|[\w.]+):([\w.]+)")


def named_values(flag: str, given: tuple[str, ...]) -> dict[str, Any]:
    values = {}
    for name, equals, value in (each.partition("=") for each in given):
        if not equals:
            raise click.UsageError(f"{flag} takes NAME=VALUE, got {name!r}")
        try:
            values[name] = json.loads(value)
        except ValueError:
            values[name] = value
    return values


def replanned(pipe: Pipe[Any], plan: Node) -> Pipe[Any]:
    """A Pipe of `plan` that starts where `pipe` would."""
    new: Pipe[Any] = Pipe(plan)
    new._session.epochs.put(pipe._session.epochs.peek())
    return new


def extended(pipe: Pipe[Any], longer: Pipe[Any]) -> Pipe[Any]:
    """`longer`, with the stages that `pipe` lacks said to be built at the command line."""
    own = {node.site for node in pipe._node.walk()}
    return replanned(longer, rewrite(longer._node, lambda n: n if n.site in own else _ours(n)))


def _ours(node: Node) -> Node:
    return replace(node, site="the command line")


@dataclass
class Target:
    text: str
    columns: tuple[str, ...]
    shuffle: int | None
    batch_size: int | None
    length: int | None
    dtype: str | None
    options: tuple[str, ...]
    world_size: int | None = None
    rank: int | None = None
    epoch: int | None = None
    _built: dict[Any, Pipe[Any]] = field(default_factory=dict)

    @property
    def share(self) -> ShardSpec | None:
        if self.world_size is not None:
            return share_of(self.world_size, self.rank or 0, "--world-size", "--rank")
        if self.rank is not None:
            raise click.UsageError("--rank needs --world-size")
        return None

    def pipe(self, share: ShardSpec | None) -> Pipe[Any]:
        """With no `share`, a script's pipe finds its own rank, and a data path is read whole."""
        pipe = self.unplaced(share)
        if share is None:
            return pipe
        placed = replanned(pipe, on_rank(pipe._node, share))
        Binding(placed._node, simulate_rank(share), None)  # refuses a pipe that has no filter
        return placed

    def unplaced(self, share: ShardSpec | None) -> Pipe[Any]:
        """The pipe as this rank's process would build it, with the options' stages added."""
        pipe = given = self._called(share) if self._is_code else self._data
        if self.shuffle is not None:
            pipe = pipe.shuffle(seed=self.shuffle)
        if not self._is_code:
            # Only batches can even the ranks' steps.
            uneven: Any = "allow" if (self.batch_size or 1) == 1 else None
            pipe = pipe.sharding_filter(uneven=uneven) if share else pipe.unsharded()
        if self._names and self._is_code:
            pipe = replanned(pipe, Kept((pipe._node,), self._names))
        return extended(given, pipe.batch(self.batch_size) if self.batch_size else pipe)

    def with_index(self, url: str) -> Target:
        """A script gives its reader the index itself."""
        option = () if self._is_code else (f"index={json.dumps(url)}",)
        return replace(self, options=self.options + option)

    def ranks(self) -> list[ShardSpec]:
        """All the job's; by default as many as the pipe itself says."""
        total = self.world_size or self.pipe(None)._session.bound().info.ranks
        return [ShardSpec(total, id) for id in range(total)]

    def find_epoch(self, share: ShardSpec) -> int:
        """By default the one that the script has set."""
        if self.epoch is not None:
            return self.epoch
        return self.unplaced(share)._session.epochs.peek().epoch

    @cached_property
    def _is_code(self) -> bool:
        named = _CODE.fullmatch(self.text) and not os.path.exists(self.text)
        return bool(named) or is_recipe(self.text)

    @cached_property
    def _names(self) -> tuple[str, ...]:
        return tuple(name for names in self.columns for name in names.split(","))

    @cached_property
    def _reading(self) -> dict[str, Any]:
        given = {"length": self.length, "dtype": self.dtype}
        options = {name: value for name, value in given.items() if value is not None}
        return options | named_values("--option", self.options)

    @cached_property
    def _data(self) -> Pipe[Any]:
        from shardpipe.readers.suffix import read

        if self.text.endswith(".py"):
            raise ValueError(f"name the Pipe in that file, as in {self.text}:pipe")
        columns: dict[str, Any] = {"columns": self._names} if self._names else {}
        try:
            return Pipe(rewrite(read(self.text, **self._reading, **columns)._node, _ours))
        except TypeError as error:
            if "'length'" in str(error) and self.length is None:
                error.add_note("(pass --length)")
            raise

    @cached_property
    def _found(self) -> Any:
        if self._reading:
            raise click.UsageError("--length, --dtype and --option are for a data path")
        if is_recipe(self.text):
            sys.path.insert(0, os.getcwd())
            return from_config(self.text)
        place, _, name = self.text.rpartition(":")
        sys.argv[1:] = []  # a script that parses its arguments must not see these
        with _explained():
            if place.endswith(".py"):
                return attrgetter(name)(_import_file(place))
            sys.path.insert(0, os.getcwd())
            return pkgutil.resolve_name(self.text)

    def _called(self, share: ShardSpec | None) -> Pipe[Any]:
        found = self._found
        if callable(found):
            total, id = share or find_ranks().share
            taken = inspect.signature(found).parameters
            given = {k: v for k, v in {"rank": id, "world_size": total}.items() if k in taken}
            # Two calls show whether it builds the same pipe each time. A stream may be used up.
            key = id if "rank" in given else min(id, 1), total
            if key not in self._built or not self._built[key]._node.info.indexed:
                with _explained():
                    self._built = {key: self._checked(found(**given))}
            return self._built[key]
        return self._checked(found)

    def _checked(self, pipe: Any) -> Pipe[Any]:
        if not isinstance(pipe, Pipe):
            raise TypeError(f"{self.text} gives a {type(pipe).__name__}, not a Pipe")
        return pipe


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        frames = traceback.walk_tb(error.__traceback__)
        modules = [frame.f_globals.get("__name__", "") for frame, _ in frames]
        if any(name.startswith("torch.distributed") for name in modules):
            error.add_note(
                "(there is no process group here: build the pipe in a function that needs none, "
                "such as make(mesh=None), name that, and pass --world-size and --rank)"
            )
        raise


def _import_file(path: str) -> ModuleType:
    """Import it as its neighbours would, so that its pipe's functions pickle."""
    folder, file = os.path.split(os.path.abspath(path))
    name = file.removesuffix(".py")
    spec = spec_from_file_location(f"{name}_target" if name in sys.modules else name, path)
    assert spec is not None and spec.loader is not None
    sys.path.insert(0, folder)
    sys.modules[spec.name] = module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
