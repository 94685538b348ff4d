"""The column that `sample`, `window(by=)` and `batch(by=)` read before a pass."""

import pickle

import numpy as np
import pytest

import shardpipe as sp


def rows():
    return sp.from_sequence([{"id": i, "w": float(i == 9), "b": i // 4} for i in range(12)])


def refuse_two(row):
    if row["id"] == 2:
        raise ValueError("bad row")
    return row


def buckets(pipe, by):
    return [[row["id"] for row in batch] for batch in pipe.batch(4, by=by)]


@pytest.mark.parametrize("later", [lambda p: p.map(dict), lambda p: p[:12]], ids=["map", "slice"])
def test_rows_that_are_left_out_move_no_value_to_another_row(later):
    excluded = later(rows().exclude([2], "id"))
    assert [row["id"] for row in excluded.sample("w", 3)] == [9, 9, 9]
    starts = [window["id"].tolist() for window in excluded.window(2, 2, by="b")]
    assert starts == [[0, 1], [4, 5], [6, 7], [8, 9], [10, 11]]
    skipped = later(rows().map(refuse_two).skip_errors(1))
    for pipe in excluded, skipped:
        assert buckets(pipe, "b") == [[0, 1, 3], [4, 5, 6, 7], [8, 9, 10, 11]]
    with pytest.raises(ValueError, match=r"(?s)bad row.*on row 2"):
        skipped.sample("w")


def test_a_column_may_come_from_origins(tmp_path):
    files = sp.read(rows().write(tmp_path / "a.jsonl", rows_per_file=3)).with_origin()
    expected = np.arange(12).reshape(4, 3).tolist()
    assert buckets(files, "__origin__.file") == expected
    named = files.map(lambda origin: origin["file"], "__origin__", "file")
    assert [window["id"].tolist() for window in named.window(3, by="file")] == expected


def test_a_function_sees_tokens_as_wide_as_in_a_pass(tmp_path):
    np.array([40000, 40000, 1, 1], np.uint16).tofile(tmp_path / "a.bin")
    tokens = sp.read_tokens(tmp_path / "a.bin", 2)
    pipe = tokens.map(lambda ids: int(ids[0] + ids[1] > 70000), "input_ids", "w").sample("w", 2)
    assert [row["input_ids"].tolist() for row in pipe] == [[40000, 40000]] * 2


def test_a_pickled_pipe_has_the_same_buckets():
    pipe = rows().batch(4, by="b")
    assert list(pickle.loads(pickle.dumps(pipe))) == list(pipe)
