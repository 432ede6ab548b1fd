"""Modules and nests of global tensors, eager training, and DistributedDataParallel."""

import collections
import copy
import pickle

import pytest
import torch
from devices import device_type, on_every_device
from layout_cases import ALL, MESH, ODD, Traced, numbered
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from training import B, S, assert_same_state, spread, whole

import braidflow as flow
from braidflow.nn.parallel import DistributedDataParallel
from braidflow.utils import global_view

pytestmark = on_every_device


def tied_model(nn, seed=0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(5, 3), nn.BatchNorm1d(3), nn.Tanh(), nn.Linear(3, 5))
    model[3].weight = model[0].weight
    return model


def train(model, optimizer, tokens):
    norms = []
    for _ in range(3):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(tokens), tokens).backward()
        norms.append(whole(flow.nn.utils.clip_grad_norm_(model.parameters(), 0.5)))
        flow.nn.utils.clip_grad_value_(model.parameters(), 0.1)
        optimizer.step()
    return norms


def eager_training(library):
    package = {"flow": flow, "torch": torch}[library]
    tokens = torch.tensor([0, 4, 2, 4, 1])
    for placement, sbp in [(ALL, S(1)), (ODD, S(0))]:
        reference = tied_model(torch.nn)
        model = tied_model(package.nn, seed=flow.env.get_rank() - int(placement.ranks[0]))
        assert flow.to_global(model, placement, B) is model
        flow.to_global(model[0], sbp=sbp)
        assert model[3].weight is model[0].weight and model[3].weight.sbp == (sbp,)
        expected = train(reference, torch.optim.AdamW(reference.parameters(), lr=0.01), tokens)
        optimizer = package.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.01)
        assert_close(train(model, optimizer, spread(tokens, S(0), placement)), expected)
        assert_same_state(model, reference)


def loading(library):
    nn = {"flow": flow.nn, "torch": torch.nn}[library]
    source = flow.to_global(tied_model(nn, seed=1), MESH, [B, B])
    for assign in (False, True) if library == "flow" else (False,):
        model = flow.to_global(tied_model(nn), ODD, B)
        flow.to_global(model[3], sbp=S(0))
        model.load_state_dict(source.state_dict(), assign=assign)
        assert (model[3].bias.placement, model[3].bias.sbp) == (ODD, (S(0),))
        assert assign or model[3].weight is model[0].weight
        assert_same_state(model, tied_model(nn, seed=1))
    with pytest.raises(RuntimeError, match=r"local.*global|global.*local"):
        model.load_state_dict(tied_model(nn).state_dict())
    with pytest.raises(RuntimeError, match=r"local.*global|global.*local"):
        tied_model(nn).load_state_dict(model.state_dict())


def round_trip(library):
    layer = {"flow": flow.nn, "torch": torch.nn}[library].Linear(4, 2)
    layer(torch.ones(4)).sum().backward()
    before = whole(layer.weight).clone()
    flow.to_global(layer, ALL, S(0))
    assert layer.weight.shape == (8, 4) and layer.bias.grad.tolist() == [1] * 8
    getattr(layer.double(), device_type())().to(device_type())
    assert (layer.weight.sbp, layer.weight.grad.dtype) == ((S(0),), torch.float64)
    flow.to_local(layer)
    assert isinstance(layer.weight, torch.nn.Parameter) and layer.weight.is_local
    assert_close(whole(layer.weight), before.double())


@pytest.mark.parametrize("library", ["flow", "torch"])
@pytest.mark.parametrize("check", [eager_training, loading, round_trip])
def test_modules(four_ranks, check, library):
    four_ranks(check, library)


def nests():
    rank = flow.env.get_rank()
    piece = flow.full((2,), float(rank))
    nest = collections.OrderedDict(a=piece, b=[(piece, flow.ones(1, 2))], step=7)
    with pytest.warns(UserWarning, match="int"):
        made = global_view.to_global(nest if rank % 2 else None, ODD, S(0))
    assert type(made) is type(nest) and made["a"] is made["b"][0][0] and made["step"] == 7
    assert made["a"].tolist() == [3, 3, 1, 1] and made["b"][0][1].shape == (2, 2)
    moved = global_view.to_global(made if rank % 2 else None, ALL, S(0), False)
    assert global_view.to_local(moved)["a"].tolist() == [[3], [3], [1], [1]][rank]
    with pytest.raises(RuntimeError, match=r"ranks \[1, 2, 3\] passed None"):
        global_view.to_global(None if rank else [piece], ALL, B)
    graph = Traced(lambda x: global_view.to_local(global_view.to_global({"x": [x]}, ALL, B)))
    assert graph(spread(numbered(3), S(0), ODD))["x"][0].tolist() == [1, 2, 3]


def test_nests(four_ranks):
    four_ranks(nests)


class Branching(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.shared, self.rare, self.unused, self.late = (torch.nn.Linear(3, 3) for _ in range(4))
        self.late.requires_grad_(False)
        self.register_buffer("scale", torch.rand(3))

    def forward(self, x, rank, nested):
        x = self.shared(x) * self.scale
        x = checkpoint(self.shared, x, use_reentrant=True) if nested else self.shared(x)
        x = self.shared(self.late(x))
        return (self.rare(x) if rank == 1 else x).square().mean()


def data_parallel(bucket_size, nested):
    rank = flow.env.get_rank()
    torch.manual_seed(0)
    reference, rows = Branching(), torch.randn(4, 2, 3)
    model = Branching() if rank else copy.deepcopy(reference)
    assert DistributedDataParallel(model, bucket_size=bucket_size) is model
    optimizers = [torch.optim.SGD(m.parameters(), 0.1, weight_decay=1) for m in (model, reference)]
    for _ in range(3):
        for loss in [model(rows[rank], rank, nested) for _ in range(2)]:
            loss.backward()
        sum(reference(rows[r], r, False) / 2 for r in range(4)).backward()
        assert model.unused.weight.grad is None
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        for module in (model, reference):
            module.late.requires_grad_()
    assert_same_state(model, reference)


@pytest.mark.parametrize(("bucket_size", "nested"), [(1, False), (3, True), (10, False)])
def test_data_parallel_trains_as_one_process(four_ranks, bucket_size, nested):
    four_ranks(data_parallel, bucket_size, nested)


def copies_on_one_rank():
    layer = DistributedDataParallel(flow.nn.BatchNorm1d(1))
    if flow.env.get_rank() == 1:
        for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
            twin(flow.ones(3, 1)).sum().backward()
            assert twin.bias.grad.item() == 3
    flow.comm.barrier()


def test_a_copy_of_a_data_parallel_module_works_alone(four_ranks):
    four_ranks(copies_on_one_rank)


def without_copying():
    layer = flow.nn.BatchNorm1d(1)
    flow.nn.init.constant_(layer.bias, flow.env.get_rank())
    layer.running_mean.fill_(flow.env.get_rank())
    DistributedDataParallel(layer, broadcast_buffers=False, broadcast_parameters=False)
    layer.eval()(flow.ones(2, 1))
    return layer.bias.item(), layer.running_mean.item()


def test_data_parallel_can_leave_replicas_apart(four_ranks):
    assert four_ranks(without_copying) == [(rank, rank) for rank in range(4)]


def placed_by_function():
    both, state = flow.placement.all("cpu"), {"rows": flow.ones(3, 2), "step": [flow.ones(1)]}

    def sbp_of(nest, tensor):
        return flow.sbp.split(0) if tensor is nest["rows"] else flow.sbp.broadcast

    placed = flow.utils.global_view.to_global(state, both, sbp_of)
    assert (placed["rows"].shape, placed["step"][0].shape) == ((6, 2), (1,))

    out, where = placed["rows"], {"placement": both, "sbp": flow.sbp.split(0)}
    flow.manual_seed(1)
    assert flow.normal(0.0, 1.0, size=(6, 2), out=out, **where) is out
    flow.manual_seed(1)
    assert (out.numpy() == flow.normal(0.0, 1.0, size=(6, 2), **where).numpy()).all()
    with pytest.raises(RuntimeError, match="out= must be"):
        flow.zeros(6, 2, out=out, placement=both, sbp=flow.sbp.broadcast)


def test_sbp_by_function_and_a_global_out(two_ranks):
    two_ranks(placed_by_function)


def take_views_in_inference_mode():
    torch.manual_seed(0)
    plain = torch.nn.Linear(3, 5)
    model = flow.parallel.lay_out(
        copy.deepcopy(plain), flow.parallel.Mesh(device_type(), tensor=2), {"*": S(0)}
    )
    with torch.inference_mode():
        assert_same_state(model, plain)
        for each in (model, plain):
            each.weight.t()[1:].reshape(2, 5)[0].mul_(2)
        assert_same_state(model, plain)


def test_views_of_weights_in_inference_mode(two_ranks):
    two_ranks(take_views_in_inference_mode)
