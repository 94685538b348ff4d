"""Tasks: a plan with positions filled in, which can be cut into slices and run."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import compress
from typing import Any, NamedTuple, final

import numpy as np
import torch
from torch import Tensor

from shardpipe.core.block import Block, Ints, Objects, offsets_of
from shardpipe.core.blocks.holes import Holed, join_holed
from shardpipe.core.errors import Interrupted, Where
from shardpipe.core.faults import is_store_fault
from shardpipe.core.protocols import Applying, Reading
from shardpipe.core.seeds import DrawError, drawing_nothing
from shardpipe.execution.cores import single_threaded
from shardpipe.plan.directives import ErrorBudget, Prefetch


class Failure(NamedTuple):
    error: Exception
    stage: str
    place: str  # empty if only the stream that the rows came from knows
    spent: str = ""  # why no `skip_errors` may skip it: one is past its limit, or the row is good


class Skip(NamedTuple):
    """A failure, and the `skip_errors` that passed over it."""

    budget: ErrorBudget
    failure: Failure


class Outcome(NamedTuple):
    block: Block  # after a failure, the outputs before it
    weight: int = 0  # bytes in the largest block on the way
    failure: Failure | None = None
    read: int = 0  # bytes in the rows that sources gave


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

    def origins(self) -> list[dict[str, Any]]:
        return [dict(getattr(self.where(row), "origin", {})) for row in range(self.count)]

    def parts(self) -> Iterable[Task]:
        """The tasks whose outputs it needs."""
        return ()

    def rebuilt(self, change: Callable[[Task], Task]) -> Task:
        """The same task, with `change` applied to each of its `parts`."""
        return self

    def announce(self) -> None:
        """Tell the sources that this process will read which rows are coming."""
        for task in self.parts():
            task.announce()


@final
@dataclass(slots=True)
class Given(Task):
    """Outputs that are already there."""

    block: Block
    count: int
    places: list[str] | None = None

    def run(self) -> Outcome:
        return Outcome(self.block)

    def cut(self, start: int, stop: int) -> Task:
        return Given(
            self.block.cut(start, stop), stop - start, self.places and self.places[start:stop]
        )

    def where(self, row: int) -> str:
        return self.places[row] if self.places else ""


NOTHING = Given(Objects([]), 0)


@final
@dataclass(slots=True)
class Pending(Task):
    """A task that a pool is running in pieces."""

    task: Task
    pieces: list[Future[Outcome]]
    count: int
    wait: Callable[[Any], Outcome]  # for one of the pieces

    def run(self) -> Outcome:
        outcomes = []
        for piece in self.pieces:
            outcomes.append(self.wait(piece))
            if outcomes[-1].failure:
                break
        blocks, weights, failures, read = zip(*outcomes, strict=True)
        return Outcome(join_holed(blocks), max(weights), failures[-1], sum(read))

    def cut(self, start: int, stop: int) -> Task:
        return self if stop - start == self.count else _Part(self, start, stop - start)

    def where(self, row: int) -> str:
        return self.task.where(row)

    def origins(self) -> list[dict[str, Any]]:
        return self.task.origins()


@final
@dataclass(slots=True)
class _Part(Task):
    whole: Task
    start: int
    count: int

    def run(self) -> Outcome:
        block, weight, failure, _ = self.whole.run()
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
    """One node's `apply`, and the tasks of its inputs. It is the `Context` that the node sees."""

    node: Applying
    count: int
    inputs: Sequence[Task]
    offsets: Sequence[Ints | None]
    at: Any = None
    keys: Any = None
    fused: int = 0  # `inputs` are those of the node this far upstream
    part_of: tuple[Step, Ints] | None = None  # with holes left out: the whole, and its rows here

    def cut(self, start: int, stop: int) -> Step:
        if stop - start == self.count:
            return self
        part = self._select(slice(start, stop), stop - start)
        spans, part.offsets = self._spans(start, stop)
        pairs = zip(self.inputs, spans, strict=True)
        part.inputs = [
            task.cut(low, high) if high > low else NOTHING for task, (low, high) in pairs
        ]
        return part

    def _select(self, rows: slice | Tensor, count: int) -> Step:
        """With the positions and keys of these outputs alone."""
        at, keys = self.at and self.at.select(rows), None if self.keys is None else self.keys[rows]
        return Step(self.node, count, self.inputs, self.offsets, at, keys, self.fused)

    def _spans(self, start: int, stop: int) -> tuple[list[tuple[int, int]], Sequence[Ints | None]]:
        """The rows of each input that make these outputs, and the offsets within those."""
        spans, offsets = [], []
        for bounds in self.offsets:
            low, high = (start, stop) if bounds is None else (int(bounds[start]), int(bounds[stop]))
            spans.append((low, high))
            offsets.append(None if bounds is None else bounds[start : stop + 1] - low)
        return spans, offsets

    def run(self) -> Outcome:
        blocks, weight, failure, count, read = [], 0, None, self.count, 0
        for task, bounds in zip(self.inputs, self.offsets, strict=True):
            block, upstream, failed, nbytes = task.run()
            blocks.append(block)
            weight, read = max(weight, upstream), read + nbytes
            if failed:
                done = len(block) if bounds is None else _owner(bounds, len(block))
                if done < count:
                    count, failure = done, failed
        if not count:
            return Outcome(NOTHING.block, weight, failure, read)
        work = self.cut(0, count)
        if failure:
            blocks = [b.cut(0, task.count) for b, task in zip(blocks, work.inputs, strict=True)]
        holed = Holed in map(type, blocks)
        threaded = torch.get_num_threads() > 1 and self.node.movable
        with single_threaded() if threaded else nullcontext():
            block, failed = work._apply_around(blocks) if holed else work._apply(blocks)
        if self.node.weighed:
            weight = max(weight, self.node.weight(block))
        return Outcome(block, weight, failed or failure, read if self.inputs else block.nbytes())

    def _apply(self, blocks: Sequence[Block]) -> tuple[Block, Failure | None]:
        try:
            if self.node.forked:
                with drawing_nothing():
                    return self.node.apply(blocks, self), None
            return self.node.apply(blocks, self), None
        except Interrupted as stop:
            return stop.done, self._failure(stop.cause, len(stop.done), stop.fused)
        except Exception as error:
            failure = self._failure(error, 0)
        if self.count == 1 or failure.spent:
            return NOTHING.block, failure
        # The node only says that some row is bad, so the halves are tried to find which.
        middle = self.count // 2
        first, failed = self._apply_to(blocks, 0, middle)
        if failed:
            return first, failed
        second, failed = self._apply_to(blocks, middle, self.count)
        return join_holed([first, second]), failed

    def _apply_to(
        self, blocks: Sequence[Block], start: int, stop: int
    ) -> tuple[Block, Failure | None]:
        spans, offsets = self._spans(start, stop)
        part = self._select(slice(start, stop), stop - start)
        part.offsets, part.part_of = offsets, (self, np.arange(start, stop))
        return part._apply([block.cut(*span) for block, span in zip(blocks, spans, strict=True)])

    def _apply_around(self, blocks: Sequence[Block]) -> tuple[Block, Failure | None]:
        """Apply to the rows that are there. An output with nothing to be made of is a hole."""
        holed = list(map(Holed.of, blocks))
        bounds = [np.arange(self.count + 1) if own is None else own for own in self.offsets]
        there = [np.diff(offsets_of(b.present)[own]) for b, own in zip(holed, bounds, strict=True)]
        whole = np.all([n == np.diff(own) for n, own in zip(there, bounds, strict=True)], axis=0)
        present = np.any(there, axis=0) if self.node.allows_gaps else whole
        skipped: list[tuple[Skip, ...]] = [()] * self.count
        values = []
        for block, own in zip(holed, bounds, strict=True):
            owners = np.repeat(np.arange(self.count), np.diff(own))
            for row in compress(range(len(block)), block.skipped):
                skipped[owners[row]] += block.skipped[row]
            values.append(block.values.take(np.flatnonzero(present[owners[block.present]])))
        rows = np.flatnonzero(present)
        if not len(rows):
            return Holed(NOTHING.block, present, skipped), None
        work = self._select(torch.from_numpy(rows), len(rows))
        work.part_of = self, rows
        work.offsets = [
            None if own is None else offsets_of(n[rows])
            for n, own in zip(there, self.offsets, strict=True)
        ]
        made, failure = work._apply(values)
        count = int(rows[len(made)]) if failure else self.count
        return Holed(made, present[:count], skipped[:count]), failure

    def _failure(self, error: Exception, row: int, fused: int = 0) -> Failure:
        if isinstance(error, StopIteration):  # it would end the user's loop
            error = RuntimeError("the function raised StopIteration")
        node: Any = self.node
        for _ in range(fused):
            node = node.input
        good = is_store_fault(error) or isinstance(error, DrawError)
        spent = "; the row is not at fault, so it is not skipped" * good
        return Failure(error, f"{node!r} at {node.site}", self.where(row), spent)

    def where(self, row: int) -> str:
        if self.part_of:
            return self.part_of[0].where(int(self.part_of[1][row]))
        if isinstance(self.node, Reading):
            position = int(self.at.positions[row])
            return Where.of(self.node.where(position), self.node.name, *self.node.origin(position))
        texts, places = [], []
        for task, bounds in zip(self.inputs, self.offsets, strict=True):
            low, high = (row, row + 1) if bounds is None else map(int, bounds[row : row + 2])
            if high > low:
                places.append(task.where(low))
                texts.append("the batch from " * (high > low + 1) + places[-1])
        if not places and self.node.reads_positions:  # it had the row already
            return self.node.where_at(self.at.select(slice(row, row + 1)))
        return Where.like(" and ".join(texts), places[0]) if any(places) else ""

    def origins(self) -> list[dict[str, Any]]:
        if isinstance(self.node, Reading):
            return self.node.origins(self.at.positions)
        if self.node.traits.one_to_one and not self.part_of and not self.node.reads_positions:
            return self.inputs[0].origins()
        return Task.origins(self)

    def announce(self) -> None:
        if isinstance(self.node, Reading):
            self.node.expect(self.at)
        Task.announce(self)

    def parts(self) -> Iterable[Task]:
        return self.inputs

    def rebuilt(self, change: Callable[[Task], Task]) -> Task:
        inputs = list(map(change, self.inputs))
        return Step(self.node, self.count, inputs, self.offsets, self.at, self.keys, self.fused)


@final
@dataclass(slots=True)
class Handoff(Task):
    """A task that a `prefetch` may give to its pool."""

    node: Prefetch
    count: int
    task: Task

    def run(self) -> Outcome:
        return self.task.run()

    def cut(self, start: int, stop: int) -> Task:
        return Handoff(self.node, stop - start, self.task.cut(start, stop))

    def where(self, row: int) -> str:
        return self.task.where(row)

    def origins(self) -> list[dict[str, Any]]:
        return self.task.origins()

    def announce(self) -> None:
        if not self.node.processes:
            self.task.announce()

    def rebuilt(self, change: Callable[[Task], Task]) -> Task:
        return Handoff(self.node, self.count, change(self.task))


def _owner(offsets: Ints, row: int) -> int:
    return int(offsets.searchsorted(row, "right")) - 1
