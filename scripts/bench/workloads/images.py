"""Shuffled 32x32 images from .npy, normalised per channel, as contiguous NCHW float32 batches."""

import itertools
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, Dataset, RandomSampler

import shardpipe as sp
from bench.harness import Batches, Contender, Job, epochs, our_ways, race, require, with_workers
from bench.report import Result

COUNT, BATCH = 200_000, 256
MEAN, STD = torch.tensor([125.3, 123.0, 113.9]), torch.tensor([63.0, 62.1, 66.7])


class Batch(tuple[Tensor, Tensor]):
    """Images and labels, with the length that the harness counts."""

    def __len__(self) -> int:
        return len(self[1])


def write(folder: Path) -> None:
    """Each label is its image's number, so that a batch shows where it is from."""
    images = np.random.default_rng(0).integers(0, 256, (COUNT, 32, 32, 3), dtype=np.uint8)
    np.save(folder / "image.npy", images)
    np.save(folder / "label.npy", np.arange(COUNT))


def opened(folder: Path) -> list[np.ndarray]:
    return [np.load(folder / f"{name}.npy", mmap_mode="r") for name in ("image", "label")]


def normalised(images: Tensor, mean: Tensor = MEAN, std: Tensor = STD) -> Tensor:
    """A batch at a time, as a user of the peers would write it."""
    nchw = images.permute(0, 3, 1, 2).float()
    return ((nchw - mean[:, None, None]) / std[:, None, None]).contiguous()


def normalised_in_place(images: Tensor, mean: Tensor = MEAN, std: Tensor = STD) -> Tensor:
    """The same, tuned by hand: one copy that widens and transposes, and no other."""
    wide = images.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)
    return wide.sub_(mean[:, None, None]).div_(std[:, None, None])


def check(folder: Path, batches: Batches) -> None:
    stored, seen = opened(folder)[0], []
    for images, labels in itertools.islice(batches, 20):
        require(images.shape == (BATCH, 3, 32, 32) and images.is_contiguous(), "NCHW batches")
        expected = normalised(torch.from_numpy(stored[labels.cpu().numpy()]))
        require(images.dtype == torch.float32, "float32")
        require(torch.allclose(images.cpu(), expected, atol=1e-5), "each label's image, normalised")
        seen += labels.tolist()
    require(len(set(seen)) == len(seen) and max(seen) - min(seen) > COUNT // 2, "a full shuffle")


def plan(source: sp.Pipe) -> sp.Pipe:
    return (
        source.shuffle()
        .broadcast_map(
            lambda x, mean, std: (x - mean) / std, "image", MEAN, STD, dims="h w c, c, c -> c h w"
        )
        .batch(BATCH)
        .collate()
    )


def from_files(folder: Path) -> sp.Pipe:
    return plan(sp.read_npy(image=folder / "image.npy", label=folder / "label.npy"))


def ours(loader: Iterable[dict[str, Tensor]]) -> Batches:
    for batch in epochs(loader):
        yield Batch((batch["image"], batch["label"]))


class Rows(Dataset[list[Tensor]]):
    """Indexed by a whole batch's rows, which is torch's fastest way."""

    def __init__(self, arrays: list[np.ndarray], finish=lambda values: values) -> None:
        self.arrays, self.finish = arrays, finish

    def __len__(self) -> int:
        return len(self.arrays[0])

    def __getitem__(self, rows: list[int]) -> list[Tensor]:
        first, *others = (torch.from_numpy(array[rows]) for array in self.arrays)
        return [self.finish(first), *others]


def loader(dataset: Dataset, size: int, workers: int, **options: object) -> DataLoader:
    sampler = BatchSampler(RandomSampler(dataset), size, drop_last=False)
    return DataLoader(
        dataset,
        None,
        sampler=sampler,
        num_workers=workers,
        persistent_workers=workers > 0,
        **options,
    )


def data_loader(folder: Path, workers: int) -> Batches:
    for batch in epochs(loader(Rows(opened(folder), normalised), BATCH, workers)):
        yield Batch(batch)


def turboloader(folder: Path, finish) -> Batches:
    from turboloader import ArrayDataLoader  # the GPU workload uses this module without it

    arrays = ArrayDataLoader(*opened(folder), batch_size=BATCH, shuffle=True)
    for images, labels in epochs(arrays, arrays.set_epoch):
        yield Batch((finish(torch.from_numpy(images)), torch.from_numpy(labels)))


def prepare(folder: Path) -> Job:
    write(folder)
    return Job(partial(from_files, folder), ours, partial(check, folder), "images")


def run(folder: Path) -> list[Result]:
    job = prepare(folder)
    peers = [
        *with_workers("DataLoader", partial(data_loader, folder)),
        Contender("TurboLoader", partial(turboloader, folder, normalised)),
    ]
    # The arithmetic is most of the cost, and no peer does it: this line shows the best by hand.
    by_hand = partial(turboloader, folder, normalised_in_place)
    return race(
        [
            *our_ways(job.plan, ours),
            Contender("TurboLoader", by_hand, "in-place arithmetic, outside the target"),
        ],
        peers,
        check=job.check,
        target=3.5,
        unit=job.unit,
    )
