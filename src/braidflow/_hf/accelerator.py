"""An `Accelerator` for a rank that sees whole batches: it wraps, shards and gathers nothing."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from accelerate import Accelerator, DistributedType
from accelerate.data_loader import prepare_data_loader
from accelerate.utils import recursively_apply
from torch.utils import data

from braidflow._base import torch_internals
from braidflow._base.context import active_recorder
from braidflow._eager.collectives import barrier
from braidflow._eager.optim.gradients import clip_grad_norm_
from braidflow._hf.layouts import Layouts
from braidflow._hf.loaders import SharedLoader, widened
from braidflow._hf.updates import ShardOptimizer, clip_shards
from braidflow._tensor.comm import world
from braidflow._tensor.wrapper import layout_of


class MeshAccelerator(Accelerator):
    """For numbers there is one process. For printing, saving and waiting, ranks are real."""

    distributed_type = DistributedType.NO
    num_processes = 1
    use_distributed = False

    def __init__(self, layouts: Layouts, **options: Any) -> None:
        self.layouts = layouts
        super().__init__(**options)

    @property
    def device(self) -> torch.device:
        return self.layouts.device

    @property
    def process_index(self) -> int:
        return world.get_rank()

    @property
    def local_process_index(self) -> int:
        return world.get_local_rank()

    @property
    def is_main_process(self) -> bool:
        return self.process_index == 0

    @property
    def is_local_main_process(self) -> bool:
        return self.local_process_index == 0

    def print(self, *args: Any, **kwargs: Any) -> None:
        if self.is_local_main_process:
            print(*args, **kwargs)

    def wait_for_everyone(self) -> None:
        barrier()

    def main_process_first(self) -> contextlib.AbstractContextManager[None]:
        return _in_turn(self.is_main_process)

    def local_main_process_first(self) -> contextlib.AbstractContextManager[None]:
        return _in_turn(self.is_local_main_process)

    def prepare_model(
        self,
        model: torch.nn.Module,
        device_placement: bool | None = None,
        evaluation_mode: bool = False,
    ) -> torch.nn.Module:
        self.layouts.place_model(model)
        return super().prepare_model(model, device_placement=False, evaluation_mode=True)

    def prepare_optimizer(
        self, optimizer: torch.optim.Optimizer, device_placement: bool | None = None
    ) -> torch.optim.Optimizer:
        if not isinstance(optimizer, ShardOptimizer):
            optimizer = ShardOptimizer(optimizer, self.scaler)
        if optimizer not in self._optimizers:
            self._optimizers.append(optimizer)
        return optimizer

    def prepare_data_loader(
        self, data_loader: Any, device_placement: bool | None = None, **_: object
    ) -> Any:
        if getattr(data_loader, "_is_accelerate_prepared", False):
            return data_loader
        loader = prepare_data_loader(
            widened(data_loader, self.batch_factor),
            num_processes=1,
            process_index=0,
            use_seedable_sampler=self.use_seedable_sampler,
            data_seed=self.dataloader_config.data_seed,
            non_blocking=self.non_blocking,
        )
        is_stream = isinstance(loader.dataset, data.IterableDataset)
        device = None if device_placement is False else self.device
        return SharedLoader(loader, device, counts=is_stream and self.dispatch_batches is not False)

    @property
    def batch_factor(self) -> int:
        """How many of the batches that the arguments describe make one whole batch."""
        return 1 if self.split_batches else self.layouts.data_size

    def gather(self, tensor: Any) -> Any:
        return tensor if active_recorder() else self.layouts.whole(tensor)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        leaves = torch_internals.tree_flatten(input_data)[0]
        if active_recorder() or not all(isinstance(leaf, torch.Tensor) for leaf in leaves):
            return self.gather(input_data)
        return super().gather_for_metrics(input_data)  # This cuts the last batch's repeated loss.

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        return recursively_apply(torch.clone, self.gather(tensor))

    def pad_across_processes(self, tensor: Any, *args: object, **kwargs: object) -> Any:
        return tensor

    def clip_grad_norm_(
        self, parameters: Iterable[torch.Tensor], max_norm: float, norm_type: float = 2
    ) -> torch.Tensor:
        params = list(parameters)
        if not any(map(layout_of, params)):
            return super().clip_grad_norm_(params, max_norm, norm_type)
        self.unscale_gradients()
        if norm_type == 2 and not active_recorder():
            return clip_shards(params, max_norm)
        return self.gather(clip_grad_norm_(params, max_norm, norm_type))


@contextlib.contextmanager
def _in_turn(goes_first: bool) -> Iterator[None]:
    if not goes_first:
        barrier()
    yield
    if goes_first:
        barrier()
