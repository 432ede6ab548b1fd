"""The top-level ops, such as `flow.reshape`, as they work in a global function's body.

They record -1 for the batch size wherever they can, so that a saved model takes other batch sizes.
"""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from braidflow._base.errors import ArgumentError
from braidflow._eager import ops, raw_ops
from braidflow._oneflow.global_function.body import Blob, body, named
from braidflow._oneflow.global_function.distribute import Distribute, sbp_of
from braidflow._oneflow.global_function.variables import default_dtype, parsed_sbp


def reshape(x: Tensor, shape: Sequence[int], name: str | None = None) -> Tensor:
    sizes = [int(size) for size in shape]
    known, free = math.prod(size for size in sizes if size != -1), sizes.count(-1)
    fits = known > 0 and x.numel() % known == 0 if free else known == x.numel()
    if not sizes or free > 1 or min(sizes) < -1 or not fits:
        raise ArgumentError(f"cannot reshape {tuple(x.shape)} to {tuple(sizes)}")
    return named(_view(x if x.ndim else x.unsqueeze(0), sizes), name)


def flatten(
    input: Tensor, start_dim: int = 0, end_dim: int = -1, name: str | None = None
) -> Tensor:
    shape = input.shape
    start, end = checked_axis(start_dim, len(shape)), checked_axis(end_dim, len(shape)) + 1
    if start >= end:
        raise ArgumentError(f"start_dim {start_dim} comes after end_dim {end_dim}")
    flat = (*shape[:start], math.prod(shape[start:end]), *shape[end:])
    return named(_view_any_batch(input, flat), name)


def matmul(
    a: Tensor,
    b: Tensor,
    transpose_a: bool = False,
    transpose_b: bool = False,
    alpha: float = 1,
    name: str | None = None,
) -> Tensor:
    if min(a.ndim, b.ndim) < 2:
        raise ArgumentError(f"matmul needs two axes or more, not {a.ndim} and {b.ndim}")
    a, b = a.mT if transpose_a else a, b.mT if transpose_b else b
    if a.shape[-1] != b.shape[-2]:
        raise ArgumentError(f"cannot multiply {tuple(a.shape)} by {tuple(b.shape)}")
    shape = (*a.shape[:-1], b.shape[-1])
    if a.ndim > 2 and b.ndim == 2:
        result = _view_any_batch(flatten(a, 0, -2).mm(b), shape)
    elif a.ndim > 2 and a.shape[:-2] == b.shape[:-2]:
        result = _view_any_batch(flatten(a, 0, -3).bmm(flatten(b, 0, -3)), shape)
    else:
        result = a @ b
    return named(result if alpha == 1 else result * alpha, name)


def transpose(a: Tensor, perm: Sequence[int] | None = None, name: str | None = None) -> Tensor:
    order = range(a.ndim)[::-1] if perm is None else [checked_axis(each, a.ndim) for each in perm]
    if sorted(order) != list(range(a.ndim)):
        raise ArgumentError(f"{perm} is not an order of {a.ndim} axes")
    return named(a.permute(*order), name)


def concat(
    inputs: Sequence[Tensor] = (),
    axis: int = 0,
    name: str | None = None,
    *,
    values: Sequence[Tensor] = (),
) -> Tensor:
    """Join blobs along `axis`. `values` is the older name of `inputs`."""
    if bool(inputs) == bool(values):
        raise ArgumentError("concat needs at least one blob, either in inputs or in values")
    blobs = list(inputs or values)
    return named(torch.cat(blobs, checked_axis(axis, blobs[0].ndim)), name)


def stack(inputs: Sequence[Tensor], axis: int = 0, name: str | None = None) -> Tensor:
    if not inputs:
        raise ArgumentError("stack needs at least one blob")
    return named(torch.stack(list(inputs), checked_axis(axis, inputs[0].ndim + 1)), name)


def reshape_like(x: Tensor, like: Tensor, name: str | None = None) -> Tensor:
    """Give `x` the shape of `like`."""
    return reshape(x, like.shape, name)


def broadcast_like(
    x: Tensor, like: Tensor, broadcast_axes: Sequence[int] | None = None, name: str | None = None
) -> Tensor:
    return named(ops.broadcast_like(x, like, broadcast_axes), name)


def broadcast_to_compatible_with(
    x: Tensor, compatible: Sequence[Tensor], name: str | None = None
) -> Tensor:
    """Expand `x` to the shape that its sum with the blobs in `compatible` would have."""
    return named(x.expand(torch.broadcast_shapes(x.shape, *(y.shape for y in compatible))), name)


def where(condition: Tensor, x: Tensor, y: Tensor, name: str | None = None) -> Tensor:
    return named(torch.where(condition.bool(), x, y), name)


def cast(x: Tensor, dtype: torch.dtype, name: str | None = None) -> Tensor:
    return named(x.to(dtype), name)


def expand_dims(input: Tensor, axis: int, name: str | None = None) -> Tensor:
    """Insert an axis of size 1."""
    return named(input.unsqueeze(checked_axis(axis, input.ndim + 1)), name)


def squeeze(
    input: Tensor, axis: int | Sequence[int] | None = None, name: str | None = None
) -> Tensor:
    if axis is None:
        axis = [index for index, size in enumerate(input.shape) if size == 1]
    axes = [checked_axis(each, input.ndim) for each in ([axis] if isinstance(axis, int) else axis)]
    if any(input.shape[each] != 1 for each in axes):
        raise ArgumentError(f"cannot squeeze axes {axes} of {tuple(input.shape)}")
    return named(input.squeeze(tuple(axes)) if axes else input, name)


def identity(x: Tensor, name: str | None = None) -> Tensor:
    """Copy a blob."""
    return named(x.clone(), name)


def identity_n(inputs: Sequence[Tensor], name: str | None = None) -> list[Tensor]:
    """Copy each of the blobs."""
    return [identity(x, name) for x in inputs]


def cast_to_static_shape(x: Tensor, name: str | None = None) -> Tensor:
    """Copy a blob. Its shape is static already, as every shape in a body is."""
    return identity(x, name)


def cast_to_current_logical_view(x: Tensor) -> Tensor:
    """Return the blob, since all of a function's blobs have its view."""
    return x


def amp_white_identity(x: Tensor, name: str | None = None) -> Tensor:
    """Copy a blob; under mixed precision, in the low precision."""
    return named(raw_ops.amp_white_identity(x), name)


def parallel_cast(
    input: Blob,
    name: str | None = None,
    distribute: Distribute | None = None,
    gradient_distribute: Distribute | None = None,
) -> Tensor:
    """Return the same value, split or broadcast. The compiler lays out the gradient by itself."""
    if gradient_distribute is not None:
        sbp_of(gradient_distribute, input.ndim)
    return named(input if distribute is None else input.with_distribute(distribute), name)


def hierarchical_parallel_cast(
    input: Blob,
    nd_sbp: Sequence[str] | None = None,
    grad_mode: str | None = None,
    grad_nd_sbp: Sequence[str] | None = None,
    name: str | None = None,
    *,
    parallel_distribution: Sequence[str] = (),
    grad_parallel_distribution: Sequence[str] = (),
) -> Tensor:
    """As `parallel_cast`, with "B" or "S(axis)" for each axis of the placement's hierarchy.

    `parallel_distribution` is the older name of `nd_sbp`.
    """
    if grad_mode not in (None, "restore", "identity", "manual"):
        raise ArgumentError(f'grad_mode is "restore", "identity" or "manual", not {grad_mode!r}')
    for text in grad_nd_sbp or grad_parallel_distribution:
        parsed_sbp(text, input.ndim)
    sbp = [parsed_sbp(text, input.ndim) for text in nd_sbp or parallel_distribution]
    return named(body("hierarchical_parallel_cast").laid_out(input, sbp), name)


def constant(
    value: float,
    dtype: torch.dtype | None = None,
    shape: Sequence[int] | None = None,
    name: str | None = None,
) -> Tensor:
    """Return a blob filled with `value`, of the shape `(1,)` unless another is given."""
    device, dtype = body("constant").device, dtype or default_dtype()
    return named(torch.full(tuple(shape or (1,)), value, dtype=dtype, device=device), name)


def constant_like(
    like: Tensor, value: float, dtype: torch.dtype | None = None, name: str | None = None
) -> Tensor:
    """Return a blob filled with `value`, of the shape and by default the dtype of `like`."""
    return named(torch.full_like(like, value, dtype=dtype), name)


def _filled(value: int) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    def of_shape(
        shape: int | Sequence[int], *, dtype: torch.dtype | None = None, name: str | None = None
    ) -> Tensor:
        return constant(value, dtype, shape if isinstance(shape, Sequence) else [shape], name)

    def like(like: Tensor, dtype: torch.dtype | None = None, name: str | None = None) -> Tensor:
        return constant_like(like, value, dtype, name)

    return of_shape, like


(zeros, zeros_like), (ones, ones_like) = _filled(0), _filled(1)


def arange(
    start: float,
    limit: float | None = None,
    delta: float = 1,
    dtype: torch.dtype | None = None,
    name: str | None = None,
) -> Tensor:
    """`flow.range`, which stops before `limit`."""
    first, stop = (0, start) if limit is None else (start, limit)
    return named(torch.arange(first, stop, delta, dtype=dtype, device=body("range").device), name)


def pad(
    x: Tensor,
    paddings: Sequence[Sequence[int]],
    constant_value: float = 0,
    name: str | None = None,
) -> Tensor:
    if len(paddings) != x.ndim or not all(map(_is_pair_of_sizes, paddings)):
        raise ArgumentError(f"pad needs a pair for each of {x.ndim} axes, not {paddings}")
    sizes = [size for pair in reversed(paddings) for size in pair]
    return named(F.pad(x, sizes, value=constant_value), name)


def constant_pad2d(
    x: Tensor, padding: int | Sequence[int], constant_value: float = 0, name: str | None = None
) -> Tensor:
    """Pad an NCHW blob by one size, or by `(left, right, top, bottom)`."""
    return named(F.pad(x, _four_margins(x, padding), value=constant_value), name)


def _image_padding(mode: str) -> Callable[..., Tensor]:
    def op(x: Tensor, padding: int | Sequence[int], name: str | None = None) -> Tensor:
        """As `constant_pad2d`, filling the margins as the name says."""
        return named(F.pad(x, _four_margins(x, padding), mode), name)

    return op


zero_pad2d, reflection_pad2d = _image_padding("constant"), _image_padding("reflect")
replication_pad2d = _image_padding("replicate")


def _four_margins(x: Tensor, padding: int | Sequence[int]) -> list[int]:
    margins = list(padding) if isinstance(padding, Sequence) else [padding] * 4
    if x.ndim != 4 or len(margins) != 4:
        raise ArgumentError(f"cannot pad {tuple(x.shape)} as NCHW by {padding}")
    return margins


def gather(
    params: Tensor,
    indices: Tensor,
    axis: int | None = None,
    batch_dims: int = 0,
    name: str | None = None,
) -> Tensor:
    """Pick along `axis`, as NumPy's `take` does. The first `batch_dims` axes are paired.

    If `axis` and `batch_dims` are both `indices.ndim`, the last axis of `indices` is not paired,
    but picks along that same axis of `params`.
    """
    axis = batch_dims if axis is None else axis
    if axis == batch_dims == indices.ndim > 0:
        axis = batch_dims = axis - 1
    axis = checked_axis(axis, params.ndim)
    require_integers(indices)
    if not 0 <= batch_dims <= axis or params.shape[:batch_dims] != indices.shape[:batch_dims]:
        raise ArgumentError(
            f"the first {batch_dims} axes of {tuple(params.shape)} and "
            f"{tuple(indices.shape)} must agree, and lie before axis {axis}"
        )
    shape = (*params.shape[:axis], *indices.shape[batch_dims:], *params.shape[axis + 1 :])
    positions = indices.long()
    positions = torch.where(positions < 0, positions + params.shape[axis], positions)
    if batch_dims == 0:
        return named(_view_any_batch(params.index_select(axis, flatten(positions)), shape), name)
    index_shape, sizes = [1] * params.ndim, [-1, *params.shape[1:]]
    index_shape[:batch_dims] = params.shape[:batch_dims]
    index_shape[axis] = sizes[axis] = math.prod(indices.shape[batch_dims:])
    picked = params.gather(axis, _view_any_batch(positions, index_shape).expand(sizes))
    return named(_view_any_batch(picked, shape), name)


def slice(
    x: Tensor, begin: Sequence[int | None], size: Sequence[int | None], name: str | None = None
) -> Tensor:
    """Cut out a block. A `begin` of None starts at 0, and a `size` of None or -1 takes the rest."""
    if not len(begin) == len(size) <= x.ndim:
        raise ArgumentError(f"{begin} and {size} do not suit {x.ndim} axes")
    cuts = []
    for first, count, length in zip(begin, size, x.shape, strict=False):
        start = (first or 0) + (length if first and first < 0 else 0)
        stop = None if count is None or count == -1 else start + count
        if not 0 <= start <= (length if stop is None else stop) <= length:
            raise ArgumentError(f"{size} from {begin} is outside {tuple(x.shape)}")
        cuts.append(builtins.slice(start or None, stop))
    for axis, cut in enumerate(cuts):
        if cut != builtins.slice(None):
            x = torch.ops.aten.slice(x, axis, cut.start, cut.stop)
    return named(x, name)


def one_hot(
    indices: Tensor,
    depth: int,
    on_value: float = 1,
    off_value: float = 0,
    axis: int = -1,
    dtype: torch.dtype | None = None,
    name: str | None = None,
) -> Tensor:
    """Add an axis of `depth` entries, with `on_value` at each index and `off_value` elsewhere."""
    require_integers(indices)
    axis = checked_axis(axis, indices.ndim + 1)
    if dtype is None:
        dtype = default_dtype() if isinstance(on_value + off_value, float) else indices.dtype
    on, off = (torch.full((), v, dtype=dtype, device=indices.device) for v in (on_value, off_value))
    hits = indices.unsqueeze(-1) == torch.arange(depth, device=indices.device)
    return named(torch.where(hits, on, off).movedim(-1, axis), name)


def checked_axis(axis: int, ndim: int) -> int:
    if not -ndim <= axis < ndim:
        raise ArgumentError(f"axis {axis} is out of range for {ndim} axes")
    return axis % ndim


def require_integers(indices: Tensor) -> None:
    if indices.is_floating_point():
        raise ArgumentError(f"indices and class labels are integers, not {indices.dtype}")


def require_same_shape(x: Tensor, y: Tensor) -> None:
    if x.shape != y.shape:
        raise ArgumentError(f"the shapes {tuple(x.shape)} and {tuple(y.shape)} differ")


def _view(x: Tensor, shape: Sequence[int]) -> Tensor:
    # `reshape` would record the size in place of -1. A single row is copied too: it is always
    # contiguous, but a larger batch need not be.
    if x.shape[0] == 1 or not x.is_contiguous():
        x = x.clone(memory_format=torch.contiguous_format)
    return x.view(*shape)


def _view_any_batch(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Reshape, leaving the size of axis 0 to be inferred."""
    return _view(x, (-1, *shape[1:]) if math.prod(shape[1:]) else shape)


def _is_pair_of_sizes(pair: object) -> bool:
    return isinstance(pair, (list, tuple)) and len(pair) == 2 and min(pair) >= 0
