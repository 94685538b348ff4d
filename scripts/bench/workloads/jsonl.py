"""Shuffled JSON Lines documents for rank 0 of 8, in batches of 64."""

import itertools
import json
import os
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

import shardpipe as sp
from bench.harness import Batches, Contender, Job, epochs, our_ways, race, require, with_workers
from bench.report import Result

BATCH, RANKS, FILES, ROWS, TEXTS = 64, 8, 8, 200_000, 5000


def documents() -> list[str]:
    """Of log-normal length, from words that follow Zipf's law and are not all ASCII."""
    rng, letters = np.random.default_rng(0), list("etaoinshrdlucmfwypvbgkéü")
    words = np.array(["".join(rng.choice(letters, rng.integers(2, 9))) for _ in range(30_000)])
    lengths = np.clip(rng.lognormal(5.3, 1.0, TEXTS), 4, 20_000).astype(int)
    return [" ".join(words[rng.zipf(1.2, length) % len(words)].tolist()) for length in lengths]


def write(folder: Path, texts: list[str], rows: int = ROWS) -> list[str]:
    folder.mkdir(exist_ok=True)
    quoted = [json.dumps(text, ensure_ascii=False).encode() for text in texts]
    files = [str(folder / f"part-{part}.jsonl") for part in range(FILES)]
    for path, ids in zip(files, np.array_split(np.arange(rows), FILES), strict=True):
        with open(path, "wb") as file:
            file.writelines(b'{"id": %d, "text": %s}\n' % (i, quoted[i % TEXTS]) for i in ids)
    return files


def check(texts: list[str], batches: Batches) -> None:
    order = []
    for batch in itertools.islice(batches, 20):
        require(len(batch) == BATCH, "whole batches")
        ids = list(map(int, batch.columns["id"]))
        require(batch.columns["text"] == [texts[i % TEXTS] for i in ids], "the files' documents")
        order += ids
    require(len(set(order)) == len(order), "no document twice")
    require((np.diff(order) == 1).mean() < 0.5, "a shuffle")


class Rows:
    """A batch of columns that counts its rows."""

    def __init__(self, columns: dict[str, Any]) -> None:
        self.columns = columns

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))


def counted(batches: Batches) -> Batches:
    yield from map(Rows, batches)


def plan(files: list[str]) -> sp.Pipe:
    pipe = sp.read_jsonl(files).shuffle().sharding_filter(rank=0, world_size=RANKS)
    return pipe.batch(BATCH).collate()


def ours(loader: Iterable[dict[str, Any]]) -> Batches:
    return counted(epochs(loader))


def converted(rows: Any, workers: int) -> Batches:
    """A slice of the shuffled table gives a batch without making its rows."""
    from datasets.distributed import split_dataset_by_node

    for epoch in itertools.count():
        own = split_dataset_by_node(rows.shuffle(epoch, keep_in_memory=True), 0, RANKS)
        slices = [slice(start, start + BATCH) for start in range(0, len(own), BATCH)]
        loader = DataLoader(own, None, sampler=slices, num_workers=workers, collate_fn=dict)
        yield from map(Rows, loader if workers else own.iter(BATCH))


def streaming(files: list[str]) -> Batches:
    from datasets import IterableDataset
    from datasets.distributed import split_dataset_by_node

    rows = split_dataset_by_node(IterableDataset.from_json(files).shuffle(seed=0), 0, RANKS)
    batches = rows.batch(BATCH)
    return counted(epochs(batches, batches.set_epoch))


def prepare(folder: Path) -> Job:
    files = write(folder, texts := documents())
    return Job(partial(plan, files), ours, partial(check, texts), "documents")


def run(folder: Path) -> list[Result]:
    os.environ["HF_DATASETS_OFFLINE"] = "1"
    import datasets

    datasets.disable_progress_bars()
    job = prepare(folder)
    files = sorted(map(str, folder.glob("*.jsonl")))
    rows = datasets.Dataset.from_json(files, cache_dir=str(folder / "converted"))
    peers = [
        *with_workers("Hugging Face, converted to Arrow", partial(converted, rows)),
        # With one file to a rank, a second worker would have nothing to read.
        Contender("Hugging Face streaming", partial(streaming, files)),
    ]
    return race(our_ways(job.plan, ours), peers, check=job.check, target=1.5, unit=job.unit)
