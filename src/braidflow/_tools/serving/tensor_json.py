"""A tensor's values as a JSON array, read and written in pieces.

As Python objects, values take many times the room of their text, and one long call of the parser
would keep the interpreter from every other thread.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import msgspec
import numpy as np

from braidflow._base.errors import InferenceInputError

PIECE_BYTES = 1 << 17
PIECE_VALUES = 1 << 13
# JSON has no such numbers. Protobuf's JSON spells them so, and NumPy and JavaScript read that.
_NotFinite = Literal["NaN", "Infinity", "-Infinity"]
_DECODERS: dict[str, msgspec.json.Decoder[Any]] = {
    "b": msgspec.json.Decoder(list[bool]),
    "i": msgspec.json.Decoder(list[int]),
    "u": msgspec.json.Decoder(list[int]),
    "f": msgspec.json.Decoder(list[float | _NotFinite]),
}
_COMMA = re.compile(b",")
_NOT_NESTING = bytes(set(range(256)) - set(b"[,]"))
_STRING_OR_PIECE = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|[^"]{1,%d}+[^",]*+' % PIECE_BYTES, re.DOTALL)


def with_quoted_constants(text: memoryview) -> bytearray:
    """Make JSON of a text with the bare `NaN` and `Infinity` that Python's libraries write."""
    quoted = bytearray()
    for match in _STRING_OR_PIECE.finditer(text):
        if not (piece := match[0]).startswith(b'"'):
            piece = piece.replace(b"NaN", b'"NaN"').replace(b"Infinity", b'"Infinity"')
            piece = piece.replace(b'-"I', b'"-I')
        quoted += piece
    return quoted


def read(
    name: str, text: memoryview, shape: Sequence[int], dtype: np.dtype[Any], datatype: str
) -> np.ndarray:
    """Return the values in a row. `text` is valid JSON, and must be flat or nested as `shape`."""
    if text[:1] != b"[":
        raise InferenceInputError(f"the data of {name} must be a JSON array")
    count, nesting, has_values = math.prod(shape), bytearray(), False
    for start in range(0, len(text), PIECE_BYTES):
        piece = bytes(text[start : start + PIECE_BYTES])
        nesting += piece.translate(None, _NOT_NESTING)
        has_values = has_values or bool(piece.translate(None, b"[,] \t\r\n"))
    is_flat = nesting.count(b"[") == 1
    if not is_flat and not _is_nested_as(nesting, shape):
        raise InferenceInputError(f"the data of {name} must be flat, or nested as {list(shape)}")
    if (given := nesting.count(b",") + 1 if has_values else 0) != count:
        raise InferenceInputError(f"{name}{list(shape)} needs {count} values, not {given}")
    del nesting
    values, start = np.empty(count, dtype), 0
    for piece in _pieces(text) if count else ():
        try:
            items = _DECODERS[dtype.kind].decode(b"[%b]" % piece.translate(None, b"[]"))
            if len(items) != piece.count(b",") + 1:
                raise msgspec.DecodeError("an array is empty")
            values[start : start + len(items)] = _converted(items, dtype)
        except msgspec.DecodeError as error:
            cause = re.sub(r" - at .*| \(byte \d+\)", "", str(error))  # They count from the piece.
            wanted = f"the data of {name} must all be {datatype} values"
            raise InferenceInputError(f"{wanted}: {cause}") from None
        except (OverflowError, FloatingPointError):
            fault = "too large" if dtype.kind == "f" else "out of range"
            raise InferenceInputError(f"a value of {name} is {fault} for {datatype}") from None
        start += len(items)
    return values


def written(array: np.ndarray) -> Iterator[bytes]:
    """Yield the parts of a flat JSON array."""
    values = array.reshape(-1)
    yield b"["
    for start in range(0, len(values), PIECE_VALUES):
        items = (part := values[start : start + PIECE_VALUES]).tolist()
        for at in np.flatnonzero(~np.isfinite(part)).tolist():
            value = items[at]
            items[at] = "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
        yield b"," * bool(start) + msgspec.json.encode(items)[1:-1]
    yield b"]"


def _pieces(text: memoryview) -> Iterator[bytes]:
    """Cut a text at some of its commas, and leave those out."""
    start = 0
    while comma := _COMMA.search(text, start + PIECE_BYTES):
        yield bytes(text[start : comma.start()])
        start = comma.end()
    yield bytes(text[start:])


def _is_nested_as(nesting: bytearray, shape: Sequence[int]) -> bool:
    """Compare an array's brackets and commas with those that the shape has."""
    expected = b""
    for size in reversed(shape[: shape.index(0) + 1] if 0 in shape else shape):
        if size * (len(expected) + 1) > len(nesting):
            return False
        expected = b"[%b%b]" % ((expected + b",") * (size - 1), expected)
    return nesting == expected


def _converted(items: list[Any], dtype: np.dtype[Any]) -> np.ndarray:
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        if min(items) < limits.min or max(items) > limits.max:
            raise OverflowError
    with np.errstate(over="raise"):
        return np.array(items, np.float64 if dtype.kind == "f" else dtype).astype(dtype)
