"""Users' code for the tests, in a module that a spawned process can import."""

import os
import random
import subprocess
import sys

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

START_METHODS = ("fork", "spawn", "forkserver")


def python(*args, **options):
    """Run an interpreter to its end, and return what it printed."""
    command = [sys.executable, *map(str, args)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=200, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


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
        iterator._shutdown_workers()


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


def rank_epochs(pipe, queue):
    """What a launcher's child sees: an epoch alone, then two from workers of its own."""
    queue.put([list(pipe), list(loader(pipe)), list(loader(pipe))])
