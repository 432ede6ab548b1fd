import gc

import pytest
import torch
from torch import nn
from training import Train, sgd

import braidflow as flow
from braidflow._compiler.graph.blocks import Block, ModuleBlock, TensorBlock
from braidflow._compiler.ir.scope import ROOT
from braidflow._oneflow.proto.jobs import job_from_message
from braidflow._oneflow.scopes import symbols
from braidflow._oneflow.scopes.scope_symbols import edited_scope, scope_from_message
from braidflow.errors import GraphSetupError


class Cell(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.register_buffer("shift", torch.ones(2))

    def forward(self, x):
        shift = self._buffers["shift"]
        assert isinstance(shift, TensorBlock) and isinstance(self, ModuleBlock)
        assert shift.prev_scope is self.scope is flow.current_scope()
        assert self._parameters["weight"].scope.name == f"{self.name_prefix}{self.name}.weight"
        with flow.scope.namespace("inner"):
            return shift * super().forward(x).type(x.dtype)


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        self.cells, self.last = nn.ModuleList([Cell(), Cell()]), Cell()

    def forward(self, x):
        x = x.to(self.cells[1].weight.dtype)
        for cell in self.cells:
            x = cell(x)
        return self.last(x)


def training_graph(model):
    return Train(model, sgd(model.parameters()), lambda model, x: model(x).sum())


def test_members_of_a_container_inherit_its_settings():
    graph = training_graph(Stack())
    graph.model.config.set_stage(3)
    graph.model.cells.config.activation_checkpointing = True
    graph(torch.ones(1, 2))
    model, inherited = graph.model, {"pipeline_stage_id_hint": 3}
    assert [c.scope.attributes for c in model.cells] == [{**inherited, "checkpointing": True}] * 2
    assert model.last.scope.attributes == inherited and isinstance(model.last.bias, Block)
    assert model.cells[1].prev_scope is model.scope
    assert (model.type, model.last.shift.type) == ("MODULE", "BUFFER")
    ops = {op.name: op for op in graph._graph_proto.net.op}
    assert symbols.get_symbol(ops["model.cells.1.weight"].scope_symbol_id).name.endswith("1.weight")
    assert any(name.startswith("model.last-inner-addmm") for name in ops)
    assert str(job_from_message(graph._full_graph_proto)) == str(graph._compiled_job)


def test_a_plain_scope_and_its_message_are_one_object():
    placement = flow.placement("cpu", [[0, 1], [2, 3]])
    outer = ROOT.child("outer", stage=1, placement=placement, is_module=True)
    inner = outer.child("inner", checkpointing=True)
    assert inner is outer.child("inner", checkpointing=True) is scope_from_message(inner.data)
    assert (inner.data.module_name, inner.data.parent_scope_symbol_id) == ("outer", outer.symbol_id)
    assert inner.device_parallel_desc_symbol.placement == inner.placement == placement

    def rename(message):
        message.scope_op_name_prefixes[:] = ["message first"]

    assert edited_scope(inner, rename) is inner.child("message first")
    with flow.scope.config(ssp_stage_id=3) as extended:
        below = extended.child("below")
    assert below is not ROOT.child("below") and below.attributes == {"ssp_stage_id": 3}


def test_a_modules_own_attributes_come_before_the_blocks():
    class Named(nn.Identity):
        name = "own"

    model = Named()
    model.scope, model.type = nn.Linear(1, 1), "kind"
    block = training_graph(model).model
    assert (block.name, block.type, block.scope.origin) == ("own", "kind", model.scope)
    assert block.scope.name == "scope" and hasattr(Block, "prev_scope")


def test_the_config_message_follows_the_settings_both_ways():
    graph = training_graph(nn.Linear(2, 2))
    graph.config.enable_amp(dtype=torch.bfloat16)
    proto = graph.config.proto
    assert proto.job_name == graph.name and graph._graph_proto is None
    assert proto.HasField("train_conf") and proto.enable_auto_mixed_precision
    proto.num_gradient_accumulation_steps = 3
    assert graph(torch.ones(3, 2)).shape == (3,)
    proto.num_gradient_accumulation_steps = 1
    with pytest.raises(GraphSetupError, match="before the graph's first call"):
        _ = graph.config.proto


def test_dropped_graphs_leave_nothing_behind():
    model, x = nn.Sequential(Cell()), torch.ones(1, 2)

    class Infer(flow.nn.Graph):
        def __init__(self):
            super().__init__()
            self.model = model

        def build(self, x):
            return self.model(x)

    def objects_after(count):
        for _ in range(count):
            Infer()(x)
        gc.collect()
        return len(gc.get_objects()), len(symbols._by_id)

    before, after = objects_after(20), objects_after(500)
    assert after[0] - before[0] < 250 and after[1] <= before[1]
