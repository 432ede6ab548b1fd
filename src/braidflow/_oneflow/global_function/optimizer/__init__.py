"""`flow.optimizer`: optimizers for the body of a train function, and their schedules."""

from braidflow._oneflow.global_function.optimizer import grad_clipping, loss_scale, warmup
from braidflow._oneflow.global_function.optimizer.optimizers import (
    LAMB,
    LARS,
    SGD,
    SGDW,
    Adam,
    AdamW,
    LazyAdam,
    RMSProp,
)
from braidflow._oneflow.global_function.optimizer.schedulers import (
    CosineScheduler,
    ExponentialScheduler,
    PiecewiseConstantScheduler,
    PiecewiseScalingScheduler,
    PolynomialScheduler,
)

PolynomialSchduler = PolynomialScheduler  # OneFlow's first spelling.

__all__ = [
    "LAMB", "LARS", "SGD", "SGDW", "Adam", "AdamW", "CosineScheduler", "ExponentialScheduler",
    "LazyAdam", "PiecewiseConstantScheduler", "PiecewiseScalingScheduler", "PolynomialSchduler",
    "PolynomialScheduler", "RMSProp", "grad_clipping", "loss_scale", "warmup",
]  # fmt: skip
