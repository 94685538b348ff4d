"""16 frames, every second one, from a random place in an H.264 file, in batches of 4."""

import itertools
import random
import shutil
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from av.video.reformatter import VideoReformatter
from PIL import Image
from skimage import data
from torch.utils.data import DataLoader, Dataset

import shardpipe as sp
from bench.harness import (
    Batches,
    Contender,
    Job,
    epochs,
    on_threads,
    our_ways,
    race,
    require,
    with_workers,
)
from bench.report import Result

HEIGHT, WIDTH, LENGTH, RATE = 256, 456, 300, 30
FRAMES, STRIDE, BATCH, FILES, ROWS = 16, 2, 4, 24, 960
SPAN = (FRAMES - 1) * STRIDE + 1
SCENES = data.astronaut, data.chelsea, data.coffee


def film(path: Path, scene: np.ndarray) -> None:
    """A grainy pan across a photograph, with a key frame every two seconds."""
    rng, scene = np.random.default_rng(0), np.asarray(Image.fromarray(scene).resize((900, 600)))
    with av.open(str(path), "w") as file:
        stream = file.add_stream("libx264", rate=RATE, options={"g": "60", "preset": "veryfast"})
        stream.codec_context.height, stream.codec_context.width = HEIGHT, WIDTH
        for at in range(LENGTH):
            grain = rng.integers(-4, 5, (HEIGHT, WIDTH, 1), np.int16)
            pixels = (scene[at : at + HEIGHT, at : at + WIDTH] + grain).clip(0, 255)
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels.astype(np.uint8))))
        file.mux(stream.encode())


def write(folder: Path) -> list[str]:
    paths = [folder / f"{number:04d}.mp4" for number in range(FILES)]
    for number, path in enumerate(paths):
        if number < len(SCENES):
            film(path, SCENES[number]())
        else:
            shutil.copy(paths[number % len(SCENES)], path)
    return list(map(str, paths)) * (ROWS // FILES)


def number_frames(paths: list[str]) -> dict[int, tuple[str, int]]:
    """The video and the number of each frame, by the hash of its pixels."""
    places = {}
    for path in paths[: len(SCENES)]:
        with av.open(path) as file:
            for number, frame in enumerate(file.decode(video=0)):
                places[hash(frame.to_ndarray(format="rgb24").tobytes())] = path, number
    return places


def check(places: dict[int, tuple[str, int]], batches: Batches) -> None:
    starts = set()
    for batch in itertools.islice(batches, 2):
        require(batch.shape == (BATCH, FRAMES, HEIGHT, WIDTH, 3), "whole batches of t h w c")
        for clip in batch.numpy():
            found = [places.get(hash(frame.tobytes())) for frame in clip]
            path, start = found[0] or ("", 0)
            expected = [(path, number) for number in range(start, start + SPAN, STRIDE)]
            require(found == expected, "the frames of a decode from the beginning")
            starts.add(start)
    require(len(starts) > BATCH, "random starts")


def plan(paths: list[str]) -> sp.Pipe:
    clips = sp.from_sequence(paths).shuffle()
    return (
        clips.load_video(None, frames=FRAMES, stride=STRIDE, start="random").batch(BATCH).collate()
    )


def ours(loader: Iterable[torch.Tensor]) -> Batches:
    return epochs(loader)


class Clips(Dataset):
    """It seeks by time, which is right only because these files have a constant frame rate."""

    def __init__(self, paths: list[str]) -> None:
        self.paths = paths

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, number: int) -> torch.Tensor:
        with av.open(self.paths[number]) as file:
            stream, frames = file.streams.video[0], []
            start = random.randrange(stream.frames - SPAN + 1)
            file.seek(round(start / RATE / float(stream.time_base)), stream=stream)
            for frame in file.decode(stream):
                if round(frame.time * RATE) == start + len(frames) * STRIDE:
                    frames.append(frame.to_ndarray(format="rgb24"))
                    if len(frames) == FRAMES:
                        break
        return torch.from_numpy(np.stack(frames))


def data_loader(paths: list[str], workers: int) -> Batches:
    options: dict[str, Any] = {"num_workers": workers, "persistent_workers": workers > 0}
    return epochs(DataLoader(Clips(paths), BATCH, True, **options))


def bare(paths: list[str]) -> Batches:
    """It decodes packets from memory, less the unwanted ones that no frame refers to."""
    videos, batches = [], np.ones((5, BATCH, FRAMES, HEIGHT, WIDTH, 3), np.uint8)
    for path in paths[: len(SCENES)]:
        with av.open(path) as file:
            packets = [packet for packet in file.demux() if packet.size]
            for packet in packets:
                packet.pts = round(packet.pts * packet.time_base * RATE)
            videos.append((file.streams.video[0].codec_context.extradata, packets))
    tools = [(av.CodecContext.create("h264", "r"), VideoReformatter()) for _ in batches]
    for decoder, _ in tools:  # all files have the same settings
        decoder.extradata, decoder.thread_count = videos[0][0], 1

    def make(number: int) -> torch.Tensor:
        decoder, reformatter = tools[number % 5]
        for clip in batches[number % 5]:
            packets, start = random.choice(videos)[1], random.randrange(LENGTH - SPAN + 1)
            wanted = range(start, start + SPAN, STRIDE)
            first = max(i for i, own in enumerate(packets) if own.is_keyframe and own.pts <= start)
            last = max(i for i, own in enumerate(packets) if own.pts in wanted)
            near = packets[first : last + 1]
            for packet in [p for p in near if p.pts in wanted or memoryview(p)[4] != 1] + [None]:
                for frame in decoder.decode(packet):
                    if frame.pts in wanted:
                        rgb = reformatter.reformat(frame, format="rgb24", threads=1)
                        clip[wanted.index(frame.pts)] = rgb.to_ndarray()
            decoder.flush_buffers()
        return torch.from_numpy(batches[number % 5])

    return on_threads(make)


def prepare(folder: Path) -> Job:
    paths = write(folder)
    return Job(partial(plan, paths), ours, partial(check, number_frames(paths)), "clips")


def run(folder: Path) -> list[Result]:
    paths = write(folder)
    direct, *others = our_ways(partial(plan, paths), ours)
    loader = Contender("shardpipe", lambda: ours(plan(paths).loader()), "loader()", 2)
    peers = with_workers("DataLoader and PyAV", partial(data_loader, paths))
    ways, checked = [direct, loader, *others], partial(check, number_frames(paths))
    options = {
        "rounds": 4,
        "stretch": 2,
        "ceiling": Contender("a bare sketch", partial(bare, paths)),
    }
    return race(ways, peers, check=checked, target=2, unit="clips", **options)
