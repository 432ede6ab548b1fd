"""The bodies of the Open Inference Protocol: JSON, followed by any binary tensors."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from braidflow._base.errors import InferenceInputError, SavedModelError
from braidflow._tools.serving.model import Model, Port, numpy_dtype

_DTYPES: dict[str, np.dtype[np.generic]] = {
    "BOOL": np.dtype(bool),
    **{f"INT{bits}": np.dtype(f"<i{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": np.dtype(f"<u{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_JSON_TYPES: dict[str, set[type]] = {"b": {bool}, "i": {int}, "u": {int}, "f": {int, float}}
_MAX_DIMENSIONS = 32


class Inference(NamedTuple):
    id: str | None
    arrays: dict[str, np.ndarray]
    outputs: dict[str, bool]
    """The outputs that are asked for, and whether each is to be binary."""


def tensor_metadata(ports: Mapping[str, Port]) -> list[dict[str, object]]:
    for name, port in ports.items():
        if numpy_dtype(port.dtype) not in _NAMES:
            raise SavedModelError(f"{name} is {port}, which the protocol cannot carry")
    return [
        {"name": name, "datatype": _NAMES[numpy_dtype(port.dtype)], "shape": list(port.shape)}
        for name, port in ports.items()
    ]


def decode(body: bytes, json_length: int, model: Model) -> Inference:
    try:
        request = json.loads(body[:json_length])
    except (ValueError, RecursionError) as error:
        raise InferenceInputError(f"the request is not valid JSON: {error}") from None
    arrays, binary = {}, memoryview(body)[json_length:]
    for tensor in _field(request, "inputs", list):
        if (name := _field(tensor, "name", str)) in arrays:
            raise InferenceInputError(f"the input {name!r} is given twice")
        arrays[name], binary = _array(name, tensor, binary)
    if binary:
        raise InferenceInputError(f"{len(binary)} bytes follow the last binary tensor")
    all_binary = _field(_field(request, "parameters", dict, {}), "binary_data_output", bool, False)
    outputs = {}
    for tensor in _field(request, "outputs", list, []):
        if (name := _field(tensor, "name", str)) not in model.output_names:
            raise InferenceInputError(f"the outputs are {model.output_names}, not {name!r}")
        outputs[name] = _field(_parameters(tensor, "binary_data"), "binary_data", bool, all_binary)
    outputs = outputs or dict.fromkeys(model.output_names, all_binary)
    return Inference(_field(request, "id", str, None), arrays, outputs)


def encode(
    heading: dict[str, object], request: Inference, results: Mapping[str, np.ndarray]
) -> tuple[bytes, int | None]:
    """Return the body and, if it has binary tensors, the length of its JSON."""
    outputs, binary = [], []
    for name, is_binary in request.outputs.items():
        array = results[name]
        tensor = {"name": name, "datatype": _NAMES[array.dtype], "shape": array.shape}
        if is_binary:
            binary.append(array.tobytes())
            outputs.append(tensor | {"parameters": {"binary_data_size": array.nbytes}})
        else:
            outputs.append(tensor | {"data": array.reshape(-1).tolist()})
    named = {} if request.id is None else {"id": request.id}
    text = json.dumps(heading | named | {"outputs": outputs}, separators=(",", ":")).encode()
    return b"".join([text, *binary]), len(text) if binary else None


def _array(name: str, tensor: object, binary: memoryview) -> tuple[np.ndarray, memoryview]:
    datatype, shape = _field(tensor, "datatype", str), _field(tensor, "shape", list)
    if (dtype := _DTYPES.get(datatype)) is None:
        raise InferenceInputError(f"the datatype of {name} must be one of {list(_DTYPES)}")
    if len(shape) > _MAX_DIMENSIONS or any(type(n) is not int or n >> 63 for n in shape):
        raise InferenceInputError(f"the shape of {name} must be a short list of ints from 0")
    count = math.prod(shape)
    size = _field(_parameters(tensor, "binary_data_size"), "binary_data_size", int, None)
    if size is None:
        values = _values(name, _field(tensor, "data", list), dtype)
        if len(values) != count:
            raise InferenceInputError(f"{name}{shape} needs {count} values, not {len(values)}")
    elif not size == count * dtype.itemsize <= len(binary):
        needed, given = count * dtype.itemsize, min(size, len(binary))
        raise InferenceInputError(f"{name}{shape} needs {needed} bytes, not {given} of {size}")
    else:
        # A bool that is neither 0 nor 1 has no defined meaning in a kernel.
        values = np.frombuffer(binary[:size], np.uint8 if dtype.kind == "b" else dtype)
        values, binary = values.astype(dtype), binary[size:]
    try:
        return values.reshape(shape), binary
    except ValueError:
        raise InferenceInputError(f"no tensor has the shape {shape}") from None


def _values(name: str, data: list[Any], dtype: np.dtype[Any]) -> np.ndarray:
    while (kinds := set(map(type, data))) == {list}:
        data = [item for row in data for item in row]
    if not kinds <= _JSON_TYPES[dtype.kind]:
        raise InferenceInputError(f"the data of {name} must all be {_NAMES[dtype]} values")
    try:
        with np.errstate(over="raise"):
            if dtype.kind in "iu" and data:
                limits = np.iinfo(dtype)
                if min(data) < limits.min or max(data) > limits.max:
                    raise OverflowError
            return np.array(data, dtype)
    except (OverflowError, FloatingPointError):
        raise InferenceInputError(f"a value of {name} is too large for {_NAMES[dtype]}") from None


def _parameters(tensor: object, known: str) -> dict[str, object]:
    parameters = _field(tensor, "parameters", dict, {})
    if unknown := parameters.keys() - {known}:
        raise InferenceInputError(f"a tensor's parameter {min(unknown)!r} is not supported")
    return parameters


def _field(holder: object, key: str, kind: type, default: object = ...) -> Any:
    if type(holder) is not dict:
        raise InferenceInputError(f"expected a JSON object with {key!r}")
    if (value := holder.get(key)) is None and default is not ...:
        return default
    if type(value) is not kind:
        raise InferenceInputError(f"{key!r} must be a JSON {kind.__name__}")
    return value
