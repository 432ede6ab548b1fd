import json
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from braidflow._tools.serving import protocol, tensor_json
from braidflow.errors import InferenceInputError

DATATYPES = {dtype: name for name, dtype in protocol._DTYPES.items()}


def decoded(datatype, shape, data, indent=None, start=b"", **more):
    tensor = {"name": "x", "datatype": datatype, "shape": shape, "data": data, **more}
    body = (
        start + json.dumps({"id": 'NaN \\" -Infinity', "inputs": [tensor]}, indent=indent).encode()
    )
    return protocol.decode(body, len(body), SimpleNamespace(output_names=["x"]))


@settings(max_examples=100)
@given(
    array=arrays.arrays(
        st.sampled_from([*DATATYPES]), arrays.array_shapes(min_dims=0, min_side=0, max_side=3)
    ),
    is_flat=st.booleans(),
    indent=st.sampled_from([None, 1]),
    piece=st.integers(1, 20),
)
def test_values_come_back_exactly_in_strict_json(array, is_flat, indent, piece):
    data = (array.ravel() if is_flat or not array.ndim else array).tolist()
    with mock.patch.multiple(tensor_json, PIECE_BYTES=piece, PIECE_VALUES=piece):
        request = decoded(DATATYPES[array.dtype], array.shape, data, indent)
        text = b"".join(protocol.json_parts({"model_name": "m"}, request, request.arrays))
    answer = json.loads(text, parse_constant=pytest.fail)
    (output,) = answer["outputs"]
    assert answer["id"] == 'NaN \\" -Infinity'
    for found in (
        np.array(output["data"], array.dtype).reshape(output["shape"]),
        decoded(output["datatype"], output["shape"], output["data"]).arrays["x"],
    ):
        np.testing.assert_array_equal(found, array, strict=True)


@pytest.mark.parametrize(
    ("datatype", "shape", "data", "fault"),
    [
        ("FP32", [2, 2], [[1, 2, 3], [4]], "nested as"),
        ("FP32", [2, 3], [[1, 2], [3, 4], [5, 6]], "nested as"),
        ("FP32", [2, 2], [[1, 2], 3, 4], "nested as"),
        ("FP32", [1, 2], [[[1, 2]]], "nested as"),
        ("FP32", [2], [[1], [2]], "nested as"),
        ("FP32", [1 << 40, 1], [[1]], "nested as"),
        ("FP32", [2, 1], [[1], []], "must all be FP32"),
        ("FP32", [1, 1], [[]], "needs 1 values, not 0"),
        ("FP32", [1, 0], [[1]], "needs 0 values, not 1"),
        ("FP32", [], 1, "must be a JSON array"),
        ("FP32", [1], [True], "got `bool`"),
        ("FP32", [1], [None], "got `null`"),
        ("FP32", [1], ["1"], "must all be FP32"),
        ("FP64", [1], [10**400], "out of range"),
        ("FP16", [1], [70000], "too large for FP16"),
        ("INT64", [1], [1.5], "got `float`"),
        ("INT64", [1], [float("nan")], "must all be INT64"),
        ("INT64", [1], [1 << 63], "out of range for INT64"),
        ("UINT8", [1], [-1], "out of range for UINT8"),
        ("BOOL", [1], [1], "got `int`"),
        ("BOOL", [1], [{}] * 70_000, "JSON objects at most"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_data_that_does_not_fit_is_refused(datatype, shape, data, fault):
    with pytest.raises(InferenceInputError, match=fault):
        decoded(datatype, shape, data)


def test_free_form_parameters_and_a_byte_order_mark_are_skipped():
    parameters = {"content_type": "np", "n": 1.5, "headers": {"a": [None]}}
    request = decoded("INT8", [1], [7], start=b"\xef\xbb\xbf", parameters=parameters)
    assert request.arrays["x"].tolist() == [7]
