"""The layers under PyTorch's inner paths, such as `nn.modules.batchnorm.BatchNorm2d`."""

from types import ModuleType

import torch

from braidflow._base.namespaces import facade, mirror_submodule, reexport
from braidflow._eager.nn import layers
from braidflow._eager.nn.module import TORCH_LAYERS, Module
from braidflow._oneflow import late_names
from braidflow._tensor.local import Parameter

__all__ = ["Module"]

reexport(__name__, layers, TORCH_LAYERS)

_CLASSES = {"Parameter": Parameter, **{name: globals()[name] for name in __all__}}
for _source in vars(torch.nn.modules).values():
    if isinstance(_source, ModuleType) and _source.__package__ == "torch.nn.modules":
        mirror_submodule(__name__, _source, _CLASSES)

__getattr__ = facade(__name__, late=late_names.NN_MODULES)
