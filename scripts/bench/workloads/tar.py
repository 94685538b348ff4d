"""Shuffled JPEG bytes and classes from tar shards, in batches of 64."""

import itertools
import os
import sys
from collections.abc import Iterable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import webdataset
from torch.utils.data import DataLoader

import shardpipe as sp
from bench.harness import Batches, Job, epochs, our_ways, race, require, with_workers
from bench.report import Result
from bench.workloads import jpeg
from bench.workloads.jsonl import Rows, counted

BATCH, FILES, ROWS, CLASSES = 64, 8, 40_000, 1000


def write(folder: Path, jpegs: list[bytes], rows: int = ROWS) -> list[str]:
    folder.mkdir(exist_ok=True)
    cuts = itertools.pairwise(rows * part // FILES for part in range(FILES + 1))
    return [jpeg.write(folder / f"part-{i}.tar", range(*cut), jpegs) for i, cut in enumerate(cuts)]


def check(jpegs: list[bytes], batches: Batches) -> None:
    pairs, order = {(jpegs[key % len(jpegs)], key % CLASSES) for key in range(ROWS)}, []
    for batch in itertools.islice(batches, 20):
        classes = batch.columns["cls"].tolist()
        require(len(batch) == BATCH, "whole batches")
        require({*zip(batch.columns["jpg"], classes, strict=True)} <= pairs, "the shards' samples")
        order += classes
    require((np.diff(order) == 1).mean() < 0.5, "a shuffle")


def with_classes(batches: Batches) -> Batches:
    for batch in batches:
        classes = torch.from_numpy(np.fromiter(map(int, batch["cls"]), np.int64))
        yield Rows({"jpg": batch["jpg"], "cls": classes})


def plan(shards: list[str]) -> sp.Pipe:
    return sp.read_tar(shards).shuffle().batch(BATCH).collate()


def ours(loader: Iterable[dict[str, Any]]) -> Batches:
    return with_classes(epochs(loader))


def web(shards: list[str], workers: int) -> Batches:
    samples = webdataset.WebDataset(shards, shardshuffle=FILES).shuffle(1000)
    loader = DataLoader(samples, BATCH, num_workers=workers, persistent_workers=workers > 0)
    return with_classes(epochs(loader))


def lit_samples(shard: str) -> Any:
    for row in sp.read_tar(shard):
        yield {"jpg": row["jpg"], "cls": int(row["cls"])}


def lit(converted: str, workers: int) -> Batches:
    import litdata

    rows = litdata.StreamingDataset(converted, shuffle=True)
    return counted(epochs(litdata.StreamingDataLoader(rows, batch_size=BATCH, num_workers=workers)))


def convert(shards: list[str], folder: Path) -> str:
    os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
    for name in "CACHE", "DATA_CACHE":
        os.environ[f"DATA_OPTIMIZER_{name}_FOLDER"] = str(folder / name)
    import litdata

    with redirect_stdout(sys.stderr):
        target = str(folder / "converted")
        litdata.optimize(
            lit_samples, shards, output_dir=target, chunk_bytes="64MB", start_method="fork"
        )
    return target


def prepare(folder: Path) -> Job:
    shards = write(folder / "shards", jpegs := jpeg.pictures())
    return Job(partial(plan, shards), ours, partial(check, jpegs), "samples")


def run(folder: Path) -> list[Result]:
    job = prepare(folder)
    shards = sorted(map(str, folder.glob("shards/*.tar")))
    peers = [
        *with_workers("LitData, converted", partial(lit, convert(shards, folder))),
        *with_workers("WebDataset", partial(web, shards)),
    ]
    return race(our_ways(job.plan, ours), peers, check=job.check, target=2.5, unit=job.unit)
