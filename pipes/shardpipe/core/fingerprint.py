"""Fingerprints of plans: of their order, for states, and of their content, for caches."""

from __future__ import annotations

import dataclasses
import hashlib
import io
import os
from collections.abc import Iterator, Mapping
from types import FunctionType, GeneratorType, ModuleType, NoneType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shardpipe.core.blocks.typed import bytes_of
from shardpipe.core.node import INCIDENTAL, Node
from shardpipe.core.protocols import Reading, Remembering
from shardpipe.core.source import BlockSource
from shardpipe.index import Layout

_ATOMS = frozenset({str, bytes, int, float, complex, bool, NoneType, range})
_STEP_BYTES = 2**24
# The names of stored folders depend on these spellings.
_STORED_NAMES = {"PackBuilder": "Form", "ShardSpec": "Share"}


def digest(*values: Any) -> str:
    """Equal for equal contents, in any process."""
    hasher = hashlib.sha256()
    for piece in _pieces(values, {}):
        hasher.update(piece.encode(errors="surrogatepass") if isinstance(piece, str) else piece)
    return hasher.hexdigest()[:32]


class PlanHolder:
    """An object that stands for its plan, where one pipe is a source of another."""

    plan: Node


def order_of(node: Node) -> list[str]:
    """The fingerprint that a state must agree with. It survives moving the data."""
    if isinstance(node, Remembering):
        return [node.fixed_order()]
    upstream = [each for source in node.inputs for each in order_of(source)]
    return [*upstream, own] if (own := node.fingerprint()) else upstream


def content_of(node: Node) -> Any:
    """The fingerprint of a plan's outputs, but for the code of its functions, to `digest`."""
    if node.traits.transparent:
        return content_of(node.input)
    if isinstance(node, Reading):
        return node.content()
    options = {name: value for name, value in _fields(node) if not _is_function(node, value)}
    history = node.content() if isinstance(node, Remembering) else None
    return list(map(content_of, node.inputs)), repr(node), node.fingerprint(), history, options


def _fields(node: Node) -> Iterator[tuple[str, Any]]:
    seen = (field for field in dataclasses.fields(node) if field.metadata != INCIDENTAL)
    return ((field.name, getattr(node, field.name)) for field in seen)


def _is_function(node: Node, value: Any) -> bool:
    return bool(node.inputs) and callable(value) and not isinstance(value, Layout)


def has_functions(plan: Node) -> bool:
    """Whether its outputs depend on a user's code, which no digest can stand for."""
    return any(
        node.traits.calls_user or any(_is_function(node, value) for _, value in _fields(node))
        for node in plan.walk()
    )


def _pieces(value: Any, above: dict[int, int]) -> Iterator[Any]:
    """`above` has the objects that hold this one, with their depths."""
    kind = type(value)
    if kind in _ATOMS:
        yield from (f"b{len(value)}:", value) if kind is bytes else (f"{value!r},",)
    elif kind in (list, tuple) and len(value) < 2**16 and _ATOMS.issuperset(map(type, value)):
        yield repr(value)
    elif id(value) in above:
        yield f"^{above[id(value)]}"
    else:
        above[id(value)] = len(above)
        yield f"{_STORED_NAMES.get(kind.__qualname__, kind.__qualname__)}("
        if isinstance(getattr(value, "shape", None), tuple) and hasattr(value, "dtype"):
            yield from _array(value, above)
        else:
            for part in _contents(value):
                yield from _pieces(part, above)
        yield ")"
        del above[id(value)]


def _array(array: Any, above: dict[int, int]) -> Iterator[Any]:
    """Read a piece at a time, since it may be on disk."""
    yield f"{array.dtype} {array.shape if not getattr(array, 'is_nested', 0) else ''}"
    if isinstance(array, Tensor) and array.is_nested:
        yield from _pieces(array.unbind(), above)
        return
    if isinstance(array, Tensor) and array.layout != torch.strided:
        array = array.to_dense()
    step = max(_STEP_BYTES // 8 // max(int(np.prod(array.shape[1:])), 1), 1)
    starts = range(0, array.shape[0], step) if array.shape else ()
    for part in (array[at : at + step] for at in starts) if array.shape else [array]:
        if isinstance(part, Tensor):
            yield bytes_of(part)
        elif (part := np.asanyarray(part)).dtype.hasobject or np.ma.isMaskedArray(part):
            yield from _pieces(part.tolist(), above)
        else:
            yield part.tobytes()


def _contents(value: Any) -> Any:
    """An object's state as pickle would find it. Nothing is pickled or loaded."""
    if type(value) in (list, tuple):
        return value
    if type(value) is dict:
        return value.items()
    if isinstance(value, set | frozenset):
        return sorted(map(digest, value))
    if isinstance(value, BlockSource):
        return [value.content()]
    if isinstance(value, Node | PlanHolder):
        return [content_of(value if isinstance(value, Node) else value.plan)]
    if isinstance(value, type | FunctionType | ModuleType):
        return [_STORED_NAMES.get(value.__name__, value.__name__)]
    if isinstance(value, GeneratorType):
        frame = value.gi_frame
        return [value.__qualname__, frame and dict(frame.f_locals)]
    name = getattr(value, "name", None) if isinstance(value, io.IOBase) else value
    if isinstance(name, str | os.PathLike) and os.path.isfile(name):
        return [os.path.abspath(name), os.path.getsize(name), os.stat(name).st_mtime_ns]
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:  # a lock or a connection, or whatever else refuses
        return [dict(value) if isinstance(value, Mapping) else getattr(value, "__dict__", None)]
    if isinstance(reduced, str):
        return [reduced]
    return [*reduced[1:3], *(list(items or ()) for items in reduced[3:5])]
