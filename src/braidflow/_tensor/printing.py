"""A tensor's `repr`, in OneFlow's format."""

from __future__ import annotations

import re
from collections.abc import Sequence

import torch

from braidflow._base.torch_internals import add_repr_suffixes, format_values, no_subclass_functions
from braidflow._tensor.layout.calls import dtype_name

_PREFIX = "tensor("

# OneFlow's name for an op between two tensors, and between a tensor and a constant.
_ARITHMETIC = {
    "add": ("add_n", "scalar_add"),
    "sub": ("broadcast_sub", "scalar_add"),
    "mul": ("broadcast_mul", "scalar_mul"),
    "div": ("broadcast_div", "scalar_div"),
    "pow": ("pow", "scalar_pow"),
}
_RENAMED = {
    "sum": "reduce_sum",
    "mm": "matmul",
    "neg": "negative",
    "_relayout": "global_to_global",
    "_from_pieces": "local_to_global",
    "_to_piece": "global_to_local",
}


def format_tensor(
    tensor: torch.Tensor, values: torch.Tensor | None = None, layout: Sequence[str] = ()
) -> str:
    """Describe `tensor`. A global one passes its whole `values`, and its `layout` as fields."""
    with no_subclass_functions(), torch.no_grad():
        values = (tensor if values is None else values).detach()
        fields = list(layout)
        if not layout and values.device.type != "cpu":
            fields.append(f"device='{values.device}'")
        if values.layout != torch.strided:
            fields.append(f"layout={values.layout}")
            values = values.to_dense()
        if values.is_meta or (values.numel() == 0 and values.ndim != 1):
            fields.append(f"size={tuple(values.shape)}")
        body = "..." if values.is_meta else format_values(values, len(_PREFIX))
        fields.append(f"dtype=oneflow.{dtype_name(tensor.dtype)}")
        if not tensor.is_leaf and tensor.grad_fn is not None:
            fields.append(f"grad_fn=<{_op_name(tensor.grad_fn)}_backward>")
        elif tensor.requires_grad:
            fields.append("requires_grad=True")
    return add_repr_suffixes(_PREFIX + body, fields, len(_PREFIX), force_newline=False)


def _op_name(node: torch.autograd.graph.Node) -> str:
    """Return OneFlow's name for the op of an autograd node."""
    camel_case = re.sub(r"Backward\d*$", "", type(node).__name__)
    name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", camel_case).lower()
    if name in _ARITHMETIC:
        between_tensors, with_constant = _ARITHMETIC[name]
        variables = sum(source is not None for source, _ in node.next_functions)
        return between_tensors if variables == 2 else with_constant
    return _RENAMED.get(name, name)
