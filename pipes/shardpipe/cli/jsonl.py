"""Outputs as JSON: tensors are nested lists, and bytes are `{"base64": ...}`."""

from __future__ import annotations

import base64
import dataclasses
import datetime
import json
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "mMg":
        return value.astype(str).tolist()
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, bytes | bytearray | memoryview):
        return {"base64": base64.b64encode(value).decode()}
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise TypeError(f"JSON cannot hold a {type(value).__name__}; convert it with map()")


_ENCODER = json.JSONEncoder(ensure_ascii=False, default=_plain)


def to_json(value: Any) -> bytes:
    # A lone surrogate becomes the JSON escape that reads back as it.
    return _ENCODER.encode(value).encode(errors="backslashreplace")
