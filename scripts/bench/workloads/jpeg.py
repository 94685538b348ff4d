"""Shuffled JPEGs of 256 x 256 from tar shards, decoded to uint8, in batches of 64."""

import io
import itertools
import tarfile
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import simplejpeg
import turboloader
import webdataset
from PIL import Image
from torch.utils.data import DataLoader

import shardpipe as sp
from bench.harness import Batches, Contender, Job, epochs, our_ways, race, require, with_workers
from bench.report import Result

SIDE, BATCH, FILES, ROWS, PICTURES = 256, 64, 8, 40_000, 256


def pictures() -> list[bytes]:
    rng, jpegs = np.random.default_rng(0), []
    for _ in range(PICTURES):
        coarse = Image.fromarray(rng.integers(0, 256, (16, 16, 3), np.uint8))
        image = coarse.resize((SIDE, SIDE), Image.Resampling.BICUBIC)
        image.save(buffer := io.BytesIO(), "JPEG", quality=80)
        jpegs.append(buffer.getvalue())
    return jpegs


def write(path: Path, keys: range, jpegs: list[bytes]) -> str:
    with tarfile.open(path, "w") as tar:
        for key in keys:
            for suffix, data in ("jpg", jpegs[key % PICTURES]), ("cls", b"%d" % (key % 1000)):
                member = tarfile.TarInfo(f"{key:08d}.{suffix}")
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))
    return str(path)


def check(jpegs: list[bytes], batches: Batches) -> None:
    """Decoders differ in how they round, so an image is matched to the nearest original."""
    originals = np.stack([np.asarray(Image.open(io.BytesIO(data)))[::8, ::8] for data in jpegs])
    order = []
    for batch in itertools.islice(batches, 2):
        require(len(batch) == BATCH, "whole batches")
        for image in map(np.asarray, batch):
            require((image.shape, image.dtype) == ((SIDE, SIDE, 3), np.uint8), "uint8 h w c")
            errors = np.abs(originals - image[::8, ::8].astype(np.int16)).mean((1, 2, 3))
            require(errors.min() < 4, "the shards' images")
            order.append(errors.argmin())
    require((np.diff(order) == 1).mean() < 0.5, "a shuffle")


def plan(shards: list[str]) -> sp.Pipe:
    return sp.read_tar(shards).shuffle().decode().batch(BATCH).collate()


def ours(loader: Iterable[dict[str, Any]]) -> Batches:
    return (batch["jpg"] for batch in epochs(loader))


def bare(jpegs: list[bytes]) -> Batches:
    """Two threads that only decode, from bytes that are in memory."""
    rng, images = np.random.default_rng(0), np.zeros((PICTURES, SIDE, SIDE, 3), np.uint8)

    def decode(jobs) -> None:
        for data, image in jobs:
            simplejpeg.decode_jpeg(data, buffer=image)

    with ThreadPoolExecutor(1) as pool:
        while True:
            jobs = iter([(jpegs[i], images[n]) for n, i in enumerate(rng.permutation(PICTURES))])
            other = pool.submit(decode, jobs)
            decode(jobs)
            other.result()
            yield from np.split(images, PICTURES // BATCH)


def turbo(joined: str, workers: int) -> Batches:
    """It is spared the stacking and the classes, and its fast inverse DCT is up to 3 levels off."""
    with turboloader.DataLoader(joined, BATCH, num_workers=workers, shuffle=True) as loader:
        for batch in epochs(loader, loader.set_epoch):
            yield [sample["image"] for sample in batch]


def web_dataset(shards: list[str], workers: int) -> Batches:
    samples = webdataset.WebDataset(shards, shardshuffle=FILES).shuffle(1000).decode("rgb8")
    batches = samples.to_tuple("jpg", "cls").batched(BATCH)
    for images, _ in epochs(DataLoader(batches, None, num_workers=workers)):
        yield images


def prepare(folder: Path) -> Job:
    jpegs, size = pictures(), ROWS // FILES
    shards = [
        write(folder / f"part-{part}.tar", range(part * size, (part + 1) * size), jpegs)
        for part in range(FILES)
    ]
    return Job(partial(plan, shards), ours, partial(check, jpegs), "images")


def run(folder: Path) -> list[Result]:
    job, jpegs = prepare(folder), pictures()
    shards = sorted(map(str, folder.glob("part-*.tar")))
    joined = write(folder / "joined.tar", range(ROWS), jpegs)  # TurboLoader reads one file only
    peers = [
        *(Contender("TurboLoader", partial(turbo, joined, n), f"{n} workers") for n in (2, 4)),
        *with_workers("WebDataset", partial(web_dataset, shards)),
    ]
    ways = our_ways(job.plan, ours)
    return race(
        [*ways, Contender("a bare loop", partial(bare, jpegs), "no files, outside the target")],
        peers,
        check=job.check,
        target=None,
        unit=job.unit,
        stretch=4,
    )
