"""Decoding's options, and the pass that fuses decoding with the transforms after it."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image, ImageOps
from torch.testing import assert_close

import shardpipe as sp
from shardpipe.vision import (
    CenterCrop,
    Normalize,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    Resize,
)


def picture(size=(90, 75)):
    return Image.fromarray(np.random.default_rng(size).integers(0, 256, (*size[::-1], 3), np.uint8))


def encoded(image, kind="JPEG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def pixels(image):
    return torch.from_numpy(np.array(image))


def rows_of(files):
    return sp.from_sequence([{"jpg": data, "cls": b"%d" % i} for i, data in enumerate(files)])


def tables_of(files):
    """Rows by column, as readers give them."""
    return rows_of(files).map_columns(lambda table: table)


def same(found, wanted):
    assert_close(list(found), list(wanted), atol=0, rtol=0)


PLAIN = encoded(picture())
ODD = [
    *(encoded(picture((90 + n, 75 + n)), subsampling=n % 3, quality=90) for n in range(6)),
    encoded(picture(), progressive=True),
    encoded(picture(), restart_marker_rows=1),
    encoded(picture(), "MPO", save_all=True, append_images=[picture((20, 20))]),
    *(encoded(picture().convert(mode)) for mode in ("L", "CMYK")),
    encoded(picture().convert("P"), "PNG"),
    PLAIN + b"trailing",
    PLAIN[:-2] + bytes(40) + PLAIN[-2:],
    PLAIN[:2] + b"\xff\xff" + PLAIN[2:],
]
TRAIN = RandomResizedCrop(32), RandomHorizontalFlip(), Normalize([0.5] * 3, [0.25] * 3)


def test_odd_files_decode_as_in_pillow():
    wanted = [pixels(Image.open(io.BytesIO(data)).convert("RGB")) for data in ODD]
    same((row["jpg"] for row in tables_of(ODD).decode()), wanted)


@pytest.mark.parametrize("min_size", [None, 18])
@pytest.mark.parametrize(
    "transforms",
    [
        TRAIN,
        (RandomHorizontalFlip(), RandomCrop(16, 9, padding_mode="reflect")),
        (RandomCrop(16, 9, padding_mode="reflect"), RandomHorizontalFlip()),
        (Resize(20), CenterCrop(16), Normalize([0.5], [0.25], dtype=torch.bfloat16)),
        (Resize(20), RandomHorizontalFlip()),
    ],
)
def test_fusing_changes_no_value(transforms, min_size):
    decoded = tables_of(ODD * 4).decode(min_size=min_size)
    apart = decoded
    for transform in transforms:
        apart = apart.map(lambda row: row).apply(transform, input_col="jpg")
    same(decoded.apply(*transforms, input_col="jpg"), wanted := list(apart))
    same(rows_of(ODD * 4).decode(min_size=min_size).apply(*transforms, input_col="jpg"), wanted)


def test_no_row_below_a_crop_is_decoded(monkeypatch):
    import simplejpeg

    heights, decode = [], simplejpeg.decode_jpeg

    def watched(data, *args, **options):
        heights.append(simplejpeg.decode_jpeg_header(data)[0])
        return decode(data, *args, **options)

    monkeypatch.setattr(simplejpeg, "decode_jpeg", watched)
    list(sp.from_sequence([PLAIN] * 3).decode().apply(CenterCrop(15)))
    assert heights == [49] * 3


@pytest.mark.parametrize("streamed", [False, True])
def test_batches_are_the_same_on_any_ranks_and_workers_and_after_a_resume(streamed):
    def build(rank=0, world_size=1):
        rows = tables_of(ODD * 2).shuffle()
        rows = rows.filter(bool) if streamed else rows
        rows = rows.sharding_filter(rank=rank, world_size=world_size, uneven="allow").decode()
        return rows.apply(*TRAIN, input_col="jpg")

    wanted = list(pipe := build())
    assert not torch.equal(wanted[0]["jpg"], next(iter(pipe))["jpg"])
    same(build(1, 3), wanted[1::3])
    same(build().prefetch(processes=2), wanted)
    same(build().batch(7).collate()[1:2], sp.from_sequence(wanted[7:14]).batch(7).collate())
    rows = iter(pipe := build())
    head = [next(rows) for _ in range(11)]
    (resumed := build()).load_state_dict(pipe.state_dict())
    same([*head, *resumed], wanted)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (PLAIN[:-99], r"(?s)truncated.* in decode\("),
        (PLAIN[:900] + PLAIN[-2:], r"(?s)truncated.* in decode\("),
        (b"", r"(?s)not an image.* in decode\("),
        (PLAIN.replace(b"\x08\0\x4b\0\x5a", b"\x08\xf0\0\xf0\0"), r"(?s)bomb.* in decode\("),
        (encoded(picture((9, 9))), r"(?s)smaller than the crop.* in apply\(RandomCrop"),
    ],
    ids=range(5),
)
def test_a_bad_image_is_blamed_on_its_row_and_stage(bad, message):
    pipe = tables_of([PLAIN] * 20 + [bad] + [PLAIN] * 5).decode()
    pipe, rows = pipe.apply(RandomCrop(10), *TRAIN, input_col="jpg"), []
    with pytest.raises(ValueError, match=f"{message}.*row 20"):
        rows.extend(pipe)
    assert len(rows) == 20
    batches = pipe.batch(13).collate().skip_errors(1)
    assert torch.cat([batch["cls"] for batch in batches]).tolist() == [*range(20), *range(21, 26)]


def test_views_of_one_image_have_their_own_draws():
    pipe = tables_of([PLAIN]).decode()
    for view in "ab":
        pipe = pipe.apply(*TRAIN, input_col="jpg", output_col=view)
    assert pipe[0]["jpg"].shape == (75, 90, 3) and not torch.equal(pipe[0]["a"], pipe[0]["b"])


def test_columns_have_their_own_modes_and_the_rest_stay_bytes():
    mask, depth = picture().quantize(7), np.arange(6750, dtype=np.uint16).reshape(75, 90) * 9
    row = {"photo": PLAIN, "m.png": encoded(mask, "PNG"), "cls": b"1", "jpg": PLAIN}
    rows = sp.from_sequence([row | {"d.png": encoded(Image.fromarray(depth), "PNG")}] * 2)
    decoded = rows.decode(columns={"photo": "RGB", "m.png": None, "d.png": None})
    made = decoded.apply(CenterCrop((75, 90)), input_col=["photo", "m.png", "d.png"])[0]
    assert (made["photo"].shape, made["cls"], made["jpg"]) == ((75, 90, 3), b"1", PLAIN)
    same([made["m.png"][..., 0], made["d.png"][..., 0]], [pixels(mask), pixels(depth)])
    made = rows.batch(2).decode("L", columns=["jpg", "cls"], layout="chw")[0][1]
    assert (made["jpg"].shape, made["cls"], made["photo"]) == ((1, 75, 90), 1, PLAIN)
    with pytest.raises(KeyError, match="no column 'png'"):
        rows.decode(columns=["png"])[0]
    for options in (
        {"layout": "nchw"},
        {"columns": {"jpg": "BGR"}},
        {"min_size": 0},
        {"columns": []},
    ):
        with pytest.raises(ValueError, match=r"decode\("):
            rows.decode(**options)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_orientation_follows_the_option_or_the_datas_own_library(kind, tmp_path):
    files, exif = [], Image.Exif()
    for exif[274] in range(10):
        files.append(encoded(picture(), kind, exif=exif.tobytes()))
    files = files[1:9] if kind == "TIFF" else files
    upright = [pixels(ImageOps.exif_transpose(Image.open(io.BytesIO(data)))) for data in files]
    stored = [row["jpg"] for row in rows_of(files).decode()]
    same((row["jpg"] for row in tables_of(files).decode(orient=True)), upright)
    structs = [{"bytes": data, "path": None} for data in files]
    pq.write_table(pa.table({"image": structs}), tmp_path / "a.parquet")
    for orient, wanted in (None, upright), (False, stored):
        decoded = sp.read(tmp_path / "a.parquet").decode(orient=orient)
        same((row["image"] for row in decoded), wanted)
        cropped = (row["image"] for row in decoded.apply(CenterCrop(9), input_col="image"))
        same(cropped, sp.from_sequence(wanted).apply(CenterCrop(9)))


@pytest.mark.parametrize(("least", "shrink"), [(101, 1), (100, 2), (50, 4), (25, 8), (1, 8)])
def test_min_size_halves_a_jpeg_while_both_sides_stay_as_large(least, shrink):
    wanted = Image.open(io.BytesIO(data := encoded(picture((333, 200)))))
    wanted.draft("RGB", (333 // shrink, 200 // shrink))
    assert wanted.height == 200 // shrink
    made = tables_of([data] * 5).decode(min_size=least)
    assert_close([row["jpg"] for row in made], [pixels(wanted)] * 5, atol=1, rtol=0)


def test_shrunk_images_are_cached_and_augmented_anew(tmp_path):
    def shrunk(size):
        return tables_of(ODD).decode().apply(Resize(size), input_col="jpg")

    for size in 40, 41:  # a transform's arguments are part of a cache's name
        pipe = shrunk(size).cache(tmp_path, "v1").shuffle().apply(*TRAIN, input_col="jpg")
        wanted = shrunk(size).shuffle().apply(*TRAIN, input_col="jpg")
        same([*pipe, *pipe], [*wanted, *wanted])


def test_a_tar_gets_jpeg_and_png_by_the_columns_names(tmp_path):
    smooth = pixels(picture((3, 3)).resize((40, 30), Image.Resampling.BICUBIC))
    exact = {
        "png": pixels(picture()),
        "d.png": torch.arange(60000, 60006).view(2, 3, 1).to(torch.uint16),
    }
    rows = sp.from_sequence([{"jpg": smooth, "grey.jpg": smooth[..., :1], **exact}])
    (made,) = sp.read_tar(rows.write(tmp_path / "a.tar")).decode(None)
    same([made["png"], made["d.png"]], exact.values())
    assert_close([made["jpg"], made["grey.jpg"]], [smooth, smooth[..., :1]], atol=9, rtol=0)
    sizes = [
        len(sp.read_tar(rows.write(tmp_path / f"{q}.tar", quality=q))[0]["jpg"]) for q in (9, 99)
    ]
    assert sizes[0] < sizes[1]
    with pytest.raises(ValueError, match=r"shape \(3, 30, 40\) make no jpg"):
        sp.from_sequence([{"jpg": smooth.permute(2, 0, 1)}]).write(tmp_path / "b.tar")
