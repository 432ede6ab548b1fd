"""Small programs whose ATen calls, forward and backward, reach every rule.

A sample is a function and the shapes of its random operands.
"""

import torch
import torch.nn.functional as F

aten = torch.ops.aten
SAMPLES = {}


def sample(name, function, *shapes):
    assert name not in SAMPLES
    SAMPLES[name] = function, shapes


def ints(high, *shape):
    return torch.randint(high, shape)


def each(names, call, *shapes):
    for name in names.split():
        op = getattr(F, name, None) or getattr(torch, name, None) or getattr(aten, name)
        sample(f"{name}{len(SAMPLES)}", lambda *xs, op=op: call(op, *xs), *shapes)


def applied(op, *xs):
    return op(*xs)


# Pointwise, and tensors like others
each(
    """neg abs clone detach alias gelu elu celu hardtanh hardsigmoid
    hardswish hardshrink softshrink leaky_relu softplus mish relu silu logsigmoid
    empty_like zeros_like ones_like rand_like randn_like""",
    applied,
    (3, 4),
)
each("add sub rsub mul div eq ne lt le gt ge complex polar", applied, (3, 4), (1, 4))
each("lift_fresh lift_fresh_copy", lambda op, x: op(x.detach()), (3, 2))
sample("copy", lambda x, y: aten.copy(x.detach(), y.detach()), (3, 4), (4,))
each("add sub rsub mul div", lambda op, x: op(x, 10), (3,))
sample("floor_divide", lambda x, y: x.detach() // y.detach(), (3, 2), (2,))
sample("rounded_div", lambda x, y: torch.div(x, y, rounding_mode="floor"), (3,), (3,))
sample(
    "casts",
    lambda x: (x.long(), x.detach().round().float().double(), x.bool(), x.long().double()),
    (3, 2),
)
sample("booleans", lambda x, y: ((x > 0) + (y > 0), (x > 0) * (y > 0), (x > 0).sum()), (5,), (5,))
sample("where", lambda x, y: torch.where(x > 0, x, y), (3, 4), (4,))
sample("masked_fill", lambda x: [x.masked_fill(x[0] > 0, v) for v in (0, 2)], (3, 4))
sample("fill", lambda x, v: (x.clone().fill_(v), x.clone().fill_(2), x.clone().zero_()), (3, 2), ())
sample("in_place", lambda x, y: x.clone().add_(y).mul_(y).copy_(y), (3, 2), (2,))
sample("threshold", lambda x: F.threshold(x, 0.1, 3.0), (3, 2))
sample("prelu", F.prelu, (2, 3, 2), (3,))
sample("dropout", lambda x: torch.native_dropout(x, 0.5, True)[0], (3, 2))
sample("bernoulli", lambda x: (x.sigmoid().bernoulli(), x.detach().bernoulli(0.5)), (3, 2))
sample("full_like", lambda x: torch.full_like(x, 3), (3, 2))
sample("randint_like", lambda x: (torch.randint_like(x, 5), torch.randint_like(x, 2, 5)), (3, 2))
each(
    "bernoulli_ uniform_ normal_ random_ exponential_ cauchy_ log_normal_ normal_functional",
    lambda op, x: getattr(aten, op.__name__)(x.detach()),
    (3, 2),
)
sample("geometric", lambda x: x.detach().geometric_(0.5), (3, 2))
each("new_empty new_zeros new_ones", lambda op, x: op(x, [3, 5]), (3, 2))
sample("factories", lambda: (torch.empty(3, 2), torch.zeros(3), torch.ones(3), torch.full([3], 2)))
sample("new", lambda x: (x.new_full((4, 2), 7), x.new_empty_strided((3, 2), (1, 3))), (3, 2))
sample(
    "bucketize", lambda x, y: torch.bucketize(x.detach(), y.detach().sort().values), (3, 4), (4,)
)
sample("isin", lambda x, y: torch.isin(x.long(), y.long()), (3, 4), (4,))

# Products
sample("dot", torch.dot, (3,), (3,))
sample("mv", torch.mv, (3, 4), (4,))
sample("mm", torch.mm, (3, 4), (4, 6))
sample("bmm", torch.bmm, (2, 3, 4), (2, 4, 1))
sample("addmv", torch.addmv, (3,), (3, 4), (4,))
sample("addmm", lambda *xs: torch.addmm(*xs, beta=2, alpha=3), (6,), (3, 4), (4, 6))
sample("baddbmm", torch.baddbmm, (3, 1), (2, 3, 4), (2, 4, 2))
sample("addbmm", torch.addbmm, (3, 1), (2, 3, 4), (2, 4, 2))
sample("addr", torch.addr, (4,), (3,), (4,))
sample("bilinear", F.bilinear, (3, 2), (3, 4), (2, 2, 4))
for order in (1, 2):
    sample(f"cdist{order}", lambda x, y, p=order: torch.cdist(x, y, p), (2, 3, 4), (2, 2, 4))
sample("cdist_by_products", torch.cdist, (26, 2), (3, 2))
sample("cdist_pure", lambda x, y: aten._euclidean_dist(x, y), (3, 2), (4, 2))
for heads, shared in ((4, 4), (6, 3), (3, 1)):
    sample(
        f"attention{heads}over{shared}",
        lambda *xs: F.scaled_dot_product_attention(*xs, is_causal=True, enable_gqa=True),
        (2, heads, 3, 4),
        *[(2, shared, 3, 4)] * 2,
    )
for mask in ((3, 3), (2, 1, 3, 3), (1, 4, 3, 3)):
    sample(
        f"attention_mask{mask}",
        lambda q, k, v, m: F.scaled_dot_product_attention(q, k, v, m.detach(), enable_gqa=True),
        *[(2, 4, 3, 4), (2, 2, 3, 4), (2, 2, 3, 4), mask],
    )
sample("conv", F.conv2d, (3, 2, 4, 4), (4, 2, 3, 3), (4,))
sample("conv_no_bias", F.conv1d, (3, 4, 5), (2, 4, 3))
sample("conv_groups", lambda *xs: F.conv1d(*xs, groups=3), (2, 6, 5), (9, 2, 3), (9,))
sample("deconv", F.conv_transpose1d, (3, 2, 4), (2, 3, 2))
sample("deconv_groups", lambda *xs: F.conv_transpose1d(*xs, groups=3), (2, 6, 4), (6, 3, 2), (9,))

# Norms, pooling and resampling
sample("layer_norm", lambda x, w, b: F.layer_norm(x, (3,), w, b), (2, 4, 3), (3,), (3,))
sample("layer_norm_plain", lambda x: F.layer_norm(x, (2, 3)), (3, 2, 3))
sample("group_norm", lambda x, w, b: F.group_norm(x, 3, w, b), (2, 6, 3), (6,), (6,))
sample(
    "batch_norm_eval",
    lambda x, m, v, w, b: F.batch_norm(x, m.detach(), v.detach().abs(), w, b),
    *[(2, 3, 4), (3,), (3,), (3,), (3,)],
)
for count, smooth in ((1, "linear"), (2, "bilinear"), (3, "trilinear")):
    image = (2, 3, *[3] * count)
    for mode in ("nearest", smooth, "nearest-exact", *(["bicubic"] * (count == 2))):
        sample(f"{mode}{count}", lambda x, m=mode: F.interpolate(x, 4, mode=m), image)
    for mode in ("reflect", "replicate"):
        sample(f"{mode}{count}", lambda x, m=mode: F.pad(x, [1, 1] * (x.ndim - 2), m), image)
    if count > 1:
        pools = ("max_pool", "avg_pool", "adaptive_avg_pool", "adaptive_max_pool")
        each(" ".join(f"{pool}{count}d" for pool in pools), lambda op, x: op(x, 2), image)
for mode in ("bilinear", "bicubic"):
    sample(
        f"{mode}_aa", lambda x, m=mode: F.interpolate(x, 2, mode=m, antialias=True), (2, 3, 4, 4)
    )
sample("grid_sample", lambda x, g: F.grid_sample(x, g, align_corners=True), *[(3, 2, 3, 2)] * 2)
for count in (2, 3):
    image = (3, 2, *[4] * count)
    pool, unpool = getattr(F, f"max_pool{count}d"), getattr(F, f"max_unpool{count}d")
    sample(f"unpool{count}", lambda x, p=pool, u=unpool: u(*p(x, 2, return_indices=True), 2), image)
    sample(
        f"warp{count}",
        lambda x, t: F.grid_sample(x, F.affine_grid(t, x.shape, True), align_corners=True),
        image,
        (3, count, count + 1),
    )
sample(
    "unpool_one",
    lambda x: F.max_unpool3d(*F.max_pool3d(x, 2, return_indices=True), 2),
    (3, 2, 2, 2),
)
sample("fractional_pool", lambda x: F.fractional_max_pool2d(x, 2, 2), (3, 2, 4, 4))
sample("channel_shuffle", lambda x: F.channel_shuffle(x, 2), (3, 4, 2, 2))
sample("patches", lambda x: F.unfold(x, 2), (3, 2, 3, 3))
sample("pixel_shuffle", lambda x: F.pixel_shuffle(x, 2), (3, 4, 2, 2))

# Losses
for reduction in ("none", "sum", "mean"):
    for scores, targets in (((4, 6), (4,)), ((2, 3, 2, 2), (2, 2, 2)), ((3,), ())):
        sample(
            f"nll_{reduction}{scores}",
            lambda x, w, r=reduction, t=targets: F.nll_loss(
                x, ints(len(w), *t), w.detach().abs(), reduction=r, ignore_index=1 if t else -100
            ),
            scores,
            scores[:2][-1:],
        )
    each(
        """mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy
        binary_cross_entropy_with_logits""",
        lambda op, x, y, r=reduction: op(x.sigmoid(), y.detach().sigmoid(), reduction=r),
        *[(3, 2)] * 2,
    )
    sample(
        f"margin_{reduction}",
        lambda x, w, r=reduction: (
            F.multi_margin_loss(x, ints(3, 3), weight=w.detach(), reduction=r),
            F.multilabel_margin_loss(x, ints(4, 3, 3) - 1, reduction=r),
        ),
        *[(3, 3), (3,)],
    )

# Reductions, scans and sorting
each("sum nansum mean prod max min any all count_nonzero argmax var", applied, (3, 4))
sample("histc", lambda x: torch.histc(x.detach(), 3, -1, 1), (3, 4))
each(
    """sum nansum mean prod amax amin max min any all argmax argmin var std var_mean std_mean
    logsumexp aminmax median nanmedian mode""",
    lambda op, x: (op(x.detach(), dim=1), op(x.detach(), dim=-1, keepdim=True))[0],
    (2, 3, 4),
)
sample("nothing_reduced", lambda x: aten.any.dims(x > 0, []), (3, 2))
sample("norm", lambda x: torch.linalg.vector_norm(x, 3, 1), (3, 4))
sample("pair_distance", F.pairwise_distance, (3, 4), (3, 4))
sample("fft", lambda x: torch.fft.irfft(torch.fft.fft(torch.fft.rfft(x), dim=0)), (3, 2, 4))
for bounds in ((4,), (3, 4)):
    sample(
        f"search{bounds}",
        lambda x, y: torch.searchsorted(x.detach().sort().values, y.detach()),
        bounds,
        (3, 4),
    )
sample("cross", lambda x, y: torch.linalg.cross(x, y, dim=1), (4, 3, 2), (1, 3, 2))
each("kthvalue topk", lambda op, x: op(x, 2, 0), (3, 4))
each(
    "softmax log_softmax _safe_softmax cumsum cumprod cummax cummin logcumsumexp sort glu",
    lambda op, x: op(x, 1),
    (3, 4),
)

# Views
for before, after in (((3, 4), (12,)), ((2, 12), (2, 3, 4)), ((6, 4), (4, 6)), ((2, 1, 6), (4, 3))):
    sample(f"view{before}", lambda x, s=after: x.view(s), before)
sample(
    "other_views", lambda x: (aten._unsafe_view(x, [6]), aten._reshape_alias(x, [6], [1])), (2, 3)
)
sample("squeeze", lambda x: (x.squeeze(), x.squeeze(0), x.unsqueeze(1)), (2, 1, 3))
sample("permute", lambda x: (x.permute(2, 0, 1), x.transpose(-1, 0), x[0].t()), (2, 3, 4))
sample("expand", lambda x: x.expand(2, 3, 4), (3, 1))
sample("repeat", lambda x: x.repeat(2, 1, 3), (3, 2))
each("split unsafe_split", lambda op, x: op(x, 6, 1), (2, 18))
each("split_with_sizes unsafe_split_with_sizes", lambda op, x: op(x, [8, 4], -1), (2, 12))
sample("slice", lambda x: (x[:, 4:8], x[:, -8:], x[:, 1:3], x[:, ::2], aten.slice(x, 1)), (2, 12))
sample("slice_scatter", lambda x, y: x.slice_scatter(y, 1, 4, 8), (2, 12), (2, 4))
sample("cat", lambda *xs: torch.cat(xs, -1), (3, 4), (3, 8), (0,))
sample("cat_blocks", lambda *xs: torch.cat(xs), (4, 2), (8, 2))
sample("stack", lambda *xs: torch.stack(xs, 1), (3, 2), (3, 2))
sample("select", lambda x: (x[:, 1], *x.unbind(0)), (2, 3, 4))
sample("select_scatter", lambda x, y: x.select_scatter(y, 1, 2), (2, 3), (2,))
sample("reorder", lambda x: (x.flip(0), x.roll(1, 1), x.roll(2)), (3, 4))
sample("rot90", lambda x: x.rot90(1, (0, -1)), (2, 3, 4))
each("tril triu", applied, (2, 3, 3))
sample("pad", lambda x: (F.pad(x, [1, 0]), F.pad(x, [0, 0, 1, -1], value=2)), (3, 4))
sample("pairs", lambda x: torch.view_as_real(torch.view_as_complex(x)), (3, 2))
sample("windows", lambda x: (x.unfold(1, 2, 1), x.diagonal(0, 0, 2)), (2, 3, 2))
sample("diag_embed", lambda x: x.diag_embed(1, 0, 2), (3, 2, 4))
sample("diagonal_scatter", lambda x, y: x.diagonal_scatter(y, 0, 0, 2), (2, 3, 2), (3, 2))

# Indexing
sample(
    "put_masked",
    lambda x: aten.index_put(x, [None, x[0, :, 0] > 0], torch.tensor(2.0).double()),
    (2, 3, 4),
)
sample(
    "add_masked", lambda x: x.index_put([x[..., 0] > 0], torch.ones(1).double(), True), (2, 3, 4)
)
sample("embedding", lambda w: F.embedding(ints(6, 3, 4), w, padding_idx=2), (6, 3))
sample("embedding_counts", lambda w: F.embedding(ints(3, 6), w, scale_grad_by_freq=True), (3, 2))
sample("index_select", lambda x: x.index_select(-1, ints(4, 6)), (3, 4))
sample("index_add", lambda x, y: x.index_add(0, ints(4, 6), y, alpha=2), (4, 2), (6, 2))
sample("gather", lambda x: (x.gather(1, ints(4, 3, 6)), x.gather(0, ints(3, 2, 2))), (3, 4))
sample("scatter_add", lambda x, y: x.scatter_add(1, ints(4, 3, 2), y), (3, 4), (3, 2))
sample(
    "scatter_add_corner", lambda x, y: x.scatter_add(1, ints(4, 2, 2), y).detach(), *[(3, 4)] * 2
)
sample("scatter", lambda x, y: x.scatter(1, ints(4, 3, 1), y), (3, 4), (3, 1))
sample("scatter_value", lambda x: x.scatter(1, ints(4, 3, 2), 5), (3, 4))
sample("scatter_max", lambda x, y: x.scatter_reduce(1, ints(4, 3, 4), y, "amax"), *[(3, 4)] * 2)
sample("index_copy", lambda x, y: x.index_copy(0, torch.tensor([2, 0]), y), (3, 4), (2, 4))
sample("index_fill", lambda x: x.index_fill(1, ints(4, 2), 5), (3, 4))
sample("index", lambda x: (x[:, ints(3, 4)], x[ints(2, 3, 1), :, ints(4, 2)]), (2, 3, 4))
sample("unsafe_index", lambda x: aten._unsafe_index(x, [ints(3, 4)]), (3, 2))
sample("index_put", lambda x, y: x.index_put([torch.tensor([2, 0])], y), (3, 4), (4,))
each(
    "index_put _unsafe_index_put _index_put_impl",
    lambda op, x, y: op(x.detach(), [ints(3, 4)], y.detach(), True),
    *[(3, 2), (4, 2)],
)
