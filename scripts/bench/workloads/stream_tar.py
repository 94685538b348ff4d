"""The `tar` workload's job with `index=False`, behind a store with 20 ms of delay."""

from functools import partial
from pathlib import Path

import shardpipe as sp
from bench import streaming
from bench.harness import our_ways, race, with_workers
from bench.report import Result
from bench.workloads import jpeg, tar

SHARDS = 64


def plan(urls: list[str]) -> sp.Pipe:
    return sp.read_tar(urls, index=False).shuffle().batch(tar.BATCH).collate()


def run(folder: Path) -> list[Result]:
    files = tar.write(folder / "files", jpegs := jpeg.pictures())
    streaming.link(folder / "shards", files, SHARDS, "tar")
    with streaming.store(folder) as server:
        urls = [f"{server.url}/shards/{number:06}.tar" for number in range(SHARDS)]
        rows = sp.read_tar(urls, index=False).shuffle()
        fetched = streaming.measure_waste(server, rows, 8, files, tar.ROWS)
        ours = streaming.warmed(our_ways(partial(plan, urls), tar.ours))
        peers = streaming.warmed(with_workers("WebDataset", partial(tar.web, urls)))
        check = partial(tar.check, jpegs)
        return [
            *race(ours, peers, check=check, target=2, unit="samples", rounds=3, stretch=2),
            fetched,
        ]
