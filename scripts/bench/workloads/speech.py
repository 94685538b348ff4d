"""A shuffled manifest of FLAC files, resampled to 16 kHz, in padded batches of 16."""

import itertools
import json
import random
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import soxr
import torch
from nvidia.dali import fn, pipeline_def, types
from torch.nn.utils.rnn import pad_sequence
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

RATE, BATCH, VOICES, ROWS = 16_000, 16, 96, 1536


def write(folder: Path) -> list[dict[str, Any]]:
    """Voices of 2 to 16 s, a third of them at 44.1 kHz. Each is saved under several names."""
    rng, rows = np.random.default_rng(0), []
    for voice, seconds in enumerate(rng.permutation(np.linspace(2, 16, VOICES))):
        rate = RATE if voice % 3 else 44_100
        time = np.arange(int(seconds * rate)) / rate
        phase = 2 * np.pi * rng.uniform(90, 250) * (time + np.sin(5 * time) / 50)
        tone = sum(np.sin(harmonic * phase) / harmonic for harmonic in range(1, 6))
        samples = tone * np.sin(9 * time) ** 2 / 5 + rng.normal(0, 0.003, len(time))
        soundfile.write(first := folder / f"{voice:06d}.flac", samples, rate)
        for number in range(voice, ROWS, VOICES):
            (path := folder / f"{number:06d}.flac").write_bytes(first.read_bytes())
            rows.append({"audio_filepath": str(path), "duration": len(time) / rate, "text": "la"})
    rows.sort(key=lambda row: row["audio_filepath"])
    (folder / "manifest.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return rows


class Utterances(Dataset):
    def __init__(self, rows: list[dict[str, Any]]) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, number: int) -> torch.Tensor:
        samples, rate = soundfile.read(self.rows[number]["audio_filepath"], dtype="float32")
        return torch.from_numpy(samples if rate == RATE else soxr.resample(samples, rate, RATE))


def check(rows: list[dict[str, Any]], batches: Batches) -> None:
    """Resamplers differ, so a row is matched to the nearest voice."""
    voices = [Utterances(rows)[number].numpy() for number in range(VOICES)]
    openings, order = np.stack([voice[:RATE] for voice in voices]), []
    for batch in map(np.asarray, itertools.islice(batches, 2)):
        require((len(batch), batch.dtype) == (BATCH, np.float32), "whole float32 batches")
        for samples in batch:
            order.append(np.abs(openings - samples[:RATE]).mean(1).argmin())
            voice = voices[order[-1]]
            require(np.abs(samples[: len(voice) - 1] - voice[:-1]).mean() < 0.002, "16 kHz voices")
            require(not samples[len(voice) + 1 :].any(), "zeros for padding")
    require((np.diff(order) == 1).mean() < 0.5, "a shuffle")


def plan(manifest: Path) -> sp.Pipe:
    rows = sp.read_jsonl(manifest).shuffle().load_audio("audio_filepath", "audio", sample_rate=RATE)
    return rows.batch(BATCH).collate(lengths=True)


def ours(loader: Iterable[dict[str, Any]]) -> Batches:
    return (batch["audio"] for batch in epochs(loader))


def data_loader(rows: list[dict[str, Any]], workers: int) -> Batches:
    options = {"num_workers": workers, "persistent_workers": workers > 0}
    pad = partial(pad_sequence, batch_first=True)
    return epochs(DataLoader(Utterances(rows), BATCH, True, collate_fn=pad, **options))


def dali(rows: list[dict[str, Any]]) -> Batches:
    @pipeline_def(batch_size=BATCH, num_threads=2, device_id=None)
    def define() -> Any:
        files = [row["audio_filepath"] for row in rows]
        data, _ = fn.readers.file(files=files, shuffle_after_epoch=True)
        samples, _ = fn.decoders.audio(data, sample_rate=RATE, downmix=True, dtype=types.FLOAT)
        return fn.pad(samples)

    pipeline = define()
    while True:
        yield pipeline.run()[0].as_array()


def bare(rows: list[dict[str, Any]]) -> Batches:
    """It decodes and resamples into batches that are used again, with no checks."""
    batches = np.ones((5, BATCH, 16 * RATE + 1), np.float32)
    scratch = np.empty((5, 16 * 44_100), np.float32)

    def make(number: int) -> np.ndarray:
        for out, row in zip(batches[number % 5], random.sample(rows, BATCH), strict=True):
            with soundfile.SoundFile(row["audio_filepath"]) as sound:
                if (rate := sound.samplerate) == RATE:
                    samples = sound.read(out=out)
                else:
                    samples = soxr.resample(sound.read(out=scratch[number % 5]), rate, RATE)
                    out[: len(samples)] = samples
            out[len(samples) :] = 0
        return batches[number % 5]

    return on_threads(make)


def prepare(folder: Path) -> Job:
    checked = partial(check, write(folder))
    return Job(partial(plan, folder / "manifest.jsonl"), ours, checked, "files")


def run(folder: Path) -> list[Result]:
    rows = write(folder)
    build = partial(plan, folder / "manifest.jsonl")
    direct, *others = our_ways(build, ours)
    loader = Contender("shardpipe", lambda: ours(build().loader()), "loader()", 1.2)
    peers = [
        Contender("DALI", partial(dali, rows), "2 threads"),
        *with_workers("DataLoader, soundfile and soxr", partial(data_loader, rows)),
    ]
    ways, checked = [direct, loader, *others], partial(check, rows)
    ceiling = Contender("a bare sketch", partial(bare, rows))
    options = {"rounds": 3, "stretch": 2, "ceiling": ceiling}
    return race(ways, peers, check=checked, target=1.2, unit="files", **options)
