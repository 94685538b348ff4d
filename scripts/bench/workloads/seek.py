"""Time to the first batch at any step of 10^8 shuffled, mixed and packed documents."""

import statistics
import struct
import time
from pathlib import Path

import numpy as np

import shardpipe as sp
from bench.harness import require
from bench.report import Result

SOURCES, DOCUMENTS, LENGTH, BATCH, RANKS, SEEKS = 4, 10**8, 2048, 8, 8, 9


def write(prefix: Path, count: int, seed: int) -> None:
    """A Megatron pair. Its tokens are a hole in the file system, and read as zeros."""
    some = np.clip(np.random.default_rng(seed).lognormal(5.3, 1.0, 1_000_003), 4, 20_000)
    lengths = np.resize(some.astype("<i4"), count)
    ends = 2 * lengths.cumsum(dtype="<i8")
    with prefix.with_suffix(".idx").open("wb") as file:
        file.write(struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 8, count, count + 1))
        for array in lengths, ends - 2 * lengths, np.arange(count + 1, dtype="<i8"):
            array.tofile(file)
    with prefix.with_suffix(".bin").open("wb") as file:
        file.truncate(ends[-1])


def seek(prefixes: list[Path], step: int) -> float:
    """A new pipe each time, so that only the cache folder is warm."""
    start = time.perf_counter()
    sources = [sp.read_megatron(prefix).shuffle().pack(LENGTH) for prefix in prefixes]
    pipe = sp.mix(sources, range(1, SOURCES + 1)).sharding_filter(rank=0, world_size=RANKS)
    batch = next(iter(pipe.batch(BATCH).collate().seek(step)))
    elapsed = time.perf_counter() - start
    require(batch["segment_ids"].shape == (BATCH, LENGTH), f"a batch of {BATCH} packs")
    require(batch["segment_ids"].min() == 1 < batch["segment_ids"].max(), "full packs")
    return elapsed * 1e3


def run(folder: Path) -> list[Result]:
    prefixes = [folder / f"part-{number}" for number in range(SOURCES)]
    for number, prefix in enumerate(prefixes):
        write(prefix, DOCUMENTS // SOURCES, number)
    cold = seek(prefixes, 0)
    steps = np.random.default_rng(0).integers(0, 10**6, SEEKS).tolist()
    warm = statistics.median(seek(prefixes, step) for step in steps)
    return [
        Result("seek, with warm indexes", f"{warm:.0f} ms", target="under 100 ms", met=warm < 100),
        Result("building those indexes", f"{cold / 1e3:.1f} s"),
    ]
