"""Lightning with torch's and torchdata's own loaders, in one process."""

import pickle

import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import shardpipe as sp
from reference import leaves


@pytest.fixture
def fits():
    from jobs import fits  # Lightning takes seconds to import

    return fits


def rows_of(steps):
    return leaves([batch for _, batch in steps])


def endless():
    return sp.arange(22).shuffle().cycle()


def stream():
    return sp.arange(22).shuffle().filter(lambda _: True)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_plain_loader_resumes_with_other_batch_sizes(fits, tmp_path, workers):
    def fit(size, checkpoint=None):
        loader = DataLoader(fits.rows(), size, num_workers=workers)
        return fits.fit(
            loader, checkpoint, max_epochs=2, callbacks=fits.saves(tmp_path / str(size))
        )

    unbroken = rows_of(fit(3)[1])
    second = fit(2, tmp_path / "3" / "step=2.ckpt")[1]
    assert rows_of(second) == unbroken[6:]
    assert [epoch for epoch, _ in second] == [0] * 8 + [1] * 11
    assert rows_of(fit(5, tmp_path / "2" / "step=4.ckpt")[1]) == unbroken[10:]
    own = fits.rows().loader(batch_size=4)
    assert rows_of(fits.fit(own, tmp_path / "2" / "step=12.ckpt", max_epochs=2)[1]) == unbroken[26:]


def test_a_plain_loader_goes_on_from_a_checkpoint_after_fit(fits, tmp_path):
    _, unbroken = fits.fit(DataLoader(fits.rows(), 3), max_steps=6)
    fits.fit(DataLoader(fits.rows(), 3), max_steps=3)[0].save_checkpoint(tmp_path / "a.ckpt")
    _, resumed = fits.fit(DataLoader(fits.rows(), 3), tmp_path / "a.ckpt", max_steps=6)
    assert rows_of(resumed) == rows_of(unbroken[3:])


def test_a_checkpoint_with_only_lightnings_count_resumes_by_that(fits, tmp_path):
    _, unbroken = fits.fit(DataLoader(fits.rows(), 3), callbacks=fits.saves(tmp_path), max_epochs=1)
    checkpoint = torch.load(path := tmp_path / "step=2.ckpt")
    del checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]["current"]["shardpipe 0"]
    torch.save(checkpoint, path)
    assert fits.fit(DataLoader(fits.rows(), 3), path, max_epochs=1)[1] == unbroken[2:]


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (lambda: DataLoader(endless(), 3), {"max_steps": 5}),
        (lambda: StatefulDataLoader(endless(), 3), {"max_steps": 5}),
        (lambda: DataLoader(sp.arange(22).shuffle(), 3), {"limit_train_batches": 4}),
    ],
)
def test_loaders_resume_whose_len_does_not_end_the_epoch(fits, tmp_path, make, options):
    _, unbroken = fits.fit(make(), callbacks=fits.saves(tmp_path), **options)
    assert fits.fit(make(), tmp_path / "step=2.ckpt", **options)[1] == unbroken[2:]


def test_loaders_that_cannot_tell_a_streams_place_are_refused(fits, tmp_path):
    _, unbroken = fits.fit(DataLoader(stream(), 3), callbacks=fits.saves(tmp_path), max_epochs=2)
    between = fits.fit(DataLoader(stream(), 3), tmp_path / "epoch=0.ckpt", max_epochs=2)[1]
    assert between == unbroken[8:]
    for loader in DataLoader(stream(), 3), stream().loader(batch_size=3):
        with pytest.raises(RuntimeError, match=r"from step 2 of an epoch.*set_epoch"):
            fits.fit(loader, tmp_path / "step=2.ckpt")
    (pipe := stream()).set_epoch(1)
    told = fits.fit(pipe.loader(batch_size=3), tmp_path / "step=2.ckpt", max_epochs=1)[1]
    assert rows_of(told) == rows_of(unbroken[8:])


def test_a_batch_that_is_read_ahead_bars_only_a_resume_inside_an_epoch(fits, tmp_path, caplog):
    def fit(checkpoint=None, **options):
        return fits.fit(StatefulDataLoader(stream(), 3), checkpoint, max_epochs=2, **options)[1]

    unbroken = fit(callbacks=fits.saves(tmp_path))
    assert "would lose that batch" in caplog.text
    assert fit(tmp_path / "epoch=0.ckpt") == unbroken[8:]
    with pytest.raises(RuntimeError, match=r"would lose that batch.*pipe\.loader"):
        fit(tmp_path / "step=2.ckpt")


@pytest.mark.filterwarnings("ignore:.*LeafSpec:FutureWarning")
def test_a_trainer_pickles_after_its_fit(fits):
    trainer, _ = fits.fit(DataLoader(fits.rows(), 3), max_steps=2)
    assert pickle.loads(pickle.dumps(trainer)).global_step == 2


class Doubled(torch.utils.data.IterableDataset):
    def __init__(self):
        self.pipe = sp.arange(22).shuffle()

    def __iter__(self):
        return (2 * x for x in self.pipe)


class Lazy(Doubled):
    def __iter__(self):
        yield from self.pipe


class SizedLazy(Lazy):
    def __len__(self):
        return 22


@pytest.mark.parametrize(
    ("kind", "workers"), [(Doubled, 0), (Lazy, 0), (SizedLazy, 0), (Doubled, 2), (SizedLazy, 2)]
)
def test_a_pipe_in_a_users_dataset_resumes_only_between_epochs(fits, tmp_path, kind, workers):
    def fit(checkpoint=None, dataset=None, **options):
        loader = DataLoader(dataset or kind(), 3, num_workers=workers)
        return fits.fit(loader, checkpoint, max_epochs=2, **options)[1]

    unbroken = fit(callbacks=fits.saves(tmp_path))
    assert fit(tmp_path / "epoch=0.ckpt") == fit(tmp_path / "step=8.ckpt") == unbroken[8:]
    next(iter(seen := kind()))
    for dataset in kind(), seen:
        with pytest.raises(RuntimeError, match=r"within your own dataset.*set_epoch"):
            fit(tmp_path / "step=10.ckpt", dataset)
    (told := kind()).pipe.set_epoch(1)
    assert fit(tmp_path / "step=10.ckpt", told)[0] == unbroken[8]


def test_a_hidden_pipe_in_workers_that_start_too_early_or_anew_is_refused(fits, tmp_path):
    fits.fit(DataLoader(Lazy(), 3), callbacks=fits.saves(tmp_path), max_epochs=1)
    with pytest.raises(RuntimeError, match="estimated_stepping_batches has started"):
        fits.fit(DataLoader(Lazy(), 3, num_workers=1), tmp_path / "epoch=0.ckpt", estimate=True)
    hidden = torch.utils.data.ChainDataset([sp.arange(22).shuffle()])
    spawned = DataLoader(hidden, 3, num_workers=1, multiprocessing_context="spawn")
    with pytest.raises(RuntimeError, match="from inside an epoch"):
        fits.fit(spawned, tmp_path / "step=2.ckpt")


def test_a_view_draws_anew_after_a_resume(fits, tmp_path):
    def fit(checkpoint=None, **options):
        view = sp.arange(6).random_map(lambda _, rng: int(rng.integers(2**40))).as_dataset()
        return fits.fit(DataLoader(view, 3), checkpoint, **options)[1]

    unbroken = fit(callbacks=fits.saves(tmp_path))
    assert len(set(rows_of(unbroken))) == 18 and fit(tmp_path / "epoch=0.ckpt") == unbroken[2:]
