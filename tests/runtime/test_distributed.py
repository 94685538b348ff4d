"""Real torchrun jobs on loopback: four ranks save a state, and two go on from it."""

import json
import re
from itertools import chain

import pytest

import shardpipe as sp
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
