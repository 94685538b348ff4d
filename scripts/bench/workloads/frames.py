"""A shuffled click log of 41 columns in memory, as batches of 4,096."""

from functools import partial
from pathlib import Path

import datasets
import polars as pl
import pyarrow as pa
from torch import Tensor
from torch.utils.data import DataLoader, default_collate

import shardpipe as sp
from bench.harness import Contender
from bench.libraries import ByBatch, by_batch, click_log, columns_of, compare, each_batch
from bench.report import Result

ROWS, BATCH = 500_000, 4096


def run(folder: Path) -> list[Result]:
    table = click_log(ROWS)
    frame, polars = table.to_pandas(), pl.from_arrow(table)
    # In record batches of 1,000 rows, as its `map` writes them.
    dataset = datasets.Dataset(pa.Table.from_batches(table.to_batches(1000)), fingerprint="log")

    def name_columns(rows: list[tuple[Tensor]]) -> dict[str, Tensor]:
        return dict(zip(polars.columns, default_collate(rows)[0].unbind(1), strict=True))

    # Polars hangs after a fork, so its own way makes one tensor first.
    tensors = polars.to_torch("dataset", dtype=pl.Float64)
    own = DataLoader(tensors, BATCH, shuffle=True, collate_fn=name_columns)
    by_iloc = ByBatch(ROWS, lambda: frame, lambda own, rows: dict(own.iloc[rows].items()))
    by_index = ByBatch(ROWS, lambda: dataset.with_format("numpy"), lambda own, rows: own[rows])
    peers = {
        "pandas": (frame, by_batch("pandas", by_iloc, BATCH)),
        "Polars": (polars, Contender("to_torch", partial(each_batch, own))),
        "Dataset": (dataset, by_batch("Hugging Face", by_index, BATCH)),
    }
    results = []
    for name, (given, peer) in peers.items():
        read = partial(sp.from_table, given)
        results += compare(name, read, [peer], columns_of(table), BATCH, 10, name == "pandas")
    return results
