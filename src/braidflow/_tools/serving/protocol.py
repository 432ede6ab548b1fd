"""The bodies of the Open Inference Protocol: JSON, followed by any binary tensors."""

from __future__ import annotations

import contextlib
import math
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator, Mapping
from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from braidflow._base.errors import InferenceInputError, SavedModelError
from braidflow._tools.serving import tensor_json
from braidflow._tools.serving.model import Model, Port, numpy_dtype

_DTYPES: dict[str, np.dtype[np.generic]] = {
    "BOOL": np.dtype(bool),
    **{f"INT{bits}": np.dtype(f"<i{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"UINT{bits}": np.dtype(f"<u{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"FP{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
# These two bound the Python objects that a request's text can turn into.
_MAX_OBJECTS = 1 << 16
_MAX_SHAPE_BYTES = 1 << 12


class _Parameters(msgspec.Struct):
    """Those that change a request's meaning. Any others are free-form, and are skipped."""

    binary_data_size: int | None = None
    binary_data: bool | None = None
    binary_data_output: bool | None = None
    classification: int | str | None = None
    shared_memory_region: str | None = None


class _Input(msgspec.Struct):
    name: str
    datatype: str
    shape: msgspec.Raw
    data: msgspec.Raw = msgspec.Raw(b"null")
    parameters: _Parameters | None = None


class _Output(msgspec.Struct):
    name: str
    parameters: _Parameters | None = None


class _Request(msgspec.Struct):
    inputs: list[_Input]
    outputs: list[_Output] | None = None
    id: str | None = None
    parameters: _Parameters | None = None


_REQUEST = msgspec.json.Decoder(_Request)
_Size = Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)]
_SHAPE = msgspec.json.Decoder(Annotated[list[_Size], msgspec.Meta(max_length=32)])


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


def decode(body: bytes | bytearray, json_length: int, model: Model) -> Inference:
    request = _parsed(body, json_length)
    arrays, binary = {}, memoryview(body)[json_length:]
    for tensor in request.inputs:
        if tensor.name in arrays:
            raise InferenceInputError(f"the input {tensor.name!r} is given twice")
        arrays[tensor.name], binary = _array(tensor, binary)
    if binary:
        raise InferenceInputError(f"{len(binary)} bytes follow the last binary tensor")
    all_binary, outputs = bool(_parameters(request).binary_data_output), {}
    for output in request.outputs or ():
        if output.name not in model.output_names:
            raise InferenceInputError(f"the outputs are {model.output_names}, not {output.name!r}")
        is_binary = _parameters(output).binary_data
        outputs[output.name] = all_binary if is_binary is None else is_binary
    return Inference(request.id, arrays, outputs or dict.fromkeys(model.output_names, all_binary))


def json_parts(
    heading: dict[str, object], request: Inference, results: Mapping[str, np.ndarray]
) -> Iterator[bytes]:
    """Yield the JSON of an answer. Each part is made when it is asked for."""
    named = {} if request.id is None else {"id": request.id}
    yield msgspec.json.encode(heading | named)[:-1] + b',"outputs":['
    for number, (name, is_binary) in enumerate(request.outputs.items()):
        array = results[name]
        tensor = {"name": name, "datatype": _NAMES[array.dtype], "shape": array.shape}
        yield b"," * bool(number) + msgspec.json.encode(tensor)[:-1]
        if is_binary:
            yield b',"parameters":{"binary_data_size":%d}' % array.nbytes
        else:
            yield b',"data":'
            yield from tensor_json.written(array)
        yield b"}"
    yield b"]}"


def binary_parts(arrays: Iterable[np.ndarray]) -> Iterator[bytes]:
    for array in arrays:
        values, step = array.reshape(-1), tensor_json.PIECE_BYTES // array.itemsize
        for start in range(0, len(values), step):
            yield values[start : start + step].tobytes()


def _parsed(body: bytes | bytearray, length: int) -> _Request:
    if body.count(b"{", 0, length) > _MAX_OBJECTS:
        raise InferenceInputError(f"a request may have {_MAX_OBJECTS} JSON objects at most")
    text = memoryview(body)[len(BOM_UTF8) * body.startswith(BOM_UTF8) : length]
    try:
        try:
            return _REQUEST.decode(text)
        except msgspec.DecodeError:
            if all(body.find(word, 0, length) < 0 for word in (b"NaN", b"Infinity")):
                raise
        return _REQUEST.decode(tensor_json.with_quoted_constants(text))
    except msgspec.ValidationError as error:
        raise InferenceInputError(f"the request does not follow the protocol: {error}") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InferenceInputError(f"the request is not valid JSON: {error}") from None


def _array(tensor: _Input, binary: memoryview) -> tuple[np.ndarray, memoryview]:
    name, shape, data = tensor.name, _shape(tensor), memoryview(tensor.data)
    if (dtype := _DTYPES.get(tensor.datatype)) is None:
        raise InferenceInputError(f"the datatype of {name} must be one of {list(_DTYPES)}")
    size, needed = _parameters(tensor).binary_data_size, math.prod(shape) * dtype.itemsize
    if size is None:
        values = tensor_json.read(name, data, shape, dtype, tensor.datatype)
    elif not size == needed <= len(binary):
        given = min(size, len(binary))
        raise InferenceInputError(f"{name}{shape} needs {needed} bytes, not {given} of {size}")
    elif data not in (b"null", b"[]"):
        raise InferenceInputError(f"{name} has both data and binary_data_size")
    else:
        # A bool that is neither 0 nor 1 has no defined meaning in a kernel.
        values = np.frombuffer(binary[:size], np.uint8 if dtype.kind == "b" else dtype)
        values, binary = values.astype(dtype), binary[size:]
    try:
        return values.reshape(shape), binary
    except ValueError:
        raise InferenceInputError(f"no tensor has the shape {shape}") from None


def _shape(tensor: _Input) -> list[int]:
    if len(tensor.shape) <= _MAX_SHAPE_BYTES:
        with contextlib.suppress(msgspec.DecodeError):
            return _SHAPE.decode(tensor.shape)
    raise InferenceInputError(f"the shape of {tensor.name} must be a short list of ints from 0")


def _parameters(holder: _Request | _Input | _Output) -> _Parameters:
    parameters = holder.parameters or _Parameters()
    for name in ("classification", "shared_memory_region"):
        if getattr(parameters, name):
            raise InferenceInputError(f"the parameter {name!r} is not supported")
    return parameters
