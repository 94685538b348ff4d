"""Sources whose rows are already in the process."""

import collections
import sys

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import scipy.sparse
import torch
import zarr
from torch.utils.data import Subset, TensorDataset

import shardpipe as sp
from jobs.parts import python

GRID = np.arange(24).reshape(4, 3, 2)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_shuffle_of_billions_takes_little_memory():
    code = """
import pathlib, shardpipe as sp
def peak():  # getrusage would start from the parent's peak
    return 1024 * int(pathlib.Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
rows = sp.arange(3_500_000_000)
before = peak()
batch = next(iter(rows.shuffle().sharding_filter(rank=7, world_size=8).batch(256).collate()))
print(peak() - before, len(batch.unique()), int(batch.max()))
"""
    grown, distinct, largest = map(int, python("-c", code).split())
    assert grown < 100e6
    assert distinct == 256 and 2**31 < largest < 3_500_000_000


@pytest.mark.parametrize("items", ["abc", b"abc", (4, None, 6), range(3, 9, 2), {0: "x", 1: "y"}])
def test_from_sequence_gives_each_item_as_it_is(items):
    assert list(sp.from_sequence(items)) == [items[i] for i in range(len(items))]


def test_from_sequence_takes_torch_datasets():
    dataset = Subset(TensorDataset(torch.arange(10), -torch.arange(10)), [7, 2, 5])
    ids, negated = sp.from_sequence(dataset).batch(3).collate()[0]
    assert (ids.tolist(), negated.tolist()) == ([7, 2, 5], [-7, -2, -5])


def test_from_sequence_reads_only_its_own_rows_and_names_a_bad_one():
    asked = []

    class Rows:
        def __len__(self):
            return 12

        def __getitem__(self, index):
            asked.append(index)
            return 1 // (index - 7)

        def __getitems__(self, indices):
            return [self[i] for i in indices]

    seen = []
    with pytest.raises(ZeroDivisionError, match=r"test_memory.py:\d+, on row 7"):
        seen.extend(sp.from_sequence(Rows()).sharding_filter(rank=1, world_size=2))
    assert len(seen) == 3 and set(asked) == {1, 3, 5, 7}


@pytest.mark.parametrize("items", [iter([1]), {1, 2}, 5])
def test_from_sequence_points_to_from_iterable(items):
    with pytest.raises(TypeError, match="from_iterable"):
        sp.from_sequence(items)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "array",
    [
        *(GRID.astype(kind) for kind in [*"?bBHILqQefF", ">i4", ">f8"]),
        np.asfortranarray(GRID),
        GRID[::-1, ::2],
        GRID[:, 0, 0],
        GRID[:, :0],
        GRID[:0],
        np.broadcast_to(GRID[0], (5, 3, 2)),
        read_only(GRID),
        np.frombuffer(bytes(range(17)), "i4", offset=1),
    ],
    ids=lambda array: f"{array.dtype.char}{array.shape}",
)
def test_numpy_arrays_become_tensors_of_their_dtype(array):
    rows = list(sp.from_arrays(array))
    assert [row.tolist() if array.ndim > 1 else row for row in rows] == array.tolist()
    for batch in sp.from_arrays(array).batch(9).collate():
        assert batch.numpy().dtype == array.dtype.newbyteorder("=")
        assert batch.tolist() == array.tolist()


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint16, torch.bfloat16, torch.float8_e5m2])
@pytest.mark.parametrize("view", [lambda t: t, lambda t: t.permute(2, 1, 0), lambda t: t[:, 0, 0]])
def test_tensors_keep_their_dtype(dtype, view):
    tensor = view(torch.from_numpy(GRID).to(dtype))
    batch = sp.from_arrays(tensor)[::-1].batch(9).collate()[0]
    assert (batch.dtype, batch.tolist()) == (dtype, tensor.tolist()[::-1])


@pytest.mark.parametrize("convert", [np.array, torch.tensor])
def test_writing_to_a_row_leaves_the_source_alone(convert):
    source = convert(GRID)
    for pipe in sp.from_arrays(source), sp.from_arrays(source).batch(4).collate():
        for output in pipe:
            output.zero_()
    assert source.tolist() == GRID.tolist()


def test_scalars_are_python_values():
    pipe = sp.from_arrays(
        flag=np.array([True]),
        big=np.array([2**64 - 1], "u8"),
        text=np.array(["é"]),
        data=np.array([b"ab"]),
        thing=np.array([None]),
        gap=np.ma.array([1], mask=[True]),
    )
    expected = {"flag": True, "big": 2**64 - 1, "text": "é", "data": b"ab", "thing": None}
    assert repr(pipe[0]) == repr({**expected, "gap": None})


def test_a_structured_array_gives_dicts():
    array = np.array([(1, (2, 3), "a"), (4, (5, 6), "b")], "u1, (2,)>f4, U1")
    batch = sp.from_arrays(array).batch(2).collate()[0]
    assert (batch["f0"].tolist(), batch["f1"].tolist()) == ([1, 4], [[2, 3], [5, 6]])
    assert (batch["f1"].dtype, batch["f2"]) == (torch.float32, ["a", "b"])


@pytest.mark.parametrize(
    ("args", "columns", "kind", "message"),
    [
        ((), {}, TypeError, "either one value or named columns"),
        ((GRID,), {"x": GRID}, TypeError, "either one value or named columns"),
        (([1, 2],), {}, TypeError, "got a list.*from_sequence"),
        ((), {"x": torch.tensor(1)}, ValueError, "column 'x' has no axis"),
        ((), {"x": GRID, "y": GRID[:3]}, ValueError, "'x': 4, 'y': 3"),
        ((torch.eye(2).to_sparse(),), {}, TypeError, "to_dense"),
    ],
)
def test_bad_arrays_are_refused_when_built(args, columns, kind, message):
    with pytest.raises(kind, match=message):
        sp.from_arrays(*args, **columns)


@pytest.mark.parametrize("library", ["zarr", "h5py"])
def test_array_likes_give_numpys_rows_in_any_order(library, tmp_path):
    array, order = np.arange(120, dtype="i2").reshape(20, 3, 2), [7, 7, 19, 0, 3, 4, 5, 3]
    with h5py.File(tmp_path / "x.h5", "w") as file:
        x, y = (
            zarr.array(values) if library == "zarr" else file.create_dataset(name, data=values)
            for name, values in {"x": array, "y": array[:, 0, 0]}.items()
        )
        rows = sp.from_arrays(x=x, y=y)
        assert [(row["x"].tolist(), row["y"]) for row in rows.reindex(order)] == [
            (array[i].tolist(), 6 * i) for i in order
        ]
        batch = rows.batch(20).collate()[0]["x"]
        assert (batch.dtype, batch.tolist()) == (torch.int16, array.tolist())


def test_sparse_matrices_are_refused():
    with pytest.raises(TypeError, match="got a csr_array; convert it"):
        sp.from_arrays(scipy.sparse.csr_array(np.eye(2)))


def test_a_series_is_read_by_position():
    frame = pd.DataFrame({"s": list("abc"), "n": [5, 6, 7]}, index=[2, 0, 1])
    frame["big"] = pd.array([2**53 + 1, None, 0], "Int64")
    assert list(sp.from_sequence(frame["s"])) == list(sp.from_arrays(frame["s"])) == list("abc")
    assert list(sp.from_arrays(**frame[:2])) == [
        {"s": "a", "n": 5, "big": 2**53 + 1},
        {"s": "b", "n": 6, "big": None},
    ]


@pytest.mark.parametrize("source", [sp.from_sequence, sp.from_iterable, sp.from_arrays])
def test_a_tables_columns_are_not_taken_for_rows(source):
    for table in pd.DataFrame([[1, 2], [3, 4]]), pa.table({"a": [1, 2], "b": [3, 4]}):
        with pytest.raises(TypeError, match=r"columns of a \w+ for rows; use from_table"):
            source(table)


def test_a_dict_is_a_sequence_only_if_its_keys_are_positions():
    assert list(sp.from_sequence({1: "b", 0: "a"})) == ["a", "b"]
    with pytest.raises(TypeError, match="other keys"):
        sp.from_sequence(collections.defaultdict(int, {1: 5, 2: 6}))
