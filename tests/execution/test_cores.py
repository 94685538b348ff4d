"""A process's share of the cores, and torch's threads, which hang in the child of a fork."""

import os
import subprocess
import sys

import numpy as np
import pytest

from shardpipe.execution import cores

# Each thread that enters Python takes a number. The child of a fork goes on from the parent's last.
GLOO = """
import ctypes, os, threading, torch.distributed as dist
from shardpipe import Pipe
api = ctypes.pythonapi
api.PyThreadState_Get.restype = ctypes.c_void_p

def take_number():
    note = lambda: found.append(api.PyThreadState_GetID(ctypes.c_void_p(api.PyThreadState_Get())))
    found, thread = [], threading.Thread(target=note)
    thread.start(), thread.join()
    return found[0] % 256

os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # so that the caller overtakes gloo
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
for _ in range(100):
    dist.all_gather_object([None], 1)
    if not (pid := os.fork()):
        os._exit(take_number())
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == take_number()
dist.destroy_process_group()
"""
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


@pytest.mark.skipif(sys.version_info >= (3, 11, 10), reason="such a fork is safe")
def test_a_fork_waits_until_gloo_has_left_python():
    subprocess.run([sys.executable, "-c", GLOO], check=True, timeout=100)
