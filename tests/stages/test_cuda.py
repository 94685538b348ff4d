"""The CUDA path. `scripts/gpu` runs this file, so it needs only pytest, NumPy and torch."""

from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader

import shardpipe as sp
from shardpipe.core import cuda

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
MEAN, STD = torch.tensor([1.0, 20.0, 300.0]), torch.tensor([3.0, 7.0, 11.0])


def columns(count=3000, device="cpu"):
    x = np.random.default_rng(0).integers(0, 256, (count, 16, 16, 3), dtype=np.uint8)
    return {"x": torch.from_numpy(x).to(device), "n": torch.arange(count, device=device)}


def images(source):
    rows = source.shuffle().sharding_filter(rank=1, world_size=2)
    dims = "h w c, c, c -> c h w"
    rows = rows.broadcast_map(lambda x, m, s: (x - m) / s, "x", MEAN, STD, dims=dims)
    return rows.batch(64).collate()


def shapes(source):
    rows = source.window(2).tile((None, 8, 8), input_col="x").shuffle()
    rows = rows.broadcast_map(lambda x: x - x.float().mean(), "x")
    rows = rows.reindex_axis(sp.Layout((2, 4), (1, 2)), "x", 1).batch(256).collate()
    return rows.context_parallel(rank=1, world_size=2, columns="x", dim=2)


def assert_same(gpu, host):
    for batch, expected in zip(gpu, host, strict=True):
        assert all(tensor.is_cuda for tensor in batch.values())
        assert_close(batch, expected, check_device=False, atol=1e-3, rtol=1e-5)


@needs_gpu
@pytest.mark.parametrize("make", [images, shapes])
@pytest.mark.parametrize("resident", [False, True])
def test_rows_and_state_are_those_of_the_cpu(make, resident):
    host = make(sp.from_arrays(**columns()))
    gpu = make(sp.from_arrays(**columns(device="cuda" if resident else "cpu"))).to("cuda")
    for _ in range(2):
        for batch, expected in zip(gpu, host, strict=True):
            assert_same([batch], [expected])
            assert gpu.state_dict() == host.state_dict()


def documents(source):
    return source.map(lambda row: {"input_ids": list(range(row["n"] % 40))})


@needs_gpu
@pytest.mark.parametrize("resident", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda p: p.shuffle().cycle(3).batch(700).collate(),
        lambda p: (p + p[::2]).shuffle().batch(64).collate(),
        lambda p: sp.mix([p.shuffle(), p[:7].shuffle()], [3, 1]).header(500).batch(64).collate(),
        lambda p: p.random_split({0: 1, 1: 3}, 0)[0].batch(64).collate(),
        lambda p: p.reindex(sp.Layout((30, 100), (1, 30))).batch(64).collate(),
        lambda p: p.sharding_filter(rank=6, world_size=7, uneven="pad").batch(64).collate(),
        lambda p: p.filter(lambda row: row["n"] % 3).shuffle().batch(64).collate(),
        lambda p: p.random_map(lambda row, rng: row | {"r": rng.random()}).batch(64).collate(),
        lambda p: p.map(lambda n: 1 // (n != 9), "n").skip_errors(1).batch(64).collate(),
        lambda p: p.in_memory_cache().shuffle().batch(64).collate().prefetch(threads=2),
        lambda p: documents(p).pack(128, shift=True).batch(8).collate(),
        lambda p: documents(p).batch(64).collate(ragged="pad"),
    ],
)
def test_other_stages_give_the_cpus_batches(make, resident):
    gpu = make(sp.from_arrays(**columns(device="cuda" if resident else "cpu"))).to("cuda")
    assert_same(gpu, make(sp.from_arrays(**columns())))


@needs_gpu
def test_a_pools_processes_feed_the_device():
    host = images(sp.from_arrays(**columns()))
    assert_same(host.prefetch(processes=2).to("cuda"), host)


@needs_gpu
@pytest.mark.parametrize(
    "fn", [lambda x, m: (x - m) / 3, lambda x, m: x / 255 - m, lambda x, m: x.float() * 3 + m]
)
def test_a_chain_gives_what_its_function_gives_on_the_device(fn):
    x = columns(device="cuda")["x"]
    (batch,) = sp.from_arrays(x).broadcast_map(fn, ..., MEAN).batch(len(x)).collate()
    assert torch.equal(batch, fn(x, MEAN.cuda()))


@needs_gpu
def test_memory_is_flat_over_epochs():
    pipe, used = images(sp.from_arrays(**columns(100_000))).to("cuda"), []
    for _ in range(6):
        assert sum(1 for _ in pipe) == 782
        used.append(torch.cuda.memory_allocated())
    assert used[-1] <= used[1]


@needs_gpu
def test_tokens_keep_their_values_above_int16(tmp_path):
    np.arange(2**16, dtype="u2").tofile(tmp_path / "t.bin")
    pipe = sp.read_tokens(tmp_path / "t.bin", 64).shuffle().batch(8).collate()
    assert_same(pipe.to("cuda"), pipe)
    ids = torch.from_numpy(np.arange(2**16, dtype="u2"))
    assert sp.from_arrays(ids.cuda())[::-1].batch(2).collate()[0].cpu().tolist() == [65535, 65534]


@needs_gpu
@pytest.mark.parametrize("n", [100, 10**6, 2**50])
def test_the_permutation_is_the_cpus(n):
    index, order = torch.arange(min(n, 10**5)), sp.Permutation(n, 3)
    assert torch.equal(order(index.cuda()).cpu(), order(index))


@needs_gpu
@pytest.mark.parametrize("threads", [0, 2])
@pytest.mark.parametrize("keep", [False, True])
def test_batches_are_valid_on_busy_side_streams(keep, threads):
    """Each stream reads its batch late, when memory freed too early would have been reused."""
    host = images(sp.from_arrays(**columns(100_000)))
    streams, work = [torch.cuda.Stream() for _ in range(3)], torch.ones(2048, 2048, device="cuda")
    torch.cuda.synchronize()
    batches, seen = iter(host.to("cuda").prefetch(threads=threads)), []
    for step in range(len(host)):
        with torch.cuda.stream(streams[step % 3]):
            batch = next(batches)
            work @ work
            seen.append(batch if keep else {name: t.clone() for name, t in batch.items()})
    batches.close()
    torch.cuda.synchronize()
    assert_same(seen, host)


@needs_gpu
@pytest.mark.parametrize("make", [images, shapes])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_no_batch_waits_for_the_device(make, device):
    pipe = make(sp.from_arrays(**columns(device=device))).to("cuda")
    count = len(list(pipe))  # constants are moved once
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert len(list(pipe)) == count
    finally:
        torch.cuda.set_sync_debug_mode("default")


@needs_gpu
def test_to_in_a_worker_names_the_remedy():
    with pytest.raises(RuntimeError, match="DataLoader's worker"):
        list(DataLoader(sp.from_arrays(**columns()).to("cuda"), None, num_workers=1))


@pytest.fixture
def streams(monkeypatch):
    """Stand-ins for torch's streams that log what is asked of them, for any machine."""
    log, device = [], SimpleNamespace(index=-1)

    def stream(name):
        def wait(other):
            log.append(f"{name} waits for {other.name}")

        return SimpleNamespace(name=name, stream_id=name, device=device, wait_stream=wait)

    stack, devices = [stream("default")], []

    @contextmanager
    def selected(new):
        devices.append(new)
        yield
        devices.pop()

    @contextmanager
    def entered(new):
        if not devices and new.name != "side":  # leaving would touch this thread's own GPU
            log.append("context on another GPU")
        stack.append(new)
        yield
        stack.pop()

    def tensor():
        log.append(f"made on {stack[-1].name}")
        return SimpleNamespace(
            device=device, record_stream=lambda s: log.append(f"kept for {s.name}")
        )

    monkeypatch.setattr(torch.cuda, "device", selected)
    monkeypatch.setattr(torch.cuda, "stream", entered)
    monkeypatch.setattr(torch.cuda, "default_stream", lambda _: stack[0])
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: stack[-1])
    monkeypatch.setattr(torch.accelerator, "current_stream", lambda _: stack[-1])
    monkeypatch.setattr(cuda, "_copy_stream", lambda *_: stream("copy"))
    return SimpleNamespace(log=log, new=stream, tensor=tensor, device=device)


def test_order_of_stream_calls_in_an_upload(streams):
    cuda.uploaded(SimpleNamespace(to=lambda _, non_blocking: streams.tensor()), streams.device)
    assert streams.log == ["made on copy", "default waits for copy", "kept for default"]


def test_order_of_stream_calls_in_a_handover(streams):
    made = (streams.tensor() for _ in range(3))
    outputs = cuda.handed_over(made, streams.device, lambda output: [output])
    with torch.cuda.stream(streams.new("side")):
        next(outputs)
    next(outputs)
    assert streams.log == [
        "default waits for side",
        *("made on default", "side waits for default", "kept for side"),
        "made on default",
    ]
    outputs.close()
    assert list(made) == []
