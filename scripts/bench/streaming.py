"""What the remote workloads share: shards behind a store with 20 ms of delay."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from bench.harness import Batches, Contender
from bench.report import Result
from shardpipe import Pipe
from shardpipe.storage.streams import codec
from webserver import Server, serving_apart

DELAY, GROUP_ROWS, WARM_BATCHES, WASTE = 0.02, 1000, 300, 1.25


def write_texts(folder: Path, suffix: str, texts: list[str], files: int, rows: int) -> list[str]:
    """So many files of `rows` documents each."""
    paths = [str(folder / f"part-{part}.{suffix}") for part in range(files)]
    quoted = [json.dumps(text, ensure_ascii=False).encode() for text in texts]
    for part, path in enumerate(paths):
        ids = range(part * rows, (part + 1) * rows)
        if suffix == "parquet":
            table = pa.table({"id": ids, "text": [texts[i % len(texts)] for i in ids]})
            pq.write_table(table, path, row_group_size=GROUP_ROWS)
        else:
            with codec("zstd").open(path, "wb", level=1) as file:
                lines = (b'{"id": %d, "text": %s}\n' % (i, quoted[i % len(texts)]) for i in ids)
                file.write(b"".join(lines))
    return paths


def link(folder: Path, files: Sequence[str], count: int, suffix: str) -> str:
    """So many shards that lead to these files in turn; their pattern, from the folder above."""
    folder.mkdir()
    for number in range(count):
        os.symlink(files[number % len(files)], folder / f"{number:06}.{suffix}")
    return f"{folder.name}/{{000000..{count - 1:06}}}.{suffix}"


def warmed(contenders: list[Contender]) -> list[Contender]:
    """Past the batches during which a shuffle's buffer is still filling."""

    def start(contender: Contender) -> Batches:
        with closing(contender.start()) as batches:
            yield from islice(batches, WARM_BATCHES, None)

    return [replace(contender, start=partial(start, contender)) for contender in contenders]


def measure_waste(server: Server, rows: Pipe, ranks: int, files: list[str], count: int) -> Result:
    """Over a pass of one of the ranks. The shards lead to `files`, which have `count` rows."""
    server.take_counts()
    own = rows.sharding_filter(rank=3, world_size=ranks, uneven="allow")
    used = sum(map(len, own.batch(1000))) * sum(map(os.path.getsize, files)) / count
    fetched = server.take_counts()[1] / used
    name = f"bytes fetched for each used, on {ranks} ranks"
    return Result(name, f"{fetched:.2f}x", target=f"{WASTE}x", met=fetched <= WASTE)


@contextmanager
def store(folder: Path) -> Iterator[Server]:
    with serving_apart(folder, DELAY) as server:
        os.environ["HF_ENDPOINT"] = f"{server.url}/hub"  # so that no peer calls the real Hub
        yield server
