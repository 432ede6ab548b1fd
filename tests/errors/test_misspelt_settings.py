"""A setting that would set nothing raises."""

import pytest
import torch

import braidflow as flow
from braidflow._base import rank_variables
from braidflow.errors import LayoutError
from braidflow.parallel import Mesh


def schedule():
    return flow.optimizer.CosineScheduler(0.1, steps=3)


@pytest.mark.parametrize(
    ("make", "name", "advice"),
    [
        (lambda: flow.config, "gpu_device_num", r"call gpu_device_num\("),
        (lambda: flow.config, "enable_debug_mode", r"call enable_debug_mode\("),
        (lambda: flow.boxing, "enable_fusion", r"call enable_fusion\("),
        (lambda: flow.boxing.nccl, "stream_num", r"call set_stream_num\("),
        (lambda: flow.backends.cudnn, "benchmrak", "no switch 'benchmrak'"),
        (lambda: flow.FunctionConfig(), "default_data_typ", r"call default_data_type\("),
        (lambda: flow.FunctionConfig(), "default_data_type", r"call default_data_type\("),
        (lambda: flow.FunctionConfig().train, "num_gradient_accumulation_steps", "call num_"),
        (lambda: flow.serving.SessionOption(), "device_tags", "nearest name is 'device_tag'"),
        (lambda: flow.saved_model.ModelBuilder("model"), "version", r"call Version\("),
        (lambda: flow.optimizer.SGD(schedule()), "momentum", "no such setting"),
        (schedule, "warmup", "no such setting"),
        (lambda: Mesh("cpu", data=1), "data", "no such setting"),
    ],
)
def test_an_assignment_that_sets_nothing_raises(make, name, advice):
    settings = make()
    with pytest.raises(AttributeError, match=advice):
        setattr(settings, name, 2)


def test_subclasses_keep_attributes_of_their_own():
    class Named(flow.FunctionConfig):
        pass

    (config := Named()).name = "mine"
    assert config.name == "mine"


def test_config_knows_oneflows_setters_and_no_others():
    assert flow.config.collective_boxing.nccl_fusion_threshold_mb(16) is None
    with pytest.raises(AttributeError, match="nearest name is 'gpu_device_num'"):
        flow.config.gpu_devices_num(2)
    assert not hasattr(flow.config, "enable_amp")


@pytest.mark.parametrize(
    ("name", "value", "complaint"),
    [
        ("BRAIDFLOW_SHARED_MEMORY", "false", "is 0 or 1, not 'false'"),
        ("BRAIDFLOW_KEEP_MEMORY", "off", "is 0 or 1, not 'off'"),
        ("BRAIDFLOW_MATMUL", "mkl", "onednn or openblas, not 'mkl'"),
        ("BRAIDFLOW_TIMOUT", "5", "rename it to BRAIDFLOW_TIMEOUT"),
        ("BRAIDFLOW_SHARED_MEM", "0", "rename it to BRAIDFLOW_SHARED_MEMORY"),
        ("BRAIDFLOW_CACHE", "kernels", "rename it to BRAIDFLOW_CACHE_DIR"),
        ("braidflow_cluster", "a.json", "rename it to BRAIDFLOW_CLUSTER"),
    ],
)
def test_a_misspelt_variable_is_named(name, value, complaint, monkeypatch):
    for own in "BRAIDFLOW_HOME", "BRAIDFLOW_TEST_TIMEOUT", "BRAIDFLOW_KEEP_MEMORY":
        monkeypatch.setenv(own, "1")
    assert rank_variables.misspelt_variable() is None
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=complaint):
        rank_variables._from_environment.__wrapped__()


def test_the_command_refuses_a_misspelt_variable_in_one_line(shell):
    shell.write("job.py", "print('ran')")
    script = (
        "import os; os.environ['BRAIDFLOW_TIMOUT'] = '5'\n"
        "from braidflow._tools.cli.app import main; main()"
    )
    result = shell.python("-c", script, "run", "job.py")
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.count("\n") == 1 and "BRAIDFLOW_TIMEOUT" in result.stderr


def batches_on_meshes():
    rows = torch.arange(3)
    for mesh in Mesh("cpu", dp=2), Mesh("cpu", tensor=2, dp=-1):
        for call in mesh.batch, mesh.batches:
            with pytest.raises(LayoutError, match="rename 'dp' to 'data', or add data=1"):
                call([rows])
    for mesh in Mesh("cpu", tensor=2), Mesh("cpu", pipeline=2), Mesh("cpu", model=2, data=1):
        for x in mesh.batch(rows), *mesh.batches([rows]):
            assert x.to_local().tolist() == [0, 1, 2]


def test_a_batch_needs_a_data_axis_unless_all_axes_are_known(two_ranks):
    two_ranks(batches_on_meshes)
