"""Tensor parallelism from the weights' layouts, and the collectives that it needs."""

from collections import Counter

import pytest
import torch
import transformers as hf
from devices import device_type, on_every_device
from layouts import PATTERNS, Settings, Transformer, train_both
from training import B, P, S

import braidflow as flow
from braidflow._compiler.ir.job import op_type
from braidflow.errors import LayoutError
from braidflow.parallel import Mesh, lay_out, split_in_units

pytestmark = on_every_device

ROWS, LENGTH, WORDS = 4, 7, 41
SIZES = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 6, "vocab_size": WORDS}


def make(name):
    if name == "gpt2":
        drop = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "use_cache": False}
        sizes = {"n_embd": 24, "n_layer": 2, "n_head": 3, "bos_token_id": 0, "eos_token_id": 0}
        return hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=WORDS, **sizes, **drop))
    if name == "llama":
        config = hf.LlamaConfig(**SIZES, intermediate_size=17, num_key_value_heads=3)
        return hf.LlamaForCausalLM(config)
    drop = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    return hf.BertForMaskedLM(hf.BertConfig(**SIZES, intermediate_size=17, **drop))


LAYERS = {
    "gpt2": lambda model: model.transformer.h,
    "llama": lambda model: model.model.layers,
    "bert": lambda model: model.bert.encoder.layer,
}


def text_batch():
    ids = torch.randint(1, WORDS, (ROWS, LENGTH))
    mask = torch.arange(LENGTH) < torch.randint(3, LENGTH + 1, (ROWS, 1))
    return ids, mask.long(), ids.masked_fill(~mask, -100)


def text_loss(model, ids, mask, labels):
    return model(input_ids=ids, attention_mask=mask, labels=labels).loss


def train(name, settings):
    """Count the collectives on floats of the step: on activations, and on anything else."""
    torch.manual_seed(0)
    if name == "plain":
        graph, tokens = train_both(settings), 12 * 5
    else:
        batches, tokens = [text_batch() for _ in range(3)], ROWS * LENGTH
        graph = train_both(settings, make(name), batches, name, text_loss, layers=LAYERS[name])
    job = graph._compiled_job
    activations, others = Counter(), Counter()
    for op in job.ops:
        kind = op_type(op)
        if kind.startswith(("all_", "reduce_")) and op.inputs[0].spec.dtype.is_floating_point:
            sizes = {value.spec.numel for value in op.inputs}
            is_activation = tokens * (12 if name == "plain" else 24) in sizes
            found = activations if is_activation else others
            found[kind if found is others else (op.origin.phase, kind)] += 1
    return dict(activations), set(others)


@pytest.mark.parametrize("name", ["plain", "gpt2", "llama", "bert"])
def test_two_all_reduces_a_layer_each_way_and_no_weight_moves(two_ranks, name):
    activations, others = two_ranks(train, name, Settings(tensor=2))[0]
    # For two layers; one more goes forward for the split embedding, and one back for the head.
    assert activations == {("forward", "all_reduce"): 5, ("backward", "all_reduce"): 5}
    assert others == {"all_reduce"}


@pytest.mark.parametrize("name", ["plain", "gpt2", "llama", "bert"])
def test_sequence_parallelism_halves_each_all_reduce(two_ranks, name):
    activations, others = two_ranks(train, name, Settings(tensor=2, sequence=True))[0]
    kinds = ("reduce_scatter", "all_gather")
    assert activations == {(phase, kind): 5 for phase in ("forward", "backward") for kind in kinds}
    assert others == {"all_reduce"}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(
    "settings",
    [
        Settings(data=2, tensor=2, zero=3),
        Settings(pipeline=2, tensor=2, accumulate=2, sequence=True, recompute=True),
        Settings(pipeline=2, data=2, accumulate=2, zero=3),
    ],
    ids=["zero-tensor", "pipeline-tensor", "pipeline-zero"],
)
def test_hugging_face_models_on_a_mesh(four_ranks, name, settings):
    four_ranks(train, name, settings)


def refusals():
    for sizes, message in [
        ({"data": 2, "tensor": 2}, "needs 4 ranks, and has 2.*--ranks 4"),
        ({"data": -1, "tensor": 3}, "a multiple of 3"),
        ({"data": 0}, "positive"),
    ]:
        with pytest.raises(LayoutError, match=message):
            Mesh(device_type(), **sizes)
    mesh, model = Mesh(device_type(), data=-1, tensor=2), Transformer()
    assert mesh.sizes == {"data": 1, "tensor": 2} and mesh.sbp(tensor=S(1)) == (B, S(1))
    for patterns, message in [
        ({**PATTERNS, "*.qvk.*": S(0)}, "'.*qvk.*' matches nothing; names look like embed.weight"),
        ({"*.bias": S(1)}, "layers.0.norm1.bias: .*out of range"),
        ({"*.bias": P}, "partial sum"),
        ({"*.up.*": split_in_units(0, 2)}, "whole units of 2"),
        ({"*.up.*": {"model": S(0)}}, "no axis 'model'"),
        ({"embed.*": S(0), "head.*": S(1)}, "are tied"),
        ("gpt3", "presets are"),
        ("gpt2", "Hugging Face"),
    ]:
        with pytest.raises(LayoutError, match=message):
            lay_out(model, mesh, patterns)
    with pytest.raises(LayoutError, match="does not suit"):
        lay_out(make("gpt2"), mesh, "llama")
    assert not any(isinstance(p, flow.Tensor) for p in model.parameters())


def test_refusals_leave_the_model_alone(two_ranks):
    two_ranks(refusals)
