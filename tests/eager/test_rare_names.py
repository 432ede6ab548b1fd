"""OneFlow's names that few programs use."""

import itertools

import pytest
import torch
from devices import needs_gpus, stand_in_lacks
from training import B, S, everyone, spread, whole

import braidflow as flow
from braidflow._oneflow.alias import tensor_members as members
from braidflow._oneflow.alias.graph_conventions import Graph
from braidflow.errors import ArgumentError, GraphSetupError, LayoutError


def decode_like_a_loop(placed=lambda x, sbp: x):
    torch.manual_seed(0)
    scores, lengths = torch.randn(9, 5, 3), torch.tensor([9, 0, 4, 1, 7])
    for merges in (True, False):
        inputs = placed(scores, S(1)), placed(lengths, S(0)), merges
        decode = flow.nn.functional.ctc_greedy_decoder
        for labels, costs in (decode(*inputs), flow.nn.Graph.trace(decode)(*inputs)):
            for row, (found, length) in enumerate(zip(labels.tolist(), lengths, strict=True)):
                best = scores[:length, row].max(1)
                path = best.indices.tolist()
                path = [label for label, _ in itertools.groupby(path)] if merges else path
                assert found == ([label for label in path if label != 2] + [0] * 9)[:9]
                torch.testing.assert_close(whole(costs)[row], -best.values.sum(0, keepdim=True))


def test_greedy_decoding():
    decode_like_a_loop()
    with pytest.raises(ArgumentError, match="from 0 to 2"):
        flow._C.ctc_greedy_decoder(flow.ones(2, 1, 3), flow.tensor([3]))


def sum_and_compare():
    decode_like_a_loop(spread)
    rank = flow.env.get_rank()
    x = flow.tensor([rank + 1.0])
    assert flow._C.local_all_reduce(x).tolist() == [6]
    total = flow.nn.AllReduce('device_tag: "cpu", device_name: "0:1-2"')(x)
    assert total.tolist() == ([5] if rank else []) and x.tolist() == [rank + 1]

    first, second = (flow.ones(n, placement=everyone(), sbp=B) for n in (2, 3))
    members.check_meta_consistency(first)
    with pytest.raises(LayoutError, match="different global tensors"):
        members.check_meta_consistency(first if rank else second)
    with pytest.raises(LayoutError, match="only a global tensor"):
        members.global_id(x)
    return [*map(members.global_id, (first, second, first))]


def test_sums_and_checks_between_ranks(three_ranks):
    ids = three_ranks(sum_and_compare)
    assert ids[0] == ids[1] == ids[2] and ids[0][0] == ids[0][2] != ids[0][1]


def test_a_graph_compiles_ahead_and_lends_its_variables():
    class Predict(Graph):
        @Graph.with_dynamic_input_shape(size=2)
        def __init__(self):
            super().__init__()
            self.model = flow.nn.Linear(2, 3)

        def build(self, x):
            return self.model(x)

    first, second, x = Predict(), Predict(), flow.ones(4, 2)
    with pytest.raises(GraphSetupError, match="build_graph"):
        first.finish_complie_and_init_runtime()
    job, result = first.build_graph(x)
    first.finish_complie_and_init_runtime()
    assert job.job_conf.job_name == first.name and result.shape == (4, 3)
    second.share_from(first)
    torch.testing.assert_close(second(x[:1]), first(x)[:1])
    assert second.config._plans == 2


def test_offloading_a_cpu_tensor_only_warns():
    x = flow.ones(2)
    for method in (members.offload, members.load):
        with pytest.warns(UserWarning, match="does nothing"):
            method(x)
        assert not members.is_offloaded(x) and x.tolist() == [1, 1]


@pytest.mark.cuda
@needs_gpus(1)
@pytest.mark.parametrize("is_global", [False, True])
@stand_in_lacks("memory statistics")
def test_offloading_frees_the_gpu(is_global):
    layout = (
        {"placement": flow.placement.all("cuda"), "sbp": B} if is_global else {"device": "cuda"}
    )
    weight = flow.nn.Parameter(flow.ones(1024, **layout))
    before = torch.cuda.memory_allocated()
    members.offload(weight)
    assert members.is_offloaded(weight) and torch.cuda.memory_allocated() == before - 4096
    members.load(weight)
    assert not members.is_offloaded(weight) and weight.is_cuda and weight.sum().item() == 1024
