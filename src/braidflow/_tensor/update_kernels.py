"""Run PyTorch's kernels for a whole list of weights on each rank's shards, in eager mode.

These are the fused optimizers and the loss scaler's check. All work element by element, and each
weight has a layout and a placement of its own.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from braidflow._base import torch_internals
from braidflow._base.torch_internals import OpOverload
from braidflow._tensor.comm import groups, world
from braidflow._tensor.comm.exchange import converter
from braidflow._tensor.global_tensor import GlobalTensor, require_distinct_elements
from braidflow._tensor.layout.layout import Layout
from braidflow._tensor.wrapper import layout_of, mixed_error, spec_of

_STEPS = "state_steps"
"""The one list that holds a number for each weight, and not a tensor of its shape."""


def _on_shards(op: OpOverload, *args: Any, **kwargs: Any) -> None:
    parameters = torch_internals.schema(op).arguments
    given = dict(zip((parameter.name for parameter in parameters), args, strict=False)) | kwargs
    lists = {name: items for name, items in given.items() if isinstance(items, list) and items}
    written = {parameter.name for parameter in parameters if parameter.is_write}
    own: dict[str, Any] = {name: [] if name in lists else _whole(given[name]) for name in given}
    writes = []
    for row in zip(*lists.values(), strict=True):
        entries = dict(zip(lists, row, strict=True))
        shards = {_STEPS: _whole(entries.pop(_STEPS))} if _STEPS in entries else {}
        layout = _common_layout(op, [*entries.values()])
        for name, tensor in entries.items():
            shard = tensor if layout is None else tensor._shard(layout)
            shards[name] = shard if layout is None or shard is None else shard.contiguous()
            if layout is not None and name in written:
                require_distinct_elements(tensor._spec)
                writes.append((tensor, layout, shards[name]))
        if all(shard is not None and shard.numel() for shard in shards.values()):
            for name, shard in shards.items():
                own[name].append(shard)
    if own["self"]:
        op(*[own[parameter.name] for parameter in parameters[: len(args)]],
           **{name: own[name] for name in kwargs})  # fmt: skip
    for tensor, layout, shard in writes:
        shard = converter(tensor._spec, layout, tensor._layout)(shard)
        if shard is not None and shard is not tensor._local:
            tensor._local.copy_(shard)
        tensor._note_write()


def _check_and_unscale(
    grads: list[torch.Tensor], found: torch.Tensor, inverse_scale: torch.Tensor
) -> None:
    """Unscale the gradients, and tell every rank if any has found one that is not finite."""
    own = _whole(found).clone()
    _on_shards(torch_internals.check_and_unscale, grads, own, inverse_scale)
    found.fill_(groups.all_reduced(own, range(world.get_world_size()), "max").reshape(()))


def _common_layout(op: OpOverload, tensors: Sequence[torch.Tensor]) -> Layout | None:
    """Return the layout in which a weight is updated, or None if it is local."""
    layouts = [layout_of(tensor) for tensor in tensors]
    if any(layouts) and not all(layouts):
        raise mixed_error(op.name(), map(spec_of, tensors), layouts)
    return layouts[0] and layouts[0].reduced()


def _whole(value: Any) -> Any:
    return value._plain_whole() if isinstance(value, GlobalTensor) else value


UPDATE_KERNELS: dict[OpOverload, Callable[..., None]] = {
    torch_internals.check_and_unscale: _check_and_unscale,
    **{op: functools.partial(_on_shards, op) for op in torch_internals.fused_optimizer_ops()},
}
