"""This checkout against a commit, on shardpipe's side of the main workloads.

Each version lives in a process of its own, which runs this module. They are plain subprocesses,
since shardpipe takes a child of multiprocessing for a worker and uses fewer threads there.
"""

import importlib
import io
import os
import pickle
import pkgutil
import statistics
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from bench import report
from bench.harness import Job, check_job, require, time_job, time_pairs

WORKLOADS = ["tokens", "chain", "images", "table", "jsonl", "tar", "jpeg", "packing"]
ROOT = Path(__file__).parents[2]
SECONDS, LEAST_ROUNDS = 22, 6  # for each workload

Version = Callable[..., Any]  # calls `function(*arguments)` in that version's process


def extract_package(commit: str, folder: Path) -> Path:
    command = ["git", "-C", ROOT, "archive", "--end-of-options", commit, "pipes"]
    archived = subprocess.run(command, stdout=subprocess.PIPE)
    if archived.returncode:
        sys.exit(f"--against needs a commit that has pipes/, and git cannot archive {commit!r}")
    with tarfile.open(fileobj=io.BytesIO(archived.stdout)) as archive:
        archive.extractall(folder, filter="data")
    return folder / "pipes"


def serve() -> None:
    """Answer pickled calls until standard input ends. What they print goes to standard error."""
    with open(os.dup(1), "wb", buffering=0) as replies:
        os.dup2(2, 1)
        while sys.stdin.buffer.peek():
            pickle.dump(pickle.load(sys.stdin.buffer)(), replies)


@contextmanager
def start_version(pipes: Path, cache: Path, **variables: str) -> Iterator[Version]:
    path = os.pathsep.join(map(str, [pipes, ROOT / "scripts"]))
    env = {**os.environ, "PYTHONPATH": path, "SHARDPIPE_CACHE": str(cache), **variables}
    command = [sys.executable, "-P", "-m", __name__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env) as child:

        def call(function: Callable[..., Any], *arguments: Any) -> Any:
            pickle.dump(partial(function, *arguments), child.stdin)
            child.stdin.flush()
            if not child.stdout.peek():
                sys.exit(f"the shardpipe in {pipes} failed; its error is above")
            return pickle.load(child.stdout)

        found = Path(call(pkgutil.resolve_name, "shardpipe:__file__"))
        require(found.is_relative_to(pipes), f"shardpipe from {pipes}, not {found}")
        yield call


def compare_job(job: Job, versions: Sequence[Version]) -> list[str]:
    """The cells of one workload's row. The check also builds each version's indexes."""
    for version in versions:
        version(check_job, job)
    sides = (partial(version, time_job, job.plan, job.start) for version in versions)
    pairs = time_pairs(*sides, SECONDS, LEAST_ROUNDS)
    rates = [report.rate(statistics.median(own), job.unit) for own in zip(*pairs, strict=True)]
    ratios = [ours / theirs for ours, theirs in pairs]
    low, median, high = statistics.quantiles(ratios, method="inclusive")
    spreads = f"{low:.2f} to {high:.2f}", f"{min(ratios):.2f} to {max(ratios):.2f}"
    return [*rates, f"{median:.2f}x", *spreads, str(len(pairs))]


def compare(commit: str, names: Sequence[str]) -> str:
    rows = [["Workload", "This checkout", commit, "Median ratio", "Quartiles", "Range", "Rounds"]]
    with (
        tempfile.TemporaryDirectory(prefix="shardpipe-bench-") as top,
        start_version(ROOT / "pipes", Path(top, "our-cache")) as ours,
        start_version(extract_package(commit, Path(top)), Path(top, "their-cache")) as theirs,
    ):
        for name in names:
            with tempfile.TemporaryDirectory(dir=top) as folder:
                job = importlib.import_module(f"bench.workloads.{name}").prepare(Path(folder))
                os.sync()  # or writing the data back to disk would slow the first rounds
                rows.append([name, *compare_job(job, [ours, theirs])])
            print(*rows[-1], sep="  ", file=sys.stderr, flush=True)
    return report.markdown(rows)


if __name__ == "__main__":
    serve()
