"""A portable index gives what a scan gives, wherever the data is, or says that it does not fit."""

import os
import pickle
import runpy
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import DataLoader

import shardpipe as sp
from shardpipe.formats.records import megatron, spans
from shardpipe.storage import cache, indexes
from shell import run
from webserver import serving

pytestmark = pytest.mark.usefixtures("cache_folder")
PINNED = Path(__file__).with_name("format_1")
FILES, ROWS = 12, 40


def build(target, url, *options):
    """The number of scans that it took."""
    done = run(shlex.join(["index", str(target), "--to", str(url), "--json", *options]))
    assert done.code == 0, done.err
    cache.clear()
    return done.values[0]["scans"]


def write(folder, suffix, numbers=range(FILES), letter="a"):
    folder.mkdir(exist_ok=True)
    for number in numbers:
        ids = range(number * ROWS, (number + 1) * ROWS)
        rows = [{"__key__": f"{i:04}", "txt": letter * (1 + i % 7)} for i in ids]
        if suffix == "parquet":
            pq.write_table(pa.Table.from_pylist(rows), folder / f"{number}.parquet", 7)
        else:
            sp.from_sequence(rows).write(folder / f"{number}.{suffix}", overwrite=True)
    return folder


def served(server):
    """The data files that were asked for."""
    paths = {path.partition("?")[0] for _, path, _ in server.requests}
    return {path.rpartition("/")[2] for path in paths if "/index/" not in path}


@pytest.mark.parametrize("suffix", ["jsonl", "jsonl.zst", "tar", "parquet", "csv", "arrow"])
def test_a_new_node_has_the_same_order_and_states(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(spans, "BLOCK_BYTES", 500 if "json" in suffix else 20_000)
    write(tmp_path / "data", suffix)
    with serving(tmp_path) as server:
        url, index = f"{server.url}/data/{{0..{FILES - 1}}}.{suffix}", f"{server.url}/index"
        assert build(url, tmp_path / "index") == FILES
        plain = sp.read(url).shuffle(seed=3).batch(8)
        expected, state = list(plain), plain.state_dict()
        cache.clear()
        server.requests.clear()
        rows = sp.read(url, index=index)
        assert len(rows) == FILES * ROWS and not served(server)
        assert rows[5 * ROWS + 1]["__key__"] == f"{5 * ROWS + 1:04}"
        assert served(server) == {f"5.{suffix}"}
        pipe = pickle.loads(pickle.dumps(rows)).shuffle(seed=3).batch(8)
        assert list(pipe) == expected and pipe.state_dict() == state
    assert not cache.usage()["indexes"]


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_read_through_a_local_index(tmp_path, start):
    data = write(tmp_path / "data", "tar")
    build(data, tmp_path / "index")
    pipe = sp.read_tar(data, index=tmp_path / "index").shuffle().batch(16)
    loader = DataLoader(pipe, None, num_workers=1, multiprocessing_context=start)
    assert list(loader) == list(sp.read_tar(data).shuffle().batch(16))


def test_it_survives_copying_to_another_store(tmp_path):
    data = write(tmp_path / "data", "jsonl")
    build(data, tmp_path / "index")
    expected, root = list(sp.read(data)), f"memory://{tmp_path.name}"
    for name in "data", "index":
        fsspec.filesystem("memory").put(str(tmp_path / name), f"{root}/{name}", recursive=True)
    assert list(sp.read(f"{root}/data", index=f"{root}/index")) == expected
    assert build(f"{root}/data", f"{root}/index") == 0
    with serving(tmp_path) as server:
        url = f"{server.url}/data/{{0..{FILES - 1}}}.jsonl?Signature=1"
        assert list(sp.read(url, index=f"{root}/index")) == expected
        assert all(path.endswith("?Signature=1") for _, path, _ in server.requests)


@pytest.mark.parametrize(
    "paths", ["1*.jsonl", "{3,11,2}.jsonl", "7.jsonl", ["9.jsonl", "1?.jsonl"], "**/*.jsonl", ""]
)
def test_a_path_chooses_among_the_indexs_files(tmp_path, paths):
    data = write(tmp_path / "data", "jsonl")
    build(data / "*.jsonl", tmp_path / "index")
    paths = [data / path for path in paths] if isinstance(paths, list) else data / paths
    assert list(sp.read(paths, index=tmp_path / "index")) == list(sp.read(paths))


def test_only_new_and_rewritten_files_are_scanned_again(tmp_path):
    data, index = write(tmp_path / "data", "jsonl"), tmp_path / "index"
    assert build(data, index) == FILES
    (data / "0.jsonl").chmod(0o400)
    assert build(data, index) == 0
    write(data, "jsonl", [3, FILES, FILES + 1], "b")
    assert len(sp.read(data, index=index)) == FILES * ROWS
    assert build(data, index) == 3
    assert list(sp.read(data, index=index)) == list(sp.read(data))


def test_a_build_that_was_killed_goes_on(tmp_path):
    def finished():
        return len(list(index.glob("entries/[!.]*")))

    data, index = write(tmp_path / "data", "tar"), tmp_path / "index"
    with serving(tmp_path) as server:
        url = f"{server.url}/data/{{0..{FILES - 1}}}.tar"
        server.faults = ["stall"]  # so one file is never done
        command = [sys.executable, "-m", "shardpipe", "index", url, "--to", index]
        with subprocess.Popen(command) as builder:
            while finished() < FILES - 1 and builder.poll() is None:
                time.sleep(0.01)
            builder.kill()
        with pytest.raises(FileNotFoundError, match=r"no finished index .* run `shardpipe index"):
            sp.read(url, index=index)
        assert (builder.returncode, finished(), build(url, index)) == (-9, FILES - 1, 1)
        assert list(sp.read(url, index=index)) == list(sp.read(data))


@pytest.mark.parametrize("change", ["is missing", "has been written since"])
def test_a_store_with_etags_is_checked_by_the_reads_alone(tmp_path, change):
    path = write(tmp_path / "data", "jsonl") / "4.jsonl"
    with serving(tmp_path) as server:
        build(url := f"{server.url}/data/{{0..4}}.jsonl", tmp_path / "index")
        server.requests.clear()
        rows = sp.read(url, index=tmp_path / "index")
        assert rows[0]["__key__"] == "0000" and len(server.requests) == 1
        path.unlink() if "missing" in change else os.utime(path, (1, 1))
        with pytest.raises(OSError, match=rf"does not fit the data: .*4\.jsonl {change}"):
            rows[4 * ROWS]


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
@pytest.mark.parametrize("change", ["is missing", "bytes and not", "other contents", "written"])
def test_an_index_that_does_not_fit_is_an_error(tmp_path, suffix, change):
    data, index = write(tmp_path / "data", suffix), tmp_path / "index"
    build(data, index)
    path = data / f"4.{suffix}"
    if change == "written":
        path.write_bytes(path.read_bytes())
    else:
        path.rename(tmp_path / "old")
    if change in ("bytes and not", "other contents"):
        write(data, suffix, [4], "b" if change == "other contents" else "bb")
    rows = []
    with pytest.raises(OSError, match=rf"does not fit the data: .*4\.{suffix} .*{change}"):
        rows.extend(sp.read(data, index=index).skip_errors(10**6))
    assert len(rows) <= 4 * ROWS


def test_an_index_of_other_files_or_for_another_reader_is_refused(tmp_path):
    data, index = write(tmp_path / "data", "jsonl"), tmp_path / "index"
    build(data, index)
    with pytest.raises(OSError, match=r"it has no '12\.jsonl'"):
        sp.read_jsonl(data / "{0..12}.jsonl", index=index)
    with pytest.raises(OSError, match="is for read_jsonl, not read_tar"):
        sp.read_tar(data, index=index)
    with pytest.raises(OSError, match="for the encoding utf-8, not latin-1"):
        sp.read_jsonl(data, index=index, encoding="latin-1")
    with pytest.raises(TypeError, match="a path, a URL or False"):
        sp.read_jsonl(data, index=True)


@pytest.mark.parametrize("part", ["index.npz", "entries/*"])
def test_damage_is_noticed(tmp_path, part):
    data, index = write(tmp_path / "data", "jsonl", [0]), tmp_path / "index"
    build(data, index)
    (path,) = index.glob(part)
    whole = bytearray(path.read_bytes())
    whole[100] ^= 1
    path.write_bytes(whole)
    with pytest.raises(OSError, match=f"{path.name} is missing or damaged"):
        list(sp.read(data, index=index))
    (index / "index.npz").unlink()
    build(data, index)
    assert len(list(sp.read(data, index=index))) == ROWS


def test_a_large_file_has_its_offsets_fetched_a_page_at_a_time(tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(map(str, range(500_000))))
    build(tmp_path / "a.txt", tmp_path / "index")
    with serving(tmp_path) as server:
        rows = sp.read(tmp_path / "a.txt", index=f"{server.url}/index")
        assert rows[300_000] == {"text": "300000"}
        assert sum("entries" in path for path, _ in server.gets()) == 2  # of 8
        assert [int(row["text"]) for row in rows] == list(range(500_000))


@pytest.mark.parametrize("columns", [["text"], ["text", "id"], None])
def test_parquet_costs_the_bytes_of_the_wanted_columns(tmp_path, columns):
    random = np.random.default_rng(0)
    table = {name: [random.bytes(300).hex() for _ in range(6000)] for name in ("text", "other")}
    pq.write_table(pa.table({"id": range(6000), **table}), tmp_path / "a.parquet", 20)
    build(tmp_path / "a.parquet", tmp_path / "index")
    group = pq.read_metadata(tmp_path / "a.parquet").row_group(7)
    chunks = map(group.column, range(3))
    wanted = sum(c.total_compressed_size for c in chunks if c.path_in_schema != "other")
    with serving(tmp_path) as server:
        rows = sp.read(f"{server.url}/a.parquet", columns=columns, index=tmp_path / "index")
        assert rows[0]["text"] == table["text"][0]
        server.take_counts()
        assert rows[141]["text"] == table["text"][141]
        assert columns is None or server.take_counts()[1] < 1.25 * wanted


def test_tokens_need_no_request_for_each_header(tmp_path):
    for number in range(3):
        np.save(tmp_path / f"{number}.npy", np.arange(100, dtype=np.int32) + number)
    build(tmp_path / "*.npy", tmp_path / "index", "--length", "10")
    with serving(tmp_path) as server:
        rows = sp.read_tokens(f"{server.url}/{{0..2}}.npy", 10, index=tmp_path / "index")
        assert len(rows) == 30 and not server.requests
        assert torch.equal(rows[21]["input_ids"], torch.arange(12, 22))


def test_arrays_have_an_index_beside_a_path_and_else_a_column_of_that_name(tmp_path):
    for number in range(2):
        np.save(tmp_path / f"{number}.npy", np.arange(6).reshape(3, 2, order="CF"[number]))
    build(tmp_path / "*.npy", tmp_path / "index")
    expected = [[0, 1], [2, 3], [4, 5], [0, 3], [1, 4], [2, 5]]
    rows = sp.read_npy(tmp_path / "*.npy", index=tmp_path / "index")
    assert [row.tolist() for row in rows] == expected
    assert sp.read_npy(index=tmp_path / "0.npy")[1]["index"].tolist() == [2, 3]


@pytest.mark.parametrize("reader", ["read_files", "read_folder"])
def test_whole_files_are_not_listed(tmp_path, reader):
    for name in "cat/1.jpg", "cat/1.txt", "dog/2.jpg":
        (path := tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(name)
    read, index = getattr(sp, reader), str(tmp_path / "index")
    text = f"import shardpipe as sp\npipe = sp.{reader}('{tmp_path}/data', index={index!r})"
    (tmp_path / "plan.py").write_text(text)
    assert build(f"{tmp_path}/plan.py:pipe", index) == 0
    plain, pipe = read(tmp_path / "data"), read(tmp_path / "data", index=index)
    assert list(pipe) == (expected := list(plain)) and pipe.state_dict() == plain.state_dict()
    with serving(tmp_path) as server:  # which has no folders to list
        rows = list(read(f"{server.url}/data", index=index))
    assert [{**row, "path": 0} for row in rows] == [{**row, "path": 0} for row in expected]


PLANS = """
import shardpipe as sp

def packs(index={index!r}):
    return sp.read({url!r}, index=index).shuffle().pack(32, method="best_fit")

def batches(index={index!r}):
    return sp.read({url!r}, index=index).shuffle().batch_by_length(64, "input_ids").collate(
        ragged="pad"
    )
"""


def write_documents(folder, suffix):
    rows = [{"input_ids": [i] * (1 + i % 23)} for i in range(600)]
    sp.from_sequence(rows).write(folder / f"part.{suffix}", rows_per_file=100)
    return f"part-{{00000..00005}}.{suffix.replace('idx', 'bin')}"


@pytest.mark.parametrize(
    ("suffix", "plan"),
    [("jsonl", "packs"), ("jsonl", "batches"), ("parquet", "packs"), ("idx", "packs")],
)
def test_it_holds_what_packs_and_batches_by_length_need(tmp_path, suffix, plan, caplog):
    pattern, index = write_documents(tmp_path, suffix), str(tmp_path / "index")
    with serving(tmp_path) as server:
        text = PLANS.format(url=f"{server.url}/{pattern}", index=index)
        (tmp_path / "plans.py").write_text(text)
        make = runpy.run_path(tmp_path / "plans.py")[plan]
        build(f"{tmp_path}/plans.py:{plan}", index)
        pipe = make()
        assert len(pipe) and not cache.usage()["indexes"]
        server.requests.clear()
        cache.clear()
        assert len(make()) == len(pipe) and not server.requests and not caplog.messages
        torch.testing.assert_close(list(pipe), list(make(None)))


def test_any_index_of_megatrons_documents_serves_packs_of_any_length(tmp_path, monkeypatch):
    monkeypatch.setattr(spans, "BLOCK_BYTES", 500)
    monkeypatch.setattr(megatron, "_PIECE", 7)
    pattern = write_documents(tmp_path, "idx")
    build(tmp_path / pattern, tmp_path / "index")
    tokens = [i for i in range(600) for _ in range(1 + i % 23)]
    with serving(tmp_path) as server:
        packs = sp.read(f"{server.url}/{pattern}", index=tmp_path / "index").shuffle().pack(50)
        assert len(packs) == -(-len(tokens) // 50) and not server.requests
        found = torch.cat([pack["input_ids"][pack["segment_ids"] > 0] for pack in packs])
    assert sorted(found.tolist()) == tokens


@pytest.mark.parametrize("suffix", ["jsonl.gz", "tar", "parquet"])
def test_write_leaves_an_index_that_readers_find(tmp_path, suffix):
    def write_parts(letter):
        rows = [{"__key__": f"{i}", "txt": letter * i} for i in range(1, 41)]
        for rank in 1, 0:
            own = sp.from_sequence(rows).sharding_filter(rank=rank, world_size=2)
            own.write(tmp_path / f"data/a.{suffix}", rows_per_file=10, overwrite=True)
        return [row["txt"].encode() if suffix == "tar" else row["txt"] for row in rows]

    def read(path):
        cache.clear()
        return [row["txt"] for row in sp.read(path)], bool(cache.usage()["indexes"])

    write_parts("old")
    texts = write_parts("a")
    assert len(list(tmp_path.glob("data/.*/index/entries/*"))) == 4
    assert read(tmp_path / "data") == (texts, False)
    shutil.copytree(tmp_path / "data", tmp_path / "copy", copy_function=shutil.copy)
    assert read(tmp_path / f"copy/a-0000[13].{suffix}") == (texts[10:20] + texts[30:], False)
    with serving(tmp_path) as server:
        assert read(f"{server.url}/copy/a-{{00000..00003}}.{suffix}") == (texts, False)
    shutil.copy(tmp_path / f"copy/a-00001.{suffix}", tmp_path / f"data/a-00000.{suffix}")
    assert read(tmp_path / "data") == (texts[10:20] + texts[10:], True)


def test_a_server_with_no_versions_is_checked_by_the_files_bytes(tmp_path):
    data = write(tmp_path / "data", "jsonl", [0])
    with serving(tmp_path) as server:
        server.etags, url = False, f"{server.url}/data/0.jsonl"
        build(url, tmp_path / "index")
        write(data, "jsonl", [0], "b")
        with pytest.raises(OSError, match="has other contents"):
            sp.read(url, index=tmp_path / "index")[0]


def test_a_new_idx_beside_the_same_tokens_is_scanned(tmp_path):
    pattern = write_documents(tmp_path, "idx")
    assert build(tmp_path / pattern, tmp_path / "index") == 6
    os.utime(tmp_path / "part-00002.idx", (1, 1))
    assert build(tmp_path / pattern, tmp_path / "index") == 1


def test_an_edit_to_uploaded_parts_is_not_hidden_by_their_index(tmp_path):
    sp.from_sequence([{"v": 1}] * 20_000).write(tmp_path / "a.jsonl", rows_per_file=20_000)
    with serving(tmp_path) as server:
        url, path = f"{server.url}/a-00000.jsonl", tmp_path / "a-00000.jsonl"
        assert sp.read(url)[0] == {"v": 1}
        path.write_bytes(path.read_bytes().replace(b"1", b"2", 1))
        rows = pickle.loads(pickle.dumps(sp.read(url)))
        assert rows[0] == {"v": 2} and not cache.usage()["indexes"]


@pytest.mark.parametrize("suffix", ["jsonl", "tar", "parquet"])
def test_an_index_of_format_1_opens_with_no_scan(suffix):
    rows = sp.read(PINNED / f"*.{suffix}", index=PINNED / suffix)
    assert [row["__key__"] for row in rows] == [f"{i:04}" for i in range(6)]
    assert not cache.usage()["indexes"]


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux's /proc")
@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_more_files_than_may_be_mapped(tmp_path, monkeypatch, cache_folder, suffix):
    for module in spans, indexes:
        monkeypatch.setattr(module, "MOST_MAPPED", 5)
    monkeypatch.setattr(spans, "_UNMAPPED_ROWS", 3)
    monkeypatch.setattr(indexes, "_MOST_PLACED", 2)
    keys, mapped = [], []
    for row in sp.read(write(tmp_path, suffix, range(30))).shuffle(lanes=2):
        keys.append(int(row["__key__"]))
        if len(keys) % 100 == 0:
            maps = Path("/proc/self/maps").read_text()
            mapped.append(maps.count(f"{cache_folder}/indexes") + maps.count(f"{tmp_path}/"))
    assert sorted(keys) == list(range(30 * ROWS)) and max(mapped) < 20
