"""`framework.graph_build_util`: the steps by which OneFlow builds a graph, on a hand-built job."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from braidflow._compiler.ir.scope import Scope, entered
from braidflow._oneflow import handbuilt, job_calls
from braidflow._oneflow.proto import messages
from braidflow._oneflow.proto.messages import MessageSource, as_message
from braidflow._oneflow.scopes.session import MultiClientSession


@dataclass
class VariableConfig:
    """A variable's gradient gains `l2` times the variable."""

    name: str
    l2: float = 0.0


@contextlib.contextmanager
def graph_build_context(
    config_proto: MessageSource, session: MultiClientSession
) -> Iterator[handbuilt.Job]:
    """Record the block into the job that the config names. Afterwards the job can be called."""
    conf = as_message(messages.JobConfigProto, config_proto)
    session.TryInit()
    with handbuilt.build(conf.job_name, config=conf) as job:
        yield job


def build_graph_input_arg(op_name: str, arg: torch.Tensor) -> torch.Tensor:
    return handbuilt.current().input(op_name, arg)


def build_graph_state(
    op_name: str, state_tensor: torch.Tensor, state_config: VariableConfig | None = None
) -> torch.Tensor:
    l2 = 0 if state_config is None else state_config.l2
    return handbuilt.current().variable(op_name, state_tensor, l2=l2)


def build_graph_output(op_name: str, out: torch.Tensor) -> torch.Tensor:
    """Make `out` an output of the open job. The result is a real tensor of its form."""
    return job_calls.placeholder(handbuilt.current()._open().add_output(op_name, out)._value)


def make_new_name_scope(prev_scope: Scope, name: str) -> Scope:
    """Return a child scope, whose ops are named as those of a module called `name`."""
    return prev_scope.child(name, is_module=True)


def BlockScopeContext(
    prev_scope: Scope, new_scope: Scope
) -> contextlib.AbstractContextManager[Scope]:
    """Enter `new_scope`. Leaving restores the scope that was current, as `prev_scope` should be."""
    return entered(new_scope)
