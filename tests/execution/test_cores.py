"""A process's share of the cores, and torch's threads, which hang in the child of a fork."""

import os
import subprocess
import sys

import numpy as np
import pytest

from shardpipe.execution import cores

SCRIPT = """
import os, signal, torch
torch.set_num_threads(2)

def read(widen):
    import shardpipe as sp
    assert len(list(sp.read_tokens("x.npy", 8192) if widen else sp.read_npy("x.npy"))) == 400

def compute():
    assert (torch.ones(2**22) * 2).sum() == 2**23

{parent}
if not (pid := os.fork()):
    signal.alarm(20)
    {child}
    os._exit(0)
assert os.waitpid(pid, 0)[1] == 0
"""


@pytest.mark.parametrize(
    ("parent", "child"), [("compute()", "read(True), read(False)"), ("read(True)", "compute()")]
)
def test_reading_hangs_no_fork(tmp_path, parent, child):
    np.save(tmp_path / "x.npy", np.ones((400, 8192), np.uint8))
    script = SCRIPT.format(parent=parent, child=child)
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


V1 = {"cpu,cpuacct/cpu.cfs_quota_us": "1200000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("own", "launchers", "ranks", "files", "expected"),
    [
        (64, 64, 1, {}, 64),
        (64, 64, 8, {}, 8),
        (8, 64, 8, {}, 8),  # each rank is bound to its cores
        (2, 2, 8, {}, 1),
        (64, 64, 2, {"job/step/cpu.max": "max 100000", "job/cpu.max": "550000 100000"}, 3),
        (64, 64, 1, V1, 12),
        (64, 64, 1, V1 | {"cpu,cpuacct/cpu.cfs_quota_us": "-1"}, 64),
    ],
)
def test_the_pool_has_the_cores_that_this_process_may_use(
    tmp_path, monkeypatch, own, launchers, ranks, files, expected
):
    for name, text in {"own": "4:cpu,cpuacct:/outside\n0::/job/step\n", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(cores, "_CGROUPS", tmp_path)
    monkeypatch.setattr(cores, "_OWN_CGROUPS", tmp_path / "own")
    affinity = {0: range(own), os.getppid(): range(launchers)}
    monkeypatch.setattr(os, "sched_getaffinity", affinity.get, raising=False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    assert cores.default_threads() == expected
