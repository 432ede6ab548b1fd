"""Optimizers and learning rate schedulers, with OneFlow's defaults and formulas."""

from braidflow.optim import lr_scheduler
from braidflow.optim.optimizer import Optimizer
from braidflow.optim.standard import LAMB, LARS, SGD, Adadelta, Adagrad, Adam, AdamW, RMSprop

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
