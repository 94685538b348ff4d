"""The fluent class. Each method checks its arguments and forwards to a node or to the runtime."""

from __future__ import annotations

import csv
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from operator import itemgetter
from typing import (
    TYPE_CHECKING,
    Any,
    Concatenate,
    Literal,
    ParamSpec,
    Self,
    TypeVar,
    final,
    overload,
)

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate

from shardpipe.core.columns import Selection
from shardpipe.core.errors import function, integer
from shardpipe.core.node import Node
from shardpipe.core.transform import Transform
from shardpipe.index import Layout
from shardpipe.integrations import datapipes
from shardpipe.integrations import datapipes_files as opened
from shardpipe.integrations.datapipes_files import Opened
from shardpipe.integrations.mesh import data_parallel_ranks
from shardpipe.plan import sharding
from shardpipe.plan.directives import Prefetch, Progress, SkipErrors
from shardpipe.plan.sharding import DEFAULT, ShardingFilter, Uneven, Unsharded
from shardpipe.session import Session
from shardpipe.stages.apply import build_apply, build_map_columns
from shardpipe.stages.batch import build_batch
from shardpipe.stages.collate import build_collate
from shardpipe.stages.combine import Cycle, Zip, build_concat
from shardpipe.stages.decode import build_decode
from shardpipe.stages.device import check_on_host, moved, moved_again
from shardpipe.stages.exclude import DropMarked, build_exclude
from shardpipe.stages.expand import build_flatmap, build_map_batches, build_unbatch
from shardpipe.stages.filter import Filter, Predicate
from shardpipe.stages.holdout import Ends
from shardpipe.stages.media.audio import build_load_audio
from shardpipe.stages.media.images import choose_stage
from shardpipe.stages.media.load import Load
from shardpipe.stages.order import Reindex, build_slice
from shardpipe.stages.origin import WithOrigin
from shardpipe.stages.packing.buckets import build_bucket_batch
from shardpipe.stages.packing.build import build_pack, mark_excluded
from shardpipe.stages.packing.length_batch import build_length_batch
from shardpipe.stages.packing.pack_shuffle import for_packs
from shardpipe.stages.rows import Map, RandomMap, SeededMap
from shardpipe.stages.sampling.sample import build_sample
from shardpipe.stages.shapes.axes import build_context_parallel, build_rearrange, build_reindex_axis
from shardpipe.stages.shapes.broadcast import build_broadcast_map
from shardpipe.stages.shapes.tiles import build_tile
from shardpipe.stages.shapes.windows import build_window
from shardpipe.stages.shuffle import build_shuffle, split
from shardpipe.stages.transform import IterableTransform
from shardpipe.storage.fetch import Fetcher

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

    from shardpipe.tools.profile import Profile

T = TypeVar("T", covariant=True)
U = TypeVar("U")
P = ParamSpec("P")
Column = Hashable | Sequence[Hashable]


@final
class Pipe(IterableDataset[T]):
    """A plan, and where its next pass starts. A stage returns a new Pipe, which starts afresh.

    >>> import shardpipe as sp
    >>> list(sp.arange(7).map(lambda x: x * 10).batch(3))
    [[0, 10, 20], [30, 40, 50], [60]]
    """

    def __init__(self, node: Node) -> None:
        self._node, self._session = node, Session(node)
        self._ends = Ends()

    def __getstate__(self) -> Session:
        return self._session

    def __setstate__(self, session: Session) -> None:
        self._node, self._session = session.plan, session
        self._ends = Ends()

    def __repr__(self) -> str:
        return f"<Pipe {' -> '.join(map(repr, self._node.walk()))}>"

    # Order

    def shuffle(
        self,
        *,
        seed: int = 0,
        buffer_size: int | None = None,
        lanes: int | None = None,
        unbatch_level: int = 0,
    ) -> Pipe[T]:
        """A new order in each epoch, the same on every rank.

        A finite, indexed pipe is shuffled whole; any other, `buffer_size` rows at a time, by
        default 10,000. `lanes` concerns formats that are read a block or a file at a time.
        """
        node = build_unbatch(self._node, integer(unbatch_level, "shuffle(unbatch_level)", -1))
        return Pipe(for_packs(build_shuffle(node, seed, buffer_size, lanes)))

    def header(self, limit: int | None = 10) -> Pipe[T]:
        """The first `limit` outputs, or all for None."""
        if limit is None:
            return Pipe(self._node)
        return self[: integer(limit, "header(limit)", 0)]

    def skip(self, n: int) -> Pipe[T]:
        """All but the first `n` outputs, in every epoch."""
        return self[integer(n, "skip(n)", 0) :]

    def cycle(self, count: int | None = None) -> Pipe[T]:
        """The pipe `count` times over, or without end, with new randomness each time round."""
        count = None if count is None else integer(count, "cycle(count)", 0)
        return Pipe(Cycle((self._node,), count))

    def concat(self, *others: Pipe[U]) -> Pipe[T | U]:
        """This pipe, then the others."""
        return Pipe(build_concat(nodes_of("concat", self, *others)))

    def __add__(self, other: Pipe[U]) -> Pipe[T | U]:  # type: ignore[override]
        return self.concat(other)

    def zip(self, *others: Pipe[Any]) -> Pipe[tuple[Any, ...]]:
        """Tuples of one output from each pipe, until the shortest ends."""
        return Pipe(Zip(nodes_of("zip", self, *others)))

    @overload
    def random_split(
        self,
        weights: Mapping[Any, float],
        seed: int = 0,
        total_length: int | None = None,
        target: None = None,
    ) -> list[Pipe[T]]: ...
    @overload
    def random_split(
        self,
        weights: Mapping[Any, float],
        seed: int = 0,
        total_length: int | None = None,
        *,
        target: str | int,
    ) -> Pipe[T]: ...
    def random_split(
        self,
        weights: Mapping[Any, float],
        seed: int = 0,
        total_length: int | None = None,
        target: Hashable = None,
    ) -> list[Pipe[T]] | Pipe[T]:
        """One pipe for each weight, or only `target`'s. A row stays on its side in every epoch.

        >>> import shardpipe as sp
        >>> train, valid = sp.arange(10).random_split({"train": 8, "valid": 2})
        >>> len(train), len(valid), set(train) & set(valid)
        (8, 2, set())
        """
        sides = split(self._node, weights, seed, total_length)
        if target is not None and target not in sides:
            raise KeyError(f"random_split's target {target!r} is not among {list(sides)}")
        return [Pipe(side) for side in sides.values()] if target is None else Pipe(sides[target])

    def reindex(self, order: Layout | Tensor | NDArray[Any] | Sequence[int]) -> Pipe[T]:
        """Output t is row `layout(t)`, or row `indices[t]`; a bool mask keeps the rows it marks.

        >>> import shardpipe as sp
        >>> list(sp.arange(6).reindex(sp.Layout((3, 2), (1, 3))))
        [0, 3, 1, 4, 2, 5]
        """
        return Pipe(Reindex.by(self._node, order))

    def sample(
        self,
        weights: str | Tensor | NDArray[Any] | Sequence[float] | None = None,
        n: int | None = None,
        *,
        replace: bool = True,
        seed: int = 0,
        balance: Hashable = None,
    ) -> Pipe[T]:
        """`n` random draws, new in each epoch, by `weights`: a column, or a number for each row.

        With `balance` in their place, each value of that column is drawn equally often.

        >>> import shardpipe as sp
        >>> list(sp.from_sequence("abc").sample([0, 1, 0], 4))
        ['b', 'b', 'b', 'b']
        """
        return Pipe(build_sample(self._node, weights, n, replace, seed, balance))

    def window(
        self,
        size: int,
        stride: int = 1,
        *,
        by: Hashable = None,
        offsets: Mapping[Any, Sequence[int]] | None = None,
        pad: Literal["edge"] | None = None,
    ) -> Pipe[Any]:
        """Runs of `size` consecutive rows, stacked, one every `stride`.

        None crosses a file, or a change in the column `by`. `offsets` gives columns other steps
        than `range(size)`. `pad="edge"` repeats a series' end rows, and marks them in `is_pad`.
        """
        return Pipe(build_window(self._node, size, stride, by, offsets, pad))

    # Sharding

    def sharding_filter(
        self,
        sharding_group_filter: int | None = None,
        *,
        mesh: DeviceMesh | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        uneven: Uneven | None = None,
        contiguous: bool = False,
    ) -> Pipe[T]:
        """This rank's rows: those with `i % world_size == rank`, or one `contiguous` range.

        The rank comes from the arguments, else from torch.distributed, else from torchrun's
        variables. `uneven` says what to do when `batch` cannot give all ranks equal steps.

        >>> import shardpipe as sp
        >>> list(sp.arange(6).sharding_filter(rank=1, world_size=2))
        [1, 3, 5]
        """
        group = None if sharding_group_filter is None else sharding.group_of(sharding_group_filter)
        given = sharding.given_share(mesh, rank, world_size)
        peers = None if mesh is None else data_parallel_ranks(mesh)
        node = ShardingFilter((self._node,), group, given, uneven, bool(contiguous), peers)
        return Pipe(sharding.split_early(node))

    def apply_sharding(
        self, num_of_instances: int, instance_id: int, sharding_group: int = DEFAULT
    ) -> None:
        """Set a group's split by hand, as in torch, for every pipe that has these filters."""
        sharding.apply_sharding(self._node, num_of_instances, instance_id, sharding_group)

    def unsharded(self) -> Pipe[T]:
        """Say that every rank is meant to get all rows."""
        return Pipe(Unsharded((self._node,)))

    # Rows

    @overload
    def map(self, fn: Callable[[T], U], *, seed: int | None = None) -> Pipe[U]: ...
    @overload
    def map(
        self,
        fn: Callable[..., Any],
        input_col: Column,
        output_col: Column = None,
        *,
        seed: int | None = None,
    ) -> Pipe[Any]: ...
    def map(
        self,
        fn: Callable[..., Any],
        input_col: Column = None,
        output_col: Column = None,
        *,
        seed: int | None = None,
    ) -> Pipe[Any]:
        """Call `fn` on each row or its `input_col`. The result replaces that, or is `output_col`.

        With `seed`, the global generators of torch, NumPy and `random` are set for each row, and
        put back afterwards.
        """
        args = (self._node,), "map", function(fn, "map(fn)"), Selection.of(input_col, output_col)
        return Pipe(Map(*args) if seed is None else SeededMap(*args, integer(seed, "map(seed)")))

    @overload
    def random_map(self, fn: Callable[[T, np.random.Generator], U], seed: int = 0) -> Pipe[U]: ...
    @overload
    def random_map(
        self, fn: Callable[..., Any], seed: int = 0, *, input_col: Column, output_col: Column = None
    ) -> Pipe[Any]: ...
    def random_map(
        self,
        fn: Callable[..., Any],
        seed: int = 0,
        *,
        input_col: Column = None,
        output_col: Column = None,
    ) -> Pipe[Any]:
        """`map` with a last argument `rng`, which depends on the seed, the epoch and the row."""
        fn, seed = function(fn, "random_map(fn)"), integer(seed, "random_map(seed)")
        selection = Selection.of(input_col, output_col)
        return Pipe(RandomMap((self._node,), "random_map", fn, selection, seed))

    def map_columns(
        self,
        fn: Callable[..., Any],
        input_col: Column = None,
        output_col: Column = None,
        *,
        batch_size: int | None = None,
        format: Literal["numpy", "list", "arrow"] | None = None,
    ) -> Pipe[Any]:
        """`map` for a function of whole columns, which returns as many rows.

        A column is a tensor if its rows stack and a list otherwise, or as `format` says.

        >>> import shardpipe as sp
        >>> list(sp.from_sequence([{"x": 1}, {"x": 2}]).map_columns(lambda x: x * 10, "x", "y"))
        [{'x': 1, 'y': 10}, {'x': 2, 'y': 20}]
        """
        selection = Selection.of(input_col, output_col)
        return Pipe(build_map_columns(self._node, fn, selection, batch_size, format))

    def apply(
        self,
        *transforms: Transform,
        input_col: Column = None,
        output_col: Column = None,
        seed: int = 0,
    ) -> Pipe[Any]:
        """Run each `Transform` in turn on blocks of rows, with a seed for each row.

        The first one's results replace `input_col`, or are `output_col`. The others change those.
        """
        node = build_apply(self._node, transforms, input_col, output_col, seed, choose=choose_stage)
        return Pipe(node)

    def map_batches(
        self, fn: Callable[..., Iterable[U]], batch_size: int, input_col: Column = None
    ) -> Pipe[U]:
        """Call `fn` on lists of rows, or of their `input_col`, and give the items it returns."""
        fn, size = (
            function(fn, "map_batches(fn)"),
            integer(batch_size, "map_batches(batch_size)", 1),
        )
        return Pipe(build_map_batches(self._node, fn, size, Selection.of(input_col)))

    def filter(self, filter_fn: Callable[..., Any], input_col: Column = None) -> Pipe[T]:
        """Keep the rows for which `filter_fn` returns True."""
        fn = function(filter_fn, "filter(filter_fn)")
        return Pipe(Filter((Predicate((self._node,), "filter", fn, Selection.of(input_col)),)))

    def flatmap(
        self, fn: Callable[..., Iterable[U]] | None = None, input_col: Column = None
    ) -> Pipe[U]:
        """The items of what `fn` returns for each row, or of the row itself."""
        fn = None if fn is None else function(fn, "flatmap(fn)")
        return Pipe(build_flatmap(self._node, fn, Selection.of(input_col)))

    def load(
        self,
        input_col: Hashable,
        output_col: Hashable = None,
        *,
        root: str | os.PathLike[str] | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> Pipe[Any]:
        """The bytes of the file at each row's path or URL. A relative path starts at `root`."""
        load = Load(Fetcher.at(root, storage_options))
        return Pipe(build_apply(self._node, [load], input_col, output_col, name="load"))

    def load_audio(
        self,
        input_col: Hashable,
        output_col: Hashable = None,
        *,
        root: str | os.PathLike[str] | None = None,
        sample_rate: int | None = None,
        mono: bool = True,
        offset: float | str | None = None,
        duration: float | str | None = None,
        storage_options: Mapping[str, Any] | None = None,
    ) -> Pipe[Any]:
        """The sound at a path or in bytes, as float32 `[time]`, or `[channels, time]`.

        `offset` and `duration` are seconds, or the names of columns that hold them.
        """
        options = Fetcher.at(root, storage_options), sample_rate, mono, offset, duration
        return Pipe(build_load_audio(self._node, input_col, output_col, *options))

    def load_video(
        self,
        input_col: Hashable,
        output_col: Hashable = None,
        *,
        root: str | os.PathLike[str] | None = None,
        frames: int,
        stride: int = 1,
        fps: float | None = None,
        start: int | str = 0,
        size: int | Sequence[int] | None = None,
        seed: int = 0,
        storage_options: Mapping[str, Any] | None = None,
    ) -> Pipe[Any]:
        """A clip of the video at a path or in bytes, as uint8 `t h w c`.

        `start` is a frame's number, the name of a column of them, "center" or "random".
        """
        from shardpipe.stages.media.video import build_load_video

        options = Fetcher.at(root, storage_options), frames, stride, fps, start, size, seed
        return Pipe(build_load_video(self._node, input_col, output_col, *options))

    def decode(
        self,
        mode: str | None = "RGB",
        *,
        columns: Column | Mapping[Any, str | None] = None,
        layout: Literal["hwc", "chw"] = "hwc",
        orient: bool | None = None,
        min_size: int | None = None,
        threads: int | None = None,
    ) -> Pipe[Any]:
        """Decode bytes by their column's or file's extension; images to uint8 `h w c` tensors.

        `columns` lists the only ones to decode, or gives each its mode. `orient` applies EXIF's
        turn. A JPEG may decode at a smaller scale that leaves both sides at least `min_size`.
        """
        return Pipe(build_decode(self._node, mode, columns, layout, orient, min_size, threads))

    def with_origin(self) -> Pipe[dict[str, Any]]:
        """Add `__origin__`: each row's source, file and number there. Other rows go in "value"."""
        return Pipe(WithOrigin((self._node,)))

    def exclude(self, values: Iterable[Any], input_col: Hashable) -> Pipe[T]:
        """Leave out the rows with these values and move no other, so that a state still loads.

        >>> import shardpipe as sp
        >>> rows = sp.from_sequence([{"id": n} for n in range(4)]).exclude([1], "id")
        >>> [batch["id"].tolist() for batch in rows.batch(2).collate()]
        [[0], [2, 3]]
        """
        return Pipe(build_exclude(self._node, values, input_col))

    def skip_errors(self, limit: int) -> Pipe[T]:
        """Log and leave out up to `limit` rows a pass on which the stages so far fail."""
        return Pipe(SkipErrors((self._node,), integer(limit, "skip_errors(limit)", 0)))

    def cache(
        self,
        path: str | os.PathLike[str],
        key: str,
        *,
        storage_options: Mapping[str, Any] | None = None,
    ) -> Pipe[T]:
        """Run the stages so far once, for all ranks, and read their outputs from `path`, indexed.

        `key` names the functions upstream: change it when they change.
        """
        from shardpipe.stages.cache import cached

        return Pipe(cached(self._node, path, key, storage_options))

    def in_memory_cache(self, size: int | None = None) -> Pipe[T]:
        """Keep the outputs of the stages so far in memory, up to `size` MB, for later epochs."""
        from shardpipe.stages.memory_cache import build_memory_cache

        return Pipe(build_memory_cache(self._node, size))

    # Shapes

    def broadcast_map(
        self,
        fn: Callable[..., Tensor],
        *operands: Any,
        dims: str | None = None,
        output_col: Hashable = None,
    ) -> Pipe[Any]:
        """Call `fn`, written for one sample, once for a whole block.

        An operand is a column's name, a constant, or `...` for the row. `dims` names their axes
        and the result's, as in "h w c, c -> c h w"; without it they align from the right.
        """
        return Pipe(build_broadcast_map(self._node, fn, operands, dims, output_col))

    def rearrange(self, pattern: str, input_col: Column = None, **sizes: int) -> Pipe[Any]:
        """Apply an einops pattern to each sample."""
        return Pipe(build_rearrange(self._node, pattern, input_col, sizes))

    def reindex_axis(self, layout: Layout, input_col: Column = None, dim: int = 0) -> Pipe[Any]:
        """Reorder one axis inside each sample, so that its entry t is the old `layout(t)`."""
        return Pipe(build_reindex_axis(self._node, layout, input_col, dim))

    def tile(
        self,
        size: int | Sequence[int | None],
        stride: int | Sequence[int | None] | None = None,
        input_col: Column = None,
    ) -> Pipe[Any]:
        """One row for each tile of a sample, with the tile's coordinates."""
        return Pipe(build_tile(self._node, size, stride, input_col))

    def context_parallel(
        self,
        mesh: DeviceMesh | None = None,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        columns: Column = None,
        dim: int = -1,
    ) -> Pipe[Any]:
        """This rank's part of each sequence: one piece from its head and one from its tail."""
        given = sharding.given_share(mesh, rank, world_size)
        if mesh is not None and mesh.ndim != 1:
            raise ValueError('context_parallel needs a mesh of one dimension, as in mesh["cp"]')
        return Pipe(build_context_parallel(self._node, given, columns, dim))

    # Batches

    def batch(
        self,
        batch_size: int | None = None,
        drop_last: bool = False,
        wrapper_class: Callable[[list[T]], list[T]] = list,
        *,
        global_size: int | Mapping[Any, int] | None = None,
        by: Hashable = None,
    ) -> Pipe[list[T]]:
        """Lists of `batch_size` rows, or of `global_size` divided by the ranks.

        A dict is a ramp: each global size, by the number of rows after which it holds.
        After `sharding_filter`, the last two batches are cut so that all ranks take equal steps.
        With `by`, the rows of a batch have one value in that column.
        """
        rows = self._node if self._node.info.indexed else mark_excluded(self._node, "batch")
        node: Node = build_batch(rows, batch_size, global_size, drop_last)
        if by is not None:
            node = build_bucket_batch(rows, batch_size, by, bool(drop_last))
        node = node if rows is self._node else DropMarked((node,))
        if wrapper_class is not list:
            node = Map((node,), "batch", function(wrapper_class, "batch(wrapper_class)"))
        return Pipe(node)

    def collate(
        self,
        conversion: Callable[[Any], Any] | None = None,
        collate_fn: Callable[[Any], Any] | None = None,
        *,
        ragged: Literal["pad", "jagged"] | None = None,
        pad: float | Mapping[str, float] = 0,
        fill_null: Any = None,
        lengths: bool = False,
        max_length: int | Mapping[str, int] | None = None,
        side: Literal["left", "right"] = "right",
        dim: int | Mapping[str, int] | None = None,
        format: Literal["transformers"] | None = None,
    ) -> Pipe[Any]:
        """Turn each list of rows into tensors, or give it to a function of your own.

        `lengths` adds `<column>_lengths`, `max_length` pads or cuts each row to that length, and
        `side` is where the padding goes. All three concern the axis `dim`.

        >>> import shardpipe as sp
        >>> sp.from_sequence([{"x": 1, "s": "a"}, {"x": 2, "s": "b"}]).batch(2).collate()[0]
        {'x': tensor([1, 2]), 's': ['a', 'b']}
        """
        options = ragged, pad, fill_null, lengths, max_length, side, dim, format
        node = build_collate(self._node, *options)
        if (fn := conversion if collate_fn is None else collate_fn) in (None, default_collate):
            return Pipe(moved_again(node))
        if node.ragged is not None or fill_null is not None:
            raise ValueError("collate takes a function, or options such as ragged=, but not both")
        return Pipe(Map((self._node,), "collate", function(fn, "collate(collate_fn)")))

    def unbatch(self, unbatch_level: int = 1) -> Pipe[Any]:
        """The rows of each list, `unbatch_level` deep; -1 for all the way."""
        return Pipe(build_unbatch(self._node, integer(unbatch_level, "unbatch(unbatch_level)", -1)))

    def batch_by_length(
        self, budget: float, input_col: Column = None, *, dim: int | None = None
    ) -> Pipe[list[T]]:
        """Lists of rows of similar length, each within `budget` once padded to its longest.

        A column holds a sequence or a number, such as seconds; of several, the longest counts.
        `dim` is the axis that is the length. Without it, rows may differ only in their first.
        """
        return Pipe(build_length_batch(self._node, budget, input_col, dim))

    def pack(
        self,
        length: int,
        columns: str | Sequence[str] = ("input_ids",),
        *,
        method: Literal["concat", "best_fit"] = "concat",
        pad: int | Mapping[str, float] | None = None,
        overflow: Literal["split", "truncate", "drop"] | None = None,
        shift: bool = False,
        eos: int | None = None,
        keep: str | Sequence[str] = (),
    ) -> Pipe[dict[str, Tensor]]:
        """Rows of `length` tokens made of whole or split documents, with positions and segments.

        `eos` ends each document. Each column in `keep` becomes a list, with a value per segment.
        """
        return Pipe(
            build_pack(self._node, length, columns, method, pad, overflow, shift, eos, keep)
        )

    # Extending

    def pipe(
        self, fn: Callable[Concatenate[Self, P], U], /, *args: P.args, **kwargs: P.kwargs
    ) -> U:
        """`fn(self, ...)`, so that a chain of your own reads like a stage."""
        return fn(self, *args, **kwargs)

    def transform(self, fn: Callable[[Any], Iterable[U]]) -> Pipe[U]:
        """Apply any function from an iterable to an iterable, such as a torch DataPipe's class.

        >>> import itertools, shardpipe as sp
        >>> list(sp.arange(5).transform(itertools.accumulate))
        [0, 1, 3, 6, 10]
        """
        return Pipe(IterableTransform((self._node,), function(fn, "transform(fn)")))

    # Running

    def prefetch(
        self,
        buffer_size: int | None = None,
        *,
        threads: int | None = None,
        processes: int | None = None,
        start_method: str | None = None,
    ) -> Pipe[T]:
        """Run the stages so far in the background, about `buffer_size` outputs ahead.

        The default is one thread. Outputs, their order and the state do not change.
        """
        node = Prefetch((self._node,), buffer_size, threads, processes, start_method)
        check_on_host(node)
        return Pipe(node)

    def to(self, device: torch.device | str | int) -> Pipe[T]:
        """Deliver tensors on `device`, moving many batches at once while the device computes."""
        return Pipe(moved(self._node, device))

    def progress(self, **options: Any) -> Pipe[T]:
        """Show a bar of the outputs delivered, on the first rank. `options` go to tqdm."""
        return Pipe(Progress((self._node,), options))

    def __iter__(self) -> Iterator[T]:
        """A pass. It begins the next epoch at its first `next`."""
        return self._session.iterate()

    def __len__(self) -> int:
        """This rank's outputs in a whole epoch; a TypeError if unknown or endless."""
        claims = any(isinstance(node, datapipes.SetLength) for node in self._node.walk())
        return (Session(datapipes.believing(self._node)) if claims else self._session).length()

    def __bool__(self) -> bool:
        return True

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> Pipe[T]: ...
    def __getitem__(self, index: int | slice) -> T | Pipe[T]:
        """One output of the coming epoch, which this does not begin; or a slice, as a Pipe."""
        if isinstance(index, slice):
            return Pipe(self._ends.take(build_slice(self._node, index)))
        return self._session.get(index)  # type: ignore[no-any-return]

    def set_epoch(self, epoch: int) -> None:
        """Make `epoch` the next one. A loaded state wins, unless it is from an earlier epoch."""
        self._session.set_epoch(epoch)

    def seek(self, step: int) -> Self:
        """Make the next pass start at output `step` of the coming epoch, or of an endless run."""
        self._session.seek(step)
        return self

    def advance(self, steps: int) -> Self:
        """Pass over the next outputs, in the loop or before it. An indexed pipe reads none."""
        self._session.advance(steps)
        return self

    def consumed(self) -> dict[str, dict[str, Any]]:
        """Each source's "rows", "epochs" and, if lengths are stored, "tokens", over all ranks."""
        return self._session.consumed()

    def origins(self, step: int) -> list[dict[str, Any]]:
        """The source, file and row of all that the ranks get in a step of this run or epoch."""
        from shardpipe.tools.audit.origins import step_origins

        start, step = self._session.epoch_start(), integer(step, "origins(step)", 0)
        return step_origins(self._session.whole_run(), step, start.epoch)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last output delivered, as a small JSON-safe dict."""
        return self._session.state_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any] | Sequence[Mapping[str, Any]]) -> None:
        """Make the next pass start where a state, or a list of every rank's, was saved."""
        self._session.load_state_dict(state_dict)

    def explain(self) -> str:
        """The stages as this rank would run them, with their lengths and what is guaranteed."""
        from shardpipe.tools.explain import explain

        return explain(self._session)

    def stats(self) -> dict[str, float]:
        """What this process has waited for and read so far, and what is queued, for a logger."""
        return self._session.stats()

    def profile(self, steps: int | None = 100) -> Profile:
        """Time each stage over the first `steps` outputs of the coming epoch, and begin none."""
        from shardpipe.tools.profile import profile

        return profile(self._session, steps)

    def write(
        self,
        path: str | os.PathLike[str],
        rows_per_file: int | None = None,
        *,
        overwrite: bool = False,
        **options: Any,
    ) -> list[str]:
        """Write the outputs in the format of `path`'s suffix, and return this rank's files."""
        from shardpipe.formats.writing.write import write

        return write(self._session, path, rows_per_file, overwrite, options)

    # Leaving

    def loader(self, **options: Any) -> DataLoader[T]:
        """A `StatefulDataLoader` that gives this pipe's outputs, in its order, and resumes."""
        from shardpipe.integrations.loader import loader

        return loader(self, options)

    def to_node(self) -> Any:
        """This pipe as a node of `torchdata.nodes`."""
        from shardpipe.integrations.nodes import PipeNode

        return PipeNode(self)

    def as_dataset(self) -> Dataset[T]:
        """A map-style view, for trainers that sample and shard by themselves."""
        from shardpipe.integrations.dataset import View

        return View(self._node, self._session.epochs.peek().epoch)

    # The rest of what DataPipes programs use, with the arguments that it has there

    def list_files(
        self,
        masks: str | list[str] = "",
        *,
        recursive: bool = False,
        abspath: bool = False,
        non_deterministic: bool = False,
        length: int = -1,
    ) -> Pipe[str]:
        """The files in each folder that match `masks`, always in sorted order."""
        lister = partial(opened.list_files, masks=masks, recursive=recursive, abspath=abspath)
        return self.flatmap(lister).set_length(length)

    def open_files(
        self, mode: str = "r", encoding: str | None = None, length: int = -1
    ) -> Pipe[Opened]:
        """`(path, open file)` for each path. Text is UTF-8 unless `encoding` says otherwise."""
        if mode not in ("r", "t", "rt", "b", "rb") or ("b" in mode and encoding):
            raise ValueError(f'open_files takes mode "t", or "b" with no encoding; got {mode!r}')
        return self.map(partial(opened.open_file, mode=mode, encoding=encoding)).set_length(length)

    def decompress(self: Pipe[Opened], file_type: str | None = None) -> Pipe[Opened]:
        """Unpack each open gzip, xz or bz2 file, as its suffix or `file_type` says."""
        return self.map(partial(opened.decompress, file_type=file_type))

    def load_from_tar(self, mode: str = "r:*", length: int = -1) -> Pipe[Opened]:
        """`(path, open file)` for each member of each open tar file."""
        return self.flatmap(partial(opened.tar_members, mode=mode)).set_length(length)

    def load_from_zip(self, length: int = -1) -> Pipe[Opened]:
        """`(path, open file)` for each member of each open zip file."""
        return self.flatmap(opened.zip_members).set_length(length)

    def webdataset(self) -> Pipe[dict[str, Any]]:
        """Adjacent `(path, data)` pairs of one stem as a dict, by suffix, with `__key__`."""
        return self.transform(opened.samples)

    def readlines(
        self,
        *,
        skip_lines: int = 0,
        strip_newline: bool = True,
        decode: bool = False,
        encoding: str = "utf-8",
        errors: str = "strict",
        return_path: bool = True,
    ) -> Pipe[Any]:
        """The lines of each open file."""
        parse = opened.stripped if strip_newline else iter
        return self.flatmap(
            opened.line_reader(parse, skip_lines, decode, encoding, errors, return_path)
        )

    def parse_csv(
        self,
        *,
        skip_lines: int = 0,
        decode: bool = True,
        encoding: str = "utf-8",
        errors: str = "strict",
        return_path: bool = False,
        as_tuple: bool = False,
        **fmtparams: Any,
    ) -> Pipe[Any]:
        """The records of each open file, as lists of text. `fmtparams` go to `csv.reader`."""
        parse = partial(opened.records, tuple if as_tuple else list, fmtparams)
        return self.flatmap(
            opened.line_reader(parse, skip_lines, decode, encoding, errors, return_path)
        )

    def parse_csv_as_dict(
        self,
        *,
        skip_lines: int = 0,
        decode: bool = True,
        encoding: str = "utf-8",
        errors: str = "strict",
        return_path: bool = False,
        **fmtparams: Any,
    ) -> Pipe[Any]:
        """The records of each open file, as dicts of text. `fmtparams` go to `csv.DictReader`."""
        parse = partial(csv.DictReader, **fmtparams)
        return self.flatmap(
            opened.line_reader(parse, skip_lines, decode, encoding, errors, return_path)
        )

    def parse_json_files(self: Pipe[Opened], **kwargs: Any) -> Pipe[tuple[str, Any]]:
        """`(path, value)` for each open JSON file. `kwargs` go to `json.loads`."""
        return self.map(partial(opened.parse_json, options=kwargs))

    def enumerate(self, starting_index: int = 0) -> Pipe[tuple[int, T]]:
        """`(number, output)` pairs."""
        return Pipe(
            datapipes.build_enumerate(self._node, integer(starting_index, "starting_index"))
        )

    def fork(
        self, num_instances: int, buffer_size: int = 1000, copy: str | None = None
    ) -> list[Pipe[T]]:
        """Pipes with the same outputs. Each runs the stages so far itself, and needs no buffer."""
        count = integer(num_instances, "fork(num_instances)", 1)
        node = datapipes.forked(self._node) if count > 1 else self._node
        return [Pipe(node) for _ in range(count)]

    def demux(
        self,
        num_instances: int,
        classifier_fn: Callable[[T], int | None],
        drop_none: bool = False,
        buffer_size: int = 1000,
    ) -> list[Pipe[T]]:
        """One pipe for each class, like `fork` with a filter on each."""
        classify = function(classifier_fn, "demux(classifier_fn)")
        belongs = partial(datapipes.belongs, classify, num_instances, drop_none)
        numbers = range(integer(num_instances, "demux(num_instances)", 1))
        classes = (self.filter(partial(belongs, number)) for number in numbers)
        return [Pipe(datapipes.forked(pipe._node)) for pipe in classes]

    def unzip(
        self: Pipe[Any],
        sequence_length: int,
        buffer_size: int = 1000,
        columns_to_skip: Sequence[int] | None = None,
    ) -> list[Pipe[Any]]:
        """One pipe for each item of the rows, like `fork` with a map on each."""
        columns = range(integer(sequence_length, "unzip(sequence_length)", 1))
        kept = [i for i in columns if i not in (columns_to_skip or ())]
        forks = self.fork(max(len(kept), 1))
        return [pipe.map(itemgetter(i)) for pipe, i in zip(forks, kept, strict=False)]

    def mux(self, *others: Pipe[U]) -> Pipe[T | U]:
        """One output from each pipe in turn, until the shortest ends."""
        return Pipe(datapipes.build_mux(nodes_of("mux", self, *others)))

    def groupby(
        self,
        group_key_fn: Callable[[T], Any],
        *,
        keep_key: bool = False,
        buffer_size: int = 10000,
        group_size: int | None = None,
        guaranteed_group_size: int | None = None,
        drop_remaining: bool = False,
    ) -> Pipe[Any]:
        """Lists of rows with one key, by torch's `Grouper`."""
        return self.transform(
            partial(
                datapipes.grouped,
                key=function(group_key_fn, "groupby(group_key_fn)"),
                keep_key=keep_key,
                buffer_size=buffer_size,
                group_size=group_size,
                guaranteed_group_size=guaranteed_group_size,
                drop_remaining=drop_remaining,
            )
        )

    def zip_with_iter(
        self,
        ref_datapipe: Pipe[Any],
        key_fn: Callable[[T], Any],
        ref_key_fn: Callable[[Any], Any] | None = None,
        keep_key: bool = False,
        buffer_size: int | None = 10000,
        merge_fn: Callable[[T, Any], Any] | None = None,
    ) -> Pipe[Any]:
        """Pair each row with the other pipe's row of the same key."""
        matcher = datapipes.Matcher(function(key_fn, "zip_with_iter(key_fn)"), merge_fn, keep_key)
        match = partial(matcher.with_iter, key=ref_key_fn or key_fn, most=buffer_size)
        return Pipe(IterableTransform(nodes_of("zip_with_iter", self, ref_datapipe), match))

    def zip_with_map(
        self,
        map_datapipe: Any,
        key_fn: Callable[[T], Any],
        merge_fn: Callable[[T, Any], Any] | None = None,
        keep_key: bool = False,
    ) -> Pipe[Any]:
        """Pair each row with `map_datapipe[key]`; a dict or a Dataset will do."""
        matcher = datapipes.Matcher(function(key_fn, "zip_with_map(key_fn)"), merge_fn, keep_key)
        return self.map(partial(matcher.with_map, map_datapipe))

    def set_length(self, length: int) -> Pipe[T]:
        """What `len` is to say where it cannot know; -1 for no claim. It changes no output."""
        length = integer(length, "set_length(length)", -1)
        return Pipe(self._node if length < 0 else datapipes.SetLength((self._node,), length))

    def pin_memory(
        self, device: Any = None, pin_memory_fn: Callable[[Any, Any], Any] = datapipes.pinned
    ) -> Pipe[T]:
        """Put tensors in page-locked memory. `to(device)` does that by itself."""
        return self.map(lambda output: pin_memory_fn(output, device))

    def fullsync(self, timeout: float = 1800) -> Pipe[T]:
        """End on all ranks together, as `uneven="drop"` does. The group's own timeout applies."""
        return Pipe(datapipes.synced(self._node))


def nodes_of(caller: str, *pipes: Pipe[Any]) -> tuple[Node, ...]:
    for pipe in pipes:
        if not isinstance(pipe, Pipe):
            raise TypeError(
                f"{caller} takes Pipes, got a {type(pipe).__name__}; "
                "wrap it with from_sequence or from_iterable"
            )
    return tuple(pipe._node for pipe in pipes)
