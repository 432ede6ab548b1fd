"""OneFlow 0.4's undetermined tensors.

The tensor always holds what its description says, so no route round our hooks can see a
difference. Memory that is not written costs nothing, and a large tensor is a deferred one.
"""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch

from braidflow._base import torch_internals
from braidflow._base.context import this_thread
from braidflow._base.errors import ArgumentTypeError, JobError, MissingLayoutError, TensorKindError
from braidflow._compiler.trace.recorder import current_recorder
from braidflow._oneflow import initializer_confs
from braidflow._oneflow.undetermined import pending
from braidflow._oneflow.undetermined.description import UndeterminedTensor
from braidflow._tensor.creation.global_mode import global_mode
from braidflow._tensor.creation.sources import construct, create
from braidflow._tensor.deferred.deferred_tensor import DeferredTensor, real_device
from braidflow._tensor.deferred.formulas import Filled
from braidflow._tensor.global_tensor import GlobalTensor, user_attributes
from braidflow._tensor.layout.layout import broadcast_on, checked_layout
from braidflow._tensor.local import Tensor, tag

Determiner = Callable[[Any], torch.Tensor]

_LARGE_BYTES = 1 << 26


class Waiting:
    """The state of one undetermined tensor."""

    def __init__(self, description: UndeterminedTensor, determiner: Determiner | None) -> None:
        self.description, self.determiner = description, determiner
        self._registry = pending.WAITING  # The module may be gone when `__del__` runs.
        self._registry.add(id(self))

    def __del__(self) -> None:
        self._registry.discard(id(self))

    def determine(self, tensor: Any) -> None:
        described = self.description
        if described.is_lazy and current_recorder() is None:
            raise JobError("a tensor with is_lazy=True can be used only while a job is built")
        if described.is_consistent and described.placement is None:
            raise MissingLayoutError("a consistent tensor needs a placement: set_placement()")
        if (determiner := self.determiner) is not None:
            self.determiner = None  # In case it uses the tensor.
            try:
                made = determiner(tensor)
                if not isinstance(made, torch.Tensor):
                    raise ArgumentTypeError(
                        f"determining_initializer returned {made!r}, not a tensor"
                    )
            except BaseException:
                self.determiner = determiner
                raise
            if made is not tensor:
                _become(tensor, made)
        vars(tensor).pop("_waiting", None)
        if not this_thread.is_deferring:
            tensor._materialize()

    def fill(self, tensor: Any, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        del tensor._waiting
        try:
            with torch.no_grad():
                result = func(*args, **kwargs)
        finally:
            tensor._waiting = self
        name, described = pending.name_of(func), self.description
        options = {
            key: value for key, value in kwargs.items() if key not in ("tensor", "generator")
        }
        described._replace_initializer(
            functools.partial(_conf_of_fill, name, args[1:], options, described.shape, tensor.dtype)
        )
        return result

    def change(self, tensor: Any, **changes: Any) -> None:
        """Change the description, and make the tensor agree with it."""
        described = copy.copy(tensor._undetermined_tensor)
        vars(described).update(changes)
        if "data_initializer" in changes:
            initializer_confs.require_initializer(described.data_initializer)
        elif "is_consistent" not in changes and None not in (described.placement, described.sbp):
            described.is_consistent = True
        if "is_lazy" not in changes:
            _become(tensor, _made(described, described.numpy_data))
        vars(self.description).update(vars(described))


def new_tensor(
    kind: type[Tensor],
    args: Sequence[Any],
    *,
    retain_grad: bool = False,
    is_consistent: bool = False,
    is_lazy: bool = False,
    data_initializer: Any = None,
    determining_initializer: Determiner | None = None,
    **options: Any,
) -> Any:
    """Make what `Tensor(*args, ...)` stands for."""
    placement, sbp = options.get("placement"), options.get("sbp")
    if is_consistent:
        options["placement"], options["sbp"] = _layout_arguments(placement, sbp)
    has_data = len(args) == 1 and not isinstance(args[0], (Integral, torch.Size))
    if has_data and data_initializer is not None:
        raise ArgumentTypeError("Tensor takes data or a data_initializer, not both")
    made = _constructed(args, options)
    if not torch_internals.is_wrapper(made):
        made.__class__ = kind
    if data_initializer is not None:
        initializer_confs.initialize(made, data_initializer)
    if retain_grad and made.requires_grad:
        made.retain_grad()
    if made.is_lazy or (has_data and isinstance(args[0], torch.Tensor)):
        if determining_initializer is not None or (is_lazy and not made.is_lazy):
            raise ArgumentTypeError(
                "this tensor is never undetermined: it is an alias, or part of a job"
            )
        return made
    with torch_internals.no_torch_functions():
        described = UndeterminedTensor(
            made.shape, made.dtype, made.device, made.requires_grad, retain_grad, placement, sbp,
            is_consistent or made.is_global, is_lazy, data_initializer,
            _array(made, args[0]) if has_data else None,
        )  # fmt: skip
    made._waiting = Waiting(described, determining_initializer)
    return made


def waiting_state(tensor: Any, method: str) -> Waiting:
    if tensor._waiting is None:
        raise TensorKindError(f"{method} needs an undetermined tensor, as Tensor(...) makes")
    return tensor._waiting


def construct_with_data(tensor: Any, data: Any, options: dict[str, Any]) -> None:
    made = new_tensor(Tensor, (np.asarray(data),), **options)
    waiting = vars(made).pop("_waiting")
    _become(tensor, made)
    tensor._waiting = waiting


def construct_determined(tensor: Any, options: dict[str, Any]) -> None:
    _become(tensor, _initialized_job(**options))
    vars(tensor).pop("_waiting", None)


def _default_initializer_for_determining(tensor: Any) -> torch.Tensor:
    """A new tensor, filled from an undetermined one's `data_initializer`."""
    waiting_state(tensor, "an initializer for determining")
    return _made(tensor._undetermined_tensor, None)


def _numpy_initializer_for_determining(tensor: Any) -> torch.Tensor:
    """A new tensor that holds an undetermined one's `numpy_data`."""
    if (
        data := waiting_state(tensor, "an initializer for determining").description.numpy_data
    ) is None:
        raise TensorKindError("this undetermined tensor has no numpy_data")
    return _made(tensor._undetermined_tensor, data)


def _input_args_is_tuple_or_list(*args: Any) -> bool:
    return len(args) == 1 and isinstance(args[0], (tuple, list))


def _input_args_is_numpy(*args: Any) -> bool:
    return len(args) == 1 and isinstance(args[0], np.ndarray)


def _initialized_job(
    shape: Sequence[int] | None = None,
    dtype: torch.dtype | None = None,
    device: Any = None,
    requires_grad: bool = False,
    retain_grad: bool = False,
    is_lazy: bool = False,
    numpy_data: Any = None,
) -> Tensor:
    """A determined local tensor with a copy of `numpy_data`."""
    if numpy_data is None:
        raise TensorKindError("a determined tensor needs numpy_data")
    data = np.asarray(numpy_data)
    with global_mode(False):
        made = Tensor(
            data if shape is None else data.reshape(tuple(shape)),
            dtype=dtype,
            device=device,
            requires_grad=bool(requires_grad),
            retain_grad=retain_grad,
            is_lazy=is_lazy,
        )
    pending.determine(made)
    return made


def _constructed(args: Sequence[Any], options: dict[str, Any]) -> Any:
    sizes = args[0] if len(args) == 1 and isinstance(args[0], torch.Size) else args
    if not all(isinstance(size, Integral) and int(size) >= 0 for size in sizes):
        return construct(args, **options)
    dtype = options.get("dtype") or torch.get_default_dtype()
    if math.prod(sizes) * dtype.itemsize < _LARGE_BYTES or current_recorder() is not None:
        return construct(args, **options)
    if options.get("placement") is not None or options.get("sbp") is not None:
        with this_thread.using(is_deferring=True):
            return construct(args, **options)
    like = construct((0,), **options)  # Checks the options.
    if like.is_meta:
        return construct(args, **options)
    blank = Filled(tuple(map(int, sizes)), dtype)
    made = DeferredTensor._from(blank, real_device(like.device), this_thread.is_deferring)
    return made.requires_grad_(like.requires_grad)


def _array(made: torch.Tensor, data: Any) -> np.ndarray:
    """The data in the tensor's dtype, or in float32 if NumPy lacks that."""
    if isinstance(made, GlobalTensor) or made.is_meta:
        made = create(torch.tensor, (np.array(data),), {"dtype": made.dtype}, None, None)
    is_exotic = made.is_floating_point() and made.itemsize < 4 and made.dtype != torch.float16
    # Shared through DLPack, since `numpy()` would forbid resizing the tensor.
    values = made.detach().cpu()
    return np.from_dlpack(values.float() if is_exotic else values)


def _made(described: UndeterminedTensor, data: np.ndarray | None) -> Any:
    options = {"dtype": described.dtype, "requires_grad": described.requires_grad}
    if described.is_consistent and described.placement is not None:
        options["placement"], options["sbp"] = _layout_arguments(described.placement, described.sbp)
    else:
        options["device"] = described.device
    made = tag(_constructed((described.shape if data is None else np.array(data),), options))
    if data is None:
        initializer_confs.initialize(made, described.data_initializer)
    return made


def _layout_arguments(placement: Any, sbp: Any) -> tuple[Any, Any]:
    if placement is None:
        return None, None
    return placement, checked_layout(placement, sbp or broadcast_on(placement).sbp).sbp


def _become(tensor: Any, made: Any) -> None:
    """Give the tensor object the contents of another, which is left as it is."""
    pending.determine(made)
    with torch_internals.no_torch_functions():
        is_pending = isinstance(made, GlobalTensor) and not made.is_determined
        new = made if is_pending else tag(made.detach()).requires_grad_(made.requires_grad)
        if not (torch_internals.is_wrapper(new) or torch_internals.is_wrapper(tensor)):
            new.__class__ = type(tensor)
        kept = user_attributes(tensor) | {"_waiting": tensor._waiting}
        vars(new).update({name: value for name, value in kept.items() if value is not None})
        torch_internals.swap_contents(tensor, new)
        vars(new).pop("_waiting", None)


def _conf_of_fill(name: str, args: Any, options: Any, shape: Any, dtype: torch.dtype) -> Any:
    def given(position: int, default: Any, *names: str) -> Any:
        named = [options[name] for name in names if name in options]
        return (*args[position : position + 1], *named, default)[0]

    if name == "normal_":
        return initializer_confs.random_normal_initializer(given(0, 0, "mean"), given(1, 1, "std"))
    if name == "uniform_":
        bounds = given(0, 0, "a", "from"), given(1, 1, "b", "to")
        return initializer_confs.random_uniform_initializer(*bounds)
    if name == "kaiming_uniform_":
        settings = options["mode"].lower(), options["nonlinearity"], options["a"]
        return initializer_confs.kaiming_initializer(shape, "random_uniform", *settings)
    return initializer_confs.constant_initializer(given(0, 0, "value", "val"), dtype)
