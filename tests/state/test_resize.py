"""Streams after the rank split, resumed on other numbers of ranks."""

import itertools
import json
import random
from collections import Counter

import pytest

import shardpipe as sp
from reference import lazy_copies, leaves, saved


def keep(row):
    return row % 7 not in (1, 4)


BODIES = {
    "filter": lambda pipe: pipe.filter(keep),
    "shuffled": lambda pipe: pipe.flatmap(lazy_copies).shuffle(buffer_size=7).map(abs),
    "batched": lambda pipe: pipe.map_batches(lambda rows: rows[::-1], 3).prefetch(threads=2),
    "pooled": lambda pipe: pipe.map(abs).prefetch(threads=2).filter(keep),
    "cycled": lambda pipe: pipe.filter(keep).shuffle(buffer_size=4).cycle(3),
}


def resume(pipes, states):
    for pipe in pipes if states else ():
        pipe.load_state_dict(states)
    return pipes


@pytest.mark.parametrize("source", [sp.from_sequence, sp.from_iterable])
@pytest.mark.parametrize("body", BODIES)
def test_every_row_arrives_once_across_resizes(source, body):
    def make(n, rank, world_size, size):
        rows = source(range(n)).shuffle(buffer_size=9)
        shard = rows.sharding_filter(rank=rank, world_size=world_size, uneven="allow")
        return BODIES[body](shard).batch(size)

    for seed in range(12):
        rng = random.Random(seed)
        n, taken, states = rng.choice([5, 60, 150]), [], None
        while not states or any(state["epoch"] == 0 for state in states):
            world_size, size = rng.randint(1, 5), rng.randint(1, 4)
            pipes = resume([make(n, r, world_size, size) for r in range(world_size)], states)
            for pipe in pipes:
                if saved(pipe)["epoch"] == 0:
                    taken += itertools.islice(pipe, rng.randrange(9))
            states = list(map(saved, pipes))
        assert Counter(leaves(taken)) == Counter(leaves(list(make(n, 0, 1, 1)))), seed


def test_the_state_stays_small_over_many_resizes():
    rng, states, taken = random.Random(0), None, []
    for _ in range(60):
        world_size = rng.randint(1, 6)
        shards = [
            sp.arange(10**9).sharding_filter(rank=r, world_size=world_size, uneven="allow")
            for r in range(world_size)
        ]
        pipes = resume([shard.filter(keep).batch(8) for shard in shards], states)
        taken += [list(itertools.islice(pipe, 12)) for pipe in pipes]
        states = list(map(saved, pipes))
        assert len(json.dumps(states)) < 5000
    rows = leaves(taken)
    assert len(set(rows)) == len(rows)
    assert set(rows) >= set(filter(keep, range(len(rows))))


@pytest.mark.parametrize("mix_first", [False, True])
def test_a_mix_takes_new_weights_and_ranks_at_once(mix_first):
    def make(weights, rank, world_size):
        def stream(pipe):
            return pipe.sharding_filter(rank=rank, world_size=world_size).filter(
                lambda row: row[1] % 3 > 0
            )

        sources = {name: sp.arange(10**6).map(lambda i, name=name: (name, i)) for name in weights}
        if mix_first:
            return stream(sp.mix(sources, weights)).header(10**6)
        return sp.mix({name: stream(pipe) for name, pipe in sources.items()}, weights)

    states, rows = None, []
    for weights, world_size in (
        ({"b": 1}, 2),
        ({"a": 3, "b": 1}, 2),
        ({"a": 1, "b": 9}, 4),
        ({"a": 1, "b": 1}, 1),
    ):
        pipes = resume([make(weights, r, world_size) for r in range(world_size)], states)
        new = [row for pipe in pipes for row in itertools.islice(pipe, 1200 // world_size)]
        states, rows = list(map(saved, pipes)), rows + new
        share = sum(name == "b" for name, _ in new[-200:]) / 200
        assert share == pytest.approx(weights["b"] / sum(weights.values()), abs=0.1)
    assert len(set(rows)) == len(rows)
    assert set(rows) >= {(name, i) for name in "ab" for i in range(1500) if i % 3}


def test_lists_that_cannot_be_merged_are_refused():
    def ranks(world_size, finish=lambda pipe: pipe.filter(keep), uneven="allow"):
        shards = (
            sp.from_iterable(range(36)).sharding_filter(
                rank=r, world_size=world_size, uneven=uneven
            )
            for r in range(world_size)
        )
        return list(map(finish, shards))

    def states(pipes):
        assert all(len(list(itertools.islice(pipe, 2))) == 2 for pipe in pipes)
        return list(map(saved, pipes))

    for some in states(ranks(3))[:2], states(ranks(3))[::-1], states(ranks(3))[:1]:
        with pytest.raises(ValueError, match="every rank's state"):
            resume(ranks(4), some)
    with pytest.raises(ValueError, match="only on 3 ranks"):
        resume(
            ranks(2, lambda pipe: pipe.transform(iter)),
            states(ranks(3, lambda pipe: pipe.transform(iter))),
        )
    with pytest.raises(ValueError, match="differ in length"):
        resume(ranks(2, sp.Pipe.shuffle, None), states(ranks(3, sp.Pipe.shuffle, None)))
