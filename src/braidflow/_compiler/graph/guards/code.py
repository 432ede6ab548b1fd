"""What code alone tells: whether it is worth watching, and which state it may read and write.

An access is a chain such as `self.options["scale"]` in a function's bytecode, with what is done to
its end. The bytecode is first reduced to tokens, which are the same in every Python version.
"""

from __future__ import annotations

import collections
import configparser
import dis
import functools
import importlib.util
import os
import sys
import sysconfig
from collections.abc import Hashable, Iterator, Sequence
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple

from braidflow._base import torch_internals
from braidflow._base.source_lines import PACKAGE

_TORCH, _NUMPY, _PROTOBUF = (
    os.path.dirname(spec.origin or "") + os.sep
    for spec in map(importlib.util.find_spec, ("torch", "numpy", "google.protobuf"))
    if spec is not None
)
_PYTHON = (sysconfig.get_path("stdlib") + os.sep, "<frozen ")
_STATEFUL = (
    *(os.path.join(_TORCH, "nn", part) for part in ("modules", "utils")),
    *(_TORCH + part for part in ("optim", "ao", "distributions")),
    *(PACKAGE + part for part in ("_eager/nn", "_eager/optim", "demo")),
    *(collections.__file__, "<frozen _collections_abc>"),
)
"""Library code that reads objects which a program may change, such as a layer's attributes."""
_PRINTERS = ("tqdm", "rich", "loguru")
"""Packages whose state only decides what is printed."""

# Instructions go by the start of their names, which covers each Python version's variants.
_KINDS = {
    "local": ("LOAD_FAST", "LOAD_DEREF", "LOAD_CLOSURE"),
    "global": ("LOAD_GLOBAL", "LOAD_NAME"),
    "import": ("IMPORT_NAME",),
    "attribute": ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM"),
    "constant": ("LOAD_CONST", "LOAD_SMALL_INT"),
    "item": ("BINARY_SUBSCR",),
    "operator": ("BINARY_OP", "UNARY_NOT"),
    "store local": ("STORE_FAST", "STORE_DEREF"),
    "store global": ("STORE_GLOBAL",),
    "store attribute": ("STORE_ATTR", "DELETE_ATTR"),
    "store item": ("STORE_SUBSCR",),
    "class pattern": ("MATCH_CLASS",),
    "copy": ("COPY",),
    "call": ("CALL",),
    "nothing": ("EXTENDED_ARG", "NOP", "PUSH_NULL", "PRECALL"),
}
_INSPECTORS = {"getattr", "hasattr", "vars", "asdict", "astuple", "replace", "copy", "deepcopy"}
"""Functions that look at an object's attributes."""
_COUNTING = ("+=", "-=")


class Use:
    """What is done with a value, as bits. They are plain ints, since enum operators are slow."""

    READ = 1
    STORE = 2
    COUNT = 4
    """`+=` or `-=`, which changes a number without using it for anything else."""
    APPEND = 8
    """`append` to a list."""
    UPDATE = 16
    """A store whose value is computed from the last one, as in `n = n + 1`."""
    ANY_ATTRIBUTE = 32
    """Any attribute may be read, as by `vars` or by `getattr` with a computed name."""
    CLEAR = 64
    """`clear` of a list."""
    FILL = 128
    """Set together with READ, for `table[name] = value`, or a dict's `update` or `clear`."""
    WRITE = STORE | COUNT | APPEND


class Link(NamedTuple):
    """One step of a chain, such as `.options` or `["scale"]`."""

    kind: str
    """An "attribute" or an "item", or else a call of "getattr", "get" or "len"."""
    key: Hashable


class Access(NamedTuple):
    """A chain such as `self.options["scale"]`, and what is done with its end."""

    start: str | None
    """A "local", a "global", an "import" or the "namespace"; None for a computed value."""
    name: str
    links: tuple[Link, ...]
    use: int
    line: int | None


_LIST_METHODS = {Link("attribute", "append"): Use.APPEND, Link("attribute", "clear"): Use.CLEAR}


class _Token(NamedTuple):
    """A bytecode instruction, reduced to one of the `_KINDS`."""

    kind: str
    value: Any = None
    line: int = 0
    column: int | None = None
    """Where its whole expression starts: for the `.b` of `a.b`, at the `a`."""


def source_file(frame: FrameType) -> str:
    """Return the file of a frame's code. Generated code, as a dataclass's, goes by its module."""
    file = frame.f_code.co_filename
    if file != "<string>":
        return file
    if str(frame.f_globals.get("__name__")).startswith("namedtuple_"):
        return "<frozen namedtuple>"
    return frame.f_globals.get("__file__") or file


def is_watched(frame: FrameType, file: str) -> bool:
    """Tell whether a function may read state that decides what `build` records."""
    if not _is_stateful(file):
        return file == configparser.__file__
    return str(frame.f_globals.get("__name__")).partition(".")[0] not in _PRINTERS


@functools.cache
def _is_stateful(file: str) -> bool:
    return file.startswith(_STATEFUL) or not is_library(file)


@functools.cache
def is_library(file: str) -> bool:
    """Tell whether a file belongs to Python, PyTorch, NumPy, protobuf or braidflow."""
    is_python = file.startswith(_PYTHON) and "-packages" not in file
    return is_python or file.startswith((_TORCH, _NUMPY, _PROTOBUF, PACKAGE))


def is_library_object(value: object) -> bool:
    """Tell whether this is a class or a module of one of those libraries."""
    if issubclass(type(value), type):
        value = sys.modules.get(value.__module__)
    if not issubclass(type(value), ModuleType):
        return False
    names = object.__getattribute__(value, "__dict__")  # Some modules load on any other access.
    if file := names.get("__file__"):
        return is_library(file)
    package = names.get("__name__", "").partition(".")[0]
    return package == "torch" or package in sys.builtin_module_names


@functools.lru_cache(maxsize=1 << 12)
def exact_type_checks(code: CodeType) -> dict[int, set[str]]:
    """Return the global names on each line that uses `type`, and may test `type(n) is int`."""
    names: dict[int, set[str]] = collections.defaultdict(set)
    for each in dis.get_instructions(code) if "type" in code.co_names else ():
        if each.opname == "LOAD_GLOBAL" and each.positions and each.positions.lineno:
            names[each.positions.lineno].add(each.argval)
    return {line: found for line, found in names.items() if "type" in found}


@functools.lru_cache(maxsize=1 << 12)
def accesses(code: CodeType) -> Sequence[Access]:
    """List a function's accesses. In `Module.__call__`, only the hooks and `forward` count."""
    if not torch_internals.calls_modules(code):
        return _parsed_accesses(code)
    shared = [name for name in code.co_names if name in torch_internals.GLOBAL_MODULE_HOOKS]
    own = [
        name for name in code.co_names if name == "forward" or name in torch_internals.MODULE_HOOKS
    ]
    return [
        *(Access("global", name, (), Use.READ, None) for name in shared),
        *(Access("local", "self", (Link("attribute", name),), Use.READ, None) for name in own),
    ]


def _parsed_accesses(code: CodeType) -> tuple[Access, ...]:
    tokens = [*_tokens(code), *[_Token("end")] * 5]
    assigned = {t.value for t in tokens if t.kind == "store local"} - set(code.co_freevars)
    found: list[Access] = []
    at = 0
    while tokens[at].kind != "end":
        access, at = _parse(tokens, at)
        if access is not None:
            found.append(access)
    read = {(a.line, a.name, a.links) for a in found if a.use & Use.READ}
    found = [
        a._replace(use=Use.STORE) if a.use & Use.UPDATE and (a.line, *a[1:3]) not in read else a
        for a in found
    ]
    # A local that the code assigns may hold anything, so its chains also count as computed.
    aliases = [
        a._replace(start=None, name="")
        for a in found
        if a.start == "local" and a.name in assigned and (a.links or a.use & Use.ANY_ATTRIBUTE)
    ]
    return tuple(dict.fromkeys(found + aliases))


def _tokens(code: CodeType) -> Iterator[_Token]:
    line = code.co_firstlineno
    for each in dis.get_instructions(code):
        line = (each.positions and each.positions.lineno) or line
        column = each.positions and each.positions.col_offset
        if each.is_jump_target:  # What follows may act on either of two values.
            yield _Token("join", None, line)
        kind = next((k for k, names in _KINDS.items() if each.opname.startswith(names)), "other")
        if kind == "operator":
            yield _Token("item" if each.argrepr == "[]" else kind, each.argrepr, line, column)
        elif kind.endswith("local") and isinstance(each.argval, tuple):  # Two instructions in one.
            yield _Token(kind, each.argval[0], line)
            yield _Token("local" if "LOAD" in each.opname else kind, each.argval[1], line)
        elif kind != "nothing":
            yield _Token(kind, each.argval, line, column)


def _parse(tokens: Sequence[_Token], at: int) -> tuple[Access | None, int]:
    """Return the access that starts at a token, if any, and the position after it."""
    begin, first, before = at, tokens[at], tokens[at - 1]
    store = Use.STORE | Use.UPDATE if before.kind == "operator" else Use.STORE
    if first.kind in ("store local", "store global"):
        store = Use.STORE | Use.COUNT if _is_counting(before) else store
        return Access(first.kind.split()[1], first.value, (), store, first.line), at + 1
    if first.kind == "class pattern":
        return Access(None, "", (), Use.READ | Use.ANY_ATTRIBUTE, first.line), at + 1
    if first[:2] == ("global", "globals") and tokens[at + 1].kind == "call":
        start, name, at = "namespace", "", at + 2
    elif first.kind in ("local", "global", "import"):
        start, name, at = first.kind, first.value, at + 1
    elif first.kind == "attribute":
        start, name = None, ""
    else:
        return None, at + 1
    links, at = _links(tokens, at)
    use, ahead = Use.READ, tokens[at : at + 4]
    inspector = before.kind in ("global", "attribute") and before.value in _INSPECTORS
    match [token.kind for token in ahead]:
        case ["store attribute", *_]:
            links, use = [*links, Link("attribute", ahead[0].value)], store
        case ["constant", "store item", *_]:
            links, use = [*links, Link("item", ahead[0].value)], store
        case ["copy", "attribute", *_]:
            links, use = [*links, Link("attribute", ahead[1].value)], _in_place(tokens[at:])
            at += 2
        case ["constant", "copy", "copy", "item"]:
            links, use = [*links, Link("item", ahead[0].value)], _in_place(tokens[at:])
        case ["constant", "operator", *_] if ahead[1].value in _COUNTING:
            use = Use.COUNT
        case _ if not links and _is_counted(first, tokens[at:]):
            use = Use.COUNT
        case ["constant", "operator", *_] if _is_stored_back(tokens[begin:at], tokens[at + 1 :]):
            use, at = Use.COUNT, at + 2 + (at - begin)
        case ["call", *_] if before[:2] == ("global", "len"):
            links.append(Link("len", None))
        case _ if inspector and _is_constant_argument(tokens[at:]):
            links.append(Link("getattr", ahead[0].value))
        case _ if inspector:
            use |= Use.ANY_ATTRIBUTE
        case _ if links and links[-1] in _LIST_METHODS:
            use = _LIST_METHODS[links.pop()]
        case _ if links[-1:] == [Link("attribute", "update")] or _is_filled(
            tokens[at - 1], tokens[at:]
        ):
            use |= Use.FILL
    return Access(start, name, tuple(links), use, first.line), at


def _links(tokens: Sequence[_Token], at: int) -> tuple[list[Link], int]:
    """Return the links with constant keys that start at a token, and the position after them."""
    links: list[Link] = []
    while True:
        token, after = tokens[at : at + 2]
        if token[:2] == ("attribute", "get") and _is_constant_argument(tokens[at + 1 : at + 4]):
            return [*links, Link("get", after.value)], at + 2
        if token.kind == "attribute":
            links.append(Link("attribute", token.value))
            at += 1
        elif (token.kind, after.kind) == ("constant", "item"):
            links.append(Link("item", token.value))
            at += 2
        else:
            return links, at


def _is_constant_argument(tokens: Sequence[_Token]) -> bool:
    """Tell whether the tokens are a string, perhaps a simple default, and a call."""
    match [token.kind for token in tokens[:3]]:
        case ["constant", "call", *_] | ["constant", "constant" | "local" | "global", "call"]:
            return isinstance(tokens[0].value, str)
    return False


def _is_counting(token: _Token) -> bool:
    return token.kind == "operator" and token.value in _COUNTING


def _is_counted(variable: _Token, rest: Sequence[_Token]) -> bool:
    """Tell whether a variable is the target of `+=` or `-=`, which start in its column."""
    start = variable.line, variable.column
    later = (token for token in rest if (token.line, token.column) == start)
    return variable.column is not None and _is_counting(next(later, variable))


def _is_stored_back(chain: Sequence[_Token], rest: Sequence[_Token]) -> bool:
    """Tell whether `chain + 1` is assigned to the same chain. `rest` starts at the operator."""
    *path, last = (token[:2] for token in chain)
    target = [token[:2] for token in rest[1 : 1 + len(chain)]]
    return rest[0].value in ("+", "-") and target == [*path, (f"store {last[0]}", last[1])]


def _is_filled(last: _Token, rest: Sequence[_Token]) -> bool:
    """Tell whether the chain that ends at `last` goes on as `chain[key] = value`.

    A key from an attribute or a global does not count: the next step may use another key, and
    would then find this step's item still there.
    """
    for token in rest:
        if (token.line, token.column) == (last.line, last.column):  # The key starts further right.
            return token.kind == "store item" and last.column is not None
        if token.kind in ("attribute", "global"):
            break
    return False


def _in_place(tokens: Sequence[_Token]) -> int:
    """Classify an augmented assignment by its operator, the next one that ends in `=`."""
    is_assignment = (t for t in tokens if t.kind == "operator" and t.value.endswith("="))
    operator = next(is_assignment, _Token("end"))
    is_count = operator.value in _COUNTING and operator.line == tokens[0].line
    return Use.COUNT if is_count else Use.READ | Use.STORE | Use.UPDATE
