"""Plain data parallelism shares out the update, and gathers the new rows under the next forward."""

import copy
import os
import random
import time
from unittest import mock

import pytest
import torch
from devices import device_type, on_every_device
from layouts import CLIP, Settings, Transformer, adamw, token_batches, token_loss, train_both
from rank_pool import RankPool
from torch import nn
from torch.testing import assert_close
from training import B, S, Train, assert_same_state, at_any_size, train_plain, whole

import braidflow as flow
from braidflow._compiler.passes import lookups, shares
from braidflow._compiler.runtime.dead_rows import live, step
from braidflow._tensor.comm import groups
from braidflow._tensor.comm.backends import BackendGroup
from braidflow.parallel import Mesh, lay_out, simulate

any_share = mock.patch.object(shares, "SMALLEST_SHARE_BYTES", 1)


def without_shared_memory():
    os.environ["BRAIDFLOW_SHARED_MEMORY"] = "0"


@pytest.fixture(scope="module")
def on_gloo():
    pools = {size: RankPool(size) for size in (2, 3)}

    def run(size, function, *args):
        pools[size](without_shared_memory)
        return pools[size](function, *args)

    yield run
    for pool in pools.values():
        pool.close()


def shared(graph):
    return [feed.name for feed in graph._compiled_job.feeds if feed.share]


@any_share
def in_a_layout(settings, rows=13):
    """Returns this rank's bits of a shared weight."""
    with (
        at_any_size(),
        mock.patch.object(step, "FEWEST_MULTIPLICATIONS", 0),
        mock.patch.object(live, "_ROW_STEP", 2),
    ):
        torch.manual_seed(0)
        batches = None if settings.clip else token_batches(rows)
        graph = train_both(settings, batches=batches)
    assert "model.layers.0.out.weight" in shared(graph)
    return graph.model.to(nn.Module).layers[0].out.weight.to_local().tolist()


@on_every_device
@pytest.mark.parametrize(
    ("settings", "replica"),
    [
        (Settings(data=4, clip=CLIP, recompute=True), 3),
        (Settings(data=4, amp=torch.float16, scale=True, accumulate=2), 3),
        (Settings(data=2, tensor=2, sequence=True), 2),
        (Settings(data=2, pipeline=2, accumulate=3), 1),
    ],
    ids=["clipping", "mixed precision", "tensor", "pipeline"],
)
def test_replicas_stay_equal_in_every_layout(four_ranks, settings, replica):
    weights = four_ranks(in_a_layout, settings)
    assert weights[0] == weights[replica] != []


@pytest.mark.parametrize("seed", range(4))
def test_random_settings_on_gloo(on_gloo, seed):
    pick, size = random.Random(seed).choice, 2 + seed % 2
    settings = Settings(data=size, accumulate=1 + seed // 2, recompute=pick([False, True]))
    first, *others = on_gloo(size, in_a_layout, settings, pick([2, 7, 13]))
    assert others == [first] * (size - 1)


class Run:
    """A graph and plain PyTorch, which take the same steps."""

    def __init__(self, make=lambda params: torch.optim.AdamW(params, lr=0.01, eps=1e-3)):
        torch.manual_seed(0)
        self.model, self.mesh = Transformer(1), Mesh(device_type(), data=-1)
        self.model.embed = nn.Embedding(12, 12)
        self.model.head.weight = self.model.embed.weight
        self.reference, self.batches = copy.deepcopy(self.model), iter(token_batches(7, 12))
        lay_out(self.model, self.mesh)
        self.optimizer, self.plain = (
            make(self.model.parameters()),
            make(self.reference.parameters()),
        )
        self.graph = Train(self.model, self.optimizer, token_loss)
        self.weight, self.expected = (m.layers[0].qkv.weight for m in (self.model, self.reference))

    def step(self, eagerly=False):
        batch = next(self.batches)
        (expected,) = train_plain(self.reference, self.plain, token_loss, [batch])
        batch = [*map(self.mesh.batch, batch)]
        if eagerly:
            (loss,) = train_plain(self.model, self.optimizer, token_loss, [batch])
        else:
            loss = self.graph(*batch)
        assert_close(whole(loss), expected, rtol=0, atol=1e-4)

    def check(self):
        assert_same_state(self.model, self.reference, rtol=0, atol=1e-4)


def late_gathers():
    """Have a gather's rows arrive only when it is awaited, so that any missing wait shows."""
    gather = BackendGroup.all_gather

    def start(group, rows, own):
        wait = gather(group, aside := torch.empty_like(rows), own.clone())
        return lambda: (wait(), rows.copy_(aside))

    return mock.patch.object(BackendGroup, "all_gather", start)


READERS = {
    "local piece": lambda weight: weight.to_local().detach(),
    "array": lambda weight: torch.from_numpy(weight.detach().to_local().numpy()),
    "global view": lambda weight: weight.detach(),
    "data": lambda weight: weight.data,
    "same layout": lambda weight: weight.to_global(sbp=B),
    "transposed twice": lambda weight: weight.t().t(),
}


@any_share
def read_while_arriving():
    with late_gathers():
        run = Run()
        for reader in READERS.values():
            run.step()
            assert run.weight._arrival is not None
            kept = reader(run.weight)
            assert_close(whole(kept), run.expected, rtol=0, atol=1e-4)
            run.step()  # It sees that the weight's memory has another user.
            assert_close(whole(kept), run.expected, rtol=0, atol=1e-4)
            del kept
        run.check()


def test_a_parameter_is_never_read_before_its_rows_have_arrived(on_gloo):
    on_gloo(2, read_while_arriving)


@any_share
def write_while_arriving():
    with late_gathers(), mock.patch.object(lookups, "_is_worth_it", return_value=True):
        run = Run()
        for write in (
            lambda weight: weight.mul_(0.5),
            lambda weight: weight.copy_(torch.ones_like(weight) / 9),
            lambda weight: setattr(weight, "data", torch.full_like(weight, 0.1).tril()),
        ):
            run.step()
            run.step()
            with torch.no_grad():
                write(run.weight), write(run.expected)
        run.step()
        assert "model.embed.weight" in shared(run.graph)
        assert_same_state(copy.deepcopy(run.model), run.reference, rtol=0, atol=1e-4)


def test_a_write_is_not_undone_by_rows_that_arrive_later(on_gloo):
    on_gloo(3, write_while_arriving)


@any_share
def read_alone(sign):
    """The other ranks make no call, until the first one has read."""
    run = Run()
    run.step()
    if flow.env.get_rank() == 0:
        assert_close(whole(run.weight.to_local()), run.expected, rtol=0, atol=1e-4)
        sign.touch()
    started = time.monotonic()
    while not sign.exists():
        assert time.monotonic() < started + 30
        time.sleep(0.01)
    groups.gather_values(None)


def test_one_rank_can_read_by_itself(on_gloo, two_ranks, tmp_path):
    on_gloo(3, read_alone, tmp_path / "on gloo")
    two_ranks(read_alone, tmp_path / "in shared memory")


OPTIMIZERS = {
    "torch": lambda params: torch.optim.AdamW(params, lr=0.01, eps=1e-3),
    "torch, fused": lambda params: torch.optim.Adam(params, lr=0.01, eps=1e-3, fused=True),
    "flow": lambda params: flow.optim.SGD(params, lr=0.05, momentum=0.9),
}


@any_share
def with_eager_steps(name):
    run = Run(OPTIMIZERS[name])
    for eagerly in (True, False, False, True, False):
        run.step(eagerly)
    slots = [slot for slot in run.optimizer.state[run.weight].values() if slot.ndim]
    assert slots and all(slot.sbp == (S(0),) for slot in slots) and run.weight.sbp == (B,)
    run.check()


@on_every_device
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_optimizer_still_steps_eagerly_between_calls(three_ranks, name):
    three_ranks(with_eager_steps, name)


@any_share
def resume(folder):
    first, second = Run(), Run()
    first.step()
    flow.save(first.graph.state_dict(), f"{folder}/saved")
    second.graph.load_state_dict(flow.load(f"{folder}/saved"))
    second.reference, second.plain, second.batches = first.reference, first.plain, first.batches
    second.step()
    second.check()


def test_a_run_resumes_from_shared_slots(on_gloo, tmp_path):
    on_gloo(2, resume, str(tmp_path))


@any_share
def return_a_gradient():
    def train(tokens, labels):
        optimizer.zero_grad()
        token_loss(model, tokens, labels).backward()
        optimizer.step()
        return model.layers[0].qkv.weight.grad * 1

    mesh = Mesh(device_type(), data=2)
    model = lay_out(Transformer(1), mesh)
    optimizer, (batch,) = adamw(model), token_batches(steps=1)
    return flow.nn.Graph.trace(train)(*map(mesh.batch, batch)).sbp == (B,)


def test_a_returned_gradient_stays_whole(two_ranks):
    assert two_ranks(return_a_gradient) == [True, True]


def test_two_thirds_are_shared_and_explain_counts_their_gathers_and_slots():
    with simulate(4):
        mesh = Mesh("cpu", data=4)
        layers = (nn.Linear(512, 512, bias=False) for _ in range(6))
        model = lay_out(nn.Sequential(nn.Embedding(4096, 512), *layers), mesh)
        graph = Train(model, adamw(model), lambda model, x: model(x).sum())
        report = graph.explain(mesh.batch(torch.zeros(8, dtype=torch.int64))).data
    gathered = {
        name: sent["bytes"]
        for name, module in report["modules"].items()
        for sent in module["collectives"]
        if "updates a share" in sent["cause"]
    }
    assert gathered == {f"model.{layer}": 3 << 18 for layer in (1, 2, 3, 4)}
    assert report["stages"][0]["peak_by_kind"]["optimizer"] == 2 * (8 + 4 // 4 + 2 << 20)


LEAVING = """
import os, torch, braidflow as flow
torch.manual_seed(0)
mesh = flow.parallel.Mesh("cpu", data=2)
model = flow.parallel.lay_out(torch.nn.Linear(2048, 4096), mesh)
optimizer = flow.optim.SGD(model.parameters(), lr=1)
before = model.weight.to_local().clone()

class Train(flow.nn.Graph):
    def __init__(self):
        super().__init__()
        self.model = model
        self.add_optimizer(optimizer)

    def build(self, x):
        self.model(x).sum().backward()

train = Train()
train(mesh.batch(torch.ones(3, 2048)))
if flow.env.get_rank() == 0:
    if os.fork() == 0:
        os._exit(int(not torch.equal(model.weight.to_local(), before - 3)))
    print("child", os.wait()[1])
    print("whole", torch.equal(model.weight.to_local(), before - 3))
"""


def test_rows_arrive_before_a_rank_forks_or_exits(shell):
    shell.write("leave.py", LEAVING)
    shell.environment["BRAIDFLOW_SHARED_MEMORY"] = "0"
    result = shell.run("--ranks", 2, "--timeout", 20, "leave.py")
    assert result.returncode == 0, result.stderr
    assert "child 0" in result.stdout and "whole True" in result.stdout
