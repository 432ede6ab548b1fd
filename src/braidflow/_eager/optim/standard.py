"""The optimizers that OneFlow ships, and the means for a graph to run their steps itself.

Their update rules are in `updates.py`.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Sequence
from itertools import chain
from operator import is_, methodcaller
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from braidflow._base import torch_internals
from braidflow._base.errors import ArgumentError, OptimizerError
from braidflow._eager.optim.offload import OFFLOADING, for_slots_of, slot_home
from braidflow._eager.optim.optimizer import Optimizer, Parameters, ParamGroup
from braidflow._eager.optim.slots import ensure_slots, laid_out_like
from braidflow._eager.optim.updates import ALGORITHMS, Algorithm, Options, Slots
from braidflow._tensor.layout.layout import Layout
from braidflow._tensor.wrapper import local_piece

_NON_NEGATIVE_OPTIONS = (
    "lr",
    "eps",
    "weight_decay",
    "momentum",
    "alpha",
    "lr_decay",
    "initial_accumulator_value",
    "lars_coefficient",
)

_values = methodcaller("values")
_AnyOptimizer = TypeVar("_AnyOptimizer", bound=torch.optim.Optimizer)
_compiled_with: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
"""The optimizers whose slots a plan may hold on to."""


class StandardOptimizer(Optimizer):
    """An optimizer whose whole update is one `Algorithm`, which a graph can run as well."""

    _algorithm: ClassVar[Algorithm]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters that have a gradient. Return the result of `closure`, run first."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad(), torch_internals.no_subclass_functions():
            for group in self.param_groups:
                self._update(group, self._steps_done + 1)
        self._steps_done += 1
        return loss

    def _update(self, group: ParamGroup, step: int) -> None:
        params = [param for param in group.parameters if param.grad is not None]
        grads = [laid_out_like(_dense_grad(param), param) for param in params]
        slots = ensure_slots(self, self._algorithm, group, params)
        if not self._algorithm.elementwise:
            self._algorithm.kernel(params, grads, slots, group, step)
            return
        shards = {name: _shards(column) for name, column in slots.items()}
        kernel = for_slots_of(self, self._algorithm).kernel
        kernel(_shards(params), _shards(grads), shards, group, step)
        # Autograd's check for overwritten values sees neither fused kernels nor writes to shards.
        torch.autograd.graph.increment_version(params)

    def _check_group(self, group: ParamGroup) -> None:
        super()._check_group(group)
        for name in _NON_NEGATIVE_OPTIONS:
            if name in self.defaults and not group[name] >= 0:
                raise ArgumentError(f"{name} must be at least 0, not {group[name]}")
        if "betas" in self.defaults:
            betas = group["betas"]
            if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
                raise ArgumentError(f"betas must be two numbers in [0, 1), not {betas}")
        if any(param.is_complex() for param in group.parameters):
            raise ArgumentError("complex parameters need an optimizer from torch.optim")

    def _load_slots(self, slots: dict[str, Any], param: Tensor) -> dict[str, object]:
        # Every slot here has its parameter's shape, so a wrong shape can be refused at once.
        home = slot_home(self, param)
        fitted = {name: laid_out_like(slot, home) for name, slot in slots.items()}
        return super()._load_slots(fitted, home)


def _dense_grad(param: Tensor) -> Tensor:
    grad = param.grad
    assert grad is not None
    return grad.to_dense() if grad.is_sparse else grad


def _shards(tensors: list[Tensor]) -> list[Tensor]:
    return [local_piece(tensor) for tensor in tensors]


class SGD(StandardOptimizer):
    """Gradient descent. The momentum buffer starts at zero, so the first step is dampened too.

    `fused` changes nothing: the update is always fused.
    """

    _algorithm = ALGORITHMS["sgd"]

    def __init__(
        self,
        params: Parameters,
        lr: float = 0.001,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        maximize: bool = False,
        fused: bool = False,
    ) -> None:
        options = {"lr": lr, "momentum": momentum, "dampening": dampening}
        switches = {"nesterov": nesterov, "maximize": maximize, "fused": fused}
        super().__init__(params, {**options, "weight_decay": weight_decay, **switches})


class _AdamFamily(StandardOptimizer):
    def __init__(
        self,
        params: Parameters,
        lr: float = 0.001,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        do_bias_correction: bool = True,
        fused: bool = False,
    ) -> None:
        options = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        switches = {"amsgrad": amsgrad, "do_bias_correction": do_bias_correction, "fused": fused}
        super().__init__(params, {**options, **switches})


class Adam(_AdamFamily):
    """Adam, with the weight decay added to the gradient.

    `fused` changes nothing: the update is always fused.
    """

    _algorithm = ALGORITHMS["adam"]


class AdamW(_AdamFamily):
    """Adam with decoupled weight decay, which defaults to 0 where PyTorch has 0.01.

    `fused` changes nothing: the update is always fused.
    """

    _algorithm = ALGORITHMS["adamw"]


class RMSprop(StandardOptimizer):
    """RMSprop, dividing by `sqrt(v + eps)` where PyTorch has `sqrt(v) + eps`."""

    _algorithm = ALGORITHMS["rmsprop"]

    def __init__(
        self,
        params: Parameters,
        lr: float = 0.001,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0.0,
        centered: bool = False,
    ) -> None:
        _refuse_momentum(momentum)
        options = {"lr": lr, "alpha": alpha, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, {**options, "centered": centered})

    def _check_group(self, group: ParamGroup) -> None:
        super()._check_group(group)
        _refuse_momentum(group.get("momentum", 0.0))


def _refuse_momentum(momentum: float) -> None:
    if momentum:
        raise ArgumentError("RMSprop has no momentum; torch.optim.RMSprop does")


class Adagrad(StandardOptimizer):
    """Adagrad: each element's rate shrinks with the sum of its squared gradients."""

    _algorithm = ALGORITHMS["adagrad"]

    def __init__(
        self,
        params: Parameters,
        lr: float = 0.001,
        lr_decay: float = 0.0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0.0,
        eps: float = 1e-10,
    ) -> None:
        options = {"lr": lr, "lr_decay": lr_decay, "weight_decay": weight_decay, "eps": eps}
        options["initial_accumulator_value"] = initial_accumulator_value
        super().__init__(params, options)


class Adadelta(StandardOptimizer):
    """Adadelta: steps scaled by the ratio of recent steps to recent gradients."""

    _algorithm = ALGORITHMS["adadelta"]

    def __init__(
        self,
        params: Parameters,
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        maximize: bool = False,
    ) -> None:
        options = {"lr": lr, "rho": rho, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, {**options, "maximize": maximize})

    def _check_group(self, group: ParamGroup) -> None:
        super()._check_group(group)
        if not 0 <= group["rho"] <= 1:
            raise ArgumentError(f"rho must be between 0 and 1, not {group['rho']}")


class LAMB(StandardOptimizer):
    """Adam's direction, rescaled for each tensor to the norm of that tensor."""

    _algorithm = ALGORITHMS["lamb"]

    def __init__(
        self,
        params: Parameters,
        lr: float = 0.001,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        adam_w_mode: bool = True,
        do_bias_correction: bool = True,
        amsgrad: bool = False,
    ) -> None:
        options = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        switches = {"adam_w_mode": adam_w_mode, "do_bias_correction": do_bias_correction}
        super().__init__(params, {**options, **switches, "amsgrad": amsgrad})

    def _check_group(self, group: ParamGroup) -> None:
        super()._check_group(group)
        if group["amsgrad"]:
            raise OptimizerError("LAMB has no amsgrad variant")


class LARS(StandardOptimizer):
    """Momentum, with each tensor's rate scaled by its norm over that of its gradient."""

    _algorithm = ALGORITHMS["lars"]

    def __init__(
        self,
        params: Parameters,
        lr: float = 0.001,
        momentum: float = 0.9,
        eps: float = 1e-9,
        weight_decay: float = 0,
        lars_coefficient: float = 1e-4,
    ) -> None:
        options = {"lr": lr, "momentum": momentum, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, {**options, "lars_coefficient": lars_coefficient})


class Stepper:
    """What a graph needs to do the work of `optimizer.step()` itself."""

    def __init__(self, optimizer: torch.optim.Optimizer, algorithm: Algorithm) -> None:
        self.algorithm = for_slots_of(optimizer, algorithm)
        self._optimizer = optimizer
        self._state: list[object] = []
        # The slots' names, the parameters' shards and the slots' shards, by first parameter.
        self._cached: dict[int, tuple[dict[str, float], list[Tensor], Slots]] = {}

    def notice_changes(self) -> None:
        """Drop the cached slots if part of `optimizer.state` was replaced. Call at each step."""
        if not _same(self._current_state(), self._state):
            self._cached.clear()

    def slots(
        self, group: Options, params: list[Tensor], shares: Sequence[Layout | None] = ()
    ) -> Slots:
        """This rank's shards of the slots of `params`, as `optimizer.state` holds them now."""
        # A parameter whose update is shared out gets a new alias of its shard at each step.
        shards = params if any(shares) else [*map(local_piece, params)]
        names = self.algorithm.slots(group)
        cached = self._cached.get(id(params[0]))
        if cached is None or cached[0] != names or not _same(cached[1], shards):
            _compiled_with.add(self._optimizer)
            whole = ensure_slots(self._optimizer, self.algorithm, group, params, shares)
            slots = {name: list(map(local_piece, column)) for name, column in whole.items()}
            cached = self._cached[id(params[0])] = names, shards, slots
            self._state = self._current_state()
        return cached[2]

    def _current_state(self) -> list[object]:
        state = self._optimizer.state
        return [*state, *chain.from_iterable(map(_values, state.values()))]

    @property
    def next_step(self) -> int:
        """The number of the coming update, from 1. PyTorch's Adam counts in its slots instead."""
        return self._optimizer._steps_done + 1 if isinstance(self._optimizer, Optimizer) else 0

    def advance(self) -> None:
        """Count an update that has been made."""
        torch_internals.mark_stepped(self._optimizer)
        if isinstance(self._optimizer, Optimizer):
            self._optimizer._steps_done += 1


def _same(first: Sequence[object], second: Sequence[object]) -> bool:
    return len(first) == len(second) and all(map(is_, first, second))


def stepper_for(optimizer: torch.optim.Optimizer) -> Stepper | None:
    """Return a stepper for the optimizer, or None if only its own `step()` can do its work."""
    if torch_internals.has_step_hooks(optimizer):
        return None
    if isinstance(optimizer, StandardOptimizer) and inherits_step(optimizer, StandardOptimizer):
        algorithm = optimizer._algorithm
        return Stepper(optimizer, algorithm) if algorithm.elementwise else None
    if (
        isinstance(optimizer, torch.optim.Adam)
        and inherits_step(optimizer, torch.optim.Adam)
        and all(map(_is_plain_adam_group, optimizer.param_groups))
    ):
        return Stepper(optimizer, ALGORITHMS["torch_adam"])
    return None


def offload_state(optimizer: _AnyOptimizer) -> _AnyOptimizer:
    """Keep an optimizer's state in host memory although its parameters are on a GPU. Return it.

    Call this before a graph compiles with the optimizer. Each update copies the state both ways.
    """
    if not isinstance(optimizer, torch.optim.Optimizer) or stepper_for(optimizer) is None:
        raise OptimizerError(
            f"the state of this {type(optimizer).__name__} cannot be offloaded: use Adam or AdamW "
            "of torch.optim, or one of flow.optim but LAMB, LARS and LBFGS, with no step hooks"
        )
    if optimizer in _compiled_with and optimizer not in OFFLOADING:
        raise OptimizerError("call offload_state before the first call of a graph or Trainer")
    if not isinstance(optimizer, StandardOptimizer) and optimizer not in OFFLOADING:
        torch_internals.add_own_step_hook(_refuse_own_step, optimizer)
    OFFLOADING.add(optimizer)
    return optimizer


def _refuse_own_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if any(not p.is_cpu for group in optimizer.param_groups for p in group["params"]):
        raise OptimizerError(
            f"{type(optimizer).__name__}.step() cannot use offloaded state: step it in a graph or "
            "a Trainer, with no step hooks, or take the optimizer from flow.optim"
        )


def inherits_step(optimizer: torch.optim.Optimizer, base: type[torch.optim.Optimizer]) -> bool:
    # PyTorch wraps `step` on each class that it instantiates.
    return inspect.unwrap(type(optimizer).step) is inspect.unwrap(base.step)


def _is_plain_adam_group(group: Options) -> bool:
    return not (
        group["capturable"]
        or group["differentiable"]
        or any(isinstance(value, Tensor) for value in (group["lr"], *group["betas"]))
        or any(param.is_complex() for param in group["params"])
    )


class LBFGS(torch.optim.LBFGS, Optimizer):
    """PyTorch's L-BFGS, with OneFlow's groups and saved state. Its `step` takes a closure."""

    def _load_slots(self, slots: dict[str, Any], param: Tensor) -> dict[str, object]:
        # The history spans all parameters, so none of it has the layout of one.
        def placed(saved: Tensor) -> Tensor:
            return laid_out_like(saved.detach().clone(), param.new_empty(saved.shape))

        return torch_internals.tree_map_only(Tensor, placed, slots)
