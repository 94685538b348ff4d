"""`load`: paths and URLs in a column."""

from collections import Counter

import fsspec
import pytest
import torch
from PIL import Image

import shardpipe as sp
from shardpipe.storage import fetch
from webserver import serving

NAMES = [f"a b/{i}#.bin" for i in range(20)]


@pytest.fixture
def root(tmp_path):
    (tmp_path / "a b").mkdir()
    for name in NAMES:
        (tmp_path / name).write_text(name)
    return tmp_path


def rows_of(paths):
    return sp.from_sequence([{"path": path} for path in paths])


def test_paths_start_at_the_root_or_the_working_folder(root, monkeypatch):
    expected = [{"path": name, "data": name.encode()} for name in NAMES]
    pipe = rows_of(NAMES).load("path", "data", root=root)
    assert list(pipe) == expected and pipe[7] == expected[7]
    assert list(pipe.prefetch(processes=1)) == expected
    monkeypatch.chdir(root)
    pipe = rows_of([NAMES[0], root / NAMES[1], None, NAMES[2:4]]).load("path")
    monkeypatch.chdir("/")
    data = [row["data"] for row in expected]
    assert [row["path"] for row in pipe] == [data[0], data[1], None, data[2:4]]
    assert list(sp.from_sequence(NAMES).load(None, root=root)) == data


@pytest.mark.parametrize("remote", [False, True])
def test_a_cache_does_again_only_the_lists_whose_files_have_changed(
    tmp_path, s3_endpoint, monkeypatch, remote
):
    monkeypatch.setattr(fetch, "_WORTH_LISTING", 3)
    options = {"endpoint_url": s3_endpoint, "key": "k", "secret": "s"} if remote else {}
    system, root = fsspec.url_to_fs(url := "s3://loaded" if remote else str(tmp_path), **options)
    for name, count in ("a", 1), ("b", 3):
        system.makedirs(f"{root}/{name}", exist_ok=True)
        system.pipe({f"{root}/{name}/{n}": b"old" for n in range(count)})
        (tmp_path / f"{name}.txt").write_text("".join(f"{name}/{n}\n" for n in range(count + 1)))
    calls = []

    def cached():
        calls.clear()
        rows = sp.read_text(tmp_path / "*.txt").load("text", root=url, storage_options=options)
        rows = rows.map(lambda row: calls.append(row) or row["text"]).skip_errors(2)
        return Counter(rows.cache(tmp_path / "cache", "v1"))

    assert cached() == cached() == {b"old": 4} and not calls
    system.pipe(f"{root}/b/2", b"new")
    assert cached() == {b"old": 3, b"new": 1} and len(calls) == 3
    system.pipe(f"{root}/a/1", b"new")
    assert cached() == Counter(sp.read_cache(tmp_path / "cache")) == {b"old": 3, b"new": 2}


def test_a_cache_follows_paths_that_a_function_makes(root):
    def cached():
        rows = sp.arange(2).map(lambda n: {"a": NAMES[n], "b": [root / NAMES[n + 2]]}).shuffle()
        rows = rows.load("a", root=root).decode().load("b").cache(root / "cache", "v1")
        return {data for row in rows for data in (row["a"], *row["b"])}

    for name in NAMES[1:3]:
        assert name.encode() in cached()
        (root / name).write_text(f"new {name}")
        assert f"new {name}".encode() in cached()


def test_a_url_costs_one_request(root):
    with serving(root, 0) as server:
        pipe = rows_of(NAMES).load("path", root=server.url)
        assert [row["path"].decode() for row in pipe] == NAMES
        assert server.take_counts()[0] == len(NAMES)
        pipe = rows_of([f"{server.url}/gone?token=secret", root / NAMES[0]]).load("path")
        with pytest.raises(FileNotFoundError, match="/gone") as caught:
            list(pipe)
        assert "secret" not in str(caught.value)
        assert list(pipe.skip_errors(1)) == [{"path": NAMES[0].encode()}]


def test_a_bad_path_is_a_bad_row(root):
    pipe = rows_of([NAMES[0], "gone", "a b", "", NAMES[1]]).load("path", root=root)
    with pytest.raises(FileNotFoundError, match=r"(?s)gone; .* starts at root=.*row 1"):
        list(pipe)
    assert [row["path"].decode() for row in pipe.skip_errors(3)] == NAMES[:2]
    with pytest.raises(FileNotFoundError, match="is no folder"):
        rows_of(NAMES).load("path", root=root / "typo")


def test_decode_knows_a_loaded_image_under_any_name(tmp_path):
    Image.new("RGB", (3, 2), (1, 2, 3)).save(tmp_path / "a.bmp")
    (tmp_path / "empty.jpg").touch()
    rows = rows_of(["a.bmp", {"bytes": None, "path": "a.bmp"}, "empty.jpg"])
    pipe = rows.load("path", "x", root=tmp_path).map(lambda row: {"x": row["x"]}).decode()
    for row in pipe[0], pipe[1]:
        assert torch.equal(row["x"], torch.tensor([1, 2, 3]).byte().expand(2, 3, 3))
    with pytest.raises(ValueError, match="not an image"):
        pipe[2]


def test_load_changes_no_later_draw(root):
    def draw(path, rng):
        return rng.random()

    def draws(pipe):
        return [row["x"] for row in pipe.random_map(draw, input_col="path", output_col="x")]

    assert draws(rows_of(NAMES).load("path", "data", root=root)) == draws(rows_of(NAMES))
