import gzip
import io
import os
import pickle
import struct
import tarfile
import threading
import zipfile
import zlib

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from torch.testing import assert_close
from torch.utils.data import DataLoader

import shardpipe as sp
from shardpipe.execution.cores import default_threads
from shardpipe.media import decoders as media


def picture(seed=0, size=(48, 32)):
    coarse = np.random.default_rng(seed).integers(0, 256, (3, 3, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def encoded(image, kind="JPEG", **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def saved(save, *args, **kwargs):
    save(buffer := io.BytesIO(), *args, **kwargs)
    return buffer.getvalue()


def pillow(data, mode="RGB"):
    return torch.from_numpy(np.atleast_3d(np.array(Image.open(io.BytesIO(data)).convert(mode))))


def decode(data, name="jpg", mode="RGB"):
    return sp.from_sequence([{name: data}]).decode(mode)[0][name]


def columns(**values):
    return sp.from_arrays(**{name: np.array(own, object) for name, own in values.items()})


JPEGS = [encoded(picture(i)) for i in range(12)]


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "L"])
@pytest.mark.parametrize(
    ("stored", "kind"),
    [
        *[(stored, "JPEG") for stored in ("RGB", "L", "CMYK")],
        *[(stored, "PNG") for stored in ("RGB", "RGBA", "LA", "P", "1")],
        *[("RGB", kind) for kind in ("WEBP", "GIF", "BMP", "TIFF", "PPM")],
    ],
)
def test_images_decode_as_pillow_has_them_whatever_their_name(stored, kind, mode):
    data = encoded(picture().convert(stored), kind)
    # A JPEG's own grey is taken before its colours are clipped.
    tolerance = 8 if (kind, mode) == ("JPEG", "L") else 0
    for name in "jpg", "seg.PNG":
        assert_close(decode(data, name, mode), pillow(data, mode), atol=tolerance, rtol=0)


def test_sixteen_bits_are_scaled_or_kept():
    depth = np.array([[0, 256, 32768, 65535]], np.uint16)
    for kind in "PNG", "PPM", "TIFF":
        data = encoded(Image.fromarray(depth), kind)
        assert decode(data, "png")[0, :, 1].tolist() == [0, 1, 128, 255]
        assert decode(data, "png", None)[..., 0].tolist() == depth.tolist()
    with pytest.raises(ValueError, match="mode=None"):
        decode(encoded(Image.fromarray(depth.astype(np.float32)), "TIFF"))


def test_no_mode_keeps_channels_and_a_masks_classes():
    mask = picture().quantize(5)
    data = encoded(mask, "PNG", transparency=bytes([0, 9, 255]))
    assert decode(data, mode=None)[..., 0].tolist() == np.array(mask).tolist()
    assert decode(data).shape == (32, 48, 3)
    assert decode(encoded(picture().convert("L")), mode=None).shape == (32, 48, 1)


def test_stray_bytes_in_a_jpeg_are_harmless():
    assert_close(
        decode(JPEGS[0][:-2] + bytes(40) + JPEGS[0][-2:]), decode(JPEGS[0]), atol=1, rtol=0
    )


@pytest.mark.parametrize(
    "bad",
    [
        JPEGS[0][:-100],
        JPEGS[0][:-100] + b"\xff\xd9",
        JPEGS[0][:50],
        encoded(picture().convert("CMYK"))[:-100],
        encoded(picture(), "PNG")[:-100],
        b"",
        b"<html>404</html>",
    ],
    ids=range(7),
)
def test_a_damaged_image_raises_after_the_rows_before_it(bad):
    rows = iter(columns(jpg=[*JPEGS[:9], bad, *JPEGS]).decode(threads=2))
    assert_close([next(rows)["jpg"] for _ in range(9)], [decode(data) for data in JPEGS[:9]])
    with pytest.raises(ValueError, match=r"(?s)damaged.*decoding 'jpg'.*in decode.*row 9"):
        next(rows)


def test_bombs_are_refused(monkeypatch):
    at = JPEGS[0].index(b"\xff\xc0") + 5
    jpeg = JPEGS[0][:at] + struct.pack(">2H", 60000, 60000) + JPEGS[0][at + 4 :]
    png = encoded(picture(), "PNG")
    header = b"IHDR" + struct.pack(">2I", 60000, 60000) + png[24:29]
    for data in jpeg, png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]:
        with pytest.raises(ValueError, match="MAX_IMAGE_PIXELS"):
            decode(data)
    monkeypatch.setattr(media, "MOST_UNPACKED", 1000)
    zeros = np.zeros(1001, np.uint8)
    for name, data in ("txt.gz", gzip.compress(zeros)), ("npz", saved(np.savez_compressed, zeros)):
        with pytest.raises(ValueError, match="more than 1000 bytes"):
            decode(data, name)


def test_other_types_by_extension():
    array = np.arange(6, dtype=">i2").reshape(2, 3)
    kept = {"pkl": pickle.dumps(1), "bin.gz": b"x", "hash": JPEGS[0], "__key__": "a.jpg", "n": 1}
    row = {
        "cls": b"7\n",
        "txt": "\ufeffé".encode(),
        "a.json.gz": gzip.compress(b'{"n": [18446744073709551616]}'),
        "mp": msgspec.msgpack.encode({"a": 1}),
        "npy": saved(np.save, array),
        "npz": saved(np.savez, a=array),
    }
    result = sp.from_sequence([row | kept]).decode()[0]
    tensor = torch.arange(6, dtype=torch.int16).view(2, 3)
    assert_close([result.pop("npy"), result.pop("npz")], [tensor, {"a": tensor}])
    assert result == {"cls": 7, "txt": "é", "a.json.gz": {"n": [2**64]}, "mp": {"a": 1}} | kept


@pytest.mark.parametrize("data", [saved(np.save, np.array([{}])), pickle.dumps([1])])
def test_nothing_is_unpickled(data):
    with pytest.raises(ValueError, match=r"Object arrays|not a NumPy file"):
        decode(data, "npy")


def test_paths_and_structs_name_the_type():
    image, sound = decode(JPEGS[0]), {"bytes": b"RIFF", "path": "a.wav"}
    files = columns(path=["a.JPEG", "b.txt", "c.bin"], data=[JPEGS[0], b"x", b"y"])
    for source in files, sp.from_sequence(list(files)):
        first, *others = (row["data"] for row in source.decode())
        assert first.equal(image) and others == ["x", b"y"]
    row = {"a": {"bytes": JPEGS[0], "path": None}, "image/encoded": [JPEGS[0]], "b": sound}
    result = sp.from_sequence([row]).decode()[0]
    assert result.pop("b") == sound
    assert_close(result, {"a": image, "image/encoded": [image]})
    with pytest.raises(ValueError, match=r"only the path 'a\.png'"):
        decode({"bytes": None, "path": "a.png"})


def test_images_in_files_archives_and_tables(tmp_path):
    expected = [decode(data) for data in JPEGS[:3]]
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        for i, data in enumerate(JPEGS[:3]):
            (tmp_path / f"{i}.jpg").write_bytes(data)
            tar.add(tmp_path / f"{i}.jpg", f"{i}.jpg")
    structs = [None, *({"bytes": data, "path": "a.png"} for data in JPEGS[:3])]
    pq.write_table(pa.table({"x": structs, "image": [None, *JPEGS[:3]]}), tmp_path / "a.parquet")
    for pattern, name in [("*.jpg", "data"), ("*.tar", "jpg"), ("*t", "x"), ("*t", "image")]:
        images = [row[name] for row in sp.read(tmp_path / pattern).decode()]
        assert_close(images, [None] * (pattern == "*t") + expected)


def test_batches_are_the_same_however_they_are_made():
    labels = torch.arange(12, dtype=torch.int8)
    source = sp.from_arrays(jpg=np.array(JPEGS, object), y=labels)
    expected = [
        {"jpg": torch.stack([decode(data) for data in JPEGS[i : i + 4]]), "y": labels[i : i + 4]}
        for i in (0, 4, 8)
    ]
    pipe = source.decode(threads=3).batch(4).collate()
    begun = iter(pipe)
    next(begun)  # its threads are alive at the forks below
    for batches in (
        pipe,
        source.decode(threads=0).batch(4).collate(),
        source.batch(4).decode().collate(),
        pipe.prefetch(threads=2),
        pipe.prefetch(processes=1),
        DataLoader(pipe, None, num_workers=2, multiprocessing_context="fork"),
    ):
        assert_close(list(batches), expected)
    begun.close()


@pytest.mark.parametrize("size", [(40, 24), (120, 72)])
def test_every_image_of_a_batch_has_pillows_pixels(size):
    usual = [encoded(picture(i, size)) for i in range(9)]
    for odd in (
        encoded(picture(size=size), quality=30, subsampling=0),
        encoded(picture(size=size), progressive=True),
        encoded(picture(size=size[::-1])),
        encoded(picture(size=size).convert("L")),
        encoded(picture(size=size).convert("CMYK")),
        encoded(picture(size=size), "PNG"),
        usual[0][:-2] + bytes(40) + usual[0][-2:],
    ):
        files = [usual[0], odd, *usual]
        rows = columns(jpg=files).decode(threads=2).batch(len(files))[0]
        assert_close([row["jpg"] for row in rows], list(map(pillow, files)), atol=0, rtol=0)


def test_a_view_that_is_kept_is_never_overwritten():
    batches = columns(jpg=JPEGS * 200).shuffle().decode().batch(12).collate()
    kept = [(b["jpg"][0, 0].numpy(), b["jpg"][0, 0].tolist()) for b in batches]
    assert all(view.tolist() == copy for view, copy in kept)


def test_images_of_many_sizes_can_be_padded():
    jpegs = [encoded(picture(size=size)) for size in ((8, 16), (24, 8))]
    batch = columns(jpg=jpegs).decode().batch(2).collate(ragged="pad")[0]["jpg"]
    assert batch.shape == (2, 16, 24, 3)
    assert batch[1, :8].equal(decode(jpegs[1])) and not batch[1, 8:].any()


def test_only_decoding_leaves_the_callers_thread_and_no_thread_stays():
    before, callers = set(threading.enumerate()), set()

    def note(row):
        callers.add(threading.current_thread())
        return row

    batches = iter(columns(jpg=JPEGS).map(note).decode(threads=2).map(note).batch(4))
    next(batches)
    assert len(set(threading.enumerate()) - before) == 2  # the other watches for stalls
    batches.close()
    assert set(threading.enumerate()) <= before and callers == {threading.current_thread()}


def test_ranks_and_workers_share_the_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(12), raising=False)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    pipe = sp.arange(2).map(lambda _: default_threads())
    assert list(pipe) == [6, 6]
    assert list(DataLoader(pipe, None, num_workers=2, multiprocessing_context="fork")) == [3, 3]
    assert list(pipe.prefetch(processes=1, start_method="fork")) == [1, 1]


@pytest.mark.parametrize("options", [{"mode": "pil"}, {"threads": -1}, {"threads": 1.5}])
def test_bad_options_fail_at_once(options):
    with pytest.raises((TypeError, ValueError), match=r"decode\("):
        sp.arange(1).decode(**options)


def test_zeros_in_place_of_a_part_of_a_png_are_noticed():
    data = encoded(picture(size=(200, 200)), "PNG")
    assert_close(decode(data + b"trailer"), pillow(data))
    for at in [*range(100, len(data) - 300, 997), len(data) - 12]:
        for spoilt in data[:at].ljust(len(data), b"\0"), data[:at] + bytes(8) + data[at + 8 :]:
            with pytest.raises(ValueError, match="truncated or damaged"):
                decode(spoilt)


def deep(channels):
    return np.random.default_rng(0).integers(0, 2**16, (3, 5, channels), np.uint16)


def deep_png(pixels):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    height, width, channels = pixels.shape
    head = struct.pack(">IIBBBBB", width, height, 16, [0, 4, 2, 6][channels - 1], 0, 0, 0)
    lines = zlib.compress(b"".join(b"\0" + line.astype(">u2").tobytes() for line in pixels))
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, [b"IHDR" + head, b"IDAT" + lines, b"IEND"]))


def deep_tiff(pixels, order="<", deflate=False, more=()):
    height, width, channels = pixels.shape
    strip = (zlib.compress if deflate else bytes)(pixels.astype(f"{order}u2").tobytes())
    tags = {256: width, 257: height, 258: 16, 259: 8 if deflate else 1, 262: 2, 273: 8}
    tags |= {277: channels, 278: height, 279: len(strip), **dict(more)}
    entries = [struct.pack(f"{order}HHIHH", tag, 3, 1, tags[tag], 0) for tag in sorted(tags)]
    head = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(strip))
    return head + strip + struct.pack(f"{order}H", len(tags)) + b"".join(entries) + bytes(4)


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_16_bit_samples_are_exact_without_a_mode(channels):
    pixels = deep(channels)
    files = [deep_png(pixels)]
    kinds = {3: [{}, {274: 6}], 4: [{338: 1}, {338: 2}, {262: 5}]}.get(channels, [])
    files += [deep_tiff(pixels, o, z, tags) for o in "<>" for z in (0, 1) for tags in kinds]
    if channels == 3:
        files.append(b"P6 5 3 65535 " + pixels.astype(">u2").tobytes())
        assert decode(files[0]).tolist() == decode(files[1]).tolist() == (pixels >> 8).tolist()
    for data in files:
        assert_close(decode(data, mode=None), torch.from_numpy(pixels))


def test_depth_that_pillow_cannot_give_is_refused():
    jp2, avif = (bytearray(encoded(picture(), kind)) for kind in ("JPEG2000", "AVIF"))
    assert decode(bytes(jp2), mode=None).shape == decode(bytes(avif), mode=None).shape
    jp2[jp2.index(b"\xff\x4f\xff\x51") + 42] = 15
    avif[avif.index(b"av1C") + 6] |= 0x40
    depths = avif.index(b"pixi") + 9
    avif[depths : depths + 3] = 10, 10, 10
    with pytest.raises(ValueError, match="bits of this AVIF"):
        decode(bytes(avif), mode=None)
    planes = deep_tiff(deep(3), more={284: 2})
    for data, mode in (bytes(jp2), None), (b"P3 1 1 999 1 2 3", None), (planes, "RGB"):
        with pytest.raises(ValueError, match="cannot read all the bits"):
            decode(data, mode=mode)
    with pytest.raises(ValueError, match="a kind that Pillow lacks"):
        decode(deep_tiff(deep(2), more={262: 1, 338: 2}), mode=None)


@pytest.mark.parametrize(
    ("kind", "stored", "options"),
    [
        *((kind, "RGB", {}) for kind in ("JPEG", "PNG", "WEBP", "AVIF", "TIFF")),
        *(("TIFF", stored, {"compression": "tiff_lzw"}) for stored in ("RGB", "P", "YCbCr")),
        ("TIFF", "L", {}),
    ],
)
def test_orientation_is_never_applied(kind, stored, options):
    image, exif = picture().convert(stored), Image.Exif()
    plain = decode(encoded(image, kind, **options))
    for exif[274] in range(1, 9):
        assert_close(decode(encoded(image, kind, exif=exif.tobytes(), **options)), plain)


def test_an_npz_member_with_a_huge_header_is_refused_unread():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("a.npy", b"\x93NUMPY\x02\x00" + struct.pack("<I", 2**30) + b" " * 99)
    with pytest.raises(ValueError, match="limit is 10000"):
        sp.from_sequence([{"npz": file.getvalue()}]).decode()[0]
