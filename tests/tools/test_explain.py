import io

import numpy as np
import torch

import shardpipe as sp


def test_explain_shows_stages_lengths_and_guarantees():
    pipe = sp.arange(1001).shuffle().sharding_filter(rank=1, world_size=4).map(abs)
    lines = [" ".join(line.split()) for line in pipe.batch(10).explain().splitlines()]
    assert lines[1].startswith("arange(1001) 1,001 indexed test_explain.py:")
    assert lines[5].startswith("batch(10) 26 indexed")
    assert lines[-2:] == [
        "steps: equal on all ranks",
        "resume: by seek; with any world size and batch size",
    ]
    assert "cannot run: the 4 ranks would take from 250 to 251 steps" in pipe.explain()
    assert "from all ranks' states" in pipe.filter(bool).explain()
    assert "only on the same ranks, because of transform" in pipe.transform(iter).explain()


def test_explain_describes_a_pipe_that_lacks_a_filter(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "cannot run: each of this job's 2 ranks" in sp.arange(3).explain()


def test_progress_counts_from_the_resumed_step_on_the_first_rank():
    def shown(rank):
        pipe = sp.arange(40).sharding_filter(rank=rank, world_size=2).batch(2)
        file = io.StringIO()
        assert len(list(pipe.progress(file=file).seek(4))) == 6
        return file.getvalue()

    assert "4/10" in shown(0) and "10/10" in shown(0)
    assert shown(1) == ""


def outputs(pipe):
    """The last two columns of each stage's line."""
    lines = pipe.explain().split("\n\n")[0].splitlines()
    return [" ".join(line[lines[0].index(" on ") :].split()) for line in lines[1:]]


def test_explain_shows_shapes_dtypes_layouts_and_devices():
    rows = sp.from_arrays(x=np.zeros((50, 4, 6), "u1"), n=np.arange(50)).window(2)
    pipe = rows.broadcast_map(lambda x: x / 2, "x").reindex_axis(sp.Layout(3, 2), "x", -1)
    pipe = pipe.batch(8).collate().to("meta")
    assert outputs(pipe) == [
        "cpu {x: uint8[4, 6], n: int}",
        "cpu {x: uint8[2, 4, 6], n: int64[2]}",
        "cpu, meta {x: float32[2, 4, 6], n: int64[2]}",
        "cpu, meta {x: float32[2, 4, 3] strides (24, 6, 2), n: int64[2]}",
        "cpu, meta [8 x {x: float32[2, 4, 3], n: int64[2]}]",
        "cpu, meta {x: float32[8, 2, 4, 3], n: int64[8, 2]}",
        "meta {x: float32[8, 2, 4, 3], n: int64[8, 2]}",
    ]
    assert "reads the rows Layout((49, 2), (1, 1))" in pipe.explain()
    assert "move: to('meta') happens before broadcast_map(" in pipe.explain()


def test_explain_calls_a_function_once_and_leaves_no_trace():
    calls = []

    def noisy(x):
        calls.append(x)
        return torch.rand(3)

    pipe = sp.arange(99).shuffle().map(noisy).filter(len).batch(8).collate()
    state, generator = pipe.state_dict(), torch.get_rng_state()
    assert outputs(pipe)[-1] == "cpu float32[8, 3]"
    assert len(calls) == 1 and pipe.state_dict() == state
    assert torch.equal(torch.get_rng_state(), generator)


def test_explain_takes_nothing_from_an_iterator_or_past_a_filter():
    pipe = sp.from_iterable(iter("ab")).map(str.upper)
    assert outputs(pipe) == ["", ""] and list(pipe) == ["A", "B"]
    assert "sample:" not in sp.arange(5).filter(bool).map(lambda x: 1 / x).explain()


def test_explain_reports_a_stage_that_fails():
    text = sp.arange(5).map(lambda x: 1 / x).batch(2).explain()
    assert "sample: map(<lambda>) fails on a sample with ZeroDivisionError" in text
