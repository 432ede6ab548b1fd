"""Learning rates step by step, from an initial rate of 2."""

import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from braidflow import optim
from braidflow.optim import lr_scheduler as lr


def sgd(kind=optim.SGD):
    return kind([torch.ones(1, requires_grad=True)], lr=2.0)


def rates(scheduler, count):
    seen = []
    for _ in range(count):
        seen.append(scheduler.optimizer.param_groups[0]["lr"])
        assert scheduler.get_last_lr() == seen[-1:]
        scheduler.optimizer.step()
        scheduler.step()
    return seen


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("StepLR", (3, 0.5)),
        ("MultiStepLR", ([2, 7], 0.3)),
        ("ExponentialLR", (0.8,)),
        ("ConstantLR", ()),
        ("LinearLR", (0.2, 0.9, 6)),
        ("CosineAnnealingLR", (5, 0.1)),
        ("CosineAnnealingWarmRestarts", (2, 2, 0.1)),
        ("CosineAnnealingWarmRestarts", (3,)),
        ("LambdaLR", (lambda step: 1 / (1 + step),)),
    ],
)
def test_agrees_with_torch_on_each_others_optimizers(name, arguments):
    ours = getattr(lr, name)(sgd(torch.optim.SGD), *arguments)
    theirs = getattr(torch.optim.lr_scheduler, name)(sgd(), *arguments)
    assert rates(ours, 15) == pytest.approx(rates(theirs, 15))


def halving(optimizer):
    return lr.ExponentialLR(optimizer, 0.5)


SCHEDULES = [
    (lambda o: lr.CosineDecayLR(o, 2, alpha=0.5), [2, 1.5, 1, 1]),
    (lambda o: lr.PolynomialLR(o, 2, 1.0, power=2.0), [2, 1.25, 1, 1]),
    (lambda o: lr.PolynomialLR(o, 2, 0.0, cycle=True), [1, 1, 0, 0.5, 0, 1 / 3]),
    (lambda o: lr.CosineAnnealingWarmRestarts(o, 2, 1, 0.2, 0.5, 2), [2, 1.1, 1, 0.6, 0.2, 0.2]),
    (lambda o: lr.SequentialLR(o, [lr.ConstantLR(o, 0.1), halving(o)], [2]), [0.2, 0.2, 0.5]),
    (lambda o: lr.SequentialLR(o, [halving(o)] * 3, [1, 3], [False, True]), [2, 1, 0.5, 2, 1]),
    (lambda o: lr.ChainedScheduler([lr.ConstantLR(o, 0.5, 2), halving(o)]), [1, 0.5, 0.5]),
    (lambda o: lr.WarmUpLR(o, 0.0, 2), [0, 1, 2, 2]),
    (lambda o: lr.WarmupLR(halving(o), 0.5, 3), [1, 0.75, 0.5, 0.25, 0.125]),
    (lambda o: lr.WarmupLR(halving(o), 0.5, 2, warmup_prefix=True), [1, 1.5, 2, 1]),
    (lambda o: lr.WarmupLR(halving(o), 0.1, 2, "constant"), [0.2, 0.2, 0.5]),
    (lambda o: lr.WarmupLR(lr.LambdaLR(o, lambda step: step), 0.5, 2), [1, 2.5, 4, 6]),
]


@pytest.mark.parametrize(("make", "expected"), SCHEDULES)
def test_oneflows_own_schedules(make, expected):
    assert rates(make(sgd()), len(expected)) == pytest.approx(expected)


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.sampled_from([make for make, _ in SCHEDULES]), st.integers(0, 8))
def test_resuming_at_any_step_equals_not_stopping(make, stop):
    first, second = make(sgd()), make(sgd())
    rates(first, stop)
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    second.load_state_dict(pickle.loads(pickle.dumps(first.state_dict())))
    assert second.last_step == stop
    assert rates(second, 5) == rates(first, 5)


def test_last_step_resumes_from_the_initial_rate():
    optimizer = sgd()
    with pytest.raises(KeyError, match="initial_lr"):
        lr.ExponentialLR(optimizer, 0.5, last_step=2)
    rates(halving(optimizer), 2)
    assert lr.ExponentialLR(optimizer, 0.5, last_step=2).get_last_lr() == [0.25]


def test_each_group_has_its_own_rate_and_function():
    optimizer = sgd()
    optimizer.add_param_group({"params": [torch.ones(1)], "lr": 10.0})
    scheduler = lr.LambdaLR(optimizer, [lambda step: 1, lambda step: step])
    for _ in range(3):
        scheduler.step()
    assert (scheduler.base_lrs, scheduler.get_last_lr()) == ([2, 10], [2, 30])


def test_a_subclass_writes_get_lr(capsys):
    class Inverse(lr._LRScheduler):
        def get_lr(self, base_lr, step):
            return base_lr / (1 + step)

    assert rates(Inverse(sgd(), verbose=True), 2) == [2, 1]
    assert "Inverse: step 1, group 0: learning rate 1\n" in capsys.readouterr().out


def test_plateau_resumes_its_patience(capsys):
    first, second = (
        lr.ReduceLROnPlateau(sgd(), factor=0.5, patience=1, verbose=True) for _ in "ab"
    )
    first.step(1.0)
    first.step(torch.tensor(1.0))
    assert (first.state_dict()["num_bad_steps"], first.num_bad_steps) == (1, 1)
    second.load_state_dict(first.state_dict())
    second.step(1.0)
    assert (second.last_step, second.optimizer.param_groups[0]["lr"]) == (3, 1.0)
    assert capsys.readouterr().out.count("learning rate") == 1


@pytest.mark.parametrize(
    ("make", "error", "text"),
    [
        (lambda o: lr.StepLR(o, 0), AssertionError, "step_size"),
        (lambda o: lr.StepLR("sgd", 1), TypeError, "needs an optimizer"),
        (lambda o: lr.MultiStepLR(o, [4, 2]), AssertionError, "increasing"),
        (lambda o: lr.ConstantLR(o, 2), ValueError, "between 0 and 1"),
        (lambda o: lr.CosineAnnealingWarmRestarts(o, 2, 1.5), ValueError, "T_mult"),
        (lambda o: lr.LambdaLR(o, [abs, abs]), ValueError, "2 functions for 1"),
        (lambda o: lr.WarmupLR(o, warmup_method="cubic"), ValueError, "cubic"),
        (lambda o: lr.WarmupLR(lr.ReduceLROnPlateau(o)), TypeError, "can be combined"),
        (lambda o: lr.SequentialLR(o, [halving(o)], [3]), ValueError, "milestones"),
        (lambda o: lr.ChainedScheduler([halving(o), halving(sgd())]), ValueError, "same optimizer"),
        (lambda o: lr.ChainedScheduler([]), ValueError, "empty"),
    ],
)
def test_refusals(make, error, text):
    with pytest.raises(error, match=text):
        make(sgd())
