"""Jobs that a program opens, fills and closes itself."""

from braidflow._base.namespaces import facade
from braidflow._oneflow.handbuilt import Job, build, current, load

__all__ = ["Job", "build", "current", "load"]

facade(__name__)
