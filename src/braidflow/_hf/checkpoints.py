"""The methods of `Trainer` that save and load, for a model that is laid out."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME

from braidflow._base.context import replaced
from braidflow._base.errors import NoCheckpointError
from braidflow._checkpoint.loading import load
from braidflow._checkpoint.pretrained import load_pretrained
from braidflow._checkpoint.restoring import optimizer_state
from braidflow._checkpoint.saving import save
from braidflow._eager.collectives import barrier
from braidflow._hf.layouts import is_laid_out
from braidflow._tensor.comm import world

_SHARDED_OPTIMIZER = "optimizer"


class CheckpointingTrainer(transformers.Trainer):
    """Writes transformers' own checkpoints, but for the optimizer's state, which is sharded."""

    model: Any
    optimizer: Any
    lr_scheduler: Any

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        if not is_laid_out(self.model):
            return super()._save(output_dir, state_dict)
        if state_dict is None and not hasattr(self.model, "save_pretrained"):
            state_dict = self.accelerator.gather(self.model.state_dict())
        # With this flag, every rank calls `save_pretrained`.
        with replaced(self, is_distributed_loading_by_transformers=True):
            super()._save(output_dir, state_dict)
        barrier()

    def _save_checkpoint(self, model: torch.nn.Module, trial: Any) -> None:
        super()._save_checkpoint(model, trial)
        barrier()  # Rank 0 has finished this checkpoint, and removed older ones.

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not is_laid_out(self.model):
            return super()._save_optimizer_and_scheduler(output_dir)
        state = optimizer_state(self.optimizer.optimizer)
        save(state, Path(output_dir, _SHARDED_OPTIMIZER), None, True, False)
        if self.args.should_save:
            Path(output_dir, OPTIMIZER_NAME).unlink(missing_ok=True)  # An earlier run's.
            torch.save(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))

    def _save_rng_state(self, output_dir: str) -> None:
        """The ranks' generators are in step, so one file serves any number of them."""
        if world.get_rank() == 0:
            with replaced(self.args.distributed_state, num_processes=1):
                super()._save_rng_state(output_dir)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if not os.path.isdir(resume_from_checkpoint):  # It must not be taken for a name on the hub.
            raise NoCheckpointError(f"{resume_from_checkpoint}: there is no such folder")
        load_pretrained(self.model if model is None else model, resume_from_checkpoint)

    def _load_best_model(self) -> None:
        self._load_from_checkpoint(str(self.state.best_model_checkpoint))

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        paths = [Path(checkpoint, name) for name in (OPTIMIZER_NAME, _SHARDED_OPTIMIZER)]
        if saved := next(filter(Path.exists, paths), None):  # `save_only_model` leaves neither.
            load(saved, into=self.optimizer.optimizer)
            schedule = torch.load(Path(checkpoint, SCHEDULER_NAME), weights_only=True)
            self.lr_scheduler.load_state_dict(schedule)

    def _load_rng_state(self, checkpoint: str | None) -> None:
        """Of a checkpoint with a file for each rank, all take the first."""
        has_one_file = os.path.exists(os.path.join(checkpoint or "", "rng_state.pth"))
        count = 1 if has_one_file else 2
        with replaced(self.args.distributed_state, num_processes=count, process_index=0):
            super()._load_rng_state(checkpoint)
