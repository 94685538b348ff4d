"""Packed chats under the Trainer, with gradient accumulation, on 2 ranks and resumed on 3."""

import json
import subprocess
import sys
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from jobs import chats


def run(folder, ranks, kind, stop, *checkpoint):
    """The chats of each optimiser step, over all ranks, and the logs."""
    launch = "-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"
    command = [sys.executable, *launch, chats.__file__, folder, kind, str(stop), *checkpoint]
    subprocess.run(command, check=True)
    reports = [json.loads((folder / f"{stop}-{rank}.json").read_text()) for rank in range(ranks)]
    steps = {}
    for report in reports:
        for step, numbers in report["steps"]:
            steps.setdefault(step, []).extend(numbers)
    return steps, reports[0]["logs"]


@pytest.fixture
def folder(tmp_path):
    table = pa.Table.from_pylist(list(map(chats.chat, range(chats.COUNT))))
    pq.write_table(table, tmp_path / "chats.parquet")
    return tmp_path


def unpacked_loss(numbers):
    model, total, count = chats.make_model(), 0, 0
    for number in numbers:
        ids, labels = (torch.tensor([own]) for own in chats.chat(number).values())
        labelled = int((labels[0, 1:] >= 0).sum())
        total, count = total + model(ids, labels=labels).loss.item() * labelled, count + labelled
    return total / count


def test_each_chat_is_trained_on_once_an_epoch_with_its_unpacked_loss(folder):
    before, _ = run(folder, 2, "indexed", 2)
    after, logs = run(folder, 3, "indexed", 0, folder / "out" / "checkpoint-2")
    steps = before | after
    assert list(steps) == list(range(len(steps))) and min(after) == 2
    order = [number for numbers in steps.values() for number in numbers]
    epochs = order[: chats.COUNT], order[chats.COUNT :]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(chats.COUNT))
    losses = [unpacked_loss(numbers) for numbers in steps.values()]
    assert [entry["loss"] for entry in logs] == pytest.approx(losses, abs=2e-4)
    assert logs[-1]["epoch"] == 2


def test_a_stream_goes_on_from_all_ranks_states(folder):
    before, _ = run(folder, 2, "streamed", 3)
    after, _ = run(folder, 1, "streamed", 19, folder / "out" / "checkpoint-3")
    counts = Counter(number for numbers in (before | after).values() for number in numbers)
    assert len(counts) == counts.total() == 3 * 8 + 16 * 4


def test_an_older_transformers_is_refused(monkeypatch):
    monkeypatch.setattr("shardpipe.integrations.transformers.transformers.__version__", "5.20.0")
    with pytest.raises(ImportError, match=r"needs transformers 5\.27"):
        chats.Trainer()
