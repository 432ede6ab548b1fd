"""A script for `braidflow run`, which uses OneFlow's inner names as its programs do."""

import sys

import numpy as np
import pytest

import oneflow

assert not [name for name in sys.modules if ".global_function" in name]

import oneflow.compatible.single_client.typing as tp  # noqa: E402
import oneflow.typing  # noqa: E402
from oneflow.compatible import single_client as flow  # noqa: E402
from oneflow.core.job import initializer_conf_pb2, regularizer_conf_pb2  # noqa: E402
from oneflow.python.ops.get_variable import GenerateVariableOpConf  # noqa: E402

F, inner = oneflow.framework, oneflow._oneflow_internal
session = F.session_context.GetDefaultSession()
assert tp is oneflow.typing and flow.global_function is oneflow.global_function
assert oneflow.ops.get_variable.GenerateVariableOpConf is GenerateVariableOpConf

flow.config.gpu_device_num(0)
flow.config.cpu_device_num(3)
assert F.placement_util.GetDefaultMachineDeviceIds(session.resource) == ("cpu", ["0:0-2"])
placement = flow.scope.placement("cpu", "0:0-1", (1, 2))
assert type(placement) is F.placement_context.EmptyPlacementScope
assert (placement.device_tag, placement.machine_device_ids) == ("cpu", ["0:0-1"])

ones, l2 = flow.ones_initializer(), flow.regularizers.l2(0.5)
assert isinstance(ones, initializer_conf_pb2.InitializerConf)
assert isinstance(l2, regularizer_conf_pb2.RegularizerConf)
assert flow.regularizers.l1(0.5).l1_l2_conf.l1 == 0.5
assert isinstance(inner.distribute.broadcast(), inner.distribute.BroadcastDistribute)
split = flow.distribute.split(1)
assert isinstance(split, inner.distribute.SplitDistribute)
conf = GenerateVariableOpConf("w", (2, 3), flow.int32, ones, l2, False, distribute=split)
name, conf = conf.name, conf.variable_conf
assert (name, conf.out, conf.shape.dim) == ("w", "out", [2, 3])
assert (conf.data_type, conf.initializer, conf.regularizer) == (5, ones, l2)
assert (conf.trainable, conf.split_axis.value, conf.HasField("random_seed")) == (False, 1, False)
assert not GenerateVariableOpConf("w", (2,), flow.float32).variable_conf.HasField("split_axis")
with pytest.raises(AssertionError, match="needs a dtype"):
    GenerateVariableOpConf("w", (2,))

config = flow.FunctionConfig()
config.default_placement_scope(placement)
config.default_logical_view(F.distribute.DistributeMirroredStrategy())
config.function_desc.job_func = print
with F.compiler.InterpretScope(session, config.function_desc, session.config_proto):
    assert F.compile_context.GetCurJobConfigProto().job_name() == "print"
    assert F.hob.in_global_mode() and flow.scope.mirrored_view_enabled()
    assert flow.current_scope().device_parallel_desc_symbol.hierarchy == (1, 2)
    with F.distribute.DistributeConsistentStrategy(), flow.experimental.scope.config():
        assert flow.scope.consistent_view_enabled()
    assert type(flow.scope.placement("cpu", "0:0")) is F.placement_context.GlobalModePlacementScope
    for make in ("GetGlobalModePlacementScope", "GetNormalModePlacementScope"):
        with getattr(F.placement_util, make)("cpu", "0:0-3"):
            assert flow.current_scope().device_parallel_desc_symbol.parallel_num == 4
    assert F.function_util.global_function_or_identity()(print) is print
    F.check_point_v2.sync_default_session_if_normal()
    with pytest.raises(AssertionError, match="outside a function's body"):
        flow.sync_default_session()
with F.compiler._JobBuildAndInferCtx("by hand"):
    assert inner.JobBuildAndInferCtx_GetCurrentJobName() == "by hand"
with F.runtime_mode.ModeScope("DEVICE_MODE"), pytest.raises(AssertionError, match="DEVICE_MODE"):
    F.function_util.global_function_or_identity()


@F.function_util.global_function_or_identity("predict")
def double(x: tp.Numpy.Placeholder((2,))) -> tp.Numpy:
    return x * 2


assert double(np.float32([1, 2])).tolist() == [2, 4]
oneflow.experimental.interface_op_read_and_write.sync_default_session_if_normal()
