"""Each of CUDA's attention kernels works on a rank's part of the queries."""

import pytest
import torch
import torch.nn.functional as F
from devices import on_stand_in
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close
from training import Train, op_types, whole

import braidflow as flow
from braidflow.parallel import Mesh, lay_out

pytestmark = on_stand_in
aten = torch.ops.aten
LENGTH = 37
KERNELS = {
    "flash": lambda x, p, mask: aten._scaled_dot_product_flash_attention(x, x, x, p, True),
    "efficient": lambda x, p, mask: aten._scaled_dot_product_efficient_attention(
        x, x, x, mask, True, p, mask is None
    ),
    "cudnn": lambda x, p, mask: aten._scaled_dot_product_cudnn_attention(
        x, x, x, mask, True, p, mask is None
    ),
}


def square_mask(x):
    positions = torch.arange(LENGTH, device=x.device)
    distances = -(positions[:, None] - positions).abs() / 4
    return F.pad(distances, (0, 3))[:, :LENGTH].expand(1, 1, LENGTH, LENGTH)


def step(kernel, is_masked, dropout=0.0, scale=1.0):
    """Return the loss, the weights' gradient, and the job's ops, on one head."""

    def loss_of(model, tokens):
        x = model(tokens).unsqueeze(1)
        return KERNELS[kernel](x, dropout, square_mask(x) if is_masked else None)[0].sin().sum()

    torch.manual_seed(0)
    mesh, model = Mesh("cuda", context=2), torch.nn.Embedding(LENGTH, 8)
    model.weight.data *= scale
    before, tokens = model.weight.detach().clone(), mesh.batch(torch.arange(LENGTH)[None])
    graph = Train(lay_out(model, mesh), flow.optim.SGD(model.parameters(), lr=1), loss_of)
    return whole(graph(tokens)), before - whole(model.weight), before, op_types(graph)


def check_kernel(kernel, is_masked):
    loss, gradient, weight, ops = step(kernel, is_masked)
    x = weight.requires_grad_()[None, None]
    with sdpa_kernel(SDPBackend.MATH):
        mask = square_mask(x) if is_masked else None
        expected = (
            F.scaled_dot_product_attention(x, x, x, mask, is_causal=not is_masked).sin().sum()
        )
    assert_close(loss, expected)
    assert_close(gradient, torch.autograd.grad(expected, weight)[0], rtol=1e-4, atol=1e-4)
    assert "reduce_scatter" in ops and "all_to_all" not in ops


@pytest.mark.parametrize(
    ("kernel", "is_masked"), [*((name, False) for name in KERNELS), ("efficient", True)]
)
def test_a_kernel_gives_the_whole_sequences_numbers(two_ranks, kernel, is_masked):
    two_ranks(check_kernel, kernel, is_masked)


def check_dropout(kernel):
    """Backward drops what forward did if the gradient gives the loss's slope."""
    loss, gradient, weight, _ = step(kernel, False, 0.5)
    above, below = (step(kernel, False, 0.5, 1 + sign * 1e-3)[0] for sign in (1, -1))
    assert not torch.isclose(loss, step(kernel, False)[0])
    assert_close((gradient * weight).sum(), (above - below) / 2e-3, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("kernel", ["flash", "efficient"])
def test_backward_repeats_each_calls_dropout(two_ranks, kernel):
    two_ranks(check_dropout, kernel)
