"""Shuffled documents from `.jsonl.zst` with `index=False`, behind a store with 20 ms of delay."""

from functools import partial
from pathlib import Path

from torch.utils.data import DataLoader

import shardpipe as sp
from bench import streaming
from bench.harness import Batches, epochs, our_ways, race, with_workers
from bench.report import Result
from bench.workloads import jsonl

FILES, FILE_ROWS = 24, 15_000


def plan(urls: list[str]) -> sp.Pipe:
    return sp.read(urls, index=False).shuffle().batch(jsonl.BATCH).collate()


def hugging_face(urls: list[str], cache: Path, workers: int) -> Batches:
    from datasets import IterableDataset

    read = IterableDataset.from_parquet if ".parquet" in urls[0] else IterableDataset.from_json
    rows = read(urls, cache_dir=str(cache)).shuffle(seed=0).batch(jsonl.BATCH)
    loader = DataLoader(rows, None, num_workers=workers, collate_fn=dict) if workers else rows
    return jsonl.counted(epochs(loader, rows.set_epoch))


def run(folder: Path, suffix: str = "jsonl.zst") -> list[Result]:
    files = streaming.write_texts(folder, suffix, texts := jsonl.documents(), FILES, FILE_ROWS)
    with streaming.store(folder) as server:
        urls = [f"{server.url}/{Path(file).name}" for file in files]
        ours = streaming.warmed(our_ways(partial(plan, urls), jsonl.ours))
        peers = streaming.warmed(
            with_workers("Hugging Face streaming", partial(hugging_face, urls, folder / "hf"))
        )
        check = partial(jsonl.check, texts)
        return race(ours, peers, check=check, target=2, unit="documents", rounds=2, stretch=2)
