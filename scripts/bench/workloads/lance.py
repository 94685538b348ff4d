"""A shuffled click log of 41 columns in Lance, as batches of 4,096."""

import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import lance
from lance.sampler import ShardedBatchSampler

import shardpipe as sp
from bench import libraries
from bench.harness import Contender
from bench.libraries import ByBatch, Scan, by_batch, columns_of, mixed, whole_epochs
from bench.report import Result

ROWS, BATCH = 2_000_000, 4096


def sampled(path: Path) -> Iterator[Any]:
    """Lance's own sampler shuffles whole batches, so their rows are mixed afterwards."""
    sampler = ShardedBatchSampler(0, 1, randomize=True)
    return mixed(sampler(lance.dataset(path), batch_size=BATCH), BATCH)


def run(folder: Path) -> list[Result]:
    warnings.filterwarnings("ignore", "lance is not fork-safe")
    table, path = libraries.click_log(ROWS), folder / "log.lance"
    lance.write_dataset(table, path)
    taking = ByBatch(ROWS, partial(lance.dataset, path), lambda own, at: columns_of(own.take(at)))
    peers = [
        Contender("Lance's sampler", partial(whole_epochs, Scan(partial(sampled, path)))),
        by_batch("Lance's take", taking, BATCH),
    ]
    return libraries.compare("Lance", partial(sp.read, path), peers, columns_of(table), BATCH, 1)
