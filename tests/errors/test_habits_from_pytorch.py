"""What PyTorch's users do without thinking either works or is refused, and loses no write."""

import copy
import io

import pytest
import torch
import transformers
from torch.testing import assert_close
from training import whole

import braidflow as flow
from braidflow.errors import LayoutError, TensorKindError
from braidflow.parallel import Mesh, lay_out, split_in_units
from braidflow.utils.global_view import global_mode


def library_model_under_global_mode():
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=19, n_embd=8, n_layer=1, n_head=2, pad_token_id=0)
    plain = transformers.GPT2LMHeadModel(config).eval()
    mesh, tokens = Mesh("cpu", data=2), torch.arange(1, 13).view(3, 4)
    model, batch = lay_out(copy.deepcopy(plain), mesh), mesh.batch(tokens)
    plain(tokens, labels=tokens).loss.backward()
    with global_mode(True, mesh.placement, mesh.sbp()):
        model(batch, labels=batch).loss.backward()
        generated = model.generate(batch, max_new_tokens=2)
        with pytest.raises(LayoutError, match="cannot count as broadcast, since it differs"):
            batch + torch.tensor(flow.env.get_rank())
        with pytest.raises(LayoutError, match="mix local and global"):
            batch * torch.ones(4, requires_grad=True)
        with pytest.raises(LayoutError, match="mix local and global"):
            torch.zeros(3, 4).add_(model(batch).logits[..., 0])
    assert generated.tolist() == plain.generate(tokens, max_new_tokens=2).tolist()
    assert_close([whole(p.grad) for p in model.parameters()], [p.grad for p in plain.parameters()])


def torch_save_of_global_tensors():
    torch.manual_seed(0)
    plain, file = torch.nn.Linear(4, 3), io.BytesIO()
    model = lay_out(copy.deepcopy(plain), Mesh("cpu", tensor=2), {"*": flow.sbp.split(0)})
    torch.save([model.state_dict(), model.weight], file)
    state, weight = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert_close(state, plain.state_dict())
    assert type(weight) is torch.nn.Parameter and weight.requires_grad


def writes_to_pieces():
    mesh, plain = Mesh("cpu", data=2), torch.arange(20.0).view(5, 4)
    x = mesh.batch(plain)
    fused = torch.nn.Linear(2, 12, bias=False).requires_grad_(False)
    lay_out(fused, Mesh("cpu", tensor=2), {"weight": split_in_units(0, 2, groups=3)})
    writes = [
        lambda piece: piece.add_(1),
        lambda piece: piece.__setitem__(0, 1),
        lambda piece: piece.flatten()[:1].zero_(),
        lambda piece: piece.data.zero_(),
        lambda piece: torch.neg(piece, out=piece),
        lambda piece: torch.nn.functional.relu(piece, inplace=True),
    ]
    for moved in (x[3], x.flatten(), fused.weight):
        before = whole(moved)
        for write in writes:
            for mode in (torch.enable_grad, torch.inference_mode):
                with mode(), pytest.raises(LayoutError, match="the write is lost"):
                    write(moved.to_local())
        piece = moved.to_local()
        assert not piece.numpy().flags.writeable
        for own in (moved.to_local(copy=True), piece * 1, copy.deepcopy(piece)):
            assert type(own.add_(1)) is flow.Tensor
            assert_close(own, piece + 1)
        assert_close(whole(moved), before)
    for write in (lambda y: y.add_(1), lambda y: y.to_local().add_(1)):
        y = mesh.batch(plain)
        piece, kept = y[3].to_local(), y[3].to_local(copy=True)
        part = piece[:1]
        write(y)
        for old in piece, part:
            with pytest.raises(LayoutError, match="has changed since"):
                old.sum()
        assert_close(y[3].to_local(), kept + 1)
    x.t()[1:].to_local().zero_()  # No data moves for this view.
    plain[:, 1:] = 0
    assert_close(whole(x), plain)
    x.requires_grad_().flatten().to_local().sum().backward()
    assert_close(whole(x.grad), torch.ones(5, 4))
    assert flow.to_local(fused).weight.zero_().shape == (6, 2)


def global_data_for_a_local_tensor():
    for local in (flow.nn.Linear(2, 2).weight, torch.nn.Linear(2, 2).weight, torch.ones(2, 2)):
        with pytest.raises(TensorKindError, match=r"flow\.to_global\(module"):
            local.data = Mesh("cpu", data=2).batch(torch.ones(2, 2))
        assert local.isfinite().all()


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode, flow.deferred])
@pytest.mark.parametrize("make", [torch.zeros, flow.zeros])
def test_deferred_data_for_an_ordinary_tensor_is_shared(mode, make):
    target = make(1)
    with flow.deferred():
        source = torch.full((2, 3), 2.0)
        row = source[1]
    with mode():
        target.data = row
    assert target.tolist() == [2, 2, 2]
    target.add_(1)
    assert source.tolist() == [[2, 2, 2], [3, 3, 3]] and row.tolist() == [3, 3, 3]


def test_other_libraries_subclasses_still_take_data():
    from torch.testing._internal.two_tensor import TwoTensor

    pair = TwoTensor(torch.ones(2), torch.ones(2))
    assert torch._has_compatible_shallow_copy_type(pair, pair)
    assert not torch._has_compatible_shallow_copy_type(pair, torch.ones(2).to_sparse())


def test_a_graphs_pytorch_module_gives_torch_optim_its_own_parameters():
    graph, model = flow.nn.Graph(), torch.nn.Linear(2, 2)
    graph.model = model
    assert list(map(id, graph.model.parameters())) == list(map(id, model.parameters()))


@pytest.mark.parametrize(
    "check",
    [
        library_model_under_global_mode,
        torch_save_of_global_tensors,
        writes_to_pieces,
        global_data_for_a_local_tensor,
    ],
)
def test_on_two_ranks(two_ranks, check):
    two_ranks(check)
