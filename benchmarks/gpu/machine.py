"""The GPU, and the packages that this Python has."""

from __future__ import annotations

import importlib
import platform
import re
import tomllib
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
# NVIDIA's figures for dense bfloat16. The first key that is part of the GPU's name counts.
_PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989}
_PEAK_TFLOPS |= {"A100": 312}


def gpu_name() -> str:
    """Raise `LookupError` if PyTorch can use no GPU."""
    if missing(["torch"]):
        raise LookupError("this Python has no PyTorch; set PYTHON to one that has")
    import torch

    if not torch.cuda.is_available():
        raise LookupError(f"PyTorch {torch.__version__} finds no GPU")
    return torch.cuda.get_device_name()


def peak_tflops(gpu: str) -> float | None:
    return next((peak for name, peak in _PEAK_TFLOPS.items() if re.search(rf"{name}\b", gpu)), None)


def software() -> str:
    found = [f"{name} {_version(name) or 'absent'}" for name in ("torch", "triton", "transformers")]
    return ", ".join([f"Python {platform.python_version()}", *found])


def dependencies() -> list[str]:
    """The names of the packages that braidflow requires."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    return [re.split(r"[^\w.-]", requirement)[0] for requirement in project["dependencies"]]


def missing(packages: Iterable[str]) -> list[str]:
    return [name for name in packages if _version(name) is None]


def how_to_supply(packages: Iterable[str]) -> str:
    """Say how to fetch packages for this Python on any other machine."""
    version = ".".join(platform.python_version_tuple()[:2])
    command = (
        f"pip install --target build/packages --only-binary :all: --python-version {version} "
        f"--platform manylinux2014_{platform.machine()} {' '.join(packages)}"
    )
    return f"In a checkout with a network, run `{command}`, and copy that folder here."


def import_failure() -> str | None:
    """Why braidflow cannot be imported."""
    try:
        importlib.import_module("braidflow")
    except Exception as error:  # An older PyTorch may lack any name.
        return f"{type(error).__name__}: {error}"
    return None


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
