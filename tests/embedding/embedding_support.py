"""A small recommender on `one_embedding`, and the same on a dense table in plain PyTorch."""

import numpy as np
import torch
from torch.testing import assert_close
from training import B, S, Train, spread, whole

import braidflow as flow
from braidflow import one_embedding

WIDTH, FIELDS = 3, 2
KEYS = torch.tensor([0, 1, -1, 2**63 - 1, -(2**63), 2**32, 7, 1 << 40, -99, 12345])
PADDING = 7


def embedding(path, name="sparse", disk=False, dim=WIDTH, capacity=10, **options):
    """On disk, its cache holds only a few rows."""
    sizes = {key: options.pop(key) for key in ("size_factor", "storage_dim") if key in options}
    store = one_embedding.make_device_mem_store_options(path, capacity, **sizes)
    if disk:
        store = one_embedding.make_cached_ssd_store_options(0.0005, path, capacity, **sizes)
    options = {"key_type": torch.int64, "tables": None, **options}
    options.setdefault("default_initializer", one_embedding.make_uniform_initializer(-1, 1))
    return one_embedding.MultiTableEmbedding(
        name, dim, torch.float32, store_options=store, **options
    )


def rows_of(table, keys=KEYS):
    with torch.no_grad():
        return whole(table(keys))


class Model(flow.nn.Module):
    """It computes its ids, and in a graph looks one table up twice."""

    def __init__(self, first, second):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.top = first, second, flow.nn.Linear(FIELDS * WIDTH, 1)

    def forward(self, ids):
        ids = ~ids
        rows = self.first(ids)
        again = self.first(ids.flip(1)) if getattr(ids, "is_lazy", False) else rows.flip(1)
        features = rows * self.second(ids) + again.tanh()
        return self.top(features.flatten(1))


class Dense(torch.nn.Module):
    def __init__(self, table):
        super().__init__()
        self.weight, self.padding = torch.nn.Parameter(rows_of(table)), table.padding_idx

    def forward(self, ids):
        positions = (ids[..., None] == KEYS).int().argmax(-1)
        self.used = torch.isin(KEYS, ids[ids != self.padding] if self.padding else ids)
        return self.weight[positions] * (ids != (self.padding or 0.5))[..., None]


def loss_of(model, ids, target):
    return (model(ids) - target).square().mean()


def batches(rows, count=4):
    rng = np.random.default_rng(1)
    return [
        (
            ~KEYS[rng.integers(len(KEYS), size=(rows, FIELDS))],
            torch.tensor(rng.normal(size=(rows, 1))).float(),
        )
        for _ in range(count)
    ]


class PlainFtrl(torch.optim.Optimizer):
    def __init__(self, params, **options):
        super().__init__(params, options)

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        lr, power, lambda1 = group["lr"], group["lr_power"], group["lambda1"]
        for w in group["params"]:
            n, z = self.state[w].get("n", 0.1), self.state[w].get("z", 0)
            grown = n + w.grad**2
            z = z + w.grad - (grown**power - n**power) * w / lr
            self.state[w].update(n=grown, z=z)
            new = (z.sign() * lambda1 - z) / (
                (group["beta"] + grown**power) / lr + group["lambda2"]
            )
            w.copy_(torch.where(z.abs() < lambda1, 0, new))


FTRL = {"lr": 0.3, "lr_power": 0.5, "lambda1": 0.02, "lambda2": 0.1, "beta": 1.0}
ADAGRAD = {"lr": 0.2, "lr_decay": 0.1, "initial_accumulator_value": 0.1}
ADAM = {"lr": 0.05, "weight_decay": 0.1}
OPTIMIZERS = {  # Ours, PyTorch's, their options, and the floats in a row.
    "sgd": (flow.optim.SGD, torch.optim.SGD, {"lr": 0.2}, 3),
    "momentum": (flow.optim.SGD, torch.optim.SGD, {"lr": 0.2, "momentum": 0.9}, 6),
    "adam": (flow.optim.Adam, torch.optim.Adam, ADAM, 9),
    "adamw": (flow.optim.AdamW, torch.optim.AdamW, ADAM, 9),
    "adagrad": (flow.optim.Adagrad, torch.optim.Adagrad, ADAGRAD, 6),
    "ftrl": (one_embedding.Ftrl, PlainFtrl, FTRL, 9),
    "smart": (one_embedding.SmartDecayAdam, torch.optim.Adam, {"lr": 0.05}, 12),
}


def sparse_step(optimizer, tables, keeps_state):
    """Step, and put back the rows that the batch did not use, with their state if asked."""

    def tensors(table):
        state = optimizer.state[table.weight] if keeps_state else {}
        return {"weight": table.weight.data, **{k: v for k, v in state.items() if k != "step"}}

    before = [{name: x.clone() for name, x in tensors(table).items()} for table in tables]
    optimizer.step()
    for table, old in zip(tables, before, strict=True):
        for name, now in tensors(table).items():
            first = torch.full_like(now, 0.1 if name == "n" else 0)
            now[~table.used] = old.get(name, first)[~table.used]


def assert_trains_like_dense(
    path,
    rule,
    *,
    eager=False,
    rows=6,
    clip=None,
    configure=None,
    overflows=(),
    disk=False,
    **tolerance,
):
    """Compare every loss, all rows and the dense weights. The steps in `overflows` are skipped."""
    ours, theirs, options, size = OPTIMIZERS[rule]
    model = Model(
        embedding(path / "a", "a", disk, storage_dim=size, padding_idx=PADDING),
        embedding(path / "b", "b", storage_dim=size, seed=1),
    )
    # Twins give the first rows, so that training has to make its own.
    twins = embedding(path / "c", padding_idx=PADDING), embedding(path / "d", seed=1)
    reference = Model(*map(Dense, twins))
    tables, data = [reference.first, reference.second], batches(rows)
    for step in overflows:
        data[step][1][-1] = torch.inf
    if eager and rule == "adam":  # The rows' decay is then decoupled.
        groups = [{"params": [t.weight for t in tables], "decoupled_weight_decay": True}]
        plain = theirs([*groups, {"params": reference.top.parameters()}], **options)
    else:
        plain = theirs(reference.parameters(), **options)
    schedule, expected = torch.optim.lr_scheduler.ExponentialLR(plain, 0.8), []
    for batch in (batch for step, batch in enumerate(data) if step not in overflows):
        plain.zero_grad()
        (loss := loss_of(reference, *batch)).backward()
        if clip:
            assert torch.nn.utils.clip_grad_norm_(reference.parameters(), *clip) > clip[0]
        sparse_step(plain, tables, keeps_state=eager or rule != "smart")
        schedule.step()
        expected.append(loss.item())

    if flow.env.get_world_size() > 1:
        model.to_global(flow.placement.all("cpu"), B)
        data = [[spread(x, S(0)) for x in batch] for batch in data]
    clipping = {"clip_grad_max_norm": clip[0], "clip_grad_norm_type": clip[1]} if clip else {}
    optimizer = ours([{"params": model.parameters(), **clipping}], **options)
    if eager:
        optimizer = one_embedding.Optimizer(optimizer, [model.first, model.second])
    schedule = flow.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)

    def take_step(*batch):
        (loss := loss_of(model, *batch)).backward()
        if clip:
            optimizer.clip_grad()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        return loss

    if not eager:
        take_step = Train(model, optimizer, loss_of, schedule)
        (configure or repr)(take_step)
    losses = [whole(take_step(*batch)).mean().item() for batch in data]
    tolerance = {"rtol": 1e-4, "atol": 1e-5} | tolerance
    assert_close([x for n, x in enumerate(losses) if n not in overflows], expected, **tolerance)
    found = [rows_of(model.first), rows_of(model.second), whole(model.top.weight)]
    assert_close(found, [t.weight.data for t in (*tables, reference.top)], **tolerance)
    return model
