"""Trains on two hosts of two ranks, and stops at fixed points for the tests to cause a fault."""

import atexit
import gc
import itertools
import os
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import braidflow as flow
from braidflow._tensor.comm import health, shared_memory

STEPS = 8
HOLDS = {4: 2, 2: 4}
"""For each number of ranks, the step after which the run waits. Neither is followed by a save."""


def parts():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1))
    dataset = TensorDataset(torch.randn(21, 3), torch.randn(21, 1))
    return model, DataLoader(dataset, batch_size=7, shuffle=True)


def endless(batches):
    return itertools.chain.from_iterable(itertools.repeat(batches))


def plain_losses():
    model, loader = parts()
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), []
    for x, y in itertools.islice(endless(loader), STEPS):
        optimizer.zero_grad()
        (loss := nn.functional.mse_loss(model(x), y)).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


class Train(flow.nn.Graph):
    def __init__(self, model):
        super().__init__()
        self.model = model
        self.add_optimizer(flow.optim.SGD(model.parameters(), lr=0.1, momentum=0.9))
        self.config.enable_zero(True, stage=3, shard_min_size=1)

    def build(self, x, y):
        (loss := nn.functional.mse_loss(self.model(x), y)).backward()
        return loss


def hold(why, until):
    """The last rank waits here, and so the others wait for it in their next collective."""
    while size == 4 and [line.state for line in health.start()._lines.values()] != ["open"]:
        time.sleep(0.05)
    flow.comm.barrier()
    if rank == size - 1:
        print(why, flush=True)
        while not until():
            time.sleep(0.05)


if __name__ == "__main__":
    gc.disable()  # Collecting among PyTorch's objects is a good part of so short a run.
    atexit.register(gc.freeze)
    rank, size = flow.env.get_rank(), flow.env.get_world_size()
    if size == 2 and not os.path.exists("run"):
        time.sleep(300)  # The other host is slow to start.
    if os.environ["TORCHELASTIC_RUN_ID"] == "braidflow":  # Under torchrun it would take loopback.
        torch.distributed.init_process_group("gloo")
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
    mesh, (model, loader) = flow.parallel.Mesh("cpu", data=-1), parts()
    train, batches = Train(flow.parallel.lay_out(model, mesh)), mesh.batches(loader)
    manager = flow.CheckpointManager("run", {"train": train, "data": batches}, every=2)
    for step, (x, y) in zip(manager.steps(STEPS), endless(batches), strict=False):
        loss = train(x, y).item()
        assert [peer for peer, link in shared_memory._links.items() if link] == [rank ^ 1]
        if rank == 0:
            with open("steps", "a") as file:
                print(step, size, len(x.to_local()), loss, file=file)
        if step == HOLDS[size]:
            hold(f"{size} ranks wait", lambda: manager._is_asked_to_stop)
    hold("trained", lambda: False)
    flow.comm.barrier()
