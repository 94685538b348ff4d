"""Train on images, and validate on each held-out image exactly once on any number of ranks.

Run it with python or torchrun.
"""

import os
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F

import shardpipe as sp

MEAN, STD = torch.full((3,), 96.0), torch.full((3,), 64.0)


def write_images(folder: Path) -> None:
    """Noise, in which the label's channel is brighter."""
    rng = np.random.default_rng(0)
    labels = rng.integers(3, size=1010)
    images = rng.integers(192, size=(1010, 8, 8, 3)) + 32 * np.eye(3)[labels][:, None, None]
    np.save(folder / "image.npy", images.astype(np.uint8))
    np.save(folder / "label.npy", labels)


def batches(rows: sp.Pipe) -> sp.Pipe:
    normal = rows.broadcast_map(
        lambda x, mean, std: (x - mean) / std, "image", MEAN, STD, dims="h w c, c, c -> c h w"
    )
    return normal.batch(16).collate()


def main(folder: Path) -> None:
    write_images(folder)
    rows = sp.read_npy(image=folder / "image.npy", label=folder / "label.npy")
    train, valid = rows.random_split({"train": 9, "valid": 1})
    train = batches(train.shuffle().sharding_filter())
    valid = batches(valid.sharding_filter(uneven="pad"))

    torch.manual_seed(0)
    model: torch.nn.Module = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 3))
    if dist.is_initialized():
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)

    for epoch in range(2):
        for batch in train:
            optimizer.zero_grad()
            F.cross_entropy(model(batch["image"]), batch["label"]).backward()
            optimizer.step()

        counts = torch.zeros(2, dtype=torch.int64)  # right, seen
        with torch.no_grad():
            for batch in valid:
                right = (model(batch["image"]).argmax(1) == batch["label"])[~batch["__pad__"]]
                counts += torch.tensor([right.sum(), len(right)])
        if dist.is_initialized():
            dist.all_reduce(counts)
        print(f"epoch {epoch}: {counts[0]} of {counts[1]} held-out images right")


if __name__ == "__main__":
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
    if dist.is_initialized():
        dist.destroy_process_group()
