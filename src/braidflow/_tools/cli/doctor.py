"""`braidflow doctor`: describe this installation, and try it on two ranks.

The two ranks run this file as their script.
"""

from __future__ import annotations

import os
import platform
import re
import sys
from importlib import metadata
from pathlib import Path

import torch
import typer

import braidflow
from braidflow._base import extras
from braidflow._base.errors import LaunchError
from braidflow._tensor.comm import groups, world
from braidflow._tensor.comm.backends import BackendGroup
from braidflow._tools.launcher.agent import launch
from braidflow._tools.launcher.program import PythonProgram
from braidflow._tools.launcher.rendezvous import Address, Topology

_WAIT_SECONDS = 120
_RANKS = (0, 1)


def doctor() -> None:
    """Print versions and devices, and try a collective on two ranks."""
    from braidflow._compiler.runtime.fusion.inductor import cpp_compiler

    _row("braidflow", f"{braidflow.__version__} in {Path(braidflow.__file__).parent}")
    _row("Python", f"{platform.python_version()} at {sys.executable}")
    _row("PyTorch", f"{torch.__version__}")
    _row("NumPy", metadata.version("numpy"))
    _row("system", platform.platform())
    _row("CPU", _processor())
    for gpu in _gpus():
        _row("GPU", gpu)
    _row("C++", cpp_compiler() or "optional, no compiler found: only kernel fusion needs one")
    for extra in extras.PACKAGES:
        _row(f"[{extra}]", _extra(extra))
    if not _ranks_work():
        print("\nNot ready: two ranks could not add up a tensor. The cause is above.")
        raise typer.Exit(1)
    print("\nReady. Try `braidflow demo`.")


def _row(label: str, text: str) -> None:
    print(f"{label:<11}{text}", flush=True)


def _processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.+)", cpuinfo.read_text()) if cpuinfo.exists() else None
    name = model[1] if model else platform.processor() or platform.machine()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return f"{name}, {cores} usable cores, {torch.backends.cpu.get_cpu_capability()} kernels"


def _gpus() -> list[str]:
    if not torch.backends.cuda.is_built():
        return ["none: this build of PyTorch has no CUDA"]
    if not torch.cuda.is_available():
        return [f"none found by this build of PyTorch, which is for CUDA {torch.version.cuda}"]
    found = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return [f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB" for gpu in found]


def _extra(extra: str) -> str:
    if extras.missing_packages(extra):
        return f"optional, not installed: {extras.install_command(extra)}"
    return ", ".join(f"{name} {_version(name)}" for name in extras.PACKAGES[extra])


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:  # As for onnxruntime from onnxruntime-gpu.
        return "of unknown version"


def _ranks_work() -> bool:
    if not os.environ.get(world.TIMEOUT_VARIABLE):
        os.environ[world.TIMEOUT_VARIABLE] = str(_WAIT_SECONDS)
    try:
        return launch(PythonProgram(__file__, ()), Topology(len(_RANKS), 1, 0, Address())) == 0
    except LaunchError as error:
        _row("two ranks", str(error))
        return False


def _try_transports() -> None:
    usual = groups.group(_RANKS)
    if isinstance(usual, BackendGroup):
        _try_all_reduce("gloo (shared memory is off or unavailable)", usual)
    else:
        _try_all_reduce("shared memory", usual)
        _try_all_reduce("gloo", BackendGroup(_RANKS, "cpu"))
    if torch.cuda.device_count() >= len(_RANKS):
        _try_all_reduce("NCCL", groups.group(_RANKS, "cuda"), "cuda")


def _try_all_reduce(transport: str, group: groups.Group, device_type: str = "cpu") -> None:
    values = torch.arange(1000.0, device=world.device_for(device_type))
    total = values * (world.get_rank() + 1)
    group.all_reduce(total)()
    if not torch.equal(total, values * 3):
        sys.exit(f"an all-reduce through {transport} gave rank {world.get_rank()} a wrong sum")
    if world.get_rank() == 0:
        print(f"two ranks  all-reduce through {transport}: correct")


if __name__ == "__main__":
    _try_transports()
