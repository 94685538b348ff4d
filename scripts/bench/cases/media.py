"""Folders of small images, sounds and videos, and the transforms of images."""

import io
import random
from itertools import islice
from pathlib import Path

import av
import numpy as np
import soundfile
import torch
from PIL import Image, ImageEnhance
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

import shardpipe as sp
from bench.cases import CASES, Case, batches, case, runs, scaled
from shardpipe import vision

COUNT, MEAN, STD = scaled(1024), (0.5, 0.4, 0.3), (0.2, 0.3, 0.2)
PIXELS = (np.indices((72, 96, 3)).sum(0) * 5 % 256).astype(np.uint8)


def copies(folder: Path, name: str, data: bytes, count: int = COUNT) -> list[str]:
    paths = [folder / str(number % 4) / f"{number}{name}" for number in range(count)]
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(data)
    return list(map(str, paths))


def jpeg() -> bytes:
    Image.fromarray(PIXELS).save(buffer := io.BytesIO(), "JPEG")
    return buffer.getvalue()


def read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def listed(paths: list[str]) -> sp.Pipe:
    return sp.from_sequence([{"file": path} for path in paths]).shuffle()


@case
def load(folder: Path) -> Case:
    paths = copies(folder, ".jpg", jpeg())

    def loop(rows):
        return ({"file": [read(paths[i]) for i in some]} for some in runs(rows))

    return Case(batches(listed(paths).load("file")), COUNT, loop)


@case
def read_folder(folder: Path) -> Case:
    paths = copies(folder, ".jpg", jpeg())

    def sample(row: int):
        image = np.array(Image.open(paths[row]))
        return {"path": paths[row], "image": image, "label": row % 4, "label_name": str(row % 4)}

    def loop(rows):
        return (default_collate(list(map(sample, some))) for some in runs(rows.tolist()))

    return Case(batches(sp.read_folder(folder).shuffle().decode()), COUNT, loop)


@case
def load_audio(folder: Path) -> Case:
    soundfile.write(buffer := io.BytesIO(), np.sin(np.arange(8000) / 9), 8000, format="WAV")
    paths = copies(folder, ".wav", buffer.getvalue())

    def loop(rows):
        for some in runs(rows):
            sounds = [torch.from_numpy(soundfile.read(paths[i], dtype="float32")[0]) for i in some]
            yield {"file": pad_sequence(sounds, batch_first=True)}

    return Case(listed(paths).load_audio("file").batch(64).collate(ragged="pad"), COUNT, loop)


@case
def load_video(folder: Path) -> Case:
    with av.open(buffer := io.BytesIO(), "w", "mp4") as file:
        stream = file.add_stream("mpeg4", rate=10, width=96, height=72)
        for shift in range(20):
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.roll(PIXELS, shift, 1))))
        file.mux(stream.encode())
    paths = copies(folder, ".mp4", buffer.getvalue(), scaled(64))

    def clip(row: int):
        with av.open(paths[row]) as file:
            frames = islice(file.decode(video=0), 8)
            return {"file": np.stack([frame.to_ndarray(format="rgb24") for frame in frames])}

    def loop(rows):
        return (default_collate(list(map(clip, some))) for some in runs(rows, 4))

    return Case(batches(listed(paths).load_video("file", frames=8), 4), len(paths), loop)


def of_images(name: str, transform, each, finish=lambda batch: batch) -> None:
    """A case whose loop changes one array at a time, and then the batch."""

    def make(folder: Path) -> Case:
        images = np.tile(PIXELS, (COUNT, 1, 1, 1))

        def loop(rows):
            for some in runs(rows):
                yield finish(torch.from_numpy(np.stack([each(images[i]) for i in some])))

        return Case(batches(sp.from_arrays(images).shuffle().apply(transform)), COUNT, loop)

    CASES[name] = make


def resize(image: np.ndarray, box=None) -> Image.Image:
    return Image.fromarray(image).resize((48, 48), Image.Resampling.BILINEAR, box)


def crop(image: np.ndarray) -> np.ndarray:
    top, left = random.randrange(25), random.randrange(49)
    return image[top : top + 48, left : left + 48]


def jitter(image: np.ndarray) -> Image.Image:
    brighter = ImageEnhance.Brightness(Image.fromarray(image)).enhance(random.uniform(0.6, 1.4))
    return ImageEnhance.Contrast(brighter).enhance(random.uniform(0.6, 1.4))


def erase(image: np.ndarray) -> np.ndarray:
    crop(image := image.copy())[:32, :32] = 0
    return image


def normalise(batch: torch.Tensor) -> torch.Tensor:
    mean, std = (torch.tensor(own)[:, None, None] * 255 for own in (MEAN, STD))
    return batch.permute(0, 3, 1, 2).contiguous().float().sub_(mean).div_(std)


of_images("Resize", vision.Resize((48, 48)), resize)
of_images("RandomCrop", vision.RandomCrop(48), crop)
of_images(
    "RandomResizedCrop",
    vision.RandomResizedCrop(48),
    lambda image: resize(image, (0, 0, random.randrange(32, 96), random.randrange(32, 72))),
)
of_images(
    "RandomHorizontalFlip",
    vision.RandomHorizontalFlip(),
    lambda image: image[:, :: random.choice((1, -1))],
)
of_images("ColorJitter", vision.ColorJitter(0.4, 0.4), jitter)
of_images("RandomErasing", vision.RandomErasing(1), erase)
of_images("Normalize", vision.Normalize(MEAN, STD), lambda image: image, normalise)


@case
def MixUp(folder: Path) -> Case:
    images, labels = torch.ones(COUNT, 3, 48, 48), torch.arange(COUNT) % 10

    def loop(rows):
        for some in torch.from_numpy(rows).split(64):
            batch, share = {"x": images[some], "y": torch.eye(10)[labels[some]]}, random.random()
            yield {name: own.roll(1, 0).lerp_(own, share) for name, own in batch.items()}

    pipe = batches(sp.from_arrays(x=images, y=labels).shuffle())
    return Case(pipe.apply(vision.MixUp(num_classes=10), input_col=["x", "y"]), COUNT, loop)
