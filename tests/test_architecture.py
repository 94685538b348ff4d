"""The rules of docs/architecture.md."""

import ast
import dataclasses
import graphlib
import subprocess
import sys
from pathlib import Path

import grimp
import pytest

import shardpipe as sp
from shardpipe.core.node import Node

PACKAGE = Path(sp.__file__).parent
LAYERS = [
    "__main__ tools.cli",
    "readers constructors testing",
    "pipe",
    "tools formats.writing.write",
    "session integrations",
    "stages",
    "formats vision",
    "media storage",
    "execution",
    "state",
    "plan",
    "core",
    "index kernels pretty",
]
DEPTHS = {
    f"shardpipe.{name}.": depth for depth, names in enumerate(LAYERS) for name in names.split()
}
STARTERS = {
    "Thread",
    "Timer",
    "Process",
    "ThreadPoolExecutor",
    "ProcessPoolExecutor",
    "Popen",
    "fork",
}


@pytest.fixture(scope="module")
def imports():
    graph = grimp.build_graph("shardpipe", exclude_type_checking_imports=True, cache_dir=None)
    modules = graph.modules - {"shardpipe"}  # which only lists the public names
    return {module: graph.find_modules_directly_imported_by(module) & modules for module in modules}


def depth_of(module):
    return DEPTHS[max((name for name in DEPTHS if f"{module}.".startswith(name)), key=len)]


def trees(outside):
    for path in PACKAGE.rglob("*.py"):
        if outside not in path.relative_to(PACKAGE).parts:
            yield path.relative_to(PACKAGE), ast.parse(path.read_text())


def foreign_names(tree):
    """The dotted names that a module takes from other libraries, or looks up in them."""
    roots = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            roots |= {own.asname or own.name.split(".")[0]: own.name for own in node.names}
        elif isinstance(node, ast.ImportFrom):
            roots |= {own.asname or own.name: f"{node.module}.{own.name}" for own in node.names}
    roots = {name: path for name, path in roots.items() if not path.startswith("shardpipe")}
    yield from roots.values()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            first, _, rest = ast.unparse(node).partition(".")
            if first in roots and rest.replace(".", "").isidentifier():
                yield f"{roots[first]}.{rest}"


def test_imports_run_downward_with_no_cycle(imports):
    pairs = [(module, other) for module, others in imports.items() for other in others]
    assert [pair for pair in pairs if depth_of(pair[0]) > depth_of(pair[1])] == []
    graphlib.TopologicalSorter(imports).prepare()


def test_only_execution_starts_threads_and_processes():
    names = [(path, name) for path, tree in trees("execution") for name in foreign_names(tree)]
    assert [pair for pair in names if pair[1].rpartition(".")[2] in STARTERS] == []


def test_only_integrations_use_private_names_of_other_libraries():
    def is_private(name):
        root, *parts = name.split(".")
        hidden = any(part[0] == "_" and part[-2:] != "__" for part in parts)
        return hidden and root not in sys.stdlib_module_names

    names = [(path, name) for path, tree in trees("integrations") for name in foreign_names(tree)]
    assert [pair for pair in names if is_private(pair[1])] == []


def test_nodes_are_small_and_frozen():
    members = {*dir(Node), *(field.name for field in dataclasses.fields(Node))}
    assert len({name for name in members if name[0] != "_"}) <= 12
    kinds = [Node, type(sp.arange(1)._node)]
    for kind in kinds:
        kinds += kind.__subclasses__()
    assert len(set(kinds)) > 40 and all(kind.__dataclass_params__.frozen for kind in kinds)


def test_no_folder_has_over_twenty_files():
    counts = {
        path.parent: len(list(path.parent.glob("*.py"))) for path in PACKAGE.rglob("__init__.py")
    }
    assert {folder.name: count for folder, count in counts.items() if count > 20} == {}


def test_pipes_of_arrays_import_only_what_scripts_gpu_asks_for():
    pipe = "sp.read_npy and list(sp.arange(10**5).shuffle().batch(8).collate())"
    program = f"import sys, shardpipe as sp; {pipe}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    unwanted = "bracex cachetools google_crc32c msgspec numba pyarrow simplejpeg torchdata"
    assert set(unwanted.split()) & set(loaded) == set()
