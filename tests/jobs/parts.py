"""Users' code for the tests, in a module that a spawned process can import."""

import io
import json
import os
import random
import runpy
import socket
import subprocess
import sys
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

import shardpipe as sp

START_METHODS = ("fork", "spawn", "forkserver")
KINDS = "indexed", "mix", "streamed", "ended", "streamed mix", "own data", "own rows"


def python(*args, **options):
    """Run an interpreter to its end, and return what it printed."""
    command = [sys.executable, *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def torchrun(job, ranks, folder):
    """Run a job on loopback, and return each thing that its ranks saw as a list by rank."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={port}"
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    env["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])
    env["HF_HUB_OFFLINE"] = "1"
    python(
        "-m",
        "torch.distributed.run",
        *options,
        Path(__file__).with_name(f"{job}.py"),
        folder,
        env=env,
    )
    reports = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]
    return {name: [report[name] for report in reports] for name in reports[0]}


def example(name):
    """Run an example's `main` in this process, and return what it printed."""
    script = Path(__file__).parents[2] / "scripts" / "examples" / f"{name}.py"
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(str(script))["main"](Path(folder))
    return printed.getvalue()


def loader(dataset, workers=2, method="fork", **options):
    if workers:
        options = {"multiprocessing_context": method, "timeout": 100, **options}
    return DataLoader(dataset, batch_size=None, num_workers=workers, **options)


def drain(batches):
    """`list`, but stops the workers after an error. The collector would wait 5 s for each."""
    iterator = iter(batches)
    try:
        return list(iterator)
    finally:
        getattr(iterator, "_shutdown_workers", lambda: None)()


def with_worker(row):
    return get_worker_info().id, row


def with_pid(row):
    return os.getpid(), row


def draws(_):
    return torch.rand((), dtype=torch.float64).item(), np.random.rand(), random.random()


class SplitsItself(IterableDataset):
    def __init__(self, n):
        self.n = n

    def __iter__(self):
        info = get_worker_info()
        return iter(range(info.id, self.n, info.num_workers) if info else range(self.n))


class ShufflesItself(IterableDataset):
    """Draws from all three global generators, at its start and on the way."""

    def __init__(self, n):
        self.n = n

    def __iter__(self):
        rows = np.random.permutation(torch.randperm(self.n).numpy()).tolist()
        while rows:
            yield rows.pop(random.randrange(len(rows)))


class Several(IterableDataset):
    """Runs named pipes in turn, so that one start of the workers serves them all."""

    def __init__(self, **pipes):
        self.pipes = pipes

    def __iter__(self):
        return ((name, row) for name, pipe in self.pipes.items() for row in pipe)


def by_name(pairs):
    rows = {}
    for name, row in pairs:
        rows.setdefault(name, []).append(row)
    return rows


class BadRow(Exception):
    """Plain pickling cannot rebuild it, because `args` is not what `__init__` takes."""

    def __init__(self, row, *, reason):
        super().__init__(f"row {row} is {reason}")
        self.row = row


def fails_at_13(row):
    if row == 13:
        raise BadRow(row, reason="unlucky")
    return row


def checkpointed(kind, **where):
    """A pipe for each kind of state."""
    rows = sp.arange(90).shuffle()
    own = int(os.environ.get("RANK", 0)) + 2
    if kind == "own data":
        return rows.filter(lambda x: x % own > 0).unsharded().batch(2)
    if kind == "own rows":
        return sp.arange(10 * own).unsharded().batch(own)
    if kind.endswith("mix"):
        rows = sp.mix({"a": rows, "b": sp.arange(999)[100:]}, [1, 2])
    if kind in ("indexed", "mix"):
        return rows.sharding_filter(**where).batch(2)
    shard = rows.sharding_filter(uneven="allow", **where)
    return shard.filter(lambda x: x % 3 > 0).shuffle(buffer_size=4).batch(2)


def rank_epochs(pipe, queue):
    """What a launcher's child sees: an epoch alone, then two from workers of its own."""
    queue.put([list(pipe), list(loader(pipe)), list(loader(pipe))])
