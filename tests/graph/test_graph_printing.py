"""`repr(graph)` and `graph.debug()`."""

import pytest
import torch
from graph_helpers import Infer, graph_of, mlp

X = torch.ones(2, 4)


def test_repr_gains_inputs_operators_and_outputs_when_compiled():
    graph = Infer(mlp())
    before = repr(graph)
    assert before.startswith(f"(GRAPH:{graph.name}:Infer): (\n  (CONFIG:config:GraphConfig(")
    assert "\n    (MODULE:model.0:Linear(in_features=4, out_features=6, bias=True)): (" in before
    assert "(PARAMETER:model.0.bias:tensor(..., size=(6,), dtype=oneflow.float32, req" in before
    graph.debug(op_repr_with_py_stack=True)
    graph(X)
    for part in ("(INPUT:_model.1_input", "(OPERATOR: model.1-tanh-", "(OUTPUT:", __file__):
        assert part in repr(graph) and part not in before


def test_a_lazy_tensor_prints(capsys):
    graph_of(lambda x: print(x, x.is_lazy))(X)
    expected = "tensor(..., is_lazy='True', size=(2, 4), dtype=oneflow.float32) True\n"
    assert capsys.readouterr().out == expected


@pytest.mark.parametrize("level", range(-1, 4))
def test_each_debug_level_adds_to_the_last(level, capsys):
    graph = Infer(mlp())
    graph.debug(level)
    graph(X)
    printed = capsys.readouterr().out
    marks = ["record: ", "(MODULE:model.0:", "= tanh(", "def step("]
    assert [mark for mark in marks if mark in printed] == marks[: level + 1]
    graph(X)
    assert capsys.readouterr().out == ""


def test_debug_arguments(capsys):
    for args, kwargs, prints in [
        ((True,), {}, True),
        ((False,), {}, False),
        ((1,), {"ranks": 1}, False),
    ]:
        graph = Infer(mlp())
        graph.debug(*args, **kwargs)
        graph(X)
        assert bool(capsys.readouterr().out) == prints
    with pytest.raises(AssertionError, match="level"):
        graph.debug(4)
    with pytest.raises(ValueError, match="ranks"):
        graph.debug(0, ranks="all")
