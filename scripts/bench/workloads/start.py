"""Time and memory to the first shuffled batch, each in a fresh process. Needs Linux's /proc."""

import itertools
import json
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

from bench.harness import require
from bench.report import Result
from shardpipe import arange  # by name, because the package imports a name when it is first used

SMALL, LARGE, HUGE = 10**6, 10**8, 10**9
BATCH, STEPS, REPEATS = 32, 3000, 3


def megabytes(field: str) -> float:
    status = Path("/proc/self/status").read_text()
    return int(re.findall(rf"{field}:\s*(\d+) kB", status)[0]) * 1024 / 1e6


def probe(rows: int) -> dict[str, float]:
    resident, private, start = megabytes("VmRSS"), megabytes("RssAnon"), time.perf_counter()
    pipe = arange(rows).shuffle().sharding_filter(rank=0, world_size=8).batch(BATCH).collate()
    batches = iter(pipe)
    first = next(batches)
    figures = {"ms": (time.perf_counter() - start) * 1e3, "peak": megabytes("VmHWM") - resident}
    later = sum(map(len, itertools.islice(batches, STEPS)))
    figures["private"] = megabytes("RssAnon") - private

    values = set(first.tolist())
    require(len(values) == BATCH and later == BATCH * STEPS, f"batches of {BATCH} distinct rows")
    require(0 <= min(values) < rows // 2 < max(values) < rows, "rows from all over the range")
    return figures


def probe_afresh(rows: int) -> dict[str, float]:
    command = [sys.executable, "-m", __name__, str(rows)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def at_most(name: str, value: float, limit: float, unit: str) -> Result:
    return Result(name, f"{value:.1f} {unit}", target=f"at most {limit} {unit}", met=value <= limit)


def run(folder: Path) -> list[Result]:
    rounds = [{rows: probe_afresh(rows) for rows in (SMALL, LARGE, HUGE)} for _ in range(REPEATS)]

    def median(rows: int, figure: str) -> float:
        return statistics.median(probes[rows][figure] for probes in rounds)

    growth = median(HUGE, "private") - median(SMALL, "private")
    return [
        at_most("first batch of 10^8 rows", median(LARGE, "ms"), 20, "ms"),
        at_most("its peak memory beyond the imports", median(LARGE, "peak"), 20, "MB"),
        at_most("private memory, 10^9 rows less 10^6", growth, 2, "MB"),
    ]


if __name__ == "__main__":
    print(json.dumps(probe(int(sys.argv[1]))))
