"""Save and load the variables of all global functions, as OneFlow's snapshots."""

from __future__ import annotations

import os
from collections.abc import Mapping

import numpy as np
import torch

from braidflow._base.errors import ArgumentError, CheckpointError
from braidflow._checkpoint.snapshots import read_snapshot, write_snapshot
from braidflow._checkpoint.together import on_first_rank
from braidflow._oneflow.global_function import devices, state
from braidflow._oneflow.global_function.variables import assign, require_form

_Path = str | os.PathLike[str]


class VariableValue:
    """A variable, whose current value `numpy()` reads, or a value from a snapshot."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor = tensor
        self.shape, self.dtype = tuple(tensor.shape), tensor.dtype

    def numpy(self) -> np.ndarray:
        """Copy the whole value. For a variable, every rank must call this."""
        with state.lock:
            return devices.as_array(self._tensor)

    def __repr__(self) -> str:
        return f"VariableValue(shape={self.shape}, dtype={self.dtype})"


def get_all_variables() -> dict[str, VariableValue]:
    """Return the variables of all global functions, by name. Each has `numpy()`."""
    return {name: VariableValue(variable) for name, variable in _variables().items()}


def load_variables(
    value_dict: Mapping[str, VariableValue | np.ndarray], ignore_mismatch: bool = True
) -> None:
    """Overwrite variables with arrays or saved values. A refused load changes nothing."""
    with state.lock:
        known, readers = _variables(), state.program().readers
        if not ignore_mismatch and (unknown := sorted(value_dict.keys() - known - readers.keys())):
            raise CheckpointError(f"no function has the variables {unknown}")
        values = {name: _as_tensor(name, value_dict[name]) for name in known if name in value_dict}
        for name, value in values.items():
            require_form(name, value, known[name].shape, known[name].dtype)
        positions = [
            (readers[name], _as_tensor(name, value_dict[name]).flatten().tolist())
            for name in readers.keys() & value_dict.keys()
        ]
        for reader, at in [(r, at) for r, at in positions if r.accepts(at, not ignore_mismatch)]:
            reader.seek(at)
        for name, value in values.items():
            assign(known[name], value)


def get_interface_blob_value(op_name: str) -> np.ndarray:
    """Copy one variable's value."""
    if op_name not in (known := get_all_variables()):
        raise CheckpointError(f"no function has the variable {op_name}")
    return known[op_name].numpy()


def set_interface_blob_value(op_name: str, ndarray: np.ndarray) -> None:
    """Overwrite one variable."""
    load_variables({op_name: ndarray}, ignore_mismatch=False)


def get(path: _Path) -> dict[str, VariableValue]:
    """Read a snapshot."""
    known = _variables()
    found = read_snapshot(path, known)
    if lost := [name for name in known if name not in found and os.path.isdir(f"{path}/{name}")]:
        raise CheckpointError(f"{path}: the folder of the variable {lost[0]} has no file named out")
    return {name: VariableValue(each) for name, each in found.items()}


def save(path: _Path, var_dict: Mapping[str, VariableValue | np.ndarray] | None = None) -> None:
    """Write a snapshot, by default of all variables. Every rank calls this; the first writes."""
    with state.lock:
        chosen = get_all_variables() if var_dict is None else var_dict
        values = {name: _as_tensor(name, value) for name, value in chosen.items()}
        for name, reader in state.program().readers.items() if var_dict is None else ():
            values[name] = torch.tensor(reader.tell(), device="cpu")
    on_first_rank(lambda: write_snapshot(path, values), CheckpointError)


def _variables() -> dict[str, torch.Tensor]:
    """Return all variables, first recording the functions that have yet to create theirs."""
    state.require_normal_mode("a checkpoint call")
    state.program().record_functions()
    return state.program().variables


def _as_tensor(name: str, value: object) -> torch.Tensor:
    if isinstance(value, VariableValue):
        return devices.whole(value._tensor).clone()
    if isinstance(value, np.ndarray):
        return devices.as_tensor(value)
    raise ArgumentError(f"{name} must be an ndarray or a saved value, not {type(value).__name__}")
