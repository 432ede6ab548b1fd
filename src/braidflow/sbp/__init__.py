"""How a global tensor is laid out on its placement: split, broadcast or partial sum."""

from braidflow.sbp.kinds import B as broadcast
from braidflow.sbp.kinds import P as partial_sum
from braidflow.sbp.kinds import Sbp as sbp
from braidflow.sbp.kinds import split

__all__ = ["broadcast", "partial_sum", "sbp", "split"]
