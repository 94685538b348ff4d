"""The functions behind the DataPipes stages that pass `(path, open file)` pairs."""

from __future__ import annotations

import codecs
import csv
import fnmatch
import gzip
import io
import json
import os
import re
import tarfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import chain, compress, count, islice, repeat
from typing import Any, NoReturn

from torch.utils.data.datapipes.utils.common import StreamWrapper

from shardpipe.core.errors import add_context
from shardpipe.storage.streams import Joined

Opened = tuple[str, Any]

_OPENERS: dict[str, Callable[[Any], Any]] = {
    "gzip": gzip.open,
    "lzma": lambda file: io.BufferedReader(Joined(file, "lzma")),
    "bz2": lambda file: io.BufferedReader(Joined(file, "bz2")),
    "tar": lambda file: file,  # load_from_tar and load_from_zip open these
    "zip": lambda file: file,
}
_SUFFIXES = {".gz": "gzip", ".xz": "lzma", ".bz2": "bz2", ".tar": "tar", ".zip": "zip"}
_STEM = re.compile(r"((?:.*/)?[^./]*)(\.[^/]*)", re.DOTALL)


def _codec(encoding: str | None) -> str:
    return "utf-8-sig" if codecs.lookup(encoding or "utf-8").name == "utf-8" else encoding or ""


def _bare(file: Any) -> Any:
    """Without torch's wrapper, which costs Python for each call. The caller must hold that."""
    return file.file_obj if isinstance(file, StreamWrapper) else file


def _fail(error: OSError) -> NoReturn:
    raise error


def list_files(root: Any, masks: str | list[str], recursive: bool, abspath: bool) -> Iterator[str]:
    root = os.path.abspath(root) if abspath else os.fspath(root)
    masks = [masks or "*"] if isinstance(masks, str) else masks or ["*"]
    matches = re.compile("|".join(map(fnmatch.translate, masks))).match
    if os.path.isfile(root):
        yield from [root] * bool(matches(os.path.basename(root)))
        return
    for folder, folders, names in os.walk(root, onerror=_fail):
        yield from map(os.path.join(folder, "").__add__, sorted(filter(matches, names)))
        folders[:] = sorted(folders) if recursive else []


def open_file(path: Any, mode: str, encoding: str | None) -> Opened:
    file = open(path, "rb") if "b" in mode else open(path, encoding=_codec(encoding))  # noqa: SIM115
    return path, StreamWrapper(file)  # it closes the file when nobody holds it


def decompress(row: Opened, file_type: Any) -> Opened:
    path, file = row
    kind = getattr(file_type, "value", file_type) or _SUFFIXES.get(os.path.splitext(path)[1], "")
    if kind.lower() not in _OPENERS:
        raise ValueError(f"cannot tell how {path} is packed; pass a file_type of {list(_OPENERS)}")
    return path, _OPENERS[kind.lower()](file)


def line_reader(
    parse: Callable[[Iterator[Any]], Iterable[Any]],
    skip_lines: int,
    decode: bool,
    encoding: str,
    errors: str,
    return_path: bool,
) -> Callable[[Opened], Iterator[Any]]:
    codec = _codec(encoding)

    def read_lines(row: Opened) -> Iterator[Any]:
        path, file = row
        numbers = count(skip_lines + 1)  # all true, so `compress` only counts the lines
        lines: Iterator[Any] = compress(islice(_bare(file), skip_lines, None), numbers)
        if decode and not isinstance(_bare(file), io.TextIOBase):
            lines = (x.decode(codec, errors) if isinstance(x, bytes) else x for x in lines)
        with closing(file):
            try:
                yield from zip(repeat(path), parse(lines)) if return_path else parse(lines)
            except Exception as error:
                add_context(error, f"in {path}, at or after line {max(next(numbers) - 1, 1)}")
                raise

    return read_lines


def records(kind: type, options: dict[str, Any], lines: Iterator[str]) -> Iterator[Any]:
    rows = csv.reader(lines, **options)
    return rows if kind is list else map(kind, rows)


def stripped(lines: Iterator[Any]) -> Iterator[Any]:
    head = list(islice(lines, 1))
    kind: Any = type(head[0]) if head else str
    return map(kind.strip, chain(head, lines), repeat("\r\n" if issubclass(kind, str) else b"\r\n"))


def parse_json(row: Opened, options: dict[str, Any]) -> tuple[str, Any]:
    with closing(row[1]) as file:
        try:
            return row[0], json.loads(file.read(), **options)
        except ValueError as error:
            add_context(error, f"in {row[0]}")
            raise


# Members are read whole, because later stages may hold several at once, in any thread.


def tar_members(row: Opened, mode: str) -> Iterator[Opened]:
    path, file = row
    mode = mode if file.seekable() else mode.replace(":", "|")
    with closing(file), tarfile.open(fileobj=_bare(file), mode=mode) as archive:  # type: ignore[call-overload]
        for member in archive:
            if member.isfile():
                data = archive.extractfile(member).read()
                yield os.path.normpath(os.path.join(path, member.name)), io.BytesIO(data)
        if archive.fileobj.tell() < archive.offset + tarfile.BLOCKSIZE:
            raise tarfile.ReadError(f"{path} is cut short: it lacks a tar file's end")


def zip_members(row: Opened) -> Iterator[Opened]:
    path, file = row
    with closing(file), zipfile.ZipFile(_bare(file)) as archive:
        for member in archive.infolist():
            if not member.is_dir():
                name = os.path.normpath(os.path.join(path, member.filename))
                yield name, io.BytesIO(archive.read(member))


def samples(rows: Iterable[Opened]) -> Iterator[dict[str, Any]]:
    """Adjacent rows whose paths agree up to the first dot of the name, as one dict.

    A path that comes again begins another, so that it replaces nothing.
    """
    sample: dict[str, Any] = {}
    for path, data in rows:
        if match := _STEM.fullmatch(path.replace("\\", "/")):
            if sample and (sample["__key__"] != match[1] or match[2] in sample):
                yield sample
                sample = {}
            sample.setdefault("__key__", match[1])
            sample[match[2]] = data
    if sample:
        yield sample
