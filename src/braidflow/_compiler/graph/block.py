"""Blocks: the stand-ins for modules inside a graph. The originals keep their class and methods."""

from __future__ import annotations

import copy
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from braidflow._base.errors import JobError
from braidflow._compiler.graph.block_base import FROM_SETTINGS, Block
from braidflow._compiler.graph.config import GraphConfig
from braidflow._compiler.graph.settings import GraphBlockType, GraphModule, GraphTensor
from braidflow._compiler.graph.tensor_block import TensorBlock
from braidflow._compiler.trace.lazy_tensor import summary
from braidflow._compiler.trace.recorder import current_recorder, map_tensors
from braidflow._tensor.conversion import to_global
from braidflow._tensor.layout.layout import Placement, moved
from braidflow._tensor.wrapper import layout_of

_TENSOR_KINDS = {"_parameters": GraphBlockType.PARAMETER, "_buffers": GraphBlockType.BUFFER}


class _TypeName(str):
    """`block.type` is "MODULE", while `block.type(dtype)` stays the module's own method."""

    method: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.method(*args, **kwargs)


class _TypeAttribute:
    def __get__(self, block: Any, owner: Any = None) -> Any:
        if block is None:
            return self
        own = block._adopted(block._block_origin.type)
        if not isinstance(own, types.MethodType):
            return own
        name = _TypeName(GraphBlockType.MODULE)
        name.method = own
        return name


class ModuleBlock(Block):
    """Its class also derives from the module's, so `super()` and `isinstance` work."""

    type = _TypeAttribute()
    _block_class: Any
    _block_settings: GraphModule
    _block_assigned: dict[str, Any]
    """What the program has assigned to the block itself, which hides the module's attribute."""
    _block_left: dict[str, Any]
    """The lazy tensors that the last build has assigned, which the module does not keep."""
    _modules: dict[str, Any]
    _parameters: dict[str, Any]
    _buffers: dict[str, Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        # Slicing a container calls `self.__class__(items)`, and should get a plain one.
        return cls._block_class(*args, **kwargs)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if current_recorder() is None:
            return self._block_origin(*args, **kwargs)
        settings = self._block_settings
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
                entry, recorder = table[name], current_recorder()
                if recorder is None or entry is None:
                    return entry
                return entry._tensor if isinstance(entry, TensorBlock) else recorder.lazy(entry)
        if name in self._block_left and current_recorder() is None:
            return self._block_left[name]
        if name in self._block_assigned:
            return self._block_assigned[name]
        try:
            return self._adopted(getattr(self._block_origin, name))
        except AttributeError:
            return self._block_attribute(name)

    def __setattr__(self, name: str, value: Any) -> None:
        building = current_recorder() is not None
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
            self._block_left.pop(name, None)
            if hasattr(type(self), name):  # The class's default would hide it.
                vars(self)[name] = value

    def __delattr__(self, name: str) -> None:
        is_own = name in self._block_assigned
        table = self._block_assigned if is_own else vars(self._block_origin)
        if is_own or (current_recorder() is not None and name in table):
            del table[name]
            vars(self).pop(name, None)
        else:
            super().__delattr__(name)

    def register_buffer(self, name: str, tensor: Any, persistent: bool = True) -> None:
        if current_recorder() is None:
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

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.nn.Module:
        return copy.deepcopy(self._block_origin, memo)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._block_origin._apply(*args, **kwargs)
        return self

    def _members(self, named: Any, args: Any, kwargs: Any) -> Iterator[tuple[str, Any]]:
        """Yield blocks in place of the original's tensors; while building, lazy tensors."""
        if current_recorder() is None and not hasattr(self._block_origin, "to_global"):
            yield from named  # PyTorch's users give these to `torch.optim`, which takes no block.
            return
        prefix = args[0] if args else kwargs.get("prefix", "")
        for name, _ in named:
            path = name[len(prefix) + 1 if prefix else 0 :].split(".")
            owner = functools.reduce(lambda block, part: block._modules[part], path[:-1], self)
            yield name, ModuleBlock.__getattr__(owner, path[-1])

    def _adopted(self, attribute: Any) -> Any:
        if isinstance(attribute, types.MethodType) and attribute.__self__ is self._block_origin:
            return types.MethodType(attribute.__func__, self)
        return attribute

    def __repr__(self) -> str:
        from braidflow._compiler.graph.printing import block_text

        return block_text(self)


BlockType, ProxyModule, ProxyTensor = GraphBlockType, ModuleBlock, TensorBlock


def block_for(module: torch.nn.Module, prefix: str, name: str, config: GraphConfig) -> ModuleBlock:
    origin: Any = module._block_origin if isinstance(module, ModuleBlock) else module
    block: ModuleBlock = object.__new__(_class_for(origin.__class__))
    vars(block).update(
        _block_origin=origin,
        _block_settings=GraphModule(prefix, name, config),
        _block_assigned={},
        _block_left={},
        _modules={},
    )
    refresh(block)
    return block


def refresh(block: ModuleBlock) -> None:
    """Follow the original's present children and tensors. Kept children keep their settings."""
    origin, settings = block._block_origin, block._block_settings
    if block._block_class is not origin.__class__:  # Lazy and parametrized modules change class.
        object.__setattr__(block, "__class__", _class_for(origin.__class__))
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
    for table, kind in _TENSOR_KINDS.items():
        vars(block)[table] = {
            name: None if tensor is None else TensorBlock(tensor, GraphTensor(settings, name, kind))
            for name, tensor in getattr(origin, table).items()
        }


def blocks_in(block: ModuleBlock) -> Iterator[ModuleBlock]:
    yield block
    for child in block._modules.values():
        if child is not None:
            yield from blocks_in(child)


@functools.cache
def _class_for(kind: Any) -> type[ModuleBlock]:
    @functools.wraps(kind.forward)
    def forward(self: ModuleBlock, *args: Any, **kwargs: Any) -> Any:
        with self._block_settings.scope_context():
            return kind.forward(self, *args, **kwargs)

    # `transformers` looks classes up by their printed names.
    members = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
    members |= {"_block_class": kind, "forward": forward, "__doc__": kind.__doc__}
    members |= {n: inspect.getattr_static(kind, n) for n in FROM_SETTINGS if hasattr(kind, n)}
    make: Callable[..., type[ModuleBlock]] = type(kind)
    return make(kind.__name__, (ModuleBlock, kind), members)


def _moved_to(placement: Placement, x: torch.Tensor) -> Any:
    layout = layout_of(x)
    return x if layout is None else to_global(x, placement, moved(layout.plain(), placement).sbp)


def _summaries(nest: Any) -> list[str]:
    found: list[str] = []
    map_tensors(lambda tensor: found.append(summary(tensor)), nest)
    return found
