import io

import shardpipe as sp


def test_explain_shows_stages_lengths_and_guarantees():
    pipe = sp.arange(1001).shuffle().sharding_filter(rank=1, world_size=4).map(abs)
    lines = [" ".join(line.split()) for line in pipe.batch(10).explain().splitlines()]
    assert lines[1].startswith("arange(1001) 1,001 indexed test_explain.py:")
    assert lines[5].startswith("batch(10) 26 indexed")
    assert lines[-2:] == [
        "steps: equal on all ranks",
        "resume: by seek; with any world size and batch size",
    ]
    assert "cannot run: the 4 ranks would take from 250 to 251 steps" in pipe.explain()
    assert "only with the same sharding_filter(1 of 4)" in pipe.filter(bool).explain()


def test_explain_describes_a_pipe_that_lacks_a_filter(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "cannot run: each of this job's 2 ranks" in sp.arange(3).explain()


def test_progress_counts_from_the_resumed_step_on_the_first_rank():
    def shown(rank):
        pipe = sp.arange(40).sharding_filter(rank=rank, world_size=2).batch(2)
        file = io.StringIO()
        assert len(list(pipe.progress(file=file).seek(4))) == 6
        return file.getvalue()

    assert "4/10" in shown(0) and "10/10" in shown(0)
    assert shown(1) == ""
