"""A shuffled click log of 41 columns in a Delta table, as batches of 4,096."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import deltalake
import pyarrow as pa

import shardpipe as sp
from bench import libraries
from bench.harness import Contender
from bench.libraries import Scan, columns_of, mixed, whole_epochs
from bench.report import Result

ROWS, FILE_ROWS, BATCH = 2_000_000, 250_000, 4096


def by_pyarrow(path: Path) -> Iterator[Any]:
    return mixed(deltalake.DeltaTable(path).to_pyarrow_dataset().to_batches(), BATCH)


def by_scan(path: Path) -> Iterator[Any]:
    return mixed(pa.RecordBatchReader.from_stream(deltalake.DeltaTable(path).scan()), BATCH)


def run(folder: Path) -> list[Result]:
    table, path = libraries.click_log(ROWS), folder / "log"
    for start in range(0, ROWS, FILE_ROWS):
        deltalake.write_deltalake(path, table.slice(start, FILE_ROWS), mode="append")
    peers = [
        Contender("deltalake", partial(whole_epochs, Scan(partial(scan, path))), setup)
        for setup, scan in {"pyarrow": by_pyarrow, "scan": by_scan}.items()
    ]
    read = partial(sp.read, path)
    return libraries.compare("Delta", read, peers, columns_of(table), BATCH, 1, workers=False)
