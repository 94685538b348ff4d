"""Streams after the rank split, resumed on other numbers of ranks."""

import itertools
import json
import random
from collections import Counter
from operator import itemgetter
from pathlib import Path

import pytest

import pinned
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


def untokenised(pack):
    return [token - 1 for token in pack["input_ids"].tolist() if token]


# Streamed stages that hold rows, and give each once.
HOLDING = [
    lambda pipe: pipe.shuffle(buffer_size=5).filter(lambda row: True),
    lambda pipe: pipe.filter(lambda row: True).shuffle(buffer_size=6),
    lambda pipe: pipe.flatmap(lambda row: [row]),
    lambda pipe: pipe.map_batches(list, 3),
    lambda pipe: pipe.filter(lambda row: True).prefetch(threads=2),
    lambda pipe: pipe.map(lambda row: {"input_ids": [row + 1]}).pack(4).flatmap(untokenised),
]
AFTER_THE_SPLIT = [
    lambda pipe: pipe,
    lambda pipe: pipe.shuffle(),
    lambda pipe: pipe.map(abs).shuffle(seed=1)[::-1],
    lambda pipe: pipe.batch(3).shuffle().unbatch(),
]


def random_stream(rng, share, first, size):
    """Rows `first` to `first + size`, split and then streamed."""
    rows = sp.arange(size).map(first.__add__).shuffle()
    streamed = rng.random() < 0.2
    rows = rows.filter(lambda row: True) if streamed else rows
    rows = rows.sharding_filter(**share, contiguous=not streamed and rng.random() < 0.2)
    return rows if streamed else rng.choice(AFTER_THE_SPLIT)(rows)


def holding(rng, pipe, least=0):
    for stage in rng.choices(HOLDING, k=rng.randint(least, 2)):
        pipe = stage(pipe)
    return pipe


def random_chain(rng, share):
    pipe = holding(rng, random_stream(rng, share, 0, 70), 1)
    for _ in range(rng.randrange(3)):
        pipe = holding(rng, rng.choice([pipe.cycle(2), pipe.header(10**6)]))
    return pipe


def random_join(rng, share, first=0, depth=0):
    """A stream of distinct rows, in which pipes meet after the split. Pairs become one number."""
    sizes = rng.choices([0, 3, 20, 31], k=rng.randint(2, 3))
    firsts = [first + n * 10 ** (3 - depth) for n in range(len(sizes))]
    kind = rng.choice(["concat", "concat", "zip", "enumerate"] if depth < 2 else ["plain"])
    if kind == "plain":
        return holding(rng, random_stream(rng, share, first, sizes[0]))
    if kind == "enumerate":
        pipe = random_join(rng, share, first, depth + 1).enumerate().map(itemgetter(1))
    elif kind == "concat":
        parts = [random_join(rng, share, own, rng.choice([depth + 1, 2])) for own in firsts]
        pipe = parts[0].concat(*parts[1:])
    else:
        sources = [sp.from_iterable, *rng.choices([sp.from_iterable, sp.from_sequence], k=2)]
        rng.shuffle(sources)
        parts = [
            source(range(first, first + size + 9)).shuffle(seed=seed).sharding_filter(**share)
            for seed, (source, size) in enumerate(zip(sources, sizes, strict=False))
        ]
        pipe = parts[0].map(abs).zip(*parts[1:]).map(lambda rows: hash(rows) % 2**40)
    return holding(rng, rng.choice([pipe, pipe, pipe.cycle(2)]))


@pytest.mark.parametrize("seed", range(25, 45))
@pytest.mark.parametrize("plan", [random_chain, random_join])
def test_a_finite_stream_loses_and_repeats_nothing(plan, seed):
    def make(rank, world_size):
        share = {"rank": rank, "world_size": world_size, "uneven": "allow"}
        return plan(random.Random(seed), share).filter(lambda row: True)

    rng, taken, states = random.Random(seed), [], None
    while not states or any(state["epoch"] == 0 for state in states):
        world_size = rng.randint(1, 4)
        pipes = resume([make(rank, world_size) for rank in range(world_size)], states)
        for pipe in pipes:
            if saved(pipe)["epoch"] == 0:
                taken += itertools.islice(pipe, rng.randrange(25))
        states = list(map(saved, pipes))
    assert Counter(taken) == Counter(make(0, 1))


@pytest.mark.parametrize("seed", range(24, 36))
def test_an_endless_stream_gives_each_row_once_a_round(seed):
    """Its sources are too long for a second round, and are used from their starts."""

    def make(rank, world_size, weights):
        rng, share = random.Random(seed), {"rank": rank, "world_size": world_size}
        sources = [
            sp.arange(10**6).map((n * 10**6).__add__).sharding_filter(**share, uneven="allow")
            for n in range(2)
        ]
        sources = [rng.choice([own, own.cycle()]) for own in sources]
        sources[1] = holding(rng, sources[1].filter(lambda row: True))
        return holding(rng, sp.mix(sources, weights), 1)

    rng, rows, states = random.Random(seed), [], None
    for steps in 7, 30, 1, 12, 1500:
        world_size, weights = rng.randint(1, 3), rng.choice([[1, 1], [2, 1]])
        pipes = resume([make(rank, world_size, weights) for rank in range(world_size)], states)
        rows += [row for pipe in pipes for row in itertools.islice(pipe, steps)]
        states = list(map(saved, pipes))
    assert len(set(rows)) == len(rows)
    assert set(rows) >= {n * 10**6 + row for n in range(2) for row in range(100)}


def test_a_resized_shuffle_of_a_shard_keeps_every_rank_busy():
    def make(rank, world_size):
        rows = sp.arange(9000).sharding_filter(rank=rank, world_size=world_size, uneven="allow")
        return rows.shuffle().filter(lambda row: True)

    old = [make(rank, 2) for rank in range(2)]
    rows = [next(iter(pipe)) for pipe in old]
    rest = list(map(list, resume([make(rank, 3) for rank in range(3)], list(map(saved, old)))))
    assert sorted(leaves([rows, rest])) == list(range(9000))
    assert all(2800 < len(own) < 3200 for own in rest)


def test_new_weights_under_a_shuffle_begin_after_its_buffer():
    def make(weights):
        sources = [sp.arange(999).map(sign.__mul__).skip(1).filter(bool) for sign in (1, -1)]
        return sp.mix(sources, weights).shuffle(buffer_size=20)

    first = next(iter(old := make([1, 9])))
    (new,) = resume([make([9, 1])], saved(old))
    rows = [first, *itertools.islice(new, 119)]
    assert rows[:20] == list(itertools.islice(make([1, 9]), 20))
    assert sorted(rows) == [*range(-28, 0), *range(1, 93)]


TYING = {
    "transform(iter)": lambda rows: rows.transform(iter),
    "in_memory_cache()": lambda rows: rows.filter(bool).in_memory_cache(),
    "zip(2 pipes)": lambda rows: rows.filter(bool).zip(rows),  # other ranks would make other pairs
    "arange(3)": lambda rows: rows.filter(bool).concat(sp.arange(3).unsharded()),
}


@pytest.mark.parametrize("name", TYING)
def test_a_stage_that_ties_the_ranks_is_named_at_once(caplog, name):
    rows = sp.arange(9).sharding_filter(rank=0, world_size=2, uneven="allow")
    pipe = sp.mix([rows.filter(bool), TYING[name](rows)], [1, 1]).batch(2)
    assert f"only on the same ranks, because of {name} at" in pipe.explain()
    assert pipe.state_dict() == pipe.state_dict()
    assert caplog.text.count(f"resume only on 2 ranks, because of {name} at") == 1


@pytest.mark.parametrize("name", pinned.streams())
def test_a_state_with_no_ranges_can_be_resized_after_one_resume(name):
    """Release 0.1.0 saved these streams' bare cursors."""
    state = json.loads(Path(__file__).with_name("orders_format_1.json").read_text())[name]["state"]
    with pytest.raises(ValueError, match="Resume once on 2 ranks"):
        resume([pinned.streams(0, 3)[name]], [saved(pinned.streams(0)[name]), state])
    old = [pinned.streams(0)[name], *resume([pinned.streams(1)[name]], state)]
    assert all(len(list(itertools.islice(pipe, 3))) == 3 for pipe in old)
    (new,) = resume([pinned.streams(0, 1)[name]], list(map(saved, old)))
    (same,) = resume(old[:1], saved(old[0]))
    first = (pinned.plain(next(iter(pipe))) for pipe in (new, same))
    assert len({leaves(output)[0] for output in first}) == 1
