"""Pretrained models fine-tune with the losses of one process. They are downloaded if need be."""

import functools

import pytest
import torch
import transformers as hf
from devices import device_type, on_every_device, using_device
from layouts import Settings, adamw, train_in_pytorch
from torch.testing import assert_close
from training import whole

from braidflow.parallel import lay_out

pytestmark = on_every_device

TEXT = "The rain had stopped by noon, and the whole town came out to see the river. " * 3
MODELS = {
    "gpt2": ("distilbert/distilgpt2", lambda model: model.transformer.h),
    "llama": ("HuggingFaceTB/SmolLM2-135M-Instruct", lambda model: model.model.layers),
}


def load(kind):
    """The first layers are enough to tell, and keep the test short."""
    name, _ = MODELS[kind]
    fewer = {"num_hidden_layers": 4} if kind == "llama" else {}
    with using_device("cpu"):  # On a GPU, transformers may fetch other kernels from the hub.
        model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32, **fewer)
    model.config.use_cache = False
    tokens = hf.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    return model.to(device_type()).eval(), [(tokens[0, :32].view(4, 8).to(device_type()),)] * 3


def loss_of(model, tokens):
    return model(input_ids=tokens, labels=tokens).loss


@functools.cache
def in_one_process(kind, device):
    try:
        model, batches = load(kind)
    except OSError as error:
        pytest.skip(f"cannot download the model: {error}")
    return train_in_pytorch(model, batches, Settings(), loss_of, lr=1e-4)


def fine_tune(kind, settings):
    (model, batches), mesh = load(kind), settings.mesh()
    lay_out(model, mesh, kind if settings.tensor > 1 else None)
    graph = settings.graph(model, adamw(model, lr=1e-4), loss_of, MODELS[kind][1])
    return [whole(graph(*map(mesh.batch, batch))).mean().item() for batch in batches]


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize(
    "settings",
    [Settings(data=2, zero=3), Settings(tensor=2), Settings(pipeline=2, accumulate=2)],
    ids=["zero", "tensor", "pipeline"],
)
def test_fine_tuning(two_ranks, kind, settings, device):
    expected = torch.stack(in_one_process(kind, device))
    assert expected[-1] < expected[0] - 0.1
    assert_close(torch.tensor(two_ranks(fine_tune, kind, settings)[0]), expected, rtol=1e-4, atol=0)
