import itertools

import pytest
import torch

from shardpipe.index.hashing import combine, extend, wrap

EDGES = [0, 1, -1, 12345, 2**31, -(2**31), 2**62, 2**63 - 1, -(2**63)]


@pytest.mark.parametrize("value", [*EDGES, 2**63, 2**64, -(2**63) - 1, 3**100])
def test_wrap_keeps_the_low_64_bits_as_a_signed_number(value):
    low = (value % 2**64).to_bytes(8, "little")
    assert wrap(value) == int.from_bytes(low, "little", signed=True)


def test_extend_is_splitmix64():
    # The generator's first three outputs from the state 0.
    outputs = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    assert [extend(0, step) % 2**64 for step in range(3)] == outputs


def test_values_are_pinned():
    """Saved states depend on these: changing one needs a new state format."""
    assert [combine(), combine(1, 2), combine(-7, 2**62, 3)] == [
        0,
        -2230134577496092040,
        -1924383127729985848,
    ]


def test_combine_extends_one_part_at_a_time():
    assert combine(3, 4, 5) == extend(combine(3, 4), 5) == extend(extend(combine(3), 4), 5)


def test_tensors_broadcast_and_agree_with_ints():
    edges = torch.tensor(EDGES)
    expected = [[combine(a, 9, b) for b in EDGES] for a in EDGES]
    assert combine(edges[:, None], 9, edges).tolist() == expected
    assert edges.tolist() == EDGES


def test_ints_beyond_int64_wrap_beside_a_tensor():
    parts = torch.arange(3)
    assert torch.equal(extend(2**70 + 5, parts), extend(5, parts))
    assert torch.equal(extend(parts, 2**70 + 5), extend(parts, 5))


def test_order_and_number_of_parts_matter():
    sequences = [s for length in range(4) for s in itertools.product(range(12), repeat=length)]
    assert len({combine(*parts) for parts in sequences}) == len(sequences)


@pytest.mark.parametrize("place", [0, 1])
def test_every_input_bit_flips_every_output_bit_half_the_time(place):
    bits = torch.tensor([wrap(1 << bit) for bit in range(64)])
    parts = [torch.arange(2048)[:, None], torch.arange(2048)[:, None] % 7]
    before = combine(*parts)
    parts[place] = parts[place] ^ bits
    changes = before ^ combine(*parts)  # (samples, input bits)
    shares = torch.stack([(changes & bit).ne(0).float().mean(0) for bit in bits])
    assert (shares - 0.5).abs().max() < 0.06  # 5.4 standard deviations
