import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils.data.datapipes.iter import Batcher, IterableWrapper

import shardpipe as sp
from reference import assert_resumes


def total(*values):
    return sum(values)


@pytest.mark.parametrize("typed", [False, True])
@pytest.mark.parametrize(
    ("kind", "input_col", "output_col"),
    [
        *itertools.product([dict], ["b", ("c", "a")], [None, "a", "new"]),
        *itertools.product([tuple], [1, -1, (0, 2), [2, 1]], [None, 0, -1]),
    ],
)
def test_columns_as_torch(typed, kind, input_col, output_col):
    def rows():
        plain = [(i, i + 10, i + 20) for i in range(5)]
        return [dict(zip("abc", row, strict=True)) for row in plain] if kind is dict else plain

    a, b, c = torch.arange(5), torch.arange(10, 15), torch.arange(20, 25)
    if not typed:
        source = sp.from_sequence(rows())
    elif kind is dict:
        source = sp.from_arrays(a=a, b=b, c=c)
    else:
        source = sp.from_arrays(a).zip(sp.from_arrays(b), sp.from_arrays(c))
    expected = list(IterableWrapper(rows()).map(total, input_col, output_col))
    assert list(source.map(total, input_col, output_col)) == expected
    assert list(source) == rows()


@pytest.mark.parametrize("source", [sp.from_arrays(a=np.arange(2)), sp.from_sequence([{"a": 1}])])
def test_an_unknown_column_lists_the_real_ones(source):
    with pytest.raises(KeyError, match=r"no column 'b'; the row has \['a'\]"):
        list(source.map(abs, "b"))


def noise(row, rng):
    return row, rng.random()


def global_noise(row):
    return row, float(torch.rand(())), np.random.rand(), random.random()


@pytest.mark.parametrize(
    "stage", [lambda p: p.random_map(noise, seed=1), lambda p: p.map(global_noise, seed=1)]
)
@pytest.mark.parametrize(
    "before", [lambda p: p, lambda p: p.filter(bool), lambda p: p.flatmap(lambda x: [x, x + 100])]
)
def test_randomness_does_not_depend_on_who_computes_it(stage, before):
    def rank(number, count):
        pipe = (
            sp.arange(24).shuffle().sharding_filter(rank=number, world_size=count, uneven="allow")
        )
        return stage(before(pipe))

    whole = rank(0, 1)
    first, second = sorted(whole), sorted(whole)
    assert sorted(row for number in range(3) for row in rank(number, 3)) == first
    assert (
        sorted(rank(0, 1).prefetch(threads=3)) == sorted(rank(0, 1).prefetch(processes=2)) == first
    )
    draws = [draw for row in first + second for draw in row[1:]]
    assert len(set(draws)) == len(draws)
    assert_resumes(lambda: rank(1, 3))


def test_repeats_and_later_stages_draw_anew():
    pipe = sp.arange(1).reindex([0, 0]).cycle(2).random_map(noise).random_map(noise)
    assert len({draw for (_, first), second in pipe for draw in (first, second)}) == 8


def test_a_seeded_map_leaves_the_global_generators_alone():
    def after(pipe):
        torch.manual_seed(0), np.random.seed(0), random.seed(0)
        list(pipe)
        return global_noise(0)

    assert after(sp.arange(5).map(global_noise, seed=3)) == after([])


def test_filter_wants_a_bool():
    rows = sp.from_arrays(x=torch.eye(2))
    assert len(list(rows.filter(lambda x: x[0] > 0, "x"))) == 1
    with pytest.raises(ValueError, match="True or False, got None"):
        list(rows.filter(lambda row: None))


def test_flatmap_takes_an_endless_generator():
    def make():
        return sp.arange(3).flatmap(itertools.count).header(20)

    assert assert_resumes(make)[0] == list(range(20))


def test_flatmap_of_columns():
    rows = sp.from_sequence([{"a": [1, 2], "n": 2}, {"a": [], "n": 0}, {"a": [3], "n": 1}])
    assert list(rows.flatmap(input_col="a")) == [1, 2, 3]
    assert list(rows.flatmap(lambda a, n: a * n, ["a", "n"])) == [1, 2, 1, 2, 3]


def test_map_batches():
    def make():
        return sp.from_arrays(x=torch.arange(7)).map_batches(lambda xs: [sum(xs), len(xs)], 3, "x")

    assert assert_resumes(make)[0] == [3, 3, 12, 3, 6, 1]


@pytest.mark.parametrize("level", [0, 1, 2, -1])
def test_unbatch_as_torch(level):
    rows = [[[0, 1], [2]], [[3], []]]
    assert list(sp.from_sequence(rows).unbatch(level)) == list(IterableWrapper(rows).unbatch(level))


def test_unbatch_too_deep():
    with pytest.raises(IndexError, match="unbatch_level"):
        list(sp.arange(4).batch(2).unbatch(2))


def test_transform_takes_torch_datapipes():
    def make():
        return sp.arange(5).transform(lambda rows: Batcher(rows, 2).map(sum))

    assert assert_resumes(make)[0] == [1, 5, 4]


def test_pipe_passes_its_arguments():
    assert list(sp.arange(5).pipe(sp.Pipe.batch, 2, drop_last=True)) == [[0, 1], [2, 3]]


def test_large_rows_are_made_a_few_at_a_time():
    made = []
    pipe = sp.arange(1000).map(lambda i: made.append(i) or bytes(2**22)).map(len)
    assert len(list(itertools.islice(pipe, 20))) == len(made) == 20
