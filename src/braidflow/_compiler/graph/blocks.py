"""Blocks: the proxies for modules, parameters and buffers inside a graph.

A block knows its name and settings, and enters its scope when it is used. It leaves the original,
its "origin", with its own class and methods. A block's own attributes start with `_block_`, so
that they hide none of the origin's.
"""

from __future__ import annotations

import builtins
import copy
import functools
import inspect
import operator
import textwrap
import types
from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from typing import Any

import torch

from braidflow._base import torch_internals
from braidflow._base.context import active_recorder
from braidflow._base.errors import JobError
from braidflow._compiler.graph.config import (
    GraphBlock,
    GraphBlockType,
    GraphConfig,
    GraphModule,
    GraphTensor,
)
from braidflow._compiler.trace.lazy_tensor import summary
from braidflow._compiler.trace.recorder import map_tensors
from braidflow._tensor.conversion import to_global
from braidflow._tensor.layout.layout import Placement, moved
from braidflow._tensor.wrapper import layout_of

_FROM_SETTINGS = ("name", "name_prefix", "scope", "prev_scope", "scope_context")
"""The names that a block takes from its settings, unless its origin has them."""
_TENSOR_KINDS = {"_parameters": GraphBlockType.PARAMETER, "_buffers": GraphBlockType.BUFFER}


class _Setting:
    """Declares a name on the class, and leaves its value to `__getattr__`."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, block: Any, owner: type | None = None) -> Any:
        return self if block is None else block.__getattr__(self._name)


class Block:
    """What the blocks of modules and of tensors share."""

    name, name_prefix, scope, prev_scope = _Setting(), _Setting(), _Setting(), _Setting()
    _block_origin: torch.nn.Module | torch.Tensor
    _block_settings: GraphBlock

    def _block_attribute(self, name: str) -> object:
        """Return one of the block's own attributes, such as `name` or the older `config`."""
        if name == "origin":
            return self._block_origin
        if name == "config":
            return self._block_settings
        if name in _FROM_SETTINGS:
            return getattr(self._block_settings, name)
        settings = self._block_settings
        raise AttributeError(f"'{settings.name_prefix}{settings.name}' has no attribute {name!r}")

    def _block_as(self, args: Sequence[object]) -> object:
        """Answer `to(GraphModule)`, `to(nn.Module)` and the like; None for any other `to`."""
        if len(args) != 1 or not isinstance(args[0], type):
            return None
        if issubclass(args[0], GraphBlock):
            return self._block_settings
        return self._block_origin if issubclass(args[0], (torch.nn.Module, torch.Tensor)) else None


class _TypeName(str):
    """`block.type` is "MODULE", while `block.type(dtype)` stays the module's own method."""

    method: Callable[..., object]

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self.method(*args, **kwargs)


class _TypeAttribute:
    """Gives a `_TypeName`, unless the module has a `type` attribute of its own."""

    def __get__(self, block: ModuleBlock | None, owner: type | None = None) -> Any:
        if block is None:
            return self
        own = block._bound_to_block(block._block_origin.type)
        if not isinstance(own, types.MethodType):
            return own
        name = _TypeName(GraphBlockType.MODULE)
        name.method = own
        return name


class ModuleBlock(Block):
    """The block of a module. Its class derives from the module's too, so `super()` works."""

    type = _TypeAttribute()
    _block_class: builtins.type[torch.nn.Module]
    _block_origin: torch.nn.Module
    _block_settings: GraphModule
    _block_assigned: dict[str, object]
    """What the program has assigned to the block itself, which hides the module's attribute."""
    _block_lazy: dict[str, object]
    """The lazy tensors that the last build has assigned, which the module does not keep."""
    _modules: dict[str, ModuleBlock | None]
    _parameters: MutableMapping[str, _TableEntry]
    _buffers: MutableMapping[str, _TableEntry]

    def __new__(cls, *args: object, **kwargs: object) -> Any:
        # Slicing a container calls `self.__class__(items)`, and should get a plain one.
        return cls._block_class(*args, **kwargs)

    def __call__(self, *args: object, **kwargs: object) -> Any:
        if active_recorder() is None:
            return self._block_origin(*args, **kwargs)
        settings = self._block_settings
        is_nested = settings._parent is not None and settings._parent._is_executing_forward
        for block in (self,) if is_nested else blocks_in(self):
            follow_origin(block)  # `build` may have changed the module itself.
        with settings.scope_context():
            if (placement := settings.stage_placement) is not None:
                args, kwargs = map_tensors(lambda x: _moved_to(placement, x), (args, kwargs))
            settings._inputs = _summaries((args, kwargs))
            result = super().__call__(*args, **kwargs)  # type: ignore[misc]
            settings._outputs = _summaries(result)
        return result

    def to(self, *args: Any, **kwargs: Any) -> Any:
        if (found := self._block_as(args)) is not None:
            return found
        self._block_origin.to(*args, **kwargs)
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_block_"):
            raise AttributeError(name)
        if name in self._modules:
            return self._modules[name]
        for table in (self._parameters, self._buffers):
            if name in table:
                entry, recorder = table[name], active_recorder()
                if isinstance(entry, TensorBlock):
                    is_in_use = recorder is not None or self._block_settings._is_executing_forward
                    return entry._tensor if is_in_use else entry
                return entry if recorder is None or entry is None else recorder.lazy(entry)
        if name in self._block_lazy and active_recorder() is None:
            return self._block_lazy[name]
        if name in self._block_assigned:
            return self._block_assigned[name]
        try:
            return self._bound_to_block(getattr(self._block_origin, name))
        except AttributeError:
            return self._block_attribute(name)

    def __setattr__(self, name: str, value: Any) -> None:
        building = active_recorder() is not None
        if hasattr(getattr(type(self), name, None), "__set__"):
            object.__setattr__(self, name, value)
        elif building and name in self._buffers:
            self.register_buffer(name, value)
        elif name in self._parameters or name in self._buffers or name in self._modules:
            if not building:
                setattr(self._block_origin, name, value)
                refresh(self)
            elif value is not getattr(self, name):
                raise JobError(f"a graph cannot replace {name!r} in the middle of a step")
        elif building and name == "training":
            vars(self)[name] = value  # For this run of `build` only.
        elif name != "training" or not self._block_settings._keeps_mode:
            is_own = not building or name in self._block_assigned
            (self._block_assigned if is_own else vars(self._block_origin))[name] = value
            self._block_lazy.pop(name, None)
            if hasattr(type(self), name):  # The class's default would hide it.
                vars(self)[name] = value

    def __delattr__(self, name: str) -> None:
        is_own = name in self._block_assigned
        table = self._block_assigned if is_own else vars(self._block_origin)
        if is_own or (active_recorder() is not None and name in table):
            del table[name]
            vars(self).pop(name, None)
        else:
            super().__delattr__(name)

    def register_buffer(
        self, name: str, tensor: torch.Tensor | None, persistent: bool = True
    ) -> None:
        if active_recorder() is None:
            self._block_origin.register_buffer(name, tensor, persistent)
            refresh(self)
        elif name not in self._buffers:
            raise JobError(f"register the buffer {name!r} before the graph is built")
        elif tensor is not getattr(self, name):
            self._buffers[name] = tensor

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Any]]:
        return self._members(self._block_origin.named_parameters(*args, **kwargs), args, kwargs)

    def named_buffers(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Any]]:
        return self._members(self._block_origin.named_buffers(*args, **kwargs), args, kwargs)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._block_origin.state_dict(*args, **kwargs)

    def load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._block_origin.load_state_dict(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, object]) -> torch.nn.Module:
        return copy.deepcopy(self._block_origin, memo)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._block_origin._apply(*args, **kwargs)
        return self

    def _members(
        self, named: Iterable[tuple[str, torch.Tensor]], args: Sequence[str], kwargs: dict[str, str]
    ) -> Iterator[tuple[str, Any]]:
        """Yield blocks in place of the original's tensors; while building, lazy tensors."""
        if active_recorder() is None and not hasattr(self._block_origin, "to_global"):
            yield from named  # A PyTorch module's go to `torch.optim`, which takes no block.
            return
        prefix = args[0] if args else kwargs.get("prefix", "")
        for name, _ in named:
            path = name[len(prefix) + 1 if prefix else 0 :].split(".")
            yield name, functools.reduce(ModuleBlock.__getattr__, path, self)

    def _bound_to_block(self, attribute: object) -> object:
        """Rebind a method of the origin, so that its `self` is the block."""
        if isinstance(attribute, types.MethodType) and attribute.__self__ is self._block_origin:
            return types.MethodType(attribute.__func__, self)
        return attribute

    def __repr__(self) -> str:
        return block_text(self)


class TensorBlock(Block):
    """The block of a parameter or a buffer, such as `graph.model.weight`. It acts as the tensor."""

    _block_origin: torch.Tensor
    _block_settings: GraphTensor

    def __init__(self, tensor: torch.Tensor, settings: GraphTensor) -> None:
        self._block_origin, self._block_settings = tensor, settings

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # `functional_call` takes blocks out of `_parameters`, and puts back only what passes for a
        # tensor. For any other caller it must not: PyTorch's C++ would read it as one, and crash.
        return torch.Tensor if torch_internals.caller_swaps_parameters() else TensorBlock

    @property
    def _tensor(self) -> torch.Tensor:
        """The origin, or while building its lazy tensor, which is fed in this block's scope."""
        recorder = active_recorder()
        if recorder is None:
            return self._block_origin
        if recorder.has_captured(self._block_origin):
            return recorder.lazy(self._block_origin)
        with self._block_settings.scope_context():
            return recorder.lazy(self._block_origin)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        found = self._block_as(args)
        return self._tensor.to(*args, **kwargs) if found is None else found

    def __getattr__(self, name: str) -> Any:
        if name in ("origin", "config", *_FROM_SETTINGS):
            return self._block_attribute(name)
        if name.startswith(("_block_", "__")):
            raise AttributeError(name)
        return self._block_settings.type if name == "type" else getattr(self._tensor, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name.startswith("_block_"):
            vars(self)[name] = value
        else:
            setattr(self._tensor, name, value)

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., object],
        types: object,
        args: Sequence[object] = (),
        kwargs: dict[str, object] | None = None,
    ) -> object:
        def unwrapped(x: Any) -> Any:
            if type(x) in (list, tuple):
                return type(x)(map(unwrapped, x))
            return x._tensor if isinstance(x, TensorBlock) else x

        return func(*unwrapped(args), **{k: unwrapped(v) for k, v in (kwargs or {}).items()})

    def __repr__(self) -> str:
        settings = self._block_settings
        return f"({settings.type}:{settings.name_prefix}{settings.name}:{summary(self.origin)})"


def _on_tensor(name: str) -> Callable[..., object]:
    return lambda block, *args: operator.methodcaller(name, *args)(block._tensor)


for _name in ("add", "sub", "mul", "truediv", "matmul", "pow"):
    for _method in (f"__{_name}__", f"__r{_name}__"):
        setattr(TensorBlock, _method, _on_tensor(_method))
for _method in ("__neg__", "__getitem__"):
    setattr(TensorBlock, _method, _on_tensor(_method))


_TableEntry = TensorBlock | torch.Tensor | None


class TensorTable(MutableMapping[str, _TableEntry]):
    """A block's `_parameters` or `_buffers` while building: blocks, but for rebound tensors."""

    def __init__(
        self, tensors: dict[str, torch.Tensor | None], blocks: dict[str, TensorBlock | None]
    ) -> None:
        self._tensors, self._blocks = tensors, blocks

    def __getitem__(self, name: str) -> _TableEntry:
        tensor, block = self._tensors[name], self._blocks.get(name)
        return block if block is not None and block._block_origin is tensor else tensor

    def __setitem__(self, name: str, value: _TableEntry) -> None:
        self._tensors[name] = value._block_origin if isinstance(value, TensorBlock) else value

    def __delitem__(self, name: str) -> None:
        del self._tensors[name]

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def copy(self) -> dict[str, _TableEntry]:
        return dict(self)


def block_for(module: torch.nn.Module, prefix: str, name: str, config: GraphConfig) -> ModuleBlock:
    """Make the block of a module, with blocks for all that it holds."""
    origin = module._block_origin if isinstance(module, ModuleBlock) else module
    kind: type = origin.__class__
    block: ModuleBlock = object.__new__(_class_for(kind))
    vars(block).update(
        _block_origin=origin,
        _block_settings=GraphModule(prefix, name, config),
        _block_assigned={},
        _block_lazy={},
        _modules={},
    )
    refresh(block)
    return block


def refresh(block: ModuleBlock) -> None:
    """Catch up with the origin's children and tensors. Unchanged children keep their settings."""
    origin, settings = block._block_origin, block._block_settings
    kind: type = origin.__class__
    if block._block_class is not kind:  # Lazy and parametrized modules change class.
        object.__setattr__(block, "__class__", _class_for(kind))
    prefix = f"{settings.name_prefix}{settings.name}."
    settings._has_forward = type(origin).forward is not torch.nn.Module.forward
    children = {}
    for name, child in origin._modules.items():
        known = block._modules.get(name)
        if known is not None and known._block_origin is child:
            refresh(known)
        else:
            known = None if child is None else block_for(child, prefix, name, settings._config)
        if known is not None:
            known._block_settings._parent = settings
        children[name] = known
    vars(block)["_modules"] = children
    for table, role in _TENSOR_KINDS.items():
        vars(block)[table] = {
            name: None if tensor is None else TensorBlock(tensor, GraphTensor(settings, name, role))
            for name, tensor in getattr(origin, table).items()
        }


def follow_origin(block: ModuleBlock) -> None:
    """While building, copy the module's hooks, and the attributes that its class would hide."""
    own, kind = vars(block), type(block)
    copied = own.setdefault("_block_copied_hooks", {})
    attributes: dict[str, Any] = vars(block._block_origin) | block._block_assigned
    for name, value in attributes.items():
        if name not in torch_internals.MODULE_HOOKS:
            if hasattr(kind, name):
                own[name] = block._bound_to_block(value)
        elif name not in copied:
            own[name], copied[name] = copy.copy(value), list(value)
        elif copied[name] != list(value):
            # Some models add hooks to themselves in `forward`. Those stay with the block.
            added = {key: hook for key, hook in own[name].items() if key not in copied[name]}
            own[name].clear()
            own[name].update(value | added)
            copied[name] = list(value)
    own[torch_internals.CALL_OVERRIDE] = None


def blocks_in(block: ModuleBlock) -> Iterator[ModuleBlock]:
    """Yield a block and all the module blocks below it."""
    yield block
    for child in block._modules.values():
        if child is not None:
            yield from blocks_in(child)


@functools.cache
def _class_for(kind: Any) -> type[ModuleBlock]:
    """Return the class of the blocks for one class of module."""

    @functools.wraps(kind.forward)
    def forward(self: ModuleBlock, *args: object, **kwargs: object) -> object:
        settings = self._block_settings
        before, settings._is_executing_forward = settings._is_executing_forward, True
        try:
            with settings.scope_context():
                return kind.forward(self, *args, **kwargs)
        finally:
            settings._is_executing_forward = before

    # `transformers` looks classes up by their printed names.
    members = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    members |= {"_block_class": kind, "forward": forward, "__doc__": kind.__doc__}
    members |= {n: inspect.getattr_static(kind, n) for n in _FROM_SETTINGS if hasattr(kind, n)}
    make: Callable[..., type[ModuleBlock]] = type(kind)
    return make(kind.__name__, (ModuleBlock, kind), members)


def _moved_to(placement: Placement, x: torch.Tensor) -> torch.Tensor:
    layout = layout_of(x)
    return x if layout is None else to_global(x, placement, moved(layout.plain(), placement).sbp)


def _summaries(nest: object) -> list[str]:
    found: list[str] = []
    map_tensors(lambda tensor: found.append(summary(tensor)), nest)
    return found


def block_text(block: ModuleBlock, operators: dict[str, list[str]] | None = None) -> str:
    """Return a block's part of `repr(graph)`, and take its ops' lines out of `operators`."""
    settings, origin = block._block_settings, block._block_origin
    name = settings.name_prefix + settings.name
    tensors = [*block._parameters.values(), *block._buffers.values()]
    lines = port_lines("INPUT", name, settings._inputs)
    lines += [f"{tensor!r}: ()" for tensor in tensors if tensor is not None]
    lines += [block_text(c, operators) for c in block._modules.values() if c is not None]
    lines += port_lines("OUTPUT", name, settings._outputs)
    lines.append(tree_node(repr(settings), (operators or {}).pop(name, [])))
    return tree_node(f"(MODULE:{name}:{type(origin).__name__}({origin.extra_repr()}))", lines)


def tree_node(title: str, lines: list[str]) -> str:
    body = "".join(f"\n{textwrap.indent(line, '  ')}" for line in lines)
    return f"{title}: ({body}\n)" if lines else f"{title}: ()"


def port_lines(kind: str, owner: str, summaries: Sequence[str]) -> list[str]:
    """Describe inputs or outputs, named as OneFlow prints them."""
    return [f"({kind}:_{owner}_{kind.lower()}.0.{n}_{n + 2}:{s})" for n, s in enumerate(summaries)]
