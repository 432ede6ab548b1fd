"""Optimizers and learning rate schedulers, with OneFlow's defaults and formulas."""

from braidflow._eager.optim.optimizer import Optimizer
from braidflow._eager.optim.standard import LAMB, LARS, SGD, Adadelta, Adagrad, Adam, AdamW, RMSprop
from braidflow.optim import lr_scheduler

__all__ = [
    "LAMB",
    "LARS",
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Optimizer",
    "RMSprop",
    "lr_scheduler",
]
