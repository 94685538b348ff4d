"""The conformance test for a `Transform`."""

from __future__ import annotations

import copy
import math
import pickle
from collections.abc import Iterable, Mapping
from itertools import islice, pairwise
from typing import Any

import cloudpickle
import numpy as np
import torch
from torch import Tensor

from shardpipe.constructors import from_sequence
from shardpipe.core.block import Objects
from shardpipe.core.errors import name_of
from shardpipe.core.seeds import generator_states, kept_generators
from shardpipe.core.transform import Transform
from shardpipe.stages.apply import Apply, build_apply

_MOST_ROWS = _THREADED_ROWS = 128


def check_transform(
    transform: Transform, rows: Iterable[Any], *, input_col: Any = None, output_col: Any = None
) -> None:
    """Raise an AssertionError that names the first rule which `transform` breaks on these rows.

    `rows` are typical good rows, of which it takes the first 128. The columns are as in
    `Pipe.apply`. Floats may differ in their last digits, as batched kernels make them do.
    """
    rows, name = list(islice(rows, _MOST_ROWS)), name_of(transform)
    if (count := len(rows)) < 2:
        raise ValueError(f"check_transform needs at least 2 rows, got {count}")
    source, columns = from_sequence(rows), {"input_col": input_col, "output_col": output_col}
    source.apply(transform, **columns)  # checks its class, cost and signature
    seeds = np.random.default_rng(0).integers(2**63, size=count)

    def run(transform: Transform, *blocks: Iterable[int]) -> list[Any]:
        """The results by row number. No runner retries a block that fails here."""
        node = build_apply(source._node, [_Watched(transform)], input_col, output_col, 0)
        assert isinstance(node, Apply)
        results: dict[int, Any] = {}
        for numbers in filter(None, map(list, blocks)):
            try:
                made = node.transform(Objects([rows[i] for i in numbers]), seeds[numbers])
            except _Broken:
                raise
            except Exception as error:
                raise _Broken(f"{name} fails on the rows {numbers!s:.60}: {error!r}") from error
            results.update(zip(numbers, made.rows(), strict=True))
        return [results[number] for number in range(count)]

    def compare(found: list[Any], wanted: list[Any], problem: str) -> None:
        for number, (one, other) in enumerate(zip(found, wanted, strict=True)):
            if not is_same(one, other):
                details = f"Row {number % count} gave {one!r:.200} in place of {other!r:.200}"
                raise _Broken(f"{name} {problem}. {details}")

    every = range(count)
    first = run(transform, every)
    expected = copy.deepcopy(first)
    again = run(transform, every)
    compare(again, expected, "differs on a second call; keep no state, and draw only from seeds")
    backwards = run(transform, every[::-1])
    compare(first, expected, "writes to a result that it returned earlier; return new memory")
    alone = "a row's result must depend only on that row and its own seed"
    compare(backwards, expected, f"differs when the rows are in another order; {alone}")
    for cuts in range(count + 1), (0, count // 3, count):
        found = run(transform, *(range(*bounds) for bounds in pairwise(cuts)))
        compare(found, expected, f"differs when the rows are cut into other blocks; {alone}")

    try:
        restored = pickle.loads(cloudpickle.dumps(transform))
    except Exception as error:
        raise _Broken(f"{name} cannot be pickled, as worker processes need: {error!r}") from error
    compare(run(restored, every), expected, "differs after pickling, as in a worker process")

    repeated = source.cycle(-(-_THREADED_ROWS // count)).unsharded()
    serial, threaded = (repeated.apply(transform, **columns) for _ in range(2))
    problem = "differs when threads share it; keep what one call needs in local variables"
    expected = list(serial)
    try:
        found = list(threaded.prefetch(threads=4))
    except Exception as error:
        raise _Broken(f"{name} {problem}. It raised {error!r}") from error
    compare(found, expected, problem)


class _Broken(AssertionError):
    pass


class _Watched(Transform):
    """Checks what one call leaves behind."""

    def __init__(self, inner: Transform) -> None:
        self.inner, self.stacked = inner, inner.stacked

    def __call__(self, *columns: Any, seeds: Any) -> Any:
        name, given = name_of(self.inner), copy.deepcopy(columns)
        with kept_generators():
            states = generator_states()
            result = self.inner(*given, seeds=seeds)
            if generator_states() != states:
                raise _Broken(
                    f"{name} uses a global random generator; draw with self.uniform(seeds, n), "
                    "or with np.random.default_rng(seed) for each row"
                )
        if not is_same(given, columns, tolerance=0):
            raise _Broken(f"{name} changes its input in place; work on a copy")
        return result


def is_same(one: Any, other: Any, tolerance: float = 1e-5) -> bool:
    if type(one) is not type(other) and {type(one), type(other)} != {int, float}:
        return False
    if isinstance(one, Tensor):
        if (one.shape, one.dtype) != (other.shape, other.dtype):
            return False
        if not one.is_floating_point():
            return torch.equal(one, other)
        tolerance = tolerance and max(tolerance, 2 * torch.finfo(one.dtype).eps)
        return torch.allclose(one, other, tolerance, tolerance, equal_nan=True)
    if isinstance(one, float):
        both_nan = math.isnan(one) and math.isnan(other)
        return both_nan or math.isclose(one, other, rel_tol=tolerance, abs_tol=tolerance)
    if isinstance(one, Mapping):
        keys = one.keys()
        return keys == other.keys() and all(is_same(one[k], other[k], tolerance) for k in keys)
    if isinstance(one, list | tuple):
        pairs = zip(one, other, strict=False)
        return len(one) == len(other) and all(is_same(a, b, tolerance) for a, b in pairs)
    # The last is for objects that have no `==` of their own.
    return bool(np.array_equal(one, other)) or cloudpickle.dumps(one) == cloudpickle.dumps(other)
