"""Real torchrun jobs on loopback: four ranks save a state, and two go on from it."""

import json
import re
from itertools import chain

import pytest
import torch

import shardpipe as sp
from jobs import spawned
from jobs.parts import checkpointed, torchrun
from reference import leaves


def global_batches(ranks):
    return [sorted(chain(*step)) for step in zip(*ranks, strict=True)]


def check_any_job(seen, world):
    strided = [list(range(rank, 12, world)) for rank in range(world)]
    assert seen["variables"] == seen["group"] == strided
    assert seen["length"] == [12 // world] * world
    order = list(sp.arange(12).shuffle())
    assert seen["shuffled"] == [order[rank::world] for rank in range(world)]
    assert seen["unsharded"] == [[0, 1, 2]] * world
    assert seen["nested"] == [[10] * (4 // world)] * world
    assert sorted(chain(*seen["dropped"])) == list(range(12))
    for n, ranks in zip(range(4, 40), zip(*seen["tails"], strict=True), strict=True):
        assert sorted(chain(*global_batches(ranks))) == list(range(n))
        assert all(1 <= len(batch) <= 3 for batch in chain(*ranks))
    assert seen["tail in workers"] == [tails[25 - 4] for tails in seen["tails"]]
    for rank in range(world):
        assert re.match(r"RuntimeError.*sharding_filter\(\).*unsharded", seen["no filter"][rank])
        assert re.match(r'ValueError.*uneven="drop".*"pad".*"allow"', seen["tail"][rank])
        assert re.match(r'ValueError.*streamed.*"allow"', seen["stream"][rank])
        assert [line for line in seen["logged"][rank] if line.startswith("sharding_filter")] == [
            f"sharding_filter: rank {rank} of {world}, from {source}"
            for source in ("RANK and WORLD_SIZE", "torch.distributed")
        ]


def check_streams(seen, ranks):
    dropped, padded = ([seen[f"stream {how}"][rank] for rank in ranks] for how in ("drop", "pad"))
    assert [[batch["id"] for batch in batches] for batches in dropped] == [
        [[0, 2, 4], [6, 8, 10], [12, 14, 16]],
        [[1, 3, 5], [7, 9, 11], [13]],
    ]
    assert [[len(batch["id"]) for batch in batches] for batches in padded] == [[3] * 7] * 2
    rows = [row for batch in chain(*padded) for row in zip(*batch.values(), strict=True)]
    assert sorted(i for i, pad in rows if not pad) == [*range(14), *range(14, 40, 2)]


# One test, because each process that pytest runs in would start the jobs of a fixture again.
def test_a_job_of_four_ranks_and_its_resume_on_two(tmp_path):
    whole = sp.arange(50).shuffle(seed=7)
    _, second, third = (list(whole) for _ in range(3))

    four = torchrun("ranks", 4, tmp_path)
    check_any_job(four, 4)
    assert four["mesh"] == [[0, 2, 4, 6]] * 2 + [[1, 3, 5, 7]] * 2
    assert all(re.match(r'ValueError.*mesh\["dp"\]', error) for error in four["whole mesh"])
    assert four["hybrid"] == [[rank, rank + 4] for rank in range(4)]
    assert all('mesh["dp_replicate", "dp_shard"]' in error for error in four["half a hybrid"])
    assert four["stages"] == [[[12, 14], [22, 24]], [[11, 13], [21, 23]], None, None]
    assert global_batches(four["stopped"]) == [sorted(second[:8]), sorted(second[8:16])]
    assert four["state"] == four["state"][:1] * 4

    (tmp_path / "state.json").write_text(json.dumps(four["state"][0]))
    two = torchrun("ranks", 2, tmp_path)
    check_any_job(two, 2)
    assert two["spawned"] == two["group"]
    epochs = zip(*two["resumed"], strict=True)
    for ranks, order in zip(epochs, [second[16:], third], strict=True):
        steps = global_batches(ranks)
        assert steps[:-2] == [sorted(order[8 * t : 8 * t + 8]) for t in range(len(order) // 8 - 1)]
        assert sorted(chain(*steps)) == sorted(order)
    check_streams(two, [0, 1])
    check_streams(four, [1, 2])
    assert all("prefetch(processes" in error for error in two["stream in workers"])
    assert [error.split(":")[0] for error in two["stream failure"]] == [
        "RuntimeError",
        "ZeroDivisionError",
    ]
    for kind in "indexed", "streamed":
        before = [seen[kind] for seen in four["saved"]][::2]  # the other two are their replicas
        rows = leaves([before, [seen[kind] for seen in two["loaded"]]])
        assert sorted(rows) == sorted(leaves(list(checkpointed(kind))))
    assert four["other seed by mesh"] == ["no error"] * 4
    assert sum("disagree" in result for result in four["other seed in a mesh"]) == 2


@pytest.mark.parametrize(
    ("rank", "world_size", "message"),
    [("", "4", "RANK=''"), ("x", "4", "RANK='x'"), ("4", "4", r"RANK must be in range\(4\)")],
)
def test_variables_that_name_no_rank_are_refused(monkeypatch, rank, world_size, message):
    monkeypatch.setenv("RANK", rank)
    monkeypatch.setenv("WORLD_SIZE", world_size)
    with pytest.raises(ValueError, match=message):
        list(sp.arange(8).sharding_filter())
    assert list(sp.arange(8).sharding_filter(rank=1, world_size=4)) == [1, 5]


def test_looking_needs_no_rank_filter(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    pipe = sp.arange(10).batch(4)
    assert (len(pipe), pipe[2]) == (3, [8, 9])
    with pytest.raises(RuntimeError, match="unsharded"):
        next(iter(pipe))


@pytest.mark.parametrize("name", ["SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"])
def test_the_tasks_of_another_launcher_must_say_what_they_are(monkeypatch, name):
    monkeypatch.setenv(name, "4")
    for pipe in sp.arange(8), sp.arange(8).sharding_filter():
        with pytest.raises(RuntimeError, match=rf"{name}=4.*rank=.*WORLD_SIZE=1"):
            next(iter(pipe))
    assert list(sp.arange(8).sharding_filter(rank=1, world_size=4)) == [1, 5]
    assert list(sp.arange(3).unsharded()) == [0, 1, 2]
    monkeypatch.setenv("WORLD_SIZE", "1")
    assert list(sp.arange(3).sharding_filter()) == [0, 1, 2]


def test_a_pipe_that_the_launcher_built(tmp_path):
    pipe = sp.arange(8).sharding_filter()
    torch.multiprocessing.spawn(spawned.main, (tmp_path, pipe), 2)
    seen = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    assert [each["forked"] for each in seen] == [[0, 2, 4, 6], [1, 3, 5, 7]]
    assert [each["evened"] for each in seen] == [[2, 4], [1, 3]]
    assert [each["restarted"] for each in seen] == [[[0, 1], [5, 6], [7, 8]]] * 2
    assert [each["fabric"] for each in seen] == [[4, 6], [5, 7]]
