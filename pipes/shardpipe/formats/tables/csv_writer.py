"""CSV and TSV. Text is quoted, and kept from being taken for a formula, a number or a date."""

from __future__ import annotations

import json
from typing import Any, BinaryIO

from shardpipe.core.block import Block
from shardpipe.formats.records.jsonl_writer import plain, to_json
from shardpipe.formats.tables.csv.escapes import NO_TEXT
from shardpipe.formats.writing.sink import Sink, named


class Csv(Sink):
    compressible = True
    delimiter = ","

    def __init__(self, handle: BinaryIO, *, escape: bool = True) -> None:
        super().__init__(handle)
        self._escape, self._headed = escape, False
        self._names: dict[Any, None] = {}

    def encode(self, block: Block) -> bytes:
        rows = list(map(named, block.rows()))
        names = self._names = self._names or dict.fromkeys(rows[0])
        for row in rows:
            if not names or not row.keys() <= names.keys():
                raise ValueError(
                    f"a CSV file has the columns of its first row, {list(names)}, but this row "
                    f"has {list(row)}; give all rows the same keys with map(), or write .jsonl"
                )
        return "".join(self._line(map(row.get, names)) for row in rows).encode()

    def put(self, encoded: bytes) -> None:
        if not self._headed:
            self._headed = True
            # A tuple's columns are named by numbers, which need no escape.
            names, numbers = list(map(str, self._names)), range(len(self._names))
            line = self._line(numbers if names == [*map(str, numbers)] else names)
            self.handle.write(line.encode())
        self.handle.write(encoded)

    def _line(self, values: Any) -> str:
        cells = list(map(self._cell, values))
        # Readers pass over blank lines, and over a file's last lines of delimiters alone.
        return '""' * (not any(cells)) + self.delimiter.join(cells) + "\n"

    def _cell(self, value: Any) -> str:
        if type(value) is int:
            return str(value)
        if (value := plain(value)) is None:
            return ""
        if not isinstance(value, str):
            text = to_json(value).decode()
            if not isinstance(value, dict | list | tuple):
                return text
            value = text
        escape = "'" if self._escape and NO_TEXT.match(value) else ""
        return '"{}{}"'.format(escape, value.replace('"', '""'))

    def adopt(self, known: bytes) -> None:
        self._names = dict.fromkeys(json.loads(known))

    def agree(self, known: bytes) -> bytes:
        if known and {*json.loads(known)} != {*self._names}:
            raise ValueError(
                f"this part has the columns {list(self._names)} and the others "
                f"{json.loads(known)}; give all rows the same keys with map()"
            )
        return known or to_json(list(self._names))


class Tsv(Csv):
    delimiter = "\t"
