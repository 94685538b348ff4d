"""Giving the built-in parts of a task to the shared pool. A user's function stays where it is."""

from __future__ import annotations

from collections.abc import Iterable
from concurrent.futures import Future

from shardpipe.core.node import Node
from shardpipe.core.protocols import Applying
from shardpipe.execution.locate import SkipErrorsTask
from shardpipe.execution.task import Outcome, Pending, Step, Task
from shardpipe.execution.threads import Call, Threads
from shardpipe.plan.directives import Prefetch
from shardpipe.plan.topology import nested


def is_movable(node: Node) -> bool:
    return node.movable if isinstance(node, Applying) else not node.traits.calls_user


def is_heavy(node: Node) -> bool:
    return isinstance(node, Applying) and node.movable and node.releases_gil


def may_share(nodes: Iterable[Node]) -> bool:
    """A `prefetch` is the user's own choice of threads, and a device's kernels need none."""
    return not any(isinstance(node, Prefetch) or node.info.device for node in nodes)


def share(task: Task, threads: Threads, eager: bool) -> Task:
    """The task with its heavy parts begun on `threads`.

    A part that follows a user's function can begin only if `eager`, which calls that here and now.
    """
    heavy, blocking = _survey(task)
    if not heavy or (blocking and not eager):
        return task.rebuilt(lambda part: share(part, threads, eager))

    def unblock(part: Task) -> Task:
        if not any(part is each for each in blocking):
            return part.rebuilt(unblock)
        (done := Future[Outcome]()).set_result(part.run())
        return Pending(part, [done], part.count, Future.result)

    free = unblock(task) if blocking else task
    return Pending(task, [threads.submit(nested(), free.run)], task.count, Call.get)


def _survey(task: Task) -> tuple[bool, list[Task]]:
    """Whether the movable top of a task is heavy, and the parts below that which cannot move."""
    if isinstance(task, Pending) or (isinstance(task, Step) and not task.node.movable):
        return False, [task]
    heavy = isinstance(task, Step) and is_heavy(task.node)
    blocking: list[Task] = []
    for part_heavy, below in map(_survey, task.parts()):
        heavy, blocking = heavy or part_heavy, blocking + below
    if blocking and isinstance(task, SkipErrorsTask):  # after a bad row it runs its parts again
        return False, [task]
    return heavy, blocking
