"""A graph lets `transformers` leave out a long batch's mask, where its values can be read."""

import pytest
import torch
from context_cases import LENGTH, batch_of, loss_of, published
from training import Train, assert_trains_like_pytorch

import braidflow as flow
from braidflow._compiler.trace import causal_masks
from braidflow.parallel import Mesh, lay_out


def test_a_long_batch_without_padding_needs_no_mask(monkeypatch):
    monkeypatch.setattr(causal_masks, "LONG_SEQUENCE", LENGTH)
    torch.manual_seed(0)
    model, padded = published("llama"), batch_of("padded")
    full = padded | {"attention_mask": torch.ones_like(padded["attention_mask"])}
    batches = [[full], [padded], [full]]
    graph = assert_trains_like_pytorch(model, loss_of, batches, rtol=1e-4, atol=1e-4)
    jobs = [str(step.job) for step in graph._cache._steps]
    assert sorted(f"{LENGTH},{LENGTH}]" in job for job in jobs) == [False, True]


@pytest.mark.parametrize(("has_mask", "gathered"), [(False, "heads"), (True, "keys")])
def test_a_simulated_cluster_is_explained(has_mask, gathered):
    with flow.parallel.simulate(2):
        mesh = Mesh("cpu", context=2)
        model, tokens = lay_out(published("llama"), mesh), torch.ones(1, LENGTH, dtype=torch.long)
        graph = Train(model, flow.optim.SGD(model.parameters(), lr=1), loss_of)
        names = ["input_ids", "labels", *["attention_mask"] * has_mask]
        report = str(graph.explain(mesh.batch(dict.fromkeys(names, tokens))))
    assert ("all_gather" if gathered == "keys" else "all_to_all") in report
    assert ("reduce_scatter" in report) == has_mask and "context ranks 2" in report
