"""The `stream_parquet` workload's job with `index=`.

The corpus is larger than the cache, which is emptied before each round.
"""

import os
from functools import partial
from pathlib import Path
from unittest.mock import patch

import shardpipe as sp
from bench import linked, streaming
from bench.report import Result
from bench.workloads import index_tar, jsonl, stream_jsonl

FILES, FILE_ROWS = stream_jsonl.FILES, stream_jsonl.FILE_ROWS


def run(folder: Path) -> list[Result]:
    files = streaming.write_texts(folder, "parquet", texts := jsonl.documents(), FILES, FILE_ROWS)
    with streaming.store(folder) as server, patch.dict(os.environ, SHARDPIPE_CACHE_LIMIT="700M"):
        url, index = linked.link(folder / "shards", files, FILES, "parquet", server.url)
        rows = sp.read(url, index=index).shuffle(lanes=8)
        waste = streaming.measure_waste(server, rows, 8, files, FILES * FILE_ROWS)
        ours = partial(index_tar.plan, url, index, jsonl.BATCH)
        return [*stream_jsonl.compare(ours, server.url, files, texts, folder), waste]
