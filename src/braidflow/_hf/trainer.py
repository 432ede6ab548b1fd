"""`Trainer`: the loop of transformers, with compiled steps and a mesh beneath it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
import transformers

from braidflow._base.context import replaced
from braidflow._base.errors import UnsupportedError
from braidflow._compiler.graph.graph import Graph
from braidflow._compiler.mesh.mesh import Mesh
from braidflow._hf.accelerator import MeshAccelerator
from braidflow._hf.arguments import adopt, refuse_unsupported
from braidflow._hf.checkpoints import CheckpointingTrainer
from braidflow._hf.layouts import Layouts, Settings
from braidflow._hf.loaders import SharedLoader
from braidflow._hf.steps import Steps
from braidflow._tensor.comm import world


class Trainer(CheckpointingTrainer):
    """A `transformers.Trainer` that compiles its steps, and is data parallel by default.

    `mesh` is a `Mesh`, or sizes such as `{"tensor": 2}`, to which `data` adds the other ranks.
    `zero` is a ZeRO stage, and `auto_parallel` searches for the layout. `configure` is called with
    each graph before it compiles, to make any other setting.
    """

    _settings = Settings()

    def __init__(
        self,
        *args: Any,
        mesh: Mesh | Mapping[str, int] | None = None,
        zero: int = 0,
        auto_parallel: bool = False,
        configure: Callable[[Graph], object] | None = None,
        **kwargs: Any,
    ) -> None:
        if (settings := Settings(mesh, zero, auto_parallel, configure)) != Settings():
            self._settings = settings
        super().__init__(*args, **kwargs)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        """Let a class take these keywords although another trainer is its first base."""
        super().__init_subclass__(**kwargs)
        if issubclass(next(base for base in cls.__mro__ if "__init__" in vars(base)), Trainer):
            return

        def initialize(self: Any, *args: Any, **kwargs: Any) -> None:
            names = kwargs.keys() & {field.name for field in dataclasses.fields(Settings)}
            self._settings = Settings(**{name: kwargs.pop(name) for name in names})
            super(cls, self).__init__(*args, **kwargs)

        cls.__init__ = initialize  # type: ignore[method-assign]

    @property
    def mesh(self) -> Mesh:
        """The mesh that the model and the batches are laid out on."""
        return self._layouts.mesh

    @property
    def graph(self) -> Graph | None:
        """The graph of `training_step`, once that has run, as for `graph.explain()`."""
        return self._steps.graphs.get("training_step")

    def create_accelerator_and_postprocess(self) -> None:
        adopt(self.args)
        self._layouts = Layouts(self._settings, self.args.device)
        refuse_unsupported(self.args, self._layouts.data_size)
        if getattr(self.model, "is_distributed_loading_by_transformers", False):
            raise UnsupportedError("load the model without tp_plan or distributed_config")
        if len(set(getattr(self.model, "hf_device_map", {}).values())) > 1:
            raise UnsupportedError("load the model without device_map, and pass mesh= or zero=")
        super().create_accelerator_and_postprocess()
        self.accelerator = MeshAccelerator(self._layouts, **self._accelerator_options)
        self.gather_function = self.accelerator.gather_for_metrics
        self._steps = Steps(self, self._layouts)

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        options = super()._build_accelerator_args(**kwargs) | {"dynamo_plugin": None}
        self._accelerator_options = options
        return options

    def _move_model_to_device(self, model: torch.nn.Module, device: torch.device) -> None:
        """On several ranks, a device gets only its shards, when the model is laid out."""
        if world.get_world_size() == 1:
            self._layouts.place_model(model)

    def get_total_train_batch_size(self, args: transformers.TrainingArguments) -> int:
        rows = self._train_batch_size * self.accelerator.batch_factor
        return rows * args.gradient_accumulation_steps

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        if isinstance(dataloader, SharedLoader):
            return dataloader.skipping(num_batches)
        return super().get_resumed_dataloader(dataloader, num_batches)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """Transformers repeats a batch's loss for each of its rows, and takes their number here."""
        rows = self.args.per_device_eval_batch_size * self.accelerator.batch_factor
        with replaced(self.args, per_device_eval_batch_size=rows):
            return super().evaluation_loop(*args, **kwargs)

    def hyperparameter_search(self, *args: Any, **kwargs: Any) -> Any:
        if world.get_world_size() > 1:
            raise UnsupportedError("hyperparameter_search needs a run of one process")
        return super().hyperparameter_search(*args, **kwargs)


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):
    """A `transformers.Seq2SeqTrainer` with the keywords of `Trainer`. It generates eagerly."""
