"""What a file's name says: which reader it is for, its split, or that it only describes data."""

from __future__ import annotations

import re
import sys
from functools import cache

from shardpipe.media.decoders import IMAGE_EXTENSIONS
from shardpipe.storage.streams import plain_name

_CODECS = "gzip", "snappy", "brotli", "br", "lz4"  # that follow .parquet, and are used inside it
SOUND = "wav flac mp3 ogg oga opus m4a aif aiff aac sph"
VIDEO = "mp4 m4v webm mkv avi mov mpg mpeg"
SUFFIXES = {
    "read_parquet": "parquet parq pq pqt " + " ".join(f"parquet.{codec}" for codec in _CODECS),
    "read_arrow": "arrow arrows feather ipc arrow_file stream fea ftr",
    "read_csv": "csv tsv tab psv",
    "read_jsonl": "jsonl ndjson json jsonlines jl ldjson",
    "read_text": "txt text",
    "read_tar": "tar",
    "read_npy": "npy",
    "read_npz": "npz",
    "read_hdf5": "h5 hdf5 hdf he5 nc nc4",
    "read_safetensors": "safetensors",
    "read_tokens": "bin",
    "read_megatron": "idx",
    "read_mds": "mds",
    "read_tfrecord": "tfrecord tfrecords tfrec tfr record records",
    "read_files": " ".join(IMAGE_EXTENSIONS) + f" {SOUND} {VIDEO} pdf",
}
_READERS = {suffix: reader for reader, text in SUFFIXES.items() for suffix in text.split()}
_SUFFIX = re.compile(
    rf"(tfrecord|(?<=\.)record)s?-\d+-of-\d+$|\.(mds)\.\w+$|\.(parquet\.(?:{'|'.join(_CODECS)})|\w+)$"
)

HIDDEN = re.compile(r"(^|/)(\.|_SUCCESS|_temporary|__MACOSX)")
PAPER = re.compile(
    r"(readme|licen[sc]e|notice)(\.(txt|text|md|rst))?|thumbs\.db|desktop\.ini", re.I
)
_CHECKSUMS = r"(md5|sha\d+|b2|check)sums?"
_PAPERS = "readme|licen[sc]e|notice|copying|citation|changelog"
# These have a reader's suffix.
_SIDE_DATA = re.compile(
    rf"{PAPER.pattern}|(.*[._-])?{_CHECKSUMS}\.txt|(md5|sha\d+|requirements|vocab|merges)\.txt"
    r"|cache-[0-9a-f]+(_\d+_of_\d+)?\.arrow",
    re.I,
)
# These have none.
_SIDE_OTHER = re.compile(
    rf"(_|meta\.).*|.*~|({_PAPERS}|tokenizer|vocab)(\..*)?|(?-i:{_PAPERS.upper()})[-_].*"
    rf"|(.*[._-])?{_CHECKSUMS}(\..*)?|authors|version|manifest|makefile|dockerfile"
    r"|.*\.(md|rst|html?|bib|cff|docx?|svg|log|ya?ml|toml|ini|cfg|conf|lock|dvc|url|pbtxt|proto"
    r"|py|pyc|ipynb|sh|bat|ps1|r|m|pl|js|sql|md5|sha\d*|crc|sig|asc|index|metadata|model|vocab)",
    re.I,
)
SIDE_JSON = re.compile(
    r"((.*[._-])?(stats|statistics|summary|manifest|metadata|infos?|config|schema)|state|index"
    r"|features|croissant|tokenizer|vocab|special_tokens_map|added_tokens)\.json",
    re.I,
)
SPLIT = re.compile(
    r"(?<![A-Za-z])(?i:(train|test|val|dev|eval)(?:ing|id|idation|uation)?(?:set|data)?)(?![a-z])"
)


def added_readers() -> dict[str, str]:
    """By suffix, the "module:function" that an installed package offers for it."""
    return _find_added_readers(tuple(sys.path))


@cache
def _find_added_readers(path: tuple[str, ...]) -> dict[str, str]:
    from importlib.metadata import entry_points

    points = entry_points(group="shardpipe.readers")
    added = {point.name.lstrip(".").lower(): f"{point.module}:{point.attr}" for point in points}
    # Installing a package must not change how data is read that was read before.
    return {suffix: reader for suffix, reader in added.items() if suffix not in _READERS}


def reader_for(name: str) -> str | None:
    if not (match := _SUFFIX.search(plain_name(name).lower())):
        return None
    return _READERS.get(suffix := "".join(match.groups(""))) or added_readers().get(suffix)


def suffixes(reader: str) -> tuple[str, ...]:
    """Those of the files that it takes from a folder."""
    if reader not in SUFFIXES:
        return tuple(f".{suffix}" for suffix, own in added_readers().items() if own == reader)
    return tuple(f".{suffix}" for suffix in SUFFIXES[reader].split())


def is_side(name: str, reader: str | None) -> bool:
    """Whether it is a paper, a script, a checksum or the like. `reader` is `reader_for(name)`."""
    if reader is None and _SIDE_OTHER.fullmatch(name):
        return True
    papered = reader in ("read_text", "read_arrow") or reader not in SUFFIXES
    return papered and bool(_SIDE_DATA.fullmatch(name))
