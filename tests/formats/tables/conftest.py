import pytest

from shardpipe.formats.tables import packed


@pytest.fixture(autouse=True)
def _small_tables_are_gathered_like_large_ones(monkeypatch):
    monkeypatch.setattr(packed, "_FEWEST_CELLS", 0)
