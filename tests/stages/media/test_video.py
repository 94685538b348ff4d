"""`load_video`, against a decode from the beginning."""

import itertools
import pickle
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

import shardpipe as sp
from reference import assert_resumes
from webserver import serving

COUNT = 40
B_FRAMES = {"x264-params": "keyint=12:bframes=3:b-adapt=0:scenecut=0"}
OPEN_GOP = {"x264-params": f"{B_FRAMES['x264-params']}:open-gop=1:keyint=10"}
KINDS = {
    "h264.mp4": {},
    "h264.mkv": {"sound": True},
    "sound.mov": {"sound": True},
    "open.mp4": {"options": OPEN_GOP},
    "open.mkv": {"options": OPEN_GOP},
    "refresh.mkv": {"options": {"x264-params": "keyint=10:intra-refresh=1"}},
    "late.mkv": {"first": 90},
    "hevc.mkv": {"codec": "libx265", "options": {"x265-params": "keyint=10:log-level=none"}},
    "refresh.mp4": {"options": {"x264-params": "keyint=10:intra-refresh=1"}},
    "uneven.mp4": {"uneven": True},
    "uneven.mkv": {"uneven": True},
    "edited.mp4": {"first": -5},
    "fragments.mp4": {"muxer": {"movflags": "frag_keyframe+empty_moov"}},
    "deep.mp4": {"settings": {"pix_fmt": "yuv420p10le", "width": 62, "colorspace": 1}},
    "full.webm": {
        "codec": "libvpx",
        "options": {},
        "settings": {"colorspace": 1, "color_range": 2},
    },
    "hevc.mp4": {"codec": "libx265", "options": {"x265-params": "keyint=10:log-level=none"}},
    "vp9.webm": {"codec": "libvpx-vp9", "options": {"g": "12", "cpu-used": "8"}, "uneven": True},
    "vp9.mp4": {"codec": "libvpx-vp9", "options": {"g": "12", "cpu-used": "8"}},
    "vp8.webm": {"codec": "libvpx", "options": {"g": "12"}},
    "mpeg4.mp4": {"codec": "mpeg4", "options": {"g": "12", "bf": "2"}},
    "mpeg4.avi": {"codec": "mpeg4", "options": {"g": "12", "bf": "2"}},
    "h264.ts": {},
    "ffv1.mkv": {"codec": "ffv1", "options": {}},
}


def film(path, count=COUNT, codec="libx264", options=B_FRAMES, *, grain=0, turn=None, **more):
    rng = np.random.default_rng(0)
    scene = Image.fromarray(rng.integers(0, 256, (6, 8 + count // 4, 3), np.uint8))
    scene = np.asarray(scene.resize((64 + 2 * count, 48)))
    gaps = rng.integers(1, 5, count) if more.get("uneven") else np.ones(count, int)
    with av.open(str(path), "w", options=more.get("muxer", {})) as file:
        stream = file.add_stream(codec, rate=30, options=dict(options))
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.pix_fmt = 64, 48, "yuv420p"
        for name, value in more.get("settings", {}).items():
            setattr(encoder, name, value)
        if turn:
            stream.set_display_rotation(*turn)
        sound = more.get("sound") and file.add_stream("aac", rate=8000, layout="mono")
        for number, time in enumerate(gaps.cumsum() - gaps[0] + more.get("first", 0)):
            pixels = scene[:, 2 * number :][:, :64] ^ rng.integers(
                0, grain + 1, (48, 64, 1), np.uint8
            )
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts, frame.time_base = int(time), Fraction(1, 30)
            file.mux(stream.encode(frame))
            if sound:
                samples = av.AudioFrame.from_ndarray(np.zeros((1, 266), np.float32), "fltp", "mono")
                samples.sample_rate, samples.pts = 8000, 266 * number
                file.mux(sound.encode(samples))
        file.mux(stream.encode())
    return path


def decode(path):
    """All frames, and their times in thirtieths of a second."""
    with av.open(str(path)) as file:
        frames = list(file.decode(video=0))
    pixels = np.stack([frame.to_ndarray(format="rgb24") for frame in frames])
    return torch.from_numpy(pixels), [round(30 * frame.time) for frame in frames]


def load(value, **options):
    return sp.from_sequence([value]).load_video(None, **options)[0]


def clips_from(value, starts, **options):
    rows = sp.from_sequence([{"video": value, "at": start} for start in starts])
    return [row["video"] for row in rows.load_video("video", start="at", **options)]


@pytest.mark.parametrize("kind", KINDS)
def test_every_clip_equals_a_decode_from_the_beginning(tmp_path, kind):
    whole, _ = decode(path := film(tmp_path / kind, **KINDS[kind]))
    starts = range(len(whole) - 4)
    for start, clip in zip(starts, clips_from(path, starts, frames=3, stride=2), strict=True):
        assert torch.equal(clip, whole[start : start + 5 : 2]), start
    assert torch.equal(load(path.read_bytes(), frames=len(whole)), whole)
    middle = (len(whole) - 5) // 2
    assert torch.equal(load(path, frames=5, start="center"), whole[middle : middle + 5])
    with pytest.raises(ValueError, match=rf"(?s)too short: it has {len(whole)} frames.*{kind}"):
        load(path, frames=2, start=len(whole) - 1)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind.endswith(("mkv", "webm"))])
def test_a_part_of_a_large_matroska_file_gives_frames_of_the_whole(tmp_path, monkeypatch, kind):
    whole, times = decode(path := film(tmp_path / kind, 70, **KINDS[kind]))
    rows = sp.from_sequence([path] * 24)
    indexed = list(rows.load_video(None, frames=3, stride=2, start="random"))
    monkeypatch.setattr("shardpipe.stages.media.video._PARTS_FROM", 0)
    assert torch.equal(load(path, frames=9), whole[:9])
    starts = set()
    for clip, other in zip(
        rows.load_video(None, frames=3, stride=2, start="random"), indexed, strict=True
    ):
        starts.add(start := next(i for i, frame in enumerate(whole) if frame.equal(clip[0])))
        assert torch.equal(clip, whole[start : start + 5 : 2])
        assert torch.equal(clip, other) or {"uneven", "sound"} & KINDS[kind].keys()
    assert len(starts) > 12 and min(starts) < 12 and max(starts) > 52
    clip = load(path, frames=4, fps=7.5, start="center")
    start = next(i for i, frame in enumerate(whole) if frame.equal(clip[0]))
    shown = np.searchsorted(times, times[start] + 4 * np.arange(4), "right") - 1
    assert 20 < start < 40 and torch.equal(clip, whole[shown])
    with pytest.raises(ValueError, match="too short: it has 70 frames"):
        load(path, frames=71, start="random")


@pytest.mark.parametrize("kind", ["h264.mkv", "uneven.mp4", "vp9.webm"])
@pytest.mark.parametrize("fps", [7.5, 30, 60])
def test_fps_takes_the_frame_that_is_on_show(tmp_path, kind, fps):
    whole, times = decode(path := film(tmp_path / kind, **KINDS[kind]))
    for start, clip in enumerate(clips_from(path, range(8), frames=4, stride=2, fps=fps)):
        moments = [times[start] + step * 2 * 30 / fps for step in range(4)]
        shown = [max(i for i, time in enumerate(times) if time <= moment) for moment in moments]
        assert torch.equal(clip, whole[shown])
    with pytest.raises(ValueError, match="too short"):
        load(path, frames=400, fps=fps, start="random")


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
@pytest.mark.parametrize(("degrees", "mirrored"), [(90, 0), (180, 0), (-90, 0), (0, 1), (90, 1)])
def test_frames_are_turned_upright(tmp_path, monkeypatch, suffix, degrees, mirrored):
    monkeypatch.setattr("shardpipe.stages.media.video._PARTS_FROM", 0)
    whole, _ = decode(path := film(tmp_path / f"a.{suffix}", 28, turn=(degrees, bool(mirrored))))
    upright = whole[13:15].rot90(degrees // 90, (1, 2))
    for start in 13, "center":
        clip = load(path, frames=2, start=start)
        assert torch.equal(clip, upright.flip(2) if mirrored else upright)


@pytest.mark.parametrize(("size", "shape"), [(30, (40, 30)), ((20, 70), (20, 70))])
def test_a_resize_is_within_one_level_of_pillows(tmp_path, size, shape):
    path = film(tmp_path / "a.mp4", 4, turn=(90,))
    for small, frame in zip(load(path, frames=2, size=size), load(path, frames=2), strict=True):
        expected = Image.fromarray(frame.numpy()).resize(shape[::-1], Image.Resampling.BILINEAR)
        assert np.abs(small.numpy() - np.asarray(expected, int)).max() <= 1


def test_random_starts_follow_the_seed_the_epoch_and_the_row(tmp_path):
    whole, _ = decode(path := film(tmp_path / "a.mp4", 8))
    rows = [{"__key__": str(i), "mp4": path.read_bytes()} for i in range(12)]
    sp.from_sequence(rows).write(tmp_path / "a.tar")

    def build(rank=0, ranks=1, seed=0):
        pipe = (
            sp.read_tar(tmp_path / "a.tar").shuffle().sharding_filter(rank=rank, world_size=ranks)
        )
        return (
            pipe.load_video("mp4", frames=3, stride=2, start="random", seed=seed).batch(3).collate()
        )

    def starts(batch):
        return [
            next(i for i in range(4) if clip.equal(whole[i : i + 5 : 2])) for clip in batch["mp4"]
        ]

    def epoch(batches):
        return list(itertools.chain(*map(starts, batches)))

    first, second, *_ = assert_resumes(build, starts)
    first, second = sum(first, []), sum(second, [])  # noqa: RUF017
    assert first != second and first != epoch(build(seed=1))
    assert {*first, *second} == {0, 1, 2, 3}
    assert epoch(build(1, 2)) == first[1::2]
    assert epoch(DataLoader(build(), None, num_workers=2)) == first
    assert epoch(pickle.loads(pickle.dumps(build()))) == first


def test_videos_of_several_sizes_and_a_null(tmp_path):
    paths = [film(tmp_path / "a.mp4", 2), None, film(tmp_path / "b.mp4", 2, turn=(90,))] * 3
    clips = list(sp.from_sequence(paths).load_video(None, frames=1))
    shapes = [(1, 48, 64, 3), None, (1, 64, 48, 3)] * 3
    assert [clip if clip is None else clip.shape for clip in clips] == shapes


@pytest.mark.parametrize("kind", ["open.mp4", "hevc.mp4"])
def test_an_open_group_of_pictures_is_a_place_to_start(tmp_path, kind):
    whole, _ = decode(path := film(tmp_path / kind, 60, **KINDS[kind]))
    with av.open(str(path)) as file:
        broken = list(file.demux())[15]
    data = bytearray(path.read_bytes())
    data[broken.pos + 5 : broken.pos + broken.size] = bytes(broken.size - 5)
    for start, clip in enumerate(clips_from(bytes(data), range(30, 50), frames=8), 30):
        assert torch.equal(clip, whole[start : start + 8])


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_a_store_sends_only_what_the_clip_needs(tmp_path, suffix):
    lossless = {"qp": "0", "preset": "ultrafast", "g": "12"}
    path = film(tmp_path / f"a.{suffix}", 1200, options=lossless, grain=255)
    (whole, _), size = decode(path), path.stat().st_size
    with serving(tmp_path) as server:
        for start, first in (0, 0), ("center", 598):
            clip = load(path.name, root=server.url, frames=4, start=start)
            assert torch.equal(clip, whole[first : first + 4])
            assert server.take_counts()[1] < size / 8
        assert torch.equal(load(path.name, root=server.url, frames=4, start=400), whole[400:404])
        assert server.take_counts()[1] < (size / 40 if suffix == "mp4" else 1.2 * size)
        assert torch.equal(load(path.name, root=server.url, frames=4, start=90), whole[90:94])
        requests, sent = server.take_counts()
        assert requests <= 2 and sent < size / 40
        server.faults += [403] * 3
        with pytest.raises(OSError, match="403"):
            list(
                sp.from_sequence([path.name])
                .load_video(None, root=server.url, frames=1)
                .skip_errors(1)
            )


def test_a_file_that_is_replaced_is_indexed_again(tmp_path):
    for count in 9, 15:
        whole, _ = decode(path := film(tmp_path / "a.mp4", count))
        assert torch.equal(load(path, frames=1, start="center")[0], whole[count // 2])


@pytest.mark.parametrize("kind", ["h264.mp4", "fast.mp4", "fragments.mp4", "h264.mkv", "vp9.webm"])
@pytest.mark.parametrize("keep", [0, 0.01, 0.8])
def test_a_cut_file_is_an_error_that_names_it(tmp_path, kind, keep):
    options = KINDS.get(kind, {"muxer": {"movflags": "faststart"}})
    data = film(good := tmp_path / kind, grain=63, **options).read_bytes()
    (bad := tmp_path / f"bad-{kind}").write_bytes(data[: int(keep * len(data))])
    pipe = sp.from_sequence([good, bad, good]).load_video(None, frames=2, start="center")
    with pytest.raises(ValueError, match=rf"(?s)(damaged|cut short).*bad-{kind}.*row 1"):
        list(pipe)
    assert len(list(pipe.skip_errors(1))) == 2


@pytest.mark.parametrize("intact", [0, 0.25])
@pytest.mark.parametrize("after_key", [0, 1])
def test_damage_is_not_painted_over(tmp_path, after_key, intact):
    data = bytearray((path := film(tmp_path / "a.mp4", grain=63)).read_bytes())
    with av.open(str(path)) as file:
        packet = list(file.demux())[12 + after_key]
    start, stop = packet.pos + 5 + int(intact * (packet.size - 100)), packet.pos + packet.size
    data[start:stop] = b"\xff" * (stop - start)
    with pytest.raises(ValueError, match="damaged"):
        load(bytes(data), frames=2, start=20)
    assert torch.equal(load(bytes(data), frames=2, start=30), decode(path)[0][30:32])


def test_what_is_refused(tmp_path):
    path = film(tmp_path / "a.ts", 2)
    with pytest.raises(ValueError, match=r"(?s)over the limit of 2 GiB.*a\.ts"):
        load(path, frames=2, size=20_000)
    (playlist := tmp_path / "list.mp4").write_text(f"ffconcat version 1.0\nfile {path.name}\n")
    with pytest.raises(ValueError, match="unknown kind"):
        load(playlist, frames=1)
    for options in {"stride": 0}, {"fps": 0}, {"start": -1}, {"size": (1, 2, 3)}:
        with pytest.raises(ValueError, match=r"load_video|size"):
            sp.arange(1).load_video(None, frames=1, **options)
    with pytest.raises(TypeError, match="a start in column 'at' must be an integer"):
        clips_from(path, [0.5], frames=1)
