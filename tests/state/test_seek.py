"""`seek` and `pipe[i]` stay in the run that a state or a pass belongs to."""

from itertools import islice

import pytest

import shardpipe as sp
from jobs.parts import loader
from reference import saved


def take(pipe, count):
    return list(islice(pipe, count))


def blend(a, b, state=None):
    sources = {name: sp.arange(999).shuffle().map(f"{name}{{}}".format) for name in "ab"}
    pipe = sp.mix(sources, {"a": a, "b": b}).sharding_filter().batch(4)
    if state:
        pipe.load_state_dict(state)
    return pipe


@pytest.fixture
def run():
    """Every batch of a run in epoch 2 whose weights change at step 50, and states along it."""
    first = blend(9, 1)
    first.set_epoch(2)
    batches = take(first, 50)
    second = blend(1, 9, saved(first))
    batches += take(second, 10)
    states = [saved(first), saved(second)]
    return batches + take(blend(1, 9, states[1]), 40), states


@pytest.mark.parametrize("step", [0, 20, 55, 80])
def test_a_seek_keeps_the_history_of_a_mix(run, step):
    batches, states = run
    for state in states:
        pipe = blend(1, 9, state)
        assert pipe[step] == batches[step]
        pipe.seek(step).set_epoch(0)
        assert take(blend(1, 9, saved(pipe)), 100 - step) == batches[step:]
        assert take(pipe, 100 - step) == batches[step:]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_seek_in_an_endless_pass_stays_in_its_run(run, workers):
    batches, (state, _) = run
    pipe = blend(1, 9, state)
    take(loader(pipe, workers), 5)
    assert pipe[70] == batches[70]
    assert take(pipe.seek(30), 40) == batches[30:70]


def test_after_a_break_a_finite_pipe_seeks_in_its_next_epoch():
    pipe, other = sp.arange(20).shuffle(), sp.arange(20).shuffle()
    take(pipe, 3)
    other.set_epoch(1)
    assert list(pipe.seek(5)) == list(other)[5:]


def test_a_write_keeps_the_history_of_a_mix(tmp_path):
    def ended(a, b):
        return blend(a, b).header(40)

    first, second = ended(9, 1), ended(1, 9)
    rows = take(first, 20)
    second.load_state_dict(saved(first))
    second.write(tmp_path / "a.jsonl")
    assert list(sp.read(tmp_path)) == rows + list(second)


def test_a_stream_that_may_have_been_resized_is_not_replayed():
    def odd(rank, size):
        rows = sp.arange(99).sharding_filter(rank=rank, world_size=size, uneven="allow")
        return rows.filter(lambda x: x % 3)

    old = [odd(rank, 2) for rank in range(2)]
    assert [take(pipe, 2) for pipe in old] == [[2, 4], [1, 5]]
    (new := odd(0, 1)).load_state_dict(list(map(saved, old)))
    with pytest.raises(ValueError, match="ranks or weights changed"):
        new.seek(9)
    assert sorted(new) == [x for x in range(7, 99) if x % 3]
