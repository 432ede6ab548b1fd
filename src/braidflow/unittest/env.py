"""The run as OneFlow's tests see it."""

import os

from braidflow._base import rank_variables
from braidflow._base.errors import LaunchError

__all__ = [
    "device_num", "eager_execution_enabled", "has_node_list", "has_world_size", "node_list",
    "node_size", "typing_check_enabled", "world_size",
]  # fmt: skip


def device_num() -> int:
    """Return `ONEFLOW_TEST_DEVICE_NUM`, or else the number of ranks on each machine."""
    return _count("ONEFLOW_TEST_DEVICE_NUM", world_size() // rank_variables.get_node_size())


def node_size() -> int:
    """Return `ONEFLOW_TEST_NODE_NUM`, or else the number of machines."""
    nodes = len(node_list()) if has_node_list() else rank_variables.get_node_size()
    return _count("ONEFLOW_TEST_NODE_NUM", nodes)


def world_size() -> int:
    """Return the number of ranks."""
    return rank_variables.get_world_size()


def has_world_size() -> bool:
    """Return True: a run always knows its size."""
    return True


def has_node_list() -> bool:
    """Return whether `ONEFLOW_TEST_NODE_LIST` is set."""
    return bool(os.environ.get("ONEFLOW_TEST_NODE_LIST"))


def node_list() -> list[str]:
    """Return the hosts in `ONEFLOW_TEST_NODE_LIST`."""
    if not has_node_list():
        raise AssertionError("ONEFLOW_TEST_NODE_LIST is not set; check with has_node_list()")
    return os.environ["ONEFLOW_TEST_NODE_LIST"].split(",")


def eager_execution_enabled() -> bool:
    """Return whether `ONEFLOW_TEST_ENABLE_EAGER` is 1, which tests use to choose their cases."""
    return os.environ.get("ONEFLOW_TEST_ENABLE_EAGER") == "1"


def typing_check_enabled() -> bool:
    """Return whether `ONEFLOW_TEST_ENABLE_TYPING_CHECK` is 1."""
    return os.environ.get("ONEFLOW_TEST_ENABLE_TYPING_CHECK") == "1"


def _count(variable: str, default: int) -> int:
    text = os.environ.get(variable) or str(default)
    if not text.isdecimal():
        raise LaunchError(f"{variable} must be a whole number, got {text!r}")
    return int(text)
