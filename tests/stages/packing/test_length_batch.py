import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardpipe as sp
from reference import assert_resumes, saved
from shardpipe.stages.packing import length_batch as bucket

BUDGET = 24


def rows_of(lengths):
    return [{"id": i, "x": [0] * length} for i, length in enumerate(lengths)]


def some(count, most=12):
    return rows_of(np.random.default_rng(0).integers(1, most, count).tolist())


def ids(batch):
    return [row["id"] for row in batch]


def longest(batch):
    return max(len(row["x"]) for row in batch)


def looped(rows, budget):
    """The batches, in no order."""
    batches = []
    for row in sorted(rows, key=lambda row: -len(row["x"])):
        if not batches or (len(batches[-1]) + 1) * max(longest(batches[-1]), 1) > budget:
            batches.append([])
        batches[-1].append(row)
    return sorted(map(ids, batches))


def ranks(rows, total, before, budget=BUDGET, **options):
    pipe = sp.from_sequence(rows).shuffle()
    pipes = []
    for rank in range(total):
        split = lambda p, rank=rank: p.sharding_filter(rank=rank, world_size=total, **options)  # noqa: E731
        if before:
            pipes.append(split(pipe).map(str, "id", "name").batch_by_length(budget, "x"))
        else:
            pipes.append(split(pipe.batch_by_length(budget, "x").map(list)))
    return pipes


@settings(max_examples=40, deadline=None)
@given(st.lists(st.integers(0, BUDGET), max_size=20), st.booleans())
def test_batches_are_a_plain_loops_and_resume_anywhere(lengths, online):
    def source():
        pipe = sp.from_sequence(rows_of(lengths)).shuffle()
        return pipe.map(dict) if online else pipe

    rows = source()
    for epoch in assert_resumes(lambda: source().batch_by_length(BUDGET, "x"), ids):
        assert sorted(epoch) == looped(rows, BUDGET)


@pytest.mark.parametrize("online", [False, True])
def test_several_groups_or_windows(online, monkeypatch):
    for name in "_GROUP", "_WINDOW":
        monkeypatch.setattr(bucket, name, 25)
    pipe = sp.from_sequence(some(90)).shuffle()
    pipe = pipe.map(dict) if online else pipe
    epochs = assert_resumes(lambda: pipe.batch_by_length(BUDGET, "x"), ids)
    assert epochs[0] != epochs[1]
    for epoch in epochs:
        assert sorted(itertools.chain(*epoch)) == list(range(90))


@pytest.mark.parametrize("before", [False, True])
@pytest.mark.parametrize("total", [2, 3, 8])
def test_ranks_take_equal_steps_of_similar_lengths(total, before):
    pipes = ranks(some(3000, 200), total, before, budget=1000)
    (whole,) = ranks(some(3000, 200), 1, before, budget=1000)
    for _ in range(2):
        steps = list(zip(*pipes, strict=True))
        assert {len(pipe) for pipe in pipes} == {len(steps)}
        batches = list(itertools.chain(*steps))
        assert sorted(itertools.chain(*map(ids, batches))) == list(range(3000))
        assert all(len(batch) * longest(batch) <= 1000 for batch in batches)
        assert (
            list(map(ids, batches))[: -2 * total]
            == list(map(ids, whole))[: len(batches) - 2 * total]
        )
        assert np.median([np.ptp(list(map(longest, step))) for step in steps]) < 5
        firsts = [longest(step[0]) for step in steps]
        assert firsts != sorted(firsts, reverse=True)


@pytest.mark.parametrize("before", [False, True])
def test_a_rank_resumes_anywhere_with_the_same_randomness(before):
    def make():
        pipe = ranks(some(40), 4, before)[1]
        return pipe.random_map(lambda batch, rng: (ids(batch), rng.random())).cycle(2)

    assert_resumes(make)


@settings(max_examples=60, deadline=None)
@given(
    st.lists(st.integers(1, BUDGET), min_size=10, max_size=60),
    st.lists(st.tuples(st.integers(1, 5), st.integers(0, 6)), max_size=5),
    st.booleans(),
)
def test_every_row_arrives_once_across_resizes(lengths, legs, before):
    rows, seen, state = rows_of(lengths), [], None
    for total, steps in [*legs, (1, None)]:
        pipes = ranks(rows, total, before)
        for pipe in pipes if state else ():
            pipe.load_state_dict(state)
        try:
            taken = [list(itertools.islice(pipe, steps)) for pipe in pipes]
        except ValueError as error:
            # Refused before any step, for want of rows to cut.
            assert "uneven=" in str(error)
            continue
        assert len(set(map(len, taken))) == 1
        seen += itertools.chain(*taken)
        state = saved(pipes[0])
        assert all(saved(pipe) == state for pipe in pipes)
        if state["epoch"]:
            break
    assert sorted(itertools.chain(*map(ids, seen))) == list(range(len(rows)))
    assert all(0 < len(batch) * longest(batch) <= BUDGET for batch in seen)


def test_a_state_away_from_the_end_is_the_same_on_any_ranks():
    states = []
    for total in 2, 3:
        pipe = ranks(some(200), total, True)[0]
        list(itertools.islice(pipe, 6 // total))
        states.append(saved(pipe))
    assert states[0] == states[1]


def test_rows_that_cannot_be_evened_need_a_choice():
    rows = rows_of([BUDGET] * 3)
    with pytest.raises(ValueError, match='uneven="drop"'):
        list(ranks(rows, 2, True)[0])
    assert [len(list(pipe)) for pipe in ranks(rows, 2, True, uneven="drop")] == [1, 1]
    with pytest.raises(ValueError, match="evens the steps itself"):
        ranks(rows, 2, True, uneven="pad")


def test_a_number_is_a_length_and_keeps_a_computed_plan_indexed():
    calls = []
    pipe = sp.from_arrays(n=np.array([1, 6, 2, 5]))
    pipe = pipe.map(lambda n: calls.append(n) or [1] * n, "n", "x").batch_by_length(12, "n")
    assert len(pipe) == 2
    assert not calls
    assert "2 batches with 12.50% padding" in pipe.explain()
    assert [tuple(batch["x"].shape) for batch in pipe.collate(ragged="pad")] == [(2, 6), (2, 2)]


def test_bare_rows():
    assert list(sp.from_sequence(["a", "bbb", "c"]).batch_by_length(3)) == [["bbb"], ["a", "c"]]


@pytest.mark.parametrize("online", [False, True])
def test_errors_name_the_row(online):
    pipe = sp.from_sequence(rows_of([1, 2, 9]))
    pipe = pipe.map(dict) if online else pipe
    with pytest.raises(ValueError, match=r"(?s)length 9 is over the budget of 8.*row 2"):
        list(pipe.batch_by_length(8, "x"))
    with pytest.raises(TypeError, match="input_col="):
        list(pipe.batch_by_length(8))
    with pytest.raises(KeyError, match="no column 'y'"):
        list(pipe.batch_by_length(8, "y"))


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("form", [np.asarray, np.ndarray.tolist])
def test_the_axis_that_is_the_length(form, streamed):
    def shapes(arrays, **options):
        rows = sp.from_sequence([{"x": form(array)} for array in arrays])
        batches = (rows.filter(bool) if streamed else rows).batch_by_length(12, "x", **options)
        return sorted(tuple(batch["x"].shape) for batch in batches.collate(ragged="pad"))

    sounds = [np.zeros((2, n)) for n in range(1, 7)]
    assert shapes(sounds, dim=-1) == shapes(sounds, dim=1) == [(1, 2, 1), (2, 2, 6), (3, 2, 4)]
    assert shapes(sound.T for sound in sounds) == [(1, 1, 2), (2, 6, 2), (3, 4, 2)]
    assert shapes(sounds, dim=0) == [(6, 2, 6)]
    with pytest.raises(ValueError, match=r"(?s)\(2, 1\) and \(2, 6\).*dim=-1.*row 0"):
        shapes(sounds)
    with pytest.raises(IndexError, match="no axis dim=2"):
        shapes(sounds, dim=2)
