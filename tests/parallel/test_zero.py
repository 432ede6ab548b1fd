"""ZeRO's stages, and optimizers on what it splits."""

import collections
import copy

import pytest
import torch
from devices import on_every_device
from layouts import PATTERNS, Settings, Transformer, token_batches, token_loss, train_both
from torch import nn
from torch.testing import assert_close
from training import B, S, assert_same_state, train_plain, whole

import braidflow as flow
from braidflow._compiler.ir.job import op_type
from braidflow._compiler.ir.plan import Builtin, StartBucket, StartTransfer
from braidflow._compiler.passes.lowering import lower
from braidflow.parallel import lay_out

pytestmark = on_every_device


def phases(stage):
    """Train on batches of changing shape, and say when a weight travels."""
    torch.manual_seed(0)
    model = Transformer()
    model.layers[0].up.requires_grad_(False)
    batches = [*token_batches(12, 2), *token_batches(20, 1), *token_batches(12, 1)]
    graph = train_both(Settings(data=3, zero=stage, accumulate=4), model, batches)
    assert model.head.weight is model.embed.weight
    state = graph.state_dict()
    assert "model.layers.0.up.weight-m" not in state
    moments = state["model.layers.0.qkv.weight-m"]
    assert moments.to_local().numel() * 3 == moments.numel()
    found = {}
    for op in graph._compiled_job.ops:
        if op.call is None and op.inputs and op.inputs[0].spec.shape == moments.shape:
            found.setdefault(op_type(op), set()).add(op.origin.phase)
    return found["all_gather"], found["reduce_scatter"], model.layers[0].up.weight.sbp[1]


@pytest.mark.parametrize(
    ("stage", "expected"),
    [
        (1, ({"prepare"}, {"update"}, B)),
        (2, ({"prepare"}, {"backward"}, B)),
        (3, ({"forward", "backward"}, {"backward"}, S(1))),
    ],
)
def test_what_each_stage_keeps(three_ranks, stage, expected):
    assert three_ranks(phases, stage) == [expected] * 3


class Predict(flow.nn.Graph):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def build(self, tokens):
        return self.model(tokens)


def shared_with_others():
    settings = Settings(data=2, zero=3)
    graph = train_both(settings)
    model, reference = graph.model.to(nn.Module), Transformer()
    reference.load_state_dict({name: whole(value) for name, value in model.state_dict().items()})
    tokens = token_batches(3)[0][0]
    predict = Predict(model)
    for run in (model, predict):
        assert_close(whole(run(settings.mesh().batch(tokens))), reference(tokens))


def test_eager_code_and_other_graphs_use_the_split_model(two_ranks):
    two_ranks(shared_with_others)


def messages(accumulate):
    """Count each phase's messages, the share of the weights held, and the waits made at once."""
    settings = Settings(data=2, zero=3, accumulate=accumulate, layers=4)
    graph = train_both(settings, batches=token_batches(steps=2))
    instructions = lower(graph._compiled_job, flow.env.get_rank()).instructions
    last_use = {r.root: at for at, each in enumerate(instructions) for r in each.inputs}
    started, held, most, at_once = collections.Counter(), {}, 0, 0
    for at, each in enumerate(instructions):
        if not isinstance(each.op, (StartBucket, StartTransfer)):
            continue
        wait = instructions[end := last_use[each.outputs[0]]]
        assert wait.op in (Builtin.WAIT, Builtin.FINISH_TRANSFER)
        conversions = getattr(each.op, "conversions", [each.op])
        gathers = conversions[0].target.sbp[1] == B
        started[each.origin.phase, "gather" if gathers else "scatter"] += 1
        at_once += not any(hasattr(i.op, "namespace") for i in instructions[at:end])
        if gathers:
            held |= {register: register.spec.numel for register in wait.outputs}
            most = max(most, sum(size for r, size in held.items() if last_use[r] > at))
    sharded = [p for p in graph.model.to(nn.Module).parameters() if p.sbp[1] != B]
    return started, len(sharded), most / sum(p.numel() for p in sharded), at_once


@pytest.mark.parametrize("accumulate", [1, 2])
def test_stage_3_sends_few_buckets_ahead_and_holds_part_of_the_model(two_ranks, accumulate):
    started, parameters, held, at_once = two_ranks(messages, accumulate)[0]
    assert set(started) == {("forward", "gather"), ("backward", "gather"), ("backward", "scatter")}
    assert parameters == 21 and all(4 <= count <= 7 for count in started.values()), started
    assert held <= 0.55
    # Nothing is left to compute beside the first gather of a phase, or the last reduce-scatter.
    assert at_once <= 3


def lars(parameters):
    return flow.optim.LARS(parameters, lr=0.5, weight_decay=0.01, lars_coefficient=0.02)


def lamb(parameters):
    return flow.optim.LAMB(parameters, lr=0.01, eps=1e-3, weight_decay=0.01)


def clipped(parameters, order):
    group = {"params": parameters, "clip_grad_max_norm": 0.01, "clip_grad_norm_type": order}
    return flow.optim.SGD([group], lr=0.5, momentum=0.9, weight_decay=0.1)


OPTIMIZERS = {
    "lars": lars,
    "lamb": lamb,
    "torch": lambda parameters: torch.optim.RMSprop(parameters, lr=1e-3, eps=1e-2),
    "clip 1": lambda parameters: clipped(parameters, 1),
    "clip inf": lambda parameters: clipped(parameters, torch.inf),
}


def optimize(name, settings):
    torch.manual_seed(0)
    model, batches, mesh = Transformer(), token_batches(steps=3), settings.mesh()
    reference = copy.deepcopy(model)
    plain = OPTIMIZERS[name](reference.parameters())
    if name.startswith("clip"):
        order = plain.param_groups[0]["clip_grad_norm_type"]
        clip = lambda *_: nn.utils.clip_grad_norm_(reference.parameters(), 0.01, order) and None  # noqa: E731
        plain.register_step_pre_hook(clip)
    train_plain(reference, plain, token_loss, batches)
    lay_out(model, mesh, PATTERNS)
    graph = settings.graph(model, OPTIMIZERS[name](model.parameters()))
    for batch in batches:
        graph(*map(mesh.batch, batch))
    assert_same_state(model, reference, rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize(
    "settings", [Settings(data=2, pipeline=2, zero=2), Settings(tensor=2, pipeline=2, accumulate=2)]
)
def test_norms_are_those_of_whole_tensors(four_ranks, name, settings):
    four_ranks(optimize, name, settings)


def test_lars_by_hand():
    weight = nn.Parameter(torch.tensor([3.0, 4.0]))
    optimizer = flow.optim.LARS([weight], 2, momentum=0.5, weight_decay=0.2, lars_coefficient=0.1)
    weight.grad = torch.tensor([0.0, 1.0])
    optimizer.step()
    first = 2 * (0.1 * 5 / (1 + 0.2 * 5)) * torch.tensor([0.6, 1.8])
    assert_close(weight.data, torch.tensor([3.0, 4.0]) - first)


@pytest.mark.parametrize(
    "options", [{"stage": 4}, {"shard_min_size": 0}, {"shard_restore_level": 3}]
)
def test_bad_settings(options):
    with pytest.raises(AssertionError):
        Predict(nn.Tanh()).config.enable_zero(**options)
