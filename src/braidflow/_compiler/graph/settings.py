"""What a graph knows of each module, parameter and buffer: its name, scope and settings."""

from __future__ import annotations

import contextlib
import difflib
import warnings
from collections.abc import Callable
from typing import cast

from braidflow._base.errors import ArgumentError, GraphAttributeError
from braidflow._compiler.graph.config import GraphConfig
from braidflow._compiler.ir import scope as scopes
from braidflow._compiler.ir.scope import Scope
from braidflow._tensor.layout.layout import Placement


class GraphBlockType:
    """What a block stands for, as its `type` says."""

    MODULE = "MODULE"
    PARAMETER = "PARAMETER"
    BUFFER = "BUFFER"


class GraphBlock:
    name_prefix: str
    name: str
    type: str

    def __init__(self, name_prefix: str, name: str, type: str) -> None:
        vars(self).update(name_prefix=name_prefix, name=name, type=type)

    def __setattr__(self, name: str, value: object) -> None:
        if not (name.startswith("_") or name in vars(self) or hasattr(type(self), name)):
            close = difflib.get_close_matches(name, [n for n in dir(self) if n[0] != "_"], n=1)
            hint = f"; did you mean {close[0]!r}?" if close else ""
            raise GraphAttributeError(f"{type(self).__name__} has no setting {name!r}{hint}")
        super().__setattr__(name, value)

    @property
    def scope(self) -> Scope:
        raise NotImplementedError

    @property
    def prev_scope(self) -> Scope:
        parent = self.scope.parent
        assert parent is not None
        return parent

    def scope_context(self) -> contextlib.AbstractContextManager[Scope]:
        return scopes.entered(self.scope)


class GraphTensor(GraphBlock):
    """`block.to(GraphTensor)`, for a parameter or a buffer."""

    def __init__(self, owner: GraphModule, name: str, type: str) -> None:
        super().__init__(f"{owner.name_prefix}{owner.name}.", name, type)
        self._owner = owner

    @property
    def scope(self) -> Scope:
        """A child of its module's scope."""
        return self._owner._expected_scope().child(self.name_prefix + self.name)


class GraphModule(GraphBlock):
    """`block.to(GraphModule)`. Blocks called within this one inherit its settings."""

    def __init__(self, name_prefix: str, name: str, config: GraphConfig) -> None:
        super().__init__(name_prefix, name, GraphBlockType.MODULE)
        self._config = config
        self._parent: GraphModule | None = None
        self._has_forward = True
        self._scope: Scope | None = None
        self._home: Placement | None = None
        """Where the block runs, if it marks a stage of a pipeline."""
        self._stage_id: int | None = None
        self._stage_placement: Placement | None = None
        self._checkpointing: bool | None = None
        self._in_modes: Callable[[], contextlib.AbstractContextManager[None]] = (
            contextlib.nullcontext
        )
        """Puts the graph's modules in the modes that it keeps, for whoever runs its `build`."""
        self._inputs: list[str] = []
        self._outputs: list[str] = []

    @property
    def scope(self) -> Scope:
        """The block's own scope: a child of the one that was current at its first use."""
        if self._scope is None:
            self._scope = self._derived_from(scopes.current_scope())
        return self._scope

    def set_stage(self, stage_id: int | None = None, placement: Placement | None = None) -> None:
        """Name the block's pipeline stage. With a placement, its tensor inputs are moved there."""
        self._config._require_uncompiled("set_stage")
        if stage_id is not None and (not isinstance(stage_id, int) or stage_id < 0):
            raise ArgumentError(f"a stage id is an int from 0, not {stage_id!r}")
        if placement is not None and not isinstance(placement, Placement):
            raise TypeError(f"placement must be a flow.placement, not {placement!r}")
        self._stage_id, self._stage_placement = stage_id, placement

    @property
    def stage_id(self) -> int | None:
        """The pipeline stage that `set_stage` has named."""
        return self._stage_id

    @stage_id.setter
    def stage_id(self, value: int | None) -> None:
        warnings.warn("assigning stage_id is now set_stage(...)", DeprecationWarning, stacklevel=2)
        self.set_stage(value, self._stage_placement)

    @property
    def stage_placement(self) -> Placement | None:
        """Where `set_stage` has put the block."""
        return self._stage_placement

    @property
    def activation_checkpointing(self) -> bool | None:
        """Whether backward recomputes the block's forward, instead of keeping its activations."""
        return self._checkpointing

    @activation_checkpointing.setter
    def activation_checkpointing(self, value: bool | None) -> None:
        self._config._require_uncompiled("activation_checkpointing")
        self._checkpointing = None if value is None else bool(value)

    @property
    def _keeps_mode(self) -> bool:
        return self._config._conventions.freezes_modes and self._config._compiled

    def _expected_scope(self) -> Scope:
        """Reading a weight ahead of the call must not settle which scope the call comes from."""
        if self._scope is not None:
            return self._scope
        caller = self._parent
        while caller is not None and not caller._has_forward:
            caller = caller._parent
        return self._derived_from(caller._expected_scope() if caller else scopes.current_scope())

    def _derived_from(self, outer: Scope) -> Scope:
        """Blocks above that the call has passed by, such as a `ModuleList`, count as well."""
        active, link = set(), cast("Scope | None", outer)
        while link is not None:
            active.add(link)
            link = link.parent
        stage = checkpointing = home = None
        block: GraphModule | None = self
        while block is not None and block._scope not in active:
            if stage is None:
                stage, home = block._stage_id, block._home
            if checkpointing is None:
                checkpointing = block._checkpointing
            block = block._parent
        return outer.child(
            self.name_prefix + self.name,
            stage=stage,
            checkpointing=checkpointing,
            placement=home,
            is_module=True,
        )

    def __repr__(self) -> str:
        settings = {"stage_id": self._stage_id, "activation_checkpointing": self._checkpointing}
        shown = "".join(f"{key}={value}, " for key, value in settings.items() if value is not None)
        return f"(GraphModule:{self.name_prefix}{self.name}({shown}))"
