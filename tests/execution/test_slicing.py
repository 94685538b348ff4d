import io
import json
import tarfile
import weakref

import pytest
from PIL import Image

import shardpipe as sp
from shardpipe.core.protocols import Reading


@pytest.fixture
def reads(monkeypatch, tmp_path):
    """The positions of each slice that a reader is asked for."""
    monkeypatch.chdir(tmp_path)
    asked, apply = [], Reading.apply

    def noted(self, blocks, work):
        asked.append(work.at.positions.tolist())
        return apply(self, blocks, work)

    monkeypatch.setattr(Reading, "apply", noted)
    return asked


def shard(suffix, members):
    with tarfile.open("a.tar", "w") as tar:
        for key, data in enumerate(members):
            member = tarfile.TarInfo(f"{key}.{suffix}")
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return sp.read_tar("a.tar")


@pytest.mark.parametrize("suffix", ["tar", "txt", "jsonl"])
def test_slices_go_by_all_their_bytes_and_not_by_a_sample(suffix, reads):
    texts = ["x" * (40_000 if i % 10 == 0 else 1) for i in range(6000)]
    if suffix == "tar":
        shard("txt", map(str.encode, texts))
    else:
        with open(f"a.{suffix}", "w") as file:
            file.writelines(json.dumps(text) + "\n" for text in texts)
    assert len(list(sp.read(f"a.{suffix}"))) == len(texts)
    # The second slice has only the first row to go by.
    sizes = [sum(len(texts[i]) for i in rows) for rows in reads[2:]]
    most = (7 if suffix == "tar" else 5) * 2**20  # a tar's slices have 6 MB
    assert len(sizes) > 3 and all(size < most for size in sizes)
    assert len(reads) < 40


@pytest.mark.parametrize(
    ("side", "count", "most"), [(512, 380, 2**25 // (3 * 512**2)), (8, 9000, 2048)]
)
def test_decode_bounds_its_slices_and_cuts_them_evenly(side, count, most, reads):
    Image.new("RGB", (side, side)).save(file := io.BytesIO(), "JPEG")
    images = shard("jpg", [file.getvalue()] * count).decode(threads=2)
    assert sum(row["jpg"].shape == (side, side, 3) for row in images) == count
    sizes = list(map(len, reads[2:]))
    assert max(sizes) <= most
    assert 0.7 * most < min(sizes[-3:]) >= max(sizes[-3:]) - 1  # the first were cut by a guess


def test_a_slice_is_let_go_before_the_next_is_made():
    class Row:
        pass

    alive, most = weakref.WeakSet(), 0

    def make(_):
        nonlocal most
        alive.add(row := Row())
        most = max(most, len(alive))
        return row

    assert sum(1 for _ in sp.arange(2000).map(make)) == 2000
    assert most <= 64 + 1  # a slice of objects of unknown size, and the one that the loop holds
