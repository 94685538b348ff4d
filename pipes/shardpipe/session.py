"""A pipe's running state: the epoch to come, and how far the current one has been delivered."""

from __future__ import annotations

import atexit
import copy
import os
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from functools import partial
from itertools import chain, islice
from multiprocessing.context import get_spawning_popen
from time import perf_counter
from typing import Any
from weakref import WeakSet, ref

from torch.utils.data import get_worker_info

from shardpipe.core.chunk import in_pieces
from shardpipe.core.errors import integer
from shardpipe.core.fingerprint import PlanHolder, order_of
from shardpipe.core.info import ENDLESS
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import Node
from shardpipe.core.protocols import Remembering, positions
from shardpipe.core.transfer import deliver
from shardpipe.execution.next_epoch import NextEpoch
from shardpipe.execution.overlap import Timing
from shardpipe.execution.processes import transport
from shardpipe.execution.processes.pickling import Portable
from shardpipe.execution.progress import counted, progress_bar
from shardpipe.execution.read_ahead import bytes_ahead
from shardpipe.execution.run import Pass, fetch, follow_stream, prepare
from shardpipe.integrations import checkpoints, dataloader, lightning
from shardpipe.integrations.callers import split_by_accelerate, trail
from shardpipe.integrations.guard import guard
from shardpipe.plan.bind import Binding
from shardpipe.plan.resume import restore_position
from shardpipe.plan.sharding import WHOLE, ShardSpec, rank_filters
from shardpipe.plan.split import shares_of
from shardpipe.plan.topology import NESTED, WORKER_POSES, Ranks, find_ranks, find_worker, nested
from shardpipe.stages.mixing.usage import Usage
from shardpipe.state import format as state
from shardpipe.state import saving
from shardpipe.state.agreement import Agreement
from shardpipe.state.content import Content
from shardpipe.state.epochs import BEFORE_BIRTH, EpochTracker, Launch, LaunchId
from shardpipe.state.format import Record, ResumePoint
from shardpipe.state.history import (
    find_position,
    parse_place,
    restore_histories,
    save_histories,
    start_at_phase,
)
from shardpipe.state.resharding import ReshardedStream
from shardpipe.state.resize import is_shared, warn_if_tied, with_ranges
from shardpipe.state.revisions import FIRST, LATEST, at_revision
from shardpipe.state.stats import Stats
from shardpipe.storage.files import sample_content

_running = WeakSet[Generator[Any, None, None]]()


@atexit.register
def _close_passes() -> None:
    """Later on, the modules that their clean-up needs may be gone."""
    for chunks in list(_running):
        with suppress(ValueError):  # a daemon thread is inside it
            chunks.close()


class Session(PlanHolder):
    def __init__(
        self,
        plan: Node,
        tracker: EpochTracker | None = None,
        parents_ranks: Ranks | None = None,
        opening: lightning.Opening | None = None,
    ) -> None:
        self.plan, self.epochs = plan, tracker or EpochTracker(ResumePoint())
        self._parents_ranks, self._opening, self._pid = parents_ranks, opening, os.getpid()
        self._agreement, self._content = Agreement(plan, trail), Content(plan, sample_content)
        self._saved, self._next_epoch, self._stats = False, NextEpoch(), Stats()
        self._timing = Timing()
        self._usage: Usage | None = None
        self.kept_from_accelerate = False  # by a trainer that will not have it split again
        self.saved_length: int | None = None  # a stream's, when Lightning saved it

    def __reduce__(self) -> tuple[Any, ...]:
        ranks = opening = None
        if get_spawning_popen():  # a spawned worker has no process group or trainer to ask
            opening = None if self.epochs.steered else lightning.find_opening()
            with suppress(ValueError):
                ranks = find_ranks()
        return Session, (Portable(self.plan), self.epochs, ranks, opening)

    def __deepcopy__(self, memo: dict[int, Any]) -> Session:
        return Session(copy.deepcopy(self.plan, memo), EpochTracker(self.epochs.peek()))

    def running(self, plan: Node) -> Session:
        """A session with this one's epoch, state and totals, for a plan with the same outputs."""
        other = Session(plan, self.epochs)
        other._stats, other.kept_from_accelerate = self._stats, self.kept_from_accelerate
        return other

    def find_ranks(self) -> Ranks:
        # A worker that was forked from a spawned rank has that rank's group, and not its parent's.
        spawned_worker = get_worker_info() and self._pid == os.getpid()
        ranks = self._parents_ranks if self._parents_ranks and spawned_worker else find_ranks()
        return ranks._replace(accelerate=False) if self.kept_from_accelerate else ranks

    def bound(self, *, looking: bool = False) -> Node:
        """This rank's plan for a whole epoch. One that is only `looking` need not be split."""
        plan = at_revision(self.plan, self.epochs.peek().revision)
        return Binding(plan, self.find_ranks, None, looking=looking).plan

    def _current(self) -> ResumePoint:
        """The coming pass's start. An endless pipe's pass is the whole run, so it stays there."""
        return (self.plan.info.size == ENDLESS and self.epochs.running) or self.epochs.peek()

    def epoch_start(self) -> ResumePoint:
        """The start of the current epoch, with what a loaded state says of its past."""
        place = self._current()
        start = ResumePoint(place.epoch, history=place.history, restored=place.restored)
        return save_histories(self.whole_run(), start) if place.memos or place.history else start

    def whole_run(self) -> Node:
        """This rank's plan for the current epoch, with the past that a loaded state tells of."""
        return restore_histories(self.bound(looking=True), self._current())

    def length(self) -> int:
        size = self.bound(looking=True).info.size
        if size is None or size == ENDLESS:
            reason = "is not known before it has run" if size is None else "is endless"
            raise TypeError(f"this pipe's length {reason}")
        return size

    def get(self, index: int) -> Any:
        plan, index = self.whole_run(), integer(index, "a pipe's index")
        if not plan.info.indexed or plan.info.size is None:
            raise TypeError("pipe[i] needs an indexed pipe; for a streamed one use skip(i)")
        position = index + plan.info.size if index < 0 else index
        if not 0 <= position < min(plan.info.size, 2**63):
            length = (
                "an endless pipe" if plan.info.size == ENDLESS else f"a pipe of {plan.info.size}"
            )
            raise IndexError(f"index {index} is outside {length}")
        start = start_at_phase(plan, ResumePoint(self._current().epoch, steps=position))
        prepare(plan := restore_position(plan, start.position) if start.position else plan)
        block = fetch(plan, positions(start.steps, start.steps + 1, start.epoch))
        return next(deliver((row for row in block.rows()), self.plan))

    def iterate(self) -> Iterator[Any]:
        objection = self._catch_up()
        self.epochs.latest = None
        outputs = self._outputs(self.epochs.open(), objection, itself := [])
        itself.append(ref(outputs))
        return deliver(outputs, self.plan)

    def launch(self, claim: tuple[int, int, int], launch: Launch) -> None:
        """A DataLoader's workers are to begin a pass. An error here would not be heard."""
        objection = self._catch_up()
        with suppress(ValueError):  # the workers will meet it too
            objection = objection or self._objection(self.epochs.peek())
        job = self._agreement.find_job(self.epochs.peek().epoch)
        self.epochs.hand_over(claim, launch._replace(objection=objection, job=job))

    def _catch_up(self) -> str | None:
        if not _is_inner():
            return lightning.catch_up(self)
        # The parent has seen to a pipe that is the workers' dataset itself.
        hidden = find_worker() and session_of(get_worker_info().dataset) is not self  # type: ignore[union-attr]
        if hidden and (opening := self._opening or lightning.find_opening()):
            if opening.objection and not self.epochs.steered:
                raise RuntimeError(opening.objection)
            self.epochs.begin_at(opening.epoch)
        return None

    def left(self) -> int | None:
        """How many outputs the coming pass has, if that is known."""
        with suppress(ValueError, RuntimeError):  # the pass will meet it too
            return Pass(self.plan, self.epochs.peek(), self.find_ranks, None).plan.info.size
        return None

    def _objection(self, start: ResumePoint) -> str | None:
        """Why a pass that is right on this rank would be wrong in this job."""
        filters = [node for node in rank_filters(self.plan) if node.given != WHOLE]
        if NESTED.get() or not filters:
            return None
        if split_by_accelerate() and self.find_ranks().share.total > 1:
            return (
                f"Accelerate would split the rows of sharding_filter() at {filters[0].site} again, "
                "and lose most of them. Give it as_dataset() or an unsharded() pipe, or keep the "
                "loader out of prepare() and Trainer"
            )
        return self._agreement.objection(start)

    def _make_pass(
        self, start: ResumePoint, worker: ShardSpec | None = None, rows: int = 1
    ) -> Pass:
        run = Pass(self.plan, start, self.find_ranks, worker, rows)
        first = worker and not worker.id  # it speaks for all
        job = self.epochs.launch.job if first else None
        run.witness = self._agreement.witness(self.epochs.among_workers(), job)
        run.stats, run.timing = self._stats, self._timing
        return run

    def _outputs(
        self, number: int, objection: str | None, itself: list[Any]
    ) -> Generator[Any, None, None]:
        tracker, worker = self.epochs, find_worker()
        start, launch = tracker.take(number), tracker.launch if worker else Launch()
        try:
            # First, so that the other ranks hear of this pass even if it cannot run.
            if objection := objection or launch.objection or self._objection(start):
                raise RuntimeError(objection)
            run = self._next_epoch.replace(self._make_pass(start, worker, launch.rows))
        except Exception:
            if not worker:
                tracker.put(start)  # a pass that is refused costs no epoch
            raise
        if worker:
            transport.send_by_parcel()
        held, tracker.delivered = not _is_inner() and lightning.reads_ahead(), 0
        later = [run]  # `advance` adds the pass that takes over

        def jump(steps: int) -> None:
            if not (now := later[-1] if later else run).plan.info.indexed:
                deque(islice(itself[0](), steps), 0)
            else:
                later[:] = [self._make_pass(now.place(steps))]
                tracker.latest, later[0].jump = later[0], now.jump

        while later:
            run = later.pop()
            tracker.latest, chunks, bar = run, run.chunks(), progress_bar(run.plan)
            run.held, run.jump = held, jump
            _running.add(chunks)
            pull = partial(nested(), next, chain.from_iterable(map(in_pieces, chunks)), None)
            try:
                asked = perf_counter()
                while not later and (chunk := pull()):
                    self._next_epoch.consider(run, lambda: self._make_pass(tracker.peek()))
                    rows = chunk.block.rows()
                    run.stats.add_wait(perf_counter() - asked)
                    rows = list(map(transport.marked, rows)) if launch.as_is else rows
                    tracker.delivered = (tracker.delivered or 0) + run.used
                    run.before, run.cursor, run.used = (run.cursor, run.used), chunk.cursor, 0
                    for run.used, row in enumerate(rows if bar is None else counted(rows, bar), 1):
                        tracker.latest = run
                        yield row
                        if later:
                            break
                    asked = perf_counter()
                    del chunk, rows  # as in `StreamRunner`
            except BaseException:
                for each in later:
                    each.jump = None
                raise
            finally:
                run.jump = None
                chunks.close()
                if bar is not None:
                    bar.close()
        # A worker that ends early stays in the epoch that its siblings are still in.
        run.ended = not worker

    def _latest(self) -> Pass | None:
        if self.epochs.left_to_workers:
            raise RuntimeError(
                "a DataLoader's workers are running this pipe, so this copy has no position. Use "
                "pipe.loader(num_workers=...), or torchdata's StatefulDataLoader and save its state"
            )
        return self.epochs.latest

    def advance(self, steps: int) -> None:
        steps, run = integer(steps, "advance(steps)", 0), self._latest()
        if not steps:
            return
        if run and run.jump:
            return run.jump(steps)
        run = run if run and not run.ended else self._make_pass(self.epochs.peek())
        place = run.place(steps)
        if not self.plan.info.indexed and is_shared(self.plan) and not run.iterables:
            # A cursor holds for any ranks, and a count of steps does not.
            rest = self._make_pass(run.place())
            cursor = follow_stream(place.epoch, rest.plan, None, steps)
            rest.cursor = lambda used: cursor
            place = rest.place()
        self.epochs.put(replace(place, restored=run.start.restored))

    def consumed(self) -> dict[str, dict[str, Any]]:
        run = self._latest() or self._make_pass(self.epochs.peek())
        try:
            order, position = find_position(run.whole, run.reach())
            if not self._usage or self._usage.order is not order:
                self._usage = Usage(order, run.start.epoch, self._usage)
        except TypeError as error:
            raise TypeError(
                f"consumed() cannot be computed, since {error}. It needs an indexed order, with "
                "only maps and batch after sharding_filter()"
            ) from None
        return self._usage.count(position)

    def stats(self) -> dict[str, float]:
        totals, run = self._stats, self.epochs.latest
        queue = run.overlap if run else None
        found = asdict(totals) | {
            "queued_outputs": queue.outputs if queue else 0,
            "queued_bytes": queue.nbytes if queue else 0,
            "read_ahead_bytes": bytes_ahead(),
        }
        totals.longest_wait_seconds = 0
        return found

    def set_epoch(self, epoch: int) -> None:
        epoch, coming = integer(epoch, "set_epoch(epoch)", 0), self.epochs.peek()
        # Trainers count from 0 again in a new process, and must not undo a restored place.
        if not coming.restored:
            self.epochs.put(replace(coming, epoch=epoch))
        elif epoch > coming.epoch:
            self.epochs.put(ResumePoint(epoch))

    def seek(self, step: int) -> None:
        step = integer(step, "seek(step)", 0)
        place = self._current()
        size = (self.whole_run() if place.memos or place.history else self.plan).info.size
        if size is not None and step > size:
            raise IndexError(f"seek({step}) is past the end of the epoch")
        if not self.plan.info.indexed and (place.cursor is not None or place.worker):
            self._check_replayable(step, place)
        self.epochs.put(replace(self.epoch_start(), steps=step))

    def _check_replayable(self, step: int, place: ResumePoint) -> None:
        """A stream is sought by running it from its start, which must give what the run gave."""
        plan = with_ranges(self.bound(looking=True))
        if "lengths" in place.history or any(
            isinstance(n, ReshardedStream | Remembering) and not n.info.indexed for n in plan.walk()
        ):
            raise ValueError(
                f"seek({step}) would run this stream from its start, and the loaded state may be "
                "from a run whose ranks or weights changed, so rows could be repeated. Use "
                "advance() after the load instead, or seek in a pipe that has loaded no state"
            )

    def state_dict(self, *, linger: bool = False) -> dict[str, Any]:
        """With `linger`, a pass that has ended gives its end, and not the next epoch's start."""
        run = self._latest()
        saved = self.state_at(run if run and (linger or not run.ended) else None)
        if not self._saved and not _is_inner():
            self._saved = True
            with suppress(ValueError, RuntimeError):  # a pass will meet it too
                warn_if_tied(self.bound(looking=True))
        return saved

    def state_at(self, run: Pass | None) -> dict[str, Any]:
        """The state in this pass, or else at the start of the coming one."""
        plan, saver = self.plan, None if _is_inner() else checkpoints.find_saver()
        record = self._record(None if saver and saver.epoch_over else run)
        if saver and saver.counts_steps and not plan.info.indexed:
            with suppress(TypeError):
                record["length"] = self.length()
        if saver and saver.together and checkpoints.may_differ(plan):
            share = next(iter(shares_of(self.bound())), None)
            record = checkpoints.gather(record, share, self.epochs.progress, saver.group)
        elif not (saver or _is_inner() or is_shared(plan)) and self.find_ranks().share.total > 1:
            return state.dump(record, self.find_ranks().share)
        with suppress(ValueError):  # where no rank can be told, no ranks save together
            if not NESTED.get() and self.find_ranks().share.total > 1:
                return guard(state.dump(record), is_shared(plan))
        return state.dump(record)

    def _record(self, run: Pass | None) -> Record:
        place = run.place() if run else self.epochs.peek()
        if not run and place.steps and place.layout is None:
            place = Pass(self.plan, place, self.find_ranks, None).place()
        record = state.record_of(place, self._order_at(place.revision))
        if place.revision != FIRST:
            record["revision"] = LATEST
        if content := self._content.save():
            record["content"] = content
        return record | saving.save_iterables(
            self.plan, place.epoch, run.iterables if run else None
        )

    def load_state_dict(self, saved: Any) -> None:
        records, listed = saving.read_records(saved, self.find_ranks)
        order = self._order_at(records[0].get("revision", FIRST))
        places = [parse_place(record, self.plan, order) for record in records]
        plan = at_revision(self.plan, revision := places[0].revision)
        follow = partial(follow_stream, places[0].epoch)
        place = saving.choose_place(plan, self.find_ranks, places, listed, follow)
        own = records[self.find_ranks().share.id % len(records) if listed else 0]
        self._content.check(own.get("content", {}))
        saving.restore_iterables(self.plan, place.epoch, own)
        self.epochs.put(replace(place, revision=revision))
        self.epochs.delivered, self.saved_length = None, records[0].get("length")

    @cached_property
    def order(self) -> list[str]:
        return order_of(self.plan)

    def _order_at(self, revision: int | None) -> list[str]:
        plan = at_revision(self.plan, revision)
        return self.order if plan is self.plan else order_of(plan)


def _is_inner() -> bool:
    """Whether another pipe or a DataLoader's worker is calling, and so answers for this one."""
    return NESTED.get() or get_worker_info() is not None


def session_of(dataset: Any) -> Session | None:
    return session if isinstance(session := getattr(dataset, "_session", None), Session) else None


def _launch(dataset: Any, launch: Launch, name: LaunchId, number: int) -> bool:
    if session := session_of(dataset):
        session.launch((*name, number), launch)
    return session is not None


BEFORE_BIRTH.append(partial(dataloader.report_passes, _launch))
WORKER_POSES.append(dataloader.pose_as_only_worker)
