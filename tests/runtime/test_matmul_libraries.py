"""No CPU, setting or operand lets a matrix library end the process."""

import itertools
import os
import random
import subprocess
import sys
from contextlib import nullcontext

import fused_tier
import pytest
import torch
from torch.testing import assert_close
from training import assert_trains_like_pytorch, at_any_size

from braidflow._base import torch_internals
from braidflow._compiler.runtime import matmul
from braidflow.errors import ArgumentError

PROGRAM = """
import os
import torch
import torch.nn.functional as F
import braidflow as flow
from braidflow._compiler.runtime import matmul

def function(x, weight, images, filters):
    heads = F.linear(x, weight).view(1, 128, 4, 64).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads), F.conv2d(images, filters)

torch.manual_seed(0)
shapes = (128, 256), (256, 256), (2, 128, 16, 16), (128, 128, 1, 1)
operands = [torch.randn(shape) / 8 for shape in shapes]
matmul._is_amd = lambda: True
for name in ("auto", "onednn", "openblas"):
    os.environ["BRAIDFLOW_MATMUL"] = name
    try:
        print(name, matmul.library() is matmul.ONEDNN)
    except flow.errors.ArgumentError:
        continue
    results = flow.nn.Graph.trace(function)(*operands)
    for result, expected in zip(results, function(*operands), strict=True):
        torch.testing.assert_close(result.as_subclass(torch.Tensor), expected)
"""


@pytest.mark.parametrize(
    "caps",
    [
        {"ONEDNN_MAX_CPU_ISA": "AVX2"},
        {"ONEDNN_MAX_CPU_ISA": "SSE41", "ATEN_CPU_CAPABILITY": "default"},
    ],
    ids=lambda caps: "+".join(caps.values()),
)
def test_every_library_runs_with_the_instruction_set_capped(caps):
    command = [sys.executable, "-c", PROGRAM]
    done = subprocess.run(command, env=os.environ | caps, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "auto False" in done.stdout
    assert ("onednn True" in done.stdout) == torch.backends.mkldnn.is_available()


def chosen(monkeypatch, name):
    monkeypatch.setenv("BRAIDFLOW_MATMUL", name)
    try:
        return matmul.library()
    except ArgumentError as error:
        pytest.skip(str(error))


@pytest.mark.parametrize("name", ["onednn", "openblas"])
def test_operands_that_a_library_cannot_take_go_to_aten(monkeypatch, name):
    library, a, b = chosen(monkeypatch, name), torch.randn(3, 4), torch.randn(4, 5)
    monkeypatch.setattr(torch_internals, "onednn_product", lambda: lambda *_: pytest.fail("called"))
    assert_close(library.mm(a.double(), b.double()), a.double() @ b.double())
    assert_close(library.mm(a[:, :0], b[:0]), torch.zeros(3, 5))
    assert_close(library.into(torch.empty(5, 3).t(), a, b), a @ b)
    for bad in (b[1:], b.double(), b[None]):
        with pytest.raises(RuntimeError):
            library.into(torch.empty(3, 5), a, bad)


@pytest.mark.parametrize("free", list(itertools.product([False, True], repeat=3)))
def test_padding_any_sizes_leaves_the_product(monkeypatch, free):
    chosen(monkeypatch, "onednn")
    library, a, b = matmul._padded_onednn(free), torch.randn(19, 5), torch.randn(5, 33)
    bias = torch.randn(33)
    for left, right in itertools.product((a, a.t().contiguous().t()), (b, b.t().contiguous().t())):
        assert_close(library.mm(left, right), a @ b, check_stride=True)
        assert_close(library.addmm(bias, left, right), a @ b + bias, check_stride=True)
        assert_close(library.into(torch.full((19, 33), torch.nan), left, right, 2), 2 * a @ b)
        assert_close(library.into(torch.ones(19, 33), left, right, 2, 1), 2 * a @ b + 1)


def test_a_padded_size_is_one_of_few_and_at_most_an_eighth_larger():
    padded = {size: matmul.ONEDNN.usual_size(size) for size in range(128, 4097)}
    assert all(size <= usual <= size * 9 / 8 for size, usual in padded.items())
    assert all(padded[usual] == usual for usual in padded.values())
    assert len(set(padded.values())) == 5 * 8 + 1


@pytest.mark.parametrize("beta", [0, 1])
def test_onednn_takes_batches_without_the_direct_call(monkeypatch, beta):
    library, a, b = chosen(monkeypatch, "onednn"), torch.randn(2, 4, 3).mT, torch.randn(2, 4, 5)
    monkeypatch.setattr(torch_internals, "onednn_product", lambda: None)
    out = torch.full((2, 3, 5), 3.0 if beta else torch.nan)
    assert_close(library.into(out, a, b, 0.5, beta), a @ b / 2 + 3 * beta)


@pytest.mark.parametrize(
    ("capability", "is_direct", "expected"),
    [("AVX512", True, True), ("AVX512", False, False), ("AVX2", True, False)],
)
def test_onednn_is_chosen_only_where_it_is_fast(monkeypatch, capability, is_direct, expected):
    monkeypatch.setattr(matmul, "_is_amd", lambda: True)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    monkeypatch.setattr(torch_internals, "onednn_product", lambda: print if is_direct else None)
    assert (chosen(monkeypatch, "auto") is matmul.ONEDNN) == expected


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("seed", range(6))
def test_half_precision_is_multiplied_in_float32_and_rounded_once(monkeypatch, dtype, seed):
    """Small integers have exact sums in float32, which half precision cannot hold on the way."""
    monkeypatch.setattr(torch_internals, "has_half_matmul", lambda dtype: False)
    monkeypatch.setattr(matmul, "_WIDENED_ELEMENTS", 0)
    pick, library = random.Random(seed).choice, matmul.library_with((False,) * 3, dtype)
    rows, inner, columns = pick([0, 1, 5]), pick([0, 70, 300]), pick([3, 600])
    torch.manual_seed(seed)
    a, b, bias = (torch.randint(-9, 10, s) for s in [(rows, inner), (columns, inner), (columns,)])
    left, right = a.to(dtype), pick([b.t(), b.t().contiguous()]).to(dtype)
    assert library is not matmul.ATEN
    assert library.mm(left, right).equal((a @ b.t()).to(dtype))
    assert library.bmm(left[None], right[None])[0].equal((a @ b.t()).to(dtype))
    assert_close(library.addmm(bias.to(dtype), left, right), (a @ b.t() + bias).to(dtype))


@pytest.mark.parametrize("fused", [False, True])
def test_a_step_makes_no_half_precision_matmul_that_the_cpu_lacks(monkeypatch, fused):
    monkeypatch.setattr(torch_internals, "has_half_matmul", lambda dtype: False)

    def loss_of(model, x, labels):
        with torch.autocast("cpu", torch.bfloat16):
            hidden = model[0](x)
            logits = model[1](hidden @ hidden.mT @ hidden / 64)
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels)

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Linear(32, 50))
    batch = torch.randn(2, 32, 32), torch.randint(50, (64,))
    with at_any_size(32), fused_tier.everywhere("interpreted") if fused else nullcontext():
        graph = assert_trains_like_pytorch(model, loss_of, [batch] * 2, rtol=0, atol=1e-2)
        with torch.profiler.profile(record_shapes=True) as profile:
            graph(*batch)
    products = [each for each in profile.events() if each.name.rstrip("_").endswith("mm")]
    assert products and not any("BFloat16" in str(each.input_dtypes) for each in products)
