"""`flow.optimizer`: optimizers for the body of a train function, and their schedules."""

from braidflow.legacy.optimizer import grad_clipping, loss_scale, warmup
from braidflow.legacy.optimizer._optimizers import LAMB, LARS, SGD, SGDW, Adam, AdamW, RMSProp
from braidflow.legacy.optimizer._schedulers import (
    CosineScheduler,
    ExponentialScheduler,
    PiecewiseConstantScheduler,
    PiecewiseScalingScheduler,
    PolynomialScheduler,
)

PolynomialSchduler = PolynomialScheduler  # OneFlow's first spelling.

__all__ = [
    "LAMB", "LARS", "SGD", "SGDW", "Adam", "AdamW", "CosineScheduler", "ExponentialScheduler",
    "PiecewiseConstantScheduler", "PiecewiseScalingScheduler", "PolynomialSchduler",
    "PolynomialScheduler", "RMSProp", "grad_clipping", "loss_scale", "warmup",
]  # fmt: skip
