"""A trainer's `training_step` and `prediction_step`, as graphs."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch
from accelerate.utils import recursively_apply
from accelerate.utils.memory import clear_device_cache

from braidflow._base.context import active_recorder, replaced
from braidflow._compiler.graph.free_sizes import Shapes
from braidflow._compiler.graph.graph import Graph
from braidflow._compiler.mesh.contents import outline_of
from braidflow._hf.layouts import Layouts, is_laid_out
from braidflow._hf.trl_adapter import TrlAdapter
from braidflow._hf.updates import reduce_partial_gradients
from braidflow._tensor.creation import checksum


class Steps:
    """Its methods take the place of a trainer's, and run those of the trainer's class compiled.

    As attributes of the instance they come before any subclass's, whatever the order of its bases.
    """

    def __init__(self, trainer: Any, layouts: Layouts) -> None:
        self._trainer, self._layouts = trainer, layouts
        self._model: torch.nn.Module | None = None
        self.graphs: dict[str, Graph] = {}
        """By the name of the method."""
        self._logs: list[tuple[tuple[object, ...], dict[str, object]]] | None = None
        """The calls of `log` in the step that is being recorded."""
        self._batches_in_update = torch.ones((), dtype=torch.int64, device=trainer.args.device)
        self._coming: list[tuple[object, object]] = []
        """The arguments of the present update's calls of `training_step`."""
        self._placed: list[tuple[bytes, Any]] = []
        """Those of the later calls, laid out ahead, each with what it held then."""
        for name in ("get_batch_samples", "training_step", "prediction_step", "log"):
            setattr(trainer, name, getattr(self, name))

    def get_batch_samples(self, *args: object, **kwargs: object) -> Any:
        batches, count = type(self._trainer).get_batch_samples(self._trainer, *args, **kwargs)
        if isinstance(count, int | float):  # Each number would get its own plan.
            count = torch.tensor(count, device=self._trainer.args.device)
        self._coming, self._placed = [(batch, count) for batch in batches], []
        return batches, count

    def training_step(
        self,
        model: torch.nn.Module,
        inputs: Mapping[str, object],
        num_items_in_batch: torch.Tensor | float | None = None,
    ) -> torch.Tensor:
        trainer, args = self._trainer, self._trainer.args
        model.train()
        batch = self._place(model, (inputs, num_items_in_batch))
        count = self._batches_in_update.fill_(
            getattr(trainer, "current_gradient_accumulation_steps", 1)
        )
        # As they are, these would make the plan depend on the step's number.
        with (
            replaced(args, torch_empty_cache_steps=None),
            replaced(trainer, current_gradient_accumulation_steps=count),
        ):
            loss = self._call("training_step", model, *batch)
        if trainer.accelerator.sync_gradients:
            modules = torch.nn.ModuleList(self._modules(model).values())
            reduce_partial_gradients([*modules.parameters()])
        if (every := args.torch_empty_cache_steps) and trainer.state.global_step % every == 0:
            clear_device_cache()
        return loss

    def prediction_step(
        self,
        model: torch.nn.Module,
        inputs: Mapping[str, object],
        prediction_loss_only: bool,
        *args: object,
        **kwargs: object,
    ) -> Any:
        trainer, layouts = self._trainer, self._layouts
        args = layouts.place_batch(model, inputs), prediction_loss_only, *args
        if getattr(trainer.args, "predict_with_generate", False) and not prediction_loss_only:
            return layouts.whole(type(trainer).prediction_step(trainer, model, *args, **kwargs))
        return self._call("prediction_step", model, *args, **kwargs)

    def log(self, *args: object, **kwargs: object) -> None:
        if active_recorder() and self._logs is not None:
            self._logs.append((args, kwargs))
        else:
            type(self._trainer).log(self._trainer, *args, **kwargs)

    def _place(self, model: torch.nn.Module, arguments: tuple[object, object]) -> Any:
        """To lay a batch out, the ranks compare it. So they do that for a whole update at once."""
        place = functools.partial(self._layouts.place_batch, model)
        if self._placed:
            contents, batch = self._placed.pop(0)
            return batch if contents == _contents(arguments) else place(arguments)
        if self._coming and self._coming[0][0] is arguments[0] and is_laid_out(model):
            self._placed = [(_contents(each), place(each)) for each in self._coming[1:]]
        return place(arguments)

    def _call(self, name: str, model: torch.nn.Module, /, *args: object, **kwargs: object) -> Any:
        if model is not self._model:  # `model_init` makes one for each run.
            self._model, self._trl, self.graphs = model, TrlAdapter(self._trainer), {}
        if name not in self.graphs:
            self.graphs[name] = self._graph(name, model)
        with self._trl.in_place():
            result, metrics, logs = self._layouts.whole(self.graphs[name](*args, **kwargs))
        self._trl.merge(metrics)
        for log_args, log_kwargs in logs:
            self.log(*log_args, **log_kwargs)
        return result

    def _graph(self, name: str, model: torch.nn.Module) -> Graph:
        trainer, method = self._trainer, getattr(type(self._trainer), name)

        # The guards do not watch braidflow's own code. As a default, the trainer is in their sight.
        def step(*args: object, owner: object = trainer, **kwargs: object) -> object:
            self._logs = []
            result, metrics = self._trl.gather(lambda: method(owner, model, *args, **kwargs))
            logs, self._logs = self._logs, None
            return result, metrics, logs

        step.__name__ = name
        graph = Graph.trace(step)
        for attribute, module in self._modules(model).items():
            setattr(graph, attribute, module)
        if name == "training_step":
            graph.config._training = True  # Or the recording would start again at `backward`.
            graph.config._coming_shapes = list(map(_shapes, self._coming))
            accumulation = trainer.accelerator.gradient_state.plugin_kwargs
            waits = not accumulation.get("sync_each_batch")
            waits &= trainer.args.gradient_accumulation_steps > 1
            graph.config._set("accumulation", leaves_partial_sums=waits)
        args = trainer.args
        self._layouts.configure(graph, args.per_device_train_batch_size, args.torch_compile)
        return graph

    def _modules(self, model: torch.nn.Module) -> dict[str, torch.nn.Module]:
        """Return the model, and others of the trainer's, such as a reference model or a teacher."""
        others = {
            attribute: other
            for attribute, other in vars(self._trainer).items()
            if isinstance(other, torch.nn.Module) and other is not model
            if getattr(other, "_is_accelerate_prepared", False)
        }
        return {"model": model, **others}


def _shapes(arguments: object) -> Shapes:
    shapes: list[tuple[int, ...]] = []
    recursively_apply(lambda tensor: shapes.append(tuple(tensor.shape)), arguments)
    return tuple(shapes)


def _contents(arguments: object) -> bytes:
    return outline_of(arguments, lambda x: f"{x.dtype} {tuple(x.shape)} {checksum(x)}", [])
