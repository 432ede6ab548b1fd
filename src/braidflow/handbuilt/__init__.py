"""Jobs that a program opens, fills and closes itself. It reaches these names as `flow.job`."""

from braidflow.handbuilt.job import Job, build, current, load

__all__ = ["Job", "build", "current", "load"]
