"""Optimizers and learning rate schedulers, with OneFlow's defaults and formulas."""

from braidflow._base.namespaces import add_submodule, facade
from braidflow._eager.optim.optimizer import Optimizer, ParamGroup
from braidflow._eager.optim.standard import (
    LAMB,
    LARS,
    LBFGS,
    SGD,
    Adadelta,
    Adagrad,
    Adam,
    AdamW,
    RMSprop,
    offload_state,
)
from braidflow.optim import lr_scheduler

__all__ = [
    "LAMB",
    "LARS",
    "LBFGS",
    "SGD",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "Optimizer",
    "RMSprop",
    "lr_scheduler",
    "offload_state",
]

# The file in which OneFlow defines them.
add_submodule(__name__, "optimizer", {"Optimizer": Optimizer, "ParamGroup": ParamGroup})
facade(__name__)
