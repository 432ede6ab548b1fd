"""Add OneFlow's members to the compiler's classes, which know nothing of messages or sessions.

A scope gains its symbol's attributes, a graph's config gains `proto`, and a graph gains its job as
a message and a name in the session.
"""

from __future__ import annotations

import operator

from braidflow._base.errors import ArgumentError, GraphSetupError, UnsupportedError
from braidflow._checkpoint.snapshots import DTYPE_OF_NUMBER, NUMBER_OF_DTYPE
from braidflow._compiler.graph.config import GraphConfig
from braidflow._compiler.graph.graph import Graph
from braidflow._compiler.ir.scope import Scope
from braidflow._eager.optim.optimizer import Optimizer
from braidflow._oneflow.proto import messages
from braidflow._oneflow.proto.jobs import job_to_message
from braidflow._oneflow.scopes.scope_symbols import job_scope, symbol_of
from braidflow._oneflow.scopes.session import default_session

_FROM_SYMBOL = (
    "symbol_id data session_id is_mirrored attributes job_desc_symbol device_parallel_desc_symbol "
    "host_parallel_desc_symbol auto_increment_id _message _proto_str _CloneScopeProto"
)


def install() -> None:
    """Add the members. `import braidflow` calls this."""
    members: dict[type, dict[str, object]] = {
        Scope: {
            **{name: _symbol_property(name) for name in _FROM_SYMBOL.split()},
            "parent_scope_symbol": property(operator.attrgetter("parent")),
        },
        GraphConfig: {
            "proto": property(job_conf_of),
            "enable_auto_memory": _enable_auto_memory,
            # The names that these two had on OneFlow's branch for auto-parallel, as in LiBai 0.2.
            "enable_auto_parallel_mainstem_algo": GraphConfig.enable_auto_parallel_trunk_algo,
            "enable_auto_parallel_prune_parallel_cast_ops": (
                GraphConfig.enable_auto_parallel_ignore_user_sbp_config
            ),
            "_job_scope": _job_scope,
        },
        Optimizer: {"support_sparse": False},  # That is, `add_optimizer(is_sparse=True)`.
        Graph: {
            "_before_compiling": _before_compiling,
            "_graph_proto": property(_recorded_message),
            "_full_graph_proto": property(_compiled_message),
            "_compiled_graph_proto": property(_compiled_message),
        },
    }
    for kind, added in members.items():
        for name, member in added.items():
            setattr(kind, name, member)


def _symbol_property(name: str) -> property:
    return property(lambda scope: getattr(symbol_of(scope), name))


def _before_compiling(graph: Graph) -> None:
    _join_session(graph)
    for module in (part for root in graph._origins().values() for part in root.modules()):
        if (join := getattr(type(module), "_join_graph", None)) is not None:  # An embedding's.
            join(module, [trainer.optimizer for trainer in graph._trainers])


def _join_session(graph: Graph) -> None:
    """Start the session, and take the graph's name in it."""
    default_session().TryInit()
    default_session()._claim_job_name(graph.name, owner=graph)
    conf = job_conf_of(graph.config)  # This also applies the program's edits of the message.
    if conf.job_name != graph.name:
        raise GraphSetupError(f"the job of {graph.name} cannot have another name")


def _enable_auto_memory(config: GraphConfig, mode: str = "AdaptiveMemory") -> None:
    """Accept the modes that the search has anyway: it saves memory only to fit a known limit."""
    if mode in ("SlightMemoryDown", "ModerateMemoryDown", "HeavyMemoryDown"):
        raise UnsupportedError(f"{mode} names no size: use enable_auto_parallel(memory_limit=...)")
    if mode not in ("AdaptiveMemory", "Disable"):
        raise ArgumentError(f'the mode is "AdaptiveMemory" or "Disable", not {mode!r}')
    config._require_uncompiled("enable_auto_memory")


def _job_scope(config: GraphConfig) -> Scope:
    return job_scope(job_conf_of(config))


def _recorded_message(graph: Graph) -> messages.Job | None:
    """The job after `build`, as a message."""
    step = graph._latest and graph._latest.concrete()
    return None if step is None else job_to_message(step.recorded, job_conf_of(graph.config))


def _compiled_message(graph: Graph) -> messages.Job | None:
    """The job after the passes, as a message."""
    job = graph._compiled_job
    return None if job is None else job_to_message(job, job_conf_of(graph.config))


def job_conf_of(config: GraphConfig) -> messages.JobConfigProto:
    """The job's config message. It follows the setters, and editing it is like calling them."""
    if "_job_conf" not in vars(config):
        vars(config)["_job_conf"] = _LiveJobConf(config._job_name)
    return vars(config)["_job_conf"].synchronized(config)


class _LiveJobConf:
    """A config's message, and the values that were last written to it, by which edits are found."""

    def __init__(self, job_name: str) -> None:
        self._message = messages.JobConfigProto(job_name=job_name)
        self._written = self._precision(), self._steps()

    def synchronized(self, config: GraphConfig) -> messages.JobConfigProto:
        self._apply_edits(config)
        message = self._message
        (message.train_conf if config.training else message.predict_conf).SetInParent()
        if config._amp_dtype is None:
            message.ClearField("enable_auto_mixed_precision")
        else:
            message.enable_auto_mixed_precision = True
            message.mixed_precision_data_type = NUMBER_OF_DTYPE[config._amp_dtype]
        if config._options.micro_batches != self._steps():
            message.num_gradient_accumulation_steps = config._options.micro_batches
        self._written = self._precision(), self._steps()
        return message

    def _apply_edits(self, config: GraphConfig) -> None:
        old_precision, old_steps = self._written
        precision, steps = self._written = self._precision(), self._steps()
        if precision != old_precision:
            is_on, data_type = precision
            config.enable_amp(is_on, dtype=DTYPE_OF_NUMBER.get(data_type, data_type))
        if steps != old_steps:
            config.set_gradient_accumulation_steps(steps, exact=config._exact)

    def _precision(self) -> tuple[bool, messages.DataType]:
        return self._message.enable_auto_mixed_precision, self._message.mixed_precision_data_type

    def _steps(self) -> int:
        return self._message.num_gradient_accumulation_steps or 1
