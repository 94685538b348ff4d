import importlib
import multiprocessing
import os
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

SCRIPTS = Path(__file__).parent.parent / "scripts"


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS)
    return importlib.import_module


def train(folder, *args):
    command = [sys.executable, SCRIPTS / "train.py", *args]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


def test_training_resumes_on_more_ranks_with_each_row_once(tmp_path):
    tokens = np.random.default_rng(0).integers(0, 2**16, 3000, dtype=np.uint16)
    tokens[:1001].tofile(tmp_path / "bare.bin")
    header = np.zeros(256, np.int32)
    header[:3] = 20240520, 1, 1999
    (tmp_path / "headed.bin").write_bytes(header.tobytes() + tokens[1001:].tobytes())

    result = train(tmp_path, "headed.bin", "bare.bin", "--length", "16")

    assert result.returncode == 0, result.stdout + result.stderr
    rows = 1001 // 16 + 1999 // 16
    assert f"each of the {rows} rows was delivered exactly once" in result.stdout
    assert re.findall(r"rank \d of (\d): [1-9]", result.stdout).count("3") == 3
    assert re.findall(r"step (\d)/4  loss \d", result.stdout) == ["1", "2", "3", "4"]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["few.bin"], "found 3 rows of 128 tokens"),
        (["few.bin", "--dtype", "int64"], "not a whole number of int64 tokens"),
        (["few.bin", "--length", "1"], "--length of 2 or more"),
        (["absent.bin"], "absent.bin is not a readable file"),
    ],
)
def test_unusable_input_is_a_one_line_error(tmp_path, args, message):
    np.arange(401, dtype=np.uint16).tofile(tmp_path / "few.bin")
    result = train(tmp_path, *args)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1 and message in line


@pytest.mark.parametrize(
    ("delivered", "message"),
    [
        ([[0, 1], [2, 3]], "1 missing and 0 surplus"),
        ([[0, 1], [2, 3], [2, 3], [2, 3]], "0 missing and 1 surplus"),
        ([[0, 1], [0, 1], [2, 3]], "1 missing and 1 surplus"),
        ([[1, 0], [2, 3], [2, 3]], "1 missing and 1 surplus"),
    ],
)
def test_the_once_each_check_can_fail(script, delivered, message):
    require_once_each = script("train").require_once_each
    rows = np.array([[0, 1], [2, 3], [2, 3]], np.uint16)
    require_once_each([rows], [rows[2:], rows[:2].astype(np.int64)])
    with pytest.raises(SystemExit, match=message):
        require_once_each([rows], [np.array(delivered)])


@pytest.mark.parametrize(("rate", "met"), [(59, False), (60, True)])
def test_the_benchmark_holds_us_to_the_fastest_setup_of_any_peer(script, rate, met):
    harness = script("bench.harness")
    ours = harness.Contender("ours", None)
    peers = [*harness.with_workers("a", print), *harness.with_workers("b", print)]
    rates = dict(zip([ours, *peers], [[rate], [10], [5], [1], [20]], strict=True))
    results = harness.judge([ours], peers, rates, 3, "rows")
    expected = [("ours", met), ("b (2 workers)", None), ("a (0 workers)", None)]
    assert [(result.name, result.met) for result in results] == expected


def test_the_benchmark_holds_our_workers_to_the_peers_workers(script):
    harness = script("bench.harness")
    ours, peers = harness.our_ways(print, print), harness.with_workers("a", print)
    rates = dict(
        zip([*ours, *peers], [[50, 25, 90], [6, 3, 1], [20, 10, 20], [5, 2.5, 5]], strict=True)
    )
    results = harness.judge(ours, peers, rates, 3, "rows")
    assert [(result.ratio, result.met) for result in results[:2]] == [
        ("2.50x", False),
        ("1.20x", True),
    ]


def test_paired_rounds_take_turns_to_go_first(script):
    clock = iter(range(6))
    pairs = script("bench.harness").time_pairs(clock.__next__, clock.__next__, 0, 3)
    assert pairs == [(0, 1), (3, 2), (4, 5)]


def test_the_wide_summary_counts_medians_and_lists_the_worst_case_first(script):
    wide = script("bench.workloads.wide")
    cases = {"level": [[0.1, 1, 1], [2, 2], [3, 3]], "slow": [[0.4, 0.5, 0.8], [4, 4], [1, 1]]}
    ratios = {name: dict(zip(wide.WAYS, ways, strict=True)) for name, ways in cases.items()}
    tables, results = wide.summarise(ratios)
    assert [(result.ratio, result.measured, result.met) for result in results] == [
        ("0.75x", "1 of 2 (50%)", False),
        ("3.00x", "2 of 2 (100%)", True),
        ("2.00x", "2 of 2 (100%)", True),
    ]
    assert re.findall(r"\| `(\w+)` +\| (.+?) +\|", tables) == [
        ("slow", "**0.50** (0.45 to 0.65)"),
        ("level", "1.00 (0.55 to 1.00)"),
    ]


def test_a_compared_version_has_its_own_package_and_cache_folder(script, tmp_path):
    (tmp_path / "shardpipe.py").write_text("print('imported')")
    with script("bench.against").start_version(tmp_path, tmp_path / "cache") as version:
        assert version(pkgutil.resolve_name, "shardpipe:__file__") == str(tmp_path / "shardpipe.py")
        assert version(os.getenv, "SHARDPIPE_CACHE") == str(tmp_path / "cache")
        assert version(multiprocessing.parent_process) is None  # or shardpipe acts as in a worker
        with pytest.raises(SystemExit, match="failed"):
            version(int, "not a number")


def test_an_unknown_commit_is_refused(script, tmp_path):
    with pytest.raises(SystemExit, match="cannot archive 'no-such-commit'"):
        script("bench.against").extract_package("no-such-commit", tmp_path)


def test_killed_jobs_that_tokenise_pack_and_mix_lose_and_repeat_nothing():
    from tokenizers import Tokenizer

    try:
        Tokenizer.from_pretrained("openai-community/gpt2")
    except Exception as error:
        pytest.skip(f"the gpt2 tokenizer cannot be fetched: {error}")
    command = [sys.executable, SCRIPTS / "chaos.py", "--rounds", "2"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert "OK after 2 kills" in result.stdout, result.stdout + result.stderr


def test_the_chart_shows_the_table(script):
    chart = script("bench.chart")
    drawn = chart.chart(chart.PAGE.read_text())
    assert drawn == chart.PAGE.with_suffix(".svg").read_text() and ">tokens<" in drawn
