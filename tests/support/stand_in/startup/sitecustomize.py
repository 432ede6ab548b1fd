"""With this folder on PYTHONPATH, a process gets the stand-in when it imports PyTorch."""

import ctypes
import importlib.machinery
import os
import sys


class _Hook:
    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name)
        run = spec.loader.exec_module

        def exec_module(module):
            sys.meta_path.remove(self)
            # ATen looks for CUDA's hooks only once, so they are loaded first.
            library = ctypes.CDLL(os.environ["STAND_IN_LIBRARY"])
            run(module)
            from stand_in import device

            device.install(library)

        spec.loader.exec_module = exec_module
        return spec


sys.meta_path.insert(0, _Hook())
