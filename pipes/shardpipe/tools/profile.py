"""Where a pass spends its time. The timers go on one pass's own copy of the plan."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from time import perf_counter, sleep
from typing import TYPE_CHECKING, Any

import numpy as np

from shardpipe.core.chunk import Chunk
from shardpipe.core.errors import integer
from shardpipe.core.info import ENDLESS
from shardpipe.core.node import Node, rewrite
from shardpipe.core.protocols import Applying
from shardpipe.core.seeds import kept_generators
from shardpipe.execution.gil import probing_gil
from shardpipe.execution.ranks.simulate import alone, first_chunks
from shardpipe.execution.run import Pass
from shardpipe.execution.sharing import is_movable
from shardpipe.plan.directives import Prefetch
from shardpipe.plan.topology import nested
from shardpipe.pretty import text, vcat
from shardpipe.stages.collate import Collate
from shardpipe.stages.decode import Decode
from shardpipe.stages.device import Move
from shardpipe.stages.order import Slice
from shardpipe.stages.rows import Map
from shardpipe.state.format import ResumePoint
from shardpipe.state.resharding import ReshardedStream, Tap
from shardpipe.tools.tables import shortened, table

if TYPE_CHECKING:
    from shardpipe.session import Session

DELIVERY = "delivery"
_WIDEST = 48
_HEADER = "stage", "built at", "ms", "share", "GIL", "outputs", "a second"
_WARM_STEPS, _LOOP_STEPS, _LEAST_STEP, _LOOP_SECONDS = 4, 40, 0.002, 2


@dataclass
class StageTime:
    """`seconds` leaves out the stages upstream. `outputs` counts those made ahead too.

    `gil_seconds` estimates the part of them in which it held the GIL.
    """

    stage: str
    site: str
    seconds: float = 0.0
    outputs: int = 0
    gil_seconds: float = 0.0


@dataclass(frozen=True, repr=False)
class Profile:
    """The stages' times in one thread, sources first. It prints as a table."""

    stages: list[StageTime]
    steps: int
    seconds: float
    first_seconds: float | None  # to the first output, timed apart if the pipe is indexed
    prefetched_seconds: float | None  # for the same steps, if the pipe has a `prefetch`
    advice: list[str]
    step_seconds: float | None = None  # of a loop that sleeps, if the pipe is indexed
    waited_seconds: float | None = None  # by that loop for each output after the first few

    @property
    def bottleneck(self) -> StageTime:
        return max(self.stages, key=lambda stage: stage.seconds)

    def __repr__(self) -> str:
        rows = [
            (
                shortened(own.stage, _WIDEST),
                os.path.basename(own.site),
                f"{own.seconds * 1e3:,.1f}",
                f"{own.seconds / self.seconds:.0%}",
                f"{own.gil_seconds / own.seconds:.0%}" if own.seconds else "",
                f"{own.outputs:,}",
                f"{own.outputs / own.seconds:,.0f}" if own.seconds else "",
            )
            for own in self.stages
        ]
        rates = f"{self.steps:,} in {self.seconds:.3f} s, {self.steps / self.seconds:,.0f} a second"
        slowest = self.bottleneck
        site = slowest.site and f" at {os.path.basename(slowest.site)}"
        if self.prefetched_seconds:
            rates += f" without prefetch and {self.steps / self.prefetched_seconds:,.0f} with it"
        if self.first_seconds:
            rates += f"; a cold start takes {self.first_seconds:.3f} s"
        waits = []
        if self.step_seconds and self.waited_seconds is not None:
            waits.append(
                f"waits: a loop whose step takes {self.step_seconds * 1e3:,.1f} ms waits "
                f"{self.waited_seconds * 1e3:,.2f} ms for each output"
            )
        return str(
            table(_HEADER, rows, "<<>>>>>")
            + ""
            + f"steps: {rates}"
            + vcat(waits)
            + f"bottleneck: {shortened(slowest.stage, _WIDEST)}{site}"
            + vcat(text("try: ") >> line for line in self.advice)
        )


class _Timers:
    """Charges each moment of the calling thread to its innermost timed call."""

    def __init__(self, outside: StageTime) -> None:
        self._thread = threading.get_ident()
        self._times, self._owners = [perf_counter()], [outside]  # who has the time from each on

    def call(self, own: StageTime, fn: Callable[..., Any], *args: Any) -> Any:
        if threading.get_ident() != self._thread:
            return fn(*args)
        outer = self._switch(own)
        try:
            return fn(*args)
        finally:
            self._switch(outer)

    def _switch(self, own: StageTime) -> StageTime:
        self._times.append(perf_counter())
        self._owners.append(own)
        return self._owners[-2]

    def settle(self, stop: float, held_until: Callable[[Any], Any]) -> None:
        times = [*self._times, stop]
        spans = np.diff(times).tolist(), np.diff(held_until(times)).tolist()
        for own, seconds, held in zip(self._owners, *spans, strict=True):
            own.seconds += seconds
            own.gil_seconds += min(held, seconds)

    def attach(self, node: Node) -> StageTime:
        own = StageTime(repr(node), node.site)

        def counted(apply: Callable[..., Any], *args: Any) -> Any:
            block = self.call(own, apply, *args)
            own.outputs += len(block)
            return block

        def streamed(stream: Callable[..., Any], *args: Any) -> Iterator[Chunk]:
            chunks = self.call(own, stream, *args)
            while chunk := self.call(own, next, chunks, None):
                own.outputs += len(chunk)
                yield chunk

        def located(fn: Callable[..., Any], at: Any) -> Any:
            own.outputs += len(at.positions)
            return self.call(own, fn, at)

        timed = partial(self.call, own)
        wrappers: dict[str, Callable[..., Any]] = {"prepare": timed, "expect": timed}
        wrappers |= {
            "stream": streamed,
            "choose": located,
            "apply": counted if node.info.indexed or node.traits.one_to_one else timed,
        }
        wrappers["locate"] = timed if isinstance(node, Applying) else located
        for name, wrapper in wrappers.items():
            if method := getattr(node, name, None):
                vars(node)[name] = partial(wrapper, method)
        vars(node)["fuses_input"] = False
        return own


def profile(session: Session, steps: int | None) -> Profile:
    steps = None if steps is None else integer(steps, "profile(steps)", 1)
    plan, _ = alone(session.plan, session.find_ranks)
    epoch = session.epochs.peek().epoch

    def begin(plan: Node, steps: int | None) -> Pass:
        run = Pass(plan, ResumePoint(epoch), session.find_ranks, None)
        if run.plan.info.indexed:  # or positions would be worked out far beyond the outputs timed
            run.plan = Slice((run.plan,), None, steps)
        return run

    inline = rewrite(plan, _inline)
    # What happens once, such as an import, is kept apart. A stream may have only one pass in it.
    first = _timed(begin(inline, 1), 1)[1] if plan.info.indexed else None
    run = begin(inline, steps)
    if steps is None and run.plan.info.size == ENDLESS:
        raise ValueError("profile(steps=None) would never end on an endless pipe; pass a number")
    delivery, whole = StageTime(DELIVERY, ""), run.plan.input if run.plan.info.indexed else run.plan
    with probing_gil() as held_until:
        start, timers = perf_counter(), _Timers(delivery)
        times = {node: timers.attach(node) for node in dict.fromkeys(whole.walk())}
        made = delivery.outputs = _timed(run, steps)[0]
        seconds = perf_counter() - start
    timers.settle(start + seconds, held_until)
    times = {
        n: own for n, own in times.items() if not isinstance(n, Prefetch | ReshardedStream | Tap)
    }
    stages = [*times.values(), delivery]

    pooled = {
        each.site
        for node in plan.walk()
        if isinstance(node, Prefetch) and node.workers
        for each in node.walk()
    }
    prefetched = None
    if pooled and made:
        again, elapsed = _timed(begin(plan, made), made, share=True)
        prefetched = elapsed * made / again if again else None
    slowest = max(times, key=lambda node: times[node].seconds)
    culprit = slowest if times[slowest].seconds >= delivery.seconds else None
    advice = list(_advice(run.plan, culprit, pooled))
    found = Profile(stages, made, seconds, first, prefetched, advice)
    step = max(2 * seconds / max(made, 1), _LEAST_STEP)
    count = min(made, _LOOP_STEPS, int(_LOOP_SECONDS / step))
    if not plan.info.indexed or count <= _WARM_STEPS:
        return found
    return replace(found, step_seconds=step, waited_seconds=_wait(begin(plan, count), step))


def _wait(run: Pass, step: float) -> float:
    """The mean wait of a loop that sleeps for each output, once it is under way."""
    waits, asked = [], perf_counter()
    with kept_generators(), closing(run.chunks()) as chunks:
        for chunk in iter(partial(nested(), next, chunks, None), None):
            waits += [perf_counter() - asked, *[0.0] * (len(chunk) - 1)]
            sleep(step * len(chunk))
            asked = perf_counter()
    return float(np.mean(waits[_WARM_STEPS:] or [0]))


def _inline(node: Node) -> Node:
    return replace(node, threads=0, processes=None) if isinstance(node, Prefetch) else node


def _timed(run: Pass, steps: int | None, share: bool = False) -> tuple[int, float]:
    with kept_generators():
        start = perf_counter()
        made = sum(len(chunk.block.rows()) for chunk in first_chunks(run, steps, share))
        return made, perf_counter() - start


def _advice(plan: Node, slowest: Node | None, pooled: set[str]) -> Iterator[str]:
    if slowest is None:
        yield "batch().collate() or larger batches, so that fewer Python objects are made"
    elif slowest.traits.calls_user and slowest.inputs:
        if slowest.site in pooled:
            yield "more workers in the prefetch that runs it; processes if it is pure Python"
        else:
            yield "prefetch(processes=N) after it, or threads=N if it releases the GIL"
        if isinstance(slowest, Map):
            yield "broadcast_map for tensor math, or cache() if every epoch gives the same result"
    elif isinstance(slowest, Decode):
        yield "decode(threads=N) with more cores, or store smaller images"
    elif isinstance(slowest, Collate):
        yield "map(fn, input_col) in place of maps of whole rows, so that columns stay typed"
    elif isinstance(slowest, Move):
        yield "smaller dtypes, widened by a broadcast_map just before to()"
    elif not slowest.inputs:
        yield "columns= to read less" if is_movable(slowest) else "prefetch(threads=N) after it"
    elif not pooled and not all(map(is_movable, plan.walk())):
        yield "prefetch() at the end, to run the pipe while the model computes"
    for node in plan.walk():
        costs = (note for note in node.notes(plan.info.ranks) if note.startswith("cost: "))
        yield from (f"removing this {note}" for note in costs)
