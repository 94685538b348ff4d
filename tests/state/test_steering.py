"""Ramps, `advance`, and finding a step again in a run that has changed."""

import json
from itertools import islice

import pytest
from torch.utils.data import DataLoader

import shardpipe as sp
import shell
from reference import assert_resumes, saved
from steering import Job, corpus, real, stored

RAMP = {0: 6, 20: 12, 21: 18, 100: 6, 110: 24}


def ramped(rows, ramp, start=0):
    """The plain meaning of a ramp."""
    steps = []
    while start < len(rows):
        size = ramp[max(position for position in ramp if position <= start)]
        steps.append(rows[start : (start := start + size)])
    return steps


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("stop", [1, 4, 7, 12])
def test_a_ramp_goes_on_with_other_ranks(streamed, stop):
    rows = sp.arange(354).shuffle()
    wanted, ramp = ramped(list(rows), RAMP), json.loads(json.dumps(RAMP))
    rows, options = (rows.filter(lambda _: True), {"uneven": "drop"}) if streamed else (rows, {})
    steps = (first := Job(rows, 2, RAMP, **options)).take(stop)
    assert steps + Job(rows, 3, ramp, first.state(), **options).take() == wanted


@pytest.mark.parametrize("size", [127, 145, 146])
def test_a_ramp_evens_the_last_steps(size):
    job = Job(sp.arange(size), 3, RAMP)
    steps = job.take()
    assert sorted(row for step in steps for row in step) == list(range(size))
    assert steps[:-2] == ramped(list(range(size)), RAMP)[:-2] and job.agreed("__len__") == len(
        steps
    )


@pytest.mark.parametrize("source", [sp.from_sequence, sp.from_iterable])
@pytest.mark.parametrize("drop_last", [False, True])
def test_a_ramp_resumes_everywhere_and_in_workers(source, drop_last):
    def make():
        return source(range(20)).batch(global_size={0: 1, 3: 4, 9: 2}, drop_last=drop_last)

    wanted = ramped(list(range(20)), {0: 1, 3: 4, 9: 2})[: -1 if drop_last else None]
    assert assert_resumes(make)[0] == wanted
    assert list(DataLoader(make(), None, num_workers=2)) == wanted


def test_only_the_sizes_to_come_must_divide():
    (first := Job(sp.arange(99), 2, {0: 4, 8: 6})).take(1)
    with pytest.raises(ValueError, match="4 rows in a step from step 1 on"):
        Job(sp.arange(99), 3, {0: 4, 8: 6}, first.state()).take(1)
    first.take(1)
    assert sorted(Job(sp.arange(99), 3, {0: 4, 8: 6}, first.state()).rows(1)) == [*range(8, 14)]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda rows: rows.batch(global_size={5: 2}), "position 0"),
        (lambda rows: rows.batch(global_size={0: 0}), "at least 1"),
        (lambda rows: rows.batch(global_size=RAMP).sharding_filter(rank=0, world_size=2), "after"),
        (lambda rows: rows.sharding_filter(uneven="pad").batch(global_size=RAMP), "pad"),
        (lambda rows: rows.sharding_filter().filter(bool).batch(global_size=RAMP), "only maps"),
    ],
)
def test_bad_ramps(make, words):
    with pytest.raises(ValueError, match=words):
        next(iter(make(sp.arange(999).cycle())))


CORPORA = {"web": corpus(300, 20), "code": corpus(90, 60, 10**4)}


def blend(weights, length=16):
    packs = {k: stored(v).shuffle().pack(length, keep="id").shuffle() for k, v in CORPORA.items()}
    return sp.mix(packs, weights)


@pytest.fixture(scope="module")
def run():
    """The steps of a run whose weights, batch size, ranks and packs change; and its last state."""
    steps = (job := Job(blend([3, 1]), 2, 4)).take(5)
    steps += (job := Job(blend([1, 3]), 3, {0: 6, 50: 9}, job.state())).take(8)
    steps += (job := Job(blend([1, 1], 40), 3, 12, job.state())).take(3)
    return steps, job.state(), job.take(4)


def test_every_step_of_a_changed_run_is_found_from_its_checkpoint(run):
    steps, state, later = run
    alone, job = Job(blend([1, 1], 40), 1, 12, state).pipes[0], Job(blend([1, 1], 40), 3, 12, state)
    for number, step in enumerate(steps + later):
        named = [CORPORA[o["source"]][o["row"]]["id"] for o in job.agreed("origins", number)]
        assert sorted(named) == sorted({own for pack in step for own in pack["id"]})
        assert sorted(real(alone[number])) == sorted(real(step))
    for pipe in job.pipes:
        pipe.seek(6)
    assert job.agreed("consumed")["web"]["rows"] == sum(
        p["id"][0] < 10**4 for s in steps[:6] for p in s
    )
    again = Job(blend([1, 1], 40), 3, 12, job.state())
    assert list(map(real, again.take(14))) == list(map(real, steps[6:] + later))
    with pytest.raises(ValueError, match="4 rows in a step from step 0 on"):
        next(iter(job.pipes[0].seek(2)))


def test_a_change_after_going_back_starts_there(run):
    steps, state, _ = run
    (pipe,) = Job(blend([1, 1], 40), 1, 12, state).pipes
    later = Job(blend([1, 2], 24), 2, 2, saved(pipe.seek(7))).rows(20)
    tokens = real([pack for step in steps[:7] for pack in step] + later)
    assert len(set(tokens)) == len(tokens) and {len(p["input_ids"]) for p in later} == {24}


@pytest.mark.parametrize("streamed", [False, True])
def test_advance_before_in_and_after_the_loop(streamed):
    rows = sp.arange(600).shuffle()
    wanted = ramped(list(rows), RAMP)
    rows, options = (rows.filter(lambda _: True), {"uneven": "drop"}) if streamed else (rows, {})
    (job := Job(rows, 2, RAMP, **options)).advance(2)
    assert job.take(1) == wanted[2:3]
    job.advance(1), job.advance(2)
    state = job.state()
    assert job.take(2) == wanted[6:8]
    (job := Job(rows, 3, RAMP, state, **options)).advance(4)
    assert Job(rows, 3, RAMP, job.state(), **options).take(1) == job.take(1) == wanted[10:11]
    pipe = rows.batch(global_size=RAMP)
    assert list(islice(pipe, 3)) + list(pipe.advance(2)) == wanted[:3] + wanted[5:]


@pytest.mark.parametrize("wrap", [iter, lambda pipe: iter(pipe.loader(num_workers=2))])
def test_advance_reads_nothing_and_stays_in_the_epoch(wrap):
    pipe = sp.arange(10**12).map(int)
    outputs = wrap(pipe)
    assert next(outputs) == 0
    pipe.advance(10**12 - 3)
    with pytest.raises(IndexError, match="which has 2 more"):
        pipe.advance(3)
    assert list(outputs) == [10**12 - 2, 10**12 - 1] and pipe.state_dict()["epoch"] == 1


def test_advance_keeps_a_change_of_weights():
    (first := Job(blend([3, 1]), 2, 6)).take(5)
    wanted = Job(blend([0, 1]), 3, 6, first.state()).take(5)[3:]
    (job := Job(blend([0, 1]), 3, 6, first.state())).advance(3)
    assert list(map(real, Job(blend([0, 1]), 2, 6, job.state()).take(2))) == list(map(real, wanted))


def last_recipe():
    return blend([1, 1], 40).sharding_filter().batch(global_size=12).collate(ragged="pad")


def test_the_shell_names_the_documents_of_an_earlier_step(run, tmp_path):
    steps, state, _ = run
    (tmp_path / "state.json").write_text(json.dumps(state))
    options = f"--state {tmp_path}/state.json --step 11 --limit 1 --origin"
    done = shell.run(f"dump {__file__}:last_recipe {options}")
    assert done.code == 0, done.err
    origin = done.values[0]["__origin__"]
    pairs = (zip(*own, strict=True) for own in zip(origin["source"], origin["row"], strict=True))
    named = [[CORPORA[source][row]["id"] for source, row in pack] for pack in pairs]
    assert sorted(named) == sorted(pack["id"] for pack in steps[11])
