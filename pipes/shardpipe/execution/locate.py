"""From a plan and positions to a task."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import final

import numpy as np
import torch
from torch import Tensor

from shardpipe.core.block import Block, Ints, Objects, part_order
from shardpipe.core.blocks.holes import Holed, join_holed
from shardpipe.core.errors import Where
from shardpipe.core.node import Node
from shardpipe.core.protocols import Applying, Choice, Positions, requests_of
from shardpipe.execution.task import NOTHING, Handoff, Outcome, Skip, Step, Task
from shardpipe.index.hashing import combine, extend
from shardpipe.plan.directives import ErrorBudget, Prefetch, SkipErrors


@final
@dataclass(slots=True)
class Routed(Task):
    """The outputs of a `Choice`. Its cost goes with the inputs used, however many there are."""

    node: Choice
    count: int
    which: Ints  # (count,): each output's input
    inputs: dict[int, Task]  # those in use, in order

    def run(self) -> Outcome:
        blocks, weights, failures, read = zip(*(task.run() for task in self.parts()), strict=True)
        count, failure = self.count, None
        for number, block, failed in zip(self.inputs, blocks, failures, strict=True):
            if failed and (row := int(np.flatnonzero(self.which == number)[len(block)])) < count:
                count, failure = row, failed
        which = self.which[:count]
        if failure:
            used = (int((which == number).sum()) for number in self.inputs)
            blocks = tuple(block.cut(0, n) for block, n in zip(blocks, used, strict=True))
        block = join_holed(blocks)
        if len(blocks) > 1:
            block = block.take(part_order(which))
        return Outcome(block, sum(weights), failure, sum(read))

    def cut(self, start: int, stop: int) -> Task:
        which = self.which[start:stop]
        counts = np.bincount(which)
        before = np.bincount(self.which[:start], minlength=len(counts)).tolist()
        inputs = {
            number: self.inputs[number].cut(before[number], before[number] + int(counts[number]))
            for number in np.flatnonzero(counts).tolist()
        }
        return Routed(self.node, stop - start, which, inputs)

    def where(self, row: int) -> str:
        number = int(self.which[row])
        place = self.inputs[number].where(int(np.count_nonzero(self.which[:row] == number)))
        return Where.within(place, label) if (label := self.node.labels[number]) else place

    def parts(self) -> Iterable[Task]:
        return self.inputs.values()

    def rebuilt(self, change: Callable[[Task], Task]) -> Task:
        inputs = {number: change(task) for number, task in self.inputs.items()}
        return Routed(self.node, self.count, self.which, inputs)


@final
@dataclass(slots=True)
class SkipErrorsTask(Task):
    """A task that goes on past its failures, and leaves a hole for each."""

    budget: ErrorBudget
    count: int
    task: Task
    begun: Task | None = None  # `task` as a pool is running it; what it leaves is done here

    def run(self) -> Outcome:
        parts: list[Block] = []
        done = weight = failures = read = 0
        while done < self.count:
            task = self.task.cut(done, self.count)
            block, heaviest, failure, nbytes = (task if parts else self.begun or task).run()
            parts.append(block)
            done, weight, read = done + len(block), max(weight, heaviest), read + nbytes
            if not failure:
                continue
            if failure.spent:
                return Outcome(join_holed(parts), weight, failure, read)
            if task.count > 1:  # the fault may pass, or lie with the rows beside it
                block, _, failure, _ = self.task.cut(done, done + 1).run()
            if failure:
                skip = Skip(self.budget, failure)
                block, failures = Holed(Objects([]), np.zeros(1, bool), [(skip,)]), failures + 1
            parts.append(block)
            done += 1
            if failure and failures > self.budget.limit and done < self.count:
                failure = failure._replace(spent=self.budget.spent)
                return Outcome(join_holed(parts), weight, failure, read)
        return Outcome(join_holed(parts), weight, None, read)

    def cut(self, start: int, stop: int) -> Task:
        begun = self.begun and self.begun.cut(start, stop)
        return SkipErrorsTask(self.budget, stop - start, self.task.cut(start, stop), begun)

    def where(self, row: int) -> str:
        return self.task.where(row)

    def parts(self) -> Iterable[Task]:
        return [self.begun or self.task]

    def rebuilt(self, change: Callable[[Task], Task]) -> Task:
        return SkipErrorsTask(self.budget, self.count, self.task, change(self.begun or self.task))


def locate(node: Node, at: Positions, skipping: SkipErrors | None = None) -> Task:
    """The task that makes these outputs of an indexed node, which `skipping` follows."""
    count, given = len(at.positions), at
    if not count:
        return NOTHING
    if isinstance(node, Choice):
        which, routes = node.routes(at)
        tasks = {n: locate(node.inputs[n], own, skipping) for n, (_, own) in routes.items()}
        return Routed(node, count, which, tasks)
    if node.info.device:
        at = at.to(node.info.device)
    requests = requests_of(node, at)
    skipping = node if isinstance(node, SkipErrors) else skipping
    pairs = zip(node.inputs, requests, strict=True)
    inputs = [locate(source, request.at, skipping) for source, request in pairs]
    if not isinstance(node, Applying):
        return _direct(node, inputs[0])
    if skipping and node.allows_gaps:  # a bad row must not cost the good ones of its batch or pack
        inputs = [SkipErrorsTask(skipping.budget, task.count, task) for task in inputs]
    keys = None if node.key is None else extend(node.key, row_keys(node, given))
    if node.fuses_input:
        return _fuse(node, inputs[0], keys)
    own = at if node.reads_positions or not inputs else None
    return Step(node, count, inputs, [request.offsets for request in requests], own, keys)


def over(node: Node, task: Task, keys: Callable[[], Tensor]) -> Task:
    """The task of a one-to-one node whose input has no positions."""
    if not isinstance(node, Applying):
        return _direct(node, task)
    own = None if node.key is None else extend(node.key, keys())
    if node.fuses_input:
        return _fuse(node, task, own)
    return Step(node, task.count, [task], [None], None, own)


def _direct(node: Node, task: Task) -> Task:
    """The task of a node that touches no data, though it may say how its input is to run."""
    if isinstance(node, SkipErrors):
        return SkipErrorsTask(node.budget, task.count, task)
    return Handoff(node, task.count, task) if isinstance(node, Prefetch) else task


def _fuse(node: Applying, task: Task, keys: Tensor | None) -> Step:
    if isinstance(task, Step) and task.node is node.input:
        return Step(node, task.count, task.inputs, task.offsets, None, keys, task.fused + 1)
    return Step(node, task.count, [task], [None], None, keys)


def row_keys(node: Node, at: Positions) -> Tensor:
    """A hash of each output's epoch and place in the order that the ranks share."""
    if not node.traits.keeps_order:
        return extend(combine(at.epoch, node.info.shard_id), at.positions)
    keys = torch.empty_like(at.positions)
    if isinstance(node, Choice):
        for number, (rows, own) in node.routes(at)[1].items():
            keys[rows] = row_keys(node.inputs[number], own)
        return keys
    for source, (own, offsets) in zip(node.inputs, requests_of(node, at), strict=True):
        if offsets is None:
            return row_keys(source, own)
        made = np.flatnonzero(np.diff(offsets))  # a group has the place of its first member
        keys[made] = row_keys(source, own.select(torch.from_numpy(offsets[made])))
    return keys
