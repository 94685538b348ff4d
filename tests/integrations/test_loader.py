"""`Pipe.loader()`, in one process."""

import itertools
import multiprocessing
import os

import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

import shardpipe as sp
from jobs.parts import python
from reference import leaves, saved


def rows(kind, rank=0, world_size=1):
    pipe = sp.arange(90).shuffle().sharding_filter(rank=rank, world_size=world_size, uneven="allow")
    if kind == "streamed":
        pipe = pipe.filter(lambda x: x % 4 > 0).shuffle(buffer_size=5)
    return pipe.map(lambda x: x + 1000).batch(4)


@pytest.mark.parametrize("kind", ["indexed", "streamed"])
def test_it_has_the_pipes_order_and_resumes_on_any_number_of_workers(kind):
    pipe, loader = rows(kind), rows(kind).loader(num_workers=2)
    assert isinstance(loader, StatefulDataLoader)
    first, second, third = (list(pipe) for _ in range(3))
    assert list(loader) == first
    assert list(itertools.islice(loader, 5)) == second[:5]
    for workers in 0, 3:
        again = rows(kind).loader(num_workers=workers, prefetch_factor=1)
        again.load_state_dict(saved(loader))
        assert [list(again), list(again)] == [second[5:], third]


@pytest.mark.parametrize("kind", ["indexed", "streamed"])
def test_it_resumes_on_another_world_size(kind):
    old = [rows(kind, rank, 2).loader(num_workers=2) for rank in range(2)]
    seen = [list(itertools.islice(loader, 3)) for loader in old]
    for rank in range(3):
        new = rows(kind, rank, 3).loader(num_workers=1)
        new.load_state_dict(list(map(saved, old)))
        seen += new
    assert sorted(leaves(seen)) == sorted(leaves(list(rows(kind))))


def test_a_pipe_and_its_loader_have_one_epoch_and_one_state():
    pipe, twin = sp.arange(20).shuffle(), sp.arange(20).shuffle()
    loader = pipe.loader(batch_size=8, drop_last=True, num_workers=1, persistent_workers=True)
    iter(loader), loader.state_dict()
    assert len(loader) == 2
    assert torch.cat(list(loader)).tolist() == list(twin)[:16]
    pipe.set_epoch(5), twin.set_epoch(5)
    assert next(iter(loader)).tolist() == list(itertools.islice(twin, 8))
    assert pipe.state_dict() == loader.state_dict()
    twin.load_state_dict(loader.state_dict())
    pipe.load_state_dict(twin.state_dict())
    assert torch.cat(list(loader)).tolist() == list(twin)[:8]
    loader.set_epoch(2)
    assert pipe.state_dict()["epoch"] == 2


def test_the_work_is_done_in_processes():
    context = multiprocessing.get_context("fork")
    pipe = sp.arange(200).filter(bool)
    loader = pipe.loader(
        num_workers=2, collate_fn=lambda _: os.getpid(), multiprocessing_context=context
    )
    assert len(set(loader) - {os.getpid()}) == 2


@pytest.mark.filterwarnings("ignore:'pin_memory' argument is set as true")
def test_memory_is_pinned_where_there_is_a_device():
    batches = list(sp.arange(4).loader(batch_size=2, pin_memory=True))
    assert [batch.tolist() for batch in batches] == [[0, 1], [2, 3]]
    assert batches[0].is_pinned() == torch.cuda.is_available()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shuffle": True}, "got shuffle; the order is the pipe's"),
        ({"num_workers": -1}, "at least 0"),
        ({"drop_last": True}, "needs batch_size"),
        ({"num_workers": 2}, r"prefetch\(processes=2\) before it"),
    ],
)
def test_options_that_cannot_work_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sp.arange(4).to("meta").loader(**options)


def test_torchdata_and_the_trainers_are_imported_only_when_used():
    code = "import sys, shardpipe as sp; p = sp.arange(2); p.as_dataset(); list(p); p.state_dict()"
    loaded = python("-c", f"{code}; print(*sys.modules)").split()
    assert not {"torchdata", "lightning", "accelerate", "transformers"} & set(loaded)
