"""What it costs to steer a run over 10^8 shuffled, packed and mixed documents."""

import gc
import statistics
import time
from collections.abc import Callable
from itertools import islice
from pathlib import Path

import numpy as np

import shardpipe as sp
from bench.harness import require
from bench.report import Result
from bench.workloads.seek import DOCUMENTS, SOURCES, write

RANKS, RAMP, ROUNDS, STEPS = 8, {0: 32, 10**6: 64}, 7, 10
FEW = 300_000  # documents in a source whose tokens are all read, and fit in memory


def plan(prefixes: list[Path], length: int, shuffled: bool = True) -> sp.Pipe:
    packs = [sp.read_megatron(prefix).shuffle().pack(length) for prefix in prefixes]
    packs = [own.shuffle() for own in packs] if shuffled else packs
    mixed = sp.mix(packs, range(1, SOURCES + 1), by="input_ids", max_epochs=4)
    return mixed.sharding_filter(rank=0, world_size=RANKS).batch(global_size=RAMP).collate()


def timed(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1e3


def tokens(pipe: sp.Pipe) -> int:
    return sum(own["tokens"] for own in pipe.consumed().values())


def steer(prefixes: list[Path], steps: int) -> list[float]:
    """New pipes each time, so that only the cache folder is warm. Each time is to a batch."""
    gc.collect()  # or unmapping the last round's indexes would be timed
    pipe, longer = plan(prefixes, 2048), plan(prefixes, 8192)
    next(batches := iter(pipe))
    advance = timed(lambda: (pipe.advance(steps), next(batches)))
    first = timed(pipe.consumed)
    each = [timed(pipe.consumed) for _ in islice(batches, STEPS)]
    state, used = pipe.state_dict(), tokens(pipe)
    batches.close()
    resume = timed(lambda: (longer.load_state_dict(state), next(iter(longer))))
    require(0 <= state["position"] * 2048 - used < 4 * SOURCES * 2048, "full packs")
    require(0 <= used + 64 * 8192 - tokens(longer) < 8192, "one more step of longer packs")
    return [advance, first, resume, statistics.mean(each)]


def time_pass(pipe: sp.Pipe) -> float:
    next(batches := iter(pipe))
    return timed(lambda: sum(1 for _ in islice(batches, 2000)))


def make(folder: Path, name: str, documents: int) -> list[Path]:
    prefixes = [folder / f"{name}-{number}" for number in range(SOURCES)]
    for number, prefix in enumerate(prefixes):
        if not prefix.with_suffix(".idx").exists():
            write(prefix, documents, number)
    return prefixes


def run(folder: Path) -> list[Result]:
    prefixes = make(folder, "part", DOCUMENTS // SOURCES)
    steer(prefixes, 10**5)  # builds the indexes
    far = np.random.default_rng(0).integers(10**5, 3 * 10**5, ROUNDS).tolist()
    medians = np.median([steer(prefixes, steps) for steps in far], axis=0).tolist()
    names = "advance", "the first consumed()", "a resume at 8,192", "consumed() at each step"
    results = [
        Result(name, f"{ms:.2f} ms", target=f"under {most} ms", met=ms < most)
        for name, ms, most in zip(names, medians, (100, 100, 100, 1), strict=True)
    ]
    few = make(folder, "few", FEW)
    rounds = [[time_pass(plan(few, 2048, own)) for own in (False, True)] for _ in range(4)][1:]
    ratio = statistics.median(plain / shuffled for plain, shuffled in rounds)
    return [*results, Result("the rate with a shuffle after pack, to without", f"{ratio:.2f}x")]
