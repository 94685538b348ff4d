"""`from_table`, over each library's tables."""

import datetime
import pickle

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest
import torch

import shardpipe as sp
from jobs.parts import drain, loader
from reference import assert_resumes, saved
from shardpipe.integrations.frames import table_rows
from shardpipe.testing import check_source

ROWS = [
    {
        "id": n,
        "price": n / 4,
        "text": None if n % 7 == 3 else "é" * (n % 20),
        "items": [n] * (n % 4),
        "day": datetime.date(2020, 1, 1 + n % 28),
        "user": {"age": n % 50},
        "click": n % 3 == 0,
    }
    for n in range(90)
]
TABLE = pa.Table.from_pylist(ROWS)


def in_batches(table, rows=4):
    return pa.Table.from_batches(table.to_batches(rows))


def with_text(change):
    return in_batches(TABLE.set_column(2, "text", change(TABLE["text"])))


KINDS = {
    "arrow": lambda: TABLE,
    "batch": lambda: TABLE.to_batches()[0],
    "batches": lambda: pa.concat_tables([in_batches(TABLE[:40]), TABLE[:0], TABLE[40:]]),
    "dictionary": lambda: with_text(pc.dictionary_encode),
    "views": lambda: with_text(lambda text: text.cast(pa.string_view())),
    "pandas": lambda: pd.DataFrame(ROWS, index=range(90, 0, -1)),
    "categorical": lambda: pd.DataFrame(ROWS).astype({"text": "category"}),
    "polars": lambda: pl.concat([pl.DataFrame(ROWS[:50]), pl.DataFrame(ROWS[50:])], rechunk=False),
    "datasets": lambda: datasets.Dataset(in_batches(TABLE)),
    "selected": lambda: datasets.Dataset.from_list([*ROWS[::-1], ROWS[0]]).select(
        range(89, -1, -1)
    ),
}


def plain(rows):
    return [row | {"items": row["items"].tolist()} for row in rows]


@pytest.mark.parametrize("kind", KINDS)
def test_rows_go_by_position(kind):
    pipe = sp.from_table(table := KINDS[kind]())
    assert plain(pipe) == ROWS
    assert plain(pipe.shuffle()) == [ROWS[n] for n in sp.arange(90).shuffle()]
    assert plain(pickle.loads(pickle.dumps(pipe))[::9]) == ROWS[::9]
    assert list(sp.from_table(table, columns=["click", "id"])[3].items()) == [
        ("click", True),
        ("id", 3),
    ]
    check_source(table_rows(table, None))


def test_gathering_from_many_batches_gives_what_one_batch_does():
    rng, count = np.random.default_rng(0), 300

    def holed(values, kind=None):
        return pa.array([None if rng.random() < 0.05 else value for value in values], kind)

    numbers, inner = range(count), pa.struct({"b": pa.list_(pa.string()), "c": pa.bool_()})
    columns = {
        "byte": holed([n % 100 for n in numbers], pa.int8()),
        "half": pa.array(np.arange(count, dtype="f2")),
        "flag": holed([n % 3 == 0 for n in numbers]),
        "time": holed(numbers, pa.timestamp("ms", "UTC")),
        "raw": holed([bytes(n % 5) for n in numbers], pa.large_binary()),
        "none": pa.array([""] * count),
        "pair": holed([[n, -n] for n in numbers], pa.list_(pa.int16(), 2)),
        "gaps": holed([[n, None][: n % 3] for n in numbers], pa.large_list(pa.int32())),
        "deep": holed([[{"b": [str(n)] * (n % 3), "c": n < 9}] for n in numbers], pa.list_(inner)),
        "struct": holed([{"b": None, "c": n % 2 == 0} for n in numbers], inner),
        "map": holed([{"k": n} for n in numbers], pa.map_(pa.string(), pa.int64())),
    }
    table = pa.table(columns)[3:]
    many, one = (list(sp.from_table(own).shuffle()) for own in (in_batches(table, 11), table))
    assert repr(many) == repr(one)


@pytest.mark.parametrize("batches", [1, 3])
def test_a_large_table_of_few_batches(batches):
    ids = np.arange(2**17 + 5)
    kinds = ["u1", "i2", "f2", "u4", "f4", "u8", "f8", "?"] * 4
    columns = {f"{n}": pa.array((ids % (101 + n)).astype(kind)) for n, kind in enumerate(kinds)}
    holed, text = pa.array(ids, mask=ids % 9 == 0), pa.array(ids).cast(pa.string())
    table = pa.table({"id": ids, "holed": holed, "text": text, **columns})[5:]
    rows = sp.from_table(in_batches(table, 2**17 // batches + 1)).shuffle().batch(99)[0]
    assert rows == table.take([row["id"] - 5 for row in rows]).to_pylist()


def test_workers_and_resume():
    def make():
        return sp.from_table(in_batches(TABLE[:20]), columns=["id"]).shuffle().batch(6)

    assert drain(loader(make())) == assert_resumes(make)[0]
    other = sp.from_table(TABLE[20:40], columns=["id"]).shuffle().batch(6)
    with pytest.raises(ValueError, match="other data"):
        other.load_state_dict(saved(make()))


@pytest.mark.parametrize("wrap", [pa.table, pl.DataFrame, lambda d: pd.DataFrame(d, copy=False)])
def test_it_shares_the_tables_memory_and_never_writes_to_it(wrap):
    values = np.arange(6.0)
    pipe = sp.from_table(wrap({"x": values})).batch(6).collate()
    pipe[0]["x"].zero_()
    values[2] = np.nan
    np.testing.assert_array_equal(pipe[0]["x"], [0, 1, np.nan, 3, 4, 5])


def test_pandas_names():
    frame = pd.DataFrame(np.eye(2, dtype="f4"), index=pd.Index(["a", "b"], name="key"))
    assert sp.from_table(frame)[1] == {"0": 0.0, "1": 1.0, "key": "b"}
    counts = pd.DataFrame({"n": pd.array([2**60 + 1, None], "Int64")})
    assert list(sp.from_table(counts)) == [{"n": 2**60 + 1}, {"n": None}]


def test_a_cache_follows_the_values(tmp_path):
    for changed in 1, 2:
        table = pa.table({"x": [0, changed, 0, 0, 0]})
        assert sp.from_table(table).cache(tmp_path, key="k")[1] == {"x": changed}


def test_packing_knows_the_lengths():
    packs = sp.from_table(KINDS["selected"]()).pack(19, columns=["items"])
    tokens = torch.cat([row["items"] for row in packs])
    assert tokens.tolist() == [n for row in ROWS for n in row["items"]]


def test_a_click_log_is_hashed_and_truncated_by_column():
    def prepare(table):
        hashed, last = pl.col("text").hash(0) % 1000, pl.col("items").list.tail(2)
        return pl.from_arrow(table).select(hashed.cast(pl.Int64), last, "click")

    pipe = sp.from_table(TABLE).map_columns(prepare, format="arrow").batch(90)
    (batch,) = pipe.collate(ragged="pad", pad=-1)
    assert batch["text"].tolist() == prepare(TABLE)["text"].to_list()
    assert batch["items"].tolist() == [[*row["items"][-2:], -1, -1][:2] for row in ROWS]


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: pl.DataFrame(ROWS).lazy(), r"collect\(\)"),
        (lambda: ROWS, "from_sequence"),
        (lambda: pd.Series([1]), "to_frame"),
        (lambda: datasets.DatasetDict(train=datasets.Dataset(TABLE)), "choose a split"),
        (lambda: datasets.Dataset(TABLE).with_transform(dict), "its transform"),
        (lambda: pd.DataFrame({"odd": [object()]}), "in column 'odd'"),
        (lambda: pd.DataFrame([[1, 2]], columns=["a", "a"]), "two columns named 'a'"),
        (lambda: pa.table({}), "no columns"),
    ],
)
def test_refusals(make, words):
    with pytest.raises((TypeError, ValueError), match=words):
        sp.from_table(make())
