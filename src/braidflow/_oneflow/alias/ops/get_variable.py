"""`oneflow.ops.get_variable`."""

from braidflow._oneflow.global_function.variable_conf import (
    variable_op_conf as GenerateVariableOpConf,
)

__all__ = ["GenerateVariableOpConf"]
