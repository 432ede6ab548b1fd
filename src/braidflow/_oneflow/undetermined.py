"""`flow.Tensor(...)`: as in OneFlow 0.4, the tensor's description can change until its first use.

Importing this module attaches the constructor and its members to `Tensor`.

An undetermined tensor always holds what its description says, so code that bypasses our hooks sees
no difference. Memory that is not written costs nothing, and a large tensor is a deferred one.
"""

from __future__ import annotations

import copy
import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from braidflow._base import torch_internals
from braidflow._base.context import active_recorder, this_thread
from braidflow._base.errors import ArgumentTypeError, JobError, MissingLayoutError, TensorKindError
from braidflow._oneflow import initializer_confs
from braidflow._tensor import first_use
from braidflow._tensor.conversion import to_global
from braidflow._tensor.creation import create, global_mode, read_data, with_mode_layout
from braidflow._tensor.deferred import DeferredTensor, real_device
from braidflow._tensor.formulas import Filled
from braidflow._tensor.global_tensor import GlobalTensor, user_attributes
from braidflow._tensor.layout.layout import Placement, Sbp, broadcast_on, checked_layout
from braidflow._tensor.local import SbpArgument, Tensor, attach_to, tag

if TYPE_CHECKING:
    from google.protobuf.message import Message

Determiner = Callable[[Any], torch.Tensor]
"""A user's `determining_initializer`, which returns the values of an undetermined tensor."""

_LARGE_BYTES = 1 << 26
# The getters that the properties below replace. They raise the errors of a local tensor.
_LOCAL_PLACEMENT, _LOCAL_SBP = (vars(Tensor)[name].fget for name in ("placement", "sbp"))


class UndeterminedTensor:
    """The description of an undetermined tensor: the arguments of `Tensor(...)`."""

    def __init__(
        self,
        shape: Iterable[int],
        dtype: torch.dtype,
        device: torch.device | str | None = None,
        requires_grad: bool = False,
        retain_grad: bool = False,
        placement: Placement | None = None,
        sbp: SbpArgument | None = None,
        is_consistent: bool = False,
        is_lazy: bool = False,
        data_initializer: Message | None = None,
        numpy_data: np.ndarray | None = None,
    ) -> None:
        self.shape, self.dtype = torch.Size(tuple(shape)), dtype
        self.device = torch.device("cpu" if device is None else device)
        self.requires_grad, self.retain_grad = requires_grad, retain_grad
        self.placement, self.sbp = placement, sbp
        self.is_consistent, self.is_lazy = is_consistent, is_lazy
        self.numpy_data = numpy_data
        self._initializer: Callable[[], Message] | None = None
        if data_initializer is not None:
            self.data_initializer = data_initializer

    # Made on request, since most programs never need protobuf.
    @functools.cached_property
    def data_initializer(self) -> Message:
        if self._initializer is None:
            return initializer_confs.empty_initializer(self.dtype)
        return self._initializer()

    def _replace_initializer(self, make: Callable[[], Message]) -> None:
        vars(self).pop("data_initializer", None)
        self._initializer, self.numpy_data = make, None

    @property
    def is_cuda(self) -> bool:
        return (self.placement or self.device).type == "cuda"


class _Waiting:
    """The state of one undetermined tensor, which holds it as its `first_use.PendingWork`."""

    def __init__(self, description: UndeterminedTensor, determiner: Determiner | None) -> None:
        self.description, self.determiner = description, determiner
        self._registry = first_use.WAITING  # The module may be gone when `__del__` runs.
        self._registry.add(id(self))

    def __del__(self) -> None:
        self._registry.discard(id(self))

    def determine(self, tensor: Any) -> None:
        described = self.description
        if described.is_lazy and active_recorder() is None:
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

    def fill(
        self,
        tensor: Any,
        func: Callable[..., torch.Tensor],
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> torch.Tensor:
        del tensor._waiting
        try:
            with torch.no_grad():
                result = func(*args, **kwargs)
        finally:
            tensor._waiting = self
        name, described = first_use.name_of(func), self.description
        options = {
            key: value for key, value in kwargs.items() if key not in ("tensor", "generator")
        }
        described._replace_initializer(
            functools.partial(_conf_of_fill, name, args[1:], options, described.shape, tensor.dtype)
        )
        return result

    def change(self, tensor: Tensor, **changes: object) -> None:
        """Change the description, and make the tensor agree with it."""
        described = copy.copy(_description(tensor))
        vars(described).update(changes)
        if "data_initializer" in changes:
            initializer_confs.require_initializer(described.data_initializer)
        elif "is_consistent" not in changes and None not in (described.placement, described.sbp):
            described.is_consistent = True
        if "is_lazy" not in changes:
            _become(tensor, _from_description(described, described.numpy_data))
        vars(self.description).update(vars(described))


@attach_to(Tensor)
class _UndeterminedMethods(Tensor):
    """The constructor of `Tensor`, and the members that inspect, change and end the waiting."""

    def __new__(cls, *args: object, **options: Any) -> Any:
        if not (args and isinstance(args[0], torch.Tensor)):
            options = with_mode_layout(options)
        return _new_tensor(cls, args, **options)

    @property
    def is_consistent(self) -> bool:
        """The name of `is_global` up to OneFlow 0.6."""
        return self.is_global or bool(_described(self, "is_consistent"))

    @property
    def is_lazy(self) -> bool:
        """Whether the tensor is part of a job that is being built, and so has no values."""
        return bool(_described(self, "is_lazy"))

    @property
    def placement(self) -> Placement:
        """The ranks that hold a global tensor."""
        placement = _described(self, "placement")
        return _LOCAL_PLACEMENT(self) if placement is None else placement

    @property
    def sbp(self) -> tuple[Sbp, ...]:
        """How a global tensor is laid out along each axis of its placement."""
        if (sbp := _described(self, "sbp")) is None:
            return _LOCAL_SBP(self)
        return tuple(sbp) if isinstance(sbp, (list, tuple)) else (sbp,)

    def determine(self, determining_initializer: Determiner | None = None) -> None:
        """Make an undetermined tensor real now, as `determining_initializer(self)` if given."""
        if self._waiting is not None or self._has_values() or determining_initializer is not None:
            waiting = _waiting_of(self, "determine")
            waiting.determiner = determining_initializer or waiting.determiner
            waiting.determine(self)
        self._materialize()

    def set_placement(self, placement: Placement) -> None:
        """Give an undetermined tensor its placement."""
        if not isinstance(placement, Placement):
            raise ArgumentTypeError(f"placement must be a flow.placement, not {placement!r}")
        _waiting_of(self, "set_placement").change(self, placement=placement)

    def set_sbp(self, sbp: SbpArgument) -> None:
        """Give an undetermined tensor its SBP."""
        if not all(isinstance(s, Sbp) for s in (sbp if isinstance(sbp, (list, tuple)) else [sbp])):
            raise ArgumentTypeError(f"sbp must be a flow.sbp value or a list of them, not {sbp!r}")
        _waiting_of(self, "set_sbp").change(self, sbp=sbp)

    def set_is_consistent(self, is_consistent: bool) -> None:
        """Say whether an undetermined tensor is to be global."""
        _waiting_of(self, "set_is_consistent").change(self, is_consistent=bool(is_consistent))

    def set_is_lazy(self, is_lazy: bool) -> None:
        """Say whether an undetermined tensor is to be part of a job."""
        _waiting_of(self, "set_is_lazy").change(self, is_lazy=bool(is_lazy))

    def set_data_initializer(self, data_initializer: Message) -> None:
        """Fill an undetermined tensor from an initializer, such as `ones_initializer()`."""
        _waiting_of(self, "set_data_initializer").change(
            self, data_initializer=data_initializer, numpy_data=None
        )

    @property
    def _undetermined_tensor(self) -> UndeterminedTensor | None:
        return None if self._waiting is None else _description(self)

    @property
    def _local_or_consistent_tensor(self) -> torch.Tensor | None:
        return self if self._waiting is None else None

    @property
    def _determining_initializer(self) -> Determiner:
        if isinstance(self._waiting, _Waiting) and self._waiting.determiner is not None:
            return self._waiting.determiner
        if _described(self, "numpy_data") is None:
            return _default_initializer_for_determining
        return _numpy_initializer_for_determining

    def _construct_with_data(
        self, data: np.typing.ArrayLike, dtype: torch.dtype | None = None, **options: Any
    ) -> None:
        """Become an undetermined tensor that holds a copy of `data`."""
        made = _new_tensor(Tensor, (np.asarray(data),), dtype=dtype, **options)
        waiting = vars(made).pop("_waiting")
        _become(self, made)
        self._waiting = waiting

    def _construct_determined_tensor_with_numpy(
        self, dtype: torch.dtype | None = None, **options: Any
    ) -> None:
        """Become a determined local tensor that holds a copy of `numpy_data`."""
        _become(self, _initialized_job(dtype=dtype, **options))
        vars(self).pop("_waiting", None)


# The functions that OneFlow has in `oneflow.framework.tensor`.


def _default_initializer_for_determining(tensor: Tensor) -> torch.Tensor:
    """Return a new tensor, filled from an undetermined one's `data_initializer`."""
    return _from_description(_description(tensor), None)


def _numpy_initializer_for_determining(tensor: Tensor) -> torch.Tensor:
    """Return a new tensor that holds an undetermined one's `numpy_data`."""
    described = _description(tensor)
    if described.numpy_data is None:
        raise TensorKindError("this undetermined tensor has no numpy_data")
    return _from_description(described, described.numpy_data)


def _input_args_is_tuple_or_list(*args: object) -> bool:
    return len(args) == 1 and isinstance(args[0], (tuple, list))


def _input_args_is_numpy(*args: object) -> bool:
    return len(args) == 1 and isinstance(args[0], np.ndarray)


def _initialized_job(
    shape: Sequence[int] | None = None,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    requires_grad: bool = False,
    retain_grad: bool = False,
    is_lazy: bool = False,
    numpy_data: np.typing.ArrayLike | None = None,
) -> Tensor:
    """Return a determined local tensor with a copy of `numpy_data`."""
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
    first_use.determine(made)
    return made


# Building a tensor from arguments, or from a description.


def _new_tensor(
    kind: type[Tensor],
    args: Sequence[object],
    *,
    retain_grad: bool = False,
    is_consistent: bool = False,
    is_lazy: bool = False,
    data_initializer: Message | None = None,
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
    made = _construct_or_defer(args, options)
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
            _as_array(made, args[0]) if has_data else None,
        )  # fmt: skip
    made._waiting = _Waiting(described, determining_initializer)
    return made


def _construct_or_defer(args: Sequence[Any], options: dict[str, Any]) -> Any:
    """As `_construct`, but a large tensor that is made from sizes is deferred."""
    sizes = args[0] if len(args) == 1 and isinstance(args[0], torch.Size) else args
    if not all(isinstance(size, Integral) and int(size) >= 0 for size in sizes):
        return _construct(args, **options)
    dtype = options.get("dtype") or torch.get_default_dtype()
    if math.prod(sizes) * dtype.itemsize < _LARGE_BYTES or active_recorder() is not None:
        return _construct(args, **options)
    if options.get("placement") is not None or options.get("sbp") is not None:
        with this_thread.using(is_deferring=True):
            return _construct(args, **options)
    like = _construct((0,), **options)  # Checks the options.
    if like.is_meta:
        return _construct(args, **options)
    blank = Filled(tuple(map(int, sizes)), dtype)
    made = DeferredTensor._from(blank, real_device(like.device), this_thread.is_deferring)
    return made.requires_grad_(like.requires_grad)


def _construct(
    args: Sequence[object],
    *,
    dtype: torch.dtype | None = None,
    device: torch.device | str | None = None,
    requires_grad: bool = False,
    placement: Placement | None = None,
    sbp: SbpArgument | None = None,
) -> torch.Tensor:
    """Make the fresh tensor that `Tensor(*args)` stands for."""
    source = args[0] if len(args) == 1 else None
    if isinstance(source, GlobalTensor) and device is not None and placement is None:
        source = source._whole().clone()
    if isinstance(source, torch.Tensor):
        alias = source.to(device=device, dtype=dtype).view_as(source)
        if placement is not None or sbp is not None:
            alias = to_global(alias, placement, sbp)
        return alias.detach().requires_grad_() if requires_grad else alias

    dtype = dtype or torch.get_default_dtype()
    options = {"dtype": dtype, "device": device, "requires_grad": requires_grad}
    if isinstance(source, torch.Size):
        return create(torch.empty, (source,), options, placement, sbp)
    if isinstance(source, (list, tuple, range, np.ndarray)):
        return create(torch.tensor, read_data(source, dtype)[:1], options, placement, sbp)
    if len(args) == 1 and source is None:  # A placeholder, on the ranks that hold no data.
        return create(torch.tensor, (float("nan"),), options, placement, sbp)
    if all(isinstance(size, Integral) for size in args):
        return create(torch.empty, (tuple(args) or (0,),), options, placement, sbp)
    kinds = ", ".join(type(argument).__name__ for argument in args)
    raise ArgumentTypeError(f"Tensor takes sizes, or one list, array or tensor, not ({kinds})")


def _as_array(made: torch.Tensor, data: object) -> np.ndarray:
    """Return the data in the tensor's dtype, or in float32 if NumPy lacks that."""
    if isinstance(made, GlobalTensor) or made.is_meta:
        made = create(torch.tensor, (np.array(data),), {"dtype": made.dtype}, None, None)
    is_exotic = made.is_floating_point() and made.itemsize < 4 and made.dtype != torch.float16
    # Shared through DLPack, since `numpy()` would forbid resizing the tensor.
    values = made.detach().cpu()
    return np.from_dlpack(values.float() if is_exotic else values)


def _from_description(described: UndeterminedTensor, data: np.ndarray | None) -> Tensor:
    options: dict[str, object] = {
        "dtype": described.dtype,
        "requires_grad": described.requires_grad,
    }
    if described.is_consistent and described.placement is not None:
        options["placement"], options["sbp"] = _layout_arguments(described.placement, described.sbp)
    else:
        options["device"] = described.device
    made = tag(_construct_or_defer((described.shape if data is None else np.array(data),), options))
    if data is None:
        initializer_confs.initialize(made, described.data_initializer)
    return made


def _layout_arguments(
    placement: Placement | None, sbp: SbpArgument | None
) -> tuple[Placement | None, SbpArgument | None]:
    """Return the layout of a consistent tensor, which is broadcast unless it has an SBP."""
    if placement is None:
        return None, None
    return placement, checked_layout(placement, sbp or broadcast_on(placement).sbp).sbp


def _become(tensor: Tensor, made: torch.Tensor) -> None:
    """Give the tensor object the contents of another, which is left as it is."""
    first_use.determine(made)
    with torch_internals.no_torch_functions():
        is_deferred = isinstance(made, GlobalTensor) and not made.is_determined
        new = made if is_deferred else tag(made.detach()).requires_grad_(made.requires_grad)
        if not (torch_internals.is_wrapper(new) or torch_internals.is_wrapper(tensor)):
            new.__class__ = type(tensor)
        kept = user_attributes(tensor) | {"_waiting": tensor._waiting}
        vars(new).update({name: value for name, value in kept.items() if value is not None})
        torch_internals.swap_contents(tensor, new)
        vars(new).pop("_waiting", None)


def _conf_of_fill(
    name: str,
    args: Sequence[object],
    options: Mapping[str, Any],
    shape: torch.Size,
    dtype: torch.dtype,
) -> Message:
    """Return the initializer that does what the call of a fill function did."""

    def given(position: int, default: float, *names: str) -> Any:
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


def _waiting_of(tensor: Tensor, method: str) -> _Waiting:
    if not isinstance(tensor._waiting, _Waiting):
        raise TensorKindError(f"{method} needs an undetermined tensor, as Tensor(...) makes")
    return tensor._waiting


def _description(tensor: Tensor) -> UndeterminedTensor:
    described = _waiting_of(tensor, "an initializer for determining").description
    described.requires_grad = tensor.requires_grad
    return described


def _described(tensor: Tensor, name: str) -> Any:
    """Return a field of an undetermined tensor's description, or None for any other tensor."""
    waiting = tensor._waiting
    return getattr(waiting.description, name) if isinstance(waiting, _Waiting) else None
