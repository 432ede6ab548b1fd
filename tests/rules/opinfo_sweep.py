"""Run PyTorch's OpInfo samples on global tensors, split on each axis and partial.

    python tests/rules/opinfo_sweep.py [--samples N] [name ...]

Values and gradients on two real ranks are compared with plain PyTorch's.
"""

import argparse
import collections
import contextlib
import functools
import itertools
import os
import random
import sys
import warnings
from pathlib import Path
from unittest import mock

import torch
from devices import device_type
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map_only

import braidflow as flow
from braidflow._tensor import inference
from braidflow._tensor.comm import groups
from braidflow._tensor.global_tensor import GlobalTensor, from_whole
from braidflow._tensor.layout.layout import B, Layout, P, Split
from braidflow._tensor.layout.signatures import rule_for
from braidflow.errors import BraidflowError

# From best to worst; an op gets the worst outcome of its cases.
OUTCOMES = ("not run", "rule", "fallback", "refused", "error", "wrong")
LARGEST_OPERAND = 5000


@functools.cache
def op_infos():
    from torch.testing._internal.common_methods_invocations import op_db

    return {info.full_name: info for info in op_db if _dtype(info)}


def op_names():
    return sorted(op_infos())


def _dtype(info):
    wanted = (torch.float64, torch.float32, torch.int64, torch.bool)
    return next((dtype for dtype in wanted if dtype in info.supported_dtypes(device_type())), None)


def sweep_op(name, samples):
    """Return the op's worst outcome, what it was, and the number of cases. Runs on every rank."""
    info, worst, count = op_infos()[name], ("not run", ""), 0
    with warnings.catch_warnings(action="ignore"):
        for operands in _samples(info, samples):
            try:
                expected = _results(info, operands, torch.clone)
            except Exception:
                continue  # Plain PyTorch cannot run it either, such as for want of a GPU.
            tensors = _tensors(operands)
            for sbp in (P, *map(Split, range(max(tensor.ndim for tensor in tensors)))):
                told = groups.gather_values(_outcome(info, operands, sbp, expected)).values()
                worst = max(worst, *map(tuple, told), key=lambda each: OUTCOMES.index(each[0]))
                count += 1
    return *worst, count


def _samples(info, count):
    dtype = _dtype(info)
    differentiable = info.supports_autograd and dtype in info.supported_backward_dtypes(
        device_type()
    )
    differentiable = differentiable and dtype.is_floating_point
    torch.manual_seed(0)
    found = []
    for sample in itertools.islice(info.sample_inputs(device_type(), dtype, differentiable), 60):
        operands = (sample.input, *sample.args), sample.kwargs
        tensors = _tensors(operands)
        if tensors and all(
            t.layout == torch.strided and t.numel() <= LARGEST_OPERAND for t in tensors
        ):
            found.append(operands)
    random.Random(0).shuffle(found)
    # Scalars and empty tensors are common among the samples, and say least about a split.
    rich = [operands for operands in found if _tensors(operands)[0].numel() > 1][
        : max(1, count - 1)
    ]
    return [*rich, *(each for each in found if not any(each is r for r in rich))][:count]


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _outcome(info, operands, sbp, expected):
    case = f"{[tuple(t.shape) for t in _tensors(operands)]} as {sbp}"
    try:
        with _observed() as ops:
            results = _results(info, operands, functools.partial(_spread, sbp))
        results = tree_map_only(GlobalTensor, GlobalTensor._whole, results)
    except Exception as error:
        outcome = "refused" if isinstance(error, BraidflowError) else "error"
        return outcome, f"{case}: {type(error).__name__}: {str(error)[:200]}"
    # A whole value comes back on the CPU.
    results, expected = tree_map_only(
        torch.Tensor, lambda t: t.as_subclass(torch.Tensor).cpu(), (results, expected)
    )
    if "empty" in info.name or any(_draws(call) for call in ops):
        results, expected = tree_map_only(torch.Tensor, torch.zeros_like, (results, expected))
    try:
        assert_close(results, expected, equal_nan=True)
    except AssertionError as error:
        return "wrong", f"{case}: {' '.join(str(error).split())[:300]}"
    without = sorted({str(call.op) for call in ops if rule_for(call.op) is None})
    return ("fallback", " ".join(without)) if without else ("rule", "")


def _draws(call):
    return call.is_random and call.get("training") is not False


def _results(info, operands, convert):
    """The op's results, and the gradients of their weighted sum."""
    args, kwargs = tree_map_only(
        torch.Tensor, lambda t: convert(t.detach()).requires_grad_(t.requires_grad), operands
    )
    results = [leaf for leaf in tree_leaves(info.op(*args, **kwargs)) if leaf is not None]
    leaves = [tensor for tensor in _tensors((args, kwargs)) if tensor.requires_grad]
    ends = [tensor for tensor in _tensors(results) if tensor.requires_grad]
    if not leaves or not ends:
        return results
    if info.name == "linalg.eig":  # The phase of an eigenvector has no gradient.
        ends = [end.abs() for end in ends]
    seeds = [convert(torch.arange(t.numel()).cos().view(t.shape).to(t.dtype)) for t in ends]
    grads = torch.autograd.grad(ends, leaves, seeds, allow_unused=True)
    return [*results, *(grad for grad in grads if grad is not None)]


def _spread(sbp, whole):
    if isinstance(sbp, Split) and sbp.dim >= whole.ndim:
        sbp = B
    tensor = from_whole(whole.clone(), Layout(flow.placement.all(device_type()), [sbp]))
    if sbp == P and whole.dtype != torch.bool:
        # 2x - x is exact, so that ties stay ties.
        turns = torch.arange(whole.numel()).view(whole.shape) + flow.env.get_rank()
        term = torch.where(turns % 2 == 0, 2 * whole, -whole)
        tensor._local.copy_(
            torch.where(term.isfinite() & (2 * whole).isfinite(), term, tensor._local)
        )
    return tensor


@contextlib.contextmanager
def _observed():
    """Collect the ATen calls that reach the rules, after any decomposition."""
    calls, infer = [], inference.infer

    def watched(*args):
        try:
            result = infer(*args)
        except inference.NeedsValues as unknown:
            calls.append(unknown.call)
            raise
        calls.append(result[0])
        return result

    with mock.patch.object(inference, "infer", watched):
        yield calls


def main():
    sys.path.append(str(Path(__file__).parents[1] / "support"))
    import opinfo_sweep  # The ranks import functions by their module's name.
    import rank_pool

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--samples", type=int, default=3, help="samples for each op")
    parser.add_argument("names", nargs="*", help="OpInfo names; by default all")
    options = parser.parse_args()
    rank_pool.SECONDS_PER_CALL = 60
    os.environ["PYTHONHASHSEED"] = "0"  # The samples of `meshgrid` come in the order of a set.
    counts, cases = collections.Counter(), 0
    with contextlib.closing(rank_pool.RankPool(2)) as ranks:
        for name in options.names or ranks(opinfo_sweep.op_names)[0]:
            try:
                outcome, detail, count = ranks(opinfo_sweep.sweep_op, name, options.samples)[0]
            except (AssertionError, EOFError) as error:
                outcome, detail, count = "error", f"the ranks stopped: {str(error)[-300:]!r}", 0
            counts[outcome] += 1
            cases += count
            print(f"{outcome:9} {name} {detail}", flush=True)
    print(f"{cases} cases:", ", ".join(f"{counts[outcome]} {outcome}" for outcome in OUTCOMES))
    return bool(counts["wrong"])


if __name__ == "__main__":
    sys.exit(main())
