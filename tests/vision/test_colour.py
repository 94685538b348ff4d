"""Changes of colour, and the mixing of batches, against plain computations."""

import colorsys

import numpy as np
import pytest
import torch
from PIL import Image, ImageEnhance
from torch.testing import assert_close

import shardpipe as sp
from shardpipe.vision import (
    ByColumn,
    ColorJitter,
    CutMix,
    MixUp,
    Normalize,
    RandomChoice,
    RandomErasing,
    RandomHorizontalFlip,
)

MEAN, STD = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])


def noise(*shape):
    return torch.from_numpy(np.random.default_rng(shape).integers(0, 256, shape, np.uint8))


def run(images, *transforms):
    return torch.stack(list(sp.from_sequence(list(images)).apply(*transforms)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("shape", [(3, 9, 37, 3), (2, 4, 80, 90, 3)])
def test_normalising_gives_floats_with_the_channels_first(dtype, shape):
    images = noise(*shape)
    wanted = ((images / 255 - MEAN) / STD).movedim(-1, -3)
    for given in images, images / 255, (images.int() * 257).to(torch.uint16):
        made = run(given, Normalize(MEAN, STD, dtype=dtype))
        assert made.dtype == dtype and made.is_contiguous()
        assert_close(made.float(), wanted, atol=max(2 * torch.finfo(dtype).eps, 1e-6), rtol=0)


@pytest.mark.parametrize("name", ["brightness", "contrast", "saturation"])
@pytest.mark.parametrize("factor", [0.4, 1.7])
def test_blends_are_as_pillows(name, factor):
    (image,) = images = noise(1, 20, 30, 3)
    enhancer = getattr(ImageEnhance, name.replace("saturation", "color").title())
    wanted = np.array(enhancer(Image.fromarray(image.numpy())).enhance(factor))
    jitter = ColorJitter(**{name: (factor, factor)})
    assert_close(run(images, jitter)[0].numpy(), wanted, atol=1, rtol=0)
    assert_close(run(images / 255, jitter)[0].numpy() * 255, wanted.astype("f"), atol=2, rtol=0)


@pytest.mark.parametrize("turn", [-0.5, -0.1, 0.3])
def test_the_hue_turns(turn):
    images = noise(1, 9, 9, 3)
    images[0, 0, :2] = torch.tensor([[7, 7, 7], [0, 0, 0]])
    colours = (colorsys.rgb_to_hsv(*pixel) for pixel in images.view(-1, 3).tolist())
    wanted = torch.tensor([colorsys.hsv_to_rgb((h + turn) % 1, s, v) for h, s, v in colours])
    made = run(images, ColorJitter(hue=(turn, turn)))
    assert_close(made.view(-1, 3).float(), wanted, atol=0.51, rtol=0)


def test_bytes_and_floats_get_the_same_jitter():
    """Bytes on the CPU take a kernel, and all else takes the path of a device."""
    images, jitter = noise(30, 2, 9, 11, 3), ColorJitter(0.4, 0.4, 0.4, 0.1)
    errors = run(images, jitter) - run(images / 255, jitter) * 255
    assert errors.abs().max() < 6 and errors.abs().mean() < 2


def test_jitter_draws_its_factors_and_their_order():
    factors = run(torch.full((400, 5, 5, 3), 0.5), ColorJitter(0.4))[:, 0, 0, 0] * 2
    assert_close(factors.sort().values, torch.linspace(0.6, 1.4, 400), atol=0.06, rtol=0)
    images = noise(1, 6, 6, 3).expand(200, -1, -1, -1)
    _, counts = run(images, ColorJitter((2, 2), (0, 0))).unique(dim=0, return_counts=True)
    assert len(counts) == 2 and counts.min() > 75


def test_erasing_fills_one_box_in_some_images():
    made = run(torch.ones(400, 3, 30, 40), RandomErasing(0.7, value=(0, 2, 3)))
    boxes = made[:, 0] == 0
    assert torch.equal(made[:, 2], 1 + 2.0 * boxes)
    assert torch.equal(boxes, boxes.any(2, keepdim=True) & boxes.any(1, keepdim=True))
    shares = boxes[boxes.any((1, 2))].float().mean((1, 2))
    assert 245 < len(shares) < 315 and 0.015 < shares.min() < 0.04 and 0.3 < shares.max() < 0.36
    noisy = run(torch.full((40, 3, 30, 40), 9.0), RandomErasing(1, value="random"))
    assert abs(noisy[noisy != 9].std() - 1) < 0.03


@pytest.mark.parametrize("shape", [(12, 9, 37, 3), (6, 2, 10, 11, 1)])
def test_what_runs_on_a_device_gives_what_runs_on_each_image(shape):
    """Small images that lie in one tensor take the device's path on the CPU too."""
    images, jitter = noise(*shape), ColorJitter(0.4, 0.4, 0.4, 0.1)
    transforms = (
        RandomHorizontalFlip(),
        jitter,
        Normalize([0.4], [0.2]),
        RandomErasing(value="random"),
    )
    for given in images, images / 255:
        stacked = torch.stack(list(sp.from_arrays(given).apply(*transforms)))
        apart = sp.from_sequence([own.numpy() for own in given]).apply(*transforms)
        assert_close(stacked, torch.stack(list(apart)), atol=0, rtol=0)


def batches(images, size=4):
    return sp.from_arrays(x=images, y=torch.arange(len(images)) % size).batch(size).collate()


def test_only_bytes_cross_the_bus_and_the_rest_runs_there():
    transforms = (
        RandomHorizontalFlip(),
        ColorJitter(0.4, hue=0.1),
        Normalize(MEAN, STD),
        RandomErasing(),
    )
    mix = RandomChoice([MixUp(num_classes=4), CutMix(num_classes=4)])
    collated = batches(noise(8, 20, 20, 3))
    after = collated.to("meta").apply(*transforms, input_col="x").apply(mix, input_col=["x", "y"])
    before = collated.apply(*transforms, input_col="x").apply(mix, input_col=["x", "y"]).to("meta")
    assert "happens before apply(RandomHorizontalFlip" in before.explain()
    for batch in *after, *before:
        assert (batch["x"].is_meta, batch["x"].shape, batch["y"].shape) == (
            1,
            (4, 3, 20, 20),
            (4, 4),
        )


def test_after_collate_each_sample_has_its_own_draw():
    images = noise(1, 6, 6, 3).expand(70, -1, -1, -1)
    made = [
        batch["x"] for batch in batches(images, 32).apply(RandomHorizontalFlip(), input_col="x")
    ]
    assert [len(own) for own in made] == [32, 32, 6] and not torch.equal(made[0], made[1])
    assert 8 < (made[0] == images[0]).flatten(1).all(1).sum() < 24


@pytest.mark.parametrize("kind", [MixUp, CutMix])
@pytest.mark.parametrize("floats", [False, True])
def test_labels_give_each_images_share_of_the_pixels(kind, floats):
    images = (torch.arange(402) % 4 * 80).byte().view(-1, 1, 1, 1).expand(-1, 16, 20, 3)
    images = images.movedim(-1, 1).float() if floats else images
    pipe = batches(images).apply(kind(alpha=1, num_classes=4), input_col=["x", "y"])
    for batch in (made := list(pipe)):
        assert batch["x"].dtype == images.dtype and batch["x"].shape[1:] == images.shape[1:]
        assert_close(batch["y"].sum(1), torch.ones(len(batch["y"])))
        means = batch["x"].flatten(1).float().mean(1)
        assert_close(means, batch["y"] @ (torch.arange(4.0) * 80), atol=0.51, rtol=0)
        assert kind is MixUp or not (batch["x"] % 80).any()
    kept = torch.stack([batch["y"][1] for batch in made[:-1]])
    assert not kept[:, 2:].any() and len(kept[:, 1].unique()) > 30
    assert abs(kept[:, 1].mean() - (0.5 if kind is MixUp else 0.7)) < 0.08


def test_mixing_needs_batches_and_classes():
    rows = sp.from_arrays(x=noise(8, 6, 6, 3), y=torch.arange(8))
    with pytest.raises(ValueError, match="after collate"):
        rows.apply(MixUp(num_classes=8), input_col=["x", "y"])[0]
    with pytest.raises(ValueError, match="num_classes="):
        rows.batch(4).collate().apply(MixUp(), input_col=["x", "y"])[0]


def test_a_choice_follows_its_weights():
    dark, light = ColorJitter((0, 0)), ColorJitter((2, 2))
    made = run(torch.ones(200, 5, 5, 3).byte(), RandomChoice([dark, light], [1, 3]))
    assert 130 < (made[:, 0, 0, 0] == 2).sum() == 200 - (made[:, 0, 0, 0] == 0).sum() < 170


def test_a_column_chooses_each_rows_transform():
    scales = ByColumn({"dark": ColorJitter((0, 0)), "light": ColorJitter((2, 2))})
    rows = [
        {"x": torch.ones(5, 5 + i % 2, 3).byte(), "key": "light" if i % 3 else "dark"}
        for i in range(30)
    ]
    pipe = sp.from_sequence([*rows, rows[0] | {"key": "grey"}]).apply(
        scales, input_col=["x", "key"], output_col="x"
    )
    assert [int(row["x"].max()) for row in pipe[:30]] == [0, 2, 2] * 10
    with pytest.raises(KeyError, match="no transform has the key 'grey'"):
        pipe[30]
