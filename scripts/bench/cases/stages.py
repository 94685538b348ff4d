"""Each stage, on data in memory."""

from itertools import accumulate, chain
from pathlib import Path

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import default_collate

import shardpipe as sp
from bench.cases import CASES, Case, batches, case, lists, runs, scaled

N = scaled(50_000)
X = torch.ones(N, 4, 16)
TEXTS = [f"row {number}" for number in range(N)]
LISTS = [{"input_ids": torch.ones(8 + number * 37 % 200, dtype=int)} for number in range(N // 5)]
LAYOUT = sp.Layout((4, 4), (1, 4))
ORDER, MASK = LAYOUT(torch.arange(16)), torch.arange(N) % 3 > 0


def arrays() -> sp.Pipe:
    return sp.from_arrays(X).shuffle()


def texts() -> sp.Pipe:
    return sp.from_sequence(TEXTS).shuffle()


def of_arrays(name: str, build, finish=lambda x: x, count: int = N, pick=X.__getitem__) -> None:
    """A case whose loop gathers a batch at a time."""

    def loop(rows):
        return (finish(pick(some)) for some in torch.from_numpy(rows).split(64))

    CASES[name] = lambda _: Case(batches(build()), count, loop)


def of_texts(name: str, build, each) -> None:
    """A case whose loop is a generator over the rows."""

    def loop(rows):
        return lists(each(TEXTS[i] for i in rows.tolist()))

    CASES[name] = lambda _: Case(build().batch(64), N, loop)


def mixed(rows: torch.Tensor) -> torch.Tensor:
    first = torch.rand(len(rows)) < 0.75
    return torch.cat([X[rows[first]], X[rows[~first]]])


def noted(text: str, rng: np.random.Generator) -> tuple[str, float]:
    return text, rng.random()


def is_kept(text: str) -> bool:
    return text[-1] != "0"


def upper_all(texts: list[str]) -> list[str]:
    return [text.upper() for text in texts]


of_arrays("shuffle", arrays)
of_arrays("sharding_filter", lambda: arrays().sharding_filter(rank=1, world_size=2), count=N // 2)
of_arrays("slice", lambda: arrays().skip(N // 4).header(N // 2), count=N // 2)
of_arrays("cycle", lambda: arrays().cycle(2), count=2 * N, pick=lambda rows: X[rows % N])
of_arrays("concat", lambda: (arrays() + arrays()).shuffle(), count=2 * N, pick=lambda r: X[r % N])
of_arrays("mix", lambda: sp.mix([arrays(), arrays()], [3, 1]).header(N), pick=mixed)
of_arrays("zip", lambda: arrays().zip(arrays()), pick=lambda rows: [X[rows], X[rows]])
of_arrays("random_split", lambda: arrays().random_split({0: 1, 1: 1}, 0)[0], count=N // 2)
of_arrays("reindex", lambda: arrays().reindex(MASK), count=int(MASK.sum()))
of_arrays(
    "window",
    lambda: sp.from_arrays(X).window(4).shuffle(),
    count=N - 3,
    pick=lambda rows: X[rows[:, None] + torch.arange(4)],
)
of_arrays(
    "tile",
    lambda: sp.from_arrays(x=X).tile((4, 8)).shuffle(),
    count=2 * N,
    pick=lambda rows: {
        "x": X.view(N, 4, 2, 8)[rows // 2, :, rows % 2],
        "__tile__": torch.stack([rows * 0, rows % 2 * 8], 1),
        "__sample__": rows // 2,
    },
)
of_arrays(
    "broadcast_map",
    lambda: arrays().broadcast_map(lambda x: x - x.mean()),
    lambda x: x - x.mean((1, 2), keepdim=True),
)
of_arrays("rearrange", lambda: arrays().rearrange("a b -> b a"), lambda x: x.mT.contiguous())
of_arrays("reindex_axis", lambda: arrays().reindex_axis(LAYOUT, dim=1), lambda x: x[..., ORDER])
of_arrays(
    "context_parallel",
    lambda: arrays().context_parallel(rank=0, world_size=2),
    lambda x: torch.cat([x[..., :4], x[..., -4:]], -1),
)
of_arrays("skip_errors", lambda: arrays().skip_errors(1))
of_arrays("in_memory_cache", lambda: sp.from_arrays(X).in_memory_cache().shuffle())
of_texts("from_sequence", texts, iter)
of_texts("from_iterable", lambda: sp.from_iterable(TEXTS).shuffle(), iter)
of_texts("map", lambda: texts().map(str.upper), lambda rows: (row.upper() for row in rows))
of_texts("filter", lambda: texts().filter(is_kept), lambda rows: filter(is_kept, rows))
of_texts(
    "flatmap",
    lambda: texts().flatmap(str.split),
    lambda rows: (word for row in rows for word in row.split()),
)
of_texts(
    "map_batches",
    lambda: texts().map_batches(upper_all, 100),
    lambda rows: chain.from_iterable(map(upper_all, lists(rows, 100))),
)
of_texts("unbatch", lambda: texts().batch(7).unbatch(), lambda r: chain.from_iterable(lists(r, 7)))
of_texts(
    "random_map",
    lambda: texts().random_map(noted),
    lambda rows: (noted(row, np.random.default_rng(i)) for i, row in enumerate(rows)),
)
of_texts(
    "transform", lambda: texts().map(len).transform(accumulate), lambda r: accumulate(map(len, r))
)
of_texts("enumerate", lambda: texts().enumerate(), enumerate)
of_texts(
    "with_origin",
    lambda: texts().with_origin(),
    lambda rows: (
        {"value": row, "__origin__": {"source": "texts", "file": "", "row": i}}
        for i, row in enumerate(rows)
    ),
)


@case
def collate(folder: Path) -> Case:
    def sample(row: int):
        return {"x": X[row], "n": row, "s": TEXTS[row]}

    def loop(rows):
        return map(default_collate, lists(map(sample, rows.tolist())))

    return Case(batches(sp.arange(N).shuffle().map(sample)), N, loop)


def padded(rows):
    return {"input_ids": pad_sequence([row["input_ids"] for row in rows], batch_first=True)}


@case
def collate_padded(folder: Path) -> Case:
    pipe = sp.from_sequence(LISTS).shuffle().batch(64).collate(ragged="pad")
    return Case(pipe, len(LISTS), lambda rows: map(padded, runs([LISTS[i] for i in rows])))


@case
def batch_by_length(folder: Path) -> Case:
    def loop(rows):
        batch = []
        for row in sorted((LISTS[i] for i in rows), key=lambda row: len(row["input_ids"])):
            if (len(batch) + 1) * len(row["input_ids"]) > 8192:
                yield padded(batch)
                batch = []
            batch.append(row)
        yield padded(batch)

    pipe = sp.from_sequence(LISTS).shuffle().batch_by_length(8192, "input_ids")
    return Case(pipe.collate(ragged="pad"), len(LISTS), loop)


@case
def pack(folder: Path) -> Case:
    def loop(rows):
        for some in runs(rows, 1000):
            documents = [LISTS[i]["input_ids"] for i in some]
            columns = {
                "input_ids": documents,
                "position_ids": [torch.arange(len(each)) for each in documents],
                "segment_ids": [torch.full_like(each, i) for i, each in enumerate(documents)],
            }
            flat = {name: torch.cat(parts) for name, parts in columns.items()}
            for start in range(0, len(flat["input_ids"]) - 4095, 4096):
                yield {k: each[start : start + 4096].view(8, 512) for k, each in flat.items()}

    return Case(batches(sp.from_sequence(LISTS).shuffle().pack(512), 8), len(LISTS), loop)


@case
def cache(folder: Path) -> Case:
    pipe = batches(sp.from_arrays(X).cache(folder / "cache", "x").shuffle())
    torch.save(X, folder / "x.pt")
    x = torch.load(folder / "x.pt", mmap=True)
    return Case(pipe, N, lambda rows: (x[some] for some in torch.from_numpy(rows).split(64)))


class Samples:
    def __len__(self) -> int:
        return N

    def read(self, rows: np.ndarray):
        return {"x": X[torch.tensor(rows)]}


of_arrays("from_source", lambda: sp.from_source(Samples()).shuffle(), lambda x: {"x": x})
