"""Token shares, caps, schedules, sources that come and go, and what has been consumed."""

import json
import random
from collections import Counter

import numpy as np
import pytest

import shardpipe as sp
from steering import Job, corpus, real, stored, tokens_of

CORPORA = {
    "web": corpus(300, 4),
    "code": corpus(90, 40, 10**4),
    "maths": corpus(37, 90, 2 * 10**4),
}
NAMES = list(CORPORA)


def sources(folder=None, names=NAMES):
    return {k: stored(CORPORA[k], folder and folder / f"{k}.parquet").shuffle() for k in names}


def name_of(token):
    return NAMES[token // 10**4]


def used(rows):
    """The plain count of what `consumed` gives."""
    found = {name: {"rows": 0, "tokens": 0} for name in NAMES}
    for row in rows:
        tokens = real([row]) if "segment_ids" in row else row["input_ids"]
        own = found[name_of(int(tokens[0]))]
        own["rows"] += 1
        own["tokens"] += len(tokens)
    return found


def test_weights_may_be_shares_of_the_tokens():
    weights = {"web": 5, "code": 3, "maths": 2}
    mixed = sp.mix(sources(), weights, by="input_ids")
    counts = [own["tokens"] for own in used(Job(mixed, 2, 60).rows(200)).values()]
    assert np.array(counts) / sum(counts) == pytest.approx([0.5, 0.3, 0.2], abs=0.005)
    assert "of the rows and 30.00% of the tokens" in mixed.explain()
    means = np.array([len(tokens_of(own)) / len(own) for own in CORPORA.values()]) * [5, 3, 2]
    line = f"web has 50.00% of the rows and {means[0] / means.sum():.2%} of the tokens"
    assert line in sp.mix(sources(), weights).explain()


def test_token_shares_of_packs_and_windows(tmp_path):
    np.full(4000, 2 * 10**4, np.uint16).tofile(tmp_path / "a.bin")
    pipes = {"web": sources()["web"].pack(8), "maths": sp.read_tokens(tmp_path / "a.bin", 32)}
    job = Job(sp.mix(pipes, [1, 1], by="input_ids"), 2, 10)
    plain, found = used(job.rows(100)), job.agreed("consumed")
    assert plain["web"]["tokens"] == pytest.approx(plain["maths"]["tokens"], rel=0.01)
    assert all(found[name]["tokens"] == plain[name]["tokens"] for name in pipes)


@pytest.mark.parametrize("lanes", [False, True])
def test_without_weights_one_epoch_holds_each_row_once(tmp_path, lanes):
    mixed = sp.mix(sources((lanes and tmp_path) or None), max_epochs=1)
    assert len(mixed) == 427
    rows = (first := Job(mixed, 2, 6)).rows(30)
    assert used(rows)["web"]["rows"] == pytest.approx(180 * 300 / 427, abs=15 if lanes else 2)
    rows += (second := Job(mixed, 3, 6, first.state())).rows()
    assert sorted(row["id"] for row in rows) == [d["id"] for own in CORPORA.values() for d in own]
    assert [own["epochs"] for own in second.agreed("consumed").values()] == [1, 1, 1]


def test_the_others_share_the_weight_of_a_source_at_its_cap():
    mixed = sp.mix(sources(), {"web": 1, "code": 3, "maths": 4}, max_epochs={"maths": 2})
    rows = Job(mixed, 2, 4).rows(187)
    assert [own["rows"] for own in used(rows[:148]).values()] == pytest.approx([18, 56, 74], abs=1)
    assert [own["rows"] for own in used(rows[148:]).values()] == pytest.approx([150, 450, 0], abs=2)


@pytest.mark.parametrize("seed", range(2))
def test_caps_hold_whatever_changes_at_resumes(tmp_path, seed):
    rng, rows, state, pipes = (
        random.Random(seed),
        [],
        None,
        sources((seed % 2 and tmp_path) or None),
    )
    caps = {"web": 1, "code": 2, "maths": 3}
    for world_size, steps in (2, rng.randint(1, 40)), (3, rng.randint(1, 30)), (2, None):
        phases = {0: [rng.random() for _ in NAMES], rng.randint(1, 300): {"maths": 1, "code": 1}}
        phases[rng.randint(301, 500)] = [rng.random() for _ in NAMES]
        job = Job(sp.mix(pipes, phases, max_epochs=caps), world_size, 6, state)
        rows += job.rows(steps)
        state = job.state()
    wanted = {d["id"]: caps[name] for name, own in CORPORA.items() for d in own}
    assert Counter(row["id"] for row in rows) == wanted


def test_a_schedule_survives_json_and_may_omit_sources():
    schedule = {0: {"web": 1}, 1000: {"maths": 1}, 20: {"web": 1, "code": 1}}
    rows = Job(sp.mix(sources(), json.loads(json.dumps(schedule))), 2, 10).rows(110)
    assert rows == Job(sp.mix(sources(), schedule), 1, 10).rows(110)
    parts = rows[:20], rows[20:1000], rows[1000:]
    counts = [[own["rows"] for own in used(part).values()] for part in parts]
    assert counts == [[20, 0, 0], [490, 490, 0], [0, 0, 100]]


@pytest.mark.parametrize("lanes", [False, True])
@pytest.mark.parametrize("method", [None, "concat", "best_fit"])
def test_consumed_counts_all_ranks_and_resumes(tmp_path, lanes, method):
    pipes, rows, state = sources((lanes and tmp_path) or None), [], None
    if method:
        pipes = {k: own.pack(96, method=method).shuffle() for k, own in pipes.items()}
    for world_size, weights in (2, [1, 1, 1]), (3, [5, 0, 2]):
        job = Job(sp.mix(pipes, weights), world_size, 12, state)
        for _ in range(8):
            wanted = {k: v | {"epochs": v["rows"] / len(pipes[k])} for k, v in used(rows).items()}
            assert job.agreed("consumed") == wanted
            rows += job.rows(2)
        state = job.state()


def test_consumed_after_a_far_seek_and_without_a_mix():
    packs = sources()["code"].pack(7)
    total, size = len(tokens_of(CORPORA["code"])), len(packs)
    pipe = sp.mix({"code": packs}).batch(1).seek(10**9 * size + 3)
    assert pipe.consumed()["code"]["tokens"] == 10**9 * total + 21
    assert len(list(packs)) == size and len(real([next(iter(packs))])) == 7
    wanted = {"rows": size + 1, "epochs": (size + 1) / size, "tokens": total + 7}
    assert packs.consumed() == {"from_sequence": wanted}
    assert sp.mix([sp.arange(4)]).seek(6).consumed() == {"0": {"rows": 6, "epochs": 1.5}}


def test_consumed_is_refused_where_ranks_differ():
    pipe = sp.mix(sources()).sharding_filter(rank=0, world_size=2).filter(bool)
    with pytest.raises(TypeError, match=r"consumed.*filter"):
        pipe.consumed()


@pytest.mark.parametrize("streamed", [False, True])
def test_a_source_may_leave_and_come_back(streamed):
    rows, state = [], None
    for world_size, names in (2, NAMES[:2]), (3, NAMES[::2]), (2, NAMES[2:]), (3, NAMES):
        pipes = {
            k: own.filter(bool) if streamed else own for k, own in sources(None, names).items()
        }
        job = Job(sp.mix(pipes, [1] * len(names)), world_size, 6, state)
        rows += (new := job.rows(3))
        assert {name_of(row["id"]) for row in new} == set(names)
        state = job.state()
        if not streamed:
            assert job.agreed("consumed")["code"]["epochs"] == used(rows)["code"]["rows"] / 90
    for name, own in sources().items():
        drawn = [row for row in rows if name_of(row["id"]) == name]
        assert drawn == list(own)[: len(drawn)]


def test_a_renamed_source_is_not_started_again(tmp_path):
    pipes = sources(tmp_path)
    (job := Job(sp.mix(pipes), 2, 6)).take(2)
    web = pipes.pop("web")
    (job := Job(sp.mix(pipes), 2, 6, job.state())).take(2)
    with pytest.raises(ValueError, match=r"'www'.*data of 'web'.*Name it 'web'"):
        Job(sp.mix(pipes | {"www": web}), 2, 6, job.state())


def test_rows_of_an_absent_source_are_not_made_up():
    (job := Job(sp.mix(sources(), [1, 1, 1]), 1, 6)).take(5)
    with pytest.raises(ValueError, match=r"lacks the source 'maths'.*weight 0"):
        Job(sp.mix(sources(None, NAMES[:2])), 1, 6, job.state()).pipes[0][0]


def is_sound(row):
    return row["id"] % 7 > 0


BLENDS = {
    "pack": lambda mixed: mixed.pack(16),
    "filter, pack": lambda mixed: mixed.filter(is_sound).pack(16),
    "pack, shuffle": lambda mixed: mixed.pack(16).shuffle(buffer_size=9),
    "shuffle, pack": lambda mixed: mixed.filter(bool).shuffle(buffer_size=9).pack(16),
}


@pytest.mark.parametrize("name", BLENDS)
def test_a_mix_of_documents_under_a_pack_changes_its_weights(name):
    packs, state = [], None
    for world_size, weights, steps in (
        (2, {"web": 1, "code": 1}, 4),
        (3, {"web": 0, "code": 1, "maths": 5}, 10),
        (2, {"web": 3, "code": 1, "maths": 1}, None),
    ):
        mixed = sp.mix(sources(None, list(weights)), weights, max_epochs=1)
        job = Job(BLENDS[name](mixed), world_size, 6, state, uneven="drop" if steps else "allow")
        new = job.rows(steps) if steps else [p for pipe in job.pipes for b in pipe for p in b]
        assert world_size == 2 or {name_of(token) for token in real(new[24:])} <= {"code", "maths"}
        packs, state = packs + new, steps and job.state()
    documents = [d for own in CORPORA.values() for d in own if "filter" not in name or is_sound(d)]
    assert sorted(real(packs)) == tokens_of(documents)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"weights": [1, 1], "by": "input_ids"}, "'1' must be run.*cache"),
        ({}, "size of its source '1'"),
        ({"weights": [1, 1], "max_epochs": {"0": 1}}, "'1' is streamed"),
        ({"weights": [1, 1], "max_epochs": {"x": 1}}, "names 'x'"),
        ({"weights": [1, 1], "max_epochs": -1}, "0 or more"),
        ({"weights": {0: [1, 1], "0": [1, 2]}}, "each once"),
    ],
)
def test_bad_arguments(options, words):
    web = sources()["web"]
    with pytest.raises((TypeError, ValueError), match=words):
        sp.mix([web, web.filter(bool)], **options)
