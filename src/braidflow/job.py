"""Jobs that a program opens, fills and closes itself."""

from braidflow._oneflow.handbuilt.job import Job, build, current, load

__all__ = ["Job", "build", "current", "load"]


def __dir__() -> list[str]:
    return __all__
