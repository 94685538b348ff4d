"""Each kernel against plain NumPy, and numba's cache under the conditions of a cluster."""

import os
import subprocess
import sys

import numpy as np
import pytest

from shardpipe import kernels

RNG = np.random.default_rng(0)


def addresses(arrays):
    return np.array([array.ctypes.data for array in arrays], np.int64)


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_look_up(channels):
    pixels = RNG.integers(0, 256, (5, 77, channels), np.uint8)
    tables, planes = RNG.random((channels, 256), np.float32), np.empty((5, channels, 77), "f4")
    kernels.pixels.look_up(pixels, tables, planes)
    assert (planes == tables[np.arange(channels)[:, None], pixels.transpose(0, 2, 1)]).all()


@pytest.mark.parametrize("longest", [1000, 2**23 + 5])  # a large result passes the caches by
@pytest.mark.parametrize(("dtype", "wide"), [("u2", "i8"), ("i4", "i8"), ("i1", "i1")])
def test_copy_runs(dtype, wide, longest):
    counts = np.array([3, 0, longest, 1, 7, 8, 64, 65, 130])
    runs = [np.resize(RNG.integers(-9, 2**16, 999).astype(dtype), count) for count in counts]
    result = np.zeros(counts.sum() + 2, wide)
    kernels.packs.copy_runs(addresses(runs), counts, np.empty(0, dtype), result[1:-1])
    assert (result[1:-1] == np.concatenate(runs)).all() and result[0] == result[-1] == 0


def test_number_tokens():
    positions, segments = np.empty((2, 7), np.int64)
    kernels.packs.number_tokens(np.array([3, 0, 2, 2]), np.array([1, 2, 3, 0]), positions, segments)
    assert positions.tolist() == [0, 1, 2, 0, 1, 0, 0]
    assert segments.tolist() == [1, 1, 1, 3, 3, 0, 0]


def test_fit_chooses_the_fullest_pack_with_room():
    counts, pieces = np.sort(RNG.integers(1, 65, 500))[::-1].copy(), RNG.permutation(500)
    rooms, expected = {}, []
    for count, piece in zip(counts.tolist(), pieces.tolist(), strict=True):
        fitting = [(room, head) for head, room in rooms.items() if room >= count]
        room, head = min(fitting, default=(64, piece))
        rooms[head] = room - count
        expected.append(head)
    kernels.packs.fit(counts, pieces, 64, heads := np.empty(500, np.int64))
    assert heads.tolist() == expected


def test_transpose():
    records = np.zeros(201, "u1, u8, u2, u4")
    columns = [RNG.integers(0, 2**63, 201).astype(records.dtype[i]) for i in range(4)]
    sizes, places = np.array([1, 8, 2, 4]), records.ctypes.data + 15 * np.arange(201)
    kernels.records.transpose(addresses(columns), sizes, places, True)
    assert records.tolist() == list(zip(*columns, strict=True))
    rows = RNG.integers(0, 201, 70)
    found = [np.empty(70, column.dtype) for column in columns]
    kernels.records.transpose(addresses(found), sizes, places[rows], False)
    assert all((own == column[rows]).all() for own, column in zip(found, columns, strict=True))


PROGRAM = """
import numpy as np
from shardpipe import kernels
ids, wide = np.arange(5, dtype="{}"), np.empty(5, np.int64)
kernels.packs.copy_runs(np.array([ids.ctypes.data]), np.array([5]), ids[:0], wide)
assert wide.tolist() == [0, 1, 2, 3, 4]
"""


def run_together(folder, dtypes, **variables):
    env = {**os.environ, "NUMBA_CACHE_DIR": str(folder), **variables}
    ranks = [subprocess.Popen([sys.executable, "-c", PROGRAM.format(d)], env=env) for d in dtypes]
    assert [rank.wait() for rank in ranks] == [0] * len(ranks)


def test_ranks_share_the_cache_and_outlive_its_damage(tmp_path):
    run_together(tmp_path, ["u2", "i4", "u2"])
    compiled = list(tmp_path.rglob("*.nbc"))
    assert len(compiled) == 2
    for file in compiled:
        file.write_bytes(b"cut short")
    run_together(tmp_path, ["u2"])


def test_no_folder_need_be_writable(tmp_path):
    (tmp_path / "file").touch()
    only = {"NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator"}
    run_together(tmp_path / "file" / "cache", ["u2"], **only)
