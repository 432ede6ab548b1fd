"""OneFlow's switches for tuning its communication.

They never change a result there, and here they change nothing at all: plans are chosen by bytes
moved, and graphs bucket their all-reduces by themselves. A bad value is still refused.
"""

import sys

from braidflow._base.missing_names import SettersModule
from braidflow.boxing import nccl
from braidflow.boxing._switches import flag

enable_fusion = flag("enable_fusion")

__all__ = ["enable_fusion", "nccl"]

sys.modules[__name__].__class__ = nccl.__class__ = SettersModule
