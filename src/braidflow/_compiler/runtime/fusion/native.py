"""Build Inductor's C++ for several kernels into one shared library, and load a kernel from one.

PyTorch's headers take the compiler far longer than a kernel does, so kernels share one run of it.
Each library also has native forms of the work round a kernel, which then serve the whole process.
"""

from __future__ import annotations

import ctypes
import hashlib
import re
from collections.abc import Callable, Mapping
from pathlib import Path

from torch import Tensor

from braidflow._base import torch_internals, watch
from braidflow._tensor.comm import shared_memory

Kernel = Callable[[list[Tensor]], list[Tensor]]
Labels = tuple[tuple[int, int, int], ...]
"""For each operand with labels: its position, the number of classes, and the ignored label."""

layouts: Callable[[list[Tensor], tuple[int, ...], Labels], bytes | None] | None = None
"""The function of that name in `entry.h`, once any library is loaded."""

_INCLUDE = re.compile(r"^#include .*$", re.M)
_KERNEL = """
namespace {name}_code {{
{text}
}}
extern "C" PyObject* {name}(PyTypeObject* type, Py_ssize_t offset) {{
  return braidflow::functions<{name}_code::{code.entry}, {code.results}>(type, offset);
}}
"""


def build(codes: Mapping[str, torch_internals.InductorCode], folder: str) -> str:
    """Compile the kernels, which go by their descriptions, and return the library's path."""
    includes = dict.fromkeys(_INCLUDE.findall("\n".join(code.text for code in codes.values())))
    parts = [f'#include "{Path(__file__).with_name("small_matmul.h")}"', *includes]
    for description, code in codes.items():
        text = _INCLUDE.sub("", code.text).replace('extern "C"', "static")
        parts.append(_KERNEL.format(name=_name(description), text=text, code=code))
    (source := Path(folder, "kernels.cpp")).write_text("\n".join(parts))
    return torch_internals.compile_inductor_code(source)


def load(path: str, description: str) -> Kernel:
    """This does without Inductor, whose import would take seconds, and 50 MB."""
    global layouts
    prototype = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.c_ssize_t)
    functions = prototype((_name(description), ctypes.PyDLL(path)))
    kernel, *helpers = functions(Tensor, torch_internals.tensor_offset())
    layouts, watch.compare, shared_memory.swap_and_add = helpers
    return kernel


def _name(description: str) -> str:
    return f"kernel_{hashlib.sha256(description.encode()).hexdigest()[:32]}"
