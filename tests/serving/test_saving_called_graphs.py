"""`flow.save(graph, path)` writes a saved model for the graph's latest call."""

import numpy as np
import pytest
import torch

import braidflow as flow
from braidflow._compiler.graph.config import Conventions
from braidflow.errors import ArgumentError, SavedModelError


def served(path, **inputs):
    session = flow.serving.InferenceSession()
    try:
        session.load_saved_model(path)
        session.launch()
        return session.run(path.name, **{name: x.numpy() for name, x in inputs.items()})[0]
    finally:
        session.close()


def test_it_takes_the_latest_arguments_and_any_batch(tmp_path):
    graph = flow.nn.Graph.trace(lambda x, *, y, power: x**power + y)
    with pytest.raises(SavedModelError, match="call it first"):
        flow.save(graph, tmp_path / "m")
    graph(flow.ones(4, 2), y=flow.ones(4, 2), power=2)
    graph(flow.ones(4, 3), y=flow.ones(4, 1), power=3)
    with pytest.raises(ArgumentError, match="state_dict"):
        flow.save(graph, tmp_path / "m", background=True)
    flow.save(graph, tmp_path / "m")
    x, y = flow.randn(7, 3), flow.randn(7, 1)
    np.testing.assert_allclose(served(tmp_path / "m", x=x, y=y), x**3 + y, atol=1e-5)


def test_a_batch_that_is_not_free_is_saved_as_it_was(tmp_path):
    graph = flow.nn.Graph.trace(lambda x: x.reshape(2, 6).sum(1))
    expected = graph(x := flow.randn(4, 3))
    flow.save(graph, tmp_path / "m")
    np.testing.assert_allclose(served(tmp_path / "m", x=x), expected, atol=1e-5)


def layers(nn):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Linear(5, 2))


class Train(flow.nn.Graph):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.add_optimizer(flow.optim.SGD(model.parameters(), lr=0.1))

    def build(self, x):
        y = self.model(x)
        y.square().mean().backward()
        return y


def train_and_save(rows, path):
    model, x = layers(flow.nn), flow.tensor(rows)
    if is_global := flow.env.get_world_size() > 1:
        model.to_global(everyone := flow.placement.all("cpu"), flow.sbp.broadcast)
        x = x.to_global(everyone, flow.sbp.broadcast).to_global(sbp=flow.sbp.split(0))
    graph = Train(model)
    graph.config.enable_zero(is_global, stage=3, shard_min_size=1)
    for _ in range(2):
        graph(x)
        flow.save(graph, path)
        assert model[1].training


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_training_graph_is_saved_in_eval_mode_and_trains_on(tmp_path, request, ranks):
    rows, reference = torch.randn(5, 3), layers(torch.nn)
    optimizer = torch.optim.SGD(reference.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        reference(rows).square().mean().backward()
        optimizer.step()
    if ranks == 2:
        request.getfixturevalue("two_ranks")(train_and_save, rows, tmp_path / "m")
    else:
        train_and_save(rows, tmp_path / "m")
    expected = reference.eval()(rows[:3]).detach()
    np.testing.assert_allclose(served(tmp_path / "m", x=rows[:3]), expected, atol=1e-5)


class Predicts(flow.nn.Graph):
    def __init__(self, model, after=lambda y: y):
        super().__init__()
        self.model, self.after = model, after
        self.add_optimizer(flow.optim.SGD(model.parameters(), lr=0.1))
        self.config._conventions = Conventions(freezes_modes=True)

    def build(self, x):
        (y := self.after(self.model(x))).sum().backward()
        return y


def test_a_graph_that_keeps_its_modes_is_saved_in_eval_mode(tmp_path):
    model, x = layers(flow.nn).append(flow.nn.Dropout()), flow.randn(4, 3)
    (graph := Predicts(model))(x)
    flow.save(graph, tmp_path / "m")
    assert model.training and (graph(x) == 0).any()
    flow.save(graph, tmp_path / "m")
    np.testing.assert_allclose(served(tmp_path / "m", x=x), model.eval()(x).detach(), atol=1e-5)


def test_dropout_that_ignores_the_mode_is_refused(tmp_path):
    graph = Predicts(layers(flow.nn), torch.nn.functional.dropout)
    graph(flow.randn(4, 3))
    with pytest.raises(SavedModelError, match="draws random numbers in eval mode too"):
        flow.save(graph, tmp_path / "m")


def test_the_folder_of_a_checkpoint_is_refused(tmp_path):
    (graph := Predicts(layers(flow.nn)))(flow.randn(4, 3))
    flow.save(graph.state_dict(), tmp_path / "m", save_as_external_data=True)
    with pytest.raises(SavedModelError, match="holds a checkpoint"):
        flow.save(graph, tmp_path / "m")


def _save_for_each_rank(folder):
    graph, x = flow.nn.Graph.trace(lambda x: x + 1), flow.ones(4, 2)
    whole = x.to_global(flow.placement.all("cpu"), flow.sbp.broadcast)
    graph(whole)
    with pytest.raises(SavedModelError, match="to one path"):
        flow.save(graph, folder / str(flow.env.get_rank()))


def test_ranks_cannot_save_a_global_model_to_paths_of_their_own(two_ranks, tmp_path):
    two_ranks(_save_for_each_rank, tmp_path)
    assert not [*tmp_path.iterdir()]
