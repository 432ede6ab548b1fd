"""The update rules of the optimizers, shared by eager `step()`, graphs and fused kernels.

A kernel changes parameters and slots in place and only reads gradients. Call it under `no_grad`
with subclass `__torch_function__` off. `options` is the live parameter group, and `step` counts
from 1.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from braidflow._base import torch_internals

Options = Mapping[str, Any]
Tensors = list[Tensor]
Slots = dict[str, Tensors]
"""The optimizer's state: under each name, one tensor for each parameter."""
Coefficients = tuple[float, ...]

COEFFICIENT_COUNT = 8
"""The length of every formula's coefficients."""

_CPU = torch.device("cpu")
_ONE = torch.ones((), dtype=torch.float32, device=_CPU)
# Fused SGD on the CPU skips most elements of a half-precision tensor, so those get float32 copies.
_FULL_PRECISION = {torch.float32, torch.float64}
_is_contiguous = Tensor.is_contiguous
_device, _dtype, _is_cpu = attrgetter("device"), attrgetter("dtype"), attrgetter("is_cpu")


@dataclass(frozen=True)
class Algorithm:
    """One update rule, and the state that it needs."""

    name: str
    kernel: Callable[[Tensors, Tensors, Slots, Options, int], None]
    slots: Callable[[Options], dict[str, float]]
    """The state kept for each parameter under these options, with its initial value."""
    elementwise: bool
    """Whether the kernel may be given local shards in place of whole tensors."""


class GroupUpdate:
    """The next update of one parameter group. A plan calls it with the group's tensors."""

    algorithm: Algorithm
    slots: Slots
    options: Options
    step: int

    def __call__(self, params: Iterable[Tensor], grads: Iterable[Tensor]) -> None:
        self.algorithm.kernel(list(params), list(grads), self.slots, self.options, self.step)


class Formula(ABC):
    """A kernel that is defined by elementwise ops, for which PyTorch also has a fused kernel.

    `apply` is the definition. Kernel fusion traces it, and since the options reach it as tensors,
    a new learning rate compiles nothing. Eager steps and unfused graphs call the formula itself,
    which takes PyTorch's kernel as a fast path on the CPU and CUDA. Tests hold the two equal.
    """

    def __call__(
        self, params: Tensors, grads: Tensors, slots: Slots, options: Options, step: int
    ) -> None:
        if not params:
            return
        if "step" in slots:
            count_steps(slots["step"])
        if _is_one_batch(params, grads, slots):
            self.run_fast(params, grads, slots, options, step)
            return
        for batch in _batches(params, grads, slots):
            first = batch[0][0]
            run = self.run_fast if first.is_cpu or first.is_cuda else self.run_plain
            run(*batch, options, step)

    @abstractmethod
    def coefficients(self, slots: Slots, options: Options, step: int) -> list[Coefficients]:
        """Return this step's arguments of `apply`: one row for all parameters, or one for each."""

    @abstractmethod
    def apply(
        self, param: Tensor, grad: Tensor, slots: Mapping[str, Tensor], *coefficients: Tensor
    ) -> None:
        """Update one parameter and its slots in place."""

    @abstractmethod
    def run_fast(
        self, params: Tensors, grads: Tensors, slots: Slots, options: Options, step: int
    ) -> None:
        """Update with one call of PyTorch's fused kernel. See `_batches` for what that can take."""

    def run_plain(
        self, params: Tensors, grads: Tensors, slots: Slots, options: Options, step: int
    ) -> None:
        """Update the parameters one by one with `apply`."""
        rows = self.coefficients(slots, options, step)
        for index, (param, grad) in enumerate(zip(params, grads, strict=True)):
            row = torch.tensor(rows[index % len(rows)], dtype=param.dtype, device=param.device)
            self.apply(param, grad, {name: slots[name][index] for name in slots}, *row)


def count_steps(steps: Tensors) -> None:
    """Add 1 to each of the step counts that `torch.optim` keeps beside the slots."""
    if steps:
        # On the CPU a Python 1 would be wrapped in a new tensor for every parameter.
        torch_internals.foreach_add_(steps, [_ONE] * len(steps) if steps[0].is_cpu else 1)


class _Sgd(Formula):
    """OneFlow's SGD. The momentum buffer starts at zero, so the first step is dampened too."""

    def coefficients(self, slots: Slots, options: Options, step: int) -> list[Coefficients]:
        momentum, undampened = options["momentum"], 1 - options["dampening"]
        shares = (1, momentum) if options["nesterov"] else (0, 1)
        return [(self._lr(options), options["weight_decay"], momentum, undampened, *shares, 0, 0)]

    def apply(
        self, param: Tensor, grad: Tensor, slots: Mapping[str, Tensor], *coefficients: Tensor
    ) -> None:
        lr, l2, momentum, undampened, grad_share, velocity_share, *_ = coefficients
        grad = grad + _l2_gradient(param, l2)
        if (velocity := slots.get("momentum_buf")) is not None:
            velocity.copy_(velocity * momentum + grad * undampened)
            grad = grad * grad_share + velocity * velocity_share
        param -= lr * grad

    def run_fast(
        self, params: Tensors, grads: Tensors, slots: Slots, options: Options, step: int
    ) -> None:
        momentum = options["momentum"]
        torch_internals.fused_sgd_(
            params,
            grads,
            slots["momentum_buf"] if momentum else [],
            weight_decay=options["weight_decay"],
            momentum=momentum,
            lr=self._lr(options),
            dampening=options["dampening"],
            nesterov=bool(momentum and options["nesterov"]),
            maximize=False,
            is_first_step=False,
        )

    @staticmethod
    def _lr(options: Options) -> float:
        """OneFlow's `maximize` reverses the whole update, decay included, not just the gradient."""
        return -float(options["lr"]) if options["maximize"] else float(options["lr"])


@dataclass(frozen=True)
class _Adam(Formula):
    """Adam and AdamW: OneFlow's, or with `decoupled=None`, those of `torch.optim`.

    PyTorch's have more options, and each parameter counts its own steps in the slot "step".
    """

    decoupled: bool | None

    def coefficients(self, slots: Slots, options: Options, step: int) -> list[Coefficients]:
        lr, decay, (beta1, beta2) = float(options["lr"]), options["weight_decay"], options["betas"]
        decoupled, maximize = self._switches(options)
        shrink, l2 = (1 - lr * decay, 0) if decoupled else (1, decay)
        shared = -1 if maximize else 1, l2, shrink, 1 - beta1, 1 - beta2, options["eps"]
        if "step" in slots:
            steps = list(map(Tensor.item, slots["step"]))
            if steps.count(steps[0]) == len(steps):
                del steps[1:]
        else:
            steps = [_bias_correction_step(options, step)]
        return [(*shared, lr / (1 - beta1**n), (1 - beta2**n) ** -0.5) for n in steps]

    def apply(
        self, param: Tensor, grad: Tensor, slots: Mapping[str, Tensor], *coefficients: Tensor
    ) -> None:
        sign, l2, shrink, mean_rate, square_rate, eps, step_size, correction = coefficients
        if not self.decoupled:  # Otherwise the sign is always 1, and `l2` is 0.
            grad = grad * sign + _l2_gradient(param, l2)
        mean, square = slots["exp_avg"], slots["exp_avg_sq"]
        mean += (grad - mean) * mean_rate
        square.copy_(square * (1 - square_rate) + grad * grad * square_rate)
        if (largest := slots.get("max_exp_avg_sq")) is not None:
            square = largest.copy_(torch.maximum(largest, square))
        param.copy_(param * shrink - step_size * mean / (square.sqrt() * correction + eps))

    def run_fast(
        self, params: Tensors, grads: Tensors, slots: Slots, options: Options, step: int
    ) -> None:
        if (steps := slots.get("step")) is None:
            count = _bias_correction_step(options, step)
            steps = [torch.scalar_tensor(count, dtype=torch.float32, device=_CPU)] * len(params)
        if params[0].is_cuda and not steps[0].is_cuda:
            steps = list(torch.stack(steps).to(params[0].device, non_blocking=True).unbind())
        decoupled, maximize = self._switches(options)
        amsgrad, (beta1, beta2) = bool(options["amsgrad"]), options["betas"]
        kernel = torch_internals.fused_adamw_ if decoupled else torch_internals.fused_adam_
        kernel(
            params,
            grads,
            slots["exp_avg"],
            slots["exp_avg_sq"],
            slots["max_exp_avg_sq"] if amsgrad else [],
            steps,
            lr=float(options["lr"]),
            beta1=beta1,
            beta2=beta2,
            weight_decay=options["weight_decay"],
            eps=options["eps"],
            amsgrad=amsgrad,
            maximize=maximize,
        )

    def _switches(self, options: Options) -> tuple[bool, bool]:
        """Return whether the decay is decoupled from the gradient, and whether to maximize."""
        if self.decoupled is None:
            return bool(options["decoupled_weight_decay"]), bool(options["maximize"])
        return self.decoupled, False


def _bias_correction_step(options: Options, step: int) -> float:
    # After infinitely many steps both corrections, 1 - beta**step, are exactly 1.
    return step if options["do_bias_correction"] else math.inf


def _l2_gradient(param: Tensor, l2: Tensor) -> Tensor:
    """`l2 * param`, but 0 and not NaN where `l2` is 0 and an entry, such as a mask, is infinite."""
    return torch.where(l2 != 0, param, 0) * l2


def _sgd_slots(options: Options) -> dict[str, float]:
    return {"momentum_buf": 0.0} if options["momentum"] else {}


def _adam_slots(options: Options) -> dict[str, float]:
    if options["amsgrad"]:
        return {"exp_avg": 0.0, "exp_avg_sq": 0.0, "max_exp_avg_sq": 0.0}
    return {"exp_avg": 0.0, "exp_avg_sq": 0.0}


def _torch_adam_slots(options: Options) -> dict[str, float]:
    return {"step": 0.0, **_adam_slots(options)}


def _with_decay(grads: Tensors, params: Tensors, options: Options) -> Tensors:
    decay = options["weight_decay"]
    return list(torch_internals.foreach_add(grads, params, alpha=decay)) if decay else grads


def _average_squares(averages: Tensors, values: Tensors, keep: float) -> None:
    torch_internals.foreach_mul_(averages, keep)
    torch_internals.foreach_addcmul_(averages, values, values, value=1 - keep)


def _roots(values: Tensors, eps: float) -> Tensors:
    """`sqrt(value + eps)`, in new tensors."""
    roots = list(torch_internals.foreach_add(values, eps))
    torch_internals.foreach_sqrt_(roots)
    return roots


def _rmsprop_slots(options: Options) -> dict[str, float]:
    return {"square_avg": 0.0, "grad_avg": 0.0} if options["centered"] else {"square_avg": 0.0}


def _rmsprop(params: Tensors, grads: Tensors, slots: Slots, options: Options, step: int) -> None:
    if not params:
        return
    grads = _with_decay(grads, params, options)
    variances = slots["square_avg"]
    _average_squares(variances, grads, options["alpha"])
    if options["centered"]:
        means = slots["grad_avg"]
        torch_internals.foreach_lerp_(means, grads, 1 - options["alpha"])
        variances = list(torch_internals.foreach_addcmul(variances, means, means, value=-1))
    roots = _roots(variances, options["eps"])
    torch_internals.foreach_addcdiv_(params, grads, roots, value=-float(options["lr"]))


def _adagrad_slots(options: Options) -> dict[str, float]:
    return {"sum": options["initial_accumulator_value"]}


def _adagrad(params: Tensors, grads: Tensors, slots: Slots, options: Options, step: int) -> None:
    if not params:
        return
    grads = _with_decay(grads, params, options)
    torch_internals.foreach_addcmul_(slots["sum"], grads, grads)
    roots = torch_internals.foreach_sqrt(slots["sum"])
    torch_internals.foreach_add_(roots, options["eps"])
    lr = float(options["lr"]) / (1 + (step - 1) * options["lr_decay"])
    torch_internals.foreach_addcdiv_(params, grads, roots, value=-lr)


def _adadelta_slots(options: Options) -> dict[str, float]:
    return {"square_avgs": 0.0, "acc_deltas": 0.0}


def _adadelta(params: Tensors, grads: Tensors, slots: Slots, options: Options, step: int) -> None:
    if not params:
        return
    if options["maximize"]:
        grads = list(torch_internals.foreach_neg(grads))
    grads = _with_decay(grads, params, options)
    _average_squares(slots["square_avgs"], grads, options["rho"])
    deltas = _roots(slots["acc_deltas"], options["eps"])
    torch_internals.foreach_div_(deltas, _roots(slots["square_avgs"], options["eps"]))
    torch_internals.foreach_mul_(deltas, grads)
    _average_squares(slots["acc_deltas"], deltas, options["rho"])
    torch_internals.foreach_add_(params, deltas, alpha=-float(options["lr"]))


def _lamb(params: Tensors, grads: Tensors, slots: Slots, options: Options, step: int) -> None:
    """Ordinary ops only, since the norms need whole tensors, which may be global."""
    beta1, beta2 = options["betas"]
    decay, decoupled = options["weight_decay"], options["adam_w_mode"]
    count = _bias_correction_step(options, step)
    for param, grad, mean, square in zip(
        params, grads, slots["exp_avg"], slots["exp_avg_sq"], strict=True
    ):
        if decay and not decoupled:
            grad = grad.add(param, alpha=decay)
        mean.mul_(beta1).add_(grad, alpha=1 - beta1)
        square.mul_(beta2).add_(grad * grad, alpha=1 - beta2)
        root = (square / (1 - beta2**count)).sqrt() + options["eps"]
        direction = mean / (1 - beta1**count) / root
        param_norm = torch.linalg.vector_norm(param)
        update_norm = torch.linalg.vector_norm(direction)
        trust = (param_norm / update_norm).masked_fill((param_norm == 0) | (update_norm == 0), 1.0)
        if decay and decoupled:
            direction = direction.add(param, alpha=decay)
        param.sub_(direction * trust, alpha=float(options["lr"]))


def _lars(params: Tensors, grads: Tensors, slots: Slots, options: Options, step: int) -> None:
    decay = options["weight_decay"]
    for param, grad, velocity in zip(params, grads, slots["momentum_buf"], strict=True):
        param_norm = torch.linalg.vector_norm(param)
        update_norm = torch.linalg.vector_norm(grad)
        divisor = update_norm + decay * param_norm + options["eps"]
        trust = options["lars_coefficient"] * param_norm / divisor
        trust = trust.masked_fill((param_norm == 0) | (update_norm == 0), 1.0)
        velocity.mul_(options["momentum"])
        velocity.add_(grad.add(param, alpha=decay) * trust, alpha=float(options["lr"]))
        param.sub_(velocity)


ALGORITHMS: dict[str, Algorithm] = {
    algorithm.name: algorithm
    for algorithm in (
        Algorithm("sgd", _Sgd(), _sgd_slots, elementwise=True),
        Algorithm("adam", _Adam(decoupled=False), _adam_slots, elementwise=True),
        Algorithm("adamw", _Adam(decoupled=True), _adam_slots, elementwise=True),
        Algorithm("torch_adam", _Adam(decoupled=None), _torch_adam_slots, elementwise=True),
        Algorithm("rmsprop", _rmsprop, _rmsprop_slots, elementwise=True),
        Algorithm("adagrad", _adagrad, _adagrad_slots, elementwise=True),
        Algorithm("adadelta", _adadelta, _adadelta_slots, elementwise=True),
        Algorithm("lamb", _lamb, _adam_slots, elementwise=False),
        Algorithm("lars", _lars, lambda options: {"momentum_buf": 0.0}, elementwise=False),
    )
}
FORMULAS = {
    name: each.kernel for name, each in ALGORITHMS.items() if isinstance(each.kernel, Formula)
}
"""The algorithms that kernel fusion can take, by name."""


def _batches(
    params: Tensors, grads: Tensors, slots: Slots
) -> Iterator[tuple[Tensors, Tensors, Slots]]:
    """Yield the operands in batches that are safe for one call of a fused kernel.

    The CPU kernels walk every operand as flat memory and check no strides, so a transposed
    gradient would update the wrong elements without any error. The GPU kernels take one device and
    dtype a call.

    An operand in another form is replaced by a copy. Copies of parameters and slots are written
    back once the caller has asked for the next batch, so exhaust the iterator.
    """
    rows_by_form: dict[tuple[torch.device, torch.dtype], list[int]] = {}
    for row, param in enumerate(params):
        rows_by_form.setdefault((param.device, _working_dtype(param)), []).append(row)
    for (_, dtype), rows in rows_by_form.items():
        own_params = [params[row] for row in rows]
        own_slots = {name: [column[row] for row in rows] for name, column in slots.items()}
        dense = [_dense(param.to(dtype)) for param in own_params]
        dense_slots = {
            name: column if name == "step" else list(map(_like, column, dense))
            for name, column in own_slots.items()
        }
        yield dense, list(map(_like, (grads[row] for row in rows), dense)), dense_slots
        originals, used = (
            chain(own_params, *own_slots.values()),
            chain(dense, *dense_slots.values()),
        )
        for original, updated in zip(originals, used, strict=True):
            if updated is not original:
                original.copy_(updated)


def _is_one_batch(params: Tensors, grads: Tensors, slots: Slots) -> bool:
    """Whether one fused call can take all the operands as they are. This runs on every step."""
    if not all(map(_is_contiguous, chain(params, grads, *slots.values()))):
        return False
    dtypes = set(map(_dtype, params))
    if all(map(_is_cpu, params)):
        return dtypes <= _FULL_PRECISION
    return params[0].is_cuda and len(dtypes) == 1 == len(set(map(_device, params)))


def _working_dtype(param: Tensor) -> torch.dtype:
    return param.dtype if param.is_cuda or param.dtype in _FULL_PRECISION else torch.float32


def _dense(tensor: Tensor) -> Tensor:
    """The tensor itself if it covers its memory without gaps, in any axis order, else a copy."""
    if tensor.is_contiguous():
        return tensor
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor if tensor.permute(order).is_contiguous() else tensor.contiguous()


def _like(tensor: Tensor, param: Tensor) -> Tensor:
    """The tensor itself if it has the parameter's strides, dtype and device, else such a copy."""
    is_alike = tensor.stride() == param.stride() and tensor.dtype == param.dtype
    return (
        tensor
        if is_alike and tensor.device == param.device
        else torch.empty_like(param).copy_(tensor)
    )
