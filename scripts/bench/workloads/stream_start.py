"""A new node's first shuffled batch with `index=False`, as rank 3 of 32, in a fresh process."""

import subprocess
import sys
import time
from pathlib import Path

from bench.harness import require
from bench.report import Result
from bench.workloads.start import at_most
from shardpipe import read

BATCH, SECONDS, MEGABYTES = 64, 2, 256
PHOTO_BYTES, LARGE_BYTES = 110_000, 600 * 10**6


def probe(url: str) -> float:
    start = time.perf_counter()
    rows = read(url, index=False).shuffle().sharding_filter(rank=3, world_size=32, uneven="allow")
    batch = next(batches := iter(rows.batch(BATCH).collate()))
    seconds = time.perf_counter() - start
    require({*map(len, batch.values())} == {BATCH}, "a whole batch")
    batches.close()
    return seconds


def run(folder: Path) -> list[Result]:
    import numpy as np

    from bench import streaming
    from bench.workloads import jpeg, jsonl

    rng, texts = np.random.default_rng(0), jsonl.documents()
    photos = [rng.bytes(PHOTO_BYTES) for _ in range(jpeg.PICTURES)]
    (frame,) = streaming.write_texts(folder, "jsonl.zst", texts, 1, 20_000)
    with (large := folder / "large").open("wb") as file:  # zstd frames may follow one another
        while file.tell() < LARGE_BYTES:
            file.write(Path(frame).read_bytes())
    shards = {
        "tar": [jpeg.write(folder / "photos", range(1000), photos)],
        "parquet": streaming.write_texts(folder, "parquet", texts, 1, 100_000),
        "jsonl.zst": [str(large)],
    }
    results = []
    with streaming.store(folder) as server:
        for suffix, count in ("tar", 100), ("tar", 100_000), ("parquet", 1000), ("jsonl.zst", 1000):
            pattern = streaming.link(folder / f"{count}-{suffix}", shards[suffix], count, suffix)
            command = [sys.executable, "-m", __name__, f"{server.url}/{pattern}"]
            seconds = float(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
            name = (
                f"{count:,} {suffix} shards of {Path(shards[suffix][0]).stat().st_size // 10**6} MB"
            )
            results += [
                at_most(name, seconds, SECONDS, "s"),
                at_most(f"{name}, fetched", server.take_counts()[1] / 1e6, MEGABYTES, "MB"),
            ]
    return results


if __name__ == "__main__":
    print(probe(sys.argv[1]))
