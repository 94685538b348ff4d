"""The `stream_jsonl` workload's job from Parquet, in row groups of 1,000 documents."""

from pathlib import Path

from bench.report import Result
from bench.workloads import stream_jsonl


def run(folder: Path) -> list[Result]:
    return stream_jsonl.run(folder, "parquet")
