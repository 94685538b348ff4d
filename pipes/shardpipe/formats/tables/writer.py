"""Parquet and Arrow files, written a group of rows at a time."""

from __future__ import annotations

import shutil
import tempfile
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from shardpipe.core.block import Block
from shardpipe.core.errors import integer
from shardpipe.execution.cores import COMPUTE
from shardpipe.execution.threads import Threads
from shardpipe.formats.tables.arrow_columns import cast, common_schema, is_number
from shardpipe.formats.tables.to_arrow import merged, to_arrow
from shardpipe.formats.writing.sink import VALUE, Sink

_GROUP_BYTES = 2**23
_GROUP_ROWS = 2**20
_SAMPLE_ROWS = 4096


class _Table(Sink):
    """When a later row needs a wider type, what the file holds so far is written again."""

    def __init__(
        self,
        handle: BinaryIO,
        *,
        types: Mapping[str, Any] | pa.Schema | None = None,
        compression: str | None = None,
        rows_per_group: int | None = None,
    ) -> None:
        super().__init__(handle)
        self._given = {f.name: f.type for f in pa.schema(types if types is not None else {})}
        self._compression = compression
        self._rows = (
            0 if rows_per_group is None else integer(rows_per_group, "write(rows_per_group)", 1)
        )
        self._type = pa.struct([])  # of all rows so far
        self._bare: bool | None = None  # whether the outputs are no dicts
        self._waiting: list[pa.Array] = []
        self._count = self._weight = 0  # of those
        self._first: pa.ChunkedArray | None = None  # the file's first rows
        self._writer: Any = None
        self._written: pa.DataType = None  # the type that the writer was opened with
        self._thread = Threads(COMPUTE)  # Arrow lets go of the GIL
        self._busy: Future[None] | None = None
        try:  # so that it fails before any work
            self._open(pa.MockOutputStream(), pa.schema([])).close()
        except (pa.ArrowException, ValueError):
            raise ValueError(
                f'this format has no compression {compression!r}; try "zstd"'
            ) from None

    @abstractmethod
    def _open(self, handle: Any, schema: pa.Schema) -> Any: ...

    @abstractmethod
    def _groups(self, handle: Any) -> Iterator[pa.Table]: ...

    def encode(self, block: Block) -> pa.Array:
        array = to_arrow(block)
        bare = not pa.types.is_struct(array.type)
        if self._bare is None:
            self._bare = bare
        if bare != self._bare or (array.null_count and not bare):
            raise TypeError("some outputs are dicts and some are not; make them alike with map()")
        if bare:
            array = pa.StructArray.from_arrays([array], [VALUE])
        if self._given:
            own = {field.name: field.type for field in array.type}
            array = cast(array, pa.struct(own | self._given))
        return cast(array, merged(self._type, array.type))

    def put(self, encoded: pa.Array) -> None:
        if encoded.type != self._type:
            self._type = encoded.type
            self._waiting = [cast(array, self._type) for array in self._waiting]
        self._waiting.append(encoded)
        self._count += len(encoded)
        self._weight += encoded.nbytes
        while self._count >= (self._rows or _GROUP_ROWS) or (
            not self._rows and self._weight >= _GROUP_BYTES
        ):
            rows = pa.chunked_array(self._waiting)
            # A power of two, so that the groups do not depend on how the rows arrived.
            size = self._rows or min(1 << len(rows).bit_length() - 1, _GROUP_ROWS)
            while not self._rows and size > 1 and rows[:size].nbytes >= _GROUP_BYTES:
                size //= 2
            self._flush(rows[:size])
            rest = rows[size:]
            self._waiting, self._count, self._weight = rest.chunks, len(rest), rest.nbytes

    def _flush(self, rows: pa.ChunkedArray) -> None:
        if self._busy:
            self._busy.result()
        self._busy = self._thread.submit(self._write, rows)

    def _write(self, rows: pa.ChunkedArray) -> None:
        if self._writer is None:
            self._first = rows[:_SAMPLE_ROWS]
            self._writer = self._open(self.handle, pa.schema(rows.type))
        elif rows.type != self._written:
            self._widen(rows.type)
        self._written = rows.type
        if len(rows):
            self._writer.write_table(pa.Table.from_struct_array(rows).combine_chunks())

    def _widen(self, kind: pa.DataType) -> None:
        self._writer.close()
        with tempfile.TemporaryFile(dir=Path(self.handle.name).parent) as old:
            self.handle.seek(0)
            shutil.copyfileobj(self.handle, old)
            self.handle.seek(0)
            self.handle.truncate()
            self._writer = self._open(self.handle, pa.schema(kind))
            for group in self._groups(old):
                rows = cast(group.to_struct_array().combine_chunks(), kind)
                self._writer.write_table(pa.Table.from_struct_array(rows))

    def finish(self) -> None:
        if not self._type.num_fields:
            if self._count:
                raise ValueError("the outputs have no columns")
            self._type = pa.struct(self._given or {VALUE: pa.null()})
        self._flush(pa.chunked_array(self._waiting, self._type))
        assert self._busy
        self._busy.result()
        self._writer.close()

    def close(self) -> None:
        self._thread.shutdown()
        self._thread.join()
        if self._writer is not None:
            with suppress(pa.ArrowException, OSError):  # `finish` has raised what matters
                self._writer.close()

    def adopt(self, known: bytes) -> None:
        self._type = pa.struct(pa.ipc.read_schema(pa.py_buffer(known)))

    def agree(self, known: bytes) -> bytes:
        schema = pa.schema(self._type)
        if known:
            others = pa.ipc.read_schema(pa.py_buffer(known))
            try:
                common_schema([("", others), ("", schema)], None)
                # Our reader would widen a column, but other programs may not.
                schema = pa.unify_schemas([others, schema])
            except (ValueError, pa.ArrowTypeError):
                odd = {field.name: str(field.type) for field in {*schema} - {*others}}
                raise ValueError(
                    f"this part has the columns {odd or schema.names}, which do not go with the "
                    f"other parts' { {field.name: str(field.type) for field in others} }; state "
                    'the types, as in write(..., types={"score": "float64"}, overwrite=True)'
                ) from None
        return schema.serialize().to_pybytes()  # type: ignore[no-any-return]


class Parquet(_Table):
    def _open(self, handle: Any, schema: pa.Schema) -> Any:
        options = {"compression": self._compression or "snappy"}
        return pq.ParquetWriter(handle, schema, use_dictionary=self._repeating(schema), **options)

    def _repeating(self, schema: pa.Schema) -> bool | list[str]:
        """The columns that a dictionary may shorten. Trying one is most of a writer's time."""
        if not self._first or any(map(pa.types.is_nested, schema.types)):
            return True
        sample = pa.Table.from_struct_array(self._first)
        unique = [
            name
            for name, column in zip(sample.column_names, sample.columns, strict=True)
            if is_number(column.type)
            and not column.null_count
            and len(np.unique(column.to_numpy())) > 0.9 * _SAMPLE_ROWS
        ]
        return [name for name in schema.names if name not in unique]

    def _groups(self, handle: Any) -> Iterator[pa.Table]:
        file = pq.ParquetFile(handle)
        return (file.read_row_group(i, use_threads=False) for i in range(file.num_row_groups))


class Arrow(_Table):
    def _open(self, handle: Any, schema: pa.Schema) -> Any:
        options = pa.ipc.IpcWriteOptions(compression=self._compression, use_threads=False)
        return pa.ipc.new_file(handle, schema, options=options)

    def _groups(self, handle: Any) -> Iterator[pa.Table]:
        file = pa.ipc.open_file(handle)
        return (pa.table(file.get_batch(i)) for i in range(file.num_record_batches))
