"""`load`: paths and URLs in a column."""

import pytest
import torch
from PIL import Image

import shardpipe as sp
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
