"""A sample of the OpInfo sweep. `python tests/rules/opinfo_sweep.py` runs all of it."""

import opinfo_sweep
import pytest
from devices import on_every_device

pytestmark = on_every_device

# Drawn at random, but for the last line of each: conjugate views, memory addresses and sparse
# results have all gone wrong before.
OUTCOMES = {
    "rule": """
        T bitwise_left_shift bitwise_not conj copysign cos expand expand_as expm1 heaviside isreal
        linalg.norm.subgradients_at_zero log_softmax max.binary mean
        min.reduction_no_dim native_dropout_backward neg nn.functional.conv_transpose3d
        nn.functional.hardshrink nn.functional.layer_norm nn.functional.multilabel_soft_margin_loss
        nn.functional.pad.constant nn.functional.threshold nn.functional.upsample_nearest
        randn_like sgn sinc special.i1e special.zeta stack sum take_along_dim vsplit
        bucketize fft.fftn masked.amin masked.logsumexp masked.softmax nn.functional.max_unpool2d
        nn.functional.cross_entropy argmax masked.mean
    """,
    "fallback": """
        _chunk_cat combinations index_reduce.amax linalg.eigh linalg.inv_ex linalg.lu_factor
        linalg.pinv nn.functional.fractional_max_pool3d normal.number_mean pinverse qr squeeze_copy
        triangular_solve
        fft.hfft2 as_strided
    """,
    "refused": """
        resize_
        to_sparse
    """,
}


@pytest.mark.parametrize(
    ("name", "expected"),
    [(name, outcome) for outcome, names in OUTCOMES.items() for name in names.split()],
)
def test_an_op_keeps_its_outcome(two_ranks, name, expected):
    outcome, detail, _ = two_ranks(opinfo_sweep.sweep_op, name, 3)[0]
    assert outcome == expected, detail
