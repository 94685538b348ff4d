"""Resizes against Pillow, and boxes against the distributions that torchvision describes."""

import numpy as np
import pytest
import torch
from PIL import Image

import shardpipe as sp
from shardpipe.testing import check_transform
from shardpipe.vision import (
    CenterCrop,
    ColorJitter,
    Normalize,
    RandomCrop,
    RandomErasing,
    RandomHorizontalFlip,
    RandomResizedCrop,
    Resize,
)


def noise(*shape, dtype=np.uint8):
    return np.random.default_rng(shape).integers(0, 256, shape).astype(dtype)


def once(transform, *columns):
    names = list(range(len(columns)))
    row = sp.from_sequence([columns]).apply(transform, input_col=names)[0]
    return [own.numpy() for own in row] if columns[1:] else row[0].numpy()


def places(height, width):
    """Each pixel holds its own row and column, counted from 1."""
    return np.stack(np.mgrid[1 : height + 1, 1 : width + 1], -1).astype(np.int32)


def many(transform, image, count=2000):
    stack = torch.from_numpy(image).expand(count, *image.shape)
    return sp.from_arrays(stack).apply(transform).batch(count).collate()[0].numpy()


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("size", [(20, 31), (99, 140), (7, 61), (45, 3)])
@pytest.mark.parametrize(("name", "levels"), [("bilinear", 1), ("bicubic", 0), ("nearest", 0)])
def test_a_resize_is_within_a_level_of_pillows(channels, size, name, levels):
    image = noise(45, 60, channels)
    wanted = Image.fromarray(image.squeeze()).resize(size[::-1], Image.Resampling[name.upper()])
    found = once(Resize(size, name), image).astype(int)
    assert np.abs(found - np.atleast_3d(wanted)).max() <= levels


@pytest.mark.parametrize(
    ("transform", "shape", "size"),
    [
        (Resize(20), (30, 50), (20, 33)),
        (Resize([20]), (50, 30), (33, 20)),
        (Resize(20, max_size=25), (30, 50), (15, 25)),
        (Resize(20, Image.Resampling.BICUBIC, 21), (1, 90), (1, 21)),
    ],
)
def test_one_number_is_the_shorter_side(transform, shape, size):
    assert once(transform, noise(*shape, 3)).shape == (*size, 3)


def test_every_layout_and_type_gives_the_same_picture():
    image, transform = noise(30, 40, 3), RandomResizedCrop((12, 16))
    wanted = once(transform, image)
    assert np.array_equal(once(transform, Image.fromarray(image)), wanted)
    assert np.array_equal(once(transform, image[..., 0]), wanted[..., 0])
    assert np.array_equal(once(transform, image.transpose(2, 0, 1)), wanted.transpose(2, 0, 1))
    assert np.array_equal(once(transform, np.stack([image] * 5)), np.stack([wanted] * 5))
    for dtype in np.uint16, np.float16, np.float32:
        found = once(transform, image.astype(dtype))
        assert found.dtype == dtype and np.abs(found.astype(float) - wanted).max() < 1.2


def test_a_centre_crop_rounds_and_pads_as_torchvision():
    assert once(CenterCrop((2, 3)), places(7, 10))[0, 0].tolist() == [3, 5]
    padded = once(CenterCrop((8, 5)), places(5, 6))
    assert padded[:, 0, 0].tolist() == [0, 1, 2, 3, 4, 5, 0, 0] and padded[1, 0, 1] == 1


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric"])
def test_a_random_crop_is_any_window_of_the_padded_image_equally_often(mode):
    image = places(6, 7)
    padded = np.pad(image, [(2, 1), (1, 3), (0, 0)], mode)
    windows = np.lib.stride_tricks.sliding_window_view(padded, (6, 8, 2)).reshape(-1, 6, 8, 2)
    crops = many(RandomCrop((6, 8), (1, 2, 3, 1), padding_mode=mode), image)
    counts = (crops[:, None] == windows).all((2, 3, 4)).sum(0)
    assert counts.sum() == 2000 and len(counts) == 16 and 85 < counts.min() <= counts.max() < 165


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric"])
@pytest.mark.parametrize("shape", [(5, 7), (5, 7, 3), (3, 5, 7), (2, 5, 7, 3)])
def test_a_stack_is_cropped_as_its_images_are(mode, shape):
    crop = RandomCrop((4, 20), (1, 9), True, 3, mode, mask_fill=8)
    stack, seeds = torch.from_numpy(noise(50, *shape)), np.arange(50)
    apart = crop(list(stack), list(stack), seeds=seeds)
    torch.testing.assert_close(crop(stack, stack, seeds=seeds), apart, rtol=0, atol=0)


def test_a_small_image_is_padded_only_on_request():
    with pytest.raises(ValueError, match=r"height 5 and width 9 is smaller.*pad_if_needed"):
        once(RandomCrop(8), places(5, 9))
    crops = many(RandomCrop(8, pad_if_needed=True), places(5, 9), 200)
    assert set((crops[:, :, 0, 0] == 1).argmax(1)) == {0, 1, 2, 3}
    fills = RandomCrop(7, 1, fill=(1, 2, 3), mask_fill=255)
    image, mask = once(fills, noise(5, 5, 3), np.zeros((5, 5), np.uint8))
    assert image[0, 0].tolist() == [1, 2, 3] and (mask[0, 0], mask[1, 1]) == (255, 0)


def test_resized_crops_have_uniform_areas_and_log_uniform_ratios():
    crops = many(RandomResizedCrop(48, (0.1, 0.4), (0.5, 2)), places(48, 48))
    corners, sides = crops[:, 0, 0] - 1, crops[:, -1, -1] - crops[:, 0, 0] + 1
    areas, ratios = sides.prod(1) / 48**2, np.log2(sides[:, 1] / sides[:, 0])
    shares = (corners + 0.5) / (49 - sides)
    for values in (areas - 0.1) / 0.3, (ratios + 1) / 2, *shares.T:
        assert np.abs(np.sort(values) - np.linspace(0, 1, 2000)).max() < 0.08
    # No box fits, so it takes the middle, at the nearest ratio that is allowed.
    wide = once(RandomResizedCrop((3, 4), (1, 1)), places(3, 40))
    assert wide[0, :, 1].tolist() == [19, 20, 21, 22]


@pytest.mark.parametrize("shape", [(6, 9, 3), (90, 70, 3), (80, 80, 4), (2, 60, 70, 1)])
def test_flips_come_at_their_rate(shape):
    images = many(RandomHorizontalFlip(0.3), image := noise(*shape), 300).reshape(300, -1)
    flipped, kept = ((images == own.ravel()).all(1) for own in (image[..., ::-1, :], image))
    assert (flipped ^ kept).all() and 60 < flipped.sum() < 120


@pytest.mark.parametrize("frames", [(), (6,)])
def test_masks_keep_their_ids_and_their_place(frames):
    mask = np.broadcast_to(
        (places(8, 8).sum(-1) % 2 * 200).repeat(9, 0).repeat(9, 1), (*frames, 72, 72)
    )
    row = {"image": np.stack([mask] * 3, -1).astype(np.uint8), "mask": mask.astype(np.uint8)}
    row["depth"] = (mask[..., None] * 300).astype(np.uint16)
    colour = ColorJitter(0.1), RandomErasing(scale=(0.01, 0.02)), Normalize([0], [1])
    transforms = RandomResizedCrop(50), RandomHorizontalFlip(), *colour
    for made in sp.from_sequence([row] * 12).apply(*transforms, input_col=list(row)):
        image, mask, depth = (own.numpy() for own in made.values())
        assert set(np.unique(mask)) == {0, 200} and depth.dtype == np.uint16
        assert np.array_equal(depth[..., 0], mask.astype(int) * 300)
        assert ((image[..., 0, :, :] > 0.4) == (mask > 0)).mean() > 0.93


def test_several_columns_may_be_pictures():
    image = noise(20, 20, 3)
    assert np.array_equal(*once(RandomResizedCrop(9, images=2), image, image))
    with pytest.raises(ValueError, match=r"one height and width, got \(20, 20\) and \(9, 20\)"):
        once(CenterCrop(4), image, image[:9])


@pytest.mark.parametrize(
    "transform",
    [
        Resize(9),
        CenterCrop(9),
        RandomCrop(9, 2),
        RandomResizedCrop(9),
        RandomHorizontalFlip(),
        ColorJitter(0.4, 0.4, 0.4, 0.1),
        RandomErasing(value="random"),
        Normalize([0.5] * 3, [0.2] * 3, dtype=torch.bfloat16),
    ],
    ids=repr,
)
def test_conformance(transform):
    check_transform(transform, list(torch.from_numpy(noise(5, 12, 14, 3))))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Resize(0), r"Resize\(size\) must be at least 1"),
        (lambda: Resize((1, 2, 3)), "1 or 2 numbers"),
        (lambda: Resize((4, 4), max_size=9), "max_size"),
        (lambda: Resize(4, "lanczos"), "interpolation"),
        (lambda: RandomResizedCrop(4, (1, 0.5)), "least, most"),
        (lambda: RandomCrop(4, padding_mode="wrap"), "padding_mode"),
        (lambda: RandomHorizontalFlip(2), "from 0 to 1"),
        (lambda: ColorJitter(hue=0.6), "hue"),
        (lambda: Normalize([0], [0]), "std"),
        (lambda: once(Normalize([0] * 3, [1] * 3), noise(9, 9, 1)), "1 channels, and mean has 3"),
        (lambda: once(Resize(4), b"\xff\xd8"), r"decode\(\) it"),
        (lambda: once(Resize(4), noise(9)), "h w c image"),
        (lambda: sp.from_sequence([{"x": 1}]).apply(Resize(4))[0], "input_col="),
        (lambda: sp.arange(4).batch(2).apply(Resize(4)), "after collate"),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises((ValueError, TypeError), match=message):
        build()
