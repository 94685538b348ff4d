"""Which of a folder's files are its data. Every reader asks here, for local and remote folders."""

from __future__ import annotations

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import count

from shardpipe.storage.files import File
from shardpipe.storage.names import HIDDEN, SIDE_JSON, SPLIT, is_side, reader_for
from shardpipe.storage.streams import plain_name

# These keep the files of deleted rows, and only their logs say which files count.
_TABLES = {
    "a Delta": re.compile(r"/_delta_log/"),
    "an Iceberg": re.compile(r"/metadata/[^/\n]*\.metadata\.json"),
    "a Hudi": re.compile(r"/\.hoodie"),
}
_WITHIN_TABLE = re.compile(r"(/data)?(/[^/=]+=[^/]*)*$")
_PRIVATE = re.compile(r"(^|/)_[^/=]*/")  # as Spark and Hadoop name folders of logs
_CACHE = re.compile(r"/[0-9a-f]{32}/((cache(-\w{32})?|\d{5,})\.json|[\w-]+\.part|locks/.*)$")
_PARTITION = re.compile(r"[^/=]+=[^/]*/")
_WITH_PARTITIONS = {".parquet", ".arrow", ".csv", ".jsonl"}  # whose rows get a column for each
_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})\b[^/]*", re.S)  # TensorFlow's and Hugging Face's
_SAMPLES = "read_tar", "read_tfrecord"
_PROBED_FILES, _PROBED_BYTES = 8, 2**20


@dataclass(frozen=True)
class Folder:
    path: str  # as errors show it
    names: list[str]  # of all files below it, from there
    file: Callable[[str], File]  # by such a name
    above: Callable[[int, str], list[str]]  # lists a folder, given so many levels up and its name

    def data(self, suffixes: tuple[str, ...]) -> list[str]:
        """The names for a reader of these suffixes.

        `("",)` takes files of any kind, and `()` gives those to choose a reader by.
        """
        self._check_table(self.path, self.names)
        names = [name for name in self.names if not HIDDEN.search(name)]
        if "" not in suffixes:
            readers = self._without_side_files(names, suffixes)
            if not suffixes:
                return list(readers)
            # Captions and labels go with images, whatever their suffixes.
            names = list(readers) if ".jpg" in suffixes else self._shards(readers, suffixes)
            if ".json" in suffixes or ".jpg" in suffixes:
                names = self._without_descriptions(names, ".json" in suffixes)
        if names and ".parquet" in suffixes:
            self._check_table_above()
        self._check_splits(names, not _WITH_PARTITIONS.isdisjoint(suffixes))
        return names

    def _check_table(self, root: str, names: Iterable[str]) -> None:
        listing = "\n/".join(["", *names])
        for kind, mark in _TABLES.items():
            if match := mark.search(listing):
                table = root + listing[: match.start()].rpartition("\n")[2]
                remedy = "pass the list of its current files, or export it as Parquet"
                raise ValueError(
                    f"{table} is {kind} table, whose files also hold deleted and replaced rows; "
                    + ("read that folder with read_delta" if "Delta" in kind else remedy)
                )

    def _check_table_above(self) -> None:
        """A table's log is outside its partitions, and outside Iceberg's `data`."""
        root = _WITHIN_TABLE.sub("", self.path)
        if levels := self.path.count("/") - root.count("/"):
            for log in "_delta_log", "metadata":
                with suppress(OSError):
                    names = map(posixpath.basename, self.above(levels, log))
                    self._check_table(root, (f"{log}/{name}" for name in names))

    def _without_side_files(
        self, names: list[str], suffixes: tuple[str, ...]
    ) -> dict[str, str | None]:
        """Each with the reader that it is for."""
        readers = {name: reader_for(name) for name in names}
        # Folders of images and sound are named by class or by id, which may start with _.
        media = {name.rpartition("/")[0] for name in names if readers[name] == "read_files"}
        # img2dataset describes each shard, or folder of images, in two files of the same number.
        shards = {n.rpartition(".")[0] for n in names if readers[n] in _SAMPLES} | media
        described = shards & {
            n.removesuffix("_stats.json") for n in names if n.endswith("_stats.json")
        }
        notes = {stem + end for stem in described for end in (".parquet", "_stats.json")}
        kept = {}
        for name, reader in readers.items():
            folder, _, own = name.rpartition("/")
            aside = folder not in media and (
                _PRIVATE.search(name) or _CACHE.search(f"{self.path}/{name}")
            )
            noted = name in notes and ".parquet" not in suffixes
            if not aside and not noted and not is_side(own, reader):
                kept[name] = reader
        if not kept and any(_CACHE.search(f"{self.path}/{name}") for name in names):
            raise ValueError(f"{self.path} holds a pipe's cache; read it with read_cache()")
        return kept

    def _shards(self, readers: dict[str, str | None], suffixes: tuple[str, ...]) -> list[str]:
        """Files for other readers are passed over, but one for none may be a shard."""
        if ".tfrecord" in suffixes:  # whose shards seldom have a suffix
            names = [name for name, own in readers.items() if own in (None, "read_tfrecord")]
        else:
            names = [name for name in readers if f"/{plain_name(name)}".lower().endswith(suffixes)]
        known = set(names)
        # A file such as a.csv.zip beside a.csv is a copy.
        copies = {f"{name}.zip" for name in names}
        names = [name for name in names if name not in copies]
        for name, reader in readers.items():
            if not (reader or known & {name, name.rpartition(".")[0]}) and self.file(name).size:
                raise ValueError(
                    f"{self.path}/{name} may be data, but its suffix is of no format or "
                    "compression that is read; rename or decompress it, or choose the files with "
                    f"a pattern such as {self.path}/**/*{_ending(names[0]) if names else ''}"
                )
        _check_whole(f"{self.path}/{name}" for name in names)
        return names

    def _without_descriptions(self, names: list[str], lines: bool) -> list[str]:
        """A .json file of one value may describe the files beside it, or be a row."""
        known = {
            name
            for name in names
            if name.endswith(".json") and SIDE_JSON.fullmatch(posixpath.basename(name))
        }
        if known and not lines:  # one that is named as an image is that image's labels
            stems = {name.rpartition(".")[0] for name in names if name not in known}
            known = {name for name in known if name.removesuffix(".json") not in stems}
        names = [n for n in names if n not in known or not self._is_one_value(n)] or names
        odd = [name for name in names if re.search(r"(^|/)[^/\d]*\.json$", name)] if lines else []
        if odd and len(names) > 1:
            shard = max(names, key=lambda name: (not name.endswith(".json"), name != odd[0]))
            probed = {name: self._is_one_value(name) for name in {*odd[:_PROBED_FILES], shard}}
            if (single := [name for name in odd if probed.get(name)]) and not all(probed.values()):
                raise ValueError(
                    f"{self.path}/{single[0]} is one JSON value, and may describe the JSON Lines "
                    "beside it; choose with a pattern, or name it in a list"
                )
        return names

    def _is_one_value(self, name: str) -> bool:
        head = self.file(name).read(0, _PROBED_BYTES).strip() if name.endswith(".json") else b""
        first, _, rest = head.partition(b"\n")
        return bool(head) and (not rest or first.rstrip().endswith((b"{", b"[", b",")))

    def _check_splits(self, names: list[str], partitioned: bool) -> None:
        # What all names start with tells no split from another.
        start = len(re.sub("[A-Za-z]*$", "", posixpath.commonprefix(names)))
        keys = (_PARTITION.sub(lambda m: "=" * len(m[0]), n) if "=" in n else n for n in names)
        searched = zip(names, keys if partitioned else names, strict=True)
        found = [(name, match) for name, key in searched if (match := SPLIT.search(key, start))]
        splits = {match[1].lower(): (name, match) for name, match in found}
        # A few among many are other words, as the classes "train" and "test_tube" are.
        if len(splits) < 2 or len(found) * 10 < len(names):
            return
        ordered = sorted(splits.values(), key=lambda each: (each[1][1].lower() != "train", each[0]))
        name, match = ordered[0]
        before, after = name[: match.start()], name[match.end() :]
        pattern = re.sub("[^/]*[^/](?=[^/]$)", "*", re.sub("[^/]+/", "*/", before)) + match[0]
        pattern += "*" + _ending(after) * ("/" not in after)
        raise ValueError(
            f"{self.path} holds the splits {[match[0] for _, match in ordered]}; read one with a "
            f"pattern such as {self.path}/{pattern}, or join them with a list of such patterns"
        )


def _check_whole(paths: Iterable[str]) -> None:
    """Raise if a folder's shards are there twice, or fewer than their names say."""
    kept: dict[str, str] = {}
    sets = defaultdict[tuple[str, str], set[int]](set)
    for path in paths:
        if kept.setdefault(plain := plain_name(path), path) != path:
            raise ValueError(
                f"{kept[plain]} and {path} may hold the same rows; choose with a pattern"
            )
        if match := _SHARD.fullmatch(path):
            sets[match[1], match[3]].add(int(match[2]))
    for (stem, total), numbers in sets.items():
        if len(numbers) < int(total):
            gap = next(n for n in count(int(total) in numbers) if n not in numbers)
            raise FileNotFoundError(
                f"{stem}-{gap:0{len(total)}}-of-{total} is missing: the folder has {len(numbers)} "
                f"of those {int(total)} shards. To read just these, pass the pattern {stem}-*"
            )


def _ending(name: str) -> str:
    match = re.search(r"(\.[A-Za-z]\w*){1,2}$", name)
    return match[0] if match else ""
