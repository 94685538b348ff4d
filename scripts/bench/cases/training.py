"""The stages on whole columns, and those that sample, pack and steer a run."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch.nn.utils.rnn import pad_sequence

import shardpipe as sp
from bench.cases import CASES, Case, batches, case, lists, runs, scaled
from bench.cases.stages import N, X, arrays, of_arrays, of_texts, texts, upper_all

WEIGHTS, LABELS = torch.arange(N) % 7 + 1.0, torch.arange(N) ** 2 % 5
LENGTHS = 4 + np.arange(scaled(10_000)) ** 2 % 301
DOCUMENTS = [torch.ones(length, dtype=int) for length in LENGTHS]


class Shift(sp.Transform):
    cost, stacked = "nogil", True

    def __call__(self, x, seeds):
        return x + 1


def draws(name: str, build, weights: torch.Tensor) -> None:
    def loop(rows):
        picks = torch.multinomial(weights, len(rows), True)
        return ({"x": X[some], "y": LABELS[some]} for some in picks.split(64))

    CASES[name] = lambda _: Case(batches(build(sp.from_arrays(x=X, y=LABELS))), N, loop)


draws("sample", lambda rows: rows.sample(WEIGHTS), WEIGHTS)
draws("sample_balanced", lambda rows: rows.sample(balance="y"), 1 / LABELS.bincount()[LABELS])
of_arrays("apply", lambda: arrays().apply(Shift()), lambda x: x + 1)
of_texts(
    "map_columns",
    lambda: texts().map_columns(upper_all, batch_size=100),
    lambda rows: (row for some in lists(rows, 100) for row in upper_all(some)),
)


@case
def map_columns_arrow(folder: Path) -> Case:
    table = pa.table({"id": np.arange(N), "count": LABELS.numpy()})

    def hashed(table):
        return table.set_column(0, "id", pc.bit_wise_and(table["id"], 1023))

    def loop(rows):
        for some in runs(rows, 4096):
            made = hashed(table.take(some))
            columns = [torch.tensor(own.to_numpy()).split(64) for own in made.columns]
            yield from ({"id": a, "count": b} for a, b in zip(*columns, strict=True))

    pipe = sp.from_table(table).shuffle().map_columns(hashed, format="arrow")
    return Case(batches(pipe), N, loop)


@case
def exclude(folder: Path) -> Case:
    ids, bad = torch.arange(N), torch.arange(0, N, 50)
    good = ~torch.isin(ids, bad)

    def loop(rows):
        kept = (some[good[some]] for some in torch.from_numpy(rows).split(64))
        return ({"x": X[some], "id": some} for some in kept)

    return Case(batches(sp.from_arrays(x=X, id=ids).shuffle().exclude(bad, "id")), N, loop)


@case
def ramp(folder: Path) -> Case:
    def loop(rows):
        early, late = torch.from_numpy(rows).tensor_split([len(rows) // 4])
        return (X[some] for some in (*early.split(32), *late.split(96)))

    return Case(arrays().batch(global_size={0: 32, N // 4: 96}).collate(), N, loop)


@case
def batch_by_column(folder: Path) -> Case:
    labels = LABELS.tolist()

    def loop(rows):
        buckets = defaultdict(list)
        for row in rows.tolist():
            buckets[labels[row]].append(row)
        for bucket in buckets.values():
            yield from ({"x": X[i], "y": LABELS[i]} for i in torch.tensor(bucket).split(64))

    return Case(sp.from_arrays(x=X, y=LABELS).shuffle().batch(64, by="y").collate(), N, loop)


@case
def window_by_episode(folder: Path) -> Case:
    episodes, steps = torch.arange(N) // 50, torch.arange(-2, 4)
    windows = sp.from_arrays(x=X, episode=episodes).window(
        1, by="episode", offsets={"x": steps.tolist()}, pad="edge"
    )

    def loop(rows):
        for some in torch.from_numpy(rows).split(64):
            first, wanted = (some - some % 50)[:, None], some[:, None] + steps
            kept = wanted.clamp(first, (first + 49).clamp(max=N - 1))
            masks = {"is_pad": torch.zeros_like(first, dtype=bool), "x_is_pad": kept != wanted}
            yield {"x": X[kept], "episode": episodes[some, None], **masks}

    return Case(batches(windows.shuffle()), N, loop)


def stored(folder: Path) -> sp.Pipe:
    rows = sp.from_sequence([{"input_ids": each} for each in DOCUMENTS])
    return rows.cache(folder, "v1").shuffle()


def flatten(rows) -> dict[str, torch.Tensor]:
    documents = [DOCUMENTS[i] for i in rows]
    positions = [torch.arange(len(each)) for each in documents]
    return {"input_ids": torch.cat(documents), "position_ids": torch.cat(positions)}


@case
def mix_of_packs(folder: Path) -> Case:
    def loop(rows):
        for some in runs(np.tile(rows, 3), 1000):
            flat = flatten(some.tolist())
            flat["segment_ids"] = (flat["position_ids"] == 0).cumsum(0)
            count = len(flat["input_ids"]) // 512
            for picks in torch.randperm(count).split(8):
                yield {k: own[: count * 512].view(-1, 512)[picks] for k, own in flat.items()}

    packs = {name: stored(folder).pack(512).shuffle() for name in "ab"}
    mixed = sp.mix(packs, {"a": 2, "b": 1}, by="input_ids", max_epochs={"a": 2, "b": 1})
    return Case(batches(mixed, 8), len(DOCUMENTS), loop)


@case
def collate_transformers(folder: Path) -> Case:
    def loop(rows):
        for some in runs(rows, 16):
            batch = {name: own[None] for name, own in flatten(some.tolist()).items()}
            batch["labels"] = batch["input_ids"].masked_fill(batch["position_ids"] == 0, -100)
            ends = torch.from_numpy(np.r_[0, LENGTHS[some].cumsum()]).int()
            for kind in "qk":
                batch[f"cu_seq_lens_{kind}"] = ends
                batch[f"max_length_{kind}"] = int(LENGTHS[some].max())
            yield batch

    return Case(stored(folder).batch(16).collate(format="transformers"), len(DOCUMENTS), loop)


@case
def collate_lengths(folder: Path) -> Case:
    def loop(rows):
        for some in runs(rows):
            ids = pad_sequence([DOCUMENTS[i] for i in some], True, padding_side="left")
            yield {"input_ids": ids, "input_ids_lengths": torch.from_numpy(LENGTHS[some])}

    pipe = stored(folder).batch(64).collate(ragged="pad", lengths=True, side="left")
    return Case(pipe, len(DOCUMENTS), loop)
