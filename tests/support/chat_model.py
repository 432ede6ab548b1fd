"""A tiny chat model with its tokenizer, for tests of programs that take a model's name."""

import tokenizers
import torch
import transformers

CHAT_ML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}"
    "{% endfor %}{{ '<|im_start|>assistant\\n' if add_generation_prompt }}"
)
WORDS = "user assistant Count up to down from one two three four five six seven"


def make_tokenizer(template=CHAT_ML):
    """It has a token for each of `WORDS`, and spells other text in bytes."""
    bpe = tokenizers.ByteLevelBPETokenizer()
    special = ["<|im_start|>", "<|im_end|>"]
    bpe.train_from_iterator(
        [WORDS, *WORDS.split()], min_frequency=1, special_tokens=special, show_progress=False
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(bpe.to_str()),
        eos_token=special[1],
        pad_token=special[1],
        chat_template=template,
    )


def save_chat_model(folder):
    tokenizer = make_tokenizer()
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=16,
        intermediate_size=24,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=48,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)
