"""Every stage and reader through three ways in, beside a plain loop that goes in the same way.

It prints the tables of docs/speed-by-stage.md. The environment's CASES, a regular expression,
chooses some of the cases.
"""

import gc
import importlib
import os
import pkgutil
import re
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

import shardpipe as sp
from bench import cases
from bench.cases import CASES, Case
from bench.harness import require, time_pairs
from bench.report import Result, markdown

SECONDS, LEAST_ROUNDS = 1.2, 4  # for one case in one way
SIDE_SECONDS, PASS_SECONDS = 0.06, 0.35  # the least for a side of a round; the most for a pass
WORST = 15

Ratios = dict[str, dict[str, list[float]]]  # by case and by way, one for each round


class Loop(IterableDataset):
    def __init__(self, case: Case) -> None:
        self.case = case

    def __iter__(self) -> Iterator[Any]:
        rows = np.random.default_rng(0).permutation(self.case.count)
        info = get_worker_info()
        return iter(self.case.loop(rows[info.id :: info.num_workers] if info else rows))


_workers = partial(DataLoader, batch_size=None, num_workers=2)
WAYS = {  # for the pipe, and for the loop
    "Direct": (lambda pipe: pipe, lambda loop: loop),
    "`loader()`": (sp.Pipe.loader, partial(StatefulDataLoader, batch_size=None)),
    "2 workers": (_workers, _workers),
}


def time_passes(case: Case, start: Callable[[], Iterable[Any]]) -> float:
    """Outputs a second over whole passes, starts included. A long pass is cut short."""
    count, elapsed = 0, 0.0
    while elapsed < SIDE_SECONDS:
        case.before()
        outputs, begun = start(), time.perf_counter()
        for _ in (outputs := iter(outputs)):
            count += 1
            if time.perf_counter() - begun > PASS_SECONDS:
                break
        elapsed += time.perf_counter() - begun
        del outputs
    return count / elapsed


def time_way(case: Case, way: str) -> list[float]:
    for_pipe, for_loop = WAYS[way]
    pipe = partial(time_passes, case, lambda: for_pipe(case.pipe))
    loop = partial(time_passes, case, lambda: for_loop(Loop(case)))
    return [ours / theirs for ours, theirs in time_pairs(pipe, loop, SECONDS, LEAST_ROUNDS)]


def form(output: Any) -> Any:
    if isinstance(output, dict):
        return {name: form(value) for name, value in output.items()}
    if isinstance(output, list | tuple):
        return [form(item) for item in islice(output, 1)]
    if isinstance(output, Tensor):
        return output.dtype, output.ndim
    return bytes if isinstance(output, bytes) else type(output)  # `load` gives subclasses


def check(name: str, case: Case) -> None:
    case.before()
    ours, theirs = ([form(output) for output in source] for source in (case.pipe, Loop(case)))
    require(ours[0] == theirs[0], f"one form in {name}, not {ours[0]} and {theirs[0]}")
    # Loops that pack or bucket cut their batches a little differently.
    require(abs(len(ours) / len(theirs) - 1) < 0.1, f"as many outputs in {name}")
    gc.collect()


def format_cell(rounds: list[float]) -> str:
    low, median, high = statistics.quantiles(rounds, method="inclusive")
    shown = f"**{median:.2f}**" if median < 1 else f"{median:.2f}"
    return f"{shown} ({low:.2f} to {high:.2f})"


def summarise(ratios: Ratios) -> tuple[str, list[Result]]:
    """The page's tables, and a verdict for each way."""
    summary, results = [["Way", "Median ratio", "Cases at or above the loop"]], []
    for way in WAYS:
        medians = [statistics.median(ways[way]) for ways in ratios.values()]
        median, level = f"{statistics.median(medians):.2f}x", sum(each >= 1 for each in medians)
        share = f"{level} of {len(medians)} ({level / len(medians):.0%})"
        summary.append([way, median, share])
        results.append(Result(way, share, median, "1x in each case", level == len(medians)))
    names = sorted(ratios, key=lambda name: min(map(statistics.median, ratios[name].values())))
    worst = [[f"`{name}`", *map(format_cell, ratios[name].values())] for name in names[:WORST]]
    tables = markdown(summary), markdown([["Case", *WAYS], *worst])
    return "## Summary\n\n{}\n\n## The worst cases\n\n{}\n".format(*tables), results


def run(folder: Path) -> list[Result]:
    for module in pkgutil.iter_modules(cases.__path__):  # each adds to CASES
        importlib.import_module(f"{cases.__name__}.{module.name}")
    names = list(filter(re.compile(os.environ.get("CASES", "")).search, CASES))
    if not names:
        sys.exit(f"CASES matches none of {', '.join(CASES)}")
    ratios: Ratios = {}
    gc.freeze()  # a full collection over torch's modules takes as long as a side of a round
    for name in names:
        (folder / name).mkdir()
        check(name, case := CASES[name](folder / name))
        os.sync()  # or writing the data back to disk would slow the first rounds
        ratios[name] = {way: time_way(case, way) for way in WAYS}
        cells = map(format_cell, ratios[name].values())
        print(f"  {name:18}", *cells, sep="  ", file=sys.stderr, flush=True)
    gc.unfreeze()
    tables, results = summarise(ratios)
    print(tables)
    return results
