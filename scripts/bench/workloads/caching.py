"""Raw text filtered, tokenised and cached, beside the tokenizer alone on all cores.

Then packs from that cache, beside packs from the same tokens in Parquet.
"""

import json
import os
import shutil
import statistics
import struct
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from operator import truediv
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from tokenizers import Tokenizer

import shardpipe as sp
from bench.harness import Batches, Contender, epochs, judge, race, require
from bench.report import Result
from bench.workloads.jsonl import documents

FILES, BATCH, SHORTEST, LENGTH, COPIES, ROUNDS, THREADS = 2, 256, 200, 2048, 4, 3, 4


def write(folder: Path, texts: list[str]) -> None:
    for number in range(FILES):
        own = texts[number::FILES]
        pq.write_table(pa.table({"text": own}), folder / f"{number}.parquet")
        with pa.output_stream(folder / f"{number}.jsonl.zst", compression="zstd") as file:
            file.write("".join(f"{json.dumps({'text': text})}\n" for text in own).encode())


def tokenise(tokenizer: Tokenizer, texts: list[str]) -> list[list[int]]:
    return [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]


def build(tokenizer: Tokenizer, pattern: Path, out: Path) -> sp.Pipe:
    texts = sp.read(pattern, columns=["text"]).filter(lambda text: len(text) >= SHORTEST, "text")
    tokens = texts.map_columns(
        lambda rows: {"input_ids": tokenise(tokenizer, rows["text"])}, batch_size=BATCH
    )
    return tokens.prefetch(threads=THREADS).cache(out, "gpt2")


def ours(tokenizer: Tokenizer, pattern: Path, total: int) -> float:
    shutil.rmtree(out := pattern.with_name("cache"), ignore_errors=True)
    start = time.perf_counter()
    cached = build(tokenizer, pattern, out)
    seconds = time.perf_counter() - start
    require(sum(len(row["input_ids"]) for row in cached) == total, "every token once")
    return total / seconds


def alone(tokenizer: Tokenizer, texts: list[str]) -> tuple[int, float]:
    """The tokens, and their rate."""
    batches = (texts[start : start + BATCH] for start in range(0, len(texts), BATCH))
    start = time.perf_counter()
    total = sum(sum(map(len, tokenise(tokenizer, batch))) for batch in batches)
    return total, total / (time.perf_counter() - start)


def sketch(tokenizer: Tokenizer, folder: Path, total: int) -> float:
    """The ceiling: the texts of the Parquet files to bare tokens in a synced file."""

    def encode(batch: pa.RecordBatch) -> bytes:
        texts = [text for text in batch["text"].to_pylist() if len(text) >= SHORTEST]
        return b"".join(struct.pack(f"{len(ids)}H", *ids) for ids in tokenise(tokenizer, texts))

    start, files = time.perf_counter(), map(pq.ParquetFile, folder.glob("*.parquet"))
    batches = (batch for file in files for batch in file.iter_batches(BATCH))
    with ThreadPoolExecutor(THREADS) as pool, open(folder / "tokens.bin", "wb", 0) as out:
        written = sum(map(out.write, pool.map(encode, batches)))
        os.fsync(out.fileno())
    require(written == 2 * total, "every token once")
    return total / (time.perf_counter() - start)


def packs(read: Callable[[], sp.Pipe]) -> Batches:
    pipe: Any = read().shuffle().pack(LENGTH).batch(8).collate()
    yield from (batch["input_ids"] for batch in epochs(pipe))


def time_building(folder: Path, tokenizer: Tokenizer, kept: list[str]) -> list[Result]:
    total, _ = alone(tokenizer, kept)
    sides = {
        Contender("shardpipe", iter, name, 0.95): partial(ours, tokenizer, folder / name, total)
        for name in ("*.jsonl.zst", "*.parquet")
    }
    sides[Contender("the gpt2 tokenizer alone", iter)] = lambda: alone(tokenizer, kept)[1]
    sides[Contender("a bare sketch", iter)] = partial(sketch, tokenizer, folder, total)
    rounds = [[run() for run in sides.values()] for _ in range(ROUNDS)]  # each a whole job
    samples = dict(zip(sides, map(list, zip(*rounds, strict=True)), strict=True))
    *own, peer, ceiling = samples
    results = judge([*own, ceiling], [peer], samples, 0.95, "tokens")
    for each in own:
        share = statistics.median(map(truediv, samples[each], samples[ceiling]))
        results.append(Result(f"{each.label}, share of the ceiling", f"{share:.0%}"))
    return results


def time_packing(folder: Path) -> list[Result]:
    table = pa.Table.from_pylist(list(sp.read_cache(folder / "cache")))
    table = table.cast(pa.schema({"input_ids": pa.list_(pa.int32())}))
    pq.write_table(pa.concat_tables([table] * COPIES), path := folder / "tokens.pq", len(table))
    sp.read(path).cache(folder / "many", "v1")
    return race(
        [Contender("shardpipe", partial(packs, partial(sp.read_cache, folder / "many")), "cache")],
        [Contender("shardpipe from Parquet", partial(packs, partial(sp.read, path)))],
        check=lambda batches: require(next(batches).shape == (8, LENGTH), "whole packs"),
        target=1,
        unit="packs",
        rounds=3,
    )


def run(folder: Path) -> list[Result]:
    tokenizer = Tokenizer.from_pretrained("openai-community/gpt2")
    texts = [f"{number} {text}" for number, text in enumerate(documents() * 3)]
    write(folder, texts)
    kept = [text for text in texts if len(text) >= SHORTEST]
    return time_building(folder, tokenizer, kept) + time_packing(folder)
