"""Remote files, from servers on loopback."""

import gzip
import io
import json
import logging
import os
import shutil
import tarfile
import threading
import traceback
from dataclasses import replace
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import DataLoader

import shardpipe as sp
from reference import assert_resumes
from shardpipe.formats.arrays import fixed
from shardpipe.formats.records import spans
from shardpipe.storage import cache, conditional, remote
from shardpipe.storage import ranges as shelf
from shardpipe.storage.paths import find_files
from webserver import serving

pytestmark = pytest.mark.usefixtures("cache_folder")
ROWS = [{"id": number} for number in range(100)]
TEXT = "".join(json.dumps(row) + "\n" for row in ROWS).encode()
SECRET = "hunter2hunter2"


@pytest.fixture
def small_blocks(monkeypatch):
    for module in spans, fixed:
        monkeypatch.setattr(module, "BLOCK_BYTES", 120)


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "WAITS", (0,) * 4)
    (tmp_path / "a.jsonl").write_bytes(TEXT)
    with serving(tmp_path) as server:
        yield server


@pytest.fixture(scope="module")
def s3(s3_endpoint):
    """The options for a bucket with JSON Lines under data/."""
    import boto3

    url, keys = s3_endpoint, {"aws_access_key_id": "dummy", "aws_secret_access_key": SECRET}
    client = boto3.client("s3", "us-east-1", endpoint_url=url, **keys)
    client.create_bucket(Bucket="bucket")
    lines = TEXT.splitlines(keepends=True)
    objects = {"": b"", "_SUCCESS": b"", ".hidden/0.jsonl": b"{}", "2.jsonl": b"".join(lines[:40])}
    objects |= {"3.jsonl": b"", "10.jsonl.gz": gzip.compress(b"".join(lines[40:]))}
    for name, body in objects.items():
        client.put_object(Bucket="bucket", Key=f"data/{name}", Body=body)
    pq.write_table(pa.Table.from_pylist(ROWS), table := io.BytesIO(), row_group_size=10)
    for name, stop in ("table/part=1/a.parquet", None), ("cut.parquet", -9):
        client.put_object(Bucket="bucket", Key=name, Body=table.getvalue()[:stop])
    client.close()
    return {"key": "dummy", "secret": SECRET, "endpoint_url": url}


def by_id(rows):
    return sorted(rows, key=lambda row: row["id"])


@pytest.mark.parametrize("path", ["data", "data/", "data/*.jsonl*", "data/{2,3,10}.json*"])
def test_s3_folders_and_patterns(s3, path):
    assert list(sp.read_jsonl(f"s3://bucket/{path}", storage_options=s3)) == ROWS


@pytest.mark.parametrize("path", ["bucket/gone.jsonl", "bucket/data/*.tar", "gone/a.jsonl"])
def test_s3_names_what_is_missing(s3, path):
    with pytest.raises(FileNotFoundError) as error:
        sp.read_jsonl(f"s3://{path}", storage_options=s3)
    assert f"s3://{path}" in str(error.value)


def test_workers_forked_after_a_read_get_the_same_rows(s3, small_blocks):
    pipe = sp.read_jsonl("s3://bucket/data", storage_options=s3).shuffle()
    rows = list(pipe)
    assert rows != by_id(rows) == ROWS
    assert SECRET not in json.dumps(pipe.state_dict()) + pipe.explain()
    shutil.rmtree(cache.folder() / "blocks")
    pipe.set_epoch(0)
    assert list(DataLoader(pipe, None, num_workers=2, multiprocessing_context="fork")) == rows


@pytest.mark.parametrize("way", ["options", "signed URL", "password in URL"])
def test_parquet_on_s3_shows_no_secret(s3, caplog, cache_folder, monkeypatch, way):
    monkeypatch.setattr(remote, "WAITS", (0,))
    caplog.set_level(logging.ERROR, "werkzeug")  # the server's own log
    caplog.set_level(logging.DEBUG, "shardpipe")
    caplog.set_level(logging.DEBUG, "fsspec")

    def read(name, **more):
        if way == "signed URL":
            query = f"AWSAccessKeyId=dummy&Signature={SECRET}&Expires=9999999999"
            return sp.read_parquet(f"{s3['endpoint_url']}/bucket/{name}?{query}", **more)
        user = f"dummy:{SECRET}@" * (way != "options")
        return sp.read_parquet(f"s3://{user}bucket/{name}", storage_options=s3, **more)

    name = "table/part=1/a.parquet"
    failing = [
        lambda: read("gone.parquet"),
        lambda: read("cut.parquet"),
        lambda: read(name, columns=["gone"]),
        lambda: list(read(name).map(lambda row: 1 / 0)),
    ]
    shown = []
    for attempt in failing:
        with pytest.raises((OSError, ValueError, ZeroDivisionError), match="bucket/") as error:
            attempt()
        shown += traceback.format_exception(error.value)
    if way != "password in URL":  # which S3 does not take
        pipe = read(name, columns=["id"]).shuffle()
        assert by_id(pipe) == ROWS
        shown += [pipe, pipe.state_dict(), pipe.explain(), next(iter(read(name).with_origin()))]
        shown += [path.read_bytes() for path in cache_folder.glob("*/*")]
    assert SECRET not in repr(shown) + caplog.text


def test_a_spawned_worker_opens_the_store_itself(server):
    pipe = sp.read_jsonl(f"{server.url}/a.jsonl")
    assert list(DataLoader(pipe, None, num_workers=1, multiprocessing_context="spawn")) == ROWS


def test_passing_faults_are_retried(server):
    server.faulty, server.faults = ("HEAD", "GET"), [503, 503, 429, 429, 0, 503, 429, "cut"]
    pipe = sp.read_jsonl(f"{server.url}/a.jsonl")
    assert not server.faults
    server.faulty, server.faults = ("GET",), [503, 429, "cut"]
    assert list(pipe) == ROWS and not server.faults


@pytest.mark.parametrize(
    ("status", "kind"), [(404, FileNotFoundError), (403, PermissionError), (503, OSError)]
)
@pytest.mark.parametrize("methods", [("HEAD", "GET"), ("GET",)])
def test_a_lasting_fault_names_the_url_and_no_secret(server, caplog, status, kind, methods):
    caplog.set_level(logging.DEBUG)
    url = server.url.replace("//", f"//me:{SECRET}@") + f"/a.jsonl?token={SECRET}"
    server.faulty, server.faults = methods, [status] * 20
    with pytest.raises(kind, match=f"cannot read {server.url}/a.jsonl: ") as error:
        sp.read_jsonl(url)
    assert error.type is kind and error.value.__context__ is None
    assert len(server.gets()) == (5 if status == 503 else 1)
    assert SECRET not in "".join(traceback.format_exception(error.value)) + caplog.text


def test_a_secret_reaches_the_server_and_nothing_else(server, cache_folder):
    (file,) = find_files(url := f"{server.url}/a.jsonl?token={SECRET}", ())
    pipe = sp.read_jsonl(url).shuffle()
    shown = [next(iter(pipe)), pipe.state_dict(), pipe.explain(), file, file.sibling("a.jsonl")]
    shown += [path.read_bytes() for path in cache_folder.glob("*/*")]
    assert SECRET not in repr(shown)
    assert {path for _, path, _ in server.requests} == {f"/a.jsonl?token={SECRET}"}


@pytest.mark.parametrize("query", ["token=", "name=UTF-8''a b.csv&to=a@b&sig="])
def test_a_url_as_people_paste_it_keeps_its_secret(server, tmp_path, cache_folder, caplog, query):
    caplog.set_level(logging.DEBUG)
    (tmp_path / "my rows.jsonl").write_bytes(TEXT)
    server.faulty, server.faults = ("GET",), [503]
    pipe = sp.read(f"{server.url}/my rows.jsonl?{query}{SECRET}").with_origin()
    with pytest.raises(FileNotFoundError, match=r"no rows\.jsonl") as error:
        sp.read_jsonl(f"{server.url}/no rows.jsonl?{query}{SECRET}")
    shown = [next(iter(pipe)), pipe.state_dict(), pipe.explain(), error.value, caplog.text]
    shown += [path.read_bytes() for path in cache_folder.glob("*/*")]
    assert "my rows.jsonl" in repr(shown) and SECRET not in repr(shown)


@pytest.mark.parametrize(
    "slip",
    [
        lambda url: {"train": f"{url}?token={SECRET}"},
        lambda url: Path(f"{url}?token={SECRET}".replace("//", f"//me:{SECRET}@")),
        lambda url: f"{url.removeprefix('http://')}?token={SECRET}",
        lambda url: f"{url.replace('http', 'HTTP')}?{SECRET}",
        lambda url: f"{url.replace('http', 'htps')}?token={SECRET}",
        lambda url: url.replace("//", f"//me:two {SECRET}@") + ".gone",
    ],
)
def test_a_slip_in_a_url_shows_no_secret(server, slip):
    with pytest.raises((OSError, TypeError, ValueError), match=r"a\.jsonl") as error:
        sp.read_jsonl(slip(f"{server.url}/a.jsonl"))
    assert SECRET not in str(error.value)


@pytest.mark.parametrize("url", [f"key:a/{SECRET}@bucket/data", f"bucket/a.jsonl?token={SECRET}"])
def test_a_slip_in_an_s3_url_shows_no_secret_and_is_not_tried_again(s3, url):
    with pytest.raises(OSError, match="s3://bucket/") as error:
        sp.read(f"s3://{url}", storage_options=s3)
    assert SECRET not in str(error.value) and "tried" not in str(error.value)


@pytest.mark.parametrize("user", ["me", "me@x.org"])
@pytest.mark.parametrize("password", ["12?{}", "?{}", "{}?a=b", "a/{}", "{}@a", "a {}:b"])
def test_a_password_goes_whatever_it_holds(user, password):
    url = f"http://{user}:{password.format(SECRET)}@host/a.txt?x=a@b&y={SECRET}"
    assert SECRET not in remote.redacted(url) and remote.redacted(url).endswith("host/a.txt")


@pytest.mark.parametrize(
    "url",
    [
        *("http://host:80/a@b.txt", "http://[::1]:80/a@b", "hf://datasets/a/b@main/?.txt"),
        *("s3://b/run:/a@1.txt", "zip://a.txt::s3://b/x@y.zip", "part-?-lang=en.txt"),
    ],
)
def test_what_is_no_secret_stays(url):
    assert remote.redacted(url) == url


def test_a_remote_name_that_exists_is_no_pattern():
    for name in "b[1]", "b1":
        with fsspec.open(f"memory://brackets/{name}.txt", "w") as file:
            file.write(name)
    assert list(sp.read("memory://brackets/b[1].txt")) == [{"text": "b[1]"}]
    assert list(sp.read("memory://brackets/b[12].txt")) == [{"text": "b1"}]


def test_rows_before_a_lost_file_are_delivered(server, tmp_path):
    (tmp_path / "b.jsonl").write_bytes(TEXT)
    pipe, rows = sp.read_jsonl(server.url + "/{a,b}.jsonl"), []
    (tmp_path / "b.jsonl").unlink()
    with pytest.raises(FileNotFoundError, match=r"(?s)cannot read.*b\.jsonl, line 1"):
        rows.extend(pipe)
    assert rows == ROWS


def test_blocks_are_fetched_ahead_and_only_once(server, small_blocks):
    pipe = sp.read_jsonl(f"{server.url}/a.jsonl")
    server.requests.clear()
    rows = iter(pipe)
    next(rows)
    with server.changed:
        assert server.changed.wait_for(lambda: len(server.gets()) >= 9, 30)
    assert len(list(rows)) == 99
    assert by_id(sp.read_jsonl(f"{server.url}/a.jsonl").shuffle()) == ROWS
    assert len(server.gets()) == len(set(server.gets())) == 9


def test_leaving_early_leaves_no_thread(server, small_blocks):
    pipe = sp.read_jsonl(f"{server.url}/a.jsonl").shuffle().batch(10)
    assert pipe[0] == next(iter(pipe))
    assert not [thread for thread in threading.enumerate() if "shardpipe" in thread.name]


def test_a_rank_fetches_little_more_than_its_share(server, small_blocks, tmp_path):
    (tmp_path / "b.txt").write_text("".join(f"{number:09}\n" for number in range(12 * 256)))
    pipe = sp.read_text(f"{server.url}/b.txt").shuffle().sharding_filter(rank=3, world_size=8)
    server.requests.clear()
    assert len(list(pipe)) == 12 * 32
    assert 32 <= len(server.gets()) <= 1.25 * 32


def test_remote_files_resume(server, small_blocks):
    assert_resumes(lambda: sp.read_jsonl(f"{server.url}/a.jsonl").shuffle().batch(30))


def test_a_server_that_ignores_ranges(server, small_blocks):
    server.ranges = False
    assert list(sp.read_jsonl(f"{server.url}/a.jsonl")) == ROWS


@pytest.mark.parametrize("etags", [True, False])
def test_a_rewritten_file_is_never_served_from_the_cache(server, tmp_path, etags):
    server.etags = etags
    assert list(sp.read_jsonl(f"{server.url}/a.jsonl")) == ROWS
    (tmp_path / "a.jsonl").write_bytes(b"".join(TEXT.splitlines(keepends=True)[::-1]))
    assert list(sp.read_jsonl(f"{server.url}/a.jsonl")) == ROWS[::-1]


def test_a_file_rewritten_under_a_pipe_is_an_error(server, tmp_path):
    pipe = sp.read_jsonl(f"{server.url}/a.jsonl")
    os.utime(tmp_path / "a.jsonl", (1, 1))
    with pytest.raises(OSError, match=r"a\.jsonl has changed"):
        list(pipe)


def test_tar_and_whole_files(server, small_blocks, tmp_path):
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        for name in "0.jpg", "1.jpg", "2.jpg", "1.txt", "0.txt":
            tar.add(tmp_path / "a.jsonl", name)
    assert list(sp.read_tar(f"{server.url}/a.tar")) == list(sp.read_tar(tmp_path))
    (tmp_path / "a.gz").write_bytes(b"")
    rows = sp.read_files(server.url + "/a.{gz,jsonl}")
    assert [(row["path"], row["data"]) for row in rows] == [
        (f"{server.url}/a.gz", b""),
        (f"{server.url}/a.jsonl", TEXT),
    ]


def test_arrays_and_tokens(server, small_blocks, tmp_path):
    x = np.arange(300, dtype="u2").reshape(50, 2, 3)
    for name, array in {"x1": x[:13], "x2": x[:0], "x3": x[13:], "y": np.arange(50)}.items():
        np.save(tmp_path / f"{name}.npy", array)
    pipe = sp.read_npy(x=server.url + "/x{1..3}.npy", y=tmp_path / "y.npy").shuffle()
    batch = pipe.batch(50).collate()[0]
    assert batch["y"].tolist() != sorted(batch["y"].tolist()) == list(range(50))
    assert batch["x"].tolist() == x[batch["y"]].tolist()
    x.tofile(tmp_path / "t.bin")
    for stride in 3, 7, 100:
        windows = sp.read_tokens(f"{server.url}/t.bin", 7, stride=stride)
        expected = torch.arange(300).unfold(0, 7, stride)
        assert [row["input_ids"].tolist() for row in windows] == expected.tolist()


@pytest.mark.parametrize(
    ("array", "cut", "message"),
    [
        (np.arange(9), 8, "cut short by 8 bytes"),
        (np.array([{}]), 0, "pickled objects"),
        (np.eye(3).T, 0, "Fortran order"),
    ],
)
def test_arrays_that_cannot_be_read_in_ranges(server, tmp_path, array, cut, message):
    np.save(saved := io.BytesIO(), array)
    (tmp_path / "a.npy").write_bytes(saved.getvalue()[: -cut or None])
    with pytest.raises(ValueError, match=message):
        sp.read_npy(f"{server.url}/a.npy")


def test_a_file_replaced_during_a_pass_gives_no_new_row(
    server, tmp_path, small_blocks, monkeypatch
):
    monkeypatch.setattr(shelf, "_AHEAD_BLOCKS", 1)
    rows, got = iter(sp.read_jsonl(f"{server.url}/a.jsonl")), []
    got.append(next(rows))
    (tmp_path / "new").write_bytes(TEXT.replace(b"id", b"no"))
    os.utime(tmp_path / "new", (1, 1))
    os.replace(tmp_path / "new", tmp_path / "a.jsonl")
    with pytest.raises(OSError, match=r"a\.jsonl has changed"):
        got.extend(rows)
    assert got == ROWS[: len(got)]


def test_a_version_is_checked_by_the_read_itself(server, small_blocks):
    pipe = sp.read_jsonl(f"{server.url}/a.jsonl")
    server.requests.clear()
    assert list(pipe) == ROWS
    assert {method for method, _, _ in server.requests} == {"GET"}


@pytest.mark.parametrize("quote", ['"', ""])
def test_s3_refuses_another_version_however_its_etag_is_spelled(s3, quote):
    system = fsspec.filesystem("s3", **s3)
    system.pipe("bucket/replaced.txt", b"old")
    (file,) = find_files("s3://bucket/replaced.txt", (), s3)
    file = replace(file, version=quote + file.version.strip('"') + quote)
    assert file.read(0, 2) == b"ol"
    system.pipe("bucket/replaced.txt", b"new")
    with pytest.raises(OSError, match=r"s3://bucket/replaced\.txt has changed"):
        file.read(0, 2)


@pytest.mark.parametrize(("etags", "data"), [(True, TEXT[::-1]), (False, TEXT + b"{}")])
def test_a_server_that_ignores_conditions_gives_no_other_version(
    server, tmp_path, monkeypatch, etags, data
):
    server.etags = etags
    (file,) = find_files(f"{server.url}/a.jsonl", ())
    monkeypatch.setattr(conditional, "is_etag", lambda version: False)
    (tmp_path / "a.jsonl").write_bytes(data)
    with pytest.raises(OSError, match="has changed"):
        file.read(0, 9)
