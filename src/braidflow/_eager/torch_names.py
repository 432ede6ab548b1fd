"""The top-level names that are PyTorch's own objects.

PyTorch's ops need no wrapper: given a braidflow tensor, they return one.
"""

from __future__ import annotations

import torch
from torch.nn import functional

_CLASSES = ["Generator", "Size", "dtype", "finfo", "iinfo", "layout", "memory_format"]
_MODES = [
    "autocast", "clear_autocast_cache", "enable_grad", "get_autocast_cpu_dtype",
    "get_autocast_dtype", "get_autocast_gpu_dtype", "inference_mode", "is_autocast_cache_enabled",
    "is_autocast_enabled", "is_grad_enabled", "no_grad", "set_autocast_cache_enabled",
    "set_autocast_cpu_dtype", "set_autocast_dtype", "set_autocast_enabled",
    "set_autocast_gpu_dtype", "set_grad_enabled",
]  # fmt: skip
_SETTINGS = [
    "default_generator", "get_default_dtype", "get_num_threads", "get_rng_state", "initial_seed",
    "manual_seed", "seed", "set_default_dtype", "set_num_threads", "set_printoptions",
    "set_rng_state", "use_deterministic_algorithms",
]  # fmt: skip
_OTHERS = ["e", "inf", "is_tensor", "nan", "pi", "to_dlpack"]
_NAMESPACES = ["distributions", "fft", "multiprocessing", "return_types", "special"]
_FROM_FUNCTIONAL = [
    "adaptive_avg_pool2d", "adaptive_avg_pool3d", "gelu", "mish", "pad", "relu", "selu", "silu",
    "softplus", "softsign",
]  # fmt: skip

# ATen's functions are the built-in methods of one class, which their qualified names show.
_OPS_AND_CONSTANTS = [
    name
    for name, value in vars(torch).items()
    if not name.startswith("_")
    and (
        isinstance(value, (torch.dtype, torch.layout, torch.memory_format))
        or (isinstance(value, type(torch.add)) and value.__qualname__.startswith("_Variable"))
    )
]

_FROM_TORCH = [
    *_CLASSES,
    *_MODES,
    *_SETTINGS,
    *_OTHERS,
    *_NAMESPACES,
    *_OPS_AND_CONSTANTS,
    *torch.functional.__all__,
]

NAMES: dict[str, object] = {
    "char": torch.int8,
    **{name: getattr(torch, name) for name in _FROM_TORCH},
    **{name: getattr(functional, name) for name in _FROM_FUNCTIONAL},
}
