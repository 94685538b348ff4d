"""A recipe gives the pipe that the same calls give in Python."""

import json
import tomllib
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import yaml

import shardpipe as sp
from shardpipe import vision
from shell import run

TOML = """
stages = ["sharding_filter", { batch = { global_size = { 0 = 6, 12 = 12 } } }, "collate"]
[mix]
weights = { web = 3, code = 1 }
[mix.pipes.web]
read = "web.parquet"
stages = [{ shuffle = { seed = 1 } }, { pack = 8 }]
[mix.pipes.code]
read = "code.parquet"
stages = [{ pack = { length = 8, eos = 2 } }]
"""


@pytest.fixture(autouse=True)
def corpora(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "web", "code":
        rows = [[len(name) * 100 + i] * (1 + i % 5) for i in range(80)]
        pq.write_table(pa.table({"input_ids": rows}), f"{name}.parquet")


def in_python():
    web, code = (
        sp.read("web.parquet").shuffle(seed=1).pack(8),
        sp.read("code.parquet").pack(8, eos=2),
    )
    blend = sp.mix({"web": web, "code": code}, {"web": 3, "code": 1})
    return blend.sharding_filter().batch(global_size={0: 6, 12: 12}).collate()


def saved(suffix):
    recipe = tomllib.loads(TOML)
    text = {"toml": TOML, "json": json.dumps(recipe), "yaml": yaml.dump(recipe, sort_keys=False)}
    Path(name := f"recipe.{suffix}").write_text(text[suffix], "utf-8-sig", newline="\r\n")
    return name


@pytest.mark.parametrize("suffix", ["toml", "json", "yaml"])
def test_a_file_gives_the_same_batches_and_takes_the_same_state(suffix):
    list(islice(plain := in_python(), 3))
    (pipe := sp.from_config(saved(suffix))).load_state_dict(plain.state_dict())
    torch.testing.assert_close(list(islice(pipe, 4)), list(islice(in_python(), 3, 7)))


@pytest.mark.parametrize("suffix", ["toml", "json"])
def test_explain_tells_the_use_at_a_step(suffix):
    arguments = f"explain {saved(suffix)} --world-size 3 --steps 20"
    used = json.loads(run(f"{arguments} --json").out)["consumed"]
    list(islice(plain := in_python(), 20))
    assert used == plain.consumed() and used["web"]["rows"] == 0.75 * (2 * 6 + 18 * 12)
    assert f"{used['web']['tokens']:,}" in run(arguments).out


def test_explain_counts_steps_through_epochs():
    arguments = "explain web.parquet --batch-size 8 --steps 25 --json"
    (used,) = json.loads(run(arguments).out)["consumed"].values()
    assert (used["rows"], used["epochs"]) == (200, 2.5)


def test_yaml_reads_as_it_is_meant():
    Path("a.yaml").write_text(
        "mix:\n  weights: {no: 3e-1, en: 1e-1}\n  pipes:\n"
        "    no: &own {<<: {arange: 1, stages: []}, arange: 5}\n    en: {<<: *own}\n"
    )
    used = sp.from_config("a.yaml").seek(40).consumed()
    assert {name: own["epochs"] for name, own in used.items()} == {"no": 6, "en": 2}


def test_a_json_file_of_data_is_no_recipe():
    Path("row.json").write_text('{"name": "x", "stages": 1}')
    assert json.loads(run("dump row.json").out)["name"] == "x"


def test_pipes_functions_and_transforms_as_arguments(monkeypatch, tmp_path):
    Path("own.py").write_text(
        "import torch, shardpipe as sp\n"
        "def images(n): return sp.from_arrays(torch.arange(n * 48).byte().view(-1, 4, 4, 3))\n"
        "def first(pipe, limit): return pipe.header(limit)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    crop = {"apply": {"args": [{"RandomCrop": 2}, "RandomHorizontalFlip"], "seed": 3}}
    stages = [crop, {"zip": {"args": [{"arange": 5}]}}, {"own:first": 4}, {"map": "builtins:list"}]
    pipe = sp.from_config({"own:images": 5, "stages": stages})
    images = __import__("own").images(5)
    plain = images.apply(vision.RandomCrop(2), vision.RandomHorizontalFlip(), seed=3)
    torch.testing.assert_close(list(pipe), [[image, i] for i, image in enumerate(plain)][:4])


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        (["shufle"], r"try shuffle.*\n.*mix\.pipes\.a\.stages\[0\]\.shufle$"),
        (["shuffle", {"batch": {"size": 2}}], r"takes batch_size.*\n.*stages\[1\]\.batch$"),
        ([{"batch": 0}], r"at least 1.*\n.*stages\[0\]\.batch$"),
        ([{"pack": {"length": 4, "shift": "false"}}], r"true or false.*\n.*pack\.shift$"),
        ([{"map": "len"}], r"module:function.*\n.*stages\[0\]\.map\.fn$"),
        ([{"write": "x.jsonl"}], "there is no 'write'"),
        (["__class__"], "there is no '__class__'"),
        ([{"shuffle": None, "batch": 2}], r"one name.*\n.*stages\[0\]$"),
        ("shuffle", r"a list of stages.*\n.*mix\.pipes\.a$"),
    ],
)
def test_an_error_names_its_key(stages, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sp.from_config({"mix": {"pipes": {"a": {"arange": 3, "stages": stages}}}})


def test_an_error_in_a_pass_names_its_key():
    with pytest.raises(ValueError, match=r"the recipe:stages\[0\]\.map"):
        list(sp.from_config({"from_sequence": [1, -1], "stages": [{"map": "math:sqrt"}]}))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", "arange: 1\narange: 2", "'arange' stands twice"),
        ("a.json", '{"arange": 1, "arange": 2}', "'arange' stands twice"),
        ("a.yaml", "arange: !!python/object/apply:os.getpid []", "constructor"),
        ("a.toml", "arange = ", r"a\.toml is no valid recipe"),
        ("a.yaml", "&a {arange: 1, stages: [{zip: {args: [*a]}}]}", "nested"),
    ],
)
def test_a_bad_file_is_refused(name, text, message):
    Path(name).write_text(text)
    with pytest.raises(ValueError, match=message):
        sp.from_config(name)
