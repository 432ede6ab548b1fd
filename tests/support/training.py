"""Train a model through a graph, and compare it with one plain PyTorch process."""

import contextlib
import copy
from unittest import mock

import torch
from devices import device_type
from torch.testing import assert_close

import braidflow as flow
from braidflow._compiler.runtime import cross_entropy, matmul, rewrites

B, P, S = flow.sbp.broadcast, flow.sbp.partial_sum, flow.sbp.split


class Train(flow.nn.Graph):
    def __init__(self, model, optimizer, loss_of, scheduler=None):
        super().__init__()
        self.model, self.loss_of = model, loss_of
        self.add_optimizer(optimizer, lr_sch=scheduler)

    def build(self, *batch):
        loss = self.loss_of(self.model, *batch)
        loss.backward()
        return loss


@contextlib.contextmanager
def at_any_size(rows=4):
    """Have small plans take the rewrites that are meant for large tensors."""
    with (
        mock.patch.multiple(cross_entropy, SMALLEST_LOGITS_BYTES=0, FEWEST_CHUNK_ROWS=rows),
        mock.patch.dict(cross_entropy.CHUNK_BYTES, cpu=0, cuda=0),
        mock.patch.object(rewrites, "SMALLEST_GRADIENT_BYTES", 0),
        mock.patch.object(matmul, "SMALLEST_MATMUL", 1),
    ):
        yield


def everyone():
    return flow.placement.all(device_type())


def spread(whole, sbp, placement=None):
    return flow.tensor(whole.detach().cpu().numpy(), placement=placement or everyone(), sbp=sbp)


def whole(tensor):
    """The value of any tensor, as a plain one on the default device."""
    if getattr(tensor, "is_global", False):
        return torch.tensor(tensor.tolist(), dtype=tensor.dtype).reshape(tensor.shape)
    return tensor.detach().as_subclass(torch.Tensor).to(device_type())


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9, weight_decay=0.01)


def train_plain(model, optimizer, loss_of, batches, scheduler=None):
    losses = []
    for batch in batches:
        optimizer.zero_grad()
        loss = loss_of(model, *batch)
        loss.backward()
        optimizer.step()
        if scheduler is not None:
            scheduler.step()
        losses.append(loss.detach())
    return losses


def assert_same_state(model, reference, **tolerance):
    state = {name: whole(value) for name, value in model.state_dict().items()}
    expected = {name: whole(value) for name, value in reference.state_dict().items()}
    assert_close(state, expected, **tolerance)


def assert_trains_like_pytorch(
    model, loss_of, batches, optimizer=sgd, parallel=False, configure=None, **tolerance
):
    """Compare every loss, and then all parameters and buffers. Returns the graph."""
    reference = copy.deepcopy(model)
    torch.manual_seed(5)
    expected = train_plain(reference, optimizer(reference.parameters()), loss_of, batches)
    if parallel:
        flow.to_global(model, everyone(), B)
        batches = [[spread(x, S(0)) for x in batch] for batch in batches]
    graph = Train(model, optimizer(model.parameters()), loss_of)
    if configure is not None:
        configure(graph)
    torch.manual_seed(5)
    assert_close(
        [whole(graph(*batch)) for batch in batches], list(map(whole, expected)), **tolerance
    )
    assert_same_state(model, reference, **tolerance)
    return graph


def op_types(graph):
    """What each op of the compiled job does, in order."""
    from braidflow._compiler.ir.job import op_type

    return [op_type(op) for op in graph._compiled_job.ops]


def collectives(graph, floating_only=False):
    kinds = ("all_reduce", "all_gather", "all_to_all", "reduce_scatter", "transfer")
    return [
        part
        for op, name in zip(graph._compiled_job.ops, op_types(graph), strict=True)
        for part in name.split("+")
        if part in kinds and (op.inputs[0].spec.dtype.is_floating_point or not floating_only)
    ]
