"""Digests of plans, by which stored outputs are known to be theirs."""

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

from shardpipe.core.node import Node
from shardpipe.core.typed import bytes_of
from shardpipe.index import Layout
from shardpipe.plan.directives import Prefetch, Progress
from shardpipe.plan.sharding import Unsharded
from shardpipe.session import Session
from shardpipe.stages.device import Move, Staging
from shardpipe.stages.packing.parsed import Parsed

_ATOMS = frozenset({str, bytes, int, float, complex, bool, NoneType, range})
# Fields of nodes that shape no output. One that is missing here costs a rebuild, never old rows.
_UNSEEN = (
    *("inputs", "site", "target", "threads", "limit", "forked"),  # where and how it runs
    *("given", "peers", "by_hand"),  # which rank runs it
    *("learned", "tables", "schedule", "stores", "passes"),  # what it remembers
)
_STEP_BYTES = 2**24
# The names of stored folders depend on these spellings.
_STORED_NAMES = {"PackBuilder": "Form", "ShardSpec": "Share"}


def digest(*values: Any) -> str:
    """Equal for equal contents, in any process."""
    hasher = hashlib.sha256()
    for piece in _pieces(values, {}):
        hasher.update(piece.encode(errors="surrogatepass") if isinstance(piece, str) else piece)
    return hasher.hexdigest()[:32]


def described(node: Node) -> Any:
    """What shapes a plan's outputs, but for the code of its functions: data, order and options."""
    if isinstance(node, Parsed):
        return described(node.source)
    if isinstance(node, Move | Staging | Prefetch | Progress | Unsharded):
        return described(node.input)
    if not node.inputs and (version := node.version) is not None:
        return node.identity, version
    options = {name: value for name, value in _fields(node) if not _is_function(node, value)}
    return list(map(described, node.inputs)), repr(node), node.identity, node.memo(), options


def _fields(node: Node) -> Iterator[tuple[str, Any]]:
    names = (field.name for field in dataclasses.fields(node))
    return ((name, getattr(node, name)) for name in names if name not in _UNSEEN)


def _is_function(node: Node, value: Any) -> bool:
    return bool(node.inputs) and callable(value) and not isinstance(value, Layout)


def has_functions(plan: Node) -> bool:
    """Whether its outputs depend on a user's code, which no digest can stand for."""
    return any(
        node.calls_user or any(_is_function(node, value) for _, value in _fields(node))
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
    if isinstance(value, Node | Session):  # a source that wraps another, or a pipe
        return [described(value if isinstance(value, Node) else value.plan)]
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
