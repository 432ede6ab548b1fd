"""The process's one session: its resources, its jobs' names, and the attributes of its scopes."""

from __future__ import annotations

import enum
import os
import threading
import weakref

import torch

from braidflow._base import rank_variables
from braidflow._base.errors import JobError, ScopeError, SessionError
from braidflow._oneflow.proto import messages
from braidflow._oneflow.proto.messages import AttrValue, MessageSource, as_message, unwrapped

CHECKPOINTING = "checkpointing"
STAGE = "pipeline_stage_id_hint"

_DEFAULTS: dict[str, AttrValue] = {
    CHECKPOINTING: AttrValue(at_bool=False),
    STAGE: AttrValue(at_int64=0),
    # Programs set these, and no pass reads them.
    "quantization_aware_training": AttrValue(at_bool=True),
    "ssp_num_stages": AttrValue(at_int64=-1),
    "ssp_stage_id": AttrValue(at_int64=-1),
}

_TYPES = {"at_bool": bool, "at_int32": int, "at_int64": int, "at_string": str}
_TYPES |= {"at_float": float, "at_double": float}


class MultiClientSession:
    """OneFlow's session, with its states and its members."""

    class Status(enum.Enum):
        CREATED = 1
        INITED = 2
        CLOSED = 3

    status: Status
    _config: messages.ConfigProto | None

    def __init__(self, id: int) -> None:
        self._id = id
        self._lock = threading.Lock()
        self._names: weakref.WeakValueDictionary[str, object] = weakref.WeakValueDictionary()
        self._reset()

    @property
    def id(self) -> int:
        return self._id

    @property
    def is_running(self) -> bool:
        return self.status is self.Status.INITED

    @property
    def config_proto(self) -> messages.ConfigProto:
        if self._config is None:  # Made late, so that importing asks nothing of CUDA.
            gpus = int(torch.cuda.is_available())
            resource = {"machine_num": 1, "cpu_device_num": 1, "gpu_device_num": gpus}
            self._config = messages.ConfigProto(session_id=self.id, resource=resource)
        return self._config

    @property
    def resource(self) -> messages.Resource:
        return self.config_proto.resource

    @property
    def scope_attr_name2default_val(self) -> dict[str, AttrValue]:
        return _DEFAULTS

    def TryInit(self) -> None:
        if self.status is self.Status.CLOSED:
            raise SessionError("the session is closed")
        self.status = self.Status.INITED

    def TryClose(self) -> None:
        self.status = self.Status.CLOSED

    def Reset(self) -> None:
        """Start again, with the default resource and no job's name taken."""
        self._reset()
        self.TryInit()

    def update_resource_eagerly(self, resource_config: MessageSource) -> None:
        resource = as_message(messages.Resource, resource_config)
        by_rule = resource.cudnn_conf.cudnn_conv_heuristic_search_algo
        if by_rule != self.resource.cudnn_conf.cudnn_conv_heuristic_search_algo:
            torch.backends.cudnn.benchmark = not by_rule
        self.resource.CopyFrom(resource)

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


def set_attr_value(
    attr_value: AttrValue, value: object, default: MessageSource, name: str = "the attribute"
) -> None:
    """Write `value` into the field of `attr_value` that is set in `default`."""
    field = as_message(AttrValue, default).WhichOneof("value")
    if field not in _TYPES:
        raise ScopeError(f"a default holds a bool, an int, a float or a string, not {field}")
    if value is None and field == "at_bool":
        value = True
    if type(value) is not _TYPES[field]:
        raise ScopeError(f"{name} takes a value of type {_TYPES[field].__name__}, not {value!r}")
    try:
        setattr(unwrapped(attr_value), field, value)
    except ValueError:
        raise ScopeError(f"{name} cannot hold {value!r}, which is out of range") from None


def set_attribute(scope_proto: messages.ScopeProto, name: str, value: object) -> None:
    """Check a scope attribute's name and type, and write it."""
    default = _default(name)
    set_attr_value(scope_proto.attr_name2attr_value[name], value, default, name)


def read_attributes(scope_proto: messages.ScopeProto) -> dict[str, bool | int]:
    """Check the attributes that are set in a scope's message, and return them."""
    found = {}
    for name, value in scope_proto.attr_name2attr_value.items():
        field, expected = value.WhichOneof("value"), _default(name).WhichOneof("value")
        if field != expected:
            raise ScopeError(f"the scope attribute {name} is an {expected}, not an {field}")
        found[name] = getattr(value, field)
    if found.get(STAGE, 0) < 0:
        raise ScopeError(f"{STAGE} counts from 0, and cannot be {found[STAGE]}")
    return found


def _default(name: str) -> AttrValue:
    if name not in _DEFAULTS:
        raise ScopeError(f"there is no scope attribute {name!r}, only {', '.join(_DEFAULTS)}")
    return _DEFAULTS[name]
