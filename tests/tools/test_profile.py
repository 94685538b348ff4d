"""`Pipe.profile`, on a clock that only the tests' functions move."""

import itertools
import time

import pytest
import torch

import shardpipe as sp
from shardpipe.tools import profile


@pytest.fixture
def taking(monkeypatch):
    now = [0.0]

    def clock():
        now[0] += 1e-9
        return now[0]

    def taking(seconds, name):
        def fn(row):
            now[0] += seconds
            return row

        fn.__name__ = name
        return fn

    monkeypatch.setattr(profile, "perf_counter", clock)
    return taking


def seconds(times):
    return {own.stage: round(own.seconds, 3) for own in times.stages if own.seconds > 1e-3}


def test_each_stage_has_its_own_time(taking):
    pipe = sp.arange(10**9).shuffle().map(taking(1, "quick")).map(taking(3, "slow")).batch(2)
    times = pipe.profile(5)
    assert seconds(times) == {"map(quick)": 10, "map(slow)": 30}
    assert [own.outputs for own in times.stages] == [10, 10, 10, 10, 5, 5]
    assert (times.steps, round(times.seconds), round(times.first_seconds)) == (5, 40, 8)
    assert "bottleneck: map(slow) at test_profile.py" in str(times)
    assert "prefetch(processes=N)" in times.advice[0]


def test_a_streamed_stage_is_not_charged_for_those_before_it(taking):
    source = sp.from_iterable(map(taking(2, "read"), range(10)))
    times = source.map(taking(1, "parse")).shuffle().batch(3).profile(None)
    assert seconds(times) == {"from_iterable()": 20, "map(parse)": 10} and times.steps == 4


def test_stages_in_a_pool_are_timed_too(taking):
    times = sp.arange(6).map(taking(1, "slow")).prefetch(processes=1).profile()
    assert seconds(times) == {"map(slow)": 6} and times.prefetched_seconds < 1
    assert "more workers" in times.advice[0]


def test_it_changes_nothing_that_follows():
    pipe = sp.arange(20).shuffle().map(lambda x: (x, torch.rand(()).item()))
    torch.manual_seed(0)
    expected = list(sp.Pipe(pipe._node))
    torch.manual_seed(0)
    pipe.profile()
    assert list(pipe) == expected
    assert not any("apply" in vars(node) for node in pipe._node.walk())


def test_odd_pipes():
    assert "steps: 0 " in str(sp.arange(0).profile())
    assert sp.from_iterable(itertools.count()).profile(10).steps >= 10
    evened = sp.arange(8).sharding_filter(rank=0, world_size=2, uneven="drop").filter(bool)
    assert evened.profile().steps == 3
    with pytest.raises(ValueError, match="endless"):
        sp.arange(3).cycle().profile(None)


def test_it_tells_who_holds_the_gil_and_what_a_loop_waits():
    def spin(row):
        return sum(range(200_000)) and row

    def nap(row):
        return time.sleep(0.002) or row

    times = sp.arange(99).map(spin).map(nap).profile(30)
    held = {own.stage: own.gil_seconds / own.seconds for own in times.stages if own.seconds}
    assert held["map(spin)"] > held["map(nap)"]
    assert times.waited_seconds > 0.001 and "waits: a loop whose step takes" in repr(times)
