"""One pass over a plan, by one rank or worker."""

from __future__ import annotations

import logging
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cache
from typing import Any

from torch.utils.data import get_worker_info

from shardpipe.core.block import Block
from shardpipe.core.blocks.holes import Holed
from shardpipe.core.chunk import Chunk, Cursor
from shardpipe.core.info import ENDLESS
from shardpipe.core.node import Node
from shardpipe.core.protocols import Positions, Prepared, Witness, preparing
from shardpipe.execution.failures import Skips, fail
from shardpipe.execution.locate import locate
from shardpipe.execution.overlap import Overlap, Timing
from shardpipe.execution.pools import Pools, wait_for_readers
from shardpipe.execution.ranks.lockstep import Evener
from shardpipe.execution.sharing import is_movable, may_share
from shardpipe.execution.stalls import watched
from shardpipe.execution.stream import StreamRunner
from shardpipe.execution.task import Outcome
from shardpipe.plan.bind import Binding, check_tail, deal
from shardpipe.plan.filler import Filler
from shardpipe.plan.resume import Remainder, restore_position, save_position
from shardpipe.plan.sharding import ShardSpec
from shardpipe.plan.topology import NESTED, Ranks, nested
from shardpipe.state.format import ResumePoint, check_layout, layout_of
from shardpipe.state.history import restore_histories, save_histories, start_at_phase
from shardpipe.state.iterables import iterables_of
from shardpipe.state.resharding import ready_for
from shardpipe.state.resize import with_ranges
from shardpipe.state.revisions import at_revision
from shardpipe.state.stats import Stats


@contextmanager
def run(plan: Node, epoch: int, share: bool = True) -> Iterator[StreamRunner]:
    """A bound plan, prepared and with its pools started, to open at any cursor.

    Unless it is to `share` them with the pool, built-in stages run on the caller's thread.
    """
    with preparing(plan), Pools(plan, epoch, share) as pools:
        yield StreamRunner(epoch, pools)


class Pass:
    """`cursor(used)` follows the latest output delivered; the caller keeps both current.

    Workers take `rows` outputs at a turn, which their DataLoader makes into one batch.
    """

    def __init__(
        self,
        plan: Node,
        start: ResumePoint,
        find_ranks: Callable[[], Ranks],
        worker: ShardSpec | None,
        rows: int = 1,
    ) -> None:
        self.worker = worker if worker and worker.total > 1 else None
        self.cursor: Callable[[int], Cursor] | None = None
        self.used, self._rows = 0, rows
        # Those two at the end of the previous chunk.
        self.before: tuple[Callable[[int], Cursor] | None, int] = None, 0
        self.held = False  # whether the consumer has yet to use the latest output
        self.ended = False
        self.jump: Callable[[int], None] | None = None  # passes over outputs, while it is running
        self.overlap: Overlap | None = None
        self.stats, self.timing = Stats(), Timing()  # a session's passes share these
        self.witness: Witness = lambda *seen: None
        self._nested = NESTED.get()  # in another pass, which is watched
        # As they are now: a resume may run one from its start, though this pass has finished it.
        self.iterables = [node.before(start.epoch) for node in iterables_of(plan)]

        # A place that one process saved is in its order, so workers can only take turns at it.
        plan = at_revision(plan, start.revision)
        binding = Binding(plan, find_ranks, None if start.begun else worker)
        self._found, self._evener = binding.found, binding.lockstep and Evener(binding.lockstep)
        self.whole = node = restore_histories(binding.plan, start)
        if start.begun and start.layout is not None:
            check_layout(start.layout, node, elastic=not start.steps)
        self.start = start = start_at_phase(node, start)
        if start.position:
            if not node.info.indexed or start.position > node.info.extent:
                raise ValueError(f"the state's position, {start.position}, is not in this pipe")
            node = restore_position(node, start.position)
        check_tail(node)
        self._resumed = node
        if start.begun or not self.worker:
            node = ready_for(with_ranges(node), start.cursor)
        if start.steps or start.cursor is not None:
            node = Remainder((node,), start.steps, start.cursor)
        if self.worker and not binding.dealt:
            # A loader's `len` counts on one short batch at most, and trainers stop there.
            node = deal(
                node, self.worker, rows, exact=rows > 1 and node.info.size not in (None, ENDLESS)
            )
        self.plan = node
        if start.worker:
            check_layout(start.worker["layout"], self.plan, elastic=False)
            if (saved := start.worker["rows"]) != rows:
                raise ValueError(f"this state holds only for a loader with batch_size={saved}")

    def chunks(self, share: bool = True) -> Generator[Chunk, None, None]:
        if self._found and not (self.worker and self.worker.id):
            _log_once(self._found)
        if not self.plan.info.shard_id:  # the first rank's first worker speaks for all
            for node in (
                each
                for each in self.whole.walk()
                if each.traits.kind == "select" and len(each.inputs) == 1
            ):
                for note in node.notes(node.info.ranks):
                    if note.startswith("cost: ") and "; " in note:  # it has a remedy
                        _warn_once(f"{node!r} at {node.site}: {note.removeprefix('cost: ')}")
        wait_for_readers(self.plan)
        for iterable in iterables_of(self.plan):
            iterable.begin(self.start.epoch)
        with closing(iter(self.overlap) if self.overlap else self.begin(share)) as made:
            filler = next((node for node in self.plan.walk() if isinstance(node, Filler)), None)
            chunks = self._evener.run(made, filler) if self._evener else made
            yield from chunks if self._nested else watched(chunks)

    def begin(self, share: bool = True) -> Generator[Chunk, None, None]:
        """Prepare the plan. If earlier passes fed a training loop, begin to make chunks at once."""
        next(made := self._make_chunks(share))
        nodes, alone = list(self.plan.walk()), not (self._nested or get_worker_info())
        if not (share and alone and may_share(nodes) and all(map(is_movable, nodes))):
            return made
        self.overlap = Overlap(made, self.timing)
        self.overlap.top_up()
        return iter(self.overlap)

    def _make_chunks(self, share: bool) -> Generator[Any, None, None]:
        """It first yields None, once the plan is prepared."""
        skips = Skips(keep_step=self.plan.info.indexed and self.plan.info.strict)
        with run(self.plan, self.start.epoch, share) as runner:
            yield None
            own = replace(runner, in_worker=bool(self.worker), skips=skips)
            own = replace(own, stats=self.stats, witness=self.witness, timing=self.timing)
            yield from own.open(self.plan, self.start.worker and self.start.worker["mark"])

    def reach(self, ahead: int = 0) -> ResumePoint:
        """The bare place after the latest output, or so many outputs further."""
        start = self.start
        cursors, used = self.cursor, self.used
        if self.held and not self.ended and not ahead:
            cursors, used = (cursors, used - 1) if used > 1 else self.before
        cursor = cursors(used) if cursors else start.worker and start.worker["mark"]
        if self.worker:
            layout = layout_of(self.plan, elastic=False)
            return replace(start, worker={"layout": layout, "rows": self._rows, "mark": cursor})
        if not self.plan.info.indexed:
            place = start if cursor is None else ResumePoint(start.epoch, cursor=cursor)
            return replace(place, steps=place.steps + ahead)
        if ahead and (left := (self.plan.info.spread[1] or 0) - (cursor or 0)) < ahead:
            raise IndexError(
                f"advance({ahead}) is past the end of the epoch, which has {left} more"
            )
        steps = start.steps + (cursor or 0) + ahead
        position = save_position(self._resumed, steps) if steps else start.position
        if position is None:
            return ResumePoint(start.epoch, start.position, steps=steps)
        return ResumePoint(start.epoch, position)

    def place(self, ahead: int = 0) -> ResumePoint:
        """The same, with all that a state holds."""
        place, start = self.reach(ahead), self.start
        layout = layout_of(self.whole, elastic=not place.steps) if place.begun else []
        place = replace(place, layout=layout, history=start.history, revision=start.revision)
        remembers = place.begun or start.memos or start.history
        return save_histories(self.whole, place) if remembers else place


def follow_stream(epoch: int, node: Node, cursor: Cursor, count: int) -> Cursor:
    """A bound stream's cursor after so many more outputs, which are made to find it."""
    with run(node, epoch) as runner:
        chunks = runner.open(node, cursor)
        while count and (chunk := nested()(next, chunks, None)):
            used = min(count, len(chunk))
            cursor, count = chunk.cursor(used), count - used
    return cursor


def prepare(plan: Node) -> None:
    for node in plan.walk():
        if isinstance(node, Prepared):
            node.prepare()


def fetch(plan: Node, at: Positions) -> Block:
    """Some outputs of a bound, prepared and indexed plan, outside any pass."""
    outcome: Outcome = nested()(locate(plan, at).run)
    block, _, failure, _ = outcome
    if isinstance(block, Holed):
        if not block.present.all():
            if not (skips := block.skipped[block.present.argmin()]):
                raise IndexError("exclude leaves nothing of this output")
            failure = skips[0].failure
        block = block.values
    if failure:
        fail(failure, failure.place)
    return block


@cache
def _log_once(ranks: Ranks) -> None:
    message = "sharding_filter: rank %d of %d, from %s"
    logging.getLogger("shardpipe").info(message, ranks.share.id, ranks.share.total, ranks.source)


@cache
def _warn_once(message: str) -> None:
    logging.getLogger("shardpipe").warning("%s", message)
