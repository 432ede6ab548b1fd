"""A Llama's attention in tiles and its loss in chunks train as one PyTorch process does."""

from unittest import mock

import pytest
import torch
from context_cases import batch_of, compare, published
from layouts import accumulate, zero
from training import at_any_size

from braidflow._compiler.runtime import attention_tiles
from braidflow.nn.graph import GraphModule


def recompute(graph):
    for layer in graph.model.model.layers:
        layer.to(GraphModule).activation_checkpointing = True


LAYOUTS = {
    "tensor": ("tensor", None),
    "pipeline": ("pipeline", accumulate),
    "zero": ("data", zero(3)),
    "recompute": ("data", recompute),
    "accumulate": ("data", accumulate),
}


def train(layout, is_half):
    axis, setting = LAYOUTS[layout]

    def configure(graph):
        if is_half:
            graph.config.enable_amp(dtype=torch.bfloat16)
        if setting is not None:
            setting(graph)

    torch.manual_seed(0)
    model = published("llama", num_hidden_layers=2 if axis == "pipeline" else 1)
    batch = batch_of("packed", rows=3 if layout == "zero" else 4)
    with (
        at_any_size(20),
        mock.patch.multiple(attention_tiles, BLOCK=4, FEWEST_QUERIES=5, CALL_COST=0),
    ):
        graph = compare(model, [batch], configure, None, 0.1 if is_half else 2e-4, **{axis: 2})
    return graph._latest.executable.program.source


@pytest.mark.parametrize(
    ("layout", "is_half"),
    [
        *((layout, False) for layout in ("tensor", "pipeline", "recompute")),
        *((layout, True) for layout in ("pipeline", "zero", "accumulate")),
    ],
)
def test_a_llama_on_packed_documents(two_ranks, layout, is_half):
    sources = two_ranks(train, layout, is_half)
    assert all("tiled_attention_backward" in source for source in sources)
    assert layout == "tensor" or "projected_loss" in sources[-1]
