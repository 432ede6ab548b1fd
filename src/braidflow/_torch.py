"""Every private PyTorch name that braidflow uses, so that an upgrade has one file to check."""

from __future__ import annotations

import torch

OpOverload = torch._ops.OpOverload
TensorBase = torch._C.TensorBase
no_subclass_functions = torch._C.DisableTorchFunctionSubclass
no_torch_functions = torch._C.DisableTorchFunction
make_subclass = torch.Tensor._make_subclass


# Optimizers: multi-tensor kernels, and the hooks that torch.optim.Optimizer keeps.
fused_adam_ = torch._fused_adam_
fused_adamw_ = torch._fused_adamw_
fused_sgd_ = torch._fused_sgd_
foreach_add = torch._foreach_add
foreach_add_ = torch._foreach_add_
foreach_addcdiv_ = torch._foreach_addcdiv_
foreach_addcmul = torch._foreach_addcmul
foreach_addcmul_ = torch._foreach_addcmul_
foreach_div_ = torch._foreach_div_
foreach_lerp_ = torch._foreach_lerp_
foreach_mul_ = torch._foreach_mul_
foreach_neg = torch._foreach_neg
foreach_sqrt = torch._foreach_sqrt
foreach_sqrt_ = torch._foreach_sqrt_


def optimizer_hooks(optimizer: torch.optim.Optimizer, event: str) -> list:
    """The hooks for an event such as "step_pre" or "load_state_dict_post"."""
    return list(getattr(optimizer, f"_optimizer_{event}_hooks").values())


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Whether calling `optimizer.step()` runs user code beside the class's own method."""
    from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

    replaced = vars(optimizer).get("step")
    return bool(
        _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or optimizer_hooks(optimizer, "step_pre")
        or optimizer_hooks(optimizer, "step_post")
        or (replaced is not None and not hasattr(replaced, "_wrapped_by_lr_sched"))
    )


def mark_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Tell PyTorch's schedulers that an update has run, or they warn about the order."""
    optimizer._opt_called = True  # type: ignore[attr-defined]
