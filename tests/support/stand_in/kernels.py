"""The kernels that only CUDA has, with the demands that they make on their operands."""

import math

import torch

_kept = []


def _attend(q, k, v, bias, p, causal, scale, seed):
    """Dropout depends on the seed alone, so backward is right only if it gets the same one."""
    q, k, v = (x.to("cpu", non_blocking=True).float() for x in (q, k, v))
    k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
    scale = q.size(-1) ** -0.5 if scale is None else scale
    scores = q @ k.mT * scale + (0 if bias is None else bias.to("cpu", non_blocking=True).float())
    if causal:
        scores = scores.masked_fill(scores.new_ones(scores.shape[-2:]).triu(1).bool(), -math.inf)
    kept = 1
    if p:
        draw = torch.Generator("cpu").manual_seed(
            int(seed.to("cpu", non_blocking=True).view(torch.int64).flatten()[0])
        )
        kept = (torch.rand(scores.shape, generator=draw, device="cpu") >= p) / (1 - p)
    return q, k, v, scores, kept, scale


def _like(shapes, values, device):
    made = torch.empty_strided(shapes.shape, shapes.stride(), dtype=shapes.dtype, device=device)
    return made.copy_(values, non_blocking=True) if torch.is_tensor(values) else made.zero_()


def register():
    registry = torch.library.Library("aten", "IMPL")
    _kept.append(registry)
    for kind in ("flash", "efficient", "cudnn"):
        for suffix, run in (("", _forward), ("_backward", _backward)):
            op = getattr(torch.ops.aten, f"_scaled_dot_product_{kind}_attention{suffix}").default
            registry.impl(op, _kernel(op, run), "CUDA")
    registry.impl("_thnn_fused_lstm_cell", _lstm, "CUDA")
    registry.impl("_thnn_fused_lstm_cell_backward_impl", _lstm_backward, "CUDA")
    registry.impl("_thnn_fused_gru_cell", _gru, "CUDA")
    registry.impl("_thnn_fused_gru_cell_backward", _gru_backward, "CUDA")
    registry.impl("_fused_sgd_", _fused_sgd, "CUDA")
    registry.impl("histc", _histc, "CUDA")
    for library in ("cudnn", "miopen"):
        if hasattr(torch.ops.aten, question := f"_use_{library}_ctc_loss"):
            for overload in (question, f"{question}.Tensor"):
                registry.impl(overload, lambda *_: False, "CUDA")


def _widened(x):
    return x.to("cpu", torch.promote_types(x.dtype, torch.float32), non_blocking=True)


def _fused_sgd(params, grads, buffers, **options):
    """CUDA's takes half precision, which the CPU's gets wrong."""
    lists = params, grads, buffers
    wide = [[_widened(x) for x in each] for each in lists]
    torch._fused_sgd_(*wide, **options)
    for tensor, value in zip((*params, *buffers), (*wide[0], *wide[2]), strict=True):
        tensor.copy_(value, non_blocking=True)


def _histc(x, bins=100, min=0, max=0):
    """CUDA's takes integers, and counts in their dtype."""
    counts = torch.histc(x.to("cpu", torch.float64, non_blocking=True), bins, min, max)
    return counts.to(x.device, x.dtype, non_blocking=True)


def _lstm(a, b, cell, bias_a=None, bias_b=None):
    i, f, g, o = (a + b + (0 if bias_a is None else bias_a + bias_b)).chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    cell = f * cell + i * g
    return o * cell.tanh(), cell, torch.cat([i, f, g, o], 1)


def _lstm_backward(by_hidden, by_cell, before, after, gates, has_bias):
    (i, f, g, o), t = gates.chunk(4, 1), after.tanh()
    h = 0 if by_hidden is None else by_hidden
    c = h * o * (1 - t * t) + (0 if by_cell is None else by_cell)
    parts = c * g * i * (1 - i), c * before * f * (1 - f), c * i * (1 - g * g), h * t * o * (1 - o)
    return (grads := torch.cat(parts, 1)), c * f, grads.sum(0) if has_bias else None


def _gru(a, b, hidden, bias_a=None, bias_b=None):
    a, b = (a, b) if bias_a is None else (a + bias_a, b + bias_b)
    (ar, az, an), (br, bz, bn) = a.chunk(3, 1), b.chunk(3, 1)
    r, z = (ar + br).sigmoid(), (az + bz).sigmoid()
    n = (an + r * bn).tanh()
    return n + z * (hidden - n), torch.cat([r, z, n, hidden, bn], 1)


def _gru_backward(grad, saved, has_bias):
    r, z, n, hidden, bn = saved.chunk(5, 1)
    by_z, by_n = grad * (hidden - n) * z * (1 - z), grad * (1 - z) * (1 - n * n)
    by_r = by_n * bn * r * (1 - r)
    a, b = torch.cat([by_r, by_z, by_n], 1), torch.cat([by_r, by_z, by_n * r], 1)
    return a, b, grad * z, *((a.sum(0), b.sum(0)) if has_bias else (None, None))


def _kernel(op, run):
    def kernel(*args, **kwargs):
        with torch._C.DisableTorchFunction(), torch._C._DisableAutocast(), torch.no_grad():
            named = {a.name: a.default_value for a in op._schema.arguments}
            named |= dict(zip(named, args, strict=False)) | kwargs
            meta = lambda x: torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")  # noqa: E731
            shapes = op(*(meta(a) if isinstance(a, torch.Tensor) else a for a in args), **kwargs)
            bias, q = named.get("attn_bias"), named["query"]
            assert all(named[n].stride(-1) == 1 for n in ("query", "key", "value")), "last stride"
            if bias is not None and "efficient" in op.name():  # As attention.cu checks.
                assert bias.shape[:2] == q.shape[:2], "attn_bias: wrong shape"
                step = 16 // bias.itemsize
                aligned = all(
                    s % step == 0 or n == 1
                    for s, n in zip(bias.stride()[:3], bias.shape[:3], strict=True)
                )
                assert aligned and bias.stride(3) == 1, (
                    f"attn_bias is not correctly aligned {bias.stride()}"
                )
            operands = q, named["key"], named["value"], bias, named["dropout_p"], named["is_causal"]
            return run(named, shapes, (*operands, named["scale"]))

    return kernel


def _forward(named, shapes, operands):
    device = named["query"].device
    seed = (
        torch.randint(2**62, (), device=device).to("cpu", non_blocking=True)
        if named["dropout_p"]
        else 0
    )
    results = [
        _like(s, seed * (not s.is_floating_point()), device) if isinstance(s, torch.Tensor) else s
        for s in shapes
    ]
    _, _, v, scores, kept, _ = _attend(*operands, torch.as_tensor(seed, device="cpu"))
    results[0].copy_((scores.softmax(-1).nan_to_num() * kept) @ v, non_blocking=True)
    if results[1].numel():  # The log-sums may be padded, or not asked for.
        log_sums = results[1].fill_(math.inf).flatten(2)[:, :, : scores.size(2)]
        log_sums.copy_(scores.logsumexp(-1), non_blocking=True)
    return tuple(results)


def _backward(named, shapes, operands):
    """Like the real kernels, it trusts the result and the log-sums that it is given."""
    q, k, v, scores, kept, scale = _attend(*operands, named["philox_seed"])
    given = named.get("grad_out", named.get("grad_out_")), named["out"], named["logsumexp"]
    grad, out, log_sums = (x.to("cpu", non_blocking=True).float() for x in given)
    weights = (scores - log_sums.flatten(2)[:, :, : scores.size(2), None]).exp().nan_to_num()
    by_score = weights * (grad @ v.mT * kept - (grad * out).sum(-1, keepdim=True))
    shared = lambda x: x.unflatten(1, (named["key"].size(1), -1)).sum(2)  # noqa: E731
    grads = (
        by_score @ k * scale,
        shared(by_score.mT @ q * scale),
        shared((weights * kept).mT @ grad),
        by_score,
    )
    device = named["query"].device
    return tuple(
        s if s is None else _like(s, g, device) for s, g in zip(shapes, grads, strict=False)
    )
