"""A state that loads into another pack length, and the shuffle that follows a pack."""

import random
from collections import Counter

import numpy as np
import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

import shardpipe as sp
from steering import Job, corpus, real, stored, tokens_of

DOCUMENTS, OTHERS = corpus(400, 30), corpus(60, 70, 10**4)


def segments(pack):
    """The plain meaning of a pack's positions and segments, where documents start at their ids."""
    starts, ids = {d["id"] for d in DOCUMENTS}, real([pack])
    fresh = [not i or t in starts or t != ids[i - 1] + 1 for i, t in enumerate(ids)]
    return np.cumsum(fresh).tolist()


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("lengths", [(8, 32, 5), (24, 7, 24)])
def test_another_length_goes_on_at_the_next_token(streamed, lengths):
    documents = stored(DOCUMENTS).shuffle()
    packs, state, rows = [], None, documents.map(dict) if streamed else documents
    for world_size, length in zip((2, 3, 1), lengths, strict=True):
        job = Job(rows.pack(length), world_size, 6, state, uneven="allow")
        packs += (new := job.rows(7 if world_size > 1 else None))
        assert {len(pack["input_ids"]) for pack in new} == {length}
        state = job.state()
    assert real(packs) == tokens_of(documents)
    assert all(pack["segment_ids"].all() for pack in packs[:-1])
    assert all(p["segment_ids"][: len(real([p]))].tolist() == segments(p) for p in packs)


SHAPES = {
    "plain": lambda rows, length: rows.pack(length),
    "documents shuffled": lambda rows, length: rows.shuffle().pack(length),
    "packs shuffled": lambda rows, length: rows.pack(length).shuffle(),
    "both": lambda rows, length: rows.shuffle().pack(length, keep="id").map(dict).shuffle(),
}


@pytest.mark.parametrize("lanes", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_under_a_mix_no_token_is_lost_or_repeated(tmp_path, shape, lanes):
    rng, packs, state = random.Random(shape), [], None
    rows = {"a": stored(DOCUMENTS, (lanes and tmp_path / "a.parquet") or None), "b": stored(OTHERS)}
    for world_size, length, steps in (
        (2, 16, 31),
        (3, 64, 4),
        (2, 64, 2),
        (3, 40, 9),
        (1, 128, None),
    ):
        sources = {name: SHAPES[shape](own, length) for name, own in rows.items()}
        mixed = sp.mix(sources, [rng.uniform(1, 2), 1], max_epochs={"a": 2, "b": 3})
        job = Job(mixed, world_size, 12, state)
        packs += job.rows(steps)
        counts, found = Counter(token >= 10**4 for token in real(packs)), job.agreed("consumed")
        assert [found["a"]["tokens"], found["b"]["tokens"]] == [counts[False], counts[True]]
        assert found["a"]["rows"] + found["b"]["rows"] == len(packs)
        state = job.state()
    wanted = dict.fromkeys(tokens_of(DOCUMENTS), 2) | dict.fromkeys(tokens_of(OTHERS), 3)
    assert Counter(real(packs)) == wanted
    assert [found["a"]["epochs"], found["b"]["epochs"]] == [2, 3]


def test_earlier_steps_keep_their_length_and_later_epochs_are_whole():
    def job(length, state=None):
        return Job(stored(DOCUMENTS).shuffle().pack(length).shuffle(), 1, 4, state)

    steps = (first := job(16)).take(9)
    steps += (second := job(64, first.state())).take(3)
    (pipe,) = job(64, second.state()).pipes
    assert [real(pipe[n]) for n in range(12)] == list(map(real, steps))
    assert list(map(real, pipe.seek(7)))[:5] == list(map(real, steps[7:]))
    assert sorted(token for batch in pipe for token in real(batch)) == tokens_of(DOCUMENTS)


def test_a_cycle_and_workers_go_on_at_another_length():
    def packs(length):
        return stored(DOCUMENTS).shuffle().pack(length).cycle(2).map(dict)

    done = (first := Job(packs(32), 2, 6)).rows(40)
    (pipe,) = Job(packs(100), 1, 6, first.state()).pipes
    done += [pack for batch in pipe.loader(num_workers=2) for pack in batch]
    assert real(done) == tokens_of(stored(DOCUMENTS).shuffle().cycle(2))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda rows, n: rows.pack(n, method="best_fit"), 'only method="concat"'),
        (lambda rows, n: rows.pack(n).header(50), "header"),
        (lambda rows, n: rows.pack(n).filter(bool), "streamed stage"),
        (lambda rows, n: rows.map(dict).pack(n).shuffle(buffer_size=9), "shuffle.*holds"),
        (lambda rows, n: sp.mix([rows.pack(n)]).shuffle(buffer_size=9), "later stage"),
        (lambda rows, n: sp.mix([rows.pack(n), rows.filter(bool)], [1, 1]), "streamed"),
    ],
)
def test_a_change_that_cannot_be_exact_is_refused(make, words):
    (job := Job(make(stored(DOCUMENTS), 32), 1, 2)).take(2)
    with pytest.raises(ValueError, match=f"{words}.*Resume with the length 32"):
        Job(make(stored(DOCUMENTS), 64), 1, 2, job.state())


def test_streams_after_the_split_change_ranks_and_length():
    def ranks(world_size, length, states=None):
        mixed = sp.mix([stored(DOCUMENTS), stored(OTHERS).shuffle()], max_epochs=1)
        for rank in range(world_size):
            rows = mixed.sharding_filter(rank=rank, world_size=world_size, uneven="allow")
            pipe = rows.pack(length).batch(2)
            if states:
                pipe.load_state_dict(states)
            yield pipe

    old = list(ranks(2, 16))
    packs = [pack for pipe in old for pack in next(iter(pipe))]
    for pipe in ranks(3, 50, [pipe.state_dict() for pipe in old]):
        packs += [pack for batch in pipe for pack in batch]
    assert sorted(real(packs)) == tokens_of(DOCUMENTS + OTHERS)


def test_a_workers_own_state_keeps_its_length():
    def loader(length):
        return StatefulDataLoader(stored(DOCUMENTS).map(dict).pack(length), None, num_workers=2)

    next(iter(first := loader(8)))
    (second := loader(16)).load_state_dict(first.state_dict())
    with pytest.raises(ValueError, match="worker's own"):
        next(iter(second))


def numbered(lanes, folder):
    """Enough documents for several windows of short packs."""
    tokens = torch.arange(1, 120_001).view(-1, 24)
    if not lanes:
        return sp.from_arrays(input_ids=tokens)
    return stored([{"input_ids": own} for own in tokens.tolist()], folder / "a.parquet", 50)


@pytest.mark.parametrize(("lanes", "shuffled"), [(False, False), (False, True), (True, True)])
def test_a_shuffle_of_many_packs_mixes_them_and_can_be_cut_anew(tmp_path, lanes, shuffled):
    def batches(length):
        rows = numbered(lanes, tmp_path)
        return (rows.shuffle() if shuffled else rows).pack(length).shuffle().batch(500).collate()

    first = batches(2)
    assert "window=" in first.explain()
    documents = (first[0]["input_ids"][:, 0] - 1) // 24
    assert len(documents.unique()) > 350 and documents.max() - documents.min() > 4000  # of 42 else
    steps = iter(first)
    tokens = [next(steps)["input_ids"].flatten() for _ in range(70)]
    assert first.consumed().popitem()[1]["tokens"] == 70_000
    (second := batches(6)).load_state_dict(first.state_dict())
    rest = list(second)
    tokens = torch.cat(tokens + [batch["input_ids"].flatten() for batch in rest])
    assert torch.equal(tokens[tokens > 0].sort().values, torch.arange(1, 120_001))
    unbroken = torch.cat([batch["segment_ids"].amax(1) for batch in rest]) <= 2
    assert unbroken.float().mean() > 0.8  # only the window that was open is in bits
