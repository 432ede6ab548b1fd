"""The table in docs/from-oneflow.md is true, and what is absent says what to use."""

import json
import re
from pathlib import Path

import pytest

import braidflow as flow
from braidflow._base.missing_names import ABSENT

PAGE = (Path(__file__).parents[2] / "docs" / "from-oneflow.md").read_text(encoding="utf-8")
STATUS = {
    name: status
    for names, status in re.findall(r"^\| (.+?) \| (supported|different|absent) \|", PAGE, re.M)
    for name in re.findall(r"`(.+?)`", names)
}
ADVICE = {name: advice for names, advice in ABSENT.items() for name in names.split()}

PROBE = """
    import importlib.util, json, pickle, sys
    import pytest
    import braidflow.as_oneflow
    import oneflow, oneflow.distributed.launch

    def complaint(source):
        try:
            exec(source, {"oneflow": oneflow})
        except (AttributeError, ImportError) as error:
            return f"{type(error).__name__}: {error}"

    found = {}
    for name in sys.argv[1:]:
        path = "oneflow." + name.replace("*", "x")
        parent, _, leaf = path.rpartition(".")
        ways = [path]
        if isinstance(eval(parent), type(sys)):
            ways += [f"from {parent} import {leaf}"]
            if complaint(path):
                ways += [f"import {path}"]
                assert importlib.util.find_spec(path) is None
        found[name] = [complaint(way) for way in ways]
    print(json.dumps(found))

    for path in braidflow._oneflow.alias.names.MOVED:
        importlib.import_module(f"oneflow.{path}")
    assert pickle.loads(pickle.dumps(oneflow)) is oneflow
    with oneflow.profiler.profile() as profile:
        oneflow.profiler.range_push("mine")
        oneflow.profiler.range_pop()
    assert "mine" in str(profile.key_averages())
    assert oneflow.jit.script(len) is oneflow.jit.ignore()(len) is len

    sys.modules["oneflow"] = json
    with pytest.raises(ImportError, match="another oneflow is already imported"):
        importlib.reload(braidflow.as_oneflow)
"""


def test_the_table_is_true(shell):
    absent = {name for name, status in STATUS.items() if status == "absent"}
    assert absent == set(ADVICE)
    assert len(STATUS) > len(absent)
    shell.write("probe.py", PROBE)
    shell.write("oneflow/__init__.py", "raise SystemExit('the real one')")
    result = shell.python("probe.py", *STATUS)
    assert result.returncode == 0, result.stderr
    for name, complaints in json.loads(result.stdout).items():
        if name not in absent:
            assert not any(complaints), name
            continue
        kinds = ("AttributeError", "ImportError", "ModuleNotFoundError")
        for kind, complaint in zip(kinds, complaints, strict=False):
            assert complaint.startswith(kind), name
            assert complaint.endswith(f"braidflow does not provide it; {ADVICE[name]}")


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("nn.Conv2D", "the nearest name is 'Conv2d'"),
        ("layers.conv4d", "the nearest name is 'conv2d'"),
        ("_C.triu_", "the nearest name is 'triu'"),
        ("_C.fused_glu", "write out the formula"),
        ("optim.NAdam", "use PyTorch's torch.optim.NAdam"),
        ("distributed.init_process_group", "there is no init call"),
        ("sysconfig", "use oneflow.sysconfig"),
        ("utils.data.qqq", "docs/from-oneflow.md"),
    ],
)
def test_other_names_get_the_nearest(name, advice):
    with pytest.raises(AttributeError, match=f"does not provide it; .*{advice}"):
        eval(f"flow.{name}")


def test_every_listed_name_exists_and_none_is_an_inner_package():
    assert all(hasattr(flow, name) for name in dir(flow))
    assert not {"Any", "compat", "compiler", "handbuilt", "reexport", "runtime"} & {*dir(flow)}
    assert not hasattr(flow.nn.Graph(), "runtime_state_dict")
