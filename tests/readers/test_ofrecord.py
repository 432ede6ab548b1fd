"""OFRecord files, eagerly, in graphs and in global functions, on one rank and on several."""

import copy
import gc
import itertools
import multiprocessing
import os
import threading

import numpy as np
import pytest
import torch
from record_files import encoded, framed, pixels, write_parts

import braidflow as flow
from braidflow import nn
from braidflow._oneflow.alias.graph_conventions import Graph
from braidflow.errors import ArgumentError, DataError, SavedModelError, UnsuitableCheckpointError

PARTS = [[0, 1, 2], [10, 11], [20], [30, 31, 32, 33]]
ALL = [*itertools.chain(*PARTS)]
SHUFFLED = {"random_shuffle": True, "shuffle_buffer_size": 5, "shuffle_after_epoch": True}
S, B = flow.sbp.split(0), flow.sbp.broadcast


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_parts(tmp_path_factory.mktemp("records"), PARTS)


def cycled(numbers, start, count):
    return [numbers[at % len(numbers)] for at in range(start, start + count)]


def ids(records):
    return nn.OFRecordRawDecoder("id", (), flow.int64)(records)


class Augmented(nn.Module):
    def __init__(self, folder, size=4, **layout):
        super().__init__()
        self.reader = nn.OFRecordReader(folder, size, len(PARTS), **SHUFFLED, **layout)
        self.crop, self.resize = nn.OFRecordImageDecoderRandomCrop("image"), nn.image.Resize((5, 4))
        self.coin, self.normalize = nn.CoinFlip(size, **layout), nn.CropMirrorNormalize()

    def forward(self):
        records = self.reader()
        return ids(records), self.normalize(self.resize(self.crop(records))[0], self.coin())


class Ids(nn.Module):
    def __init__(self, folder, size, **options):
        super().__init__()
        self.reader = nn.OFRecordReader(folder, size, len(PARTS), **options)

    def forward(self):
        return [ids(self.reader())]


def graph_of(module, base=Graph):
    class Reading(base):
        def build(self):
            return self.module()

    graph = Reading()
    graph.module = module
    return graph


def steps(source, count):
    return [[each.tolist() for each in source()] for _ in range(count)]


def test_parts_are_read_in_order_and_later_passes_permute_them(folder):
    reader = nn.OFRecordReader(folder, 3, len(PARTS))
    assert [ids(reader()).tolist() for _ in range(7)] == [cycled(ALL, 3 * n, 3) for n in range(7)]
    reader = nn.OFRecordReader(folder, len(ALL), len(PARTS), shuffle_after_epoch=True)
    first, *later = (ids(reader()).tolist() for _ in range(5))
    orders = [[*itertools.chain(*order)] for order in itertools.permutations(PARTS)]
    assert first == ALL and all(each in orders for each in later) and later != [ALL] * 4


def test_the_raw_decoder_casts_cuts_and_pads(tmp_path):
    (tmp_path / "part-0").write_bytes(framed(x=[-1.9, 2.9, 3.0], raw=bytes([1, 200, 3])))
    records = nn.OFRecordReader(tmp_path)()

    def raw(*args, **options):
        return nn.OFRecordRawDecoder(*args, **options)(records).tolist()[0]

    assert raw("x", (3, 1), flow.int32) == [[-1], [2], [3]]
    assert raw("x", (2,), flow.int8, truncate=True) == [-1, 2]
    assert raw("x", (4,), flow.int8, dim1_varying_length=True) == [-1, 2, 3, 0]
    assert raw("raw", (2,), flow.float32) == [1, -56]
    for shape, options in [((2,), {"dim1_varying_length": True}), ((4,), {})]:
        with pytest.raises(DataError, match="part-0, offset 0: the feature 'x' has 3 values"):
            raw("x", shape, flow.int8, **options)
    with pytest.raises(DataError, match=r"no feature 'y', only \['raw', 'x'\]"):
        raw("y", (), flow.int8)


@pytest.mark.parametrize("in_graph", [False, True])
@pytest.mark.parametrize("first", [0, 3])
def test_a_resumed_run_has_the_same_batches_crops_and_flips(folder, tmp_path, in_graph, first):
    def made():
        return graph_of(Augmented(folder)) if in_graph else Augmented(folder)

    source = made()
    steps(source, first)
    flow.CheckpointManager(tmp_path, {"data": source}, every=1).save(first)
    state, expected = source.state_dict(), steps(source, 4)
    assert steps(made(), first + 4)[first:] != expected
    assert (
        flow.CheckpointManager(tmp_path, {"data": (resumed := made())}, every=1).resume() == first
    )
    assert steps(resumed, 4) == expected
    source.load_state_dict(state)
    assert steps(source, 4) == expected
    assert not Augmented(folder).state_dict()
    source.load_state_dict({"module": {}} if in_graph else {})  # As OneFlow saves it.


def test_another_batch_size_or_order_is_refused_unless_the_position_is_left_out(folder):
    def graph(size, **options):
        return graph_of(Ids(folder, size, **options))

    (saved := graph(2))(), (eager := Ids(folder, 2))()
    for other, cause in [
        (graph(3), "batches of 2 on all ranks together, not of 3"),
        (graph(2, shuffle_after_epoch=True), "in another order"),
    ]:
        with pytest.raises(UnsuitableCheckpointError, match=cause):
            other.load_state_dict(saved.state_dict())
        with pytest.warns(UserWarning, match=cause):
            other.load_state_dict(saved.state_dict(), strict=False)
        assert other()[0].tolist()[:2] == ALL[:2]
    with pytest.raises(RuntimeError, match=r"position .it has read batches of 2"):
        (other := Ids(folder, 3)).load_state_dict(eager.state_dict())
    assert other.load_state_dict(eager.state_dict(), strict=False).unexpected_keys
    assert other()[0].tolist() == ALL[:3]


def test_a_graph_tells_its_readers_apart(folder, tmp_path):
    graph, other = graph_of(module := Ids(folder, 2)), write_parts(tmp_path, [[7, 8, 9]])
    first, second = module.reader, nn.OFRecordReader(other, 2)
    for reader, expected in [(first, [0, 1]), (second, [7, 8]), (first, [2, 10])]:
        module.reader = reader
        assert graph()[0].tolist() == expected
    (resumed := graph_of(Ids(folder, 2))).load_state_dict(graph.state_dict())
    assert resumed()[0].tolist() == [11, 20]

    def traced(path):
        outside = [nn.OFRecordReader(path, size) for size in (1, 2)]
        return nn.Graph.trace(lambda n: [ids(outside[n]()), ids(nn.OFRecordReader(path)())])

    graph = traced(other)
    found = [[each.tolist() for each in graph(n)] for n in (0, 1)]
    assert found == [[[7], [7]], [[7, 8], [8]]]
    (moved := tmp_path / "moved").symlink_to(other)
    (resumed := traced(moved)).load_state_dict(graph.state_dict())
    assert [each.tolist() for each in resumed(0)] == [[8], [9]]


@pytest.mark.parametrize("seed", range(3))
def test_a_shuffle_can_be_entered_anywhere(folder, seed):
    size, slots, start = [(7, 3, 11), (700, 40, 6), (512, 1, 8)][seed]
    options = SHUFFLED | {"shuffle_buffer_size": slots, "random_seed": seed}
    reader = nn.OFRecordReader(folder, size, len(PARTS), **options)
    seen = [n for _ in range(start) for n in ids(reader()).tolist()]
    assert np.ptp(np.unique(seen, return_counts=True)[1]) <= slots + 2
    assert ids(copy.deepcopy(reader)()).tolist() == ids(reader()).tolist()


BAD = {
    "truncated or damaged: its length is": framed(id=1, image=b"x" * 9)[:-3],
    "ends within its length": b"\1\0\0",
    "its length is -1": b"\xff" * 20,
    "is no OFRecord message": (3).to_bytes(8, "little") + b"\x0a\x7f\0",
    "has no feature": framed(zz=1, yy=2).replace(b"zz", b"\xff\xfe"),
    "are no image": framed(id=1, image=b"x" * 9),
    "a damaged or truncated one": framed(id=1, image=encoded(pixels(0), "JPEG")[:-60]),
}


@pytest.mark.parametrize("cause", BAD)
def test_bad_data_is_named_at_the_step_that_needs_it(tmp_path, cause):
    good = (write_parts(tmp_path, [[0, 1, 2]]) / "part-0").read_bytes()
    (tmp_path / "part-0").write_bytes(good + BAD[cause])

    class Images(nn.Module):
        def forward(self):
            records = reader()
            images = nn.OFRecordImageDecoder("image")(records)
            return [ids(records), nn.image.Resize((2, 2))(images)[0]]

    reader = nn.OFRecordReader(tmp_path)
    for source in (Images(), graph_of(Images())):
        assert [found[0] for found in steps(source, 3)] == [[0], [1], [2]]
        with pytest.raises(DataError, match=f"part-0, offset {len(good)}: .*{cause}"):
            source()
        assert source()[0].tolist() == [0]


def test_missing_and_empty_parts_are_refused(tmp_path):
    (tmp_path / "part-0").touch()
    with pytest.raises(DataError, match="there is no record in"):
        nn.OFRecordReader(tmp_path)()
    with pytest.raises(DataError, match=r"cannot read .*part-1: No such file"):
        nn.OFRecordReader(tmp_path, data_part_num=2)()
    reader = nn.OFRecordReader(write_parts(tmp_path, [[], [5], []]), 2, 3)
    assert ids(reader()).tolist() == [5, 5]
    (tmp_path / "part-1").write_bytes(b"")
    with pytest.raises(DataError, match=r"become empty|truncated"):
        [reader() for _ in range(4)]


def test_a_huge_length_is_not_read(tmp_path):
    (tmp_path / "part-0").write_bytes((2**31).to_bytes(8, "little"))
    os.truncate(tmp_path / "part-0", 2**31 + 8)
    with pytest.raises(DataError, match=r"offset 0: .* its length is 2147483648"):
        nn.OFRecordReader(tmp_path)()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_decodes_and_reads_on(folder):
    reader, context = nn.OFRecordReader(folder, 2, len(PARTS)), multiprocessing.get_context("fork")
    ids(reader())
    records, (receiver, sender) = reader(), context.Pipe()
    label = nn.OFRecordRawDecoder("id", (1,), flow.int32)
    child = context.Process(
        target=lambda: sender.send([label(each).tolist() for each in (records, reader())])
    )
    child.start()
    try:
        assert receiver.poll(60) and receiver.recv() == [[[2], [10]], [[11], [20]]]
    finally:
        child.kill()
        child.join()
    assert ids(reader()).tolist() == [11, 20]


def test_decoding_runs_ahead_and_threads_end_with_their_reader(folder, monkeypatch):
    from braidflow._oneflow.data import pixels as ops

    decoded, calls = ops.decoded, threading.Semaphore(0)
    monkeypatch.setattr(ops, "decoded", lambda *args: (calls.release(), decoded(*args))[1])
    before, source = set(threading.enumerate()), Augmented(folder)
    steps(source, 2)
    assert all(calls.acquire(timeout=60) for _ in range(4 * 4))
    started = set(threading.enumerate()) - before
    del source
    gc.collect()
    for thread in started:
        thread.join(60)
    assert started and not any(thread.is_alive() for thread in started)


def test_reading_goes_on_after_python_has_closed_its_pools(folder, monkeypatch):
    """That happens when the main thread ends, while others may still train."""
    (source := Ids(folder, 2))()
    monkeypatch.setattr("concurrent.futures.thread._shutdown", True)
    assert steps(source, 4) == [[ALL[at : at + 2]] for at in (2, 4, 6, 8)]


def train(folder, base, accumulation, **layout):
    """Train on two calls of one reader. Return the ids, and the weight after each step."""
    model = nn.Linear(2, 1, bias=False)
    nn.init.ones_(model.weight)
    if layout:
        model.to_global(layout["placement"], B)

    class Train(base):
        def build(self):
            first, second = self.reader(), self.reader()
            x = nn.OFRecordRawDecoder("x", (2,), flow.float32)(first)
            self.model(x).square().mean().backward()
            return ids(first), ids(second)

    graph = Train()
    graph.model, graph.reader = model, nn.OFRecordReader(folder, 3, len(PARTS), **layout)
    graph.add_optimizer(flow.optim.SGD(model.parameters(), lr=0.01))
    graph.config.set_gradient_accumulation_steps(accumulation)
    return [(*steps(graph, 1)[0], model.weight.tolist()) for _ in range(3)]


def assert_trained_on(found, batch, accumulation):
    weight = torch.ones(1, 2, requires_grad=True)
    for step, (first, second, after) in enumerate(found):
        numbers = range(2 * accumulation * step, 2 * accumulation * (step + 1))
        assert first == [n for number in numbers[::2] for n in batch(number)]
        assert second == [n for number in numbers[1::2] for n in batch(number)]
        x = torch.tensor([[n / 8, 1.0] for n in first])
        weight = weight - 0.01 * torch.autograd.grad((x @ weight.T).square().mean(), weight)[0]
        torch.testing.assert_close(torch.tensor(after), weight.detach())


@pytest.mark.parametrize(("base", "accumulation"), [(Graph, 1), (Graph, 2), (nn.Graph, 2)])
def test_each_call_and_micro_batch_takes_another_batch(folder, base, accumulation):
    found = train(folder, base, accumulation)
    assert_trained_on(found, lambda number: cycled(ALL, 3 * number, 3), accumulation)


def test_a_graph_keeps_its_place_through_new_plans_and_returns_buffers(folder, tmp_path):
    class Scaled(Graph):
        def build(self, x):
            records = self.reader()
            return ids(records) * x.sum(), nn.OFRecordImageDecoder("image", "RGB")(records[1:])

    graph = Scaled()
    graph.reader = reader = nn.OFRecordReader(folder, 2, len(PARTS))
    for step, size in enumerate([1, 2, 1]):
        assert ids(reader()).tolist() == ALL[2 * step : 2 * step + 2]
        found, images = graph(flow.ones(size))
        assert found.tolist() == [size * n for n in ALL[2 * step : 2 * step + 2]]
        np.testing.assert_array_equal(images.numpy(), [pixels(ALL[2 * step + 1])])
    graph = graph_of(Augmented(folder))
    graph()
    with pytest.raises(SavedModelError, match="reads its own data"):
        flow.save(graph, tmp_path / "model")


def on_three(folder, saved):
    everyone, rank = flow.placement.all("cpu"), flow.env.get_rank()
    shards = [[0, 1, 2, 10, 11], [20], [30, 31, 32, 33]]
    assert ids(nn.OFRecordReader(folder, 2, 4)()).tolist() == cycled(shards[rank], 0, 2)
    with pytest.raises(ArgumentError, match="3 devices need a part file each"):
        nn.OFRecordReader(folder, 2, 2)
    two = flow.placement("cpu", [2, 0])
    for base in (Graph, nn.Graph):
        found = train(folder, base, 2, placement=two, sbp=S)
        assert_trained_on(
            found, lambda n: cycled(shards[0], 2 * n, 2) + cycled([20, *shards[2]], n, 1), 2
        )
    replicas = [each.to_local().tolist() for each in Augmented(folder, placement=everyone, sbp=B)()]
    graph, resumed = (graph_of(Augmented(folder, 5, placement=everyone, sbp=S)) for _ in "ab")
    steps(graph, 2)
    flow.save(graph.state_dict(), saved)
    flow.load(saved, into=resumed)
    following = steps(graph, 2)
    assert steps(resumed, 2) == following
    return replicas, following


def resumed_on_other_ranks(folder, saved):
    layout = (
        {"placement": flow.placement.all("cpu"), "sbp": S} if flow.env.get_world_size() > 1 else {}
    )
    flow.load(saved, into=(graph := graph_of(Augmented(folder, 5, **layout))))
    return steps(graph, 2)


def test_ranks_read_their_own_parts_and_other_ranks_resume_them(
    folder, tmp_path, two_ranks, three_ranks
):
    first, *others = three_ranks(on_three, folder, saved := tmp_path / "saved")
    assert others == [first] * 2
    assert resumed_on_other_ranks(folder, saved) == first[1]
    assert two_ranks(resumed_on_other_ranks, folder, saved) == [first[1]] * 2


def in_a_pipeline(folder, base):
    first, last = (flow.placement("cpu", [rank]) for rank in range(2))
    stages = [nn.Linear(2, 2, bias=False), nn.Linear(2, 1, bias=False)]
    for stage, placement in zip(stages, (first, last), strict=True):
        nn.init.constant_(stage.weight, 0.5)
        stage.to_global(placement, B)

    class Train(base):
        def build(self):
            records = self.reader()
            x = self.first(nn.OFRecordRawDecoder("x", (2,), flow.float32)(records))
            y = nn.OFRecordRawDecoder("id", (1,), flow.float32)(records).to_global(last, S)
            (self.last(x.to_global(last, S)) - y).square().mean().backward()
            return y

    graph = Train()
    graph.first, graph.last = stages
    graph.reader = nn.OFRecordReader(folder, 3, len(PARTS), placement=first, sbp=S)
    graph.first.config.set_stage(0, first)
    graph.last.config.set_stage(1, last)
    graph.add_optimizer(flow.optim.SGD([stage.weight for stage in stages], lr=0.01))
    graph.config.set_gradient_accumulation_steps(3)
    weights = [torch.full(stage.weight.shape, 0.5, requires_grad=True) for stage in stages]
    for step in range(2):
        y = torch.tensor(cycled(ALL, 9 * step, 9)).float()[:, None]
        assert graph().tolist() == y.tolist()
        x = torch.cat([y / 8, torch.ones_like(y)], 1)
        loss = (x @ weights[0].T @ weights[1].T - y).square().mean()
        pairs = zip(weights, torch.autograd.grad(loss, weights), strict=True)
        weights = [weight - 0.01 * grad for weight, grad in pairs]
    for stage, weight in zip(stages, weights, strict=True):
        np.testing.assert_allclose(stage.weight.numpy(), weight.detach(), rtol=1e-5)


@pytest.mark.parametrize("base", [Graph, nn.Graph])
def test_a_pipeline_reads_on_its_first_stage(folder, two_ranks, base):
    two_ranks(in_a_pipeline, folder, base)


def in_functions(folder, snapshot):
    def defined(size=4):
        flow.clear_default_session()
        flow.config.cpu_device_num(2)
        config = flow.FunctionConfig()
        config.default_placement_scope(flow.scope.placement("cpu", "0:0-1"))
        config.train.num_gradient_accumulation_steps(2)

        @flow.global_function("train", config)
        def job() -> flow.typing.Bundle[flow.typing.Numpy]:
            records = flow.data.ofrecord_reader(folder, size, len(PARTS))
            crops = flow.data.OFRecordImageDecoderRandomCrop(records, "image")
            images = flow.image.Resize(crops, resize_x=5, resize_y=4)
            x = flow.image.CropMirrorNormalize(images, flow.random.CoinFlip(size), "BGR", "NHWC")
            weight = flow.get_variable("w", (1,), initializer=flow.ones_initializer())
            schedule = flow.optimizer.PiecewiseConstantScheduler([], [1e-3])
            flow.optimizer.SGD(schedule, momentum=0).minimize(flow.math.reduce_mean(x * weight))
            return [flow.data.OFRecordRawDecoder(records, "id", (), flow.int32), x]

        return lambda: job()

    try:
        job = defined()
        (first, images), _ = job(), flow.checkpoint.save(snapshot)
        assert sorted(first) == [0, 1, 2, 10, 20, 30, 31, 32] and images.shape == (8, 4, 5, 3)
        expected, job = steps(job, 2), defined()
        flow.load_variables(flow.checkpoint.get(snapshot), ignore_mismatch=False)
        assert steps(job, 2) == expected
        job = defined(2)
        with pytest.raises(UnsuitableCheckpointError, match="batches of 4"):
            flow.load_variables(flow.checkpoint.get(snapshot), ignore_mismatch=False)
        with pytest.warns(UserWarning, match="batches of 4"):
            flow.load_variables(flow.checkpoint.get(snapshot))
        assert sorted(job()[0]) == [0, 1, 20, 30]
    finally:
        flow.clear_default_session()


@pytest.mark.filterwarnings("ignore:one process does the work")
def test_a_function_splits_the_parts_and_resumes_from_a_snapshot(folder, tmp_path, two_ranks):
    in_functions(folder, tmp_path / "one")
    two_ranks(in_functions, folder, tmp_path / "two")
