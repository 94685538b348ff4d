"""What `integrations/` assumes of other libraries' insides. A failure names what has moved."""

import inspect
import re
from operator import attrgetter
from pathlib import Path
from pkgutil import resolve_name

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader

import shardpipe as sp
from shardpipe.integrations.huggingface import find_shuffle_seeds

DCP, LIGHTNING = "torch.distributed.checkpoint", "lightning.pytorch"
# The functions that are looked for on the call stack, and the arguments read from their frames.
FRAMES = {
    f"{DCP}.state_dict_loader:load": "",
    f"{DCP}.state_dict_saver:save": "no_dist process_group",
    f"{DCP}.state_dict_saver:async_save": "no_dist process_group",
    f"{DCP}.state_dict_saver:_save_state_dict": "no_dist process_group storage_writer",
    f"{LIGHTNING}.loops.fetchers:_PrefetchDataFetcher.__next__": "self",
    f"{LIGHTNING}.loops.fit_loop:_FitLoop.setup_data": "self",
    f"{LIGHTNING}.loops.fit_loop:_FitLoop.run": "self",
    f"{LIGHTNING}.loops.fit_loop:_FitLoop.on_save_checkpoint": "self",
    f"{LIGHTNING}.trainer.trainer:Trainer._run": "ckpt_path",
    f"{LIGHTNING}.trainer.connectors.checkpoint_connector:_CheckpointConnector.dump_checkpoint": "",
    f"{LIGHTNING}.utilities.combined_loader:CombinedLoader.__iter__": "",
    f"{LIGHTNING}.utilities.combined_loader:CombinedLoader.__next__": "",
    "torch.utils.data._utils.fetch:_MapDatasetFetcher.fetch": "self",
    "lightning.fabric.fabric:Fabric.save": "",
    "accelerate.data_loader:DataLoaderShard.__iter__": "",
    "accelerate.data_loader:DataLoaderDispatcher._fetch_batches": "",
    "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter.__init__": "self loader",
    "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter._reset": "loader first_iter",
    "torchdata.stateful_dataloader.stateful_dataloader:"
    "_StatefulMultiProcessingDataLoaderIter.__init__": "self loader",
    "torchdata.stateful_dataloader.stateful_dataloader:"
    "_StatefulMultiProcessingDataLoaderIter._reset": "loader first_iter",
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", FRAMES)
def test_a_function_is_where_the_call_stack_is_searched(name):
    function, (module, _, path) = inspect.unwrap(resolve_name(name)), name.partition(":")
    assert function.__globals__["__name__"] == module
    assert function.__code__.co_name == path.rpartition(".")[2]
    assert set(FRAMES[name].split()) <= set(function.__code__.co_varnames)


def test_each_search_of_the_call_stack_is_listed():
    listed = {(name.partition(":")[0], re.split("[:.]", name)[-1]) for name in FRAMES}
    text = "".join(map(Path.read_text, Path(sp.__file__).with_name("integrations").glob("*.py")))
    calls = re.findall(r'locals_of\(f?"([^"]+)"((?:, "\w+")+)\)', text)
    searched = {
        (module.format(DCP=DCP, LIGHTNING=LIGHTNING), function)
        for module, functions in calls
        for function in re.findall(r"\w+", functions)
    }
    assert len(searched) > 10 and searched <= listed


def test_lightnings_loop_has_the_parts_that_are_read(tmp_path):
    from jobs import fits

    found = {}

    class Looker(fits.lightning.Callback):
        def on_train_batch_end(self, trainer, *_):
            paths = (
                "_combined_loader._mode _combined_loader.limits _data_fetcher.prefetch_batches "
                "_data_fetcher.length restarting epoch_progress.current.started "
                "epoch_progress.current.processed epoch_loop.batch_progress.is_last_batch "
                "epoch_loop.batch_progress.current.ready epoch_loop.batch_progress.total.completed"
            )
            found["loop"] = attrgetter(*paths.split())(trainer.fit_loop)
            found["saved"] = trainer.fit_loop.state_dict()["epoch_loop.batch_progress"]["current"]

    fits.fit(
        DataLoader(torch.ones(6), 3), max_epochs=1, callbacks=[Looker()], default_root_dir=tmp_path
    )
    assert found["loop"] == ("max_size_cycle", [2], 1, 2, False, 1, 0, True, 2, 1)
    assert found["saved"]["processed"] == 2


def test_a_checkpoint_asks_a_value_how_it_is_written():
    from torch.distributed.checkpoint.default_planner import create_default_local_save_plan

    class Asked(str):
        def __create_write_items__(self, key, value):
            return [(key, value)]

    assert create_default_local_save_plan({"a": Asked("b")}, True).items == [("a", "b")]


def test_a_part_of_a_mesh_knows_the_whole():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        mesh = init_device_mesh("cpu", (1, 1), mesh_dim_names=("dp", "tp"))
        assert mesh["dp"]._root_mesh is mesh
    finally:
        dist.destroy_process_group()


def test_a_hugging_face_shuffle_shows_its_seed():
    import datasets

    rows = datasets.Dataset.from_dict({"i": range(4)}).to_iterable_dataset()
    pipes = (datasets.interleave_datasets([rows, rows.shuffle(seed=seed)]) for seed in (0, 0, 1))
    first, same, other = map(find_shuffle_seeds, pipes)
    assert first == same != other
    assert find_shuffle_seeds(rows.map(dict)) is None
