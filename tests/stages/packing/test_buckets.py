"""`batch(by=)`: pure batches, each row once, equal steps, and a resume on other ranks."""

import io
import itertools
import json

import pytest
from PIL import Image

import shardpipe as sp
from shardpipe.stages.packing import buckets
from shardpipe.vision import RandomHorizontalFlip

COUNT = 103


def bucket_of(number):
    return "rare" if number == 7 else number * number % 5


@pytest.fixture(params=["stored", "computed", "parquet", "groups"])
def build(request, tmp_path, monkeypatch):
    rows = sp.from_sequence([{"id": i, "b": str(bucket_of(i))} for i in range(COUNT)])
    if request.param == "parquet":
        rows = sp.read(rows.write(tmp_path / "a.parquet", rows_per_group=20))
    if request.param in ("parquet", "groups"):
        monkeypatch.setattr(buckets, "_GROUP", 40)
        monkeypatch.setattr(buckets, "_LEAST", 30)

    def build(rank=0, world_size=1, **options):
        pipe = rows.shuffle().sharding_filter(rank=rank, world_size=world_size)
        pipe = pipe.map(bucket_of, "id", "b") if request.param == "computed" else pipe
        return pipe.random_map(lambda _, rng: rng.random(), input_col="id", output_col="x").batch(
            4, by="b", **options
        )

    return build


def ids(batches):
    return [[row["id"] for row in batch] for batch in batches]


def flat(*ranks):
    return sorted(number for batches in ranks for batch in batches for number in batch)


@pytest.mark.parametrize("world_size", [1, 3, 7])
def test_each_row_comes_once_among_its_like_in_equal_steps(build, world_size):
    pipes = [build(rank, world_size) for rank in range(world_size)]
    draws = {row["id"]: row["x"] for batch in build() for row in batch}
    assert all(draws[row["id"]] == row["x"] for row in pipes[-1][0])
    first, second = ([ids(pipe) for pipe in pipes] for _ in range(2))
    for ranks in first, second:
        assert flat(*ranks) == list(range(COUNT)) and {*map(len, ranks)} == {len(pipes[0])}
        batches = list(itertools.chain(*ranks))
        assert all(len({*map(bucket_of, batch)}) == 1 for batch in batches)
        assert max(map(len, batches)) == 4 and len(batches) < COUNT / 4 + 10 + world_size
    assert sum(batch in second[0] for batch in first[0] if batch[1:]) <= 1


def test_drop_last_leaves_only_full_steps(build):
    ranks = [ids(build(rank, 3, drop_last=True)) for rank in range(3)]
    assert {len(batch) for own in ranks for batch in own} == {4} and len({*map(len, ranks)}) == 1
    assert 70 < len(flat(*ranks)) == len(set(flat(*ranks)))


@pytest.mark.parametrize("drop_last", [False, True])
def test_a_state_resumes_on_other_ranks(build, drop_last):
    old = [build(rank, 2, drop_last=drop_last) for rank in range(2)]
    passes = list(map(iter, old))
    heads = [ids(itertools.islice(own, 5)) for own in passes]
    new = [build(rank, 3, drop_last=drop_last) for rank in range(3)]
    for pipe in new:
        pipe.load_state_dict(json.loads(json.dumps(old[0].state_dict())))
    tails = list(map(ids, new))
    assert len({*map(len, tails)}) == 1 and len(rows := flat(*heads, *tails)) == len(set(rows))
    assert len(rows) > 70 if drop_last else len(rows) == COUNT


def test_workers_give_the_same_batches(build):
    assert ids(build().loader(num_workers=2)) == ids(build())


def test_a_state_from_other_buckets_is_refused():
    def build(count):
        return sp.arange(40).map(lambda i: {"b": i % count}).batch(4, by="b")

    with pytest.raises(ValueError, match="buckets"):
        build(3).load_state_dict(build(2).state_dict())


def test_finding_the_buckets_decodes_no_image_and_passes_over_a_bad_row(tmp_path, caplog):
    def sample(i):
        Image.new("RGB", size := (8, 8 + i % 2)).save(file := io.BytesIO(), "JPEG")
        return {"jpg": file.getvalue() * (i != 3), "json": {"size": size} if i != 4 else b"{"}

    rows = sp.read_tar(sp.arange(20).map(sample).write(tmp_path / "a.tar")).shuffle().decode()
    flipped = rows.apply(RandomHorizontalFlip(), input_col="jpg")
    computed = flipped.map(lambda own: own["size"][1], "json", "height")
    for pipe in computed.batch(5, by="height"), flipped.batch(5, by="json.size"):
        assert len(pipe) == 5  # the row with no bucket is by itself
        assert sum(len(batch["jpg"]) for batch in pipe.collate().skip_errors(2)) == 18


def test_a_stream_is_sorted_a_window_at_a_time():
    def build():
        rows = sp.from_iterable({"id": i, "b": (i % 3, 1)} for i in range(5000))
        return rows.batch(7, by="b")

    batches = ids(build())
    assert flat(batches) == list(range(5000)) and len(batches) < 5000 / 7 + 9
    assert all(len({i % 3 for i in batch}) == 1 for batch in batches)
    head = ids(itertools.islice(running := iter(pipe := build()), 400))
    (resumed := build()).load_state_dict(pipe.state_dict())
    assert head + ids(resumed) == batches == head + ids(running)


def test_mistakes_are_named():
    rows, calls = sp.arange(99).map(lambda i: {"b": i % 2}), itertools.count()
    with pytest.raises(KeyError, match="no column 'c'"):
        list(rows.batch(4, by="c"))
    with pytest.raises(ZeroDivisionError, match="test_buckets"):
        len(rows.map(lambda row: 1 / 0).batch(4, by="b"))
    with pytest.raises(ValueError, match="has changed since it was first read"):
        list(rows.map(lambda _: next(calls) % 2, "b").batch(4, by="b"))
    with pytest.raises(TypeError, match="no global_size"):
        rows.batch(global_size=4, by="b")
