"""Shuffled documents from `.jsonl.zst` with `index=False`, behind a store with 20 ms of delay."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

import shardpipe as sp
from bench import fetching, streaming
from bench.harness import Batches, Contender, epochs, our_ways, race, with_workers
from bench.report import Result
from bench.workloads import jsonl

FILES, FILE_ROWS = 48, 15_000


def plan(urls: list[str]) -> sp.Pipe:
    return sp.read(urls, index=False).shuffle().batch(jsonl.BATCH).collate()


def hugging_face(rows: Any, workers: int) -> Batches:
    loader = DataLoader(rows, None, num_workers=workers, collate_fn=dict) if workers else rows
    return jsonl.counted(epochs(loader, rows.set_epoch))


def compare(
    ours: Callable[[], sp.Pipe], url: str, files: list[str], texts: list[str], folder: Path
) -> list[Result]:
    """The peer and the sketch read `files`, which are at the top of the store."""
    from datasets import IterableDataset

    parquet = files[0].endswith(".parquet")
    read = IterableDataset.from_parquet if parquet else IterableDataset.from_json
    rows = read([f"{url}/{Path(file).name}" for file in files], cache_dir=str(folder / "hf"))
    peer = partial(hugging_face, rows.shuffle(seed=0).batch(jsonl.BATCH))
    sketch = partial(fetching.groups if parquet else fetching.lines, url, files)
    return race(
        streaming.warmed(our_ways(ours, jsonl.ours)),
        streaming.warmed(with_workers("Hugging Face streaming", peer)),
        ceiling=streaming.warmed([Contender("ceiling", sketch)])[0],
        check=partial(jsonl.check, texts),
        target=2,
        unit="documents",
        rounds=2,
        stretch=2,
    )


def run(folder: Path, suffix: str = "jsonl.zst") -> list[Result]:
    files = streaming.write_texts(folder, suffix, texts := jsonl.documents(), FILES, FILE_ROWS)
    with streaming.store(folder) as server:
        urls = [f"{server.url}/{Path(file).name}" for file in files]
        rows = sp.read(urls, index=False).shuffle()
        waste = streaming.measure_waste(server, rows, 8, files, FILES * FILE_ROWS)
        return [*compare(partial(plan, urls), server.url, files, texts, folder), waste]
