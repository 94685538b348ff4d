"""TFRecord: checksummed records end to end, each an Example or a SequenceExample."""

from __future__ import annotations

import struct
from dataclasses import replace
from functools import cache
from typing import Any

import google_crc32c
import numpy as np
import torch
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from shardpipe.core.block import Block, Columns, Objects
from shardpipe.core.node import stage
from shardpipe.execution.cores import for_each
from shardpipe.formats.records.spans import MOST_RECORD_BYTES, Records, SpanSource, require_columns
from shardpipe.storage.files import File
from shardpipe.storage.indexes import Scanned
from shardpipe.storage.paths import Options, find_files

_HEAD = struct.Struct("<QI")  # a length, and its checksum
_NUMBERS = {"floats": np.float32, "ints": np.int64}
_NOT_RECORDS = (".json", ".txt", ".md", ".csv", ".idx", ".index", ".pbtxt", "/LICENSE")

# Each message's fields, numbered from 1; a * repeats one. An Example is a Record with no lists.
_SCHEMA = {
    "Bytes": "value:bytes*",
    "Floats": "value:float*",
    "Ints": "value:int64*",
    "Feature": "bytes:Bytes floats:Floats ints:Ints",
    "Named": "name:string feature:Feature",
    "Features": "entries:Named*",
    "Steps": "features:Feature*",
    "NamedSteps": "name:string steps:Steps",
    "Lists": "entries:NamedSteps*",
    "Record": "context:Features lists:Lists",
}


@cache
def _record_class() -> Any:
    """In a pool of its own, so that it cannot clash with TensorFlow's definitions."""
    file = descriptor_pb2.FileDescriptorProto(name="record.proto", syntax="proto3")
    for name, own in _SCHEMA.items():
        message = file.message_type.add(name=name)
        for number, text in enumerate(own.split(), 1):
            label, kind = text.rstrip("*").split(":")
            field = message.field.add(name=label, number=number)
            field.label = field.LABEL_REPEATED if text.endswith("*") else field.LABEL_OPTIONAL
            if kind in _SCHEMA:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Record"))


def _masked(crc: Any) -> Any:
    """A CRC, or an array of them, as the format stores it."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _length(head: bytes) -> int | None:
    """What a record's first bytes state, if they are whole and sound."""
    if len(head) < _HEAD.size:
        return None
    length, checksum = _HEAD.unpack(head)
    return int(length) if checksum == _masked(google_crc32c.value(head[:8])) else None


@stage
class TfrecordSource(SpanSource):
    """A span is a record's payload and the checksum after it."""

    raw: bool = False

    reader, kind = "read_tfrecord", "tfrecord 1"

    @staticmethod
    def scan(file: File) -> Scanned:
        bounds = [0]

        def refused(cause: str) -> ValueError:
            return ValueError(f"{file.path}, row {len(bounds) - 1} at byte {bounds[-1]}: {cause}")

        with file.stream() as stream:
            while head := stream.read(_HEAD.size):
                length = _length(head)
                if length is None and len(head) == _HEAD.size:
                    other = "" if bounds[-1] else ", has zlib compression, or is no TFRecord file"
                    raise refused(f"the length fails its checksum; the file is damaged{other}")
                if (length or 0) > MOST_RECORD_BYTES:
                    raise refused(f"{length} bytes are past the limit of {MOST_RECORD_BYTES}")
                stream.seek(length or 0, 1)
                if len(stream.read(4)) < 4 or length is None:
                    raise refused("the file is cut short")
                bounds.append(bounds[-1] + _HEAD.size + length + 4)
        borders = np.array(bounds)
        return Scanned({"starts": borders[:-1] + _HEAD.size, "stops": borders[1:]})

    def version(self) -> str:
        return f"{super().version()} {self.raw}"

    def parse(self, records: Records) -> Block:
        ends = records.stops - 4
        payloads = records.parts(slice(None), records.starts, ends)
        crcs = np.fromiter(map(google_crc32c.value, payloads), np.int64, len(payloads))
        if (_masked(crcs) != records.values(slice(None), ends, "<u4")).any():
            raise ValueError("the record fails its checksum; the file is damaged")
        if self.raw:
            return Columns({"data": Objects(payloads)})
        return Objects(list(map(self._row, payloads)))

    def _row(self, payload: bytes) -> dict[str, Any]:
        found = _features(payload)
        if found and found.keys().isdisjoint(self.columns or found):
            require_columns(self.columns, sorted(found), "the record")
        return {
            name: _values(found[name]) if name in found else None
            for name in self.columns or sorted(found)
        }


def _features(payload: bytes) -> dict[str, Any]:
    try:
        record = _record_class().FromString(payload)
    except DecodeError:
        record = None
    if record is None or len(UnknownFieldSet(record)):
        raise ValueError("the record is no Example or SequenceExample; raw=True gives its bytes")
    context = {entry.name: entry.feature for entry in record.context.entries}
    lists = {entry.name: list(entry.steps.features) for entry in record.lists.entries}
    if both := context.keys() & lists.keys():
        raise ValueError(f"{min(both)!r} is both a feature and a list of them; pass raw=True")
    return context | lists


def _values(feature: Any) -> Any:
    if isinstance(feature, list):
        return list(map(_values, feature))
    for field, values in feature.ListFields():
        if field.name in _NUMBERS:
            return torch.from_numpy(np.array(values.value, _NUMBERS[field.name]))
        return list(values.value)
    return None


def _as_stored(file: File) -> File:
    """TensorFlow compresses a file without changing its name."""
    if file.compression or not (head := file.read(0, _HEAD.size)).startswith(b"\x1f\x8b"):
        return file
    return replace(file, compression="gzip") if _length(head) is None else file


def tfrecord_files(given: list[str], options: Options) -> list[File]:
    files: list[File] = []
    for entry in given:
        found = find_files(entry, (".tfrecord",), options)
        # Shards seldom have a suffix for a glob to go by, so it matches their descriptions too.
        files += [file for file in found if not file.path.endswith(_NOT_RECORDS)] or found
    return for_each(_as_stored, files)
