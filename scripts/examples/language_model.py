"""Mix and pack two corpora, train a bigram model, and resume from a checkpoint.

Run it with python, or with torchrun on any number of ranks that divides 8.
"""

import os
import tempfile
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.distributed as dist
import torch.nn.functional as F

import shardpipe as sp

VOCABULARY = 32


def write_corpora(folder: Path) -> None:
    """Documents that count upwards, so that there is something to learn."""
    for name, count in ("web", 600), ("code", 200):
        documents = [[(i + t) % VOCABULARY for t in range(5 + i * 7 % 60)] for i in range(count)]
        pq.write_table(pa.table({"input_ids": documents}), folder / f"{name}.parquet")


def batches(folder: Path) -> sp.Pipe[dict[str, torch.Tensor]]:
    corpora = {
        name: sp.read_parquet(folder / f"{name}.parquet").shuffle().pack(64, shift=True).shuffle()
        for name in ("web", "code")
    }
    return sp.mix(corpora, {"web": 7, "code": 3}).sharding_filter().batch(global_size=8).collate()


def main(folder: Path) -> None:
    write_corpora(folder)
    torch.manual_seed(0)
    model: torch.nn.Module = torch.nn.Embedding(VOCABULARY, VOCABULARY)
    if dist.is_initialized():
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=30)

    checkpoint = folder / "checkpoint.pt"
    for _ in range(2):  # the second time round stands for a restarted job
        parts = {"model": model, "optimizer": optimizer, "data": (data := batches(folder))}
        if checkpoint.exists():
            for name, state in torch.load(checkpoint).items():
                parts[name].load_state_dict(state)
        for batch in islice(data, 20):
            loss = F.cross_entropy(model(batch["input_ids"]).mT, batch["labels"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        torch.save({name: part.state_dict() for name, part in parts.items()}, checkpoint)
        print(f"{data.state_dict()['position']} packs used, loss {loss.item():.3f}")


if __name__ == "__main__":
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
    if dist.is_initialized():
        dist.destroy_process_group()
