"""JSON files of any shape: arrays of rows, rows under a key, whole values, and JSON Lines."""

from __future__ import annotations

import json
from codecs import BOM_UTF8
from collections.abc import Callable, Generator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import lru_cache, partial
from itertools import repeat
from typing import Any, Self, TypedDict, cast

import msgspec
import numpy as np

from shardpipe.core.block import Block, Columns, Objects
from shardpipe.core.node import stage
from shardpipe.core.source import BlockSource
from shardpipe.formats.hive import Folders, folder_values
from shardpipe.formats.records.json_items import Outline
from shardpipe.formats.records.lines import Lines, copy_lines, scan_lines
from shardpipe.formats.records.spans import Records, Spans, chosen, search_columns
from shardpipe.storage.files import File
from shardpipe.storage.indexes import Scanned
from shardpipe.storage.names import reader_for
from shardpipe.storage.paths import named

_SEARCHED_LINES = 100_000
_HEAD_BYTES = 2**16
_PARSED_BYTES = 2**24  # a file's one object is looked into up to this size, and then refused
_KEYS_OF_ROWS = {"data", "examples", "items", "records", "rows", "samples", "train"}


def _spans_lines(head: list[bytes]) -> bool:
    """Whether the first JSON value goes on past its line. A damaged line fails at its row."""
    lines = [line.decode(errors="replace").strip() for line in head]
    try:
        reached = json.JSONDecoder().raw_decode("\n".join(lines))[1]
    except (ValueError, RecursionError) as error:
        reached = getattr(error, "pos", 0)
    return reached > len(lines[0]) + 1


def _is_jsonl(file: File) -> bool:
    return reader_for(file.path) == "read_jsonl" and not file.plain_path.lower().endswith(".json")


def _scan(file: File, field: tuple[str, ...] = (), keyed: bool = False) -> Scanned:
    """The info says what the rows are: "items" or "values", or None for lines."""
    with file.stream() as stream:
        head = stream.read(_HEAD_BYTES)
    text = head.removeprefix(BOM_UTF8).lstrip()
    lines = [line for line in text.splitlines() if line.strip()][:3]
    bracketed = text.startswith((b"[", b"{"))
    indented = bracketed and _spans_lines(lines)
    # A line that fills the head may be the first of many, or of an indented value.
    whole = bracketed and len(lines) == 1 and not _is_jsonl(file)
    whole = whole and (text.startswith(b"[") or len(head) == _HEAD_BYTES)
    selected = bool(text and (field or keyed))
    outline = None
    if indented or whole or selected:
        outline = Outline.of(file, field, several=indented and not selected)
    if selected and not outline:
        raise ValueError(f"{file.path} holds several JSON values; field= and orient= need one")
    if not outline:
        return scan_lines(file, skip_blanks=True)
    (starts, stops), items = outline.values(), False
    if len(starts) == 1:
        holder = outline.holder()
        is_array = holder.signs[0] == ord("[")
        if is_array == keyed and selected:
            raise ValueError(
                f"{file.path} has an {'array' if is_array else 'object'} where the rows should "
                'be. orient="index" is for an object with a row under each key, and a list such as '
                'field=["a", "b"] leads further down'
            )
        if items := bool(is_array or keyed):
            starts, stops = outline.items(holder)
    blanks = np.zeros(0, np.int64)
    return Scanned(
        {"starts": starts, "stops": stops, "blanks": blanks},
        "items" if items else "values" if indented else None,
    )


@stage
class JsonSource(Lines):
    folders: tuple[Folders, ...] = ()  # for each file, if any has some
    field: tuple[str, ...] = ()
    keyed: bool = False  # a row is a key and its value

    reader, kind = "read_jsonl", "json 1"
    scan = staticmethod(_scan)
    parsed_bytes = 2**21  # all of a line is copied

    @classmethod
    def under(cls, files: Sequence[File], columns: Any, field: Any, orient: str | None) -> Self:
        """`over`, with the options of `read_json`."""
        keys = (field,) if isinstance(field, str) else () if field is None else field
        if not isinstance(keys, list | tuple) or not all(isinstance(key, str) for key in keys):
            raise TypeError(
                f'read_json(field) is a key such as "data" or a list of keys, got {field!r}'
            )
        if orient not in (None, "records", "index"):
            raise ValueError(
                f'read_json(orient) is "records" or "index", got {orient!r}; read other shapes '
                "with from_table(pandas.read_json(path, orient=...))"
            )
        keys, keyed = tuple(keys), orient == "index"
        kind = f"{cls.kind} {keys} {keyed}" if keys or keyed else cls.kind
        spans = Spans(files, kind, partial(_scan, field=keys, keyed=keyed))
        source = cls(spans, chosen("read_json", columns), field=keys, keyed=keyed)
        if orient is None:
            source._check_whole_files()
        return source

    def fingerprint(self) -> str:
        """JSON Lines are the same data whichever reader has them."""
        if not any(self.spans.index.info):
            return super().fingerprint()
        return f"read_json({self.spans.fingerprint}{self._selection})"

    def version(self) -> str:
        return f"{super().version()}{self.folders or ''}{self._selection}"

    def settings(self) -> dict[str, Any]:
        """The values of a file's folders are in its path."""
        kinds = {(key, type(value)) for own in self.folders for key, value in own.items()}
        return {**super().settings(), "folders": kinds}

    @property
    def _selection(self) -> str:
        return f"; field {list(self.field)}" * bool(self.field) + "; by key" * self.keyed

    def where(self, row: int) -> str:
        (number,), _ = self.spans.place(np.array([row]))
        if self.spans.index.info[number] is None:
            return super().where(row)
        return BlockSource.where(self, row)

    def checked(self, given: Sequence[str]) -> Self:
        """`given` has the paths as the user spelled them."""
        files, info = self.spans.files, self.spans.index.info
        ones = np.flatnonzero(self.spans.index.counts("starts") == 1).tolist()
        single = [files[n] for n in ones if info[n] != "items" and files[n].path.endswith(".json")]
        beside = single and ("items" in info or any(map(_is_jsonl, files)))
        if beside and not any(name.endswith(".json") for name in named(given)):
            raise ValueError(
                f"{single[0].path} is one JSON value, and may describe the rows beside it; "
                'choose with a pattern such as "*.jsonl", or name it in a list'
            )
        folders, _ = folder_values(files, given)
        if self.columns:
            folders = [{k: own[k] for k in own if k in self.columns} for own in folders]
            stored = [name for name in self.columns if not any(name in own for own in folders)]
            with closing(self._records()) as records:
                search_columns(stored, records, self._value, _SEARCHED_LINES)
        return replace(self, folders=tuple(folders)) if any(folders) else self

    def _records(self, first: int = 0) -> Generator[bytes, None, None]:
        """From that file on, with no block put in the cache."""
        for number in range(first, len(self.spans.files)):
            starts, stops = (self.spans.index.array(number, each) for each in ("starts", "stops"))
            with self.spans.files[number].stream() as stream:
                for start, stop in zip(map(int, starts), map(int, stops), strict=True):
                    stream.seek(start)
                    yield stream.read(stop - start)

    def _value(self, record: bytes) -> Any:
        if not self.keyed:
            return parse_json(record)
        if not (pair := parse_json(b"{%s}" % record)):
            raise ValueError("bad JSON: there is nothing between two commas")
        ((key, row),) = pair.items()
        return {"__key__": key, **(row if isinstance(row, dict) else {"value": row})}

    def parse(self, records: Records) -> Block:
        folders = [self.folders[n] for n in records.numbers.tolist()] if self.folders else ()
        lines = copy_lines(records)
        rows = list(map(self._value, lines)) if self.keyed else parse_values(lines, self.columns)
        return json_block(rows, self.columns, folders, records.nbytes)

    def check_lines(self) -> Self:
        for number, info in enumerate(self.spans.index.info):
            if info:
                file = self.spans.files[number]
                what = "one JSON array" if info == "items" else "indented JSON"
                raise ValueError(f"{file.path} is {what}, not JSON Lines; use read_json")
        return self

    def _check_whole_files(self) -> None:
        """Raise if files that would be one row each look as if they held the rows."""
        files, index = self.spans.files, self.spans.index
        counts = index.counts("starts") * [info != "items" for info in index.info]
        if (counts > 1).any():  # beside JSON Lines, a file of one line is just short
            return
        if not (ones := [n for n in np.flatnonzero(counts).tolist() if not _is_jsonl(files[n])]):
            return
        for number in sorted({ones[0], max(ones, key=lambda n: files[n].size)}):
            if what := self._describe_holder(number):
                raise ValueError(
                    f"{files[number].path} is one JSON object {what}. Pass field= if the rows lie "
                    'under a key, orient="index" if each key names a row, or orient="records" if '
                    "each file is one row. If each key names a column, use "
                    "from_table(pandas.read_json(path))"
                )

    def _describe_holder(self, number: int) -> str | None:
        if (size := int(self.spans.index.array(number, "stops")[0])) > _PARSED_BYTES:
            return f"of {size >> 20} MB"
        with closing(self._records(number)) as records:
            keys = _keys_of_holder(next(records), alone=len(self) == 1)
        return f"with the keys {keys[:8]}" if keys else None


def parse_values(lines: list[bytes], names: tuple[str, ...] | None) -> list[Any]:
    try:
        return list(map(_decoder(names), lines))
    except (ValueError, RecursionError):
        return [parse_json(line, names) for line in lines]


def json_block(
    rows: list[Any], names: tuple[str, ...] | None, folders: Sequence[Folders], nbytes: int
) -> Block:
    """`folders` has an entry for each row, or none."""
    if folders:
        rows = list(map(_with_folders, rows, folders))
    if not names:
        return Objects(rows, made_of=nbytes)
    return Columns({k: Objects(list(map(dict.get, rows, repeat(k)))) for k in names})


def _with_folders(row: Any, own: Folders) -> Any:
    """The row with the values of its file's folders, where it has none of its own."""
    if own and not isinstance(row, dict):
        raise ValueError(
            f"the folders give the columns {[*own]}, which need an object for each row, got "
            f"{row!r:.60}; read each folder by its own path, and concat()"
        )
    for key, value in own.items():
        row.setdefault(key, value)
    return row


def refuse_document(file: File, head: list[bytes], first: bool) -> None:
    """Raise unless a file whose first lines are these can be read a line at a time.

    Only the `first` file is suspected of holding rows under a key. A later one may be just short.
    """
    whole = len(head) == 1 and not _is_jsonl(file)
    holds = whole and (head[0].lstrip().startswith(b"[") or (first and _keys_of_holder(head[0])))
    if holds or (head and _spans_lines(head)):
        raise ValueError(f"{file.path} is not JSON Lines; use read_json, without index=False")


@lru_cache(maxsize=64)
def _decoder(names: tuple[str, ...] | None) -> Callable[[bytes], Any]:
    """Given names, it passes over the other keys' values without building them."""
    row: Any = dict if names else Any
    if names and "".join(names).isascii():  # msgspec finds no other key of a TypedDict
        row = cast(Any, TypedDict)("Row", dict.fromkeys(names, Any), total=False)
    return msgspec.json.Decoder(row).decode


def parse_json(line: bytes, names: tuple[str, ...] | None = None) -> Any:
    with suppress(ValueError):
        return _decoder(names)(line)
    try:  # Python writes more than JSON allows: NaN, Infinity and lone surrogates
        row = json.loads(line.decode("utf-8-sig").rstrip("\r\n"))
    except UnicodeDecodeError as error:
        raise ValueError(f"{error}; the file is not UTF-8, so pass encoding=") from None
    except json.JSONDecodeError as error:
        near = error.doc[max(error.pos - 30, 0) : error.pos + 30]
        raise ValueError(
            f"bad JSON at column {error.pos + 1}, in {near!r}: {error.msg}; "
            "each row must be one whole value"
        ) from None
    if names and not isinstance(row, dict):
        raise ValueError(f"columns= needs an object for each row, got {row!r:.60}")
    return row


def _keys_of_holder(record: bytes, alone: bool = False) -> list[str]:
    """The keys of an object that may hold the rows, as any list may if there is no other row."""
    with suppress(ValueError, RecursionError):  # which is raised when the row is due
        if isinstance(row := parse_json(record), dict):
            values = row.values()
            columns = all(isinstance(v, list) for v in values) and len({*map(len, values)}) == 1
            if columns or all(isinstance(v, dict) for v in values) or _has_list_of_rows(row, alone):
                return list(row)
    return []


def _has_list_of_rows(value: Any, alone: bool, key: str = "") -> bool:
    if isinstance(value, dict):
        return any(map(_has_list_of_rows, value.values(), repeat(alone), value))
    if not isinstance(value, list):
        return False
    return alone or key in _KEYS_OF_ROWS or any(isinstance(item, dict | list) for item in value[:1])
