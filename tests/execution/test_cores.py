"""torch's threads hang in a child that was forked after they ran."""

import subprocess
import sys

import numpy as np
import pytest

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


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells of an earlier fork")
@pytest.mark.parametrize(
    ("parent", "child"), [("compute()", "read(True), read(False)"), ("read(False)", "compute()")]
)
def test_reading_hangs_no_fork(tmp_path, parent, child):
    np.save(tmp_path / "x.npy", np.ones((400, 8192), np.uint8))
    script = SCRIPT.format(parent=parent, child=child)
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
