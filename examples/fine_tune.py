"""Fine-tune a chat model on its answers alone. Kill it at any time, and it goes on when rerun.

braidflow run --ranks 2 examples/fine_tune.py [FOLDER [MODEL]]

The result is in `run/tuned`, or in FOLDER's `tuned`, for `from_pretrained`. MODEL is one whose
chats are in ChatML. This needs the `hf` extra.
"""

import itertools
import sys
from pathlib import Path

import torch
import transformers

import braidflow as flow

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STEPS, BATCH, LENGTH = 6, 5, 28
NUMBERS = ["one", "two", "three", "four", "five", "six", "seven"]


def make_loader(tokenizer):
    """The answers differ in length, and an epoch ends with a short batch."""
    examples = []
    for last in [*range(1, 8), *range(2, 8)]:
        step = 1 if len(examples) < 7 else -1
        question = f"Count {'up to' if step > 0 else 'down from'} {NUMBERS[last - 1]}."
        prompt = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
        answer = " ".join(NUMBERS[:last][::step]) + "<|im_end|>"
        asked, answered = tokenizer(prompt).input_ids, tokenizer(answer).input_ids
        padding = LENGTH - len(asked) - len(answered)
        example = {
            "input_ids": asked + answered + [tokenizer.pad_token_id] * padding,
            "attention_mask": [1] * (LENGTH - padding) + [0] * padding,
            "labels": [-100] * len(asked) + answered + [-100] * padding,
        }
        examples.append({name: torch.tensor(ids) for name, ids in example.items()})
    order = torch.Generator().manual_seed(0)
    return torch.utils.data.DataLoader(examples, BATCH, shuffle=True, generator=order)


def load_model(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()


def make_optimizer(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, eps=1e-6)
    return optimizer, transformers.get_linear_schedule_with_warmup(optimizer, 2, STEPS)


def endless(batches):
    return itertools.chain.from_iterable(itertools.repeat(batches))


class Train(flow.nn.Graph):
    def __init__(self, model):
        super().__init__()
        self.model = model
        optimizer, schedule = make_optimizer(model)
        self.add_optimizer(optimizer, lr_sch=schedule)
        self.config.set_gradient_accumulation_steps(2)

    def build(self, batch):
        loss = self.model(**batch, use_cache=False).loss
        loss.backward()
        return loss, torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)


def main(folder="run", name=MODEL):
    mesh = flow.parallel.Mesh("cpu", data=-1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = flow.parallel.lay_out(load_model(name), mesh)
    train, batches = Train(model), mesh.batches(make_loader(tokenizer))
    manager = flow.CheckpointManager(folder, {"train": train, "data": batches}, every=2, keep=1)
    for step, batch in zip(manager.steps(STEPS), endless(batches), strict=False):
        loss, norm = (value.mean().item() for value in train(batch))
        if flow.env.get_rank() == 0:
            print(f"step {step}: loss {loss:.6f}, gradient norm {norm:.4f}", flush=True)

    tuned = Path(folder, "tuned")
    model.save_pretrained(tuned)  # Every rank calls this.
    if flow.env.get_rank() == 0:
        tokenizer.save_pretrained(tuned)


if __name__ == "__main__":
    main(*sys.argv[1:])
