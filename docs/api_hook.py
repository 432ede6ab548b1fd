"""Turn the lists of public names in api.md into mkdocstrings directives.

braidflow gathers its namespaces at import, which a reader of source files cannot follow. So each
name is looked up in the running package, and documented where it is defined.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import re
from typing import Any

_LIST = re.compile(r"^::: ([\w.]+): (.+(?:\n +\S.*)*)", re.MULTILINE)


def listed(markdown: str) -> list[str]:
    """`::: flow.sbp: split, plan` lists `flow.sbp.split` and `flow.sbp.plan`."""
    return [
        f"{namespace}.{name.strip()}"
        for namespace, names in _LIST.findall(markdown)
        for name in names.split(",")
    ]


def look_up(name: str) -> Any:
    def member(owner: Any, part: str) -> Any:
        if inspect.ismodule(owner) and not hasattr(owner, part):
            return importlib.import_module(f"{owner.__name__}.{part}")
        return getattr(owner, part)

    return functools.reduce(member, name.split(".")[1:], importlib.import_module("braidflow"))


def on_page_markdown(markdown: str, **context: Any) -> str:
    return _LIST.sub(lambda match: "\n".join(map(_entry, listed(match[0]))), markdown)


def _entry(name: str) -> str:
    value = inspect.unwrap(look_up(name))
    if _has_source(value):
        options = f"{{heading: {name}, toc_label: {name}}}"
        directive = f"::: {value.__module__}.{value.__qualname__}\n    options: {options}\n"
        return f"[](){{#{name}}}\n\n{directive}"
    # A constant, or a function that another function has made.
    has_signature = inspect.isfunction(value)
    signature = f"```python\n{name}{_parameters(value)}\n```\n\n" if has_signature else ""
    return f"### {name} {{#{name}}}\n\n{signature}{inspect.getdoc(value)}\n"


def _parameters(function: Any) -> inspect.Signature:
    found = inspect.signature(function).parameters.values()
    return inspect.Signature([each.replace(annotation=each.empty) for each in found])


def _has_source(value: Any) -> bool:
    try:
        text = inspect.getsource(value)
    except (OSError, TypeError):
        return False
    defines = re.search(rf"^(def|class) {value.__name__}\b", text, re.MULTILINE)
    return bool(defines) and value.__module__.startswith("braidflow")
