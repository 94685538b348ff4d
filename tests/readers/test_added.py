"""A separate package adds a format through the entry point `shardpipe.readers`."""

import shutil
import sys
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import shardpipe as sp
from jobs.parts import drain, loader, python
from reference import saved
from shardpipe.testing import check_source
from shell import run

PACKAGE = Path(__file__).with_name("fasta_package")
ROWS = [{"name": f"seq {n}", "sequence": "ACGT"[n % 4] * (n + 2)} for n in range(50)]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("package")
    source = shutil.copytree(PACKAGE, folder / "source")  # a build writes beside the source
    options = "--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"
    python("-m", "pip", "install", *options, "--target", folder / "site", source)
    return folder / "site"


@pytest.fixture(autouse=True)
def genome(site, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(site)
    monkeypatch.chdir(tmp_path)
    Path("genome").mkdir()
    Path("genome/README.md").write_text("> not a sequence")
    for name, rows in ("chr2.fasta", ROWS[:31]), ("chr10.FA", ROWS[31:]):
        text = "".join(f">{r['name']}\n{r['sequence'][:1]}\n{r['sequence'][1:]}\n" for r in rows)
        Path("genome", name).write_text(text)


def names(rows):
    return sorted(row["name"] for row in rows)


def test_the_reader_is_short_and_conforms():
    from shardpipe_fasta import Fasta

    assert len((PACKAGE / "shardpipe_fasta.py").read_text().splitlines()) < 40
    check_source(Fasta(["genome/chr2.fasta", "genome/chr10.FA"]))


def test_read_finds_it_and_shuffles():
    assert list(sp.read("genome")) == ROWS
    shuffled = list(sp.read("genome").shuffle())
    assert shuffled != ROWS and names(shuffled) == names(ROWS)
    assert drain(loader(sp.read("genome").shuffle())) == shuffled
    with pytest.raises(TypeError, match=r"shardpipe_fasta:Fasta.*'strand'"):
        sp.read("genome", strand="+")


def test_two_ranks_resume_on_three():
    def job(ranks):
        rows = sp.read("genome").shuffle()
        shards = (rows.sharding_filter(rank=rank, world_size=ranks) for rank in range(ranks))
        return [shard.batch(global_size=6) for shard in shards]

    old, new = job(2), job(3)
    seen = [row for pipe in old for batch in islice(pipe, 3) for row in batch]
    for pipe in new:
        pipe.load_state_dict(saved(old[0]))
        seen += [row for batch in pipe for row in batch]
    assert names(seen) == names(ROWS)


def test_the_command_line_finds_it():
    assert run("dump genome --world-size 2 --rank 1").values == ROWS[1::2]
    done = run("check genome --shuffle 0 --world-size 3 --batch-size 4")
    assert done.code == 0 and "no faults" in done.out
    assert "step 33" in run("locate genome --file chr10.FA --row 2").out


def test_without_the_package_the_format_is_unknown(site, monkeypatch):
    monkeypatch.setattr("sys.path", [each for each in sys.path if each != str(site)])
    with pytest.raises(ValueError, match="install a package"):
        sp.read("genome")


class Column:
    """One of several series in a file."""

    def __init__(self, path, number):
        self.path, self.number = path, number

    def __len__(self):
        return 4

    def files(self):
        return [self.path]

    def read(self, rows):
        return {"x": np.load(self.path)[rows, self.number]}


class Revised(Column):
    def fingerprint(self):
        return "revision 1"


def test_other_rows_of_the_same_files_are_other_data(tmp_path):
    np.save(path := tmp_path / "a.npy", np.arange(8).reshape(4, 2))
    state = sp.from_source(Column(path, 0)).state_dict()
    sp.from_source(Column(path, 0)).load_state_dict(state)
    with pytest.raises(ValueError, match="from other data"):
        sp.from_source(Column(path, 1)).load_state_dict(state)
    for number in 0, 1:
        cached = sp.from_source(Revised(path, number)).cache(tmp_path / "cache", key="v1")
        assert cached[0] == {"x": number}
