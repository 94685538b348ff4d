import hashlib
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from scipy import stats

from shardpipe.index import Permutation, permutation
from shardpipe.index.hashing import combine
from shardpipe.index.permutation import permute

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

# Both sides of each size at which the method, the rounds or the dtype change.
BORDERS = [n + step for n in (2**7, 2**14, 2**20, 2**40) for step in (0, 1)]
SIZES = [1, 2, 10, 1000, *BORDERS, 10**9, 2**49 + 1, 2**62 - 1, 2**62]
LEVEL = 1e-5  # a p-value below this rejects


@pytest.fixture(autouse=True)
def one_thread():
    """OpenMP's threads spin for each other on a busy machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def sample(n, count=1000):
    """Distinct positions from both ends of `range(n)` and all over it."""
    ends = np.arange(min(n, count))
    anywhere = np.random.default_rng(0).integers(0, n, count)
    return torch.from_numpy(np.unique(np.concatenate([ends, n - 1 - ends, anywhere])))


def test_every_small_size_is_a_bijection():
    for n in range(600):
        p, positions = Permutation(n, seed=n), torch.arange(n)
        assert sorted(p(positions).tolist()) == list(range(n))
        assert torch.equal(p.inverse(p(positions)), positions)


@pytest.mark.parametrize("n", [2**k + step for k in range(10, 21) for step in (-1, 0, 1)])
def test_sizes_around_a_power_of_two_are_bijections(n):
    assert Permutation(n, seed=1)(torch.arange(n)).bincount(minlength=n).eq(1).all()


@pytest.mark.parametrize("n", SIZES + [2**k + 1 for k in range(21, 62)])
def test_inverse_undoes_it_within_range(n):
    p, positions = Permutation(n, seed=2), sample(n)
    for there, back in (p, p.inverse), (p.inverse, p):
        values = there(positions)
        assert 0 <= values.min() <= values.max() < n
        assert torch.equal(back(values), positions)


@pytest.mark.parametrize(
    ("n", "first", "digest"),
    [
        (10, 8, "d65dbcad"),
        (2**7, 122, "c81dcac7"),
        (2**7 + 1, 58, "5acfd472"),
        (2**14, 14946, "8264d64c"),
        (2**14 + 1, 875, "7664f50d"),
        (2**20, 679473, "93a368e3"),
        (2**20 + 1, 728881, "db262573"),
        (10**9, 993552885, "70cf3829"),
        (2**40, 602110427735, "e9b64ca5"),
        (2**40 + 1, 460575960398, "414392cb"),
        (2**62, 1118925957058420401, "b2a7ca6e"),
    ],
)
def test_values_are_pinned(n, first, digest):
    """Saved states depend on these: changing one needs a new state format."""
    p = Permutation(n, seed=7)
    values = p(torch.tensor([(n - 1) * step // 999 for step in range(1000)])).tolist()
    assert p(0) == first
    assert hashlib.sha256(repr(values).encode()).hexdigest()[:8] == digest


@pytest.mark.parametrize("inverse", [False, True])
@pytest.mark.parametrize("n", SIZES)
def test_tensor_keys_equal_int_keys(n, inverse):
    keys, positions = [0, -1, 2**63 - 1, combine(5)], sample(n, 100)
    expected = torch.stack([permute(positions, n, key, inverse=inverse) for key in keys])
    index, key = torch.broadcast_tensors(positions, torch.tensor(keys)[:, None])
    assert torch.equal(permute(index, n, key, inverse=inverse), expected)
    assert torch.equal(permute(index.T, n, key.T, inverse=inverse), expected.T)


@pytest.mark.parametrize("n", [100, 10**9, 2**50])
def test_a_value_does_not_depend_on_the_rest_of_the_call(n):
    index = torch.arange(70_001) % n
    keys = torch.arange(70_001) // 50
    for key in 3, keys:
        whole = permute(index, n, key)
        for part in slice(0, 1), slice(32_000, 33_000), slice(69_000, None):
            alone = permute(index[part], n, key if isinstance(key, int) else key[part])
            assert torch.equal(whole[part], alone)


@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (2, 3)])
@pytest.mark.parametrize("n", [100, 10**9, 2**50])
def test_the_result_is_an_ordinary_new_tensor_of_the_same_shape(n, shape):
    index = torch.full(shape, 5)
    for key in 3, torch.full(shape, 3):
        values = permute(index, n, key)
        assert torch.equal(values, permute(torch.tensor([5]), n, 3)[0].expand(shape))
        assert not values.is_inference()  # autograd would refuse to index with it
        assert index.eq(5).all()


def test_ints_and_narrow_dtypes_give_the_same_values():
    p = Permutation(np.int64(10**12), seed=np.int32(4))
    expected = [p(position) for position in range(100)]
    assert {type(value) for value in expected} == {int}
    for dtype in torch.uint8, torch.int32, torch.int64:
        assert p(torch.arange(100, dtype=dtype)).tolist() == expected
    assert p.inverse(np.int64(expected[9])) == 9


def test_it_is_a_value():
    p = Permutation(1000, seed=3)
    assert pickle.loads(pickle.dumps(p)) == p != Permutation(1000, seed=4)
    assert len(p) == 1000


def test_bad_arguments_are_named():
    for n in -1, 2**62 + 1:
        with pytest.raises(ValueError, match=f"got {n}"):
            Permutation(n)
    for position in -1, 10:
        with pytest.raises(ValueError, match=rf"position {position} is outside range\(10\)"):
            Permutation(10)(torch.tensor([3] * 40_000 + [position]))
    for dtype in torch.float32, torch.bool:
        with pytest.raises(TypeError, match=str(dtype)):
            Permutation(10).inverse(torch.zeros(1, dtype=dtype))


@pytest.mark.parametrize("n", [100, 10**9, 2**50])
def test_no_value_is_read_on_the_host(n):
    # A meta tensor has no values, so reading one raises.
    values = Permutation(n)(torch.arange(50, device="meta"))
    assert (values.device.type, values.shape, values.dtype) == ("meta", (50,), torch.int64)


@pytest.mark.parametrize("n", [99, 123_456_789])
def test_the_default_device_is_ignored(n):
    p, positions = Permutation(n, seed=11), torch.arange(50)
    with torch.device("meta"):
        values = p(positions)
    assert values.tolist() == [p(position) for position in range(50)]


AFTER_FORK = """
import os, signal, torch
from shardpipe.index.permutation import Permutation, permute

def values():
    results = [permute(index, n, key) for n in (128, 10**9) for key in (1, keys)]
    return [result.numpy().tobytes() for result in (*results, Permutation(10**9)(index))]

torch.set_num_threads(2)
index, keys = torch.arange(100_000) % 100, torch.arange(100_000) // 50  # starts OpenMP's threads
expected = values()
if not os.fork():
    signal.alarm(60)
    os._exit(values() != expected)
raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def test_it_runs_after_a_fork():
    assert subprocess.run([sys.executable, "-c", AFTER_FORK]).returncode == 0


@needs_gpu
@pytest.mark.parametrize("n", SIZES)
def test_cuda_agrees_with_the_cpu_and_never_waits(n):
    p, positions = Permutation(n, seed=5), sample(n)
    index = positions.cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        values = p(index)
        back = p.inverse(values)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(values.cpu(), p(positions))
    assert torch.equal(back, index)
    assert torch.equal(permute(index, n, index % 3).cpu(), permute(positions, n, positions % 3))


# Each statistic below is a p-value for a shuffle with the signature of `permute`.


def draw(shuffle, positions, n, count):
    """The values at `positions` under `count` keys: (count, positions)."""
    keys = combine(torch.arange(count))[:, None]
    index, key = torch.broadcast_tensors(torch.as_tensor(positions), keys)
    return shuffle(index, n, key).numpy()


def uniform(values, n, bins=64):
    """The p-value of `values` being uniform on `range(n)`, by their high and their low digits."""
    bins = min(bins, n)
    width = -(-n // bins)
    high = np.diff(np.r_[np.arange(0, n, width), n])
    low = (n - np.arange(bins) + bins - 1) // bins
    pvalues = []
    for digit, sizes in (values // width, high), (values % bins, low):
        counts, shares = np.bincount(digit, minlength=len(sizes)), sizes / n
        pvalues.append(stats.chisquare(counts, shares * len(values)).pvalue)
        # Chi-square overlooks one overfull bin among many.
        pvalues.append(stats.binom.sf(counts - 1, len(values), shares).min() * len(sizes))
    return min(pvalues)


def positions_land_anywhere(shuffle, n):
    values = draw(shuffle, [0, 1, n // 2, n - 1], n, 4000)
    return min(uniform(column, n) for column in values.T)


def parity_is_fair(shuffle, n):
    orders = draw(shuffle, torch.arange(n), n, 200)
    inversions = sum((orders[:, :-lag] > orders[:, lag:]).sum(1) for lag in range(1, n))
    return stats.binomtest(int((inversions % 2).sum()), len(orders)).pvalue


def strides_see_all_the_data(shuffle, n):
    """A rank takes every so-many-th position of one order."""
    strides = [1, 2, 3, 8, 64, 2 ** (n.bit_length() // 2)]
    ranks = [torch.arange(min(2000, n // stride)) * stride for stride in strides]
    return min(uniform(shuffle(rank, n, combine(0)).numpy(), n, bins=16) for rank in ranks)


def lagged_differences_are_uniform(shuffle, n):
    """Neighbours in a row or a column of the grid are what a Feistel network separates last."""
    width = 2 ** (n.bit_length() // 2)
    start = np.random.default_rng(0).integers(0, n - width, 2**18)
    keys = combine(torch.arange(len(start)))
    here, beside, below = (
        shuffle(torch.from_numpy(start + lag), n, keys).numpy() for lag in (0, 1, width)
    )
    pvalues = []
    for there in beside, below:
        differences = (there - here) % n - 1  # never zero
        pvalues.append(uniform(differences, n - 1, bins=min(width, 4096)))
    return min(pvalues)


@pytest.mark.parametrize("n", [5, 128, 129, 1000, 2**14 + 1, 2**20 + 1, 10**9, 2**40, 2**62 - 1])
def test_positions_land_anywhere(n):
    assert positions_land_anywhere(permute, n) > LEVEL


@pytest.mark.parametrize("n", [2, 9, 128, 129, 15 * 15, 256, 257])
def test_parity_is_fair(n):
    assert parity_is_fair(permute, n) > LEVEL


@pytest.mark.parametrize("n", [2**14 + 1, 2**20 + 1, 10**9, 2**40, 2**40 + 1, 2**62])
def test_strides_see_all_the_data(n):
    assert strides_see_all_the_data(permute, n) > LEVEL


@pytest.mark.parametrize("n", [129, 1000, 2**14 + 1, 2**20 + 1, 3 * 10**6, 10**9, 2**40 + 1])
def test_lagged_differences_are_uniform(n):
    assert lagged_differences_are_uniform(permute, n) > LEVEL


def test_all_orders_of_five_are_equally_likely():
    orders = draw(permute, torch.arange(5), 5, 6000)
    _, counts = np.unique(orders, axis=0, return_counts=True)
    assert len(counts) == 120
    assert stats.chisquare(counts).pvalue > LEVEL


@pytest.mark.parametrize(
    ("statistic", "n", "rounds"),
    [
        (positions_land_anywhere, 2**20 + 1, 1),
        (strides_see_all_the_data, 10**9, 1),
        (lagged_differences_are_uniform, 1000, 4),
        (lagged_differences_are_uniform, 2**20 + 1, 4),
    ],
)
def test_the_statistics_reject_too_few_rounds(statistic, n, rounds, monkeypatch):
    monkeypatch.setattr(permutation, "_rounds", lambda n: rounds)
    assert statistic(permute, n) < LEVEL


def test_the_parity_statistic_rejects_rotations_of_an_odd_size():
    assert parity_is_fair(lambda index, n, key: (index + key % n) % n, 15 * 15) < LEVEL
