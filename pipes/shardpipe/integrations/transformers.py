"""A transformers `Trainer` that takes a sharded, batched pipe, and saves its state.

The stock one splits its data again and resumes by reading past batches. This one hands its loop a
loader with no length, so that the pipe alone decides where an epoch ends and a resume begins.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from shardpipe.core.errors import import_extra
from shardpipe.core.info import ENDLESS
from shardpipe.session import Session, session_of
from shardpipe.storage.atomic import save

if TYPE_CHECKING:
    import transformers
else:
    transformers = import_extra("transformers", "huggingface")

STATE_FILE = "shardpipe_state.json"
_OLDEST = 5, 27  # with 5.20, a run took more batches than its epochs had


class Trainer(transformers.Trainer):
    """`train_dataset` is a pipe of this rank's batches. Any other data set is treated as usual."""

    def __init__(self, *args: Any, **options: Any) -> None:
        if tuple(map(int, transformers.__version__.split(".")[:2])) < _OLDEST:
            raise ImportError(
                f"this Trainer needs transformers 5.27 or later, not {transformers.__version__}"
            )
        for given in *args, options.get("train_dataset"):
            if session := session_of(given):
                session.kept_from_accelerate = True
        super().__init__(*args, **options)
        self._epoch: float | None = None  # with the fraction delivered

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **options: Any) -> Any:
        if not (session := session_of(self.train_dataset)):
            return super().train(resume_from_checkpoint, *args, **options)
        self._check_split(session)
        folder, own, done = resume_from_checkpoint, self.args, 0
        if folder is True:  # with none there, the stock method says so
            folder = transformers.trainer_utils.get_last_checkpoint(own.output_dir)  # type: ignore[no-untyped-call]
        if folder:
            done = json.loads(Path(folder, "trainer_state.json").read_bytes())["global_step"]
        if folder and not own.ignore_data_skip:
            session.load_state_dict(_read_state(Path(folder, STATE_FILE)))
        before = own.max_steps, own.ignore_data_skip
        if own.max_steps < 0:
            own.max_steps = done + self._count_steps_left(session)
        own.ignore_data_skip = True
        try:
            return super().train(resume_from_checkpoint, *args, **options)
        finally:
            own.max_steps, own.ignore_data_skip = before

    def get_train_dataloader(self) -> Any:
        if not session_of(self.train_dataset):
            return super().get_train_dataloader()
        return _Passes(self)

    def log(self, *args: Any, **options: Any) -> None:
        if self._epoch is not None:  # its own count is of passes since the resume
            self.state.epoch = self._epoch
        super().log(*args, **options)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """All ranks call this first for each checkpoint, so none is finished without the state."""
        super().save_model(output_dir, _internal_call)
        if not (output_dir and _internal_call and (session := session_of(self.train_dataset))):
            return
        texts: list[Any] = [json.dumps(session.state_dict())] * self.args.world_size
        if self.args.world_size > 1:
            dist.all_gather_object(texts, texts[0])
        if self.args.should_save:
            states = list(map(json.loads, dict.fromkeys(texts)))  # streams differ by rank
            save(
                Path(output_dir, STATE_FILE),
                json.dumps(states[0] if len(states) == 1 else states).encode(),
            )

    def _check_split(self, session: Session) -> None:
        ranks, config = self.args.world_size, getattr(self.accelerator, "parallelism_config", None)
        ranks = config.dp_replicate_size * config.dp_shard_size if config else ranks
        if (shards := session.bound().info.ranks) != ranks:
            raise ValueError(
                f"this job has {ranks} data-parallel ranks, and the pipe is split among {shards}; "
                "give it sharding_filter(), with mesh= under tensor or context parallelism"
            )

    def _count_steps_left(self, session: Session) -> int:
        """To the end of `num_train_epochs`, at this job's ranks and batch size."""
        every = self.args.gradient_accumulation_steps
        size, left = session.bound().info.size, session.left()
        if size is None or size == ENDLESS or left is None:
            raise ValueError("this pipe's length is endless or unknown, so set max_steps")
        epochs = self.args.num_train_epochs - session.epochs.peek().epoch - 1
        return max(math.ceil(epochs * math.ceil(size / every)) + math.ceil(left / every), 0)


class _Passes:
    """Each iteration is a pass of the pipe."""

    def __init__(self, trainer: Trainer) -> None:
        pipe: Any = trainer.train_dataset
        self.dataset, self._trainer = pipe, trainer
        self._loader = pipe.loader(num_workers=trainer.args.dataloader_num_workers)

    def __iter__(self) -> Iterator[Any]:
        trainer, session = self._trainer, self.dataset._session
        # A state from an epoch's last step leaves an empty pass, at which the loop would stop.
        for _ in range(2 * (trainer.state.global_step < trainer.args.max_steps)):
            epoch, size, left = (
                session.epochs.peek().epoch,
                session.bound().info.size,
                session.left(),
            )
            count = 0
            for count, batch in enumerate(self._loader, 1):
                known = size and size != ENDLESS and left is not None
                trainer._epoch = epoch + ((size - left + count) / size if known else 0)
                yield batch
            if count:
                return


def _read_state(path: Path) -> Any:
    if not path.exists():
        raise FileNotFoundError(
            f"{path} is missing, so the pipe cannot tell which rows were used. To go on with its "
            "first rows, or from a state that you have loaded, set ignore_data_skip=True"
        )
    return json.loads(path.read_bytes())
