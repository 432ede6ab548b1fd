"""JAX's contestant: `mlp` or `gpt`, with the whole step under one `jit` and donated buffers."""

from __future__ import annotations

import functools
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import models
from benchmarks.steps import Trainer
from benchmarks.workloads import Model, Workload

_BETAS, _EPSILON, _NORM_EPSILON = (0.9, 0.999), 1e-8, 1e-5  # PyTorch's defaults
Weights = dict[str, Any]


def prepare(workload: Workload) -> Trainer:
    # XLA has no setting for its threads. It counts the cores that the process may use.
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    weights = _weights(workload.model)
    moments = [{name: np.zeros_like(each) for name, each in weights.items()} for _ in _BETAS]
    state = jax.tree.map(jnp.array, (np.float32(0), weights, *moments))
    update = jax.jit(functools.partial(_update, workload.model), donate_argnums=0)

    def step(inputs: Any, labels: Any) -> Any:
        nonlocal state
        state, loss = update(state, inputs, labels)
        return loss.block_until_ready()

    return Trainer(jnp.asarray, step, float)


def _weights(model: Model) -> Weights:
    """Under PyTorch's names, which decide their values. A matrix is stored as (in, out)."""
    width, hidden = model.width, model.hidden
    layer = {"0": (hidden, width), "2": (width, hidden)}
    if model.heads:
        layer = {f"mlp.{name}": shape for name, shape in layer.items()}
        layer |= {"qkv": (3 * width, width), "out": (width, width)}
        layer |= {"norm1": (width,), "norm2": (width,)}
    ends = (0, model.layers + 1) if model.heads else ()
    shapes = {f"{end}.weight": (model.classes, width) for end in ends}
    for number in _layers(model):
        for name, shape in layer.items():
            shapes |= {f"{number}.{name}.weight": shape, f"{number}.{name}.bias": shape[:1]}
    drawn = models.weights(shapes)
    return {name: each if name == "0.weight" else each.T.copy() for name, each in drawn.items()}


def _layers(model: Model) -> range:
    return range(1, model.layers + 1) if model.heads else range(model.layers)


def _update(model: Model, state: Any, inputs: Any, labels: Any) -> Any:
    count, weights, means, squares = state
    loss, grads = jax.value_and_grad(_loss)(weights, model, inputs, labels)
    count, (first, second), rate = count + 1, _BETAS, model.adamw["lr"]
    means = jax.tree.map(lambda old, grad: first * old + (1 - first) * grad, means, grads)
    squares = jax.tree.map(lambda old, grad: second * old + (1 - second) * grad**2, squares, grads)

    def moved(weight: Any, mean: Any, square: Any) -> Any:
        spread = jnp.sqrt(square / (1 - second**count)) + _EPSILON
        decayed = weight * (1 - rate * model.adamw["weight_decay"])
        return decayed - rate / (1 - first**count) * mean / spread

    return (count, jax.tree.map(moved, weights, means, squares), means, squares), loss


def _loss(weights: Weights, model: Model, inputs: Any, labels: Any) -> Any:
    logits = (_gpt if model.heads else _feed_forward)(weights, model, inputs)
    chosen = jnp.take_along_axis(logits, labels.reshape(-1, 1), 1)[:, 0]
    return (jax.nn.logsumexp(logits, 1) - chosen).mean()


def _linear(weights: Weights, name: str, x: Any) -> Any:
    return x @ weights[f"{name}.weight"] + weights[f"{name}.bias"]


def _norm(weights: Weights, name: str, x: Any) -> Any:
    scaled = (x - x.mean(1, keepdims=True)) * jax.lax.rsqrt(x.var(1, keepdims=True) + _NORM_EPSILON)
    return scaled * weights[f"{name}.weight"] + weights[f"{name}.bias"]


def _feed_forward(weights: Weights, model: Model, x: Any) -> Any:
    for n in _layers(model):
        x = _linear(weights, f"{n}.2", jax.nn.relu(_linear(weights, f"{n}.0", x)))
    return x


def _gpt(weights: Weights, model: Model, tokens: Any) -> Any:
    x = weights["0.weight"][tokens.reshape(-1)]
    for n in _layers(model):
        joined = _linear(weights, f"{n}.qkv", _norm(weights, f"{n}.norm1", x))
        heads = (part.reshape(*tokens.shape, model.heads, -1) for part in jnp.split(joined, 3, 1))
        attended = jax.nn.dot_product_attention(*heads, is_causal=True)
        x = x + _linear(weights, f"{n}.out", attended.reshape(x.shape))
        hidden = _linear(weights, f"{n}.mlp.0", _norm(weights, f"{n}.norm2", x))
        x = x + _linear(weights, f"{n}.mlp.2", jax.nn.gelu(hidden, approximate=False))
    return x @ weights[f"{model.layers + 1}.weight"]
