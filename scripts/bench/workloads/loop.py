"""What a training loop feels of each workload, and what a workload keeps on a busy machine."""

import importlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from itertools import repeat
from pathlib import Path
from typing import Any

import torch

from bench.against import ROOT, start_version
from bench.harness import Batches, Job, epochs, time_job
from bench.report import Result

NAMES = "tokens", "images", "table", "jsonl", "jpeg", "packing"
NAMES += "photos", "pixels", "speech", "clips"
LEAST_STEP, SECONDS, WARM_SECONDS, OPERATIONS, ROUNDS = 0.005, 1.5, 0.7, 4000, 3


def time_batch(pipe: Any) -> float:
    """The seconds that a batch takes when the loop does nothing else."""
    with closing(epochs(pipe)) as batches:
        for _ in range(20):  # an early batch may wait seconds for a kernel to load
            next(batches)
        count, start = 0, time.perf_counter()
        while (seconds := time.perf_counter() - start) < 1:
            next(batches)
            count += 1
    return seconds / count


def time_loop(batches: Iterator[Any], step: Callable[[], None], count: int) -> tuple[float, float]:
    """The seconds that `count` steps take, and the longest wait for a batch."""
    worst, start = 0.0, time.perf_counter()
    for _ in range(count):
        asked = time.perf_counter()
        next(batches)
        worst = max(worst, time.perf_counter() - asked)
        step()
    return time.perf_counter() - start, worst


def measure_slowdown(
    start: Callable[[int], Batches], step: Callable[[], None]
) -> tuple[float, float]:
    """The median slowdown and the worst wait of some rounds.

    `start(count)` gives batches, with the end of any epoch after so many.
    """
    seconds = time_loop(repeat(None), step, 5)[0] / 5
    warm, count = max(int(WARM_SECONDS / seconds), 8), max(int(SECONDS / seconds), 20)
    slowdowns, waits = [], []
    for _ in range(ROUNDS):
        with closing(start(warm + count // 2)) as batches:
            time_loop(batches, step, warm)
            fed, worst = time_loop(batches, step, count)
        alone = time_loop(repeat(None), step, count)[0]
        slowdowns.append(fed / alone - 1)
        waits.append(worst)
    return statistics.median(slowdowns), max(waits)


def start_near_end(pipe: Any, count: int) -> Batches:
    pipe.seek(max(len(pipe) - count, 0))
    return epochs(pipe)


def launch_operations(then: float) -> None:
    """As a loop that launches kernels, each call letting go of the GIL, and then waits for them."""
    value = torch.ones(8)
    for _ in range(OPERATIONS):
        value = value * value
    time.sleep(then)


@contextmanager
def busy_neighbour() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def measure_kept(job: Job, cache: Path) -> tuple[float, float]:
    """The shares of its rate that it keeps beside a busy process, and with OMP_NUM_THREADS=1."""
    shares = []
    with (
        start_version(ROOT / "pipes", cache) as usual,
        start_version(ROOT / "pipes", cache, OMP_NUM_THREADS="1") as single,
    ):
        for _ in range(ROUNDS):
            rate = usual(time_job, job.plan, job.start)
            with busy_neighbour():
                beside = usual(time_job, job.plan, job.start)
            shares.append((beside / rate, single(time_job, job.plan, job.start) / rate))
    beside, single_share = map(statistics.median, zip(*shares, strict=True))
    return beside, single_share


def judge(name: str, job: Job) -> list[Result]:
    step = max(LEAST_STEP, 2 * time_batch(pipe := job.plan()))
    start, launch = partial(start_near_end, pipe), partial(launch_operations, step)
    sleeping, worst = measure_slowdown(start, partial(time.sleep, step))
    label, most = f"{name}, sleeping {step * 1e3:.0f} ms a step", f"{step * 1e3:.0f} ms"
    slower, _ = measure_slowdown(start, launch)
    ceiling = []
    if name == "pixels":
        bare = importlib.import_module("bench.workloads.pixels").bare
        least, _ = measure_slowdown(lambda count: bare(), launch)
        share = f"{least:.1%} slower; our loop has {(1 + least) / (1 + slower):.0%} of its rate"
        ceiling.append(Result(f"{name}, a bare sketch beside those operations", share))
    beside, single = measure_kept(job, Path(os.environ["SHARDPIPE_CACHE"]))
    return [
        Result(label, f"{sleeping:.1%} slower", "", "3%", sleeping <= 0.03),
        Result(f"{name}, its worst wait", f"{worst * 1e3:.1f} ms", "", most, worst <= step),
        Result(
            f"{name}, {OPERATIONS:,} operations", f"{slower:.1%} slower", "", "10%", slower <= 0.1
        ),
        *ceiling,
        Result(f"{name}, beside a busy process", f"{beside:.0%} kept", "", "50%", beside >= 0.5),
        Result(f"{name}, OMP_NUM_THREADS=1", f"{single:.0%} kept", "", "", None),
    ]


def run(folder: Path) -> list[Result]:
    results = []
    for name in NAMES:
        with tempfile.TemporaryDirectory(dir=folder) as own:
            job = importlib.import_module(f"bench.workloads.{name}").prepare(Path(own))
            os.sync()  # or writing the data back to disk would slow the first rounds
            results += judge(name, job)
    return results
