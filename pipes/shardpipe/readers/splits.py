"""The files of one split of a data set: by its Hugging Face card, or else by their names."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from shardpipe.core.errors import import_extra
from shardpipe.storage.names import SPLIT
from shardpipe.storage.paths import Options, find_files
from shardpipe.storage.remote import pin_revisions, redacted

_FRONT_MATTER = re.compile(r"\s*---\s*?\n(.*?)\n---\s*?(\n|$)", re.S)
_REPOSITORY = re.compile(r"hf://datasets/[^/@]+/[^/@]+(@refs/(pr|convert)/[^/]+|@[^/]+)?/?")
_SHARD = re.compile(r"(?<![^/])(\w+)-\d{5}-of-\d{5}")
_SYNONYMS = {"val": "validation", "dev": "validation", "eval": "test"}


def choose_files(
    paths: list[str], name: str | None, split: str | None, options: Options
) -> list[str]:
    """The entries for `read`. With no `name` or `split`, only a whole Hub repository changes."""
    paths = pin_revisions(paths, options)
    if name is None and split is None and not (len(paths) == 1 and _REPOSITORY.fullmatch(paths[0])):
        return paths
    if len(paths) > 1:
        raise ValueError(f"name= and split= choose within one folder, got {len(paths)} paths")
    root = paths[0].rstrip("/")
    config = _choose(_configurations(root, options), name, "name", root)
    folder = posixpath.join(root, config.get("data_dir") or "").rstrip("/")
    if patterns := config.get("data_files"):
        chosen = _choose(_by_split(patterns), split, "split", root)
        return [f"{folder}/{path}" for path in ([chosen] if isinstance(chosen, str) else chosen)]
    splits = _by_name(folder, options)
    if split is not None and split not in splits and (word := SPLIT.fullmatch(split)):
        split = _SYNONYMS.get(word[1].lower(), word[1].lower())
    return list(_choose(splits, split, "split", root))


def _choose(choices: Mapping[str | None, Any], wanted: str | None, option: str, root: str) -> Any:
    """The default is under None."""
    names = [name for name in choices if name]
    if wanted is None and None not in choices and len(names) == 1:
        wanted = names[0]
    if wanted not in choices:
        got = "" if wanted is None else f", got {wanted!r}"
        raise ValueError(f"{redacted(root)} needs {option}= to be one of {names}{got}")
    return choices[wanted]


def _configurations(root: str, options: Options) -> dict[str | None, Any]:
    text = ""
    with suppress(FileNotFoundError):
        (card,) = find_files(f"{root}/README.md", ("",), options)
        text = card.read(0, card.size).decode("utf-8-sig", "replace")
    if not (match := _FRONT_MATTER.match(text)) or "configs" not in match[1]:
        return {"default": {}}
    yaml = import_extra("yaml", "hub")
    try:
        configs = yaml.safe_load(match[1]).get("configs") or [{}]
        found: dict[str | None, Any] = {
            str(config.get("config_name", "default")): config for config in configs
        }
    except (yaml.YAMLError, AttributeError, TypeError) as error:
        raise ValueError(f"cannot read the configs in {card.path}: {error}") from None
    defaults = [own for name, own in found.items() if own.get("default") or name == "default"]
    return {**found, None: defaults[0]} if defaults else found


def _by_split(data_files: Any) -> dict[str | None, Any]:
    """A card gives patterns, a list of splits with their patterns, or a mapping of those."""
    if isinstance(data_files, list) and isinstance(data_files[0], Mapping):
        return {str(each["split"]): each["path"] for each in data_files}
    return dict(data_files) if isinstance(data_files, Mapping) else {"train": data_files}


def _by_name(folder: str, options: Options) -> dict[str | None, dict[str, None]]:
    """Each split's files, or its folders. If no name has a split, all the data is for training."""
    files, splits = find_files(folder, (), options), dict[str | None, dict[str, None]]()
    store, base = files[0].store, os.path.abspath(os.path.expanduser(folder))
    base = store.shown(folder.partition("://")[2]) if store else base
    for file in files:
        name = file.path.removeprefix(base).lstrip("/")
        if match := _SHARD.search(name):  # as the Hub names them, such as train_sft
            match = match if SPLIT.search(match[1]) else None
        if match := match or SPLIT.search(name):
            word, end = match[1].lower(), name.find("/", match.end())
            own = splits.setdefault(_SYNONYMS.get(word, word), {})
            own[f"{folder}/{name if end < 0 else name[:end]}"] = None
    return splits or {"train": {folder: None}}
