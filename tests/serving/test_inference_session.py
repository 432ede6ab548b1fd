import asyncio
from concurrent.futures import ThreadPoolExecutor

import fused_tier
import numpy as np
import pytest
import torch
from serving_helpers import answers, launched, message_of, saved, small_net
from torch.testing import assert_close

import braidflow as flow
from braidflow._checkpoint.snapshots import write_snapshot
from braidflow._oneflow.job_calls import current_job_name
from braidflow._oneflow.scopes import runtime_mode
from braidflow._tools.serving import model as _model
from braidflow.errors import (
    CheckpointError,
    InferenceInputError,
    SavedModelError,
    SessionError,
)
from braidflow.serving import InferenceSession, SessionOption

Status = InferenceSession.SessionStatus


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return saved(small_net(), tmp_path_factory.mktemp("net"), torch.ones(5, 4))


def test_each_call_needs_its_status(path):
    session = InferenceSession()
    assert session.status_ is Status.OPEN
    for call in (session.list_jobs, session.list_inputs, lambda: session.run("net")):
        with pytest.raises(SessionError, match="is OPEN, and this call needs RUNNING"):
            call()
    with pytest.raises(ValueError, match="no checkpoint"):
        session.launch()
    with pytest.raises(ValueError, match="inside `with session"):
        session.compile([])
    session.load_saved_model(path)
    session.launch()
    session._check_status(Status.RUNNING)
    for call in (session.launch, lambda: session.load_saved_model(path)):
        with pytest.raises(ValueError, match="is RUNNING, and this call needs OPEN"):
            call()
    session.close()
    session.close()
    with pytest.raises(ValueError, match="is CLOSED"):
        session.input_info("input", "net")
    with pytest.raises(NotImplementedError, match="tpu"):
        InferenceSession(SessionOption(device_tag="tpu"))


def test_a_job_is_opened_and_compiled_by_hand_for_a_batch_size(path, capsys):
    graph = message_of(path / "1").graphs["net"]
    session = InferenceSession(SessionOption("cpu", is_mirrored_view=True))
    session.set_checkpoint_path(path / "1" / "variables")
    with session.open("mine", graph.signatures["default"], batch_size=7) as opened:
        assert opened is session and session.cur_job_name_ == current_job_name() == "mine"
        assert runtime_mode.current_mode() == "GLOBAL_MODE" and flow.current_scope().is_mirrored
        session.compile(graph.op_list)
        assert session.input_info("input") == {"shape": (7, 4), "dtype": flow.float32}
    assert session.cur_job_name_ is None and runtime_mode.current_mode() == "NORMAL_MODE"
    conf = session._get_job_conf("mine")
    assert conf is session._get_job_conf("mine") and conf.has_predict_conf()
    assert conf.signature().inputs()["input"].blob_conf().shape().dim() == [7, 4]
    with pytest.raises(ValueError, match="needs a job_name"):
        session.output_info("output")
    assert session.output_info("output", "mine") == session.output_info("output")
    assert session.output_info("output")["shape"] == (7, 3)
    session.launch()
    session.print_job_set()
    assert "float32[7,6]" in capsys.readouterr().out
    assert_close(answers(session, x := torch.randn(7, 4)), [small_net()(x)])
    with pytest.raises(InferenceInputError, match="batch size of 7"):
        answers(session, x[:3])


def test_bad_inputs_are_told_what_is_expected(path):
    session, good = launched(path), np.ones((2, 4), np.float32)
    for inputs, fault in [
        ({}, r"takes the inputs \['input'\], not \[\]"),
        ({"input": good, "other": good}, "takes the inputs"),
        ({"input": good.tolist()}, "must be an ndarray, not list"),
        ({"input": good[:, :3]}, r"must be float32\[batch, 4\], not float32\[2, 3\]"),
        ({"input": good.astype(float)}, "not float64"),
        ({"input": np.ones((), np.float32)}, r"not float32\[\]"),
        ({"input": good[:0]}, "1 to 1024, not 0"),
    ]:
        with pytest.raises(InferenceInputError, match=fault):
            session.run("net", **inputs)
    with pytest.raises(ValueError, match=r"has the jobs \['net'\]"):
        session.run("other")
    awkward = np.broadcast_to(good[0, ::-1], (2, 4))
    assert np.array_equal(session.run("net", input=awkward), session.run("net", input=good))


def test_versions_are_chosen_by_number_and_missing_things_are_named(tmp_path):
    saved(lambda x: x + 9, tmp_path, torch.ones(2), version=9)
    saved(lambda x: x + 10, tmp_path, torch.ones(2))
    assert answers(launched(tmp_path), torch.zeros(1))[0] == 10
    assert answers(launched(tmp_path, model_version=9), torch.zeros(1))[0] == 9
    for options, fault in [
        ({"model_version": 3}, r"versions \[9, 10\], not 3"),
        ({"graph_name": "g"}, "no graph 'g'"),
        ({"signature_name": "s"}, "no signature 's'"),
        ({"saved_model_meta_file_basename": "m"}, r"neither m\.pb"),
    ]:
        with pytest.raises(ValueError, match=fault):
            launched(tmp_path, **options)
    with pytest.raises(ValueError, match="not a directory"):
        launched(tmp_path / "absent")


def test_a_snapshot_replaces_the_variables(path, tmp_path):
    model = small_net().requires_grad_(False)
    model[0].weight.mul_(3)
    state = {f"model.{name}": value for name, value in model.state_dict().items()}

    def session_with(name, tensors):
        write_snapshot(tmp_path / name, tensors)
        (tmp_path / name / "model.0.weight" / "meta").unlink()  # As in the oldest snapshots.
        session = InferenceSession()
        session.load_saved_model(path)
        session.set_checkpoint_path(tmp_path / name)
        session.launch()
        return session

    assert_close(answers(session_with("good", state), x := torch.randn(3, 4)), [model(x)])
    with pytest.raises(SavedModelError, match=r"model.0.bias must be float32\[6\], not"):
        session_with("shape", state | {"model.0.bias": torch.ones(5)})
    with pytest.raises(CheckpointError, match=r"model\.0\.weight"):
        session_with("size", state | {"model.0.weight": torch.ones(5)})
    with pytest.raises(SavedModelError, match="has no tensor"):
        session_with("few", {"model.0.weight": model[0].weight})


def test_threads_share_sessions_with_a_bounded_cache_of_plans(path, monkeypatch):
    monkeypatch.setattr(_model, "KEPT_PLANS", 3)
    model, batches = small_net(), [torch.randn(1 + n % 9, 4) for n in range(90)]
    with ThreadPoolExecutor(6) as pool:
        sessions = list(pool.map(launched, [path] * 3))
        found = list(pool.map(answers, sessions * 30, batches[:45] + batches[:44:-1]))
    assert_close(found, [[model(x)] for x in batches[:45] + batches[:44:-1]])
    assert sessions[0]._models["net"]._plans.cache_info().currsize == 3
    sessions[0].close()
    assert_close(answers(sessions[1], batches[0]), found[0])


def test_a_fused_session_serves_several_threads(path):
    model, batches = small_net(), [torch.randn(1 + n % 3, 4) for n in range(12)]
    with fused_tier.interpreted_kernels(), ThreadPoolExecutor(3) as pool:
        session = InferenceSession(SessionOption("cpu", kernel_fusion=True))
        session.load_saved_model(path)
        session.launch()
        found = list(pool.map(answers, [session] * 12, batches))
    assert_close(found, [[model(x)] for x in batches])
    assert "fused" in session._models["net"]._plans((2,))._step.program.source


def test_asynchronous_calls_are_waited_for(path):
    batches = [torch.randn(n, 4) for n in (1, 2, 3)]

    async def main(session):
        tasks = [asyncio.create_task(session.async_run("net", input=x.numpy())) for x in batches]
        await session.wait_for_all_jobs_finished()
        assert session._running == 0
        with pytest.raises(InferenceInputError):
            await session.async_run("net")
        return await asyncio.gather(*tasks)

    with launched(path) as session:
        for (y,), x in zip(asyncio.run(main(session)), batches, strict=True):
            assert_close(torch.from_numpy(y), small_net()(x))
    assert session.status_ is Status.CLOSED
