"""The `shardpipe` command. Importing torch is slow, so most commands run in a fork."""

import json
import multiprocessing
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest

from jobs.parts import python
from shardpipe.cli.main import main

COMMAND = Path(sysconfig.get_path("scripts"), "shardpipe")
PIPES = """
import os
import shardpipe as sp
from neighbour import ROWS

print("chatter")
pipe = sp.arange(ROWS).map(lambda x: {"id": x}).batch(2).collate()
endless = sp.arange(ROWS).cycle()
broken = sp.arange(ROWS).map(lambda x: {0: "a", 1: "b"}[x])
broken_afar = sp.from_sequence("01x").map(int).prefetch(processes=1)
opaque = sp.from_sequence([object()])
noisy = sp.arange(2).map(lambda x: os.write(1, b"noise"))

def build():
    return pipe
"""
BATCHES = [{"id": [0, 1]}, {"id": [2]}]


@pytest.fixture(autouse=True)
def in_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("plans.py").write_text(PIPES)
    Path("neighbour.py").write_text("ROWS = 3")
    np.save("a.npy", np.arange(4).reshape(2, 2))
    np.arange(5, dtype="u4").tofile("t.bin")


def dump(arguments):
    """The exit code, the parsed lines of stdout, and stderr."""

    def run():
        with open("out", "w") as out, open("err", "w") as err:
            os.dup2(out.fileno(), 1)
            os.dup2(err.fileno(), 2)
        sys.stdout, sys.stderr = os.fdopen(1, "w"), os.fdopen(2, "w")
        main(["dump", *arguments.split()])

    child = multiprocessing.get_context("fork").Process(target=run)
    child.start()
    child.join()
    lines = Path("out").read_text().splitlines()
    return child.exitcode, list(map(json.loads, lines)), Path("err").read_text()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("a.npy", [[0, 1], [2, 3]]),
        ("*.npy --limit 1", [[0, 1]]),
        ("t.bin --length 2 --dtype uint32", [{"input_ids": [0, 1]}, {"input_ids": [2, 3]}]),
        ("plans.py:pipe", BATCHES),
        ("plans:pipe", BATCHES),
        ("plans.py:build", BATCHES),
        ("plans.py:endless --limit 4", [0, 1, 2, 0]),
        ("plans.py:noisy", [5, 5]),
    ],
)
def test_dump_prints_json_lines_and_nothing_else(arguments, expected):
    assert dump(arguments)[:2] == (0, expected)


@pytest.mark.parametrize(
    ("arguments", "lines", "words"),
    [
        ("gone.npy", [], "no file matches 'gone.npy'"),
        ("t.bin", [], "--length"),
        ("plans.py", [], "plans.py:pipe"),
        ("gone.py:pipe", [], "gone.py"),
        ("gone:pipe", [], "No module named 'gone'"),
        ("plans.py:typo", [], "'typo'"),
        ("plans.py:ROWS", [], "not a Pipe"),
        ("plans.py:opaque", [], "map()"),
        ("plans.py:broken", ["a", "b"], "plans.py:9, on row 2"),
        ("plans.py:broken_afar", [0, 1], "plans.py:10, on row 2"),
    ],
)
def test_an_error_is_one_line(arguments, lines, words):
    code, printed, errors = dump(arguments)
    (error,) = errors.removeprefix("chatter\n").splitlines()
    assert (code, printed) == (1, lines)
    assert error.startswith("Error: ") and words in error and "Traceback" not in error


def test_a_traceback_is_there_on_request():
    assert "in <lambda>" in dump("plans.py:broken --traceback")[2]


def test_the_installed_command_ends_quietly_when_its_reader_leaves():
    command = [COMMAND, "dump", "plans:endless"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as job:
        assert job.stdout.readline() == b"0\n"
        job.stdout.close()
        assert job.stderr.read() == b"chatter\n"


def test_help_imports_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "shardpipe", "dump", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout.startswith("Usage: shardpipe dump")
    imported = {line.split()[-1] for line in done.stderr.splitlines()}
    assert "click" in imported and not imported & {"torch", "numpy"}


def test_importing_opens_nothing_and_leaves_heavy_modules_for_later():
    code = """
import os, sys, threading
def resources():
    return os.listdir("/dev/fd"), threading.enumerate()
import shardpipe as sp
print(sorted({"torch", "numpy"} & set(sys.modules)))
import torch
before, modules = resources(), set(sys.modules)
print(list(sp.arange(2)), resources() == before)
print(sorted({"pyarrow", "torchdata", "tqdm", "torch._dynamo"} & set(sys.modules) - modules))
"""
    assert python("-c", code).splitlines() == ["[]", "[0, 1] True", "[]"]
