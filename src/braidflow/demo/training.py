"""Lay a GPT out on the ranks, train it, and sample from it."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import sys
import time
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

import braidflow as flow
import braidflow.nn.functional as F
from braidflow.demo.byte_gpt import TENSOR_PARALLEL, ByteGPT, ByteTokenizer
from braidflow.demo.options import python_manual, read_text
from braidflow.errors import BraidflowError, LaunchError, MissingExtraError

CONTEXT = 32


class Train(flow.nn.Graph):
    """One training step. Forward, backward, communication and the update compile together."""

    def __init__(
        self, model: torch.nn.Module, mesh: flow.parallel.Mesh, options: Namespace
    ) -> None:
        super().__init__()
        self.model = model
        self.config.set_gradient_accumulation_steps(options.accumulate)
        if options.zero:
            self.config.enable_zero(stage=options.zero)
        if options.amp:
            self.config.enable_amp(dtype=getattr(flow, options.amp))
        if options.amp == "float16":
            self.set_grad_scaler(flow.amp.GradScaler())
        if options.fuse:
            self.config.enable_kernel_fusion(True)
        layers: Any = next(m for m in self.model.modules() if isinstance(m, torch.nn.ModuleList))
        flow.parallel.set_stages(layers, mesh)
        for layer in layers:
            layer.to(flow.nn.graph.GraphModule).activation_checkpointing = options.recompute
        optimizer = flow.optim.AdamW(model.parameters(), options.learning_rate, betas=(0.9, 0.95))
        cosine = flow.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=options.steps)
        schedule = flow.optim.lr_scheduler.WarmupLR(cosine, 0.01, warmup_iters=options.steps // 10)
        self.add_optimizer(optimizer, lr_sch=schedule)

    def build(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        logits = self.model(inputs).logits
        loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten())
        loss.backward()
        return loss


def run(options: Namespace) -> None:
    _check_launch(options)
    text = read_text(options.text, options.encoding) if options.text else python_manual()
    flow.manual_seed(0)
    if options.model:
        model, tokenizer = _load_pretrained(options.model)
        patterns = model.config.model_type
    else:
        model, tokenizer = ByteGPT(CONTEXT, layers=max(2, options.pipeline)), ByteTokenizer()
        patterns = TENSOR_PARALLEL
    tokens = np.array(tokenizer.encode(text))
    if len(tokens) <= CONTEXT:
        raise LaunchError(
            f"{options.text} is too short: {len(tokens)} tokens, of {CONTEXT + 1} needed"
        )

    # The ranks that --tensor and --pipeline leave over share the rows of each batch.
    local_ranks = flow.env.get_world_size() // flow.env.get_node_size()
    device = "cuda" if flow.cuda.device_count() >= local_ranks else "cpu"
    try:
        mesh = flow.parallel.Mesh(device, pipeline=options.pipeline, data=-1, tensor=options.tensor)
        flow.parallel.lay_out(model, mesh, patterns if options.tensor > 1 else None)
        train = Train(model.train(), mesh, options)
    except BraidflowError as error:
        raise LaunchError(str(error)) from None
    _show(f"Training {sum(p.numel() for p in model.parameters()):,} parameters on {mesh}")
    _fit(train, mesh, tokens, options)

    flow.to_local(flow.parallel.lay_out(model, mesh))  # Each rank gets the whole model back.
    if flow.env.get_rank() == 0:
        sample = _generate(model.eval(), tokens[:8].tolist(), 80 if options.model else 400, device)
        _show("\n" + tokenizer.decode(sample))


def _check_launch(options: Namespace) -> None:
    """Under `braidflow run` or torchrun, these two flags come too late to have an effect."""
    if options.ranks not in (None, flow.env.get_world_size()):
        raise LaunchError(f"--ranks {options.ranks} goes before -m: the launcher starts the ranks")
    if options.max_restarts not in (0, int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0))):
        raise LaunchError("--max-restarts goes before -m: the launcher restarts the ranks")


def _fit(train: Train, mesh: flow.parallel.Mesh, tokens: np.ndarray, options: Namespace) -> None:
    steps, batch_size = options.steps, options.batch_size
    generator = np.random.default_rng(0)  # One seed, so that all ranks draw the same batches.
    remaining: Iterable[int] = range(steps)
    if options.checkpoint:  # The generator is saved too, so the order of the batches resumes.
        state = {"train": train, "batches": generator}
        manager = flow.CheckpointManager(options.checkpoint, state, every=max(1, steps // 10))
        remaining = manager.steps(steps)
    with _progress(steps, batch_size * CONTEXT) as report:
        for step in remaining:
            starts = generator.integers(len(tokens) - CONTEXT, size=(batch_size, 1))
            rows = tokens[starts + np.arange(CONTEXT + 1)]
            losses = train(mesh.batch(rows[:, :-1]), mesh.batch(rows[:, 1:]))
            report(step + 1, losses.mean().item())  # item() is collective: every rank calls it.


def _load_pretrained(name: str) -> tuple[Any, Any]:
    if importlib.util.find_spec("transformers") is None:
        raise MissingExtraError(
            "--model needs the extra braidflow[hf]: `braidflow doctor` shows how to install it"
        )
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=flow.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        cause = str(error).strip().splitlines()[0]
        raise LaunchError(f"cannot load the model {name}: {cause}") from None
    model.config.use_cache = False
    return model, tokenizer


@torch.no_grad()
def _generate(model: torch.nn.Module, tokens: list[int], count: int, device: str) -> list[int]:
    for _ in range(count):
        logits = model(flow.tensor([tokens[-CONTEXT:]], device=device)).logits[0, -1]
        tokens.append(flow.multinomial(F.softmax(logits / 0.7, dim=0), 1).item())
    return tokens


def _show(text: str) -> None:
    """Print what the terminal can display of a text, and none of its control codes."""
    if flow.env.get_rank() == 0:
        encoding = sys.stdout.encoding or "utf-8"
        printable = "".join(c for c in text if c.isprintable() or c == "\n")
        print(printable.encode(encoding, "replace").decode(encoding))


@contextlib.contextmanager
def _progress(steps: int, tokens_per_step: int) -> Iterator[Callable[[int, float], None]]:
    """Give a function that shows each step's loss: in a bar, or without a terminal in lines."""
    console = Console(quiet=flow.env.get_rank() != 0, highlight=False)
    columns = (BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), "{task.description}")
    with Progress(*columns, console=console, disable=not console.is_terminal) as bar:
        task = bar.add_task("compiling", total=steps)
        ends = []

        def report(step: int, loss: float) -> None:
            ends.append(time.perf_counter())
            timed, status = len(ends) - 1, f"loss {loss:.3f}"
            if timed:  # The first step includes compiling.
                status += f"  {timed * tokens_per_step / (ends[-1] - ends[0]):,.0f} tokens/s"
            bar.update(task, completed=step, description=status)
            if bar.disable and (not timed or step == steps or step % max(1, steps // 10) == 0):
                console.print(f"step {step}/{steps}  {status}")

        yield report
