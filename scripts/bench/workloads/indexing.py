"""The first scan of JSON Lines and tar files, and private memory over an epoch of each size."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bench.harness import REPEATS, require
from bench.report import Result, rate
from bench.workloads.start import at_most, megabytes
from shardpipe import read_jsonl, read_tar
from shardpipe.storage import cache


def seconds(reader: Callable[[list[str]], Any], files: list[str], rows: int) -> float:
    times = []
    for _ in range(REPEATS):
        cache.clear()
        start = time.perf_counter()
        pipe = reader(files)
        times.append(time.perf_counter() - start)
        require(len(pipe) == rows, f"{rows} rows")
    return statistics.median(times)


def at_least(name: str, value: float, target: float, unit: str) -> Result:
    return Result(name, rate(value, unit), target=rate(target, unit), met=value >= target)


def probe(files: list[str]) -> float:
    before = megabytes("RssAnon")
    return max(megabytes("RssAnon") for _ in read_jsonl(files).shuffle().batch(64)) - before


def probe_afresh(files: list[str]) -> float:
    command = [sys.executable, "-m", __name__, *files]
    return float(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def run(folder: Path) -> list[Result]:
    from bench.workloads import jpeg, jsonl, tar  # which a probe does not need

    texts = jsonl.documents()
    lines, shards = jsonl.write(folder, texts), tar.write(folder, jpeg.pictures())
    size = sum(Path(file).stat().st_size for file in lines)
    results = [
        at_least("JSON Lines", size / seconds(read_jsonl, lines, jsonl.ROWS), 1e9, "B"),
        at_least("tar", 2 * tar.ROWS / seconds(read_tar, shards, tar.ROWS), 2e5, "members"),
    ]
    short = [text[:100] for text in texts]
    small, large = (probe_afresh(jsonl.write(folder, short, rows)) for rows in (10**5, 10**6))
    return [
        *results,
        at_most("private memory, 10^6 documents", large, 64, "MB"),
        at_most("the same, less that of 10^5", large - small, 8, "MB"),
    ]


if __name__ == "__main__":
    print(probe(sys.argv[1:]))
