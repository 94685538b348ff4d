import pytest
import torch

import shardpipe as sp
from steering import Job, corpus, stored

DOCUMENTS = corpus(200, 40)
BAD = [d["id"] for d in DOCUMENTS[::9]]
BAD_TOKENS = torch.tensor([token for d in DOCUMENTS[::9] for token in d["input_ids"]])


@pytest.mark.parametrize("streamed", [False, True])
def test_a_batch_is_short_and_an_older_state_loads(streamed):
    def rows(*excluded):
        pipe = stored(DOCUMENTS).filter(bool) if streamed else stored(DOCUMENTS)
        for values in excluded:
            pipe = pipe.exclude(values, "id")
        return pipe.shuffle(buffer_size=50).header(192)

    (plain := Job(rows(), 2, 12, uneven="drop")).take(3)
    pipes = Job(rows(BAD[:5], torch.tensor(BAD[5:])), 3, 12, plain.state(), uneven="drop").pipes
    steps = plain.take()
    for rank, pipe in enumerate(pipes):
        assert list(pipe) == [[r for r in step[rank::3] if r["id"] not in BAD] for step in steps]


@pytest.mark.parametrize("method", ["concat", "best_fit"])
@pytest.mark.parametrize("kind", ["memory", "parquet", "stream", "origins"])
def test_a_pack_has_padding_there(tmp_path, method, kind):
    def packs(bad):
        rows = stored(DOCUMENTS, None if kind == "memory" else tmp_path / "a.parquet")
        if kind == "origins" and bad:
            rows = rows.with_origin()
            rows = rows.exclude([r["__origin__"] for r in rows if r["id"] in bad], "__origin__")
        elif bad:
            rows = rows.exclude(bad, "id")
        rows = rows.shuffle().filter(bool) if kind == "stream" else rows.shuffle()
        options = {"method": method, "overflow": "split", "shift": True, "keep": "id", "pad": 7}
        return sp.mix([rows.pack(16, **options)], [1], max_epochs=None if kind == "stream" else 2)

    (plain := Job(packs([]), 2, 6)).take(3)
    found = Job(packs(BAD), 3, 6, plain.state()).rows(40)
    assert any(not pack["segment_ids"].any() for pack in found)
    for pack, whole in zip(found, plain.rows(40), strict=True):
        blank = torch.isin(whole["input_ids"], BAD_TOKENS) | (whole["segment_ids"] == 0)
        for name, pad in ("input_ids", 7), ("labels", -100), ("position_ids", 0):
            assert torch.equal(pack[name], whole[name].masked_fill(blank, pad))
        numbers = whole["segment_ids"][~blank].unique(return_inverse=True)[1] + 1
        assert torch.equal(pack["segment_ids"][~blank], numbers)
        assert not pack["segment_ids"][blank].any()
        assert pack["id"] == [own for own in whole["id"] if own not in BAD]


def test_it_works_beside_skip_errors():
    rows = sp.arange(9).map(lambda n: {"id": n, "x": 1 / (n - 4)}).skip_errors(1)
    assert [row["id"] for row in rows.exclude([2, 5], "id")] == [0, 1, 3, 6, 7, 8]


def test_a_rank_is_never_left_a_step_short():
    rows = stored(DOCUMENTS).exclude(BAD, "id")
    with pytest.raises(ValueError, match=r"a step short.*advance"):
        Job(rows, 2, 2).take()
    with pytest.raises(IndexError, match="exclude leaves nothing"):
        rows[0]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda rows: rows.exclude("12", "id"), "a list of values"),
        (lambda rows: rows.exclude(["12"], "id"), "would match nothing"),
        (lambda rows: rows.exclude([1], "name"), "no column 'name'"),
        (lambda rows: rows.pack(8, keep="id").exclude([1], "id"), "before pack"),
        (lambda rows: rows.exclude([1], "id").map(dict).pack(8), "right before pack"),
        (lambda rows: rows.exclude([1], "id").filter(bool).shuffle(), "would move"),
    ],
)
def test_bad_use(make, words):
    with pytest.raises((TypeError, ValueError, KeyError), match=words):
        list(make(stored(DOCUMENTS)))
