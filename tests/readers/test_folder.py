"""`read_folder`: which files make a row, and what joins them."""

import json

import fsspec
import pytest
from PIL import Image

import shardpipe as sp


def make(root, *names):
    """Each file holds its own name."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)
    return root


def shown(pipe):
    """Without paths and absent columns."""
    return [
        {k: v.decode() if isinstance(v, bytes) else v for k, v in row.items() if v is not None}
        for row in pipe.map(lambda row: row | {"path": None})
    ]


def test_classes_are_numbered_as_sorted_text(tmp_path):
    make(tmp_path, "9/a.jpg", "10/deep/b.PNG", "Z/c.wav", "a/d.mp4", ".git/e.jpg", "README.md")
    (tmp_path / "B").mkdir()
    assert shown(pipe := sp.read_folder(tmp_path)) == [
        {"image": "9/a.jpg", "label": 1, "label_name": "9"},
        {"image": "10/deep/b.PNG", "label": 0, "label_name": "10"},
        {"audio": "Z/c.wav", "label": 3, "label_name": "Z"},
        {"video": "a/d.mp4", "label": 4, "label_name": "a"},
    ]
    assert pipe[2]["path"] == str(tmp_path / "Z/c.wav")
    assert shown(sp.read_folder(tmp_path / "10", columns=["label"])) == [{"label": 0}]
    assert shown(sp.read_folder(tmp_path / "9")) == [{"image": "9/a.jpg"}]


@pytest.mark.parametrize("name", ["b.aac", "b.sph"])
def test_all_that_read_takes_for_sound_is_a_row(tmp_path, name):
    make(tmp_path, "a.wav", name)
    assert shown(sp.read_folder(tmp_path)) == [{"audio": "a.wav"}, {"audio": name}]


@pytest.mark.parametrize(
    ("names", "rows"),
    [
        (
            "a.jpg a.txt a.json b.jpg b.jpg.txt lone.txt",
            [
                {"image": "a.jpg", "txt": "a.txt", "json": "a.json"},
                {"image": "b.jpg", "txt": "b.jpg.txt"},
            ],
        ),
        (
            "a.jpg a.mask.png a.1.jpg a.1.txt x.y.jpg",
            [
                {"image": "a.1.jpg", "txt": "a.1.txt"},
                {"image": "a.jpg", "mask.png": "a.mask.png"},
                {"image": "x.y.jpg"},
            ],
        ),
        ("a.png a.jpg a.wav", [{"audio": "a.wav", "image": "a.jpg", "png": "a.png"}]),
        (
            "a.jpg a.png b.jpg c.JPG c.jpg",
            [{"image": n} for n in ("a.jpg", "a.png", "b.jpg", "c.JPG", "c.jpg")],
        ),
    ],
)
def test_files_of_one_stem_make_one_row_and_no_media_is_lost(tmp_path, names, rows):
    assert shown(sp.read_folder(make(tmp_path, *names.split()))) == rows


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_metadata_is_joined_by_file_name(tmp_path, suffix):
    make(tmp_path, "a.jpg", "sub/b.jpg", "sub/c.jpg")
    records = [{"file_name": "./sub/b.jpg", "text": "é", "label": 7}]
    records.append({"file_name": "a.jpg", "text": "x", "label": 8})
    sp.from_sequence(records).write(tmp_path / f"metadata.{suffix}")
    assert shown(sp.read_folder(tmp_path)) == [
        {"image": "a.jpg", "text": "x", "label": 8},
        {"image": "sub/b.jpg", "text": "é", "label": 7},
        {"image": "sub/c.jpg"},
    ]


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([{"file_name": "b.jpg"}], "row 0, names 'b.jpg', which is not in the folder"),
        ([{"file_name": "a.jpg"}] * 2, "row 1, names 'a.jpg', which has a row already.*load"),
        ([{"name": "a.jpg"}], "has no file_name"),
        ([{"file_name": "a.jpg", "image": 1}], "two columns named 'image'"),
    ],
)
def test_metadata_that_does_not_fit_is_refused(tmp_path, records, message):
    (make(tmp_path, "a.jpg") / "metadata.jsonl").write_text("\n".join(map(json.dumps, records)))
    with pytest.raises(ValueError, match=message):
        sp.read_folder(tmp_path)


def test_a_folder_of_splits_or_without_media_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match="no image, sound or video"):
        sp.read_folder(make(tmp_path, "a.txt"))
    with pytest.raises(ValueError, match="holds the splits"):
        sp.read_folder(make(tmp_path, "train/cat/a.jpg", "val/cat/b.jpg"))


def test_a_store_gives_the_same_rows_and_takes_the_same_state(tmp_path):
    make(tmp_path, *(f"{c}/{n}.jpg" for c in "ab" for n in range(9)), "a/3.txt", "b/0.txt")
    (tmp_path / "b/metadata.jsonl").write_text('{"file_name": "1.jpg", "n": 5}')
    fsspec.filesystem("memory").put(f"{tmp_path}/", url := f"memory://{tmp_path.name}/", True)
    local, remote = (sp.read_folder(path).shuffle() for path in (tmp_path, url))
    assert shown(remote) == shown(local) and len(local) == 18
    rows = iter(local)
    next(rows)
    remote.load_state_dict(local.state_dict())
    assert [row["image"] for row in remote] == [row["image"] for row in rows]


def test_a_damaged_or_lost_file_is_named(tmp_path):
    for name in "abd":
        Image.new("RGB", (5, 5)).save(tmp_path / f"{name}.bmp")
    pipe, rows = sp.read_folder(make(tmp_path, "c.jpg", "b.txt", "d.txt")), []
    with pytest.raises(ValueError, match=r"(?s)not an image.*c\.jpg"):
        list(pipe.decode())
    assert [row["txt"] for row in pipe.decode().skip_errors(1)] == [None, "b.txt", "d.txt"]
    (tmp_path / "d.txt").unlink()
    with pytest.raises(FileNotFoundError, match=r"d\.txt"):
        rows.extend(pipe.skip_errors(9))
    assert len(rows) == 3
