"""Shuffled token lists from Parquet, to packs of 2,048 in batches of 16; and best fit alone."""

import itertools
import os
import statistics
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from torch.utils.data import DataLoader

import shardpipe as sp
from bench.harness import (
    REPEATS,
    Batches,
    Contender,
    Job,
    epochs,
    our_ways,
    race,
    require,
    with_workers,
)
from bench.report import Result, rate

LENGTH, BATCH, FILES, ROWS, GROUP, WORDS = 2048, 16, 8, 25_000, 1000, 30_000


def write(folder: Path) -> tuple[list[str], list[np.ndarray]]:
    """The files and their documents, each of which starts with WORDS plus its own number."""
    rng, files, documents = np.random.default_rng(0), [], []
    words = (rng.zipf(1.2, 2**21) % WORDS).astype(np.int32)  # longer than a row group
    for part in range(FILES):
        lengths = np.clip(rng.lognormal(5.3, 1.0, ROWS), 4, 20_000).astype(np.int32)
        offsets = np.r_[0, lengths.cumsum()].astype(np.int32)
        ids = np.resize(words, offsets[-1])
        numbers = part * ROWS + np.arange(ROWS)
        ids[offsets[:-1]] = WORDS + numbers
        files.append(str(folder / f"part-{part}.parquet"))
        table = pa.table({"id": numbers, "input_ids": pa.ListArray.from_arrays(offsets, ids)})
        pq.write_table(table, files[-1], row_group_size=GROUP)
        documents += np.split(ids, offsets[1:-1])
    return files, documents


def check(documents: list[np.ndarray], batches: Batches) -> None:
    seen = []
    for batch in map(np.asarray, next(batches)):
        require(batch.shape == (BATCH, LENGTH), f"batches of {BATCH} packs")
        for pack in batch:
            for start in np.flatnonzero(pack >= WORDS):
                seen.append(int(pack[start]) - WORDS)
                own = documents[seen[-1]][: LENGTH - start]
                require(np.array_equal(pack[start : start + len(own)], own), "unbroken documents")
    require(len(set(seen)) == len(seen) > 20 * BATCH, "several documents a pack, each once")
    require(np.mean(np.diff(seen) == 1) < 0.1, "a shuffle")


def _first(batches: Iterable[dict[str, Any]]) -> list[Any]:
    """For the check. They are not timed."""
    return [batch["input_ids"] for batch in itertools.islice(batches, 20)]


def plan(files: list[str]) -> sp.Pipe:
    return sp.read_parquet(files).shuffle().pack(LENGTH).batch(BATCH).collate()


def ours(pipe: Any) -> Batches:
    yield _first(pipe)
    while True:  # whole epochs, since a third of their blocks is decoded for the first batches
        yield range(sum(len(batch["input_ids"]) for batch in pipe))


def _regrouped(table: pa.Table) -> pa.Table:
    """Hugging Face's recipe, in Arrow, where it is fastest. It drops each call's remainder."""
    ids = table["input_ids"].combine_chunks().flatten()
    whole = ids[: len(ids) // LENGTH * LENGTH]
    return pa.table({"input_ids": pa.FixedSizeListArray.from_arrays(whole, LENGTH)})


def _chained(rows: dict[str, Any]) -> dict[str, Any]:
    """The same recipe on NumPy arrays."""
    ids = np.concatenate(rows["input_ids"])
    return {"input_ids": ids[: len(ids) // LENGTH * LENGTH].reshape(-1, LENGTH)}


def hugging_face(files: list[str], form: str, workers: int) -> Batches:
    import datasets

    datasets.config.SLEEP_TIME_ON_THREADS_SHUTDOWN = 0  # else 5 s at the end of each pass
    rows = datasets.IterableDataset.from_parquet(files, columns=["input_ids"])
    rows = rows.shuffle(seed=0).with_format(form)
    packs = rows.map(_regrouped if form == "arrow" else _chained, batched=True).with_format("torch")
    loader = DataLoader(packs, BATCH, num_workers=workers, drop_last=True)
    yield _first(batches := epochs(loader, packs.set_epoch))
    for batch in batches:
        yield batch["input_ids"]


def best_fit(files: list[str], documents: list[np.ndarray]) -> list[Result]:
    """Deciding the packs, from lengths that are already known."""
    pipe = sp.read_parquet(files).shuffle()
    len(pipe.pack(LENGTH - 1, method="best_fit", overflow="split"))
    rates = []
    for more in range(REPEATS, -1, -1):  # a length of its own, or the cache would answer
        start = time.perf_counter()
        packs = len(pipe.pack(LENGTH + more, method="best_fit", overflow="split"))
        rates.append(len(documents) / (time.perf_counter() - start))
    speed, padding = statistics.median(rates), 1 - sum(map(len, documents)) / (packs * LENGTH)
    return [
        Result("best fit", rate(speed, "documents"), target="1 M/s", met=speed >= 1e6),
        Result("its padding", f"{padding:.2%}", target="under 1%", met=padding < 0.01),
    ]


def prepare(folder: Path) -> Job:
    files, documents = write(folder)
    return Job(partial(plan, files), ours, partial(check, documents), "packs")


def run(folder: Path) -> list[Result]:
    os.environ.update(HF_DATASETS_OFFLINE="1", HF_DATASETS_CACHE=str(folder / "hf"))
    files, documents = write(folder)
    peers = [
        Contender(peer.name, peer.start, f"{form}, {peer.setup}")
        for form in ("arrow", "numpy")
        for peer in with_workers("Hugging Face streaming", partial(hugging_face, files, form))
    ]
    results = race(
        our_ways(partial(plan, files), ours),
        peers,
        check=partial(check, documents),
        target=10,
        unit="packs",
    )
    return results + best_fit(files, documents)
