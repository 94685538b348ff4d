"""The command line from a cold start: `--help`, one step of 10^9 rows, and a check of 10^8."""

import json
import os
import statistics
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import shardpipe as sp
from bench.harness import require
from bench.report import Result

REPEATS, RANKS, RANK, STEP, BATCH = 5, 32, 17, 81_000, 32
SCRIPT = f"""
import shardpipe as sp
def plan(rows):
    return sp.arange(rows).shuffle().sharding_filter().batch({BATCH}).collate()
huge, large = plan(10**9), plan(10**8)
"""


def _timed(env: dict[str, str], *arguments: object) -> tuple[float, str]:
    start = time.perf_counter()
    command = [sys.executable, *map(str, arguments)]
    out = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, env=env).stdout
    return time.perf_counter() - start, out


def under(name: str, seconds: list[float], limit: float) -> Result:
    median = statistics.median(seconds)
    return Result(name, f"{median:.2f} s", target=f"under {limit} s", met=median < limit)


def run(folder: Path) -> list[Result]:
    # An installed package has its bytecode, which a checkout may be kept from writing.
    env = {**os.environ, "PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(folder / "pyc")}
    timed = partial(_timed, env)
    (script := folder / "plans.py").write_text(SCRIPT)
    pipe = sp.arange(10**9).shuffle().sharding_filter(rank=RANK, world_size=RANKS).batch(BATCH)
    command, ranks = ("-m", "shardpipe"), ("--world-size", RANKS)
    one_step = "--rank", RANK, "--step", STEP, "--limit", 1
    helps, dumps = [], []
    timed(*command, "dump", f"{script}:huge", *ranks, *one_step)
    for _ in range(REPEATS):
        seconds, out = timed(*command, "--help")
        require("dump" in out, "the commands' names")
        helps.append(seconds)
        seconds, out = timed(*command, "dump", f"{script}:huge", *ranks, *one_step)
        require(json.loads(out) == pipe[STEP], "that rank's batch")
        dumps.append(seconds - timed("-c", "import torch")[0])
    seconds, out = timed(*command, "check", f"{script}:large", *ranks, "--workers", 2, "--json")
    require(json.loads(out)["sources"][0]["delivered"] == 10**8, "every row to be counted")
    return [
        under("--help", helps, 0.3),
        under("dump of one step of 10^9 rows, beyond importing torch", dumps, 0.5),
        Result("check of 10^8 rows on 32 ranks with 2 workers each", f"{seconds:.1f} s"),
    ]
