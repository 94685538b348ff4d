import itertools
import json
from pathlib import Path

import numpy as np
import pytest
import yaml

import shardpipe as sp
from reference import saved


def after(pipe, steps):
    assert len(list(itertools.islice(pipe, steps))) == steps
    return saved(pipe)


def resumed(pipe, state):
    pipe.load_state_dict(state)
    return pipe


def test_a_resume_touches_no_consumed_row():
    state = after(sp.arange(10**6), 900_000)
    calls = []
    assert len(list(resumed(sp.arange(10**6).map(calls.append), state))) == 100_000
    assert calls == list(range(900_000, 10**6))


def test_a_shuffle_buffer_is_rebuilt_and_not_stored():
    def make():
        return sp.from_iterable([f"row {i}" for i in range(12)]).shuffle(buffer_size=1000)

    state = after(make(), 3)
    assert list(resumed(make(), state)) == list(make())[3:]
    assert "row" not in json.dumps(state)


def test_a_streamed_resume_replays_at_most_one_window():
    calls = []

    def make():
        pipe = sp.arange(10**5).filter(lambda x: calls.append(x) is None)
        return pipe.shuffle(buffer_size=100).batch(7)

    state = after(make(), 1000)
    calls.clear()
    next(iter(resumed(make(), state)))
    assert min(calls) >= 6900


def test_another_world_size():
    def rank(number, world_size, size):
        return sp.arange(24).sharding_filter(rank=number, world_size=world_size).batch(size)

    state = after(rank(3, 4, 2), 1)
    steps = zip(*(resumed(rank(number, 2, 4), state) for number in range(2)), strict=True)
    assert [sorted(a + b) for a, b in steps] == [list(range(8, 16)), list(range(16, 24))]


def test_another_batch_size():
    rest = list(resumed(sp.arange(40).batch(4), after(sp.arange(40).batch(8), 2)))
    assert rest[0] == [16, 17, 18, 19] and len(rest) == 6


def test_a_late_resume_on_more_ranks_than_rows_is_refused_and_kept():
    state = after(sp.arange(10).sharding_filter().batch(4), 2)
    pipe = resumed(sp.arange(10).sharding_filter(rank=0, world_size=3).batch(4), state)
    with pytest.raises(ValueError, match="uneven"):
        next(iter(pipe))
    assert saved(pipe) == state


@pytest.mark.parametrize(
    ("other", "words"),
    [
        (sp.arange(11).shuffle(), r"arange\(10\) where this pipe has arange\(11\)"),
        (sp.arange(10).shuffle(seed=1), r"shuffle\(seed=0\) where this pipe has shuffle\(seed=1\)"),
        (sp.arange(10), r"shuffle\(seed=0\) where this pipe has nothing"),
    ],
)
def test_another_order_is_refused_by_name(other, words):
    with pytest.raises(ValueError, match=words):
        other.load_state_dict(after(sp.arange(10).shuffle(), 2))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda n: sp.arange(24).batch(n).shuffle(), r"batch\(2\).*batch\(3\)"),
        (
            lambda n: sp.arange(24).sharding_filter(rank=0, world_size=n).shuffle(),
            "world_size=2.*world_size=3",
        ),
        (
            lambda n: (
                sp.arange(24).sharding_filter(rank=n, world_size=4, uneven="allow").filter(bool)
            ),
            "2 of 4.*3 of 4",
        ),
    ],
)
def test_a_place_that_means_something_else_here_is_refused(make, words):
    with pytest.raises(ValueError, match=words):
        list(resumed(make(3), after(make(2), 1)))


def test_each_rank_finds_its_own_state_in_a_list():
    def rank(number):
        pipe = sp.arange(12).sharding_filter(rank=number, world_size=2, uneven="allow")
        return pipe.filter(bool)

    states = [after(rank(number), 2) for number in range(2)]
    assert [list(resumed(rank(number), states)) for number in range(2)] == [
        [6, 8, 10],
        [5, 7, 9, 11],
    ]


@pytest.mark.parametrize(
    "change", [{"format": 3}, {"epoch": 1}, {"position": "3"}, {"place": "{"}, {"place": None}]
)
def test_a_damaged_state_is_refused(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        list(resumed(sp.arange(10), after(sp.arange(10), 2) | change))


@pytest.mark.parametrize("change", [{"epoch": -1}, {"position": 11}, {"order": None}])
def test_a_damaged_place_is_refused(change):
    state = after(sp.arange(10), 2)
    state["place"] = json.dumps(json.loads(state["place"]) | change)
    with pytest.raises(ValueError, match=next(iter(change))):
        list(resumed(sp.arange(10), state | change))


def test_a_restored_place_wins_over_a_trainers_count():
    pipe = sp.arange(10).shuffle()
    pipe.set_epoch(3)
    state, epochs = after(pipe, 4), {}
    for epoch in 3, 4:
        pipe.set_epoch(epoch)
        epochs[epoch] = list(pipe)
    for epoch, expected in (0, epochs[3][4:]), (3, epochs[3][4:]), (4, epochs[4]):
        resumed(pipe, state).set_epoch(epoch)
        assert list(pipe) == expected


def test_state_follows_the_pass_that_delivered_last():
    pipe = sp.arange(10)
    main = iter(pipe)
    next(main), next(iter(pipe)), next(main)
    assert (saved(pipe)["epoch"], saved(pipe)["position"]) == (0, 2)


def test_a_state_is_flat_so_that_no_checkpoint_takes_it_apart():
    pipe = sp.mix({"a": sp.from_iterable("abc"), "b": sp.arange(5)}, [1, 2])
    fresh, later = saved(pipe), after(pipe, 7)
    assert fresh.keys() == later.keys()
    assert {type(value) for value in later.values()} == {int, str}


def pinned_pipes(folder):
    np.arange(4000, dtype=np.uint16).tofile(folder / "a.bin")
    tokens = sp.read_tokens(folder, 4).map(lambda row: int(row["input_ids"][0]))
    shard = {"rank": 1, "world_size": 2, "uneven": "allow"}
    parts = sp.from_iterable(range(90)).concat(sp.arange(5)).zip(sp.arange(10**12).shuffle())
    return {
        "indexed": tokens.shuffle(seed=5).cycle().sharding_filter(**shard).batch(3),
        "local": tokens.random_split({"a": 1, "b": 2})[0].sharding_filter(**shard).shuffle(),
        "random": sp.arange(50).shuffle().random_map(lambda x, rng: [x, int(rng.integers(99))]),
        "streamed": parts.flatmap()
        .filter(bool)
        .shuffle(buffer_size=7)
        .sharding_filter(**shard)
        .skip(1),
        "reweighted": blend({"a": 1, "b": 1, "c": 2}),
        "resized": odd(1, 3),
        "gathered": odd(0, 1),
    }


def blend(weights):
    sources = {name: sp.arange(50).shuffle().map(f"{name}{{}}".format) for name in weights}
    return sp.mix(sources, weights, seed=4).batch(3)


def odd(rank, world_size):
    rows = (
        sp.arange(300).shuffle().sharding_filter(rank=rank, world_size=world_size, uneven="allow")
    )
    return rows.filter(lambda x: x % 2).shuffle(buffer_size=4).batch(3)


def test_states_of_format_1_stand_for_the_same_rows(tmp_path):
    samples = json.loads(Path(__file__).with_name("state_format_1.json").read_text())
    for name, pipe in pinned_pipes(tmp_path).items():
        sample = samples[name]
        assert list(itertools.islice(resumed(pipe, sample["state"]), 4)) == sample["next"]


@pytest.mark.parametrize("dump", [yaml.dump, yaml.safe_dump])
def test_a_state_of_several_ranks_is_plain_yaml(dump, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    state = sp.arange(10).sharding_filter().state_dict()
    assert yaml.safe_load(dump(state)) == state


READERS = {
    "a.bin": lambda path: sp.read_tokens(path, 4),
    "a.npy": sp.read_npy,
    "a.jsonl": lambda path: sp.read_jsonl(path).pack(4),
    "a.csv": lambda path: sp.mix({"x": sp.read_csv(path), "y": sp.arange(3)}, [1, 1]),
    "a.arrow": lambda path: sp.read_arrow(path).cache(path.parent / "cache", "v1"),
    "a.tar": sp.read_files,
}


@pytest.mark.parametrize("name", READERS)
def test_other_data_of_the_same_names_and_sizes_is_refused(tmp_path, name):
    def make(folder, token):
        sp.from_arrays(input_ids=np.full((9, 4), token)).write(tmp_path / folder / name)
        return READERS[name](tmp_path / folder / name)

    state = after(make("first", 1), 1)
    assert saved(resumed(make("moved", 1), state)) == state
    with pytest.raises(ValueError, match="same names and sizes, but other contents"):
        resumed(make("other", 2), state)


def test_the_sample_of_the_content_is_part_of_the_format(tmp_path):
    for n in range(20):
        np.arange(n, n + 30_000, dtype=np.uint16).tofile(tmp_path / f"{n}.bin")
    place = json.loads(saved(sp.read_tokens(tmp_path, 4, "uint16"))["place"])
    assert place["content"] == {"": "e407547aa3a6"}


def test_a_state_is_saved_though_the_data_has_gone(tmp_path):
    (tmp_path / "a.txt").write_text("a\nb\n")
    next(iter(pipe := sp.read_text(tmp_path)))
    (tmp_path / "a.txt").unlink()
    assert saved(pipe)["position"] == 1
