"""Describe a variable as an `OperatorConf`."""

from __future__ import annotations

import operator
import os
import re
from collections.abc import Sequence
from typing import Any

import torch
from google.protobuf.message import Message

from braidflow._base.errors import ArgumentError
from braidflow._oneflow.global_function.body import job_conf
from braidflow._oneflow.global_function.distribute import BroadcastDistribute, Distribute, sbp_of
from braidflow._oneflow.initializer_confs import require_initializer
from braidflow._oneflow.proto import messages
from braidflow._oneflow.proto.messages import data_type_of
from braidflow._oneflow.scopes import runtime_mode
from braidflow._tensor.layout.layout import B, Sbp, Split


def variable_op_conf(
    name: str,
    shape: Sequence[int],
    dtype: torch.dtype | None = None,
    initializer: Message | None = None,
    regularizer: Message | None = None,
    trainable: bool | None = None,
    model_name: str | None = None,
    random_seed: int | None = None,
    distribute: Distribute = BroadcastDistribute(),  # noqa: B008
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
        raise ArgumentError(f'a variable\'s sbp is "B" or "S(axis)" below {ndim}, not {text!r}')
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
