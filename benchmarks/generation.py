"""Time `generate` on a laid-out Llama against one plain PyTorch process, for each new token.

Run it with `braidflow run --ranks 2 -m benchmarks.generation`. It needs an idle core for each rank.
"""

import argparse
import copy
import time

import torch
import transformers

import braidflow as flow


class Train(flow.nn.Graph):
    def __init__(self, model, shards):
        super().__init__()
        self.model = model
        self.add_optimizer(torch.optim.SGD(model.parameters(), lr=0))
        self.config.enable_zero(shards, stage=3)

    def build(self, tokens):
        self.model(tokens, labels=tokens, use_cache=False).loss.backward()


def milliseconds(model, prompts, count):
    start = time.perf_counter()
    model.generate(prompts, min_new_tokens=count, max_new_tokens=count, pad_token_id=0)
    return (time.perf_counter() - start) * 1000 / count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=1024)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=16)
    args = parser.parse_args()
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=8192,
        hidden_size=args.width,
        intermediate_size=3 * args.width,
        num_hidden_layers=args.layers,
        num_attention_heads=8,
    )
    plain, prompts = transformers.LlamaForCausalLM(config).eval(), torch.randint(8192, (4, 8))
    for name, axis in ("data",) * 2, ("tensor",) * 2, ("ZeRO-3", "data"), ("pipeline",) * 2:
        mesh = flow.parallel.Mesh("cpu", **{axis: -1})
        model, batch = flow.parallel.lay_out(copy.deepcopy(plain), mesh), mesh.batch(prompts)
        if name in ("ZeRO-3", "pipeline"):
            Train(model, shards=name == "ZeRO-3")(batch)
        flow.comm.barrier()
        first, again = (milliseconds(model, batch, args.tokens) for _ in range(2))
        peer = milliseconds(plain, prompts, args.tokens)
        if flow.env.get_rank() == 0:
            print(
                f"{name}: PyTorch {peer:.1f} ms; new lengths {first / peer:.2f}x, "
                f"known ones {again / peer:.2f}x"
            )


if __name__ == "__main__":
    main()
