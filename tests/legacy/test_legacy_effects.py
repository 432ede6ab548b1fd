"""Watching, assigning, seeded dropout, and the updates that skip rows."""

import operator

import numpy as np
import pytest
import torch
from legacy_support import close, configured, fixed, like, normal, variables

import braidflow as flow
from braidflow import typing as tp
from braidflow.errors import ArgumentError, FunctionError, VariableError

X, W, T = normal(8, 3), normal(3), torch.from_numpy


def weight(name="w", shape=(3,), **options):
    return flow.get_variable(name, shape, initializer=flow.ones_initializer(), **options)


def check_watches(setting):
    settings = {
        "accumulated": {"num_gradient_accumulation_steps": 2},
        "mirrored": {"default_logical_view": flow.scope.mirrored_view()},
    }
    seen = {}

    def on_hidden(value: tp.Numpy):
        seen["hidden"] = value

    def on_pieces(value: "tp.ListNumpy"):
        seen["pieces"] = value

    @flow.global_function("train", configured(**settings.get(setting, {})))
    def train(x: like(X)):
        w = weight()
        with flow.scope.config(checkpointing=setting == "recomputed"):
            x *= w
            loss = flow.math.square(flow.math.tanh(x))
        flow.watch(x, on_hidden)
        flow.watch_diff(w, lambda blob: seen.update(w=blob.numpy()))
        flow.optimizer.SGD(fixed(), momentum=None, loss_scale_factor=8).minimize(loss)
        flow.watch_diff(x, on_pieces)

    flow.load_variables({"w": W})
    w = T(W).clone().requires_grad_()
    for _ in range(2):
        assert train(X) is None
        hidden = T(X) * w
        of_hidden, of_w = torch.autograd.grad(hidden.tanh().square().sum(), [hidden, w])
        close(seen["hidden"], hidden)
        close(np.concatenate(seen["pieces"]), of_hidden)
        assert len(seen["pieces"]) == (2 if setting == "mirrored" else 1)
        close(seen["w"].reshape(-1, 3).sum(0), of_w)  # A part from each device or micro-batch.
        w = w - 0.1 * of_w / X.size
        close(variables()["w"], w)


@pytest.mark.parametrize("setting", ["plain", "accumulated", "mirrored", "recomputed"])
def test_watches_see_values_and_the_gradient_of_the_summed_loss(on_two_devices, setting):
    on_two_devices(check_watches, setting)


def test_a_prompt_prints_and_a_missing_gradient_is_reported(capsys):
    def model(x):
        flow.watch(x, "x is")
        flow.watch_diff(x, pytest.fail)
        return x * weight()

    @flow.global_function()
    def predict(x: like(W)):
        model(x)

    predict(W)
    assert capsys.readouterr().out == f"x is {W}\n"

    @flow.global_function("train")
    def train(x: like(W)):
        flow.optimizer.SGD(fixed()).minimize(model(x))

    with pytest.warns(UserWarning, match="watch_diff has no gradient"):
        train(W)


def check_assign(view):
    @flow.global_function(function_config=configured(default_logical_view=view()))
    def swap() -> tp.ListNumpy:
        a, b = weight("a", distribute=flow.distribute.split(0)), weight("b")
        flow.assign(a, b + 1)
        flow.assign(b, a)
        a += 100  # This changes no variable.
        return a

    flow.load_variables({"a": W})
    close(swap()[-1], W + 100)
    close(variables()["a"], np.full(3, 2, np.float32))
    close(variables()["b"], W)
    swap()
    close(variables()["a"], W + 1)


@pytest.mark.parametrize("view", [flow.scope.consistent_view, flow.scope.mirrored_view])
def test_assign_writes_once_the_body_has_read(on_two_devices, view):
    on_two_devices(check_assign, view)


@pytest.mark.parametrize("name", ["pow", "mod", "floordiv", "and", "or", "xor", "lshift", "rshift"])
def test_no_augmented_assignment_writes_to_a_variable(name):
    start = np.int32([5, 6, 7])

    @flow.global_function()
    def job() -> tp.Numpy:
        return getattr(operator, f"i{name}")(weight(dtype=flow.int32), 2)

    flow.load_variables({"w": start})
    close(job(), getattr(operator, f"__{name}__")(start, 2))
    close(variables()["w"], start)


def trained_and_assigned(w):
    flow.assign(w, w * 2)
    flow.optimizer.SGD(fixed()).minimize(w)


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda w: flow.assign(w + 1, w), VariableError, "writes to a variable"),
        (lambda w: flow.assign(w, w[:1]), VariableError, "cannot take"),
        (lambda w: [flow.assign(w, w) for _ in "ab"], VariableError, "twice"),
        (trained_and_assigned, VariableError, "both trains w and assigns"),
        (lambda w: flow.watch(w, 3), ArgumentError, "a function or a prompt"),
        (lambda w: flow.nn.dropout(w, 0.5, noise_shape=[2]), ArgumentError, "noise_shape"),
        (flow.losses.add_loss, FunctionError, "must call minimize"),
    ],
)
def test_misuse_is_refused(misuse, error, message):
    @flow.global_function("train")
    def train():
        misuse(weight())

    with pytest.raises(error, match=message):
        train()


def check_seeded_dropout():
    @flow.global_function("train")
    def train(x: like(normal(9, 40))) -> tp.Bundle[tp.Numpy]:
        w = weight(shape=(9, 40))
        with flow.scope.config(checkpointing=True):
            dropped = flow.nn.dropout(x * w, 0.75, seed=5)
            loss = flow.math.square(dropped) / 2
        flow.optimizer.SGD(fixed(360), momentum=0).minimize(loss)
        twin, other = (flow.nn.dropout(x, 0.75, seed=seed) for seed in (5, 6))
        return dropped, twin, other, flow.nn.dropout(x, 0.5, noise_shape=(9, 1))

    ones = previous = np.ones((9, 40), np.float32)
    for _ in range(2):
        flow.load_variables({"w": ones})
        dropped, twin, other, by_row = train(ones)
        assert set(dropped.flat) == {0, 4} and 0.6 < dropped.mean() < 1.4
        assert (dropped == twin).all() and (dropped != other).any() and (dropped != previous).any()
        previous = dropped
        close(variables()["w"], 1 - dropped**2)
        assert set(by_row.sum(1)) <= {0, 80}


def test_a_seed_gives_dropout_its_own_series_of_masks(on_two_devices):
    on_two_devices(check_seeded_dropout)


def check_shuffles_and_coins():
    rows = normal(41, 30)

    @flow.global_function()
    def draw(x: like(rows)) -> tp.Bundle[tp.Numpy]:
        order = flow.random.generate_random_batch_permutation_indices(x, seed=3)
        coins = flow.random.bernoulli(flow.constant_like(x, 0.25), dtype=flow.int8)
        with flow.scope.placement("cpu", "0:1"):
            labels = flow.random.shuffle(flow.range(41, dtype=flow.int32), seed=3)
        return order, flow.random.shuffle(x, seed=3), flow.random.shuffle(x), coins, labels

    (order, seeded, free, coins, labels), again = draw(rows), draw(rows)
    close(np.sort(order), np.arange(41, dtype=np.int32))
    close(seeded, rows[order])
    close(labels, order)
    close(free[free[:, 0].argsort()], rows[rows[:, 0].argsort()])
    assert (order != again[0]).any() and (free != again[2]).any()
    assert coins.dtype == np.int8 and 0.17 < coins.mean() < 0.33


def test_shuffles_keep_every_row_and_coins_follow_their_odds(on_two_devices):
    on_two_devices(check_shuffles_and_coins)


def check_idle_rows(kind):
    table, listed = normal(7, 3), {"include_op_names": {"op_name": ["table"]}}
    settings = {"indexed_slices_optimizer_conf": listed} if kind == "listed" else {}
    batches = np.array([[0, 1, 1, 5], [2, 5, 2, 2], [0, 6, 6, 2]], np.int32)

    @flow.global_function("train", configured(**settings))
    def train(ids: like(batches[0])):
        rows = weight("table", (7, 3), distribute=flow.distribute.split(1))
        loss = flow.math.square(flow.gather(rows, ids)) * flow.cast(flow.range(3), flow.float32)
        adam = flow.optimizer.Adam(fixed(), do_bias_correction=True)
        (adam if kind == "listed" else flow.optimizer.LazyAdam(fixed())).minimize(loss)

    flow.load_variables({"table": table})
    expected = torch.nn.Embedding.from_pretrained(torch.tensor(table), freeze=False, sparse=True)
    optimizer = torch.optim.SparseAdam(expected.parameters(), 0.1)
    for ids in batches:
        train(ids)
        optimizer.zero_grad()
        (expected(T(ids)).square() * torch.arange(3)).mean().backward()
        optimizer.step()
        close(variables()["table"], expected.weight)


@pytest.mark.parametrize("kind", ["LazyAdam", "listed"])
def test_only_rows_with_a_gradient_move(on_two_devices, kind):
    on_two_devices(check_idle_rows, kind)


def configured_function(conf):
    config = flow.FunctionConfig()
    config.train.primary_lr(0.1)
    config.train.model_update_conf(conf)

    @flow.global_function(config)
    def train():
        flow.losses.add_loss(flow.math.square(weight()))

    return train


def test_the_config_may_name_the_optimizer():
    train = configured_function({"momentum_conf": {"beta": 0.5}})
    w = torch.ones(3, requires_grad=True)
    optimizer = torch.optim.SGD([w], 0.1, momentum=0.5)
    for _ in range(3):
        train()
        w.grad = 2 * w.detach() / 3
        optimizer.step()
    close(variables()["w"], w)
    flow.clear_default_session()
    with pytest.raises(ArgumentError, match="learning_rate_decay"):
        configured_function({"adam_conf": {}, "learning_rate_decay": {}})()


def test_the_config_and_the_body_may_not_both_name_an_optimizer():
    config = flow.FunctionConfig()
    config.train.primary_lr(0.5)

    @flow.global_function(config)
    def train():
        flow.optimizer.SGD(fixed()).minimize(weight())

    with pytest.raises(FunctionError, match="primary_lr"):
        train()


def test_a_test_case_starts_with_a_fresh_session():
    configured_function({"naive_conf": {}})()
    flow.unittest.TestCase().setUp()
    assert variables() == {}
