"""`flow.sbp.register_rule`."""

import pytest
import torch
from devices import on_every_device
from rule_checks import check, laid_out, randn
from simulated_calls import calls_of, check_signatures
from training import B, P, S

import braidflow as flow
from braidflow.errors import ArgumentError, LayoutError

pytestmark = on_every_device


def product_op(name):
    @torch.library.custom_op(f"rules_test::{name}", mutates_args=())
    def op(a: torch.Tensor, b: torch.Tensor, scale: torch.Tensor | None = None) -> torch.Tensor:
        return a @ b if scale is None else a @ b * scale

    op.register_fake(lambda a, b, scale=None: a @ b)
    op.register_autograd(
        lambda ctx, g: (op(g, ctx.saved_tensors[1].t()), op(ctx.saved_tensors[0].t(), g), None),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[:2]),
    )
    return op


product, unruled = product_op("product"), product_op("unruled")


@torch.library.custom_op("rules_test::doubles", mutates_args=["x"])
def doubles(x: torch.Tensor) -> None:
    x.mul_(2)


@torch.library.custom_op("rules_test::joins", mutates_args=())
def joins(xs: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat(xs)


def use_rule(mode):
    torch.manual_seed(0)
    op, operands = product_op(f"late_{mode}"), [randn(4, 5), randn(5, 2)]
    results, sent = check(op, operands, [S(0), B], mode)
    assert results[0].sbp == (B,) and sent
    flow.sbp.register_rule(op, "m k, k n, n -> m n", linear=["a", "b"])
    results, sent = check(op, operands, [S(0), B], mode)
    assert [t.sbp[0] for t in results[:2]] == [S(0), S(0)]
    assert sent in ([], [("all_reduce", 5 * 2)])  # Only the gradient of `b` is ever summed.
    assert op(laid_out(operands[0], S(1)), laid_out(operands[1], S(0))).sbp == (P,)


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_a_rule_replaces_the_fallback_even_after_a_first_call(three_ranks, mode):
    three_ranks(use_rule, mode)


@pytest.mark.parametrize(
    ("annotation", "linear", "splits"),
    [
        ("... k, k n, n -> ... n", ["a", "b", "scale"], 4),
        ("... _, _ n, n -> ... n", [], 3),
    ],
)
def test_signatures_follow_from_the_annotation(annotation, linear, splits):
    flow.sbp.register_rule(product, annotation, linear=linear)
    for scale in (randn(7), randn(1)):
        ((call, tensors),) = calls_of(product, [randn(5, 7, 5), randn(5, 7), scale]).items()
        assert len(check_signatures(call, tensors)) == splits + len(linear)


@pytest.mark.parametrize(
    ("op", "annotation", "linear", "message"),
    [
        (unruled, "m k, k n, n", [], "needs one '->'"),
        (unruled, "m k -> m n", [], r"1 input\(s\), for the tensors \['a', 'b', 'scale'\]"),
        (unruled, "m k, k n, n -> m n, n", [], "the op returns 1"),
        (unruled, "m k, k n, n -> m z", [], "'z' is in no input"),
        (unruled, "m m, k n, n -> m n", [], "'m' is repeated"),
        (unruled, "(m k), k n, n -> m n", [], "is not a name"),
        (unruled, "m k, k n, n -> m n", ["x"], "the tensor arguments are"),
        (unruled, "m k, k n, n -> m n", [0], "the tensor arguments are"),
        (unruled, "m k, k n, n -> m n", True, "list of argument names"),
        (doubles, "n -> n", [], "changes or aliases"),
        (joins, "n -> n", [], "list of tensors"),
        (torch.ops.aten.mm.default, "m k, k n -> m n", [], "PyTorch's own"),
    ],
)
def test_bad_annotations_are_refused(op, annotation, linear, message):
    with pytest.raises(ArgumentError, match=message):
        flow.sbp.register_rule(op, annotation, linear=linear)


def test_a_plain_function_is_refused():
    with pytest.raises(TypeError, match="custom_op"):
        flow.sbp.register_rule(torch.mm, "m k, k n -> m n")


@pytest.mark.parametrize(
    ("annotation", "message"),
    [("b m k, k n, n -> m n", "does not fit"), ("m k, n k, n -> m n", "k is both 3 and 4")],
)
def test_an_annotation_that_does_not_fit_the_call_is_named(annotation, message):
    flow.sbp.register_rule(product, annotation)
    with pytest.raises(LayoutError, match=message):
        product(laid_out(randn(2, 3), B), laid_out(randn(3, 4), B))
