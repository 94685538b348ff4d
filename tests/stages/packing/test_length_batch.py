import itertools
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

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
        pipe = sp.from_sequence(rows_of(lengths))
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
        assert np.median([np.ptp(list(map(longest, step))) for step in steps]) < 8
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


def utterances(count, law="uniform"):
    rng = np.random.default_rng(0)
    seconds = rng.uniform(2, 16, count) if law == "uniform" else rng.lognormal(1.5, 0.6, count)
    return sp.from_arrays(id=np.arange(count), duration=seconds.clip(max=30).round(2))


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("count", "budget", "law"),
    [
        (400, 60, "uniform"),
        (1500, 200.5, "uniform"),
        (1500, 100, "skewed"),
        (20_000, 600, "skewed"),
    ],
)
def test_members_change_between_epochs_and_seeds(count, budget, law, streamed):
    def build(seed):
        rows = utterances(count, law).shuffle(seed=seed)
        return (rows.filter(bool) if streamed else rows).batch_by_length(budget, "duration")

    pipe = build(0)
    first, *others = epochs = [list(pipe), list(pipe), list(build(1))]
    for epoch in epochs:
        assert sorted(itertools.chain(*map(ids, epoch))) == list(range(count))
        assert streamed or len(epoch) == len(pipe)
        seconds = [[row["duration"] for row in batch] for batch in epoch]
        sizes = [len(batch) * max(batch) for batch in seconds]
        assert max(sizes) <= budget
        assert sum(map(sum, seconds)) > (0.85 if streamed and count > 2048 else 0.9) * sum(sizes)
    members = {frozenset(ids(batch)) for batch in first}
    for other in others:
        assert sum(frozenset(ids(batch)) in members for batch in other) < 0.1 * len(other)


@pytest.mark.parametrize("streamed", [False, True])
def test_a_run_that_began_in_the_first_release_keeps_its_order(streamed):
    def build():
        rows = sp.from_sequence(some(300, 100)).shuffle()
        return rows, (rows.filter(bool) if streamed else rows).batch_by_length(400, "x")

    rows, pipe = build()
    new, state = list(map(ids, pipe)), build()[1].state_dict()
    place = json.loads(state["place"])
    assert place.pop("revision") == 1
    pipe.load_state_dict({**state, "place": json.dumps(place)})
    epochs = [looped(rows, 400) for _ in range(3)]
    assert sorted(new) != epochs[0]
    assert streamed or len(pipe) == len(epochs[0])
    assert sorted(map(ids, pipe)) == epochs[0]

    begun, resumed = list(itertools.islice(pipe, 5)), build()[1]
    resumed.load_state_dict(saved(pipe))
    assert sorted(map(ids, begun + list(resumed))) == epochs[1]
    if not streamed:
        assert sorted(map(ids, DataLoader(resumed, None, num_workers=2))) == epochs[2]
    resumed.load_state_dict(state)
    assert list(map(ids, resumed)) == new


def test_fractions_of_a_second():
    rows = sp.from_sequence([0.25, 0.5, 0.25, 0.125, 0.5, 0.25])
    assert list(rows.batch_by_length(1)) == [[0.5, 0.5], [0.25, 0.25, 0.25, 0.125]]
    with pytest.raises(ValueError, match=r"length 0\.5 is over the budget of 0\.4"):
        list(rows.batch_by_length(0.4))
    for bad in float("nan"), -1.0:
        with pytest.raises(TypeError, match=r"(?s)or its length.*row 1"):
            list(sp.from_sequence([1.0, bad]).batch_by_length(4))
    with pytest.raises(TypeError, match=r"holds the text '9\.5'"):
        list(sp.from_sequence([{"duration": "9.5"}]).batch_by_length(4, "duration"))
    for budget in 0, float("inf"), "4":
        with pytest.raises((TypeError, ValueError), match="budget"):
            rows.batch_by_length(budget)


@pytest.mark.parametrize("suffix", ["parquet", "jsonl", "tar"])
def test_a_nested_column(tmp_path, suffix):
    rows = [{"__key__": str(n), "json": {"duration": n / 2}} for n in (1, 6, 2, 5)]
    sp.from_sequence(rows).write(tmp_path / f"a.{suffix}")
    pipe = sp.read(tmp_path).decode().batch_by_length(6.0, "json.duration")
    assert len(pipe) == 2
    assert [[row["json"]["duration"] for row in batch] for batch in pipe] == [[3, 2.5], [1, 0.5]]
    with pytest.raises(TypeError, match="not known"):
        len(sp.read(tmp_path).map(dict, "json").batch_by_length(6.0, "json.duration"))
    with pytest.raises(KeyError, match="no column 'seconds'"):
        list(sp.read(tmp_path).batch_by_length(6.0, "json.seconds"))


@pytest.mark.parametrize("streamed", [False, True])
def test_pairs_batch_by_their_longer_side(tmp_path, streamed):
    sides = {"chosen": [1, 6, 2, 1, 3], "rejected": [5, 1, 1, 3, 4]}
    table = {name: [[7] * n for n in own] for name, own in sides.items()}
    pq.write_table(pa.table({"id": range(5), **table}), tmp_path / "a.parquet")
    rows = sp.read(tmp_path).filter(bool) if streamed else sp.read(tmp_path)
    pipe = rows.batch_by_length(12, ["chosen", "rejected"])
    assert sorted(map(ids, pipe)) == [[1, 0], [4, 3, 2]]
    assert streamed or len(pipe) == 2


class Negate(sp.Transform):
    def __call__(self, values, seeds):
        return -values


@pytest.mark.parametrize(
    "change",
    [
        lambda rows, column: rows.map(abs, "id", column),
        lambda rows, column: rows.random_map(
            lambda n, rng: rng.random(), input_col="id", output_col=column
        ),
        lambda rows, column: rows.map_columns(abs, "id", column),
        lambda rows, column: rows.apply(Negate(), input_col="id", output_col=column),
    ],
)
def test_work_on_other_columns_keeps_it_indexed(change):
    def build(column, rank=0, ranks=1):
        rows = utterances(60).shuffle().sharding_filter(rank=rank, world_size=ranks)
        return change(rows, column).batch_by_length(60, "duration")

    whole = list(build("other"))
    assert len(build("other")) == len(whole)
    assert list(build("other", 1, 2))[:3] == whole[1:6:2]
    with pytest.raises(TypeError, match="not known"):
        len(build("duration"))


def test_a_state_of_revision_1_stands_for_the_same_rows():
    place = {
        "epoch": 0,
        "position": 9,
        "mark": None,
        "steps": 0,
        "layout": [],
        "worker": None,
        "memos": [],
        "history": {},
        "order": ["from_sequence(200 items)", "shuffle(seed=0)", "batch_by_length(300, 'x')"],
        "revision": 1,
    }
    rows = sp.from_sequence([{"id": n, "x": 50 + n * 7 % 50} for n in range(200)])
    pipe = rows.shuffle().batch_by_length(300, "x")
    pipe.load_state_dict({"format": 2, "epoch": 0, "position": 9, "place": json.dumps(place)})
    assert list(map(ids, itertools.islice(pipe, 3))) == [
        [152, 116, 173, 130],
        [95, 16, 73, 87],
        [188, 52, 59, 30],
    ]
