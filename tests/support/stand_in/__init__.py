"""A stand-in for GPUs, which gives a CPU build of PyTorch eight "cuda" devices.

They are host memory with CUDA's label, and run CPU kernels. So autocast, autograd and composite
ops take their CUDA branches. The stand-in refuses ops on mixed devices and counts host syncs.
It shows nothing about speed.

`python tests/support/stand_in ARGUMENTS` runs `python ARGUMENTS` on it, with all child processes.
This module does not import PyTorch, because the stand-in must be loaded first.
"""

import fcntl
import hashlib
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).resolve().parent
LIBRARY = "STAND_IN_LIBRARY"
"""The variable that holds the path of the built library, in a process on the stand-in."""


def is_active():
    return LIBRARY in os.environ


def obstacle():
    """Why the stand-in cannot run here, or None."""
    if sys.platform != "linux":
        return "the stand-in for GPUs needs Linux"
    if (_torch_folder() / "lib/libtorch_cuda.so").exists():
        return "the stand-in for GPUs needs a CPU build of PyTorch"
    if shutil.which(_compiler()) is None:
        return "the stand-in for GPUs needs a C++ compiler"
    return None


def variables():
    """What a process needs in its environment to run on the stand-in."""
    paths = [FOLDER / "startup", FOLDER.parent, os.environ.get("PYTHONPATH")]
    return {LIBRARY: str(_built()), "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths)))}


def _built():
    """Compile `device.cpp`, once for each version of it and of PyTorch."""
    source, torch = FOLDER / "device.cpp", _torch_folder()
    key = source.read_text() + importlib.metadata.version("torch") + str(torch)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "braidflow-tests")
    library = cache / f"stand_in_{hashlib.sha256(key.encode()).hexdigest()[:16]}.so"
    cache.mkdir(parents=True, exist_ok=True)
    with open(cache / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            incomplete = library.with_suffix(".incomplete")
            flags = ["-std=c++20", "-O1", "-shared", "-fPIC", f"-I{torch}/include"]
            links = [f"-L{torch}/lib", "-lc10", "-ltorch_cpu", f"-Wl,-rpath,{torch}/lib"]
            subprocess.run([_compiler(), *flags, source, *links, "-o", incomplete], check=True)
            incomplete.replace(library)
    return library


def _compiler():
    return os.environ.get("CXX", "g++")


def _torch_folder():
    return Path(importlib.util.find_spec("torch").origin).parent
