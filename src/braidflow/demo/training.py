"""Lay a model out on the ranks, train it, and sample from it."""

from __future__ import annotations

import contextlib
import math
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
from braidflow.demo import files, pretrained
from braidflow.demo.byte_gpt import TENSOR_PARALLEL, ByteGPT, ByteTokenizer
from braidflow.demo.chat_file import Record
from braidflow.demo.tokenizing import IGNORED, Examples
from braidflow.errors import BraidflowError, LaunchError

CONTEXT = 32
_LEAST_STEPS = 20
_Draw = Callable[[int, np.random.Generator], tuple[np.ndarray, np.ndarray]]
"""Gives a step's inputs and targets, the same on all ranks."""


class Train(flow.nn.Graph):
    """One training step. Forward, backward, communication and the update compile together."""

    def __init__(
        self, model: torch.nn.Module, mesh: flow.parallel.Mesh, options: Namespace
    ) -> None:
        super().__init__()
        self.model = model
        self.keywords = {"use_cache": False} if options.model else {}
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
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimizer = flow.optim.AdamW(trained, options.learning_rate, betas=(0.9, 0.95))
        cosine = flow.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=options.steps)
        schedule = flow.optim.lr_scheduler.WarmupLR(cosine, 0.01, warmup_iters=options.steps // 10)
        self.add_optimizer(optimizer, lr_sch=schedule)

    def build(self, inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        logits = self.model(inputs, **self.keywords).logits
        loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=IGNORED)
        loss.backward()
        return loss


def run(options: Namespace) -> None:
    _check_launch(options)
    records = files.checked_records(options)
    flow.manual_seed(0)
    if options.model:
        _fine_tune(records, options)
    else:
        _train_byte_gpt(records[0].text, options)


def _train_byte_gpt(text: str, options: Namespace) -> None:
    model, tokenizer = ByteGPT(CONTEXT, layers=max(2, options.pipeline)), ByteTokenizer()
    tokens = np.array(tokenizer.encode(text))
    if len(tokens) <= CONTEXT:
        raise LaunchError(
            f"{options.text} is too short: {len(tokens)} tokens, of {CONTEXT + 1} needed"
        )

    def draw(step: int, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        starts = generator.integers(len(tokens) - CONTEXT, size=(options.batch_size, 1))
        rows = tokens[starts + np.arange(CONTEXT + 1)]
        return rows[:, :-1], rows[:, 1:]

    _train(model, TENSOR_PARALLEL, draw, options)
    if flow.env.get_rank() == 0:
        _show("\n" + tokenizer.decode(_generate(model.eval(), tokens[:8].tolist(), 400)))


def _fine_tune(records: list[Record], options: Namespace) -> None:
    tokenizer, limit = pretrained.load_tokenizer(options)
    path = options.chat or options.text
    examples = Examples(records, tokenizer, limit, str(path or "Python's manual"))
    rows, size = len(examples.rows), options.batch_size
    options.steps = options.steps or max(_LEAST_STEPS, math.ceil(rows / size) if path else 0)
    for note in examples.notes:
        _show(note)
    passes = options.steps * size / rows
    _show(f"{options.steps:,} steps of {size} rows make {passes:.2f} passes over {rows:,} rows")

    model = pretrained.load_model(options)
    if options.checkpoint and flow.env.get_rank() == 0:
        files.keep_settings(options, records)
    # A model without a plan of its own for tensor parallelism may have a preset.
    patterns = None if model.config.base_model_tp_plan else model.config.model_type
    _train(model, patterns, lambda step, _: examples.batch(step, size), options)
    if flow.env.get_rank() == 0:
        model = model.merge_and_unload() if options.lora else model
        pretrained.save(model, tokenizer, folder := files.free_output(options))
        first = next(record for record in records if record.teaches)
        try:
            _show("\n" + pretrained.sample(model, tokenizer, first, limit))
        finally:
            _show("\n" + pretrained.usage(folder, any(record.answers for record in records)))


def _train(model: torch.nn.Module, patterns: Any, draw: _Draw, options: Namespace) -> None:
    """Train a model in the layout that the flags give, and leave all of it on each rank."""
    # The ranks that --tensor and --pipeline leave over share the rows of each batch.
    local_ranks = flow.env.get_world_size() // flow.env.get_node_size()
    device = "cuda" if flow.cuda.device_count() >= local_ranks else "cpu"
    try:
        mesh = flow.parallel.Mesh(device, pipeline=options.pipeline, data=-1, tensor=options.tensor)
        flow.parallel.lay_out(model, mesh, patterns if options.tensor > 1 else None)
        train = Train(model.train(), mesh, options)
    except BraidflowError as error:
        raise LaunchError(str(error)) from None
    count = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    _show(f"Training {count:,} parameters on {mesh}")
    _fit(train, mesh, draw, options)
    flow.to_local(flow.parallel.lay_out(model, mesh, {}))


def _check_launch(options: Namespace) -> None:
    """Under `braidflow run` or torchrun, these two flags come too late to have an effect."""
    if options.ranks not in (None, flow.env.get_world_size()):
        raise LaunchError(f"--ranks {options.ranks} goes before -m: the launcher starts the ranks")
    if options.max_restarts not in (0, int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0))):
        raise LaunchError("--max-restarts goes before -m: the launcher restarts the ranks")


def _fit(train: Train, mesh: flow.parallel.Mesh, draw: _Draw, options: Namespace) -> None:
    steps = options.steps
    generator = np.random.default_rng(0)  # One seed, so that all ranks draw the same batches.
    remaining: Iterable[int] = range(steps)
    if options.checkpoint:  # The generator is saved too, so the order of the batches resumes.
        state = {"train": train, "batches": generator}
        manager = flow.CheckpointManager(options.checkpoint, state, every=max(1, steps // 10))
        remaining = manager.steps(steps)
    with _progress(steps) as report:
        for step in remaining:
            inputs, targets = draw(step, generator)
            losses = train(mesh.batch(inputs), mesh.batch(targets))
            # item() is collective: every rank calls it.
            report(step + 1, losses.mean().item(), inputs.size)


@torch.no_grad()
def _generate(model: torch.nn.Module, tokens: list[int], count: int) -> list[int]:
    device = next(model.parameters()).device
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
def _progress(steps: int) -> Iterator[Callable[[int, float, int], None]]:
    """Give a function that shows each step's loss: in a bar, or without a terminal in lines."""
    console = Console(quiet=flow.env.get_rank() != 0, highlight=False)
    columns = (BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(), "{task.description}")
    with Progress(*columns, console=console, disable=not console.is_terminal) as bar:
        task = bar.add_task("compiling", total=steps)
        ends: list[float] = []
        total = 0

        def report(step: int, loss: float, tokens: int) -> None:
            nonlocal total
            ends.append(time.perf_counter())
            timed, status = len(ends) - 1, f"loss {loss:.3f}"
            if timed:  # The first step includes compiling.
                total += tokens
                status += f"  {total / (ends[-1] - ends[0]):,.0f} tokens/s"
            bar.update(task, completed=step, description=status)
            if bar.disable and (not timed or step == steps or step % max(1, steps // 10) == 0):
                console.print(f"step {step}/{steps}  {status}")

        yield report
