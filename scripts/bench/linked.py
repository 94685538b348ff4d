"""Portable indexes of corpora that are made of links, and so too large to scan in a benchmark."""

import os
from pathlib import Path

import numpy as np

import shardpipe as sp
from bench import streaming
from shardpipe.storage import cache
from shardpipe.storage.indexes.building import building
from shardpipe.storage.indexes.entries import Summary
from shardpipe.storage.indexes.portable import LISTED, entry_name


def link(folder: Path, files: list[str], count: int, suffix: str, url: str) -> list[str]:
    """The URLs of so many links to these files, and of their index. `url` serves the folder above.

    Each link gets an entry of its own, so that no reader gains by their being alike. The index is
    as if it had been built from `url`.
    """
    pattern, index = streaming.link(folder, files, count, suffix), folder / "index"
    with building(str(index)) as builds:
        sp.read(files, index=index)
    (build,), numbers = builds, np.arange(count) % len(files)
    arrays = build.catalog.arrays
    arrays |= {name: arrays[name][numbers] for name in LISTED}
    arrays["names"] = np.array([f"{number:06}.{suffix}".encode() for number in range(count)])
    versions = (own.partition(b"|") for own in arrays["versions"].tolist())  # a pair has two
    arrays["versions"] = np.array([b'"%s"%s%s' % own for own in versions])
    arrays["inodes"][:], build.catalog.facts["root"] = 0, f"{url}/{folder.name}/"
    for name in [name for name in arrays if name.startswith("summary")]:
        summary = Summary.loads(arrays[name].tobytes())
        briefs = list(map(summary.brief, range(len(files))))
        summary = Summary.of([briefs[number] for number in numbers.tolist()])
        ids = np.random.default_rng().integers(2**62, size=(count, 2))
        for id, original in zip(ids, summary.early["id"].reshape(-1, 2), strict=True):
            os.symlink(f"{index}/{entry_name(original)}", f"{index}/{entry_name(id)}")
        summary.early["id"] = ids.ravel()
        arrays[name] = np.frombuffer(summary.dumps(), np.uint8)
    build.save()
    cache.clear()
    return [f"{url}/{pattern}", f"{url}/{folder.name}/index"]
