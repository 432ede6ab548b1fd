"""The host never waits for the GPU in a warm step, except once to learn of an overflow."""

import copy

import pytest
import torch
import transformers
from devices import on_stand_in
from layouts import PATTERNS, Settings, Transformer, token_batches, token_loss
from stand_in import device
from torch import nn
from torch.testing import assert_close
from training import Train

import braidflow as flow
from braidflow.parallel import lay_out

pytestmark = on_stand_in
BFLOAT16, SCALED = {"amp": torch.bfloat16}, {"amp": torch.float16, "scale": True}


def warm_syncs(step, *batch):
    """The most host syncs in any of three warm steps. The loss scale grows in every second one."""
    counts = []
    for _ in range(5):
        before = device.host_syncs()
        step(*batch)
        counts.append(device.host_syncs() - before)
    return max(counts[2:])


def in_two_groups(model, kind=torch.optim.AdamW):
    return kind([{"params": [p for p in model.parameters() if p.ndim == n]} for n in (1, 2)], 0.01)


def syncs_of_a_layout(settings):
    torch.manual_seed(0)
    model, mesh = Transformer(settings.layers, dropout=0.1), settings.mesh()
    lay_out(model, mesh, PATTERNS if settings.tensor > 1 else None)
    optimizer = in_two_groups(model, flow.optim.AdamW)
    optimizer.param_groups[1].update(clip_grad_max_norm=1.0, clip_grad_norm_type=2)
    return warm_syncs(settings.graph(model, optimizer), *map(mesh.batch, token_batches(steps=1)[0]))


@pytest.mark.parametrize(
    "settings",
    [
        Settings(data=2, zero=3, accumulate=2, layers=1, **BFLOAT16),
        Settings(tensor=2, sequence=True, recompute=True, layers=1, **SCALED),
        Settings(pipeline=2, accumulate=2, **SCALED),
    ],
)
def test_a_parallel_step(two_ranks, settings):
    assert two_ranks(syncs_of_a_layout, settings) == [settings.scale] * 2


@pytest.mark.parametrize("scaler", [flow.amp.StaticGradScaler(8), flow.amp.GradScaler(8)])
def test_a_fused_step_of_llama(scaler):
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 11}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes))
    graph = Train(model, in_two_groups(model), lambda m, x: m(x, labels=x).loss)
    graph.config.enable_amp()
    graph.config.enable_kernel_fusion(True)
    graph.set_grad_scaler(scaler)
    assert warm_syncs(graph, torch.randint(11, (2, 7))) == isinstance(scaler, flow.amp.GradScaler)


def test_a_traced_step_with_pytorchs_scaler():
    model, scaler = Transformer(1), torch.amp.GradScaler(init_scale=8, growth_interval=2)
    optimizer = in_two_groups(model)

    def step(*batch):
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = token_loss(model, *batch)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        scaler.step(optimizer)
        scaler.update()
        return loss

    assert warm_syncs(flow.nn.Graph.trace(step), *token_batches(steps=1)[0]) == 1


def syncs_of_eager_ddp():
    torch.manual_seed(0)
    model, x = nn.Sequential(*(nn.Linear(3, 3) for _ in range(3))), torch.randn(2, 4, 3)
    reference = copy.deepcopy(model)
    flow.nn.parallel.DistributedDataParallel(model, bucket_size=2)

    def step(model, x):
        model.zero_grad()
        model(x).square().mean().backward()
        return [parameter.grad for parameter in model.parameters()]

    assert_close(step(model, own := x[flow.env.get_rank()]), step(reference, x))
    return warm_syncs(step, model, own)


def test_eager_data_parallelism(two_ranks):
    assert two_ranks(syncs_of_eager_ddp) == [0, 0]
