"""Files that other programs wrote read as those programs have them.

They are kept outside the repository, in ../shared/files, with an expected.json.
"""

import json
from pathlib import Path

import pytest
from torch import Tensor

import shardpipe as sp

FOLDER = Path(__file__).parents[2] / "shared" / "files"
EXPECTED = FOLDER / "expected.json"
SAMPLES = json.loads(EXPECTED.read_text()) if EXPECTED.exists() else []


def plain(value):
    if isinstance(value, Tensor):
        return value.tolist()
    return list(map(plain, value)) if isinstance(value, list) else value


def as_csv_gives(text, value):
    """The expected values of a CSV file are its text, whatever type the column has."""
    if value is None:
        return None if text == "" else text
    return type(value)(text)


@pytest.mark.skipif(not SAMPLES, reason=f"{FOLDER} is absent")
@pytest.mark.parametrize("sample", SAMPLES, ids=lambda sample: sample["path"])
@pytest.mark.parametrize("by_suffix", [False, True], ids=["named", "read"])
def test_a_sample_reads_as_expected(sample, by_suffix):
    reader = sp.read if by_suffix else getattr(sp, f"read_{sample['format']}")
    pipe = reader(FOLDER / sample["path"])
    rows = list(pipe)
    assert len(pipe) == len(rows) == len(list(pipe.shuffle())) == sample["rows"]
    if not rows:
        return
    assert {name for row in rows for name in row} == set(sample["columns"])
    for row, expected in (rows[0], sample["first"]), (rows[-1], sample["last"]):
        if sample["format"] == "csv":
            expected = {name: as_csv_gives(text, row[name]) for name, text in expected.items()}
        assert {name: plain(row[name]) for name in expected} == expected
