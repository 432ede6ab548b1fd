"""The behaviour of OneFlow's inner names. `test_inner_names.py` runs it under `braidflow run`."""

import functools
import gc
import importlib
import sys

import pytest
from google.protobuf import text_format
from hypothesis import given
from hypothesis import strategies as st

import oneflow as flow
from braidflow._oneflow.alias.names import MODULES

internal, F, core = flow._oneflow_internal, flow.framework, flow.core
cfg, storage = internal.oneflow.core, flow.eager.symbol_storage
builder = internal.deprecated.InstructionsBuilder()


def job_conf(name):
    conf = cfg.job.job_conf.JobConfigProto()
    conf.set_job_name(name)
    conf.mutable_predict_conf()
    return conf


def test_every_path_works_by_import_and_by_attribute():
    for path in [*MODULES, "nn.graph.block", "python.framework.scope_util", "python.eager"]:
        module = importlib.import_module(f"oneflow.{path}")
        assert module is functools.reduce(getattr, path.split("."), flow)
    assert flow.python.eager.symbol_storage is storage and internal.Size is flow.Size
    assert importlib.import_module("oneflow_api") is internal
    with pytest.raises(ModuleNotFoundError, match="does not provide"):
        importlib.import_module("oneflow.framework.absent")


def test_both_styles_of_messages():
    conf = job_conf("a")
    assert (conf.job_name(), conf.default_initialize_with_snapshot_path()) == ("a", "")
    conf.mutable_flag_name2flag_value()["k"].set_at_int64(3)
    proto = text_format.Parse(str(conf), core.job.job_conf_pb2.JobConfigProto())
    assert conf == proto and proto.flag_name2flag_value["k"].at_int64 == 3
    assert proto.default_data_type == internal.deprecated.GetProtoDtype4OfDtype(flow.float32) == 2
    conf.mutable_train_conf()
    conf.clear_job_name()
    assert not conf.has_predict_conf() and not conf.HasField("job_name")
    devices = cfg.job.placement.ParallelConf()
    devices.add_device_name("0:0-1")
    assert not devices.has_hierarchy() and devices.device_name() == [devices.device_name(0)]
    devices.mutable_hierarchy().add_dim(2)
    assert devices.has_hierarchy() and devices.hierarchy().dim() == [2]
    op = core.operator.op_conf_pb2.OperatorConf(variable_conf={"out": "out"}).variable_conf
    assert isinstance(op, core.operator.op_conf_pb2.VariableOpConf)
    assert (op.model_name, op.trainable, op.split_axis.value) == ("weight", True, -1)


def test_session_and_modes(monkeypatch):
    session = F.session_context.GetDefaultSession()
    assert type(session) is F.multi_client_session.MultiClientSession
    session.TryInit()
    assert session.is_running and session.resource.machine_num == 1
    assert session.config_proto.session_id == session.id == flow.current_scope().session_id
    closed = type(session)(1)
    closed.TryClose()
    with pytest.raises(ValueError, match="closed"):
        closed.TryInit()
    modes, hob = F.runtime_mode, F.hob
    with pytest.raises(KeyError), modes.ModeScope(modes.GLOBAL_MODE), internal.lazy_mode.guard(1):
        assert hob.in_global_mode() and F.graph_build_util.lazy_mode.is_enabled()
        with modes.ModeScope(modes.DEVICE_MODE):
            assert hob.in_device_mode(None) and not hob.in_normal_mode()
        raise KeyError
    assert modes.CurrentMode() == modes.NORMAL_MODE and not internal.lazy_mode.is_enabled()
    assert F.env_util.HasAllMultiClientEnvVars()
    monkeypatch.setenv("RANK", "0")
    monkeypatch.delenv("WORLD_SIZE", raising=False)
    assert not F.env_util.HasAllMultiClientEnvVars()


@given(st.integers(1, 3), st.integers(1, 4), st.booleans())
def test_initial_scopes_are_interned(machines, count, mirrored):
    names = [f"{machine}:0-{count - 1}" for machine in range(machines)]
    conf, shape = job_conf("a"), flow.Size([machines, count])
    scope = F.scope_util.MakeInitialScope(conf, "gpu", names, shape, mirrored)
    desc = scope.device_parallel_desc_symbol
    assert (desc.hierarchy, desc.parallel_num, desc.device_tag) == (shape, shape.numel(), "gpu")
    assert desc.machine_id2device_id_list == dict.fromkeys(range(machines), [*range(count)])  # noqa: RUF024
    assert storage.GetSymbol4Id(scope.data.host_parallel_desc_symbol_id).device_tag == "cpu"
    assert scope.data.opt_local_parallel_conf.HasField("local_parallel") == mirrored
    assert builder.GetParallelDescSymbol(str(desc.parallel_conf)) is desc
    assert builder.GetJobConfSymbol(conf) is scope.job_desc_symbol
    assert builder.GetScopeSymbol(scope._CloneScopeProto()) is scope and scope.placement is None
    made = flow.eager.interpreter_callback.MakeScopeSymbol(conf, desc.parallel_conf, mirrored)
    conf.set_job_name("b")
    assert made == scope.symbol_id and scope.job_desc_symbol.data.job_name() == "a"


@pytest.mark.parametrize(
    "bad",
    [("tpu", ["0:0"]), ("cpu", "0:0"), ("cpu", []), ("cpu", ["0"]), ("cpu", ["0:2-1"]),
     ("cpu", ["0:0", "0:0"]), ("cpu", [0]), ("cpu", ["0:0-3"], (3,))],
)  # fmt: skip
def test_malformed_devices(bad):
    with pytest.raises(AssertionError, match="device"):
        builder.BuildScopeWithNewParallelDesc(flow.current_scope(), *bad)


def test_derived_scopes_and_their_attributes():
    bottom = F.scope_util.current_scope()
    defaults = F.session_context.GetDefaultSession().scope_attr_name2default_val

    def with_attribute(name, value, like="checkpointing"):
        def edit(text):
            proto = text_format.Parse(text, core.job.scope_pb2.ScopeProto())
            F.attr_util.SetProtoAttrValue(proto.attr_name2attr_value[name], value, defaults[like])
            return text_format.MessageToString(proto)

        return F.scope_util.MakeScope(lambda old, b: b.BuildScopeByProtoStrSetter(old, edit))

    scope = with_attribute("checkpointing", None)
    assert scope.parent_scope_symbol is bottom and scope.checkpointed_block is scope
    with pytest.raises(KeyError), F.scope_util.ScopeContext(scope):
        with flow.scope.placement("cpu", "0:0-3", (2, 2)):
            assert internal.GetCurrentScope().placement == flow.placement("cpu", [[0, 1], [2, 3]])
            proto = F.graph_build_util.scope_to_proto(flow.current_scope())
            assert proto.attr_name2attr_value["checkpointing"].at_bool
        raise KeyError
    assert flow.current_scope() is bottom
    for bad in [("checkpointing", 1), ("absent", True), ("checkpointing", 1, "ssp_stage_id")]:
        with pytest.raises(AssertionError, match="attribute"):
            with_attribute(*bad)
    named = builder.BuildScopeByProtoSetter(bottom, lambda p: p.add_scope_op_name_prefixes("a"))
    assert named is builder.BuildScopeWithNewScopeName(bottom, "a")
    assert builder.BuildScopeWithNewIsMirrored(named, True).is_mirrored
    assert [named.auto_increment_id(), named.auto_increment_id()] == [1, 2]


def test_storage():
    ids = []

    def build(given):
        scope = F.scope_symbol.BuildInitialScope(given, 0, job_conf("s"), "cpu", ["0:0"], False)
        ids.append(scope.symbol_id)

    internal.deprecated.LogicalRun(build)
    internal.deprecated.PhysicalRun(build)
    gc.collect()
    root, free = storage.GetSymbol4Id(ids[0]), ids[0] + 1
    assert ids[0] == ids[1] and storage.GetSymbol4SerializedScopeProto(root._proto_str) is root
    conf = F.scope_symbol.MakeParallelConf("cpu", ["0:0"])
    assert root.device_parallel_desc_symbol.parallel_conf == conf and conf.device_tag() == "cpu"
    text = f"{root._proto_str} parent_scope_symbol_id: {root.symbol_id}"
    assert not storage.HasSymbol4Id(free) and not storage.HasSymbol4SerializedScopeProto(text)
    flow.eager.interpreter_callback.AddScopeToStorage(free, text)
    assert storage.GetSymbol4Id(free).parent_scope_symbol is root
    by_hand = F.scope_symbol.ScopeSymbol(free + 1, root.data)
    storage.SetSymbol4Id(free + 1, by_hand)
    storage.SetSymbol4SerializedScopeProto("key", by_hand)
    assert storage.GetSymbol4SerializedScopeProto("key") is storage.GetSymbol4Id(free + 1)
    assert builder.BuildScopeWithNewScopeName(root, "next").symbol_id == free + 2
    for mistake in [
        lambda: storage.GetSymbol4Id(-1),
        lambda: storage.SetSymbol4Id(free, root),
        lambda: storage.SetSymbol4SerializedScopeProto(text, root),
    ]:
        with pytest.raises(AssertionError):
            mistake()


def boundary(kind, name):
    conf = getattr(cfg.operator.op_conf, f"{kind}OpConf")()
    conf.set_in_0("in_0")
    conf.set_out_0("out_0")
    assert conf == getattr(core.operator.op_conf_pb2, f"{kind}OpConf")(in_0="in_0", out_0="out_0")
    return getattr(internal.one, f"{kind}OpExpr")(name, conf, ["in_0"], ["out_0"])


@pytest.mark.parametrize("where", [{}, {"placement": flow.placement.all("cpu")}])
def test_a_job_built_call_by_call_runs(where):
    where, name = where and {**where, "sbp": flow.sbp.split(0)}, f"calls{len(where)}"
    x, w, feed = flow.ones(2, 3, **where), flow.ones(3, 1, **where), flow._C.dispatch_feed_input
    F.c_api_util.JobBuildAndInferCtx_Open(name)
    with internal.lazy_mode.guard(True):
        with pytest.raises(RuntimeError, match="config before any op"):
            feed(boundary("FeedInput", "x"), x)
        with pytest.raises(RuntimeError, match="config is for 'other'"):
            F.c_api_util.CurJobBuildAndInferCtx_SetJobConf(job_conf("other"))
        F.c_api_util.CurJobBuildAndInferCtx_SetJobConf(job_conf(name))
        y = feed(boundary("FeedInput", "x"), x) @ feed(boundary("FeedVariable", "w"), w)
        out = flow._C.dispatch_fetch_output(boundary("FetchOutput", "y"), y)
        assert (y.is_lazy, out.is_lazy, out.shape, out.is_local) == (True, False, (2, 1), not where)
        kinds = [op.WhichOneof("op_type") for op in F.c_api_util.GetCurrentJob().net.op]
        assert kinds[:2] == ["input_conf", "variable_conf"] and kinds[-1] == "output_conf"
        internal.CurJobBuildAndInferCtx_Complete()
        with pytest.raises(RuntimeError, match="no op may follow"):
            y + 1
    job = flow.job.current()
    internal.JobBuildAndInferCtx_Close()
    internal.JobBuildAndInferCtx_Close()
    assert job(x=x * 2)["y"].tolist() == [[6], [6]] and internal.MutableCfgAttrMap() == {}
    for taken in (name, ""):
        with pytest.raises(RuntimeError, match="job"):
            internal.JobBuildAndInferCtx_Open(taken)


def test_the_job_context_closes_after_an_error():
    x = flow.ones(1)
    with pytest.raises(RuntimeError, match="lazy mode is off"):  # noqa: SIM117
        with F.graph_build_util.JobBuildAndInferCtx(job_conf("context")):
            assert internal.JobBuildAndInferCtx_GetCurrentJobName() == "context"
            flow._C.dispatch_feed_input(boundary("FeedInput", "x"), x)
    with pytest.raises(RuntimeError, match="no job is open"):
        internal.JobBuildAndInferCtx_GetCurrentJobName()


def test_graph_build_util_records_a_job_that_trains():
    from oneflow._oneflow_internal import _C
    from oneflow.nn.graph.optimizer import VariableConfig

    util, session = F.graph_build_util, F.session_context.GetDefaultSession()
    x, w = flow.tensor([1.0, 2.0]), flow.nn.Parameter(flow.full((2,), 3.0))
    with util.graph_build_context('job_name: "steps" train_conf {}', session) as job:
        outer = flow.current_scope()
        assert util.lazy_mode.is_enabled() and outer.data.module_name == "steps"
        state = util.build_graph_state("w", w, VariableConfig("w", l2=1.0))
        with util.BlockScopeContext(outer, util.make_new_name_scope(outer, "head")):
            proto = util.scope_to_proto(flow.current_scope())
            assert (proto.module_name, [*proto.scope_op_name_prefixes]) == ("head", ["head"])
            loss = _C.relu(util.build_graph_input_arg("x", x) * state).sum()
        loss.backward()
        assert loss.is_lazy and not util.build_graph_output("loss", loss).is_lazy
    assert _C is flow._C and not util.lazy_mode.is_enabled()
    job.add_optimizer(flow.optim.SGD([w], lr=1.0))
    assert job(x=x)["loss"].item() == 9 and w.tolist() == [-1, -2]
    with pytest.raises(RuntimeError, match="no job is open"):
        util.build_graph_input_arg("x", x)


def test_tensor_tuples_and_argument_trees():
    from oneflow.nn.graph.util import ArgsTree

    x, convert = flow.ones(1), F.tensor_tuple_util.convert_to_tensor_tuple
    assert [len(convert(given)) for given in (None, x, (x, x))] == [0, 1, 2]
    doubled = flow.nn.Graph.trace(lambda given: convert(flow.cat(given) * 2))(convert([x, x]))
    assert type(doubled) is F.tensor.TensorTuple and doubled[0].tolist() == [2, 2]
    with pytest.raises(TypeError, match="holds tensors"):
        doubled.append(1)

    nest = ((None, [1, {"a": x}]), {"k": "s"})
    named = ArgsTree(nest, True, "G", "n")
    assert [name for name, _ in named.iter_named_nodes()] == [
        "G_n", "G.0_1", "G.0.0_2", "G.0.1_3", "G.0.1.0_4", "G.0.1.1_5", "G.0.1.1.0_a", "G.1_7",
        "G.1.0_k",
    ]  # fmt: skip
    assert named.map_leaf(lambda node: node.value()) == nest
    assert ArgsTree(nest).map_leaf(bool) == ((False, [True, {"a": True}]), {"k": True})
    assert ArgsTree([x.shape]).map_leaf(type) == [flow.Size]
    assert [*ArgsTree([1, (2,)]).iter_nodes()] == [[1, (2,)], 1, (2,), 2]


def test_switches_are_kept_in_the_session():
    session, graph = F.session_context.GetDefaultSession(), flow.nn.Graph()
    for switch, (path, kind) in F.config_util.api_attrs_and_type.items():
        for value in (kind(0), kind(7)):
            switch(value)
            assert F.attr_util.get_nested_attribute(graph._optimization_conf_proto, path) == value
    assert F.config_util.api_nccl_num_streams is flow.boxing.nccl.set_stream_num
    session.update_resource_eagerly("cudnn_conf { cudnn_conv_heuristic_search_algo: false }")
    assert flow.backends.cudnn.benchmark and not session.resource.nccl_use_compute_stream
    session.Reset()
    assert session.is_running and session.resource.machine_num == 1
    with pytest.raises(NotImplementedError, match=r"cannot load absent\.so"):
        flow.utils.load_library("absent.so")


class Training(flow.nn.Graph):
    def __init__(self, model, *optimizers, lr_sch=None):
        super().__init__()
        self.model = model
        for optimizer in optimizers:
            self.add_optimizer(optimizer, lr_sch=lr_sch)

    def build(self, x):
        (loss := self.model(x).sum()).backward()
        return {"loss": loss}


def test_a_graphs_inner_members():
    first, second = flow.nn.Linear(2, 2), flow.nn.Linear(2, 2, bias=False)
    second.weight, before = first.weight, first.weight.clone()
    model = flow.nn.Sequential(first, second)
    graph = Training(model, flow.optim.SGD(model.parameters()))
    assert graph._filter_states() == ["model.0.weight", "model.0.bias"]
    assert all(isinstance(block, flow.nn.graph.Proxy) for block in (graph.model, *graph._state()))
    assert graph._config_proto.HasField("train_conf") and not graph._is_compiled
    loss = graph._compile(flow.ones(1, 2))["loss"]
    assert (loss.shape, loss.is_lazy, graph._is_compiled) == ((), False, True)
    assert first.weight.equal(before)


def test_an_optimizer_without_parameters_updates_nothing():
    x, layer = flow.ones(2, requires_grad=True), flow.nn.Linear(2, 1, bias=False)
    flow.nn.init.ones_(layer.weight)
    for model in (flow.nn.ReLU(), layer):
        graph = Training(model, flow.optim.SGD(iter([])))
        assert [graph(x)["loss"].item() for _ in range(2)] == [2, 2]
        graph.load_state_dict(graph.state_dict())
    graph = Training(layer, flow.optim.Adam(iter([])), flow.optim.SGD(layer.parameters(), lr=1.0))
    assert [graph(x)["loss"].item() for _ in range(2)] == [2, 0]


@pytest.mark.parametrize("rates", [[0.5, 0.25, 0.125], [0.5] * 3])
def test_the_log_of_rates(rates, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = flow.nn.Linear(1, 1)
    Training(model, flow.optim.SGD(model.parameters()))(flow.ones(1))
    assert not [*tmp_path.iterdir()]
    monkeypatch.setenv("ONEFLOW_DEBUG_MODE", "True")
    optimizer = flow.optim.SGD([{"params": model.parameters(), "lr_scale": 3.0}], lr=0.5)
    halving = flow.optim.lr_scheduler.StepLR(optimizer, 1, 0.5) if rates[1] < 0.5 else None
    graph = Training(model, optimizer, lr_sch=halving)
    for _ in rates:
        graph(flow.ones(1))
    (log,) = tmp_path.glob("log/*/*-train_step2lr.csv")
    lines = [f"{step}, {rate}" for step, rate in enumerate(rates)]
    assert log.read_text().splitlines() == ["train_step, lr", *lines]


def test_a_seed_at_the_start_of_build_seeds_the_first_call():
    def seeded():
        flow.manual_seed(5)
        return flow.rand(3)

    graph = flow.nn.Graph.trace(seeded)
    drawn = [graph().tolist(), graph().tolist()]
    assert drawn == [seeded().tolist(), flow.rand(3).tolist()]
    with pytest.raises(RuntimeError, match="seeded or rewound"):
        flow.nn.Graph.trace(lambda: (seeded(), seeded()))()


if __name__ == "__main__":
    sys.exit(pytest.main([__file__]))
