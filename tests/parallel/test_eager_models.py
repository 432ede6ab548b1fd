"""A laid-out model generates, is called and is resized outside a graph, as in one process."""

import copy

import pytest
import torch
import transformers
from torch.testing import assert_close
from training import Train, assert_same_state, sgd, train_plain, whole

import braidflow as flow
from braidflow.errors import LayoutError
from braidflow.parallel import Mesh, lay_out

TOKENS = torch.tensor([[0, 0, 5, 9], [3, 14, 7, 2], [0, 8, 11, 6]])
BATCH = {"input_ids": TOKENS, "attention_mask": (TOKENS > 0).long()}
UNPADDED = {"input_ids": TOKENS + 1}
COMMON = {"vocab_size": 23, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 4}
LAYERS = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2}
LAYERS |= {"num_attention_heads": 2, "initializer_range": 0.5, **COMMON}
SEARCHES = {
    "greedy": {"eos_token_id": list(range(4, 12))},
    "sampled": {"do_sample": True, "top_k": 9, "top_p": 0.9, "num_return_sequences": 2},
    "beams": {
        "num_beams": 3,
        "do_sample": True,
        "num_return_sequences": 2,
        "repetition_penalty": 1.2,
    },
}


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**LAYERS))


def gpt2():
    sizes = {"n_embd": 8, "n_layer": 2, "n_head": 2, "initializer_range": 0.5}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **COMMON))


def bert():
    return transformers.BertForMaskedLM(transformers.BertConfig(**LAYERS))


def phi():
    return transformers.PhiForCausalLM(transformers.PhiConfig(**LAYERS))


def loss_of(model, batch):
    return model(**batch, labels=batch["input_ids"], use_cache=False).loss


def train_both(model, plain, mesh):
    graph = Train(model, sgd(p for p in model.parameters() if p.requires_grad), loss_of)
    graph.config.enable_zero(mesh.sizes["data"] > 1, stage=3, shard_min_size=1)
    graph(mesh.batch(UNPADDED))
    train_plain(plain, sgd(plain.parameters()), loss_of, [(UNPADDED,)])


def trained(make, sizes):
    torch.manual_seed(0)
    mesh, plain = Mesh("cpu", **sizes, data=-1), make().eval()
    preset = make.__name__ if "tensor" in sizes and make in (llama, gpt2, bert) else None
    model = lay_out(copy.deepcopy(plain), mesh, preset)
    train_both(model, plain, mesh)
    assert len({p.placement for p in model.parameters() if p.requires_grad}) == sizes.get(
        "pipeline", 1
    )
    return model, plain, mesh


def generates(make, sizes, searches, is_local):
    model, plain, mesh = trained(make, sizes)
    batch = BATCH if is_local else mesh.batch(BATCH)
    for options in searches:
        torch.manual_seed(1)
        expected, after = plain.generate(**BATCH, **options, max_new_tokens=4), torch.rand(1)
        torch.manual_seed(1 + flow.env.get_rank() // 2)  # Only the first rank's seed counts.
        assert model.generate(**batch, **options, max_new_tokens=4).tolist() == expected.tolist()
        assert torch.rand(1).equal(after) == (flow.env.get_rank() < 2)
    model.zero_grad(), plain.zero_grad()
    loss_of(model, batch).backward(), loss_of(plain, BATCH).backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        if theirs.grad is not None:
            assert (ours.grad.placement, ours.grad.sbp) == (ours.placement, ours.sbp)
            assert_close(whole(ours.grad), theirs.grad, atol=1e-4, rtol=1e-3)
    with pytest.raises(LayoutError, match="since it differs"):
        model(input_ids=TOKENS + flow.env.get_rank(), labels=TOKENS)


def test_global_prompts_in_a_pipeline_with_zero(four_ranks):
    four_ranks(generates, llama, {"pipeline": 2}, [SEARCHES["greedy"], SEARCHES["sampled"]], False)


def test_local_prompts_with_a_split_vocabulary(two_ranks):
    two_ranks(generates, gpt2, {"tensor": 2}, [SEARCHES["beams"]], True)


def stages_keep_their_work():
    model, _, mesh = trained(llama, {"pipeline": 2})
    with torch.no_grad():
        cache = model(**BATCH).past_key_values
    cache.reorder_cache(model(**BATCH).logits[:, 0, :3].argmax(1))
    assert [layer.keys.placement for layer in cache.layers] == [mesh.stage(0), mesh.stage(1)]
    first, second = (flow.ones(2, placement=mesh.stage(i), sbp=flow.sbp.broadcast) for i in (0, 1))
    assert (first * second.sum()).tolist() == [2, 2]
    with pytest.raises(LayoutError, match="different placements"):
        first + second


def test_a_layer_runs_and_keeps_its_cache_in_its_stage(two_ranks):
    two_ranks(stages_keep_their_work)


def resizes(make, sizes, changes):
    model, plain, mesh = trained(make, sizes)

    def layouts():
        return {name: (p.placement, p.sbp) for name, p in model.named_parameters()}

    before = layouts()
    for change in changes:
        torch.manual_seed(2)
        plain.resize_token_embeddings(**change)
        torch.manual_seed(2 + flow.env.get_rank())  # Only the first rank's seed counts.
        model.resize_token_embeddings(**change)
        assert layouts() == before
        assert_same_state(model, plain, atol=2e-5, rtol=1e-4)
    train_both(model, plain, mesh)
    assert layouts() == before
    assert_same_state(model, plain, atol=1e-4, rtol=1e-3)


CHANGES = [
    {"new_num_tokens": 26},
    {"new_num_tokens": 17},
    {"new_num_tokens": 18, "pad_to_multiple_of": 7, "mean_resizing": False},
]


@pytest.mark.parametrize(("make", "sizes"), [(phi, {"pipeline": 2}), (bert, {"tensor": 2})])
def test_resize_token_embeddings(two_ranks, make, sizes):
    two_ranks(resizes, make, sizes, CHANGES)
