"""The optimizers. All also take `grad_clipping`, `loss_scale_*` and `variables`."""

from __future__ import annotations

from functools import partial
from typing import Any

from braidflow._eager.optim import standard
from braidflow._oneflow.global_function.optimizer.minimizing import Optimizer, Patterns
from braidflow._oneflow.global_function.optimizer.schedulers import Scheduler
from braidflow._oneflow.global_function.optimizer.velocity import VelocitySGD


class SGD(Optimizer):
    """`v = momentum * v - lr * g; w += v`."""

    def __init__(self, lr_scheduler: Scheduler, momentum: float = 0.9, **shared: Any) -> None:
        super().__init__(partial(VelocitySGD, momentum=momentum), lr_scheduler, **shared)


class SGDW(SGD):
    """`SGD`, and `w -= lr * weight_decay * w` for the names that the patterns select."""

    def __init__(
        self,
        lr_scheduler: Scheduler,
        momentum: float = 0.9,
        weight_decay: float | None = None,
        weight_decay_includes: Patterns = None,
        weight_decay_excludes: Patterns = None,
        **shared: Any,
    ) -> None:
        super().__init__(lr_scheduler, momentum, **shared)
        self._decay(weight_decay, weight_decay_includes, weight_decay_excludes)


class Adam(Optimizer):
    """Adam, by default without bias correction."""

    def __init__(
        self,
        lr_scheduler: Scheduler,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        do_bias_correction: bool = False,
        **shared: Any,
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
        **shared: Any,
    ) -> None:
        super().__init__(lr_scheduler, beta1, beta2, epsilon, do_bias_correction, **shared)
        self._decay(weight_decay, weight_decay_includes, weight_decay_excludes)


class RMSProp(Optimizer):
    """Divide the gradient by `sqrt(v + epsilon)`, where `v` is its running mean square."""

    def __init__(
        self,
        lr_scheduler: Scheduler,
        decay_rate: float = 0.99,
        epsilon: float = 1e-8,
        centered: bool = False,
        **shared: Any,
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
        **shared: Any,
    ) -> None:
        make = partial(standard.LAMB, betas=(beta1, beta2), eps=epsilon)
        super().__init__(make, lr_scheduler, **shared)
        self._decay(weight_decay, weight_decay_includes, weight_decay_excludes)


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
        **shared: Any,
    ) -> None:
        make = partial(
            standard.LARS, momentum=momentum_beta, eps=epsilon, lars_coefficient=lars_coefficient
        )
        super().__init__(make, lr_scheduler, **shared)
        self._decay(weight_decay, weight_decay_includes, weight_decay_excludes)
