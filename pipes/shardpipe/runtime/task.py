"""Tasks: a plan with positions filled in. Locating is done in bulk, and applying in slices."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple, final

import numpy as np
import torch
from torch import Tensor

from shardpipe.block import Block, Ints, Objects, join
from shardpipe.errors import Interrupted
from shardpipe.index.hashing import combine, extend
from shardpipe.node import At, Node
from shardpipe.stages.running import Prefetch


class Failure(NamedTuple):
    error: Exception
    stage: str
    place: str  # empty if only the stream that the rows came from knows


class Outcome(NamedTuple):
    block: Block  # after a failure, the outputs before it
    weight: int = 0  # bytes in the largest block on the way
    failure: Failure | None = None


class Task(ABC):
    """The making of `count` consecutive outputs."""

    __slots__ = ()
    count: int

    @abstractmethod
    def run(self) -> Outcome: ...

    @abstractmethod
    def cut(self, start: int, stop: int) -> Task: ...

    @abstractmethod
    def where(self, row: int) -> str: ...

    def launched(self, submit: Callable[[Node, Task], Task]) -> Task:
        """The same task, with what lies upstream of each `prefetch` handed to `submit`."""
        return self

    def announce(self) -> None:  # noqa: B027
        """Tell the sources that this process will read which rows are coming."""


@final
@dataclass(slots=True)
class Given(Task):
    """Outputs that are already there."""

    block: Block
    count: int

    def run(self) -> Outcome:
        return Outcome(self.block)

    def cut(self, start: int, stop: int) -> Task:
        return Given(self.block.cut(start, stop), stop - start)

    def where(self, row: int) -> str:
        return ""


_NOTHING = Given(Objects([]), 0)


@final
@dataclass(slots=True)
class Pending(Task):
    """A task that a pool is running in pieces."""

    task: Task
    pieces: list[Future[Outcome]]
    count: int

    def run(self) -> Outcome:
        outcomes = []
        for piece in self.pieces:
            outcomes.append(piece.result())
            if outcomes[-1].failure:
                break
        blocks, weights, failures = zip(*outcomes, strict=True)
        return Outcome(join(blocks), max(weights), failures[-1])

    def cut(self, start: int, stop: int) -> Task:
        return self if stop - start == self.count else _Part(self, start, stop - start)

    def where(self, row: int) -> str:
        return self.task.where(row)


@final
@dataclass(slots=True)
class _Part(Task):
    whole: Task
    start: int
    count: int

    def run(self) -> Outcome:
        block, weight, failure = self.whole.run()
        start, stop = (min(row, len(block)) for row in (self.start, self.start + self.count))
        return Outcome(
            block.cut(start, stop), weight, failure if stop - start < self.count else None
        )

    def cut(self, start: int, stop: int) -> Task:
        return _Part(self.whole, self.start + start, stop - start)

    def where(self, row: int) -> str:
        return self.whole.where(self.start + row)


@final
@dataclass(slots=True)
class Step(Task):
    """One node's `apply`, and the tasks of its inputs. It is the `Work` that the node sees."""

    node: Node
    count: int
    inputs: Sequence[Task]
    offsets: Sequence[Ints | None]
    at: Any = None
    keys: Any = None

    def cut(self, start: int, stop: int) -> Step:
        if stop - start == self.count:
            return self
        inputs: list[Task] = []
        offsets: list[Ints | None] = []
        for task, bounds in zip(self.inputs, self.offsets, strict=True):
            low, high = (start, stop) if bounds is None else (int(bounds[start]), int(bounds[stop]))
            inputs.append(task.cut(low, high) if high > low else _NOTHING)
            offsets.append(None if bounds is None else bounds[start : stop + 1] - low)
        at = self.at and self.at.select(slice(start, stop))
        keys = None if self.keys is None else self.keys[start:stop]
        return Step(self.node, stop - start, inputs, offsets, at, keys)

    def run(self) -> Outcome:
        blocks, weight, failure, count = [], 0, None, self.count
        for task, bounds in zip(self.inputs, self.offsets, strict=True):
            block, upstream, failed = task.run()
            blocks.append(block)
            weight = max(weight, upstream)
            if failed:
                done = len(block) if bounds is None else _owner(bounds, len(block))
                if done < count:
                    count, failure = done, failed
        if not count:
            return Outcome(_NOTHING.block, weight, failure)
        work = self.cut(0, count)
        if failure:
            blocks = [b.cut(0, task.count) for b, task in zip(blocks, work.inputs, strict=True)]
        try:
            block = self.node.apply(blocks, work)
        except Interrupted as stop:
            return Outcome(stop.done, weight, self._failure(stop.cause, len(stop.done)))
        except Exception as error:
            return Outcome(_NOTHING.block, weight, self._failure(error, 0))
        if not self.node.keeps_order or self.node.one_to_one:
            weight = max(weight, block.nbytes())
        return Outcome(block, weight, failure)

    def _failure(self, error: Exception, row: int) -> Failure:
        if isinstance(error, StopIteration):  # it would end the user's loop
            error = RuntimeError("the function raised StopIteration")
        return Failure(error, f"{self.node!r} at {self.node.site}", self.where(row))

    def where(self, row: int) -> str:
        if not self.inputs:
            return self.node.where(int(self.at.positions[row]))
        places = []
        for task, bounds in zip(self.inputs, self.offsets, strict=True):
            low, high = (row, row + 1) if bounds is None else map(int, bounds[row : row + 2])
            if high > low:
                places.append("the batch from " * (high > low + 1) + task.where(low))
        return " and ".join(places)

    def announce(self) -> None:
        if not self.inputs:
            self.node.expect(self.at)
        elif not (isinstance(self.node, Prefetch) and self.node.processes):
            for task in self.inputs:
                task.announce()

    def launched(self, submit: Callable[[Node, Task], Task]) -> Task:
        inputs = [task.launched(submit) for task in self.inputs]
        if isinstance(self.node, Prefetch):
            return submit(self.node, inputs[0])
        return Step(self.node, self.count, inputs, self.offsets, self.at, self.keys)


def _owner(offsets: Ints, row: int) -> int:
    return int(offsets.searchsorted(row, "right")) - 1


def locate(node: Node, at: At) -> Task:
    """The task that makes these outputs of an indexed node."""
    if not len(at.positions):
        return _NOTHING
    given = at
    if node.device:
        at = at.to(node.device)
    pulls = node.locate(at)
    inputs = [locate(source, pull.at) for source, pull in zip(node.inputs, pulls, strict=True)]
    if type(node).apply is Node.apply and not isinstance(node, Prefetch):
        return inputs[0]
    keys = None if node.key is None else extend(node.key, row_keys(node, given))
    own = at if node.reads_positions or not inputs else None
    return Step(node, len(at.positions), inputs, [pull.offsets for pull in pulls], own, keys)


def over(node: Node, task: Task, keys: Callable[[], Tensor]) -> Step:
    """The task of a one-to-one node whose input has no positions."""
    own = None if node.key is None else extend(node.key, keys())
    return Step(node, task.count, [task], [None], None, own)


def row_keys(node: Node, at: At) -> Tensor:
    """A hash of each output's epoch and place in the order that the ranks share."""
    if not node.keeps_order:
        return torch.as_tensor(combine(at.epoch, node.salt, at.positions))
    keys = torch.empty_like(at.positions)
    for source, (own, offsets) in zip(node.inputs, node.locate(at), strict=True):
        if offsets is None:
            return row_keys(source, own)
        made = np.flatnonzero(np.diff(offsets))  # a group has the place of its first member
        keys[made] = row_keys(source, own.select(torch.from_numpy(offsets[made])))
    return keys
