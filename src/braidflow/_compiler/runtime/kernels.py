"""The kernels that the rewrites of a plan put in place of ATen's ops."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from braidflow._base import torch_internals
from braidflow._compiler.runtime.matmul import ONEDNN, Library
from braidflow._tensor.layout.calls import TensorSpec
from braidflow._tensor.layout.rules.layers import NO_REDUCTION

aten = torch.ops.aten

MOST_SCORES = 1 << 18
"""How many attention scores are held at a time, so that they stay in the core's cache."""
_CACHED_LOGITS, _WIDENED_LOGITS = 1 << 17, 1 << 27
"""How many logits a softmax takes at a time: for each core, and on a GPU."""

_nll_loss = aten.nll_loss_forward.default
_packed = WeakTensorKeyDictionary()


def projected_loss(
    library: Library,
    most_rows: int,
    wanted: Sequence[str],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    ignored: int,
) -> list[Tensor]:
    """Take the cross entropy of `x @ weight + bias`, with the logits of a few rows at a time.

    Returns the summed loss, the number of labels, and the sum's gradient for each name in
    `wanted`: "x", "weight", "weight.T" or "bias". The CPU leaves out the rows that have no label,
    which a GPU could find only by stopping the host. For bfloat16 operands, the results and the
    softmax are float32.
    """
    if x.is_cpu:
        (live,) = (target != ignored).nonzero(as_tuple=True)
        chunks, rows = _even_chunks(len(live), most_rows)
        rows = library.usual_size(rows)
    if not x.is_cpu or (chunks * rows >= len(x) > 0 and not library.has_free_sizes):
        _, rows = _even_chunks(len(x), most_rows)
        return _loss_in_chunks(library, rows, wanted, x, weight, bias, target, ignored)
    spare = chunks * rows - len(live)
    part = torch.constant_pad_nd(x.index_select(0, live), (0, 0, 0, spare))
    labels = torch.constant_pad_nd(target.index_select(0, live).long(), (0, spare), ignored)
    results = _loss_in_chunks(library, rows, wanted, part, weight, bias, labels, ignored)
    if "x" in wanted:
        at = 2 + wanted.index("x")
        results[at] = results[at].new_zeros(x.shape).index_copy_(0, live, results[at][: len(live)])
    return results


def _even_chunks(count: int, most_rows: int) -> tuple[int, int]:
    """Return how many chunks some rows take, and the rows of each. Both are at least 1."""
    chunks = max(1, -(-count // most_rows))
    return chunks, max(1, -(-count // chunks))


def _loss_in_chunks(
    library: Library,
    rows: int,
    wanted: Sequence[str],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    target: Tensor,
    ignored: int,
) -> list[Tensor]:
    width, classes = weight.shape
    shapes = {"x": x.shape, "weight": (width, classes), "weight.T": (classes, width)}
    wide = torch.promote_types(x.dtype, torch.float32)
    grads = {name: x.new_empty(shapes.get(name, (classes,)), dtype=wide) for name in wanted}
    memory, sums = x.new_empty((rows, classes)), []

    def into(out: Tensor, a: Tensor, b: Tensor, beta: int = 0) -> Tensor:
        if x.dtype == wide:
            return library.into(out, a, b, beta=beta)
        return out.add_(library.mm(a, b)) if beta else out.copy_(library.mm(a, b))

    for start in range(0, len(x), rows):
        part, labels = x[start : start + rows], target[start : start + rows]
        logits = memory[: len(part)] if bias is None else memory[: len(part)].copy_(bias)
        library.into(logits, part, weight, beta=int(bias is not None))
        counted, beta = (labels != ignored).unsqueeze(1), int(start > 0)
        losses = torch.where(counted, _softmax_and_losses(logits, labels, ignored, wide), 0)
        sums.append(losses.sum())
        if not grads:
            continue
        # A label's probability less 1 is taken from its loss, which is not rounded to bfloat16.
        places = torch.arange(len(part), device=x.device), (labels * counted[:, 0]).long()
        errors = logits.index_put_(places, losses[:, 0].neg().expm1_().to(x.dtype))
        # Rows without a label are masked in the small operands, which saves a pass over the logits.
        if "x" in grads:
            into(grads["x"][start : start + rows], errors, weight.t()).mul_(counted)
        if "weight" in grads:
            into(grads["weight"], (part * counted).t(), errors, beta)
        if "weight.T" in grads:
            into(grads["weight.T"], errors.t(), part * counted, beta)
        if "bias" in grads:
            into(grads["bias"][None], counted.t().to(x.dtype), errors, beta)
    return [torch.stack(sums).sum(), (target != ignored).sum().to(wide), *grads.values()]


def logits_gradient(log_probs: Tensor, target: Tensor, ignored: int, scale: Tensor) -> Tensor:
    """Return the gradient of `scale` times the summed loss, in the memory of `log_probs`."""
    counted = (target != ignored).unsqueeze(1)
    columns = torch.where(counted, target.unsqueeze(1), 0).long()  # Forward has checked them.
    errors = log_probs.exp_().scatter_add_(1, columns, -counted.to(log_probs.dtype))
    return errors.mul_(torch.where(counted, scale, 0))


def per_label(grad: Tensor, labels: Tensor) -> Tensor:
    """Divide by the number of labels. With none the loss is NaN, but PyTorch's gradient is zero."""
    return grad / labels.clamp(min=1)


def _softmax_and_losses(logits: Tensor, labels: Tensor, ignored: int, wide: torch.dtype) -> Tensor:
    """Turn logits into their softmax in place, and return a column of losses, with one `exp` pass.

    The label's probability may underflow but the largest cannot, so the loss is taken from that.
    """
    negated = _nll_loss(logits, labels, None, NO_REDUCTION, ignored)[0]
    most = _CACHED_LOGITS * torch.get_num_threads() if logits.is_cpu else _WIDENED_LOGITS
    largest, likeliest = [], []
    for block in logits.split(max(1, most // logits.shape[1])):
        scores = block.to(wide)
        largest.append(scores.amax(1))
        likeliest.append(torch.softmax(scores, 1, out=scores).amax(1))
        if scores is not block:
            block.copy_(scores)
    return (torch.cat(largest) + negated - torch.cat(likeliest).log()).unsqueeze(1)


def matmul_attention(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> Tensor:
    result = q.new_empty((*q.shape[:-1], v.shape[-1]))
    for probs, _, _, values, out in _heads(causal, scale, q, k, v, result):
        ONEDNN.into(out, probs, values)
    return result


def matmul_attention_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float
) -> list[Tensor]:
    grads = [each.new_empty(each.shape) for each in (q, k, v)]
    for probs, queries, keys, values, given, *out in _heads(causal, scale, q, k, v, grad, *grads):
        ONEDNN.into(out[2], probs.mT, given)
        errors = ONEDNN.mm(given, values.mT)
        aten._softmax_backward_data.out(errors, probs, -1, q.dtype, grad_input=errors)
        ONEDNN.into(out[0], errors, keys, scale)
        ONEDNN.into(out[1], errors.mT, queries, scale)
    return grads


def _heads(causal: bool, scale: float, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Yield the softmax of a few heads at a time, with those heads of q, k and the rest."""
    rows, columns = tensors[0].shape[2], tensors[1].shape[2]
    future = tensors[0].new_full((rows, columns), -math.inf).triu_(1) if causal else None
    count = MOST_SCORES // (rows * columns)
    parts = [tensor.contiguous().flatten(0, 1).split(count) for tensor in tensors]
    for queries, keys, *others in zip(*parts, strict=True):
        scores = queries.new_empty((len(queries), rows, columns))
        ONEDNN.into(scores, queries, keys.mT, scale)
        if future is not None:
            scores += future
        yield torch.softmax(scores, -1, out=scores), queries, keys, *others


def pointwise_conv(x: Tensor, weight: Tensor, bias: Tensor | None, *_geometry: object) -> Tensor:
    """A 1x1 convolution as one matmul for each image, which reorders neither images nor weights."""
    result = x.new_empty((len(x), len(weight), *x.shape[2:]))
    matrix = weight.flatten(1)
    for image, out in zip(x.flatten(2), result.flatten(2), strict=True):
        ONEDNN.into(out, matrix, image)
        if bias is not None:
            out.add_(bias.unsqueeze(1))
    return result


def pointwise_conv_backward(
    grad: Tensor, x: Tensor, weight: Tensor, *rest: Sequence[bool]
) -> list[Tensor | None]:
    """Return those gradients of `x`, the weight and the bias that the last argument asks for."""
    grads, (wants_x, wants_weight, wants_bias) = grad.flatten(2), rest[-1]
    of_x = pointwise_conv(grad, weight.transpose(0, 1), None) if wants_x else None
    of_weight = weight.new_empty(weight.shape) if wants_weight else None
    if of_weight is not None:
        for number, (given, image) in enumerate(zip(grads, x.flatten(2), strict=True)):
            ONEDNN.into(of_weight.flatten(1), given, image.t(), beta=int(number > 0))
    return [of_x, of_weight, grads.sum((0, 2)) if wants_bias else None]


def embedding_gradient(
    out: Tensor, grad: Tensor, indices: Tensor, padding: int, alpha: float = 1, beta: int = 0
) -> Tensor:
    """Write `alpha` times an embedding's gradient to `out`, or with a `beta` of 1 add it."""
    indices, rows = indices.reshape(-1), grad.reshape(-1, out.shape[1]) * alpha
    rows.masked_fill_((indices == padding).unsqueeze(1), 0)
    return (out if beta else out.zero_()).index_add_(0, indices, rows)


def add_to_total(
    write: Callable[..., Tensor],
    spec: TensorSpec,
    weight: float,
    total: Tensor | None,
    start: Tensor | None,
    *operands: object,
) -> Tensor:
    """Do as `Builtin.ACCUMULATE`, for a term that `write` computes straight onto the total."""
    if total is None and start is not None:
        total = start.contiguous()
    if total is None:
        total = torch.empty(spec.shape, dtype=spec.dtype, device=spec.device)
        return write(total, *operands, weight, 0)
    return write(total, *operands, weight, 1)


def added_to(earlier: Tensor | None, term: Tensor) -> Tensor:
    return term if earlier is None else earlier.add_(term)


def packed_weight(weight: Tensor, is_linear: bool) -> Tensor:
    """Return a weight in oneDNN's blocks. The plans for all batch sizes share this one copy.

    A linear layer's weight is stored as (out, in), and any other as (in, out).
    """
    forms = _packed.setdefault(weight, {})
    if is_linear not in forms:
        matrix = weight if is_linear else weight.t()
        forms[is_linear] = torch_internals.onednn_packed(matrix.detach())
    return forms[is_linear]
