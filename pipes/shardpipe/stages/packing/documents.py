"""Rows of tokens: checking them, and reading them without a copy."""

from __future__ import annotations

import logging
import struct
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import field, replace
from typing import Any, TypeAlias, cast

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from shardpipe.core.block import Block, Columns, Dense, Ints, Objects, Ragged
from shardpipe.core.blocks.views import Views
from shardpipe.core.columns import IGNORED, column
from shardpipe.core.errors import Interrupted, each
from shardpipe.core.lazy import cached_property
from shardpipe.core.node import INCIDENTAL, Node, convert_node, format_call, stage
from shardpipe.core.protocols import Applying, Context, Reading, RowStage
from shardpipe.core.source import BlockSource
from shardpipe.formats.arrays.fixed import TokenSource
from shardpipe.stages.combine import Concat
from shardpipe.stages.exclude import EXCLUDED, Exclude
from shardpipe.stages.origin import ORIGIN, WithOrigin
from shardpipe.stages.rows import Map
from shardpipe.stages.widen import Widen

Tokens: TypeAlias = NDArray[Any]  # (tokens,)
_LISTS = list, tuple, range, np.ndarray, Tensor


@stage
class Documents(RowStage):
    """Each row as `Views`, one for each of `columns`, all of one length, and those to `keep`."""

    columns: tuple[str, ...]
    longest: int | None  # a longer one is an error
    # The pack's description or these show in the names of caches.
    keep: tuple[str, ...] = field(default=(), kw_only=True, metadata=INCIDENTAL)
    eos: int | None = field(default=None, kw_only=True, metadata=INCIDENTAL)
    cut_at: int | None = field(default=None, kw_only=True, metadata=INCIDENTAL)  # if truncated

    def describe(self) -> str:
        keep = tuple(name for name in self.keep if name != EXCLUDED)
        return format_call("documents", *map(repr, self.columns), keep=keep or None)

    def apply(self, blocks: Sequence[Block], context: Context) -> Block:
        return self.read(blocks[0])

    def read(self, block: Block) -> Block:
        if count := self.count_unlabelled(documents := self.parse(block)):
            before = sum(self._unlabelled)
            self._unlabelled.append(count)
            if (before + count).bit_length() > before.bit_length():  # a pass may be endless
                self._warn("so far")
        return documents

    def parse(self, block: Block) -> Block:
        if typed := self._typed(block):
            return Columns(typed)
        try:
            return self._block(each(self._arrays, block.rows()))
        except Interrupted as stop:
            stop.done = self._block(stop.done.rows())
            raise

    def _typed(self, block: Block) -> dict[str, Block] | None:
        """The columns, if their types show that all rows are sound. Else each row is checked."""
        if not isinstance(block, Columns) or not block.columns.keys() >= {*self.keep}:
            return None
        others = (own for name, own in block.columns.items() if name not in self.columns)
        typed = [own for name in self.columns if (own := _views(block.columns.get(name)))]
        sound = (
            len(typed) == len(self.columns)
            and all(np.array_equal(own.counts, typed[0].counts) for own in typed[1:])
            and all(map(_is_scalar, others))
            and (self.longest is None or typed[0].counts.max() <= self.longest)
        )
        kept = {name: block.columns[name] for name in self.keep}
        return dict(zip(self.columns, typed, strict=True)) | kept if sound else None

    def _block(self, rows: list[list[Any]]) -> Block:
        kinds: list[Any] = [Views.of] * len(self.columns) + [Objects] * len(self.keep)
        names = enumerate((*self.columns, *self.keep))
        return Columns({name: kinds[i]([row[i] for row in rows]) for i, name in names})

    def count_unlabelled(self, documents: Block) -> int:
        """How many lose all their labels to truncation. A model never learns a first token."""
        if not self.cut_at:
            return 0
        labels = views_of(documents)["labels"]
        rows = labels.take(np.flatnonzero(labels.counts > self.cut_at)).rows()
        masks = (row[1:] != IGNORED for row in rows)
        return sum(bool(mask.any() and not mask[: self.cut_at - 1].any()) for mask in masks)

    @cached_property
    def _unlabelled(self) -> list[int]:
        return []

    def _warn(self, when: str) -> None:
        message = "pack at %s has truncated %d documents to no label %s; pass overflow='drop'"
        logging.getLogger("shardpipe").warning(message, self.site, sum(self._unlabelled), when)

    def finish(self) -> None:
        if self._unlabelled:
            self._warn("in this pass")
            self._unlabelled.clear()

    def _arrays(self, row: Any) -> list[Any]:
        if type(row) is not dict and not isinstance(row, Mapping):
            if len(self.columns) > 1:
                raise TypeError(f"pack needs dicts with {self.columns}, got {row!r:.80}")
            row = {self.columns[0]: row}
        arrays = [_tokens(name, column(row, name)) for name in self.columns]
        for name, value in row.items():
            if name not in self.columns and _is_list(value):
                raise ValueError(
                    f"pack would discard the list column {name!r}; pack it too, with "
                    f"columns={(*self.columns, name)}, or leave it out of the rows"
                )
        if len(arrays) > 1 and len(set(map(len, arrays))) > 1:
            found = dict(zip(self.columns, map(len, arrays), strict=True))
            raise ValueError(f"pack needs a row's columns to have one length, got {found}")
        if self.longest and len(arrays[0]) > self.longest:
            ended = self.eos is not None
            raise ValueError(too_long(len(arrays[0]), self.longest + ended, ended))
        kept = (row.get(k, False) if k == EXCLUDED else column(row, k) for k in self.keep)
        return [*arrays, *kept] if self.keep else arrays


def _is_list(value: Any) -> bool:
    return isinstance(value, _LISTS) and bool(getattr(value, "ndim", True))


def _is_scalar(block: Block) -> bool:
    if isinstance(block, Dense):
        return block.tensor.ndim == 1
    return block.is_text() or (isinstance(block, Objects) and not any(map(_is_list, block.rows())))


def _views(block: Block | None) -> Views | None:
    if isinstance(block, Dense) and block.tensor.ndim == 2:
        rows, length = block.tensor.shape
        block = Ragged(Dense(block.tensor.flatten()), np.arange(rows + 1) * length, stacked=True)
    if isinstance(block, Ragged) and isinstance(block.values, Dense):
        values = block.values.tensor.numpy(force=True)
        if values.ndim == 1 and values.dtype.kind in "biuf":
            return Views.over(values, block.offsets)
    return block if isinstance(block, Views) else None


@stage
class _WidenedLater(Node):
    """In the place of a `Widen`, whose work the pack does as it copies."""

    column: str

    def describe(self) -> str:
        return f"widen({self.column!r})"


@stage
class _Tokenise(Map):
    """Stores each list of ids at once: a slice of int objects would evict the tokenizer's cache."""

    def apply(self, blocks: Sequence[Block], context: Context) -> Block:
        return self.selection.mapped(lambda *values: _compact(self.fn(*values)), blocks[0])


def compacting(node: Node) -> Node:
    """The same rows, for a streamed pack alone to see."""
    return convert_node(node, _Tokenise) if type(node) is Map else node


def lent(
    node: Node,
    columns: Sequence[str],
    scalars: Sequence[Any],
    other: Callable[[BlockSource], BlockSource] | None = None,
) -> Node:
    """The plan with sources that lend these columns, where only the pack will see their rows.

    A source that cannot, and still give the `scalars`, is replaced by `other` of it.
    """
    if isinstance(node, Reading):
        scalars = [name for name in scalars if name not in (ORIGIN, EXCLUDED)]
        source = None if scalars else node.source.lending(columns)
        if source is None and other and not isinstance(node.source, TokenSource):  # short rows
            source = other(node.source)
        return node if source is None else replace(node, source=source)
    if isinstance(node, Widen):
        node = _WidenedLater(node.inputs, node.column, site=node.site)
    picks = isinstance(node, Concat) or not isinstance(node, Applying)
    if isinstance(node, WithOrigin | Exclude):  # they read no tokens
        picks, other = True, None
        scalars = [*scalars, node.column] if isinstance(node, Exclude) else scalars
    if not (picks and node.info.indexed):
        return node
    inputs = tuple(lent(source, columns, scalars, other) for source in node.inputs)
    return node if inputs == node.inputs else node.on(*inputs)


def too_long(tokens: int, length: int, ended: bool = False) -> str:
    return (
        f"a document of {tokens} tokens{' and its eos' * ended} does not fit a pack of {length}; "
        'pass overflow="split", "truncate" or "drop"'
    )


def _compact(value: Any) -> Any:
    if type(value) is list and value and type(value[0]) is int:
        with suppress(TypeError, struct.error):  # a tokenizer's ids, several times as fast
            return np.frombuffer(struct.Struct(f"{len(value)}q").pack(*value), np.int64)
    return value


def _tokens(name: str, value: Any) -> Tokens:
    if type(value := _compact(value)) is np.ndarray and value.ndim == 1 and value.dtype.kind == "i":
        return value
    if isinstance(value, Tensor):
        value = value.numpy(force=True)
    array = np.asarray(() if value is None else value)
    if array.ndim != 1 or array.dtype.kind not in "biuf":
        raise TypeError(f"pack needs a flat list of numbers in {name!r}, got {value!r:.80}")
    return array


def views_of(block: Block) -> dict[str, Views]:
    return {k: own for k, own in cast(Columns, block).columns.items() if isinstance(own, Views)}


def token_counts(block: Block) -> Ints:
    """The lengths of documents, or of pieces."""
    return next(iter(views_of(block).values())).counts
