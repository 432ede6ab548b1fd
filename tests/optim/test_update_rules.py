"""The optimizers' formulas, against torch.optim where they agree and by hand where they differ."""

from unittest import mock

import pytest
import torch
from devices import device_type, on_every_device
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from braidflow import optim
from braidflow._eager.optim.updates import ALGORITHMS, FORMULAS

pytestmark = on_every_device

SHAPES = [(5, 7), (37,), (), (0, 3)]


def train(make, steps=4, dtype=torch.float32):
    generator = torch.Generator(device_type()).manual_seed(0)
    params = [torch.randn(s, generator=generator).to(dtype).requires_grad_() for s in SHAPES]
    optimizer = make(params)
    for _ in range(steps):
        for param in params:
            param.grad = torch.randn(param.shape, generator=generator).to(dtype)
        optimizer.step()
    return [param.detach() for param in params]


def after(make, start, *grads):
    param = torch.tensor(start, dtype=torch.float64, requires_grad=True)
    optimizer = make([param])
    for grad in grads:
        param.grad = torch.tensor(grad, dtype=torch.float64)
        optimizer.step()
    return param.tolist()


LIKE_TORCH = [
    ("SGD", {"weight_decay": 0.1}),
    ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.9, "maximize": True}),
    ("Adam", {"betas": (0.8, 0.9), "weight_decay": 0.1}),
    ("Adam", {"betas": (0.8, 0.5), "amsgrad": True}),
    ("AdamW", {"weight_decay": 0.1}),
    ("RMSprop", {"eps": 0.0, "alpha": 0.9, "centered": True, "weight_decay": 0.1}),
    ("Adagrad", {"lr_decay": 0.2, "initial_accumulator_value": 0.3, "weight_decay": 0.1}),
    ("Adadelta", {"rho": 0.8, "eps": 1e-3, "weight_decay": 0.1, "maximize": True}),
]


@pytest.mark.parametrize(("name", "options"), LIKE_TORCH)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_agrees_with_torch(name, options, dtype):
    ours = train(lambda p: getattr(optim, name)(p, lr=0.1, **options), dtype=dtype)
    theirs = train(lambda p: getattr(torch.optim, name)(p, lr=0.1, **options), dtype=dtype)
    assert_close(ours, theirs, **({"atol": 0.04, "rtol": 0.02} if dtype.itemsize == 2 else {}))


def test_sgd_dampens_the_first_step():
    result = after(lambda p: optim.SGD(p, lr=1.0, momentum=0.5, dampening=0.25), [0.0], [4.0])
    assert result == [-3.0]


def test_sgd_maximize_reverses_the_decay_too():
    result = after(lambda p: optim.SGD(p, lr=1.0, weight_decay=0.5, maximize=True), [2.0], [4.0])
    assert result == [7.0]


def test_adamw_has_no_decay_by_default():
    assert after(optim.AdamW, [3.0], [0.0]) == [3.0]


@pytest.mark.parametrize("kind", [optim.Adam, optim.AdamW])
def test_adam_without_bias_correction(kind):
    options = {"lr": 1.0, "betas": (0.9, 0.75), "eps": 0.0, "do_bias_correction": False}
    assert after(lambda p: kind(p, **options), [0.0], [2.0]) == pytest.approx([-0.2])


def test_rmsprop_puts_eps_under_the_root():
    result = after(lambda p: optim.RMSprop(p, lr=1.0, alpha=0.75, eps=3.0), [0.0], [2.0])
    assert result == pytest.approx([-1.0])


def test_lamb_keeps_the_decay_out_of_the_trust_ratio():
    result = after(lambda p: optim.LAMB(p, lr=0.1, weight_decay=0.5), [3.0, 4.0], [1.0, -1.0])
    ratio = 5 / 2**0.5
    assert result == pytest.approx([3 - 0.1 * ratio * 2.5, 4 - 0.1 * ratio * 1.0])


def test_lamb_can_add_the_decay_to_the_gradient():
    options = {"lr": 0.1, "weight_decay": 0.5, "adam_w_mode": False}
    assert after(lambda p: optim.LAMB(p, **options), [4.0], [-1.0]) == pytest.approx([3.6])


def test_lamb_trusts_a_zero_norm_fully():
    assert after(lambda p: optim.LAMB(p, lr=0.1), [0.0], [1.0]) == pytest.approx([-0.1])
    assert after(lambda p: optim.LAMB(p, lr=0.1), [2.0], [0.0]) == [2.0]


OPTIONS = {
    "lr": 0.1,
    "lars_coefficient": 0.5,
    "momentum": 0.9,
    "dampening": 0.1,
    "nesterov": True,
    "maximize": False,
    "weight_decay": 0.1,
    "betas": (0.8, 0.9),
    "eps": 1e-3,
    "amsgrad": True,
    "do_bias_correction": True,
    "decoupled_weight_decay": True,
    "adam_w_mode": False,
    "alpha": 0.9,
    "centered": False,
    "lr_decay": 0.1,
    "initial_accumulator_value": 0.1,
    "rho": 0.9,
}
LAYOUTS = {
    "contiguous": torch.clone,
    "transposed": lambda t: t.t().contiguous().t(),
    "gapped": lambda t: t.repeat_interleave(2, dim=1)[:, ::2],
}


def run_kernel(algorithm, rows):
    generator = torch.Generator(device_type()).manual_seed(1)
    params, grads = [], []
    slots = {name: [] for name in algorithm.slots(OPTIONS)}
    for height, dtype, layouts in rows:
        draws = (torch.rand(height, 9, generator=generator, dtype=dtype) for _ in layouts)
        param, grad, slot = draws
        params.append(LAYOUTS[layouts[0]](param))
        grads.append(LAYOUTS[layouts[1]](grad))
        for name, column in slots.items():
            column.append(
                torch.tensor(1.0) if name == "step" else LAYOUTS[layouts[2]](slot.clone())
            )
    untouched = [grad.clone() for grad in grads]
    algorithm.kernel(params, grads, slots, OPTIONS, 2)
    assert_close(grads, untouched, atol=0, rtol=0)
    return params, slots


@pytest.mark.parametrize("name", ALGORITHMS)
@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(
    st.lists(
        st.tuples(
            st.integers(0, 4),
            st.sampled_from([torch.float32, torch.float64]),
            st.tuples(*[st.sampled_from(sorted(LAYOUTS))] * 3),
        ),
        max_size=3,
    )
)
def test_strides_and_mixed_dtypes_change_nothing(name, rows):
    plain = [(height, dtype, ["contiguous"] * 3) for height, dtype, _ in rows]
    assert_close(run_kernel(ALGORITHMS[name], rows), run_kernel(ALGORITHMS[name], plain))


SWITCHES = ("nesterov", "maximize", "amsgrad", "do_bias_correction", "decoupled_weight_decay")


@pytest.mark.parametrize("name", FORMULAS)
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    st.fixed_dictionaries(
        {
            **dict.fromkeys(SWITCHES, st.booleans()),
            **dict.fromkeys(("momentum", "dampening", "weight_decay"), st.sampled_from([0, 0.3])),
        }
    )
)
def test_pytorchs_fused_kernel_agrees_with_the_formula(name, chosen):
    options = OPTIONS | chosen

    def updated(run):
        generator = torch.Generator(device_type()).manual_seed(2)

        def draw():
            return [torch.rand(s, generator=generator, dtype=torch.float64) for s in SHAPES]

        params, slots = draw(), {slot: draw() for slot in ALGORITHMS[name].slots(options)}
        for step in (1, 2, 3):
            if "step" in slots:  # Each parameter has a count of its own.
                slots["step"] = [torch.tensor(float(step + i)) for i in range(len(SHAPES))]
            run(params, [grad - 0.5 for grad in draw()], slots, options, step)
        return params, slots

    assert_close(updated(FORMULAS[name].run_fast), updated(FORMULAS[name].run_plain))


@pytest.mark.parametrize("kind", [optim.SGD, optim.Adam])
def test_a_device_without_fused_kernels_gets_the_formula(kind):
    param = torch.ones(3, device="meta", requires_grad=True)
    param.grad = torch.ones_like(param)
    with mock.patch.object(type(kind._algorithm.kernel), "apply") as apply:
        kind([param]).step()
    assert apply.call_args.args[0] is param
