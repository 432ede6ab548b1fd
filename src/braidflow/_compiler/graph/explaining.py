"""What a graph says of a step."""

from __future__ import annotations

from typing import Any

from braidflow._compiler.graph.step import Step


def explain(step: Step, spec: object) -> Any:
    return step.explain()


def profile(step: Step, *arguments: Any) -> Any:
    return step.profile(*arguments)
