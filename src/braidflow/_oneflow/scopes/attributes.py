"""The typed attributes that a scope may hold."""

from __future__ import annotations

from typing import Any

from braidflow._base.errors import ScopeError
from braidflow._oneflow.proto.cfg import as_message, unwrapped
from braidflow._oneflow.proto.messages import AttrValue

CHECKPOINTING = "checkpointing"
STAGE = "pipeline_stage_id_hint"

DEFAULTS: dict[str, Any] = {
    CHECKPOINTING: AttrValue(at_bool=False),
    STAGE: AttrValue(at_int64=0),
    # Programs set these, and no pass reads them.
    "quantization_aware_training": AttrValue(at_bool=True),
    "ssp_num_stages": AttrValue(at_int64=-1),
    "ssp_stage_id": AttrValue(at_int64=-1),
}

_TYPES = {"at_bool": bool, "at_int32": int, "at_int64": int, "at_string": str}
_TYPES |= {"at_float": float, "at_double": float}


def set_attr_value(attr_value: Any, value: Any, default: Any, name: str = "the attribute") -> None:
    """Write `value` into the field that `default` holds."""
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


def set_attribute(scope_proto: Any, name: str, value: Any) -> None:
    default = _default(name)
    set_attr_value(scope_proto.attr_name2attr_value[name], value, default, name)


def read_attributes(scope_proto: Any) -> dict[str, Any]:
    found = {}
    for name, value in scope_proto.attr_name2attr_value.items():
        field, expected = value.WhichOneof("value"), _default(name).WhichOneof("value")
        if field != expected:
            raise ScopeError(f"the scope attribute {name} is an {expected}, not an {field}")
        found[name] = getattr(value, field)
    if found.get(STAGE, 0) < 0:
        raise ScopeError(f"{STAGE} counts from 0, and cannot be {found[STAGE]}")
    return found


def _default(name: str) -> Any:
    if name not in DEFAULTS:
        raise ScopeError(f"there is no scope attribute {name!r}, only {', '.join(DEFAULTS)}")
    return DEFAULTS[name]
