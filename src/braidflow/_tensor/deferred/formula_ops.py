"""The formula of an ATen op's result, for the ops that can be computed region by region."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from braidflow._base import torch_internals
from braidflow._tensor.deferred.formulas import Cast, Data, Drawn, Filled, Formula, Pointwise
from braidflow._tensor.random.seeding import draw_seed

aten = torch.ops.aten

SeedSource = Callable[[torch.Generator | None], int]

FILLS = frozenset(
    {aten.normal_.default, aten.uniform_.default, aten.fill_.Scalar, aten.zero_.default}
)
_DEEPEST = 48  # Evaluation recurses.


def own_seed(generator: torch.Generator | None) -> int:
    with torch_internals.real_tensors():
        return int(draw_seed(generator))


def formula_of(
    op: torch_internals.OpOverload, args: Any, kwargs: dict[str, Any], seed: SeedSource = own_seed
) -> Formula | None:
    """Describe the result, or for an op in place the new value. Tensors come as formulas."""
    leaves = torch_internals.tree_flatten((args, kwargs))[0]
    operands = [leaf for leaf in leaves if isinstance(leaf, Formula)]
    if any(operand.depth > _DEEPEST for operand in operands):
        return None
    if op in FILLS:
        return _fill(op, args[0], args[1:], kwargs, seed)
    try:
        shape = np.broadcast_shapes(*(operand.shape for operand in operands))
    except ValueError:
        return None  # The op itself has the better message.
    if torch_internals.schema(op).is_mutable and shape != args[0].shape:
        return None
    if op in (aten.copy_.default, aten.fill_.Tensor):
        is_valid = op is aten.copy_.default or not args[1].shape
        return Cast(shape, args[0].dtype, args[1]) if is_valid else None
    # A trial on single elements checks the arguments, and gives the dtype.
    trial_args, trial_kwargs = torch_internals.tree_map(_sample, (args, kwargs))
    return Pointwise(shape, op(*trial_args, **trial_kwargs).dtype, op, tuple(args), kwargs)


def has_formula(op: torch_internals.OpOverload) -> bool:
    if op in FILLS or op in (aten.copy_.default, aten.fill_.Tensor):
        return True
    schema = torch_internals.schema(op)
    return (
        torch.Tag.pointwise in op.tags
        and torch.Tag.nondeterministic_seeded not in op.tags
        and [str(result.type) for result in schema.returns] == ["Tensor"]
        and not any(argument.is_out for argument in schema.arguments)
    )


def _fill(op: Any, old: Formula, args: Any, kwargs: Any, seed: SeedSource) -> Formula | None:
    op(torch.empty(0, dtype=old.dtype, device="cpu"), *args)  # Checks the arguments.
    if op in (aten.zero_.default, aten.fill_.Scalar):
        return Filled(old.shape, old.dtype, args[0] if args else 0)
    if not old.dtype.is_floating_point:
        return None
    distribution = "normal" if op is aten.normal_.default else "uniform"
    parameters = (*map(float, args), *(0.0, 1.0)[len(args) :])
    return Drawn(old.shape, old.dtype, seed(kwargs.get("generator")), distribution, parameters)


def _sample(leaf: Any) -> Any:
    if isinstance(leaf, Data) and not leaf.shape:
        return leaf.values.clone()
    if isinstance(leaf, Formula):
        return torch.ones((1,) * len(leaf.shape), dtype=leaf.dtype, device="cpu")
    return leaf
