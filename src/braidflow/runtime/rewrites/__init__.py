"""Rewrites of one rank's plan. Each is a function from plan to plan that keeps its values."""

from __future__ import annotations

from braidflow.compiler.plan import Plan
from braidflow.runtime.rewrites.constants import fold_constants
from braidflow.runtime.rewrites.cross_entropy import merge_cross_entropy
from braidflow.runtime.rewrites.destinations import write_to_destinations
from braidflow.runtime.rewrites.reshapes import drop_reshapes


def rewrite(plan: Plan) -> Plan:
    for step in (drop_reshapes, merge_cross_entropy, write_to_destinations, fold_constants):
        plan = step(plan)
    return plan
