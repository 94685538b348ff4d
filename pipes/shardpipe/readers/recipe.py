"""`from_config`: a pipe from a recipe, which names sources and stages and gives their arguments."""

from __future__ import annotations

import difflib
import inspect
import json
import os
import pkgutil
import re
import tomllib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import shardpipe
from shardpipe.core.errors import SITE, add_context, import_extra
from shardpipe.pipe import Pipe

_STAGES, _POSITIONAL = "stages", "args"
_MOST_BYTES, _MOST_CALLS, _DEEPEST = 2**22, 10_000, 20
_SOURCES = "read", "arange", "mix", "from_sequence"  # and the names that begin so
_YAML = ".yaml", ".yml"


def from_config(recipe: Mapping[str, Any] | str | os.PathLike[str]) -> Pipe[Any]:
    """The pipe that a recipe describes: a mapping, or a TOML, YAML or JSON file of one.

    It has one source, and a list of `stages`. It runs no code but the functions that it names as
    `module:function`.

    >>> list(from_config({"arange": 5, "stages": [{"map": "math:factorial"}, {"batch": 3}]}))
    [[1, 1, 2], [6, 24]]
    """
    if isinstance(recipe, Mapping):
        return _Builder("the recipe").build_pipe(recipe, "")
    return _Builder(os.fspath(recipe)).build_pipe(_parse(Path(recipe).expanduser()), "")


def is_recipe(path: str) -> bool:
    """A JSON file is one if it has a source, and nothing else but stages. Others are data."""
    if (suffix := Path(path).suffix.lower()) == ".json":
        with suppress(OSError, ValueError):
            keys = own.keys() - {_STAGES} if isinstance(own := _parse(Path(path)), dict) else ()
            return len(keys) == 1 and all(key in _list_sources() or ":" in key for key in keys)
    return suffix in (".toml", *_YAML)


def _parse(path: Path) -> Any:
    parsers: dict[str, Callable[[str], Any]] = dict.fromkeys(_YAML, _parse_yaml)
    parsers |= {".toml": tomllib.loads, ".json": partial(json.loads, object_pairs_hook=_unique)}
    if path.suffix.lower() not in parsers:
        raise ValueError(f"a recipe's name must end in one of {sorted(parsers)}, got {path}")
    if path.stat().st_size > _MOST_BYTES:
        raise ValueError(f"{path} has over {_MOST_BYTES:,} bytes, which is too many for a recipe")
    try:
        return parsers[path.suffix.lower()](path.read_text("utf-8-sig"))
    except ImportError:
        raise
    except Exception as error:
        raise ValueError(f"{path} is no valid recipe: {error}") from None


def _parse_yaml(text: str) -> Any:
    yaml = import_extra("yaml", "yaml")

    class Loader(yaml.SafeLoader):  # type: ignore[name-defined,misc]
        def compose_mapping_node(self, anchor: Any) -> Any:
            node = super().compose_mapping_node(anchor)
            _unique([(str(key.value), None) for key, _ in node.value])
            for key, _ in node.value:  # a source named `no` holds Norwegian
                key.tag = key.tag.replace(":bool", ":str")
            return node

    # PyYAML follows YAML 1.1, in which 1e-3 is text.
    exponent = re.compile(r"\d+\.?\d*[eE][-+]?\d+$")
    Loader.add_implicit_resolver("tag:yaml.org,2002:float", exponent, None)
    return yaml.load(text, Loader)


def _unique(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    """JSON and YAML keep the last of two like keys, which would drop a source in silence."""
    if twice := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ValueError(f"the key {twice[0]!r} stands twice in one mapping")
    return dict(pairs)


def _list_sources() -> list[str]:
    return [name for name in dir(shardpipe) if name.startswith(_SOURCES) and name != "readers"]


def _list_stages() -> list[str]:
    """The methods that give a Pipe. So a recipe cannot `write`, for one."""
    methods = inspect.getmembers(Pipe, inspect.isfunction)
    returns = {name: str(own.__annotations__.get("return")) for name, own in methods}
    return [name for name, kind in returns.items() if name[0] != "_" and kind.startswith("Pipe")]


def _resolve(name: Any) -> Any:
    if not isinstance(name, str) or ":" not in name:
        raise TypeError(f'a function is named as "module:function", got {name!r}')
    return pkgutil.resolve_name(name)


class _Builder:
    """Each method takes a part of the recipe, and the key that leads to it."""

    def __init__(self, name: str) -> None:
        self._name, self._calls, self._blamed = name, 0, False

    def build_pipe(self, recipe: Any, key: str) -> Pipe[Any]:
        prefix = key and f"{key}."
        with self._at(key):
            if not isinstance(recipe, Mapping):
                raise TypeError(
                    f"a pipe is a mapping of a source and its stages, got {recipe!r:.80}"
                )
            source = {name: own for name, own in recipe.items() if name != _STAGES}
            if len(source) != 1 or not isinstance(stages := recipe.get(_STAGES, []), list):
                raise ValueError(
                    f"a pipe has one source, such as read_parquet, and a list of {_STAGES}; "
                    f"got the keys {list(recipe)}"
                )
        pipe: Pipe[Any] = self._call(source, prefix, shardpipe, _list_sources(), Pipe)
        for number, stage in enumerate(stages):
            pipe = self._call(stage, f"{prefix}{_STAGES}[{number}].", pipe, _list_stages(), Pipe)
        return pipe

    def _call(self, call: Any, prefix: str, owner: Any, known: list[str], gives: type) -> Any:
        """A call is a name, or a mapping of one name to its arguments."""
        with self._at(prefix[:-1]):
            if not isinstance(call, str) and not (isinstance(call, Mapping) and len(call) == 1):
                raise TypeError(
                    f"expected a name, or one name with its arguments; got {call!r:.80}"
                )
        ((name, given),) = [(call, None)] if isinstance(call, str) else call.items()
        with self._at(key := f"{prefix}{name}"):
            self._calls += 1
            # YAML's aliases can make a small file endless.
            if self._calls > _MOST_CALLS or key.count(f"{_STAGES}[") + key.count("mix.") > _DEEPEST:
                raise ValueError(f"a recipe may have {_MOST_CALLS:,} calls, nested {_DEEPEST} deep")
            if ":" in str(name):
                fn = partial(_resolve(name), *[owner] * isinstance(owner, Pipe))
            elif name in known:
                fn = getattr(owner, name)
            else:
                close = difflib.get_close_matches(str(name), known, 3) or sorted(known)
                raise ValueError(f"there is no {name!r} here; try {', '.join(close)}")
            bound = self._bind(fn, given, key)
            if not isinstance(result := fn(*bound.args, **bound.kwargs), gives):
                raise TypeError(f"{name} must give a {gives.__name__}, got {result!r:.80}")
            return result

    def _bind(self, fn: Any, given: Any, key: str) -> inspect.BoundArguments:
        """A mapping has arguments by name. Any other value is the first argument."""
        signature = inspect.signature(fn)
        first = [] if given is None else [given]
        named = dict(given) if isinstance(given, Mapping) else {_POSITIONAL: first}
        try:
            bound = signature.bind(*named.pop(_POSITIONAL, ()), **named)
        except TypeError as error:
            raise TypeError(f"{error}; it takes {', '.join(signature.parameters)}") from None
        for name, value in bound.arguments.items():
            kind = str(signature.parameters[name].annotation)
            bound.arguments[name] = self._convert(value, kind, f"{key}.{name}")
        return bound

    def _convert(self, value: Any, kind: str, key: str) -> Any:
        """What the text of a recipe stands for, by the annotation of its parameter."""
        with self._at(key):
            if kind.startswith("Callable"):
                return _resolve(value)
            if kind == "bool" and not isinstance(value, bool):  # "false" would be true
                raise TypeError(f"expected true or false, got {value!r:.80}")
            if not ("Pipe[" in kind or kind == "Transform"):
                return value
            if isinstance(value, list | tuple):
                return [self._convert(own, kind, f"{key}[{i}]") for i, own in enumerate(value)]
            if kind == "Transform":
                from shardpipe import vision

                return self._call(value, f"{key}.", vision, vision.__all__, shardpipe.Transform)
            if isinstance(value, Mapping) and key.endswith("mix.pipes"):
                return {name: self.build_pipe(own, f"{key}.{name}") for name, own in value.items()}
        return self.build_pipe(value, key)

    @contextmanager
    def _at(self, key: str) -> Iterator[None]:
        """Stages say that they were built at this key, and so does the innermost error."""
        token = SITE.set(site := f"{self._name}:{key}" if key else self._name)
        try:
            yield
        except Exception as error:
            if not self._blamed:
                self._blamed = True
                add_context(error, f"in {site}")
            raise
        finally:
            SITE.reset(token)
