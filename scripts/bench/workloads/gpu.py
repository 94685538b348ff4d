"""Images and tokens from host memory, images that live on the GPU, and the permutation there."""

import itertools
import os
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

import shardpipe as sp
from bench.harness import Batches, Contender, epochs, one_thread, race, require
from bench.report import Result, rate
from bench.workloads import images, permutation

DEVICE = "cuda"
LENGTH, BATCH, WINDOWS = 2048, 32, 2**16
POSITIONS = 2**24
IMAGE_BYTES = 32 * 32 * 3


def finished(start: Callable[[], Batches], every: int) -> Batches:
    """Wait for the device now and then, so that work which is only queued does not count."""
    for number, batch in enumerate(start()):
        if number % every == 0:
            torch.cuda.synchronize()
        yield batch


def contender(name: str, start: Callable[[], Batches], setup: str = "", every: int = 128):
    return Contender(name, partial(finished, start, every), setup)


def bandwidth(pinned: bool) -> float:
    """Bytes a second: copied from pinned memory, or read plus written within the device."""
    target = torch.empty(2**28, dtype=torch.uint8, device=DEVICE)
    source = torch.empty(2**28, dtype=torch.uint8, pin_memory=True) if pinned else target.clone()
    seconds = []
    for _ in range(5):
        torch.cuda.synchronize()
        start = time.perf_counter()
        target.copy_(source, non_blocking=True)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return (1 if pinned else 2) * len(target) / min(seconds)


def tuned_loaders(arrays: list[np.ndarray], size: int, finish) -> list[Contender]:
    """Narrow dtypes cross the bus here too, and `finish` runs on the device."""

    def start(workers: int) -> Batches:
        for batch in epochs(images.loader(images.Rows(arrays), size, workers, pin_memory=True)):
            yield finish(*(part.to(DEVICE, non_blocking=True) for part in batch))

    def alone() -> Batches:
        with one_thread():  # pinning a small batch is quicker so
            yield from start(0)

    counts = [count for count in (0, 2, 4, 8) if count <= (os.cpu_count() or 1)]
    loaders = [contender("DataLoader", partial(start, n), f"pinned, {n} workers") for n in counts]
    return [*loaders, contender("DataLoader", alone, "pinned, 0 workers, one thread")]


def finisher() -> Callable[[Tensor, Tensor], images.Batch]:
    mean, std = images.MEAN.to(DEVICE), images.STD.to(DEVICE)
    return lambda x, labels: images.Batch((images.normalised_in_place(x, mean, std), labels))


def host_images(folder: Path) -> list[Result]:
    ours = contender("shardpipe", partial(images.ours, images.from_files(folder).to(DEVICE)))
    peers = tuned_loaders(images.opened(folder), images.BATCH, finisher())
    return race([ours], peers, check=partial(images.check, folder), target=3, unit="images")


def host_tokens(folder: Path) -> list[Result]:
    windows = np.random.default_rng(0).integers(0, 2**16, (WINDOWS, LENGTH), dtype=np.uint16)
    windows[:, 0] = np.arange(WINDOWS)
    windows.tofile(folder / "tokens.bin")
    pipe = sp.read_tokens(folder / "tokens.bin", LENGTH).shuffle().batch(BATCH).collate().to(DEVICE)

    def check(batches: Batches) -> None:
        found = torch.cat(list(itertools.islice(batches, 20))).cpu().numpy()
        require(found.dtype == np.int64 and (found == windows[found[:, 0]]).all(), "int64 windows")
        require(len(set(found[:, 0])) == 20 * BATCH < np.ptp(found[:, 0]), "a shuffle")

    ours = contender("shardpipe", lambda: (batch["input_ids"] for batch in epochs(pipe)))
    peers = tuned_loaders([windows], BATCH, Tensor.long)
    return race([ours], peers, check=check, target=3, unit="windows")


def resident_images(folder: Path) -> list[Result]:
    x, labels = (torch.from_numpy(np.array(each)).to(DEVICE) for each in images.opened(folder))
    finish = finisher()

    def by_hand() -> Batches:
        while True:
            for rows in torch.randperm(len(x), device=DEVICE).split(images.BATCH):
                yield finish(x[rows], labels[rows])

    pipe = images.plan(sp.from_arrays(image=x, label=labels))
    ours, peer = contender("shardpipe", partial(images.ours, pipe)), contender("x[perm]", by_hand)
    return race([ours], [peer], check=partial(images.check, folder), target=3, unit="images")


def positions(folder: Path) -> list[Result]:
    def ours() -> Batches:
        for seed in itertools.count():
            yield sp.Permutation(POSITIONS, seed)(torch.arange(POSITIONS, device=DEVICE))

    def randperm() -> Batches:
        while True:
            yield torch.randperm(POSITIONS, device=DEVICE)

    return race(
        [contender("shardpipe", ours, every=1)],
        [contender("torch.randperm", randperm, every=1)],
        check=permutation.check,
        target=0.5,
        unit="positions",
    )


def run(folder: Path) -> list[Result]:
    if not torch.cuda.is_available():
        return [Result("shardpipe", "skipped: torch finds no CUDA device")]
    images.write(folder)
    bus, memory = ("bus", bandwidth(pinned=True)), ("memory", bandwidth(pinned=False))
    results = [Result("device", torch.cuda.get_device_name())]
    # The fewest bytes that each row takes across the bus, or in and out of memory.
    for job, (limit, speed), nbytes, unit in [
        (host_images, bus, IMAGE_BYTES, "images"),
        (host_tokens, bus, 2 * LENGTH, "windows"),
        (resident_images, memory, 5 * IMAGE_BYTES, "images"),
        (positions, memory, 8, "positions"),
    ]:
        bound = Result(f"{limit} bound at {rate(speed, 'B')}", rate(speed / nbytes, unit))
        results += [replace(r, name=f"{job.__name__}: {r.name}") for r in (*job(folder), bound)]
    return results
