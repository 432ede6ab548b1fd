"""`oneflow.framework.tensor`."""

from braidflow.tensor.local import Tensor
from braidflow.tensor.undetermined.description import UndeterminedTensor
from braidflow.tensor.undetermined.determining import (
    _default_initializer_for_determining,
    _initialized_job,
    _input_args_is_numpy,
    _input_args_is_tuple_or_list,
    _numpy_initializer_for_determining,
)

__all__ = [
    "Tensor",
    "UndeterminedTensor",
    "_default_initializer_for_determining",
    "_initialized_job",
    "_input_args_is_numpy",
    "_input_args_is_tuple_or_list",
    "_numpy_initializer_for_determining",
]
