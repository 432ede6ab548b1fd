"""The layers under PyTorch's inner paths, such as `nn.modules.batchnorm.BatchNorm2d`."""

from __future__ import annotations

from types import ModuleType

import torch

from braidflow._base.namespaces import mirror_submodule, reexport
from braidflow._eager.modules import extras, layers, module, variants
from braidflow._tensor.local import Parameter

__path__: list[str] = []  # Makes this a package, whose submodules are the mirrors below.

reexport(globals(), module, extras, variants, layers)

for _source in vars(torch.nn.modules).values():
    if isinstance(_source, ModuleType) and _source.__package__ == "torch.nn.modules":
        _classes = {name: globals()[name] for name in globals()["__all__"]}
        mirror_submodule(__name__, _source, {**_classes, "Parameter": Parameter})
