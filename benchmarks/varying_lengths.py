"""Race a short fine-tune whose batches are padded to their own longest row.

    python -m benchmarks.varying_lengths

This is the workload `sft-1`: an 8-layer Llama on 60 batches of 4 rows of 24 to 159 tokens, whose
first halves are unlabelled. The figure is the whole run, compiling included. Each contestant runs
in a fresh process on one thread, and counts only if its losses are eager's.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time

from benchmarks.workloads import ADAMW

STEPS, ROWS, LENGTHS, WORDS = 60, 4, (24, 160), 16384
CONTESTANTS = ("eager", "compiled", "braidflow")


def batches():
    import torch

    for _ in range(STEPS):
        lengths = torch.randint(*LENGTHS, (ROWS, 1))
        positions = torch.arange(int(lengths.max()))
        tokens, mask = torch.randint(WORDS, (ROWS, len(positions))), positions < lengths
        labels = tokens.masked_fill(~mask | (positions < lengths // 2), -100)
        yield {"input_ids": tokens, "attention_mask": mask.long(), "labels": labels}


def step_function(contestant, model):
    import torch

    if contestant == "braidflow":
        import braidflow as flow

        class Train(flow.nn.Graph):
            def __init__(self):
                super().__init__()
                self.model = model
                self.add_optimizer(torch.optim.AdamW(model.parameters(), **ADAMW))

            def build(self, batch):
                loss = self.model(**batch).loss
                loss.backward()
                return loss

        return Train()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, **ADAMW)
    forward = torch.compile(model) if contestant == "compiled" else model

    def step(batch):
        loss = forward(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def train(contestant):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=WORDS,
        hidden_size=256,
        intermediate_size=704,
        num_hidden_layers=8,
        num_attention_heads=4,
        num_key_value_heads=2,
        tie_word_embeddings=True,
        use_cache=False,
    )
    model, data = LlamaForCausalLM(config), list(batches())
    started = time.perf_counter()
    step, losses, ends = step_function(contestant, model), [], []
    for batch in data:
        losses.append(step(batch).item())
        ends.append(time.perf_counter() - started)
    result = {"losses": losses, "seconds": ends[-1], "first_two": ends[1]}
    if contestant == "braidflow":
        result["new_length"] = cost_of_a_new_length(step, data[0])
    return result


def cost_of_a_new_length(step, batch):
    """Time lengths below those of the run twice each. Short steps have the least noise."""
    extra = []
    for length in range(4, LENGTHS[0]):
        short, seconds = {name: x[:, -length:].contiguous() for name, x in batch.items()}, []
        for _ in range(2):
            started = time.perf_counter()
            step(short).item()
            seconds.append(time.perf_counter() - started)
        extra.append(seconds[0] - seconds[1])
    return statistics.median(extra)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--peers", nargs="+", choices=CONTESTANTS[:2], default=CONTESTANTS[:2])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--worker", choices=CONTESTANTS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        print(json.dumps(train(options.worker)))
        return
    runs = {name: [] for name in dict.fromkeys(["eager", *options.peers, "braidflow"])}
    for _ in range(options.rounds):
        for name, results in runs.items():
            command = [sys.executable, "-m", "benchmarks.varying_lengths", "--worker", name]
            output = subprocess.check_output(command, env=os.environ | {"OMP_NUM_THREADS": "1"})
            results.append(json.loads(output.splitlines()[-1]))
            pairs = zip(results[-1]["losses"], runs["eager"][0]["losses"], strict=True)
            if max(abs(loss / expected - 1) for loss, expected in pairs) > 1e-3:
                sys.exit(f"{name} does not have eager's losses")

    def median(name, key):
        return statistics.median(result[key] for result in runs[name])

    for name in runs:
        whole, start = median(name, "seconds"), median(name, "first_two")
        print(f"{name:10} {whole:6.1f} s, of which the first two steps take {start:.1f}")
    fastest = min(median(name, "seconds") for name in runs if name != "braidflow")
    speedup, extra = fastest / median("braidflow", "seconds"), median("braidflow", "new_length")
    print(f"{speedup:.2f}x the fastest peer: {'met' if speedup > 1 else 'MISSED'} (target 1x)")
    print(f"a new length costs {extra * 1e3:.1f} ms: {'met' if extra < 0.01 else 'MISSED'} (10 ms)")


if __name__ == "__main__":
    main()
