"""Converting Parquet files, of documents and of numbers, to Parquet and to JSON Lines."""

import itertools
import json
import os
import shutil
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import shardpipe as sp
from bench.harness import Batches, Contender, race, require
from bench.report import Result
from bench.workloads.jsonl import documents

DOCUMENTS, RECORDS, GROUPS = 16_000, 160_000, 4
COPIED_BYTES = 2**27  # twice what shardpipe keeps of decoded blocks


def tables() -> dict[str, pa.Table]:
    rng, texts = np.random.default_rng(0), documents()
    # No two are equal, or Parquet's dictionaries would hold them all.
    text = [f"{i} {texts[i % len(texts)]}" for i in range(DOCUMENTS)]
    numbers = {f"x{i}": rng.random(RECORDS) for i in range(4)}
    numbers |= {f"n{i}": rng.integers(0, 10 ** (2 * i + 1), RECORDS) for i in range(4)}
    return {
        "documents": pa.table({"id": np.arange(DOCUMENTS), "text": text}),
        "numbers": pa.table({"id": np.arange(RECORDS), **numbers}),
    }


def ours(source: Path, out: Path) -> None:
    sp.read_parquet(source).write(out, overwrite=True)


def whole(source: Path, out: Path) -> None:
    pq.write_table(pq.read_table(source), out)


def streamed(source: Path, out: Path) -> None:
    with pq.ParquetFile(source) as file, pq.ParquetWriter(out, file.schema_arrow) as writer:
        for batch in file.iter_batches():
            writer.write_batch(batch)


def hugging_face(source: Path, out: Path) -> None:
    """From its cache, so that only the first run pays for reading the Parquet file."""
    from datasets import Dataset

    rows = Dataset.from_parquet(str(source), cache_dir=str(source.parent / "converted"))
    rows.to_json(out, force_ascii=False)


def check(table: pa.Table, out: Path, batches: Batches) -> None:
    out.unlink(missing_ok=True)
    next(batches)
    if out.suffix == ".parquet":
        require(pq.read_table(out).cast(table.schema) == table, "the same table")
        return
    lines = out.read_bytes().splitlines()
    require(len(lines) == len(table), "a line for each row")
    for name, value in json.loads(lines[-1]).items():
        stored = table[name][-1].as_py()  # Hugging Face rounds to 10 digits
        require(value == stored or abs(value - stored) < 1e-9, f"the last row's {name}")


def runs(
    convert: Callable[[Path, Path], None], sources: Iterator[Path], out: Path, rows: int
) -> Batches:
    for source in sources:
        convert(source, out)
        yield range(rows)


def run(folder: Path) -> list[Result]:
    os.environ["HF_DATASETS_OFFLINE"] = "1"
    import datasets

    datasets.disable_progress_bars()
    results = []
    for name, table in tables().items():
        pq.write_table(table, source := folder / f"{name}.parquet", len(table) // GROUPS)
        # pyarrow decodes the file in every run, so shardpipe must too. Hugging Face does not.
        count = COPIED_BYTES // table.nbytes + 1
        copies = [shutil.copy(source, folder / f"{name}-{i}.parquet") for i in range(count)]
        for copy in copies:
            sp.read_parquet(copy)  # indexes its footer, as the untimed run does for `source`
        arrow = [("pyarrow", whole, "whole"), ("pyarrow", streamed, "by batch")]
        for suffix, target, sources, peers in (
            ("parquet", 0.67, copies, arrow),
            ("jsonl", 2, [source], [("Hugging Face to_json", hugging_face, "")]),
        ):
            out = folder / f"out.{suffix}"
            first, *others = (
                Contender(
                    label, partial(runs, convert, itertools.cycle(sources), out, len(table)), setup
                )
                for label, convert, setup in [("shardpipe", ours, ""), *peers]
            )
            found = race([first], others, check=partial(check, table, out), target=target)
            results += [replace(r, name=f"{name} to {suffix}: {r.name}") for r in found]
    return results
