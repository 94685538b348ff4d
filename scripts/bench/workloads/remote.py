"""An epoch of shuffled tar shards over HTTP on loopback, with and without 30 ms before each reply.

The cache holds no data at the start of any epoch.
"""

import statistics
import time
from pathlib import Path

import shardpipe as sp
from bench.harness import REPEATS, require
from bench.report import Result, rate
from bench.workloads import jpeg, tar
from shardpipe.storage import cache
from webserver import serving_apart

DELAY_MS, TARGET = 30, 0.7


def rates(url: str) -> tuple[float, float]:
    """Of the epoch alone, and of finding and indexing the files too."""
    cache.clear()
    start = time.perf_counter()
    pipe = sp.read_tar(url).shuffle().batch(tar.BATCH).collate()
    built = time.perf_counter()
    keys = [key for batch in pipe for key in batch["__key__"]]
    end = time.perf_counter()
    require(keys != sorted(keys) == [f"{key:08d}" for key in range(tar.ROWS)], "each sample once")
    return tar.ROWS / (end - built), tar.ROWS / (end - start)


def run(folder: Path) -> list[Result]:
    tar.write(folder, jpeg.pictures())
    with serving_apart(folder) as prompt, serving_apart(folder, DELAY_MS / 1000) as delayed:
        urls = [f"{each.url}/part-{{0..{tar.FILES - 1}}}.tar" for each in (prompt, delayed)]
        rounds = [[rates(url) for url in urls] for _ in range(REPEATS)]
    results = []
    for figure, name in enumerate(["an epoch", "indexing and an epoch"]):
        near, far = (statistics.median(each[side][figure] for each in rounds) for side in (0, 1))
        verdict = f"{far / near:.2f}x", f"{TARGET}x", far / near >= TARGET
        results += [
            Result(f"{name}, no delay", rate(near, "samples")),
            Result(f"{name}, {DELAY_MS} ms", rate(far, "samples"), *verdict),
        ]
    return results
