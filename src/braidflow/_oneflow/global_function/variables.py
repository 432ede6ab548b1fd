"""`get_variable`: the variables that all global functions share by name."""

from __future__ import annotations

import operator
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from google.protobuf.message import Message

from braidflow._base.context import this_thread
from braidflow._base.errors import ArgumentError, VariableError
from braidflow._checkpoint.snapshots import DTYPE_OF_NUMBER, read_tensor_directory
from braidflow._compiler.ir.scope import current_scope
from braidflow._oneflow.global_function import devices, state
from braidflow._oneflow.global_function.body import (
    Blob,
    Body,
    body,
    full_name,
    is_training,
    job_conf,
)
from braidflow._oneflow.global_function.distribute import BroadcastDistribute, sbp_of
from braidflow._oneflow.initializer_confs import initialize, require_initializer
from braidflow._oneflow.proto import messages
from braidflow._oneflow.proto.messages import data_type_of
from braidflow._oneflow.scopes import runtime_mode
from braidflow._oneflow.scopes.scope_symbols import symbol_of
from braidflow._tensor.layout.layout import B, Layout, Sbp, Split
from braidflow._tensor.relayout import from_first_rank, relayout
from braidflow._tensor.wrapper import layout_of, local_piece


def get_variable(
    name: str,
    shape: Sequence[int] | None = None,
    dtype: torch.dtype | None = None,
    initializer: messages.InitializerConf | None = None,
    regularizer: messages.RegularizerConf | None = None,
    trainable: bool | None = None,
    model_name: str | None = None,
    random_seed: int | None = None,
    distribute: object = BroadcastDistribute(),
    reuse: bool = True,
    *,
    parallel_distribution: Sequence[str] | None = None,
    nd_sbp: Sequence[str] | None = None,
) -> torch.Tensor:
    """Return the variable of this name, which the first function to ask for it creates."""
    recorder, name, known = body("get_variable"), full_name(name), state.program().variables
    shape, dtype = checked_shape(name, shape), dtype or default_dtype()
    if name in known:
        with this_thread.using(lazy_mode=False):
            form = tuple(known[name].shape), known[name].dtype
        if form != (shape, dtype):
            raise VariableError(
                f"the variable {name} is {form[0]} of {form[1]}, not {shape} of {dtype}"
            )
    if name in recorder.variables:
        if not reuse:
            advice = "give it another name, or pass reuse=True"
            raise VariableError(f"{recorder.name} has a variable {name} already: {advice}")
        return recorder.variables[name]
    conf = variable_op_conf(
        name, shape, dtype, initializer, regularizer, trainable, model_name, random_seed,
        distribute, parallel_distribution, nd_sbp,
    ).variable_conf  # fmt: skip
    layout = _layout(recorder, name, conf)
    with this_thread.using(lazy_mode=False), torch.no_grad():
        if name not in known:
            value = _initial_value(name, conf).to(recorder.device)
            value = value if layout is None else from_first_rank(value, layout).detach()
            known[name] = value.requires_grad_(dtype.is_floating_point)
        tensor = _stand_in(recorder, name, known[name])
    weights = conf.regularizer.l1_l2_conf
    blob = recorder.add_variable(name, tensor, weights.l1, weights.l2)
    assert isinstance(blob, Blob)
    if conf.trainable and dtype.is_floating_point:
        recorder.trainable.append(name)
    blob.requires_grad_(is_training() and name in recorder.trainable)
    blob._op_name, blob._blob_name = name, "out"
    recorder.fed_variables[name] = blob
    if recorder.is_global and layout is not None and blob._layout is not layout:
        blob = relayout(blob, layout)
    recorder.variables[name] = blob if recorder.is_global else blob.to(recorder.device)
    return recorder.variables[name]


def default_dtype() -> torch.dtype:
    return DTYPE_OF_NUMBER[job_conf().default_data_type]


@torch.no_grad()
def assign(variable: torch.Tensor, value: torch.Tensor) -> None:
    """Overwrite a variable with a value that every rank has."""
    spread = devices.spread(value, layout_of(variable), variable.device)
    local_piece(variable).copy_(local_piece(spread))


def _layout(recorder: Body, name: str, conf: messages.VariableOpConf) -> Layout | None:
    hierarchy = tuple(symbol_of(current_scope()).device_parallel_desc_symbol.hierarchy)
    axis, ndim = conf.split_axis.value, len(conf.shape.dim)
    sbp = [parsed_sbp(text, ndim) for text in conf.nd_sbp]
    sbp = sbp or [B if axis < 0 else Split(axis)] * len(hierarchy)
    if len(sbp) != len(hierarchy):
        raise VariableError(f"{name} needs one sbp for each axis of {hierarchy}")
    return Layout(recorder.placement(), sbp) if devices.has_real_ranks() else None


def _initial_value(name: str, conf: messages.VariableOpConf) -> torch.Tensor:
    shape, dtype = tuple(conf.shape.dim), DTYPE_OF_NUMBER[conf.data_type]
    if conf.HasField("initialize_with_snapshot"):
        root = Path(job_conf().default_initialize_with_snapshot_path)
        saved = read_tensor_directory(root, name, (shape, dtype))
        require_form(name, saved, shape, dtype)
        return saved
    initializer = conf.initializer
    if not conf.HasField("initializer"):
        if not job_conf().HasField("default_initializer_conf"):
            raise VariableError(f"the new variable {name} needs an initializer")
        initializer = job_conf().default_initializer_conf
    generator = None
    if conf.HasField("random_seed"):
        generator = torch.Generator().manual_seed(conf.random_seed)
    value = torch.zeros(shape, dtype=dtype, device="cpu")
    initialize(value, initializer, generator)
    return value


def require_form(name: str, value: torch.Tensor, shape: Sequence[int], dtype: torch.dtype) -> None:
    if (tuple(value.shape), value.dtype) != (tuple(shape), dtype):
        raise VariableError(
            f"the variable {name} is {tuple(shape)} of {dtype}, "
            f"and cannot take {tuple(value.shape)} of {value.dtype}"
        )


def _stand_in(recorder: Body, name: str, variable: torch.Tensor) -> torch.Tensor:
    if recorder.replicas is None:
        return variable
    if name not in recorder.replicas:
        replica = variable
        if layout_of(variable) is not None:
            replica = torch.empty(variable.shape, dtype=variable.dtype, device=recorder.device)
        recorder.replicas[name] = replica.requires_grad_(variable.requires_grad)
    return recorder.replicas[name]


def overwrite(name: str, value: torch.Tensor) -> None:
    """Record a write to one of this body's variables, wherever it lives."""
    body("a write").fed_variables[full_name(name)].copy_(value.detach())


def variable_op_conf(
    name: str,
    shape: Sequence[int],
    dtype: torch.dtype | None = None,
    initializer: Message | None = None,
    regularizer: Message | None = None,
    trainable: bool | None = None,
    model_name: str | None = None,
    random_seed: int | None = None,
    distribute: object = BroadcastDistribute(),
    parallel_distribution: Sequence[str] | None = None,
    nd_sbp: Sequence[str] | None = None,
) -> Any:
    """Check the arguments of `get_variable`, and return them as an `OperatorConf`."""
    if dtype is None:
        raise ArgumentError(f"the variable {name} needs a dtype")
    op_conf = messages.OperatorConf(name=name)
    conf = op_conf.variable_conf
    conf.out, conf.data_type = "out", data_type_of(dtype)
    conf.shape.SetInParent()
    conf.shape.dim.extend(checked_shape(name, shape))
    if initializer is not None:
        require_initializer(initializer)
        conf.initializer.CopyFrom(initializer)
    if (folder := _snapshot_folder(name)) is not None:
        conf.initialize_with_snapshot.path, conf.initialize_with_snapshot.key = folder, "out"
    if regularizer is not None:
        if not isinstance(regularizer, messages.RegularizerConf):
            raise ArgumentError(f"expected one of flow.regularizers, not {regularizer!r}")
        conf.regularizer.CopyFrom(regularizer)
    trainable = None if trainable is None else bool(trainable)
    optional = {"trainable": trainable, "model_name": model_name, "random_seed": random_seed}
    for field, value in optional.items():
        if value is not None:
            setattr(conf, field, value)
    if isinstance(sbp := sbp_of(distribute, len(shape)), Split):
        conf.split_axis.value = sbp.dim
    if sum(map(bool, (isinstance(sbp, Split), parallel_distribution, nd_sbp))) > 1:
        raise ArgumentError(f"give {name} only one of distribute, parallel_distribution and nd_sbp")
    for text in nd_sbp or parallel_distribution or ():
        parsed_sbp(text, len(shape))
        conf.nd_sbp.append(text)
    return op_conf


def checked_shape(name: str, shape: object) -> tuple[int, ...]:
    if not isinstance(shape, (list, tuple)) or not all(
        hasattr(size, "__index__") and size >= 0 for size in shape
    ):
        raise ArgumentError(f"the shape of {name} is a list or tuple of sizes, not {shape!r}")
    return tuple(map(operator.index, shape))


def parsed_sbp(text: object, ndim: int) -> Sbp:
    if text == "B":
        return B
    if not (split := re.fullmatch(r"S\(([0-9]+)\)", str(text))) or int(split[1]) >= ndim:
        raise ArgumentError(f'an sbp is "B" or "S(axis)" below {ndim}, not {text!r}')
    return Split(int(split[1]))


def _snapshot_folder(name: str) -> str | None:
    """Return the folder of the variable's initial value, if the job's snapshot has one."""
    if runtime_mode.current_mode() == runtime_mode.NORMAL_MODE:
        return None
    if not (root := job_conf().default_initialize_with_snapshot_path):
        return None
    folder = os.path.join(root, name)
    if os.path.isfile(file := os.path.join(folder, "out")):
        return folder
    print(f"{file} not found, will be initialized")
    return None
