"""The stages that DataPipes programs use. Each pipe and loop shuffles its files or its rows."""

import csv
import gzip
import io
import json
import os
import tarfile
import zipfile
from collections import defaultdict
from functools import partial
from itertools import groupby, tee
from operator import itemgetter
from pathlib import Path

import torch
from tqdm.auto import tqdm

import shardpipe as sp
from bench.cases import CASES, Case, case, lists
from bench.cases.readers import RECORDS, write_text, written
from bench.cases.stages import TEXTS, N, X, arrays, is_kept, of_arrays, of_texts, texts

MEMBERS = {f"{number // 2}.{('cls', 'txt')[number % 2]}": b"x" * 1000 for number in range(256)}
TABLE = dict(zip(TEXTS, range(N), strict=True))


def of_files(name: str, suffix: str, write, build, read, count: int = 8) -> None:
    """A case whose loop calls `read` for each path's outputs."""

    def make(folder: Path) -> Case:
        paths = [str(folder / f"{number}.{suffix}") for number in range(count)]
        for path in paths:
            write(Path(path))
        pipe = build(sp.from_sequence(paths).shuffle()).batch(64)
        return Case(pipe, count, lambda files: lists(x for i in files for x in read(paths[i])))

    CASES[name] = make


def write_folder(path: Path) -> None:
    path.mkdir()
    for name in MEMBERS:
        (path / name).touch()


def write_json(path: Path) -> None:
    path.write_text(json.dumps(RECORDS[:8]))


def write_gzip(path: Path) -> None:
    path.write_bytes(gzip.compress(json.dumps(RECORDS[:64]).encode()))


def write_tar(path: Path) -> None:
    with tarfile.open(path, "w") as archive:
        for name, data in MEMBERS.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))


def write_zip(path: Path) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in MEMBERS.items():
            archive.writestr(name, data)


def contents(row):
    return row[0], row[1].read()


def listed(path: str):
    return (os.path.join(path, name) for name in sorted(os.listdir(path)) if name.endswith(".txt"))


def whole(path: str, read=lambda file: file.read(), opener=open):
    with opener(path, "rt") as file:
        yield path, read(file)


def parsed(parse, path: str):
    with open(path, newline="") as file:
        yield from parse(file)


def lines(path: str):
    return parsed(lambda file: ((path, line.rstrip("\r\n")) for line in file), path)


def tar_members(path: str):
    with tarfile.open(path) as archive:
        for member in archive:
            yield f"{path}/{member.name}", archive.extractfile(member).read()


def zip_members(path: str):
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            yield f"{path}/{member.filename}", archive.read(member)


def samples(path: str):
    members = ((*os.path.splitext(name), data) for name, data in tar_members(path))
    for key, own in groupby(members, itemgetter(0)):
        yield {"__key__": key} | {suffix: data for _, suffix, data in own}


def from_tar(paths: sp.Pipe) -> sp.Pipe:
    return paths.open_files("b").load_from_tar().map(contents)


def from_zip(paths: sp.Pipe) -> sp.Pipe:
    return paths.open_files("b").load_from_zip().map(contents)


def from_gzip(paths: sp.Pipe) -> sp.Pipe:
    return paths.open_files("b").decompress().map(contents).map(bytes.decode, 1)


def opened(method: str):
    return lambda paths: getattr(paths.open_files(), method)()


of_files("list_files", "d", write_folder, lambda paths: paths.list_files("*.txt"), listed, 32)
of_files("open_files", "json", write_json, lambda p: p.open_files().map(contents), whole, 2048)
of_files("decompress", "gz", write_gzip, from_gzip, partial(whole, opener=gzip.open), 1024)
of_files("load_from_tar", "tar", write_tar, from_tar, tar_members)
of_files("load_from_zip", "zip", write_zip, from_zip, zip_members)
of_files("webdataset", "tar", write_tar, lambda paths: from_tar(paths).webdataset(), samples)
of_files("readlines", "txt", write_text, opened("readlines"), lines)
for name, parse in ("parse_csv", csv.reader), ("parse_csv_as_dict", csv.DictReader):
    of_files(name, "csv", written, opened(name), partial(parsed, parse))
loaded = partial(whole, read=json.load)
of_files("parse_json_files", "json", write_json, opened("parse_json_files"), loaded, 2048)


def zipped(pipes: list[sp.Pipe]) -> sp.Pipe:
    return pipes[0].zip(*pipes[1:])


def paired(text: str) -> tuple[str, int]:
    return text, len(text)


def unzipped(rows):
    first, second = tee(map(paired, rows))
    return zip(map(itemgetter(0), first), map(itemgetter(1), second), strict=True)


def groups(rows):
    waiting = defaultdict(list)
    for row in rows:
        waiting[key := len(row)].append(row)
        if len(waiting[key]) == 4:
            yield waiting.pop(key)
    yield from waiting.values()


def matched(rows):
    (rows, others), waiting = tee(rows), {}
    for row in rows:
        while (key := str(row)) not in waiting:
            other = next(others)
            waiting[str(other)] = other
        yield row, waiting.pop(key)


def forked(rows):
    return zip(*tee(map(str.upper, rows)), strict=True)


of_texts("fork", lambda: zipped(texts().map(str.upper).fork(2)), forked)
of_texts("demux", lambda: texts().demux(2, is_kept)[1], lambda rows: filter(is_kept, rows))
of_texts("unzip", lambda: zipped(texts().map(paired).unzip(2)), unzipped)
of_texts("groupby", lambda: texts().groupby(len, group_size=4), groups)
of_texts("zip_with_iter", lambda: texts().zip_with_iter(texts(), str), matched)
of_texts(
    "zip_with_map",
    lambda: texts().zip_with_map(TABLE, str),
    lambda rows: ((row, TABLE[str(row)]) for row in rows),
)
of_arrays("mux", lambda: arrays().mux(arrays()), count=2 * N, pick=lambda rows: X[rows % N])
of_arrays("set_length", lambda: arrays().set_length(N))
of_arrays("unsharded", lambda: arrays().unsharded())
of_arrays(
    "fullsync", lambda: arrays().sharding_filter(rank=1, world_size=2).fullsync(), count=N // 2
)


def gathered(rows):
    return map(X.__getitem__, torch.from_numpy(rows).split(64))


@case
def pin_memory(folder: Path) -> Case:
    def loop(rows):
        there = torch.accelerator.is_available()
        return (batch.pin_memory() if there else batch for batch in gathered(rows))

    return Case(arrays().batch(64).collate().pin_memory(), N, loop)


@case
def progress(folder: Path) -> Case:
    pipe = arrays().batch(64).collate().progress(file=io.StringIO())
    return Case(pipe, N, lambda rows: tqdm(gathered(rows), file=io.StringIO()))
