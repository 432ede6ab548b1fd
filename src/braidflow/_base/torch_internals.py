"""Every private PyTorch name that braidflow uses, so that an upgrade has one file to check."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.util
import logging
import os
import platform
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from types import CodeType, SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.utils._python_dispatch
import torch.utils._pytree
import torch.utils.data._utils
from torch.amp.grad_scaler import OptState
from torch.optim.optimizer import (
    _global_optimizer_post_hooks,
    _global_optimizer_pre_hooks,
    register_optimizer_step_pre_hook,
)

from braidflow._base.watch import Read, attributes, current

# Tensors and their subclasses.

TensorBase = torch._C.TensorBase
make_subclass = torch.Tensor._make_subclass
make_wrapper = torch.Tensor._make_wrapper_subclass
disabled_torch_function = torch._C._disabled_torch_function_impl
no_torch_dispatch = torch._C._disabled_torch_dispatch_impl
# PyTorch's own `.data` property, for the classes that override it.
get_data: Callable[[torch.Tensor], torch.Tensor] = vars(TensorBase)["data"].__get__
set_data: Callable[[torch.Tensor, torch.Tensor], None] = vars(TensorBase)["data"].__set__
may_assign_data = torch.ops.aten._has_compatible_shallow_copy_type.default
"""The op that `a.data = b` calls to ask whether the two tensors are compatible."""
format_values = torch._tensor_str._tensor_str
add_repr_suffixes = torch._tensor_str._add_suffixes
loader_helpers = torch.utils.data._utils
flatten_dense_tensors = torch._utils._flatten_dense_tensors
unflatten_dense_tensors = torch._utils._unflatten_dense_tensors
is_transformed = torch._C._functorch.is_functorch_wrapped_tensor
"""Whether `vmap` or the like has wrapped a tensor. Ops are dispatched on the one inside."""
tree_flatten = torch.utils._pytree.tree_flatten
tree_unflatten = torch.utils._pytree.tree_unflatten
tree_map = torch.utils._pytree.tree_map
tree_map_only = torch.utils._pytree.tree_map_only


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether the class has a `__torch_dispatch__`, as global, lazy and fake tensors do."""
    return type(tensor).__torch_dispatch__ is not no_torch_dispatch


def version(tensor: torch.Tensor) -> int:
    """The count of writes that autograd keeps. An inference tensor has none, and gives 0."""
    with no_torch_functions():
        return 0 if tensor.is_inference() else tensor._version


def swap_contents(tensor: torch.Tensor, new: torch.Tensor) -> None:
    """Give a tensor object another's class, contents and attributes. It keeps its hooks."""
    tensor.__class__, new.__class__ = new.__class__, tensor.__class__
    tensor.__dict__, new.__dict__ = new.__dict__, tensor.__dict__
    torch._C._swap_tensor_impl(tensor, new)
    # Assigning attaches the hooks to the new contents.
    tensor._backward_hooks = tensor._backward_hooks
    if tensor._post_accumulate_grad_hooks:
        tensor._post_accumulate_grad_hooks = tensor._post_accumulate_grad_hooks


def is_held_elsewhere(tensor: torch.Tensor) -> bool:
    """Whether more than its Python object, such as a view or autograd, refers to the tensor."""
    return tensor._use_count() > 1  # type: ignore[attr-defined]


def shares_storage(tensor: torch.Tensor) -> bool:
    """Whether another tensor, such as a view of it or the one behind an array, has its storage."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2  # One is this call's.


def set_geometry(
    wrapper: torch.Tensor, shape: Sequence[int], stride: Sequence[int], offset: int
) -> None:
    """Change the sizes that a wrapper tensor reports."""
    before = torch._C._meta_in_tls_dispatch_include()
    with torch._C._DisableTorchDispatch(), no_torch_functions():
        torch._C._set_meta_in_tls_dispatch_include(True)
        try:
            # This grows the storage if need be. Meta's `resize_` would refuse a CUDA tensor.
            move = torch.ops.aten.set_.source_Storage_storage_offset
            move(wrapper, TensorBase.untyped_storage(wrapper), offset, shape, stride)
        finally:
            torch._C._set_meta_in_tls_dispatch_include(before)


def is_plain_data(tensor: torch.Tensor) -> bool:
    """Whether the tensor needs no gradient, and has no pending conjugation or negation."""
    return not (tensor.requires_grad or tensor.is_conj() or tensor.is_neg())


# Ops.

OpOverload = torch._ops.OpOverload
_KEY = torch._C.DispatchKey
_COMPOSITE = _KEY.CompositeImplicitAutograd


def schema(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def direct_call(op: OpOverload) -> Callable[..., Any]:
    """The op without its Python wrapper."""
    return op._op


def binding(name: str) -> Callable[..., Any]:
    """The Python binding of an ATen op, which parses arguments faster than the op does."""
    for namespace in (torch._C._VariableFunctions, torch._C._nn, TensorBase):
        if hasattr(namespace, name):
            return getattr(namespace, name)
    raise AttributeError(name)


@functools.cache
def is_composite(op: OpOverload) -> bool:
    """Whether the op is defined by other ops, and has no kernel of its own."""
    name, has_kernel = op.name(), torch._C._dispatch_has_kernel_for_dispatch_key
    return (
        torch._C._dispatch_has_kernel(name)
        and has_kernel(name, _COMPOSITE)
        and not has_kernel(name, _KEY.CPU)
    )


def decomposed(op: OpOverload, /, *args: object, **kwargs: object) -> Any:
    """Run a composite op as the ops that define it."""
    return op._op_dk(_COMPOSITE, *args, **kwargs)


def foreach_ops() -> list[OpOverload]:
    """Every overload of the multi-tensor ops."""
    names = [name for name in dir(torch._C._VariableFunctions) if name.startswith("_foreach_")]
    packets = [getattr(torch.ops.aten, name) for name in names]
    return [getattr(packet, overload) for packet in packets for overload in packet.overloads()]


def overload_of(op: object) -> OpOverload | None:
    """The op behind a `torch.library.custom_op`, or a `torch.ops` name with one overload."""
    op = getattr(op, "_opoverload", op)
    if isinstance(op, torch._ops.OpOverloadPacket) and len(op.overloads()) == 1:
        op = getattr(op, op.overloads()[0])
    return op if isinstance(op, OpOverload) else None


def dispatched_op(namespace: str, name: str, overload: str) -> OpOverload | None:
    """Look up a tensor op. `torch.ops` also holds TorchScript's built-ins, which are not such."""
    qualified = f"{namespace}::{name}" + ("" if overload == "default" else f".{overload}")
    if not torch._C._dispatch_has_kernel(qualified):
        return None
    return getattr(getattr(getattr(torch.ops, namespace), name), overload)


# The modes under which jobs are recorded and run.

DispatchMode = torch.utils._python_dispatch.TorchDispatchMode
no_subclass_functions = torch._C.DisableTorchFunctionSubclass
no_torch_functions = torch._C.DisableTorchFunction
below_autograd = torch._C._AutoDispatchBelowADInplaceOrView
no_autocast = torch._C._DisableAutocast
any_autocast = torch._C._is_any_autocast_enabled
to_functional = torch._to_functional_tensor


def no_mode_is_on() -> bool:
    """Whether no autocast, dispatch mode or forward-mode autograd wants to see an op."""
    modes = torch._C._len_torch_dispatch_stack()
    return not (modes or any_autocast() or torch.autograd.forward_ad._current_level >= 0)


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    """Compute for real, even while a job is being recorded."""
    with torch.utils._python_dispatch._disable_current_modes(), no_torch_functions():
        yield


@contextlib.contextmanager
def fake_tensors(symbolic_mode: Any = None) -> Iterator[None]:
    """Make tensors that have a shape, a dtype and a device but no data.

    Symbolic sizes need the mode that `new_fake_mode` has made for them.
    """
    kernels = contextlib.nullcontext() if symbolic_mode is None else python_kernels()
    with real_tensors(), no_autocast(), torch.no_grad(), kernels, symbolic_mode or _fake_mode():
        yield


def new_fake_mode(shape_env: object) -> contextlib.AbstractContextManager[object]:
    mode = _fake_mode_class()(allow_fallback_kernels=False, shape_env=shape_env)
    mode.cache_enabled = False  # Each call is inferred once, so it costs more than it saves.
    return mode


@functools.cache
def _fake_mode() -> contextlib.AbstractContextManager[object]:
    return new_fake_mode(None)


@functools.cache
def _fake_mode_class() -> type:
    from torch._subclasses.fake_tensor import FakeTensorMode

    # An op that fails on fake tensors is reported by the exception alone.
    logging.getLogger("torch._subclasses.fake_tensor").addFilter(
        lambda record: not str(record.msg).startswith("failed while attempting to run meta")
    )
    aten = torch.ops.aten
    attention = aten._scaled_dot_product_flash_attention_for_cpu.default
    like_scores = (
        aten.multi_margin_loss_backward.default,
        aten.multilabel_margin_loss_backward.default,
    )

    class Corrected(FakeTensorMode):
        def dispatch(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if func in like_scores:  # These have no fake kernel.
                func, args, kwargs = aten.new_empty.default, (args[1], args[1].shape), None
            result: Any = super().dispatch(func, types, args, kwargs or {})
            # Before 2.13, attention's log-sum-exp is taken for float32, even from float64.
            if func is attention and result[0].dtype == torch.float64 != result[1].dtype:
                return result[0], result[1].double()
            return result

    return Corrected


def value_dependence_errors() -> tuple[type[Exception], ...]:
    """What fake tensors raise for an op whose result depends on values."""
    from torch._subclasses import fake_tensor as fake

    return fake.DataDependentOutputException, fake.DynamicOutputShapeException


def unsupported_fake_errors() -> tuple[type[Exception], ...]:
    """What fake tensors raise for an op that has no fake kernel."""
    from torch._subclasses import fake_tensor as fake

    return (fake.UnsupportedOperatorException,)


@contextlib.contextmanager
def compiling() -> Iterator[None]:
    """Make `torch.compiler.is_compiling()` true: libraries then avoid reading tensor values."""
    before = torch.compiler._is_compiling_flag
    torch.compiler._is_compiling_flag = True
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = before


@contextlib.contextmanager
def portable_kernels() -> Iterator[None]:
    """Avoid cuDNN's and oneDNN's own ops for batch norm and RNNs, whose state no rule describes.

    A recorded convolution chooses its library when it runs, and is not affected.
    """
    # The public flags are frozen by PyTorch's test utilities.
    cudnn, onednn = torch._C._get_cudnn_enabled(), torch._C._get_mkldnn_enabled()
    torch._C._set_cudnn_enabled(False)
    torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_cudnn_enabled(cudnn)
        torch._C._set_mkldnn_enabled(onednn)


@contextlib.contextmanager
def functionalizing() -> Iterator[None]:
    """Turn in-place ops on tensors from `to_functional` into pure ones."""
    torch._enable_functionalization(reapply_views=True)
    try:
        yield
    finally:
        torch._disable_functionalization()


def from_functional(tensor: torch.Tensor) -> torch.Tensor:
    """The current value of a functional tensor, with the writes through its views applied."""
    if not torch._is_functional_tensor(tensor):
        return tensor
    torch._sync(tensor)
    return torch._from_functional_tensor(tensor)


# Symbolic sizes.

_SYMPY = importlib.util.find_spec("sympy")
SYMBOLIC_FILES = (
    os.path.join(os.path.dirname(torch.__file__), "fx", "experimental", "sym"),
    *(f"{folder}{os.sep}" for folder in (_SYMPY and _SYMPY.submodule_search_locations) or ()),
)
"""How the paths of `sym_node.py`, `symbolic_shapes.py` and SymPy's modules start."""
python_kernels = torch._C._EnablePythonDispatcher
"""Prefers PyTorch's Python forms of composite ops, which take symbolic sizes."""


def needs_python_kernels(error: RuntimeError) -> bool:
    """Whether C++ code has failed because it takes only concrete sizes."""
    return "symbolic sizes/strides" in str(error) or "only concrete integers" in str(error)


def new_shape_env(on_fixed: Callable[[], None]) -> Any:
    """A `ShapeEnv`. `on_fixed` hears when one of its sizes is fixed."""
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    class Telling(ShapeEnv):
        def _get_stack_summary(self, is_debug: bool = False, framework_loc: Any = None) -> Any:
            # To find the caller's line for its logs, PyTorch would import all of `torch.export`.
            return super()._get_stack_summary(is_debug, framework_loc or "braidflow")

        def _set_replacement(self, symbol: Any, value: Any, *args: Any) -> None:
            if value.is_number:
                on_fixed()
            super()._set_replacement(symbol, value, *args)

    return Telling(allow_scalar_outputs=False, allow_dynamic_output_shape_ops=False)


def new_size(env: Any, number: int, hint: int) -> torch.SymInt:
    """A new symbolic size, which the guards of `env` call `L['t<number>']`."""
    from torch._dynamo.source import LocalSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    symbol = env.create_symbol(hint, LocalSource(f"t{number}"), DimDynamic.DYNAMIC)
    return torch.SymInt(_remembering_node().of(env.create_symintnode(symbol, hint=hint).node))


@functools.cache
def _remembering_node() -> Any:
    """A `SymNode` that works out each result once. Every layer repeats the same few sums."""
    from torch.fx.experimental.sym_node import SymNode

    class Remembering(SymNode):
        _expr: Any

        @classmethod
        def of(cls, node: Any) -> Any:
            """Return the one node with this node's expression."""
            if type(node) is not SymNode or node.shape_env is None or node.pytype is float:
                return node
            nodes = vars(node.shape_env).setdefault("braidflow_nodes", {})
            if (found := nodes.setdefault((node.pytype, node._expr), node)) is node:
                node.__class__, node.results = cls, {}
            return found

        def maybe_as_int(self) -> int | None:
            """C++ asks this of every size. PyTorch's answer walks the whole expression."""
            return int(self._expr) if self._expr.is_Number else None

    def remember(name: str, uses_arguments: bool) -> None:
        compute = getattr(SymNode, name)

        def method(node: Any, *args: Any) -> Any:
            others = map(Remembering.of, args) if uses_arguments else ()
            if (result := node.results.get(key := (name, *others))) is None:
                result = node.results[key] = Remembering.of(compute(node, *args))
            return result

        setattr(Remembering, name, method)

    arithmetic = "add sub mul int_floordiv mod sym_max sym_min eq ne lt le gt ge and_ or_ sym_not"
    for name in (*arithmetic.split(), "wrap_int", "wrap_bool"):
        remember(name, True)
    for name in ("bool_", "guard_bool", "guard_or_false", "guard_or_true", "expect_true"):
        remember(name, False)  # Their arguments only name a line of C++.
    return Remembering


@functools.cache
def guard_names() -> dict[str, Any]:
    """The globals of the code in a `ShapeEnv`'s guards."""
    from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

    return dict(SYMPY_INTERP)


def python_source(expression: Any) -> str:
    from torch.utils._sympy.printers import PythonPrinter

    return PythonPrinter().doprint(expression)


def symbolic_gcd(left: Any, right: Any) -> Any:
    """The greatest common divisor of two sizes, as polynomials. It is `left` if that divides."""
    import sympy  # type: ignore[import-untyped]

    env = next(x.node.shape_env for x in (left, right) if isinstance(x, torch.SymInt))
    first, second = (sympy.expand(sympy.sympify(x)) for x in (left, right))
    divisor = sympy.expand(sympy.gcd(first, second))
    return left if divisor == first else env.create_symintnode(divisor, hint=None)


# Autograd.


def gradient_hooks(tensor: torch.Tensor) -> list[Callable[..., Any]]:
    return list((tensor._backward_hooks or {}).values())


def hook_ids(tensor: torch.Tensor) -> tuple[int, ...]:
    """The ids of a tensor's gradient hooks, which change when one is added or removed."""
    hooks, after = tensor._backward_hooks, tensor._post_accumulate_grad_hooks
    return (*(hooks or ()), *(after or ())) if hooks or after else ()


def has_accumulation_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._post_accumulate_grad_hooks)


def backward_node_number() -> int | None:
    """The sequence number of the autograd node that is running, if one is."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def newest_node_number() -> int:
    """The sequence number of the autograd node that was made last."""
    return torch.autograd._get_sequence_nr() - 1


def in_custom_backward() -> bool:
    """Whether the running autograd node is a user's `autograd.Function`."""
    return isinstance(torch._C._current_autograd_node(), torch.autograd.function.BackwardCFunction)


def after_backward(callback: Callable[[], None]) -> None:
    """Call back when the running backward pass is over."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


# Modules and data loaders.

MODULE_TABLES = ("_modules", "_parameters", "_buffers")
MODULE_HOOKS = frozenset(name for name in vars(torch.nn.Module()) if "_hooks" in name)
"""The attributes in which every module keeps its hooks."""
GLOBAL_MODULE_HOOKS = frozenset(
    name for name in vars(torch.nn.modules.module) if name.startswith("_global_")
)
"""The globals of `torch.nn.modules.module` with the hooks for all modules."""


CALL_OVERRIDE = "_compiled_call_impl"
"""The attribute of a module that, unless it is None, is called in place of the module."""


def call_module(module: torch.nn.Module, args: Any, kwargs: Any) -> object:
    """Run a module's hooks and `forward`, whatever its `CALL_OVERRIDE` is."""
    return module._call_impl(*args, **kwargs)


def calls_modules(code: CodeType) -> bool:
    """Whether this is part of `Module.__call__`, which runs the hooks and `forward`."""
    return code.co_filename == torch.nn.modules.module.__file__ and "call_impl" in code.co_qualname


def likeness_check(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Return a quick test that as many arguments are distinct, and like these tensors are now.

    That covers their classes, dtypes, devices, shapes, strides and `requires_grad`.
    """
    guards = torch._C._dynamo.guards.TensorGuards
    return guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def tensors_watch(tensors: Sequence[torch.Tensor]) -> tuple[list[Read], list[Any]]:
    """Return the arguments of a `Watch` on distinct tensors' likeness and gradient hooks."""
    hooks = attributes(tensors, "_backward_hooks", "_post_accumulate_grad_hooks")
    tables = [table for _, table in hooks if table is not None]
    return [(functools.partial(likeness_check(tensors), *tensors), True), *hooks], tables


def module_hook_tables(module: torch.nn.Module) -> list[Mapping[int, object]]:
    forward = module._forward_pre_hooks, module._forward_hooks
    return [*forward, module._backward_pre_hooks, module._backward_hooks]


def has_own_loading(module: torch.nn.Module) -> bool:
    """Whether hooks or an override, other than PyTorch's own, take part in `load_state_dict`."""
    return any(
        each._load_state_dict_pre_hooks
        or each._load_state_dict_post_hooks
        or each._state_dict_hooks
        or not each._load_from_state_dict.__module__.startswith("torch.nn.")
        or not each.load_state_dict.__module__.startswith(("torch.", "braidflow."))
        for each in module.modules()
    )


def is_module_state_dict(state: object) -> bool:
    """Whether this is what `Module.state_dict()` returned, and not a dict of the user's own."""
    return hasattr(state, "_metadata")


def has_loader_iterator(loader: torch.utils.data.DataLoader) -> bool:
    """Whether the loader's persistent workers are running."""
    return loader._iterator is not None


def drop_loader_iterator(loader: torch.utils.data.DataLoader) -> None:
    loader._iterator = None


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
foreach_norm = torch._foreach_norm
check_and_unscale = torch.ops.aten._amp_foreach_non_finite_check_and_unscale_.default
_own_step_hooks: set[int] = set()


def fused_optimizer_ops() -> list[OpOverload]:
    """Every overload of the ops that `fused=True` calls."""
    names = ("adam", "adamw", "sgd", "adagrad")
    packets = [getattr(torch.ops.aten, f"_fused_{name}_") for name in names]
    return [getattr(packet, overload) for packet in packets for overload in packet.overloads()]


def optimizer_hooks(optimizer: torch.optim.Optimizer, event: str) -> list[Callable[..., Any]]:
    """The hooks for an event such as "step_pre" or "load_state_dict_post"."""
    return list(getattr(optimizer, f"_optimizer_{event}_hooks").values())


def add_own_step_hook(
    hook: Callable[..., None], optimizer: torch.optim.Optimizer | None = None
) -> None:
    """Run a hook before the step of one optimizer, or of all. `has_step_hooks` ignores it."""
    if optimizer is None:
        _own_step_hooks.add(register_optimizer_step_pre_hook(hook).id)
    else:
        _own_step_hooks.add(optimizer.register_step_pre_hook(hook).id)


def is_set_up(optimizer: object) -> bool:
    """Whether `Optimizer.__init__` has run. Wrappers of other optimizers often skip it."""
    return "_optimizer_step_pre_hooks" in vars(optimizer)


def loss_scale(scaler: Any, device: torch.device | None) -> torch.Tensor:
    """Return a `GradScaler`'s factor, which it makes on the device of the first loss."""
    if scaler._scale is None and device is not None:
        scaler._lazy_init_scale_growth_tracker(device)
    return scaler._check_scale_growth_tracker("a step")[0]


def require_unused_scaler(scaler: Any, optimizer: object) -> None:
    if scaler._per_optimizer_states[id(optimizer)]["stage"] is not OptState.READY:
        raise RuntimeError("unscale_() or step() has already been called since the last update()")


def note_unscaled(scaler: Any, optimizer: object, is_finite: torch.Tensor) -> None:
    """Leave a `GradScaler` as its own `unscale_` would."""
    found = (~is_finite).as_subclass(torch.Tensor).to(scaler._scale.device, torch.float32)
    state = {"stage": OptState.UNSCALED, "found_inf_per_device": {found.device: found}}
    scaler._per_optimizer_states[id(optimizer)] = state


def note_scaled_step(scaler: Any, optimizer: object) -> None:
    scaler._per_optimizer_states[id(optimizer)]["stage"] = OptState.STEPPED


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Whether calling `optimizer.step()` runs user code beside the class's own method."""
    replaced = vars(optimizer).get("step")
    return bool(
        not _own_step_hooks.issuperset(_global_optimizer_pre_hooks)
        or _global_optimizer_post_hooks
        or not _own_step_hooks.issuperset(optimizer._optimizer_step_pre_hooks)
        or optimizer._optimizer_step_post_hooks
        or (replaced is not None and not hasattr(replaced, "_wrapped_by_lr_sched"))
    )


def step_hooks_watch(optimizer: torch.optim.Optimizer) -> tuple[list[Read], list[Any]]:
    """Return the arguments of a `Watch` on all that `has_step_hooks` reads."""
    own = attributes([optimizer], "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
    tables = [table for _, table in own if table is not None]
    reads = [*own, *attributes([optimizer], "__dict__"), current(vars(optimizer).get, "step")]
    return reads, [*tables, _global_optimizer_pre_hooks, _global_optimizer_post_hooks]


def mark_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Tell PyTorch's schedulers that an update has run, or they warn about the order."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def muon_direction(matrix: torch.Tensor, options: Any) -> torch.Tensor:
    """Orthogonalize a matrix as `torch.optim.Muon` does. This may write over it."""
    from torch.optim._muon import _zeropower_via_newtonschulz

    settings = options["ns_coefficients"], options["ns_steps"], options["eps"]
    return _zeropower_via_newtonschulz(matrix, *settings)


def muon_rate(lr: float, rule: str | None, shape: torch.Size) -> float:
    from torch.optim._muon import _adjust_lr

    return _adjust_lr(lr, rule, shape)


def first_inner_scheduler(scheduler: object) -> object | None:
    """The first part of PyTorch's `SequentialLR` or `ChainedScheduler`."""
    return next(iter(getattr(scheduler, "_schedulers", ())), None)


# Caller checks. Each of these PyTorch functions gives a tensor subclass no hook, and patching
# it would change PyTorch for every other library. So our method looks at who has called it.


def caller_makes_parameter() -> bool:
    """Whether our caller was called by the constructor of `torch.nn.Parameter`."""
    return sys._getframe(2).f_code is torch.nn.Parameter.__new__.__code__


def caller_swaps_parameters() -> bool:
    """Whether our caller was called by the code with which `functional_call` swaps tensors."""
    swap = torch.nn.utils._named_member_accessor.swap_tensor
    return sys._getframe(2).f_code is swap.__code__


def truncated_normal_in_caller() -> tuple[Any, ...] | None:
    """If `nn.init.trunc_normal_` called our caller, return its mean, std, a, b and generator."""
    frame = sys._getframe(2)
    if frame.f_code is not torch.nn.init._no_grad_trunc_normal_.__code__:
        return None
    return tuple(frame.f_locals[name] for name in ("mean", "std", "a", "b", "generator"))


def is_noise_of_distribution(tensor: torch.Tensor) -> bool:
    """Whether a running `rsample` of `torch.distributions` has drawn this tensor, or its base."""
    return any(
        name.startswith(("eps", "rand")) and (value is tensor or value is tensor._base is not None)
        for frame, _ in traceback.walk_stack(sys._getframe())
        if frame.f_code.co_name == "rsample"
        and frame.f_globals["__name__"].startswith("torch.distributions.")
        for name, value in frame.f_locals.items()
    )


# Devices, process groups and oneDNN.


@contextlib.contextmanager
def hub_dir(folder: str) -> Iterator[None]:
    """Have `torch.hub` use this folder. `set_dir` cannot bring the default back."""
    before, torch.hub._hub_dir = torch.hub._hub_dir, folder
    try:
        yield
    finally:
        torch.hub._hub_dir = before


def when_cuda_starts(callback: Callable[[], object]) -> None:
    """Call back when CUDA is first used, or now if it has been."""
    torch.cuda._lazy_call(callback)


def stop_allocating_to_pool(pool: Any) -> None:
    """Before PyTorch 2.13, the allocator goes on with a CUDA graph whose capture has failed."""
    with contextlib.suppress(RuntimeError):  # It has stopped already.
        torch.cuda.memory._cuda_endAllocateToPool(torch.cuda.current_device(), pool)


def process_group(
    device_type: str,
    store: torch.distributed.Store,
    rank: int,
    size: int,
    timeout: timedelta,
    address: str | None,
) -> Any:
    """A gloo or NCCL group that `torch.distributed` does not know of."""
    import torch.distributed as dist

    if device_type == "cuda":
        nccl = dist.ProcessGroupNCCL.Options()
        nccl._timeout = timeout
        return dist.ProcessGroupNCCL(store, rank, size, nccl)
    if address is None:
        return dist.ProcessGroupGloo(store, rank, size, timeout)
    gloo = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    gloo._timeout = timeout
    gloo._devices = [dist.ProcessGroupGloo.create_device(hostname=address)]
    return dist.ProcessGroupGloo(store, rank, size, gloo)


def all_gather_flat(backend: Any, result: torch.Tensor, part: torch.Tensor) -> Any:
    """Start a process group's all-gather into one flat tensor."""
    return backend._allgather_base(result, part)


def reduce_scatter_flat(backend: Any, result: torch.Tensor, terms: torch.Tensor) -> Any:
    """Start a process group's summing reduce-scatter of one flat tensor."""
    return backend._reduce_scatter_base(result, terms)


def has_half_matmul(dtype: torch.dtype) -> bool:
    """Whether oneDNN multiplies bfloat16 or float16 on this CPU. Otherwise ATen's loops do."""
    if not torch.backends.mkldnn.is_available():
        return False
    name = "bf16" if dtype == torch.bfloat16 else "fp16"
    return bool(getattr(torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")())


def onednn_linear() -> Callable[..., torch.Tensor] | None:
    """oneDNN's `x @ weight.T + bias`, if this build of PyTorch has it."""
    if not torch.backends.mkldnn.is_available():
        return None
    return torch.ops.mkldnn._linear_pointwise.default._op


@functools.cache
def onednn_product() -> Callable[..., object] | None:
    """oneDNN's `(a, b, out, beta, alpha)`, with transposes and batches, for dense float32 tensors.

    PyTorch exports it to C++, but its own ops call it only when they may lower the precision.
    An exception in it ends the process, so it is None on a CPU that it would refuse, and the
    caller must check the operands.
    """
    if not (torch.backends.mkldnn.is_available() and platform.machine() == "x86_64"):
        return None
    # The function makes this very check, even for float32. It follows ONEDNN_MAX_CPU_ISA.
    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        return None
    symbol = "_ZN2at6native13mkldnn_matmulERKNS_6TensorES3_S3_ff"  # at::native::mkldnn_matmul
    if (function := getattr(ctypes.CDLL(torch._C.__file__), symbol, None)) is None:
        return None
    tensor = ctypes.c_void_p  # A C++ tensor is one pointer, to its implementation.
    function.argtypes = [*[ctypes.POINTER(tensor)] * 3, ctypes.c_float, ctypes.c_float]
    function.restype = None
    return lambda a, b, out, beta, alpha: function(
        tensor(a._cdata), tensor(b._cdata), tensor(out._cdata), beta, alpha
    )


def onednn_packed(weight: torch.Tensor) -> torch.Tensor:
    """The weight of `onednn_linear`, in the blocks that its kernels read."""
    return torch.ops.mkldnn._reorder_linear_weight(weight.contiguous())


# Kernel fusion.

# Spelled out, since braidflow may be imported under any mode. `no_autocast` does the excluding.
_USUAL_KEYS = (
    torch._C.DispatchKeySet(_KEY.BackendSelect).add(_KEY.ADInplaceOrView),
    torch._C.DispatchKeySet(_KEY.Undefined),
)


@contextlib.contextmanager
def default_dispatch() -> Iterator[None]:
    """Undo `below_autograd` and `no_torch_functions`, under which tracing would miss ops."""
    with (
        torch.inference_mode(False),
        torch._C._ForceDispatchKeyGuard(*_USUAL_KEYS),
        torch._C._EnableTorchFunction(),
        no_autocast(),
    ):
        yield


def symbolic_examples(hints: Sequence[int]) -> tuple[Any, list[Any], Callable[[], str]]:
    """A fake mode, a size for each hint, and what tells all that has been assumed of the sizes."""
    from torch._dynamo.source import LocalSource
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

    env, sizes = ShapeEnv(duck_shape=False), list[Any]()
    for number, hint in enumerate(hints):
        symbol = env.create_symbol(hint, LocalSource(f"t{number}"), DimDynamic.DYNAMIC)
        sizes.append(env.create_symintnode(symbol, hint=hint))
    mode = FakeTensorMode(shape_env=env, static_shapes=True)
    return mode, sizes, lambda: env.produce_guards_expression(sizes, ignore_static=False) or "True"


def inductor_kernel(function: Callable[..., object], examples: list[torch.Tensor]) -> Any:
    """Compile a function of GPU tensors, through Inductor's own cache."""
    from torch._inductor.compile_fx import compile_fx

    with _exact_casts():
        return compile_fx(_traced(function, examples), examples)


class InductorCode(NamedTuple):
    text: str
    results: int
    entry: str = "inductor_entry_impl"


def inductor_code(function: Callable[..., object], examples: list[torch.Tensor]) -> InductorCode:
    """Turn a function of CPU tensors into C++.

    That has none of the wrappers with which Inductor makes results views of operands, and leaves
    it to the caller to check the operands' sizes and strides.
    """
    from unittest import mock

    from torch._functorch import config
    from torch._inductor.codecache import CppWrapperCodeCache, PyCodeCache
    from torch._inductor.codegen.wrapper import PythonWrapperCodegen
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    compiled: list[Any] = []

    def keep(*args: Any, **kwargs: Any) -> Any:
        compiled.append(compile_fx_inner(*args, **kwargs))
        return compiled[-1]

    settings = {"cpp_wrapper": True, "cpp_wrapper_build_separate": False, "compile_threads": 1}
    with (
        config.patch(enable_autograd_cache=False),
        _exact_casts(),
        _atens_instruction_set(),
        _quick_index_algebra(),
        mock.patch.object(PyCodeCache, "modules_no_attr", {}),  # Equal code must be loaded again.
        mock.patch.object(PythonWrapperCodegen, "codegen_input_size_asserts"),
        mock.patch.object(CppWrapperCodeCache, "load_pybinding") as build,
        _traced_for_inductor(function, examples) as traced,
    ):
        compile_fx(traced, examples, keep, settings | {"fx_graph_cache": False})
    (graph,), (call,) = compiled, build.call_args_list
    if graph.constants:
        raise RuntimeError("the code needs constants that Inductor keeps outside it")
    return InductorCode(call.kwargs["main_code"], call.kwargs["num_outputs"])


def compile_inductor_code(source: Path) -> str:
    """Build a shared library beside the source, with Inductor's flags, and return its path."""
    from torch._inductor import cpp_builder, cpu_vec_isa

    flags = "-g0", "-w", "-UTORCH_INDUCTOR_PRECOMPILE_HEADERS"
    with _atens_instruction_set():
        options = cpp_builder.CppTorchDeviceOptions(
            cpu_vec_isa.pick_vec_isa(), True, device_type="cpu", extra_flags=flags
        )
        builder = cpp_builder.CppBuilder(source.stem, str(source), options, str(source.parent))
        builder.build()
    return builder.get_target_file_path()


def tensor_offset() -> int:
    """Return how many bytes into a Python tensor its `at::Tensor` lies."""
    probe, word = torch.empty(0, device="cpu"), ctypes.sizeof(ctypes.c_void_p)
    words = (ctypes.c_void_p * (torch._C.TensorBase.__basicsize__ // word)).from_address(id(probe))
    return list(words).index(probe._cdata) * word


@contextlib.contextmanager
def _atens_instruction_set() -> Iterator[None]:
    """Inductor would try each x86 instruction set on the compiler, which takes ten seconds."""
    from unittest import mock

    from torch._inductor import cpu_vec_isa

    kinds = {"AVX2": cpu_vec_isa.VecAVX2, "AVX512": cpu_vec_isa.VecAVX512}
    with contextlib.ExitStack() as stack:
        if kind := kinds.get(torch.backends.cpu.get_cpu_capability()):
            trusted = type(kind.__name__, (kind,), {"__bool__": lambda _: True})()
            stack.enter_context(
                mock.patch.object(cpu_vec_isa, "valid_vec_isa_list", lambda: [trusted])
            )
        yield


@contextlib.contextmanager
def _exact_casts() -> Iterator[None]:
    """Inductor otherwise skips a cast to lower precision and back, which a model may rely on."""
    from unittest import mock

    from torch._inductor import config
    from torch._inductor.codegen.cpp import CppKernel

    with contextlib.ExitStack() as stack:
        stack.enter_context(config.patch(emulate_precision_casts=True))
        if torch.__version__ < "2.13":  # There, a pattern and the C++ writer ignore that setting.
            stack.enter_context(config.patch(pattern_matcher=False))
            stack.enter_context(mock.patch.object(CppKernel, "cache_dtype_convert"))
        yield


@contextlib.contextmanager
def _quick_index_algebra() -> Iterator[None]:
    """Inductor finds each stride with `sympy.simplify`. A polynomial only needs expanding."""
    from unittest import mock

    import sympy

    def simplify(index: Any, in_full: Any = sympy.simplify) -> Any:
        is_polynomial = isinstance(index, sympy.Expr) and index.is_polynomial()
        return index.expand() if is_polynomial else in_full(index)

    with mock.patch.object(sympy, "simplify", simplify):
        yield


@contextlib.contextmanager
def _traced_for_inductor(
    function: Callable[..., object], examples: list[torch.Tensor]
) -> Iterator[torch.fx.GraphModule]:
    """Skip AOTAutograd, which traces twice more, unless there is a write or a symbolic float."""
    from unittest import mock

    from torch._inductor import compile_fx
    from torch._inductor.decomposition import select_decomp_table

    def no_autograd(inference_compiler: Any, **_: object) -> Any:
        return inference_compiler

    def needs_autograd(node: torch.fx.Node) -> bool:
        writes = isinstance(node.target, OpOverload) and node.target._schema.is_mutable
        return writes or isinstance(node.meta.get("val"), torch.SymFloat)

    traced = _traced(function, examples, select_decomp_table())
    if any(map(needs_autograd, traced.graph.nodes)):
        yield _traced(function, examples)  # A decomposition may return an alias for a copy.
        return
    traced.graph.eliminate_dead_code()
    traced.recompile()
    stand_in = SimpleNamespace(aot_autograd=no_autograd)  # Older versions do not look there.
    with mock.patch.object(compile_fx, "dynamo_common", stand_in, create=True):
        yield traced


def _traced(
    function: Callable[..., object], examples: list[torch.Tensor], decompositions: Any = None
) -> torch.fx.GraphModule:
    from torch._dispatch.python import enable_python_dispatcher
    from torch.fx.experimental.proxy_tensor import make_fx

    with enable_python_dispatcher():  # Some of ATen's own shape functions would fix every size.
        return make_fx(function, decompositions, tracing_mode="fake")(*examples)
