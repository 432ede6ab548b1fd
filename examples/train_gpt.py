"""Train a GPT in parallel: `braidflow run --ranks 2 examples/train_gpt.py`."""

import argparse
import contextlib
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import charset_normalizer
import numpy as np
import torch
from byte_gpt import TENSOR_PARALLEL, ByteGPT, ByteTokenizer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

import braidflow as flow
import braidflow.nn.functional as F

CONTEXT = 32


class Train(flow.nn.Graph):
    """One training step. Forward, backward, communication and the update compile together."""

    def __init__(self, model, mesh, options, learning_rate, steps):
        super().__init__()
        self.model = model
        self.config.set_gradient_accumulation_steps(options.accumulate)
        if options.zero:
            self.config.enable_zero(stage=options.zero)
        if options.amp:
            self.config.enable_amp(dtype=getattr(flow, options.amp))
        if options.amp == "float16":
            self.set_grad_scaler(flow.amp.GradScaler())
        layers = next(m for m in self.model.modules() if isinstance(m, torch.nn.ModuleList))
        flow.parallel.set_stages(layers, mesh)
        for layer in layers:
            layer.to(flow.nn.graph.GraphModule).activation_checkpointing = options.recompute
        optimizer = flow.optim.AdamW(model.parameters(), lr=learning_rate, betas=(0.9, 0.95))
        schedule = flow.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=steps)
        schedule = flow.optim.lr_scheduler.WarmupLR(schedule, 0.01, warmup_iters=steps // 10)
        self.add_optimizer(optimizer, lr_sch=schedule)

    def build(self, inputs, targets):
        logits = self.model(inputs).logits
        loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten())
        loss.backward()
        return loss


def main():
    options = parse_options()
    text = read_text(options.text) if options.text else python_manual()
    flow.manual_seed(0)
    if options.model:
        model, tokenizer = load_pretrained(options.model)
        steps, batch_size, learning_rate = options.steps or 20, 8, 1e-4
        patterns = model.config.model_type
    else:
        model, tokenizer = ByteGPT(CONTEXT, layers=max(2, options.pipeline)), ByteTokenizer()
        steps, batch_size, learning_rate = options.steps or 1000, 32, 5e-3
        patterns = TENSOR_PARALLEL
    tokens = np.array(tokenizer.encode(text))
    if len(tokens) <= CONTEXT:
        sys.exit(f"{options.text} is too short: {len(tokens)} tokens, of {CONTEXT + 1} needed")

    # The ranks that --tensor and --pipeline leave over share the rows of each batch.
    device = "cuda" if flow.cuda.is_available() else "cpu"
    try:
        mesh = flow.parallel.Mesh(device, pipeline=options.pipeline, data=-1, tensor=options.tensor)
        flow.parallel.lay_out(model, mesh, patterns if options.tensor > 1 else None)
        train = Train(model.train(), mesh, options, learning_rate, steps)
    except flow.errors.BraidflowError as error:
        sys.exit(str(error))
    if batch_size % options.accumulate:
        sys.exit(f"--accumulate must divide the batch of {batch_size}, got {options.accumulate}")

    generator = np.random.default_rng(0)  # One seed, so that all ranks draw the same batches.
    remaining = range(steps)
    if options.checkpoint:  # The generator is saved too, so the order of the batches resumes.
        state = {"train": train, "batches": generator}
        manager = flow.CheckpointManager(options.checkpoint, state, every=max(1, steps // 10))
        remaining = manager.steps(steps)
    with progress(steps, batch_size * CONTEXT) as report:
        for step in remaining:
            starts = generator.integers(len(tokens) - CONTEXT, size=(batch_size, 1))
            rows = tokens[starts + np.arange(CONTEXT + 1)]
            losses = train(mesh.batch(rows[:, :-1]), mesh.batch(rows[:, 1:]))
            report(step + 1, losses.mean().item())  # item() is collective: every rank calls it.

    flow.to_local(flow.parallel.lay_out(model, mesh))  # Each rank gets the whole model back.
    if flow.env.get_rank() == 0:
        sample = generate(model.eval(), tokens[:8].tolist(), 80 if options.model else 400, device)
        sys.stdout.reconfigure(errors="replace")  # Not every terminal can show every letter.
        print("\n" + "".join(c for c in tokenizer.decode(sample) if c.isprintable() or c == "\n"))


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: Python's own manual")
    parser.add_argument("--model", metavar="NAME", help="a Hugging Face model to fine-tune")
    parser.add_argument("--steps", type=int, metavar="N", help="default: 1000, or 20 with --model")
    parser.add_argument("--ranks", type=int, metavar="N", help="default: the GPUs, or 2 on a CPU")
    parser.add_argument("--tensor", type=int, default=1, metavar="N", help="ranks to a layer")
    parser.add_argument("--pipeline", type=int, default=1, metavar="N", help="stages")
    parser.add_argument("--zero", type=int, choices=[1, 2, 3], help="the ZeRO stage")
    parser.add_argument("--accumulate", type=int, default=1, metavar="N", help="micro-batches")
    parser.add_argument("--recompute", action="store_true", help="checkpoint every layer")
    parser.add_argument("--amp", nargs="?", const="bfloat16", choices=["bfloat16", "float16"])
    parser.add_argument("--checkpoint", metavar="DIR", help="save here, and resume from here")
    parser.error = sys.exit  # The launcher shows such a message once, not once for each rank.
    options = parser.parse_args()
    for name in ("steps", "ranks", "tensor", "pipeline", "accumulate"):
        if (count := getattr(options, name)) is not None and count < 1:
            sys.exit(f"--{name} must be at least 1, got {count}")
    if options.ranks not in (None, flow.env.get_world_size()):
        sys.exit(f"start with `braidflow run --ranks {options.ranks}`, as ./scripts/demo does")
    return options


def python_manual():
    """Real text that needs no download, without its indentation, tables and rules."""
    lines = (line.strip() for topic in topics.values() for line in topic.splitlines())
    return "\n".join(line for line in lines if line and line[0] not in "|+*=-")


def read_text(path):
    try:
        decoded = charset_normalizer.from_bytes(path.read_bytes()).best()
    except OSError as error:
        sys.exit(f"cannot read {path}: {error.strerror}")
    if decoded is None:
        sys.exit(f"{path} is not a text file")
    text = "\n".join(str(decoded).splitlines())
    if not text.strip():
        sys.exit(f"{path} is empty")
    return text


def load_pretrained(name):
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=flow.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot load the model {name}: {str(error).strip().splitlines()[0]}")
    model.config.use_cache = False
    return model, tokenizer


@contextlib.contextmanager
def progress(steps, tokens_per_step):
    """Give a function that shows each step's loss: in a bar, or without a terminal in lines."""
    console = Console(quiet=flow.env.get_rank() != 0, highlight=False)
    columns = (BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), "{task.description}")
    with Progress(*columns, console=console, disable=not console.is_terminal) as bar:
        task = bar.add_task("compiling", total=steps)
        ends = []

        def report(step, loss):
            ends.append(time.perf_counter())
            timed, status = len(ends) - 1, f"loss {loss:.3f}"
            if timed:  # The first step includes compiling.
                status += f"  {timed * tokens_per_step / (ends[-1] - ends[0]):,.0f} tokens/s"
            bar.update(task, completed=step, description=status)
            if bar.disable and (not timed or step == steps or step % max(1, steps // 10) == 0):
                console.print(f"step {step}/{steps}  {status}")

        yield report


@flow.no_grad()
def generate(model, tokens, count, device):
    for _ in range(count):
        logits = model(flow.tensor([tokens[-CONTEXT:]], device=device)).logits[0, -1]
        tokens.append(flow.multinomial(F.softmax(logits / 0.7, dim=0), 1).item())
    return tokens


if __name__ == "__main__":
    try:
        main()
    except flow.errors.CheckpointError as error:
        sys.exit(str(error))
