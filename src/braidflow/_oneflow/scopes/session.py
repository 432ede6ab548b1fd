"""The process's one session: its resources, and the names that its jobs have taken."""

from __future__ import annotations

import enum
import os
import threading
import weakref
from typing import Any

import torch

from braidflow._base import rank_variables
from braidflow._base.errors import JobError, SessionError
from braidflow._oneflow.proto import messages
from braidflow._oneflow.scopes import attributes


class MultiClientSession:
    class Status(enum.Enum):
        CREATED = 1
        INITED = 2
        CLOSED = 3

    status: Status
    _config: Any

    def __init__(self, id: int) -> None:
        self._id = id
        self._lock = threading.Lock()
        self._names: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self._reset()

    @property
    def id(self) -> int:
        return self._id

    @property
    def is_running(self) -> bool:
        return self.status is self.Status.INITED

    @property
    def config_proto(self) -> Any:
        if self._config is None:  # Made late, so that importing asks nothing of CUDA.
            gpus = int(torch.cuda.is_available())
            resource = {"machine_num": 1, "cpu_device_num": 1, "gpu_device_num": gpus}
            self._config = messages.ConfigProto(session_id=self.id, resource=resource)
        return self._config

    @property
    def resource(self) -> Any:
        return self.config_proto.resource

    @property
    def scope_attr_name2default_val(self) -> dict[str, Any]:
        return attributes.DEFAULTS

    def TryInit(self) -> None:
        if self.status is self.Status.CLOSED:
            raise SessionError("the session is closed")
        self.status = self.Status.INITED

    def TryClose(self) -> None:
        self.status = self.Status.CLOSED

    def _reset(self) -> None:
        self.status = self.Status.CREATED
        self._config = None
        self._names.clear()

    def _claim_job_name(self, name: str, owner: object = None) -> None:
        """Take a name for as long as `owner` lives; without one, for the rest of the session."""
        if not isinstance(name, str) or not name:
            raise JobError(f"a job's name is a string that is not empty, not {name!r}")
        with self._lock:
            if (holder := self._names.get(name)) is not None and holder is not owner:
                raise JobError(f"the session already has a job called {name!r}")
            self._names[name] = self if owner is None else owner

    def _free_job_name(self, name: str) -> None:
        self._names.pop(name, None)


_session = MultiClientSession(0)


def default_session() -> MultiClientSession:
    return _session


def has_whole_environment() -> bool:
    """Whether the launcher's variables are all set, or, as in a plain run, none is."""
    return len({name in os.environ for name in rank_variables._REQUIRED}) == 1
