"""Train a GPT, data parallel: `braidflow run --ranks 2 examples/train_gpt.py`."""

import argparse
import contextlib
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

import charset_normalizer
import numpy as np
from byte_gpt import ByteGPT, ByteTokenizer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

import braidflow as flow
import braidflow.nn.functional as F

CONTEXT = 32


class Train(flow.nn.Graph):
    """One training step. Forward, backward, communication and the update compile together."""

    def __init__(self, model, learning_rate, steps):
        super().__init__()
        self.model = model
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
    else:
        model, tokenizer = ByteGPT(CONTEXT), ByteTokenizer()
        steps, batch_size, learning_rate = options.steps or 1000, 32, 5e-3
    tokens = np.array(tokenizer.encode(text))
    if len(tokens) <= CONTEXT:
        sys.exit(f"{options.text} is too short: {len(tokens)} tokens, of {CONTEXT + 1} needed")

    # Every rank holds the whole model, and its own rows of each batch.
    device = "cuda" if flow.cuda.is_available() else "cpu"
    placement = flow.placement.all(device)
    flow.to_global(model, placement, flow.sbp.broadcast)
    train = Train(model.train(), learning_rate, steps)

    generator = np.random.default_rng(0)  # One seed, so that all ranks draw the same batches.
    with progress(steps, batch_size * CONTEXT) as report:
        for _ in range(steps):
            starts = generator.integers(len(tokens) - CONTEXT, size=(batch_size, 1))
            rows = tokens[starts + np.arange(CONTEXT + 1)]
            inputs = flow.tensor(rows[:, :-1], placement=placement, sbp=flow.sbp.split(0))
            targets = flow.tensor(rows[:, 1:], placement=placement, sbp=flow.sbp.split(0))
            report(train(inputs, targets).item())  # item() is collective: every rank calls it.

    flow.to_local(model)
    if flow.env.get_rank() == 0:
        sample = generate(model.eval(), tokens[:8].tolist(), 80 if options.model else 400, device)
        sys.stdout.reconfigure(errors="replace")  # Not every terminal can show every letter.
        print("\n" + "".join(c for c in tokenizer.decode(sample) if c.isprintable() or c == "\n"))


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: Python's own manual")
    parser.add_argument("--model", metavar="NAME", help="a Hugging Face model to fine-tune")
    parser.add_argument("--steps", type=int, metavar="N", help="default: 1000, or 20 with --model")
    parser.error = sys.exit  # The launcher shows such a message once, not once for each rank.
    options = parser.parse_args()
    if options.steps is not None and options.steps < 1:
        sys.exit(f"--steps must be at least 1, got {options.steps}")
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

        def report(loss):
            ends.append(time.perf_counter())
            step, status = len(ends), f"loss {loss:.3f}"
            if step > 1:  # The first step includes compiling.
                status += f"  {(step - 1) * tokens_per_step / (ends[-1] - ends[0]):,.0f} tokens/s"
            bar.update(task, completed=step, description=status)
            if bar.disable and (step in (1, steps) or step % max(1, steps // 10) == 0):
                console.print(f"step {step}/{steps}  {status}")

        yield report


@flow.no_grad()
def generate(model, tokens, count, device):
    for _ in range(count):
        logits = model(flow.tensor([tokens[-CONTEXT:]], device=device)).logits[0, -1]
        tokens.append(flow.multinomial(F.softmax(logits / 0.7, dim=0), 1).item())
    return tokens


if __name__ == "__main__":
    main()
