import itertools

import numpy as np
import pytest
import torch

import shardpipe as sp
from reference import assert_resumes


def test_each_pass_is_the_next_epoch_and_looking_is_none():
    pipe = sp.arange(50).shuffle()
    looked = [pipe[i] for i in range(len(pipe))]
    iter(pipe)
    first, second = list(pipe), list(pipe)
    assert looked == first != second and sorted(second) == list(range(50))
    pipe.set_epoch(1)
    assert list(pipe) == second
    assert list(pipe.map(lambda x: x)) == first


def test_maps_reshuffle_nothing():
    plain = sp.arange(50)
    assert list(plain.shuffle()) == list(plain.map(int).random_map(lambda x, _: x).shuffle())


def test_shuffles_with_one_seed_stay_aligned_under_zip():
    pairs = sp.arange(300).shuffle(seed=3).zip(sp.from_arrays(np.arange(300)).shuffle(seed=3))
    assert all(a == b for _ in range(2) for a, b in pairs)
    with pytest.raises(ValueError, match="shuffle after it"):
        sp.arange(300).shuffle().zip(sp.from_iterable(range(300)).shuffle())


@pytest.mark.parametrize("source", [sp.from_sequence, sp.from_iterable])
def test_cycle_shuffles_anew_each_time_round(source):
    rows = list(source(range(200)).shuffle().cycle().header(1000))
    rounds = {tuple(rows[i : i + 200]) for i in range(0, 1000, 200)}
    assert len(rounds) == 5 and all(sorted(one) == list(range(200)) for one in rounds)


@pytest.mark.parametrize("source", [sp.from_sequence, sp.from_iterable])
@pytest.mark.parametrize("size", [6, 300])
def test_an_endless_pipe_is_shuffled_by_windows(source, size):
    plain = source(range(1000)).cycle()
    rows = list(plain.shuffle(buffer_size=size).header(2 * size))
    assert sorted(rows[:size]) == list(range(size)) != rows[:size]
    assert sorted(rows[size:]) == list(range(size, 2 * size))
    assert rows == list(sp.arange(1000).cycle().shuffle(buffer_size=size).header(2 * size))


def test_an_endless_pipe_reaches_any_step_and_has_no_length():
    pipe = sp.arange(7).cycle().sharding_filter(rank=1, world_size=2).batch(2)
    step = 10**15
    assert next(iter(pipe.seek(step))) == pipe[step] == [(4 * step + i) % 7 for i in (1, 3)]
    assert pipe.state_dict()["position"] == 4 * (step + 1)
    for unknown in pipe, sp.arange(3).filter(bool):
        with pytest.raises(TypeError, match="length"):
            len(unknown)


@pytest.mark.parametrize("source", [sp.from_sequence, sp.from_iterable])
def test_random_split_is_the_same_in_every_epoch(source):
    def sides():
        return source(range(101)).shuffle().random_split({"a": 0.7, "b": 0.2, "c": 0.1}, seed=4)

    epochs = [[list(side), list(side)] for side in sides()]
    assert [len(first) for first, _ in epochs] == [71, 20, 10]
    assert sorted(row for first, _ in epochs for row in first) == list(range(101))
    assert all(first != second and set(first) == set(second) for first, second in epochs)
    assert_resumes(lambda: sides()[2])


def test_random_split_of_a_stream_checks_its_length():
    odd = sp.arange(20).filter(lambda x: x % 2 == 1)
    assert len(list(odd.random_split({"a": 1, "b": 4}, total_length=10, target="a"))) == 2
    for wrong in 9, 11:
        with pytest.raises(ValueError, match=f"total_length={wrong}"):
            list(odd.random_split({"a": 1}, total_length=wrong)[0])


@pytest.mark.parametrize("wrap", [list, np.array, torch.tensor])
def test_reindex(wrap):
    letters = sp.from_sequence("abcd")
    assert list(letters.reindex(wrap([3, 3, 0]))) == ["d", "d", "a"]
    assert list(letters.reindex(wrap([True, False, False, True]))) == ["a", "d"]


def test_reindex_by_layout():
    layout = sp.Layout((2, (3, 2)), (1, (4, 2)))
    assert list(sp.arange(12).reindex(layout)) == [layout(t) for t in range(12)]


def test_concat_in_a_loop():
    pipe = sp.arange(0)
    for n in range(1100):
        pipe = pipe + sp.from_sequence([n])
    assert sorted(itertools.chain(*pipe.shuffle().batch(64))) == list(range(1100))


P = sp.arange(10)


@pytest.mark.parametrize(
    ("build", "error", "words"),
    [
        (lambda: sp.arange(-1), ValueError, "at least 0, got -1"),
        (lambda: P.batch(0), ValueError, "at least 1, got 0"),
        (lambda: P.batch(2.0), TypeError, "integer, got 2.0"),
        (lambda: P.batch(2, global_size=4), TypeError, "either"),
        (lambda: P.shuffle(seed=None), TypeError, "integer, got None"),
        (lambda: P.shuffle(buffer_size=0), ValueError, "buffer_size"),
        (lambda: P.header(-1), ValueError, "got -1"),
        (lambda: P.cycle(-1), ValueError, "got -1"),
        (lambda: P.cycle().concat(P), ValueError, "header"),
        (lambda: P.zip([1]), TypeError, "from_sequence"),
        (lambda: P[::0], ValueError, "step"),
        (lambda: P.cycle()[-3:], ValueError, "finite"),
        (lambda: P[10], IndexError, "outside a pipe of 10"),
        (lambda: P.filter(bool)[0], TypeError, "indexed"),
        (lambda: P.seek(11), IndexError, "past the end"),
        (lambda: P.reindex([10]), IndexError, "row 10"),
        (lambda: P.reindex(sp.Layout(4, 5)), IndexError, "row 15"),
        (lambda: P.reindex([True]), ValueError, "1 values for 10 rows"),
        (lambda: P.reindex([0.5]), TypeError, "float64"),
        (lambda: P.random_split({"a": -1, "b": 2}), ValueError, "weights"),
        (lambda: P.random_split({"a": 1}, target="b"), KeyError, "'b'"),
        (lambda: P.sharding_filter().random_split({"a": 1}), ValueError, "before"),
        (lambda: P.map(3), TypeError, "function, got 3"),
        (lambda: P.map(str, output_col="x"), ValueError, "input_col"),
        (lambda: P.sharding_filter(rank=1), ValueError, "together"),
        (lambda: P.sharding_filter(rank=2, world_size=2), ValueError, r"range\(2\)"),
        (lambda: P.sharding_filter(uneven="skip"), ValueError, "'skip'"),
        (lambda: P.apply_sharding(2, 0), ValueError, "add one"),
        (lambda: P.prefetch(threads=2, processes=2), ValueError, "threads or processes"),
    ],
)
def test_bad_arguments_fail_where_the_stage_is_built(build, error, words):
    with pytest.raises(error, match=words):
        build()
