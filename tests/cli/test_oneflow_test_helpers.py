"""`oneflow.test_utils.test_util`. The values are OneFlow 0.9's."""

import numpy as np
import pytest
import torch

from braidflow._oneflow.alias import testing


def test_grids_vary_the_last_argument_fastest():
    grid = {"a": [1, 2], "b": ["x", "y"]}
    assert list(testing.GenArgList(grid)) == [(1, "x"), (1, "y"), (2, "x"), (2, "y")]
    assert testing.GenArgDict(grid)[1] == {"a": 1, "b": "y"}
    for lone in ("cpu", 3):
        with pytest.raises(AssertionError, match="device needs a list"):
            testing.GenArgList({"device": lone})


def test_the_dtype_tables_agree():
    for name, dtype in testing.type_name_to_flow_type.items():
        assert torch.zeros(1, dtype=dtype).numpy().dtype == testing.type_name_to_np_type[name]


def test_positions_count_in_row_major_order():
    array = np.arange(12).reshape(2, 3, 2)
    assert testing.Index2Coordinate(7, array.shape) == [1, 0, 1]
    assert testing.Coordinate2Index([1, 0, 1], array.shape) == 7
    assert (testing.Array2Numpy(testing.FlattenArray(array), array.shape) == array).all()
