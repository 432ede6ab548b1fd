"""How a global tensor is laid out on its placement: split, broadcast or partial sum."""

from braidflow._base.namespaces import facade
from braidflow._tensor.layout.custom_rules import register_rule
from braidflow._tensor.layout.explaining import explain, plan
from braidflow._tensor.layout.layout import B as broadcast
from braidflow._tensor.layout.layout import P as partial_sum
from braidflow._tensor.layout.layout import Sbp as sbp
from braidflow._tensor.layout.layout import split

__all__ = ["broadcast", "explain", "partial_sum", "plan", "register_rule", "sbp", "split"]

facade(__name__)
