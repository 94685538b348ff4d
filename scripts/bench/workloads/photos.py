"""JPEGs of ImageNet's sizes: a random resized crop to 224, a flip, normalised batches of 64."""

import io
import itertools
import math
import random
import struct
import tarfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import simplejpeg
import torch
import turboloader
from nvidia import dali
from PIL import Image
from skimage import data
from torch.nn.functional import interpolate
from torch.utils.data import DataLoader, Dataset

import shardpipe as sp
from bench.harness import Batches, Contender, Job, epochs, on_threads, our_ways, race, require
from bench.report import Result
from shardpipe import kernels, vision

SIDE, BATCH, ROWS, PICTURES, CLASSES = 224, 64, 4096, 320, 16
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])
SIZES = [(500, 375)] * 9 + [(500, 333)] * 5 + [(375, 500)] * 4 + [(320, 240), (1280, 960)]
SCENES = data.astronaut, data.chelsea, data.coffee, data.rocket, data.immunohistochemistry


def photographs() -> list[bytes]:
    """Grainy, and most at quality 96 with full chroma, which gives ImageNet's 110 kB a file."""
    rng, scenes, jpegs = np.random.default_rng(0), [Image.fromarray(own()) for own in SCENES], []
    for number in range(PICTURES):
        scene, size = scenes[rng.integers(len(scenes))], SIZES[number % len(SIZES)]
        box = *(rng.uniform(0, 0.1, 2) * scene.size), *scene.size
        pixels = np.asarray(scene.resize(size, Image.Resampling.BICUBIC, box))
        grain = 2 * rng.standard_normal((*pixels.shape[:2], 1), np.float32)
        quality, subsampling = (96, "4:4:4") if rng.random() < 0.6 else (85, "4:2:0")
        image = Image.fromarray((pixels + grain).clip(0, 255).astype(np.uint8))
        image.save(buffer := io.BytesIO(), "JPEG", quality=quality, subsampling=subsampling)
        jpegs.append(buffer.getvalue())
    return jpegs


def write(folder: Path, rows: int) -> tuple[str, str]:
    """A folder for each class, and the same files as one tar."""
    with tarfile.open(folder / "photos.tar", "w") as tar:
        for key, jpeg in zip(range(rows), itertools.cycle(photographs())):
            path = folder / "classes" / f"{key % CLASSES:02d}" / f"{key:08d}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(jpeg)
            tar.add(path, path.name)
    return str(folder / "classes"), str(folder / "photos.tar")


def check(batches: Batches) -> None:
    for batch in map(np.asarray, itertools.islice(batches, 2)):
        require((batch.shape, batch.dtype) == ((BATCH, 3, SIDE, SIDE), np.float32), "float b c h w")
        levels = (batch[..., ::8, ::8].transpose(0, 2, 3, 1) * STD + MEAN) * 255
        require(-0.1 < levels.min() < 10 and 245 < levels.max() < 255.1, "normalised pixels")
        require(len(np.unique(levels.mean((1, 2, 3)).round())) > 4 * len(SCENES), "random crops")


def augment(images: sp.Pipe) -> sp.Pipe:
    transforms = vision.RandomResizedCrop(SIDE), vision.RandomHorizontalFlip()
    images = images.apply(*transforms, vision.Normalize(MEAN, STD), input_col="image")
    return images.batch(BATCH).collate()


def plan(classes: str) -> sp.Pipe:
    return augment(sp.read_folder(classes).shuffle().decode())


def ours(loader: Iterable[dict[str, Any]]) -> Batches:
    return (batch["image"] for batch in epochs(loader))


def all_our_ways(plan: Callable[[], sp.Pipe], target: float) -> list[Contender]:
    direct, with_workers = our_ways(plan, ours)
    loader = Contender("shardpipe", lambda: ours(plan().loader()), "loader()", target)
    return [direct, loader, with_workers]


def turbo(tar: str) -> Batches:
    """It decodes only the crop, with a fast inverse DCT, and gives no classes."""
    options = {"image_size": SIDE, "output_format": "pytorch", "train_aug": True, "antialias": True}
    normalise = turboloader.ImageNetNormalize()
    with turboloader.DataLoader(tar, BATCH, 2, True, normalise, **options) as loader:
        yield from (images for images, _ in epochs(loader, loader.set_epoch))


def with_dali(crops: Callable[[], Any]) -> Batches:
    """On the CPU. `crops` gives its node of resized crops."""
    with (pipeline := dali.Pipeline(BATCH, num_threads=2, device_id=None)):
        scale = {"mean": (MEAN * 255).tolist(), "std": (STD * 255).tolist()}
        mirror = dali.fn.random.coin_flip()
        pipeline.set_outputs(dali.fn.crop_mirror_normalize(crops(), mirror=mirror, **scale))
    while True:
        yield np.asarray(pipeline.run()[0].as_tensor())


def dali_crops(classes: str) -> Any:
    jpegs, _ = dali.fn.readers.file(file_root=classes, shuffle_after_epoch=True)
    crops = dali.fn.decoders.image_random_crop(jpegs, device="cpu", random_area=[0.08, 1])
    return dali.fn.resize(crops, size=[SIDE, SIDE], interp_type=dali.types.INTERP_TRIANGULAR)


class Augmented(Dataset):
    """What torchvision's transforms do with Pillow's images."""

    def __init__(self, rows: Any, open_image: Callable[[Any], Image.Image]) -> None:
        self.rows, self.open_image = rows, open_image

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, row: int) -> torch.Tensor:
        image = self.open_image(self.rows[row])
        for _ in range(10):
            area = image.width * image.height * random.uniform(0.08, 1)
            ratio = (4 / 3) ** random.uniform(-1, 1)
            width, height = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
            if width <= image.width and height <= image.height:
                left = random.randint(0, image.width - width)
                top = random.randint(0, image.height - height)
                image = image.crop((left, top, left + width, top + height))
                break
        image = image.resize((SIDE, SIDE), Image.Resampling.BILINEAR)
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if random.random() < 0.5 else image
        planes = torch.from_numpy(np.array(image)).permute(2, 0, 1).contiguous().float().div_(255)
        return planes.sub_(torch.from_numpy(MEAN)[:, None, None]).div_(
            torch.from_numpy(STD)[:, None, None]
        )


def with_data_loader(rows: Any, open_image: Callable[[Any], Image.Image]) -> Contender:
    def start() -> Batches:
        images = Augmented(rows, open_image)
        return epochs(DataLoader(images, BATCH, True, num_workers=2, persistent_workers=True))

    return Contender("DataLoader with Pillow", start, "2 workers")


def bare(paths: list[Path]) -> Batches:
    """It reads, decodes down to the crop's last row, resizes and normalises, with no checks."""
    rng, crop = np.random.default_rng(0), vision.RandomResizedCrop(SIDE)
    names, line = list(map(str, paths)), np.float32([1 / (255 * STD), -MEAN / STD])
    batches = np.ones((5, BATCH, 3, SIDE, SIDE), np.float32)
    scratch = np.empty((5, 3 * max(map(math.prod, SIZES))), np.uint8)

    def make(number: int) -> np.ndarray:
        batch, memory = batches[number % 5], scratch[number % 5]
        for planes, draws in zip(batch, rng.random((BATCH, crop.draws)).tolist(), strict=True):
            with open(random.choice(names), "rb", buffering=0) as file:
                jpeg = bytearray(file.readall())
            at = jpeg.index(b"\xff\xc0") + 5
            height, width = struct.unpack_from(">2H", jpeg, at)
            top, left, rows, columns = crop.place(height, width, draws)
            struct.pack_into(">H", jpeg, at, height := min(top + rows + 4, height))
            with suppress(ValueError):  # it complains of the bytes that are left
                simplejpeg.decode_jpeg(jpeg, buffer=memory)
            pixels = memory[: height * width * 3].reshape(1, height, width, 3)
            box = torch.from_numpy(pixels[:, top : top + rows, left : left + columns].copy())
            small = interpolate(box.permute(0, 3, 1, 2), SIDE, mode="bilinear", antialias=True)
            small = small.numpy().transpose(0, 2, 3, 1)
            if random.random() < 0.5:
                kernels.pixels.mirror(small, small := np.empty_like(small))
            kernels.pixels.normalise(small.reshape(1, -1, 3), line, planes.reshape(1, 3, -1))
        return batch

    return on_threads(make)


def prepare(folder: Path) -> Job:
    return Job(partial(plan, write(folder, ROWS)[0]), ours, check, "images")


def run(folder: Path) -> list[Result]:
    classes, tar = write(folder, ROWS)
    paths = sorted(Path(classes).glob("*/*"))
    peers = [
        Contender("TurboLoader", partial(turbo, tar), "2 workers"),
        Contender("DALI", partial(with_dali, partial(dali_crops, classes)), "2 threads"),
        with_data_loader(paths, Image.open),
    ]
    ways = all_our_ways(partial(plan, classes), 1.5)
    ceiling = Contender("a bare sketch", partial(bare, paths))
    options = {"rounds": 3, "stretch": 4, "ceiling": ceiling}
    return race(ways, peers, check=check, target=1.5, unit="images", **options)
