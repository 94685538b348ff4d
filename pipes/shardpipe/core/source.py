"""Sources: the public protocol, and the further hooks that built-in ones have."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import field, replace
from typing import Any, ClassVar, Protocol, Self

from torch import Tensor

from shardpipe.core.block import Block, Ints
from shardpipe.core.info import PlanInfo
from shardpipe.core.node import stage
from shardpipe.core.protocols import Positions, RowGroups, forward


class Source(Protocol):
    """Rows that can be read by number, for `from_source`. Subclassing is optional.

    It may also have any of these, which docs/extending.md describes:

    - `open()`: make this process's handles
    - `cost`: "nogil" if several threads may read at once
    - `fingerprint()`, `version()`: text that tells its rows from others, for states and for caches
    - `files()`, `file_offsets()`, `origin(row)`: the files that it reads, and the rows in each
    - `row_groups()`, `row_group_bytes`: the runs of rows that can only be read together
    - `lengths(column)`: the length of each row's list in a column
    - `read_region(rows, region)`, `select(columns)`, `chunk_shape(column)`: for `tile`
    """

    def __len__(self) -> int:
        """The number of rows."""
        raise NotImplementedError(f"{type(self).__name__} needs a __len__()")

    def read(self, rows: Ints, /) -> Mapping[str, Any]:
        """Columns (arrays, tensors or lists) with an entry for each of `rows`, in that order."""
        raise NotImplementedError(f"{type(self).__name__} needs a read(rows)")


@stage
class BlockSource:
    """A `Source` as the runner sees it: `read` gives a block, and every hook has a default.

    It is a frozen dataclass. Each pass reads its own copy, so cached properties last for a pass.
    """

    # The columns that are left for `read_regions`. `...` stands for a row that is one array.
    deferred: tuple[Hashable, ...] = field(default=(), kw_only=True)

    reads_ahead: ClassVar[bool] = False  # it has a use for `expect`

    @property
    def spills(self) -> bool:
        """Whether row groups beyond the memory budget wait on the disk."""
        return True

    @property
    def calls_user(self) -> bool:
        return False

    @property
    def releases_gil(self) -> bool:
        """Whether most of a read is outside Python, so that threads can share the work."""
        return False

    def __len__(self) -> int:
        raise NotImplementedError

    def read(self, rows: Ints) -> Block:
        """These rows. The runner finds a bad one, unless `Interrupted` says which it is."""
        raise NotImplementedError

    def read_at(self, at: Positions) -> Block:
        """`read`, for a source that needs the epoch, or the positions on their device."""
        return self.read(at.positions.numpy())

    def fingerprint(self) -> str:
        """What a state must agree with, such as "arange(5)". It survives moving the data."""
        raise NotImplementedError

    def describe(self) -> str:
        return self.fingerprint()

    def version(self) -> str | None:
        """A key for what is cached about it. It changes whenever its rows may have."""
        return None

    def read_version(self) -> str | None:
        """It changes whenever a read may give other rows, and not an error. Each epoch asks."""
        return self.version()

    def content(self) -> Any:
        """What stands for its rows in the names of caches."""
        return self.fingerprint(), self.version()

    def settings(self) -> Any:
        """All that shapes a file's rows besides that file, so that `cache` can redo one alone.

        None if other files may. Otherwise `files` and `file_offsets` must go together.
        """
        return None

    def files(self) -> Sequence[Any]:
        """The `File`s that it reads."""
        return ()

    def paths(self) -> Iterator[str]:
        """All the files that it is known to depend on, which `write` must not replace."""
        return (file.path for file in self.files())

    @property
    def sampled(self) -> bool:
        """Whether a state needs `sample`, having no fingerprint or files to tell other data by."""
        return False

    def sample(self) -> str:
        """A digest of a few rows."""
        raise NotImplementedError

    def file_offsets(self) -> Ints | None:
        """Where each file starts, and where the last ends."""
        return None

    def row_groups(self) -> RowGroups | None:
        """None if single rows are cheap."""
        return None

    def origin(self, row: int) -> tuple[str | None, int]:
        """The file that a row is in, and its number there."""
        return None, row

    def where(self, row: int) -> str:
        """A row's place, for errors."""
        file, row = self.origin(row)
        return f"row {row}" if file is None else f"{file}, row {row}"

    def lengths(self, column: str) -> Ints | None:
        """The length of each row's list in this column, if it knows without reading them."""
        return None

    def selecting(self, columns: Sequence[Hashable]) -> BlockSource:
        """The same rows, which may lack the other columns. Itself, if it lacks one of these."""
        return self

    def lending(self, columns: Sequence[str]) -> BlockSource | None:
        """The same rows, in which these columns may be `Views`; None if it only reads copies."""
        return None

    def example(self) -> Block | None:
        """One row or none, with the shapes of all rows, if those are sure to be alike."""
        return None

    def deferring(self, sizes: dict[Hashable, tuple[int, ...]]) -> BlockSource | None:
        """The same rows with their numbers in these columns, if `read_regions` can read those.

        A size is that of the parts that will be read: so many rows in a run, and then their axes.
        """
        return None

    def read_regions(
        self, columns: Sequence[Hashable], rows: Tensor, starts: Tensor, size: tuple[int, ...]
    ) -> list[Block]:
        """In each column, the part of each row's array that has this size, from its start."""
        raise NotImplementedError

    @property
    def region_bytes(self) -> int:
        """What `read_regions` decodes and keeps for the sake of the next tiles of a row, or 0."""
        return 0

    def derive(self, info: PlanInfo) -> PlanInfo:
        return info

    def slice_bytes(self) -> int:
        """The slice size that it wants, or 0 for the usual."""
        return 0

    def weight(self, block: Block) -> int:
        return block.weight()

    def for_pass(self) -> Self:
        return replace(self)

    def prepare(self) -> None:
        """Get ready for a pass, or raise."""

    def expect(self, at: Positions) -> None:
        """It may begin to fetch these rows, which the pass will ask for next, in order."""

    def finish(self) -> None:
        """Let go of what a pass needed. `read` must still work afterwards."""


@stage
class Wrapper(BlockSource):
    """Another source's rows, read in another way. What is known about them is that source's."""

    source: BlockSource

    calls_user, reads_ahead, spills = map(forward, ["calls_user", "reads_ahead", "spills"])
    fingerprint, describe, version = map(forward, ["fingerprint", "describe", "version"])
    content, files, paths = map(forward, ["content", "files", "paths"])
    sampled, sample = map(forward, ["sampled", "sample"])
    file_offsets, row_groups, lengths = map(forward, ["file_offsets", "row_groups", "lengths"])
    origin, where, derive = map(forward, ["origin", "where", "derive"])
    prepare, expect, finish = map(forward, ["prepare", "expect", "finish"])

    def __len__(self) -> int:
        return len(self.source)

    def for_pass(self) -> Self:
        return replace(self, source=self.source.for_pass())
