"""Unmodified Hugging Face models train in a graph as they do in eager PyTorch."""

import pytest
import torch
import transformers as hf
from devices import on_every_device
from training import assert_trains_like_pytorch, collectives

pytestmark = on_every_device

ROWS, LENGTH, VOCABULARY = 5, 7, 41
SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 24,
}


def make(name, dropout):
    drop = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    match name:
        case "gpt2":
            drop = {"resid_pdrop": dropout, "embd_pdrop": dropout, "attn_pdrop": dropout}
            sizes = {"n_embd": 16, "n_layer": 2, "n_head": 4, "bos_token_id": 0, "eos_token_id": 0}
            return hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=VOCABULARY, **sizes, **drop))
        case "llama":
            extra = {"num_key_value_heads": 2, "attention_dropout": dropout}
            return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=VOCABULARY, **SIZES, **extra))
        case "bert":
            return hf.BertForMaskedLM(hf.BertConfig(vocab_size=VOCABULARY, **SIZES, **drop))
        case "t5":
            sizes = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 2, "num_heads": 4}
            extra = {"dropout_rate": dropout, "decoder_start_token_id": 0}
            return hf.T5ForConditionalGeneration(
                hf.T5Config(vocab_size=VOCABULARY, **sizes, **extra)
            )
        case "vit":
            config = hf.ViTConfig(image_size=32, patch_size=8, num_labels=3, **SIZES, **drop)
            return hf.ViTForImageClassification(config)
    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]}
    return hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=3, **sizes))


def text_batch():
    ids = torch.randint(1, VOCABULARY, (ROWS, LENGTH))
    mask = torch.arange(LENGTH) < torch.randint(3, LENGTH + 1, (ROWS, 1))
    return ids, mask.long(), ids.masked_fill(~mask, -100)


def text_loss(model, ids, mask, labels):
    return model(input_ids=ids, attention_mask=mask, labels=labels).loss


def image_loss(model, pixels, labels):
    return model(pixel_values=pixels, labels=labels).loss


def train(name, parallel):
    torch.manual_seed(0)
    # One process draws eager's very masks; several draw their own.
    model = make(name, dropout=0.0 if parallel else 0.1).train()
    if name in ("vit", "resnet"):
        batches = [(torch.randn(ROWS, 3, 32, 32), torch.randint(0, 3, (ROWS,))) for _ in range(3)]
        loss_of = image_loss
    else:
        batches, loss_of = [text_batch() for _ in range(3)], text_loss
    graph = assert_trains_like_pytorch(
        model, loss_of, batches, parallel=parallel, rtol=1e-4, atol=1e-5
    )
    # Some models pick their attention mask's rows by index, which gathers that mask.
    return collectives(graph, floating_only=True)


MODELS = ["gpt2", "llama", "bert", "t5", "vit", "resnet"]


@pytest.mark.parametrize("name", MODELS)
def test_one_rank(name):
    assert train(name, parallel=False) == []


@pytest.mark.parametrize("name", MODELS)
def test_two_ranks_with_an_uneven_batch_only_reduce(two_ranks, name):
    for found in two_ranks(train, name, True):
        assert set(found) == {"all_reduce"}
        # The count of labels; the gradients, in two parts if a position table's is reduced
        # while it is small. Batch norm adds its statistics.
        assert name == "resnet" or len(found) <= 3
