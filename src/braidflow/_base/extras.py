"""The optional packages behind each extra, and how to install those that are missing."""

from __future__ import annotations

import importlib.util
import re
import sys
from importlib.machinery import PathFinder

from braidflow._base.errors import MissingExtraError

PACKAGES = {
    "hf": ("accelerate", "transformers"),
    "images": ("cv2",),
    "lora": ("peft",),
    "onnx": ("onnx", "onnxruntime", "onnxscript"),
    "search": ("scipy",),
    "serve": ("starlette", "uvicorn"),
}
_NAMES_ON_INDEX = {"cv2": "opencv-python-headless"}


def require_extra(extra: str, feature: str) -> None:
    """Raise unless the extra is installed. `feature` says what needs it, as in "ONNX export"."""
    if missing := missing_packages(extra):
        raise MissingExtraError(
            f"{feature} needs the extra braidflow[{extra}] (missing: {', '.join(missing)}). "
            f"Install it with: {install_command(extra)}"
        )


def missing_packages(extra: str) -> list[str]:
    return [name for name in PACKAGES[extra] if importlib.util.find_spec(name) is None]


def install_command(extra: str) -> str:
    """Name the packages themselves, since no index has braidflow and its source may be gone."""
    import shlex
    import shutil

    installer = [sys.executable, "-m", "pip", "install"]
    # Only on the path: asked for pip, setuptools' finder makes later imports of setuptools fail.
    if PathFinder.find_spec("pip") is None and shutil.which("uv"):
        installer = ["uv", "pip", "install", "--python", sys.executable]
    return shlex.join([*installer, *_requirements(extra)])


def _requirements(extra: str) -> list[str]:
    from importlib import metadata

    try:
        declared = metadata.requires("braidflow") or []
    except metadata.PackageNotFoundError:  # A checkout on PYTHONPATH.
        declared = []
    pattern = re.compile(rf"""(.+?) *; *extra == ['"]{extra}['"]""")
    found = [match[1] for line in declared if (match := pattern.fullmatch(line))]
    return found or [_NAMES_ON_INDEX.get(name, name) for name in PACKAGES[extra]]
