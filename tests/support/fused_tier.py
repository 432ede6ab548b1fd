"""`scripts/test --fused`: every graph, here and on the pools' ranks, has kernel fusion on.

Compiling takes seconds for each distinct region. `--fused=interpreted` cuts plans in the same way,
and runs the functions that Inductor would have been given.
"""

import contextlib
import os
from unittest import mock

import stand_in
import torch

VARIABLE = "TEST_FUSED_TIER"
_for_this_process = contextlib.ExitStack()


def apply():
    if stand_in.is_active():  # It has no Triton, so a GPU's kernels are always interpreted.
        name = "braidflow._base.torch_internals.inductor_kernel"
        _for_this_process.enter_context(mock.patch(name, traced))
    if mode := os.environ.get(VARIABLE):
        _for_this_process.enter_context(everywhere(mode))


@contextlib.contextmanager
def everywhere(mode):
    from braidflow._compiler.graph.config import GraphConfig
    from braidflow._compiler.runtime.fusion import inductor

    plain = GraphConfig.__init__

    def fused(config):
        plain(config)
        config.enable_kernel_fusion(True)

    with (
        mock.patch.object(GraphConfig, "__init__", fused),
        mock.patch.object(inductor, "warn_once", refuse_to_fall_back),
        interpreted_kernels() if mode == "interpreted" else contextlib.nullcontext(),
    ):
        yield


def interpreted_kernels():
    from braidflow._compiler.runtime.fusion import inductor

    return mock.patch.multiple(inductor, _load=interpreted, _kernels={}, is_usable=lambda: True)


def traced(function, examples):
    """A function of symbolic sizes is traced, so that its guards and formulas are tested too."""
    from braidflow._base import torch_internals

    is_symbolic = any(type(example) is not torch.Tensor for example in examples)
    return torch_internals._traced(function, examples) if is_symbolic else function


def interpreted(request, hints, upcoming):
    function, guards = request.compiled(hints, traced)
    return lambda tensors: function(*tensors), guards


def refuse_to_fall_back(problem, error=None):
    raise AssertionError(problem) from error
