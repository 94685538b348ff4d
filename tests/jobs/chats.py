"""One rank of a chat fine-tuning job: chats.py FOLDER KIND STOP [CHECKPOINT]."""

import json
import os
import sys
from pathlib import Path

import torch
import transformers

import shardpipe as sp
from shardpipe.integrations.transformers import Trainer

COUNT, FIRST_ID = 90, 10


def chat(number):
    """Its first token tells which it is, and only its second half has labels."""
    ids = [FIRST_ID + number, *((number + i) % FIRST_ID for i in range(3 + number % 7))]
    return {"input_ids": ids, "labels": [-100] * (len(ids) // 2) + ids[len(ids) // 2 :]}


def make_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=128, num_hidden_layers=1, use_cache=False, **sizes)
    return transformers.LlamaForCausalLM(config)


def main(folder, kind, stop, checkpoint=None):
    rows, steps = sp.read_parquet(f"{folder}/chats.parquet").shuffle(), []
    columns = "input_ids", "labels"
    if kind == "indexed":
        packs = rows.pack(24, columns, method="best_fit").sharding_filter(uneven="pad")
    else:
        packs = rows.cycle().sharding_filter().filter(bool)

    class Noting(Trainer):
        def training_step(self, model, inputs, *others):
            ids = inputs["input_ids"].flatten()
            ends = inputs["cu_seq_lens_q"][1:] - 1
            trained = (ids[inputs["cu_seq_lens_q"][:-1]] - FIRST_ID)[inputs["labels"][0, ends] >= 0]
            steps.append([self.state.global_step, trained.tolist()])
            return super().training_step(model, inputs, *others)

    class Stop(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **others):
            if state.global_step == int(stop):
                control.should_save = control.should_training_stop = True

    arguments = transformers.TrainingArguments(
        f"{folder}/out",
        num_train_epochs=2,
        max_steps=-1 if kind == "indexed" else 99,
        gradient_accumulation_steps=2,
        learning_rate=0,
        logging_steps=1,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        average_tokens_across_devices=True,
    )
    batches = packs.batch(2).collate(format="transformers")
    trainer = Noting(make_model(), arguments, train_dataset=batches, callbacks=[Stop()])
    trainer.train(checkpoint)
    logs = [entry for entry in trainer.state.log_history if "loss" in entry]
    report = {"steps": steps, "logs": logs}
    Path(folder, f"{stop}-{os.environ['RANK']}.json").write_text(json.dumps(report))
    if torch.distributed.is_initialized():  # or gloo's threads can abort the exit
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
