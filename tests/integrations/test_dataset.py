"""The map-style view."""

import copy

import pytest
import torch
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    Subset,
    SubsetRandomSampler,
)

import shardpipe as sp


def noisy():
    return sp.arange(20).shuffle().random_map(lambda x, rng: x + 100 * int(rng.integers(99)))


def test_it_holds_the_coming_epoch_and_begins_none():
    pipe = noisy()
    pipe.set_epoch(3)
    view = pipe.as_dataset()
    assert not isinstance(view, IterableDataset)
    assert list(view) == view.__getitems__(range(20)) == list(copy.deepcopy(view)) == list(pipe)
    assert (len(view), view[-1]) == (20, view[19])
    with pytest.raises(IndexError, match="20 is outside"):
        view.__getitems__([0, 20])


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_set_epoch_reaches_persistent_workers(method):
    pipe, view = noisy(), noisy().as_dataset()
    loader = DataLoader(
        view, 6, num_workers=1, persistent_workers=True, multiprocessing_context=method
    )
    for epoch in range(2):
        view.set_epoch(epoch)
        assert torch.cat(list(loader)).tolist() == list(pipe)


def test_it_follows_its_samplers_epoch_until_it_is_told_one():
    pipe, view = noisy(), noisy().as_dataset()
    loader = DataLoader(view, 6, sampler=DistributedSampler(view, 1, 0, shuffle=False))
    for epoch in range(3):
        loader.sampler.set_epoch(epoch)
        assert torch.cat(list(loader)).tolist() == list(pipe)
    view.set_epoch(0)
    assert torch.cat(list(loader)).tolist() == list(noisy())


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True},
        {"sampler": SubsetRandomSampler(range(10)), "num_workers": 2},
        {"num_workers": 2, "persistent_workers": True},
    ],
)
def test_with_no_epoch_each_pass_has_the_same_rows_and_new_draws(options):
    def passes(view, **options):
        loader = DataLoader(Subset(view, range(10)), 3, **options)
        return [sorted(torch.cat(list(loader)).tolist()) for _ in range(3)]

    first, *later = found = passes(view := noisy().as_dataset(), **options)
    assert first == sorted(list(noisy())[:10]) and first != later[0] != later[1] != first
    assert all(sorted(x % 100 for x in own) == sorted(x % 100 for x in first) for own in later)
    assert found == passes(noisy().as_dataset())
    view.set_epoch(0)
    assert passes(view, **options) == [first] * 3


def test_it_has_all_rows_on_every_rank(monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    for pipe in sp.arange(5), sp.arange(5).sharding_filter():
        assert list(pipe.as_dataset()) == list(range(5))


def test_a_bad_row_is_named_and_never_left_out():
    pipe = sp.arange(5).map(lambda x: 6 // (x - 3))
    for view in pipe.as_dataset(), pipe.skip_errors(5).as_dataset():
        assert view.__getitems__([4, 0]) == [6, -2]
        with pytest.raises(ZeroDivisionError, match="on row 3"):
            view.__getitems__([4, 3, 0])


@pytest.mark.parametrize(
    ("pipe", "message"),
    [
        (sp.arange(4).filter(bool), r"cache\(\)"),
        (sp.arange(4).cycle(), r"header\(n\)"),
        (sp.arange(4).sharding_filter(rank=0, world_size=2), "one of 2 shards"),
    ],
)
def test_pipes_that_have_no_such_view_are_refused(pipe, message):
    with pytest.raises((TypeError, ValueError), match=message):
        pipe.as_dataset()
