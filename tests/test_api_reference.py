"""docs/api.md lists the public surface: no more, no less, and every name with a docstring."""

import importlib
import inspect
import runpy

import pytest
import torch
from manual import PAGES, ROOT

import braidflow as flow
from braidflow._oneflow import late_names

hook = runpy.run_path(str(ROOT / "docs" / "api_hook.py"))
LISTED = hook["listed"](PAGES["api.md"])

LATE = {
    "braidflow": late_names.TOP_LEVEL,
    "braidflow.checkpoint": late_names.CHECKPOINT,
    "braidflow.env": late_names.ENV,
    "braidflow.nn": late_names.NN,
}
LOADED_LATE = ("hf", "one_embedding", "saved_model", "serving", "testing")
DOCUMENTED_ELSEWHERE = {
    "flow._C": "eager.md",
    "flow.boxing": "global-tensors.md",
    "flow.nn.modules": "the classes of flow.nn again",
}
# PyTorch has these names too, but they are not documented as PyTorch's with a few differences.
OUR_OWN = ("flow.optim", "flow.amp", "flow.testing", "flow.nn.parallel", "flow.nn.graph")
OUR_OWN_NAMES = {"flow.save", "flow.load", "flow.Tensor"}


def surface(name, module, counterpart):
    """Yield the public names under a namespace, less those that mean what they do in PyTorch."""
    late = LATE.get(module.__name__, ())
    for member in {*public_names(module), *late, *(LOADED_LATE if module is flow else ())}:
        path = f"{name}.{member}"
        value, theirs = hook["look_up"](path), getattr(counterpart, member, None)
        if member in late:
            theirs = None
        elif module is flow and theirs is None:  # OneFlow has methods and layers as functions.
            theirs = getattr(torch.Tensor, member, getattr(torch.nn.functional, member, None))
        if not inspect.ismodule(value):
            is_torchs = (getattr(value, "__module__", None) or "torch").startswith("torch")
            if (theirs is None and not is_torchs) or path in OUR_OWN_NAMES:
                yield path
        elif value.__name__.startswith("braidflow") and path not in DOCUMENTED_ELSEWHERE:
            yield from surface(path, value, None if path in OUR_OWN else theirs)


def public_names(module):
    if hasattr(module, "__all__"):
        return module.__all__
    members = vars(module).items()
    ours = (n for n, v in members if getattr(v, "__module__", None) == module.__name__)
    return [name for name in ours if not name.startswith("_")]


def test_the_reference_lists_exactly_the_public_names():
    importlib.import_module("torch.utils.checkpoint")
    public = {*surface("flow", flow, torch), *surface("flow.checkpoint", flow.checkpoint, None)}
    assert len(LISTED) == len(set(LISTED))
    assert not (private := sorted(set(LISTED) - public)), f"listed, but not public: {private}"
    # Another name for something that is listed needs no entry of its own.
    known = {id(hook["look_up"](name)) for name in LISTED}
    unlisted = sorted(name for name in public if id(hook["look_up"](name)) not in known)
    assert not unlisted, f"list these in docs/api.md, or make them private: {unlisted}"


def test_every_listed_name_has_a_docstring():
    def lacks_one(value):
        # A dataclass makes one up from its signature.
        return not value.__doc__ or value.__doc__.startswith(f"{getattr(value, '__name__', '')}(")

    bare = [name for name in LISTED if lacks_one(hook["look_up"](name))]
    assert not bare, f"these need docstrings: {bare}"


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("job: build", "::: braidflow._oneflow.handbuilt.build\n"),
        ("math: add", "flow.math.add(x"),
    ],
)
def test_names_that_are_gathered_at_import_are_found(name, expected):
    assert expected in hook["on_page_markdown"](f"::: flow.{name}\n")
