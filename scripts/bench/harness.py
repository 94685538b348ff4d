"""Checks contenders, times them in turn, and holds ours against the fastest peer."""

import gc
import itertools
import statistics
import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from operator import truediv
from typing import Any

import torch
from torch.utils.data import DataLoader

from bench.report import Result, rate

REPEATS = 7
SECONDS = 0.8
_WORKERS = "2 workers"

Batches = Generator[Any, None, None]


@dataclass(frozen=True)
class Contender:
    """`start()` yields batches without end, and `len(batch)` counts the rows of one.

    Contenders of one name are set-ups of one library, of which the fastest is reported.
    """

    name: str
    start: Callable[[], Batches]
    setup: str = ""
    target: float | None = None  # of its own, if it is ours but not the first

    @property
    def label(self) -> str:
        return f"{self.name} ({self.setup})" if self.setup else self.name


@dataclass(frozen=True)
class Job:
    """shardpipe's side of a workload: `start(plan())` yields batches. It must pickle."""

    plan: Callable[[], Iterable[Any]]
    start: Callable[[Any], Batches]
    check: Callable[[Batches], None]
    unit: str = "rows"


class WrongOutput(Exception):
    """A contender did not do the workload's job."""


def require(condition: object, expected: str) -> None:
    if not condition:
        raise WrongOutput(f"expected {expected}")


def with_workers(name: str, start: Callable[[int], Batches]) -> list[Contender]:
    return [Contender(name, partial(start, count), f"{count} workers") for count in (0, 2)]


def our_ways(
    plan: Callable[[], Iterable[Any]], start: Callable[[Any], Batches], **options: Any
) -> list[Contender]:
    """The pipe by itself, and under a DataLoader's workers, where it must beat the peers'."""
    return [
        Contender("shardpipe", lambda: start(plan())),
        Contender("shardpipe", lambda: start(loaded(plan(), 2, **options)), _WORKERS, 1),
    ]


def loaded(pipe: Any, workers: int, **options: Any) -> DataLoader:
    return DataLoader(pipe, None, num_workers=workers, persistent_workers=workers > 0, **options)


def epochs(loader: Iterable[Any], set_epoch: Callable[[int], None] | None = None) -> Batches:
    """Pass over `loader` again and again, so that starting an epoch is part of the cost."""
    for epoch in itertools.count():
        if set_epoch:
            set_epoch(epoch)
        empty = True
        for batch in loader:
            empty = False
            yield batch
        require(not empty, f"a batch in epoch {epoch}")


@contextmanager
def one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@contextmanager
def _running(contender: Contender) -> Iterator[Batches]:
    try:
        with closing(contender.start()) as batches:
            yield batches
    except Exception as error:
        error.add_note(f"in {contender.label}")
        raise
    gc.collect()  # some loaders stop their workers only when collected


def on_threads(make: Callable[[int], Any], ahead: int = 4, threads: int = 2) -> Batches:
    """`make(0)`, `make(1)` and so on, for a sketch. It may use `ahead + 1` buffers in turn."""
    with one_thread(), ThreadPoolExecutor(threads) as pool:
        calls = deque(pool.submit(make, number) for number in range(ahead))
        for number in itertools.count(ahead):
            yield calls.popleft().result()
            calls.append(pool.submit(make, number))


def _rate(batches: Batches, seconds: float) -> float:
    next(batches)  # imports and the start of workers are not timed
    rows, elapsed, start = 0, 0.0, time.perf_counter()
    while elapsed < seconds:
        rows += len(next(batches))
        elapsed = time.perf_counter() - start
    return rows / elapsed


def check_job(job: Job) -> None:
    with _running(Contender("shardpipe", lambda: job.start(job.plan()))) as batches:
        job.check(batches)


def time_job(plan: Callable[[], Iterable[Any]], start: Callable[[Any], Batches]) -> float:
    with _running(Contender("shardpipe", lambda: start(plan()))) as batches:
        return _rate(batches, SECONDS)


def time_pairs(
    ours: Callable[[], float], theirs: Callable[[], float], seconds: float, least: int
) -> list[tuple[float, float]]:
    """Both sides' rates in each round, for `seconds` and at least `least` rounds.

    The sides take turns to go first, so that a drift in the machine's speed favours neither.
    """
    pairs, end = [], time.perf_counter() + seconds
    while len(pairs) < least or time.perf_counter() < end:
        pairs.append((theirs(), ours())[::-1] if len(pairs) % 2 else (ours(), theirs()))
    return pairs


def race(
    ours: Sequence[Contender],
    peers: Sequence[Contender],
    *,
    check: Callable[[Batches], None],
    target: float | None,
    unit: str = "rows",
    rounds: int | None = None,
    stretch: int = 1,
    ceiling: Contender | None = None,
) -> list[Result]:
    """Median rates. The first of `ours` has to reach `target` times the fastest peer.

    A round lasts `stretch` times the usual, where a few batches made ahead would sway it.
    `ceiling` is a bare sketch of the work that no exact loader can avoid.
    """
    everyone = filter(None, (ceiling, *ours, *peers))
    samples: dict[Contender, list[float]] = {contender: [] for contender in everyone}
    for contender in samples:
        with _running(contender) as batches:
            check(batches)
    rounds = rounds or REPEATS
    for repeat in range(rounds):  # in turn, so that a slow spell of the machine hits them all
        print(f"  round {repeat + 1} of {rounds}", file=sys.stderr, flush=True)
        for contender, rates in samples.items():
            with _running(contender) as batches:
                rates.append(_rate(batches, stretch * SECONDS))
    results = judge(ours, peers, samples, target, unit)
    if ceiling:
        results.append(judge([ceiling], peers, samples, None, unit)[0])
        for own in (contender for contender in ours if contender.setup != _WORKERS):
            share = statistics.median(map(truediv, samples[own], samples[ceiling]))
            results.append(Result(f"{own.label}, share of the ceiling", f"{share:.0%}"))
    return results


def judge(
    ours: Sequence[Contender],
    peers: Sequence[Contender],
    samples: dict[Contender, list[float]],
    target: float | None,
    unit: str,
) -> list[Result]:
    """A ratio is the median of the rounds' own ratios, against the peer that makes it least."""
    rates = {contender: statistics.median(own) for contender, own in samples.items()}
    best: dict[str, Contender] = {}
    for peer in sorted(peers, key=rates.__getitem__, reverse=True):
        best.setdefault(peer.name, peer)
    results = []
    for contender in (*ours, *best.values()):
        alike = contender in ours and contender.setup == _WORKERS
        rivals = [peer for peer in peers if peer.setup.endswith(_WORKERS) or not alike]
        rounds = (map(truediv, samples[contender], samples[peer]) for peer in rivals)
        ratio = min(map(statistics.median, rounds))
        wanted = target if contender is ours[0] else contender.target
        verdict = (f"{wanted:g}x", ratio >= wanted) if wanted else ("", None)
        measured = rate(rates[contender], unit)
        results.append(Result(contender.label, measured, f"{ratio:.2f}x", *verdict))
    return results
