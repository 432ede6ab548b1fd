"""Layouts that come from a model itself: its `tp_plan`, its `pp_plan` and its adapters."""

import copy
import warnings

import peft
import pytest
import torch
import transformers as hf
from devices import device_type, on_every_device
from layouts import WORDS, token_batches, token_loss
from torch import nn
from torch.testing import assert_close
from training import S, Train, assert_same_state, collectives, sgd, train_plain, whole

from braidflow._tensor.wrapper import local_piece
from braidflow.errors import GraphSetupError
from braidflow.parallel import Mesh, lay_out, set_stages

pytestmark = on_every_device

SIZES = {
    "hidden_size": 24,
    "intermediate_size": 17,
    "vocab_size": 41,
    "num_attention_heads": 6,
    "use_cache": False,
    "pad_token_id": 0,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
MODELS = {
    "qwen2": {"num_key_value_heads": 3, "tie_word_embeddings": True},
    "gemma": {"num_key_value_heads": 1, "head_dim": 4},
    "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
}


def make(kind, adapted=(), layers=1):
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(kind, num_hidden_layers=layers, **SIZES, **MODELS[kind])
    model = hf.AutoModelForCausalLM.from_config(config)
    if not adapted:
        return model
    options = {"init_lora_weights": False, "fan_in_fan_out": kind == "gpt2"}
    return peft.get_peft_model(model, peft.LoraConfig(r=3, target_modules=adapted, **options))


def text_loss(model, ids, labels):
    return model(input_ids=ids, labels=labels).loss


def train(model, mesh, patterns, configure=None, loss_of=text_loss):
    """Compare with PyTorch. Returns the graph, and the shape of each shard on this rank."""
    reference, batches = copy.deepcopy(model), token_batches(rows=4, steps=2, length=7)
    expected = train_plain(reference, sgd(reference.parameters()), loss_of, batches)
    graph = Train(lay_out(model, mesh, patterns), sgd(model.parameters()), loss_of)
    if configure is not None:
        configure(graph)
    assert_close([whole(graph(*mesh.batch(batch))).mean() for batch in batches], expected)
    assert_same_state(model, reference)
    return graph, shards_of(model)


def shards_of(model):
    """The shapes as stored. `to_local` would give plain splits, not whole heads."""
    return {name: tuple(local_piece(p).shape) for name, p in model.named_parameters()}


def split_shards(kind, patterns, adapted=()):
    graph, shards = train(make(kind, adapted), Mesh(device_type(), tensor=2), patterns)
    return shards, set(collectives(graph, floating_only=True))


def assert_has(shards, expected):
    found = {end: {s for name, s in shards.items() if name.endswith(end)} for end in expected}
    assert found == {end: {shape} for end, shape in expected.items()}


def test_the_tp_plan_is_followed_but_a_single_key_stays_whole(two_ranks):
    shards, _ = two_ranks(split_shards, "gemma", None)[0]
    expected = {"q_proj.weight": (12, 24), "k_proj.weight": (4, 24), "tokens.weight": (21, 24)}
    assert_has(shards, expected)


def preset_shards(adapted):
    return shards_of(lay_out(make("qwen2", adapted), Mesh(device_type(), tensor=2), "llama"))


def test_adapters_follow_their_base_weights(two_ranks):
    shards, kinds = two_ranks(split_shards, "qwen2", None, ["q_proj", "o_proj"])[0]
    assert shards == two_ranks(preset_shards, ["q_proj", "o_proj"])[0]
    expected = {
        "q_proj.base_layer.weight": (16, 24),
        "q_proj.lora_A.default.weight": (3, 24),
        "q_proj.lora_B.default.weight": (16, 3),
        "o_proj.base_layer.weight": (24, 16),
        "o_proj.lora_A.default.weight": (3, 16),
        "o_proj.lora_B.default.weight": (24, 3),
    }
    assert_has(shards, expected)
    assert kinds == {"all_reduce"}


def test_adapters_of_transposed_weights_and_a_pattern_for_an_adapter(two_ranks):
    patterns = {"*.c_attn.weight": S(1), "*.wpe.*": S(0), "*.c_attn.lora_A.*": S(0)}
    shards, _ = two_ranks(split_shards, "gpt2", patterns, ["c_attn", "wpe"])[0]
    expected = {
        "lora_A.default.weight": (2, 24),
        "lora_B.default.weight": (36, 3),
        "lora_embedding_A.default": (3, 512),
        "lora_embedding_B.default": (24, 3),
    }
    assert_has(shards, expected)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(WORDS, 8)
        self.head = nn.Sequential(nn.Tanh(), nn.Linear(8, WORDS))
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))

    def forward(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def held_layers(how):
    mesh = Mesh(device_type(), pipeline=2)

    def configure(graph):
        graph.config.set_gradient_accumulation_steps(2)
        if how == "found":
            set_stages(graph.model, mesh, 4)
        elif how == "named":
            set_stages([graph.model.layers[0], graph.model.layers[1]], mesh)

    torch.manual_seed(0)
    if how == "planned":
        _, shards = train(make("qwen2", ["q_proj"], layers=2), mesh, None, configure)
    else:
        _, shards = train(Stack(), mesh, None, configure, token_loss)
    held = (name for name, shape in shards.items() if "layers." in name and all(shape))
    return sorted({int(name.partition("layers.")[2][0]) for name in held})


@pytest.mark.parametrize(
    ("how", "expected"),
    [("planned", [[0], [1]]), ("found", [[0, 2], [1, 3]]), ("named", [[0], [1, 2, 3]])],
)
def test_stages_are_found_unless_named(two_ranks, how, expected):
    assert list(two_ranks(held_layers, how)) == expected


def without_a_plan():
    model = nn.Linear(2, 2)
    with pytest.raises(GraphSetupError, match="no ModuleList or Sequential of 2 layers"):
        set_stages(
            Train(model, sgd(model.parameters()), None).model, Mesh(device_type(), pipeline=2)
        )
    with warnings.catch_warnings(record=True, action="always") as warned:
        lay_out(make("gpt2"), Mesh(device_type(), tensor=2))
    model = lay_out(make("qwen2"), Mesh(device_type(), tensor=2), {})
    assert all(p.to_local().shape == p.shape for p in model.parameters())
    return sum("GPT2LMHeadModel has no tp_plan" in str(each.message) for each in warned)


def test_a_missing_plan_is_reported_and_empty_patterns_split_nothing(two_ranks):
    assert two_ranks(without_a_plan) == [1, 0]
