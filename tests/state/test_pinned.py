"""Samples that release 0.1.0 stored. They are never made again."""

import json
import os
from itertools import islice
from pathlib import Path

import pytest

import pinned

ORDERS, NAMES = (
    json.loads(Path(__file__).with_name(f"{name}_format_1.json").read_text())
    for name in ("orders", "cache_names")
)


@pytest.mark.parametrize("name", ORDERS)
def test_a_state_stands_for_the_same_rows(tmp_path, name):
    pipe = pinned.orders(tmp_path)[name]
    pipe.load_state_dict(ORDERS[name]["state"])
    assert pinned.plain(list(islice(pipe, 4))) == ORDERS[name]["next"]


@pytest.mark.parametrize("name", NAMES)
def test_a_cache_folder_keeps_its_name(tmp_path, name):
    pinned.cached()[name].cache(tmp_path, "v1")
    assert os.listdir(tmp_path) == [NAMES[name]]
