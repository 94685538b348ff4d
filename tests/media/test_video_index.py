"""The index of a video, as the cache folder keeps it."""

from pathlib import Path

import msgspec

from shardpipe.media.video_index import INDEX_FORMAT, VideoIndex, scan_video

PINNED = Path(__file__).parent / f"video_index_format_{INDEX_FORMAT}"


def test_a_stored_index_equals_a_new_one():
    stored = msgspec.msgpack.decode((PINNED / "index.msgpack").read_bytes(), type=VideoIndex)
    with open(path := PINNED / "a.mp4", "rb") as handle:
        assert scan_video(handle, path.stat().st_size, lambda start, stop: None) == stored
    assert (stored.times * stored.tick * 30).round().tolist() == [0, 1, 2, 3, 4, 5]
