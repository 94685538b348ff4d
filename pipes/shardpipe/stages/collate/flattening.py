"""A batch as one long row, with the keys of transformers' `DataCollatorWithFlattening`."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from shardpipe.core.block import Block, Columns, Dense, Ints, Objects, Ragged, offsets_of
from shardpipe.core.blocks.typed import numbers
from shardpipe.core.columns import IGNORED, column
from shardpipe.plan.split import PAD

# Where one of these is 0, a token has no label. Tokenizers and TRL use the first three names.
_MASKS = "assistant_masks", "completion_mask", "attention_mask", "segment_ids"


def flatten(batch: Block) -> dict[str, Any]:
    """Each row is a sequence; in a pack, each segment is, and so is each run of padding."""
    columns = _columns_of(batch)
    tokens, lengths = _flatten_column(column(columns, "input_ids"), "input_ids")
    if not len(tokens):
        raise ValueError("every row of the batch has empty 'input_ids'; filter those rows out")
    flat = {}
    for name in columns.keys() & {"labels", *_MASKS}:
        flat[name], own = _flatten_column(columns[name], name)
        if not np.array_equal(own, lengths):
            raise ValueError(f"column {name!r} needs one value for each of 'input_ids'")

    begins = np.zeros(len(tokens) + 1, bool)
    begins[offsets_of(lengths)] = True
    labels = flat.pop("labels", tokens).copy()
    if (segments := flat.get("segment_ids")) is not None:
        begins[1:-1] |= segments[1:] != segments[:-1]
        _refuse_shifted(tokens, labels)
    borders = np.flatnonzero(begins)
    labels[borders[:-1]] = IGNORED  # the model shifts, and would learn it from the sequence before
    for mask in flat.values():
        labels[mask == 0] = IGNORED
    if PAD in columns:
        labels[np.repeat(np.array(columns[PAD].rows(), bool), lengths)] = IGNORED

    sizes = np.diff(borders)
    positions = np.arange(len(tokens)) - np.repeat(borders[:-1], sizes)
    return {
        "input_ids": torch.from_numpy(tokens[None]),
        "labels": torch.from_numpy(labels[None]),
        "position_ids": torch.from_numpy(positions[None]),
        **{f"cu_seq_lens_{of}": torch.from_numpy(borders.astype(np.int32)) for of in "qk"},
        **{f"max_length_{of}": int(sizes.max()) for of in "qk"},
    }


def _columns_of(batch: Block) -> dict[str, Block]:
    if isinstance(batch, Columns) and batch.kind is dict:
        return batch.columns
    rows = batch.rows()
    if not all(hasattr(row, "keys") for row in rows):
        raise TypeError('collate(format="transformers") takes rows that are dicts with input_ids')
    used = [name for name in ("labels", PAD, *_MASKS) if any(name in row for row in rows)]
    return {name: Objects([column(row, name) for row in rows]) for name in ("input_ids", *used)}


def _flatten_column(block: Block, name: str) -> tuple[Ints, Ints]:
    """The rows' values end to end, as new int64s, and their lengths."""
    if isinstance(block, Ragged) and isinstance(block.values, Dense):
        rows, lengths = [numbers(block.values.tensor)], np.diff(block.offsets)
    else:
        rows = [numbers(r) if isinstance(r, torch.Tensor) else np.asarray(r) for r in block.rows()]
        lengths = np.array([row.size for row in rows])
    if any(row.ndim != 1 or (row.size and row.dtype.kind not in "biu") for row in rows):
        raise TypeError(f"column {name!r} must hold a flat list of integers in each row")
    return np.concatenate(rows, dtype=np.int64, casting="unsafe"), lengths


def _refuse_shifted(tokens: Ints, labels: Ints) -> None:
    places = np.flatnonzero(labels[:-1] != IGNORED)
    if (labels[places] == tokens[places + 1]).all() and (labels[places] != tokens[places]).any():
        raise ValueError(
            "these labels are shifted, and transformers would shift them again; "
            "remove shift=True from pack"
        )
