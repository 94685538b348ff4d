"""The functions behind the DataPipes stages that pass `(path, open file)` pairs."""

from __future__ import annotations

import bz2
import codecs
import csv
import gzip
import io
import json
import lzma
import os
import re
import tarfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from itertools import islice
from typing import Any

from torch.utils.data.datapipes.iter import FileLister
from torch.utils.data.datapipes.utils.common import StreamWrapper

from shardpipe.errors import add_context

Opened = tuple[str, Any]

_OPENERS: dict[str, Callable[[Any], Any]] = {
    "gzip": gzip.open,
    "lzma": lzma.open,
    "bz2": bz2.open,
    "tar": lambda file: file,  # load_from_tar and load_from_zip open these
    "zip": lambda file: file,
}
_SUFFIXES = {".gz": "gzip", ".xz": "lzma", ".bz2": "bz2", ".tar": "tar", ".zip": "zip"}


def _codec(encoding: str | None) -> str:
    return "utf-8-sig" if codecs.lookup(encoding or "utf-8").name == "utf-8" else encoding or ""


def list_files(root: Any, **options: Any) -> Iterator[str]:
    return iter(FileLister(os.fspath(root), **options))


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
        number = skip_lines

        def lines() -> Iterator[Any]:
            nonlocal number
            for line in islice(file, skip_lines, None):
                number += 1
                yield line.decode(codec, errors) if decode and isinstance(line, bytes) else line

        with closing(file):
            try:
                for item in parse(lines()):
                    yield (path, item) if return_path else item
            except Exception as error:
                add_context(error, f"in {path}, at or after line {max(number, 1)}")
                raise

    return read_lines


def records(kind: type, options: dict[str, Any], lines: Iterator[str]) -> Iterator[Any]:
    return map(kind, csv.reader(lines, **options))


def stripped(lines: Iterator[Any]) -> Iterator[Any]:
    return (line.strip("\r\n" if isinstance(line, str) else b"\r\n") for line in lines)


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
    with closing(file), tarfile.open(fileobj=file, mode=mode) as archive:  # type: ignore[call-overload]
        for member in archive:
            if member.isfile():
                data = archive.extractfile(member).read()
                yield os.path.normpath(os.path.join(path, member.name)), io.BytesIO(data)
        if archive.fileobj.tell() < archive.offset + tarfile.BLOCKSIZE:
            raise tarfile.ReadError(f"{path} is cut short: it lacks a tar file's end")


def zip_members(row: Opened) -> Iterator[Opened]:
    path, file = row
    with closing(file), zipfile.ZipFile(file) as archive:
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
        if match := re.fullmatch(r"(.*?)(\.[^/]*)", path.replace("\\", "/"), re.DOTALL):
            if sample and (sample["__key__"] != match[1] or match[2] in sample):
                yield sample
                sample = {}
            sample.setdefault("__key__", match[1])
            sample[match[2]] = data
    if sample:
        yield sample
