"""Each reader. A loop shuffles its files, and then the rows that it has read from one."""

import csv
import gzip
import io
import json
import random
import struct
import tarfile
from functools import partial
from pathlib import Path

import google_crc32c
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

import shardpipe as sp
from bench.cases import CASES, Case, batches, case, runs, scaled

FILES, ROWS = 8, scaled(4096)
RECORDS = [{"id": row, "score": row / 7, "text": "some words " * (row % 20)} for row in range(ROWS)]


def reader(suffix: str, write, read, name: str = "", ours=sp.read) -> None:
    def make(folder: Path) -> Case:
        paths = [folder / f"{number}.{suffix}" for number in range(FILES)]
        for path in paths:
            write(path)
        pipe = batches(ours(paths).shuffle())
        return Case(pipe, FILES, lambda files: (b for i in files for b in read(paths[i])))

    CASES[name or f"read_{suffix}"] = make


def of_rows(rows: list):
    random.shuffle(rows)
    return map(default_collate, runs(rows))


def of_table(table: pa.Table):
    table = table.take(np.random.permutation(len(table)))
    texts, numbers = table["text"].to_pylist(), table.drop_columns("text")
    columns = {k: torch.tensor(numbers[k].to_numpy()) for k in numbers.column_names}
    for start in range(0, len(table), 64):
        yield {k: column[start : start + 64] for k, column in (*columns.items(), ("text", texts))}


def written(path: Path) -> None:
    sp.from_sequence(RECORDS).write(path)


def jsonl(opener, path: Path):
    with opener(path, "rt") as file:
        return of_rows(list(map(json.loads, file)))


def csv_rows(path: Path):
    with path.open(newline="") as file:
        rows = list(csv.DictReader(file))
    return of_rows([row | {"id": int(row["id"]), "score": float(row["score"])} for row in rows])


def write_text(path: Path) -> None:
    path.write_text("".join(f"{record['text']}.\n" for record in RECORDS))


def text(path: Path):
    random.shuffle(lines := path.read_text().splitlines())
    return ({"text": some} for some in runs(lines))


def write_tar(path: Path) -> None:
    pixels = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    Image.fromarray(pixels).save(png := io.BytesIO(), "PNG")
    sp.from_sequence([{"png": png.getvalue()}] * 256).write(path)


def tar(path: Path, decode=bytes):
    with tarfile.open(path) as file:
        members = [(member.name, file.extractfile(member).read()) for member in file]
    return of_rows([{"__key__": name[:-4], "png": decode(data)} for name, data in members])


def pixels_of(data: bytes) -> np.ndarray:
    return np.array(Image.open(io.BytesIO(data)).convert("RGB"))


def checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def write_tfrecord(path: Path) -> None:
    payloads = [record["text"].encode() for record in RECORDS]
    parts = (part for data in payloads for part in (struct.pack("<Q", len(data)), data))
    path.write_bytes(b"".join(part + checksum(part) for part in parts))


def tfrecord(path: Path):
    rows = []
    with path.open("rb") as file:
        while head := file.read(12):
            rows.append({"data": file.read(struct.unpack_from("<Q", head)[0])})
            if checksum(rows[-1]["data"]) != file.read(4):
                raise ValueError(f"{path} is damaged")
    return of_rows(rows)


reader("parquet", written, lambda path: of_table(pq.read_table(path)))
reader("arrow", written, lambda path: of_table(pa.ipc.open_file(path).read_all()))
reader("csv", written, csv_rows)
reader("jsonl", written, partial(jsonl, open))
reader("jsonl.gz", written, partial(jsonl, gzip.open))
reader("txt", write_text, text, "read_text")
reader("tar", write_tar, tar)
reader("tar", write_tar, partial(tar, decode=pixels_of), "decode", lambda p: sp.read(p).decode())
reader("tfrecord", write_tfrecord, tfrecord, ours=partial(sp.read_tfrecord, raw=True))


@case
def read_tokens(folder: Path) -> Case:
    np.ones((2**17, 128), np.uint16).tofile(folder / "x.bin")
    x = np.asarray(np.memmap(folder / "x.bin", np.uint16, "r")).reshape(-1, 128)

    def loop(rows):
        return ({"input_ids": torch.from_numpy(x[i].astype(np.int64))} for i in runs(rows))

    return Case(batches(sp.read_tokens(folder / "x.bin", 128).shuffle()), len(x), loop)


@case
def read_megatron(folder: Path) -> Case:
    lengths = (8 + np.arange(FILES * ROWS) * 37 % 200).astype("<i4")
    starts = np.r_[0, lengths.cumsum()]
    head = struct.pack("<9sQBQQ", b"MMIDIDX", 1, 8, len(lengths), len(starts))
    (folder / "x.idx").write_bytes(
        b"".join([head, lengths, 2 * starts[:-1], np.arange(len(starts))])
    )
    np.ones(starts[-1], np.uint16).tofile(folder / "x.bin")
    x = np.asarray(np.memmap(folder / "x.bin", np.uint16, "r"))

    def loop(rows):
        for some in runs(rows):
            ids = [torch.from_numpy(x[starts[i] : starts[i + 1]].astype(np.int64)) for i in some]
            yield {"input_ids": pad_sequence(ids, batch_first=True)}

    pipe = sp.read_megatron(folder / "x").shuffle().batch(64).collate(ragged="pad")
    return Case(pipe, len(lengths), loop)


@case
def read_mds(folder: Path) -> Case:
    count = FILES * ROWS
    samples = [struct.pack("<Iq", 40, row) + b"some words" * 4 for row in range(count)]
    offsets = 4 * count + 8 + 52 * np.arange(count + 1)
    data = b"".join([np.array([count, *offsets], "<u4"), *samples])
    (folder / "shard.mds").write_bytes(data)
    columns = {"names": ["id", "text"], "encodings": ["int", "str"], "sizes": [8, None]}
    shard = {"format": "mds", "version": 2, "samples": count}
    shard |= {"raw_data": {"basename": "shard.mds", "bytes": len(data), "hashes": {}}}
    shard |= {f"column_{name}": values for name, values in columns.items()}
    (folder / "index.json").write_text(json.dumps({"version": 2, "shards": [shard]}))

    def sample(start: int):
        size, number = struct.unpack_from("<Iq", data, start)
        return {"id": number, "text": data[start + 12 : start + 12 + size].decode()}

    def loop(rows):
        return (default_collate(list(map(sample, offsets[i].tolist()))) for i in runs(rows))

    return Case(batches(sp.read_mds(folder).shuffle()), count, loop)
