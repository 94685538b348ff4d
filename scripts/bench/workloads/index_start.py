"""A new node's first shuffled batch with `index=`, in a fresh process with an empty cache."""

import json
import subprocess
import sys
import threading
import time
from pathlib import Path

from bench.harness import require
from bench.report import Result
from bench.workloads.start import at_most, megabytes
from shardpipe import read

BATCH, PHOTO_BYTES = 64, 110_000


def probe(url: str, index: str, ranks: int) -> dict[str, float]:
    peak, ended = [0.0], threading.Event()

    def watch() -> None:
        while not ended.wait(0.01):
            peak[0] = max(peak[0], megabytes("RssAnon"))

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    rows = read(url, index=index, **{"columns": ["text"]} if "parquet" in url else {})
    rows = rows.shuffle(lanes=ranks if ranks > 64 else None)
    rows = rows.pack(4096) if url.endswith(".bin") else rows
    batches = iter(rows.sharding_filter(rank=3, world_size=ranks).batch(BATCH).collate())
    batch, seconds = next(batches), time.perf_counter() - start
    require({*map(len, batch.values())} == {BATCH}, "a whole batch")
    ended.set()
    batches.close()
    return {"seconds": seconds, "private": max(peak[0], megabytes("RssAnon"))}


def write_fineweb(path: Path) -> str:
    """FineWeb's columns and row groups, with shorter texts."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.parquet as pq

    rng, ids = np.random.default_rng(0), range(1000)
    columns = {name: [rng.bytes(20).hex() for _ in ids] for name in ("id", "url", "date")}
    columns |= {name: [name] * 1000 for name in ("dump", "file_path", "language")}
    columns |= {"language_score": rng.random(1000), "token_count": rng.integers(2000, size=1000)}
    group = pa.table({"text": [rng.bytes(150).hex() for _ in ids], **columns})
    with pq.ParquetWriter(path, group.schema) as writer:
        for rows in [1000] * 1049 + [617]:
            writer.write_table(group.slice(0, rows))
    return str(path)


def run(folder: Path) -> list[Result]:
    import numpy as np

    from bench import linked, streaming
    from bench.workloads import jpeg, seek
    from shardpipe.storage import cache

    rng = np.random.default_rng(0)
    photos = [rng.bytes(PHOTO_BYTES) for _ in range(jpeg.PICTURES)]
    tar = jpeg.write(folder / "photos.tar", range(1000), photos)
    seek.write(folder / "documents", 10**6, 0)
    cases = {
        "100 tar shards": (tar, 100, 32),
        "100,000 tar shards": (tar, 100_000, 32),
        "100,000 tar shards, 4,096 ranks": (tar, 100_000, 4096),
        "FineWeb's shape, 512 ranks": (write_fineweb(folder / "web.parquet"), 25_000, 512),
        "10^9 packed documents, 512 ranks": (str(folder / "documents.bin"), 1000, 512),
    }
    results, made = [], {}
    with streaming.store(folder) as server:
        for number, (name, (file, count, ranks)) in enumerate(cases.items()):
            if (file, count) not in made:
                suffix = file.rpartition(".")[2]
                made[file, count] = linked.link(
                    folder / str(number), [file], count, suffix, server.url
                )
            cache.clear()
            command = [sys.executable, "-m", __name__, *made[file, count], str(ranks)]
            found = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
            results += [
                at_most(name, found["seconds"], 2 if file == tar else 3, "s"),
                at_most(f"{name}, fetched", server.take_counts()[1] / 1e6, 256, "MB"),
                at_most(f"{name}, private memory", found["private"], 700, "MB"),
            ]
    return results


if __name__ == "__main__":
    print(json.dumps(probe(sys.argv[1], sys.argv[2], int(sys.argv[3]))))
