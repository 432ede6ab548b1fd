"""A whole run through `Trainer`: that of transformers, or braidflow's subclass."""

from __future__ import annotations

import importlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import transformers

from benchmarks import published
from benchmarks.models import Batch
from benchmarks.workloads import Workload

_MICRO_BATCHES = 2
_PADDING = {"input_ids": 0, "attention_mask": 0, "labels": -100}


@dataclass(frozen=True)
class TrainerLoop:
    workload: Workload
    is_braidflow: bool
    compiles: bool

    def run(self, batches: Sequence[Batch], after_step: Callable[[float | None], None]) -> None:
        model, ranks, folder = (
            self.workload.model,
            self.workload.ranks,
            os.environ["BENCHMARK_FOLDER"],
        )
        has_group = ranks > 1 and not self.is_braidflow
        if has_group:  # A file, because PyTorch's TCP store listens on every interface.
            rank = int(os.environ["RANK"])
            dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
        for_ddp = {"ddp_find_unused_parameters": False, "ddp_broadcast_buffers": False}
        args = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=model.labels[0] // _MICRO_BATCHES // ranks,
            gradient_accumulation_steps=_MICRO_BATCHES,
            num_train_epochs=1,
            train_sampling_strategy="sequential",
            learning_rate=model.adamw["lr"],
            weight_decay=model.adamw["weight_decay"],
            lr_scheduler_type="constant",
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=not self.is_braidflow,  # It would start a group that braidflow has no use for.
            dataloader_pin_memory=False,
            torch_compile=self.compiles,
            **({} if self.is_braidflow else for_ddp),
        )

        class Report(transformers.TrainerCallback):
            def on_log(self, *_: object, logs: dict[str, float], **__: object) -> None:
                if "loss" in logs:
                    after_step(logs["loss"])

        library = importlib.import_module("braidflow.hf") if self.is_braidflow else transformers
        rows = [row for batch in batches for row in _rows(batch)]
        library.Trainer(published.llama(model), args, _padded, rows, callbacks=[Report()]).train()
        if has_group:
            dist.destroy_process_group()


def _rows(batch: Batch) -> list[dict[str, torch.Tensor]]:
    """Without padding, as a dataset holds them."""
    columns = {**batch[0], "labels": batch[1]}
    return [
        {name: torch.from_numpy(column[row, :length]) for name, column in columns.items()}
        for row, length in enumerate(columns["attention_mask"].sum(1))
    ]


def _padded(rows: list[dict[str, torch.Tensor]]) -> dict[str, Any]:
    return {
        name: torch.nn.utils.rnn.pad_sequence([row[name] for row in rows], True, value)
        for name, value in _PADDING.items()
    }
