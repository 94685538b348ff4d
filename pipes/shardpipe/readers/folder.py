"""Readers of whole files: any, or media with their classes, side files and metadata."""

from __future__ import annotations

import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from shardpipe.core.block import Block, Dense, Objects
from shardpipe.core.protocols import Reading, positions, preparing
from shardpipe.execution.run import fetch
from shardpipe.formats.files import FileSource, Listing
from shardpipe.formats.records.spans import chosen
from shardpipe.media.decoders import IMAGE_EXTENSIONS
from shardpipe.pipe import Pipe
from shardpipe.readers.records import Names, Rows
from shardpipe.readers.suffix import read
from shardpipe.storage.files import File
from shardpipe.storage.indexes.finding import Index, data_files
from shardpipe.storage.names import HIDDEN, SOUND, VIDEO
from shardpipe.storage.paths import Options, Paths, entries, find_files
from shardpipe.storage.remote import Store

_METADATA = "metadata.jsonl", "metadata.csv", "metadata.parquet"
# In the order in which they stand for a row. An image that Pillow lacks is an error, and not lost.
_KINDS = {
    **dict.fromkeys(VIDEO.split(), "video"),
    **dict.fromkeys(SOUND.split(), "audio"),
    **dict.fromkeys(["jpg", "jpeg", "mpo", *sorted(IMAGE_EXTENSIONS), "heic", "jxl"], "image"),
}
_RANKS = {extension: rank for rank, extension in enumerate(_KINDS)}
_ROLE = re.compile(r"(.+)\.([A-Za-z_]+\d?)", re.S)  # the stem of a.mask.png is a's, and a role


def read_files(
    path: Paths, *, columns: Names = None, index: Index = None, storage_options: Options = None
) -> Rows:
    """`{"path": str, "data": bytes}` for each file, as stored. A folder gives all below it."""
    wanted = chosen("read_files", columns) or ("path", "data")
    files = _find("read_files", path, index, storage_options)
    numbers, values = np.arange(len(files)), {"path": Objects([file.path for file in files])}
    source = FileSource("read_files", Listing(files), wanted, numbers, {"data": numbers}, values)
    return Pipe(Reading((), source))


def read_folder(
    path: Paths, *, columns: Names = None, index: Index = None, storage_options: Options = None
) -> Rows:
    """A row for each stem: `path`, the bytes of its `image`, `audio` or `video`, and side files.

    Subfolders give `label` and `label_name`. A metadata file is joined by its `file_name`.
    """
    wanted, found = (
        chosen("read_folder", columns),
        _find("read_folder", path, index, storage_options),
    )
    root, whole = _find_root(entries(path), found, storage_options)
    tables = [file for file in found if posixpath.basename(file.path) in _METADATA]
    if not (rows := _group_by_stem([file.path for file in found])):
        raise FileNotFoundError(f"{root} holds no image, sound or video; for other files, use read")

    used = sorted(number for row in rows for number in row.values())
    names = dict.fromkeys(name for row in rows for name in row)
    members = {name: np.array([row.get(name, -1) for row in rows]) for name in names}
    members = {k: np.where(own < 0, -1, np.searchsorted(used, own)) for k, own in members.items()}
    mains = [next(iter(row.values())) for row in rows]
    paths = [found[number].path for number in mains]

    row_of = {found[number].path: i for i, row in enumerate(rows) for number in row.values()}
    joined = _join_metadata(tables, row_of, len(rows), whole, storage_options)
    if clash := (joined.keys() & {"path", *members}) | ({"path"} & members.keys()):
        raise ValueError(f"{root} gives two columns named {min(clash)!r}; rename one")
    labels = {} if "label" in {*joined, *members} else _label(paths, root, whole)
    values = {"path": Objects(paths), **labels, **joined}
    wanted = wanted or tuple(dict.fromkeys(["path", *members, *values]))
    listing = Listing([*(found[number] for number in used), *tables])
    numbers = np.searchsorted(used, mains)
    return Pipe(Reading((), FileSource("read_folder", listing, wanted, numbers, members, values)))


def _find(reader: str, path: Paths, index: Index, options: Options) -> list[File]:
    find = partial(find_files, suffixes=("",), storage_options=options)
    return list(data_files(reader, path, index, options, find))


def _group_by_stem(names: Sequence[str]) -> list[dict[str, int]]:
    """Each row's files, as numbers in `names` by column. It stands for the first of them."""
    parts = [(stem, end[1:].lower()) for stem, end in map(os.path.splitext, names)]
    media: dict[str, list[int]] = defaultdict(list)
    for number, (stem, extension) in enumerate(parts):
        if extension in _KINDS:
            media[stem].append(number)
    owners = {stem for stem in media if not ((m := _ROLE.fullmatch(stem)) and m[1] in media)}
    firsts: dict[str, dict[str, int]] = {}
    twins = []  # of a kind that their stem has already, as a.png beside a.jpg
    for stem, numbers in media.items():
        for number in sorted(numbers, key=lambda n: _RANKS[parts[n][1]]) if stem in owners else ():
            if firsts.setdefault(stem, {}).setdefault(_KINDS[parts[number][1]], number) != number:
                twins.append(number)

    rows, counts = list(firsts.values()), Counter(parts[number][1] for number in twins)
    for number in twins:
        stem, extension = parts[number]
        # If most stems have one, it is a mask or the like. If not, two pictures share a name.
        usual = 2 * counts[extension] > len(firsts)
        if not usual or firsts[stem].setdefault(extension, number) != number:
            rows.append({_KINDS[extension]: number})
    for number, (stem, extension) in enumerate(parts):
        if stem in firsts:
            if extension and extension not in _KINDS:
                firsts[stem].setdefault(extension, number)
        elif (match := _ROLE.fullmatch(stem)) and match[1] in firsts:
            role = match[2].lower()  # which is no role in a.jpg.txt
            plain = role in _KINDS and extension not in _KINDS
            firsts[match[1]].setdefault(extension if plain else f"{role}.{extension}", number)
        elif extension in _KINDS:
            rows.append({_KINDS[extension]: number})
    return sorted(rows, key=lambda row: next(iter(row.values())))


def _find_root(given: list[str], files: Sequence[File], options: Options) -> tuple[str, bool]:
    """The folder that holds the classes, and whether all of it was asked for."""
    common = os.path.commonprefix([file.path for file in files]).rpartition("/")[0]  # noqa: RUF071
    if "://" in (folder := given[0]):
        folder = Store(folder, options).path.rstrip("/")
    else:
        folder = os.path.abspath(os.path.expanduser(folder))
    whole = len(given) == 1 and f"{common}/".startswith(f"{folder}/")
    return folder if whole else common, whole


def _label(paths: list[str], root: str, whole: bool) -> dict[str, Block]:
    """As in torchvision, an empty folder has a number too, so that all splits agree."""
    parts = (path[len(root) + 1 :].partition("/") for path in paths)
    names = [folder if rest else None for folder, _, rest in parts]
    if not (classes := set(filter(None, names))):
        return {}
    if whole and os.path.isdir(root):
        classes |= {
            own.name for own in os.scandir(root) if own.is_dir() and not HIDDEN.match(own.name)
        }
    numbers = {name: number for number, name in enumerate(sorted(classes))}
    labels = [name and numbers[name] for name in names]
    typed = Objects(labels) if None in names else Dense(torch.tensor(labels, device="cpu"))
    return {"label": typed, "label_name": Objects(names)}


def _join_metadata(
    tables: list[File], row_of: dict[str, int], count: int, whole: bool, options: Options
) -> dict[str, Block]:
    """A file that no table names has None in their columns."""
    columns: dict[str, list[Any]] = defaultdict(lambda: [None] * count)
    seen = set()
    for table in tables:
        folder = posixpath.dirname(table.path)
        for number, record in enumerate(_read_table(table, options)):
            place = f"{table.path}, row {number},"
            if not isinstance(record, dict) or not isinstance(name := record.get("file_name"), str):
                raise ValueError(f"{place} has no file_name, by which to join it to a file")
            row = row_of.get(posixpath.join(folder, posixpath.normpath(name.replace("\\", "/"))))
            if row in seen or (row is None and whole):
                problem = "is not in the folder" if row is None else "has a row already"
                raise ValueError(
                    f"{place} names {name!r}, which {problem}; for one output for each row of the "
                    'table, read the table and add load("file_name", root=...)'
                )
            if row is not None:
                seen.add(row)
                for key, value in record.items():
                    columns[key][row] = value
    return {key: Objects(own) for key, own in columns.items() if key != "file_name"}


def _read_table(table: File, options: Options) -> list[Any]:
    """With no pass, which a DataLoader's worker would see only its share of."""
    node = read(table.path, storage_options=options)._node
    with preparing(node):
        return fetch(node, positions(0, node.info.size or 0, 0)).rows()
