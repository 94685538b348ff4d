"""Random plans against the row-by-row reference."""

import itertools
import random
from collections import Counter

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

import shardpipe as sp
from reference import assert_resumes, build, is_streamed, leaves, meaning, random_plan, saved, shift


def refused(plan, world_size):
    """Whether the tail rule refuses the plan, which it must do on all ranks or on none."""
    verdicts = set()
    for rank in range(world_size):
        try:
            next(iter(build(plan, rank, world_size)), None)
            verdicts.add(False)
        except (ValueError, RuntimeError) as error:
            assert "hangs a job" in str(error) or "needs the process group" in str(error)
            verdicts.add(True)
    (verdict,) = verdicts
    return verdict


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("block", range(4))
def test_outputs_match_the_reference(streams, block):
    for seed in range(block * 150, block * 150 + 150):
        rng = random.Random(seed)
        world_size, uneven = rng.randint(1, 4), rng.choice([None, None, "drop", "allow"])
        plan = random_plan(rng, streams=streams, shard=(uneven,))
        expected = [meaning(plan, world_size, epoch) for epoch in range(2)]
        steps = {len(outputs) for outputs in expected[0]}
        if refused(plan, world_size):
            assert uneven != "allow" and (len(steps) > 1 or is_streamed(plan)), plan
            continue
        assert uneven == "allow" or len(steps) == 1, plan
        for rank in range(world_size):
            pipe = build(plan, rank, world_size)
            if not is_streamed(plan):
                assert [pipe[i] for i in range(len(pipe))] == expected[0][rank], plan
            assert [list(pipe), list(pipe)] == [ranks[rank] for ranks in expected], plan


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("block", range(4))
def test_resume_from_every_position(streams, block):
    for seed in range(1000 + block * 40, 1000 + block * 40 + 40):
        rng = random.Random(seed)
        world_size, uneven = rng.randint(1, 3), rng.choice([None, "drop", "allow"])
        plan, rank = random_plan(rng, streams=streams, shard=(uneven,)), rng.randrange(world_size)
        if not refused(plan, world_size):
            epochs = assert_resumes(lambda: build(plan, rank, world_size))  # noqa: B023
            assert epochs[2] == meaning(plan, world_size, 2)[rank], plan


@pytest.mark.parametrize("streams", [False, True])
def test_seek_reaches_every_step(streams):
    for seed in range(2000, 2100):
        rng = random.Random(seed)
        plan = random_plan(rng, streams=streams, shard=("allow",))
        expected = meaning(plan, 2, epoch=3)[1]
        for step in range(len(expected) + 1):
            pipe, again = build(plan, 1, 2), build(plan, 1, 2)
            pipe.set_epoch(3)
            again.load_state_dict(saved(pipe.seek(step)))
            assert list(pipe) == list(again) == expected[step:], plan


def test_indexed_ranks_save_one_state():
    for seed in range(3000, 3300):
        rng = random.Random(seed)
        world_size = rng.randint(2, 4)
        plan = random_plan(rng, streams=False, shard=(rng.choice([None, "drop"]),))
        if not refused(plan, world_size):
            pipes = [build(plan, rank, world_size) for rank in range(world_size)]
            for _ in zip(*pipes, strict=True):
                assert all(saved(pipe) == saved(pipes[0]) for pipe in pipes), plan


def run_ranks(plan, world_size, state, steps):
    """The rows of each global step, and the one state that the ranks then save."""
    pipes = [build(plan, rank, world_size) for rank in range(world_size)]
    for pipe in pipes if state else ():
        pipe.load_state_dict(state)
    taken = [sorted(leaves(step)) for step in itertools.islice(zip(*pipes, strict=True), steps)]
    assert all(saved(pipe) == saved(pipes[0]) for pipe in pipes)
    return taken, saved(pipes[0])


@pytest.mark.parametrize("fixed_global_batch", [False, True])
def test_resizes_lose_and_repeat_nothing(fixed_global_batch):
    finished = 0
    for seed in range(4000, 4200):
        rng = random.Random(seed)
        order = [("arange", rng.randint(30, 90)), *random_plan(rng, streams=False)[1:]]
        order = [stage for stage in order if stage[0] not in ("batch", "zip", "concat")]
        rows = leaves(meaning([*order, ("map", shift)])[0])
        taken, state = [], None
        while not state or state["epoch"] == 0:
            world_size = rng.choice([1, 2, 3, 4, 6])
            batch = ("global_batch", 12) if fixed_global_batch else ("batch", rng.randint(2, 5))
            plan = [*order, ("shard", None), ("map", shift), (*batch, False)]
            try:
                steps, state = run_ranks(plan, world_size, state, rng.randint(1, 3))
            except ValueError as error:  # too few rows are left for so many ranks
                assert "hangs a job" in str(error) and len(rows) - len(leaves(taken)) < 24
                continue
            taken += steps
        assert Counter(leaves(taken)) == Counter(rows), order
        if fixed_global_batch:
            whole = [sorted(rows[i : i + 12]) for i in range(0, len(rows), 12)]
            assert taken[: max(len(whole) - 2, 0)] == whole[:-2]
        finished += bool(rows)
    assert finished > 100


@pytest.mark.parametrize("tail", [[("header", 9)], [("cycle", 3)], [("cycle", 3), ("header", 7)]])
def test_resize_through_stages_after_the_batch(tail):
    plan = [("arange", 48), ("shuffle", 1), ("shard", None), ("global_batch", 12, False), *tail]
    whole, _ = run_ranks(plan, 1, None, None)
    for first, second in itertools.combinations(range(1, len(whole) + 1), 2):
        a, state = run_ranks(plan, 2, None, first)
        b, state = run_ranks(plan, 3, state, second - first)
        c, _ = run_ranks(plan, 4, state, None)
        assert a + b + c == whole


def test_a_stream_before_the_split_resumes_on_other_ranks():
    for steps in range(1, 5):
        plan = [("from_iterable", 60), ("shuffle", 1), ("shard", None), ("global_batch", 12, False)]
        first, state = run_ranks(plan, 2, None, steps)
        rest, _ = run_ranks(plan, 3, state, None)
        assert first + rest == run_ranks(plan, 1, None, None)[0]


@pytest.mark.parametrize("streams", [False, True])
def test_workers_change_no_row(streams):
    for seed in range(5000, 5060):
        rng = random.Random(seed)
        plan = random_plan(rng, streams=streams, shard=("allow",))
        expected, pipe = meaning(plan, 2)[1], build(plan, 1, 2)
        skipped = rng.choice([0, 0, rng.randint(0, len(expected))])
        if skipped:
            other = build(plan, 1, 2)
            assert len(list(itertools.islice(other, skipped))) == skipped
            pipe.load_state_dict(saved(other))
        loader = DataLoader(pipe, None, num_workers=rng.randint(1, 3), collate_fn=lambda x: x)
        if not is_streamed(plan):
            assert list(loader) == expected[skipped:], plan
        else:
            assert Counter(leaves(list(loader))) == Counter(leaves(expected[skipped:])), plan


@pytest.mark.parametrize("streams", [False, True])
def test_torchs_default_device_changes_nothing(streams):
    def more():
        words = sp.arange(40).map(lambda n: {"input_ids": np.arange(n % 7 + 1)})
        grids = sp.from_arrays(x=np.ones((4, 4, 6), np.float32))
        return [
            words.shuffle().pack(8).map(lambda row: row["input_ids"].tolist()),
            sp.mix([sp.arange(5), sp.arange(9).filter(bool)], [1, 2]).header(9),
            sp.mix([sp.arange(5).shuffle()] * 2, {0: [1, 2], 4: [1, 0]}).header(9),
            sp.arange(9).filter(bool).random_map(lambda n, rng: rng.random()).enumerate(),
            grids.tile((2, 3)).broadcast_map(lambda x, c: x + c, "x", [1, 2, 3]).map(repr),
        ]

    plans = [random_plan(random.Random(seed), streams=streams) for seed in range(60)]
    pipes = list(map(build, plans))  # their own tensors are on the host
    expected = list(map(list, [*map(build, plans), *more()]))
    with torch.device("meta"):
        assert list(map(list, [*pipes, *more()])) == expected
