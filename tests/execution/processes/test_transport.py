"""What leaves a DataLoader's worker."""

import multiprocessing
import os
import resource
import sys
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch.utils.data import DataLoader

import shardpipe as sp
from shardpipe.execution.processes import transport as parcels

linux = pytest.mark.skipif(sys.platform != "linux", reason="parcels need /proc")


def batches(rows=40):
    generator = torch.Generator().manual_seed(0)
    columns = {"n": torch.arange(rows), "flags": torch.arange(rows) > 2}
    columns["big"] = torch.rand(rows, 2**16, generator=generator)
    columns["half"] = torch.rand(rows, 2, 3000, generator=generator).bfloat16()
    texts = sp.from_arrays(**columns).map(lambda n: f"é{n}\ud800" * 5000, "n", "text")
    return texts.map(lambda n: bytes([n]) * 9000, "n", "data").batch(2).collate()


def assert_same(got, wanted):
    assert len(got) == len(wanted)
    for ours, theirs in zip(got, wanted, strict=True):
        for name in "text", "data":
            assert type(ours[name]) is list and ours.pop(name) == theirs.pop(name)
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_batches_that_are_kept_stay_as_they_came(method):
    pipe = batches().map(lambda b: b | {"sum": b["n"].sum(), "turned": b["half"].mT})
    got = list(DataLoader(pipe, None, num_workers=2, multiprocessing_context=method))
    assert got[0]["n"].add_(1).sub_(1).tolist() == [0, 1]
    assert sys.platform != "linux" or not got[0]["big"].is_shared()
    assert_same(got, list(pipe))


def test_a_worker_whose_files_cannot_grow_still_delivers():
    def limit(_):
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))

    pipe = batches().map(lambda b: b | {"big": b["big"].clone()})
    loader = DataLoader(pipe, None, num_workers=1, worker_init_fn=limit, timeout=60)
    assert_same(list(loader), list(pipe))


def depot_bytes(_):
    return os.fstat(parcels._depot(os.getpid())._common).st_blocks * 512


@linux
def test_a_workers_memory_is_used_again_and_the_parent_keeps_none():
    pipe = batches(200).map(depot_bytes, "n", "held")
    loader = DataLoader(pipe, None, num_workers=1, persistent_workers=True)
    for _ in range(5):
        next(iter(loader))  # what was on its way is thrown away
    before = len(os.listdir("/proc/self/fd"))
    assert 2**19 < max(batch["held"] for batch in loader) < 5 * 2**20
    assert len(os.listdir("/proc/self/fd")) <= before


@linux
def test_a_parcel_that_is_never_taken_holds_up_no_other():
    depot = parcels._Depot()
    lost = depot.put(b"a" * 100)
    for _ in range(9):
        assert (last := depot.put(b"b" * 100)).take().tobytes() == b"b" * 100
    assert last.offset == 64 + 128
    assert ForkingPickler.loads(ForkingPickler.dumps(lost)).take().tobytes() == b"a" * 100
    with pytest.raises(OSError, match="no longer"):
        lost.take()
    os.close(depot._common)


def large(count):
    return sp.arange(count).map(lambda n: torch.full((2**20,), n, dtype=torch.int32))


def test_large_outputs_stay_as_they_came_however_many_are_kept():
    before = len(os.listdir("/dev/fd"))
    kept = [own[-9:] for own in DataLoader(large(40), None, num_workers=1)]
    assert [own.unique().tolist() for own in kept] == [[n] for n in range(40)]
    assert sys.platform != "linux" or len(os.listdir("/dev/fd")) < before + 30


@linux
def test_large_outputs_share_a_few_files_and_a_fork_keeps_its_own():
    def watch(tensor, done):
        sys.exit(not (done.wait(60) and not tensor.numpy().any()))

    fork = multiprocessing.get_context("fork")
    pipe = large(30).map(lambda own: (own, len(os.listdir("/proc/self/fd"))))
    first, before = next(outputs := iter(DataLoader(pipe, None, num_workers=1)))
    (child := fork.Process(target=watch, args=(first, done := fork.Event()))).start()
    del first
    assert max(opened for _, opened in outputs) < before + 14
    done.set()
    child.join()
    assert child.exitcode == 0


def test_a_collate_fn_sees_plain_lists():
    loader = DataLoader(batches(4), None, num_workers=1, collate_fn=lambda b: type(b["text"]))
    assert list(loader) == [list, list]
