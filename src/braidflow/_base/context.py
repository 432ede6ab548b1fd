"""The thread context: every mode that a `with` block can set, in one thread-local object.

Read a mode as `this_thread.lazy_mode`, and set it with `with this_thread.using(lazy_mode=True)`.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Literal, Protocol

if TYPE_CHECKING:
    import torch


class OpenRecorder(Protocol):
    """What the layers below the compiler know of the recorder of a job."""

    name: str

    @property
    def is_paused(self) -> bool:
        """Whether ops run eagerly for now, although the job is open."""

    def lazy(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the lazy tensor that stands for `tensor` in the job."""

    def has_captured(self, tensor: torch.Tensor) -> bool:
        """Whether the job already has a feed for the real `tensor`."""


class ThreadContext(threading.local):
    """The modes of one thread. A new thread starts from the defaults, and inherits nothing.

    The types of `scope` and `global_mode` belong to higher layers, so each has a typed reader
    there: `current_scope()` and `current_global_mode()`.
    """

    recorder: OpenRecorder | None = None
    """The recorder of the job that is being built, paused or not."""
    scope: Any = None
    """The innermost `Scope`, or None outside any."""
    global_mode: Any = None
    """The innermost `GlobalMode`, or None while the mode is off."""
    is_deferring = False
    """Whether new tensors are only described, as under `deferred()`, and not allocated."""
    lazy_mode = False
    """OneFlow's lazy mode: whether the user's ops go into the open job, instead of running."""
    runtime_mode = "NORMAL_MODE"
    """OneFlow's runtime mode, which is "GLOBAL_MODE" in the body of a global function."""
    state_dict_use: Literal["checkpoint", "targets"] | None = None
    """Why braidflow itself is taking a state dict: for a checkpoint, which must hold everything
    and not refer to other files, or only to find the tensors that a load will fill."""
    transfer_tag = 0
    """A number for what the transfers that start now are for. Both ends must give the same."""
    replica_generators: dict[tuple[int, ...], torch.Generator] | None = None
    """During a step, a copy of the first replica's generator for each group of replicas."""
    hyperparameters_compared = False
    """Whether a graph has already compared its optimizers' options between the ranks."""

    @contextlib.contextmanager
    def using(self, **modes: object) -> Iterator[None]:
        """Set modes for a `with` block, and restore them after it."""
        outer = {name: getattr(self, name) for name in modes}
        vars(self).update(modes)
        try:
            yield
        finally:
            vars(self).update(outer)


this_thread = ThreadContext()


def active_recorder() -> OpenRecorder | None:
    """Return the recorder that takes this thread's ops: the open one, unless it is paused."""
    recorder = this_thread.recorder
    return None if recorder is None or recorder.is_paused else recorder


@contextlib.contextmanager
def replaced(owner: object, **values: object) -> Iterator[None]:
    """Give an object other attributes for a `with` block."""
    own = vars(owner)
    before = {name: own[name] for name in values if name in own}
    own.update(values)
    try:
        yield
    finally:
        for name in values:
            own.pop(name, None)
        own.update(before)
