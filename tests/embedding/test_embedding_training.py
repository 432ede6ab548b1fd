"""Rows train as those of a dense table do, of which only the batch's are updated."""

import copy

import numpy as np
import pytest
import torch
from embedding_support import (
    KEYS,
    OPTIMIZERS,
    Model,
    assert_trains_like_dense,
    batches,
    embedding,
    loss_of,
    rows_of,
)
from fused_tier import interpreted_kernels
from torch.testing import assert_close
from training import B, S, Train, spread, whole

import braidflow as flow
from braidflow import one_embedding
from braidflow._oneflow.alias.graph_conventions import Graph as OneFlowGraph


def scaled(graph):
    graph.set_grad_scaler(flow.amp.GradScaler(init_scale=2.0**20, growth_interval=1))


def averaged(graph):
    graph.config.set_gradient_accumulation_steps(3, exact=False)
    scaled(graph)


def exact(graph):
    graph.config.set_gradient_accumulation_steps(2)


def recomputed(graph):
    graph.model.to(flow.nn.graph.GraphModule).activation_checkpointing = True
    graph.config.enable_zero(True, stage=3, shard_min_size=1)


def mixed(graph):
    graph.config.enable_amp(True, dtype=torch.bfloat16)
    graph.set_grad_scaler(flow.amp.StaticGradScaler(1024))


SETTINGS = [
    {"rule": "adam", "configure": averaged, "clip": (0.05, 2.0), "overflows": [1], "disk": True},
    {"rule": "momentum", "configure": exact, "clip": (0.05, 1.0), "rows": 5},
    {"rule": "sgd", "configure": recomputed, "clip": (0.02, torch.inf), "rows": 1},
    {"rule": "sgd", "configure": mixed, "rtol": 0.03, "atol": 0.01},
    {"rule": "adagrad", "eager": True, "clip": (0.05, 2.0), "rows": 2, "disk": True},
]


@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize("rule", OPTIMIZERS)
def test_each_optimizer(tmp_path, rule, eager):
    assert_trains_like_dense(tmp_path, rule, eager=eager, rows=3)


def trains(path, number):
    assert_trains_like_dense(path, **SETTINGS[number])


@pytest.mark.parametrize("number", range(len(SETTINGS)))
def test_settings_cover_the_rows(tmp_path, three_ranks, number):
    trains(tmp_path, number)
    three_ranks(trains, tmp_path, number)


def test_kernel_fusion_leaves_the_lookups_alone(tmp_path):
    with interpreted_kernels():
        assert_trains_like_dense(
            tmp_path, "adam", configure=lambda g: g.config.enable_kernel_fusion(True)
        )


def in_stages(graph):
    for stage, block in enumerate([graph.model.first, graph.model.second, graph.model.top]):
        block.to(flow.nn.graph.GraphModule).set_stage(stage, flow.placement("cpu", [stage]))
    averaged(graph)


def trains_in_stages(path):
    assert_trains_like_dense(path, "momentum", configure=in_stages, clip=(0.05, 2.0))


def test_a_stage_of_a_pipeline_looks_up_the_rows_of_all_ranks(tmp_path, three_ranks):
    three_ranks(trains_in_stages, tmp_path)


@pytest.mark.parametrize("kind", ["int32", "uint32", "uint64"])
def test_keys_of_each_type_train_and_load(tmp_path, kind):
    low, high = np.iinfo(kind).min, np.iinfo(kind).max
    ids = torch.from_numpy(np.array([high, low, high - 1, high, low + 1], kind))
    table, other = (embedding(tmp_path, key_type=ids.dtype, padding_idx=high - 1) for _ in "ab")
    before = rows_of(table, ids)
    Train(table, flow.optim.SGD(table.parameters(), lr=1), total)(ids)
    other.load_state_dict(table.state_dict())
    assert_close((before - rows_of(other, ids))[:, 0], torch.tensor([2.0, 1, 0, 2, 1]))


def looks_up(path):
    tables = [
        one_embedding.make_table(one_embedding.make_constant_initializer(n)) for n in range(3)
    ]
    ids, numbers = KEYS.view(5, 2), torch.arange(10).view(5, 2)
    cases = [
        (S(0), None, numbers % 3),
        (B, spread(numbers // 4, S(1)), numbers // 4),
        (S(1), torch.tensor([2, 1], dtype=torch.uint8), 2 - numbers % 2),
    ]
    for sbp, table_ids, expected in cases:
        for in_graph in (False, True):
            table = embedding(path, tables=tables).eval()
            graph = flow.nn.Graph()
            graph.table, graph.build = table, lambda x, t, graph=graph: graph.table(x, t)
            rows = (graph if in_graph else table)(spread(ids, sbp), table_ids)
            assert rows.sbp == (S(0),)
            assert_close(whole(rows), expected[..., None].expand(5, 2, 3).float())
    # A key has one row, from the first table that asks for it.
    table = embedding(path, tables=tables, capacity=2).eval()
    assert whole(table(spread(torch.tensor([5, 6, 6, 5]), S(0))))[:, 0].tolist() == [0, 1, 1, 0]
    with pytest.raises(flow.errors.CapacityError, match="3 rows, and its capacity is 2"):
        table(spread(torch.tensor([4]), S(0)))
    with pytest.raises(flow.errors.LayoutError, match="mix local and global"):
        table.to_global(flow.placement.all("cpu"), B).train()(KEYS)
    return rows_of(embedding(path))


def test_lookups_do_not_depend_on_the_ranks(tmp_path, three_ranks):
    assert_close(
        three_ranks(looks_up, tmp_path), [rows_of(embedding(tmp_path))] * 3, rtol=0, atol=0
    )


def test_a_graph_of_oneflow_scales_the_rate_and_an_eval_graph_sees_the_update(tmp_path):
    table, ids = embedding(tmp_path), KEYS[[0, 1, 1]]
    train, predict = OneFlowGraph(), OneFlowGraph()
    train.table = predict.table = table
    train.build, predict.build = (
        lambda x: train.table(x).sum().backward(),
        lambda x: predict.table(x),
    )
    train.add_optimizer(flow.optim.SGD([{"params": table.parameters(), "lr_scale": 0.5}], lr=1))
    before = predict(KEYS[:3])
    train(ids), train(ids)
    assert_close(whole(before - predict(KEYS[:3])), torch.tensor([1.0, 2, 0])[:, None].expand(3, 3))


def test_frozen_rows_stay(tmp_path):
    model = Model(embedding(tmp_path / "a"), embedding(tmp_path / "b", size_factor=3))
    model.first.requires_grad_(False)
    before = rows_of(model.first), rows_of(model.second)
    Train(model, flow.optim.Adam(model.parameters()), loss_of)(*batches(4)[0])
    assert rows_of(model.first).equal(before[0]) and not rows_of(model.second).equal(before[1])


def test_eager_steps_need_the_wrapper_and_zero_grad_drops_gradients(tmp_path):
    table = embedding(tmp_path)
    before, plain = rows_of(table), flow.optim.SGD(table.parameters(), lr=1)
    table(KEYS).sum().backward()
    plain.step()
    with pytest.raises(ValueError, match=r"one_embedding\.Optimizer"):
        table(KEYS)
    optimizer = one_embedding.Optimizer(plain, [table])
    optimizer.zero_grad()
    torch.utils.checkpoint.checkpoint(table, KEYS[:1], use_reentrant=False).sum().backward()
    optimizer.step()
    assert_close(before - rows_of(table), torch.eye(len(KEYS), 1).expand(-1, 3))
    assert optimizer.state_dict()["state"]["step"] == 2


def total(model, ids):
    return model(ids).mul_(2).sum() / 2


def test_graphs_and_eager_code_keep_their_gradients_apart(tmp_path):
    table = embedding(tmp_path)
    before, plain = rows_of(table), flow.optim.SGD(table.parameters(), lr=1)
    optimizer, predict = one_embedding.Optimizer(plain, [table]), flow.nn.Graph()
    predict.table, predict.build = table, lambda x: predict.table(x)
    total(table, KEYS[:4]).backward()
    predict(KEYS), Train(table, plain, total)(KEYS[2:5])
    optimizer.step()
    assert_close((before - rows_of(table))[:6, 0], torch.tensor([1.0, 1, 2, 2, 1, 0]))


@pytest.mark.parametrize("set_to_none", [False, True])
def test_in_eval_mode_gradients_add_up_until_the_module_clears_them(tmp_path, set_to_none):
    table = embedding(tmp_path).eval()
    before = rows_of(table)
    optimizer = one_embedding.Optimizer(flow.optim.SGD(table.parameters(), lr=1), [table])
    total(table, KEYS).backward()
    table.zero_grad(set_to_none)
    total(table, KEYS[:2]).backward(), total(table, KEYS[1:3]).backward()
    optimizer.step()
    assert_close((before - rows_of(table))[:4, 0], torch.tensor([1.0, 2, 1, 0]))


def test_a_penalty_on_all_parameters_does_not_scale_the_rows(tmp_path):
    table = embedding(tmp_path)
    before, _ = rows_of(table), torch.nn.init.ones_(table.shadow)
    optimizer = flow.optim.SGD(table.parameters(), lr=1)
    Train(table, optimizer, lambda m, x: total(m, x) + m.shadow.square().sum())(KEYS)
    assert_close(rows_of(table), before - 1)


def test_mistakes_are_named(tmp_path):
    table, other = embedding(tmp_path), flow.nn.Linear(1, 1)
    with pytest.raises(ValueError, match="shadow of sparse is not in"):
        one_embedding.Optimizer(flow.optim.SGD(other.parameters()), [table])
    with pytest.raises(ValueError, match="size_factor=3"):
        Train(table, flow.optim.Adam(table.parameters()), lambda m, x: m(x).sum())(KEYS)
    with pytest.raises(ValueError, match=r"torch\.optim.* cannot train the rows"):
        Train(table, torch.optim.SGD(table.parameters()), lambda m, x: m(x).sum())(KEYS)
    with pytest.raises(AssertionError, match="key_type"):
        table(KEYS.int())
    with pytest.raises(ValueError, match="no table 1"):
        table(KEYS, torch.ones_like(KEYS))
    with pytest.raises(ValueError, match="last axes"):
        table(KEYS, torch.zeros(3, dtype=torch.int64))
    with pytest.raises(ValueError, match="2 columns"):
        column = one_embedding.make_column_options(one_embedding.make_constant_initializer(0))
        embedding(tmp_path, tables=[one_embedding.make_table([column] * 2)])
    with pytest.raises(ValueError, match="bfloat16"):
        embedding(tmp_path).bfloat16()(KEYS)
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(table)
    with pytest.raises(flow.errors.SavedModelError, match="one_embedding_lookup"):
        flow.saved_model.save(flow.nn.Graph.trace(lambda x: table(x)), tmp_path / "model", KEYS)


@pytest.mark.parametrize("in_graph", [False, True])
@pytest.mark.parametrize(
    "clip",
    [flow.nn.utils.clip_grad_value_, lambda *args: flow.nn.utils.clip_grad_norm_(*args, 1)],
)
def test_clipping_that_cannot_reach_the_rows_is_refused(tmp_path, clip, in_graph):
    table = embedding(tmp_path)
    optimizer = flow.optim.SGD(table.parameters(), lr=1)

    def step(ids):
        table(ids).sum().backward()
        flow.nn.utils.clip_grad_norm_(table.parameters(), 1)
        clip(table.parameters(), 0.1)

    graph = flow.nn.Graph()
    graph.table, graph.build = table, step
    graph.add_optimizer(optimizer) if in_graph else one_embedding.Optimizer(optimizer, [table])
    with pytest.raises(flow.errors.OptimizerError, match="only by their norm of order 2"):
        (graph if in_graph else step)(KEYS)


def test_roc_auc_score_counts_pairs():
    generator = torch.Generator().manual_seed(0)
    label, pred = (torch.randint(n, (50, 1), generator=generator) for n in (2, 9))
    margins = pred[label == 1][:, None] - pred[label == 0]
    expected = (margins.sign() + 1).float().mean().reshape(1) / 2
    graph = flow.nn.Graph.trace(lambda x, y: flow.roc_auc_score(x, y))
    for score in (flow.roc_auc_score, graph):
        assert_close(whole(score(label, pred.float().flatten())), expected)
    assert_close(whole(flow.roc_auc_score(spread(label, S(0)), spread(pred, S(0)))), expected)
    assert flow.roc_auc_score(label * 0, pred).isnan()
    assert flow.roc_auc_score(label, pred / pred).isnan()
