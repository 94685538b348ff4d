"""A pipe's running state: the epoch to come, and how far the current one has been delivered."""

from __future__ import annotations

import copy
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from contextvars import copy_context
from dataclasses import replace
from functools import cached_property, partial
from multiprocessing.context import get_spawning_popen
from typing import Any

from torch.utils.data import get_worker_info

from shardpipe.errors import integer
from shardpipe.node import ENDLESS, Node, positions
from shardpipe.runtime import state
from shardpipe.runtime.bind import Binding
from shardpipe.runtime.explain import explain
from shardpipe.runtime.failures import fail
from shardpipe.runtime.ledger import Ledger
from shardpipe.runtime.locate import locate
from shardpipe.runtime.pickling import Portable
from shardpipe.runtime.progress import counted, progress_bar
from shardpipe.runtime.resize import resized, with_legs
from shardpipe.runtime.run import Pass
from shardpipe.runtime.state import Place
from shardpipe.runtime.topology import NESTED, Ranks, find_ranks, find_worker
from shardpipe.stages.device import delivered
from shardpipe.stages.legs import Legs
from shardpipe.stages.skip import Holed
from shardpipe.stages.split import Shard


class Session:
    def __init__(
        self, plan: Node, ledger: Ledger | None = None, parents_ranks: Ranks | None = None
    ) -> None:
        self.plan, self._ledger = plan, ledger or Ledger(Place())
        self._parents_ranks = parents_ranks
        self._latest: Pass | None = None  # the pass that delivered last, if nothing came since

    def __reduce__(self) -> tuple[Any, ...]:
        ranks = None
        if get_spawning_popen():  # a spawned worker has no process group to ask
            with suppress(ValueError):
                ranks = find_ranks()
        return Session, (Portable(self.plan), self._ledger, ranks)

    def __deepcopy__(self, memo: dict[int, Any]) -> Session:
        return Session(copy.deepcopy(self.plan, memo), Ledger(self._ledger.peek()))

    def _ranks(self) -> Ranks:
        return self._parents_ranks if self._parents_ranks and get_worker_info() else find_ranks()

    def bound(self) -> Node:
        """This rank's plan for a whole epoch."""
        return Binding(self.plan, self._ranks, None).plan

    def explain(self) -> str:
        try:
            return explain(self.bound())
        except (RuntimeError, ValueError, IndexError) as error:
            return explain(self.plan, str(error))

    def length(self) -> int:
        size = self.bound().size
        if size is None or size == ENDLESS:
            reason = "is not known before it has run" if size is None else "is endless"
            raise TypeError(f"this pipe's length {reason}")
        return size

    def get(self, index: int) -> Any:
        plan, index = self.bound(), integer(index, "a pipe's index")
        if not plan.indexed or plan.size is None:
            raise TypeError("pipe[i] needs an indexed pipe; for a streamed one use skip(i)")
        position = index + plan.size if index < 0 else index
        if not 0 <= position < min(plan.size, 2**63):
            length = "an endless pipe" if plan.size == ENDLESS else f"a pipe of {plan.size}"
            raise IndexError(f"index {index} is outside {length}")
        for node in plan.walk():
            node.prepare()
        task = locate(plan, positions(position, position + 1, self._ledger.peek().epoch))
        block, _, failure = _nested()(task.run)
        if isinstance(block, Holed) and not block.present[0]:
            failure = block.skipped[0][0].failure
        if failure:
            fail(failure, failure.place)
        return next(delivered((row for row in block.rows()), self.plan))

    def iterate(self) -> Iterator[Any]:
        self._latest = None
        return delivered(self._outputs(self._ledger.open()), self.plan)

    def _outputs(self, number: int) -> Generator[Any, None, None]:
        start, worker = self._ledger.take(number), find_worker()
        try:
            run = Pass(self.plan, start, self._ranks, worker)
        except Exception:
            if not worker:
                self._ledger.put(start)  # a pass that is refused costs no epoch
            raise
        self._latest, chunks, bar = run, run.chunks(), progress_bar(run.plan)
        pull = partial(_nested(), next, chunks, None)
        try:
            while chunk := pull():
                rows = chunk.block.rows()
                run.mark, run.used = chunk.mark, 0
                for run.used, row in enumerate(rows if bar is None else counted(rows, bar), 1):
                    self._latest = run
                    yield row
        finally:
            chunks.close()
            if bar is not None:
                bar.close()
        # A worker that ends early stays in the epoch that its siblings are still in.
        if not worker:
            self._latest = None

    def set_epoch(self, epoch: int) -> None:
        epoch, coming = integer(epoch, "set_epoch(epoch)", 0), self._ledger.peek()
        # Trainers count from 0 again in a new process, and must not undo a restored place.
        if coming.layout is None:
            self._start_at(replace(coming, epoch=epoch))
        elif epoch > coming.epoch:
            self._start_at(Place(epoch))

    def seek(self, step: int) -> None:
        step = integer(step, "seek(step)", 0)
        if self.plan.size is not None and step > self.plan.size:
            raise IndexError(f"seek({step}) is past the end of the epoch")
        self._start_at(Place(self._ledger.peek().epoch, steps=step))

    def _start_at(self, place: Place) -> None:
        self._ledger.put(place)
        self._latest = None

    def state_dict(self) -> dict[str, Any]:
        if self._ledger.left_to_workers:
            raise RuntimeError(
                "a DataLoader's workers are running this pipe, so this copy has no position. Use "
                "prefetch(processes=...) in place of workers, or torchdata's StatefulDataLoader "
                "and save its state"
            )
        if self._latest:
            place = self._latest.place()
        elif (place := self._ledger.peek()).steps and place.layout is None:
            place = Pass(self.plan, place, self._ranks, None).place()
        return state.dump(place, self._order)

    def load_state_dict(self, saved: Any) -> None:
        listed = isinstance(saved, list | tuple) and len(saved) > 0
        places = [state.parse(each, self._order) for each in (saved if listed else [saved])]
        alike = all(place == places[0] for place in places)
        if alike and not places[0].memos and (not listed or self.plan.indexed):
            return self._start_at(places[0])
        binding = Binding(self.plan, self._ranks, None)
        shares = [node.share for node in binding.plan.walk() if isinstance(node, Shard)]
        try:
            if not alike and [share.total for share in shares[:1]] != [len(places)]:
                raise ValueError(f"these {len(places)} states resume only on {len(places)} ranks")
            place = places[0 if alike else shares[0].id]
            state.recalled(binding.plan, place)
            if listed and place.begun:
                state.check_layout(place.layout or [], binding.plan, elastic=not place.steps)
        except ValueError:
            plan = with_legs(binding.plan)
            if not any(isinstance(node, Legs) for node in plan.walk()):
                raise
            place = resized(plan, places, evened=binding.lockstep is not None)
        self._start_at(place)

    @cached_property
    def _order(self) -> list[str]:
        return self.plan.order()


def _nested() -> Callable[..., Any]:
    """A function that makes calls in which other pipes know that they are nested."""
    context = copy_context()
    context.run(NESTED.set, True)
    return context.run
