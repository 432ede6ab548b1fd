"""Helpful errors for a name that braidflow lacks, and for an assignment that would set nothing."""

from __future__ import annotations

import difflib
import opcode
import sys
from collections.abc import Iterable
from fnmatch import fnmatchcase
from importlib.machinery import PathFinder
from types import FrameType, ModuleType
from typing import ClassVar, NoReturn

# OneFlow's names, without `oneflow.`, and what to do without them. docs/from-oneflow.md lists them.
ABSENT = {
    "nn.OneRecReader data.onerec_* data.OneRec* decode_onerec read_onerec": (
        "write the data as OFRecord files, or read it with utils.data.DataLoader"
    ),
    "data.decode_ofrecord data.ofrecord_loader data.ofrecord_image_classification_reader": (
        "use data.ofrecord_reader with a decoder for each feature"
    ),
    "gen_tensor_buffer *tensor_list*": "use tensor_to_tensor_buffer and image.batch_align",
    "_C.one_embedding_*": "use the modules and optimizers of one_embedding",
    "nn.DistributedPariticalFCSample distributed_partial_fc_sample": (
        "split the classifier's weight by class: cross_entropy works on split logits"
    ),
    "optim.lr_scheduler.LrScheduler": "subclass LRScheduler, and write get_lr(base_lr, step)",
    "nn.functional.l2_normalize": "use nn.functional.normalize",
    "utils.vision": "use the flowvision package",
    "enable_eager_execution": "remove the call: ops outside graphs and global functions are eager",
    "autoprof": "use profiler.profile",
    "unittest.register_test_cases": "let pytest or `unittest discover` find the tests",
    "model": "write the training loop around an nn.Graph",
    "test_utils.automated_test_util test_utils.oneflow_pytorch_compatibility": (
        "compare with PyTorch through braidflow.testing.assert_close"
    ),
    "stateful_op sysconfig.get_include sysconfig.get_lib* sysconfig.get_*_flags": (
        "write the op with torch.library, and give it a layout rule with sbp.register_rule"
    ),
    "FunctionConfig.enable_qat FunctionConfig.qat": (
        "call quantization.fake_quantization in the function, on its weights and activations"
    ),
    "nn.Graph.runtime_state_dict nn.Graph.load_runtime_state_dict": (
        "save a compiled graph with save(graph, path), and its state with state_dict()"
    ),
    "*user_op*builder builtin_op": "call the op by its name, or write it with torch.library",
    "acc pack unpack": "set the function config's train.num_gradient_accumulation_steps",
    "nn.conv1d nn.conv3d layers.conv1d layers.conv3d": "use nn.functional's, with get_variable",
    "optimizer.CombinedOptimizer": "call minimize() on each optimizer, with its variables=",
    "layers.categorical_ordinal_encoder": "number the keys beforehand, or use one_embedding",
    "sync_dynamic_resize": "slice the result, since no shape in a function may depend on values",
    "experimental.ssp_variable_proxy FunctionConfig.enable_ssp": (
        "remove the call: pipeline stages always read the present weights"
    ),
    "current_global_function_desc": "tell the model by an argument whether it is being trained",
    "deprecated find_or_create_module": "use nn.Module",
    "image_*": "use the op of that name in image, such as image.flip",
    "summary": "write what the function returns with torch.utils.tensorboard",
    "_C.fused_* _C.grouped_*": "write out the formula; config.enable_kernel_fusion fuses it",
}
_ONLY_IN_THE_ALIAS = (
    "asyncs", "framework", "hub", "jit", "mock_torch", "profiler", "support", "sysconfig",
    "version",
)  # fmt: skip


def absence(name: str, present: Iterable[str] = ()) -> str:
    """Return the message for a dotted name that does not exist. `present` are its siblings."""
    return f"braidflow does not provide it; {_advice(name, present)}"


def _advice(name: str, present: Iterable[str]) -> str:
    package, _, path = name.partition(".")
    path = path.removeprefix("_oneflow.global_function.")  # Its modules are public ones.
    for patterns, advice in ABSENT.items():
        if any(fnmatchcase(path, pattern) for pattern in patterns.split()):
            return advice
    if package == "braidflow" and path in _ONLY_IN_THE_ALIAS:
        return f"use oneflow.{path}, after `import oneflow`"
    parent, _, leaf = f"torch.{path}".rpartition(".")
    if not leaf.startswith("_"):
        if parent in sys.modules and leaf in vars(sys.modules[parent]):
            if parent == "torch.distributed":
                return "collectives are in comm, ranks in env, and there is no init call"
            return f"use PyTorch's torch.{path}"
        public = sorted(each for each in present if not each.startswith("_"))
        if near := difflib.get_close_matches(leaf.lower(), [*map(str.lower, public)], 1, 0.7):
            spellings = [each for each in public if each.lower() == near[0]]  # Conv2d and conv2d
            return f"the nearest name is {difflib.get_close_matches(leaf, spellings, 1, 0)[0]!r}"
    return "docs/from-oneflow.md lists what is absent"


def refuse(module: ModuleType, name: str, caller: FrameType) -> NoReturn:
    """Raise the error of a module's `__getattr__`. `caller` is the frame that asked for `name`."""
    owner, full_name = module.__name__, f"{module.__name__}.{name}"
    if name.startswith("__"):
        raise AttributeError(f"module {owner!r} has no attribute {name!r}")
    is_file = PathFinder.find_spec(full_name, vars(module).get("__path__", [])) is not None
    reason = f"import {full_name} first" if is_file else absence(full_name, dir(module))
    # `from module import name` drops an AttributeError's message, and gives `__getattr__` no other
    # sign of who is asking than the caller's instruction.
    instruction = opcode.opname[caller.f_code.co_code[caller.f_lasti]]
    if instruction == "IMPORT_FROM" and full_name not in sys.modules:
        raise ImportError(f"cannot import name {name!r} from {owner!r}: {reason}", name=owner)
    # With `name` and no `obj`, Python adds no guess of its own.
    raise AttributeError(f"module {owner!r} has no attribute {name!r}: {reason}", name=name)


def explain_absences(module: ModuleType) -> None:
    """Make a missing name's error say what to use, in a module and in our modules that it lists."""
    fallback = vars(module).get("__getattr__")
    if getattr(fallback, "__module__", None) == __name__:
        return

    def look_up(name: str) -> object:
        try:
            if fallback is not None:
                return fallback(name)
        except AttributeError as error:
            if repr(name) not in str(error):  # A fault in the code that it loads.
                raise
        refuse(module, name, sys._getframe(1))

    vars(module)["__getattr__"] = look_up
    for name in vars(module).get("__all__", ()):
        inner = vars(module).get(name)
        if isinstance(inner, ModuleType) and inner.__name__.startswith("braidflow."):
            explain_absences(inner)


class FixedAttributes:
    """For objects that hold settings: an assignment that would set nothing raises."""

    _assignable: ClassVar[tuple[str, ...]] = ()

    def __setattr__(self, name: str, value: object) -> None:
        is_subclass = not type(self).__module__.startswith("braidflow.")  # It may have its own.
        is_import = isinstance(value, ModuleType)
        if name.startswith("_") or name in self._assignable or is_subclass or is_import:
            return super().__setattr__(name, value)
        public = [each for each in dir(self) if not each.startswith("_")]
        known = [name] if hasattr(self, name) else difflib.get_close_matches(name, public, 1)
        if known and callable(getattr(self, known[0])):
            advice = f"call {known[0]}(...)"
        elif known and known[0] in self._assignable:
            advice = f"the nearest name is {known[0]!r}"
        else:
            advice = "it has no such setting"
        owner = getattr(self, "__name__", type(self).__name__)
        raise AttributeError(f"cannot assign {name!r} of {owner}: {advice}")


class SettersModule(FixedAttributes, ModuleType):
    """The class for a module of setters, where `module.setter = value` is a mistake."""


class _AbsentMember:
    """Raises when read. A `__getattr__` on the class would slow every attribute down."""

    def __init__(self, owner: str, name: str) -> None:
        self._owner, self._name = owner, name

    def __get__(self, instance: object, owner: type | None = None) -> NoReturn:
        reason = absence(f"oneflow.{self._owner}.{self._name}")
        raise AttributeError(
            f"{self._owner} has no attribute {self._name!r}: {reason}", name=self._name
        )


def explain_absent_members(cls: type, path: str) -> None:
    """Give advice for the missing members of the class `oneflow.<path>` that `ABSENT` lists."""
    for pattern in " ".join(ABSENT).split():
        owner, _, name = pattern.rpartition(".")
        if owner == path and not hasattr(cls, name):
            setattr(cls, name, _AbsentMember(path, name))
