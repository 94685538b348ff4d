"""JSON Lines, CSV, arrays, tar and contact sheets."""

import csv
import datetime
import io
import json
import math
from decimal import Decimal

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import shardpipe as sp
from shardpipe.core.block import Objects
from shardpipe.core.blocks.typed import typed
from shardpipe.formats.records.jsonl_writer import to_json, to_lines


def written(rows, path, **options):
    (file,) = sp.from_sequence(rows).write(path, **options)
    return file


@pytest.mark.parametrize("suffix", ["jsonl", "jsonl.gz", "jsonl.zst", "NDJSON.xz"])
def test_json_lines_read_back_unchanged(tmp_path, suffix):
    rows = [{"a": 2**53 + 1}, {"a": None, "b": [2**64, math.nan, -math.inf]}, "\ud800é\n", 1.0]
    assert repr(list(sp.read_jsonl(written(rows, tmp_path / f"a.{suffix}")))) == repr(rows)


def test_json_encodings():
    value = {1: b"\xff", "t": torch.eye(2).bfloat16(), "d": datetime.date(2020, 1, 2), "n": (1,)}
    assert json.loads(to_json(value)) == {
        "1": {"base64": "/w=="},
        "t": [[1, 0], [0, 1]],
        "d": "2020-01-02",
        "n": [1],
    }
    assert to_json([Decimal("0.10"), np.float32("nan"), np.uint64(2**63)]) == (
        b"[0.10,NaN,9223372036854775808]"
    )
    with pytest.raises(TypeError, match="cannot hold a set"):
        to_json({"s": {1}})
    with pytest.raises(ValueError, match="same as text"):
        to_json({1: 0, "1": 0})


_NAMES = st.sampled_from(["a", "b", 'q"', "é", ""])
_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters()),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_NAMES, inner, max_size=2),
    max_leaves=6,
)


@settings(max_examples=150, deadline=None, database=None)
@given(st.lists(_JSON, min_size=1, max_size=3))
def test_columns_give_the_same_lines_as_rows(rows):
    lines = to_lines(typed(Objects(rows)))
    assert lines == b"".join(to_json(row) + b"\n" for row in rows)
    assert repr([json.loads(line) for line in lines.split(b"\n")[:-1]]) == repr(rows)


@pytest.mark.parametrize("suffix", ["csv", "tsv", "csv.gz"])
def test_csv_reads_back(tmp_path, suffix):
    rows = [
        {"n": -(2**53) - 1, "x": -0.1, "s": 'a,"b"\t\r\nc é', "code": "00123"},
        {"n": None, "x": 1e300, "s": "", "code": "7"},
    ]
    assert list(sp.read(written(rows, tmp_path / f"a.{suffix}", escape=False))) == rows
    escaped = sp.read(written(rows, tmp_path / f"b.{suffix}"))
    assert list(escaped) == rows


def test_csv_text_stays_text_in_a_spreadsheet(tmp_path):
    texts = ["00123", "1e5", "1" * 20, "1/2", "2024-01-05", "10%", "$5", "5 €", "(5)", " 1,000.5"]
    texts += ["TRUE", "false", "#N/A", "SEPT2", "1-Mar", "Friday, January 5, 2024", "3 PM", "'7"]
    prose = ["it's", "'tis", "May", "5 apples", "A1", "E5", "true story", "#1 fan", "", "..."]
    rows = [(value, [1, 2]) for value in texts + prose]
    with open(written(rows, tmp_path / "a.csv"), newline="") as file:
        header, *lines = csv.reader(file)
    cells, lists = zip(*lines, strict=True)
    assert (header, set(lists)) == (["0", "1"], {"[1,2]"})
    assert list(cells) == ["'" + text for text in texts] + prose
    assert [row["0"] for row in sp.read(tmp_path / "a.csv")] == texts + prose


def test_csv_holds_no_formula(tmp_path):
    texts = ["=1+1", "+1", "-1", "@x", "\t=1", "\r1", " =1", "'=1"]
    rows = [{"=name": value} for value in [*texts, "it's", -1, None, [b"a"]]]
    with open(written(rows, tmp_path / "a.csv"), newline="") as file:
        cells = [cell for (cell,) in csv.reader(file)]
    assert cells == ["'=name", *("'" + x for x in texts), "it's", "-1", "", '[{"base64":"YQ=="}]']
    assert list(sp.read(written(rows[:1], tmp_path / "b.csv", escape=False))) == rows[:1]


@pytest.mark.parametrize("rows_per_file", [None, 1])
def test_csv_loses_no_late_column(tmp_path, rows_per_file):
    with pytest.raises(ValueError, match=r"(?s)columns of its first row.*row 1"):
        sp.from_sequence([{"a": 1}, {"a": 1, "b": 2}]).write(tmp_path / "a.csv", rows_per_file)


def test_npy(tmp_path):
    x, y = torch.randn(100_000, 2, 3), torch.arange(100_000, dtype=torch.int32)
    pipe = sp.from_arrays(x=x, y=y)
    assert np.array_equal(np.load(*pipe.write(tmp_path / "x.npy", column="x")), x)
    both = sp.read(pipe.write(tmp_path / "both.npy", 40_000)).batch(100_000).collate()[0]
    torch.testing.assert_close(both, {"x": x, "y": y})
    for number, rows in enumerate([[[1, 2]], [np.array([1, 2])], [torch.tensor([1, 2])]]):
        assert np.load(written(rows, tmp_path / f"{number}.npy")).tolist() == [[1, 2]]


@pytest.mark.parametrize("bad", [[1], [1.5, 2.0], None, "ab", [2**64, 1], [1, None]], ids=repr)
def test_npy_refuses_what_it_would_change(tmp_path, bad):
    with pytest.raises((TypeError, ValueError), match=r"(?s)an array.*row 1"):
        written([[1, 2], bad], tmp_path / "a.npy")


def test_tokens(tmp_path):
    rows = [{"input_ids": ids} for ids in ([1, 2], [], torch.tensor([3]), np.array([65535]))]
    (window,) = sp.read_tokens(written(rows, tmp_path / "a.bin"), 4)
    assert window["input_ids"].tolist() == [1, 2, 3, 65535]
    with pytest.raises(ValueError, match='65536 does not fit uint16; pass dtype="uint32"'):
        written([[65536]], tmp_path / "b.bin")
    assert np.fromfile(written([[65536]], tmp_path / "b.bin", dtype="uint32"), "u4") == [65536]
    with pytest.raises(TypeError, match="integers"):
        written([[1.5]], tmp_path / "c.bin")
    with pytest.raises(ValueError, match="column="):
        written([{"a": [1], "b": [2]}], tmp_path / "c.bin")


@pytest.mark.parametrize("suffix", ["tar", "tar.gz"])
def test_tar(tmp_path, suffix):
    rows = [{"__key__": "v1.0/" + "é" * 200, "seg.png": b"\0", "txt": b""}]
    assert list(sp.read(written(rows, tmp_path / f"a.{suffix}"))) == rows
    rows = [{"cls": 3, "txt": "é", "note": "a", "x": torch.eye(2), "meta": {"k": 1}, "no": None}]
    (row,) = sp.read(written(rows, tmp_path / f"b.{suffix}")).decode()
    assert row.pop("x.npy").tolist() == [[1, 0], [0, 1]]
    assert row.pop("__key__") == "000000000"
    assert row == {"cls": 3, "txt": "é", "note.txt": "a", "meta.json": {"k": 1}}


@pytest.mark.parametrize("names", [["jpg", "JPG"], ["__KEY__"], ["a/b"]], ids=repr)
def test_tar_refuses_columns_that_read_back_otherwise(tmp_path, names):
    with pytest.raises(ValueError, match="differ in more than case"):
        written([dict.fromkeys(names, b"x")], tmp_path / "a.tar")


@pytest.mark.parametrize(
    "keys", [["a.b"], ["../a"], ["/a"], [""], ["a", "a"], ["__a__/b"]], ids=repr
)
def test_tar_refuses_keys_that_read_back_otherwise(tmp_path, keys):
    with pytest.raises(ValueError, match="__key__ must be"):
        written([{"__key__": key, "txt": "x"} for key in keys], tmp_path / "a.tar")


def test_contact_sheet(tmp_path):
    red = torch.tensor([255, 0, 0], dtype=torch.uint8).expand(8, 8, 3)
    green = torch.tensor([0.0, 1, 0]).reshape(3, 1, 1).expand(2, 3, 8, 8)  # a batch, channels first
    Image.new("RGB", (40, 40), "blue").save(blue := io.BytesIO(), "PNG")
    rows = [{"x": red, "y": 1}, {"x": green}, {"png": blue.getvalue()}]
    with Image.open(written(rows, tmp_path / "a.png", size=10)) as sheet:
        assert sheet.size == (22, 22)
        colours = [sheet.getpixel((x, y)) for y in (5, 17) for x in (5, 17)]
    assert colours == [(255, 0, 0), (0, 255, 0), (0, 255, 0), (0, 0, 255)]
    with pytest.raises(ValueError, match="no image"):
        written([{"ids": torch.ones(4, 16)}], tmp_path / "b.png")
