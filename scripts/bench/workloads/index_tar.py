"""The `tar` workload's job with `index=`, behind a store with 20 ms of delay.

The corpus is larger than the cache, which is emptied before each round.
"""

from functools import partial
from pathlib import Path

import shardpipe as sp
from bench import linked, streaming
from bench.harness import our_ways, race, with_workers
from bench.report import Result
from bench.workloads import jpeg, tar
from shardpipe.storage import cache

SHARDS = 512


def plan(url: str, index: str, batch: int) -> sp.Pipe:
    cache.clear()
    return sp.read(url, index=index).shuffle().batch(batch).collate()


def run(folder: Path) -> list[Result]:
    files = tar.write(folder / "files", jpegs := jpeg.pictures())
    with streaming.store(folder) as server:
        url, index = linked.link(folder / "shards", files, SHARDS, "tar", server.url)
        rows = sp.read(url, index=index).shuffle(lanes=64)
        waste = streaming.measure_waste(server, rows, 64, files, tar.ROWS)
        urls = [f"{server.url}/shards/{number:06}.tar" for number in range(SHARDS)]
        ours = our_ways(partial(plan, url, index, tar.BATCH), tar.ours)
        peers = with_workers("WebDataset", partial(tar.web, urls))
        check = partial(tar.check, jpegs)
        return [
            *race(ours, peers, check=check, target=2, unit="samples", rounds=3, stretch=2),
            waste,
        ]
