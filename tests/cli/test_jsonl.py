"""Outputs as JSON."""

import dataclasses
import datetime
import json
import math
from pathlib import Path
from types import MappingProxyType

import numpy as np
import pytest
import torch

from shardpipe.cli.jsonl import to_json

Point = dataclasses.make_dataclass("Point", ["x"])


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ((2**64, None, math.inf), [2**64, None, math.inf]),
        ("é\n\u2028\udcff", "é\n\u2028\udcff"),
        (torch.tensor([[2**53 + 1]]), [[2**53 + 1]]),
        (torch.tensor(1.5, dtype=torch.bfloat16), 1.5),
        ({"x": np.float32(0.5), "y": np.array([True])}, {"x": 0.5, "y": [True]}),
        (b"\xff", {"base64": "/w=="}),
        (np.datetime64("2020-01-02", "ns"), "2020-01-02T00:00:00.000000000"),
        (datetime.date(2020, 1, 2), "2020-01-02"),
        (Point(MappingProxyType({"path": Path("a")})), {"x": {"path": "a"}}),
    ],
    ids=ascii,
)
def test_a_value_reads_back_from_one_line(value, expected):
    line = to_json(value)
    assert b"\n" not in line and json.loads(line.decode()) == expected
