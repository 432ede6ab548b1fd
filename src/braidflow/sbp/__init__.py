"""How a global tensor is laid out on its placement: split, broadcast or partial sum."""

from braidflow.sbp.custom_rules import register_rule
from braidflow.sbp.explaining import explain, plan
from braidflow.sbp.kinds import B as broadcast
from braidflow.sbp.kinds import P as partial_sum
from braidflow.sbp.kinds import Sbp as sbp
from braidflow.sbp.kinds import split

__all__ = ["broadcast", "explain", "partial_sum", "plan", "register_rule", "sbp", "split"]
