"""List the variables, attributes and items that a function's bytecode reads and writes."""

from __future__ import annotations

import dis
import functools
from collections.abc import Hashable, Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple


class Use:
    """Bits. They are plain ints, since an enum's operators are slow."""

    READ = 1
    STORE = 2
    COUNT = 4
    """`+=` or `-=`, which does not show the value to the rest of the code."""
    APPEND = 8
    UPDATE = 16
    """A store whose value is computed from the last one, as in `n = n + 1`."""
    ANY_ATTRIBUTE = 32
    """As by `vars`, or by `getattr` with a computed name."""
    CLEAR = 64
    FILL = 128
    """Beside READ: `table[name] = value`, or `update` or `clear` of a dict."""
    WRITE = STORE | COUNT | APPEND


class Link(NamedTuple):
    kind: str
    """An "attribute" or an "item", or else a call of "getattr", "get" or "len"."""
    key: Hashable


class Access(NamedTuple):
    """A chain such as `self.options["scale"]`, and what is done with its end."""

    scope: str | None
    """Where it starts: a "local", a "global", an "import", the "namespace", or a computed value."""
    name: str
    links: tuple[Link, ...]
    use: int
    line: int | None


class _Token(NamedTuple):
    kind: str
    value: Any = None
    line: int = 0
    column: int | None = None
    """Where its whole expression starts: for the `.b` of `a.b`, at the `a`."""


# By the start of an instruction's name, which covers the variants of each Python version.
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
_LIST_METHODS = {Link("attribute", "append"): Use.APPEND, Link("attribute", "clear"): Use.CLEAR}
_COUNTING = ("+=", "-=")


@functools.lru_cache(maxsize=1 << 12)
def accesses(code: CodeType) -> tuple[Access, ...]:
    """A chain from a local that the code assigns is also listed as one from a computed value."""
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
    aliases = [
        a._replace(scope=None, name="")
        for a in found
        if a.scope == "local" and a.name in assigned and (a.links or a.use & Use.ANY_ATTRIBUTE)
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
    start, first, before = at, tokens[at], tokens[at - 1]
    store = Use.STORE | Use.UPDATE if before.kind == "operator" else Use.STORE
    if first.kind in ("store local", "store global"):
        return Access(first.kind.split()[1], first.value, (), store, first.line), at + 1
    if first.kind == "class pattern":
        return Access(None, "", (), Use.READ | Use.ANY_ATTRIBUTE, first.line), at + 1
    if first[:2] == ("global", "globals") and tokens[at + 1].kind == "call":
        scope, name, at = "namespace", "", at + 2
    elif first.kind in ("local", "global", "import"):
        scope, name, at = first.kind, first.value, at + 1
    elif first.kind == "attribute":
        scope, name = None, ""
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
        case ["constant", "operator", *_] if _is_stored_back(tokens[start:at], tokens[at + 1 :]):
            use, at = Use.COUNT, at + 2 + (at - start)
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
    return Access(scope, name, tuple(links), use, first.line), at


def _links(tokens: Sequence[_Token], at: int) -> tuple[list[Link], int]:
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


def _is_stored_back(chain: Sequence[_Token], rest: Sequence[_Token]) -> bool:
    """Tell whether `chain + 1` is assigned to the same chain. `rest` starts at the operator."""
    *path, last = (token[:2] for token in chain)
    target = [token[:2] for token in rest[1 : 1 + len(chain)]]
    return rest[0].value in ("+", "-") and target == [*path, (f"store {last[0]}", last[1])]


def _is_filled(last: _Token, rest: Sequence[_Token]) -> bool:
    """Tell whether the chain that ends at `last` goes on as `chain[key] = value`.

    Not if the key comes from an attribute or a global. The next step may have another key, and
    then finds this step's item still there.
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
