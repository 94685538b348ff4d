"""read_jsonl and read_text."""

import bz2
import gzip
import json
import lzma
import math
import os
import sys
import tempfile
import tracemalloc
from importlib import import_module
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import shardpipe as sp
from reference import assert_resumes
from shardpipe.formats.records import lines
from shardpipe.storage import streams

zstd = import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
PACKERS = {".gz": gzip, ".zst": zstd, ".zstd": zstd, ".bz2": bz2, ".xz": lzma}


def numbered(numbers):
    return b"".join(b'{"id": %d}\n' % number for number in numbers)


def ids(rows):
    return [row["id"] for row in rows]


def read(reader, tmp_path, data, **options):
    (path := tmp_path / "data").write_bytes(data)
    return reader(path, **options)


def test_plain_files_shuffle_fully_and_resume(tmp_path):
    for name, numbers in {"1": range(3), "2": [], "10": range(3, 8)}.items():
        (tmp_path / f"{name}.jsonl").write_bytes(numbered(numbers))
    for name in "_SUCCESS", ".1.jsonl.crc", "1.jsonl.crc":
        (tmp_path / name).write_text("x")
    assert ids(sp.read_jsonl(tmp_path)) == list(range(8))
    assert ids(sp.read_jsonl(tmp_path).shuffle()) == list(sp.arange(8).shuffle())
    assert_resumes(lambda: sp.read_jsonl(tmp_path).shuffle().batch(3))


@pytest.mark.parametrize(
    ("data", "rows"),
    [
        (b"a\r\nb\r\nc", ["a", "b", "c"]),
        (b"\xef\xbb\xbfa\n\n b \n", ["a", "", " b "]),
        ("a\u2028b\x0c\rc\n".encode(), ["a\u2028b\x0c\rc"]),
        (b"", []),
        (b"\xef\xbb\xbf", []),
        (b"\n", [""]),
    ],
)
def test_text_has_every_line_without_its_end(tmp_path, data, rows):
    assert list(read(sp.read_text, tmp_path, data)) == [{"text": row} for row in rows]


@settings(max_examples=60, deadline=None)
@given(st.lists(st.text("ab ", max_size=20)), st.sampled_from(["\n", "\r\n"]), st.integers(4, 16))
def test_lines_are_found_across_the_chunks_of_a_scan(rows, end, chunk):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(lines, "_CHUNK_BYTES", chunk)
        pipe = read(sp.read_text, Path(folder), "".join(row + end for row in rows).encode())
        assert [row["text"] for row in pipe] == rows


def test_a_byte_order_mark_and_blank_lines_are_skipped(tmp_path):
    data = b'\xef\xbb\xbf{"a":1}\r\n\r\n \t\n\n  {"a":2} \n\xef\xbb\xbf{"a":3}\n '
    assert list(read(sp.read_jsonl, tmp_path, data)) == [{"a": 1}, {"a": 2}, {"a": 3}]


def test_values_stay_as_written(tmp_path):
    rows = [{"t": []}, {"t": [{"k": 1}], "n": "x"}, {"n": 2**64}, {"n": -(10**30)}, {"n": 1.0}]
    rows += [{"n": 2**53 + 1}, {"n": math.nan}, {"n": -math.inf}, {"s": "\ud800é"}, [None], "x"]
    paths = [tmp_path / f"{number}.jsonl" for number in range(len(rows))]
    for path, row in zip(paths, rows, strict=True):
        path.write_text(json.dumps(row))
    assert repr(list(sp.read_jsonl(paths))) == repr(rows)
    assert repr(list(sp.read_jsonl(paths[::-1]))) == repr(rows[::-1])


@pytest.mark.parametrize("workers", [0, 2])
def test_bad_json_is_named_with_its_line(tmp_path, workers):
    (tmp_path / "a.jsonl").write_bytes(numbered(range(3)))
    (tmp_path / "b.jsonl").write_bytes(b"\n" + numbered(range(3, 7)) + b'\n{"id": 7,,}\n\n{}')
    (tmp_path / "c.jsonl").write_bytes(numbered([8]))
    rows, message = [], r"bad JSON at column 10.*\n.*read_jsonl.*test_lines.*b\.jsonl, line 7"
    batches = iter(DataLoader(sp.read_jsonl(tmp_path), batch_size=None, num_workers=workers))
    with pytest.raises(ValueError, match=message):
        rows.extend(batches)
    assert ids(rows) == list(range(7))
    list(batches)  # lets the workers go


@pytest.mark.parametrize("line", [b'{"id": 1}{"id": 2}', b'{"id": "cut', b"[", b'"\xe9"'])
def test_a_line_must_be_one_whole_value(tmp_path, line):
    with pytest.raises(ValueError, match="data, line 2"):
        list(read(sp.read_jsonl, tmp_path, numbered([0]) + line))


def test_a_json_array_is_not_taken_for_one_row(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([{"id": 0}, {"id": 1}]))
    with pytest.raises(ValueError, match=r"a\.json is one JSON array"):
        sp.read_jsonl(tmp_path)


def test_other_encodings_are_refused_unless_stated(tmp_path):
    with pytest.raises(ValueError, match="data ends lines with CR alone"):
        read(sp.read_text, tmp_path, b"a\rb\r")
    with pytest.raises(ValueError, match="data is UTF-16"):
        read(sp.read_text, tmp_path, "a\nb\n".encode("utf-16"))
    rows = []
    with pytest.raises(UnicodeDecodeError, match=r"(?s)pass encoding=.*data, line 2"):
        rows.extend(read(sp.read_text, tmp_path, "a\né\n".encode("cp1252")))
    assert rows == [{"text": "a"}]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "cp1252", "gbk", "utf-8-sig"])
@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_a_stated_encoding(tmp_path, encoding, suffix):
    texts = [f"é{'à' * n}" for n in range(0, 900, 3)]
    files = {
        "a.txt": "\r\n".join(texts),
        "a.jsonl": "\n".join(json.dumps({"text": t}, ensure_ascii=False) for t in texts),
        "a.json": json.dumps([{"text": t} for t in texts], ensure_ascii=False),
    }
    for name, text in files.items():
        data = text.encode(encoding)
        (path := tmp_path / f"{name}{suffix}").write_bytes(gzip.compress(data) if suffix else data)
        pipe = sp.read(path, encoding=encoding, columns=["text"])
        assert [row["text"] for row in pipe] == texts
        assert sorted(row["text"] for row in pipe.shuffle()) == texts


def test_each_encoding_has_its_own_rows_and_errors(tmp_path):
    (path := tmp_path / "a.txt").write_bytes(b"\xe9\n")
    assert [sp.read_text(path, encoding=e)[0]["text"] for e in ("cp1252", "cp1251")] == ["é", "й"]
    with pytest.raises(ValueError, match=r"a\.txt: .*check encoding="):
        sp.read_text(path, encoding="ascii")


def test_columns_are_chosen_and_checked(tmp_path):
    data = b'{"a": 1, "b": 2}\n{"c": 3, "a": 4}\n'
    pipe = read(sp.read_jsonl, tmp_path, data, columns=["c", "a"])
    assert repr(list(pipe)) == repr([{"c": None, "a": 1}, {"c": 3, "a": 4}])
    with pytest.raises(ValueError, match=r"no column 'd'; it has \['a', 'b', 'c'\]"):
        read(sp.read_jsonl, tmp_path, data, columns=["a", "d"])
    with pytest.raises(ValueError, match="no column 'a'"):
        read(sp.read_text, tmp_path, data, columns=["a"])
    for columns in "a", [], ["a", "a"], [0]:
        with pytest.raises(ValueError, match="a list of different names"):
            read(sp.read_jsonl, tmp_path, data, columns=columns)


@pytest.mark.parametrize("name", ["a", 'a/"', "é"])
def test_columns_of_odd_lines_are_as_written(tmp_path, name):
    rows = [{name: 2**64, "b": 1}, {"b": math.nan}, {name: [math.inf]}, {name: "\ud800"}, [1]]
    data, found = "\n".join(map(json.dumps, rows)).encode(), []
    with pytest.raises(ValueError, match=r"(?s)needs an object.*line 5"):
        found.extend(read(sp.read_jsonl, tmp_path, data, columns=[name]))
    assert found == [{name: row.get(name)} for row in rows[:4]]


def test_a_small_column_of_long_lines_takes_little_memory(tmp_path):
    data = b"".join(b'{"id": %d, "text": "%s"}\n' % (i, b"x" * 2**19) for i in range(80))
    pipe, rows = read(sp.read_jsonl, tmp_path, data + b"{", columns=["id"]), []
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="line 81"):
            rows.extend(pipe)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert ids(rows) == list(range(80)) and peak < len(data) / 2


def test_line_ends_may_differ_within_a_file(tmp_path):
    data = b"0\n1\r\n2\n\n3\r\n4\n5\n6"
    pipe = read(sp.read_jsonl, tmp_path, data)
    for start in range(6):
        assert pipe[start:].batch(3)[0] == list(range(7))[start : start + 3]


@pytest.mark.parametrize("suffix", PACKERS)
def test_compressed_files_read_as_plain_ones_unless_damaged(tmp_path, suffix):
    pack = PACKERS[suffix].compress
    (tmp_path / "1.jsonl").write_bytes(numbered(range(5)))
    (tmp_path / f"2.jsonl{suffix}").write_bytes(pack(b""))
    data = pack(numbered(range(5, 50))) + pack(numbered(range(50, 99)))
    (path := tmp_path / f"3.jsonl{suffix}").write_bytes(data)
    assert ids(sp.read_jsonl(tmp_path)) == list(range(99))
    shuffled = ids(sp.read_jsonl(tmp_path).shuffle())
    assert shuffled != sorted(shuffled) == list(range(99))
    for bad in data[:-3], data[:20], b"", numbered(range(9)):
        path.write_bytes(bad)
        with pytest.raises(ValueError, match=rf"3\.jsonl\{suffix} is cut short, damaged or no"):
            sp.read_jsonl(tmp_path)


def test_compressed_files_resume(tmp_path):
    for part in range(3):
        data = gzip.compress(numbered(range(4 * part, 4 * part + 4)))
        (tmp_path / f"{part}.jsonl.gz").write_bytes(data)
    assert_resumes(lambda: sp.read_jsonl(tmp_path).shuffle().batch(5))


def test_a_file_beside_its_compressed_copy_is_not_read_twice(tmp_path):
    (tmp_path / "a.txt").write_bytes(b"a")
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(b"a"))
    with pytest.raises(ValueError, match="may hold the same rows"):
        sp.read_text(tmp_path)
    assert len(sp.read_text(tmp_path / "*.gz")) == 1


def test_sizes_past_the_limits_are_refused(tmp_path, monkeypatch):
    (path := tmp_path / "a.txt.zst").write_bytes(zstd.compress((b"a" * 2**16 + b"\n") * 64) * 1000)
    with pytest.raises(ValueError, match=f"zst grows more than {streams.MOST_GROWTH} times"):
        sp.read_text(path)
    monkeypatch.setattr(lines, "MOST_RECORD_BYTES", 2**20)
    with pytest.raises(ValueError, match=r"data has a line of over .* at byte 2"):
        read(sp.read_text, tmp_path, b"a\n" + b"b" * 2**21)


def test_a_changed_file_stops_the_old_pipe_and_is_indexed_anew(tmp_path):
    pipe, path = read(sp.read_text, tmp_path, b"a\nbcd"), tmp_path / "data"
    before = path.stat()
    path.chmod(0o600)
    assert len(list(pipe)) == 2
    path.write_bytes(b"a\nb\nc")
    os.utime(path, ns=(0, before.st_mtime_ns + 1))
    with pytest.raises(OSError, match="data has changed since the pipe was built"):
        list(pipe)
    assert [row["text"] for row in sp.read_text(path)] == ["a", "b", "c"]


@pytest.mark.parametrize("texts", [["a\n", "\nb\n"], ["a" * 2**16 + "\n", "\n", "\r\n\nb"]])
def test_a_later_file_may_start_with_an_empty_line(tmp_path, texts):
    for number, text in enumerate(texts):
        (tmp_path / f"{number}.txt").write_bytes(text.encode())
    assert [row["text"] for row in sp.read_text(tmp_path)] == "".join(texts).splitlines()


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
@pytest.mark.parametrize(
    "text",
    [
        json.dumps([{"id": 0}, {"id": 1}], indent=2),
        "\ufeff\n" + json.dumps({"id": [0]}, indent="\t").replace("\n", "\r\n"),
        '[{"id": 0},\n {"id": 1}]',
        "[\n]",
    ],
)
def test_indented_json_is_refused_when_the_pipe_is_built(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    with pytest.raises(ValueError, match=f"{name} is (indented JSON|one JSON array).*read_json"):
        sp.read_jsonl(tmp_path)


def test_a_first_line_that_is_cut_short_is_a_bad_row(tmp_path):
    pipe = read(sp.read_jsonl, tmp_path, b'{"id": 0,\n' + numbered([1, 2]))
    assert ids(pipe[1:]) == [1, 2]


def test_a_folder_of_a_column_needs_objects(tmp_path):
    (tmp_path / "y=1").mkdir()
    (tmp_path / "y=1/a.jsonl").write_text("{}\n[2]\n")
    with pytest.raises(ValueError, match=r"(?s)need an object.*line 2"):
        list(sp.read(tmp_path))


@pytest.mark.parametrize(
    ("suffix", "line"), [("txt", b"\n"), ("jsonl", b" \n"), ("csv", b"\r")], ids=str
)
def test_a_bomb_of_lines_is_refused(tmp_path, suffix, line):
    (tmp_path / f"a.{suffix}.zst").write_bytes(zstd.compress(line * 2**22) * 1000)
    with pytest.raises(ValueError, match=r"zst has over \d+ lines.* decompress it first"):
        sp.read(tmp_path)
