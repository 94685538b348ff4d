"""Every stage and reader through each way in, beside a plain loop that goes in the same way.

The environment's CASES and WAYS, which are regular expressions, choose a part of the table.
"""

import base64
import gc
import json
import os
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader

import shardpipe as sp
from bench.cases import CASES, Case, datapipes, readers, sizes, stages  # noqa: F401  (fill CASES)
from bench.harness import require
from bench.report import Result
from shardpipe.tools.cli.main import main

SECONDS, REPEATS = 0.05, 3
DUMPED: sp.Pipe  # the target of `dump`


class Loop(IterableDataset):
    def __init__(self, case: Case) -> None:
        self.case = case

    def __iter__(self) -> Iterator[Any]:
        rows = np.random.default_rng(0).permutation(self.case.count)
        info = get_worker_info()
        return iter(self.case.loop(rows[info.id :: info.num_workers] if info else rows))


def _both(way: Callable[[Any], Iterable[Any]]) -> tuple[Any, Any]:
    return way, way


_workers = partial(DataLoader, batch_size=None, num_workers=2)
WAYS = {  # for the pipe, and for the loop
    "direct": _both(lambda source: source),
    "threads": (
        lambda pipe: pipe.prefetch(threads=2),
        lambda loop: nodes.Loader(nodes.Prefetcher(nodes.IterableWrapper(loop), 8)),
    ),
    "processes": (lambda pipe: pipe.prefetch(processes=2), _workers),
    "0 workers": _both(partial(DataLoader, batch_size=None)),
    "2 workers": _both(_workers),
    "loader": (sp.Pipe.loader, partial(StatefulDataLoader, batch_size=None)),
    "node": (
        lambda pipe: nodes.Loader(pipe.to_node()),
        lambda loop: nodes.Loader(nodes.IterableWrapper(loop)),
    ),
}


def rate(case: Case, start: Callable[[], Iterable[Any]]) -> float:
    """Outputs a second over whole passes, starts included. A long pass is cut short."""
    count, elapsed = 0, 0.0
    while elapsed < SECONDS:
        case.before()
        outputs, begun = start(), time.perf_counter()
        for _ in (outputs := iter(outputs)):
            count += 1
            if time.perf_counter() - begun > 6 * SECONDS:
                break
        elapsed += time.perf_counter() - begun
        del outputs
    return count / elapsed


def ratio(case: Case, way: str) -> float:
    ours, theirs = WAYS[way]
    return statistics.median(
        rate(case, lambda: ours(case.pipe)) / rate(case, lambda: theirs(Loop(case)))
        for _ in range(REPEATS)
    )


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, Tensor) else base64.b64encode(value).decode()


@contextmanager
def silenced() -> Iterator[None]:
    sys.stdout.flush()
    with open(os.dup(1)) as kept, open(os.devnull, "w") as null:
        os.dup2(null.fileno(), 1)
        try:
            yield
        finally:
            sys.stdout.flush()
            os.dup2(kept.fileno(), 1)


def dump_ratio(case: Case) -> float:
    """As many outputs as the loop prints in its time, without the start of an interpreter."""
    global DUMPED
    ratios = []
    for _ in range(REPEATS):
        with silenced():
            case.before()
            count, start = 0, time.perf_counter()
            for output in Loop(case):
                print(json.dumps(output, default=_plain))
                count += 1
                if (theirs := time.perf_counter() - start) > 3 * SECONDS:
                    break
            case.before()
            DUMPED, start = case.pipe, time.perf_counter()
            main(["dump", f"{__name__}:DUMPED", "--limit", str(count)], standalone_mode=False)
            ratios.append(theirs / (time.perf_counter() - start))
    return statistics.median(ratios)


def form(output: Any) -> Any:
    if isinstance(output, dict):
        return {name: form(value) for name, value in output.items()}
    if isinstance(output, list | tuple):
        return [form(item) for item in islice(output, 1)]
    return (output.dtype, output.ndim) if isinstance(output, Tensor) else type(output)


def check(name: str, case: Case) -> None:
    case.before()
    ours, theirs = ([form(output) for output in source] for source in (case.pipe, Loop(case)))
    require(ours[0] == theirs[0], f"one form in {name}, not {ours[0]} and {theirs[0]}")
    # Loops that pack or bucket cut their batches a little differently.
    require(abs(len(ours) / len(theirs) - 1) < 0.1, f"as many outputs in {name}")
    gc.collect()


def run(folder: Path) -> list[Result]:
    ways = [way for way in (*WAYS, "dump") if re.search(os.environ.get("WAYS", ""), way)]
    results = [Result("ratios through", ", ".join(ways))]
    for name in filter(re.compile(os.environ.get("CASES", "")).search, CASES):
        (folder / name).mkdir()
        check(name, case := CASES[name](folder / name))
        ratios = [dump_ratio(case) if way == "dump" else ratio(case, way) for way in ways]
        cells = " ".join(f"{each:5.2f}" for each in ratios)
        print(f"  {name:18} {cells}", file=sys.stderr, flush=True)
        results.append(Result(name, cells, f"{min(ratios):.2f}x", "1x", min(ratios) >= 1))
    return results
