"""Orders over rows that are stored in blocks."""

import logging
from collections import Counter

import numpy as np
import pytest

import shardpipe as sp
from reference import assert_resumes
from shardpipe.core.block import Dense, offsets_of
from shardpipe.core.node import stage
from shardpipe.core.protocols import Reading, RowGroups
from shardpipe.core.source import BlockSource
from shardpipe.stages.lanes import within_blocks


@stage
class Stored(BlockSource):
    sizes: tuple
    nbytes: int

    def fingerprint(self):
        return "stored()"

    def __len__(self):
        return sum(self.sizes)

    def row_groups(self):
        return RowGroups(offsets_of(np.array(self.sizes, int)), self.nbytes)

    def read_at(self, at):
        return Dense(at.positions.clone())


def stored(*sizes, nbytes=100):
    return sp.Pipe(Reading((), Stored(sizes, nbytes)))


def shard(pipe, rank, ranks, **options):
    return pipe.sharding_filter(rank=rank, world_size=ranks, uneven="allow", **options)


def most_open(rows, size):
    """The most blocks that are between their first and last use at one time."""
    blocks = np.array(list(rows)) // size
    firsts = np.unique(blocks, return_index=True)[1]
    lasts = len(blocks) - np.unique(blocks[::-1], return_index=True)[1]
    return max(((firsts <= at) & (at < lasts)).sum() for at in firsts)


@pytest.mark.parametrize("sizes", [(), (1,), (3, 0, 2), (5, 100, 257, 7, 2, 1)])
@pytest.mark.parametrize("lanes", [None, 1, 3, 12])
def test_each_row_once(sizes, lanes):
    assert sorted(stored(*sizes).shuffle(lanes=lanes)) == list(range(sum(sizes)))


def test_the_order_is_pinned():
    assert list(stored(3, 5, 4).shuffle(seed=1, lanes=4)) == [3, 2, 1, 9, 6, 0, 5, 10, 4, 8, 7, 11]
    assert list(stored(3, 5, 4).random_split({"a": 1, "b": 1}, target="a")) == [4, 9, 8, 2, 5, 0]


def test_cycles_are_epochs():
    pipe = stored(9, 20, 11).shuffle()
    epochs = [list(pipe) for _ in range(3)]
    assert len({*map(tuple, epochs)}) == 3
    assert list(pipe.cycle(3)) == [row for epoch in epochs for row in epoch]


def test_resumes():
    assert_resumes(lambda: stored(4, 7, 2).shuffle(lanes=4).batch(3))


@pytest.mark.parametrize("size", [3, 5, 33])
def test_a_row_lands_anywhere_in_its_block(size):
    count = 300 * size
    which, offsets = np.arange(count), np.arange(count + 1) * size
    first, second = (within_blocks(which, which, which * 0 + row, offsets, 7) for row in (0, 1))
    for places, choices in (first % size, size), ((second - first) % size, size - 1):
        counts = np.array(list(Counter(places.tolist()).values()))
        assert len(counts) == choices and abs(counts * choices / count - 1).max() < 0.25


@pytest.mark.parametrize(
    ("count", "nbytes", "lanes"),
    [(1000, 2**20, 64), (1000, 2**26, 32), (1000, 10**8, 16), (9, 10**8, 64), (9, 2**32, 16)],
)
def test_lanes_fit_the_budget(count, nbytes, lanes):
    assert f"lanes({lanes})" in stored(*[1] * count, nbytes=nbytes).shuffle().explain()


@pytest.mark.parametrize(("ranks", "lanes"), [(8, None), (6, 24), (12, 24)])
def test_a_rank_opens_its_own_blocks(ranks, lanes):
    sizes = np.random.default_rng(0).integers(50, 150, 8 * ranks)
    pipe, offsets = stored(*sizes.tolist()).shuffle(lanes=lanes), offsets_of(sizes)
    opened = (offsets.searchsorted(list(shard(pipe, r, ranks)), "right") for r in range(ranks))
    assert sum(sizes[np.unique(each) - 1].sum() for each in opened) < 1.15 * sizes.sum()


@pytest.mark.parametrize(
    "before",
    [
        lambda pipe: pipe.map(int),
        lambda pipe: pipe[35:-12:3],
        lambda pipe: pipe[::-2],
        lambda pipe: pipe[:2000] + pipe[2000:],
        lambda pipe: pipe + sp.arange(20),
        lambda pipe: pipe.shuffle(seed=5).map(int),
        lambda pipe: pipe.reindex(np.arange(5000) % 3 == 0),
        lambda pipe: pipe.random_split({"a": 1, "b": 1}, target="b"),
        lambda pipe: pipe.zip(sp.arange(5000)).map(lambda pair: pair[1]),
        lambda pipe: pipe.batch(7).map(min),
        lambda pipe: shard(pipe, 1, 3),
    ],
)
def test_blocks_pass_through_stages(before):
    pipe = before(stored(*[50] * 100))
    rows = list(pipe.shuffle(lanes=4))
    assert sorted(rows) == sorted(pipe) and rows != sorted(rows)
    assert most_open(rows, 50) <= 6


def test_a_split_takes_a_share_of_every_block():
    def sides(seed=0):
        pipe = stored(*[50] * 40, 7).shuffle(lanes=4)
        return pipe.random_split({"a": 8, "none": 0, "b": 1, "c": 1}, seed=seed)

    assert sorted(row for side in sides() for row in side) == list(range(2007))
    assert [len(side) for side in sides()] == [1606, 0, 200, 201]
    side = sides()[2]
    first, second = list(side), list(side)
    assert first != second and sorted(first) == sorted(second) != sorted(sides(1)[2])
    assert len({row // 50 for row in first}) >= 40 and most_open(first, 50) <= 5


def test_zip_keeps_step_or_raises():
    pairs = stored(5, 9).shuffle().zip(stored(5, 9).shuffle())
    assert all(a == b for a, b in pairs)
    for other in stored(9, 5).shuffle(), stored(5, 9).shuffle(lanes=2), sp.arange(14).shuffle():
        with pytest.raises(ValueError, match="shuffle after it"):
            stored(5, 9).shuffle().zip(other)
    a, b = (p.random_split({"a": 1, "b": 1}, target="a") for p in (stored(5, 9), sp.arange(14)))
    with pytest.raises(ValueError, match="split after it"):
        a.zip(b)


def test_costs_are_explained_and_logged(caplog):
    pipe = stored(*[4] * 64)
    assert "read: about 1.12 rows" in shard(pipe.shuffle(), 0, 8).explain()
    assert "read: about 1.12 rows" in shard(pipe, 0, 8, contiguous=True).explain()
    assert "8.00 rows" in (text := shard(pipe, 0, 8).explain()) and "contiguous=True" in text
    assert "jumps between blocks" in pipe.shuffle().header(9).shuffle().explain()
    with caplog.at_level(logging.WARNING, "shardpipe"):
        list(shard(pipe.shuffle(), 0, 8))
        assert not caplog.text
        list(shard(pipe.shuffle(), 0, 6))
    assert "about 3.09 rows" in caplog.text and "shuffle(lanes=48)" in caplog.text
