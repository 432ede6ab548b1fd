"""Every signature of every rule gives the unsplit op's result, on simulated ranks."""

import functools

import pytest
import torch
from devices import on_every_device, stand_in_lacks
from rule_samples import SAMPLES
from simulated_calls import all_signatures, calls_of, check_signatures

from braidflow._tensor.layout import signatures
from braidflow._tensor.layout.signatures import Dims, axes

# These have no CPU kernel. Each shares its rule with the op named beside it.
GPU_ONLY = {
    f"{name}{suffix}": f"{twin}{suffix}"
    for suffix in ("", "_backward")
    for name, twin in [
        ("_fused_rms_norm", "native_layer_norm"),
        *(
            (f"_scaled_dot_product_{kind}_attention", "_scaled_dot_product_flash_attention_for_cpu")
            for kind in ("flash", "efficient", "cudnn")
        ),
    ]
}


@functools.cache
def sampled_calls(name, device):
    function, shapes = SAMPLES[name]
    torch.manual_seed(0)
    return calls_of(
        function, [torch.randn(s, dtype=torch.float64).requires_grad_() for s in shapes]
    )


def as_case(name):
    differs = name.startswith(("logsigmoid", "batch_norm_eval"))
    gap = stand_in_lacks("the shapes that CUDA's kernel gives its results for backward")
    return pytest.param(name, marks=[gap] * differs)


@on_every_device
@pytest.mark.parametrize("name", list(map(as_case, SAMPLES)))
def test_signatures_match_the_unsplit_op(name, device):
    assert sampled_calls(name, device)
    for call, tensors in sampled_calls(name, device).items():
        check_signatures(call, tensors)


def test_every_rule_has_a_sample():
    calls = [call for name in SAMPLES for call in sampled_calls(name, "cpu")]
    reached = {signatures.rule_name(call.op) for call in calls if all_signatures(call)}
    built_in = {name for name in signatures.rule_names() if "::" not in name}
    assert sorted(built_in - reached - set(GPU_ONLY)) == []
    for name, twin in GPU_ONLY.items():
        assert signatures._RULES[name] == signatures._RULES[twin]


@pytest.mark.parametrize(
    ("name", "function", "wrong"),
    [
        ("abs", torch.abs, Dims([axes(2)], [axes(2)], linear=[[0]])),
        ("cumsum", lambda x: x.cumsum(0), Dims([axes(2)], [axes(2)])),
        ("mean", lambda x: x.mean(0), Dims([axes(2)], [[1]])),
    ],
)
def test_a_wrong_rule_is_caught(monkeypatch, name, function, wrong):
    monkeypatch.setitem(signatures._RULES, name, signatures.Rule(lambda call: wrong, None))
    ((call, tensors),) = calls_of(function, [torch.randn(5, 3)]).items()
    with pytest.raises(AssertionError, match="not close"):
        check_signatures(call, tensors)
