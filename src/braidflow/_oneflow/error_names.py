"""Give braidflow's errors the names that OneFlow's have.

OneFlow raises built-in errors, and its programs compare `type(error).__name__`. Only
`import oneflow` changes the names. Tracebacks show the qualified name, which stays.
"""

from __future__ import annotations

from braidflow._base import errors


def use_builtin_error_names() -> None:
    """Rename each error class after the first built-in error that it derives from."""
    for kind in vars(errors).values():
        is_error = isinstance(kind, type) and issubclass(kind, errors.BraidflowError)
        if is_error and kind not in (errors.BraidflowError, errors.BackwardError):
            kind.__name__ = next(
                base.__name__
                for base in kind.__mro__
                if base.__module__ == "builtins" and base is not Exception
            )
