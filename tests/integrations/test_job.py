"""Two gloo ranks with the real checkpoint library and trainers."""

import re
import warnings
from itertools import chain, islice

import pytest
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import CheckpointException

import shardpipe as sp
from jobs.parts import KINDS, checkpointed, torchrun
from reference import leaves


def check_disagreements(seen):
    differences = {
        "seed": r"shuffle\(seed=1\) where rank 0 has shuffle\(seed=0\)",
        "files": r"read_text\(a.txt.*b.txt.*\) where rank 0 has read_text\(a.txt: 4 bytes\)",
        "epoch": "epoch 1 where rank 0 has epoch 0",
        "look": "epoch 0 where rank 0 has epoch 1",
        "load": "position 2 where rank 0 has position 0",
    }
    for name, error in seen["caught"][1].items():
        assert re.search(f"rank 1 has {differences[name.split()[0]]}", error), name
    for results in seen["caught"][0], *seen["fine"]:
        assert results == dict.fromkeys(results, "no error")


def check_loader_batches(seen):
    for name, n, count in ("even", 22, 22), ("drop", 21, 20):
        order = list(sp.arange(n).shuffle())[:count]
        for rank, batches in enumerate(seen["batches"]):
            assert batches[name] == list(sp.from_sequence(order[rank::2]).batch(4))
    assert all('uneven="drop"' in batches["odd"] for batches in seen["batches"])


def check_checkpoints(seen, folder):
    for kinds in seen["checkpoints"]:
        for kind in KINDS:
            for way in "pipe", "app", "dict", "loader":
                if (kind, way) != ("own rows", "dict"):
                    assert kinds[kind][way] == kinds[kind]["unbroken"], (kind, way)
    assert any("ValueError" in kinds["own rows"]["refused"] for kinds in seen["checkpoints"])
    assert [plain["indexed"] for plain in seen["plain"]] == ["no error"] * 2
    assert any("holds only for" in plain["streamed"] for plain in seen["plain"])

    def loaded(kind, way, target):
        with warnings.catch_warnings(action="ignore"):  # that there is no process group
            dcp.load({way: target}, checkpoint_id=folder / kind)
        return target

    for kind in "indexed", "streamed", "ended", "mix", "streamed mix":
        rows = leaves([kinds[kind]["first"] for kinds in seen["checkpoints"]])
        rows += leaves(list(islice(loaded(kind, "pipe", checkpointed(kind)), 60)))
        expected = leaves(list(islice(checkpointed(kind), 66)))
        assert len(rows) == len(set(rows)) == len(expected), kind
        assert set(rows) >= set(expected[:100]), kind
    with pytest.raises(CheckpointException, match="Missing key"):
        loaded("streamed", "dict", checkpointed("streamed").state_dict())
    with pytest.raises(ValueError, match="only on 2 ranks"):
        loaded("own data", "pipe", checkpointed("own data"))


def check_lightning(seen):
    for kind in "indexed", "streamed", "plain":
        for epoch in range(3):
            steps = chain(*(fits[kind]["unbroken"] for fits in seen["lightning"]))
            assert sorted(leaves([rows for e, rows in steps if e == epoch])) == list(range(22))
        for fits in seen["lightning"]:
            runs = fits[kind]
            assert runs["step=6"] == runs["unbroken"][6:], kind
            if kind != "plain":
                assert runs["step=4"] == runs["epoch=0"] == runs["unbroken"][4:], kind
                assert [rows for _, rows in runs["after"]] == [r for _, r in runs["unbroken"][6:8]]
    for fits in seen["lightning"]:
        assert fits["reloaded"] == fits["indexed"]["unbroken"]
        assert fits["stateless"] == fits["plain"]["unbroken"][4:] == fits["indexed"]["epoch=0"]


def check_hugging_face(seen):
    for way in seen["whole"][0]:
        assert sorted(chain(*(ways[way] for ways in seen["whole"]))) == list(range(16)), way
    assert seen["resumed"] == [ways["trainer view"][4:] for ways in seen["whole"]]
    assert all("Accelerate would split" in error for error in chain(*seen["refused"]))
    assert sorted(chain(*seen["given"])) == list(range(16))


# One test, because each process that pytest runs in would start the job of a fixture again.
def test_a_job_with_checkpoints_and_trainers(tmp_path):
    seen = torchrun("ecosystem", 2, tmp_path)
    check_disagreements(seen)
    check_loader_batches(seen)
    check_checkpoints(seen, tmp_path)
    assert all(
        text.count("of 101 held-out") == 2 and "320 packs" in text for text in seen["examples"]
    )
    check_lightning(seen)
    check_hugging_face(seen)
