from pathlib import Path

import numpy as np
import pytest

PIPES = """
import os
import shardpipe as sp
from neighbour import ROWS

print("chatter")
pipe = sp.arange(ROWS).map(lambda x: {"id": x}).batch(2).collate()
endless = sp.arange(ROWS).cycle()
broken = sp.arange(ROWS).map(lambda x: {0: "a", 1: "b"}[x])
broken_afar = sp.from_sequence("01x").map(int).prefetch(processes=1)
opaque = sp.from_sequence([1, object()])
noisy = sp.arange(2).map(lambda x: os.write(1, b"noise"))

def build():
    return pipe

def job(rank=None, world_size=None):
    return sp.arange(40).shuffle().sharding_filter(rank=rank, world_size=world_size).batch(3)

fixed = job(1, 8)
by_hand = sp.arange(7).sharding_filter()
by_hand.apply_sharding(5, 4)
stream = sp.arange(20).filter(lambda x: x % 2 == 0).sharding_filter(uneven="drop").batch(2)
lockstep = sp.arange(20).sharding_filter(uneven="drop").filter(lambda x: x % 3 > 0).batch(2)

def seeded(rank):
    return sp.arange(40).shuffle(seed=rank).sharding_filter().batch(4)

def later():
    (pipe := job()).set_epoch(3)
    return pipe

def meshed():
    import torch.distributed as dist
    dist.get_rank()
"""


@pytest.fixture(autouse=True)
def in_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "100")
    Path("plans.py").write_text(PIPES)
    Path("neighbour.py").write_text("ROWS = 3")
    np.save("a.npy", np.arange(4).reshape(2, 2))
    np.arange(5, dtype="u4").tofile("t.bin")
    Path("data").mkdir()
    for name, ids in ("a", range(6)), ("b", range(6, 10)):
        lines = (f'{{"id": {id}, "text": "row {id}"}}\n' for id in ids)
        Path(f"data/{name}.jsonl").write_text("".join(lines))
