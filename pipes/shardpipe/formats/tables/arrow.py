"""Arrow IPC files and streams, and the folders of Hugging Face's `save_to_disk`."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa

from shardpipe.core.block import Block, Columns, Ints, offsets_of
from shardpipe.formats.tables.addresses import Addresses, places_of
from shardpipe.formats.tables.arrow_columns import (
    common_schema,
    conformed,
    distinct,
    is_list,
    list_lengths,
    to_block,
)
from shardpipe.formats.tables.base import (
    Tables,
    partitioned,
    reading,
    schema_text,
    stored_schemas,
    with_partition,
)
from shardpipe.formats.tables.decoding import Decoder
from shardpipe.formats.tables.gathering import Groups, is_scan, pick
from shardpipe.formats.tables.packed import Packing
from shardpipe.storage.files import File, check_local
from shardpipe.storage.indexes import Scanned, indexed
from shardpipe.storage.names import suffixes
from shardpipe.storage.paths import Options, find_files
from shardpipe.storage.streams import FREE_BYTES, MOST_GROWTH

_MAGIC = b"ARROW1"
_BLOCK_BYTES = 2**22  # the least in a block; part of what decides the order of a shuffle
_OPTIONS = pa.ipc.IpcReadOptions(use_threads=False)


class Arrow(Tables):
    """Plain local files are mapped. In others a block is a run of record batches."""

    reader = "read_arrow"

    def __init__(
        self, files: Sequence[File], given: Sequence[str], columns: Sequence[str] | None
    ) -> None:
        # Only a scan of local files can tell whether they may be mapped.
        index = indexed(files, f"arrow 4 {files[0].remote}", _scan, ("rows", "bytes", "batches"))
        held = stored_schemas(index)
        self._partitions, schemas = partitioned(files, given, held)
        options = self._partitions if any(self._partitions) else None
        super().__init__(index, common_schema(schemas, columns), options)
        self.mapped = all(info["mapped"] for info in index.info)
        self._batch_starts = offsets_of(index.joined("batches"))
        self._batch_firsts = offsets_of(index.counts("batches"))  # (files + 1,)
        self._open: dict[int, list[pa.RecordBatch]] = {}
        # Where the files agree, one cast after the gather does for all the batches.
        stored, *others = ([*map(own.field, self.schema.names)] for _, own in distinct(schemas))
        coded = any(word in str(field.type) for field in stored for word in ("dictionary", "_view"))
        self._alike = all(own == stored for own in others) and not (coded or options)
        self._addresses: Addresses | None = None
        self._folders: dict[str, pa.Array] = {}  # a value for each file, to go with addresses
        if self.mapped:
            self.packing = Packing(self.schema, gathered=False)
            if all(schema == held[0][1] for _, schema in held):
                self._addresses = Addresses(index, held[0][1])
                self._folders = {
                    field.name: pa.array([p.get(field.name) for p in self._partitions], field.type)
                    for field in self.schema
                    if field.name not in held[0][1].names
                }

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_open": {}}

    def unpacked(self, names: Sequence[str]) -> Self:
        own = super().unpacked(names)
        own._open = {}  # whose batches have only the schema's columns
        return own

    def decode(self, number: int, block: int, rows: int) -> Iterator[pa.RecordBatch]:
        for batch in filter(len, self._stored(number, block)):
            yield with_partition(batch, self._partitions[number], self.schema)

    def _stored(self, number: int, block: int) -> Iterator[pa.RecordBatch]:
        file, info = self.files[number], self.index.info[number]
        start, stop = self.index.array(number, "cuts")[block : block + 2].tolist()
        with reading(file, "Arrow"):
            if info["footer"]:
                # Arrow reads a footer on its own threads, which had better not enter Python.
                with file.open() if file.remote else pa.OSFile(file.path) as source:
                    check_local([file])
                    reader = pa.ipc.open_file(source, options=_OPTIONS)
                    yield from map(reader.get_batch, range(start, stop))
            elif info["whole"]:
                with file.stream() as source:
                    yield from pa.ipc.open_stream(source, options=_OPTIONS)
            else:
                head = self.index.array(number, "head").tobytes()
                yield from pa.ipc.open_stream(head + file.read(start, stop), options=_OPTIONS)

    def _batches(self, number: int) -> list[pa.RecordBatch]:
        """Views of a mapped file's batches. They hold no descriptor."""
        if number not in self._open:
            with pa.memory_map(self.files[number].path) as source:
                self.files[number].check()
                _, batches = _reader(source, self.index.info[number]["footer"])
                names = [name for name in self.schema.names if name not in self._partitions[number]]
                self._open[number] = [b.select(names) if len(b) else b for b in batches]
        return self._open[number]

    def _by_address(self, positions: Ints, lend: bool) -> Block | None:
        names = [name for name in self.schema.names if name not in self._folders]
        if not self._addresses or not names or not self._addresses.flat.issuperset(names):
            return None
        block = self._addresses.read(names, positions, lend)
        if not (folders := self._folders.keys() & self.schema.names):
            return block
        assert isinstance(block, Columns)
        files = self.file_offsets.searchsorted(positions, "right") - 1
        found = block.columns | {k: to_block(self._folders[k].take(files)) for k in folders}
        return Columns({name: found[name] for name in self.schema.names})

    def lend(self, positions: Ints, decoder: Decoder, epoch: int) -> Block | None:
        if not self.mapped:
            return super().lend(positions, decoder, epoch)
        return self._by_address(positions, lend=True)

    def read(self, positions: Ints, decoder: Decoder, epoch: int) -> Block:
        if not self.mapped:
            return super().read(positions, decoder, epoch)
        if not is_scan(positions) and (block := self._by_address(positions, lend=False)):
            return block
        groups = Groups(self._batch_starts[:-1], positions)
        numbers = np.array(list(groups.counts()))
        files = self._batch_firsts.searchsorted(numbers, "right") - 1
        places = zip(files.tolist(), (numbers - self._batch_firsts[files]).tolist(), strict=True)
        batches = [self._batches(file)[number] for file, number in places]
        parts = list(map(_pick_any, batches, groups.rows()))
        if not self._alike:
            pairs = zip(parts, files.tolist(), strict=True)
            parts = [with_partition(part, self._partitions[n], self.schema) for part, n in pairs]
            parts = [conformed(part, self.schema) for part in parts]
        return self.packing.unpack(conformed(groups.restored(parts), self.schema))

    def lengths(self, column: str) -> Ints | None:
        if not self.mapped or column not in self.schema.names:
            return None
        if not is_list(self.schema.field(column).type):
            return None
        batches = (batch for number in range(len(self.files)) for batch in self._batches(number))
        arrays = [batch.column(column) for batch in batches if len(batch)]
        if not all(is_list(array.type) and not array.null_count for array in arrays):
            return None
        return np.concatenate([np.zeros(0, np.int64), *map(list_lengths, arrays)])


def _pick_any(batch: pa.RecordBatch, rows: Ints) -> pa.RecordBatch:
    try:
        return pick(batch, rows)
    except pa.ArrowNotImplementedError:  # Arrow cannot gather from views of strings
        return pa.concat_batches([batch.slice(row, 1) for row in rows])


def _reader(source: Any, footer: bool) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    if footer:
        reader = pa.ipc.open_file(source, options=_OPTIONS)
        return reader.schema, map(reader.get_batch, range(reader.num_record_batches))
    reader = pa.ipc.open_stream(source, options=_OPTIONS)
    return reader.schema, iter(reader)


def _scan(file: File) -> Scanned:
    """Checks every batch, since a gather trusts their offsets."""
    footer = file.read(0, len(_MAGIC)) == _MAGIC
    source: Any = pa.memory_map(file.path) if file.mappable else file.stream()
    with source, reading(file, "Arrow"):
        base = 0
        if file.mappable:
            base = source.read_buffer(1).address
            source.seek(0)
        schema, batches = _reader(source, footer)
        # A stream's dictionaries lie among its batches, so such a stream has one way in.
        whole = not footer and (bool(file.compression) or "dictionary" in str(schema))
        mapped, at = file.mappable, 0 if footer else source.tell()
        counts: list[int] = []
        rows: list[int] = []
        sizes: list[int] = []
        cuts: list[int] = []
        places: list[int] = []
        for batch in batches:
            batch.validate(full=True)
            size = batch.get_total_buffer_size()
            if size > max(FREE_BYTES, MOST_GROWTH * file.size):
                raise ValueError(f"{file.path} grows over {MOST_GROWTH} times when decompressed")
            # Only memory that Arrow had to fill itself can be written.
            buffers = (part for column in batch.columns for part in column.buffers() if part)
            mapped = mapped and not any(part.is_mutable for part in buffers)
            if mapped and len(batch):
                places += (place for column in batch.columns for place in places_of(column, base))
            if not sizes or (sizes[-1] >= _BLOCK_BYTES and not whole):
                rows.append(0)
                sizes.append(0)
                cuts.append(at)
            counts.append(len(batch))
            rows[-1] += len(batch)
            sizes[-1] += size
            at = len(counts) if footer else source.tell()
        if not footer and source.tell() == at:
            raise ValueError(
                f"{file.path} stops after {sum(counts)} rows, at byte {at}, without the mark that "
                "ends an Arrow stream; it is cut short, or its writer was not closed"
            )
        if not footer and source.read(1):
            raise ValueError(f"{file.path} has more bytes after its Arrow stream, at byte {at}")
    arrays = {"rows": rows, "bytes": sizes, "cuts": [*cuts, at], "batches": counts}
    # Only the stream's own first message says in which byte order its batches are.
    head = b"" if footer or whole or not cuts else file.read(0, cuts[0])
    info = {"footer": footer, "whole": whole, "mapped": mapped, "schema": schema_text(schema)}
    return Scanned({**arrays, "places": places, "head": head}, info)


def arrow_files(given: list[str], options: Options) -> list[File]:
    return [file for entry in given for file in _files_of(entry, options)]


def _files_of(entry: str, options: Options) -> list[File]:
    """A saved dataset's folder gives the shards that it lists, and not the caches beside them."""
    found = find_files(entry, (*suffixes("read_arrow"), "state.json", "dataset_dict.json"), options)
    files: list[File] = []
    folders: dict[str, dict[str, File]] = {}
    for file in found:
        folder, _, name = file.path.rpartition("/")
        folders.setdefault(folder, {})[name] = file
    for folder, named in folders.items():
        if splits := named.get("dataset_dict.json"):
            names = _field(splits, "splits")
            raise ValueError(f"{folder} holds the splits {names}; read one, as {folder}/{names[0]}")
        if state := named.get("state.json"):
            shards = [shard["filename"] for shard in _field(state, "_data_files")]
            if missing := [name for name in shards if name not in named]:
                raise FileNotFoundError(f"{state.path} lists {missing[0]}, which is not there")
            files += [named[name] for name in shards]
        else:
            files += [file for name, file in named.items() if not name.endswith(".json")]
    if not files:
        raise FileNotFoundError(f"{found[0].path} is no Arrow file, and lists none")
    return files


def _field(file: File, name: str) -> Any:
    try:
        return json.loads(file.read(0, file.size))[name]
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{file.path} is not as save_to_disk wrote it: no {name!r}") from None
