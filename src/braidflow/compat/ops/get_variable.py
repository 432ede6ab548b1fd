"""`oneflow.ops.get_variable`."""

from braidflow.legacy.variable_conf import variable_op_conf as GenerateVariableOpConf

__all__ = ["GenerateVariableOpConf"]
