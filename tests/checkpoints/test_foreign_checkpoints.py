"""The files of OneFlow, PyTorch and Hugging Face; damaged files; `braidflow checkpoint`."""

import collections
import contextlib
import functools
import json
import os
import pickle
import shutil
import sys
import time
import tracemalloc
import types
import typing
from pathlib import Path

import numpy as np
import pytest
import torch
from checkpoint_helpers import assert_same, flip_last_byte, rewrite_manifest, sample_values, shards
from hypothesis import given, settings
from hypothesis import strategies as st
from training import assert_same_state

import braidflow as flow
from braidflow._checkpoint import snapshots
from braidflow._checkpoint.snapshots import read_snapshot, write_snapshot
from braidflow._eager.optim.optimizer import ParamGroup
from braidflow._oneflow.proto.messages import DataType
from braidflow._tools.cli.app import main
from braidflow.errors import CheckpointError

OBJECTS = Path(__file__).with_name("objects_version_1")
LAYERS = [flow.nn.Sequential, flow.nn.Linear, flow.nn.Dropout, flow.nn.BatchNorm1d]
WEIGHTS = {"weight": torch.arange(6.0).reshape(2, 3), "bias": torch.tensor([1, -2]).half()}
STATE = {
    "model": collections.OrderedDict(WEIGHTS, weight=torch.nn.Parameter(WEIGHTS["weight"])),
    "more": [torch.float16, flow.sbp.split(1), flow.placement("cpu", [0, 1]), np.arange(2)],
}


def stand_in(patch, path, state):
    """Make an object of an empty class with another library's name, which pickles as `state`."""
    module, _, name = path.rpartition(".")
    if not hasattr(sys.modules.get(module), "is_stand_in"):
        patch.setitem(sys.modules, module, types.SimpleNamespace(is_stand_in=True))
    methods = {"__module__": module, "__getstate__": lambda self: self.state}
    kind = vars(sys.modules[module]).setdefault(name, type(name, (), methods))
    (made := kind()).state = state
    return made


def oneflow_pickle(tensor_state, **extra):
    """Pickle STATE as OneFlow does."""
    with pytest.MonkeyPatch.context() as patch:
        make = functools.partial(stand_in, patch)

        def dtype(number):
            return make("oneflow._oneflow_internal.dtype", number)

        model = collections.OrderedDict(
            weight=make("oneflow.nn.Parameter", tensor_state("weight", dtype(2))),
            bias=make("oneflow.Tensor", tensor_state("bias", half := dtype(9))),
        )
        model._metadata = {"": {"version": 1}}
        sbp = make("oneflow._oneflow_internal.sbp.sbp", ("S", 1))
        placement = make("oneflow._oneflow_internal.placement", {"type": "cpu", "ranks": [0, 1]})
        data = {"model": model, "more": [half, sbp, placement, np.arange(2)]}
        return pickle.dumps({"protocol_version": 1, **extra, "data": data}, 4)


def write_directory(path, name=lambda key: key):
    write_snapshot(path, WEIGHTS)
    (path / "snapshot_done").unlink()
    (path / "pickled_data").write_bytes(oneflow_pickle(lambda key, dtype: {"path": name(key)}))


def write_one_file(path):
    def state(key, dtype):
        return {"data": WEIGHTS[key].numpy(), "dtype": dtype, "device": "cpu"}

    path.write_bytes(oneflow_pickle(state, __oneflow__=None))


FORMATS = {
    "snapshot": (lambda path: write_snapshot(path, WEIGHTS), dict(sorted(WEIGHTS.items()))),
    "directory": (write_directory, STATE),
    "one file": (write_one_file, STATE),
    "pytorch": (lambda path: torch.save(STATE["model"], path), STATE["model"]),
    "ours": (lambda path: flow.save(sample_values(), path), sample_values()),
}


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_loads_and_can_be_saved_over(tmp_path, name):
    write, expected = FORMATS[name]
    write(path := tmp_path / "saved")
    assert_same(flow.load(path), expected)
    flow.save(WEIGHTS, path)
    assert_same(flow.load(path), WEIGHTS)
    assert path.is_file() or len(os.listdir(path)) == 2


def test_omegaconf_containers_load_as_lists_and_dicts(tmp_path, monkeypatch):
    make = functools.partial(stand_in, monkeypatch)
    monkeypatch.setitem(sys.modules, "omegaconf", types.SimpleNamespace())

    def node(value, parent=None):
        metadata = make("omegaconf.base.Metadata", {"ref_type": typing.Any})
        state = {"_metadata": metadata, "_parent": parent}
        if isinstance(value, dict):
            made = make("omegaconf.dictconfig.DictConfig", state)
            state["_content"] = {key: node(item, made) for key, item in value.items()}
        elif isinstance(value, list):
            made = make("omegaconf.listconfig.ListConfig", state)
            state["_content"] = [node(item, made) for item in value]
        else:
            made = make("omegaconf.nodes.AnyNode", state | {"_val": value})
        return made

    def load(data, **options):
        (tmp_path / "pickled_data").write_bytes(pickle.dumps({"protocol_version": 1, "data": data}))
        return flow.load(tmp_path, **options)

    config = node(options := {"betas": [0.9, 0.999], "more": {"name": "adam", "steps": []}})
    betas = config.state["_content"]["betas"]
    assert load([betas, config]) == [options["betas"], options]  # A child comes before its parent.
    with pytest.raises(CheckpointError, match="needs omegaconf"):
        load(node(["${optim.lr}"]))
    leaf = node(1)
    assert type(load(leaf, allow=[type(leaf), type(leaf.state["_metadata"])])) is type(leaf)


def test_the_oldest_snapshots_need_descriptions(tmp_path):
    write_snapshot(tmp_path, {"a/b": WEIGHTS["weight"]})
    with pytest.raises(CheckpointError, match="absent or empty"):
        write_snapshot(tmp_path, {})
    (tmp_path / "a/b/meta").unlink()
    with pytest.raises(CheckpointError, match="only the model knows"):
        read_snapshot(tmp_path)
    assert_same(read_snapshot(tmp_path, {"a/b": ((2, 3), torch.float32)})["a/b"], WEIGHTS["weight"])


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize(
    "write", [flow.save, torch.save, lambda value, path: path.write_bytes(pickle.dumps(value))]
)
def test_no_code_runs(tmp_path, write):
    write([MakesFolder(tmp_path / "made")], tmp_path / "saved")
    with pytest.raises(CheckpointError, match="allow="):
        flow.load(tmp_path / "saved")
    assert not (tmp_path / "made").exists()


def test_objects_whose_classes_have_moved_since_the_save_go_on_training():
    """The losses are those that release 0.1.0 went on to, after it wrote the sample."""
    schedulers = flow.optim.lr_scheduler
    allow = [*LAYERS, flow.nn.CrossEntropyLoss, flow.optim.Adam, ParamGroup]
    allow += [schedulers.WarmupLR, schedulers.StepLR]
    run, losses = flow.load(OBJECTS / "run.safetensors", allow=allow), []
    for _ in range(6):
        run.optimizer.zero_grad()
        loss = run.loss(run.model(flow.arange(12.0).view(4, 3) / 10), flow.arange(4))
        loss.backward()
        run.optimizer.step()
        run.scheduler.step()
        losses.append(loss.item())
    assert losses == pytest.approx([1.37232, 1.34420, 1.31447, 1.28038, 1.26275, 1.24435], abs=1e-4)


def test_a_pytorch_file_may_name_a_class_that_has_moved():
    model = flow.load(OBJECTS / "model.pt", allow=LAYERS)
    assert [type(model), *map(type, model)] == LAYERS


@pytest.mark.parametrize("name", ["run.safetensors", "model.pt"])
def test_another_librarys_class_does_not_stand_for_one_that_has_moved(name):
    allow = [torch.nn.Dropout if kind is flow.nn.Dropout else kind for kind in LAYERS]
    with pytest.raises(CheckpointError, match=r"braidflow\.nn\.variants\.Dropout"):
        flow.load(OBJECTS / name, allow=allow)


def test_paths_cannot_leave_the_folder(tmp_path):
    flow.save(torch.ones(1), folder := tmp_path / "ours")
    outside = shutil.move(*shards(folder), tmp_path / "outside")
    (folder / "link").symlink_to(outside)
    for at, name in enumerate(["../outside", str(outside), "link"]):
        rewrite_manifest(
            folder,
            lambda top, name=name: top["contents"]["tensors"][0]["pieces"][0].update(file=name),
        )
        write_directory(theirs := tmp_path / str(at), lambda key, name=name: name)
        (theirs / "link").symlink_to(outside)
        for path in (folder, theirs):
            with pytest.raises(CheckpointError, match="leaves the folder"):
                flow.load(path)


@contextlib.contextmanager
def quick_and_small():
    start = time.process_time()
    tracemalloc.start()
    try:
        with contextlib.suppress(CheckpointError):
            yield
        assert tracemalloc.get_traced_memory()[1] < 1 << 25 and time.process_time() - start < 2
    finally:
        tracemalloc.stop()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", FORMATS)
def test_damaged_bytes_give_our_error(tmp_path, name):
    write, expected = FORMATS[name]
    write(path := tmp_path / "saved")
    files = sorted(file for file in tmp_path.rglob("*") if file.is_file())
    junk = st.binary(max_size=9) | st.sampled_from(
        [b"\xff" * 4, b"9" * 12, b"\x96\0\0\0\0\1\0\0\0"]
    )

    @settings(max_examples=150)
    @given(st.sampled_from(files), st.integers(0, 1 << 14), st.sampled_from([0, 1, 4, 9999]), junk)
    def damage(file, at, cut, inserted):
        data = file.read_bytes()
        at %= len(data) + 1
        file.write_bytes(data[:at] + inserted + data[at + cut :])
        try:
            with quick_and_small():
                loaded = flow.load(path)
                if name == "ours":  # Only this format has checksums.
                    assert_same(loaded, expected)
        finally:
            file.write_bytes(data)

    damage()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensor: tensor.update(shape=[-2]), r">= 0 - at `\$.tensors\[0\].shape\[0\]`"),
        (lambda tensor: tensor.update(shape=[2.0]), "Expected `int`, got `float`"),
        (lambda tensor: tensor["pieces"][0].pop("key"), r"missing required field `key`.*pieces"),
        (lambda tensor: tensor["pieces"][0].update(region=[[[0, 3]]]), "w has a malformed region"),
    ],
)
def test_the_error_names_what_is_wrong_in_a_manifest(tmp_path, change, cause):
    flow.save({"w": torch.ones(2)}, tmp_path)
    rewrite_manifest(tmp_path, lambda top: change(top["contents"]["tensors"][0]))
    with pytest.raises(CheckpointError, match=rf"braidflow.json: not a valid manifest .*{cause}"):
        flow.load(tmp_path)


def test_names_from_undecodable_file_names_survive(tmp_path):
    flow.save(value := {"caf\udce9": torch.ones(2), "source": "caf\udce9.txt"}, tmp_path)
    assert_same(flow.load(tmp_path), value)


def test_the_table_of_dtypes_has_the_names_and_numbers_of_oneflows_enum():
    table = {name: number for name, number, _ in snapshots._DATA_TYPES}
    assert {"kInvalidDataType": 0, **table} == dict(DataType.items())


def places(node):
    for key in node if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], (dict, list)):
            yield from places(node[key])


def test_a_malformed_manifest_gives_our_error(tmp_path):
    flow.save(sample_values(), tmp_path)
    text = (tmp_path / "braidflow.json").read_text()
    leaves = st.none() | st.integers() | st.sampled_from([2**40, 1.5, "", "\0", "float64"])

    def replace(at, value, top):
        node, key = list(places(top))[at]
        node[key] = value

    @settings(max_examples=200)
    @given(st.integers(0, len(list(places(json.loads(text)))) - 1), leaves | st.lists(leaves))
    def damage(at, value):
        (tmp_path / "braidflow.json").write_text(text)
        rewrite_manifest(tmp_path, functools.partial(replace, at, value))
        with quick_and_small():
            flow.load(tmp_path)

    damage()


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["braidflow", "checkpoint", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code or 0, "".join(capsys.readouterr())

    return run


def test_show_verify_and_convert(command, tmp_path):
    flow.save({"a": WEIGHTS, "b": WEIGHTS, "rate": np.float64(2)}, path := tmp_path / "saved")
    assert "a/weight  float32   [2, 3]" in command("show", path)[1]
    assert command("verify", path)[1].endswith("2 tensors, 28 bytes: all checksums match\n")
    assert command("convert", path, tmp_path / "all.pt")[0] == 0
    assert torch.load(tmp_path / "all.pt")["b"]["bias"].tolist() == [1, -2]
    assert "exists already" in command("convert", path, tmp_path / "all.pt")[1]
    assert "one of ['a', 'b']" in command("convert", path, tmp_path / "a.safetensors")[1]
    assert command("convert", path, tmp_path / "a.safetensors", "--key", "a")[0] == 0
    assert_same(flow.load(tmp_path / "a.safetensors"), WEIGHTS)
    flip_last_byte(*shards(path))
    for arguments in (["verify", path], ["convert", path, tmp_path / "bad.pt"]):
        status, text = command(*arguments)
        assert status == 1 and "altered" in text and text.count("\n") == 1
    assert sorted(os.listdir(tmp_path)) == ["a.safetensors", "all.pt", "saved"]


def test_hugging_face_files_in_and_out(command, tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(n_layer=1, n_head=2, n_embd=8, vocab_size=50, n_positions=9)
    (model := GPT2LMHeadModel(config)).save_pretrained(tmp_path / "hub", max_shard_size="2KB")
    assert len(shards(tmp_path / "hub")) > 1
    loaded = flow.load(tmp_path / "hub")
    assert len(loaded) == len(list(model.parameters()))
    assert all(torch.equal(loaded[name], value) for name, value in model.named_parameters())
    flow.save({"train": {"model": model.state_dict()}, "step": 1}, tmp_path / "ours")
    command("convert", tmp_path / "ours", tmp_path / "out", "--config", tmp_path / "hub")
    converted = GPT2LMHeadModel.from_pretrained(tmp_path / "out")
    assert_same_state(converted, model)
    assert converted.lm_head.weight is converted.transformer.wte.weight
    with flow.deferred():
        fresh = GPT2LMHeadModel(config)
    flow.load(tmp_path / "ours", into={"train": {"model": fresh}})
    assert not fresh.lm_head.weight.is_determined
    assert_same_state(fresh, model)
