"""One rank of the job that train.py starts through torchrun; the argument is the job's JSON."""

import itertools
import json
import statistics
import sys
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

import shardpipe as sp

CLASSES, CONTEXT, WIDTH = 256, 4, 32


class NextToken(nn.Module):
    """Predicts a token from the few before it, and returns the loss."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(CLASSES, WIDTH)
        self.head = nn.Sequential(
            nn.Linear(CONTEXT * WIDTH, 2 * WIDTH), nn.ReLU(), nn.Linear(2 * WIDTH, CLASSES)
        )

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens % CLASSES  # keeps the model tiny for any vocabulary
        before = F.pad(tokens[:, :-1], (CONTEXT - 1, 0)).unfold(1, CONTEXT, 1)  # (b, t, context)
        logits = self.head(self.embed(before).flatten(2))  # (b, t, classes)
        return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def train(job: dict[str, Any], folder: Path) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    pipe = (
        sp.read_tokens(job["files"], job["length"], dtype=job["dtype"])
        .header(job["rows"])
        .shuffle(seed=0)
        .sharding_filter()
        .batch(global_size=job["global_batch"])
        .collate()
    )
    torch.manual_seed(0)
    model = DistributedDataParallel(NextToken())
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    parts = {"model": model.module, "optimizer": optimizer, "pipe": pipe}

    checkpoint, step = folder / "checkpoint.pt", 0
    if checkpoint.exists():
        saved = torch.load(checkpoint)
        for name, part in parts.items():
            part.load_state_dict(saved[name])
        step = saved["step"]

    delivered, losses, steps = [], [], job["steps"]
    # With None, tqdm draws a bar on a terminal only.
    with tqdm(initial=step, total=steps, leave=False, disable=True if rank else None) as bar:
        for batch in itertools.islice(pipe, job["stop"]):
            loss = model(batch["input_ids"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

            delivered.append(batch["input_ids"])
            losses.append(loss.item())
            step += 1
            bar.update()
            if rank == 0 and (step in (1, job["stop"], steps) or step % -(-steps // 12) == 0):
                bar.write(f"  step {step}/{steps}  loss {statistics.fmean(losses):.3f}")
                sys.stdout.flush()
                losses.clear()

    np.save(folder / f"rank-{rank}-of-{ranks}.npy", torch.cat(delivered).numpy())
    if job["stop"] and rank == 0:  # the pipe's state is the same on every rank
        saved = {name: part.state_dict() for name, part in parts.items()}
        torch.save(saved | {"step": step}, checkpoint)
        print(f"Saved the model, the optimizer and the pipe: {json.dumps(saved['pipe'])}")


def main() -> None:
    job = Path(sys.argv[1])
    dist.init_process_group("gloo", timeout=timedelta(minutes=2))
    train(json.loads(job.read_text()), job.parent)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
