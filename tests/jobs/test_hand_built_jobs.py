import copy
import threading
import weakref

import fused_tier
import pytest
import torch
from torch.testing import assert_close
from training import B, S, assert_same_state, everyone, sgd, spread, train_plain, whole

import braidflow as flow
from braidflow._base.context import this_thread
from braidflow.errors import GraphSetupError, JobError, LayoutError


def test_inference_gives_eager_numbers(name, device):
    x, w, free = (torch.randn(*shape, device=device) for shape in [(4, 3), (3, 2), (2,)])
    with flow.job.build(name) as job:
        assert w.shape == (3, 2)
        weight = job.variable("w", w)
        y = job.input("x", x) @ weight + free
        job.output("before", y)
        job.output("after", y.relu_())
    for batch in (x, torch.randn(3, 4, device=device).t()):
        expected = batch @ w + free
        assert_close(job(x=batch), {"before": expected, "after": expected.relu()})
        w.mul_(2)
    assert "mm(" in str(job) and job.tensors["w"] is w


def _loss(model, x):
    return model(x).square().mean()


def _train(name, device="cpu", is_global=False, config=None, configure=None):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Tanh(), torch.nn.Linear(5, 2))
    reference, batches = copy.deepcopy(model.to(device)), torch.randn(3, 8, 3, device=device)
    expected = train_plain(reference, sgd(reference.parameters()), _loss, batches[:, None])
    if is_global:
        flow.to_global(model, everyone(), B)
        batches = [spread(x, S(0)) for x in batches]
    with flow.job.build(name, train=True, config=config) as job:
        for key, parameter in model.named_parameters():
            job.variable(key, parameter)
        loss = _loss(model, job.input("x", batches[0]))
        loss.backward()
        job.output("loss", loss)
    job.add_optimizer(sgd(model.parameters()))
    if configure is not None:
        configure(job.config)
    assert_close([whole(job(x=x)["loss"]).mean() for x in batches], list(map(whole, expected)))
    assert_same_state(model, reference)
    return None if configure is None else (job, model)


@pytest.mark.parametrize("config", [None, "num_gradient_accumulation_steps: 2"])
def test_training_gives_eager_numbers(name, device, config):
    _train(name, device, config=config)


def _train_under_placement_scopes(name, devices):
    torch.manual_seed(0)
    x, w = torch.randn(4, 3), torch.randn(3, 3, requires_grad=True)
    fed, weight = spread(x, S(0)), flow.nn.Parameter(spread(w, B))
    with flow.job.build(name, train=True) as job:
        y, variable = job.input("x", fed).sin(), job.variable("w", weight)
        for device in devices:
            with flow.scope.placement("cpu", device):
                y = (y @ variable).tanh()
        y.sum().backward()
        job.output("y", y)
    job.add_optimizer(torch.optim.SGD([weight], lr=1))
    result, expected = job(x=fed)["y"], x.sin()
    for _ in devices:
        expected = (expected @ w).tanh()
    expected.sum().backward()
    assert result.placement == flow.placement("cpu", [1])
    assert_close(whole(result.to_global(everyone(), B)), expected)
    assert_close(whole(weight.to_global(everyone(), B)), w - w.grad)


def test_global_jobs(name, two_ranks):
    two_ranks(_train, name, "cpu", True)
    two_ranks(_train, name + "a", "cpu", True, "num_gradient_accumulation_steps: 2")


def _shard_rows_under_zero(name):
    _, model = _train(
        name, is_global=True, configure=lambda c: c.enable_zero(stage=3, shard_min_size=1)
    )
    return model[0].weight.sbp == (S(0),), len(model[0].weight.to_local())


def test_zero_splits_the_variables_of_a_job(name, two_ranks):
    assert two_ranks(_shard_rows_under_zero, name) == [(True, 3), (True, 2)]


def test_a_job_can_be_fused(name):
    with fused_tier.interpreted_kernels():
        job, _ = _train(name, configure=lambda config: config.enable_kernel_fusion())
    assert "fused" in job._executable.program.source
    with pytest.raises(GraphSetupError, match="must come before"):
        job.config.enable_zero()


@pytest.mark.parametrize(
    "configure", [lambda c: c.enable_amp(), lambda c: c.set_gradient_accumulation_steps(2)]
)
def test_settings_that_act_while_recording_are_refused_after_it(name, configure):
    with pytest.raises(JobError, match=r"set them in the message given to build\(config="):
        _train(name, configure=configure)


@pytest.mark.parametrize("devices", [["0:1"], ["0:0", "0:1"]])
def test_placement_scopes_pin_ops(name, two_ranks, devices):
    two_ranks(_train_under_placement_scopes, name, devices)


def test_a_placement_scope_needs_its_ranks(name):
    x = spread(torch.ones(2), B)
    with flow.job.build(name), flow.scope.placement("cpu", "0:3"):  # noqa: SIM117
        with pytest.raises(LayoutError, match="names rank 3"):
            x + 1


def test_regularizers_add_to_the_gradient(name):
    w = torch.tensor([2.0, -4.0], requires_grad=True)
    with flow.job.build(name, train=True) as job:
        job.variable("w", w, l1=0.25, l2=0.5).sum().backward()
    job.add_optimizer(torch.optim.SGD([w], lr=1))
    assert job() == {} and w.tolist() == [2 - 2.25, -4 + 1.25]


def test_a_scope_attribute_makes_backward_recompute(name):
    counts, w = [], torch.ones(3, requires_grad=True)
    for flag in (False, True):
        with flow.job.build(f"{name}{flag}", train=True) as job:
            with flow.scope.config(checkpointing=flag), flow.scope.namespace("block"):
                y = job.variable("w", w).exp().sin()
            job.output("y", y)
            y.sum().backward()
        job.add_optimizer(sgd([w]))
        job()
        counts.append(str(job._executable.job).count("exp("))
    assert counts == [1, 2] and "# block forward" in str(job)


def test_mixed_precision_comes_from_the_config(name):
    x = torch.randn(2, 2)
    config = "enable_auto_mixed_precision: true mixed_precision_data_type: kBFloat16"
    with flow.job.build(name, config=config) as job:
        job.output("y", job.input("x", x) @ x)
    assert_close(job(x=x)["y"], x.bfloat16() @ x.bfloat16())
    assert not torch.is_autocast_enabled("cpu")


def test_ops_run_at_once_while_lazy_mode_is_off(name):
    with flow.job.build(name) as job:
        lazy = flow.ones(2)
        with this_thread.using(lazy_mode=False):
            drawn = torch.rand(2)
            assert (flow.ones(2) + 1).tolist() == [2, 2]
            with pytest.raises(JobError, match="lazy mode is off"):
                lazy + 1
        job.output("y", job.variable("w", drawn) + lazy + 0 * torch.rand(2))
    assert not torch.equal(torch.rand(2), drawn)
    assert_close(job()["y"], drawn + 1)


def test_bad_input_leaves_the_session_usable(name):
    x, w = torch.ones(2), torch.ones(2, requires_grad=True)
    with pytest.raises(ZeroDivisionError), flow.job.build(name) as broken:
        _ = 1 / 0
    with flow.job.build(name) as job:
        lazy, weight = job.input("x", x), job.variable("w", w)
        for match, mistake in {
            "while .* is being built": lambda: flow.job.build("second").__enter__(),
            "already has an op called 'x'": lambda: job.output("x", lazy),
            "needs real values": lambda: job.variable("v", torch.ones(2)),
            "in the job already": lambda: job.variable("v", w),
            "needs a train job": lambda: weight.sum().backward(),
            "still open": lambda: job(x=x),
        }.items():
            with pytest.raises(JobError, match=match):
                mistake()
        job.output("y", lazy + weight)
    for match, mistake in {
        "already has a job": lambda: flow.job.build(name).__enter__(),
        "after that job was built": lambda: lazy + 1,
        "not open": lambda: job.input("z", x),
        "before it was whole": broken,
        "takes the inputs": job,
        r"must be float32\[2\]": lambda: job(x=torch.ones(3)),
    }.items():
        with pytest.raises(JobError, match=match):
            mistake()
    assert job(x=x)["y"].tolist() == [2, 2]
    w.data = w.data.double()
    with pytest.raises(JobError, match="changed form"):
        job(x=x)


def test_modes_and_scopes_belong_to_their_thread(name):
    seen, bottom = [], flow.current_scope()

    def look():
        seen.extend([this_thread.lazy_mode, flow.current_scope(), flow.ones(1).is_lazy])

    with flow.job.build(name):
        thread = threading.Thread(target=look)
        thread.start()
        thread.join()
    assert seen == [False, bottom, False]


def test_only_the_public_names_show():
    assert dir(flow.job) == ["Job", "build", "current", "load"]


def test_a_lazy_tensor_does_not_keep_its_job_alive(name):
    x = torch.ones(2)
    with flow.job.build(name) as job:
        job.output("y", y := job.input("x", x) + 1)
    alive = weakref.ref(job)
    del job
    assert alive() is None and y.is_lazy
