"""tile against slicing each sample."""

import itertools
import random
import tracemalloc

import fsspec
import numpy as np
import pytest
import torch
import zarr
from torch.utils.data import DataLoader

import shardpipe as sp
from reference import assert_resumes


def by_loop(samples, size, stride):
    for number, sample in enumerate(samples):
        axes = [
            sorted({*range(0, n - own + 1, step), *[n - own] * (step <= own)})
            for n, own, step in zip(sample.shape, size, stride, strict=False)
        ]
        for start in itertools.product(*axes):
            part = tuple(slice(at, at + own) for at, own in zip(start, size, strict=True))
            yield sample[part].tolist(), list(start), number


def plain(row, column="value"):
    return row[column].tolist(), row["__tile__"].tolist(), row["__sample__"]


def in_files(x, folder, convert=np.asarray):
    for number, part in enumerate(np.split(x, [1])):
        np.save(folder / f"{number}.npy", convert(part))
    return sp.read_npy(folder)


def in_a_store(x, folder):
    url = f"memory://{folder.name}/x.npy"
    with fsspec.open(url, "wb") as file:
        np.save(file, x)
    return sp.read_npy(url)


SOURCES = {
    "remote": in_a_store,
    "numpy": lambda x, _: sp.from_arrays(x),
    "tensor": lambda x, _: sp.from_arrays(torch.from_numpy(x)),
    "zarr": lambda x, _: sp.from_arrays(zarr.array(x)),
    "npy": in_files,
    "fortran": lambda x, folder: in_files(x, folder, np.asfortranarray),
    "list": lambda x, _: sp.from_sequence(list(x)),
    "computed": lambda x, _: sp.from_arrays(x).broadcast_map(torch.clone),
    "mapped": lambda x, _: sp.from_arrays(x).map(torch.clone),
}


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("source", SOURCES)
def test_tiles_of_random_shapes(source, seed, tmp_path, monkeypatch):
    monkeypatch.setenv("SHARDPIPE_CACHE", str(tmp_path / ".cache"))
    rng = random.Random(seed)
    shape = [rng.randint(2, 7) for _ in range(rng.randint(1, 3))]
    size = [rng.randint(1, n) for n in shape[: rng.randint(1, len(shape))]]
    stride = [rng.randint(1, 4) for _ in size]
    x = np.random.default_rng(seed).integers(2**16, size=(3, *shape), dtype="u2")
    pipe, expected = SOURCES[source](x, tmp_path).tile(size, stride), [*by_loop(x, size, stride)]
    assert list(map(plain, pipe)) == expected
    assert all(row["value"].is_contiguous() and row["value"].dtype == torch.uint16 for row in pipe)
    if source != "mapped":
        assert len(pipe) == len(expected)
        assert sorted(map(plain, pipe.shuffle())) == sorted(expected)


def test_overlapping_tiles_of_two_columns_stitch_back_together(tmp_path):
    x, mask = np.random.default_rng(0).random((3, 11, 9, 2)), np.arange(3 * 99).reshape(3, 11, 9)
    for name, array in {"x": x, "mask": mask, "id": np.arange(3)}.items():
        np.save(tmp_path / f"{name}.npy", array)
    rows = sp.read_npy(**{name: tmp_path / f"{name}.npy" for name in ("x", "id", "mask")})
    tiles = rows.shuffle().tile((4, 4), 3).shuffle().batch(5).collate()
    stitched, masks = np.zeros_like(x), np.zeros_like(mask)
    for batch in DataLoader(tiles, None, num_workers=1):
        assert list(batch) == ["x", "id", "mask", "__tile__", "__sample__"]
        for i, (top, left) in enumerate(batch["__tile__"].tolist()):
            place = np.s_[int(batch["id"][i]), top : top + 4, left : left + 4]
            stitched[place], masks[place] = batch["x"][i].numpy(), batch["mask"][i].numpy()
    assert (stitched == x).all() and (masks == mask).all()


def test_none_keeps_an_axis_whole_and_tuples_grow():
    x = torch.arange(24).view(1, 2, 3, 4)
    *_, (tile, label, start, sample) = sp.from_arrays(x).zip(sp.arange(1)).tile((None, 2, 2))
    assert (tile.tolist(), label) == (x[0, :, 1:, 2:].tolist(), 0)
    assert (start.tolist(), sample) == ([0, 1, 2], 0)


def test_a_tile_of_a_huge_file_reads_only_its_own_bytes(tmp_path):
    scene = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", "u1", (2, 2**14, 2**14))  # sparse
    scene[1, -1, -1] = 7
    for rows in sp.read_npy(tmp_path / "x.npy"), sp.from_arrays(scene), sp.from_sequence([*scene]):
        tracemalloc.start()
        tiles = rows.sharding_filter().tile((64, 64))
        corner, _ = tiles[-1]["value"][-1, -1], tiles.explain()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert corner == 7 and peak < 2**24


@pytest.mark.parametrize("sizes", [(5, 5, 5), (5, 3, 8)])
def test_tiles_resume_whether_or_not_the_shapes_differ(sizes):
    samples = [np.arange(n * 2).reshape(n, 2) + n for n in sizes]
    epochs = assert_resumes(lambda: sp.from_sequence(samples).tile(3, 2), plain)
    assert epochs[0] == list(by_loop(samples, [3], [2]))


def test_each_streamed_tile_has_its_own_randomness():
    tiles = sp.from_iterable([torch.ones(6)] * 2).tile(2)
    assert len(set(tiles.random_map(lambda _, rng: rng.random()))) == 6


def test_tiles_before_a_sample_that_is_too_small_are_delivered():
    seen = []
    with pytest.raises(ValueError, match=r"(?s)does not fit.*\(1,\).*row 1"):
        seen.extend(sp.from_sequence([torch.ones(4), torch.ones(1)]).tile(2))
    assert len(seen) == 2


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda p: p.tile(2), r"does not fit.*\(4, 4\).*\(3,\).*input_col="),
        (lambda p: p.tile((2, 5), input_col="x"), "does not fit"),
        (lambda p: p.tile(2, input_col="z"), "no column 'z'"),
        (lambda p: p.tile((2, 2), (1,)), "a stride for each"),
        (lambda p: p.tile(0), "at least 1"),
        (lambda p: p.batch(2).collate().tile(2), "before batch"),
    ],
)
def test_bad_arguments_fail_when_built(build, message):
    with pytest.raises((TypeError, ValueError, KeyError), match=message):
        build(sp.from_arrays(x=np.ones((2, 4, 4)), y=np.ones((2, 3))))
