"""`flow.config`: the devices that functions use unless they name their own."""

from __future__ import annotations

import difflib
import sys
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType

from braidflow._base.errors import ArgumentError, SessionError
from braidflow._base.missing_names import SettersModule
from braidflow._oneflow.global_function import state
from braidflow._oneflow.scopes.session import default_session

__all__ = ["cpu_device_num", "gpu_device_num", "machine_num"]

_TUNING_GROUPS = ("collective_boxing",)
_TUNING_SETTERS = """
    collect_act_event comm_net_worker_num compute_thread_pool_size
    disable_group_boxing_by_dst_parallel enable_debug_mode enable_legacy_model_io
    enable_mem_chain_merge enable_model_io_v2 enable_numa_aware_cuda_malloc_host
    enable_tensor_float_32_compute max_mdsave_worker_num nccl_use_compute_stream
    persistence_buf_byte rdma_mem_block_mbyte rdma_recv_msg_buf_mbyte reserved_device_mem_mbyte
    reserved_host_mem_mbyte save_downloaded_file_to_local_fs thread_enable_local_message_queue
    use_rdma

    enable_fusion nccl_enable_all_to_all nccl_enable_mixed_fusion nccl_fusion_all_gather
    nccl_fusion_all_reduce nccl_fusion_all_reduce_use_buffer nccl_fusion_broadcast
    nccl_fusion_max_ops nccl_fusion_reduce nccl_fusion_reduce_scatter nccl_fusion_threshold_mb
    nccl_num_streams num_callback_threads
"""


def machine_num(val: int) -> None:
    """Set the number of machines, before the first call of a global function."""
    _set("machine_num", val, least=1)


def cpu_device_num(val: int) -> None:
    """Set each machine's number of CPU devices. They are used if it has no GPU."""
    _set("cpu_device_num", val, least=1)


def gpu_device_num(val: int) -> None:
    """Set each machine's number of GPUs. With 0, functions run on the CPU devices."""
    _set("gpu_device_num", val, least=0)


def _set(name: str, count: int, least: int) -> None:
    if type(count) is not int or count < least:
        raise ArgumentError(f"{name} is an int from {least}, not {count!r}")
    resource = default_session().resource
    if state.program().has_started and getattr(resource, name) != count:
        raise SessionError(f"set {name} before the first call, or after clear_default_session()")
    setattr(resource, name, count)


def _ignore(*args: object, **kwargs: object) -> None:
    """Accept a tuning option for a part of OneFlow's runtime that braidflow does not have."""


def _init_environment() -> bool:
    """Ranks join at their first collective, so nothing is left to do here."""
    return True


def _log_dir(val: str) -> None:
    """Has no effect: braidflow writes no log files, and reports on the standard error stream."""


def _ctrl_port(val: int) -> None:
    """Has no effect: the launcher tells the ranks where to meet."""


def _machine(*val: Mapping[str, object] | Sequence[Mapping[str, object]]) -> None:
    """Set `machine_num` from a list of `{"addr": ...}`. The launcher connects the machines."""
    machines = [one for each in val for one in (each if isinstance(each, list | tuple) else [each])]
    if not all(isinstance(each, Mapping) and "addr" in each for each in machines):
        raise ArgumentError(f'each machine is a dict with an "addr", not {machines!r}')
    machine_num(len(machines))


def __getattr__(name: str) -> ModuleType | Callable[..., None]:
    if name in _TUNING_GROUPS:
        return sys.modules[__name__]
    if name in _TUNING_SETTERS.split():
        return _ignore
    near = difflib.get_close_matches(name, [*__all__, *_TUNING_SETTERS.split()], 1)
    advice = f": the nearest name is {near[0]!r}" if near else ""
    raise AttributeError(f"flow.config has no setter {name!r}{advice}")


sys.modules[__name__].__class__ = SettersModule
