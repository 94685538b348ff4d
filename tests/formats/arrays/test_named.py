"""HDF5, Zarr, .npz and safetensors, against the arrays that were saved."""

import os
import pickle
import shutil
import sys
import time
from collections import Counter
from contextlib import nullcontext
from itertools import islice

import fsspec
import h5py
import numpy as np
import pytest
import safetensors.torch
import torch
import xarray as xr
import zarr

import shardpipe as sp
from jobs.parts import drain, loader
from reference import saved
from shardpipe.formats.arrays.hdf5 import Hdf5
from shardpipe.formats.arrays.named import NamedArrays
from shardpipe.storage.paths import find_files
from shardpipe.testing import check_source
from shell import run
from webserver import serving


def save_hdf5(path, arrays, rows=None, **options):
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            chunks = (rows, *array.shape[1:]) if rows and len(array) >= rows else None
            file.create_dataset(name, data=array, chunks=chunks, **options)


def save_zarr(path, arrays, rows=8, zarr_format=3):
    root = zarr.open_group(path, mode="w", zarr_format=zarr_format)
    for name, array in arrays.items():
        root.create_array(name, data=array, chunks=(rows, *array.shape[1:]))


FORMATS = {
    "flat.h5": save_hdf5,
    "gzip.hdf5": lambda path, arrays: save_hdf5(path, arrays, 8, compression="gzip"),
    "rows.h5": lambda path, arrays: save_hdf5(path, arrays, 1),
    "v3.zarr": save_zarr,
    "v2.zarr": lambda path, arrays: save_zarr(path, arrays, zarr_format=2),
    "plain.npz": lambda path, arrays: np.savez(path, **arrays),
    "packed.npz": lambda path, arrays: np.savez_compressed(path, **arrays),
    "a.safetensors": lambda path, arrays: safetensors.torch.save_file(
        {name: torch.from_numpy(array) for name, array in arrays.items()}, path
    ),
}
each_format = pytest.mark.parametrize("kind", FORMATS)


def arrays(start, stop):
    id = np.arange(start, stop)
    return {"id": id, "image": (id[:, None, None] * 100 + np.arange(24).reshape(4, 6)).astype("f4")}


def shards(folder, kind, bounds=((0, 20), (20, 20), (20, 50))):
    folder.mkdir(exist_ok=True)
    for number, (start, stop) in zip((2, 9, 10), bounds, strict=False):
        FORMATS[kind](folder / f"{number}-{kind}", arrays(start, stop))
    return folder


def checked_ids(rows):
    rows = list(rows)
    assert all(np.array_equal(r["image"], arrays(r["id"], r["id"] + 1)["image"][0]) for r in rows)
    return [row["id"] for row in rows]


@each_format
def test_rows_of_many_files(tmp_path, kind):
    pipe = sp.read(shards(tmp_path, kind))
    assert checked_ids(pipe) == list(range(50))
    order = checked_ids(pipe.shuffle())
    assert order != sorted(order) == list(range(50))
    assert checked_ids(drain(loader(pipe.shuffle()))) == order
    assert checked_ids(pickle.loads(pickle.dumps(pipe.shuffle()))) == order
    assert pipe.batch(7).collate()[0]["image"].dtype == torch.float32
    origin = pipe.with_origin()[23]["__origin__"]
    assert (origin["file"], origin["row"]) == (str(tmp_path / f"10-{kind}"), 3)
    assert [row["id"].tolist()[0] for row in pipe.window(15, 5)] == [0, 5, 20, 25, 30, 35]
    assert sp.read(tmp_path, columns=["id"])[7] == {"id": 7}
    pipe[0]["image"].zero_()
    assert checked_ids([pipe[0]]) == [0]


@each_format
def test_moved_data_resumes_on_other_ranks_and_other_data_is_refused(tmp_path, kind):
    def job(folder, ranks):
        rows = sp.read(folder).shuffle()
        own = (rows.sharding_filter(rank=rank, world_size=ranks) for rank in range(ranks))
        return [pipe.batch(global_size=6) for pipe in own]

    old = job(shards(tmp_path / "a", kind), 2)
    seen = [row for pipe in old for batch in islice(pipe, 3) for row in batch]
    for pipe in job(shutil.copytree(tmp_path / "a", tmp_path / "b"), 3):
        pipe.load_state_dict(saved(old[0]))
        seen += [row for batch in pipe for row in batch]
    assert sorted(checked_ids(seen)) == list(range(50))
    (other,) = job(shards(tmp_path / "c", kind, ((1, 21), (0, 0), (21, 51))), 1)
    with pytest.raises(ValueError, match="state"):
        other.load_state_dict(saved(old[0]))


@pytest.mark.parametrize("kind", ["gzip.hdf5", "v3.zarr", "plain.npz", "a.safetensors"])
def test_a_cache_follows_the_data_and_the_columns(tmp_path, kind):
    def cached(**options):
        return list(sp.read(tmp_path / kind, **options).cache(tmp_path / "cache", key="k"))

    FORMATS[kind](tmp_path / kind, data := arrays(0, 20))
    assert cached(columns=["id"])[3] == {"id": 3} and "image" in cached()[3]
    data["id"][3] = 77
    FORMATS[kind](tmp_path / kind, data)
    assert cached()[3]["id"] == 77


@pytest.mark.parametrize("kind", ["gzip.hdf5", "flat.h5", "packed.npz", "a.safetensors"])
def test_remote_files(tmp_path, kind):
    with serving(shards(tmp_path, kind), 0) as server:
        pipe = sp.read([f"{server.url}/{number}-{kind}" for number in (2, 10)]).shuffle()
        assert sorted(checked_ids(pipe)) == list(range(50))
        assert sorted(checked_ids(drain(loader(pipe)))) == list(range(50))


@pytest.mark.parametrize("kind", ["gzip.hdf5", "v2.zarr"])
def test_the_command_line(tmp_path, kind):
    assert run(f"dump {shards(tmp_path, kind)} --columns id").values == [
        {"id": n} for n in range(50)
    ]
    assert "no faults" in run(f"check {tmp_path} --shuffle 0 --world-size 3 --batch-size 4").out


@pytest.mark.parametrize(
    "kind", ["flat.h5", "gzip.hdf5", "plain.npz", "packed.npz", "a.safetensors"]
)
def test_cut_and_changed_files_are_named(tmp_path, kind):
    pipe, path = sp.read(shards(tmp_path, kind)), tmp_path / f"10-{kind}"
    data = path.read_bytes()
    for size in len(data) - 9, len(data) // 2, 5, 0:
        path.write_bytes(data[:size])
        with pytest.raises(Exception, match=f"10-{kind}, which may be cut short"):
            sp.read(tmp_path)
    with pytest.raises(OSError, match=f"10-{kind} has changed"):
        list(pipe.skip_errors(100))


def test_a_damaged_chunk_costs_only_its_rows(tmp_path):
    save_hdf5(path := tmp_path / "a.h5", arrays(0, 40), 8, compression="gzip")
    with h5py.File(path) as file:
        offset = file["image"].id.get_chunk_info(2).byte_offset
    with open(path, "r+b") as file:
        file.seek(offset + 10)
        file.write(b"damage")
    with pytest.raises(OSError, match=r"a\.h5, row 16"):
        list(sp.read_hdf5(path))
    good = checked_ids(sp.read_hdf5(path).shuffle().skip_errors(8))
    assert sorted(good) == [*range(16), *range(24, 40)]


@pytest.mark.parametrize(
    "options",
    [
        {"zarr_format": 2},
        {"compressors": zarr.codecs.BloscCodec()},
        {"compressors": zarr.codecs.BloscCodec(), "shards": (8,)},
        {},
    ],
)
def test_a_zarr_chunk_that_is_cut_costs_only_its_rows(tmp_path, options):
    zarr.create_array(tmp_path, data=np.arange(24), chunks=(8,), **options)
    (chunk,) = tmp_path.rglob("1")
    data = chunk.read_bytes()
    for size in len(data) - 1, len(data) // 2, 0:
        chunk.write_bytes(data[:size])
        rows = sp.read_zarr(tmp_path).skip_errors(8)
        assert [row["value"] for row in rows] == [*range(8), *range(16, 24)]


@pytest.mark.parametrize(("where", "value"), [("disk", 2), ("disk", 0), ("web", 2), ("s3", 2)])
def test_a_zarr_chunk_that_is_rewritten_is_refused(tmp_path, s3_endpoint, where, value):
    options = {"endpoint_url": s3_endpoint, "key": "k", "secret": "s"} if where == "s3" else None
    path = f"s3://{tmp_path.name[-20:].replace('_', '')}/a.zarr" if options else tmp_path / "a.zarr"
    if options:
        fsspec.url_to_fs(path, **options)[0].mkdir(path.removesuffix("/a.zarr"))
    array = zarr.create_array(path, data=np.ones(8), chunks=(2,), storage_options=options)
    with serving(tmp_path, 0) as server:
        pipe = sp.read_zarr(
            f"{server.url}/a.zarr" if where == "web" else path, storage_options=options
        )
        assert pipe[0] == {"value": 1}
        time.sleep(0.02 if where == "disk" else 1.02 - time.time() % 1)  # to the clock's next tick
        array[6:] = value
        with pytest.raises(OSError, match=r"a\.zarr/c/3 has changed"):
            list(pipe.skip_errors(9))


@pytest.mark.parametrize("remote", [False, True])
def test_a_zarr_store_that_is_gone_is_not_read_as_fill_values(tmp_path, remote):
    values = np.ones((64, 2**17))
    values[0] = 0  # which leaves no chunk
    zarr.create_array(path := tmp_path / "a.zarr", data=values, chunks=(1, 2**17))
    with serving(tmp_path, 0) as server:
        pipe = sp.read_zarr(f"{server.url}/a.zarr" if remote else path)
        assert not pipe[0]["value"].any()
        shutil.rmtree(path)
        with pytest.raises(OSError, match=r"a\.zarr/(zarr\.json|c/6./0 has changed)"):
            pipe[63]


@pytest.mark.parametrize(
    ("second", "words"),
    [
        ({"id": np.arange(3)}, "b.npz has no column 'image'"),
        (arrays(0, 3) | {"more": np.arange(3)}, r"columns=\['id', 'image'\]"),
        (arrays(0, 3) | {"id": np.arange(2)}, r"differ in length.*columns=\['image'\]"),
        (arrays(0, 3) | {"id": np.zeros(3)}, "float64 .* in 'id', but"),
        (arrays(0, 3) | {"id": np.array([{}, 1, 2], object)}, "pickled objects"),
    ],
)
def test_files_that_disagree(tmp_path, second, words):
    np.savez(tmp_path / "a.npz", **arrays(0, 3))
    np.savez(tmp_path / "b.npz", **second)
    with pytest.raises(ValueError, match=words):
        sp.read_npz(tmp_path)


def test_npz_kinds(tmp_path):
    grid = np.asfortranarray(np.arange(6).reshape(3, 2))
    stored = {"f": grid, "big": grid.astype(">u2"), "text": np.array(["a", "bé", ""]), "seed": 5}
    np.savez(tmp_path / "a.npz", **stored, note=np.array({}, object))
    row = sp.read_npz(tmp_path, columns=["f", "big", "text"])[1]
    assert (row["f"].tolist(), row["big"].tolist(), row["text"]) == ([2, 3], [2, 3], "bé")


def test_safetensors_keeps_bfloat16(tmp_path):
    values = torch.arange(12.0).view(6, 2).bfloat16()
    for name, part in ("a", values[:2]), ("b", values[2:]):
        safetensors.torch.save_file({"x": part}, tmp_path / f"{name}.safetensors", {"by": "me"})
    assert torch.equal(sp.read(tmp_path)[::-1].batch(6).collate()[0]["x"], values.flip(0))


def test_hdf5_kinds(tmp_path):
    with h5py.File(path := tmp_path / "a.h5", "w", userblock_size=512) as file:
        file["text"], file["raw"], file["seed"] = ["a", "bé", ""], [b"\xff", b"", b"c"], 5
        file["obs/big"], file["link"] = np.arange(3, dtype=">i4"), h5py.SoftLink("/obs/big")
        file["pair"] = np.array([(1, 0.5), (2, 1.5), (3, 2.5)], [("n", "i2"), ("x", "f4")])
        file.create_dataset("unwritten", (3,), "i4", fillvalue=7)
        lists = file.create_dataset("list", (3,), h5py.vlen_dtype("u1"))
        lists[0], lists[1] = [1], [2, 3]
    row = sp.read_hdf5(path)[1]
    assert row.pop("list").tolist() == [2, 3]
    pair = {"n": 2, "x": 1.5}
    assert row == {"text": "bé", "raw": b"", "obs/big": 1, "link": 1, "pair": pair, "unwritten": 7}
    check_source(Hdf5(find_files(path, ()), list(row)))


def test_a_pass_leaves_no_file_open(tmp_path):
    for number in range(150):
        save_hdf5(tmp_path / f"{number}.h5", arrays(2 * number, 2 * number + 2))
    before, pipe = len(os.listdir("/dev/fd")), sp.read_hdf5(tmp_path).shuffle()
    assert sorted(checked_ids(pipe)) == list(range(300))
    assert len(os.listdir("/dev/fd")) <= before
    save_hdf5(tmp_path / "0.h5", arrays(0, 1))


def weather():
    values = np.arange(12 * 32 * 32, dtype="f4").reshape(12, 32, 32)
    variables = {"t": (("time", "y", "x"), values), "land": (("y", "x"), values[0] > 9)}
    return xr.Dataset(variables, {"time": np.arange(12), "y": np.arange(32), "x": np.arange(32)})


def test_named_dimensions_choose_the_columns(tmp_path):
    for version in 2, 3:
        weather().to_zarr(tmp_path / f"{version}", zarr_format=version, consolidated=version == 2)
        assert list(sp.read(tmp_path / f"{version}")[3]) == ["t", "time"]
    with h5py.File(tmp_path / "a.nc", "w") as file:
        file["t"], file["time"], file["y"] = weather()["t"], np.arange(12), np.arange(32)
        file["time"].make_scale()
        file["y"].make_scale()
        file["t"].dims[0].attach_scale(file["time"])
    assert list(sp.read(tmp_path / "a.nc")[3]) == ["t", "time"]


def test_zarr_paths(tmp_path):
    for number in 2, 10:
        zarr.create_array(tmp_path / f"{number}.zarr", data=np.full(2, number))
    rows = [{"value": n} for n in (2, 2, 10, 10)]
    for path in tmp_path, tmp_path / "*.zarr", tmp_path / "{2,10}.zarr":
        assert list(sp.read(path)) == rows
    with serving(tmp_path, 0) as server:
        assert drain(loader(sp.read(f"{server.url}/2.zarr"))) == rows[:2]
    with pytest.raises(FileNotFoundError, match=r"needs a folder that holds .*zarr\.json"):
        sp.read_zarr(tmp_path / "2.zarr" / "c")


@pytest.fixture
def chunks_read(monkeypatch):
    """The keys of the chunks that zarr has fetched."""
    counts, get = Counter(), zarr.storage.LocalStore.get

    async def counted(self, key, *args, **options):
        counts.update([key] * ("/c/" in key))
        return await get(self, key, *args, **options)

    monkeypatch.setattr(zarr.storage.LocalStore, "get", counted)
    return counts


def test_a_shuffle_decodes_each_chunk_once_over_all_ranks(tmp_path, chunks_read):
    save_zarr(tmp_path, {"x": np.arange(2**20, dtype="i4").reshape(-1, 2**10) + 1}, rows=32)
    rows = sp.read_zarr(tmp_path).shuffle(lanes=8)
    firsts = [r["x"][0] for n in range(4) for r in rows.sharding_filter(rank=n, world_size=4)]
    assert sorted(map(int, firsts)) == list(range(1, 2**20, 2**10))
    assert chunks_read == {f"x/c/{n}/0": 1 for n in range(32)}


def in_processes(pipe):
    return pipe.loader(num_workers=2)


@pytest.mark.parametrize(
    ("kind", "run"), [("gzip.hdf5", loader), ("v2.zarr", loader), ("v3.zarr", in_processes)]
)
def test_workers_decode_each_group_once_and_see_a_new_chunk(tmp_path, monkeypatch, kind, run):
    values = np.arange(2**18, dtype="i4").reshape(-1, 2**10) + 1
    FORMATS[kind](path := tmp_path / kind, {"x": values})
    read, log = NamedArrays.read, tmp_path / "log"

    def logged(self, rows):
        with log.open("a") as file:
            file.writelines(f"{row}\n" for row in rows)
        return read(self, rows)

    def firsts():
        batches = sp.read(path).shuffle().batch(16).collate()
        return sorted(int(x[0]) for b in run(batches) for x in b["x"])

    monkeypatch.setattr(NamedArrays, "read", logged)
    assert firsts() == values[:, 0].tolist()
    assert sorted(map(int, log.read_text().split())) == list(range(len(values)))
    with h5py.File(path, "r+") if "hdf5" in kind else nullcontext(zarr.open(path)) as root:
        root["x"][70] = values[70] = -1
    assert firsts() == sorted(values[:, 0].tolist())


@pytest.mark.parametrize("virtual", [False, True])
def test_values_in_another_hdf5_file_are_watched(tmp_path, virtual):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        if virtual:
            layout = h5py.VirtualLayout((20,), int)
            layout[:] = h5py.VirtualSource("b.h5", "id", (20,))
            file.create_virtual_dataset("id", layout)
        else:
            file["id"] = h5py.ExternalLink("b.h5", "id")
    for start in 0, 20:
        save_hdf5(tmp_path / "b.h5", arrays(start, start + 20), 8)
        for rows in loader(pipe := sp.read(path)), pipe.cache(tmp_path / "cache", key="k"):
            assert [row["id"] for row in rows] == list(range(start, start + 20))
    save_hdf5(tmp_path / "b.h5", arrays(0, 21))
    with pytest.raises(OSError, match=r"b\.h5 has changed"):
        list(pipe.skip_errors(99))
    (tmp_path / "b.h5").unlink()
    with pytest.raises((OSError, ValueError), match=r"a\.h5"):
        sp.read(path)


CUTS = {
    "tile": lambda pipe: pipe.tile((8, 8), input_col="t"),
    "window first": lambda pipe: pipe.window(3, 3).tile((None, 8, 8), input_col="t"),
    "time too": lambda pipe: pipe.window(4, 4).tile((2, 8, 8), input_col="t"),
    "tile first": lambda pipe: pipe.tile((8, 8), input_col="t").window(2, 2),
}


@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("chunks", [(1, 8, 8), (4, 32, 32)])
@pytest.mark.parametrize("reader", ["zarr", "xarray"])
def test_tiles_read_only_their_chunks(tmp_path, chunks_read, cut, chunks, reader):
    data = weather()[["t"]].drop_vars(["x", "y"]).isel(time=slice(12 if chunks[0] > 1 else 4))
    data.to_zarr(tmp_path, encoding={"t": {"chunks": chunks}}, consolidated=False)
    whole = sp.from_arrays(t=data["t"].values, time=data["time"].values)
    expected = list(CUTS[cut](whole.rearrange("y x -> y x", "t")))
    if reader == "zarr":
        pipe = CUTS[cut](sp.read_zarr(tmp_path))
    else:
        lazy = xr.open_zarr(tmp_path, chunks=None, consolidated=False)
        pipe = CUTS[cut](sp.from_arrays(t=lazy["t"], time=lazy["time"]))

    def place(row):
        return row["t"].flatten()[0].item()

    chunks_read.clear()
    torch.testing.assert_close(sorted(pipe.shuffle(), key=place), sorted(expected, key=place))
    if reader == "zarr" or chunks[0] == 1:
        assert {n for key, n in chunks_read.items() if key.startswith("t/")} == {1}
    chunks_read.clear()
    pipe[1]
    assert sum(key.startswith("t/") for key in chunks_read) <= 3


@pytest.mark.parametrize("source", ["arrays", "hdf5", "stream"])
def test_an_image_and_its_mask_are_cut_together(tmp_path, source):
    mask = np.arange(2 * 6 * 8).reshape(2, 6, 8)
    columns = {"mask": mask, "image": np.stack([mask] * 3, 1), "weight": mask[:, None]}
    save_hdf5(tmp_path / "a.h5", columns)
    pipe = sp.read_hdf5(tmp_path) if source == "hdf5" else sp.from_arrays(**columns)
    rows = list((pipe.filter(bool) if source == "stream" else pipe).tile((None, 4, 4)).shuffle())
    assert len(rows) == 8
    for row in rows:
        _, y, x = row["__tile__"].tolist()
        part = torch.from_numpy(mask[row["__sample__"], y : y + 4, x : x + 4])
        assert torch.equal(row["mask"], part) and torch.equal(row["weight"], part[None])
        assert torch.equal(row["image"], part.expand(3, 4, 4))


def test_a_missing_library_names_its_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ImportError, match=r"pip install 'shardpipe\[hdf5\]'"):
        sp.read_hdf5(tmp_path)
