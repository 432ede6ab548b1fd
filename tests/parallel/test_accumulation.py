"""Accumulation takes the whole batch's step, however the loss is written."""

import copy
import warnings

import pytest
import step_losses
import torch
import torch.nn.functional as F
import transformers
from devices import device_type, on_every_device
from layouts import Settings, train_both
from step_losses import COUPLED, INDEPENDENT, WORDS, Tagger, tagged_batch
from torch import nn
from torch.testing import assert_close
from training import (
    S,
    Train,
    assert_same_state,
    at_any_size,
    collectives,
    everyone,
    sgd,
    train_plain,
    whole,
)

import braidflow as flow
from braidflow._compiler.ir.job import op_type
from braidflow.errors import GraphSetupError
from braidflow.parallel import lay_out, set_layout_independent_random

pytestmark = on_every_device
CLOSE = {"rtol": 1e-4, "atol": 1e-5}
PATTERNS = {"layers.0.0.*": S(0), "layers.1.0.weight": S(1), "embed.weight": S(0)}


def graph_of(model, loss_of, settings):
    """Return the graph, and a function that calls it on plain tensors."""
    mesh = settings.mesh()
    if settings.ranks > 1:
        lay_out(model, mesh, PATTERNS if settings.tensor > 1 else None)
    layers = (lambda model: model.layers) if hasattr(model, "layers") else (lambda model: [])
    graph = settings.graph(model, sgd(model.parameters()), loss_of, layers)
    return graph, lambda *batch: graph(*(map(mesh.batch, batch) if settings.ranks > 1 else batch))


def compare(loss_of, settings, rows=(7,), model=None, batches=None):
    """Train beside one PyTorch process. Returns the graph."""
    torch.manual_seed(0)
    model, batches = model or Tagger(), batches or [tagged_batch(count) for count in rows]
    reference = copy.deepcopy(model)
    expected = train_plain(reference, sgd(reference.parameters()), loss_of, batches)
    graph, call = graph_of(model, loss_of, settings)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*exact=False")
        losses = [whole(call(*batch)) for batch in batches]
    assert {each.shape for each in losses} == {(settings.accumulate,)}
    assert_close([each.mean() for each in losses], expected, **CLOSE)
    assert_same_state(model, reference, **CLOSE)
    return graph


@at_any_size()
def check(*arguments):
    compare(*arguments)


def largest_value(graph):
    return max(v.spec.numel for op in graph._compiled_job.ops if op.call for v in op.outputs)


@pytest.mark.parametrize("loss_of", INDEPENDENT)
def test_independent_rows_take_one_sweep_at_any_batch_size(loss_of):
    graph = compare(loss_of, Settings(accumulate=3), rows=(1, 2, 7, 6))
    assert graph._latest.executable.options.sweeps == (3,)


@pytest.mark.parametrize("loss_of", COUPLED)
def test_coupled_rows_take_further_sweeps(loss_of):
    graph = compare(loss_of, Settings(accumulate=3), rows=(2, 7, 6))
    assert len(graph._latest.executable.options.sweeps) > 1


@pytest.mark.parametrize("loss_of", [step_losses.mean, step_losses.chosen_against_rejected])
def test_no_activation_exists_for_the_whole_batch(loss_of):
    graph = compare(loss_of, Settings(accumulate=8), rows=(64,))
    assert largest_value(graph) == 64 * step_losses.LENGTH < 64 * step_losses.LENGTH * WORDS / 4


@pytest.mark.parametrize("extreme", [torch.max, torch.min, lambda x: x.norm(torch.inf)])
def test_the_backward_of_an_extreme_reads_the_values_that_its_forward_read(extreme):
    graph = compare(lambda model, x, _: extreme(model(x)), Settings(accumulate=3), rows=(6,))
    ops = graph._compiled_job.ops
    makers = {value: op for op in ops for value in op.outputs}
    sources = set()
    for value in (v for op in ops if op_type(op) == "eq" for v in op.inputs if v.spec.numel > 1):
        while op_type(makers[value]) in ("abs", "view"):
            value = makers[value].inputs[0]
        sources.add(op_type(makers[value]))
    assert sources == {"cut_micro_batches"}


LAYOUTS = [
    Settings(data=2, accumulate=2),
    Settings(data=2, accumulate=3, zero=2, recompute=True),
    Settings(pipeline=2, accumulate=4, schedule="interleaved"),
    Settings(tensor=2, accumulate=2, sequence=True),
    Settings(data=2, accumulate=2, zero=3, scale=True),
    Settings(pipeline=2, accumulate=3, schedule="zero_bubble", recompute=True),
    Settings(data=2, accumulate=4, zero=1),
]


@pytest.mark.parametrize(("number", "loss_of"), list(enumerate(INDEPENDENT + COUPLED * 2)))
def test_in_other_layouts(two_ranks, number, loss_of):
    two_ranks(check, loss_of, LAYOUTS[number % len(LAYOUTS)], (8, 5))


def test_a_batch_that_is_made_global_in_build(two_ranks):
    two_ranks(from_own_rows)


def from_own_rows():
    torch.manual_seed(0)
    model, batch = Tagger(), tagged_batch(6)
    reference = copy.deepcopy(model)
    (expected,) = train_plain(reference, sgd(reference.parameters()), step_losses.mean, [batch])

    def loss_of(model, *batch):
        return step_losses.mean(model, *(flow.to_global(x, everyone(), S(0)) for x in batch))

    flow.to_global(model, everyone(), flow.sbp.broadcast)
    graph = Train(model, sgd(model.parameters()), loss_of)
    graph.config.set_gradient_accumulation_steps(2)
    own = [x.chunk(2)[flow.env.get_rank()] for x in batch]
    assert_close(whole(graph(*own)).mean(), expected)
    assert_same_state(model, reference)
    assert graph._latest.executable.options.sweeps == (2,)


def with_other_inputs(model, class_weights, tokens, labels, temperature):
    logits = model(tokens).flatten(0, 1) / temperature
    return F.cross_entropy(logits, labels.flatten(), class_weights)


@pytest.mark.parametrize("rows", [4, WORDS])
def test_inputs_that_are_no_batch_are_not_cut(two_ranks, rows):
    batches = [(torch.rand(WORDS), *tagged_batch(rows), torch.tensor(t)) for t in (0.5, 2.0)]
    graph = compare(with_other_inputs, Settings(accumulate=2), batches=batches)
    assert len(graph._cache._steps) == 1
    two_ranks(check, with_other_inputs, Settings(data=2, accumulate=2), (), None, batches)


class Report(flow.nn.Graph):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.add_optimizer(sgd(model.parameters()))
        self.config.set_gradient_accumulation_steps(2)

    def build(self, x, y):
        found = metrics(self.model, x, y)
        found["loss"].backward()
        return found


def metrics(model, x, y):
    logits = model(x)
    return {
        "loss": F.cross_entropy(logits, y, reduction="sum"),
        "accuracy": (logits.argmax(1) == y).float().mean(),
        "means": logits.mean(0),
        "spread": logits.std(0, correction=0),
        "largest": logits.max(),
        "correct": (logits.argmax(1) == y).sum(),
        "counts": F.one_hot(y, 4).sum(0),
        "others": y.numel() - (y == 0).sum(),
        "logits": logits,
        "columns": logits.T,
        "pairs": logits @ logits.T,
        "bias": model.bias * 1,
    }


def outputs(rows):
    torch.manual_seed(0)
    model, x, y = nn.Linear(3, 4), torch.randn(rows, 3), torch.randint(4, (rows,))
    expected, mesh = metrics(model, x, y), flow.parallel.Mesh(device_type(), data=-1)
    found = Report(lay_out(copy.deepcopy(model), mesh))(mesh.batch(x), mesh.batch(y))
    for name, value in expected.items():
        got = whole(found[name])
        if name in ("correct", "counts", "others"):
            got = got.view(2, *value.shape).sum(0)
        elif name not in ("logits", "columns", "pairs", "bias"):
            got = got.view(2, *value.shape).mean(0)
        assert_close(got, value.detach(), msg=lambda text, name=name: f"{name}: {text}")
    assert rows == 1 or found["logits"].sbp == (S(0),) or flow.env.get_world_size() == 1


@pytest.mark.parametrize("rows", [8, 4, 5, 1])
def test_outputs_with_rows_are_whole_and_the_others_have_an_entry_for_each(two_ranks, rows):
    outputs(rows)
    two_ranks(outputs, rows)


def test_each_entry_of_a_mean_loss_is_its_micro_batch_s_share():
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    _, call = graph_of(model, lambda model, x: 100 + model(x).mean(), Settings(accumulate=2))
    assert call(torch.arange(4.0)[:, None]).tolist() == [100.5, 102.5]


class Normed(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Sequential(nn.Conv1d(2, 3, 2), nn.BatchNorm1d(3), nn.Tanh(), nn.Flatten()),
            nn.Sequential(nn.Linear(9, 3), nn.BatchNorm1d(3, momentum=0.3)),
        )

    def forward(self, x):
        return self.layers(x)


def two_views(model, x):
    return (model(x) - model(x.flip(2)).tanh()).square().sum()


def batch_norm(settings):
    torch.manual_seed(0)
    model = Normed().double()
    reference = copy.deepcopy(model)
    optimizer, (_, call) = sgd(reference.parameters()), graph_of(model, two_views, settings)
    for rows, parts in ((12, 3), (8, 3), (5, 2), (3, 1)):  # No micro-batch may have just one row.
        x = torch.randn(rows, 2, 4, dtype=torch.float64)
        optimizer.zero_grad()
        loss = sum(two_views(reference, part) for part in x.tensor_split(parts))
        loss.backward()
        optimizer.step()
        assert_close(whole(call(x)).mean(), loss.detach())
        assert_same_state(model, reference)


def test_batch_norm_takes_the_statistics_of_consecutive_micro_batches_on_any_mesh(two_ranks):
    batch_norm(Settings(accumulate=3))
    two_ranks(batch_norm, Settings(data=2, accumulate=3))
    two_ranks(batch_norm, Settings(pipeline=2, accumulate=3, recompute=True))


class Tracking(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.InstanceNorm1d(2, affine=True, track_running_stats=True)
        self.linear = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 3))
        self.register_buffer("average", torch.zeros(3))
        self.register_buffer("steps", torch.tensor(0))

    def forward(self, x):
        out = self.linear(self.norm(x)).relu_()
        self.steps += 1
        self.average = 0.5 * self.average + out.detach().mean((0, 1))
        return out.square().mean()


def test_other_buffers_change_once_a_step():
    batches = [(torch.randn(rows, 2, 4),) for rows in (6, 5)]
    check(lambda model, x: model(x), Settings(accumulate=3), (), Tracking(), batches)


def penalized(model, x):
    x = x.clone().requires_grad_()
    (slope,) = torch.autograd.grad(model(x).tanh().sum(), x, create_graph=True)
    return (slope.flatten(1).norm(dim=1) - 1).square().mean()


def test_a_gradient_penalty_works_but_not_through_batch_norm():
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
    compare(penalized, Settings(accumulate=2), model=model, batches=[(torch.randn(5, 3),)])
    _, call = graph_of(Normed(), penalized, Settings(accumulate=2))
    with pytest.raises(GraphSetupError, match=r"\.py:\d+: \w+ reads batch.*exact=False"):
        call(torch.randn(8, 2, 4))


class Centering(nn.Linear):
    def forward(self, x):
        return super().forward(x - x.cumsum(0) / 9).tanh()


def squares(model, x):
    return model(x).square().mean()


def test_rows_that_meet_in_every_layer_run_whole_and_say_so():
    torch.manual_seed(0)
    model, x = nn.Sequential(*(Centering(3, 3) for _ in range(5))), torch.randn(6, 3)
    reference, normed = copy.deepcopy(model), nn.Sequential(nn.BatchNorm1d(3), copy.deepcopy(model))
    (expected,) = train_plain(reference, sgd(reference.parameters()), squares, [(x,)])
    with pytest.warns(
        UserWarning, match=r"runs its batch whole.*cumsum needs all rows.*exact=False"
    ):
        losses = graph_of(model, squares, Settings(accumulate=2))[1](x)
    assert_close(whole(losses), expected.expand(2))
    assert_same_state(model, reference)
    with pytest.raises(GraphSetupError, match=r"cumsum .* batch norm .*exact=False"):
        graph_of(normed, squares, Settings(accumulate=2))[1](x)


class Dropping(flow.nn.Graph):
    """The loss is the root of a sum, so a second sweep needs the first one's masks."""

    def __init__(self, count):
        super().__init__()
        self.model = nn.ParameterList([torch.ones(50)])
        self.add_optimizer(torch.optim.SGD(self.model.parameters(), lr=1))
        self.config.set_gradient_accumulation_steps(count)

    def build(self, x):
        kept = F.dropout((x * self.model[0]).T)
        loss = kept.sum().sqrt()
        loss.backward()
        return loss, kept.T + torch.empty_like(kept.T).exponential_() * 0.01


def test_a_later_sweep_draws_what_the_first_one_drew():
    graph = Dropping(3)
    loss, kept = map(whole, graph(torch.ones(7, 50)))
    kept = kept.round()
    assert len({tuple(row) for row in kept.tolist()}) == 7
    assert_close(loss.mean(), kept.sum().sqrt())
    assert_close(whole(graph.state_dict()["model"]["0"]), 1 - kept.sum(0) / (2 * loss.mean()))


def test_layout_independent_draws_do_not_depend_on_the_cut():
    def run(count):
        torch.manual_seed(0)
        return whole(Dropping(count)(torch.ones(7, 50))[1])

    set_layout_independent_random()
    try:
        assert_close([run(2), run(7)], [run(1)] * 2)
    finally:
        set_layout_independent_random(False)


def labelled_loss(model, tokens, mask, labels):
    return model(input_ids=tokens, attention_mask=mask, labels=labels).loss


@pytest.mark.parametrize("kind", ["LlamaForCausalLM", "LlamaForSequenceClassification"])
def test_a_padded_transformer_builds_its_masks_for_one_micro_batch_at_a_time(kind):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "vocab_size": 9}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, pad_token_id=0, use_cache=False)
    mask = (torch.arange(40) < torch.randint(1, 41, (8, 1))).long()
    tokens = torch.randint(1, 9, (8, 40)) * mask
    labels = tokens.masked_fill(mask == 0, -100) if "Causal" in kind else torch.randint(2, (8,))
    model, batch = getattr(transformers, kind)(config), (tokens, mask, labels)
    graph = compare(labelled_loss, Settings(accumulate=8), model=model, batches=[batch])
    assert graph._latest.executable.options.sweeps == (8,) and largest_value(graph) == 40 * 40


def test_low_precision_sums_add_up_in_float32():
    model = nn.ParameterList([torch.ones(1, dtype=torch.bfloat16)])
    graph = Train(model, torch.optim.SGD(model.parameters(), lr=1), lambda m, x: (x * m[0]).sum())
    graph.config.set_gradient_accumulation_steps(512)
    graph(torch.ones(513, 1, dtype=torch.bfloat16))
    assert model[0].item() == -512


def reductions(settings):
    graph = train_both(settings)
    buckets = [op for op in graph._compiled_job.ops if type(op.action).__name__ == "Bucket"]
    floating = [op for op in buckets if op.inputs[0].spec.dtype.is_floating_point]
    large = [op for op in floating if any(value.spec.numel > 3 for value in op.inputs)]
    repeated = [op for op in buckets if op.origin.is_repeated and settings.accumulate > 1]
    return set(collectives(graph)), [op.inputs[0].spec.dtype for op in large], len(repeated)


@pytest.mark.parametrize("amp", [None, torch.bfloat16])
@pytest.mark.parametrize("count", [1, 3])
def test_gradients_are_reduced_in_one_float32_bucket_once_a_step(two_ranks, amp, count):
    found = two_ranks(reductions, Settings(data=2, accumulate=count, amp=amp))
    assert found == [({"all_reduce"}, [torch.float32], 0)] * 2
