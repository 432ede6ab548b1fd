"""`oneflow.framework.tensor`."""

from braidflow._oneflow.undetermined.description import UndeterminedTensor
from braidflow._oneflow.undetermined.determining import (
    _default_initializer_for_determining,
    _initialized_job,
    _input_args_is_numpy,
    _input_args_is_tuple_or_list,
    _numpy_initializer_for_determining,
)
from braidflow._tensor.local import Tensor

__all__ = [
    "Tensor",
    "UndeterminedTensor",
    "_default_initializer_for_determining",
    "_initialized_job",
    "_input_args_is_numpy",
    "_input_args_is_tuple_or_list",
    "_numpy_initializer_for_determining",
]
