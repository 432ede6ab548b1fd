"""The optimizers of a train function.

`minimize` records the gradients in the function's body. The update is then made by one of the eager
optimizers, which each class here configures.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial, reduce
from typing import Any, TypedDict, Unpack

import torch

from braidflow._base import torch_internals
from braidflow._base.errors import ArgumentError, FunctionError, VariableError
from braidflow._base.missing_names import FixedAttributes
from braidflow._compiler.runtime.optimizers import LossScale
from braidflow._eager.optim import standard
from braidflow._eager.optim.gradients import GradScaler, StaticGradScaler
from braidflow._eager.optim.standard import StandardOptimizer
from braidflow._eager.optim.updates import Algorithm, Options, Slots, Tensors
from braidflow._oneflow.global_function import state
from braidflow._oneflow.global_function.body import Body, body, is_training
from braidflow._oneflow.global_function.function_config import FunctionAttribute
from braidflow._oneflow.global_function.optimizer.grad_clipping import by_global_norm
from braidflow._oneflow.global_function.optimizer.schedulers import (
    PiecewiseConstantScheduler,
    Schedule,
    Scheduler,
)
from braidflow._oneflow.scopes import lazy_mode
from braidflow._tensor.clipping import beside, clip_coefficient

Patterns = str | Sequence[str] | None
"""Regular expressions that are searched for in variables' names."""


class _SharedOptions(TypedDict, total=False):
    """The keyword arguments that every optimizer takes."""

    grad_clipping: by_global_norm | None
    loss_scale_factor: float | None
    loss_scale_policy: GradScaler | StaticGradScaler | None
    variables: Sequence[str] | Callable[[], Sequence[str]] | None


class Optimizer(FixedAttributes):
    """The base of all. `make` builds the eager optimizer from parameter groups."""

    def __init__(
        self,
        make: Callable[[list[dict[str, Any]]], torch.optim.Optimizer],
        lr_scheduler: Scheduler,
        *,
        grad_clipping: by_global_norm | None = None,
        loss_scale_factor: float | None = None,
        loss_scale_policy: GradScaler | StaticGradScaler | None = None,
        variables: Sequence[str] | Callable[[], Sequence[str]] | None = None,
    ) -> None:
        if not isinstance(lr_scheduler, Scheduler):
            raise ArgumentError(
                f"an optimizer takes a scheduler, not {lr_scheduler!r}; "
                "a fixed rate is PiecewiseConstantScheduler([], [rate])"
            )
        if not isinstance(grad_clipping, by_global_norm | None):
            raise ArgumentError(f"grad_clipping is a by_global_norm(), not {grad_clipping!r}")
        if not isinstance(loss_scale_policy, GradScaler | StaticGradScaler | None):
            raise ArgumentError(f"expected a policy of loss_scale, not {loss_scale_policy!r}")
        if loss_scale_factor is not None:
            if loss_scale_policy is not None:
                raise ArgumentError("give loss_scale_factor or loss_scale_policy, not both")
            loss_scale_policy = StaticGradScaler(loss_scale_factor)
        self._make, self._scheduler, self._clipping = make, lr_scheduler, grad_clipping
        self._policy, self._variables = loss_scale_policy, variables
        self._decay_of: Callable[[str], float] = lambda name: 0.0

    def minimize(self, loss: torch.Tensor | Sequence[torch.Tensor]) -> None:
        """Have each call take one step on the mean of the loss, or the sum of the losses' means."""
        current = body("minimize()")
        if not is_training():
            raise FunctionError('minimize() needs global_function(type="train")')
        losses: list[Any] = list(loss) if isinstance(loss, (list, tuple)) else [loss]
        if not losses or not all(isinstance(each, torch.Tensor) for each in losses):
            raise ArgumentError(f"minimize() takes a blob or a list of them, not {loss!r}")
        losses += [each for each in current.added_losses if not any(each is x for x in losses)]
        names = self._variable_names(current)
        blobs = [current.fed_variables[name] for name in names]
        total = reduce(torch.add, [_mean(each) for each in losses])
        hooks = []
        if self._policy is not None:
            total = total * self._loss_scale(current, total.device)
            scales = {blob.device: self._loss_scale(current, blob.device) for blob in blobs}
            hooks = [blob.register_hook(lambda grad: grad / scales[grad.device]) for blob in blobs]
        if blobs and total.requires_grad:
            total.backward(retain_graph=True, inputs=blobs)
        for hook in hooks:
            hook.remove()
        if all(blob.grad is None for blob in blobs):
            raise FunctionError("the loss depends on no variable that is to be trained")
        current.minimized.append((self, names))
        current.losses.update({id(each): each for each in losses})

    def _set_weight_decay(
        self, weight_decay: float | None, includes: Patterns, excludes: Patterns
    ) -> None:
        if includes is not None and excludes is not None:
            raise ArgumentError("give weight_decay_includes or weight_decay_excludes, not both")
        given = excludes if includes is None else includes
        try:
            patterns = list(map(re.compile, [given] if isinstance(given, str) else given or []))
        except re.error as error:
            raise ArgumentError(f"{given!r} is not a regular expression: {error}") from None

        def decay_of(name: str) -> float:
            matches = any(pattern.search(name) for pattern in patterns)
            return (weight_decay or 0.0) if matches == (includes is not None) else 0.0

        self._decay_of = decay_of

    def _variable_names(self, current: Body) -> list[str]:
        """Return the variables that this optimizer trains."""
        chosen = self._variables() if callable(self._variables) else self._variables
        names = list(dict.fromkeys(current.trainable if chosen is None else chosen))
        if unknown := [name for name in names if name not in current.variables]:
            raise VariableError(f"{current.name} has no variables {unknown}")
        names = [name for name in names if name in current.trainable]
        if taken := [name for _, others in current.minimized for name in others if name in names]:
            raise VariableError(f"two optimizers would update {taken}: give variables=")
        return names

    def _loss_scale(self, current: Body, device: torch.device) -> torch.Tensor | float:
        """Return the factor on the loss, which is a tensor in the job if it is dynamic."""
        if not isinstance(self._policy, GradScaler):
            return 1.0 if self._policy is None else self._policy.scale_factor
        if current.loss_scale is None:
            current.loss_scale = LossScale(self._policy, current.name)
        elif current.loss_scale._dynamic != self._policy:
            raise FunctionError("a function has only one dynamic loss scale")
        with lazy_mode.guard(False):
            factor = current.loss_scale.on(device)
        return current.recorder.capture(factor, "constant")

    def _build(
        self, names: list[str], tables: Collection[str], in_job: bool
    ) -> tuple[torch.optim.Optimizer, Schedule]:
        """Make the eager optimizer and its schedule. `in_job` says that the update is compiled.

        Of the variables in `tables`, only the rows that have a gradient move.
        """
        by_decay: dict[float, list[torch.Tensor]] = {}
        for name in names:
            by_decay.setdefault(self._decay_of(name), []).append(state.program().variables[name])
        optimizer = self._make([{"params": p, "weight_decay": d} for d, p in by_decay.items()])
        if self._clipping is not None and in_job and len(by_decay) == 1:
            limit = self._clipping.clip_norm
            optimizer.param_groups[0].update(clip_grad_max_norm=limit, clip_grad_norm_type=2.0)
        elif self._clipping is not None:
            optimizer.register_step_pre_hook(partial(_clip_all_groups, self._clipping.clip_norm))
        if lazy := [name for name in names if name in tables or isinstance(self, LazyAdam)]:
            _keep_idle_rows(optimizer, [state.program().variables[name] for name in lazy])
        return optimizer, Schedule(self._scheduler, optimizer)


class SGD(Optimizer):
    """SGD with momentum: `v = momentum * v - lr * g; w += v`."""

    def __init__(
        self,
        lr_scheduler: Scheduler,
        momentum: float | None = 0.9,
        **shared: Unpack[_SharedOptions],
    ) -> None:
        super().__init__(partial(_VelocitySGD, momentum=momentum or 0), lr_scheduler, **shared)


class SGDW(SGD):
    """`SGD`, and `w -= lr * weight_decay * w` for the names that the patterns select."""

    def __init__(
        self,
        lr_scheduler: Scheduler,
        momentum: float = 0.9,
        weight_decay: float | None = None,
        weight_decay_includes: Patterns = None,
        weight_decay_excludes: Patterns = None,
        **shared: Unpack[_SharedOptions],
    ) -> None:
        super().__init__(lr_scheduler, momentum, **shared)
        self._set_weight_decay(weight_decay, weight_decay_includes, weight_decay_excludes)


class Adam(Optimizer):
    """Adam, by default without bias correction."""

    def __init__(
        self,
        lr_scheduler: Scheduler,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        do_bias_correction: bool = False,
        **shared: Unpack[_SharedOptions],
    ) -> None:
        make = partial(
            standard.AdamW, betas=(beta1, beta2), eps=epsilon, do_bias_correction=do_bias_correction
        )
        super().__init__(make, lr_scheduler, **shared)


class AdamW(Adam):
    """`Adam`, and decoupled weight decay for the names that the patterns select."""

    def __init__(
        self,
        lr_scheduler: Scheduler,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        do_bias_correction: bool = False,
        weight_decay: float | None = None,
        weight_decay_includes: Patterns = None,
        weight_decay_excludes: Patterns = None,
        **shared: Unpack[_SharedOptions],
    ) -> None:
        super().__init__(lr_scheduler, beta1, beta2, epsilon, do_bias_correction, **shared)
        self._set_weight_decay(weight_decay, weight_decay_includes, weight_decay_excludes)


class LazyAdam(Adam):
    """`Adam` with bias correction, in which a row without a gradient and its moments stay put."""

    def __init__(
        self,
        lr_scheduler: Scheduler,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        **shared: Unpack[_SharedOptions],
    ) -> None:
        super().__init__(lr_scheduler, beta1, beta2, epsilon, True, **shared)


class RMSProp(Optimizer):
    """Divide the gradient by `sqrt(v + epsilon)`, where `v` is its running mean square."""

    def __init__(
        self,
        lr_scheduler: Scheduler,
        decay_rate: float = 0.99,
        epsilon: float = 1e-8,
        centered: bool = False,
        **shared: Unpack[_SharedOptions],
    ) -> None:
        make = partial(standard.RMSprop, alpha=decay_rate, eps=epsilon, centered=centered)
        super().__init__(make, lr_scheduler, **shared)


class LAMB(Optimizer):
    """Adam's direction, scaled to each variable's norm, as in `flow.optim.LAMB`."""

    def __init__(
        self,
        lr_scheduler: Scheduler,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-6,
        weight_decay: float | None = None,
        weight_decay_includes: Patterns = None,
        weight_decay_excludes: Patterns = None,
        **shared: Unpack[_SharedOptions],
    ) -> None:
        make = partial(standard.LAMB, betas=(beta1, beta2), eps=epsilon)
        super().__init__(make, lr_scheduler, **shared)
        self._set_weight_decay(weight_decay, weight_decay_includes, weight_decay_excludes)


class LARS(Optimizer):
    """Momentum with a rate for each variable, as in `flow.optim.LARS`."""

    def __init__(
        self,
        lr_scheduler: Scheduler,
        momentum_beta: float = 0.9,
        epsilon: float = 1e-9,
        lars_coefficient: float = 1e-4,
        weight_decay: float | None = None,
        weight_decay_includes: Patterns = None,
        weight_decay_excludes: Patterns = None,
        **shared: Unpack[_SharedOptions],
    ) -> None:
        make = partial(
            standard.LARS, momentum=momentum_beta, eps=epsilon, lars_coefficient=lars_coefficient
        )
        super().__init__(make, lr_scheduler, **shared)
        self._set_weight_decay(weight_decay, weight_decay_includes, weight_decay_excludes)


_OF_UPDATE_CONF: dict[str, Callable[..., Optimizer]] = {
    "naive_conf": lambda rate: SGD(rate, momentum=0),
    "momentum_conf": lambda rate, beta=0.9: SGD(rate, momentum=beta),
    "adam_conf": Adam,
    "lazy_adam_conf": LazyAdam,
}


def minimize_as_configured(current: Body, settings: FunctionAttribute) -> None:
    """Apply the optimizer that the config names, if a train body has not called `minimize`."""
    conf, rate = settings.model_update_conf, settings.primary_lr
    if current.minimized:
        if conf is None and rate is None:
            return
        raise FunctionError(
            f"{current.name} calls minimize(), so its config's train.primary_lr and "
            "train.model_update_conf would have no effect: remove them"
        )
    if conf is None or rate is None:
        raise FunctionError(f"the train function {current.name} must call minimize()")
    if len(conf) != 1 or (kind := next(iter(conf))) not in _OF_UPDATE_CONF:
        raise ArgumentError(
            f"model_update_conf holds just one of {list(_OF_UPDATE_CONF)}, not {list(conf)}: "
            "for more, call minimize() on one of flow.optimizer"
        )
    optimizer = _OF_UPDATE_CONF[kind](PiecewiseConstantScheduler([], [rate]), **conf[kind])
    optimizer.minimize(current.added_losses)


def _keep_idle_rows(optimizer: torch.optim.Optimizer, tables: list[torch.Tensor]) -> None:
    """Have each step undone, in the variable and its slots, for rows whose gradient is all zero."""
    kept: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = []

    @torch.no_grad()
    def remember(*arguments: object) -> None:
        kept.clear()
        for table in tables:
            if table.grad is not None:
                idle = table.grad == 0
                idle = idle.all(tuple(range(1, idle.ndim)), keepdim=True) if idle.ndim > 1 else idle
                slots = optimizer.state.get(table, {}).values()
                kept.extend((each, idle, each.clone()) for each in (table, *slots))

    @torch.no_grad()
    def restore(*arguments: object) -> None:
        while kept:
            tensor, idle, old = kept.pop()
            tensor.copy_(torch.where(idle, old, tensor))

    optimizer.register_step_pre_hook(remember)
    optimizer.register_step_post_hook(restore)


def _mean(loss: torch.Tensor) -> torch.Tensor:
    return loss.to(torch.promote_types(loss.dtype, torch.float32)).mean()


@torch.no_grad()
def _clip_all_groups(limit: float, optimizer: torch.optim.Optimizer, *arguments: object) -> None:
    """Clip by one norm over all groups, whereas a compiled update would clip each alone."""
    params = [p for group in optimizer.param_groups for p in group["params"] if p.grad is not None]
    _, factor = clip_coefficient([param.grad for param in params], limit, 2.0)
    for param in params:
        param.grad = param.grad * beside(factor, param.grad)


def _velocity_update(
    params: Tensors, grads: Tensors, slots: Slots, options: Options, step: int
) -> None:
    if not params:
        return
    if decay := options["weight_decay"]:
        torch_internals.foreach_mul_(params, 1 - options["lr"] * decay)
    if not options["momentum"]:
        torch_internals.foreach_add_(params, grads, alpha=-options["lr"])
        return
    torch_internals.foreach_mul_(slots["velocity"], options["momentum"])
    torch_internals.foreach_add_(slots["velocity"], grads, alpha=-options["lr"])
    torch_internals.foreach_add_(params, slots["velocity"])


def _velocity_slots(options: Options) -> dict[str, float]:
    return {"velocity": 0.0} if options["momentum"] else {}


class _VelocitySGD(StandardOptimizer):
    """SGD with the learning rate inside the velocity.

    It differs from `flow.optim.SGD` once the rate changes, and its weight decay is decoupled.
    """

    _algorithm = Algorithm("velocity_sgd", _velocity_update, _velocity_slots, elementwise=True)

    def __init__(self, params: Iterable[dict[str, Any]], momentum: float) -> None:
        super().__init__(params, {"lr": 0.0, "momentum": momentum, "weight_decay": 0.0})
