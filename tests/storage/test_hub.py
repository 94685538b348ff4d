"""`hf://`, against a Hub on loopback."""

import io
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardpipe as sp
from hubserver import PAGE, REPOSITORY, serving_hub
from reference import saved


@pytest.fixture
def hub(tmp_path, cache_folder):
    with serving_hub(tmp_path) as hub:
        yield hub


def lines(*numbers):
    return "".join(f'{{"id": {number}}}\n' for number in numbers).encode()


def ids(pipe):
    return [row["id"] for row in pipe]


@pytest.mark.parametrize("pattern", ["data", "data/*.jsonl", "data/{0..11}.jsonl", "**/*.jsonl"])
def test_a_folder_is_listed_once_and_a_pass_calls_no_api(hub, pattern):
    hub.push({f"data/{n}.jsonl": lines(n) for n in range(12)})
    pipe = sp.read(f"{REPOSITORY}/{pattern}", storage_options=hub.options)
    assert hub.calls.pop("api") <= 3 + -(-13 // PAGE)  # the commit, the root and the folder
    assert ids(pipe) == list(range(12))
    assert hub.calls == {"resolve": 12}


def test_only_the_wanted_bytes_are_fetched(hub):
    table = pa.table({"id": range(2000), "noise": [np.random.bytes(500) for _ in range(2000)]})
    pq.write_table(table, data := io.BytesIO(), row_group_size=100)
    hub.push({"a.parquet": data.getvalue()})
    pipe = sp.read_parquet(REPOSITORY, storage_options=hub.options)
    assert sorted(ids(pipe.shuffle())) == list(range(2000))
    assert hub.files.take_counts()[1] < 1.25 * data.tell()


def test_a_push_changes_no_pipe_that_is_built(hub):
    first = hub.push({"a.jsonl": lines(1, 2), "b.jsonl": lines(3)})
    pipe = sp.read_jsonl(REPOSITORY, storage_options=hub.options)
    hub.push({"a.jsonl": lines(7, 8)})
    hub.push({"a.jsonl": lines(9)}, "refs/convert/parquet")
    hub.signature += 1  # the signed URLs expire too
    assert ids(pipe) == ids(pickle.loads(pickle.dumps(pipe))) == [1, 2, 3]
    for revision, wanted in ("", [7, 8]), (f"@{first}", [1, 2, 3]), ("@refs/convert/parquet", [9]):
        assert ids(sp.read_jsonl(REPOSITORY + revision, storage_options=hub.options)) == wanted


def test_a_state_outlives_a_commit_that_leaves_the_data_alone(hub):
    hub.push({"a.jsonl": lines(1, 2, 3)})
    next(iter(old := sp.read_jsonl(REPOSITORY, storage_options=hub.options)))
    hub.push({"a.jsonl": lines(1, 2, 3), "README.md": b"new"})
    pipe = sp.read_jsonl(REPOSITORY, storage_options=hub.options).with_origin()
    assert pipe[0]["__origin__"]["file"] == f"{REPOSITORY}/a.jsonl"
    pipe.load_state_dict(saved(old))
    assert ids(pipe) == [2, 3]


@pytest.mark.parametrize("path", ["/b.jsonl", "/no/*.jsonl", "@no", "-no"])
def test_what_is_missing_is_named(hub, path):
    hub.push({"a.jsonl": lines(1)})
    with pytest.raises(FileNotFoundError, match="datasets/me/data"):
        sp.read_jsonl(REPOSITORY + path, storage_options=hub.options)


def test_a_refused_token_stays_out_of_the_error(hub):
    with pytest.raises(PermissionError) as caught:
        sp.read(REPOSITORY, storage_options={**hub.options, "token": "hf_wrong"})
    assert "hf_wrong" not in str(caught.value)
