import pickle
from collections import OrderedDict, namedtuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader, default_collate

import shardpipe as sp
from shardpipe.core.block import Block, Columns, Dense, Objects, Ragged, join, offsets_of
from shardpipe.core.blocks.nullable import ListWithNulls, Nullable, nullable
from shardpipe.core.node import stage
from shardpipe.core.protocols import Reading
from shardpipe.core.source import BlockSource

Point = namedtuple("Point", "x y")


@pytest.mark.parametrize(
    "row",
    [
        lambda i: i,
        lambda i: i / 3,
        lambda i: i > 1,
        lambda i: np.float32(i),
        lambda i: np.full((2, 3), i, np.uint8),
        lambda i: (torch.full((2,), i), [i, -i]),
        lambda i: Point(i, {"deep": i / 2}),
        lambda i: OrderedDict(a=i),
    ],
)
def test_python_rows_collate_as_torch(row):
    rows = [row(i) for i in range(5)]
    for source in sp.from_sequence(rows), sp.from_iterable(rows):
        batches = list(source.batch(3).collate())
        expected = [default_collate(rows[:3]), default_collate(rows[3:])]
        assert_close(batches, expected, rtol=0, atol=0)
        assert type(batches[0]) is type(expected[0])


@pytest.mark.parametrize("odd", [1.5, True, {"b": 1, "a": 2}, {"a": 1.5, "b": 2}, {"c": 1}])
def test_a_batch_of_python_rows_owes_nothing_to_its_neighbours(odd):
    rows = [{"a": i, "b": -i} if isinstance(odd, dict) else i for i in range(400)]
    rows[200:204] = [odd] * 4
    batches = list(sp.from_sequence(rows).batch(4).collate())
    expected = [default_collate(rows[i : i + 4]) for i in range(0, 400, 4)]
    assert repr(batches) == repr(expected)  # which shows dtypes and the order of keys


@pytest.mark.parametrize(
    ("odd", "message"),
    [
        ({"a": 2**63}, "column 'a' has 9223372036854775808, which is too large"),
        ({"a": "x"}, "column 'a' has the number 200 and also 'x'"),
        ({"a": None}, "column 'a' has a None"),
        ({"b": 1}, "rows with"),
        ({"a": 1, "b": 1}, "rows with"),
    ],
)
def test_a_bad_python_row_costs_no_earlier_batch(odd, message):
    rows, got = [{"a": i} for i in range(400)], []
    rows[201] = odd
    with pytest.raises(Exception, match=f"(?s){message}.*row 200"):
        got.extend(batch["a"].tolist() for batch in sp.from_sequence(rows).batch(4).collate())
    assert got == np.arange(200).reshape(-1, 4).tolist()


@pytest.mark.parametrize(
    "rows", [[2**53 + 1, 0.5], [[0.5], [1, -(2**53) - 1]], [1.0, np.int64(2**53 + 1)]]
)
def test_an_int_among_floats_is_never_rounded(rows):
    with pytest.raises(ValueError, match="9007199254740993 would be rounded"):
        sp.from_sequence(rows).batch(2).collate(ragged="pad")[0]
    assert sp.from_sequence([2**60, 0.5]).batch(2).collate()[0].tolist() == [2**60, 0.5]


@pytest.mark.parametrize("make", [torch.tensor, np.array])
@pytest.mark.parametrize("ragged", [None, "pad"])
def test_rows_of_two_dtypes_are_never_rounded(make, ragged):
    def batch(number):
        return sp.from_sequence([make([number]), make([0.5])]).batch(2).collate(ragged=ragged)[0]

    assert batch(3).tolist() == [[3], [0.5]]
    with pytest.raises(ValueError, match="int64, which would be rounded"):
        batch(2**53 + 1)


def test_text_stays_in_lists():
    assert sp.from_sequence([("a", b"x"), ("b", b"y")]).batch(2).collate()[0] == [
        ["a", "b"],
        [b"x", b"y"],
    ]


def test_typed_columns_keep_their_dtype_past_other_stages():
    source = sp.from_arrays(x=torch.arange(40, dtype=torch.int16), y=torch.ones(40, 2).half())
    pipe = source.map(lambda x: x / 2, "x", "z").filter(lambda x: x > 3, "x").shuffle()
    for batch in pipe.batch(5).collate():
        assert [column.dtype for column in batch.values()] == [
            torch.int16,
            torch.half,
            torch.double,
        ]
        assert_close(batch["z"] * 2, batch["x"].double())


def test_a_batch_does_not_depend_on_its_neighbours():
    typed = sp.from_arrays(x=torch.arange(30, dtype=torch.int8), y=torch.zeros(30))
    plain = sp.from_sequence([{"x": i, "y": 0.0} for i in range(30, 60)])
    pipe = (typed + plain).shuffle().map(abs, "y").batch(2).collate()
    alone = [pipe[i] for i in range(len(pipe))]
    assert_close(list(pipe), alone)
    assert {batch["x"].dtype for batch in alone} == {torch.int8, torch.int64}


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        ({"a": 1, "b": torch.zeros(3)}, r"column 'b' is ragged, with shapes \(2,\) and \(3,\)"),
        ({"a": None, "b": torch.zeros(2)}, "column 'a' has a None"),
        ({"a": 1, "b": torch.zeros(2), "c": 0}, r"rows with \['a', 'b', 'c'\]"),
    ],
)
def test_what_cannot_be_stacked_is_named(bad, words):
    rows = [{"a": 1, "b": torch.zeros(2)}] * 5 + [bad]
    outputs = iter(sp.from_sequence(rows).batch(2).collate())
    assert next(outputs)["a"].tolist() == next(outputs)["a"].tolist() == [1, 1]
    with pytest.raises(ValueError, match=words):
        next(outputs)


def test_an_int_among_floats_is_not_rounded():
    assert sp.from_sequence([2**40 + 1, 0.5]).batch(2).collate()[0].tolist() == [2**40 + 1, 0.5]


def test_a_function_of_ones_own():
    batches = sp.arange(4).batch(2)
    assert list(batches.collate(sum)) == list(batches.collate(collate_fn=sum)) == [1, 5]


def test_collate_needs_batches():
    with pytest.raises(TypeError, match=r"add batch\(\)"):
        list(sp.arange(4).collate())


def test_writing_to_a_batch_harms_nothing_else():
    data, weight = torch.ones(8, 2), torch.ones(2, requires_grad=True)
    *_, before, last = sp.from_arrays(data).batch(2).collate()
    loss = (before * weight).sum()
    last.zero_()
    loss.backward()
    assert weight.grad.tolist() == [2, 2] and data.all()


@stage
class Given(BlockSource):
    """A source that hands out the rows of any block."""

    block: Block

    def __len__(self):
        return len(self.block)

    def read(self, rows):
        return self.block.take(rows)

    def fingerprint(self):
        return "given()"


def given(**columns):
    return sp.Pipe(Reading((), Given(Columns(columns))))


def typed(values, dtype):
    """The column that a typed format would give for these Python values."""
    valid = np.array([value is not None for value in values])
    if any(isinstance(value, list) for value in values):
        lists = [[7, 7] if value is None else value for value in values]
        flat = Dense(torch.tensor([x for items in lists for x in items], dtype=dtype))
        return nullable(Ragged(flat, offsets_of(np.array(list(map(len, lists)))), True), valid)
    return nullable(
        Dense(torch.tensor([7 if v is None else v for v in values], dtype=dtype)), valid
    )


def forms(values, dtype):
    """One column as a single block, as a mixed one, and as Python rows."""
    whole = typed(values, dtype)
    yield given(x=whole), dtype
    yield given(x=join([whole.cut(i, i + 1) for i in range(len(values))])), dtype
    yield sp.from_sequence([{"x": value} for value in values]), torch.int64
    if any(isinstance(value, list) for value in values):
        rows = [{"x": None if v is None else torch.tensor(v, dtype=dtype)} for v in values]
        yield sp.from_sequence(rows), dtype


def lists_of(tensor):
    return [row.tolist() for row in tensor.unbind()]


LISTS = [[1, 2, 3], [4], [5, 6], [7, 8], [], [9], [1]]


@pytest.mark.parametrize("dtype", [torch.int16, torch.uint16, torch.bfloat16])
@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        (
            LISTS,
            {"ragged": "pad", "pad": 99},
            [[[1, 2, 3], [4, 99, 99]], [[5, 6], [7, 8]], [[99], [9]], [[1]]],
        ),
        (LISTS, {"ragged": "jagged"}, [LISTS[:2], LISTS[2:4], LISTS[4:6], LISTS[6:]]),
        ([1, None, 2, 3, None, None], {"fill_null": 9}, [[1, 9], [2, 3], [9, 9]]),
        ([[1], None, [2], [3]], {"ragged": "pad", "fill_null": 9}, [[[1], [0]], [[2], [3]]]),
        ([None, [1, 2]], {"ragged": "jagged", "fill_null": []}, [[[], [1, 2]]]),
    ],
)
def test_options_mean_the_same_for_every_kind_of_column(values, options, expected, dtype):
    for source, kept in forms(values, dtype):
        pipe = source.batch(2).collate(**options)
        for batches in list(pipe), [pipe[i] for i in range(len(pipe))]:
            assert [lists_of(batch["x"]) for batch in batches] == expected
            assert {batch["x"].dtype for batch in batches} == {kept}
            assert {b["x"].is_nested for b in batches} == {options.get("ragged") == "jagged"}


def test_typed_lists_stack_until_a_batch_is_ragged():
    batches = iter(
        given(x=typed([[1, 2], [3, 4], [5], [6], [7], []], torch.int8)).batch(2).collate()
    )
    assert_close(next(batches)["x"], torch.tensor([[1, 2], [3, 4]], dtype=torch.int8))
    assert next(batches)["x"].tolist() == [[5], [6]]
    with pytest.raises(ValueError, match=r"""column 'x' is ragged.*ragged="pad".*"jagged"""):
        next(batches)


def test_batches_before_a_null_are_delivered():
    for source, dtype in forms([1, 2, 3, 4, None, 6], torch.int8):
        batches = iter(source.batch(2).collate(fill_null={"x": None}))
        assert [next(batches)["x"].dtype for _ in range(2)] == [dtype] * 2
        with pytest.raises(ValueError, match=r"column 'x' has a None.*fill_null="):
            next(batches)


def test_a_null_array_is_filled_to_the_shape_of_the_others():
    for source, _ in [*forms([[1, 2], None], torch.int8)][::3]:
        assert source.batch(2).collate(fill_null=-1)[0]["x"].tolist() == [[1, 2], [-1, -1]]


def test_a_null_without_a_type_takes_that_of_its_own_batch():
    column = join([typed([1], torch.int8), Objects([None] * 3)])
    first, second = given(x=column).batch(2).collate(fill_null=5)
    assert_close(first["x"], torch.tensor([1, 5], dtype=torch.int8))
    assert_close(second["x"], torch.tensor([5, 5]))


def test_a_null_struct_is_null_in_every_field():
    struct = Nullable(Columns({"a": typed([None, 2, 3], torch.int8)}), np.array([1, 0, 1], bool))
    for source in given(s=struct), sp.from_sequence(list(given(s=struct))):
        batch = source.batch(3).collate(fill_null={"s": {"a": -1}})[0]
        assert batch["s"]["a"].tolist() == [-1, -1, 3]


def test_nulls_inside_a_list():
    tensor = torch.tensor([1, 2], dtype=torch.int8)
    rows = pickle.loads(
        pickle.dumps([tensor, ListWithNulls([None, 3], np.int8), ListWithNulls([None], np.int8)])
    )
    first, second = sp.from_sequence(rows).batch(2).collate(fill_null=9)
    assert_close([first, second], [tensor.new_tensor([[1, 2], [9, 3]]), tensor.new_tensor([[9]])])
    mixed = sp.from_sequence([tensor, [None, 3, 4]]).batch(2).collate(ragged="pad", fill_null=9)
    assert mixed[0].tolist() == [[1, 2, 0], [9, 3, 4]]


def test_columns_in_another_order_keep_their_dtypes():
    a, b = torch.zeros(1, dtype=torch.int8), torch.ones(1).half()
    batch = (sp.from_arrays(a=a, b=b) + sp.from_arrays(b=b, a=a)).batch(2).collate()[0]
    assert_close(batch, {"a": a.repeat(2), "b": b.repeat(2)})


def test_a_tokenizers_output_is_padded_by_column():
    rows = [
        {"ids": [5, 6], "labels": [6, None], "spans": [(0, 1), (1, 3)], "words": ["a"], "s": None},
        {"ids": [7], "labels": [8], "spans": [(0, 2)], "words": ["b", "c"], "s": "text"},
    ]
    options = {"pad": {"labels": -100}, "fill_null": {"labels": -1, "s": ""}}
    batch = sp.from_sequence(rows).batch(2).collate(ragged="pad", **options)[0]
    assert batch["ids"].tolist() == [[5, 6], [7, 0]]
    assert batch["labels"].tolist() == [[6, -1], [8, -100]]
    assert batch["spans"].tolist() == [[[0, 1], [1, 3]], [[0, 2], [0, 0]]]
    assert (batch["words"], batch["s"]) == ([["a"], ["b", "c"]], ["", "text"])


def test_tuples_are_columns_and_bare_lists_are_sequences():
    pairs = sp.from_sequence([([1, 2], 0), ([3], 1)]).batch(2).collate(ragged="pad", pad={0: 9})
    assert [part.tolist() for part in pairs[0]] == [[[1, 2], [3, 9]], [0, 1]]
    bare = sp.from_sequence([[0.5], []]).batch(2).collate(ragged="pad")
    assert bare[0].tolist() == [[0.5], [0]]


def test_every_axis_is_padded_but_only_the_first_is_jagged():
    batches = sp.from_sequence([np.ones((1, 2), np.uint8), np.ones((2, 1), np.uint8)]).batch(2)
    assert batches.collate(ragged="pad")[0].tolist() == [[[1, 1], [0, 0]], [[1, 0], [1, 0]]]
    with pytest.raises(ValueError, match="only the first axis"):
        batches.collate(ragged="jagged")[0]


@pytest.mark.parametrize("value", [-1, 256, 0.5, float("nan")])
def test_a_value_that_the_dtype_cannot_hold_is_an_error(value):
    source = given(x=typed([[1], []], torch.uint8), y=typed([1, None], torch.uint8)).batch(2)
    with pytest.raises(ValueError, match=r"column 'x' is torch.uint8, which cannot hold pad="):
        list(source.collate(ragged="pad", pad=value, fill_null=0))
    with pytest.raises(ValueError, match=r"column 'y' is torch.uint8, which cannot hold fill_null"):
        list(source.collate(ragged="pad", fill_null=value))


@pytest.mark.parametrize(
    ("value", "fill"), [("a", 0), (b"a", ""), (1, ""), (True, 2), (np.float16(1), 1e6)]
)
def test_a_fill_of_another_kind_is_an_error(value, fill):
    with pytest.raises(ValueError, match="cannot hold fill_null"):
        list(sp.from_sequence([value, None]).batch(2).collate(fill_null=fill))


def test_large_fills_are_exact():
    batch = given(x=typed([[1], []], torch.int64)).batch(2).collate(ragged="pad", pad=2**53 + 1)
    assert batch[0]["x"].tolist() == [[1], [2**53 + 1]]


def test_a_misspelt_column_is_an_error():
    for source, _ in forms([[1], [2]], torch.int8):
        with pytest.raises(KeyError, match=r"pad= names 'y', but the batch has only \['x'\]"):
            list(source.batch(2).collate(ragged="pad", pad={"y": -100}))


@pytest.mark.parametrize(
    "options",
    [{"ragged": True}, {"pad": 1}, {"ragged": "pad", "pad": None}, {"fill_null": {"x": [1]}}],
)
def test_bad_options_fail_at_once(options):
    with pytest.raises((TypeError, ValueError), match=r"collate\("):
        sp.arange(4).batch(2).collate(**options)


def test_jagged_batches_cross_processes():
    pipe = given(x=typed(LISTS, torch.int16)).batch(2).collate(ragged="jagged")
    expected = [lists_of(batch["x"]) for batch in pipe]
    for batches in DataLoader(pipe, None, num_workers=2), pipe.prefetch(processes=1):
        assert [lists_of(batch["x"]) for batch in batches] == expected


@pytest.mark.parametrize("group", [1, 3, 6])
def test_parquet_batches_do_not_depend_on_row_groups(tmp_path, group):
    lists = pa.array([[1, 2], [3], None, [4, None], None, None], pa.list_(pa.int16()))
    table = pa.table({"x": lists, "y": pa.array([1, None, 2, 3, None, None], pa.float32())})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=group)
    pipe = sp.read_parquet(tmp_path).batch(2).collate(ragged="pad", pad=9, fill_null=-1)
    x = [[[1, 2], [3, 9]], [[9, 9], [4, -1]], [[], []]]
    expected = [
        {"x": torch.tensor(own, dtype=torch.int16), "y": torch.tensor(y)}
        for own, y in zip(x, [[1.0, -1], [2.0, 3], [-1.0, -1]], strict=True)
    ]
    assert_close(list(pipe), expected)
    assert_close([pipe[i] for i in range(3)], expected)


@pytest.mark.parametrize("stored", [False, True])
def test_lists_in_a_dict_stay_by_row(tmp_path, stored):
    columns = {
        "ids": [[1, 2], [3, 4]],
        "matrix": [[[1, 2, 3], [4, 5, 6]], [[7, 8, 9], [0, 1, 2]]],
        "tags": [["a", "b"], ["c", "d"]],
        "words": [[["a"], ["b", None]], []],
        "messages": [[{"role": "user", "n": 1}], [{"role": "bot", "n": 2}]],
        "none": [[], []],
        "meta": [{"tags": ["a", "b"]}, {"tags": ["c"]}],
    }
    table = pa.table(columns)
    pq.write_table(table, tmp_path / "a.parquet")
    source = sp.read(tmp_path) if stored else sp.from_sequence(table.to_pylist())
    batch = source.batch(2).collate()[0]
    for name in "ids", "matrix":
        assert_close(batch.pop(name), torch.tensor(columns.pop(name)))
    assert batch == columns | {"meta": {"tags": [["a", "b"], ["c"]]}}


def test_lists_in_a_dict_beside_tuples_nulls_and_tensors():
    def batch(*values, **options):
        return sp.from_sequence([{"x": x} for x in values]).batch(9).collate(**options)[0]["x"]

    assert [part.tolist() for part in batch((1, 2), (3, 4))] == [[1, 3], [2, 4]]
    assert batch([1, "a"], [2, "b"]) == [[1, "a"], [2, "b"]]
    assert batch(None, ["a", "b"], fill_null=[]) == [[], ["a", "b"]]
    assert batch([[1, 2]], None, fill_null=9).tolist() == [[[1, 2]], [[9, 9]]]
    assert batch([1, 2], torch.tensor([3, 4])).tolist() == [[1, 2], [3, 4]]
    with pytest.raises(ValueError, match=r"column 'x' is ragged.*ragged=.pad"):
        batch([[1, 2]], [[3]])
