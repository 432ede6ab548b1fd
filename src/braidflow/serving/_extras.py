"""Say how to install the optional packages that a feature needs."""

from __future__ import annotations

import importlib.util

from braidflow.errors import MissingExtraError

_PACKAGES = {"serve": ("starlette", "uvicorn"), "onnx": ("onnx", "onnxscript", "onnxruntime")}


def require_extra(extra: str) -> None:
    for package in _PACKAGES[extra]:
        if importlib.util.find_spec(package) is None:
            raise MissingExtraError(f"{package} is missing: pip install 'braidflow[{extra}]'")
