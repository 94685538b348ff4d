"""Readers with `index=False`."""

import gzip
import io
import itertools
import json
import os
import pickle
import random
import tarfile
import threading
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from torch.utils.data import DataLoader

import shardpipe as sp
from reference import assert_resumes, leaves, saved
from shardpipe.formats.streamed import parquet, records
from shardpipe.formats.streamed.encoded import Encoded
from shardpipe.storage import remote, streams
from webserver import serving

SUFFIXES = ["jsonl", "jsonl.gz", "txt", "tar", "tar.gz", "parquet"]


@pytest.fixture(autouse=True)
def _short_runs(monkeypatch):
    monkeypatch.setattr(records, "_LINES_BYTES", 64)
    monkeypatch.setattr(records, "_RUN_BYTES", 5000)
    monkeypatch.setattr(parquet, "_RUN_BYTES", 300)
    monkeypatch.setattr(streams, "_FIRST_BYTES", 4000)


def tar_of(members):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as archive:
        for name, body in members:
            info = tarfile.TarInfo(name)
            info.size = len(body)
            archive.addfile(info, io.BytesIO(body))
    return data.getvalue()


def encode(suffix, ids):
    if suffix.endswith(".gz"):
        return gzip.compress(encode(suffix[:-3], ids))
    if suffix == "parquet":
        table = pa.table({"id": pa.array(ids, pa.int64()), "text": [f"t{i}" for i in ids]})
        pq.write_table(table, data := io.BytesIO(), row_group_size=4)
        return data.getvalue()
    if suffix == "tar":
        return tar_of((f"{i}.{field}", b"%d" % i) for i in ids for field in ("id", "txt"))
    return "".join(f"{i}\r\n" if suffix == "txt" else f'{{"id": {i}}}\n\n' for i in ids).encode()


def write(folder, suffix, sizes):
    """Files with so many rows each, numbered from 0."""
    for number, (start, stop) in enumerate(itertools.pairwise([0, *itertools.accumulate(sizes)])):
        (folder / f"{number}.{suffix}").write_bytes(encode(suffix, list(range(start, stop))))
    return folder


def number(row):
    return int(row["id"] if "id" in row else row["text"])


def shard(pipe, rank, world_size):
    return pipe.sharding_filter(rank=rank, world_size=world_size, uneven="allow")


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_the_rows_are_those_of_the_indexed_reader_and_nothing_is_cached(
    tmp_path, suffix, cache_folder
):
    write(tmp_path, suffix, [9, 0, 30, 1])
    with serving(tmp_path) as server:
        far = list(sp.read(f"{server.url}/{{0..3}}.{suffix}", index=False))
    rows = list(sp.read(tmp_path, index=False).with_origin())
    assert not cache_folder.exists()
    assert rows == list(sp.read(tmp_path).with_origin())
    assert far == list(sp.read(tmp_path))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_resume_goes_on_in_the_same_order(tmp_path, suffix):
    write(tmp_path, suffix, [11, 0, 7, 1, 5])
    pipe = sp.read(tmp_path, index=False)
    assert_resumes(lambda: pipe.shuffle(buffer_size=5, lanes=3).map(number).batch(2))


def test_a_shuffle_draws_on_many_files_in_a_new_order_each_epoch(tmp_path):
    pipe = sp.read(write(tmp_path, "jsonl", [20] * 40), index=False).map(number).shuffle()
    first, second = list(pipe), list(pipe)
    assert sorted(first) == sorted(second) == list(range(800))
    opened = [{row // 20 for row in epoch[:128]} for epoch in (first, second)]
    assert opened[0] != opened[1] and len(opened[0]) == 16


@pytest.mark.parametrize(("files", "ranks"), [(1, 3), (3, 8), (8, 3)])
def test_every_rank_gets_rows_and_each_row_one_rank(tmp_path, files, ranks):
    pipe = sp.read(write(tmp_path, "tar", [12] * files), index=False).shuffle().map(number)
    shares = [list(shard(pipe, rank, ranks)) for rank in range(ranks)]
    assert all(shares) and sorted(leaves(shares)) == list(range(12 * files))


@pytest.mark.parametrize(("files", "method"), [(1, "fork"), (7, "fork"), (3, "spawn")])
def test_workers_divide_a_ranks_files(tmp_path, files, method):
    pipe = sp.read(write(tmp_path, "jsonl", [10] * files), index=False).shuffle()
    rows = Counter(map(number, shard(pipe, 1, 2)))
    loader = DataLoader(shard(pipe, 1, 2), None, num_workers=2, multiprocessing_context=method)
    assert Counter(map(number, loader)) == rows


def test_a_loader_with_workers_resumes(tmp_path):
    def loader():
        pipe = sp.read(tmp_path, index=False).shuffle(buffer_size=6).map(number)
        return pipe.cycle().batch(3).loader(num_workers=2)

    write(tmp_path, "jsonl.gz", [10] * 5)
    batches = iter(old := loader())
    head = leaves(list(itertools.islice(batches, 5)))
    (new := loader()).load_state_dict(old.state_dict())
    assert list(itertools.islice(new, 20)) == list(itertools.islice(batches, 20))
    assert len(set(head)) == 15


def test_a_rank_asks_only_for_its_own_files(tmp_path):
    write(tmp_path, "jsonl", [5] * 40)
    with serving(tmp_path) as server:
        pipe = sp.read(f"{server.url}/{{0..39}}.jsonl", index=False).map(number)
        assert len(server.requests) <= 1
        server.requests.clear()
        rows = list(shard(pipe.filter(lambda row: True).shuffle(), 3, 8))
    assert len(rows) == 25
    assert {path for _, path, _ in server.requests} == {f"/{row // 5}.jsonl" for row in rows}


def test_a_rows_randomness_does_not_depend_on_the_ranks(tmp_path):
    pipe = sp.read(write(tmp_path, "txt", [6, 9]), index=False).shuffle()
    pipe = pipe.random_map(lambda row, rng: (row["text"], rng.random()))
    rows = dict(row for rank in range(5) for row in shard(pipe, rank, 5))
    assert rows == dict(iter(pipe)) and len(set(rows.values())) == 15


PLANS = [
    lambda rows, split: split(rows),
    lambda rows, split: split(rows.shuffle(buffer_size=7, lanes=3)),
    lambda rows, split: split(rows).shuffle(lanes=2).filter(lambda row: row % 5).batch(3),
    lambda rows, split: split(rows.flatmap(lambda row: [row, -row]).shuffle(buffer_size=4)),
    lambda rows, split: split(rows.shuffle(buffer_size=6).cycle(3)),
    lambda rows, split: split(rows.cycle(2)).prefetch(threads=2).shuffle(buffer_size=9, lanes=4),
]


@pytest.mark.parametrize("seed", range(36))
def test_every_row_arrives_once_across_resizes(tmp_path, seed):
    def make(rank, world_size):
        plan = PLANS[seed % len(PLANS)]
        return plan(rows, lambda pipe: shard(pipe, rank, world_size))

    rng, taken, states = random.Random(seed), [], None
    sizes = [rng.randrange(25) for _ in range(rng.choice([1, 3, 14]))]
    rows = sp.read(write(tmp_path, rng.choice(SUFFIXES), sizes), index=False).map(number)
    while not states or any(state["epoch"] == 0 for state in states):
        world_size = rng.randint(1, 5)
        pipes = [make(rank, world_size) for rank in range(world_size)]
        for pipe in pipes:
            if states:
                pipe.load_state_dict(states)
            if saved(pipe)["epoch"] == 0:
                taken += itertools.islice(pipe, rng.randrange(25))
        states = list(map(saved, pipes))
    assert Counter(leaves(taken)) == Counter(leaves(list(make(0, 1))))


def test_a_mix_of_streams_and_indexed_rows_is_resized(tmp_path):
    rows, states = [], None
    files = sp.read(write(tmp_path, "txt", [100] * 4), index=False).map(number)
    mixed = sp.mix([files.shuffle(buffer_size=5), sp.arange(1000).map((1000).__add__)], [1, 1])
    for world_size in 2, 5, 1, 4:
        pipes = [mixed.sharding_filter(rank=r, world_size=world_size) for r in range(world_size)]
        for pipe in pipes if states else ():
            pipe.load_state_dict(states)
        rows += [row for pipe in pipes for row in itertools.islice(pipe, 20)]
        states = list(map(saved, pipes))
    assert len(set(rows)) == len(rows) == 240


def test_more_ranks_than_before_all_get_a_part_of_what_is_left(tmp_path):
    rows = sp.read(write(tmp_path, "txt", [90]), index=False).map(number)
    next(iter(old := shard(rows, 0, 1)))
    pipes = [shard(rows, rank, 4) for rank in range(4)]
    for pipe in pipes:
        pipe.load_state_dict([saved(old)])
    assert [len(list(pipe)) for pipe in pipes] == [23, 22, 22, 22]


def test_a_state_fits_only_its_files_and_its_ranks(tmp_path):
    def make(rank=0, world_size=2):
        return shard(sp.read(tmp_path, index=False), rank, world_size)

    write(tmp_path, "txt", [5] * 12)
    states = [next(iter(pipe)) and saved(pipe) for pipe in (make(0), make(1))]
    for some in states[::-1], states[:1], states[0]:
        with pytest.raises(ValueError, match="every rank's state"):
            (pipe := make(0, 3)).load_state_dict(some)
            next(iter(pipe))
    (tmp_path / "12.txt").write_text("60")
    with pytest.raises(ValueError, match="other data"):
        make().load_state_dict(states)


def test_streams_that_would_not_stay_in_step_cannot_be_zipped(tmp_path):
    write(write(tmp_path, "txt", [4, 2]), "jsonl", [2, 4])
    one, other = (sp.read(f"{tmp_path}/*.{suffix}", index=False) for suffix in ("txt", "jsonl"))
    with pytest.raises(ValueError, match="shuffle after it"):
        one.shuffle().zip(other.shuffle())
    assert all(number(a) == number(b) for a, b in one.zip(other).shuffle())


def test_the_sides_of_a_split_keep_their_rows(tmp_path):
    rows = sp.read(write(tmp_path, "txt", [5] * 6), index=False).map(number).shuffle(lanes=2)
    a, b = rows.random_split({"a": 2, "b": 1}, total_length=30)
    assert sorted([*a]) == sorted([*a]) == sorted({*range(30)} - {*b})


def test_a_bad_line_is_named_and_can_be_skipped(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"id": 0}\n\n' * 20 + '{"id"\n{"id": 1}')
    pipe, rows = sp.read(tmp_path, index=False), []
    with pytest.raises(ValueError, match=r"(?s)bad JSON.*a\.jsonl, line 41"):
        rows.extend(pipe)
    assert len(rows) == 20 and len(list(pipe.shuffle().skip_errors(1))) == 21


@pytest.mark.parametrize("suffix", ["txt", "jsonl"])
def test_lines_of_any_length_and_ending_pass_a_shuffle(tmp_path, suffix):
    ends = ["\n", "\r\n", "\n\n", "\n \t\r\n"]
    text = "".join(f'{" " * (i % 2)}"{"é" * i}"{ends[i % 4]}' for i in range(60))
    for name in "ab":
        (tmp_path / f"{name}.{suffix}").write_bytes(text.encode().rstrip())
    shuffled = sp.read(tmp_path, index=False).shuffle(buffer_size=50)
    assert sorted(map(repr, shuffled)) == sorted(map(repr, sp.read(tmp_path)))


def test_a_few_texts_do_not_keep_the_others_in_memory():
    texts = [b"%100d" % i for i in range(100)]
    few = Encoded.of(pa.array(texts)).take(np.array([7, 3]))
    for block in few, pickle.loads(pickle.dumps(few)):
        assert block.rows() == [texts[7], texts[3]]
        assert sum(buffer.size for buffer in block.buffers) == 200


def test_texts_of_parquet_pass_a_shuffle_and_a_bad_one_is_named(tmp_path):
    texts = [f"{i} {'é' * i}".encode() for i in range(40)]
    texts[9], texts[30] = None, b"\xff" * 20
    table = pa.table({"text": pa.array(texts, pa.binary()).view(pa.string())})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=4)
    pipe, rows = sp.read(tmp_path, index=False), []
    with pytest.raises(UnicodeDecodeError, match=r"a\.parquet, row 30"):
        rows.extend(row["text"] for row in pipe)
    good = [text and text.decode() for text in texts[:30] + texts[31:]]
    assert rows == good[:30]
    rest = pipe.shuffle(buffer_size=16).skip_errors(1)
    assert Counter(row["text"] for row in rest) == Counter(good)


@pytest.mark.parametrize("suffix", ["jsonl.gz", "tar", "parquet"])
def test_a_file_that_is_cut_short_is_named(tmp_path, suffix):
    write(tmp_path, suffix, [3, 30])
    os.truncate(path := tmp_path / f"1.{suffix}", path.stat().st_size // 2)
    rows = []
    with pytest.raises((ValueError, OSError), match=rf"(?s)1\.{suffix}.*cut short"):
        rows.extend(map(number, sp.read(tmp_path, index=False)))
    assert len(rows) >= 3 and rows == list(range(len(rows)))


def test_a_tar_that_needs_an_index_is_refused(tmp_path):
    (tmp_path / "a.tar").write_bytes(tar_of((name, b"x") for name in ("1.a", "2.a", "1.b")))
    with pytest.raises(ValueError, match=r"has 1\.b apart from the rest of its sample"):
        list(sp.read(tmp_path, index=False))


@pytest.mark.parametrize("suffix", ["jsonl", "tar", "parquet"])
def test_columns_are_chosen_and_checked(tmp_path, suffix):
    write(tmp_path, suffix, [2, 3])
    assert list(sp.read(tmp_path, columns=["id"], index=False)) == list(
        sp.read(tmp_path, columns=["id"])
    )
    with pytest.raises(ValueError, match="has no column 'di'"):
        sp.read(tmp_path, columns=["di"], index=False)


@pytest.mark.parametrize("filters", [None, [("year", "=", 2)], [("id", ">", 6), ("year", ">", 0)]])
def test_folders_give_columns_and_filters_apply(tmp_path, filters):
    for year in 1, 2:
        (folder := tmp_path / f"year={year}").mkdir()
        write(write(folder, "parquet", [9, 3]), "jsonl", [2])
    rows = list(sp.read_parquet(tmp_path, filters=filters, index=False))
    assert rows and rows == list(sp.read_parquet(tmp_path, filters=filters))
    assert list(sp.read_jsonl(tmp_path, index=False)) == list(sp.read_jsonl(tmp_path))


def test_a_file_with_other_columns_is_refused_at_its_turn(tmp_path):
    pq.write_table(pa.table({"id": [1]}), write(tmp_path, "parquet", [2]) / "1.parquet")
    with pytest.raises(ValueError, match=r"1\.parquet has no column 'text'"):
        list(sp.read(tmp_path, index=False))


def test_failed_requests_are_retried_and_a_replaced_file_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "WAITS", (0,) * 4)
    write(tmp_path, "tar", [200])
    with serving(tmp_path) as server:
        pipe, server.faults = sp.read(f"{server.url}/0.tar", index=False), [503, "cut", 0, 429]
        assert list(map(number, pipe)) == list(range(200)) and not server.faults
        next(rows := iter(pipe))
        write(tmp_path, "tar", [200])
        with pytest.raises(OSError, match="has changed"):
            list(rows)


def test_leaving_early_leaves_no_thread(tmp_path):
    before = set(threading.enumerate())
    next(iter(sp.read(write(tmp_path, "tar", [50] * 20), index=False).shuffle()))
    assert set(threading.enumerate()) <= before


def test_large_rows_get_a_smaller_buffer_unless_its_size_is_given(tmp_path, monkeypatch):
    monkeypatch.setattr("shardpipe.stages.shuffle._WINDOW_BYTES", 1000)
    rows = sp.read(write(tmp_path, "txt", [900]), index=False)
    moved = [
        max(abs(number(row) - place) for place, row in enumerate(pipe) if place > 128)
        for pipe in (rows.shuffle(), rows.shuffle(buffer_size=10_000))
    ]
    assert moved[0] < 30 < 200 < moved[1]


def test_a_stored_state_resumes(tmp_path):
    rows = sp.read(write(tmp_path, "jsonl", [4, 9, 6]), index=False).shuffle(buffer_size=4)
    pinned = json.loads(Path(__file__).with_name("stream_states_1.json").read_text())
    pipes = [shard(rows.map(number), *rank) for rank in [(0, 2), (1, 2), (0, 1)]]
    for pipe in pipes:
        pipe.load_state_dict(pinned["states"])
    assert list(map(list, pipes[:2])) == pinned["rest"]
    assert sorted(pipes[2]) == sorted(leaves(pinned["rest"]))


def test_other_readers_say_that_they_need_an_index(tmp_path):
    (tmp_path / "a.csv").write_text("a\n1\n")
    with pytest.raises(ValueError, match="index=False is for JSON Lines"):
        sp.read(tmp_path, index=False)
