"""Scopes, and the job: a recorded program as plain data.

The public names of `flow.job` are those of `braidflow.handbuilt`, which `braidflow` adds here.
"""

__all__: list[str] = []


def __dir__() -> list[str]:
    return __all__
