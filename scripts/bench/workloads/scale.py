"""What must not grow with the data or the ranks.

Each pass over files runs in a fresh process. Needs Linux's /proc, and 8 GB of disk and page cache.
"""

import itertools
import json
import os
import pickle
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import torch

import shardpipe as sp
from bench.harness import require
from bench.report import Result
from bench.workloads.start import at_most, megabytes

REPEATS, SECONDS, FLAT = 3, 10, 1.25


def probe() -> tuple[float, float]:
    """Seconds for each output of a pass, with what it reads ahead; and the most private memory."""
    pipe, peak, count = pickle.load(sys.stdin.buffer), 0.0, 0
    next(iter(pipe))  # imports are not timed
    start = checked = time.perf_counter()
    for _ in pipe:
        count += 1
        if (now := time.perf_counter()) > checked + 0.02:
            peak, checked = max(peak, megabytes("RssAnon")), now
        if now > start + SECONDS:
            break
    return (now - start) / count, peak


def afresh(pipe: sp.Pipe) -> list[float]:
    command, options = [sys.executable, "-m", __name__], {"check": True, "stdout": subprocess.PIPE}
    return json.loads(subprocess.run(command, input=pickle.dumps(pipe), **options).stdout)


def flat(name: str, small: list[float], large: list[float]) -> Result:
    ratio = statistics.median(large) / statistics.median(small)
    return Result(name, f"{ratio:.2f}x", target=f"at most {FLAT}x", met=ratio <= FLAT)


def warm(files: Sequence[Path]) -> None:
    """A virtual machine may take back the pages that have been idle for a while."""
    buffer = bytearray(2**22)
    for path in files:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def tenfold(name: str, small: sp.Pipe, large: sp.Pipe, files: Sequence[Path] = ()) -> list[Result]:
    rounds = []
    for _ in range(REPEATS):
        warm(files)
        rounds.append([*afresh(small), *afresh(large)])
    seconds, memory, more_seconds, more_memory = map(list, zip(*rounds, strict=True))
    return [
        flat(f"{name}, tenfold: time for a row", seconds, more_seconds),
        flat(f"{name}, tenfold: private memory", memory, more_memory),
    ]


def copies(files: list) -> list[Path]:
    """Ten of each, all written alike: how a file is written decides what it costs to map."""
    made = []
    for number, path in itertools.product(range(10), map(Path, files)):
        made.append(path.with_stem(f"{path.stem}-{number}"))
        made[-1].write_bytes(path.read_bytes())
    os.sync()
    return made


def workloads(folder: Path) -> Iterator[tuple[str, Callable[..., sp.Pipe], list]]:
    """Each one's data is written when it is due."""
    from bench.workloads import images, jpeg, jsonl, packing, table, tar, tokens

    def from_npy(files: list[Path]) -> sp.Pipe:
        return images.plan(sp.read_npy(image=files[::2], label=files[1::2]))

    tokens.write(folder / "parts", folder / "joined.bin")
    yield "tokens", tokens.plan, sorted((folder / "parts").iterdir())
    images.write(folder)
    yield "images", from_npy, [folder / "image.npy", folder / "label.npy"]
    table.write(folder)
    yield "table", table.plan, sorted(folder.glob("*.parquet"))
    yield "jsonl", jsonl.plan, jsonl.write(folder, jsonl.documents())
    yield "tar", tar.plan, tar.write(folder, jpeg.pictures())
    yield "jpeg", jpeg.plan, tar.write(folder, jpeg.pictures())
    yield "packing", packing.plan, packing.write(folder)[0]


def one_rank(rows: int, ranks: int) -> tuple[float, float]:
    """Seconds to the last rank's first batch, and for each later one."""
    start = time.perf_counter()
    rank = sp.arange(rows).shuffle().sharding_filter(rank=ranks - 1, world_size=ranks)
    batches = iter(rank.batch(32).collate())
    first, begun = next(batches), time.perf_counter()
    later = list(itertools.islice(batches, 20_000))
    end = time.perf_counter()
    seen = torch.cat([first, *later])
    require(len(seen.unique()) == 32 * 20_001 and seen.max() > 0.99 * rows, "distinct rows")
    return begun - start, (end - begun) / len(later)


def many_ranks() -> list[Result]:
    rounds = [[*one_rank(10**7, 8), *one_rank(10**12, 4096)] for _ in range(9)]
    start, step, more_start, more_step = map(list, zip(*rounds, strict=True))
    name = "10^12 rows on 4,096 ranks against 10^7 on 8"
    return [flat(f"{name}: start", start, more_start), flat(f"{name}: a step", step, more_step)]


def three_rows() -> Result:
    pipe, start = sp.arange(3).shuffle().batch(2).collate(), time.perf_counter()
    require(sum(len(batch) for _ in range(500) for batch in pipe) == 1500, "three rows an epoch")
    return at_most("an epoch of three rows", (time.perf_counter() - start) / 500 * 1e3, 2, "ms")


def run(folder: Path) -> list[Result]:
    from bench.workloads import chain

    results = [three_rows(), *many_ranks()]
    small, large = (chain.plan(sp.arange(rows)) for rows in (chain.ROWS, 10 * chain.ROWS))
    results += tenfold("chain", small, large)
    (data := folder / "data").mkdir()
    for name, plan, files in workloads(data):
        many = copies(files)
        results += tenfold(name, plan(many[: len(files)]), plan(many), many)
        shutil.rmtree(data)
        data.mkdir()
    return results


if __name__ == "__main__":
    print(json.dumps(probe()))
