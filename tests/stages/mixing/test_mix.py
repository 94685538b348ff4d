import itertools
import random
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
import torch

import shardpipe as sp
from reference import assert_resumes, saved
from shardpipe.index.mixture import Mixture


def named(name, n=1000, source=sp.from_sequence):
    return source([(name, i) for i in range(n)])


def first(pipe, count):
    return list(itertools.islice(pipe, count))


def assert_prefixes(rows, n=1000):
    """Each source's rows come in order, from its first, with none left out."""
    seen = Counter()
    for name, row in rows:
        assert row == seen[name] % n
        seen[name] += 1
    return seen


@pytest.mark.parametrize("start", [0, 2**50])
def test_counts_follow_the_weights_at_every_prefix(start):
    for seed in range(30):
        rng = random.Random(seed)
        weights = [Fraction(rng.random() ** 4) for _ in range(rng.choice([1, 2, 5, 40]))]
        mixture, t = Mixture(weights), torch.arange(start, start + 3000)
        source, number = mixture(t, seed)
        counts = torch.tensor(mixture.counts(t.numpy(), np.array([seed])))  # (sources, positions)
        assert torch.equal(counts[source, torch.arange(len(t))], number)
        assert torch.equal(counts.diff(), torch.eye(len(weights))[source[:-1]].T.long())
        shares = torch.tensor([float(w / sum(weights)) for w in weights])
        ideal = shares[:, None] * torch.arange(len(t))
        assert (counts - counts[:, :1] - ideal).abs().max() < (3 if start == 0 else 5)


def test_a_rare_source_gets_its_share():
    counts = assert_prefixes(first(sp.mix([named("a"), named("b")], [0.001, 0.999]), 10_000))
    assert abs(counts["a"] - 10) <= 1


def test_zero_weights_and_empty_sources():
    pipes = {"a": named("a"), "b": named("b"), "none": named("none", 0)}
    assert set(assert_prefixes(first(sp.mix(pipes, [1, 0, 0]), 500))) == {"a"}
    with pytest.raises(ValueError, match="'none' has no rows"):
        sp.mix(pipes, [1, 1, 1])


@pytest.mark.parametrize("weights", [(1, 1), (1, 7), (2, 3), (3, 7)])
@pytest.mark.parametrize("world_size", [2, 8, 10])
def test_no_rank_is_starved(weights, world_size):
    pipe = sp.mix([sp.from_sequence([1]), sp.from_sequence([0])], weights)
    for rank in range(world_size):
        rows = first(pipe.sharding_filter(rank=rank, world_size=world_size), 4000)
        assert sum(rows) / 4000 == pytest.approx(weights[0] / sum(weights), rel=0.2)


def test_each_source_is_shuffled_anew_each_time_round():
    rows = first(sp.mix([named("a", 50).shuffle(), named("b", 70).shuffle()], [1, 1]), 400)
    a = [row for name, row in rows if name == "a"]
    assert sorted(a[:50]) == sorted(a[50:100]) == list(range(50)) and a[:50] != a[50:100]


def test_a_thousand_sources():
    pipe = sp.mix([named(i, 3) for i in range(1000)], [i + 1 for i in range(1000)])
    counts = assert_prefixes(first(pipe, 20_020), 3)
    assert max(abs(counts[i] - (i + 1) / 25) for i in range(1000)) < 3


def test_a_long_schedule_keeps_count():
    schedule = {7 * step: {"a": step % 5, "b": 3} for step in range(200)}
    rows = first(sp.mix({"a": named("a"), "b": named("b")}, schedule), 1393)
    ideal = sum(7 * w["a"] / (w["a"] + 3) for w in list(schedule.values())[:-1])
    assert abs(assert_prefixes(rows)["a"] - ideal) < 3
    assert all(name == "b" for name, _ in rows[35:42])


@pytest.mark.parametrize("source", [sp.from_sequence, sp.from_iterable])
def test_streamed_and_indexed_mixes_agree_and_resume(source):
    def make(source=source):
        pipes = {"a": named("a", 7, source), "b": named("b", 5).shuffle()}
        return sp.mix(pipes, {0: [2, 1], 9: [1, 4]}, seed=3).header(30).batch(2)

    assert assert_resumes(make)[0] == list(make(sp.from_sequence))


@pytest.mark.parametrize("source", [sp.from_sequence, sp.from_iterable])
def test_new_weights_and_sources_go_on_where_each_was(source):
    rows, state = [], None
    for weights, world_size in (
        ({"b": 1, "c": 1}, 2),
        ({"a": 8, "b": 1, "c": 0}, 3),
        ({"a": 1, "b": 1, "c": 7}, 1),
    ):
        for _ in range(2):  # the second resume changes nothing
            mixed = sp.mix({name: named(name, source=source) for name in weights}, weights)
            ranks = [
                mixed.sharding_filter(rank=r, world_size=world_size) for r in range(world_size)
            ]
            for pipe in ranks if state else ():
                pipe.load_state_dict(state)
            new = [
                row for step in first(zip(*ranks, strict=True), 90 // world_size) for row in step
            ]
            counts, state = Counter(name for name, _ in new), saved(ranks[0])
            assert all(
                abs(counts[n] - 90 * w / sum(weights.values())) < 3 for n, w in weights.items()
            )
            rows += new
    assert_prefixes(rows)


def test_other_data_under_an_old_name_is_refused():
    pipe = sp.mix({"a": named("a"), "b": named("b")}, [1, 1])
    first(pipe, 3)
    with pytest.raises(ValueError, match=r"source 'b'.*9 items.*Build it as it was"):
        sp.mix({"a": named("a"), "b": named("b", 9)}, [1, 1]).load_state_dict(saved(pipe))


@pytest.mark.parametrize("source", [sp.from_sequence, sp.from_iterable])
def test_an_error_names_its_source_and_waits_for_its_turn(source):
    def make(fn):
        return sp.mix({"ok": sp.arange(99), "bad": source(range(-20, 9)).map(fn)}, [3, 1])

    rows = []
    with pytest.raises(ZeroDivisionError):
        rows.extend(make(lambda x: [x, 1 / x][:1]))
    expected = first(make(lambda x: [x]), 200)
    assert rows == expected[: expected.index([0])]


def test_explain_shows_shares_and_repeats():
    text = sp.mix({"web": named("w", 900), "code": named("c", 10)}, {"web": 3, "code": 1}).explain()
    assert "code has 25.00%, repeating every 40 rows" in text


@pytest.mark.parametrize(
    ("weights", "words"),
    [
        ([1], "each of its 2"),
        ({"0": 1, "x": 1}, "'x'"),
        ([1, -1], "-1"),
        ([0, 0], "above 0"),
        ({5: [1, 1]}, "position 0"),
    ],
)
def test_bad_weights(weights, words):
    with pytest.raises(ValueError, match=words):
        sp.mix([named("a"), named("b")], weights)


def test_the_order_is_pinned():
    pipe = sp.mix({name: sp.from_sequence(name) for name in "abc"}, [5, 3, 1], seed=1)
    assert "".join(first(pipe, 30)) == "babaacabaabaababacababacababac"
