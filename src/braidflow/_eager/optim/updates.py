"""The update rules of the optimizers, shared by eager `step()` and compiled graphs.

A kernel changes parameters and slots in place and only reads gradients. Call it under `no_grad`
with subclass `__torch_function__` off. `options` is the live parameter group, and `step` counts
from 1.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from braidflow._base import torch_internals

Options = Mapping[str, Any]
Slots = dict[str, list[Tensor]]
Tensors = list[Tensor]


@dataclass(frozen=True)
class Algorithm:
    """One update rule."""

    name: str
    kernel: Callable[[Tensors, Tensors, Slots, Options, int], None]
    slots: Callable[[Options], dict[str, float]]
    """The state kept for each parameter under these options, with its initial value."""
    elementwise: bool
    """Whether the kernel may be given local shards in place of whole tensors."""


class GroupUpdate:
    """The coming update of one parameter group, as a plan calls it."""

    algorithm: Algorithm
    slots: Slots
    options: Options
    step: int

    def __call__(self, params: Iterable[Tensor], grads: Iterable[Tensor]) -> None:
        self.algorithm.kernel(list(params), list(grads), self.slots, self.options, self.step)


def _sgd_slots(options: Options) -> dict[str, float]:
    return {"momentum_buf": 0.0} if options["momentum"] else {}


def _sgd(params: Tensors, grads: Tensors, slots: Slots, options: Options, step: int) -> None:
    momentum, lr = options["momentum"], float(options["lr"])
    columns = [params, grads, slots["momentum_buf"]] if momentum else [params, grads]
    for batch in fusable_batches(columns, []):
        torch_internals.fused_sgd_(
            batch[0],
            batch[1],
            batch[2] if momentum else [],
            weight_decay=options["weight_decay"],
            momentum=momentum,
            # OneFlow reverses the whole update, decay included, not just the gradient.
            lr=-lr if options["maximize"] else lr,
            dampening=options["dampening"],
            nesterov=bool(momentum and options["nesterov"]),
            maximize=False,
            is_first_step=False,  # the buffer starts at zero, so the first step is dampened too
        )


def _adam_slots(options: Options) -> dict[str, float]:
    if options["amsgrad"]:
        return {"exp_avg": 0.0, "exp_avg_sq": 0.0, "max_exp_avg_sq": 0.0}
    return {"exp_avg": 0.0, "exp_avg_sq": 0.0}


def _run_adam(
    fused: Callable[..., None],
    params: Tensors,
    grads: Tensors,
    slots: Slots,
    steps: Tensors,
    options: Options,
    maximize: bool = False,
) -> None:
    amsgrad = bool(options["amsgrad"])
    beta1, beta2 = options["betas"]
    columns = [params, grads, slots["exp_avg"], slots["exp_avg_sq"]]
    if amsgrad:
        columns.append(slots["max_exp_avg_sq"])
    for batch in fusable_batches(columns, steps):
        counts = batch[-1]
        if batch[0][0].is_cuda and not counts[0].is_cuda:
            counts = list(torch.stack(counts).to(batch[0][0].device, non_blocking=True).unbind())
        fused(
            *batch[:4],
            batch[4] if amsgrad else [],
            counts,
            lr=float(options["lr"]),
            beta1=beta1,
            beta2=beta2,
            weight_decay=options["weight_decay"],
            eps=options["eps"],
            amsgrad=amsgrad,
            maximize=maximize,
        )


def _shared_steps(params: Tensors, options: Options, step: int) -> Tensors:
    # After infinitely many steps both corrections, 1 - beta**step, are exactly 1.
    count = step if options["do_bias_correction"] else math.inf
    return [torch.scalar_tensor(count, dtype=torch.float32, device=_CPU)] * len(params)


def _adam(params: Tensors, grads: Tensors, slots: Slots, options: Options, step: int) -> None:
    steps = _shared_steps(params, options, step)
    _run_adam(torch_internals.fused_adam_, params, grads, slots, steps, options)


def _adamw(params: Tensors, grads: Tensors, slots: Slots, options: Options, step: int) -> None:
    steps = _shared_steps(params, options, step)
    _run_adam(torch_internals.fused_adamw_, params, grads, slots, steps, options)


def _torch_adam_slots(options: Options) -> dict[str, float]:
    return {"step": 0.0, **_adam_slots(options)}


def count_steps(steps: Tensors) -> None:
    # On the CPU a Python 1 would be wrapped in a new tensor for every parameter.
    if steps[0].is_cpu:
        torch_internals.foreach_add_(steps, [_ONE] * len(steps))
    else:
        torch_internals.foreach_add_(steps, 1)


def _torch_adam(params: Tensors, grads: Tensors, slots: Slots, options: Options, step: int) -> None:
    """`torch.optim.Adam` and `AdamW`, where each parameter counts its own steps."""
    if not params:
        return
    count_steps(steps := slots["step"])
    fused = (
        torch_internals.fused_adamw_
        if options["decoupled_weight_decay"]
        else torch_internals.fused_adam_
    )
    _run_adam(fused, params, grads, slots, steps, options, bool(options["maximize"]))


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
    count = step if options["do_bias_correction"] else math.inf
    for param, grad, mean, square in zip(
        params, grads, slots["exp_avg"], slots["exp_avg_sq"], strict=True
    ):
        if decay and not decoupled:
            grad = grad.add(param, alpha=decay)
        mean.mul_(beta1).add_(grad, alpha=1 - beta1)
        square.mul_(beta2).add_(grad * grad, alpha=1 - beta2)
        root = (square / (1 - beta2**count)).sqrt() + options["eps"]
        direction = mean / (1 - beta1**count) / root
        size, length = torch.linalg.vector_norm(param), torch.linalg.vector_norm(direction)
        trust = (size / length).masked_fill((size == 0) | (length == 0), 1.0)
        if decay and decoupled:
            direction = direction.add(param, alpha=decay)
        param.sub_(direction * trust, alpha=float(options["lr"]))


def _lars(params: Tensors, grads: Tensors, slots: Slots, options: Options, step: int) -> None:
    decay = options["weight_decay"]
    for param, grad, velocity in zip(params, grads, slots["momentum_buf"], strict=True):
        size, length = torch.linalg.vector_norm(param), torch.linalg.vector_norm(grad)
        trust = options["lars_coefficient"] * size / (length + decay * size + options["eps"])
        trust = trust.masked_fill((size == 0) | (length == 0), 1.0)
        velocity.mul_(options["momentum"])
        velocity.add_(grad.add(param, alpha=decay) * trust, alpha=float(options["lr"]))
        param.sub_(velocity)


_CPU = torch.device("cpu")
_ONE = torch.ones((), dtype=torch.float32, device=_CPU)

ALGORITHMS: dict[str, Algorithm] = {
    algorithm.name: algorithm
    for algorithm in (
        Algorithm("sgd", _sgd, _sgd_slots, elementwise=True),
        Algorithm("adam", _adam, _adam_slots, elementwise=True),
        Algorithm("adamw", _adamw, _adam_slots, elementwise=True),
        Algorithm("torch_adam", _torch_adam, _torch_adam_slots, elementwise=True),
        Algorithm("rmsprop", _rmsprop, _rmsprop_slots, elementwise=True),
        Algorithm("adagrad", _adagrad, _adagrad_slots, elementwise=True),
        Algorithm("adadelta", _adadelta, _adadelta_slots, elementwise=True),
        Algorithm("lamb", _lamb, _adam_slots, elementwise=False),
        Algorithm("lars", _lars, lambda options: {"momentum_buf": 0.0}, elementwise=False),
    )
}

Columns = list[list[Tensor]]

_is_contiguous = Tensor.is_contiguous
_device, _dtype, _is_cpu = attrgetter("device"), attrgetter("dtype"), attrgetter("is_cpu")
# Fused SGD on the CPU skips most elements of a half-precision tensor, so those get float32 copies.
_CPU_DTYPES = {torch.float32, torch.float64}


def fusable_batches(columns: Columns, steps: list[Tensor]) -> Iterator[Columns]:
    """Yield `[params, grads, *slots, steps]` in batches that are safe for one fused call.

    `columns` is `[params, grads, *slots]`; `steps` holds a scalar for each parameter, or is
    empty. Operands have their parameter's dtype and device.

    An operand in another form is replaced by a copy. Copies of parameters and slots are
    written back once the caller has asked for the next batch, so exhaust the iterator.
    """
    params = columns[0]
    if not params:
        return
    if _ready_together(params) and all(map(_is_contiguous, chain(*columns))):
        yield [*columns, steps]
        return

    rows_by_form: dict[tuple[torch.device, torch.dtype], list[int]] = {}
    for row, param in enumerate(params):
        rows_by_form.setdefault(_working_form(param), []).append(row)
    for form, rows in rows_by_form.items():
        originals = [[column[row] for row in rows] for column in columns]
        models = [_dense(param.to(*form)) for param in originals[0]]
        batch = [models, *(list(map(_like, column, models)) for column in originals[1:])]
        yield [*batch, [steps[row] for row in rows] if steps else []]
        del originals[1], batch[1]  # gradients are only read
        for original, used in zip(chain(*originals), chain(*batch), strict=True):
            if used is not original:
                original.copy_(used)


def _ready_together(params: list[Tensor]) -> bool:
    """Whether one call can take all these parameters where they are. This runs on every step."""
    dtypes = set(map(_dtype, params))
    if all(map(_is_cpu, params)):
        return dtypes <= _CPU_DTYPES
    return params[0].is_cuda and len(dtypes) == 1 == len(set(map(_device, params)))


def _working_form(param: Tensor) -> tuple[torch.device, torch.dtype]:
    """The device and dtype in which the fused kernels can be trusted with this parameter."""
    if param.is_cuda:
        return param.device, param.dtype
    return torch.device("cpu"), param.dtype if param.dtype in _CPU_DTYPES else torch.float32


def _dense(tensor: Tensor) -> Tensor:
    """The tensor itself if it covers its memory without gaps, in any axis order, else a copy."""
    if tensor.is_contiguous():
        return tensor
    order = sorted(range(tensor.ndim), key=tensor.stride, reverse=True)
    return tensor if tensor.permute(order).is_contiguous() else tensor.contiguous()


def _like(tensor: Tensor, model: Tensor) -> Tensor:
    if (tensor.stride(), tensor.dtype, tensor.device) == (
        model.stride(),
        model.dtype,
        model.device,
    ):
        return tensor
    return torch.empty_like(model).copy_(tensor)
