"""Lightning fits that note what they are given, for one process or for a job."""

import warnings

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import shardpipe as sp

VALIDATION = "validation"


def rows():
    return sp.arange(22).shuffle().sharding_filter(uneven="drop")


class Model(lightning.LightningModule):
    def __init__(self, estimate):
        super().__init__()
        self.weight, self.seen, self.estimate = torch.nn.Parameter(torch.zeros(())), [], estimate

    def training_step(self, batch):
        self.seen.append([self.current_epoch, batch.tolist()])
        return self.weight * batch.sum()

    def validation_step(self, batch):
        self.seen.append([self.current_epoch, VALIDATION])

    def train_dataloader(self):
        return rows().loader(batch_size=3)

    def configure_optimizers(self):
        if self.estimate:  # as for a learning rate's schedule
            assert self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), 1.0)


def saves(folder):
    steps = ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=2)
    return [steps, ModelCheckpoint(folder, "{epoch}", save_top_k=-1)]


def fit(batches, checkpoint=None, *, validate=False, estimate=False, **options):
    """The trainer, and the epoch and the batch of each step."""
    options |= {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    options |= {"accelerator": "cpu", "num_sanity_val_steps": 0}
    options.setdefault("max_epochs", -1 if "max_steps" in options else 3)
    with warnings.catch_warnings(action="ignore"):  # its advice on workers and validation
        trainer = lightning.Trainer(enable_checkpointing="callbacks" in options, **options)
        held_out = [torch.zeros(1)] if validate else None
        trainer.fit(model := Model(estimate), batches, held_out, ckpt_path=checkpoint)
    return trainer, model.seen
