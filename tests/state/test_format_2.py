"""States that hold a run's changes, and one from 0.1.0. They are never made again."""

import json
from itertools import islice
from pathlib import Path

import pytest
import torch

import shardpipe as sp
from pinned import documents, plain

SAMPLES = Path(__file__).with_name("states_format_2.json")


def batches(packs, size):
    rows = packs.sharding_filter(rank=0, world_size=1).map(lambda row: row["input_ids"])
    return rows.batch(global_size=size)


def blend(weights, length, size):
    rows = {name: sp.from_sequence(documents(200 + len(name))).shuffle() for name in weights}
    packs = {name: own.pack(length, eos=0).shuffle() for name, own in rows.items()}
    return batches(sp.mix(packs, weights, by="input_ids", max_epochs=2), size)


def windows(length, shuffled=True):
    rows = sp.from_arrays(input_ids=torch.arange(60_000).view(-1, 6))
    return batches((rows.shuffle() if shuffled else rows).pack(length).shuffle(), 4)


PIPES = {
    "steered mix": lambda: blend({"code": 1, "maths": 2}, 6, {0: 2, 40: 3}),
    "windows, cut anew": lambda: windows(3),
    "windows of runs": lambda: windows(2, shuffled=False),
    "format 1": lambda: windows(2),
}


@pytest.mark.parametrize("name", PIPES)
def test_a_state_stands_for_the_same_rows(name):
    sample, pipe = json.loads(SAMPLES.read_text())[name], PIPES[name]()
    pipe.load_state_dict(sample["state"])
    assert plain(list(islice(pipe, 2))) == sample["next"][:2]
    (again := PIPES[name]()).load_state_dict(pipe.state_dict())
    assert plain(list(islice(again, 2))) == sample["next"][2:]
