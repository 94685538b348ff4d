"""rearrange, reindex_axis and context_parallel against a loop over samples."""

import random

import einops
import pytest
import torch
from torch.testing import assert_close

import shardpipe as sp

X = torch.arange(7 * 4 * 6 * 2).view(7, 4, 6, 2)


def placements(x, stage):
    """The stage's results for all of `x`: before and after collate, on typed and plain rows."""
    for rows in (
        sp.from_arrays(x=x, n=torch.arange(len(x))),
        sp.from_sequence([{"x": r} for r in x]),
    ):
        for pipe in stage(rows).batch(3).collate(), stage(rows.batch(3).collate()):
            yield torch.cat([batch["x"] for batch in pipe])


@pytest.mark.parametrize(
    ("pattern", "sizes"),
    [
        ("h w c -> c h w", {}),
        ("(a p) (b q) c -> (a b) (p q c)", {"p": 2, "q": 3}),
        ("... c -> c 1 (...)", {}),
    ],
)
def test_rearrange(pattern, sizes):
    expected = torch.stack([einops.rearrange(x, pattern, **sizes) for x in X])
    for result in placements(X, lambda pipe: pipe.rearrange(pattern, **sizes)):
        assert_close(result, expected)


def test_rearrange_may_name_the_batch_axis():
    pipe = sp.from_arrays(X).batch(4).collate().rearrange("b h w c -> h (b w) c")
    assert_close(list(pipe), [einops.rearrange(x, "b h w c -> h (b w) c") for x in X.split(4)])


def test_columns_of_tuples_and_of_unlike_rows():
    rows = [(torch.randn(n + 1, 2), n, torch.randn(2, 3)) for n in range(5)]
    pipe = sp.from_sequence(rows)
    assert_close(list(pipe.rearrange("a b -> b a")), [(x.T, n, y.T) for x, n, y in rows])
    assert_close(list(pipe.rearrange("a b -> b a", 2)), [(x, n, y.T) for x, n, y in rows])
    rows = [{"x": X[0]}, {"y": X[1], "s": "text"}] * 9
    result = list(sp.from_sequence(rows).rearrange("h w c -> (h w c)"))
    assert_close([result[-2]["x"], result[-1]["y"]], [X[0].flatten(), X[1].flatten()])


@pytest.mark.parametrize("seed", range(20))
def test_reindex_axis(seed):
    rng = random.Random(seed)
    modes = [(rng.randint(1, 3), rng.randint(0, 4)) for _ in range(rng.randint(1, 3))]
    layout, dim = sp.Layout(*zip(*modes, strict=True)), rng.randint(-3, 2)
    shape = [rng.randint(1, 3) for _ in range(3)]
    shape[dim] = layout.cosize() + rng.randint(0, 2)
    x = torch.randn(7, *shape)
    order = torch.tensor([layout(t) for t in range(layout.size())])
    for result in placements(x, lambda pipe: pipe.reindex_axis(layout, "x", dim)):
        assert_close(result, torch.stack([sample.index_select(dim, order) for sample in x]))


def test_reindex_axis_is_a_view_where_strides_allow():
    assert sp.from_arrays(X).reindex_axis(sp.Layout(3, 2), dim=1)[0].stride() == (12, 4, 1)


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_context_parallel_follows_torchs_balancer(ranks):
    balancers = pytest.importorskip(
        "torch.distributed.tensor.experimental._context_parallel._load_balancer"
    )
    order = balancers._HeadTailLoadBalancer(48, ranks, "cpu")._generate_indices()[0]
    x = torch.randn(7, 2, 48)
    for rank, own in enumerate(order.chunk(ranks)):
        for result in placements(x, lambda p, r=rank: p.context_parallel(rank=r, world_size=ranks)):
            assert_close(result, x[..., own])


def test_context_parallel_cuts_only_sequences():
    ids, rank = torch.arange(16).view(2, 8), {"rank": 1, "world_size": 2}
    batches = sp.from_arrays(ids=ids, n=torch.arange(2), e=torch.ones(2, 4)).batch(2).collate()
    with pytest.raises(ValueError, match=r"\{'ids': 8, 'e': 4\}; choose with columns="):
        batches.context_parallel(**rank)[0]
    batch = batches.context_parallel(**rank, columns="ids")[0]
    assert_close(batch, {"ids": ids[:, 2:6], "n": torch.arange(2), "e": torch.ones(2, 4)})
    assert batch["ids"].is_contiguous()


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        (lambda p: p.rearrange("h w -> w h"), r"column 'x' has shape \(4, 6, 2\)"),
        (lambda p: p.reindex_axis(sp.Layout(3, 2)), r"entry 4 of axis 0.*\(4, 6, 2\)"),
        (lambda p: p.reindex_axis(sp.Layout(1), dim=3), "no axis 3"),
        (lambda p: p.context_parallel(rank=0, world_size=2, dim=1), "6 entries.*multiple of 4"),
        (lambda p: p.map(len, "x").rearrange("a -> a"), "no column of tensors"),
    ],
)
def test_a_sample_that_does_not_fit_is_named(stage, message):
    with pytest.raises(Exception, match=f"(?s){message}.*row 0"):
        list(stage(sp.from_arrays(x=X)))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda p: p.rearrange("h w c"), "takes a pattern"),
        (lambda p: p.rearrange("h w c -> h w"), r"\['c'\] on one side"),
        (lambda p: p.rearrange("h -> h", k=2), r"no axes \['k'\]"),
        (lambda p: p.reindex_axis([1, 0]), "takes an sp.Layout"),
        (lambda p: p.reindex_axis(sp.Layout(2, -1)), "entry -1"),
        (lambda p: p.context_parallel(), "needs a mesh"),
    ],
)
def test_bad_arguments_fail_when_built(build, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        build(sp.from_arrays(X))
