"""What the workloads over other libraries share. A batch is a dict of tensors, with an "id"."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, Dataset, RandomSampler

from bench.harness import Batches, Contender, epochs, our_ways, race, require
from bench.report import Result

ROUNDS = 3


class Counted:
    """A batch that stands for so many rows."""

    def __init__(self, batch: dict[str, Tensor], rows: int) -> None:
        self.batch, self.rows = batch, rows

    def __len__(self) -> int:
        return self.rows


def whole_epochs(pipe: Iterable[dict[str, Tensor]]) -> Batches:
    """The first batch of each epoch pays for opening all the lanes, so a part would flatter."""
    yield Counted(first := next(iter(pipe)), 0)
    while True:
        yield Counted(first, sum(len(batch["id"]) for batch in pipe))


def each_batch(loader: Iterable[dict[str, Tensor]]) -> Batches:
    for batch in epochs(loader):
        yield Counted(batch, len(batch["id"]))


class ByBatch(Dataset):
    """Asks its library once for each batch, through a handle that each worker opens itself."""

    def __init__(self, rows: int, open: Callable[[], Any], take: Callable[..., Any]) -> None:
        self.rows, self.open, self.take, self.handle = rows, open, take, None

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, rows: list[int]) -> dict[str, Tensor]:
        self.handle = self.open() if self.handle is None else self.handle
        columns = self.take(self.handle, np.sort(rows))
        return {name: torch.tensor(np.asarray(values)) for name, values in columns.items()}


def by_batch(name: str, dataset: ByBatch, size: int) -> Contender:
    def start() -> Batches:
        sampler = BatchSampler(RandomSampler(dataset), size, False)
        loader = DataLoader(dataset, None, sampler=sampler, num_workers=2, persistent_workers=True)
        return each_batch(loader)

    return Contender(f"DataLoader over {name}", start, "by batch, 2 workers")


def columns_of(table: pa.Table | pa.RecordBatch) -> dict[str, Any]:
    return dict(zip(table.schema.names, table.columns, strict=True))


def mixed(batches: Iterable[pa.RecordBatch], size: int, held: int = 2**17) -> Iterator[Any]:
    """For a library that only scans: batches drawn from a buffer of about `held` rows."""
    rng, waiting = np.random.default_rng(), []
    for batch in itertools.chain(batches, [None]):
        waiting += [] if batch is None else [batch]
        if waiting and (batch is None or sum(map(len, waiting)) >= held):
            whole, waiting = pa.concat_batches(waiting), []
            columns = columns_of(whole.take(rng.permutation(len(whole))))
            tensors = {k: torch.tensor(np.asarray(own)).split(size) for k, own in columns.items()}
            for parts in zip(*tensors.values(), strict=True):
                yield dict(zip(tensors, parts, strict=True))


class Scan:
    """An iterable that calls `start` for each epoch."""

    def __init__(self, start: Callable[[], Iterator[Any]]) -> None:
        self.start = start

    def __iter__(self) -> Iterator[Any]:
        return self.start()


def click_log(rows: int) -> pa.Table:
    rng = np.random.default_rng(0)
    columns = {"id": np.arange(rows), "label": rng.integers(0, 2, rows, np.int32)}
    columns |= {f"f{i}": rng.standard_normal(rows, np.float32) for i in range(13)}
    columns |= {f"c{i}": rng.integers(0, 10 ** (2 + i % 5), rows, np.int32) for i in range(26)}
    return pa.table(columns)


def check(expected: dict[str, Any], size: int, batches: Batches) -> None:
    """`expected` has every column, by id."""
    ids = (batch := next(batches).batch)["id"].numpy().astype(np.int64)
    require(batch.keys() == expected.keys() and len(set(ids)) == size, "a whole batch")
    same = (np.array_equal(batch[k], np.asarray(own)[ids]) for k, own in expected.items())
    require(all(same), "the stored rows")
    require((np.diff(ids) != 1).mean() > 0.9, "a shuffle")


def compare(
    name: str,
    read: Callable[[], Any],
    peers: Sequence[Contender],
    expected: dict[str, Any],
    size: int,
    target: float,
    workers: bool = True,
) -> list[Result]:
    ours = our_ways(lambda: read().shuffle().batch(size).collate(), whole_epochs)
    if not workers:
        ours = ours[:1]
    checked = partial(check, expected, size)
    results = race(ours, peers, check=checked, target=target, rounds=ROUNDS)
    return [replace(result, name=f"{name}: {result.name}") for result in results]
