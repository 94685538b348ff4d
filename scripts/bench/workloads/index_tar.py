"""The `tar` workload's job with `index=`, behind a store with 20 ms of delay.

The cache is emptied before each round, and no round reaches a second epoch.
"""

from functools import partial
from pathlib import Path

import shardpipe as sp
from bench import linked, streaming
from bench.harness import our_ways, race, with_workers
from bench.report import Result
from bench.workloads import jpeg, tar
from bench.workloads.start import at_most
from shardpipe.storage import cache
from webserver import Server

SHARDS = 512


def plan(url: str, index: str, batch: int) -> sp.Pipe:
    cache.clear()
    return sp.read(url, index=index).shuffle().batch(batch).collate()


def measure_waste(server: Server, url: str, index: str, stored: float, ranks: int) -> Result:
    """Over one rank's pass. `stored` is the bytes of a row in its file."""
    cache.clear()
    server.take_counts()
    rows = sp.read(url, index=index).shuffle(lanes=ranks)
    used = sum(map(len, rows.sharding_filter(rank=3, world_size=ranks).batch(1000)))
    fetched = server.take_counts()[1] / used / stored
    result = at_most(f"bytes fetched for each used, on {ranks} ranks", fetched, 1.25, "x")
    return Result(result.name, f"{fetched:.2f}x", target=result.target, met=result.met)


def run(folder: Path) -> list[Result]:
    files = tar.write(folder / "files", jpegs := jpeg.pictures())
    with streaming.store(folder) as server:
        url, index = (
            f"{server.url}/{own}" for own in linked.link(folder / "shards", files, SHARDS, "tar")
        )
        stored = sum(Path(file).stat().st_size for file in files) / tar.ROWS
        waste = measure_waste(server, url, index, stored, 64)
        urls = [f"{server.url}/shards/{number:06}.tar" for number in range(SHARDS)]
        ours = our_ways(partial(plan, url, index, tar.BATCH), tar.ours)
        peers = with_workers("WebDataset", partial(tar.web, urls))
        check = partial(tar.check, jpegs)
        return [
            *race(ours, peers, check=check, target=2, unit="samples", rounds=3, stretch=2),
            waste,
        ]
