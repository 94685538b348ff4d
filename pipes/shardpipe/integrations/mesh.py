"""Checking that a DeviceMesh is the data-parallel part of the whole one that it was cut from."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

# The names that torch's guides, torchtitan, Accelerate and Lightning give such mesh dimensions.
_DATA_PARALLEL = frozenset(
    {"dp", "ddp", "fsdp", "data", "data_parallel", "dp_replicate", "dp_shard", "replicate", "shard"}
)


def data_parallel_ranks(mesh: Any) -> tuple[int, ...]:
    """The global ranks of a mesh whose members are each to get rows of their own."""
    whole = getattr(mesh, "_root_mesh", None) or mesh
    wanted = {name: size for name, size in _dimensions(whole) if name in _DATA_PARALLEL}
    others = [name for name, size in _dimensions(mesh) if name not in _DATA_PARALLEL and size > 1]
    if mesh.ndim > 1 and others:
        problem = f"the mesh has dimensions that may not be data-parallel, {others}"
    elif mesh.size() < math.prod(wanted.values()):
        problem = f"the mesh is only a part of {wanted}, so its copies would repeat rows"
    else:
        return tuple(mesh.mesh.flatten().tolist())
    names = ", ".join(f'"{name}"' for name in wanted or ["dp"])
    raise ValueError(
        f"{problem}. Pass all of its data-parallel dimensions and no other, as in mesh[{names}], "
        "or else rank= and world_size="
    )


def _dimensions(mesh: Any) -> Iterator[tuple[str | int, int]]:
    return zip(mesh.mesh_dim_names or range(mesh.ndim), mesh.shape, strict=True)
