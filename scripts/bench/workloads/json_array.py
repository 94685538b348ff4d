"""The first batch of a JSON array of 100 MB that no cache has seen."""

import itertools
import json
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import shardpipe as sp
from bench.harness import require
from bench.report import Result
from bench.workloads import jsonl

BYTES, ROUNDS = 10**8, 3
SHAPES = {"indented": 2, "compact": None}


def write(path: Path, texts: list[str], indent: int | None) -> None:
    count = BYTES * len(texts) // len(json.dumps(texts))
    rows = [{"id": i, "text": texts[i % len(texts)]} for i in range(count)]
    path.write_text(json.dumps(rows, indent=indent))


def plan(path: Path) -> sp.Pipe:
    rows = sp.read_json(path).shuffle().sharding_filter(rank=0, world_size=jsonl.RANKS)
    return rows.batch(jsonl.BATCH).collate()


def load(path: Path) -> Any:
    import datasets

    return datasets.Dataset.from_json(str(path), cache_dir=f"{path}.converted")


def time_start(
    first_batch: Callable[[Path], Any], data: Path, texts: list[str], number: int
) -> float:
    """Under a new name, so that nothing is cached about the file."""
    (path := data.with_stem(f"{data.stem}-{number}")).hardlink_to(data)
    start = time.perf_counter()
    batch = first_batch(path)
    seconds = time.perf_counter() - start
    expected = [texts[int(i) % len(texts)] for i in batch["id"]]
    require(len(expected) == jsonl.BATCH and batch["text"] == expected, "a batch of the documents")
    return seconds


def run(folder: Path) -> list[Result]:
    os.environ["HF_DATASETS_OFFLINE"] = "1"
    import datasets

    datasets.disable_progress_bars()
    texts, numbers, results = jsonl.documents(), itertools.count(), []
    sides = (
        lambda path: next(iter(plan(path))),
        lambda path: load(path).shuffle(0, keep_in_memory=True)[: jsonl.BATCH],
    )
    for shape, indent in SHAPES.items():
        write(path := folder / f"{shape}.json", texts, indent)
        rounds = [[time_start(s, path, texts, next(numbers)) for s in sides] for _ in range(ROUNDS)]
        ours, theirs = map(statistics.median, zip(*rounds, strict=True))
        ratio = statistics.median(peer / own for own, peer in rounds)
        results += [
            Result(f"first batch, {shape}", f"{ours:.2f} s", f"{ratio:.2f}x", "1x", ratio >= 1),
            Result(f"Hugging Face's first load, {shape}", f"{theirs:.2f} s"),
        ]
    return results
