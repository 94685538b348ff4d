"""The fast way from pixels to planes, against torch's own arithmetic."""

import pytest
import torch

import shardpipe as sp

C = torch.tensor([125.3, -0.1, 7e-3])


def images(*shape):
    return torch.randint(256, (*shape, 3), generator=torch.Generator().manual_seed(0)).byte()


def bits(tensor):
    return tensor.contiguous().view(torch.int32)


@pytest.mark.parametrize("shape", [(600, 32, 32), (3, 301, 299), (1001, 7, 13), (2, 250, 203)])
@pytest.mark.parametrize(
    ("fn", "constant"),
    [
        (lambda x, c: (x - c) / c, C),
        (lambda x, c: (x / 255 - c) * c, C),
        (lambda x, c: (x.float() + 3 - c) * 0.1, C),
        (lambda x, c: x - c + 0.3, C),
        (lambda x, c: x.float(), C),
        (lambda x, c: (x - c) / c, torch.tensor([3e38, 0, 1e-44])),
        (lambda x, c: (x + 0.5) * c, torch.tensor([1e-36, 1e-40, torch.inf])),
    ],
)
def test_arithmetic_by_channel_is_the_same_bit_for_bit(shape, fn, constant):
    x = images(*shape)
    pipe = sp.from_arrays(x).broadcast_map(fn, ..., constant, dims="h w c, c -> c h w")
    (batch,) = pipe.batch(len(x)).collate()
    assert batch.is_contiguous()
    assert torch.equal(bits(batch), bits(fn(x, constant).movedim(-1, 1)))


@pytest.mark.parametrize("shape", [(600, 32, 32), (3, 301, 299), (2, 5, 101, 103)])
def test_channels_come_first(shape):
    x = images(*shape)
    source, wanted = sp.from_arrays(x), x.movedim(-1, 1)
    for pipe in (
        source.rearrange("... c -> c ..."),
        source.broadcast_map(lambda x: x.clone(), ..., dims="... c -> c ..."),
    ):
        (batch,) = pipe.batch(len(x)).collate()
        assert batch.is_contiguous() and torch.equal(batch, wanted)
