"""The habits that all commands share, and each of them as a process of its own."""

import os
import subprocess
import sys

import pytest

from jobs.parts import python
from shell import COMMAND, run


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("explain plans.py:job --world-size 4 --rank 1", "sharding_filter(1 of 4)"),
        ("check plans.py:job --world-size 3 --workers 2", "no faults"),
        ("locate data --row 7 --world-size 2", "epoch 0, step 3, rank 1"),
        ("profile plans.py:pipe", "bottleneck: "),
        ("index data --show", "b.jsonl"),
        ("layout (4,3):(1,4)", "3  7 11"),
    ],
)
def test_each_command_as_installed(arguments, words):
    done = subprocess.run([COMMAND, *arguments.split()], capture_output=True, text=True, check=True)
    assert words in done.stdout and done.stderr in ("", "chatter\n")


def test_the_installed_command_ends_quietly_when_its_reader_leaves():
    command = [COMMAND, "dump", "plans:endless"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as job:
        assert job.stdout.readline() == b"0\n"
        job.stdout.close()
        assert job.stderr.read() == b"chatter\n"
    assert job.returncode == 0


@pytest.mark.parametrize(
    ("arguments", "lines", "words"),
    [
        ("dump gone.npy", [], "no file matches 'gone.npy'"),
        ("dump t.bin", [], "--length"),
        ("dump plans.py", [], "plans.py:pipe"),
        ("dump gone.py:pipe", [], "gone.py"),
        ("dump gone:pipe", [], "No module named 'gone'"),
        ("dump plans.py:typo", [], "'typo'"),
        ("dump plans.py:ROWS", [], "not a Pipe"),
        ("dump plans.py:opaque", [1], "map() in dump, on row 1"),
        ("dump plans.py:broken", ["a", "b"], "plans.py:9, on row 2"),
        ("dump plans.py:broken_afar", [0, 1], "plans.py:10, on row 2"),
        ("dump plans.py:meshed", [], "no process group here"),
        ("dump plans.py:pipe --world-size 2", [], "add sharding_filter()"),
        ("dump plans.py:pipe --columns nope", [], "['id']"),
        ("dump plans.py:pipe --length 2", [], "for a data path"),
        ("dump plans.py:endless -o x.jsonl", [], "--limit"),
        ("dump data --rank 1", [], "--world-size"),
        ("dump data --world-size 2 --rank 2", [], "range(2)"),
        ("dump data --world-size 2 --step 5", [], "has 5 steps"),
        ("dump plans.py:stream --step 5", [], "past the end"),
        ("dump data --state plans.py", [], "plans.py is not Pipe.state_dict()"),
        ("dump data --state plans.py --epoch 1", [], "leave out"),
        ("dump data --limit -1", [], "--limit"),
        ("dump data --option x", [], "NAME=VALUE"),
        ("dump data --overwrite", [], "need -o"),
        ("dump", [], "TARGET"),
        ("dunp", [], "dunp"),
        ("--nope", [], "--nope"),
        ("locate data --row 10", [], "has 10 rows"),
        ("locate plans.py:stream --row 1", [], "no rank gets 'row 1'"),
        ("layout (4,3", [], "looks like"),
        ("layout (4,3):(1,2,3)", [], "(1, 2, 3)"),
    ],
)
def test_an_error_is_one_line(arguments, lines, words):
    done = run(arguments)
    (error,) = done.err.removeprefix("chatter\n").splitlines()
    assert done.code != 0 and done.values == lines
    assert error.startswith("Error: ") and words in error and "Traceback" not in error


def test_a_traceback_is_there_on_request():
    assert "in <lambda>" in run("dump plans.py:broken --traceback").err


@pytest.mark.parametrize("command", ["dump data", "check data", "locate data --row 1"])
def test_progress_shows_only_on_a_terminal(command):
    plain, shown = run(command), run(command, terminal=2)
    assert plain.err == "" and "/s]" in shown.err and shown.out == plain.out


def test_the_shell_completes_commands_and_options():
    def completed(words):
        asked = {"COMP_WORDS": words, "COMP_CWORD": str(len(words.split()) - 1)}
        env = {**os.environ, "_SHARDPIPE_COMPLETE": "bash_complete", **asked}
        return subprocess.run([COMMAND], env=env, capture_output=True, text=True).stdout.split()

    assert completed("shardpipe ch") == ["plain,check"]
    assert completed("shardpipe dump --wor") == ["plain,--world-size"]
    assert completed("shardpipe dump da") == ["file,da"]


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
