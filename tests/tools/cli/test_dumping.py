"""`shardpipe dump`."""

import json
import math
import runpy
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

import shardpipe as sp
from shell import run

BATCHES = [{"id": [0, 1]}, {"id": [2]}]


def job(rank, world_size, epoch=0):
    pipe = sp.arange(40).shuffle().sharding_filter(rank=rank, world_size=world_size).batch(3)
    pipe.set_epoch(epoch)
    return pipe


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("a.npy", [[0, 1], [2, 3]]),
        ("*.npy --limit 1", [[0, 1]]),
        ("a.npy --limit 0", []),
        ("t.bin --length 2 --dtype uint32", [{"input_ids": [0, 1]}, {"input_ids": [2, 3]}]),
        ("t.bin --length 2 --dtype u4 --option stride=3 --step 1", [{"input_ids": [3, 4]}]),
        ("data --columns id --world-size 4 --rank 3", [{"id": 3}, {"id": 7}]),
        ("data --columns id --batch-size 2 --step 4", [[{"id": 8}, {"id": 9}]]),
        ("plans.py:pipe", BATCHES),
        ("plans:pipe --columns id", BATCHES),
        ("plans.py:build", BATCHES),
        ("plans.py:endless --limit 4", [0, 1, 2, 0]),
        ("plans.py:endless --step 3000000000001 --limit 1", [1]),
        ("plans.py:noisy", [5, 5]),
        ("plans.py:by_hand", [4]),
        ("plans.py:by_hand --world-size 2", [0, 2, 4, 6]),
        ("plans.py:stream --world-size 2 --rank 1 --step 1", [[10, 14], [18]]),
        ("plans.py:lockstep --world-size 2 --rank 1", [[1, 5], [7, 11], [13, 17], [19]]),
    ],
)
def test_it_prints_json_lines_and_nothing_else(arguments, expected):
    done = run(f"dump {arguments}")
    assert (done.code, done.values) == (0, expected)


@pytest.mark.parametrize("name", ["job", "fixed"])
def test_any_step_of_any_rank(name):
    done = run(f"dump plans.py:{name} --world-size 3 --rank 2 --epoch 4 --step 2 --limit 2")
    assert done.values == list(job(2, 3, epoch=4))[2:4]


def test_a_shuffled_data_path_is_split_as_a_job_would_be():
    pipe = sp.read("data").shuffle(seed=5).sharding_filter(rank=1, world_size=2)
    assert run("dump data --shuffle 5 --world-size 2 --rank 1").values == list(pipe)


def test_a_state_resumes_on_other_ranks_with_origins():
    saved, resumed = job(0, 4, epoch=1), job(1, 2)
    next(iter(saved))
    Path("state.json").write_text(json.dumps(saved.state_dict()))
    resumed.load_state_dict(saved.state_dict())
    done = run("dump plans.py:job --world-size 2 --rank 1 --state state.json --origin --limit 2")
    expected = list(resumed)[:2]
    assert [[row["value"] for row in batch] for batch in done.values] == expected
    assert [[row["__origin__"]["row"] for row in batch] for batch in done.values] == expected


def test_a_terminal_gets_a_table_with_a_line_for_each_row():
    done = run("dump data --batch-size 2 --step 2 --limit 2 --origin", terminal=1)
    assert done.out.splitlines() == [
        "#  id  text   __origin__",
        "2  4   row 4  data/a.jsonl:4",
        "2  5   row 5  data/a.jsonl:5",
        "3  6   row 6  data/b.jsonl:0",
        "3  7   row 7  data/b.jsonl:1",
    ]


def test_a_table_ends_by_itself_and_says_so():
    done = run("dump plans.py:endless", terminal=1)
    assert len(done.out.splitlines()) == 21 and "--limit" in done.err
    assert run("dump data", terminal=1).err == ""


def test_a_table_summarises_tensors_and_fits_the_terminal():
    np.save("x.npy", np.array([[[-1.5, math.nan, 2]] * 4], np.float32))
    assert "float32[4, 3] 4 not finite -1.5..2" in run("dump x.npy --table").out
    Path("long.jsonl").write_text(json.dumps({"a": "x" * 500, "b": "y" * 500, "c": 1}))
    assert 95 < max(map(len, run("dump long.jsonl --table").out.splitlines())) <= 100


@pytest.mark.parametrize("flag", ["", "--json"])
def test_control_characters_do_not_reach_a_terminal(flag):
    row = {"a\x1b": "\x1b[2J\x9b\x7f\u202e\r\né"}
    Path("odd.jsonl").write_text(json.dumps(row))
    done = run(f"dump odd.jsonl {flag}", terminal=1)
    assert "é" in done.out and done.out.replace("\n", "").isprintable()
    assert not flag or done.values == [row]


def test_a_tokenizer_works_both_ways():
    words = ["row", *map(str, range(10))]
    tokenizer = Tokenizer(models.WordLevel({word: id for id, word in enumerate(words)}, "row"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save("tokenizer.json")
    run("dump data --tokenizer tokenizer.json --limit 2 -o two.bin --write-option column=input_ids")
    (batch,) = run("dump two.bin --length 2 --batch-size 2 --tokenizer .").values
    assert [row["text"] for row in batch] == ["row 0", "row 1"]


def test_one_step_goes_to_a_file_and_replaces_none():
    command = "dump data --world-size 2 --rank 1 --step 1 --limit 2 -o out.parquet"
    assert run(command) == (0, "", "")
    assert pq.read_table("out.parquet")["id"].to_pylist() == [3, 5]
    assert "exists" in run("dump data -o out.parquet").err
    assert run("dump data -o out.parquet --overwrite").code == 0
    assert "is an input" in run("dump out.parquet -o out.parquet --overwrite").err
    assert pq.read_table("out.parquet").to_pylist() == list(sp.read("data"))


def test_ranks_write_one_data_set_in_parts():
    for rank in 0, 1:
        done = run(f"dump data --world-size 2 --rank {rank} -o out/x.jsonl --rows-per-file 3")
        assert len(done.out.split()) == 2 and all(map(Path.exists, map(Path, done.out.split())))
    assert list(sp.read("out")) == list(sp.read("data"))


def test_a_batch_of_images_makes_a_contact_sheet():
    np.save("images.npy", np.zeros((8, 5, 5, 3), np.uint8))
    run("dump images.npy --batch-size 4 --limit 1 -o sheet.png --write-option size=9")
    with Image.open("sheet.png") as sheet:
        assert sheet.size == (20, 20)


def test_a_step_is_counted_in_the_run_of_a_state():
    Path("blends.py").write_text(
        "import shardpipe as sp\n"
        "def blend(a=1, b=9):\n"
        "    return sp.mix([sp.arange(99), sp.arange(199).skip(100)], [a, b])\n"
    )
    blend = runpy.run_path("blends.py")["blend"]
    old, new = blend(9, 1), blend()
    rows = list(islice(old, 20))
    Path("state.json").write_text(json.dumps(old.state_dict()))
    new.load_state_dict(old.state_dict())
    rows += islice(new, 20)
    done = run("dump blends.py:blend --state state.json --step 15 --limit 25")
    assert list(map(int, done.out.split())) == rows[15:]
