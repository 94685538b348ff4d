"""`read`: choosing a reader by the names of the files."""

from __future__ import annotations

import inspect
import pkgutil
import posixpath
from contextlib import suppress
from itertools import compress
from typing import Any

from shardpipe.constructors import from_source
from shardpipe.formats.records.megatron import partner
from shardpipe.formats.streamed.listing import spelled_urls
from shardpipe.pipe import Pipe
from shardpipe.readers.splits import choose_files
from shardpipe.storage.directories import FORMATS, reader_of_directory
from shardpipe.storage.files import File
from shardpipe.storage.indexes.finding import open_index
from shardpipe.storage.names import PAPER, SUFFIXES, is_side, reader_for, suffixes
from shardpipe.storage.paths import Found, Options, Paths, entries, find_files, named, suffixed


def read(
    path: Paths, name: str | None = None, split: str | None = None, **options: Any
) -> Pipe[Any]:
    """Read with the reader that the files' suffixes call for, which gets the `options`.

    `name` and `split` choose a configuration and a split of a data set's folder or repository.
    """
    paths = choose_files(entries(path), name, split, options.get("storage_options"))
    urls = spelled_urls(paths) if options.get("index") is False else []
    if catalog := open_index(options.get("index"), paths, options.get("storage_options")):
        called, options["index"] = catalog.facts["reader"], catalog
    else:
        called = reader_of(urls[:1] or paths, options.get("storage_options"))
    if called == "read_npy" and "length" in options:
        called = "read_tokens"
    elif called == "read_jsonl":
        called = "read_json"  # which takes every shape
    reader = pkgutil.resolve_name(called if ":" in called else f"shardpipe:{called}")
    try:
        # It would take them for columns.
        if called == "read_npy" and (odd := options.keys() - {"index", "storage_options"}):
            raise TypeError(f"it has no option {min(odd)!r}")
        inspect.signature(reader).bind(paths, **options)
    except TypeError as error:
        raise TypeError(f"these files are for {called}, and {error}") from None
    if ":" in called:
        files = find_files(paths, suffixes(called), options.get("storage_options"))
        # A signed URL needs its query.
        made = reader([f.address if f.store and f.store.web else f.path for f in files], **options)
        return made if isinstance(made, Pipe) else from_source(made)
    # The others' suffixes keep papers out.
    papered = called in ("read_text", "read_files") and not (catalog or urls)
    given = _without_papers(paths, called, options.get("storage_options")) if papered else paths
    pipe: Pipe[Any] = reader(given, **options)
    return pipe


def _without_papers(paths: list[str], reader: str, options: Options) -> Found:
    """A glob may match them. One that the user has named stays."""
    files = find_files(paths, suffixes(reader), options)
    spelled = named(paths)
    names = (posixpath.basename(file.path) for file in files)
    kept = list(compress(files, (n in spelled or not PAPER.fullmatch(n) for n in names)))
    return Found(kept or files, paths)


def reader_of(paths: list[str], options: Options = None) -> str:
    """The name of the one reader that fits."""
    if reader := reader_of_directory(paths[0], options):
        return reader
    files = [file for entry in paths for file in _listed(entry, options)]
    found: dict[str, list[File]] = {}
    for file in files:
        name = posixpath.basename(file.plain_path).lower()
        reader = reader_for(name)
        if reader and not (len(files) > 1 and is_side(name, reader)):
            found.setdefault(reader, []).append(file)

    texts = (posixpath.basename(file.path).lower() for file in found.get("read_text", ()))
    if len(found) > 1 and all(name.startswith(("readme", "licen", "notice")) for name in texts):
        found.pop("read_text", None)
    if _paired(found.get("read_tokens", [])):
        found["read_megatron"] = found.pop("read_tokens")
    elif len(found) > 1:  # other formats have .idx files beside them too
        found.pop("read_megatron", None)
    plain_json = all(file.plain_path.endswith(".json") for file in found.get("read_jsonl", ()))
    if len(found) > 1 and plain_json:  # which describes the data beside it
        found.pop("read_jsonl", None)
    if found.keys() == {"read_files", "read_text"}:  # captions
        return "read_files"
    if len(files) == 1 and files[0].path.endswith("/index.json"):
        return "read_mds"
    if len(found) == 1:
        return next(iter(found))
    if found:
        kinds = " and ".join(f"{own[0].path} is for {reader}" for reader, own in found.items())
        raise ValueError(f"the files differ in format: {kinds}; call one, or narrow the pattern")
    raise ValueError(
        f"cannot tell the format of {files[0].path} by its name; call one of "
        f"{', '.join([*SUFFIXES, *FORMATS])}, or install a package that adds its suffix"
    )


def _listed(entry: str, options: Options) -> tuple[File, ...]:
    try:
        return find_files(entry, (), options)
    except FileNotFoundError:
        with suppress(FileNotFoundError):  # Megatron's prefix names no file
            return find_files(suffixed(entry, ".idx"), (), options)
        raise


def _paired(tokens: list[File]) -> bool:
    with suppress(FileNotFoundError):
        return bool(tokens and partner(tokens[0], ".idx"))
    return False
