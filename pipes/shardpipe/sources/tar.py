"""WebDataset shards: tar files whose members make one sample if they share a key."""

from __future__ import annotations

import os
import re
from functools import cached_property
from itertools import compress, count, islice
from typing import Any

import numpy as np

from shardpipe.block import Block, Columns, Ints, Objects, offsets_of, spans
from shardpipe.node import stage
from shardpipe.sources import tar_headers
from shardpipe.sources.spans import ReadSpans, Records, require_columns
from shardpipe.storage.indexes import Scanned
from shardpipe.storage.paths import File

_NEXT = np.array([[0], [1]])
# Not in a top-level __folder__, not hidden, and with a dot after the last slash.
_MEMBER = re.compile(rb"(?!(?:\./)?__(?:MACOSX|[^/\0]*__)/)((?:[^/\0]*+/)*+[^/.\0]++)\.([^/\0]*+)")
_MEMBERS = re.compile(rb"%s\0|[^\0]*+\0" % _MEMBER.pattern)


def _numbered(items: list[bytes]) -> tuple[list[bytes], Ints]:
    """The different items in order of appearance, and each item's number among them."""
    numbers = dict(zip(dict.fromkeys(items), count()))
    return list(numbers), np.fromiter(map(numbers.__getitem__, items), np.int64, len(items))


@stage
class ReadTar(ReadSpans):
    reader, kind = "read_tar", "tar 2"

    @staticmethod
    def scan(file: File) -> Scanned:
        """Sample i has the members from `members[i]` to `members[i + 1]`."""
        names, starts, stops = tar_headers.members(file, _MEMBER.fullmatch)
        # One search of all the names gives the key and the field of each, None if it has none.
        parts = _MEMBERS.split(b"\0".join([*names, b""]))
        kept = np.fromiter(map(bool, found := parts[1::3]), bool, len(names))
        keys, samples = _numbered(list(compress(found, found)))
        spellings, codes = _numbered(list(compress(parts[2::3], found)))
        fields, lowered = _numbered(list(map(bytes.lower, spellings)))
        codes = lowered[codes]
        pairs, counts = np.unique(samples * len(fields) + codes, return_counts=True)
        if len(pairs) < len(samples):
            sample, field = divmod(int(pairs[counts.argmax()]), len(fields))
            name = os.fsdecode(keys[sample] + b"." + fields[field])
            raise ValueError(f"{file.path} has two members for {name}")
        order = samples.argsort(kind="stable")
        lows, highs = np.array([starts, stops], np.int64)[:, kept][:, order]
        members = offsets_of(np.bincount(samples))
        arrays = {
            "starts": np.minimum.reduceat(lows, members[:-1]),
            "stops": np.maximum.reduceat(highs, members[:-1]),
            "members": members,
            "fields": codes[order],
            "lows": lows,
            "highs": highs,
            "key_offsets": offsets_of(np.fromiter(map(len, keys), np.int64, len(keys)) + 1),
        }
        text = b"\0".join([*keys, b""])
        return Scanned({**arrays, "keys": text}, [_text(field) for field in fields])

    @property
    def slice_bytes(self) -> int:
        return 2**22  # finding the members costs the same for few samples as for many

    def __post_init__(self) -> None:
        if self.columns and self.spans.firsts[-1]:
            require_columns(self.columns, ["__key__", *self._fields[0]], "the data")

    @cached_property
    def _fields(self) -> tuple[list[str], Ints, Ints]:
        """All the names; each file's own, end to end, as numbers; and where each file's start."""
        info, numbers = self.spans.index.info, dict[str, int]()
        codes = [numbers.setdefault(name, len(numbers)) for names in info for name in names]
        return list(numbers), np.array(codes, np.int64), offsets_of(np.array([*map(len, info)]))

    def parse(self, records: Records) -> Block:
        firsts, counts = self._runs("members", records.numbers, records.rows)
        if (counts == counts[0]).all():
            members = firsts + np.arange(counts[0])[:, None]  # (fields, records)
            codes = self._codes(records.numbers, members)
            if (codes == codes[:, :1]).all():
                names = [self._fields[0][code] for code in codes[:, 0].tolist()]
                return self._columns(records, dict(zip(names, members, strict=True)))
        return self._rows(records, counts, spans(firsts, offsets_of(counts)))

    def _columns(self, records: Records, members: dict[str, Ints]) -> Block:
        """Samples that all have these fields."""

        def column(name: str) -> list[Any]:
            if name in members:
                return self._data(records, slice(None), members[name])
            return self._keys(records) if name == "__key__" else [None] * len(records)

        names = self.columns or ("__key__", *members)
        return Columns({name: Objects(column(name)) for name in names})

    def _rows(self, records: Records, counts: Ints, members: Ints) -> Block:
        names, owners = self._fields[0], np.repeat(np.arange(len(records)), counts)
        codes = self._codes(records.numbers[owners], members)
        if self.columns:
            kept = np.isin(codes, [i for i, name in enumerate(names) if name in self.columns])
            owners, members, codes = owners[kept], members[kept], codes[kept]
            counts = np.bincount(owners, minlength=len(records))
        data = self._data(records, owners, members)
        pairs = zip(map(names.__getitem__, codes.tolist()), data, strict=True)
        rows: list[dict[str, Any]] = [
            dict([("__key__", key), *islice(pairs, size)])
            for key, size in zip(self._keys(records), counts.tolist(), strict=True)
        ]
        return Objects(
            [{k: row.get(k) for k in self.columns} for row in rows] if self.columns else rows
        )

    def _codes(self, numbers: Ints, members: Ints) -> Ints:
        _, table, firsts = self._fields
        places: Ints = firsts[numbers] + self.spans.index.gather("fields", numbers, members)
        return table[places]

    def _data(self, records: Records, owners: Ints | slice, members: Ints) -> list[bytes]:
        gather, numbers = self.spans.index.gather, records.numbers[owners]
        return records.parts(owners, *(gather(end, numbers, members) for end in ("lows", "highs")))

    def _keys(self, records: Records) -> list[str]:
        starts, sizes = self._runs("key_offsets", records.numbers, records.rows)
        numbers, letters = records.numbers.repeat(sizes), spans(starts, offsets_of(sizes))
        return _text(self.spans.index.gather("keys", numbers, letters).tobytes()).split("\0")[:-1]

    def _runs(self, name: str, numbers: Ints, rows: Ints) -> tuple[Ints, Ints]:
        """The start and the length of each row's run in an array of offsets."""
        low, high = self.spans.index.gather(name, numbers, rows + _NEXT)
        return low, high - low


def _text(name: bytes) -> str:
    return name.decode(errors="surrogateescape")
