"""Learning rate schedulers. They work on `flow.optim` and `torch.optim` optimizers alike."""

from braidflow._eager.schedulers.base import LRScheduler
from braidflow._eager.schedulers.composite import ChainedScheduler, SequentialLR, WarmupLR
from braidflow._eager.schedulers.curves import (
    ConstantLR,
    CosineAnnealingLR,
    CosineAnnealingWarmRestarts,
    CosineDecayLR,
    ExponentialLR,
    LambdaLR,
    LinearLR,
    MultiStepLR,
    PolynomialLR,
    StepLR,
)
from braidflow._eager.schedulers.plateau import ReduceLROnPlateau

WarmUpLR = WarmupLR
_LRScheduler = LRScheduler  # the name under which OneFlow programs subclass it

__all__ = [
    "ChainedScheduler",
    "ConstantLR",
    "CosineAnnealingLR",
    "CosineAnnealingWarmRestarts",
    "CosineDecayLR",
    "ExponentialLR",
    "LRScheduler",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "PolynomialLR",
    "ReduceLROnPlateau",
    "SequentialLR",
    "StepLR",
    "WarmUpLR",
    "WarmupLR",
]
