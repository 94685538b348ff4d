"""The package as its users get it: built from the tracked files, and run from elsewhere."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from jobs.parts import python

ROOT = Path(__file__).parents[1]
PROBE = """
import shardpipe as sp

def pipe():
    return sp.read_npy("rows.npy").batch(2).collate().concat(sp.from_sequence([sp.__file__]))
"""

pytestmark = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")


def git(folder, *args):
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    env |= {"GIT_CONFIG_GLOBAL": os.devnull} if folder != ROOT else {}
    return subprocess.check_output(["git", *args], cwd=folder, env=env, text=True)


def by_wheel(source):
    python("-m", "build", "--wheel", "--no-isolation", source, cwd=source.parent)
    (wheel,) = source.glob("dist/*.whl")
    return wheel


def by_git_url(source):
    git(source, "init", "--quiet")
    git(source, "add", ".")
    git(source, "-c", "user.name=Test", "-c", "user.email=test@example.com", "commit", "-mCopy")
    return f"git+{source.as_uri()}"


def files_of(package):
    paths = (path for path in package.rglob("*") if "__pycache__" not in path.parts)
    return {path.relative_to(package) for path in paths}


@pytest.mark.parametrize("requirement", [by_wheel, by_git_url])
def test_the_installed_package_runs_outside_the_checkout(tmp_path, requirement):
    source, target = tmp_path / "source", tmp_path / "target"
    for name in git(ROOT, "ls-files", "-z").split("\0"):
        if (ROOT / name).is_file():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, source / name)
    options = "--no-deps", "--no-index", "--no-build-isolation", "--target", target
    python("-m", "pip", "install", *options, requirement(source), cwd=tmp_path)

    assert {path.name for path in target.iterdir() if not path.suffix} == {"bin", "shardpipe"}
    assert files_of(target / "shardpipe") == files_of(source / "pipes" / "shardpipe")
    assert (target / "shardpipe" / "py.typed").is_file()

    np.save(tmp_path / "rows.npy", np.arange(3))
    (tmp_path / "probe.py").write_text(PROBE)
    command = ["-m", "shardpipe"] if requirement is by_wheel else [target / "bin" / "shardpipe"]
    env = {**os.environ, "PYTHONPATH": str(target)}
    lines = python(*command, "dump", "probe.py:pipe", cwd=tmp_path, env=env).splitlines()
    assert list(map(json.loads, lines)) == [[0, 1], [2], str(target / "shardpipe" / "__init__.py")]
    example = (ROOT / "README.md").read_text().split("```python\n")[1].split("```")[0]
    python("-c", example, cwd=tmp_path, env=env)
    assert (tmp_path / "tokens.bin").exists()
