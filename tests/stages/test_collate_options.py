import datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.testing import assert_close

import shardpipe as sp

ROWS = [[1, 2, 3, 4], [5], [], [6, 7]]


@pytest.fixture(params=["lists", "arrays", "parquet"])
def source(request, tmp_path):
    def make(dtype=np.int64, **columns):
        arrays = {name: [np.array(row, dtype) for row in rows] for name, rows in columns.items()}
        if request.param == "parquet":
            pq.write_table(pa.table(arrays), tmp_path / "a.parquet")
            return sp.read(tmp_path / "a.parquet")
        own = arrays if request.param == "arrays" else columns
        rows = zip(*own.values(), strict=True)
        return sp.from_sequence([dict(zip(own, row, strict=True)) for row in rows])

    return make


def plain(batch):
    return {name: column.tolist() for name, column in batch.items()}


@pytest.mark.parametrize(
    ("pad", "token", "label"), [(0, 0, -100), (9, 9, -100), ({"labels": 7}, 0, 7)]
)
@pytest.mark.parametrize("dtype", [np.int64, np.uint16])
def test_labels_are_padded_with_what_losses_ignore(source, dtype, pad, token, label):
    rows = [[1, 2], [3], [4], [5]]
    pipe = source(dtype, input_ids=rows, labels=rows).batch(2).collate(ragged="pad", pad=pad)
    assert plain(pipe[0]) == {"input_ids": [[1, 2], [3, token]], "labels": [[1, 2], [3, label]]}
    assert pipe[0]["labels"].dtype == pipe[1]["labels"].dtype


def test_nested_labels_and_the_columns_within_labels():
    rows = [{"a": {"labels": row}, "labels": {"boxes": row}} for row in ([1, 2], [3])]
    batch = sp.from_sequence(rows).batch(2).collate(ragged="pad")[0]
    assert batch["a"]["labels"].tolist() == [[1, 2], [3, -100]]
    assert batch["labels"]["boxes"].tolist() == [[1, 2], [3, 0]]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("width", [None, 1, 3, 3500])
@pytest.mark.parametrize("scale", [1, 1000])
def test_lengths_width_and_side(source, scale, width, side):
    rows = [row * scale for row in ROWS]
    pipe = source(x=rows).batch(4).collate(lengths=True, max_length=width, side=side, pad=9)
    cut = [row[:width] for row in rows]
    gaps = [[9] * ((width or 4 * scale) - len(row)) for row in cut]
    x = [gap + row if side == "left" else row + gap for gap, row in zip(gaps, cut, strict=True)]
    assert plain(pipe[0]) == {"x": x, "x_lengths": list(map(len, cut))}


def test_every_batch_has_the_lengths_of_every_column_with_axes():
    pipe = sp.from_arrays(x=np.ones((3, 2), int), n=np.arange(3)).batch(2)
    batch = pipe.collate(lengths=True, max_length={"x": 3})[1]
    assert plain(batch) == {"x": [[1, 1, 0]], "x_lengths": [2], "n": [2]}
    values, lengths = sp.from_sequence(ROWS).batch(2).collate(lengths=True)[1]
    assert (values.tolist(), lengths.tolist()) == ([[0, 0], [6, 7]], [0, 2])


@pytest.mark.parametrize("form", [torch.tensor, list])
def test_the_axis_that_is_the_length(form):
    rows = [{"x": form([[1, 2, 3], [4, 5, 6]])}, {"x": form([[7], [8]])}, {"x": None}]
    pipe = sp.from_sequence(rows).batch(3)
    batch = pipe.collate(lengths=True, max_length=2, side="left", dim=-1, fill_null=0)[0]
    x = [[[1, 2], [4, 5]], [[0, 7], [0, 8]], [[0, 0], [0, 0]]]
    assert plain(batch) == {"x": x, "x_lengths": [2, 1, 0]}
    with pytest.raises(ValueError, match=r"column 'x' has rows that differ past.*dim=-1"):
        pipe.collate(lengths=True, fill_null=0)[0]


def test_lengths_replace_no_column():
    with pytest.raises(ValueError, match="would replace column 'x_lengths'"):
        sp.from_sequence([{"x": [1], "x_lengths": 5}]).batch(1).collate(lengths=True)[0]


@pytest.mark.parametrize(
    "options",
    [
        {"side": "top"},
        {"max_length": 0},
        {"dim": -1},
        {"lengths": True, "ragged": "jagged"},
        {"format": "jax"},
        {"format": "transformers", "ragged": "pad"},
        {"collate_fn": list, "lengths": True},
    ],
)
def test_options_that_mean_nothing_fail_at_once(options):
    with pytest.raises(ValueError, match="collate"):
        sp.arange(4).batch(2).collate(**options)


def test_dates_times_and_decimals_stay_in_lists(tmp_path):
    day = datetime.date(2020, 1, 1)
    values = day, datetime.datetime(2020, 1, 1, 5), datetime.time(5), day - day, Decimal("1.50")
    row = {str(i): value for i, value in enumerate([*values, [day], [Decimal("2.5")]])}
    pq.write_table(pa.Table.from_pylist([row, row]), tmp_path / "a.parquet")
    for rows in sp.read(tmp_path), sp.from_sequence([row, row]):
        for ragged in None, "pad":
            batch = rows.batch(2).collate(ragged=ragged)[0]
            assert batch == {name: [value] * 2 for name, value in row.items()}
    gaps = sp.from_sequence([{"t": None}, {"t": day}]).batch(2)
    assert gaps.collate(fill_null=datetime.date.min)[0] == {"t": [datetime.date.min, day]}
    with pytest.raises(ValueError, match="column 't' is date, which cannot hold fill_null=0"):
        gaps.collate(fill_null=0)[0]
    stamps = [np.datetime64("2020-01-01")] * 2
    assert sp.from_sequence(stamps).batch(2).collate()[0] == stamps


@pytest.mark.parametrize(
    "values",
    [[object()] * 2, [{1}] * 2, [np.array(["a"])] * 2, [torch.ones(1), {}], [1, Decimal(1)]],
)
def test_any_failure_names_its_column(values):
    rows = sp.from_sequence([{"a": {"odd": value}} for value in values])
    mapped = sp.from_arrays(i=np.arange(2)).map(lambda i: {"odd": values[i]}, "i", "a")
    for pipe in rows, mapped:
        with pytest.raises((TypeError, ValueError), match=r"column 'a\.odd'"):
            pipe.batch(2).collate()[0]


def flattened(rows):
    from transformers import DataCollatorWithFlattening

    return DataCollatorWithFlattening(return_flash_attn_kwargs=True)(rows)


@pytest.mark.parametrize("labelled", [False, True])
def test_the_format_of_transformers(source, labelled):
    columns = (
        {"input_ids": ROWS} | {"labels": [[n + 10 for n in row] for row in ROWS]}
        if labelled
        else {"input_ids": ROWS}
    )
    pipe = source(np.uint16, **columns).batch(4)
    assert_close(pipe.collate(format="transformers")[0], flattened(pipe[0]), rtol=0, atol=0)


def test_a_packs_padding_is_one_sequence_with_no_labels(source):
    documents = source(input_ids=ROWS, assistant_masks=[[0, 0, 1, 1], [1], [], [1, 1]])
    packs = documents.pack(5, ("input_ids", "assistant_masks"))
    expected = flattened(
        [
            {"input_ids": [1, 2, 3, 4], "labels": [-100, -100, 3, 4]},
            {"input_ids": [5], "labels": [5]},
            {"input_ids": [6, 7], "labels": [6, 7]},
            {"input_ids": [0, 0, 0], "labels": [-100] * 3},
        ]
    )
    assert_close(packs.batch(2).collate(format="transformers")[0], expected, rtol=0, atol=0)


def test_repeats_that_even_the_ranks_have_no_labels(source):
    rows = source(input_ids=[[1, 2]] * 3).sharding_filter(rank=1, world_size=2, uneven="pad")
    batch = rows.batch(2).collate(format="transformers")[0]
    assert batch["labels"].tolist() == [[-100, 2, -100, -100]]


def test_what_transformers_would_misread_is_refused(source):
    with pytest.raises(ValueError, match="remove shift=True"):
        source(input_ids=ROWS).pack(5, shift=True).batch(2).collate(format="transformers")[0]
    for row, message in [
        ({"input_ids": [1, 2], "labels": [1]}, "'labels' needs one value for each"),
        ({"input_ids": [1, 2], "labels": 1}, "'labels' must hold a flat list"),
        ({"input_ids": []}, "empty 'input_ids'"),
        ({"text": "a"}, "no column 'input_ids'"),
    ]:
        with pytest.raises(Exception, match=message):
            sp.from_sequence([row]).batch(1).collate(format="transformers")[0]
