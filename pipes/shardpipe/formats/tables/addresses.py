"""Reading the flat columns of mapped Arrow files by address.

Arrow gathers from one record batch at a time, and a shuffle wants a row or two from each of
thousands. By address, one gather serves them all.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from pyarrow import types

from shardpipe.core.block import Block, Columns, Ints, Objects, Ragged, offsets_of
from shardpipe.core.blocks.views import Store, Views
from shardpipe.formats.memory import block_of
from shardpipe.formats.tables.arrow_columns import Texts, leaf_of
from shardpipe.storage.indexes import Indexes
from shardpipe.storage.mapped import MappedFiles

_UNPLACED = -1, -1
_TEXTS = {pa.string(): 4, pa.binary(): 4, pa.large_string(): 8, pa.large_binary(): 8}


def _form(kind: pa.DataType) -> tuple[int, pa.DataType, list[int]]:
    """The bytes in an offset, or 0 if rows have one size; and the type and shape of an item."""
    if isinstance(kind, pa.BaseExtensionType):  # which has no hash
        return 0, kind, []
    if kind in _TEXTS:
        return _TEXTS[kind], pa.uint8(), []
    width = 4 * types.is_list(kind) + 8 * types.is_large_list(kind)
    return width, *leaf_of(kind.value_type if width else kind)


def places_of(array: pa.Array, base: int) -> tuple[int, int]:
    """Where its offsets and its items are in the file mapped at `base`, if it is flat."""
    width, item, shape = _form(array.type)
    if not (types.is_integer(item) or types.is_floating(item)) or 0 in shape:
        return _UNPLACED
    inner = array
    while not inner.null_count and types.is_nested(inner.type):
        inner = inner.values
    buffers = array.buffers()
    items = buffers[-1].address - base if buffers[-1] else 0
    if inner.null_count or items % item.byte_width or array.get_total_buffer_size() >= 2**31:
        return _UNPLACED
    return buffers[1].address - base if width else 0, items


class Addresses:
    """Files of one schema, whose index has the `places_of` each column of each batch with rows."""

    def __init__(self, index: Indexes, schema: pa.Schema) -> None:
        self._mapped, self._schema = MappedFiles(index.files), schema
        rows = index.joined("batches")
        self._starts = offsets_of(rows[rows > 0])  # (batches + 1,)
        places = index.joined("places").reshape(len(self._starts) - 1, len(schema), 2)
        files = np.repeat(self._mapped.starts[:-1], index.counts("batches"))[rows > 0]
        self.flat = {
            name for name, own in zip(schema.names, places.T[0], strict=True) if (own >= 0).all()
        }
        self._places = (places + files[:, None, None]).T.copy()  # (2, columns, batches)

    def read(self, names: Sequence[str], positions: Ints, lend: bool = False) -> Block:
        """With `lend`, the columns are lists of numbers, and come as `Views`."""
        batches = self._starts.searchsorted(positions, "right") - 1
        rows = positions - self._starts[batches]
        return Columns({name: self._column(name, batches, rows, lend) for name in names})

    def _column(self, name: str, batches: Ints, rows: Ints, lend: bool) -> Block:
        mapped, number = self._mapped, self._schema.get_field_index(name)
        width, item, shape = _form(kind := self._schema.field(number).type)
        dtype = np.dtype(item.to_pandas_dtype())
        size, counts = dtype.itemsize * math.prod(shape), np.ones_like(rows)
        if width:
            pairs = mapped.gather(self._places[0, number][batches] + rows * width, 2 * width)
            rows, stops = pairs.view(f"i{width}").T.astype(np.int64)
            counts = stops - rows
        starts = self._places[1, number][batches] + rows * size
        if not (width or lend):
            return block_of(mapped.gather(starts, size).view(dtype).reshape(-1, *shape))
        mapped.approach(starts, starts + (sizes := counts * size))
        store = Store.of(np.frombuffer(mapped.memory(), dtype))
        views = Views([store], 0 * rows, starts // dtype.itemsize, sizes // dtype.itemsize)
        if lend:
            return views
        values, offsets = views.laid(dtype), offsets_of(counts)
        if kind not in _TEXTS:
            return Ragged(block_of(values.reshape(-1, *shape)), offsets, stacked=True)
        text = kind in (pa.string(), pa.large_string())  # which the scan has checked
        parts = [None, pa.py_buffer(offsets), pa.py_buffer(values)]
        made = pa.Array.from_buffers(
            pa.large_string() if text else pa.large_binary(), len(rows), parts
        )
        return Texts(made) if text else Objects(Texts(made).rows())
