"""WebDataset shards: tar files whose members make one sample if they share a key."""

from __future__ import annotations

import os
import re
from itertools import compress, count, islice
from typing import Any

import numpy as np

from shardpipe.core.block import Block, Columns, Ints, Objects, offsets_of, spans
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import stage
from shardpipe.formats.records import tar_headers
from shardpipe.formats.records.spans import Records, SpanSource, require_columns
from shardpipe.storage.files import File
from shardpipe.storage.indexes import Scanned

_PAIR = np.arange(2)
# Not in a top-level __folder__, not hidden, and with a dot after the last slash.
MEMBER = re.compile(rb"(?!(?:\./)?__(?:MACOSX|[^/\0]*__)/)((?:[^/\0]*+/)*+[^/.\0]++)\.([^/\0]*+)")
_MEMBERS = re.compile(rb"%s\0|[^\0]*+\0" % MEMBER.pattern)


def _numbered(items: list[Any]) -> tuple[list[Any], Ints]:
    """The different items in order of appearance, and each item's number among them."""
    numbers = dict(zip(dict.fromkeys(items), count()))
    return list(numbers), np.fromiter(map(numbers.__getitem__, items), np.int64, len(items))


@stage
class TarSource(SpanSource):
    reader, kind = "read_tar", "tar 4"

    @staticmethod
    def scan(file: File) -> Scanned:
        """Sample i has the members from `members[i]` to `members[i + 1]`."""
        names, starts, stops = tar_headers.members(file, MEMBER.fullmatch)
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
        bounds = np.array([starts, stops], np.int64).T[kept][order]  # (members, 2)
        members, codes = offsets_of(np.bincount(samples)), codes[order]
        sizes = np.fromiter(map(len, keys), np.int64, len(keys)) + 1
        arrays = {
            "starts": np.minimum.reduceat(bounds[:, 0], members[:-1]),
            "stops": np.maximum.reduceat(bounds[:, 1], members[:-1]),
            "members": members,
            "fields": codes,
            "bounds": bounds.ravel(),
            "key_offsets": offsets_of(sizes),
        }
        whole = len(codes) == len(keys) * len(fields)
        info = {
            "fields": list(map(name_text, fields)),
            "first": name_text(names[0]) if names and not keys else None,
            "alike": whole and np.array_equal(codes, np.tile(range(len(fields)), len(keys))),
            "key_size": int(sizes[0]) if len(sizes) and (sizes == sizes[0]).all() else 0,
        }
        return Scanned({**arrays, "keys": b"\0".join([*keys, b""])}, info)

    def slice_bytes(self) -> int:
        return 6 * 2**20  # finding the members costs the same for few samples as for many

    def __post_init__(self) -> None:
        if not self.spans.firsts[-1]:
            for file, info in zip(self.spans.files, self.spans.index.info, strict=True):
                if info["first"] is not None:
                    raise no_samples(file, info["first"])
        if self.columns and self.spans.firsts[-1]:
            require_columns(self.columns, ["__key__", *self._fields[0]], "the data")

    @cached_property
    def _fields(self) -> tuple[list[str], Ints, Ints]:
        """All the names; each file's own, end to end, as numbers; and where each file's start."""
        summary, numbers = self.spans.index.summary, dict[str, int]()
        own = [info["fields"] for info in summary.infos]
        codes = [numbers.setdefault(name, len(numbers)) for names in own for name in names]
        firsts = offsets_of(np.array([*map(len, own)]))[summary.which]
        return list(numbers), np.array(codes, np.int64), firsts

    @cached_property
    def _forms(self) -> Ints:
        """Files with one number above 0 have the same fields, in order, in all their samples."""
        summary = self.spans.index.summary
        forms = [info["alike"] and tuple(info["fields"]) for info in summary.infos]
        return _numbered([False, *forms])[1][1:][summary.which]

    @cached_property
    def _key_sizes(self) -> Ints:
        summary = self.spans.index.summary
        return np.array([info["key_size"] for info in summary.infos])[summary.which]

    def parse(self, records: Records) -> Block:
        return self._columns(records) if _shared(self._forms, records) else self._rows(records)

    def _columns(self, records: Records) -> Block:
        fields, size = self.spans.index.info[records.numbers[0]]["fields"], len(records)
        names = self.columns or ("__key__", *fields)
        kept = [i for i, name in enumerate(fields) if name in names]
        bounds = self.spans.index.runs("bounds", records.numbers, records.rows, 2 * len(fields)).T
        starts, stops = bounds[::2], bounds[1::2]  # (fields, records)
        if len(kept) < len(fields):
            starts, stops = starts[kept], stops[kept]
        data, nbytes = records.parts(slice(None), starts, stops), (stops - starts).sum(1).tolist()
        columns = {
            fields[i]: Objects(data[k * size : (k + 1) * size], made_of=nbytes[k], text=True)
            for k, i in enumerate(kept)
        }
        if "__key__" in names:
            keys = self._keys(records)
            columns.setdefault("__key__", Objects(keys, made_of=size * len(keys[0]), text=True))
        return Columns({name: columns.get(name) or Objects([None] * size) for name in names})

    def _rows(self, records: Records) -> Block:
        (names, table, firsts), (counts, members) = self._fields, self._runs("members", records)
        owners, numbers = np.arange(len(records)).repeat(counts), records.numbers.repeat(counts)
        codes = table[firsts[numbers] + self.spans.index.gather("fields", numbers, members)]
        if self.columns:
            kept = np.isin(codes, [i for i, name in enumerate(names) if name in self.columns])
            owners, members, codes = owners[kept], members[kept], codes[kept]
            counts = np.bincount(owners, minlength=len(records))
        bounds = self.spans.index.runs("bounds", records.numbers[owners], members, 2)
        data = records.parts(owners, *bounds.T)
        pairs = zip(map(names.__getitem__, codes.tolist()), data, strict=True)
        rows: list[dict[str, Any]] = [
            dict([("__key__", key), *islice(pairs, size)])
            for key, size in zip(self._keys(records), counts.tolist(), strict=True)
        ]
        return Objects(
            [{k: row.get(k) for k in self.columns} for row in rows] if self.columns else rows
        )

    def _keys(self, records: Records) -> list[str]:
        numbers, index = records.numbers, self.spans.index
        if size := _shared(self._key_sizes, records):
            text = index.runs("keys", numbers, records.rows, size)
        else:
            sizes, letters = self._runs("key_offsets", records)
            text = index.gather("keys", numbers.repeat(sizes), letters)
        return name_text(text.tobytes()).split("\0")[:-1]

    def _runs(self, name: str, records: Records) -> tuple[Ints, Ints]:
        """How many items an array of offsets gives each record, and the items."""
        low, high = self.spans.index.gather(name, records.numbers, records.rows + _PAIR[:, None])
        return high - low, spans(low, offsets_of(high - low))


def _shared(by_file: Ints, records: Records) -> int:
    """The value that the files of all these records have, or else 0."""
    values = by_file[records.numbers].tolist()
    return values[0] if values.count(values[0]) == len(values) else 0


def no_samples(file: File, member: str) -> ValueError:
    return ValueError(
        f"{file.path} has members such as {member!r} but no sample; a "
        "member needs an extension, as in 1.jpg, and must not be hidden"
    )


def name_text(name: bytes) -> str:
    return name.decode(errors="surrogateescape")
