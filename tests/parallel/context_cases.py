"""Models and batches for a context axis, and what a compiled job must show of it."""

import copy
import math
from collections import Counter

import torch
import torch.nn.functional as F
from devices import device_type
from torch import nn
from torch.testing import assert_close
from training import Train, op_types, whole

import braidflow as flow
from braidflow._compiler.graph.context_axes import context_of
from braidflow._compiler.passes.context import context_axis
from braidflow._tensor.layout.layout import Split
from braidflow.parallel import Mesh, lay_out

# No size of a model is a multiple of the length, or of the length less one.
ROWS, LENGTH, WORDS, WIDTH = 2, 47, 30, 16


class Layer(nn.Module):
    def __init__(self, attention, heads):
        super().__init__()
        self.attention, self.heads, self.norm = attention, heads, nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        parts = self.qkv(self.norm(x)).chunk(3, -1)
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        if self.attention == "sdpa":
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            past = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).tril()
            mixed = (q @ k.mT / 3).masked_fill(~past, -math.inf).softmax(-1) @ v
        return x + self.out(mixed.transpose(1, 2).flatten(2))


class Gpt(nn.Module):
    """Written by hand, with learned positions and its loss on `logits[:, :-1]`."""

    def __init__(self, attention="sdpa", heads=2, layers=1):
        super().__init__()
        self.words, self.positions = nn.Embedding(WORDS, WIDTH), nn.Embedding(64, WIDTH)
        self.layers = nn.ModuleList(Layer(attention, heads) for _ in range(layers))
        self.head = nn.Linear(WIDTH, WORDS)

    def forward(self, input_ids, labels, **_):
        x = self.words(input_ids)
        x = x + self.positions(torch.arange(x.shape[1], device=x.device))
        for layer in self.layers:
            x = layer(x)
        logits = self.head(x)[:, :-1]
        return {"loss": F.cross_entropy(logits.flatten(0, 1), labels[:, 1:].flatten())}


def published(name, attention="sdpa", **changes):
    import transformers as hf

    sizes = {"hidden_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 4}
    sizes |= {"vocab_size": WORDS, "attn_implementation": attention, "use_cache": False}
    sizes |= {"initializer_range": 0.3, "bos_token_id": 1, "eos_token_id": 2}
    llama = {"intermediate_size": 20, "num_key_value_heads": 2}
    bert = {"intermediate_size": 20, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    model, own = {
        "llama": (hf.LlamaForCausalLM, llama),
        "mistral": (hf.MistralForCausalLM, llama | {"sliding_window": 9}),
        "mixtral": (hf.MixtralForCausalLM, llama | {"num_local_experts": 4}),
        "gpt2": (hf.GPT2LMHeadModel, {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}),
        "bert": (hf.BertForMaskedLM, bert),
        "classifier": (hf.BertForSequenceClassification, bert),
    }[name]
    return model(model.config_class(**sizes | own | changes))


def batch_of(kind="plain", rows=ROWS, length=LENGTH):
    tokens, positions = torch.randint(3, WORDS, (rows, length)), torch.arange(length)
    batch = {"input_ids": tokens, "labels": tokens.clone()}
    if kind in ("padded", "classes"):
        mask = positions < length - torch.arange(rows)[:, None] * (length // 2 + 1) % length
        batch |= {"attention_mask": mask.long(), "labels": tokens.masked_fill(~mask, -100)}
    if kind == "classes":
        batch["labels"] = torch.arange(rows) % 2
    if kind == "packed":  # Two documents in each row.
        ends = length // 3 + torch.arange(rows)[:, None] * 7
        batch["position_ids"] = torch.where(positions < ends, positions, positions - ends)
    return batch


def loss_of(model, batch):
    return model(**batch)["loss"]


def compare(model, batches, configure=None, patterns=None, tolerance=2e-4, **sizes):
    """Take plain SGD steps, which show each gradient's scale, beside one PyTorch process."""
    mesh, reference = Mesh(device_type(), **sizes or {"context": -1}), copy.deepcopy(model)
    lay_out(model, mesh, patterns)
    graph = Train(model, flow.optim.SGD(model.parameters(), lr=0.1), loss_of)
    if configure is not None:
        configure(graph)
    optimizer, start = torch.optim.SGD(reference.parameters(), lr=0.1), copy.deepcopy(reference)
    for batch in batches:
        optimizer.zero_grad()
        (expected := loss_of(reference, batch)).backward()
        optimizer.step()
        assert_close(whole(graph(mesh.batch(batch))).mean(), expected, rtol=tolerance, atol=0)
    for name, after in reference.named_parameters():
        change = (after - start.get_parameter(name)).norm()
        assert (whole(model.get_parameter(name)) - after).norm() <= tolerance * change + 1e-6, name
    return graph


def ops_of(graph):
    return list(zip(op_types(graph), graph._compiled_job.ops, strict=True))


def is_split_by_context(graph, value):
    axis = value.layout and context_axis(
        context_of(graph.model.to(nn.Module).modules()), value.layout.placement
    )
    return axis is not None and isinstance(value.layout.sbp[axis], Split)


def has_sequence(value):
    numel = value.spec.numel
    return numel > 0 and (numel % LENGTH == 0 or numel % (LENGTH - 1) == 0)


def whole_sequences(graph):
    """The values that a rank holds for a whole sequence: activations, logits or a square mask."""

    def is_large(value):
        is_activation = value.spec.numel >= 8 * LENGTH and value.spec.dtype.is_floating_point
        return has_sequence(value) and (is_activation or value.spec.numel % LENGTH**2 == 0)

    made = [value for op in graph._compiled_job.ops for value in op.outputs]
    return [value for value in made if is_large(value) and not is_split_by_context(graph, value)]


def sent(graph):
    """Count the collectives that move activations along the context axis, by phase and kind."""
    return Counter(
        (op.origin.phase, name)
        for name, op in ops_of(graph)
        if name in ("all_gather", "all_to_all", "reduce_scatter", "all_reduce")
        if op.inputs[0].spec.dtype.is_floating_point and has_sequence(op.inputs[0])
        if moves_along_context(graph, op)
    )


def moves_along_context(graph, op):
    before, after = op.inputs[0].layout, op.outputs[0].layout
    axis = context_axis(context_of(graph.model.to(nn.Module).modules()), after.placement)
    return before.sbp[axis] != after.sbp[axis]


def expected_traffic(way, layers=1, recomputes=False):
    """What attention sends: by "heads", or by "keys", which for a causal mask are "folded"."""
    moves = 4 * layers * (way == "heads")
    keys = 0 if way == "heads" else 2 * layers
    counts = Counter({("backward", "reduce_scatter"): keys})
    for phase, times in (("forward", 1), ("backward", 1 + recomputes)):
        counts += {(phase, "all_to_all"): moves * times, (phase, "all_gather"): keys * times}
    return counts


def assert_shares_sequences(graph, way, layers=1, recomputes=False, more=None):
    """Only one layer's keys and values, and their gradients, are ever whole, and none is kept."""
    assert sent(graph) == expected_traffic(way, layers, recomputes) + Counter(more)
    found, ops = whole_sequences(graph), graph._compiled_job.ops
    assert (":folded" in str(graph._compiled_job)) == (way == "folded")
    assert len(found) == (0 if way == "heads" else (6 + 2 * recomputes) * layers)
    assert all(value.spec.numel % LENGTH**2 and value.spec.numel % WORDS for value in found)
    forward = {value for op in ops if op.origin.phase == "forward" for value in op.outputs}
    kept = {value for op in ops if op.origin.phase == "backward" for value in op.inputs} & forward
    assert kept.isdisjoint(found)
