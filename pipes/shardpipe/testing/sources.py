"""The conformance test for a `Source`."""

from __future__ import annotations

import copy
import pickle
from collections.abc import Callable
from functools import partial
from typing import Any

import cloudpickle
import numpy as np
from torch import Tensor

from shardpipe.core.block import Ints
from shardpipe.core.source import Source
from shardpipe.execution.cores import ThreadPool
from shardpipe.formats.custom.adapt import adapt
from shardpipe.formats.custom.calls import as_block
from shardpipe.formats.custom.source import CustomSource
from shardpipe.testing.transforms import is_same

_SAMPLED_ROWS, _THREADED_READS = 48, 32


def check_source(source: Source) -> None:
    """Raise an AssertionError that names the first rule which `source` breaks.

    It reads some dozens of rows in many ways, and compares them with single reads of those rows.
    """
    name = type(source).__name__
    try:
        _check(source)
    except _Broken as broken:
        raise AssertionError(f"{name} {broken}") from broken.__cause__
    except Exception as error:
        raise AssertionError(f"{name} fails: {error!r}") from error


class _Broken(Exception):
    pass


def _read(source: CustomSource, rows: Ints, *region: Any) -> list[Any]:
    """Straight from the source: no runner retries a read that fails here."""
    try:
        return as_block(source.fetch(rows, *region)).rows()
    except Exception as error:
        raise _Broken(f"fails on the rows {rows.tolist()!s:.60}: {error!r}") from error


def _compare(found: list[Any], wanted: list[Any], rows: Ints, problem: str) -> None:
    for row, one, other in zip(rows.tolist(), found, wanted, strict=True):
        if not is_same(one, other, tolerance=0):
            raise _Broken(f"{problem}. Row {row} gave {one!r:.200} in place of {other!r:.200}")


def _sample(source: CustomSource) -> Ints:
    """Both ends, both sides of some borders between files and groups, and random rows."""
    rng, size = np.random.default_rng(0), len(source)
    stored, files = source.row_groups(), source.file_offsets()
    borders = np.concatenate([stored.offsets if stored else [0], [0] if files is None else files])
    borders = rng.choice(borders, 8)
    rows = [0, size - 1], borders - 1, borders, rng.integers(size, size=_SAMPLED_ROWS)
    return np.unique(np.concatenate(rows).clip(0, size - 1))


def _check(given: Any) -> None:
    source = adapt(given)
    if len(source) < 2:
        raise _Broken(f"has {len(source)} rows; check one that has at least 2")
    rows = _sample(source)
    first, expected = [], {}
    for row in rows[:, None]:
        first += _read(source, row)
        expected[int(row[0])] = copy.deepcopy(first[-1])

    def check_read(read: Callable[[Ints], list[Any]], rows: Ints, problem: str) -> None:
        _compare(read(rows), [expected[row] for row in rows.tolist()], rows, problem)

    read, mixed = partial(_read, source), np.random.default_rng(1).permutation(rows)
    check_read(read, rows[-1:], "differs on a second read; a row must depend on its number alone")
    check_read(lambda _: first, rows, "writes to a result that it returned; return new memory")
    check_read(read, rows, "differs when rows are read together")
    check_read(read, mixed, "does not give rows in the order asked for")
    check_read(read, mixed[[0, 1, 0, 0]], "does not repeat a row that is asked for twice")
    for value in (value for row in read(rows) for value in row.values()):
        if isinstance(value, Tensor):
            value.detach().zero_()
    check_read(read, rows, "returns memory that it keeps, which a user may write to; copy it")

    try:
        restored = adapt(pickle.loads(cloudpickle.dumps(given)))
    except Exception as error:
        remedy = "make its handles in open()"
        raise _Broken(f"cannot be pickled, as workers need; {remedy}: {error!r}") from error
    check_read(partial(_read, restored), mixed, "differs after pickling, as in a worker process")
    if restored.fingerprint() != source.fingerprint():
        raise _Broken("has another length, fingerprint or row groups when it is asked again")

    if source.caller.thread_safe:
        turns, pool = [np.roll(mixed, n) for n in range(_THREADED_READS)], ThreadPool(4)
        try:
            found = [row for part in pool.map(read, turns) for row in part]
        finally:
            pool.close()
        problem = 'differs when threads share it; leave out cost = "nogil"'
        check_read(lambda _: found, np.concatenate(turns), problem)

    for row in rows.tolist():
        source.origin(row)
    source.caller.text("version")
    for column in first[0]:
        source.lengths(column)
    if source.stated:
        source.read(rows)  # which compares the lengths
    _check_parts(source, mixed, [expected[row] for row in mixed.tolist()])


def _check_parts(source: CustomSource, rows: Ints, whole: list[Any]) -> None:
    for name in whole[0] if source.caller.has("select") else ():
        found = _read(adapt(source.caller.ask("select", [name])), rows)
        wanted = [{name: row[name]} for row in whole]
        _compare(found, wanted, rows, f"differs after select([{name!r}])")
    shapes = {k: v.shape for k, v in whole[0].items() if getattr(v, "ndim", 0)}
    if source.caller.has("read_region") and shapes:
        sizes = map(min, zip(*shapes.values(), strict=False))  # of the axes that all arrays have
        region = tuple(slice(n // 2, n) for n in sizes)
        wanted = [{k: v[region] if k in shapes else v for k, v in row.items()} for row in whole]
        _compare(_read(source, rows, region), wanted, rows, f"differs in read_region of {region}")
