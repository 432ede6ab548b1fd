"""Training an embedding's rows, and the optimizers that OneFlow ships for that.

The rows' gradients wait on their owners, summed by key. The one-element parameter `shadow` gets
their norm as its gradient. So whatever checks gradients for overflow or clips them by their norm
covers the rows without knowing of them. What averaging, unscaling and clipping have done to the
shadow's gradient by the time of the update is then done to the rows' gradients.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from braidflow._base import torch_internals
from braidflow._base.errors import ArgumentError
from braidflow._eager.optim import optimizer as base
from braidflow._eager.optim.optimizer import Parameters, ParamGroup, clip_settings
from braidflow._eager.optim.standard import Adam, StandardOptimizer
from braidflow._eager.optim.updates import Algorithm, Options, Slots, Tensors
from braidflow._oneflow.embedding.keys import Distinct, Keys, Rows, widened
from braidflow._oneflow.embedding.table import Table
from braidflow._tensor.comm import groups
from braidflow._tensor.layout.layout import Placement, broadcast_on
from braidflow._tensor.wrapper import layout_of, local_piece


def _ftrl(params: Tensors, grads: Tensors, slots: Slots, options: Options, step: int) -> None:
    lr, power, lambda1 = float(options["lr"]), options["lr_power"], options["lambda1"]
    if not lr:  # As at the start of a warm-up. The formula would divide by it.
        return
    for param, grad, squares, z in zip(
        params, grads, slots["accumulator_value"], slots["z"], strict=True
    ):
        grad = grad.add(param, alpha=options["weight_decay"])
        before = squares**power
        after = squares.addcmul_(grad, grad) ** power
        z += grad - (after - before) / lr * param
        divisor = (options["beta"] + after) / lr + options["lambda2"]
        param.copy_(((z.sign() * lambda1 - z) / divisor).masked_fill_(z.abs() < lambda1, 0))


def _ftrl_slots(options: Options) -> dict[str, float]:
    return {"accumulator_value": options["initial_accumulator_value"], "z": 0.0}


class Ftrl(StandardOptimizer):
    """Follow the regularized leader, for rows and dense parameters. `lr_power` is not negated."""

    _algorithm = Algorithm("ftrl", _ftrl, _ftrl_slots, elementwise=True)

    def __init__(
        self,
        params: Parameters,
        lr: float = 0.001,
        weight_decay: float = 0.0,
        lr_power: float = -0.5,
        initial_accumulator_value: float = 0.1,
        lambda1: float = 0.0,
        lambda2: float = 0.0,
        beta: float = 0.0,
    ) -> None:
        options = {"lr": lr, "weight_decay": weight_decay, "lr_power": lr_power}
        options["initial_accumulator_value"] = initial_accumulator_value
        super().__init__(params, {**options, "lambda1": lambda1, "lambda2": lambda2, "beta": beta})

    def _check_group(self, group: ParamGroup) -> None:
        super()._check_group(group)
        for name in ("lambda1", "lambda2", "beta"):
            if not group[name] >= 0:
                raise ArgumentError(f"{name} must be at least 0, not {group[name]}")


class SmartDecayAdam(Adam):
    """Adam that, in a graph, also decays a row's moments for the steps that the row has missed.

    A row ends with the int64 number of its last step, so `storage_dim` is three times the width,
    rounded up to an even number, plus 2.
    """


class RowTrainer:
    """Collects a table's gradients, and applies them with the optimizer that has its shadow.

    Eager code and graphs have one each, since a graph leaves the parameters' `grad` alone too.
    """

    def __init__(self, table: Table, in_graph: bool) -> None:
        self._table, self._in_graph = table, in_graph
        self._shadow: Tensor | None = None
        self._optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self.discard()

    def discard(self) -> list[Tensor]:
        """Drop the gradients. As a host call, this has no results."""
        self._keys: Keys = np.empty(0, np.int64)
        self._gradients: Rows = np.empty((0, self._table.width), np.float32)
        self._norm = np.float32(0)
        self.awaits_step = False
        """Whether eager code has begun a step."""
        return []

    def add_gradients(self, reports: bool, ids: Tensor, inverse: Tensor, grad: Tensor) -> Tensors:
        """Add the gradient of a lookup. Return by how much the norm of all gradients has grown.

        Those amounts add up to the last norm, as autograd and accumulation will add them up. A rank
        that `reports` nothing returns 0.
        """
        table, numbers = self._table, inverse.numpy(force=True)
        keys = np.empty(numbers.max(initial=-1) + 1, np.int64)
        keys[numbers] = widened(ids.numpy(force=True))
        sums = _summed(grad.reshape(-1, table.width), inverse, len(keys))
        if table.padding is not None:
            keys, sums = keys[keys != table.padding], sums[keys != table.padding]
        keys, sums = table.to_owners(keys, sums)
        if table.ranks > 1 or len(self._keys):
            merged = Distinct.of(np.concatenate([self._keys, keys]))
            terms = torch.from_numpy(np.concatenate([self._gradients, sums]))
            keys, sums = (
                merged.keys,
                _summed(terms, torch.from_numpy(merged.inverse), len(merged.keys)),
            )
        self._keys, self._gradients = keys, sums
        with np.errstate(all="ignore"):  # With a loss scale, an overflow is no surprise.
            growth = np.float32(self._whole_norm()) - self._norm
            self._norm += growth
        return [torch.tensor([growth if reports else 0], dtype=torch.float32, device=grad.device)]

    def _whole_norm(self) -> float:
        found = (self.group_in(optimizer) for optimizer in self._optimizers)
        orders = {clip[1] for group in found if group and (clip := clip_settings(group))} or {2.0}
        if len(orders) > 1 or not (order := min(orders)) > 0:
            name = self._table.name
            raise ArgumentError(f"{name} can be clipped by one positive norm type, not by {orders}")
        gradients, is_max = torch.from_numpy(self._gradients), order == math.inf
        own = gradients.new_zeros((), dtype=torch.float64)
        if len(gradients):
            own = torch.linalg.vector_norm(gradients, order, dtype=torch.float64)
        term = own.nan_to_num(math.inf, math.inf) if is_max else own**order
        total = groups.all_reduced(term, range(self._table.ranks), "max" if is_max else "sum")
        return total.item() if is_max else total.item() ** (1 / order)

    def group_in(self, optimizer: torch.optim.Optimizer) -> dict[str, Any] | None:
        found = (g for g in optimizer.param_groups if any(p is self._shadow for p in g["params"]))
        return next(found, None)

    def follow(self, optimizer: torch.optim.Optimizer, shadow: Tensor) -> None:
        """Check that an optimizer can train the rows. In a graph, have its steps update them."""
        self._shadow = shadow
        if (group := self.group_in(optimizer)) is not None and shadow.requires_grad:
            self._rule(optimizer, group)
            order = float(clip[1]) if (clip := clip_settings(group)) else 2.0
            vars(shadow)["_norm_of_rows"] = self._table.name, order
            with torch.no_grad():  # Or a penalty on all parameters would add to its gradient.
                shadow.zero_()
        if self._in_graph and optimizer not in self._optimizers:
            optimizer.register_step_pre_hook(lambda stepping, *_: self.update(stepping))
        self._optimizers.add(optimizer)

    def _rule(self, optimizer: torch.optim.Optimizer, group: Options) -> Algorithm:
        table, kind = self._table, type(optimizer).__name__
        if not isinstance(optimizer, StandardOptimizer) or not optimizer._algorithm.elementwise:
            raise ArgumentError(
                f"{type(optimizer).__module__}.{kind} cannot train the rows of {table.name}: give "
                "its shadow to a plain flow.optim.SGD, Adam, AdamW or Adagrad, or to Ftrl"
            )
        factor = 1 + len(optimizer._algorithm.slots(group))
        size, stored = factor * table.width, table.settings.storage_dim
        option = f"size_factor={factor}"
        if isinstance(optimizer, SmartDecayAdam) and (self._in_graph or stored != size):
            option = f"storage_dim={(size := size + size % 2 + 2)}"
        if stored != size:
            raise ArgumentError(
                f"with {kind} a row of {table.name} takes {size} floats, and its store has "
                f"{stored}: make the store's options with {option}"
            )
        return optimizer._algorithm

    def update(self, optimizer: torch.optim.Optimizer) -> None:
        """Update the rows that have gradients. Call this just before the optimizer's own step."""
        if (group := self.group_in(optimizer)) is None:
            return
        assert self._shadow is not None
        keys, gradients, norm, grad = self._keys, self._gradients, self._norm, self._shadow.grad
        if grad is not None:
            algorithm = self._rule(optimizer, group)
            factor = _item(grad) / float(norm) if norm else 0.0
        self._shadow.grad = None
        self.discard()
        if grad is None or not len(keys):
            return
        assert isinstance(optimizer, StandardOptimizer)
        stored, _ = self._table.store.read(keys)
        step, fills, width = optimizer._steps_done + 1, algorithm.slots(group), self._table.width
        with torch_internals.real_tensors(), torch_internals.no_autocast(), torch.no_grad():
            weights, *columns = torch.from_numpy(stored).split(width, dim=1)
            slots = {name: [column] for name, column in zip(fills, columns, strict=False)}
            for name, fill in fills.items():
                if fill:  # A new row's state is zero, which a sum that starts above it never is.
                    slots[name][0].masked_fill_(slots[name][0] == 0, fill)
            if stored.shape[1] > width * (1 + len(fills)):
                last_steps = stored[:, -2:].view(np.int64)
                missed = torch.from_numpy((step - 1 - last_steps).clip(0) * self._in_graph)
                for moment, beta in zip(columns, group["betas"], strict=False):
                    moment *= beta ** missed.double()
                last_steps[:] = step
            # As in OneFlow, an eager step decouples the decay whatever the optimizer.
            decay = 0 if self._in_graph else group["weight_decay"] * float(group["lr"])
            shrinkage = weights * decay if decay else None
            options = group if self._in_graph else {**group, "weight_decay": 0}
            grads = torch.from_numpy(gradients).mul_(factor)
            algorithm.kernel([weights], [grads], slots, options, step)
            if shrinkage is not None:
                weights -= shrinkage
        self._table.store.write(keys, stored)


def _item(tensor: Tensor) -> float:
    """A global tensor's own `item()` takes as long as the update of thousands of rows."""
    layout = layout_of(tensor)
    is_everywhere = layout and layout is broadcast_on(Placement.all(layout.placement.type))
    return (local_piece(tensor) if is_everywhere else tensor).item()


def _summed(terms: Tensor, numbers: Tensor, count: int) -> Rows:
    sums = terms.new_zeros(count, terms.shape[1], dtype=torch.float32)
    return sums.index_add_(0, numbers, terms.float()).numpy(force=True)


class _HasRows(Protocol):
    name: str
    shadow: Tensor
    _trainer: RowTrainer


class Optimizer(base.Optimizer):
    """For eager code: an optimizer whose `step` updates the embeddings' rows, and then the rest.

    It shares the groups and the state of `optimizer`. The rows' weight decay is decoupled.
    """

    def __init__(self, optimizer: base.Optimizer, embeddings: Sequence[_HasRows]) -> None:
        self.optimizer, self.embeddings = optimizer, list(embeddings)
        for embedding in self.embeddings:
            if not hasattr(embedding, "_trainer"):
                raise ArgumentError(f"a {type(embedding).__name__} is no one_embedding.Embedding")
            embedding._trainer.follow(optimizer, embedding.shadow)
            if embedding._trainer.group_in(optimizer) is None:
                raise ArgumentError(f"the shadow of {embedding.name} is not in this optimizer")
        steps = optimizer._steps_done
        super().__init__([{"params": []}], optimizer.defaults)
        self.param_groups, self.state = optimizer.param_groups, optimizer.state
        self._steps_done = steps

    @property
    def _steps_done(self) -> int:
        return self.optimizer._steps_done

    @_steps_done.setter
    def _steps_done(self, count: int) -> None:
        self.optimizer._steps_done = count

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the rows and parameters that have a gradient. Return the result of `closure`."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for embedding in self.embeddings:
            embedding._trainer.update(self.optimizer)
        self.optimizer.step()
        return loss

    def zero_grad(self, set_to_none: bool = False) -> None:
        """Clear the gradients, those of the rows too."""
        self.optimizer.zero_grad(set_to_none)
        for embedding in self.embeddings:
            embedding._trainer.discard()

    def _check_group(self, group: ParamGroup) -> None:
        self.optimizer._check_group(group)
