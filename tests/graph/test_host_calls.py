"""A Python call inside a plan runs once where it was recorded, whatever the passes do."""

import pytest
import torch

import braidflow as flow
from braidflow._compiler.ir.job import HostCall
from braidflow._compiler.trace.host_calls import call_on_host
from braidflow._tensor.layout.calls import TensorSpec


class Logging(flow.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.log = flow.nn.Linear(3, 3), []

    def noted(self, name, x):
        def doubled(x):
            self.log.append((name, len(x)))
            return [x * 2]

        spec = TensorSpec.dense(x.shape, x.dtype, x.device)
        return call_on_host(HostCall(name, doubled), [x], [spec])[0]

    def forward(self, x):
        self.noted("unread", x)
        y = self.linear(self.noted("same", x) + self.noted("same", x)).tanh()
        self.noted("late", y)
        return y * self.noted("constant", torch.ones(1))


class Train(flow.nn.Graph):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.add_optimizer(flow.optim.SGD(model.parameters(), lr=0.1))

    def build(self, x):
        (loss := self.model(x).square().mean()).backward()
        return loss


@pytest.mark.parametrize("setting", ["plain", "recompute", "exact", "micro-batches"])
def test_every_call_runs_once_and_in_order(setting):
    model, reference, x = Logging(), torch.nn.Linear(3, 3), torch.randn(6, 3)
    reference.load_state_dict(model.linear.state_dict())
    graph, optimizer = Train(model), torch.optim.SGD(reference.parameters(), lr=0.1)
    if setting == "recompute":
        graph.model.to(flow.nn.graph.GraphModule).activation_checkpointing = True
    elif setting != "plain":
        graph.config.set_gradient_accumulation_steps(2, exact=setting == "exact")
    rows = 3 if setting == "micro-batches" else 6
    calls = [("unread", rows), ("same", rows), ("same", rows), ("late", rows), ("constant", 1)]
    for _ in range(2):
        optimizer.zero_grad()
        (expected := (reference(x * 4).tanh() * 2).square().mean()).backward()
        optimizer.step()
        model.log.clear()
        torch.testing.assert_close(graph(x).mean().item(), expected.item())
        assert model.log == calls * (6 // rows)


def test_a_saved_model_refuses_a_call_by_name(tmp_path):
    model = Logging()
    graph = flow.nn.Graph.trace(lambda x: model.noted("doubling", x))
    with pytest.raises(flow.errors.SavedModelError, match=r"doubling .* runs Python code"):
        flow.saved_model.save(graph, tmp_path, torch.ones(2, 3))
