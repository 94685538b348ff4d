"""The job of `photos`, from images that were decoded once and stored at 256 x 256."""

import random
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import turboloader
from nvidia import dali
from PIL import Image
from torch.nn.functional import interpolate

import shardpipe as sp
from bench.harness import Batches, Contender, Job, epochs, on_threads, race
from bench.report import Result
from bench.workloads import photos
from shardpipe import kernels
from shardpipe.vision import RandomResizedCrop, Resize

STORED, ROWS = 256, 2048


def cached(classes: str, cache: Path) -> sp.Pipe:
    images = sp.read_folder(classes, columns=["image", "label"]).decode()
    return images.apply(Resize((STORED, STORED)), input_col="image").cache(cache, "v1")


def plan(classes: str, cache: Path) -> sp.Pipe:
    return photos.augment(cached(classes, cache).shuffle())


def turbo(table: str) -> Batches:
    """Its resize does not antialias."""
    options = {"train_aug": True, "hflip_prob": 0.5, "image_size": photos.SIDE}
    loader = turboloader.TblRawImageLoader(table, photos.BATCH, **options)
    return (images for images, _ in epochs(loader, loader.set_epoch))


def dali_crops(arrays: Path) -> Any:
    images = dali.fn.readers.numpy(file_root=str(arrays), shuffle_after_epoch=True)
    images = dali.fn.reshape(images, layout="HWC")
    filters = {"interp_type": dali.types.INTERP_TRIANGULAR}
    return dali.fn.random_resized_crop(images, size=photos.SIDE, **filters)


def open_array(path: Path) -> Image.Image:
    return Image.fromarray(np.load(path))


def bare() -> Batches:
    """It crops, resizes and normalises from memory, on one thread that is two batches ahead."""
    rng, crop, side = np.random.default_rng(0), RandomResizedCrop(photos.SIDE), photos.SIDE
    images = rng.integers(0, 256, (ROWS, 1, STORED, STORED, 3), np.uint8)
    batches, line = np.ones((3, photos.BATCH, 1, 3, side**2), "f4"), np.ones((2, 3), "f4")

    def make(number: int) -> np.ndarray:
        batch = batches[number % 3]
        for planes, draws in zip(batch, rng.random((len(batch), crop.draws)).tolist(), strict=True):
            top, left, rows, columns = crop.place(STORED, STORED, draws)
            box = random.choice(images)[:, top : top + rows, left : left + columns].copy()
            stack = torch.from_numpy(box).permute(0, 3, 1, 2)
            small = interpolate(stack, side, mode="bilinear", antialias=True).numpy()
            kernels.pixels.normalise(small.transpose(0, 2, 3, 1).reshape(1, -1, 3), line, planes)
        return batch

    return on_threads(make, ahead=2, threads=1)


def prepare(folder: Path) -> Job:
    build = partial(plan, photos.write(folder, ROWS)[0], folder / "cache")
    return Job(build, photos.ours, photos.check, "images")


def run(folder: Path) -> list[Result]:
    classes, tar = photos.write(folder, ROWS)
    turboloader.preprocess_to_tbl(tar, table := str(folder / "pixels.tbl"), STORED)
    (arrays := folder / "arrays").mkdir()
    for number, row in enumerate(cached(classes, folder / "cache")):
        np.save(arrays / f"{number:08d}.npy", row["image"].numpy())
    peers = [
        Contender("TurboLoader", partial(turbo, table), "2 workers"),
        Contender("DALI", partial(photos.with_dali, partial(dali_crops, arrays)), "2 threads"),
        photos.with_data_loader(sorted(arrays.iterdir()), open_array),
    ]
    ways = photos.all_our_ways(partial(plan, classes, folder / "cache"), 1.3)
    return race(ways, peers, check=photos.check, target=1.3, unit="images", rounds=5)
