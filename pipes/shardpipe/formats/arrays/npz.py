"""NumPy's .npz archives. A local member that is not compressed is read in place."""

from __future__ import annotations

import io
import math
import struct
from collections.abc import Iterator
from typing import Any
from zipfile import ZIP_STORED, ZipFile, ZipInfo

from shardpipe.formats.arrays.fixed import Region, read_header
from shardpipe.formats.arrays.named import Layout, NamedArrays
from shardpipe.media import npy
from shardpipe.storage.files import File
from shardpipe.storage.mapped import map_file
from shardpipe.storage.streams import FREE_BYTES, MOST_GROWTH

_LOCAL_HEADER = struct.Struct("<26xHH")  # ZIP's, with the lengths of the two fields that follow it


class Npz(NamedArrays):
    kind = ".npz file of plain values"

    def scan(self, place: File) -> dict[str, Layout]:
        layouts = {}
        with place.open() as handle, ZipFile(handle) as archive:
            for name, member, region in self._members(archive, self.columns):
                if member.file_size > max(FREE_BYTES, MOST_GROWTH * place.size):
                    raise ValueError(f"{name!r} grows over {MOST_GROWTH} times when decompressed")
                if region.shape:
                    chunk = None if _is_mapped(place, member) else region.shape
                    layouts[name] = Layout.of(region.shape, region.dtype, chunk)
        return layouts

    def open_file(self, place: File) -> dict[str, Any]:
        with place.open() as handle, ZipFile(handle) as archive:
            arrays, memory = {}, b"" if place.remote else map_file(handle, place.size)
            for name, member, region in self._members(archive, self.names):
                if _is_mapped(place, member):
                    fields = _LOCAL_HEADER.unpack_from(memory, member.header_offset)
                    data, start = memory, member.header_offset + _LOCAL_HEADER.size + sum(fields)
                else:
                    data, start = archive.read(member), 0
                arrays[name] = region.view(data, start)
        return arrays

    def _members(self, archive: ZipFile, names: Any) -> Iterator[tuple[str, ZipInfo, Region]]:
        members = {m.filename[:-4]: m for m in archive.infolist() if m.filename.endswith(".npy")}
        # All of them if a name is unknown, so that the error can list them.
        for name in names if names and members.keys() >= {*names} else members:
            with archive.open(member := members[name]) as stream:
                npy.check_header(head := stream.read(npy.PREFIX_BYTES + npy.HEADER_BYTES))
            try:
                region = read_header(io.BytesIO(head))
            except ValueError as error:
                raise ValueError(f"{name!r}: {error}; leave it out with columns=") from None
            if region.offset + math.prod(region.shape) * region.dtype.itemsize != member.file_size:
                raise ValueError(f"{name!r} has not the size that its header states")
            yield name, member, region


def _is_mapped(file: File, member: ZipInfo) -> bool:
    return member.compress_type == ZIP_STORED and not file.remote
