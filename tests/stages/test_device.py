"""`to` and resident data, as far as the CPU and the meta device can show them."""

from collections import OrderedDict, namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader

import shardpipe as sp
from reference import assert_resumes, saved
from shardpipe.core import transfer

X, MEAN = torch.arange(40 * 24, dtype=torch.int16).view(40, 4, 6).byte(), torch.rand(6)
Pair = namedtuple("Pair", "a b")


@dataclass(frozen=True)
class Box:
    x: torch.Tensor


@pytest.fixture
def bus(monkeypatch):
    """The dtype and the number of values of each transfer."""
    seen, real = [], transfer.sent_together

    def noted(tensors, device):
        seen.append((tensors[0].dtype, sum(tensor.numel() for tensor in tensors)))
        return real(tensors, device)

    monkeypatch.setattr(transfer, "sent_together", noted)
    return seen


def total(bus):
    return {dtype: sum(n for own, n in bus if own == dtype) for dtype, _ in bus}


def centred(pipe):
    return pipe.broadcast_map(lambda x, mean: x - mean, "x", MEAN)


def rows():
    return sp.from_arrays(x=X, n=np.arange(40), s=np.array(["a"] * 40))


@pytest.mark.parametrize(
    "make",
    [
        lambda p: centred(p.shuffle()).sharding_filter(rank=1, world_size=2).batch(2).collate(),
        lambda p: centred(p[:20].batch(2).collate()).rearrange("h w -> w h"),
        lambda p: centred(p[:20].map(dict).filter(bool)).batch(2).collate().prefetch(),
    ],
)
def test_narrow_values_cross_the_bus_and_only_this_ranks(make, bus):
    batches = list(make(rows()).to("meta"))
    assert total(bus) == {torch.uint8: 20 * 24, torch.int64: 20}
    assert {(b["x"].dtype, b["x"].is_meta, b["n"].is_meta) for b in batches} == {
        (torch.float32, True, True)
    }
    assert len(batches) == 10 and batches[0]["s"] == ["a", "a"]


def test_tokens_are_widened_after_the_move_many_batches_at_once(tmp_path, bus):
    np.arange(6400, dtype="u2").tofile(tmp_path / "t.bin")
    batches = list(sp.read_tokens(tmp_path / "t.bin", 8).shuffle().batch(4).collate().to("meta"))
    assert total(bus) == {torch.uint16: 6400} and len(bus) <= 5
    assert (len(batches), batches[0]["input_ids"].dtype) == (200, torch.int64)


def test_large_columns_are_staged_on_threads_and_copied_no_more(bus, monkeypatch):
    x, uploads = torch.rand(64, 2**16).bfloat16(), []

    def upload(tensor, device):
        uploads.append(tensor)
        return tensor.to(device)

    monkeypatch.setattr(transfer, "_uploaded", upload)
    pipe = sp.from_arrays(x=x, n=np.arange(64)).broadcast_map(torch.neg, "x")  # on the caller
    assert len(list(pipe.batch(4).collate().to("meta"))) == 16
    assert total(bus) == {torch.int64: 64}
    assert torch.equal(torch.cat([each for each in uploads if each.dtype == x.dtype]), x)


def test_rows_that_a_stream_drops_are_not_moved(bus):
    pipe = centred(rows().filter(bool)).sharding_filter(rank=0, world_size=4, uneven="allow")
    assert len(list(pipe.to("meta"))) == 10
    assert total(bus) == {torch.float32: 10 * 24}


def test_functions_before_to_see_host_tensors():
    assert all(centred(rows()).map(lambda row: row["x"].is_cpu).to("meta"))


def test_python_scalars_stay_python_scalars():
    pipe = centred(rows()).broadcast_map(torch.sum, "n", output_col="m")
    assert [(row["n"], row["m"]) for row in pipe.to("meta")] == [(n, n) for n in range(40)]
    assert pipe.to("meta")[3]["x"].is_meta


def test_collate_after_to_puts_the_scalars_on_the_device_too():
    batch = rows().to("meta").batch(4).collate()[0]
    assert batch["x"].is_meta and batch["n"].is_meta


def test_a_function_that_holds_a_host_tensor_runs_before_the_move(bus, caplog):
    pipe = rows().broadcast_map(lambda x: x - MEAN, "x").to("meta")
    assert all(row["x"].is_meta for row in pipe)
    assert total(bus)[torch.float32] == 40 * 24
    assert ["runs before the move" in line for line in caplog.messages] == [True]


def test_tensors_are_found_in_any_nesting_and_the_source_is_left_alone(bus):
    row = OrderedDict(a=[X[0], (X[1], 5)], b=Pair(X[2], "s"), c=Box(X[3]), d=np.ones(2))
    moved = sp.from_sequence([row]).to("meta")[0]
    assert [t.is_meta for t in transfer.tensors_in(moved)] == [True] * 4
    assert [t.is_cpu for t in transfer.tensors_in(row)] == [True] * 4
    assert list(map(type, (moved, *moved.values()))) == [OrderedDict, list, Pair, Box, np.ndarray]
    assert (moved["a"][1][1], moved["b"].b, bus) == (5, "s", [(torch.uint8, 96)])


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint16, torch.bfloat16, torch.complex64])
def test_one_buffer_carries_many_tensors_aligned_and_apart(dtype):
    tensors = [each.to(dtype) for each in (X[0].T, X[1, 0, 0], X[:0], X[2:9, ::2])]
    parts = transfer.sent_together(tensors, torch.device("cpu"))
    assert_close(parts, tensors)
    assert {part.storage_offset() * dtype.itemsize % 256 for part in parts} == {0}
    parts[0].zero_()
    assert_close(parts[1:], tensors[1:])
    assert parts[0]._version != parts[1]._version


def test_to_changes_neither_the_outputs_nor_the_state():
    def make(device):
        return centred(rows().shuffle()).batch(16).collate().to(device)

    epochs = assert_resumes(lambda: make("cpu"), lambda batch: batch["x"].tolist())
    assert epochs[0] == [b["x"].tolist() for b in centred(rows().shuffle()).batch(16).collate()]
    host, meta = make("cpu"), make("meta")
    for _ in zip(host, meta, strict=True):
        assert saved(host) == saved(meta)


def test_resident_data_is_never_read_on_the_host():
    """A meta tensor has no values, so any look at one would raise."""

    def make(device):
        source = sp.from_arrays(x=X.to(device), n=torch.arange(40, device=device))
        windows = (source[2:].window(3).tile((None, 2, 4), input_col="x")).shuffle()
        pipe = windows.sharding_filter(rank=1, world_size=2).broadcast_map(torch.sub, "x", MEAN[:4])
        return pipe.batch(8).collate().context_parallel(rank=0, world_size=2, columns="x")

    host, meta = make("cpu"), make("meta")
    for expected, batch in zip(host, meta, strict=True):
        assert all(t.is_meta and t.shape == expected[name].shape for name, t in batch.items())
        assert saved(host) == saved(meta)


def test_to_in_a_worker_names_the_remedy():
    with pytest.raises(RuntimeError, match=r"DataLoader's worker.*prefetch\(processes"):
        list(DataLoader(rows().to("cpu"), None, num_workers=1))


def test_bad_devices_fail_when_built():
    with pytest.raises(TypeError, match="takes a device"):
        rows().to(torch.float16)
    with pytest.raises(RuntimeError, match=r"finds \d+ CUDA devices"):
        rows().to("cuda:99")


def test_a_move_is_refused_in_other_processes():
    with pytest.raises(ValueError, match=r"to\('meta'\) at .*prefetch\(processes=2\) before it"):
        sp.arange(4).batch(2).collate().to("meta").map(len).prefetch(processes=2)
