"""Pipes in `torchdata.nodes`, and torchdata's loaders in pipes."""

import copy
import itertools
import json

import pytest
import torch
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader

import shardpipe as sp
from reference import saved

GRAPHS = {
    "bare": lambda node: node,
    "batched": lambda node: nodes.Batcher(node, 4, drop_last=False),
    "unbatched": lambda node: nodes.Unbatcher(nodes.Batcher(node, 4, drop_last=False)),
    "threads": lambda node: nodes.ParallelMapper(node, abs, num_workers=2),
}


@pytest.mark.parametrize("graph", GRAPHS)
@pytest.mark.parametrize("streamed", [False, True])
def test_a_node_resumes_from_every_step(graph, streamed):
    def make():
        pipe = sp.arange(7).shuffle()
        pipe = pipe.filter(lambda x: x > 0).shuffle(buffer_size=3) if streamed else pipe
        return nodes.Loader(GRAPHS[graph](pipe.to_node()))

    loader = make()
    first = list(loader)
    second, states = zip(*((x, copy.deepcopy(loader.state_dict())) for x in loader), strict=True)
    third = list(loader)
    assert first != list(second) != third
    for step, state in enumerate(states, 1):
        again = make()
        again.load_state_dict(state)
        if rest := list(second[step:]):
            assert list(again) == rest
        assert list(again) == third


class Epochs:
    """A sampler with an order for each epoch."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(torch.randperm(7, generator=torch.Generator().manual_seed(self.epoch)).tolist())


SOURCES = {
    "restarts": lambda: nodes.Loader(nodes.SamplerWrapper(Epochs())),
    "stops": lambda: nodes.Loader(nodes.SamplerWrapper(Epochs()), restart_on_stop_iteration=False),
    "pipe": lambda: nodes.Loader(sp.arange(7).shuffle().to_node()),
    "loader": lambda: StatefulDataLoader(sp.arange(7).shuffle(), batch_size=None),
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("buffer_size", [1, 4])
def test_a_loader_as_a_source_resumes_in_its_own_epoch(source, buffer_size):
    def make():
        return sp.from_iterable(SOURCES[source]()).shuffle(buffer_size=buffer_size)

    pipe = make()
    epochs = [[(row, saved(pipe)) for row in pipe] for _ in range(2)]
    orders = [[row for row, _ in epoch] for epoch in epochs]
    assert orders[0] != orders[1] and sorted(orders[0]) == sorted(orders[1]) == list(range(7))
    for order, epoch in zip(orders, epochs, strict=True):
        for step, (_, state) in enumerate(epoch, 1):
            for again in make(), pipe:
                again.load_state_dict(state)
                assert list(again) == order[step:], step


def test_a_loader_as_a_source_is_not_replayed():
    def make(calls):
        source = nodes.Mapper(sp.arange(500).to_node(), lambda x: calls.append(x) or x)
        return sp.from_iterable(nodes.Loader(source))

    saver, again = make([]), make(calls := [])
    list(itertools.islice(saver, 400))
    again.load_state_dict(saved(saver))
    assert list(again) == list(range(400, 500))
    assert len(calls) < 150


@pytest.mark.parametrize("kind", ["nodes", "loader"])
def test_a_source_with_epochs_of_its_own_resumes_between_two(kind):
    def make():
        rows = sp.arange(9).shuffle()
        own = nodes.Loader(rows.to_node()) if kind == "nodes" else StatefulDataLoader(rows, None)
        return sp.from_iterable(own).map(str)

    pipe, later, last = make(), make(), make()
    first = list(pipe)
    later.load_state_dict(json.loads(json.dumps(pipe.state_dict())))
    last.load_state_dict(later.state_dict())
    epochs = [list(pipe), list(pipe)]
    assert [list(later), list(later)] == [list(last), list(last)] == epochs
    (again := make()).load_state_dict(later.state_dict())
    assert list(again) == list(pipe)
    assert first not in epochs


class Counting:
    """Its rows tell which of its own epochs they are from."""

    def __init__(self):
        self.epoch = self.used = 0

    def __iter__(self):
        while self.used < 4:
            self.used += 1
            yield 100 * self.epoch + self.used
        self.epoch, self.used = self.epoch + 1, 0

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("workers", [None, 2])
@pytest.mark.parametrize("steps", [1, 6, 8 + 1, 8 + 6])
@pytest.mark.parametrize("replayed", [False, True])
def test_sources_that_a_resume_replays_or_passes_over_keep_their_epochs(workers, steps, replayed):
    def make():
        pipe = sp.from_iterable(Counting()).concat(sp.from_iterable(Counting()))
        pipe = pipe.transform(list) if replayed else pipe
        if workers:
            return StatefulDataLoader(pipe, None, num_workers=workers, persistent_workers=True)
        return pipe

    first, later = make(), make()
    if steps > 8:
        list(first)
    list(itertools.islice(rest := iter(first), steps % 8))
    later.load_state_dict(first.state_dict())
    assert [list(later), list(later)] == [list(rest), list(first)]
