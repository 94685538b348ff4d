"""Shuffled windows of 2,048 tokens for rank 0 of 8, as int64 batches of 32."""

import itertools
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from torchdata import nodes
from turboloader import TokenDataLoader

import shardpipe as sp
from bench.harness import (
    Batches,
    Contender,
    Job,
    epochs,
    loaded,
    our_ways,
    race,
    require,
    with_workers,
)
from bench.report import Result

LENGTH, BATCH, RANKS, FILES, WINDOWS = 2048, 32, 8, 4, 2**17
STEPS = WINDOWS // RANKS // BATCH


class Windows(Dataset[Tensor]):
    def __init__(self, path: Path) -> None:
        self.windows = np.memmap(path, np.uint16, "r").reshape(-1, LENGTH)

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, row: int) -> Tensor:
        return torch.from_numpy(self.windows[row].astype(np.int64))

    def stack(self, rows: list[int]) -> Tensor:
        return torch.from_numpy(np.stack([self.windows[row] for row in rows]).astype(np.int64))


def write(parts: Path, joined: Path) -> None:
    """Each pair of tokens spells its own position, so that a window shows where it is from."""
    pairs = WINDOWS * LENGTH // 2 // FILES
    parts.mkdir()
    with joined.open("wb") as file:
        for part in range(FILES):
            tokens = np.arange(part * pairs, (part + 1) * pairs, dtype="<u4")
            tokens.tofile(parts / f"part-{part}.bin")
            tokens.tofile(file)


def find(window: np.ndarray, tokens: np.ndarray) -> int | None:
    for odd in 0, 1:  # TurboLoader's windows start at any token
        start = 2 * int(window[odd] + (window[odd + 1] << 16)) - odd
        if np.array_equal(window, tokens[start : start + LENGTH]):
            return start
    return None


def check(joined: Path, batches: Batches) -> None:
    tokens = np.memmap(joined, np.uint16, "r")
    starts = []
    for batch in map(np.asarray, itertools.islice(batches, STEPS)):
        require(batch.shape == (BATCH, LENGTH) and batch.dtype == np.int64, "int64 batches")
        starts += [find(window, tokens) for window in batch]
    require(None not in starts, "windows of the files")
    whole = [start for start in starts if start % LENGTH == 0]
    require(len(set(whole)) == len(whole), "no window twice in an epoch")
    early = {start * FILES // len(tokens) for start in starts[: 4 * BATCH]}
    require(len(early) == FILES, "a shuffle across all the files")


def plan(parts: Path | list[Path]) -> sp.Pipe:
    pipe = sp.read_tokens(parts, LENGTH, dtype="uint16")  # the pairs look like uint32 tokens
    return pipe.shuffle().sharding_filter(rank=0, world_size=RANKS).batch(BATCH).collate()


def ours(loader: Iterable[dict[str, Tensor]]) -> Batches:
    for batch in epochs(loader):
        yield batch["input_ids"]


def torchdata_nodes(joined: Path, workers: int) -> Batches:
    windows = Windows(joined)
    rows = nodes.Batcher(nodes.SamplerWrapper(DistributedSampler(windows, RANKS, 0)), BATCH)
    return epochs(nodes.Loader(nodes.ParallelMapper(rows, windows.stack, num_workers=workers)))


def data_loader(joined: Path, workers: int) -> Batches:
    windows = Windows(joined)
    sampler = DistributedSampler(windows, RANKS, 0)
    loader = DataLoader(
        windows, BATCH, sampler=sampler, num_workers=workers, persistent_workers=workers > 0
    )
    return epochs(loader, sampler.set_epoch)


def turboloader(joined: Path) -> Batches:
    loader = TokenDataLoader(
        joined, LENGTH, BATCH, return_targets=False, steps_per_epoch=STEPS, world_size=RANKS
    )
    return epochs(loader, loader.set_epoch)


def prepare(folder: Path) -> Job:
    parts, joined = folder / "parts", folder / "joined.bin"
    write(parts, joined)
    return Job(partial(plan, parts), ours, partial(check, joined), "windows")


def run(folder: Path) -> list[Result]:
    # TurboLoader reads one file only, so all the peers get the parts already joined.
    job, joined = prepare(folder), folder / "joined.bin"
    peers = [
        *with_workers("torchdata.nodes", partial(torchdata_nodes, joined)),
        *with_workers("DataLoader", partial(data_loader, joined)),
        Contender("TurboLoader", partial(turboloader, joined)),  # has no workers
    ]
    plain = Contender("shardpipe", lambda: ours(loaded(job.plan(), 0)), "DataLoader", target=2)
    return race(
        [*our_ways(job.plan, ours), plain],
        peers,
        check=job.check,
        target=4,
        unit=job.unit,
    )
