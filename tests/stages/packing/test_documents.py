"""`eos`, `keep`, truncated labels and long documents."""

import json

import numpy as np
import pytest

import shardpipe as sp
from steering import corpus, real, stored

DOCUMENTS, EOS = corpus(120, 20), 70_000


@pytest.fixture(params=["memory", "parquet", "jsonl", "stream"])
def documents(request, tmp_path):
    if request.param == "jsonl":
        (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, DOCUMENTS)))
        return sp.read(tmp_path)
    rows = stored(DOCUMENTS, tmp_path / "a.parquet" if request.param == "parquet" else None)
    return rows.map(dict) if request.param == "stream" else rows


@pytest.mark.parametrize("options", [{}, {"method": "best_fit", "overflow": "split"}])
def test_eos_is_as_if_it_were_stored_and_keep_names_each_segment(documents, options):
    ended = stored([d | {"input_ids": [*d["input_ids"], EOS]} for d in DOCUMENTS])
    packs = list(documents.pack(8, eos=EOS, keep="id", shift=True, **options))
    ids = [d["id"] for d in DOCUMENTS]
    if not options:
        for pack, plain in zip(packs, ended.pack(8, shift=True), strict=True):
            assert all(pack[name].tolist() == plain[name].tolist() for name in plain)
    assert sorted(real(packs)) == sorted(real(ended.pack(8)))
    for pack in packs:
        assert len(pack["id"]) == pack["segment_ids"].max()
        for token, segment in zip(real([pack]), pack["segment_ids"].tolist(), strict=False):
            assert token == EOS or pack["id"][segment - 1] == max(i for i in ids if i <= token)


def test_eos_in_other_columns_narrow_types_and_empty_documents():
    rows = [
        {"input_ids": np.uint8([1, 2]), "labels": [-100, 2], "weight": [0.5, 0.25]},
        {"input_ids": [], "labels": [], "weight": []},
        {"input_ids": [3, 4], "labels": [3, -100], "weight": [1.0, 2.0]},
    ]
    pack = stored(rows).pack(7, list(rows[0]), eos=EOS)[0]
    assert pack["input_ids"].tolist() == [1, 2, EOS, 3, 4, EOS, 0]
    assert pack["labels"].tolist() == [-100, 2, EOS, -100, -100, -100, -100]
    assert pack["weight"].tolist() == [0.5, 0.25, 0.25, 1, 2, 2, 0]


def test_a_document_must_fit_with_its_eos(documents):
    with pytest.raises(ValueError, match="20 tokens and its eos does not fit a pack of 20"):
        list(documents.pack(20, method="best_fit", eos=EOS))


def test_keep_refuses_what_it_cannot_list(documents):
    with pytest.raises(ValueError, match="scalar columns"):
        documents.pack(8, keep="input_ids")
    with pytest.raises(KeyError, match="no column 'name'"):
        next(iter(documents.pack(8, keep="name")))


@pytest.mark.parametrize("streamed", [False, True])
def test_truncation_that_leaves_no_label_is_counted(caplog, streamed):
    chats = [{"input_ids": [1] * 9, "labels": [-100] * n + [1] * (9 - n)} for n in range(10)]
    rows = stored(chats).map(dict) if streamed else stored(chats)
    pipe = rows.pack(6, ("input_ids", "labels"), method="best_fit", overflow="truncate")
    assert sum((pack["labels"] == -100).all() for pack in pipe) == 4  # one never had a label
    assert "truncated 3 documents to no label in this pass" in caplog.text
    assert streamed or "3 documents are truncated to no label" in pipe.explain()


@pytest.mark.parametrize("seed", [None, 0])
def test_a_map_runs_a_few_times_on_a_document_of_many_packs(tmp_path, seed):
    rows = [{"input_ids": list(range(1, n))} for n in (5, 20_000, 9)]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    calls = []

    def negated(tokens):
        calls.append(len(tokens))
        return [-token for token in tokens]

    mapped = sp.read(tmp_path).map(negated, "input_ids", "other", seed=seed)
    packs = list(mapped.pack(16, ("input_ids", "other")).with_origin())
    assert real(packs) == [token for row in rows for token in row["input_ids"]]
    assert all((pack["other"] == -pack["input_ids"]).all() for pack in packs)
    assert [pack["__origin__"]["row"] for pack in packs[1:-1]] == [1] * (len(packs) - 2)
    assert len(calls) < 10


def test_a_bad_document_of_many_packs_is_named_or_skipped():
    rows = stored([{"n": n, "input_ids": [n + 1] * 100} for n in (1, 0, 2)])
    mapped = rows.map(lambda n: 1 / n, "n")
    with pytest.raises(ZeroDivisionError, match=r"(?s)map\(.*row 1"):
        mapped.pack(10)[19]
    for pipe in mapped.skip_errors(10).pack(10), mapped.pack(10).skip_errors(10):
        assert real(pipe) == [2] * 100 + [3] * 100
