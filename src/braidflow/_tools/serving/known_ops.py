"""The ops that a saved model may hold: pure ATen functions from tensors to tensors."""

from __future__ import annotations

import functools

import torch

from braidflow._base import torch_internals

# PyTorch's own tags cover the core, pointwise and view ops. These are the rest.
_NAMES = """
    _adaptive_avg_pool2d _adaptive_avg_pool3d _assert_async _assert_tensor_metadata _cdist_forward
    _embedding_bag _embedding_bag_forward_only _euclidean_dist _fft_c2c _fft_c2r _fft_r2c
    _fused_rms_norm _linalg_check_errors _linalg_det _linalg_eigh _linalg_slogdet _linalg_solve_ex
    _linalg_svd _native_batch_norm_legit_functional _prelu_kernel _safe_softmax
    _scaled_dot_product_cudnn_attention _scaled_dot_product_efficient_attention
    _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu
    _thnn_fused_gru_cell _thnn_fused_lstm_cell _trilinear _unsafe_view _upsample_bicubic2d_aa
    _upsample_bilinear2d_aa _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d _weight_norm_interface adaptive_max_pool2d adaptive_max_pool3d addbmm
    addmv addr affine_grid_generator all amax amin aminmax any arange argmax argmin
    as_strided_scatter baddbmm bernoulli binary_cross_entropy binary_cross_entropy_with_logits
    block_diag bucketize celu channel_shuffle complex copy count_nonzero cummax cummin cumprod
    diag_embed diagonal_copy diagonal_scatter dot elu empty_like expand_copy exponential eye fill
    floor_divide full_like gelu glu grid_sampler_3d hardshrink hardsigmoid hardswish histc
    huber_loss im2col index_add index_copy index_fill isin kthvalue linalg_cholesky_ex linalg_cross
    linalg_inv_ex linalg_qr linalg_solve_triangular linalg_vector_norm linspace log_sigmoid_forward
    logcumsumexp logspace logsumexp masked_fill masked_scatter max max_unpool2d mean median min mish
    mse_loss multinomial mv nansum native_batch_norm new_empty new_empty_strided new_full new_ones
    new_zeros nll_loss2d_forward nll_loss_forward normal normal_functional ones ones_like
    permute_copy pixel_shuffle pixel_unshuffle polar prod rand_like randint randint_like randn_like
    renorm replication_pad1d roll rot90 scatter scatter_reduce searchsorted select_backward silu
    slice_backward smooth_l1_loss softplus softshrink sort squeeze_copy stack std std_mean sum take
    t_copy threshold trace transpose_copy tril tril_indices triu triu_indices uniform unsafe_split
    unsafe_split_with_sizes unsqueeze_copy upsample_bicubic2d upsample_bilinear2d upsample_linear1d
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_trilinear3d var var_mean vdot
    view_copy zero zeros zeros_like
"""
_PRIVATE_VIEWS = ("_conj", "_neg_view")
_KNOWN = frozenset((*_NAMES.split(), *_PRIVATE_VIEWS))


@functools.lru_cache(maxsize=4096)
def is_known(name: str) -> bool:
    """Take a name such as "aten.add.Tensor"."""
    parts = name.split(".")
    if len(parts) != 3 or parts[0] != "aten" or not all(map(str.isidentifier, parts)):
        return False
    if (op := torch_internals.dispatched_op(*parts)) is None or torch_internals.schema(
        op
    ).is_mutable:
        return False
    tagged = torch.Tag.core in op.tags or torch.Tag.pointwise in op.tags
    return tagged or parts[1] in _KNOWN or (op.is_view and not parts[1].startswith("_"))
