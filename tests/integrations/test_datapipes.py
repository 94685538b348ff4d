import csv
import gzip
import io
import json
import os
import random
import sys
import tarfile
import threading
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterDataPipe
from torch.utils.data.datapipes.iter import FileLister

import shardpipe as sp
from jobs import datapipes_programs as programs
from jobs.parts import python
from reference import assert_resumes

ORACLE = Path(sys.prefix, "datapipes")  # where scripts/test puts torchdata 0.9


def write_tar(path, mode="w"):
    with tarfile.open(path, mode) as archive:
        for name in "v1.0/0.cls", "v1.0/0.seg.txt", "README", "v1.0/1.cls":
            member = tarfile.TarInfo(name)
            member.size = len(name)
            archive.addfile(member, io.BytesIO(name.encode()))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "deep").mkdir()
    for name in "a.txt", "deep/b.txt":
        (tmp_path / name).write_bytes(f"title\n{name}\r\n\nlast é".encode())
    (tmp_path / "t.csv").write_text('x,y\n1,"a,\nb"\n2,c\n')
    (tmp_path / "v.json").write_text('{"k": [1, null]}')
    (tmp_path / "c.txt.gz").write_bytes(gzip.compress(b"one\ntwo\n"))
    with zipfile.ZipFile(tmp_path / "z.zip", "w") as archive:
        archive.writestr("d/", "")
        archive.writestr("d/m.txt", "member")
    write_tar(tmp_path / "s.tar.gz", "w:gz")
    return tmp_path


@pytest.mark.skipif(not ORACLE.exists(), reason="torchdata 0.9 is not installed beside the tests")
def test_programs_give_what_they_gave_in_torchdata(folder):
    env = {**os.environ, "PYTHONPATH": str(ORACLE)}
    theirs = json.loads(python("-W", "ignore", programs.__file__, folder, env=env))
    assert programs.outputs(sp.IterableWrapper, dict, folder) == theirs["outputs"]
    for name, wanted in theirs["parameters"].items():
        ours = programs.parameters(getattr(sp.Pipe, name), 1)
        assert set(wanted) <= set(ours), name
        assert name == "shuffle" or ours[: len(wanted)] == wanted, name
    page = (Path(__file__).parents[2] / "docs" / "guides" / "datapipes.md").read_text()
    renamed = [name for name in theirs["catalogue"] if not hasattr(sp.Pipe, name)]
    assert [name for name in renamed if f"`{name}`" not in page] == []


def opened(folder, mask, mode="t"):
    return sp.IterableWrapper([folder]).list_files(mask, recursive=True).open_files(mode)


def test_lines_resume_and_are_split_among_workers(folder):
    def make():
        return opened(folder, "*.txt").readlines(return_path=False)

    rows = assert_resumes(make)[0]
    assert sorted(DataLoader(make(), None, num_workers=2)) == sorted(rows) and len(rows) == 8


@pytest.mark.parametrize("mode", "tb")
def test_a_byte_order_mark_is_no_data_and_bad_bytes_are_an_error(tmp_path, mode):
    (tmp_path / "a.csv").write_bytes(b"\xef\xbb\xbfx\r\n1\r\n")
    assert list(opened(tmp_path, "a.csv", mode).parse_csv_as_dict()) == [{"x": "1"}]
    (tmp_path / "b.csv").write_bytes(b"x\ncaf\xe9\n")
    with pytest.raises(UnicodeDecodeError, match=r"b\.csv"):
        list(opened(tmp_path, "b.csv", mode).parse_csv())


def test_a_line_that_does_not_parse_is_named(tmp_path):
    (tmp_path / "a.csv").write_text('title\n1\n2\n"3"x\n4\n')
    rows = iter(opened(tmp_path, "a.csv").parse_csv(skip_lines=1, strict=True))
    assert [next(rows), next(rows)] == [["1"], ["2"]]
    with pytest.raises(csv.Error, match=r"a\.csv, at or after line 4"):
        next(rows)


@pytest.mark.parametrize("masks", ["", [], "*.txt", ["?.csv", "[ab].*"], "none"])
@pytest.mark.parametrize("recursive", [False, True])
def test_files_are_listed_as_torch_lists_them(folder, monkeypatch, masks, recursive):
    monkeypatch.chdir(folder)
    for abspath in False, True:
        roots, options = [".", "deep/", "a.txt"], {"recursive": recursive, "abspath": abspath}
        listed = sp.from_sequence(roots).list_files(masks, **options)
        assert list(listed) == list(FileLister(roots, masks, **options))
    with pytest.raises(FileNotFoundError, match="missing"):
        list(sp.from_sequence(["missing"]).list_files(masks))


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("start", [-2, 0, 3])
def test_a_numbered_row_keeps_its_place(tmp_path, streamed, start):
    (tmp_path / "a.txt").write_text("1\nx\n3\n")

    def numbers():
        rows = sp.read_text(tmp_path / "a.txt")
        return (rows.filter(bool) if streamed else rows).map(lambda row: int(row["text"]))

    rows = list(numbers().enumerate(start).with_origin().skip_errors(1))
    assert [row["value"] for row in rows] == [(start, 1), (start + 2 - streamed, 3)]
    file = str(tmp_path / "a.txt")
    assert [row["__origin__"] for row in rows] == [
        {"source": "read_text", "file": file, "row": row} for row in (0, 2)
    ]


def test_ranks_draw_apart_after_a_numbered_stream():
    shards = (sp.arange(8).sharding_filter(rank=r, world_size=2, uneven="allow") for r in (0, 1))
    pipes = (shard.flatmap(lambda x: [x]).enumerate() for shard in shards)
    assert len({x for pipe in pipes for x in pipe.random_map(lambda _, rng: rng.random())}) == 8


def test_a_fork_works_with_another_bit_generator_in_numpy():
    before = np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.PCG64(0))
    try:
        assert list(sp.arange(3).map(str, seed=0).fork(2)[0]) == ["0", "1", "2"]
    finally:
        np.random.set_bit_generator(before)


def test_a_tar_cut_between_members_is_an_error(tmp_path):
    write_tar(tmp_path / "s.tar")
    assert len(list(opened(tmp_path, "*.tar", "b").load_from_tar())) == 4
    os.truncate(tmp_path / "s.tar", 2048)
    with pytest.raises(tarfile.ReadError, match="cut short"):
        list(opened(tmp_path, "*.tar", "b").load_from_tar())


def test_webdataset_loses_no_repeated_member():
    rows = sp.from_iterable([("a.jpg", 1), ("a.txt", 2), ("a.jpg", 3)]).webdataset()
    assert list(rows) == [{"__key__": "a", ".jpg": 1, ".txt": 2}, {"__key__": "a", ".jpg": 3}]


def test_a_wrapped_list_is_not_changed():
    rows = [[1], [2]]
    assert list(sp.IterableWrapper(rows).map(list.pop)) == [1, 2] and rows == [[1], [2]]


def test_a_claimed_length_does_not_vouch_for_equal_steps():
    pipe = sp.arange(9).sharding_filter(rank=0, world_size=2).filter(bool).set_length(4)
    assert len(pipe) == 4
    with pytest.raises(ValueError, match="hangs a job"):
        list(pipe)


def test_fullsync_drops_only_what_batch_cannot_even():
    ranks = [sp.arange(7).sharding_filter(rank=rank, world_size=2) for rank in range(2)]
    assert [list(pipe.fullsync()) for pipe in ranks] == [[0, 2, 4], [1, 3, 5]]
    assert [list(pipe.batch(4).fullsync()) for pipe in ranks] == [[[0, 2, 4, 6]], [[1, 3, 5]]]


def test_pin_memory_keeps_the_values():
    (row,) = sp.from_sequence([{"x": (torch.ones(2), "s")}]).pin_memory()
    assert row["x"][0].tolist() == [1, 1] and row["x"][1] == "s"
    assert row["x"][0].is_pinned() == torch.accelerator.is_available()


def test_functional_takes_functions_and_datapipe_classes(monkeypatch):
    for name in "repeated", "shifted":
        monkeypatch.setattr(sp.Pipe, name, None, raising=False)  # so that it is removed afterwards
        delattr(sp.Pipe, name)

    @sp.functional("repeated")
    def repeated(rows, times=2):
        return (row for row in rows for _ in range(times))

    @sp.functional("shifted")
    class Shifted(IterDataPipe):
        def __init__(self, source, by):
            self.source, self.by = source, by

        def __iter__(self):
            return (row + self.by for row in self.source)

    assert list(sp.arange(2).repeated(times=3).shifted(5)) == [5, 5, 5, 6, 6, 6]
    with pytest.raises(ValueError, match="already has"):
        sp.functional("map")


class Noisy:
    def __init__(self, draw):
        self.draw = draw

    def __len__(self):
        return 9

    def __getitem__(self, row):
        return range(9)[row], float(self.draw())


@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: torch.rand(())])
@pytest.mark.parametrize(
    "split",
    [
        lambda draw: sp.from_sequence(Noisy(draw)).unzip(2),
        lambda draw: sp.from_iterable(Noisy(draw)).fork(2),
        lambda draw: sp.arange(9).filter(lambda _: draw() < 0.5).fork(2),
        lambda draw: sp.arange(9).demux(2, lambda _: int(draw() < 0.5)),
    ],
)
def test_branches_that_would_draw_apart_are_refused(split, draw):
    for pipe in split(draw):
        with pytest.raises(RuntimeError, match=r"draws random numbers.*seed=0"):
            list(pipe)


def test_branches_agree_on_seeded_draws_and_may_draw_afterwards():
    first, second = sp.arange(50).map(lambda _: (x := random.random(), x), seed=0).unzip(2)
    assert list(first) == list(second.map(lambda x: x + 0 * random.random()))


def test_a_draw_on_a_pools_thread_is_not_blamed_on_a_fork():
    asked, drawn = threading.Event(), threading.Event()

    def draw(row):
        if row:
            assert asked.wait(20)
            random.random()
            drawn.set()
        return row

    def wait(row):
        asked.set()
        assert drawn.wait(20)
        return row

    ahead = iter(sp.arange(9).map(draw).prefetch(threads=2))
    assert next(ahead) == 0
    assert list(sp.arange(9).map(wait).fork(2)[0]) == [0, *ahead]


def test_skip_errors_does_not_drop_the_rows_of_a_fork_that_draws():
    first, _ = sp.arange(9).map(lambda _: random.random()).fork(2)
    with pytest.raises(RuntimeError, match="draws random numbers"):
        list(first.skip_errors(100))
