"""Two gloo ranks with the real checkpoint library and trainers."""

import re
import warnings
from itertools import chain, islice, product

import pytest
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import CheckpointException
from torch.utils.data import DataLoader

import shardpipe as sp
from jobs.parts import KINDS, checkpointed, torchrun
from reference import leaves


def check_disagreements(seen):
    differences = {
        "seed": r"shuffle\(seed=1\) where rank 0 has shuffle\(seed=0\)",
        "files": r"read_text\(a.txt.*b.txt.*\) where rank 0 has read_text\(a.txt: 4 bytes\)",
        "epoch": "epoch 1 where rank 0 has epoch 0",
        "look": "epoch 0 where rank 0 has epoch 1",
        "later": "epoch 3 where rank 0 has epoch 2",
        "load": "position 2 where rank 0 has position 0",
    }
    for name in "iterable", "iterable in workers":
        assert "first rows differ from those of rank 0" in seen["caught"][1].pop(name)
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
    for mixed, unmixed in zip(seen["mixed"], seen["unmixed"], strict=True):
        assert all("the ranks' differ" in error for error in mixed.values()), mixed
        assert re.search("'data.place'.*position (8.*position 12|12.*position 8)", mixed["dict"])
        assert unmixed == dict.fromkeys(unmixed, "no error")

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
            assert runs["step=4"] == runs["epoch=0"] == runs["unbroken"][4:], kind
            if kind != "plain":
                assert [rows for _, rows in runs["after"]] == [r for _, r in runs["unbroken"][6:8]]
    for fits in seen["lightning"]:
        assert fits["reloaded"] == fits["indexed"]["unbroken"]
        assert fits["stateless"] == fits["plain"]["unbroken"][4:] == fits["indexed"]["epoch=0"]


def check_lightning_on_other_ranks(seen, fits, alone, folder):
    """The resumed epoch and the later ones have each row once, and end with a validation."""

    def check(before, *ranks):
        steps = [step for step in chain(before, *ranks) if step[1] != fits.VALIDATION]
        for epoch in range(3):
            assert sorted(leaves([rows for e, rows in steps if e == epoch])) == list(range(22))
        assert all(last == fits.VALIDATION for own in ranks for last in dict(own).values())

    check(alone[:4], *(runs["from one rank"] for runs in seen["lightning"]))
    for step in 4, 6:
        before = chain(*(runs["indexed"]["unbroken"][:step] for runs in seen["lightning"]))
        checkpoint = folder / "indexed" / f"step={step}.ckpt"
        check(before, fits.fit(fits.rows().loader(batch_size=3), checkpoint, validate=True)[1])
    before = chain(*(runs["torch"][:6] for runs in seen["lightning"]))
    checkpoint = folder / "torch" / "step=6.ckpt"
    check(before, fits.fit(DataLoader(fits.rows(), 3), checkpoint, validate=True)[1])


def check_lightning_alone(fits, folder):
    def batches(*args, **options):
        return [batch for _, batch in fits.fit(*args, **options)[1]]

    makers = {
        "indexed": lambda: fits.rows().loader(batch_size=6),
        "streamed": lambda: fits.rows().filter(lambda _: True).loader(batch_size=6),
        "stateless": lambda: DataLoader(fits.rows(), 6),
    }
    for kind, validate in product(makers, [False, True]):
        make, saved, epoch = makers[kind], folder / f"{kind} {validate}", 4 + validate
        unbroken = batches(make(), validate=validate, callbacks=fits.saves(saved))
        for name, done in ("step=4", epoch), ("epoch=0", epoch), ("step=6", epoch + 2):
            for options in {"estimate": True}, {"max_steps": 12, "max_epochs": 3}:
                resumed = batches(make(), saved / f"{name}.ckpt", validate=validate, **options)
                assert resumed == unbroken[done:], (kind, validate, name, options)

    def sized(size):
        return sp.from_iterable(range(24)).loader(batch_size=size)

    unbroken = batches(sized(6), callbacks=fits.saves(folder))
    assert batches(sized(6), folder / "step=6.ckpt") == unbroken[6:]
    with pytest.raises(RuntimeError, match=r"had 4 outputs an epoch.*has 2 now"):
        batches(sized(12), folder / "step=6.ckpt")


def check_hugging_face(seen):
    for way in seen["whole"][0]:
        assert sorted(chain(*(ways[way] for ways in seen["whole"]))) == list(range(16)), way
    assert seen["resumed"] == [ways["trainer view"][4:] for ways in seen["whole"]]
    assert all("Accelerate would split" in error for error in chain(*seen["refused"]))
    assert sorted(chain(*seen["given"])) == list(range(16))


# One test, because each process that pytest runs in would start the job of a fixture again.
def test_a_job_with_checkpoints_and_trainers(tmp_path):
    from jobs import fits  # Lightning takes seconds to import

    folder = tmp_path / "lightning"
    _, alone = fits.fit(fits.rows().loader(batch_size=3), callbacks=fits.saves(folder / "alone"))
    seen = torchrun("ecosystem", 2, tmp_path)
    check_disagreements(seen)
    check_loader_batches(seen)
    check_checkpoints(seen, tmp_path)
    assert all(
        text.count("of 101 held-out") == 2 and "320 packs" in text for text in seen["examples"]
    )
    check_lightning(seen)
    check_lightning_on_other_ranks(seen, fits, alone, folder)
    check_lightning_alone(fits, tmp_path / "alone")
    check_hugging_face(seen)
