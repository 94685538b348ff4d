"""`from_source`, and each optional hook of a `Source`."""

import os
import pickle
import shutil
import threading
import time
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
import torch

import shardpipe as sp
from jobs.parts import drain, loader
from reference import assert_resumes, saved
from shardpipe.testing import check_source


class Numbers:
    def __init__(self, size=60, **hooks):
        self.size, self.asked = size, []
        vars(self).update(hooks)

    def __len__(self):
        return self.size

    def read(self, rows):
        self.asked.append(rows.tolist())
        return {"id": rows}


def ids(rows):
    return [row["id"] for row in rows]


def reading(read, size=60, **hooks):
    return Numbers(size, read=read, **hooks)


def test_columns_of_every_kind():
    def read(rows):
        return {
            "number": rows.astype(">i2"),
            "array": np.stack([rows, -rows], 1),
            "tensor": torch.from_numpy(rows).bfloat16()[:, None],
            "list": [f"row {row}" for row in rows],
            "arrow": pa.chunked_array([[[row] * row or None for row in rows]], pa.list_(pa.int8())),
        }

    pipe = sp.from_source(reading(read, 3))
    row = pipe[2]
    assert (row["number"], row["array"].tolist(), row["list"]) == (2, [2, -2], "row 2")
    assert row["tensor"].dtype == torch.bfloat16 and row["arrow"].dtype == torch.int8
    assert pipe[0]["arrow"] is None
    assert pipe[1:].batch(2).collate(ragged="pad")[0]["number"].dtype == torch.int16


@pytest.mark.parametrize("groups", [None, [0, 7, 7, 20, 23]])
def test_ranks_share_one_order_and_resume(groups):
    def make(rank=0, ranks=1):
        rows = sp.from_source(Numbers(23, row_groups=lambda: groups)).shuffle(lanes=2)
        return rows.sharding_filter(rank=rank, world_size=ranks).batch(global_size=6)

    first, second, _ = assert_resumes(make, ids)
    assert first != second and sorted(np.concatenate(first)) == list(range(23))
    steps = zip(*(make(rank, 3) for rank in range(3)), strict=True)
    assert [sorted(id for own in step for id in ids(own)) for step in steps][:2] == [
        sorted(batch) for batch in first[:2]
    ]


def test_a_rank_reads_only_its_rows():
    source = Numbers()
    rows = ids(sp.from_source(source).shuffle().sharding_filter(rank=1, world_size=4))
    assert np.concatenate(source.asked).tolist() == rows


def test_row_groups_are_read_whole_once_and_by_one_rank():
    seen = Counter()
    for rank in range(2):
        source = Numbers(200_000, row_groups=lambda: range(0, 200_001, 10_000))
        pipe = sp.from_source(source).shuffle(lanes=4).sharding_filter(rank=rank, world_size=2)
        got = torch.cat([batch["id"] for batch in pipe.batch(1000).collate()])
        assert len(got.unique()) == 100_000
        assert all(rows == list(range(rows[0], rows[0] + 10_000)) for rows in source.asked)
        seen.update(rows[0] for rows in source.asked)
    assert seen == dict.fromkeys(range(0, 200_000, 10_000), 1)


@pytest.mark.parametrize("arrow", [False, True])
def test_gathering_from_row_groups_changes_no_value(arrow):
    wide = np.arange(60 * 200, dtype=np.float32).reshape(60, 200)

    def read(rows):
        text = [None if row % 7 == 0 or row < 10 else str(row) for row in rows]
        columns = {"id": rows, "text": text, "wide": wide[rows]}
        return pa.table(columns | {"wide": list(wide[rows])}) if arrow else columns

    source = reading(read, row_groups=lambda: range(0, 61, 10))
    pipe = sp.from_source(source)
    for rows in pipe.shuffle(), pipe[10:].shuffle(), [pipe[41]]:
        for row in rows:
            id = row["id"]
            assert row["text"] == (None if id % 7 == 0 or id < 10 else str(id))
            assert torch.equal(row["wide"], torch.from_numpy(wide[id]))


def test_large_row_groups_get_fewer_lanes():
    source = Numbers(row_groups=lambda: range(61), row_group_bytes=2**29)
    assert "lanes(4)" in sp.from_source(source).shuffle().explain()


@pytest.mark.parametrize("groups", [None, [0, 10, 60]])
def test_a_bad_row_is_named_and_costs_no_other(groups):
    def read(rows):
        if 13 in rows:
            raise KeyError("unlucky")
        return {"id": rows}

    hooks = {"origin": lambda row: (f"part-{row // 10}", row % 10), "row_groups": lambda: groups}
    pipe, got = sp.from_source(reading(read, **hooks)), []
    with pytest.raises(KeyError, match="part-1, row 3"):
        got.extend(pipe)
    assert ids(got) == list(range(13))
    assert sorted(ids(pipe.shuffle().skip_errors(1))) == [n for n in range(60) if n != 13]
    assert pipe.with_origin()[25]["__origin__"]["file"] == "part-2"


class Lines:
    """One handle, which two reads at once would garble."""

    def __init__(self, path):
        self.path = path

    def __len__(self):
        return os.path.getsize(self.path) // 4

    def open(self):
        self.handle, self.pid = os.open(self.path, os.O_RDONLY), os.getpid()

    def line(self, row):
        os.lseek(self.handle, row * 4, 0)
        time.sleep(0)
        return int(os.read(self.handle, 4))

    def read(self, rows):
        return {"id": list(map(self.line, rows)), "own": [self.pid == os.getpid()] * len(rows)}


def test_each_process_opens_its_own_handles(tmp_path):
    (tmp_path / "a").write_text("".join(f"{n:3}\n" for n in range(200)))
    pipe = sp.from_source(source := Lines(tmp_path / "a"))
    expected = [{"id": n, "own": True} for n in range(200)]
    assert list(pipe) == list(pipe.prefetch(threads=4)) == drain(loader(pipe)) == expected
    assert not hasattr(source, "handle") and list(pickle.loads(pickle.dumps(pipe))) == expected


def test_a_nogil_source_is_read_by_several_threads():
    both = threading.Barrier(2, timeout=20)

    def read(rows):
        both.wait()
        return {"id": rows}

    source = reading(read, 2, cost="nogil", row_groups=lambda: [0, 1, 2])
    assert ids(sp.from_source(source)) == [0, 1]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"fingerprint": lambda: "v1"}, {"fingerprint": lambda: "v2"}),
        ({}, {"size": 61}),
        ({}, {"read": lambda rows: {"id": -rows}}),
        ({"row_groups": lambda: [0, 30, 60]}, {"row_groups": lambda: [0, 20, 60]}),
    ],
)
def test_a_state_of_other_data_is_refused(before, after):
    old, same, new = (sp.from_source(Numbers(**own)).shuffle() for own in (before, before, after))
    next(iter(old))
    same.load_state_dict(saved(old))
    assert len(list(same)) == 59
    with pytest.raises(ValueError, match="state"):
        new.load_state_dict(saved(old))


def test_version_names_a_cache(tmp_path):
    def cached(version, factor):
        hooks = {"fingerprint": lambda: "same", "version": lambda: version}
        source = reading(lambda rows: {"id": rows * factor}, 3, **hooks)
        return ids(sp.from_source(source).cache(tmp_path, key="k"))

    assert [cached("a", 1), cached("a", 2), cached("b", 2)] == [[0, 1, 2], [0, 1, 2], [0, 2, 4]]


def test_files_give_origins_borders_and_checks(tmp_path):
    def make(folder):
        paths = [folder / "a.csv", folder / "b.csv"]
        return sp.from_source(Numbers(7, files=lambda: paths, file_offsets=lambda: [0, 3, 7]))

    (old := tmp_path / "old").mkdir()
    for name in "a.csv", "b.csv":
        (old / name).write_text(name)
    pipe = make(old)
    origin = pipe.with_origin()[4]["__origin__"]
    assert (origin["file"], origin["row"]) == (str(old / "b.csv"), 1)
    assert [row["id"].tolist() for row in pipe.window(3)] == [[0, 1, 2], [3, 4, 5], [4, 5, 6]]
    with pytest.raises(FileExistsError, match="input"):
        pipe.write(old / "a.csv", overwrite=True)
    next(iter(pipe))
    moved = make(shutil.copytree(old, tmp_path / "new"))
    moved.load_state_dict(saved(pipe))
    assert ids(moved) == [1, 2, 3, 4, 5, 6]
    (old / "b.csv").write_text("other")
    with pytest.raises(OSError, match=r"b\.csv has changed"):
        list(pipe.skip_errors(9))


def test_select_spares_a_scan_the_other_columns():
    asked = []

    def read(rows):
        asked.extend(rows.tolist())
        return {"id": rows, "weight": rows == 7}

    weights = reading(lambda rows: {"weight": rows == 7})
    pipe = sp.from_source(reading(read, select=lambda columns: weights)).sample("weight", 3)
    assert ids(pipe) == [7, 7, 7] and len(asked) < 10


def documents(rows):
    return {"input_ids": [np.full(row % 5 + 1, row) for row in rows]}


def test_lengths_spare_a_pack_its_scan():
    asked = []

    def read(rows):
        asked.extend(rows.tolist())
        return documents(rows)

    pipe = sp.from_source(reading(read, lengths=lambda column: np.arange(60) % 5 + 1)).pack(9)
    assert len(pipe) == 20 and len(asked) < 10
    tokens = torch.cat([row["input_ids"] for row in pipe])
    assert tokens.tolist() == np.concatenate(documents(range(60))["input_ids"]).tolist()
    wrong = sp.from_source(reading(documents, lengths=lambda column: [2] * 60))
    with pytest.raises(TypeError, match=r"lengths must return 1 for row 0"):
        list(wrong.pack(9))


SCENES = np.arange(5 * 6 * 8).reshape(5, 6, 8)


def scenes(rows, region=()):
    image = SCENES[(rows, *region)]
    return {"id": rows, "image": image, "mask": image % 2}


@pytest.mark.parametrize(
    "cut",
    [lambda p: p.tile((3, 4)), lambda p: p.window(2).tile((None, 3, 4), None, ["image", "mask"])],
)
def test_tiles_read_only_their_regions(cut):
    values = []

    def counted(rows, region=()):
        values.append((found := scenes(rows, region))["image"].size)
        return found

    got = list(cut(sp.from_source(reading(counted, 5, read_region=counted))).shuffle())
    expected = list(cut(sp.from_arrays(**scenes(np.arange(5))).rearrange("h w -> h w")).shuffle())
    torch.testing.assert_close(got, expected)
    used = sum(row["image"].numel() for row in got)
    assert used <= sum(values) < 2 * used


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (Numbers, "takes an instance"),
        ([1, 2], "from_sequence"),
        (Numbers(cost="gpu"), "cost must be"),
        (Numbers(fingerprint=lambda: 5), "fingerprint must return some text"),
        (Numbers(row_groups=lambda: [10, 50]), "rising offsets from 0 to 60"),
        (Numbers(files=lambda: "ab", file_offsets=lambda: [0, 60]), "one offset more"),
        (reading(lambda rows: list(rows)), "a dict of columns"),
        (reading(lambda rows: {"x": 5}), "a list in column 'x'"),
        (reading(lambda rows: {"x": rows[1:]}), "for each of the"),
        (reading(lambda rows: pa.table({"x": rows[1:]})), "rows asked for"),
    ],
)
def test_a_wrong_answer_is_refused_and_never_skipped(source, words):
    with pytest.raises((TypeError, ValueError), match=words):
        list(sp.from_source(source).skip_errors(100))


def test_check_source_accepts_good_sources(tmp_path):
    (tmp_path / "a").write_text("".join(f"{n:3}\n" for n in range(200)))
    check_source(Lines(tmp_path / "a"))
    check_source(reading(scenes, 5, read_region=scenes, cost="nogil", row_groups=lambda: [0, 2, 5]))


def reusing():
    memory = np.zeros((1, 2))

    def read(rows):
        memory[:] = rows[0]
        return {"x": memory if len(rows) == 1 else rows[:, None] * np.ones(2)}

    return reading(read)


def sharing():
    kept = [torch.tensor([n + 1]) for n in range(60)]
    return reading(lambda rows: {"x": [kept[row] for row in rows]})


def racing():
    def read(rows):
        source.rows = rows
        time.sleep(0.001)
        return {"id": source.rows}

    return (source := reading(read, cost="nogil"))


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (reading(lambda rows: {"x": np.random.rand(len(rows))}), "second read"),
        (reading(lambda rows: {"x": rows - rows[0]}), "read together"),
        (reading(lambda rows: {"x": np.sort(rows)}), "order asked for"),
        (reading(lambda rows: {"x": list(dict.fromkeys(rows))}), "fails on the rows"),
        (reusing(), "writes to a result"),
        (sharing(), "memory that it keeps"),
        (Numbers(lock=threading.Lock()), r"open\(\)"),
        (Numbers(fingerprint=lambda: os.urandom(8).hex()), "asked again"),
        (racing(), "threads"),
        (Numbers(origin=lambda row: "a.txt"), "origin must return"),
        (reading(documents, lengths=lambda column: [1] * 60), "lengths must return"),
        (reading(scenes, 5, read_region=lambda rows, region: scenes(rows)), "read_region"),
        (reading(scenes, 5, select=lambda columns: reading(scenes, 5)), "select"),
    ],
)
def test_check_source_names_the_broken_rule(source, words):
    with pytest.raises(AssertionError, match=words):
        check_source(source)
