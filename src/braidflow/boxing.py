"""OneFlow's switches for tuning its communication, which are accepted and have no effect."""

import sys

from braidflow._base.missing_names import SettersModule
from braidflow._base.namespaces import add_submodule, facade
from braidflow._oneflow.switches import NCCL_SWITCHES, enable_fusion

__all__ = ["enable_fusion", "nccl"]

nccl = add_submodule(__name__, "nccl", NCCL_SWITCHES)
sys.modules[__name__].__class__ = nccl.__class__ = SettersModule
facade(__name__)
