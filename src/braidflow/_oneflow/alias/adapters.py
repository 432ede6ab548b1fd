"""The functions of OneFlow's inner modules that braidflow lacks, or has with other arguments."""

from __future__ import annotations

import itertools
import os
import pickle
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

import torch

from braidflow._base.errors import ArgumentError
from braidflow._base.rank_variables import get_rank
from braidflow._compiler.ir.scope import Scope, current_scope
from braidflow._eager import collectives
from braidflow._oneflow.proto import messages
from braidflow._oneflow.proto.messages import MessageSource, as_message, wrapped
from braidflow._oneflow.scopes import contexts, runtime_mode, symbols
from braidflow._oneflow.scopes.scope_symbols import InstructionsBuilder, symbol_of
from braidflow._oneflow.scopes.session import default_session

_T = TypeVar("_T")
_open_ranges: list[torch.profiler.record_function] = []


def run_with_builder(build: Callable[[InstructionsBuilder], object]) -> None:
    build(InstructionsBuilder())


def make_scope(build: Callable[[Scope, InstructionsBuilder], Scope]) -> Scope:
    return build(current_scope(), InstructionsBuilder())


def make_initial_scope(
    job_conf: MessageSource,
    device_tag: str,
    machine_device_ids: Sequence[str],
    hierarchy: Sequence[int] | None,
    is_mirrored: bool,
) -> Scope:
    return InstructionsBuilder().BuildInitialScope(
        default_session().id, job_conf, device_tag, machine_device_ids, hierarchy, is_mirrored
    )


def make_scope_symbol(
    job_conf: MessageSource, parallel_conf: MessageSource, is_mirrored: bool
) -> int:
    conf = as_message(messages.ParallelConf, parallel_conf)
    names, hierarchy = list(conf.device_name), list(conf.hierarchy.dim) or None
    scope = make_initial_scope(job_conf, conf.device_tag, names, hierarchy, is_mirrored)
    return symbol_of(scope).symbol_id


def build_initial_scope(
    builder: InstructionsBuilder,
    session_id: int,
    job_conf: MessageSource,
    device_tag: str,
    machine_device_ids: Sequence[str],
    is_mirrored: bool,
) -> Scope:
    return builder.BuildInitialScope(
        session_id, job_conf, device_tag, machine_device_ids, None, is_mirrored
    )


def make_parallel_conf(device_tag: str, machine_device_ids: Sequence[str]) -> messages.Cfg:
    return wrapped(symbols.parallel_conf(device_tag, machine_device_ids))


def scope_to_proto(scope: Scope) -> messages.ScopeProto:
    return symbol_of(scope).data


def global_mode_placement_scope(
    device_tag: str, machine_device_ids: Sequence[str], hierarchy: Sequence[int] | None = None
) -> contexts.GlobalModePlacementScope:
    context = contexts.NormalModePlacementScope(device_tag, machine_device_ids, hierarchy)
    return contexts.GlobalModePlacementScope(context)


def mode_test(mode: str) -> Callable[..., bool]:
    return lambda ctx=None: runtime_mode.current_mode() == mode


def script(obj: _T, *_: object, **__: object) -> _T:
    """Return `obj`, as OneFlow does: only `nn.Graph` compiles."""
    return obj


def ignore(drop: object = False, **_: object) -> Callable[..., object]:
    """A decorator that changes nothing, with or without arguments."""
    return drop if callable(drop) else script


def string_to_bool(env_var: str) -> bool:
    return env_var.lower() in ("1", "true", "yes", "on", "y")


def parse_boolean_from_env(env_var: str, defalut_value: bool) -> bool:  # OneFlow's spelling.
    text = os.environ.get(env_var)
    return defalut_value if text is None else string_to_bool(text)


class WorkerThread:
    """Names one of OneFlow's threads for ops. Here every op runs in the thread that calls it."""


def synchronize() -> None:
    """Wait for this rank's ops. Those on a CPU have finished when their calls return."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def broadcast_bytes(data: bytes | None, root: int) -> bytes:
    """Return the bytes of rank `root` on every rank. The others' `data` is not read."""
    is_root = get_rank() == root
    if is_root and not isinstance(data, bytes):
        raise ArgumentError(f"rank {root} must give the bytes to send, not {type(data).__name__}")
    own = bytearray(data if is_root and data else b"")
    size = torch.tensor([len(own)], device="cpu")
    collectives.broadcast(size, root)
    if buffer := own if is_root else bytearray(int(size)):
        collectives.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), root)
    return bytes(buffer)


def broadcast_object(obj: object, src: int = 0) -> object:
    """Return the object of rank `src` on every rank: there itself, and elsewhere a copy."""
    is_source = get_rank() == src
    data = broadcast_bytes(pickle.dumps(obj) if is_source else None, src)
    return obj if is_source else pickle.loads(data)


def balanced_sizes(total: int, part_size: int) -> list[int]:
    """Cut `total` into `part_size` parts, of which the first ones may be larger by 1."""
    if part_size < 1:
        raise ArgumentError(f"cannot cut {total} into {part_size} parts")
    return [total // part_size + (part < total % part_size) for part in range(part_size)]


def balanced_ranges(total: int, part_size: int) -> list[tuple[int, int]]:
    return [*itertools.pairwise(itertools.accumulate(balanced_sizes(total, part_size), initial=0))]


def marked(x: torch.Tensor, mark_prefix: str, name: str | None = None) -> torch.Tensor:
    """Return `x`. A compiled step has no place for one op's NVTX mark."""
    return x


def profile(
    activities: Iterable[torch.profiler.ProfilerActivity] | None = None,
    record_shapes: bool = False,
    record_bandwidth_for_cuda: bool = False,
) -> torch.profiler.profile:
    if record_bandwidth_for_cuda:
        raise ArgumentError("PyTorch's profiler records no bandwidth; leave the argument out")
    return torch.profiler.profile(activities=activities, record_shapes=record_shapes)


def profiler_start() -> None:
    """Have a profiler such as Nsight Systems, which only watches GPUs, start recording."""
    if torch.cuda.is_available():
        torch.cuda.profiler.start()


def profiler_stop() -> None:
    if torch.cuda.is_available():
        torch.cuda.profiler.stop()


def range_push(name: str) -> None:
    _open_ranges.append(torch.profiler.record_function(name).__enter__())
    if torch.cuda.is_available():
        torch.cuda.nvtx.range_push(name)


def range_pop() -> None:
    if not _open_ranges:
        raise ArgumentError("range_pop has no range_push before it")
    _open_ranges.pop().__exit__(None, None, None)
    if torch.cuda.is_available():
        torch.cuda.nvtx.range_pop()


def cuda_version() -> int:
    """The CUDA that PyTorch was built with, as 11070 for 11.7, or 0 for none."""
    major, minor, *_ = (torch.version.cuda or "0.0").split(".")
    return 1000 * int(major) + 10 * int(minor)
