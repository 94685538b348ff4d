"""Predict clicks from Parquet files with a missing value and a list in each row."""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import torch.nn.functional as F

import shardpipe as sp

ITEMS = 50


def write_log(folder: Path) -> None:
    """People click on cheap things, after looking at items with even numbers."""
    rng = np.random.default_rng(0)
    for day in range(3):
        history = [rng.integers(ITEMS, size=size) for size in rng.integers(1, 6, size=4000)]
        price = rng.normal(size=4000).astype(np.float32)
        liking = np.array([(1 - items % 2 * 2).sum() for items in history])
        columns = {
            "price": pa.array(price, mask=rng.random(4000) < 0.1),
            "history": history,
            "click": (liking - price > 0).astype(np.float32),
        }
        pq.write_table(pa.table(columns), folder / f"day{day}.parquet", row_group_size=500)


def main(folder: Path) -> None:
    write_log(folder)
    log = sp.read_parquet(folder).shuffle().batch(256).collate(ragged="jagged", fill_null=0)

    torch.manual_seed(0)
    items, price = torch.nn.EmbeddingBag(ITEMS, 1, mode="sum"), torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD([*items.parameters(), *price.parameters()], lr=3)

    for epoch in range(3):
        right = seen = 0
        for batch in log:
            history, clicks = batch["history"], batch["click"]
            logits = items(history.values(), history.offsets()[:-1]) + price(
                batch["price"][:, None]
            )
            optimizer.zero_grad()
            F.binary_cross_entropy_with_logits(logits[:, 0], clicks).backward()
            optimizer.step()
            right, seen = right + int(((logits[:, 0] > 0) == clicks).sum()), seen + len(clicks)
        print(f"epoch {epoch}: {right} of {seen} impressions right")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
