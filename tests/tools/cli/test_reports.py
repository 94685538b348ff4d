"""The commands that answer a question, and the manual's examples of them."""

import os
import re
from pathlib import Path

import pytest

from shell import run

PAGE = Path(__file__).parents[3] / "docs" / "guides" / "debugging.md"


def test_explain_as_json():
    (report,) = run("explain plans.py:job --world-size 4 --rank 1 --json").values
    assert [stage["outputs"] for stage in report["stages"]] == [40, 40, 10, 4]
    assert "steps: equal on all ranks" in report["notes"]


def test_check_fails_when_the_ranks_shuffle_differently():
    done = run("check plans.py:seeded --world-size 2")
    assert done.code == 1 and "rank 0 has shuffle(seed=0) where rank 1 has" in done.out
    assert re.search(r"\d+ rows of arange are missing, such as row \d+", done.out)


def test_check_takes_the_pipes_own_world_size():
    done = run("check plans.py:fixed --json")
    assert done.code == 0 and done.values[0]["steps"] == [2] * 8


def test_check_finds_a_function_that_builds_another_pipe_each_time():
    code = "import itertools, shardpipe as sp\nseeds = itertools.count()\n"
    code += "pipe = lambda: sp.arange(8).shuffle(seed=next(seeds)).sharding_filter()"
    Path("odd.py").write_text(code)
    assert run("check odd.py:pipe --world-size 4").code == 1


@pytest.mark.parametrize(
    ("arguments", "hits"),
    [
        ("data --row 7 --world-size 3", [(2, 1)]),
        ("data --row 1 --file b.jsonl --world-size 3", [(2, 1)]),
        ("plans.py:endless --row 1", [(1, 0)]),
        ("plans.py:endless --row 1 --steps 7", [(1, 0), (4, 0)]),
        ("plans.py:stream --row 14 --world-size 2", [(1, 1)]),
        ("plans.py:lockstep --row 13 --world-size 2", [(2, 1)]),
    ],
)
def test_locate(arguments, hits):
    (report,) = run(f"locate {arguments} --json").values
    assert [(hit["step"], hit["rank"]) for hit in report["hits"]] == hits


def test_locate_in_a_stream_of_files():
    code = "import shardpipe as sp\npipe = sp.read('data', index=False).unsharded()"
    Path("files.py").write_text(code)
    (report,) = run("locate files.py:pipe --row 1 --file b.jsonl --json").values
    assert report["hits"] == [{"step": 7, "rank": 0}]
    assert "pass --file" in run("locate files.py:pipe --row 1").err


def test_locate_and_dump_take_the_epoch_that_the_script_set():
    ((row, *_),) = run("dump plans.py:later --step 2 --limit 1").values
    (report,) = run(f"locate plans.py:later --row {row} --json").values
    assert (report["epoch"], report["hits"]) == (3, [{"step": 2, "rank": 0}])


def test_profile_as_json():
    (report,) = run("profile plans.py:job --world-size 2 --steps 3 --json").values
    assert report["steps"] == 3 and report["bottleneck"] in [s["stage"] for s in report["stages"]]


def test_index_builds_shows_and_clears(cache_folder):
    def indexed(arguments):
        (report,) = run(f"index {arguments} --json").values
        return [Path(index["file"]).name for index in report["indexes"]]

    assert indexed("") == []
    assert indexed("data") == indexed("") == ["a.jsonl", "b.jsonl"]
    (cache_folder / "mine").touch()
    assert indexed("--clear") == [] and os.listdir(cache_folder) == ["mine"]


def test_layout_as_json():
    (report,) = run("layout (2,3):(1,2) --json").values
    assert report == {"shape": [2, 3], "stride": [1, 2], "size": 6, "offsets": [0, 2, 4, 1, 3, 5]}


def test_the_manual_shows_real_output():
    text = PAGE.read_text()
    setup, script = re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)[:2]
    exec(setup, {})
    Path("train.py").write_text(script)
    examples = re.findall(r"^\$ shardpipe (.*)\n((?:(?!\$|```).*\n)*)", text, re.MULTILINE)
    assert len(examples) >= 4
    for arguments, shown in examples:
        done = run(arguments, terminal=1)
        assert (done.out, done.err) == (shown, "")


def test_stages_that_the_options_add_are_built_at_the_command_line():
    for target, sites in ("data", []), ("plans.py:endless", ["plans.py:8"] * 2):
        (report,) = run(f"explain {target} --shuffle 0 --batch-size 2 --json").values
        found = [os.path.basename(stage["site"]) for stage in report["stages"]]
        assert [site for site in found if site != "the command line"] == sites
