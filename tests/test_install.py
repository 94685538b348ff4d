"""The package as its users get it: built from the tracked files, in an environment of its own."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from configparser import ConfigParser
from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import pytest
from packaging.requirements import Requirement

from jobs.parts import python

ROOT = Path(__file__).parents[1]
PROBE = """
from importlib.util import find_spec
import shardpipe as sp

assert not any(map(find_spec, ["lightning", "pytest", "transformers"]))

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


def needed(requirements, extras=()):
    """The installed distributions that these requirements lead to."""
    for wanted in map(Requirement, requirements):
        if not wanted.marker or any(wanted.marker.evaluate({"extra": e}) for e in ("", *extras)):
            yield (found := distribution(wanted.name))
            yield from needed(found.requires or (), wanted.extras)


def environment(folder):
    """A new one with only the declared dependencies, which are linked and not downloaded."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    (setup := ConfigParser()).read(ROOT / "setup.cfg")
    declared = setup["options"]["install_requires"].strip().splitlines()
    for found in needed([*declared, "setuptools"]):
        for name in {
            line.split("/")[0].split(",")[0] for line in found.read_text("RECORD").split()
        }:
            if not os.path.lexists(packages / name):
                (packages / name).symlink_to(found.locate_file(name))
    return packages


def files_of(package):
    paths = (path for path in package.rglob("*") if "__pycache__" not in path.parts)
    return {path.relative_to(package) for path in paths}


@pytest.mark.parametrize("requirement", [by_wheel, by_git_url])
def test_the_installed_package_runs_outside_the_checkout(tmp_path, requirement):
    source, home = tmp_path / "source", tmp_path / "environment"
    for name in git(ROOT, "ls-files", "-z").split("\0"):
        if (ROOT / name).is_file():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, source / name)
    packages, program = environment(home), home / "bin" / "python"
    before, installed = set(packages.iterdir()), packages / "shardpipe"
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}

    def run(*command):
        return subprocess.check_output(command, cwd=tmp_path, env=env, text=True, timeout=200)

    pip = sys.executable, "-m", "pip", "--python", program
    run(*pip, "install", "--no-index", "--no-build-isolation", "--no-compile", requirement(source))
    assert {path for path in packages.iterdir() if not path.suffix} - before == {installed}
    assert files_of(installed) == files_of(source / "pipes" / "shardpipe")
    assert (installed / "py.typed").is_file()
    shutil.rmtree(source)

    np.save(tmp_path / "rows.npy", np.arange(3))
    (tmp_path / "probe.py").write_text(PROBE)
    by_module = requirement is by_wheel
    command = [program, "-m", "shardpipe"] if by_module else [home / "bin" / "shardpipe"]
    lines = run(*command, "dump", "probe.py:pipe").splitlines()
    assert list(map(json.loads, lines)) == [[0, 1], [2], str(installed / "__init__.py")]
    example = (ROOT / "README.md").read_text().split("```python\n")[1].split("```")[0]
    run(program, "-c", example)
    assert (tmp_path / "tokens.bin").exists()
